//! Finds out what a chat template takes by rendering test conversations, so no list of model
//! names is needed.

use serde_json::{Map, Value, json};

use super::history::TurnRules;
use super::template_format::TemplateFormat;
use crate::{CallFormat, Message, Role, Tool};

pub(super) const PROBE: &str = "Probe7Text";
const FILLER: &str = "Hi";
const TOOL_NAME: &str = "probe_tool";
const DESCRIPTION: &str = "Probe7Description";
const CALL_ID: &str = "probe0001";
/// From the least reasoning to the most.
pub(super) const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

pub(super) fn say(role: Role, text: &str) -> Message {
    Message::text(role, text)
}

/// A reply that calls the test tool once with each argument.
pub(super) fn call(arguments: &[&str]) -> Message {
    let one = |argument| json!({"id": CALL_ID, "type": "function", "function": {"name": TOOL_NAME, "arguments": {"x": argument}}});
    let mut message = say(Role::Assistant, "");
    message.fields.insert("tool_calls".into(), arguments.iter().map(one).collect());
    message
}

pub(super) fn result(text: &str) -> Message {
    let mut message = say(Role::Tool, text);
    message.fields.insert("tool_call_id".into(), CALL_ID.into());
    message.fields.insert("name".into(), TOOL_NAME.into());
    message
}

impl TemplateFormat {
    /// Each step relies on those before it.
    pub(super) fn probe(&mut self, source: &str) {
        let [system, user, reply] =
            [Role::System, Role::User, Role::Assistant].map(|role| say(role, FILLER));
        let marked = |role| say(role, PROBE);
        self.takes_strings = self.keeps(&[&marked(Role::User)]);
        self.folds_system = self
            .sample(&[&marked(Role::System), &user], Map::new())
            .and_then(|text| Some(text.split_once(PROBE)?.1.trim_start().starts_with(FILLER)))
            .unwrap_or(false);
        self.rules = TurnRules {
            no_system: !self.keeps(&[&marked(Role::System), &user]),
            no_late_system: !self.keeps(&[&user, &reply, &marked(Role::System), &user]),
            alternates: !self.keeps(&[&user, &marked(Role::User)]),
            needs_user: !self.keeps(&[&marked(Role::Assistant)]),
            no_empty_reply: !self.keeps(&[&user, &say(Role::Assistant, ""), &marked(Role::User)]),
            ..TurnRules::default()
        };
        let off = Map::from_iter([("enable_thinking".into(), false.into())]);
        self.always_thinks = self.sample(&[&user], off).is_none();
        self.probe_efforts(source, &user);
        self.probe_calls(source, &user);
        if self.calls.is_none() {
            return;
        }

        let (done, with_tools) = (result(FILLER), |messages: &[_]| self.sample(messages, offer()));
        let keeps = |messages: &[_]| with_tools(messages).is_some_and(|text| text.contains(PROBE));
        let mut reasoned = call(&[FILLER]);
        reasoned.fields.insert("reasoning_content".into(), PROBE.into());
        let (marked_call, two_calls, stray) =
            (call(&[PROBE]), call(&[FILLER, PROBE]), result(PROBE));
        let rules = TurnRules {
            needs_user: self.rules.needs_user || !keeps(&[&system, &marked_call, &done]),
            no_parallel_calls: !keeps(&[&user, &two_calls, &done, &done]),
            no_stray_results: self.rules.alternates || !keeps(&[&user, &stray]),
            ..self.rules
        };
        let earlier = with_tools(&[&user, &reasoned, &done]);
        let question = say(Role::User, "And?");
        let later = with_tools(&[&user, &reasoned, &done, &reply, &question]);
        self.rewrites_history = earlier.zip(later).is_some_and(|(was, is)| !is.starts_with(&was));
        self.rules = rules;
    }

    /// What the template writes after the text of a reply.
    pub fn after_reply(&self) -> Option<String> {
        let messages = [&say(Role::User, FILLER), &say(Role::Assistant, PROBE)];
        Some(self.sample(&messages, Map::new())?.rsplit_once(PROBE)?.1.to_owned())
    }

    fn keeps(&self, messages: &[&Message]) -> bool {
        self.sample(messages, Map::new()).is_some_and(|text| text.contains(PROBE))
    }

    fn sample(&self, messages: &[&Message], variables: Map<String, Value>) -> Option<String> {
        let messages = messages.iter().map(|message| self.message(message, &str::to_owned));
        self.write(messages.collect(), &variables, false).ok()
    }

    /// A template either refuses the levels that it does not know, or names those that it does.
    fn probe_efforts(&mut self, source: &str, user: &Message) {
        if !source.contains("reasoning_effort") {
            return;
        }
        let texts = EFFORTS.map(|effort| {
            let variables = [("reasoning_effort".into(), effort.into())];
            self.sample(&[user], Map::from_iter(variables)).map(|text| text.to_lowercase())
        });
        let refuses = texts.contains(&None);
        let is_known = |&level: &usize| {
            texts[level].as_ref().is_some_and(|text| refuses || text.contains(EFFORTS[level]))
        };
        self.efforts = (0..EFFORTS.len()).filter(is_known).collect();
    }

    /// Whether the template writes tools, calls and results, and an image in a result.
    fn probe_calls(&mut self, source: &str, user: &Message) {
        const ARGUMENT: &str = "Probe7Argument";
        let render = |content: Option<Value>| {
            let mut messages = [user, &call(&[ARGUMENT]), &result(PROBE)]
                .map(|message| self.message(message, &str::to_owned));
            content.into_iter().for_each(|content| messages[2]["content"] = content);
            let text = self.write(messages.into(), &offer(), false).ok()?;
            [DESCRIPTION, ARGUMENT, PROBE].iter().all(|own| text.contains(own)).then_some(text)
        };
        let as_part = json!({"type": "text", "text": PROBE});
        let pictured = render(Some(json!([as_part, {"type": "image"}])))
            .filter(|text| !text.contains("'image'") && !text.contains("\"image\""));
        let takes_images = pictured.is_some() && pictured != render(Some(json!([as_part])));
        self.calls = render(None).and_then(|text| CallFormat::recognise(&text, TOOL_NAME));
        self.takes_result_images = takes_images;
        if self.calls.is_none() && source.contains("<|tool_list_start|>") {
            (self.calls, self.omits_calls) = (Some(CallFormat::Python), true);
        }
    }
}

/// The template variables that offer the test tool.
fn offer() -> Map<String, Value> {
    let tool = Tool {
        name: TOOL_NAME.into(),
        description: DESCRIPTION.into(),
        parameters: json!({"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}),
        ..Tool::default()
    };
    Map::from_iter([("tools".into(), json!([tool.to_json()]))])
}
