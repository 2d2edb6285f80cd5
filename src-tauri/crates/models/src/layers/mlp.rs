//! The dense feed-forward layer.

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};
use perch_checkpoint::Result as Declared;

use super::{Linear, MergedLinear};
use crate::backend::Activation;
use crate::ops::scalar;
use crate::weights::Scope;

/// A gated activation. With a `limit`, the gate is capped and the up projection is clipped to it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Gating {
    pub activation: Activation,
    pub limit: Option<f32>,
}

impl Gating {
    pub fn apply(self, x: &Array, up: Option<&Array>) -> Result<Array> {
        let Some((limit, up)) = self.limit.zip(up) else { return self.activation.apply(x, up) };
        let [least, most] = [-limit, limit].map(|bound| scalar(bound, x.dtype()));
        self.activation
            .apply(&ops::minimum(x, &most)?, Some(&ops::maximum(ops::minimum(up, &most)?, least)?))
    }

    /// How many arrays of the intermediate size a gated layer allocates.
    pub fn copies(self) -> u64 {
        if self.limit.is_some() { 5 } else { 3 }
    }
}

#[derive(Debug)]
pub(crate) struct Mlp {
    /// The gate and up projections or, in an ungated layer, the one input projection.
    in_proj: MergedLinear,
    down: Linear,
    gating: Gating,
}

impl Mlp {
    /// `linear` declares a layer from its name, inputs and outputs.
    pub fn gated(
        scope: &Scope,
        hidden: i32,
        intermediate: i32,
        gating: Gating,
        linear: impl Fn(&str, i32, i32) -> Declared<Linear>,
    ) -> Declared<Self> {
        Ok(Self {
            in_proj: MergedLinear::declare_either(
                scope,
                "gate_up_proj",
                hidden,
                &[("gate_proj", intermediate), ("up_proj", intermediate)],
                &linear,
            )?,
            down: linear("down_proj", intermediate, hidden)?,
            gating,
        })
    }

    /// An ungated MLP, with the widths `[inputs, intermediate, outputs]`.
    pub fn plain(
        scope: &Scope,
        names: [&str; 2],
        [inputs, intermediate, outputs]: [i32; 3],
        activation: Activation,
    ) -> Declared<Self> {
        Ok(Self {
            in_proj: MergedLinear::stored(
                Linear::as_stored(&scope.at(names[0]), inputs, intermediate)?,
                &[intermediate],
            ),
            down: Linear::as_stored(&scope.at(names[1]), intermediate, outputs)?,
            gating: Gating { activation, limit: None },
        })
    }

    pub fn apply(&self, x: &Array) -> Result<Array> {
        let parts = self.in_proj.parts(x)?;
        self.down.apply(&self.gating.apply(&parts[0], parts.get(1))?)
    }
}
