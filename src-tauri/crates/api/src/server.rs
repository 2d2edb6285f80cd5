//! A server's life. Its settings change while it runs, and requests in flight go on.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::serve::ListenerExt;
use parking_lot::Mutex;
use perch_pool::{Announcement, Code, Failure, Instance, Pool, ServerSettings, Topic};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::access::Access;
use crate::attachments::ImagePolicy;
use crate::{Policy, RequestRecord, ServeArgs, Shared};

/// A listener that was told to stop gives its port up a moment later.
const REBIND_PAUSE: Duration = Duration::from_millis(20);
const REBIND_ATTEMPTS: usize = 50;
const LENDS_ON_LOOPBACK: &str = "Perch lends its memory, but no other Mac can reach it yet. Turn on LAN access in Settings, or add --host 0.0.0.0.";

/// Stops accepting connections when dropped.
pub struct Server {
    shared: Shared,
    args: ServeArgs,
    state: Mutex<State>,
    changing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    settings: ServerSettings,
    /// From `--host`, until LAN access is switched.
    host: Option<String>,
    listening: Option<Listening>,
    announcement: Option<Announcement>,
}

struct Listening {
    bound: SocketAddr,
    /// Dropping it closes the port, and each connection once it is idle.
    _alive: oneshot::Sender<()>,
}

fn host_for<'a>(named: Option<&'a str>, settings: &ServerSettings) -> &'a str {
    let usual = if settings.allows_lan { "0.0.0.0" } else { "127.0.0.1" };
    named.map_or(usual, |host| host.trim_matches(['[', ']']))
}

async fn bind(host: &str, settings: &ServerSettings, attempts: usize) -> io::Result<TcpListener> {
    let port = settings.port;
    let failed = |error: io::Error| {
        let advice = "choose another in Settings, or with --host or --port";
        io::Error::new(error.kind(), format!("cannot listen on {host}:{port}: {error}; {advice}"))
    };
    let addresses: Vec<_> = tokio::net::lookup_host((host, port)).await.map_err(failed)?.collect();
    if settings.api_key.is_none() && !addresses.iter().all(|address| address.ip().is_loopback()) {
        return Err(io::Error::other(format!(
            "other machines can reach {host}, so it needs an --api-key"
        )));
    }
    if settings.lends_memory && settings.api_key.is_none() {
        return Err(io::Error::other(
            "--share needs an --api-key, which peers give as their --peer-key",
        ));
    }
    for _ in 1..attempts {
        match TcpListener::bind(&addresses[..]).await {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                tokio::time::sleep(REBIND_PAUSE).await
            }
            bound => return bound.map_err(failed),
        }
    }
    TcpListener::bind(&addresses[..]).await.map_err(failed)
}

impl Server {
    /// It does not listen yet.
    pub fn new(pool: &Pool, args: &ServeArgs) -> Self {
        Self::with(pool, args, args.over(pool.settings().server.clone()))
    }

    fn with(pool: &Pool, args: &ServeArgs, settings: ServerSettings) -> Self {
        Self {
            shared: Shared {
                pool: pool.clone(),
                policy: Arc::default(),
                request_log: Default::default(),
                responses: Default::default(),
                files: Default::default(),
                lending_key: Default::default(),
            },
            args: args.clone(),
            state: Mutex::new(State { settings, host: args.host.clone(), ..State::default() }),
            changing: Default::default(),
        }
    }

    pub async fn start(pool: &Pool, args: &ServeArgs) -> io::Result<Self> {
        let server = Self::new(pool, args);
        server.listen().await?;
        Ok(server)
    }

    /// Also tells the command line where to find it.
    pub async fn listen(&self) -> io::Result<()> {
        let (settings, host) = (self.settings(), self.host());
        let listener = bind(host_for(host.as_deref(), &settings), &settings, 1).await?;
        self.adopt(settings, Some(listener))?;
        self.announce();
        Ok(())
    }

    /// On a free loopback port, for this process alone.
    pub async fn private(pool: &Pool) -> io::Result<Self> {
        let key = std::iter::repeat_with(fastrand::alphanumeric).take(32).collect();
        let settings = ServerSettings { api_key: Some(key), ..ServerSettings::default() };
        let server = Self::with(pool, &ServeArgs::default(), settings.clone());
        server.adopt(settings, Some(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?))?;
        Ok(server)
    }

    /// Where this machine reaches it, if it listens.
    pub fn url(&self) -> Option<String> {
        let bound = self.bound()?;
        let ip = if bound.ip().is_unspecified() {
            IpAddr::from(Ipv4Addr::LOCALHOST)
        } else {
            bound.ip()
        };
        Some(format!("http://{}", SocketAddr::new(ip, bound.port())))
    }

    /// Those in force, flags included.
    pub fn settings(&self) -> ServerSettings {
        self.state.lock().settings.clone()
    }

    /// Newest first.
    pub fn requests(&self) -> Vec<RequestRecord> {
        self.shared.request_log.list()
    }

