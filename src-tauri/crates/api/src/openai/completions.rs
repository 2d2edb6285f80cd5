//! `/v1/completions`: text in, text out, with no chat template.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use perch_pool::{
    ChatRequest, Delta, MAX_TEXT_BYTES, Pool, RawInput, Result, TokenChoice, TokenLogprob,
};
use serde_json::{Map, Value, json};

use super::chunks::{Choice, Chunks};
use super::{Envelope, LOWEST_LOGPROB, MAX_CHOICES, Style, reserve_for_logprobs};
use crate::blocks::{Blocks, Content};
use crate::body::Body;
use crate::common;
use crate::error::ApiResult;
use crate::fields::Fields;
use crate::replies::Replies;
use crate::sse;

/// OpenAI's, for this route alone.
const DEFAULT_MAX_TOKENS: u32 = 16;
const MAX_PROMPTS: usize = 128;

struct Completions {
    /// What the prompts share.
    request: ChatRequest,
    prompts: Vec<RawInput>,
    echoes: bool,
    style: Style,
}

fn read(body: &Fields) -> Result<Completions> {
    let default = body.raw("max_tokens").is_null().then_some(DEFAULT_MAX_TOKENS);
    let mut request = common::request(body, common::max_tokens(body, "max_tokens")?.or(default))?;
    let style = Style::read(body)?;
    common::read_format(body, "response_format", &mut request)?;
    request.logprobs = body.get("logprobs")?;
    let (prompts, echoes) = (body.inputs("prompt")?, body.flag("echo")?);
    if body.get::<&str>("suffix")?.is_some_and(|suffix| !suffix.is_empty()) {
        return Err(body.invalid(
            "suffix",
            "is not supported; write the model's fill-in-the-middle tokens into the prompt",
        ));
    }
    if body.get::<usize>("best_of")? > Some(style.choices) {
        return Err(body.invalid("best_of", "cannot be above `n`"));
    }
    if prompts.len() * style.choices > MAX_CHOICES.max(prompts.len()) {
        return Err(body
            .invalid("n", &format!("times the number of prompts must be at most {MAX_CHOICES}")));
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
    if echoes
        && prompts.iter().map(RawInput::size).sum::<usize>() * style.choices > MAX_TEXT_BYTES
        && style.choices > 1
    {
        return Err(body.invalid("echo", "would repeat more than 8 MB of text for this `n`"));
    }
    // There is no chat template to give them to.
    request.options.chat_template_kwargs = None;
    request.raw_prompt = Some(RawInput::Tokens(Vec::new()));
    request.check()?;
    Ok(Completions { request, prompts, echoes, style })
}

/// `offset` counts the characters of the tokens so far.
fn choice(text: String, tokens: &[TokenChoice], offset: &mut usize) -> Value {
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
    json!({"text": text, "logprobs": logprobs})
}

fn text_of(deltas: Vec<Delta>) -> String {
    Blocks::whole(deltas).joined(&Content::Text)
}

struct Streamed {
    echo: String,
    offset: usize,
}

impl Choice for Streamed {
    fn opening(&mut self) -> Option<Value> {
        (!self.echo.is_empty()).then(|| choice(std::mem::take(&mut self.echo), &[], &mut 0))
    }

    fn output(&mut self, deltas: Vec<Delta>, tokens: &[TokenChoice]) -> Vec<Value> {
        vec![choice(text_of(deltas), tokens, &mut self.offset)]
    }

    fn empty() -> Value {
        choice(String::new(), &[], &mut 0)
    }
}

pub(crate) async fn create(State(pool): State<Pool>, body: Body) -> ApiResult<Response> {
    let (Completions { request, prompts, echoes, style }, ticket) =
        body.translate(|body, _| read(body)).await?;
    let echo = |prompt: &RawInput| match prompt {
        RawInput::Text(text) if echoes => text.clone(),
        _ => String::new(),
    };
    let (echoed, count) = (Vec::from_iter(prompts.iter().map(echo)), prompts.len() * style.choices);
    let replies =
        Replies::several(&pool, ChatRequest { ticket, ..request }, count, move |index, own| {
            own.raw_prompt = Some(prompts[index / style.choices].clone());
            style.reseed(index, own);
        });
    if style.streams {
        let (head, events) = replies.stream().await?;
        let envelope = Envelope::new("cmpl", "text_completion", &head.model);
        let chunks =
            Chunks::new(envelope, style, || Streamed { echo: echoed[0].clone(), offset: 0 });
        return Ok(sse::respond(chunks, events));
    }
    let replies = replies.whole().await?;
    let _room =
        reserve_for_logprobs(&pool, Vec::from_iter(replies.iter().flat_map(|own| &own.logprobs)))
            .await?;
    let envelope = Envelope::new("cmpl", "text_completion", &replies[0].model);
    let total = style.total(&Vec::from_iter(replies.iter().map(|own| &own.summary)));
    let choices = replies.into_iter().enumerate().map(|(index, reply)| {
        let text = echoed[index / style.choices].clone() + &text_of(reply.deltas);
        let mut choice = choice(text, &reply.logprobs, &mut 0);
        (choice["index"], choice["finish_reason"]) = (index.into(), json!(reply.summary.finish));
        choice
    });
    Ok(Json(envelope.with_totals(choices.collect(), &total)).into_response())
}
