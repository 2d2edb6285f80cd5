//! Reads the bodies of `/api/chat` and `/api/generate`.

use perch_pool::{ChatRequest, Message, OutputFormat, Part, RawInput, Result, Role};
use serde_json::{Value, json};

use super::{model_name, options};
use crate::attachments::AttachmentReader;
use crate::fields::Fields;
use crate::{common, tools};

/// A call that no result has answered yet.
struct OpenCall {
    id: String,
    name: String,
}

pub(super) fn chat(body: &Fields, images: &AttachmentReader) -> Result<ChatRequest> {
    if !body.strings("images")?.is_empty() {
        return Err(body.invalid("images", "belongs in a message"));
    }
    let mut request = shared_fields(body)?;
    let conversation = &mut request.conversation;
    for tool in body.children("tools")? {
        if !matches!(tool.get("type")?, None | Some("" | "function")) {
            return Err(tool.invalid("type", "must be function"));
        }
        conversation.tools.push(tools::tool(&function(&tool)?, "parameters")?);
    }
    images.allow_placeholders(!conversation.tools.is_empty());
    let mut open_calls = Vec::new();
    for (index, fields) in body.children("messages")?.iter().enumerate() {
        conversation.messages.push(message(fields, index, images, &mut open_calls)?);
    }
    let ends_in_reply =
        conversation.messages.last().is_some_and(|last| last.role == Role::Assistant);
    conversation.continues_reply = ends_in_reply && open_calls.is_empty();
    request.omitted = images.omitted();
    Ok(request)
}

pub(super) fn generate(body: &Fields, images: &AttachmentReader) -> Result<ChatRequest> {
    body.refuse(&["width", "height", "steps"])?;
    for (name, advice) in [
        ("suffix", "write the model's fill-in-the-middle tokens into a `raw` prompt"),
        ("template", "write the whole prompt, and set `raw`"),
        ("context", "send the earlier turns to /api/chat"),
    ] {
        if ![Value::Null, json!(""), json!([])].contains(body.raw(name)) {
            return Err(body.invalid(name, &format!("is not supported; {advice}")));
        }
    }
    let (mut request, system) = (shared_fields(body)?, text(body, "system")?);
    if body.flag("raw")? {
        if system.is_some() || !body.strings("images")?.is_empty() {
            return Err(body
                .invalid("raw", "leaves out the chat template, which `system` and `images` need"));
        }
        request.raw_prompt = text(body, "prompt")?.map(|prompt| RawInput::Text(prompt.into()));
    } else if let parts = parts(body, "prompt", images)?
        && !parts.is_empty()
    {
        let system = system.map(|system| Message::text(Role::System, system));
        request.conversation.messages =
            system.into_iter().chain([Message::new(Role::User, parts)]).collect();
    }
    Ok(request)
}

fn shared_fields(body: &Fields) -> Result<ChatRequest> {
    let mut request = ChatRequest { model: model_name(body)?, ..Default::default() };
    options::read(body, &mut request)?;
    request.options.max_image_side = body.get("max_image_side")?;
    request.options.chat_template_kwargs = body.get("chat_template_kwargs")?;
    match body.raw("think") {
        Value::Null => {}
        Value::Bool(thinks) => request.options.enable_thinking = Some(*thinks),
        Value::String(_) => common::read_effort(body, "think", &mut request)?,
        _ => return Err(body.invalid("think", "must be true, false or a level such as low")),
    }
    request.demands.format = match body.raw("format") {
        none if none.is_null() || none == "" => None,
        any if any == "json" => Some(OutputFormat::Json(json!({"type": "object"}))),
        schema @ Value::Object(_) => Some(OutputFormat::Json(schema.clone())),
        _ => return Err(body.invalid("format", "must be \"json\" or a JSON Schema")),
    };
    let alternatives = body.get("top_logprobs")?.unwrap_or(0);
    request.logprobs = (body.flag("logprobs")? || alternatives > 0).then_some(alternatives);
    Ok(request)
}

