//! Tools and calls, as several protocols spell them.

use perch_pool::{ChatRequest, Failure, Message, Result, Tool, ToolChoice};
use serde_json::{Value, json};

use crate::fields::Fields;

/// `schema` names the field that holds its parameters.
pub(crate) fn tool(fields: &Fields, schema: &str) -> Result<Tool> {
    let parameters = fields.child(schema)?.map(|_| fields.raw(schema).clone());
    Ok(Tool {
        name: fields.require("name")?,
        description: fields.get("description")?.unwrap_or_default(),
        parameters: parameters.unwrap_or_else(|| json!({"type": "object", "properties": {}})),
        is_strict: fields.flag("strict")?,
        is_deferred: false,
    })
}

/// For a tool that the protocol's own servers run, such as a web search.
pub(crate) fn hosted(fields: &Fields) -> Failure {
    let kind = fields.raw("type").as_str().unwrap_or_default();
    fields
        .invalid("type", &format!("is \"{kind:.60}\"; Perch calls only tools that the client runs"))
}

/// OpenAI's `tool_choice`. `names` gives the names of the tools that an entry stands for.
pub(crate) fn read_choice(
    body: &Fields,
    request: &mut ChatRequest,
    names: impl Fn(&Fields) -> Result<Vec<String>>,
) -> Result<()> {
    let mode = |fields: &Fields, name: &str| match fields.get(name)?.unwrap_or("auto") {
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "required" => Ok(ToolChoice::Required),
        _ => Err(fields.invalid(name, "must be auto, none, required or a tool")),
    };
    let demands = &mut request.demands;
    if body.raw("tool_choice").is_string() {
        demands.tool_choice = mode(body, "tool_choice")?;
        return Ok(());
    }
    let Some(choice) = body.child("tool_choice")? else { return Ok(()) };
    if choice.raw("type") != "allowed_tools" {
        demands.tool_choice =
            ToolChoice::Named(names(&choice)?.pop().ok_or_else(|| hosted(&choice))?);
        return Ok(());
    }
    let allowed = choice.child("allowed_tools")?.unwrap_or(choice);
    let lists: Vec<_> = allowed.children("tools")?.iter().map(names).collect::<Result<_>>()?;
    match (mode(&allowed, "mode")?, lists.concat()) {
        (ToolChoice::Auto, names) if names.is_empty() => demands.tool_choice = ToolChoice::None,
        (mode, names) => (demands.tool_choice, demands.allowed_tools) = (mode, Some(names)),
    }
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
