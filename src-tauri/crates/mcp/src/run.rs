//! One run of a server, from its start until it fails or is stopped.

use std::sync::Arc;
use std::time::Duration;

use rmcp::RoleClient;
use rmcp::transport::Transport;
use rmcp::transport::async_rw::AsyncRwTransport;
use serde_json::{Map, Value};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::io::InspectReader;

use crate::config::{Endpoint, Launch, Program, Target};
use crate::flood::{Metered, stdout_meter};
use crate::limits::{
    CALL_TIME, EXIT_TIME, MESSAGE_BYTES, START_TIME, excerpt, message_too_large, seconds,
};
use crate::process::Process;
use crate::session::{self, CLOSED, Service, Session};
use crate::tools::Tools;
use crate::{Output, http};

/// A server may announce a change after every listing.
const RELIST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum Status {
    Starting,
    Ready(Session, Arc<Tools>),
    /// The process has ended. `cause` continues a sentence that starts with the server's name.
    Ended {
        cause: String,
        stderr: String,
    },
}

/// Ends a run. The first cause is the one reported.
#[derive(Clone, Default)]
pub struct Stop(watch::Sender<Option<String>>);

impl Stop {
    pub fn because(&self, cause: impl Into<String>) {
        self.0.send_if_modified(|first| first.is_none() && first.replace(cause.into()).is_none());
    }

    async fn cause(&self) -> String {
        let mut causes = self.0.subscribe();
        let cause = causes.wait_for(Option::is_some).await;
        cause.ok().and_then(|cause| cause.clone()).unwrap_or_default()
    }
}

#[derive(Clone)]
pub struct Run {
    pub launch: Arc<Launch>,
    status: watch::Sender<Status>,
    stop: Stop,
    /// Signalled with each change of status.
    changes: watch::Sender<()>,
}

impl Run {
    /// Starts once `previous` has ended, which may hold a port or a lock.
    pub fn start(launch: &Launch, previous: Vec<Run>, changes: watch::Sender<()>) -> Self {
        let status = watch::Sender::new(Status::Starting);
        let run = Self { launch: Arc::new(launch.clone()), status, stop: Stop::default(), changes };
        if let Err(error) = run.clone().spawn(previous) {
            run.set(Status::Ended {
                cause: format!("cannot start: {error}"),
                stderr: String::new(),
            });
        }
        run
    }

    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    pub fn stop(&self) {
        self.stop.because("was stopped");
    }

    /// Waits for the end, and gives its cause.
    pub async fn ended(&self) -> String {
        self.wait_until(|status| match status {
            Status::Ended { cause, .. } => Some(cause),
            _ => None,
        })
        .await
    }

    pub async fn call(&self, tool: &str, arguments: Map<String, Value>) -> Result<Output, String> {
        let started = self.wait_until(|status| match status {
            Status::Starting => None,
            Status::Ready(session, tools) => Some(Ok((session, tools))),
            Status::Ended { cause, .. } => Some(Err(cause)),
        });
        let (session, tools) = started.await?;
        if !tools.usable.contains_key(tool) {
            return Err(format!("has no tool named {}", excerpt(tool)));
        }
        tokio::select! {
            biased;
            answer = session.call(tool, arguments, self.time_limit(CALL_TIME)) => match answer {
                Ok(output) => return Ok(output),
                Err(cause) => self.stop.because(cause),
            },
            _ = self.stop.cause() => {}
        }
        Err(self.ended().await)
    }

    async fn wait_until<T>(&self, pick: impl Fn(Status) -> Option<T>) -> T {
        let mut statuses = self.status.subscribe();
        loop {
            if let Some(found) = pick(self.status()) {
                return found;
            }
            // It cannot fail: `self` holds a sender.
            statuses.changed().await.ok();
        }
    }

    fn time_limit(&self, default: Duration) -> Duration {
        self.launch.timeout.map_or(default, |seconds| Duration::from_secs(seconds.into()))
    }

    fn set(&self, status: Status) {
        self.status.send_replace(status);
        self.changes.send_replace(());
    }

