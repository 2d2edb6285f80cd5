//! The part of a config that all decoders share.

use perch_checkpoint::{Error, Result, Section};

use crate::DecoderSpec;
use crate::layers::{
    Activation, AttentionSpec, ExpertGroups, ExpertsSpec, Gating, RopeSpec, Scoring,
};
use crate::text::{FeedForwardSpec, LayerSpec, MixerSpec, NormOffset, SelfAttention};

pub(super) const MAX_LAYERS: i32 = 1024;
/// The layer types that keep a KV cache for the whole context. The last three are sparse attention.
const FULL_ATTENTION: [&str; 4] =
    ["full_attention", "indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"];

/// What a family's config class in transformers assumes for a field that is left out.
#[derive(Clone, Copy)]
pub(super) struct Defaults {
    pub vocabulary: i32,
    pub hidden: i32,
    pub intermediate: i32,
    pub layers: i32,
    pub heads: i32,
    /// `None` for as many as there are heads.
    pub kv_heads: Option<i32>,
    /// `None` for the width divided by the heads.
    pub head_dim: Option<i32>,
    pub context_window: i32,
    pub eps: f64,
    pub rope_theta: f64,
    pub partial_rotary_factor: f64,
    pub tied: bool,
}

pub(super) fn rope_parameters(text: Section) -> Section {
    text.child(if text.has("rope_scaling") { "rope_scaling" } else { "rope_parameters" })
}

pub(super) fn attention(text: Section, defaults: &Defaults) -> Result<SelfAttention> {
    let heads = text.size("num_attention_heads", defaults.heads)?;
    let head_dim = defaults.head_dim.unwrap_or(text.size("hidden_size", defaults.hidden)? / heads);
    let kv_heads = text.size("num_key_value_heads", defaults.kv_heads.unwrap_or(heads))?;
    let heads = AttentionSpec::new(heads, kv_heads, text.size("head_dim", head_dim)?)?;
    Ok(SelfAttention::new(heads))
}

/// A decoder whose every layer is `attention` and a gated MLP. Families change what differs.
pub(super) fn decoder(
    config: Section,
    defaults: &Defaults,
    attention: SelfAttention,
) -> Result<DecoderSpec> {
    let text = config.text();
    let layers = text.size("num_hidden_layers", defaults.layers)?;
    if layers > MAX_LAYERS {
        return Err(Error::Broken(format!(
            "the config has {layers} layers, and the limit is {MAX_LAYERS}"
        )));
    }
    let feed_forward =
        FeedForwardSpec::dense(text.size("intermediate_size", defaults.intermediate)?);
    let text_is_tied = text.flag("tie_word_embeddings", defaults.tied)?;
    Ok(DecoderSpec {
        hidden: text.size("hidden_size", defaults.hidden)?,
        vocabulary: text.size("vocab_size", defaults.vocabulary)?,
        context_window: text.size("max_position_embeddings", defaults.context_window)? as usize,
        layers: vec![
            LayerSpec {
                mixer: MixerSpec::Attention(attention),
                feed_forward,
                ngrams: None
            };
            layers as usize
        ],
        ropes: vec![RopeSpec::read(
            text,
            rope_parameters(text),
            attention.heads.head_dim,
            defaults.rope_theta,
            defaults.partial_rotary_factor,
        )?],
        eps: text.number("rms_norm_eps", defaults.eps)? as f32,
        gating: Gating::new(Activation::read(text, "hidden_act", Activation::Silu)?),
        attention_biases: [text.flag("attention_bias", false)?; 2],
        mlp_bias: text.flag("mlp_bias", false)?,
        tied: config.flag("tie_word_embeddings", text_is_tied)?,
        tied_if_headless: text_is_tied,
        norm_offset: NormOffset::Never,
        streams: None,
        aliases: &[],
        sandwich_norms: false,
        has_large_residual: false,
        layer_scalars: false,
        embedding_scale: None,
        logit_softcap: None,
        per_layer_inputs: None,
        padding_token: 0,
        mtp_layers: Vec::new(),
        mtp_is_extra_layer: false,
        streams_experts: false,
        stage: None,
    })
}

/// For each layer, whether it is full attention and not of the kind `other`. Without a list in the
/// config, every `period`th is.
pub(super) fn full_attention_layers(
    text: Section,
    count: usize,
    other: &str,
    period: i32,
) -> Result<Vec<bool>> {
    let Some(kinds) = text.names("layer_types")? else {
        return Ok((1..=count).map(|layer| layer % period as usize == 0).collect());
    };
    if kinds.len() != count {
        return Err(Error::Broken(format!(
            "the config lists {} `layer_types` for {count} layers",
            kinds.len()
        )));
    }
    match kinds.iter().find(|&&kind| kind != other && !FULL_ATTENTION.contains(&kind)) {
        Some(kind) => Err(Error::Unsupported(format!(
            "the layer type `{kind:.60}` is not supported in this family"
        ))),
        None => Ok(kinds.iter().map(|&kind| kind != other).collect()),
    }
}

/// Experts that are routed by sigmoids, as DeepSeek's configs describe them. The defaults are
/// their count, how many are chosen, their intermediate size, and the scale of their weights.
pub(super) fn sigmoid_experts(
    text: Section,
    [count, top_k, intermediate]: [i32; 3],
    scale: f64,
) -> Result<(ExpertsSpec, Scoring)> {
    let experts = ExpertsSpec::new(
        text.size("n_routed_experts", count)?,
        text.size("num_experts_per_tok", top_k)?,
        text.size("moe_intermediate_size", intermediate)?,
    )?;
    let scoring = Scoring::Sigmoid {
        norm_topk_prob: text.flag("norm_topk_prob", true)?,
        scale: text.number("routed_scaling_factor", scale)? as f32,
        groups: ExpertGroups::new(text.size("n_group", 1)?, text.size("topk_group", 1)?, experts)?,
    };
    Ok((experts, scoring))
}

pub(super) fn token(config: Section, key: &str, default: u32) -> Result<u32> {
    Ok(config.count(key)?.map_or(default, |id| id as u32))
}

pub(super) fn foreign_language_model(model_type: &str) -> Error {
    Error::Unsupported(format!(
        "a `{model_type:.60}` language model is not supported in this family"
    ))
}
