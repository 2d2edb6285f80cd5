//! The form in which a chat template takes messages, tools and images. It is found by rendering
//! test conversations, so no list of model names is needed.

use std::borrow::Cow;

use perch_checkpoint::Checkpoint;
use serde_json::{Map, Value, json};

use super::reply_rules::THINKING;
use super::tools;
use crate::{CallFormat, ChatTemplate, Conversation, Message, Part, Result, Role, Tool};

const PROBE: &str = "Probe7Text";
const FILLER: &str = "Hi";
const TOKEN_NAMES: [&str; 4] = ["bos_token", "eos_token", "pad_token", "unk_token"];

#[derive(Debug)]
pub(super) struct TemplateFormat {
    jinja: ChatTemplate,
    pub source_bytes: usize,
    /// `bos_token`, `eos_token` and the like.
    named_tokens: Map<String, Value>,
    /// A message's `content` may be a string. If not, even plain text is a list of parts.
    takes_strings: bool,
    takes_system: bool,
    /// It keeps a system message that is not the first message.
    takes_late_system: bool,
    /// It can write an image inside a tool's result.
    takes_result_images: bool,
    /// No token stands between the system message and the user's.
    pub folds_system: bool,
    /// It lists tools and writes results, but leaves the calls to the message's text.
    omits_calls: bool,
    /// `None` if it drops tools, or writes calls in a format that Perch does not read.
    pub calls: Option<CallFormat>,
    pub thinking: Option<[&'static str; 2]>,
}

impl TemplateFormat {
    /// `None` if the checkpoint has no chat template.
    pub fn open(checkpoint: &Checkpoint) -> perch_checkpoint::Result<Option<Self>> {
        let Some(source) = checkpoint.chat_template()? else { return Ok(None) };
        let mut template = Self {
            jinja: ChatTemplate::new(&source)?,
            source_bytes: source.len(),
            named_tokens: named_tokens(checkpoint)?,
            takes_strings: true,
            takes_system: true,
            takes_late_system: true,
            takes_result_images: false,
            folds_system: false,
            omits_calls: false,
            calls: None,
            thinking: THINKING
                .into_iter()
                .find(|(sign, _)| source.contains(sign))
                .map(|(_, markers)| markers),
        };
        template.takes_strings = template.keeps(&[Role::User], 0);
        template.takes_system = template.keeps(&[Role::System, Role::User], 0);
        template.takes_late_system =
            template.keeps(&[Role::User, Role::Assistant, Role::System, Role::User], 2);
        template.folds_system = template
            .probe(&[Role::System, Role::User], 0)
            .and_then(|text| Some(text.split_once(PROBE)?.1.trim_start().starts_with(FILLER)))
            .unwrap_or(false);
        template.probe_tools();
        if template.calls.is_none() && source.contains("<|tool_list_start|>") {
            (template.calls, template.omits_calls) = (Some(CallFormat::Python), true);
        }
        Ok(Some(template))
    }

    pub fn named_token(&self, name: &str) -> Option<&str> {
        self.named_tokens.get(name)?.as_str()
    }

    /// What the template writes after the text of a reply.
    pub fn after_reply(&self) -> Option<String> {
        Some(self.probe(&[Role::User, Role::Assistant], 1)?.rsplit_once(PROBE)?.1.to_owned())
    }

    /// Whether the text of the message at index `marked` appears in the rendered conversation.
    fn keeps(&self, roles: &[Role], marked: usize) -> bool {
        self.probe(roles, marked).is_some_and(|text| text.contains(PROBE))
    }

    fn probe(&self, roles: &[Role], marked: usize) -> Option<String> {
        let message =
            |(index, &role)| Message::text(role, if index == marked { PROBE } else { FILLER });
        let conversation = Conversation::new(roles.iter().enumerate().map(message).collect());
        self.render(&conversation, false, &str::to_owned).ok().map(|(text, _)| text)
    }

