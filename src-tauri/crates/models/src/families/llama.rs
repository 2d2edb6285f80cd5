//! Llama, and the models that share its layout, such as SmolLM.

use perch_checkpoint::{Result, Section};

use super::common::{self, Defaults};
use crate::DecoderSpec;

const DEFAULTS: Defaults = Defaults {
    vocabulary: 32_000,
    hidden: 4096,
    intermediate: 11_008,
    layers: 32,
    heads: 32,
    kv_heads: None,
    head_dim: None,
    context_window: 2048,
    eps: 1e-6,
    rope_theta: 10_000.0,
    partial_rotary_factor: 1.0,
    tied: false,
};

pub(super) fn text(config: Section) -> Result<DecoderSpec> {
    match config.text().name("model_type")? {
        None | Some("llama") => {
            common::decoder(config, &DEFAULTS, common::attention(config.text(), &DEFAULTS)?)
        }
        Some(other) => Err(common::foreign_language_model(other)),
    }
}
