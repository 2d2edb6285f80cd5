//! The dense feed-forward layer.

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};
use perch_checkpoint::Result as Declared;

use super::{Bundle, Linear};
use crate::backend::Activation;
use crate::ops::scalar;
use crate::weights::Scope;

/// An activation whose input may be capped, as may the size of what multiplies it.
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

    /// How many arrays of the inner width a gated layer makes.
    pub fn copies(self) -> u64 {
        if self.limit.is_some() { 5 } else { 3 }
    }
}

#[derive(Debug)]
pub(crate) struct Mlp {
    /// What is activated and, in a gated layer, what multiplies that.
    inward: Bundle,
    down: Linear,
    gating: Gating,
}

impl Mlp {
    /// `linear` declares a layer from its name, inputs and outputs.
    pub fn gated(
        scope: &Scope,
        hidden: i32,
        inner: i32,
        gating: Gating,
        linear: impl Fn(&str, i32, i32) -> Declared<Linear>,
    ) -> Declared<Self> {
        Ok(Self {
            inward: Bundle::declare_either(
                scope,
                "gate_up_proj",
                hidden,
                &[("gate_proj", inner), ("up_proj", inner)],
                &linear,
            )?,
            down: linear("down_proj", inner, hidden)?,
            gating,
        })
    }

    /// Two layers, through the widths `[inputs, inner, outputs]`.
    pub fn plain(
        scope: &Scope,
        names: [&str; 2],
        [inputs, inner, outputs]: [i32; 3],
        activation: Activation,
    ) -> Declared<Self> {
        Ok(Self {
            inward: Bundle::stored(
                Linear::as_stored(&scope.at(names[0]), inputs, inner)?,
                &[inner],
            ),
            down: Linear::as_stored(&scope.at(names[1]), inner, outputs)?,
            gating: Gating { activation, limit: None },
        })
    }

    pub fn apply(&self, x: &Array) -> Result<Array> {
        let parts = self.inward.parts(x)?;
        self.down.apply(&self.gating.apply(&parts[0], parts.get(1))?)
    }
}