    /// On a thread and a runtime of its own, so that a flood cannot slow the API, and every task
    /// that rmcp starts ends with the run.
    fn spawn(self, previous: Vec<Run>) -> std::io::Result<()> {
        let thread = std::thread::Builder::new().name("mcp".into());
        let body = move || {
            // rmcp logs URLs and response bodies, which may hold secrets.
            let _unlogged = tracing::dispatcher::set_default(&tracing::Dispatch::none());
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let (cause, stderr) = runtime.block_on(self.supervise(previous));
                    runtime.shutdown_background();
                    self.set(Status::Ended { cause, stderr });
                }
                Err(error) => self.set(Status::Ended {
                    cause: format!("cannot start: {error}"),
                    stderr: String::new(),
                }),
            }
        };
        thread.spawn(body).map(drop)
    }

    /// Gives the cause of the end, and the last lines of stderr.
    async fn supervise(&self, previous: Vec<Run>) -> (String, String) {
        for run in previous {
            run.ended().await;
        }
        let stopped_early = self.stop.0.borrow().clone();
        let outcome = match (stopped_early, &self.launch.target) {
            (Some(cause), _) => Err(cause),
            (None, Target::Stdio(program)) => self.serve_stdio(program).await,
            (None, Target::Http(endpoint)) => self.serve_http(endpoint).await,
        };
        outcome.unwrap_or_else(|cause| (cause, String::new()))
    }

    async fn serve_stdio(&self, program: &Program) -> Result<(String, String), String> {
        let (mut process, stdout, stdin) = Process::spawn(program, &self.stop)?;
        let stdout = InspectReader::new(stdout, stdout_meter(&self.stop));
        let pipes = AsyncRwTransport::new(stdout, stdin).with_max_line_length(MESSAGE_BYTES);
        tokio::select! {
            () = self.serve(pipes) => {}
            exit = process.exit() => self.stop.because(exit),
        }
        let mut cause = self.stop.cause().await;
        if cause == CLOSED {
            cause = timeout(EXIT_TIME, process.exit()).await.unwrap_or(cause);
        }
        Ok((cause, process.end().await))
    }

    async fn serve_http(&self, endpoint: &Endpoint) -> Result<(String, String), String> {
        self.serve(http::transport(endpoint)?).await;
        let mut cause = self.stop.cause().await;
        // rmcp reports the two alike.
        if cause == CLOSED {
            cause = format!("{CLOSED}, or {}", message_too_large());
        }
        Ok((cause, String::new()))
    }

    /// Returns once `self.stop` has a cause.
    async fn serve(&self, transport: impl Transport<RoleClient> + 'static) {
        let (transport, mut service) = (Metered::new(transport, &self.stop), None);
        tokio::select! {
            biased;
            // First, or reading a flood would use up the task's cooperative budget on every poll.
            _ = self.stop.cause() => {}
            Err(cause) = self.keep_ready(transport, &mut service) => self.stop.because(cause),
        }
        // This closes stdin, or ends the HTTP session.
        if let Some(mut service) = service {
            service.close_with_timeout(EXIT_TIME / 4).await.ok();
        }
    }

    /// Connects, and lists the tools again whenever they change.
    async fn keep_ready(
        &self,
        transport: impl Transport<RoleClient> + 'static,
        service: &mut Option<Service>,
    ) -> Result<std::convert::Infallible, String> {
        let limit = self.time_limit(START_TIME);
        let late = |task| format!("did not {task} in {} and was stopped", seconds(limit));
        let start = async {
            let service = service.insert(session::initialize(transport).await?);
            let session = Session::of(service);
            let tools = session.list_tools().await?;
            Ok::<_, String>((session, tools, service.service().tools_changed.clone()))
        };
        let (session, mut tools, changed) =
            timeout(limit, start).await.map_err(|_| late("start"))??;
        loop {
            self.set(Status::Ready(session.clone(), Arc::new(tools)));
            tokio::join!(changed.notified(), sleep(RELIST_PAUSE));
            let listing = timeout(limit, session.list_tools()).await;
            tools = listing.map_err(|_| late("list its tools"))??;
        }
    }
}
