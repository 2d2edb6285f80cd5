//! Gemma 4's mixture of experts: a dense MLP and routed experts side by side, each with its own
//! norms.

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

use super::{DecoderSpec, DenseSpec, FeedForward, FeedForwardKind, RoutedSpec, TextCosts};
use crate::layers::{Experts, ExpertsSpec, Linear, Mlp, Norm, RmsStyle, Scoring};
use crate::ops::ArrayExt;
use crate::weights::{Param, Scope};

const SCORING: Scoring = Scoring::Softmax { norm_topk_prob: true };

#[derive(Debug, Clone, Copy)]
pub(crate) struct ParallelSpec {
    pub intermediate: i32,
    pub experts: ExpertsSpec,
}

#[derive(Debug)]
struct Parallel {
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

impl ParallelSpec {
    /// It does the work of routed experts with a shared one.
    fn as_routed(&self) -> RoutedSpec {
        RoutedSpec::new(self.experts, SCORING, Some(self.intermediate))
    }
}

impl FeedForwardKind for ParallelSpec {
    fn active_width(&self) -> u64 {
        self.as_routed().active_width()
    }

    fn temporary_bytes(&self, costs: &TextCosts, tokens: u64) -> u64 {
        self.as_routed().temporary_bytes(costs, tokens)
    }

    fn declare(
        &self,
        block: &Scope,
        model: &DecoderSpec,
        norms: RmsStyle,
    ) -> Declared<Box<dyn FeedForward>> {
        let (Self { intermediate, experts }, hidden) = (*self, model.hidden);
        let (router, norm) = (block.at("router"), |name| norms.declare(&block.at(name), hidden));
        let scale = router.prepared("scale", &[hidden], |scale| {
            scale.times((scale.dim(0) as f32).sqrt().recip())
        })?;
        Ok(Box::new(Parallel {
            dense: DenseSpec { intermediate }.mlp(&block.at("mlp"), model)?,
            after_dense: norm("post_feedforward_layernorm_1")?,
            before_router: Norm::Rms { weight: Some(scale), eps: norms.eps },
            router: Linear::declare(&router.at("proj"), hidden, experts.count, false)?,
            expert_scales: router.float("per_expert_scale", &[experts.count])?,
            top_k: experts.top_k,
            before_experts: norm("pre_feedforward_layernorm_2")?,
            experts: Experts::declare(block, experts, hidden, model)?,
            after_experts: norm("post_feedforward_layernorm_2")?,
        }))
    }
}

impl FeedForward for Parallel {
    fn experts(&self) -> Option<&Experts> {
        Some(&self.experts)
    }

    fn apply(&self, normed: &Array, raw: &Array) -> Result<Array> {
        let scores = self.router.apply(&self.before_router.apply(raw)?)?;
        let (chosen, weights) = SCORING.route(&scores, (self.top_k, raw.dtype()), None)?;
        let weights = weights.multiply(self.expert_scales.take(&chosen)?)?;
        let routed =
            self.experts.apply(&self.before_experts.apply(raw)?, (&chosen, &weights), None)?;
        self.after_dense.apply(&self.dense.apply(normed)?)?.add(self.after_experts.apply(&routed)?)
    }
}
