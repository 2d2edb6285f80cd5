//! Renders a conversation in the form in which a chat template takes messages, tools and images.

use perch_checkpoint::Checkpoint;
use serde_json::{Map, Value, json};

use super::history::{TurnRules, with_images_moved};
use super::reply_rules::THINKING;
use super::{schemas, tools};
use crate::{
    CallFormat, ChatTemplate, Conversation, Message, Part, Result, Role, Tool, Vocabulary, harmony,
};

const TOKEN_NAMES: [&str; 4] = ["bos_token", "eos_token", "pad_token", "unk_token"];
/// With one of these, the request has told the template what to do with earlier reasoning.
const HISTORY_SWITCHES: [&str; 3] =
    ["preserve_thinking", "clear_thinking", "truncate_history_thinking"];

#[derive(Debug)]
pub(super) struct TemplateFormat {
    jinja: ChatTemplate,
    pub source_bytes: usize,
    /// `bos_token`, `eos_token` and the like.
    named_tokens: Map<String, Value>,
    /// A message's `content` may be a string. If not, even plain text is a list of parts.
    pub takes_strings: bool,
    pub rules: TurnRules,
    /// It can write an image inside a tool's result.
    pub takes_result_images: bool,
    /// No token stands between the system message and the user's.
    pub folds_system: bool,
    /// It lists tools, but leaves the calls to the message's text.
    pub omits_calls: bool,
    /// Nor does anything show in which format the model writes calls, so Perch has to tell it.
    pub needs_call_instructions: bool,
    /// Replies are in the harmony format.
    pub is_harmony: bool,
    /// It reads earlier reasoning from a message's `thinking`, and not its `reasoning_content`.
    pub reads_thinking: bool,
    /// It ignores `enable_thinking`, and looks for `/no_think` in the messages.
    pub reads_no_think: bool,
    /// A new turn of the user's changes how it writes the earlier ones.
    pub rewrites_history: bool,
    /// It refuses to have reasoning turned off, or has only levels of it.
    pub always_thinks: bool,
    /// The levels of `reasoning_effort` that it knows, as indices into `EFFORTS`.
    pub efforts: Vec<usize>,
    /// `None` if it drops tools, or writes calls in a format that Perch does not read.
    pub calls: Option<CallFormat>,
    pub thinking: Option<[&'static str; 2]>,
}

pub(super) struct Rendered {
    pub text: String,
    /// The same without the generation prompt.
    pub closed: String,
    /// The format that the prompt tells the model to write calls in.
    pub calls: CallFormat,
}

impl TemplateFormat {
    /// `None` if the checkpoint has no chat template.
    pub fn open(
        checkpoint: &Checkpoint,
        vocabulary: &Vocabulary,
    ) -> perch_checkpoint::Result<Option<Self>> {
        let Some(source) = checkpoint.chat_template()? else { return Ok(None) };
        let mut template = Self {
            jinja: ChatTemplate::new(&source)?,
            source_bytes: source.len(),
            named_tokens: named_tokens(checkpoint)?,
            takes_strings: true,
            rules: TurnRules::default(),
            takes_result_images: false,
            folds_system: false,
            omits_calls: false,
            needs_call_instructions: false,
            is_harmony: [harmony::CHANNEL, harmony::MESSAGE].iter().all(|own| source.contains(own)),
            reads_thinking: false,
            reads_no_think: false,
            rewrites_history: false,
            always_thinks: false,
            efforts: Vec::new(),
            calls: None,
            thinking: THINKING
                .into_iter()
                .find(|(sign, _)| source.contains(sign))
                .map(|(_, markers)| markers),
        };
        template.probe(&source, vocabulary);
        Ok(Some(template))
    }

    pub fn named_token(&self, name: &str) -> Option<&str> {
        self.named_tokens.get(name)?.as_str()
    }

