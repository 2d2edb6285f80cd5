//! A mixture of experts: a router picks a few for each token, perhaps beside a shared one.

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};
use perch_checkpoint::Result as Declared;

use super::{DecoderSpec, DenseSpec, FeedForward, FeedForwardKind, TextCosts};
use crate::backend::fused;
use crate::layers::{Experts, ExpertsSpec, Linear, Mlp, RmsStyle, Scoring};
use crate::weights::{Param, Scope};

#[derive(Debug, Clone, Copy)]
pub(crate) struct RoutedSpec {
    pub experts: ExpertsSpec,
    pub scoring: Scoring,
    /// The expert that every token goes through. Beside a softmax router, it has a gate.
    pub shared: Option<DenseSpec>,
    /// The routed experts work in a narrower space of this width.
    pub latent: Option<i32>,
}

impl RoutedSpec {
    pub fn new(experts: ExpertsSpec, scoring: Scoring, shared_intermediate: Option<i32>) -> Self {
        let shared = shared_intermediate.map(|intermediate| DenseSpec { intermediate });
        Self { experts, scoring, shared, latent: None }
    }
}

#[derive(Debug)]
struct Routed {
    spec: RoutedSpec,
    router: Linear,
    correction_bias: Option<Param>,
    experts: Experts,
    /// Into the latent space, and out of it.
    latent: Option<[Linear; 2]>,
    /// The shared expert, and its gate.
    shared: Option<(Mlp, Option<Linear>)>,
}

impl FeedForwardKind for RoutedSpec {
    fn active_width(&self) -> u64 {
        self.shared.map_or(0, |shared| shared.active_width())
            + self.experts.top_k as u64 * self.experts.intermediate as u64
    }

    fn temporary_bytes(&self, costs: &TextCosts, tokens: u64) -> u64 {
        let (model, device) = (costs.spec(), costs.device);
        let width = self.latent.unwrap_or(model.hidden);
        let latent = self.latent.map_or(0, |latent| (2 * latent + model.hidden) as u64);
        tokens * (self.experts.temporary_elements(width, model.gating) + latent) * device.element
            + self.experts.upcast_bytes(width, device)
            + self.shared.map_or(0, |shared| shared.temporary_bytes(costs, tokens))
    }

    fn declare(
        &self,
        block: &Scope,
        model: &DecoderSpec,
        _: RmsStyle,
    ) -> Declared<Box<dyn FeedForward>> {
        let (hidden, mlp, experts) = (model.hidden, block.at("mlp"), self.experts);
        let is_softmax = matches!(self.scoring, Scoring::Softmax { .. });
        let router = if is_softmax { mlp.at("gate") } else { mlp.at("gate").in_float32() };
        let shared = |spec: DenseSpec| {
            let gate = is_softmax
                .then(|| Linear::declare(&mlp.at("shared_expert_gate"), hidden, 1, false));
            Ok((spec.mlp(&mlp.at("shared_expert"), model)?, gate.transpose()?))
        };
        let latent = |width| {
            Ok([
                Linear::declare(&mlp.at("fc1_latent_proj"), hidden, width, model.mlp_bias)?,
                Linear::declare(&mlp.at("fc2_latent_proj"), width, hidden, model.mlp_bias)?,
            ])
        };
        Ok(Box::new(Routed {
            spec: *self,
            correction_bias: (!is_softmax)
                .then(|| router.float("e_score_correction_bias", &[experts.count]))
                .transpose()?,
            router: Linear::declare(&router, hidden, experts.count, experts.has_biases)?,
            experts: Experts::declare(&mlp, experts, self.latent.unwrap_or(hidden), model)?,
            latent: self.latent.map(latent).transpose()?,
            shared: self.shared.map(shared).transpose()?,
        }))
    }
}

impl FeedForward for Routed {
    fn experts(&self) -> Option<&Experts> {
        Some(&self.experts)
    }

    fn apply(&self, x: &Array, _raw: &Array) -> Result<Array> {
        let bias = self.correction_bias.as_deref();
        let scores = self.router.apply(&x.as_dtype(bias.unwrap_or(x).dtype())?)?;
        let (chosen, weights) =
            self.spec.scoring.route(&scores, (self.spec.experts.top_k, x.dtype()), bias)?;
        let run = |x: &Array| self.experts.apply(x, (&chosen, &weights), None);
        let routed = || match &self.latent {
            Some([down, up]) => up.apply(&run(&down.apply(x)?)?),
            None => run(x),
        };
        let Some((expert, gate)) = &self.shared else { return routed() };
        let shared = expert.apply(x)?;
        match (gate, &self.latent) {
            (None, None) => self.experts.apply(x, (&chosen, &weights), Some(&shared)),
            (None, Some(_)) => routed()?.add(shared),
            (Some(gate), _) => {
                fused((), [&routed()?, &shared, &gate.apply(x)?], |(), [routed, shared, gate]| {
                    routed.add(shared.multiply(ops::sigmoid(gate)?)?)
                })
            }
        }
    }
}
