//! The flags of a server. At launch, each beats the stored setting of the same meaning.

use std::path::PathBuf;

use perch_pool::{
    Bytes, CacheSettings, EngineOptions, MemorySettings, PeerSettings, PoolOptions,
    ResourceSettings, ServerSettings, Tier,
};

#[derive(Debug, Clone, Default, clap::Args)]
pub struct ServeArgs {
    /// List only the models in this folder; may be repeated
    #[arg(long = "model-dir", value_name = "DIR")]
    pub model_dirs: Vec<PathBuf>,
    /// The address to listen on; any but loopback needs --api-key [default: 127.0.0.1]
    #[arg(long)]
    pub host: Option<String>,
    /// 0 picks a free port [default: 8000]
    #[arg(long)]
    pub port: Option<u16>,
    /// Require this key as a bearer token or in x-api-key
    #[arg(long, value_name = "KEY", env = "PERCH_API_KEY", hide_env_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,
    /// Lend this Mac's memory to peers that have the --api-key
    #[arg(long)]
    pub share: bool,
    /// Split models that do not fit here over these Macs, which run with --share
    #[arg(long = "peer", value_name = "URL", num_args = 1..)]
    pub peers: Vec<String>,
    /// The peers' API key
    #[arg(long, value_name = "KEY", env = "PERCH_PEER_KEY", hide_env_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub peer_key: Option<String>,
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
    /// Requests that run at once on one model [default: 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub max_concurrent_requests: Option<u16>,
    /// Draft this many tokens a step wherever speculative decoding is on, even if it is slower
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=7))]
    pub draft_depth: Option<u8>,
}

impl ServeArgs {
    pub(crate) fn over(&self, mut stored: ServerSettings) -> ServerSettings {
        stored.port = self.port.unwrap_or(stored.port);
        stored.api_key = self.api_key.clone().or(stored.api_key);
        stored.lends_memory |= self.share;
        stored.allowed_origins.extend(self.allowed_origins.iter().cloned());
        stored.image_dirs.extend(self.image_dirs.iter().cloned());
        stored
    }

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
                max_concurrent_requests: self.max_concurrent_requests,
            },
            peers: PeerSettings { urls: self.peers.clone(), key: self.peer_key.clone() },
            falls_back_to_default: self.fallback_to_default,
            engine: EngineOptions {
                draft_depth: self.draft_depth.map(Into::into),
                ..EngineOptions::default()
            },
            ..PoolOptions::default()
        }
    }
}
