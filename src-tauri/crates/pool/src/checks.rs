//! Whether a model can serve a request.

use std::sync::Arc;

use perch_catalog::Model;
use perch_models::{Blueprint, Costs};
use perch_prompt::Prompter;
use perch_settings::{Kind, ModelSettings};

use crate::error::{Code, Failure, Result};

/// Fails if the model is known to be broken as the kind that it is set to be.
pub(crate) fn runnable(model: &Model, settings: &ModelSettings) -> Result<Arc<Blueprint>> {
    let blueprint = model.problem(settings).map_or_else(|| model.blueprint.clone(), Err);
    blueprint.map_err(|reason| Failure::broken_model(&model.id, &reason))
}

pub(crate) fn serves(model: &Model, settings: &ModelSettings, kinds: &[Kind]) -> Result<()> {
    match model.kind(settings) {
        kind if kinds.contains(&kind) => Ok(()),
        kind => Err(Code::InvalidRequest.because(format!(
            "{} is {}, and this request needs {}.",
            model.id,
            kind.described(),
            kinds[0].described()
        ))),
    }
}

pub(crate) fn sees(model: &Model, settings: &ModelSettings) -> Result<()> {
    let why = match (model.kind(settings), model.detection.has_tower) {
        (Kind::Vlm, _) => return Ok(()),
        (_, true) => {
            "It is set to be treated as an LLM. Treat it as a VLM, or leave the images out."
                .to_owned()
        }
        (_, false) => {
            format!("{} Use a vision model, or leave the images out.", model.detection.reason)
        }
    };
    Err(Code::VisionUnavailable.because(format!("{} cannot see images. {why}", model.id)))
}

pub(crate) fn in_vocabulary(
    model: &Model,
    prompter: &Prompter,
    tokens: impl IntoIterator<Item = u32>,
) -> Result<()> {
    match tokens.into_iter().find(|&token| token as usize >= prompter.vocabulary().size()) {
        Some(token) => {
            Err(Code::InvalidRequest.because(format!("{} has no token {token}.", model.id)))
        }
        None => Ok(()),
    }
}

/// A tokenizer may have added tokens beyond the embedding table. One would fail its whole batch.
pub(crate) fn embeddable(
    model: &Model,
    prompter: &Prompter,
    tokens: impl IntoIterator<Item = u32>,
) -> Result<()> {
    let rows = model.blueprint.as_ref().ok().map(|blueprint| match &blueprint.costs {
        Costs::Decoder(costs) => costs.spec().embedding_rows(),
        Costs::Encoder(costs) => costs.vocabulary(),
        Costs::Speech(costs) => costs.special_tokens().end,
    });
    let Some(token) = tokens.into_iter().find(|&token| rows.is_some_and(|rows| token >= rows))
    else {
        return Ok(());
    };
    Err(Code::InvalidRequest.because(format!(
        "The text holds the token {:?} (id {token}), for which {} has no embedding. Leave it out.",
        String::from_utf8_lossy(&prompter.vocabulary().bytes(token)),
        model.id
    )))
}
