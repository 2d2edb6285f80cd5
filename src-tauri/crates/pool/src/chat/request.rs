//! The one request type, whichever way a request arrived.

use perch_engine::Sampling;
use perch_prompt::{
    Conversation, Demands, Message, OutputFormat, Part, RawInput, Role, Tool, ToolChoice,
};
use perch_settings::check_range;

use crate::{Code, Kind, ModelSettings, Result, Ticket};

const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: usize = 20;
pub(crate) const MAX_IMAGES: usize = 512;
const MAX_TOOLS: usize = 512;
const MAX_SCHEMA_BYTES: usize = 128 << 10;
/// Claude Code opens its system prompt with this line, which changes and would defeat the cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

#[derive(Debug, Clone, Default)]
pub struct ChatRequest {
    /// Empty for the default model.
    pub model: String,
    pub conversation: Conversation,
    /// Continued as it is, in place of the conversation.
    pub raw_prompt: Option<RawInput>,
    pub demands: Demands,
    /// What is set here beats the model's settings.
    pub options: ModelSettings,
    pub frequency_penalty: Option<f64>,
    pub logit_bias: Vec<(u32, f32)>,
    pub seed: Option<u64>,
    pub stop: Vec<String>,
    /// Reports each token's log-probability, with this many alternatives.
    pub logprobs: Option<usize>,
    /// For benchmarks: the reply goes on past an end token, to its length limit.
    pub ignores_end: bool,
    /// A call that the length limit cuts off is left out, and does not come back as text.
    pub omits_cut_call: bool,
    /// For each attachment that has become a [`super::placeholder`], the cause.
    pub omitted: Vec<String>,
    /// Both are filled in as its files are read. See [`perch_engine::Stats`].
    pub files_read: usize,
    pub file_notes: Vec<String>,
    pub ticket: Ticket,
}

impl ChatRequest {
    /// Applies the limits that need no model. It is cheap, so call it before copying a request.
    pub fn check(&self) -> Result<()> {
        self.options.check()?;
        check_range("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?;
        check_range("top_logprobs", self.logprobs, 0..=MAX_TOP_LOGPROBS)?;
        for (_, bias) in &self.logit_bias {
            check_range("logit_bias", Some(*bias), -100.0..=100.0)?;
        }
        let tools = &self.conversation.tools;
        let format = self.demands.format.iter().map(|format| match format {
            OutputFormat::Json(schema) => schema.to_string().len(),
            OutputFormat::Regex(pattern) => pattern.len(),
        });
        let problem = if self.conversation.messages.is_empty() && self.raw_prompt.is_none() {
            "There are no messages.".to_owned()
        } else if tools.len() > MAX_TOOLS {
            format!("A request may offer at most {MAX_TOOLS} `tools`.")
        } else if let Some(tool) = tools.iter().find(|tool| !Tool::is_valid_name(&tool.name)) {
            format!(
                "A tool is named \"{:.130}\". Use 1 to 128 letters, digits and any of _-./:@+#$",
                tool.name
            )
        } else if tools
            .iter()
            .map(|tool| tool.parameters.to_string().len())
            .chain(format)
            .any(|bytes| bytes > MAX_SCHEMA_BYTES)
        {
            format!("A schema or pattern may take at most {} KB.", MAX_SCHEMA_BYTES >> 10)
        } else if tools.is_empty() && self.conversation.images().count() > MAX_IMAGES {
            format!("A request may hold at most {MAX_IMAGES} images.")
        } else if self.stop.len() > MAX_STOPS
            || self.stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES)
        {
            format!("`stop` may hold at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes each.")
        } else {
            return Ok(());
        };
        Err(Code::InvalidRequest.because(problem))
    }

    /// Takes out what the model is not to be shown, and adds the `system_prompt` setting.
    pub(super) fn adapt_to(&mut self, kind: Kind, system_prompt: Option<&str>) -> Result<()> {
        if kind != Kind::Vlm {
            self.omit_images(!self.conversation.tools.is_empty());
        }
        if self.conversation.images().count() > MAX_IMAGES {
            // An agent answers this error by compacting its history.
            return Err(Code::ContextLengthExceeded.because(format!(
                "The prompt is too long: a request may hold at most {MAX_IMAGES} images."
            )));
        }
        if self.demands.tool_choice == ToolChoice::None {
            self.conversation.tools.clear();
            self.demands.allowed_tools = None;
        }
        let messages = &mut self.conversation.messages;
        for message in messages.iter_mut().filter(|message| message.role == Role::System) {
            if let [Part::Text(text), ..] = &mut message.parts[..]
                && text.starts_with(BILLING_HEADER)
            {
                *text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start()).to_owned();
                let is_blank =
                    |part: &&Part| matches!(part, Part::Text(text) if text.trim().is_empty());
                message.parts.drain(..message.parts.iter().take_while(is_blank).count());
            }
        }
        if let Some(text) = system_prompt.filter(|text| !text.trim().is_empty())
            && messages.first().is_some_and(|first| first.role != Role::System)
        {
            messages.insert(0, Message::text(Role::System, text));
        }
        Ok(())
    }

    /// `options` are the request's own, with the rest inherited.
    pub(super) fn sampling(&self, options: &ModelSettings) -> Sampling {
        let or = |value: Option<f64>, neutral: f32| value.map_or(neutral, |value| value as f32);
        Sampling {
            logit_bias: self.logit_bias.clone(),
            repetition_penalty: or(options.repetition_penalty, 1.0),
            presence_penalty: or(options.presence_penalty, 0.0),
            frequency_penalty: or(self.frequency_penalty, 0.0),
            temperature: or(options.temperature, 0.0),
            top_k: options.top_k.unwrap_or(0),
            top_p: or(options.top_p, 1.0),
            min_p: or(options.min_p, 0.0),
            seed: self.seed,
            top_logprobs: self.logprobs,
        }
    }
}
