//! Rewrites tools, calls and results for templates that would drop or refuse them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde_json::{Value, json};

use crate::{Conversation, Message, Part, Role};

const INSTRUCTIONS: &str = "You can call these functions. To call one, write <tool_call>\n{\"name\": NAME, \"arguments\": OBJECT}\n</tool_call> and wait: its result will come inside <tool_response> tags.";

/// The plain format, in which tools, calls and results are all ordinary text.
pub(super) fn as_plain_text(conversation: &Conversation) -> Vec<Message> {
    let text = |text: &str| Part::Text(text.to_owned());
    let mut messages: Vec<Message> = Vec::new();
    let mut follows_result = false;
    for mut message in conversation.messages.iter().cloned() {
        let calls = message.fields.remove("tool_calls");
        for call in calls.iter().filter_map(Value::as_array).flatten().map(|call| &call["function"])
        {
            let separator = if message.texts().all(str::is_empty) { "" } else { "\n" };
            let (name, arguments) = (&call["name"], &call["arguments"]);
            message.parts.push(text(&format!("{separator}<tool_call>\n{{\"name\": {name}, \"arguments\": {arguments}}}\n</tool_call>")));
        }
        let is_result = message.role == Role::Tool;
        if is_result {
            message = Message::new(
                Role::User,
                [vec![text("<tool_response>\n")], message.parts, vec![text("\n</tool_response>")]]
                    .concat(),
            );
        }
        // Many templates insist that the roles alternate.
        match messages
            .last_mut()
            .filter(|last| (is_result || follows_result) && last.role == message.role)
        {
            Some(last) => last.parts.extend([text("\n")].into_iter().chain(message.parts)),
            None => messages.push(message),
        }
        follows_result = is_result;
    }
    if !conversation.tools.is_empty() {
        let listed = conversation.tools.iter().map(|tool| tool.to_json()["function"].to_string());
        let offer =
            [INSTRUCTIONS.to_owned()].into_iter().chain(listed).collect::<Vec<_>>().join("\n");
        match messages.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => system.parts.push(text(&format!("\n\n{offer}"))),
            None => messages.insert(0, Message::text(Role::System, offer)),
        }
    }
    messages
}

/// Moves the images of each run of tool results into a user turn after it.
pub(super) fn with_images_moved(messages: &[Message]) -> Vec<Message> {
    let (mut moved, mut images) = (Vec::new(), Vec::new());
    for (index, mut message) in messages.iter().cloned().enumerate() {
        if message.role == Role::Tool {
            for part in message.parts.iter_mut().filter(|part| matches!(part, Part::Image(_))) {
                images.push(std::mem::replace(part, Part::Text("[The image follows.]".into())));
            }
        } else if message.role == Role::User {
            message.parts.splice(..0, images.drain(..));
        }
        moved.push(message);
        if !images.is_empty()
            && messages
                .get(index + 1)
                .is_none_or(|next| !matches!(next.role, Role::Tool | Role::User))
        {
            moved.push(Message::new(Role::User, std::mem::take(&mut images)));
        }
    }
    moved
}

/// For templates in which a user's turn may not follow a tool's result.
pub(super) fn with_results_answered(messages: &[Message]) -> Vec<Message> {
    let mut answered: Vec<Message> = Vec::new();
    for message in messages {
        if message.role == Role::User && answered.last().is_some_and(|last| last.role == Role::Tool)
        {
            answered.push(Message::text(Role::Assistant, "I have the result."));
        }
        answered.push(message.clone());
    }
    answered
}

/// Mistral's templates take only ids of nine letters and digits.
pub(super) fn shorten_ids(fields: &mut serde_json::Map<String, Value>) {
    let shorten = |id: &mut Value| {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(id.to_string());
        *id = format!("{:09x}", hash >> 28).into();
    };
    fields.get_mut("tool_call_id").into_iter().for_each(shorten);
    let calls = fields.get_mut("tool_calls").and_then(Value::as_array_mut);
    calls.into_iter().flatten().filter_map(|call| call.get_mut("id")).for_each(shorten);
}

/// Appends a message's calls to its content, as [`crate::CallFormat::Python`] spells them.
pub(super) fn write_python_calls(fields: &mut serde_json::Map<String, Value>) {
    let Some(Value::Array(calls)) = fields.remove("tool_calls") else { return };
    let spell = |call: &Value| {
        let arguments = call["function"]["arguments"].as_object().into_iter().flatten();
        let keywords: Vec<_> = arguments.map(|(key, value)| format!("{key}={value}")).collect();
        format!(
            "{}({})",
            call["function"]["name"].as_str().unwrap_or_default(),
            keywords.join(", ")
        )
    };
    let [open, close] = crate::CallFormat::Python.markers();
    let text = format!("{open}[{}]{close}", calls.iter().map(spell).collect::<Vec<_>>().join(", "));
    match fields.get_mut("content") {
        Some(Value::String(content)) => content.push_str(&text),
        Some(Value::Array(parts)) => parts.push(json!({"type": "text", "text": text})),
        _ => {}
    }
}

pub(super) const PROBE_NAME: &str = "probe_tool";
pub(super) const PROBE_TEXTS: [&str; 3] = ["Probe7Description", "Probe7Argument", "Probe7Result"];

/// The template variables for a test conversation with a tool, a call, and `content` as its result.
pub(super) fn probe(content: Value) -> [(String, Value); 2] {
    let [description, argument, _] = PROBE_TEXTS;
    let parameters = json!({"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]});
    let call = json!({"id": "probe0001", "type": "function", "function": {"name": PROBE_NAME, "arguments": {"x": argument}}});
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": content, "tool_call_id": "probe0001", "name": PROBE_NAME},
    ]);
    let tools = json!([{"type": "function", "function": {"name": PROBE_NAME, "description": description, "parameters": parameters}}]);
    [("messages".into(), messages), ("tools".into(), tools)]
}
