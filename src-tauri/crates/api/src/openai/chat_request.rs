//! Reads a chat completion request.

use perch_pool::{ChatRequest, Message, Result, Role, Tool};

use super::parts;
use crate::attachments::AttachmentReader;
use crate::common;
use crate::fields::Fields;
use crate::tools::{self, add_call};

pub(crate) fn read(body: &Fields, images: &AttachmentReader) -> Result<ChatRequest> {
    if !body.children("functions")?.is_empty() {
        return Err(body.invalid("functions", "is not supported; use `tools`"));
    }
    if body.strings("modalities")?.iter().any(|modality| modality != "text") {
        return Err(body.invalid("modalities", "may hold only \"text\""));
    }
    body.refuse(&["audio", "web_search_options"])?;
    let max_tokens = common::max_tokens(body, "max_tokens")?;
    let mut request =
        common::request(body, common::max_tokens(body, "max_completion_tokens")?.or(max_tokens))?;
    let top_logprobs = body.get::<usize>("top_logprobs")?;
    request.logprobs =
        (body.flag("logprobs")? || top_logprobs > Some(0)).then_some(top_logprobs.unwrap_or(0));
    request.conversation.tools =
        body.children("tools")?.iter().map(function).collect::<Result<_>>()?;
    tools::read_choice(body, &mut request, |entry| Ok(vec![function(entry)?.name]))?;
    images.allow_placeholders(!request.conversation.tools.is_empty());
    common::read_format(body, "response_format", &mut request)?;
    common::read_effort(body, "reasoning_effort", &mut request)?;
    request.conversation.continues_reply = body.flag("continue_final_message")?;
    request.conversation.messages = body
        .children("messages")?
        .iter()
        .map(|fields| message(fields, images))
        .collect::<Result<_>>()?;
    request.omitted = images.omitted();
    Ok(request)
}

fn function(fields: &Fields) -> Result<Tool> {
    match fields.get("type")?.unwrap_or("function") {
        "function" => {
            tools::tool(fields.child("function")?.as_ref().unwrap_or(fields), "parameters")
        }
        other => {
            Err(fields
                .invalid("type", &format!("is \"{other:.60}\"; this route takes only functions")))
        }
    }
}

fn message(fields: &Fields, images: &AttachmentReader) -> Result<Message> {
    let role = parts::role(fields)?;
    let is_silent = matches!(role, Role::Assistant | Role::Tool) && fields.raw("content").is_null();
    if fields.raw("images").as_array().is_some_and(|images| !images.is_empty()) {
        return Err(fields.invalid(
            "images",
            "is not read; send each image as an `image_url` part of `content`",
        ));
    }
    let mut message = Message::new(
        role,
        if is_silent { Vec::new() } else { parts::content(fields, "content", images)? },
    );
    for name in ["name", "tool_call_id", "reasoning_content"] {
        message.fields.extend(fields.get::<&str>(name)?.map(|text| (name.into(), text.into())));
    }
    // vLLM's, Ollama's and OpenRouter's name for it.
    if let Some(text) = fields.raw("reasoning").as_str() {
        message.fields.entry("reasoning_content").or_insert(text.into());
    }
    for call in fields.children("tool_calls")? {
        let function =
            call.child("function")?.ok_or_else(|| call.invalid("function", "is missing"))?;
        add_call(
            &mut message,
            call.raw("id"),
            function.require("name")?,
            function.raw("arguments"),
        );
    }
    Ok(message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn any_json() -> impl Strategy<Value = Value> {
        let word = "role|content|type|text|user|assistant|image_url|url|tool_calls|function|name|[a-z]{0,2}";
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<i64>().prop_map(Value::from),
            word.prop_map(Value::from)
        ];
        leaf.prop_recursive(4, 32, 4, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((word, inner), 0..4)
                    .prop_map(|fields| fields.into_iter().collect()),
            ]
        })
    }

    proptest! {
        #[test]
        fn a_malformed_field_is_named(name in "messages|stop|seed|logit_bias|top_k|tools|tool_choice|response_format", value in any_json()) {
            let body = json!({&name: value});
            if let Err(failure) = read(&Fields::new(body.as_object().unwrap()), &AttachmentReader::default()) {
                prop_assert!(failure.message.contains(&name), "{}", failure.message);
            }
        }
    }
}
