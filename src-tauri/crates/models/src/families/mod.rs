//! The registry: the only list of model names in Perch.

mod bert;
mod common;
pub(crate) mod drafter_only;
mod embedding_gemma;
mod gemma3;
mod gemma4;
mod gemma4_assistant;
mod gemma4_unified;
mod glm4;
mod glm5;
mod gpt_oss;
mod idefics3;
mod lfm2;
mod llama;
mod mistral;
mod modernbert;
mod mpnet;
mod nemotron;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_next;
mod qwen3_vl;
mod qwen4;
pub(crate) mod sampling;
mod whisper;

use perch_checkpoint::{Error, Result, Section, is_whisper, quant_method};
use serde_json::Value;

use crate::DecoderSpec;
use crate::encoder::TextEncoderSpec;
use crate::speech::SpeechSpec;
use crate::text::AssistantSpec;
use crate::vision::VisionSpec;

type ReadText = fn(config: Section) -> Result<DecoderSpec>;
type ReadVision = fn(config: Section, processor: Section, text: &DecoderSpec) -> Result<VisionSpec>;

pub(crate) struct Family {
    model_types: &'static [&'static str],
    pub text: ReadText,
    pub vision: Option<ReadVision>,
    /// The quantization that it is published in, which Perch reads beside MLX's own.
    quant_method: Option<&'static str>,
}

const fn family(
    model_types: &'static [&'static str],
    text: ReadText,
    vision: Option<ReadVision>,
) -> Family {
    Family { model_types, text, vision, quant_method: None }
}

const FAMILIES: &[Family] = &[
    family(&["llama"], llama::text, None),
    family(&["idefics3", "smolvlm"], llama::text, Some(idefics3::vision)),
    family(&["mistral", "ministral3"], mistral::text, None),
    family(&["mistral3", "pixtral", "llava"], mistral::text, Some(mistral::vision)),
    family(&["lfm2"], lfm2::text, None),
    family(&["lfm2_vl", "lfm2-vl"], lfm2::text, Some(lfm2::vision)),
    family(&["qwen2"], qwen2::text, None),
    family(&["qwen2_vl"], qwen2::vl_text, Some(qwen2::vision)),
    family(&["qwen2_5_vl"], qwen2::vl_text, Some(qwen2::windowed_vision)),
    family(&["qwen3"], qwen3::text, None),
    family(&["qwen3_moe"], qwen3::moe_text, None),
    family(&["qwen3_next"], qwen3_next::text, None),
    family(&["qwen3_vl"], qwen3_vl::text, Some(qwen3_vl::vision)),
    family(&["qwen3_vl_moe"], qwen3_vl::moe_text, Some(qwen3_vl::vision)),
    family(&["qwen3_5", "qwen3_5_text"], qwen3_5::text, Some(qwen3_5::vision)),
    family(&["qwen3_5_moe", "qwen3_5_moe_text"], qwen3_5::moe_text, Some(qwen3_5::vision)),
    family(&["qwen4_exp", "qwen4_exp_text"], qwen4::text, Some(qwen3_5::vision)),
    family(&["glm4_moe_lite"], glm4::text, None),
    family(&["glm5_next", "glm5_next_text"], glm5::text, Some(glm5::vision)),
    family(&["gemma3", "gemma3_text"], gemma3::text, Some(gemma3::vision)),
    family(&["gemma4", "gemma4_text"], gemma4::text, Some(gemma4::vision)),
    family(
        &["gemma4_unified", "gemma4_unified_text"],
        gemma4_unified::text,
        Some(gemma4_unified::vision),
    ),
    Family { quant_method: Some("mxfp4"), ..family(&["gpt_oss"], gpt_oss::text, None) },
    family(&["nemotron_h"], nemotron::text, None),
];

type ReadAssistant = fn(config: Section, target: &DecoderSpec) -> Result<AssistantSpec>;

/// Drafters that cannot run by themselves.
const ASSISTANTS: &[(&str, ReadAssistant)] = &[
    ("gemma4_assistant", gemma4_assistant::assistant),
    ("gemma4_unified_assistant", gemma4_assistant::unified_assistant),
];

/// `None` if the config is not an assistant's.
pub(crate) fn assistant(config: &Value) -> Option<ReadAssistant> {
    ASSISTANTS.iter().find(|(model_type, _)| config["model_type"] == *model_type).map(|own| own.1)
}

/// Refuses weights that are quantized for other engines.
pub(crate) fn check_weight_format(config: &Value) -> Result<()> {
    let own = find(Section(config)).ok().and_then(|family| family.quant_method);
    match quant_method(config) {
        Some(method) if Some(method) != own => Err(Error::Unsupported(format!(
            "{:.60} weights are not supported; use the original model or an MLX conversion",
            method.to_uppercase()
        ))),
        _ => Ok(()),
    }
}

type ReadEncoder = fn(config: Section) -> Result<TextEncoderSpec>;

const ENCODERS: &[(&str, ReadEncoder)] = &[
    ("bert", bert::bert),
    ("xlm-roberta", bert::roberta),
    ("roberta", bert::roberta),
    ("modernbert", modernbert::encoder),
    ("mpnet", mpnet::encoder),
];

/// `None` if the config is not an encoder's.
pub(crate) fn encoder(config: Section) -> Option<Result<TextEncoderSpec>> {
    if embedding_gemma::describes(config) {
        return Some(embedding_gemma::encoder(config));
    }
    ENCODERS
        .iter()
        .find(|(model_type, _)| config.0["model_type"] == *model_type)
        .map(|(_, read)| read(config))
}

/// `None` if the config is not a speech model's.
pub(crate) fn speech(config: Section) -> Option<Result<SpeechSpec>> {
    is_whisper(config.0).then(|| whisper::speech(config))
}

pub(crate) fn find(config: Section) -> Result<&'static Family> {
    let model_type = config
        .name("model_type")?
        .ok_or_else(|| Error::Broken("the config has no `model_type`".into()))?;
    FAMILIES.iter().find(|family| family.model_types.contains(&model_type)).ok_or_else(|| {
        let known: Vec<_> = FAMILIES
            .iter()
            .map(|family| family.model_types[0])
            .chain(ENCODERS.iter().map(|encoder| encoder.0))
            .chain(["whisper"])
            .collect();
        Error::Unsupported(format!(
            "the family `{model_type:.60}` is not supported (Perch runs {})",
            known.join(", ")
        ))
    })
}
