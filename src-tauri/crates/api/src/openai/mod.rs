//! OpenAI's Chat Completions and Completions, and what they share.

pub(crate) mod chat;
mod chat_request;
mod chunks;
pub(crate) mod completions;
pub(crate) mod parts;

use perch_pool::{ChatRequest, Hold, Pool, Result, Summary, TokenChoice, TokenLogprob};
use serde_json::{Value, json};

pub(crate) use chat_request::read as read_chat_request;

use crate::blocks::{random_id, unix_time};
use crate::common::reserve_for_answer;
use crate::fields::Fields;

/// JSON has no minus infinity; this is what OpenAI sends for it.
const LOWEST_LOGPROB: f32 = -9999.0;
/// One entry as nodes, twice over while it is put into its envelope, and as text.
const LOGPROB_JSON_BYTES: u64 = 2560;
const MAX_CHOICES: usize = 128;

/// What every chunk of one completion starts with.
struct Envelope(Value);

impl Envelope {
    fn new(prefix: &str, object: &str, model: &str) -> Self {
        Self(
            json!({"id": format!("{prefix}-{}", random_id()), "object": object, "created": unix_time(), "model": model}),
        )
    }

    fn around(&self, choices: Value) -> Value {
        let mut object = self.0.clone();
        object["choices"] = choices;
        object
    }

    fn with_totals(&self, choices: Value, summary: &Summary) -> Value {
        let mut object = self.around(choices);
        object["usage"] = json!({
            "prompt_tokens": summary.prompt_tokens,
            "completion_tokens": summary.completion_tokens,
            "total_tokens": summary.prompt_tokens + summary.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": summary.stats.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": summary.reasoning_tokens},
        });
        object["stats"] = stats(summary);
        object
    }
}

#[derive(Debug, Clone, Copy)]
struct Style {
    streams: bool,
    streams_usage: bool,
    /// Replies to each prompt.
    choices: usize,
}

impl Style {
    fn read(body: &Fields) -> Result<Self> {
        let streams_usage = body
            .child("stream_options")?
            .map_or(Ok(false), |options| options.flag("include_usage"))?;
        let choices = body.get("n")?.unwrap_or(1);
        if !(1..=MAX_CHOICES).contains(&choices) {
            return Err(body.invalid("n", &format!("must be from 1 to {MAX_CHOICES}")));
        }
        Ok(Self { streams: body.flag("stream")?, streams_usage, choices })
    }

    /// With one seed, all the replies to a prompt would be the same.
    fn reseed(self, index: usize, request: &mut ChatRequest) {
        request.seed = request.seed.map(|seed| seed.wrapping_add((index % self.choices) as u64));
    }

    /// Adds up the replies, of which there is at least one. Each prompt counts once.
    fn total(self, summaries: &[&Summary]) -> Summary {
        let (mut total, prompts) = (summaries[0].clone(), || summaries.chunks(self.choices));
        // Any of a prompt's replies may be the one that prefilled it.
        let cached = |replies: &[&Summary]| replies.iter().map(|own| own.stats.cached_tokens).min();
        total.stats.cached_tokens = prompts().filter_map(cached).sum();
        total.prompt_tokens = prompts().map(|replies| replies[0].prompt_tokens).sum();
        total.completion_tokens = summaries.iter().map(|own| own.completion_tokens).sum();
        total.reasoning_tokens = summaries.iter().map(|own| own.reasoning_tokens).sum();
        total.stats.images_encoded = summaries.iter().map(|own| own.stats.images_encoded).sum();
        total
    }
}

pub(crate) fn stats(summary: &Summary) -> Value {
    let mut stats = json!(summary.stats);
    stats["tokens_per_second"] = summary.tokens_per_second.into();
    stats
}

/// Writing a whole reply's log-probabilities as JSON takes far more memory than they do.
pub(crate) async fn reserve_for_logprobs(
    pool: &Pool,
    tokens: impl IntoIterator<Item = &TokenChoice>,
) -> Result<Option<Hold>> {
    let bytes =
        tokens.into_iter().map(|token| (1 + token.top.len() as u64) * LOGPROB_JSON_BYTES).sum();
    reserve_for_answer(pool, bytes).await
}

fn logprob(token: &TokenLogprob) -> Value {
    json!({"token": String::from_utf8_lossy(&token.bytes), "id": token.id, "logprob": token.logprob.max(LOWEST_LOGPROB), "bytes": token.bytes})
}

pub(crate) fn logprob_entries(choices: &[TokenChoice]) -> Value {
    let entry = |choice: &TokenChoice| {
        let mut entry = logprob(&choice.chosen);
        entry["top_logprobs"] = choice.top.iter().map(logprob).collect();
        entry
    };
    choices.iter().map(entry).collect()
}
