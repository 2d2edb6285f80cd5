//! The dense feed-forward layer.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};
use perch_checkpoint::{Error, Result as Declared, Section};

use super::Linear;
use crate::ops::ArrayExt;
use crate::weights::Scope;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activation {
    Silu,
    Gelu,
    GeluTanh,
}

impl Activation {
    pub fn read(config: Section, key: &str, default: Self) -> Declared<Self> {
        match config.name(key)? {
            None => Ok(default),
            Some("silu" | "swish") => Ok(Self::Silu),
            Some("gelu") => Ok(Self::Gelu),
            Some("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast") => Ok(Self::GeluTanh),
            Some(other) => {
                Err(Error::Unsupported(format!("the activation `{other}` is not supported")))
            }
        }
    }

    pub fn apply(self, x: &Array) -> Result<Array> {
        let gate = match self {
            Self::Silu => ops::sigmoid(x)?,
            Self::Gelu => ops::erf(x.times(FRAC_1_SQRT_2)?)?.plus(1.0)?.times(0.5)?,
            // (1 + tanh(u)) / 2 is the sigmoid of 2u.
            Self::GeluTanh => {
                let slope = 2.0 * FRAC_2_PI.sqrt();
                ops::sigmoid(x.square()?.times(0.044715 * slope)?.plus(slope)?.multiply(x)?)?
            }
        };
        x.multiply(gate)
    }
}

#[derive(Debug)]
pub(crate) struct Mlp {
    activated: Linear,
    /// Multiplies the activation, in a gated layer.
    up: Option<Linear>,
    down: Linear,
    activation: Activation,
}

impl Mlp {
    /// `linear` declares a layer from its name, inputs and outputs.
    pub fn gated(
        hidden: i32,
        inner: i32,
        activation: Activation,
        linear: impl Fn(&str, i32, i32) -> Declared<Linear>,
    ) -> Declared<Self> {
        Ok(Self {
            activated: linear("gate_proj", hidden, inner)?,
            up: Some(linear("up_proj", hidden, inner)?),
            down: linear("down_proj", inner, hidden)?,
            activation,
        })
    }

    /// Two layers with biases, through the widths `[inputs, inner, outputs]`.
    pub fn plain(
        scope: &Scope,
        names: [&str; 2],
        [inputs, inner, outputs]: [i32; 3],
        activation: Activation,
    ) -> Declared<Self> {
        Ok(Self {
            activated: Linear::declare(&scope.at(names[0]), inputs, inner, true)?,
            up: None,
            down: Linear::declare(&scope.at(names[1]), inner, outputs, true)?,
            activation,
        })
    }

    pub fn apply(&self, x: &Array) -> Result<Array> {
        let mut inner = self.activation.apply(&self.activated.apply(x)?)?;
        if let Some(up) = &self.up {
            inner = inner.multiply(up.apply(x)?)?;
        }
        self.down.apply(&inner)
    }
}