/// Clients that are written in Go send an empty string for a field that they do not set.
fn text<'a>(fields: &Fields<'a>, name: &str) -> Result<Option<&'a str>> {
    Ok(fields.get::<&str>(name)?.filter(|text| !text.is_empty()))
}

fn function<'a>(fields: &Fields<'a>) -> Result<Fields<'a>> {
    fields.child("function")?.ok_or_else(|| fields.invalid("function", "is missing"))
}

/// The `images`, and then the text under `name`.
fn parts(fields: &Fields, name: &str, images: &AttachmentReader) -> Result<Vec<Part>> {
    let sources: Vec<&str> = fields.get("images")?.unwrap_or_default();
    let image = |(index, source)| {
        images.read_image_or_file(source, &fields.at(&format!("images[{index}]")))
    };
    let text = text(fields, name)?.map(|text| Ok(Part::Text(text.into())));
    sources.into_iter().enumerate().map(image).chain(text).collect()
}

/// Chat templates pair results with calls by id or by name. Ollama's messages need have neither,
/// so a call without an id gets one from its place, and a result answers the first call that fits.
fn message(
    fields: &Fields,
    index: usize,
    images: &AttachmentReader,
    open_calls: &mut Vec<OpenCall>,
) -> Result<Message> {
    let role = match &*fields.require::<&str>("role")?.to_lowercase() {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => return Err(fields.invalid("role", "must be system, user, assistant or tool")),
    };
    let mut message = Message::new(role, parts(fields, "content", images)?);
    let mut set = |name: &str, value: Option<&str>| {
        message.fields.extend(value.map(|value| (name.to_owned(), value.into())));
    };
    set("reasoning_content", text(fields, "thinking")?);
    if role == Role::Tool {
        let (id, name) = (text(fields, "tool_call_id")?, text(fields, "tool_name")?);
        let by_id = open_calls.iter().position(|call| Some(&*call.id) == id);
        let by_name =
            || open_calls.iter().position(|call| name.is_none_or(|name| name == call.name));
        let call = by_id.or_else(by_name).map(|at| open_calls.remove(at));
        set("tool_call_id", call.as_ref().map(|call| &*call.id).or(id));
        set("name", name.or(call.as_ref().map(|call| &*call.name)));
    } else {
        open_calls.clear();
    }
    for (number, call) in fields.children("tool_calls")?.iter().enumerate() {
        let id = text(call, "id")?.map_or_else(|| format!("call_{index}_{number}"), String::from);
        let function = function(call)?;
        let name: &str = function.require("name")?;
        tools::add_call(&mut message, &json!(id), name, function.raw("arguments"));
        open_calls.push(OpenCall { id, name: name.into() });
    }
    Ok(message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_result_gets_the_id_of_a_call_of_its_own(
            (called, answered) in prop::collection::vec("[abc]", 1..5)
                .prop_flat_map(|names| (Just(names.clone()), Just(names).prop_shuffle())),
        ) {
            let calls: Value = called.iter().map(|name| json!({"function": {"name": name}})).collect();
            let results = answered.iter().map(|name| json!({"role": "tool", "tool_name": name}));
            let messages: Value = [json!({"role": "assistant", "tool_calls": calls})].into_iter().chain(results).collect();
            let body = json!({"messages": messages});
            let request = chat(&Fields::new(body.as_object().unwrap()), &AttachmentReader::default()).unwrap();
            let (reply, results) = request.conversation.messages.split_first().unwrap();
            let mut calls = reply.fields["tool_calls"].as_array().unwrap().clone();
            for result in results {
                let at = calls.iter().position(|call| call["id"] == result.fields["tool_call_id"]).unwrap();
                prop_assert_eq!(&calls.remove(at)["function"]["name"], &result.fields["name"]);
            }
        }
    }
}
