//! Keeps an agent's prompt append-only on templates that rewrite the past.
//!
//! When a user's turn arrives, many templates drop the reasoning before it, and Mistral's moves the
//! tools down to it. Agents send such turns in the middle of their work, for reminders and images,
//! and the whole loop would be prefilled again. So the conversation is cut into *episodes* of one
//! user's turn each, which are rendered separately and joined.

use serde_json::{Map, Value};

use super::probes::{PROBE, call, result, say};
use super::template_format::TemplateFormat;
use crate::template::MAX_OUTPUT_BYTES;
use crate::{Message, Role};

/// Where each episode but the first starts: after the last message that an earlier prompt could
/// have ended with. So the reply that closes a loop loses its reasoning, as the template intends.
fn episode_starts(messages: &[Message]) -> Vec<usize> {
    let (mut starts, mut prompt_end) = (Vec::new(), None);
    for (index, message) in messages.iter().enumerate() {
        starts.extend(prompt_end.filter(|_| message.role == Role::User));
        if matches!(message.role, Role::User | Role::Tool) {
            prompt_end = Some(index + 1);
        }
    }
    starts
}

/// Stands in for all that came before an episode, and ends in the same role.
struct StandIn {
    messages: Vec<Value>,
    /// What the template writes from the stand-in's last text on.
    ending: String,
}

impl StandIn {
    fn new(
        template: &TemplateFormat,
        messages: &[Message],
        variables: &Map<String, Value>,
    ) -> Option<Self> {
        let messages: Vec<Value> =
            messages.iter().map(|message| template.message(message, &str::to_owned)).collect();
        let text = template.write(messages.clone(), variables, false).ok()?;
        Some(Self { messages, ending: text[text.find(PROBE)?..].to_owned() })
    }
}

impl TemplateFormat {
    /// The text without the generation prompt, and with it. `values` are the `messages` as the
    /// template reads them. `None` if there is one episode, or the template cannot be cut.
    pub(super) fn write_episodes(
        &self,
        messages: &[Message],
        values: &[Value],
        variables: &Map<String, Value>,
    ) -> Option<[String; 2]> {
        let starts = episode_starts(messages);
        let mut text = self.write(values[..*starts.first()?].to_vec(), variables, false).ok()?;
        let untooled = variables.iter().filter(|(name, _)| *name != "tools");
        let variables: Map<_, _> =
            untooled.map(|(name, own)| (name.clone(), own.clone())).collect();
        let after_user = StandIn::new(self, &[say(Role::User, PROBE)], &variables)?;
        let after_result =
            StandIn::new(self, &[say(Role::User, "?"), call(&["?"]), result(PROBE)], &variables)?;
        let episode = |start: usize, end: usize, open_reply| {
            let before =
                if messages[start - 1].role == Role::User { &after_user } else { &after_result };
            let all = [&before.messages, &values[start..end]].concat();
            let text = self.write(all, &variables, open_reply).ok()?;
            Some(text[text.find(PROBE)?..].strip_prefix(&before.ending)?.to_owned())
        };
        for &[start, end] in starts.array_windows() {
            text += &episode(start, end, false).filter(|_| text.len() < MAX_OUTPUT_BYTES)?;
        }
        let last =
            |open_reply| Some(text.clone() + &episode(*starts.last()?, values.len(), open_reply)?);
        Some([last(false)?, last(true)?])
    }
}
