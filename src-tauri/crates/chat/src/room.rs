//! Makes room in a full context, by dropping the oldest turns or by summarising them.

use perch_history::Exchange;
use perch_pool::{ChatRequest, Code, Conversation, Delta, Message, ModelSettings, Result, Role};

use crate::Chats;
use crate::prompt::{Setup, outcome};

/// A summary may take the context divided by this, up to `MAX_SUMMARY_TOKENS`.
const SUMMARY_SHARE: usize = 6;
const MAX_SUMMARY_TOKENS: usize = 1024;
/// More than a token holds in any common text. It only bounds the first guess at what fits.
const BYTES_PER_TOKEN: usize = 8;
const INSTRUCTION: &str = "Summarise the conversation above. Keep its facts, names and decisions.";

impl Chats {
    /// Moves the context's start so that the chat up to `message` takes at most half of it, if
    /// dropping whole turns can do that. The turns stay in the chat.
    pub(crate) async fn make_room(
        &self,
        setup: &Setup,
        message: u32,
        summarises: bool,
    ) -> Result<()> {
        let chat = setup.chat.id;
        let mut exchanges =
            self.stored(move |history| history.context(chat, Some(message))).await?;
        if exchanges.len() < 2 {
            return Ok(());
        }
        let window = setup.context_window.unwrap_or(u32::MAX) as usize;
        let summary_tokens =
            if summarises { (window / SUMMARY_SHARE).clamp(1, MAX_SUMMARY_TOKENS) } else { 0 };
        let (mut low, mut high) = (1, exchanges.len() - 1);
        while low < high {
            let middle = low.midpoint(high);
            match self.count(setup, &exchanges[middle..]).await {
                Ok(tokens) if tokens + summary_tokens <= window / 2 => high = middle,
                Err(failure) if failure.code != Code::ContextLengthExceeded => return Err(failure),
                _ => low = middle + 1,
            }
        }
        // A summary that the user asked for earlier is kept, or goes into the new one.
        let mut recap = exchanges[0].recap.take().unwrap_or_default();
        if summarises {
            recap = self
                .summarise(
                    &setup.model,
                    recap,
                    &transcript(&exchanges[..low]),
                    window,
                    summary_tokens,
                )
                .await?;
        }
        let start = exchanges[low].id;
        self.stored(move |history| history.start_context(start, &recap)).await
    }

    /// `text` may be longer than the context, so it is read a piece at a time.
    async fn summarise(
        &self,
        model: &str,
        mut recap: String,
        mut text: &str,
        window: usize,
        most: usize,
    ) -> Result<String> {
        let pool = &self.0.pool;
        while !text.is_empty() {
            let request = |piece: &str| {
                let question = format!("{recap}\n\n{piece}\n\n{INSTRUCTION}");
                ChatRequest {
                    model: model.into(),
                    conversation: Conversation::new(vec![Message::text(
                        Role::User,
                        question.trim_start(),
                    )]),
                    options: ModelSettings {
                        max_tokens: Some(most as u32),
                        enable_thinking: Some(false),
                        ..Default::default()
                    },
                    ..ChatRequest::default()
                }
            };
            let mut end = text.floor_char_boundary(window.saturating_mul(BYTES_PER_TOKEN));
            while end > 0 && pool.count_tokens(request(&text[..end])).await? + most > window {
                end = text.floor_char_boundary(end * 3 / 4);
            }
            if end == 0 {
                return Err(Code::ContextLengthExceeded
                    .because("The context is too small to write a summary in."));
            }
            let (deltas, ..) = pool.chat(request(&text[..end])).await?.whole().await?;
            let said = deltas
                .into_iter()
                .filter_map(|own| if let Delta::Text(text) = own { Some(text) } else { None });
            (recap, text) = (said.collect::<String>().trim().into(), &text[end..]);
            if recap.is_empty() {
                return Err(Code::ContextLengthExceeded.because("The model wrote no summary."));
            }
        }
        Ok(recap)
    }
}

fn transcript(exchanges: &[Exchange]) -> String {
    let mut lines = Vec::new();
    for exchange in exchanges.iter().filter(|own| !own.was_refused()) {
        lines.push(format!(
            "User: {}{}{}",
            "[a file] ".repeat(exchange.files.len()),
            "[an image] ".repeat(exchange.images.len()),
            exchange.text
        ));
        for step in &exchange.reply.steps {
            lines.extend((!step.text.is_empty()).then(|| format!("Assistant: {}", step.text)));
            lines.extend(
                step.calls.iter().map(|call| {
                    format!("Tool {} {}: {}", call.name, call.arguments, outcome(call))
                }),
            );
        }
    }
    lines.join("\n\n")
}
