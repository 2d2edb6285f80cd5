//! OpenAI's `/v1/audio/transcriptions` and `/v1/audio/translations`.

mod formats;

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use perch_pool::{Language, Pool, Result, Segment, SpeechOptions, Ticket, TranscribeRequest};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use self::formats::Format;
use crate::error::{ApiError, ApiResult, invalid};
use crate::form::Form;
use crate::request_log;

pub(crate) async fn transcribe(State(pool): State<Pool>, form: Form) -> ApiResult<Response> {
    respond(pool, form, false).await
}

pub(crate) async fn translate(State(pool): State<Pool>, form: Form) -> ApiResult<Response> {
    respond(pool, form, true).await
}

fn read(form: &Form, translates: bool) -> Result<(TranscribeRequest, Format)> {
    let format =
        Format::named(form.text("response_format").unwrap_or("json")).ok_or_else(|| {
            invalid("`response_format` must be json, text, verbose_json, srt or vtt.")
        })?;
    if form.all("timestamp_granularities").any(|unit| unit != "segment") {
        return Err(invalid(
            "`timestamp_granularities` may hold only segment. Perch does not time words.",
        ));
    }
    if let Some(name) =
        ["include", "known_speaker_names"].iter().find(|own| form.text(own).is_some())
    {
        return Err(invalid(format!("`{name}` is not supported.")));
    }
    let language = form.text("language").filter(|typed| *typed != "auto").map(|typed| {
        Language::find(typed).ok_or_else(|| {
            invalid(format!("`language` is \"{typed:.40}\", which Whisper does not know. Use a code such as en or de."))
        })
    });
    let temperature = form.text("temperature").map_or(Ok(0.0), str::parse);
    let options = SpeechOptions {
        language: language.transpose()?,
        translates,
        has_timestamps: format.has_times(),
        prompt: form.text("prompt").unwrap_or_default().into(),
        temperature: temperature.map_err(|_| invalid("`temperature` must be a number."))?,
    };
    let model = format!("{:.1000}", form.text("model").unwrap_or_default());
    Ok((TranscribeRequest { model, file: form.file.clone(), options }, format))
}

async fn respond(pool: Pool, form: Form, translates: bool) -> ApiResult<Response> {
    let (request, format) = read(&form, translates)?;
    request_log::name_model(&request.model);
    let task = if translates { "translate" } else { "transcribe" };
    if form.text("stream").is_some_and(|flag| flag.eq_ignore_ascii_case("true")) {
        return respond_in_events(pool, request, (format, task)).await;
    }
    let transcript = pool.transcribe(&Ticket::default(), &request, &|_, _| ()).await?;
    request_log::served(&transcript.model, 0);
    let text = format.write(&transcript, task, request.options.temperature);
    Ok(([(CONTENT_TYPE, format.content_type())], text).into_response())
}

/// Each window's text as it is written. The last event also holds the answer in the format asked for.
async fn respond_in_events(
    pool: Pool,
    request: TranscribeRequest,
    (format, task): (Format, &'static str),
) -> ApiResult<Response> {
    let (sender, mut receiver) = mpsc::unbounded_channel::<Result<Value>>();
    let work = request_log::watch(async move {
        let has_begun = AtomicBool::new(false);
        let report = |share: f32, segments: &[Segment]| {
            let text: String = segments.iter().map(|segment| &*segment.text).collect();
            let is_first = !has_begun.fetch_or(!text.is_empty(), Ordering::Relaxed);
            let delta = if is_first { text.trim_start() } else { &text };
            drop(sender.send(Ok(
                json!({"type": "transcript.text.delta", "delta": delta, "progress": share}),
            )));
        };
        let outcome = pool.transcribe(&Ticket::default(), &request, &report).await;
        let done = outcome.as_ref().map_err(Clone::clone).map(|transcript| {
            // One from the cache has had no deltas.
            if !has_begun.load(Ordering::Relaxed) {
                report(1.0, &transcript.segments);
            }
            let formatted = format.write(transcript, task, request.options.temperature);
            json!({"type": "transcript.text.done", "text": transcript.text(), "formatted": formatted})
        });
        drop(sender.send(done));
        outcome
    });
    let events = stream::poll_fn(move |context| receiver.poll_recv(context));
    let mut events = stream::select(events, work.into_stream().filter_map(async |_| None)).boxed();
    // Until the first window is done, a failure can still be the answer's status.
    let first = events.next().await.transpose()?;
    let data = stream::iter(first.map(Ok))
        .chain(events)
        .map(|event| event.unwrap_or_else(|failure| ApiError(failure).envelope()).to_string());
    let frames = data
        .chain(stream::iter(["[DONE]".into()]))
        .map(|own| Ok::<_, Infallible>(Event::default().data(own)));
    Ok(Sse::new(frames).keep_alive(KeepAlive::default()).into_response())
}
