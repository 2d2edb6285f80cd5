//! The feed-forward half of a block: a dense MLP, a mixture of experts, or both.

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};
use perch_checkpoint::Result as Declared;

use super::{DecoderSpec, FeedForwardSpec};
use crate::backend::fused;
use crate::layers::{Experts, Linear, Mlp, Norm, RmsStyle, Scoring};
use crate::weights::{Param, Scope};

#[derive(Debug)]
pub(super) enum FeedForward {
    Dense(Mlp),
    Routed(Routed),
    Both(Box<Both>),
}

#[derive(Debug)]
pub(super) struct Routed {
    router: Linear,
    experts: Experts,
    top_k: i32,
    scoring: Scoring,
    correction_bias: Option<Param>,
    /// The shared expert, which every token goes through, and its gate.
    shared: Option<Box<(Mlp, Option<Linear>)>>,
}

#[derive(Debug)]
pub(super) struct Both {
    dense: Mlp,
    after_dense: Norm,
    before_router: Norm,
    router: Linear,
    expert_scales: Param,
    top_k: i32,
    before_experts: Norm,
    experts: Experts,
    after_experts: Norm,
}

impl FeedForward {
    pub fn declare(
        block: &Scope,
        spec: FeedForwardSpec,
        model: &DecoderSpec,
        norms: RmsStyle,
    ) -> Declared<Self> {
        let (hidden, mlp) = (model.hidden, block.at("mlp"));
        let dense = |scope: &Scope, intermediate| {
            Mlp::gated(scope, hidden, intermediate, model.gating(), |name, inputs, outputs| {
                Linear::declare(&scope.at(name), inputs, outputs, model.mlp_bias)
            })
        };
        let scores = |scope: Scope, outputs| Linear::declare(&scope, hidden, outputs, false);
        Ok(match spec {
            FeedForwardSpec::Dense { intermediate } => Self::Dense(dense(&mlp, intermediate)?),
            FeedForwardSpec::Routed { experts, scoring, shared_intermediate } => {
                let is_softmax = scoring.routed_scaling_factor.is_none();
                let shared = |intermediate| {
                    Ok(Box::new((
                        dense(&mlp.at("shared_expert"), intermediate)?,
                        is_softmax.then(|| scores(mlp.at("shared_expert_gate"), 1)).transpose()?,
                    )))
                };
                let router = if is_softmax { mlp.at("gate") } else { mlp.at("gate").in_float32() };
                Self::Routed(Routed {
                    correction_bias: (!is_softmax)
                        .then(|| router.float("e_score_correction_bias", &[experts.count]))
                        .transpose()?,
                    router: scores(router, experts.count)?,
                    experts: Experts::declare(&mlp, experts, hidden, model.gating())?,
                    top_k: experts.top_k,
                    scoring,
                    shared: shared_intermediate.map(shared).transpose()?,
                })
            }
            FeedForwardSpec::Both { intermediate, experts } => {
                let (router, norm) =
                    (block.at("router"), |name| norms.declare(&block.at(name), hidden));
                let scale = router.prepared("scale", &[hidden], |scale| {
                    crate::ops::ArrayExt::times(&scale, (scale.dim(0) as f32).sqrt().recip())
                })?;
                Self::Both(Box::new(Both {
                    dense: dense(&mlp, intermediate)?,
                    after_dense: norm("post_feedforward_layernorm_1")?,
                    before_router: Norm::Rms { weight: Some(scale), eps: norms.eps },
                    router: scores(router.at("proj"), experts.count)?,
                    expert_scales: router.float("per_expert_scale", &[experts.count])?,
                    top_k: experts.top_k,
                    before_experts: norm("pre_feedforward_layernorm_2")?,
                    experts: Experts::declare(block, experts, hidden, model.gating())?,
                    after_experts: norm("post_feedforward_layernorm_2")?,
                }))
            }
        })
    }

    /// `raw` is what `normed` was before the block's norm.
    pub fn apply(&self, normed: &Array, raw: &Array) -> Result<Array> {
        match self {
            Self::Dense(mlp) => mlp.apply(normed),
            Self::Routed(layer) => {
                let scores = layer.router.apply(
                    &normed.as_dtype(
                        layer
                            .correction_bias
                            .as_ref()
                            .map_or(normed.dtype(), |correction_bias| correction_bias.dtype()),
                    )?,
                )?;
                let (chosen, weights) =
                    layer.scoring.route(&scores, layer.top_k, layer.correction_bias.as_deref())?;
                let routed = layer.experts.apply(normed, &chosen, &weights)?;
                match layer.shared.as_deref() {
                    Some((expert, None)) => routed.add(expert.apply(normed)?),
                    Some((expert, Some(gate))) => {
                        let inputs = [&routed, &expert.apply(normed)?, &gate.apply(normed)?];
                        fused((), inputs, |(), [routed, shared, gate]| {
                            routed.add(shared.multiply(ops::sigmoid(gate)?)?)
                        })
                    }
                    None => Ok(routed),
                }
            }
            Self::Both(layer) => {
                let (chosen, weights) = Scoring::softmax(true).route(
                    &layer.router.apply(&layer.before_router.apply(raw)?)?,
                    layer.top_k,
                    None,
                )?;
                let weights = weights.multiply(layer.expert_scales.take(&chosen)?)?;
                let routed =
                    layer.experts.apply(&layer.before_experts.apply(raw)?, &chosen, &weights)?;
                layer
                    .after_dense
                    .apply(&layer.dense.apply(normed)?)?
                    .add(layer.after_experts.apply(&routed)?)
            }
        }
    }
}
