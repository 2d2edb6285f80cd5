//! Turns a request's output format and tool choice into a Lark grammar for llguidance.

use serde_json::{Value, json};

use super::estimate::Estimate;
use super::unenforceable;
use crate::calls::{CallFormat, Tool};
use crate::stack::on_large_stack;
use crate::{Error, Result, Vocabulary};

/// A reply that must call a tool makes at most this many calls.
const MAX_FORCED_CALLS: usize = 8;

#[derive(Debug, Clone, PartialEq)]
pub enum OutputFormat {
    /// A JSON Schema.
    Json(Value),
    Regex(String),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// What a request requires of its reply.
#[derive(Debug, Clone, Default)]
pub struct Demands {
    pub format: Option<OutputFormat>,
    pub tool_choice: ToolChoice,
    /// The names of the only tools that may be called. The others stay in the prompt, for its cache.
    pub allowed_tools: Option<Vec<String>>,
    pub is_single_call: bool,
    /// The most tokens of reasoning.
    pub thinking_budget: Option<usize>,
}

pub(super) struct Grammar {
    pub lark: String,
    /// The reply is unconstrained until it has written this, and the grammar takes over from there.
    pub trigger: Option<&'static str>,
}

/// Whitespace is fixed, because a model that may pad JSON can pad it for ever.
fn json_rule(schema: &Value, is_lenient: bool) -> String {
    let mut schema = if *schema == true { json!({}) } else { schema.clone() };
    if let Some(fields) = schema.as_object_mut() {
        let options = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "lenient": is_lenient, "coerce_one_of": is_lenient});
        fields.insert("x-guidance".into(), options);
    }
    format!("%json {schema}")
}

fn regex_rule(pattern: &str) -> Result<String> {
    let (mut rule, mut is_escaped) = (String::from("/"), false);
    for letter in pattern.chars() {
        match letter {
            '/' if !is_escaped => rule.push_str("\\/"),
            '\n' => rule.push_str(if is_escaped { "n" } else { "\\n" }),
            _ => rule.push(letter),
        }
        is_escaped = letter == '\\' && !is_escaped;
    }
    // It would escape the closing slash, and the pattern would run on into the next rules.
    if is_escaped {
        return Err(unenforceable("the pattern ends in a lone backslash."));
    }
    Ok(rule + "/")
}

/// The schema that a call's arguments must match.
fn arguments_schema(tool: &Tool) -> Value {
    let mut schema = tool.parameters.clone();
    if let Some(fields) = schema.as_object_mut() {
        fields.insert("type".into(), "object".into());
        // Unless the schema says otherwise, a call has only the parameters that it lists.
        if !["anyOf", "oneOf", "allOf", "$ref"].iter().any(|key| fields.contains_key(*key)) {
            fields.entry("additionalProperties").or_insert(false.into());
        }
    }
    schema
}

/// Lark rules for one tool call: `open` is its opening marker, and `rest` is all that follows.
fn call_rules(tools: &[&Tool], format: CallFormat, vocabulary: &Vocabulary) -> String {
    let spelled = |marker: &str| match vocabulary.id(marker).filter(|&id| vocabulary.is_special(id))
    {
        Some(id) => format!("<[{id}]>"),
        None => json!(marker).to_string(),
    };
    let [open, close] = format.markers().map(spelled);
    let between = if format == CallFormat::Mistral { spelled("[ARGS]") } else { String::new() };
    let (mut rules, mut choices) = (format!("open: {open}\n"), Vec::new());
    for (index, tool) in tools.iter().enumerate() {
        let name = json!(tool.name);
        let (before, after) = match format {
            CallFormat::Tagged => (format!("\n{{\"name\": {name}, \"arguments\": "), "}\n"),
            CallFormat::Gemma => (format!("call:{}", tool.name), ""),
            CallFormat::Keyed | CallFormat::Mistral => (tool.name.clone(), ""),
            CallFormat::Python => (format!("[{}(", tool.name), ")]"),
            CallFormat::Bare => (format!("{{\"name\": {name}, \"parameters\": "), "}"),
        };
        let schema = arguments_schema(tool);
        choices.push(format!("{} {between} arguments_{index} {}", json!(before), json!(after)));
        rules += &format!("arguments_{index}: {}\n", json_rule(&schema, !tool.is_strict));
    }
    rules + &format!("rest: ({}) {close}\n", choices.join(" | "))
}

impl Demands {
    pub fn allows(&self, tool: &Tool) -> bool {
        self.allowed_tools.as_ref().is_none_or(|names| names.contains(&tool.name))
    }

    fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// The tools whose calls the grammar describes. None, if calls are unconstrained.
    fn constrained_tools<'a>(&self, tools: &'a [Tool]) -> Vec<&'a Tool> {
        match &self.tool_choice {
            ToolChoice::Named(name) => tools.iter().filter(|tool| tool.name == *name).collect(),
            _ if self.must_call()
                || self.format.is_some()
                || self.allowed_tools.is_some()
                || tools.iter().any(|tool| tool.is_strict) =>
            {
                tools.iter().filter(|tool| self.allows(tool)).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The memory that the grammar will need, or the limit that it is past.
    pub(crate) fn estimate(&self, tools: &[Tool]) -> Result<Estimate> {
        let (mut estimate, tools) = (Estimate::default(), self.constrained_tools(tools));
        if self.format.is_none() && tools.is_empty() {
            return Ok(estimate);
        }
        on_large_stack(|| {
            match &self.format {
                Some(OutputFormat::Json(schema)) => estimate.add_schema(schema.clone())?,
                Some(OutputFormat::Regex(pattern)) => estimate.add_pattern(pattern)?,
                None => {}
            }
            tools.iter().try_for_each(|tool| estimate.add_schema(arguments_schema(tool)))?;
            Ok(estimate)
        })
    }

    /// `None` if the reply is unconstrained.
    pub(super) fn grammar(
        &self,
        tools: &[Tool],
        calls: Option<CallFormat>,
        vocabulary: &Vocabulary,
    ) -> Result<Option<Grammar>> {
        let (offered, must_call) = (self.constrained_tools(tools), self.must_call());
        if (must_call || self.allowed_tools.is_some()) && offered.is_empty() {
            return Err(Error::InvalidRequest(
                "`tool_choice` asks for a tool that is not among the `tools`.".into(),
            ));
        }
        let answer = match &self.format {
            Some(OutputFormat::Json(schema)) => Some(json_rule(schema, false)),
            Some(OutputFormat::Regex(pattern)) => Some(regex_rule(pattern)?),
            None => None,
        };
        let Some(format) = calls.filter(|_| !offered.is_empty()) else {
            return Ok(answer.map(|answer| Grammar {
                lark: format!("start: answer\nanswer: {answer}\n"),
                trigger: None,
            }));
        };

        let is_single = self.is_single_call
            || format == CallFormat::Bare
            || matches!(self.tool_choice, ToolChoice::Named(_));
        let more = if is_single {
            String::new()
        } else {
            format!("(\"\\n\"? open rest){{0,{}}}", MAX_FORCED_CALLS - 1)
        };
        let (start, trigger) = match answer {
            _ if must_call => (format!("open rest {more}"), None),
            Some(answer) => (format!("answer | open rest {more}\nanswer: {answer}"), None),
            None if format == CallFormat::Bare => (r"/[^{\s](.|\n)*/ | rest".into(), None),
            None => (format!("rest {more}"), Some(format.markers()[0])),
        };
        Ok(Some(Grammar {
            lark: format!("start: {start}\n{}", call_rules(&offered, format, vocabulary)),
            trigger,
        }))
    }
}
