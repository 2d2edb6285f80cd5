//! The flags of a server, and its life.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use axum::serve::ListenerExt;
use perch_pool::{
    Announcement, Bytes, CacheSettings, EngineOptions, Instance, MemorySettings, Pool, PoolOptions,
    ResourceSettings, Tier,
};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;

use crate::access::Access;
use crate::images::ImagePolicy;

#[derive(Debug, Clone, clap::Args)]
pub struct ServeArgs {
    /// List only the models in this folder; may be repeated
    #[arg(long = "model-dir", value_name = "DIR")]
    pub model_dirs: Vec<PathBuf>,
    /// The address to listen on; any but loopback needs --api-key
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// 0 picks a free port
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// Require this key as a bearer token or in x-api-key
    #[arg(long, value_name = "KEY", env = "PERCH_API_KEY", hide_env_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,
    /// Let web pages from this origin call the API; may be repeated
    #[arg(long = "allow-origin", value_name = "ORIGIN")]
    pub allowed_origins: Vec<String>,
    /// Answer to this host name too; may be repeated
    #[arg(long = "allow-host", value_name = "NAME")]
    pub allowed_hosts: Vec<String>,
    /// Let requests name image files under this folder; may be repeated
    #[arg(long = "allow-image-dir", value_name = "DIR", value_parser = |dir: &str| std::fs::canonicalize(dir))]
    pub image_dirs: Vec<PathBuf>,
    /// Fetch images from private and loopback addresses too
    #[arg(long)]
    pub allow_private_urls: bool,
    /// Send chats with an unknown model to the default model
    #[arg(long)]
    pub fallback_to_default: bool,
    /// The most memory that the whole process may use, such as 12GB
    #[arg(long, value_name = "SIZE")]
    pub memory_limit: Option<Bytes>,
    /// The margin kept free: safe (20%), balanced (8%) or aggressive (2%)
    #[arg(long, value_name = "TIER")]
    pub memory_guard: Option<Tier>,
    /// The disk space for all caches; 0 keeps them in RAM alone [default: 10GB]
    #[arg(long, value_name = "SIZE")]
    pub disk_cache: Option<Bytes>,
    /// Cache no prompts and no images
    #[arg(long, conflicts_with = "disk_cache")]
    pub no_cache: bool,
    /// Requests that run at once on one model
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub max_concurrent_requests: u16,
    /// Guess this many tokens a step wherever drafting is on, whether or not it pays
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=7))]
    pub draft_depth: Option<u8>,
}

impl ServeArgs {
    pub fn pool_options(&self) -> PoolOptions {
        let memory = MemorySettings {
            tier: self.memory_guard,
            limit_bytes: self.memory_limit.map(|size| size.0),
        };
        let cache = CacheSettings {
            disk_bytes: self.disk_cache.map(|size| size.0),
            ..CacheSettings::default()
        };
        PoolOptions {
            model_dirs: self.model_dirs.clone(),
            resources: ResourceSettings {
                memory,
                cache: if self.no_cache { CacheSettings::OFF } else { cache },
            },
            falls_back_to_default: self.fallback_to_default,
            max_running: self.max_concurrent_requests.into(),
            engine: EngineOptions {
                draft_depth: self.draft_depth.map(Into::into),
                ..EngineOptions::default()
            },
            ..PoolOptions::default()
        }
    }
}

/// Stops accepting connections when dropped.
#[derive(Debug)]
pub struct Server {
    /// Where this machine reaches it.
    pub url: String,
    pub api_key: Option<String>,
    task: JoinHandle<()>,
    _announcement: Option<Announcement>,
}

impl Server {
    /// Also tells the command line where to find it.
    pub async fn start(pool: &Pool, args: &ServeArgs) -> io::Result<Self> {
        let (host, port) = (args.host.trim_matches(['[', ']']), args.port);
        let failed = |error: io::Error| {
            io::Error::new(
                error.kind(),
                format!("cannot listen on {host}:{port}: {error}; choose another --host or --port"),
            )
        };
        let addresses: Vec<_> =
            tokio::net::lookup_host((host, port)).await.map_err(failed)?.collect();
        if args.api_key.is_none() && !addresses.iter().all(|address| address.ip().is_loopback()) {
            return Err(io::Error::other(format!(
                "other machines can reach {host}, so it needs an --api-key"
            )));
        }
        let listener = TcpListener::bind(&addresses[..]).await.map_err(failed)?;
        let hosts = args.allowed_hosts.iter().chain([&args.host]).cloned().collect();
        let access = Access { hosts, origins: args.allowed_origins.clone(), ..Access::default() };
        let images = ImagePolicy {
            folders: args.image_dirs.clone(),
            allows_private_urls: args.allow_private_urls,
        };
        let mut server = Self::serve(pool, listener, args.api_key.clone(), access, images)?;
        server._announcement =
            Instance::new(server.url.clone(), args.api_key.clone()).announce(pool.home())?;
        tracing::info!("listening on {}", server.url);
        Ok(server)
    }

    /// On a free loopback port, for this process alone.
    pub async fn private(pool: &Pool) -> io::Result<Self> {
        let key = std::iter::repeat_with(fastrand::alphanumeric).take(32).collect();
        Self::serve(
            pool,
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?,
            Some(key),
            Access::default(),
            ImagePolicy::default(),
        )
    }

    fn serve(
        pool: &Pool,
        listener: TcpListener,
        api_key: Option<String>,
        access: Access,
        images: ImagePolicy,
    ) -> io::Result<Self> {
        let bound = listener.local_addr()?;
        let ip = if bound.ip().is_unspecified() {
            IpAddr::from(Ipv4Addr::LOCALHOST)
        } else {
            bound.ip()
        };
        let key = api_key.as_ref().map(|key| blake3::hash(key.as_bytes()));
        let routes = crate::routes(
            pool.clone(),
            Access { key, is_exposed: !bound.ip().is_loopback(), ..access },
            images,
        );
        // Tokens go out as they come.
        let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap_or_default());
        let task = tokio::spawn(async move {
            if let Err(error) = axum::serve(listener, routes).await {
                tracing::error!("the server stopped: {error}");
            }
        });
        Ok(Self {
            url: format!("http://{}", SocketAddr::new(ip, bound.port())),
            api_key,
            task,
            _announcement: None,
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Ends at the first SIGTERM or SIGINT after this call.
pub fn termination() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
