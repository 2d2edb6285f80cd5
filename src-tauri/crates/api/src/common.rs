//! Fields that several protocols spell alike.

use std::collections::BTreeMap;

use perch_pool::{
    ChatRequest, Hold, Message, ModelSettings, OutputFormat, Pool, Result, Ticket, Tool, ToolChoice,
};
use serde_json::{Value, json};

use crate::fields::Fields;

/// Smaller answers pass as the process's overhead.
const UNCOUNTED_ANSWER_BYTES: u64 = 1 << 20;
/// A number in an answer: its node, and its text.
pub(crate) const NUMBER_JSON_BYTES: u64 = 128;

/// Memory to write a large answer in.
pub(crate) async fn reserve_for_answer(pool: &Pool, bytes: u64) -> Result<Option<Hold>> {
    if bytes <= UNCOUNTED_ANSWER_BYTES {
        return Ok(None);
    }
    pool.reserve(&Ticket::default(), bytes, "Writing the answer").await.map(Some)
}

/// A request with its model and sampling options, and no messages yet.
pub(crate) fn request(body: &Fields, max_tokens: Option<u32>) -> Result<ChatRequest> {
    if body.get::<u32>("n")?.is_some_and(|count| count != 1) {
        return Err(body.invalid("n", "must be 1; send a request for each reply"));
    }
    let options = ModelSettings {
        max_tokens,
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
    };
    let mut request = ChatRequest {
        model: body.get("model")?.unwrap_or_default(),
        options,
        frequency_penalty: body.get("frequency_penalty")?,
        logit_bias: logit_bias(body)?,
        seed: body
            .get::<u64>("seed")
            .or_else(|_| body.get::<i64>("seed").map(|seed| seed.map(i64::cast_unsigned)))?,
        stop: body.strings("stop")?,
        ..ChatRequest::default()
    };
    request.demands.format = vllm_format(body)?;
    request.demands.is_single_call = body.get("parallel_tool_calls")? == Some(false);
    Ok(request)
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

/// `structured_outputs`, and the older `guided_*` fields.
fn vllm_format(body: &Fields) -> Result<Option<OutputFormat>> {
    let nested = body.child("structured_outputs")?;
    let (fields, prefix) = nested.as_ref().map_or((body, "guided_"), |nested| (nested, ""));
    let [schema, regex, choice, grammar] =
        ["json", "regex", "choice", "grammar"].map(|name| format!("{prefix}{name}"));
    if !fields.raw(&grammar).is_null() {
        return Err(fields.invalid(&grammar, "is not supported; use a JSON Schema or a regex"));
    }
    let choices = fields.get::<Vec<&str>>(&choice)?.map(|choices| {
        let spelled = |text: &str| {
            text.chars().map(|letter| format!("\\u{{{:x}}}", u32::from(letter))).collect::<String>()
        };
        choices.into_iter().map(spelled).collect::<Vec<_>>().join("|")
    });
    let pattern = fields.get(&regex)?.or(choices).map(OutputFormat::Regex);
    Ok(pattern.or(fields.child(&schema)?.map(|_| OutputFormat::Json(fields.raw(&schema).clone()))))
}

/// `response_format`, `text.format` or `output_config.format`.
pub(crate) fn read_format(parent: &Fields, name: &str, request: &mut ChatRequest) -> Result<()> {
    let Some(fields) = parent.child(name)? else { return Ok(()) };
    request.demands.format = Some(match fields.require("type")? {
        "text" => return Ok(()),
        "json_object" => OutputFormat::Json(json!({"type": "object"})),
        "json_schema" => OutputFormat::Json(
            fields.child("json_schema")?.as_ref().unwrap_or(&fields).require("schema")?,
        ),
        "regex" => {
            OutputFormat::Regex(fields.get("pattern")?.map_or_else(|| fields.require("regex"), Ok)?)
        }
        _ => return Err(fields.invalid("type", "must be text, json_object, json_schema or regex")),
    });
    Ok(())
}

/// An effort of `none` turns reasoning off. Any other turns it on, and reaches the chat template.
pub(crate) fn read_effort(fields: &Fields, name: &str, request: &mut ChatRequest) -> Result<()> {
    let Some(effort) = fields.get::<&str>(name)? else { return Ok(()) };
    request.options.enable_thinking.get_or_insert(effort != "none");
    if effort != "none" {
        let variables = request.options.chat_template_kwargs.get_or_insert_default();
        variables.entry("reasoning_effort").or_insert(effort.into());
    }
    Ok(())
}

/// `schema` names the field that holds its parameters.
pub(crate) fn tool(fields: &Fields, schema: &str) -> Result<Tool> {
    let parameters = fields.child(schema)?.map(|_| fields.raw(schema).clone());
    Ok(Tool {
        name: fields.require("name")?,
        description: fields.get("description")?.unwrap_or_default(),
        parameters: parameters.unwrap_or_else(|| json!({"type": "object", "properties": {}})),
        is_strict: fields.flag("strict")?,
    })
}

/// OpenAI's `tools` and `tool_choice`: nested under `function` for chat, and flat for Responses.
pub(crate) fn read_functions(body: &Fields, request: &mut ChatRequest) -> Result<()> {
    let function = |fields: &Fields<'_>| match fields.get("type")?.unwrap_or("function") {
        "function" => tool(fields.child("function")?.as_ref().unwrap_or(fields), "parameters"),
        other => Err(fields.invalid(
            "type",
            &format!("is \"{other:.60}\"; Perch calls only functions that the client runs"),
        )),
    };
    request.conversation.tools =
        body.children("tools")?.iter().map(function).collect::<Result<_>>()?;
    request.demands.tool_choice = match body.raw("tool_choice").as_str() {
        Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("required") => ToolChoice::Required,
        Some(_) => {
            return Err(body.invalid("tool_choice", "must be auto, none, required or a function"));
        }
        None => body
            .child("tool_choice")?
            .as_ref()
            .map(function)
            .transpose()?
            .map_or(ToolChoice::Auto, |tool| ToolChoice::Named(tool.name)),
    };
    Ok(())
}

/// Templates expect the arguments as an object.
pub(crate) fn add_call(message: &mut Message, id: &Value, name: &str, arguments: &Value) {
    let arguments = match arguments {
        Value::String(text) if !text.trim().is_empty() => serde_json::from_str(text)
            .ok()
            .filter(Value::is_object)
            .unwrap_or_else(|| json!({"arguments": text})),
        Value::Object(_) => arguments.clone(),
        _ => json!({}),
    };
    if let Value::Array(calls) = message.fields.entry("tool_calls").or_insert(json!([])) {
        calls.push(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}));
    }
}