    /// Whether the template writes tools, calls and results, and whether it can write an image in a
    /// result.
    fn probe_tools(&mut self) {
        let render = |content: Value| {
            let mut variables = self.named_tokens.clone();
            variables.extend(tools::probe(content));
            self.jinja
                .render(&variables)
                .ok()
                .filter(|text| tools::PROBE_TEXTS.iter().all(|probe| text.contains(probe)))
        };
        let result = tools::PROBE_TEXTS[2];
        let as_part = json!({"type": "text", "text": result});
        let plain = render(if self.takes_strings { result.into() } else { json!([as_part]) });
        let pictured = render(json!([as_part, {"type": "image"}]))
            .filter(|text| !text.contains("'image'") && !text.contains("\"image\""));
        let takes_images = pictured.is_some() && pictured != render(json!([as_part]));
        (self.calls, self.takes_result_images) =
            (plain.and_then(|text| CallFormat::recognise(&text, tools::PROBE_NAME)), takes_images);
    }

    /// The prompt, and the tool-call format that it tells the model to use. `open_reply` is
    /// `add_generation_prompt`.
    pub fn render(
        &self,
        conversation: &Conversation,
        open_reply: bool,
        escape: &dyn Fn(&str) -> String,
    ) -> Result<(String, CallFormat)> {
        let write = |messages: &[Message], tools: &[Tool]| {
            let mut messages = self.fold_system_messages(messages);
            let is_begun = |last: &mut Message| {
                conversation.continues_reply
                    && last.role == Role::Assistant
                    && last.images().next().is_none()
            };
            let begun = messages
                .pop_if(is_begun)
                .filter(|_| open_reply)
                .map(|last| escape(&last.texts().collect::<String>()));
            let offered: Option<Value> = (!tools.is_empty()).then(|| {
                tools.iter().map(|tool| escape_strings(&tool.to_json(), escape)).collect()
            });
            let mut variables = self.named_tokens.clone();
            variables.extend([("tools".into(), offered.into()), ("documents".into(), Value::Null)]);
            variables.extend(conversation.template_variables.clone());
            variables.insert(
                "messages".into(),
                messages.iter().map(|message| self.message(message, escape)).collect(),
            );
            variables.insert("add_generation_prompt".into(), open_reply.into());
            Ok(self.jinja.render(&variables)? + &begun.unwrap_or_default())
        };
        let as_plain_text =
            || Ok((write(&tools::as_plain_text(conversation), &[])?, CallFormat::Tagged));
        let Some(format) = self.calls else { return as_plain_text() };
        let messages = match self.takes_result_images {
            true => Cow::from(&conversation.messages),
            false => tools::with_images_moved(&conversation.messages).into(),
        };
        // Some templates refuse what clients send, such as two calls in one turn.
        write(&messages, &conversation.tools)
            .or_else(|_| write(&tools::with_results_answered(&messages), &conversation.tools))
            .map(|text| (text, format))
            .or_else(|_: crate::Error| as_plain_text())
    }

    /// A system message that the template would refuse or drop opens the next user turn instead,
    /// which leaves the text before it unchanged.
    fn fold_system_messages(&self, messages: &[Message]) -> Vec<Message> {
        let mut folded: Vec<Message> = Vec::new();
        let mut carried: Vec<Part> = Vec::new();
        let paragraph = || Part::Text("\n\n".into());
        for mut message in messages.iter().cloned() {
            let refused =
                if folded.is_empty() { !self.takes_system } else { !self.takes_late_system };
            match (message.role, &mut folded[..]) {
                (Role::System, [first]) if refused && first.role == Role::System => {
                    first.parts.extend([paragraph()].into_iter().chain(message.parts));
                }
                (Role::System, _) if refused => {
                    carried.extend(message.parts.into_iter().chain([paragraph()]))
                }
                (Role::User, _) => {
                    message.parts.splice(..0, carried.drain(..));
                    folded.push(message);
                }
                _ => folded.push(message),
            }
        }
        if carried.pop().is_some() {
            match folded.last_mut().filter(|last| last.role == Role::User) {
                Some(last) => last.parts.extend([paragraph()].into_iter().chain(carried)),
                None => folded.push(Message::new(Role::User, carried)),
            }
        }
        folded
    }

    fn message(&self, message: &Message, escape: &dyn Fn(&str) -> String) -> Value {
        let part = |part: &Part| match part {
            Part::Text(text) => json!({"type": "text", "text": escape(text)}),
            Part::Image(_) => json!({"type": "image"}),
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
        match self.calls {
            Some(CallFormat::Mistral) => tools::shorten_ids(&mut fields),
            Some(CallFormat::Python) if self.omits_calls => tools::write_python_calls(&mut fields),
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
