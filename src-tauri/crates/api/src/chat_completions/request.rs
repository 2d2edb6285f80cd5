//! Reads a chat completion request. Unknown fields are ignored; a known one that Perch cannot
//! honour is an error.

use std::collections::BTreeMap;

use perch_pool::{ChatRequest, Conversation, Message, ModelSettings, Part, Result, Role};
use serde_json::{Value, json};

use super::response::Style;
use crate::fields::Fields;
use crate::images;

pub(crate) fn read(body: &Fields) -> Result<(ChatRequest, Style)> {
    refuse_unsupported(body)?;
    let top_logprobs = body.get::<usize>("top_logprobs")?;
    let style = Style {
        streams: body.flag("stream")?,
        streams_usage: body
            .child("stream_options")?
            .map_or(Ok(false), |options| options.flag("include_usage"))?,
        has_logprobs: body.flag("logprobs")? || top_logprobs > Some(0),
    };
    let messages = body.children("messages")?.iter().map(message).collect::<Result<_>>()?;
    let request = ChatRequest {
        model: body.get("model")?.unwrap_or_default(),
        conversation: Conversation::new(messages),
        options: options(body)?,
        frequency_penalty: body.get("frequency_penalty")?,
        logit_bias: logit_bias(body)?,
        seed: body
            .get::<u64>("seed")
            .or_else(|_| body.get::<i64>("seed").map(|seed| seed.map(i64::cast_unsigned)))?,
        stop: body.strings("stop")?,
        logprobs: style.has_logprobs.then_some(top_logprobs.unwrap_or(0)),
    };
    Ok((request, style))
}

fn options(body: &Fields) -> Result<ModelSettings> {
    Ok(ModelSettings {
        max_tokens: body.get("max_completion_tokens")?.or(body.get("max_tokens")?),
        temperature: body.get("temperature")?,
        top_p: body.get("top_p")?,
        // vLLM's clients turn it off with -1.
        top_k: if body.raw("top_k") == -1 { Some(0) } else { body.get("top_k")? },
        min_p: body.get("min_p")?,
        repetition_penalty: body.get("repetition_penalty")?,
        presence_penalty: body.get("presence_penalty")?,
        enable_thinking: body.get("enable_thinking")?,
        max_image_side: body.get("max_image_side")?,
        chat_template_kwargs: body.get("chat_template_kwargs")?,
        ..ModelSettings::default()
    })
}

fn logit_bias(body: &Fields) -> Result<Vec<(u32, f32)>> {
    let biases: BTreeMap<&str, f32> = body.get("logit_bias")?.unwrap_or_default();
    let by_id = |(token, bias): (&str, f32)| Some((token.parse().ok()?, bias));
    biases
        .into_iter()
        .map(by_id)
        .collect::<Option<_>>()
        .ok_or_else(|| body.invalid("logit_bias", "must be keyed by token ids"))
}

fn refuse_unsupported(body: &Fields) -> Result<()> {
    if body.get::<u32>("n")?.is_some_and(|count| count != 1) {
        return Err(body.invalid("n", "must be 1; send a request for each reply"));
    }
    for name in ["tools", "functions"] {
        if !body.children(name)?.is_empty() && body.raw("tool_choice") != "none" {
            return Err(body.invalid(name, "is not supported: Perch does not call tools"));
        }
    }
    if body.child("response_format")?.is_some_and(|format| format.raw("type") != "text") {
        return Err(body.invalid("response_format", "is not supported: Perch writes plain text"));
    }
    if body.strings("modalities")?.iter().any(|modality| modality != "text") {
        return Err(body.invalid("modalities", "may hold only \"text\""));
    }
    Ok(())
}

fn message(fields: &Fields) -> Result<Message> {
    let role = match fields.require("role")? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        _ => {
            return Err(
                fields.invalid("role", "must be system, developer, user, assistant or tool")
            );
        }
    };
    let parts = match fields.raw("content") {
        Value::String(text) => vec![Part::Text(text.clone())],
        Value::Null if role == Role::Assistant => Vec::new(),
        Value::Array(_) => fields.children("content")?.iter().map(part).collect::<Result<_>>()?,
        _ => return Err(fields.invalid("content", "must be a string or a list of parts")),
    };
    if fields.raw("images").as_array().is_some_and(|images| !images.is_empty()) {
        return Err(fields.invalid(
            "images",
            "is not read; send each image as an `image_url` part of `content`",
        ));
    }
    let mut message = Message::new(role, parts);
    for name in ["name", "tool_call_id", "reasoning_content"] {
        message.fields.extend(fields.get::<&str>(name)?.map(|text| (name.into(), text.into())));
    }
    let calls = fields.children("tool_calls")?.iter().map(tool_call).collect::<Result<Vec<_>>>()?;
    if !calls.is_empty() {
        message.fields.insert("tool_calls".into(), calls.into());
    }
    Ok(message)
}

fn part(fields: &Fields) -> Result<Part> {
    match fields.require("type")? {
        "text" | "input_text" | "output_text" => Ok(Part::Text(fields.require("text")?)),
        "refusal" => Ok(Part::Text(fields.require("refusal")?)),
        "image_url" | "input_image" => {
            let source = fields.raw("image_url");
            let url = source.as_str().or(source["url"].as_str());
            let url = url.ok_or_else(|| {
                fields.invalid("image_url", "must be a URL, or an object with a `url`")
            })?;
            images::from_url(url).map(Part::Image).map_err(|failure| failure.about(fields.place()))
        }
        other => Err(fields.invalid(
            "type",
            &format!("is \"{other:.60}\"; Perch reads `text` and `image_url` parts"),
        )),
    }
}

/// Templates expect the arguments as an object.
fn tool_call(fields: &Fields) -> Result<Value> {
    let function =
        fields.child("function")?.ok_or_else(|| fields.invalid("function", "is missing"))?;
    let arguments = match function.raw("arguments") {
        Value::String(text) if !text.trim().is_empty() => serde_json::from_str(text)
            .ok()
            .filter(Value::is_object)
            .unwrap_or_else(|| json!({"arguments": text})),
        object @ Value::Object(_) => object.clone(),
        _ => json!({}),
    };
    let name: &str = function.require("name")?;
    Ok(
        json!({"id": fields.raw("id"), "type": "function", "function": {"name": name, "arguments": arguments}}),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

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
        fn a_malformed_field_is_named(name in "messages|stop|seed|logit_bias|top_k|stream_options|tools", value in any_json()) {
            let body = json!({&name: value});
            if let Err(failure) = read(&Fields::new(body.as_object().unwrap())) {
                prop_assert!(failure.message.contains(&name), "{}", failure.message);
            }
        }
    }
}