    fn host(&self) -> Option<String> {
        self.state.lock().host.clone()
    }

    fn bound(&self) -> Option<SocketAddr> {
        self.state.lock().listening.as_ref().map(|listening| listening.bound)
    }

    /// Applies and stores them. If the new address cannot be had, the old one stays.
    pub async fn configure(&self, new: ServerSettings) -> Result<(), Failure> {
        let _alone = self.changing.lock().await;
        let (old, bound, old_host) = (self.settings(), self.bound(), self.host());
        new.check_against(&old)?;
        let refused = |error: io::Error| Code::InvalidRequest.because(format!("The API {error}."));
        let host = old_host.clone().filter(|_| new.allows_lan == old.allows_lan);
        let moves = bound.is_none() || (new.port, new.allows_lan) != (old.port, old.allows_lan);
        let keeps_port =
            bound.filter(|bound| moves && (new.port == old.port || new.port == bound.port()));
        let on_port = |settings: &ServerSettings| ServerSettings {
            port: keeps_port.map_or(settings.port, |bound| bound.port()),
            ..settings.clone()
        };
        self.state.lock().listening.take_if(|_| keeps_port.is_some());
        let attempts = if keeps_port.is_some() { REBIND_ATTEMPTS } else { 1 };
        let prepared = async {
            let listener = match moves {
                true => Some(
                    bind(host_for(host.as_deref(), &new), &on_port(&new), attempts)
                        .await
                        .map_err(refused)?,
                ),
                false => None,
            };
            let (old, new) = (old.clone(), new.clone());
            self.shared
                .pool
                .change_settings(move |stored| stored.server.apply_changes(&old, new))
                .await?;
            Ok::<_, Failure>(listener)
        };
        match prepared.await {
            Ok(listener) => {
                self.state.lock().host = host;
                self.adopt(new, listener).map(|()| self.announce()).map_err(refused)
            }
            Err(failure) if keeps_port.is_some() => {
                let listener =
                    bind(host_for(old_host.as_deref(), &old), &on_port(&old), attempts).await;
                self.adopt(old, Some(listener.map_err(refused)?)).map_err(refused)?;
                Err(failure)
            }
            Err(failure) => Err(failure),
        }
    }

    /// The new policy is in force before the new listener accepts anyone.
    fn adopt(&self, mut settings: ServerSettings, listener: Option<TcpListener>) -> io::Result<()> {
        let bound = listener.as_ref().map(TcpListener::local_addr).transpose()?.or(self.bound());
        settings.allows_lan = bound.is_some_and(|bound| !bound.ip().is_loopback());
        let access = Access {
            key: settings.api_key.as_ref().map(|key| blake3::hash(key.as_bytes())),
            is_exposed: settings.allows_lan,
            hosts: self.args.allowed_hosts.iter().chain(&self.args.host).cloned().collect(),
            origins: settings.allowed_origins.clone(),
        };
        let images = ImagePolicy {
            folders: settings.image_dirs.iter().filter_map(|dir| dir.canonicalize().ok()).collect(),
            allows_private_urls: self.args.allow_private_urls,
        };
        self.set_lending(&settings);
        let mut state = self.state.lock();
        state.listening.take_if(|_| listener.is_some());
        *self.shared.policy.lock() = Policy { access: Arc::new(access), images: Arc::new(images) };
        state.settings = settings;
        let Some((listener, bound)) = listener.zip(bound) else { return Ok(()) };
        let ((alive, ended), routes) = (oneshot::channel(), crate::routes(self.shared.clone()));
        // Tokens go out as they come.
        let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap_or_default());
        tokio::spawn(async move {
            let ended = async { ended.await.unwrap_or_default() };
            if let Err(error) = axum::serve(listener, routes).with_graceful_shutdown(ended).await {
                tracing::error!("the server stopped: {error}");
            }
        });
        state.listening = Some(Listening { bound, _alive: alive });
        tracing::info!("listening on http://{bound}");
        Ok(())
    }

    fn set_lending(&self, settings: &ServerSettings) {
        let key = settings.api_key.clone().filter(|_| settings.lends_memory);
        self.shared.lending_key.send_if_modified(|old| std::mem::replace(old, key.clone()) != key);
        let (notifier, topic) = (self.shared.pool.notifier(), Topic::Feature("lending"));
        match settings.lends_memory && !settings.allows_lan {
            true => notifier.post_about(topic, LENDS_ON_LOOPBACK.into()),
            false => notifier.resolve(&topic),
        }
    }

    fn announce(&self) {
        let Some(url) = self.url() else { return };
        let (mut state, pool) = (self.state.lock(), &self.shared.pool);
        let instance = Instance::new(url, state.settings.api_key.clone());
        let saved = match &state.announcement {
            Some(announcement) => announcement.amend(&instance, pool.home()),
            None => instance.announce(pool.home()).map(|held| state.announcement = held),
        };
        if let Err(error) = saved {
            pool.notifier().post(format!("The server's address cannot be saved, so `perch` commands will not find it: {error}."));
        }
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
