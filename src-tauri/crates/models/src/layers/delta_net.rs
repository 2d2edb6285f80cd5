//! The gated delta-net layer: a short convolution, then a matrix memory of fixed size.

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, fast, ops};
use perch_checkpoint::{Error, Result as Declared};

use super::delta_rule::{self, Inputs};
use super::{Activation, Linear, Norm, RmsStyle};
use crate::ops::ArrayExt;
use crate::state::Recurrent;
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

    pub fn memory_elements(&self) -> u64 {
        self.value_heads as u64 * self.value_dim as u64 * self.key_dim as u64
    }

    pub fn state_bytes(&self, element: u64) -> u64 {
        4 * self.memory_elements() + element * (self.kernel - 1) as u64 * self.channels() as u64
    }

    /// What `tokens` of one sequence take on their way through the layer.
    pub fn temporary_bytes(&self, tokens: u64, element: u64) -> u64 {
        let (channels, values) =
            (self.channels() as u64, self.value_heads as u64 * self.value_dim as u64);
        let around = tokens * ((4 * channels + 3 * values) * element + 4 * (channels + 3 * values));
        around + delta_rule::temporary_bytes(self, tokens)
    }

    /// Queries, keys and values side by side.
    pub fn channels(&self) -> i32 {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }
}

#[derive(Debug)]
pub(crate) struct DeltaNet {
    spec: DeltaSpec,
    qkv: Linear,
    output_gate: Linear,
    write_strength: Linear,
    time_step: Linear,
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
        let inward = |name, outputs| Linear::declare(&scope.at(name), hidden, outputs, false);
        Ok(Self {
            spec,
            qkv: inward("in_proj_qkv", channels)?,
            output_gate: inward("in_proj_z", width)?,
            write_strength: inward("in_proj_b", heads)?,
            time_step: inward("in_proj_a", heads)?,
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

    /// `sequences` gives the length and the state of each stretch of `x`.
    pub fn apply<'a>(
        &self,
        x: &Array,
        sequences: impl Iterator<Item = (i32, &'a mut Option<Recurrent>)>,
    ) -> Result<Array> {
        let DeltaSpec { value_heads, value_dim, .. } = self.spec;
        let qkv = self.qkv.apply(x)?;
        let strength = ops::sigmoid(self.write_strength.apply(x)?.as_dtype(Dtype::Float32)?)?;
        let time = ops::logaddexp(
            self.time_step.apply(x)?.add(&*self.time_step_bias)?,
            Array::from_f32(0.0),
        )?;
        let log_decay = time.multiply(&*self.rate)?;

        let (mut outputs, mut start) = (Vec::new(), 0);
        for (length, state) in sequences {
            let own = |array: &Array| array.narrow(0, start..start + length);
            outputs.push(self.recur(&own(&qkv)?, own(&strength)?, own(&log_decay)?, state)?);
            start += length;
        }
        let read = self.norm.apply(&ops::concatenate(&outputs, 0)?.as_dtype(x.dtype())?)?;
        let gate = self
            .output_gate
            .apply(x)?
            .reshape(&[-1, value_heads, value_dim])?
            .as_dtype(Dtype::Float32)?;
        let gated = Activation::Silu.apply(&gate)?.multiply(read)?.as_dtype(x.dtype())?;
        self.output.apply(&gated.reshape(&[x.dim(0), -1])?)
    }

    fn recur(
        &self,
        qkv: &Array,
        strength: Array,
        log_decay: Array,
        state: &mut Option<Recurrent>,
    ) -> Result<Array> {
        let DeltaSpec { key_heads, value_heads, key_dim, value_dim, kernel } = self.spec;
        let (tokens, channels) = (qkv.dim(0), qkv.dim(1));
        let Recurrent { recent, memory } = match state.take() {
            Some(state) => state,
            None => Recurrent {
                recent: ops::zeros_dtype(&[kernel - 1, channels], qkv.dtype())?,
                memory: ops::zeros_dtype(&[value_heads, value_dim, key_dim], Dtype::Float32)?,
            },
        };
        let window = ops::concatenate(&[&recent, qkv], 0)?;
        let mixed = ops::conv1d(window.expand_dims(0)?, &*self.convolution, 1, 0, 1, channels)?;
        let mixed = Activation::Silu.apply(&mixed)?.as_dtype(Dtype::Float32)?;
        let parts = mixed.split_at_indices(&[key_heads * key_dim, 2 * key_heads * key_dim], -1)?;
        // An RMS norm gives a length of the root of the width.
        let root = (key_dim as f32).sqrt();
        let with_length = |x: &Array, length: f32| {
            fast::rms_norm(
                x.reshape(&[tokens, key_heads, key_dim])?,
                None,
                LENGTH_EPS / key_dim as f32,
            )?
            .times(length / root)
        };
        let inputs = Inputs {
            queries: with_length(&parts[0], root.recip())?,
            keys: with_length(&parts[1], 1.0)?,
            values: parts[2].reshape(&[tokens, value_heads, value_dim])?,
            log_decay,
            strength,
        };
        let (read, memory) = delta_rule::run(&inputs, &memory)?;
        *state = Some(Recurrent {
            recent: window.narrow(0, tokens..tokens + kernel - 1)?.contiguous()?,
            memory,
        });
        Ok(read)
    }
}
