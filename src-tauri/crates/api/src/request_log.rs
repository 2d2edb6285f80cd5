//! The most recent requests: timings, cache hits and errors. No prompt or reply gets in.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Instant, UNIX_EPOCH};

use axum::Json;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use perch_pool::{ChatEvent, ChatRequest, Code, Failure, Observer, Pool, Reply, Result, Ticket};
use serde::Serialize;

use crate::Shared;

const KEPT: usize = 200;

tokio::task_local! {
    /// The request that this task serves.
    static CURRENT: Arc<Pending>;
}

#[derive(Debug, Clone, Default, Serialize, specta::Type)]
pub struct RequestRecord {
    /// When it came, in seconds since 1970.
    pub time: u64,
    pub route: String,
    /// `None` if the client left before the answer began.
    pub status: Option<u16>,
    pub model: Option<String>,
    pub milliseconds: u64,
    pub first_token_milliseconds: Option<u64>,
    pub tokens_per_second: Option<f64>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub error: Option<Code>,
    /// Left out where it could quote the request.
    pub error_message: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct RequestLog(Arc<Mutex<VecDeque<RequestRecord>>>);

impl RequestLog {
    pub fn list(&self) -> Vec<RequestRecord> {
        self.0.lock().iter().cloned().collect()
    }
}

/// Enters the log when both its handler and its reply have let go of it.
#[derive(Debug)]
struct Pending {
    request_log: RequestLog,
    since: Instant,
    /// Polling would crowd out all else, so successful GET requests are not logged.
    is_read: bool,
    progress: Mutex<Progress>,
}

#[derive(Debug)]
struct Progress {
    record: RequestRecord,
    open_replies: usize,
}

impl RequestRecord {
    fn fail(&mut self, failure: &Failure) {
        let may_quote =
            matches!(failure.code, Code::InvalidRequest | Code::InvalidImage | Code::DeviceError);
        self.error = Some(failure.code);
        self.error_message = (!may_quote).then(|| failure.message.clone());
    }
}

impl Observer for Pending {
    fn see(&self, event: &Result<ChatEvent>) {
        let Progress { record, open_replies } = &mut *self.progress.lock();
        match event {
            Ok(ChatEvent::Progress { .. } | ChatEvent::Output { .. }) => return,
            Ok(ChatEvent::Done(summary)) => {
                let waited = summary.stats.queue_seconds + summary.stats.prefill_seconds;
                record.first_token_milliseconds.get_or_insert((waited * 1000.0) as u64);
                record.tokens_per_second = summary.tokens_per_second;
                record.cached_tokens += summary.stats.cached_tokens;
                record.completion_tokens += summary.completion_tokens;
            }
            Err(failure) => record.fail(failure),
        }
        *open_replies = open_replies.saturating_sub(1);
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let Progress { record, open_replies } = self.progress.get_mut();
        if record.error.is_none() && (*open_replies > 0 || record.status.is_none()) {
            record.fail(&Code::Cancelled.because("The client left."));
        }
        if !self.is_read || record.error.is_some() {
            record.milliseconds = self.since.elapsed().as_millis() as u64;
            let mut records = self.request_log.0.lock();
            records.push_front(std::mem::take(record));
            records.truncate(KEPT);
        }
    }
}

pub(crate) async fn keep(
    State(request_log): State<RequestLog>,
    request: Request,
    next: Next,
) -> Response {
    let record = RequestRecord {
        time: UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs()),
        route: format!("{:.10} {:.120}", request.method().as_str(), request.uri().path()),
        ..RequestRecord::default()
    };
    let pending = Arc::new(Pending {
        request_log,
        since: Instant::now(),
        is_read: [Method::GET, Method::HEAD, Method::OPTIONS].contains(request.method()),
        progress: Mutex::new(Progress { record, open_replies: 0 }),
    });
    let response = CURRENT.scope(pending.clone(), next.run(request)).await;
    let mut progress = pending.progress.lock();
    progress.record.status = Some(response.status().as_u16());
    response.extensions().get::<Failure>().inspect(|failure| progress.record.fail(failure));
    response
}

/// `Pool::chat`, with the reply's figures entered under the current request.
pub(crate) fn chat(
    pool: &Pool,
    request: ChatRequest,
    ticket: Ticket,
) -> impl Future<Output = Result<Reply>> + use<> {
    let (pool, model) = (pool.clone(), request.model.clone());
    follow(&model, async move { pool.chat(ChatRequest { ticket, ..request }).await })
}

/// Enters the reply that `start` gives, or its failure, under the current request. The result may
/// be awaited after the handler has returned, as a stream's body does.
pub(crate) fn follow<F: Future<Output = Result<Reply>>>(
    model: &str,
    start: F,
) -> impl Future<Output = Result<Reply>> + use<F> {
    let pending = CURRENT.get();
    {
        let Progress { record, open_replies } = &mut *pending.progress.lock();
        record.model = Some(format!("{model:.200}"));
        *open_replies += 1;
    }
    async move {
        let mut reply = start.await.inspect_err(|failure| pending.see(&Err(failure.clone())))?;
        {
            let record = &mut pending.progress.lock().record;
            record.model = Some(reply.model.clone());
            record.prompt_tokens += reply.prompt_tokens;
        }
        reply.observer = Some(pending);
        Ok(reply)
    }
}

pub(crate) async fn list(State(shared): State<Shared>) -> Json<Vec<RequestRecord>> {
    Json(shared.request_log.list())
}