    pub fn render(
        &self,
        conversation: &Conversation,
        escape: &dyn Fn(&str) -> String,
    ) -> Result<Rendered> {
        let messages = &conversation.messages
            [..conversation.messages.len() - conversation.begun_reply().iter().len()];
        let is_agent = !conversation.tools.is_empty();
        let listed: Vec<_> = conversation.tools.iter().filter(|tool| !tool.is_deferred).collect();
        let moved = |moves_results: bool| {
            with_images_moved(
                messages,
                |role| if role == Role::Tool { moves_results } else { is_agent },
            )
        };
        let finish = |mut messages: Vec<Message>, offered: Option<Value>, calls| {
            let mut variables = Map::from_iter(offered.map(|offered| ("tools".into(), offered)));
            variables.extend(conversation.template_variables.clone());
            self.choose_effort(&mut variables);
            self.switch_off(&mut messages, &variables);
            let messages = self.rules.arrange(messages);
            let values: Vec<_> = messages.iter().map(|own| self.message(own, escape)).collect();
            let in_episodes = is_agent
                && self.rewrites_history
                && !HISTORY_SWITCHES.iter().any(|name| variables.contains_key(*name));
            let joined = in_episodes.then(|| self.write_episodes(&messages, &values, &variables));
            let [closed, open] = match joined.flatten() {
                Some(texts) => texts,
                None => {
                    let open = self.write(values.clone(), &variables, true)?;
                    [self.write(values, &variables, false).unwrap_or_else(|_| open.clone()), open]
                }
            };
            Ok(Rendered { text: open, closed, calls })
        };
        let as_plain_text =
            || finish(tools::as_plain_text(moved(false), &listed), None, CallFormat::Tagged);
        let Some(format) = self.calls else { return as_plain_text() };
        let in_own_format = |tools: &[&Tool]| {
            let mut messages = moved(!self.takes_result_images);
            if self.needs_call_instructions && is_agent {
                tools::explain_calls(&mut messages);
            }
            let offered = tools.iter().map(|tool| escape_strings(&tool.to_json(), escape));
            finish(messages, (!tools.is_empty()).then(|| offered.collect()), format)
        };
        // Some templates fail on a schema that their authors did not foresee.
        let writable = |&tool: &&Tool| match self.takes_tool(tool) {
            true => tool.clone(),
            false => Tool { parameters: schemas::plain(&tool.parameters), ..tool.clone() },
        };
        in_own_format(&listed)
            .or_else(|_: crate::Error| {
                let tools: Vec<Tool> = listed.iter().map(writable).collect();
                in_own_format(&tools.iter().collect::<Vec<_>>())
            })
            .or_else(|_| as_plain_text())
    }

    /// Runs the template on the messages as they are.
    pub(super) fn write(
        &self,
        messages: Vec<Value>,
        variables: &Map<String, Value>,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let mut all = self.named_tokens.clone();
        all.extend([("tools".into(), Value::Null), ("documents".into(), Value::Null)]);
        all.extend(variables.clone());
        all.insert("messages".into(), messages.into());
        all.insert("add_generation_prompt".into(), add_generation_prompt.into());
        self.jinja.render(&all)
    }

    pub(super) fn message(&self, message: &Message, escape: &dyn Fn(&str) -> String) -> Value {
        let part = |part: &Part| match part {
            Part::Text(text) => json!({"type": "text", "text": escape(text)}),
            Part::Image(_) | Part::File(_) => json!({"type": "image"}),
        };
        let content = if self.takes_strings && message.images().next().is_none() {
            escape(&message.texts().collect::<String>()).into()
        } else if message.parts.is_empty() {
            json!([part(&Part::Text(String::new()))])
        } else {
            message.parts.iter().map(part).collect()
        };
        let mut fields = Map::from_iter([
            ("role".into(), message.role.name().into()),
            ("content".into(), content),
        ]);
        fields.extend(
            message
                .fields
                .iter()
                .map(|(name, value)| (name.clone(), escape_strings(value, escape))),
        );
        if self.reads_thinking && !message.reasoning().is_empty() {
            fields.insert("thinking".into(), escape(message.reasoning()).into());
        }
        match self.calls {
            Some(CallFormat::Mistral) => tools::shorten_ids(&mut fields),
            Some(format) if self.omits_calls => tools::write_calls(&mut fields, format),
            _ => {}
        }
        fields.into()
    }
}

fn escape_strings(value: &Value, escape: &dyn Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => escape(text).into(),
        Value::Array(items) => items.iter().map(|item| escape_strings(item, escape)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(name, item)| (escape(name), escape_strings(item, escape))).collect()
        }
        other => other.clone(),
    }
}

fn named_tokens(checkpoint: &Checkpoint) -> perch_checkpoint::Result<Map<String, Value>> {
    let (legacy, config) = (
        checkpoint.sidecar("special_tokens_map.json")?,
        checkpoint.sidecar("tokenizer_config.json")?,
    );
    let mut tokens = Map::new();
    for source in [&legacy, &config, &config["extra_special_tokens"]] {
        let names = source.as_object().into_iter().flat_map(Map::keys).map(String::as_str);
        for name in names.filter(|name| name.ends_with("_token")).chain(TOKEN_NAMES) {
            if let Some(spelling) = source[name].as_str().or(source[name]["content"].as_str()) {
                tokens.insert(name.to_owned(), spelling.into());
            }
        }
    }
    Ok(tokens)
}
