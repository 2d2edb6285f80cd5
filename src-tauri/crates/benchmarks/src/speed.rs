//! Prefill, decode, a batch, and a follow-up from the cache.

use std::time::Instant;

use futures_util::future::try_join_all;
use perch_pool::{ChatRequest, Message, Result};
use serde::{Deserialize, Serialize};

use crate::report::Measure;
use crate::target::{Answer, Target, follow_up};
use crate::{Report, Reporter, within};

const STEPS: usize = 4;
/// The batch's prompts are short, so that it measures decoding.
const SHORT_PROMPT: usize = 24;

#[derive(Debug, Clone, Default, Serialize, Deserialize, specta::Type)]
pub struct SpeedOptions {
    pub prompt_tokens: Option<u32>,
    pub reply_tokens: Option<u32>,
    pub batch: Option<u32>,
}

/// The reply has exactly `tokens` tokens.
async fn generate(target: &Target, messages: Vec<Message>, tokens: usize) -> Result<Answer> {
    target.ask(ChatRequest { ignores_end: true, ..target.request(messages, tokens) }).await
}

pub(crate) async fn run(
    target: &Target,
    options: SpeedOptions,
    reporter: Reporter<'_>,
) -> Result<Report> {
    let prompt_tokens = within("prompt_tokens", options.prompt_tokens, 1 << 18)?
        .unwrap_or((target.window / 2).min(512));
    let reply_tokens = within("reply_tokens", options.reply_tokens, 1 << 14)?
        .unwrap_or((target.window / 16).min(64))
        .max(2);
    let batch = within("batch", options.batch, 32)?.unwrap_or(4);
    let short = SHORT_PROMPT.min(prompt_tokens);

    reporter.step("Loading and warming up", 0, STEPS);
    target.load_for_chat().await?;
    generate(target, vec![target.fresh_message(short).await?], 2).await?;

    reporter.step("Prefill and decode", 1, STEPS);
    let message = target.fresh_message(prompt_tokens).await?;
    let Answer { text, summary: cold, .. } =
        generate(target, vec![message.clone()], reply_tokens).await?;
    let computed = cold.prompt_tokens - cold.stats.cached_tokens;

    reporter.step("Cached follow-up", 2, STEPS);
    let warm = generate(target, follow_up(message, &text), 1).await?.summary;

    reporter.step("Batch", 3, STEPS);
    let messages = try_join_all((0..batch).map(|_| target.fresh_message(short))).await?;
    let started = Instant::now();
    let answers = try_join_all(
        messages.into_iter().map(|message| generate(target, vec![message], reply_tokens)),
    )
    .await?;
    let seconds = started.elapsed().as_secs_f64();
    let written: usize = answers.iter().map(|answer| answer.summary.completion_tokens).sum();
    let widest = answers.iter().map(|answer| answer.summary.stats.max_batch).max().unwrap_or(1);

    let measure = |name: &str, value: f64, unit: &str, detail: String| Measure {
        name: name.into(),
        value: if value.is_finite() { value } else { 0.0 },
        unit: unit.into(),
        detail,
    };
    let shared = if cold.stats.max_batch > 1 { ", beside other requests" } else { "" };
    let drafted = match cold.stats.draft_tokens {
        0 => String::new(),
        count => format!(", {} of {count} drafted tokens kept", cold.stats.accepted_tokens),
    };
    let measures = vec![
        measure(
            "Prefill",
            computed as f64 / cold.stats.prefill_seconds,
            "tokens/s",
            format!("{computed} tokens in {:.2} s{shared}", cold.stats.prefill_seconds),
        ),
        measure(
            "Decode",
            cold.tokens_per_second.unwrap_or(0.0),
            "tokens/s",
            format!("{} tokens after that prompt{drafted}{shared}", cold.completion_tokens),
        ),
        measure(
            "Batch",
            written as f64 / seconds,
            "tokens/s",
            format!("{batch} requests in all, {widest} at once, short prompts included"),
        ),
        measure(
            "Cached follow-up",
            warm.stats.prefill_seconds * 1000.0,
            "ms",
            format!(
                "to the first token; {} of {} tokens cached",
                warm.stats.cached_tokens, warm.prompt_tokens
            ),
        ),
    ];
    Ok(Report::Speed { measures })
}
