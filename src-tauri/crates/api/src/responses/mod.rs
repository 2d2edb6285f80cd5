//! OpenAI's `/v1/responses`.

mod request;
mod store;
mod toolbox;
mod writer;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use perch_pool::{ChatEvent, ChatRequest, Code, Conversation, Message, Pool, Result, Role};
use serde_json::{Value, json};

pub(crate) use store::Store;

use self::request::ItemReader;
use self::toolbox::Toolbox;
use self::writer::Writer;
use crate::attachments::AttachmentReader;
use crate::blocks::{Blocks, random_id, unix_time};
use crate::body::Body;
use crate::error::ApiResult;
use crate::fields::Fields;
use crate::replies::Replies;
use crate::sse::{self, EventWriter, Framing};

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

/// A response that is being made, and is stored when it ends.
struct Running {
    writer: Writer,
    pool: Pool,
    store: Store,
    /// The conversation before it, unless it is not to be stored.
    kept: Option<Conversation>,
}

impl Running {
    /// Stores it just as the next request would read it, had the client sent the output back.
    fn keep(&mut self) {
        let Some(mut conversation) = self.kept.take() else { return };
        let (response, images) = (&self.writer.response, AttachmentReader::default());
        let mut reader = ItemReader::new(&images, &self.store, Toolbox::default());
        let mut output =
            response["output"].as_array().into_iter().flatten().filter_map(Value::as_object);
        if output.try_for_each(|item| reader.read(&Fields::new(item))).is_ok() {
            conversation.messages.extend(reader.messages);
        }
        self.store.put(response, conversation, self.pool.memory_readings().borrow().ceiling_bytes);
    }
}

impl EventWriter for Running {
    const FRAMING: Framing = Framing::Named;

    fn opening(&mut self) -> Vec<Value> {
        vec![self.writer.snapshot("created"), self.keep_alive()]
    }

    fn write(&mut self, _: usize, event: Result<ChatEvent>) -> Vec<Value> {
        let is_done = matches!(event, Ok(ChatEvent::Done(_)));
        let events = self.writer.events(event);
        if is_done {
            self.keep();
        }
        events
    }

    fn keep_alive(&mut self) -> Value {
        self.writer.snapshot("in_progress")
    }
}

pub(crate) async fn create(
    State(pool): State<Pool>,
    State(store): State<Store>,
    body: Body,
) -> ApiResult<Response> {
    let earlier = store.clone();
    let read = body.translate(move |body, images| {
        let previous = body.get("previous_response_id")?.map(|id| earlier.get(id)).transpose()?;
        let mut reader = ItemReader::new(images, &earlier, Toolbox::read(body)?);
        let mut request = request::read(body, &mut reader)?;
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
        Ok((request, kept, Writer::new(blank(body), reader.toolbox), body.flag("stream")?))
    });
    let ((request, kept, writer, streams), ticket) = read.await?;
    let mut running = Running { writer, pool: pool.clone(), store, kept };
    running.writer.response["model"] = request.model.clone().into();
    let replies = Replies::one(&pool, ChatRequest { ticket, ..request });
    if streams {
        let events = match replies.stream().await {
            Ok((head, events)) => {
                running.writer.response["model"] = head.model.into();
                events
            }
            // Codex compacts its history only if it learns of a full context in this way.
            Err(failure) if failure.code == Code::ContextLengthExceeded => {
                stream::iter([(0, Err(failure))]).boxed()
            }
            Err(failure) => return Err(failure.into()),
        };
        return Ok(sse::respond(running, events));
    }
    let reply = replies.whole().await?.remove(0);
    let _room = crate::openai::reserve_for_logprobs(&pool, &reply.logprobs).await?;
    let writer = &mut running.writer;
    writer.response["model"] = reply.model.into();
    (writer.blocks, writer.logprobs) = (Blocks::whole(reply.deltas), reply.logprobs);
    writer.finish(&reply.summary);
    running.keep();
    Ok(Json(running.writer.response).into_response())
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
