//! The dense feed-forward layer.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};
use perch_checkpoint::{Error, Result as Declared, Section};

use super::{Bundle, Linear};
use crate::backend::backend;
use crate::ops::{ArrayExt, scalar};
use crate::weights::Scope;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    QuickGelu,
}

impl Activation {
    pub fn read(config: Section, key: &str, default: Self) -> Declared<Self> {
        match config.name(key)? {
            None => Ok(default),
            Some("silu" | "swish") => Ok(Self::Silu),
            Some("gelu") => Ok(Self::Gelu),
            Some("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast") => Ok(Self::GeluTanh),
            Some("quick_gelu") => Ok(Self::QuickGelu),
            Some(other) => {
                Err(Error::Unsupported(format!("the activation `{other}` is not supported")))
            }
        }
    }

    /// The activation of `x`, times `up`.
    pub fn apply(self, x: &Array, up: Option<&Array>) -> Result<Array> {
        backend(x).activation(self, x, up)
    }

    /// `[a, b]`, if it is `x` times the sigmoid of `a x + b x³`.
    pub fn logistic(self) -> Option<[f32; 2]> {
        match self {
            Self::Silu => Some([1.0, 0.0]),
            Self::QuickGelu => Some([1.702, 0.0]),
            // (1 + tanh(u)) / 2 is the sigmoid of 2u.
            Self::GeluTanh => Some([1.0, 0.044715].map(|factor| factor * 2.0 * FRAC_2_PI.sqrt())),
            Self::Gelu => None,
        }
    }

    pub fn by_operations(self, x: &Array) -> Result<Array> {
        let gate = match self.logistic() {
            Some([1.0, 0.0]) => ops::sigmoid(x)?,
            Some([linear, 0.0]) => ops::sigmoid(x.times(linear)?)?,
            Some([linear, cubic]) => {
                ops::sigmoid(x.square()?.times(cubic)?.plus(linear)?.multiply(x)?)?
            }
            None => ops::erf(x.times(FRAC_1_SQRT_2)?)?.plus(1.0)?.times(0.5)?,
        };
        gate.multiply(x)
    }
}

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
