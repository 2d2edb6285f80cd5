//! OpenAI's `/v1/responses`.

mod request;
mod store;
mod writer;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use perch_pool::{ChatEvent, Conversation, Message, Pool, Role};
use serde_json::{Value, json};

pub(crate) use store::Store;

use self::writer::Writer;
use crate::blocks::{Blocks, random_id, unix_time};
use crate::body::Body;
use crate::error::ApiResult;
use crate::fields::Fields;
use crate::images::ImageReader;
use crate::sse::{self, Framing};

/// A response before it has any output. It repeats the request's options.
fn blank(body: &Fields) -> Value {
    let mut response = json!({
        "id": format!("resp_{}", random_id()),
        "object": "response",
        "created_at": unix_time(),
        "status": "in_progress",
        "error": null,
        "incomplete_details": null,
        "output": [],
        "usage": null,
    });
    let defaults = json!({
        "instructions": null,
        "max_output_tokens": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "previous_response_id": null,
        "reasoning": null,
        "store": true,
        "temperature": null,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "top_p": null,
    });
    for (name, default) in defaults.as_object().into_iter().flatten() {
        response[name] =
            Some(body.raw(name)).filter(|value| !value.is_null()).unwrap_or(default).clone();
    }
    response
}

/// Stores it just as the next request would read it, had the client sent the output back.
fn keep(pool: &Pool, store: &Store, response: &Value, mut conversation: Conversation) {
    let output = response["output"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|item| item["status"] != "incomplete");
    let items: Vec<Fields> = output.filter_map(Value::as_object).map(Fields::new).collect();
    conversation
        .messages
        .extend(request::items(&items, &ImageReader::default()).unwrap_or_default());
    store.put(response, conversation, pool.memory_readings().borrow().ceiling_bytes);
}

pub(crate) async fn create(
    State(pool): State<Pool>,
    State(store): State<Store>,
    body: Body,
) -> ApiResult<Response> {
    let earlier = store.clone();
    let read = body.translate(move |body, images| {
        let previous = body.get("previous_response_id")?.map(|id| earlier.get(id)).transpose()?;
        let mut request = request::read(body, images)?;
        let messages = &mut request.conversation.messages;
        messages.splice(
            ..0,
            previous.into_iter().flat_map(|previous| previous.conversation.messages.clone()),
        );
        let kept = body.get("store")?.unwrap_or(true).then(|| Conversation::new(messages.clone()));
        messages.splice(
            ..0,
            body.get::<&str>("instructions")?.map(|text| Message::text(Role::System, text)),
        );
        Ok((request, kept, blank(body), body.flag("stream")?))
    });
    let ((request, mut kept, mut response, streams), ticket) = read.await?;
    let reply = crate::request_log::chat(&pool, request, ticket).await?;
    response["model"] = reply.model.clone().into();
    if !streams {
        let (deltas, logprobs, summary) = reply.whole().await?;
        let _room = crate::openai::reserve_for_logprobs(&pool, &logprobs).await?;
        let mut writer = Writer { response, blocks: Blocks::whole(deltas), logprobs, sent: 0 };
        writer.finish(&summary);
        kept.into_iter()
            .for_each(|conversation| keep(&pool, &store, &writer.response, conversation));
        return Ok(Json(writer.response).into_response());
    }

    let mut writer = Writer { response, blocks: Blocks::default(), logprobs: Vec::new(), sent: 0 };
    let opening = vec![writer.snapshot("created"), writer.snapshot("in_progress")];
    Ok(sse::respond(Framing::Named, opening, reply, move |event| {
        let kept = kept.take_if(|_| matches!(event, Ok(ChatEvent::Done(_))));
        let events = writer.events(event);
        kept.into_iter()
            .for_each(|conversation| keep(&pool, &store, &writer.response, conversation));
        events
    }))
}

pub(crate) async fn read(
    State(store): State<Store>,
    Path(id): Path<String>,
) -> ApiResult<impl IntoResponse> {
    Ok(([(CONTENT_TYPE, "application/json")], store.get(&id)?.response.clone()))
}

pub(crate) async fn delete(
    State(store): State<Store>,
    Path(id): Path<String>,
) -> ApiResult<Json<Value>> {
    store.remove(&id)?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}
