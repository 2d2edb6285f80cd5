//! The gated delta-net layer: a short convolution, then a matrix memory of fixed size.

use std::ops::Range;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::{Error, Result as Declared};

use super::{Activation, Bundle, Linear, Norm, RmsStyle};
use crate::backend::{DeltaInputs, backend, delta_rule};
use crate::device::Device;
use crate::ops::ArrayExt;
use crate::weights::{Param, Scope};

const LENGTH_EPS: f32 = 1e-6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct DeltaSpec {
    pub key_heads: i32,
    pub value_heads: i32,
    pub key_dim: i32,
    pub value_dim: i32,
    pub kernel: i32,
}

impl DeltaSpec {
    pub fn checked(self) -> Declared<Self> {
        let sizes = [self.key_heads, self.value_heads, self.key_dim, self.value_dim, self.kernel];
        if self.value_heads % self.key_heads != 0
            || self.kernel < 2
            || sizes.iter().any(|&size| size > 4096)
        {
            return Err(Error::Broken(format!(
                "the config's linear attention has impossible sizes: {self:?}"
            )));
        }
        Ok(self)
    }

    pub fn decays_per_head(&self) -> i32 {
        1
    }

    pub fn memory_elements(&self) -> u64 {
        self.value_heads as u64 * self.value_dim as u64 * self.key_dim as u64
    }

    /// What one token takes on its way to the rule and back.
    pub fn bytes_per_token(&self, element: u64) -> u64 {
        let (channels, values) =
            (self.channels() as u64, self.value_heads as u64 * self.value_dim as u64);
        (4 * channels + 3 * values) * element + 4 * (channels + 3 * values)
    }

    /// What the rule holds for `tokens` of one sequence.
    pub fn rule_bytes(&self, tokens: u64, device: Device) -> u64 {
        if device.has_kernels {
            4 * self.memory_elements()
        } else {
            delta_rule::temporary_bytes(self, tokens)
        }
    }

    /// Queries, keys and values side by side.
    pub fn channels(&self) -> i32 {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }
}

/// What the layer makes of each token before it looks at any other.
pub(crate) struct Projected {
    /// `[tokens, channels]`, before the convolution.
    pub qkv: Array,
    strength: Array,
    log_decay: Array,
}

impl Projected {
    pub fn rows(&self, rows: Range<i32>) -> Result<Self> {
        let own = |x: &Array| x.narrow(0, rows.clone());
        Ok(Self {
            qkv: own(&self.qkv)?,
            strength: own(&self.strength)?,
            log_decay: own(&self.log_decay)?,
        })
    }
}

#[derive(Debug)]
pub(crate) struct DeltaNet {
    spec: DeltaSpec,
    /// Queries, keys and values; the output's gate; the strength of a write; the time step.
    inward: Bundle,
    /// `[channels, kernel, 1]`
    convolution: Param,
    time_step_bias: Param,
    /// Minus the decay per unit of time, for each head.
    rate: Param,
    norm: Norm,
    output: Linear,
}

impl DeltaNet {
    /// Whether the layer is as transformers stores it, and not yet converted for MLX.
    pub fn is_unconverted(scope: &Scope) -> Declared<bool> {
        Ok(scope.shape("conv1d.weight")?.last() != Some(&1))
    }

    pub fn declare(scope: &Scope, spec: DeltaSpec, hidden: i32, eps: f32) -> Declared<Self> {
        let (channels, heads, width) =
            (spec.channels(), spec.value_heads, spec.value_heads * spec.value_dim);
        let parts = [
            ("in_proj_qkv", channels),
            ("in_proj_z", width),
            ("in_proj_b", heads),
            ("in_proj_a", heads),
        ];
        Ok(Self {
            spec,
            inward: Bundle::declare(scope, hidden, &parts, |name, inputs, outputs| {
                Linear::declare(&scope.at(name), inputs, outputs, false)
            })?,
            convolution: match Self::is_unconverted(scope)? {
                true => scope.prepared("conv1d.weight", &[channels, 1, spec.kernel], |weight| {
                    weight.reshape(&[weight.dim(0), -1, 1])
                })?,
                false => scope.float("conv1d.weight", &[channels, spec.kernel, 1])?,
            },
            time_step_bias: scope.declare("dt_bias", &[heads], Dtype::Float32, None)?,
            rate: scope.declare(
                "A_log",
                &[heads],
                Dtype::Float32,
                Some(|log| log.exp()?.negative()),
            )?,
            norm: RmsStyle::plain(eps).declare(&scope.at("norm"), spec.value_dim)?,
            output: Linear::declare(&scope.at("out_proj"), width, hidden, false)?,
        })
    }

    /// `recur` gives what each token reads, by way of [`Self::rule_inputs`].
    pub fn apply(
        &self,
        x: &Array,
        recur: impl FnOnce(Projected) -> Result<Array>,
    ) -> Result<Array> {
        let parts = self.inward.parts(x)?;
        let time = ops::logaddexp(parts[3].add(&*self.time_step_bias)?, Array::from_f32(0.0))?;
        let read = recur(Projected {
            qkv: parts[0].clone(),
            strength: ops::sigmoid(parts[2].as_dtype(Dtype::Float32)?)?,
            log_decay: time.multiply(&*self.rate)?.expand_dims(-1)?,
        })?;
        let read = self.norm.apply(&read.as_dtype(x.dtype())?)?.as_dtype(Dtype::Float32)?;
        let gate = parts[1].reshape(read.shape())?.as_dtype(Dtype::Float32)?;
        let gated = Activation::Silu.apply(&gate, Some(&read))?.as_dtype(x.dtype())?;
        self.output.apply(&gated.reshape(&[x.dim(0), -1])?)
    }

    /// `window` is one sequence's `qkv`, after the rows that the convolution held.
    pub fn rule_inputs(
        &self,
        window: &Array,
        Projected { strength, log_decay, .. }: Projected,
    ) -> Result<DeltaInputs> {
        let DeltaSpec { key_heads, value_heads, key_dim, value_dim, .. } = self.spec;
        let mixed =
            ops::conv1d(window.expand_dims(0)?, &*self.convolution, 1, 0, 1, window.dim(1))?;
        let mixed = Activation::Silu.apply(&mixed, None)?.as_dtype(Dtype::Float32)?;
        let parts = mixed.split_at_indices(&[key_heads * key_dim, 2 * key_heads * key_dim], -1)?;
        // An RMS norm gives a length of the root of the width.
        let root = (key_dim as f32).sqrt();
        let with_length = |x: &Array, length: f32| {
            backend(x)
                .norm(&x.reshape(&[-1, key_heads, key_dim])?, &[], LENGTH_EPS / key_dim as f32)?
                .times(length / root)
        };
        Ok(DeltaInputs {
            queries: with_length(&parts[0], root.recip())?,
            keys: with_length(&parts[1], 1.0)?,
            values: parts[2].reshape(&[-1, value_heads, value_dim])?,
            log_decay,
            strength,
        })
    }
}
