//! BERT, and the RoBERTas, whose positions start after the padding token's.

use perch_checkpoint::{Error, Result, Section, is_classifier};

use crate::BertSpec;
use crate::layers::{Activation, AttentionSpec};

pub(super) fn bert(config: Section) -> Result<BertSpec> {
    if let Some(kind) = config.name("position_embedding_type")?.filter(|kind| *kind != "absolute") {
        return Err(Error::Unsupported(format!(
            "`{kind:.60}` position embeddings are not supported"
        )));
    }
    let (hidden, heads) =
        (config.size("hidden_size", 768)?, config.size("num_attention_heads", 12)?);
    Ok(BertSpec {
        vocabulary: config.size("vocab_size", 30_522)?,
        hidden,
        intermediate: config.size("intermediate_size", 3072)?,
        depth: config.size("num_hidden_layers", 12)?,
        attention: AttentionSpec::new(heads, heads, hidden / heads)?,
        activation: Activation::read(config, "hidden_act", Activation::Gelu)?,
        eps: config.number("layer_norm_eps", 1e-12)? as f32,
        positions: config.size("max_position_embeddings", 512)?,
        first_position: 0,
        segments: config.size("type_vocab_size", 2)?,
        classifies: is_classifier(config.0),
    })
}

pub(super) fn roberta(config: Section) -> Result<BertSpec> {
    Ok(BertSpec { first_position: config.count("pad_token_id")?.unwrap_or(1) + 1, ..bert(config)? })
}
