//! The most recent requests: timings, cache hits and errors. No prompt or reply gets in.

mod redaction;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Instant, UNIX_EPOCH};

use axum::Json;
use axum::extract::{MatchedPath, Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use perch_pool::{ChatEvent, ChatRequest, Code, Failure, Observer, Pool, Reply, Result, Ticket};
use serde::Serialize;

use crate::Shared;
use crate::error::code_name;
use crate::metrics::{Metrics, Route};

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
    /// Without any part that could quote the request.
    pub error_message: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct RequestLog {
    records: Arc<Mutex<VecDeque<RequestRecord>>>,
    pub metrics: Metrics,
}

impl RequestLog {
    pub fn list(&self) -> Vec<RequestRecord> {
        self.records.lock().iter().cloned().collect()
    }
}

/// Enters the log when both its handler and its reply have let go of it.
struct Pending {
    pool: Pool,
    request_log: RequestLog,
    route: Route,
    since: Instant,
    /// Polling would crowd out all else, so successful GET requests are not logged.
    is_read: bool,
    progress: Mutex<Progress>,
}

#[derive(Debug)]
struct Progress {
    record: RequestRecord,
    open_replies: usize,
    /// The record names a model that answered, and not whatever the client sent.
    is_served: bool,
}

impl RequestRecord {
    /// `template` is the source of the model's chat template, or empty.
    fn fail(&mut self, failure: &Failure, template: &str) {
        self.error = Some(failure.code);
        self.error_message = Some(redaction::redact(failure, template));
    }

    fn log_failure(&self) {
        let Some((code, message)) = self.error.zip(self.error_message.as_ref()) else { return };
        let model = self.model.as_ref().map(|name| format!(" for {name:?}")).unwrap_or_default();
        tracing::warn!("{}{model} failed with {}: {message}", self.route, code_name(code));
    }
}

impl Pending {
    async fn fail(&self, failure: &Failure) {
        let mut template = None;
        if redaction::is_from_template(failure) {
            let model = self.progress.lock().record.model.clone().unwrap_or_default();
            template = self.pool.chat_template(&model).await.ok().flatten();
        }
        self.progress.lock().record.fail(failure, &template.unwrap_or_default());
    }

    fn serve(&self, model: &str, prompt_tokens: usize) {
        let Progress { record, is_served, .. } = &mut *self.progress.lock();
        (record.model, *is_served) = (Some(model.to_owned()), true);
        record.prompt_tokens += prompt_tokens;
    }
}

impl std::fmt::Debug for Pending {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.progress.fmt(formatter)
    }
}

impl Observer for Pending {
    fn see(&self, event: &Result<ChatEvent>) {
        let Progress { record, open_replies, .. } = &mut *self.progress.lock();
        match event {
            Ok(ChatEvent::Progress { .. } | ChatEvent::Output { .. }) => return,
            Ok(ChatEvent::Done(summary)) => {
                let waited = summary.stats.queue_seconds + summary.stats.prefill_seconds;
                record.first_token_milliseconds.get_or_insert((waited * 1000.0) as u64);
                record.tokens_per_second = summary.tokens_per_second;
                record.cached_tokens += summary.stats.cached_tokens;
                record.completion_tokens += summary.completion_tokens;
            }
            Err(failure) => record.fail(failure, ""),
        }
        *open_replies = open_replies.saturating_sub(1);
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let Progress { record, open_replies, is_served } = self.progress.get_mut();
        record.log_failure();
        if record.error.is_none() && (*open_replies > 0 || record.status.is_none()) {
            record.fail(&Code::Cancelled.because("The client left."), "");
        }
        self.request_log.metrics.count(&self.route, record, *is_served, self.since.elapsed());
        if !self.is_read || record.error.is_some() {
            record.milliseconds = self.since.elapsed().as_millis() as u64;
            let mut records = self.request_log.records.lock();
            records.push_front(std::mem::take(record));
            records.truncate(KEPT);
        }
    }
}

pub(crate) async fn keep(State(shared): State<Shared>, request: Request, next: Next) -> Response {
    let record = RequestRecord {
        time: UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs()),
        route: format!("{:.10} {:.120}", request.method().as_str(), request.uri().path()),
        ..RequestRecord::default()
    };
    let pending = Arc::new(Pending {
        pool: shared.pool,
        request_log: shared.request_log,
        route: Route::new(request.method(), request.extensions().get::<MatchedPath>()),
        since: Instant::now(),
        is_read: [Method::GET, Method::HEAD, Method::OPTIONS].contains(request.method()),
        progress: Mutex::new(Progress { record, open_replies: 0, is_served: false }),
    });
    let response = CURRENT.scope(pending.clone(), next.run(request)).await;
    pending.progress.lock().record.status = Some(response.status().as_u16());
    if let Some(failure) = response.extensions().get::<Failure>() {
        pending.fail(failure).await;
    }
    response
}

/// Enters the model that the current request asks for, so that any refusal can name it.
pub(crate) fn name_model(name: &str) {
    if !name.is_empty() {
        CURRENT.with(|pending| pending.progress.lock().record.model = Some(format!("{name:.200}")));
    }
}

/// Enters an answer that is not a reply, such as embeddings.
pub(crate) fn served(model: &str, prompt_tokens: usize) {
    CURRENT.with(|pending| pending.serve(model, prompt_tokens));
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
    name_model(model);
    let (pending, start) = (CURRENT.get(), watch(start));
    async move {
        let mut reply = start.await?;
        pending.serve(&reply.model, reply.prompt_tokens);
        pending.progress.lock().open_replies += 1;
        reply.observer = Some(pending);
        Ok(reply)
    }
}

/// Keeps the current request open until `work` ends, and enters its failure.
pub(crate) fn watch<T, F: Future<Output = Result<T>>>(
    work: F,
) -> impl Future<Output = Result<T>> + use<T, F> {
    let pending = CURRENT.get();
    pending.progress.lock().open_replies += 1;
    async move {
        let outcome = work.await;
        pending.progress.lock().open_replies -= 1;
        let failure = match outcome {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        pending.fail(&failure).await;
        Err(failure)
    }
}

pub(crate) async fn list(State(shared): State<Shared>) -> Json<Vec<RequestRecord>> {
    Json(shared.request_log.list())
}
