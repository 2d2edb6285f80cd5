//! `/v1/completions`: text in, text out, with no chat template.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use perch_pool::{
    ChatEvent, ChatRequest, Delta, Pool, RawInput, Result, TokenChoice, TokenLogprob,
};
use serde_json::{Map, Value, json};

use super::{Envelope, LOWEST_LOGPROB, Style, reserve_for_logprobs};
use crate::blocks::{Blocks, Content};
use crate::body::Body;
use crate::common;
use crate::error::{ApiError, ApiResult};
use crate::fields::Fields;
use crate::sse::{self, Framing};

/// OpenAI's, for this route alone.
const DEFAULT_MAX_TOKENS: u32 = 16;
const MAX_PROMPTS: usize = 128;
const PROMPTS_AT_ONCE: usize = 8;

struct Completions {
    /// What the prompts share. It is copied for each only as that one starts.
    request: ChatRequest,
    prompts: Vec<RawInput>,
    echoes: bool,
    style: Style,
}

fn read(body: &Fields) -> Result<Completions> {
    let (mut request, style) = (
        common::request(body, body.get("max_tokens")?.or(Some(DEFAULT_MAX_TOKENS)))?,
        Style::read(body)?,
    );
    common::read_format(body, "response_format", &mut request)?;
    request.logprobs = body.get("logprobs")?;
    let (prompts, echoes) = (body.inputs("prompt")?, body.flag("echo")?);
    if body.get::<&str>("suffix")?.is_some_and(|suffix| !suffix.is_empty()) {
        return Err(body.invalid(
            "suffix",
            "is not supported; write the model's fill-in-the-middle tokens into the prompt",
        ));
    }
    if body.get::<u32>("best_of")? > Some(1) {
        return Err(body.invalid("best_of", "must be 1"));
    }
    if !(1..=if style.streams { 1 } else { MAX_PROMPTS }).contains(&prompts.len()) {
        return Err(body.invalid(
            "prompt",
            &format!("must hold from 1 to {MAX_PROMPTS} prompts, and only one for a stream"),
        ));
    }
    if echoes
        && (request.logprobs.is_some()
            || prompts.iter().any(|own| matches!(own, RawInput::Tokens(_))))
    {
        return Err(body.invalid("echo", "works only with a text prompt and no `logprobs`"));
    }
    // There is no chat template to give them to.
    request.options.chat_template_kwargs = None;
    request.raw_prompt = Some(RawInput::Tokens(Vec::new()));
    request.check()?;
    Ok(Completions { request, prompts, echoes, style })
}

/// `offset` counts the characters of the tokens so far.
fn choice(index: usize, text: String, tokens: &[TokenChoice], offset: &mut usize) -> Value {
    let spelled = |token: &TokenLogprob| {
        (
            String::from_utf8_lossy(&token.bytes).into_owned(),
            Value::from(token.logprob.max(LOWEST_LOGPROB)),
        )
    };
    let (spellings, logprobs): (Vec<_>, Vec<_>) =
        tokens.iter().map(|token| spelled(&token.chosen)).unzip();
    let top: Vec<Map<_, _>> =
        tokens.iter().map(|token| token.top.iter().map(spelled).collect()).collect();
    let offsets: Vec<usize> = spellings
        .iter()
        .map(|spelling| std::mem::replace(offset, *offset + spelling.chars().count()))
        .collect();
    let logprobs = (!tokens.is_empty()).then(|| json!({"tokens": spellings, "token_logprobs": logprobs, "top_logprobs": top, "text_offset": offsets}));
    json!({"index": index, "text": text, "logprobs": logprobs, "finish_reason": null})
}

fn text_of(deltas: Vec<Delta>) -> String {
    Blocks::whole(deltas).joined(&Content::Text)
}

pub(crate) async fn create(State(pool): State<Pool>, body: Body) -> ApiResult<Response> {
    let (Completions { request, mut prompts, echoes, style }, ticket) =
        body.translate(|body, _| read(body)).await?;
    // Gives the reply, with the text that it starts with.
    let start = |prompt: RawInput| {
        let echo = match &prompt {
            RawInput::Text(text) if echoes => text.clone(),
            _ => String::new(),
        };
        let request = ChatRequest { raw_prompt: Some(prompt), ..request.clone() };
        crate::request_log::chat(&pool, request, ticket.clone()).map_ok(|reply| (reply, echo))
    };
    if let Some(prompt) = prompts.pop_if(|_| style.streams) {
        let (reply, echo) = start(prompt).await?;
        let (envelope, mut offset) = (Envelope::new("cmpl", "text_completion", &reply.model), 0);
        let opening =
            (!echo.is_empty()).then(|| envelope.around(json!([choice(0, echo, &[], &mut 0)])));
        return Ok(sse::respond(Framing::Chunks, Vec::from_iter(opening), reply, move |event| {
            match event {
            Ok(ChatEvent::Progress { .. }) => Vec::new(),
            Ok(ChatEvent::Output { deltas, logprobs }) => vec![envelope.around(json!([choice(0, text_of(deltas), &logprobs, &mut offset)]))],
            Ok(ChatEvent::Done(summary)) => {
                envelope.last_chunks(json!({"index": 0, "text": "", "logprobs": null, "finish_reason": summary.finish}), &summary, style)
            }
            Err(failure) => vec![ApiError(failure).envelope()],
        }
        }));
    }

    let answers = stream::iter(prompts).map(|prompt| {
        start(prompt).and_then(async |(reply, echo)| {
            let (model, (deltas, tokens, summary)) = (reply.model.clone(), reply.whole().await?);
            Ok((model, echo + &text_of(deltas), tokens, summary))
        })
    });
    let answers: Vec<_> = answers.buffered(PROMPTS_AT_ONCE).try_collect().await?;
    drop(ticket);
    let _room =
        reserve_for_logprobs(&pool, answers.iter().flat_map(|own| &own.2).collect::<Vec<_>>())
            .await?;
    let (model, mut total) = (answers[0].0.clone(), answers[0].3.clone());
    for (.., summary) in &answers[1..] {
        total.prompt_tokens += summary.prompt_tokens;
        total.completion_tokens += summary.completion_tokens;
        total.stats.cached_tokens += summary.stats.cached_tokens;
    }
    let choices = answers.into_iter().enumerate().map(|(index, (_, text, tokens, summary))| {
        let mut choice = choice(index, text, &tokens, &mut 0);
        choice["finish_reason"] = json!(summary.finish);
        choice
    });
    Ok(Json(
        Envelope::new("cmpl", "text_completion", &model).with_totals(choices.collect(), &total),
    )
    .into_response())
}
