//! Starts the replies to one request: one, or several for `n` and for a list of prompts.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, future};
use perch_pool::{ChatEvent, ChatRequest, Delta, Pool, Reply, Result, Summary, TokenChoice};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::request_log;

/// Replies of one request that are in the pool at once.
const AT_ONCE: usize = 8;
/// How long a stream's status waits for admission, so that a refusal gets its HTTP status.
const ADMISSION_WAIT: Duration = Duration::from_secs(1);
/// The same for all of it, since reading the prompt may wait for memory too.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// Each event with the index of its reply.
pub(crate) type Events = BoxStream<'static, (usize, Result<ChatEvent>)>;

/// What is known of a reply before its first token.
pub(crate) struct Head {
    pub model: String,
    pub prompt_tokens: usize,
}

pub(crate) struct Whole {
    pub model: String,
    pub deltas: Vec<Delta>,
    pub logprobs: Vec<TokenChoice>,
    pub summary: Summary,
}

pub(crate) struct Replies {
    starts: Vec<BoxFuture<'static, Result<Reply>>>,
    model: String,
    queued: oneshot::Receiver<Head>,
}

impl Replies {
    pub fn one(pool: &Pool, request: ChatRequest) -> Self {
        Self::several(pool, request, 1, |_, _| ())
    }

    /// `vary` makes the request for the reply of each index. Those with the same prompt share its
    /// prefill through the prefix cache.
    pub fn several(
        pool: &Pool,
        request: ChatRequest,
        count: usize,
        vary: impl Fn(usize, &mut ChatRequest) + Send + Sync + 'static,
    ) -> Self {
        let (model, (report, queued)) = (request.model.clone(), oneshot::channel());
        let (request, vary, mut report) = (Arc::new(request), Arc::new(vary), Some(report));
        let start = |index| {
            let (pool, request, vary) = (pool.clone(), request.clone(), vary.clone());
            let report = report.take();
            let start = async move {
                // It is copied only as its reply starts.
                let mut request = Arc::unwrap_or_clone(request);
                vary(index, &mut request);
                let on_queued = |model: &str, prompt_tokens| {
                    drop(report.map(|own| own.send(Head { model: model.into(), prompt_tokens })))
                };
                pool.chat_reporting(request, on_queued).await
            };
            request_log::follow(&model, start).boxed()
        };
        Self { starts: (0..count).map(start).collect(), model, queued }
    }

    /// Waits for all of them.
    pub async fn whole(self) -> Result<Vec<Whole>> {
        let finish = async |reply: Reply| {
            let (model, (deltas, logprobs, summary)) = (reply.model.clone(), reply.whole().await?);
            Ok(Whole { model, deltas, logprobs, summary })
        };
        let mut replies = Vec::new();
        for start in self.starts {
            replies.push(start.and_then(finish).boxed());
        }
        stream::iter(replies).buffered(AT_ONCE).try_collect().await
    }

    /// Answers once the first reply runs, or has waited for a moment. A failure after that is an event.
    pub async fn stream(mut self) -> Result<(Head, Events)> {
        let mut head = Head { model: self.model, prompt_tokens: 0 };
        let waiting = async {
            let Ok(queued) = self.queued.await else { return future::pending().await };
            head = queued;
            sleep(ADMISSION_WAIT).await
        };
        let first = tokio::select! {
            reply = &mut self.starts[0] => Some(reply?),
            _ = timeout(LONGEST_WAIT, waiting) => None,
        };
        if let Some(reply) = first {
            head = Head { model: reply.model.clone(), prompt_tokens: reply.prompt_tokens };
            self.starts[0] = future::ok(reply).boxed();
        }
        let mut streams = Vec::new();
        for (index, start) in self.starts.into_iter().enumerate() {
            let events = start.map_ok(Reply::into_stream).try_flatten_stream();
            streams.push(events.map(move |event| (index, event)).boxed());
        }
        Ok((head, stream::iter(streams).flatten_unordered(AT_ONCE).boxed()))
    }
}
