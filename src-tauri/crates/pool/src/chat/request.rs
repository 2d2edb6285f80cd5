//! The one request type, whichever way a request arrived.

use perch_engine::Sampling;
use perch_prompt::Conversation;

use crate::settings::check_range;
use crate::{Code, ModelSettings, Result};

const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: usize = 20;
const MAX_IMAGES: usize = 512;

#[derive(Debug, Clone, Default)]
pub struct ChatRequest {
    /// Empty for the default model.
    pub model: String,
    pub conversation: Conversation,
    /// What is set here beats the model's settings.
    pub options: ModelSettings,
    pub frequency_penalty: Option<f64>,
    pub logit_bias: Vec<(u32, f32)>,
    pub seed: Option<u64>,
    pub stop: Vec<String>,
    /// Reports each token's log-probability, with this many alternatives.
    pub logprobs: Option<usize>,
}

impl ChatRequest {
    pub(super) fn check(&self) -> Result<()> {
        self.options.check()?;
        check_range("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?;
        check_range("top_logprobs", self.logprobs, 0..=MAX_TOP_LOGPROBS)?;
        for (_, bias) in &self.logit_bias {
            check_range("logit_bias", Some(*bias), -100.0..=100.0)?;
        }
        let problem = if self.conversation.messages.is_empty() {
            "There are no messages.".to_owned()
        } else if self.conversation.images().count() > MAX_IMAGES {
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
            top_logprobs: self.logprobs.unwrap_or(0),
        }
    }
}
