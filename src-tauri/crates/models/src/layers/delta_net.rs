//! The gated delta-net layer: a short convolution, then a matrix memory of fixed size.

use std::ops::Range;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::{Error, Result as Declared};

use super::{Activation, Bundle, Convolution, Linear, Norm, RmsStyle};
use crate::backend::{DeltaInputs, backend, delta_rule};
use crate::device::Device;
use crate::ops::ArrayExt;
use crate::weights::{Param, Scope};

const LENGTH_EPS: f32 = 1e-6;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Decay {
    ByHead,
    /// Each channel of a key has its own, whose logarithm stays above this.
    ByChannel {
        floor: f32,
    },
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct DeltaSpec {
    pub key_heads: i32,
    pub value_heads: i32,
    pub key_dim: i32,
    pub value_dim: i32,
    pub kernel: i32,
    pub decay: Decay,
    /// The output's gate is a sigmoid, and not a SiLU.
    pub sigmoid_gate: bool,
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
        if self.decay == Decay::ByHead { 1 } else { self.key_dim }
    }

    pub fn memory_elements(&self) -> u64 {
        self.value_heads as u64 * self.value_dim as u64 * self.key_dim as u64
    }

    /// What one token takes on its way to the rule and back.
    pub fn bytes_per_token(&self, device: Device) -> u64 {
        let (channels, values) =
            (self.channels() as u64, self.value_heads as u64 * self.value_dim as u64);
        ((3 + device.convolution_copies(self.kernel)) * channels + 3 * values) * device.element
            + 4 * (channels + 3 * values + self.value_heads as u64 * self.decays_per_head() as u64)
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
#[expect(clippy::large_enum_variant, reason = "a layer has one, and is boxed")]
enum Inward {
    /// Queries, keys and values; the output's gate; the strength of a write; the time step.
    Direct(Bundle),
    /// The time step and the gate come through narrow layers, which are bundled around the strength.
    Narrowed { qkv: Bundle, narrow: Bundle, time_step: Linear, gate: Linear },
}

#[derive(Debug)]
pub(crate) struct DeltaNet {
    spec: DeltaSpec,
    inward: Inward,
    convolution: Convolution,
    time_step_bias: Param,
    /// Minus the decay per unit of time: `[heads, 1]`.
    rate: Param,
    norm: Norm,
    output: Linear,
}

impl DeltaNet {
    pub fn declare(scope: &Scope, spec: DeltaSpec, hidden: i32, eps: f32) -> Declared<Self> {
        let (channels, heads, width) =
            (spec.channels(), spec.value_heads, spec.value_heads * spec.value_dim);
        let linear =
            |name: &str, inputs, outputs| Linear::declare(&scope.at(name), inputs, outputs, false);
        let inward = match spec.decay {
            Decay::ByHead => {
                let parts = [
                    ("in_proj_qkv", channels),
                    ("in_proj_z", width),
                    ("in_proj_b", heads),
                    ("in_proj_a", heads),
                ];
                Inward::Direct(Bundle::declare(scope, hidden, &parts, linear)?)
            }
            Decay::ByChannel { .. } => {
                let narrow =
                    [("f_a_proj", spec.key_dim), ("b_proj", heads), ("g_a_proj", spec.key_dim)];
                Inward::Narrowed {
                    qkv: Bundle::declare_either(
                        scope,
                        "qkv_proj",
                        hidden,
                        &["q_proj", "k_proj", "v_proj"].map(|name| (name, width)),
                        linear,
                    )?,
                    narrow: Bundle::declare_either(scope, "fbg_a_proj", hidden, &narrow, linear)?,
                    time_step: linear("f_b_proj", spec.key_dim, width)?,
                    gate: linear("g_b_proj", spec.key_dim, width)?,
                }
            }
        };
        let convolution = match scope.has_under("q_conv1d") {
            true => Convolution::declare(
                &["q_conv1d", "k_conv1d", "v_conv1d"].map(|name| scope.at(name)),
                width,
                spec.kernel,
                1,
            )?,
            false => Convolution::declare(&[scope.at("conv1d")], channels, spec.kernel, 1)?,
        };
        Ok(Self {
            spec,
            inward,
            convolution,
            time_step_bias: scope.declare(
                "dt_bias",
                &[heads * spec.decays_per_head()],
                Dtype::Float32,
                None,
            )?,
            rate: scope.declare(
                "A_log",
                &[heads],
                Dtype::Float32,
                Some(|log| log.exp()?.negative()?.expand_dims(1)),
            )?,
            norm: RmsStyle::plain(eps).declare(&scope.at("norm"), spec.value_dim)?,
            output: linear("out_proj", width, hidden)?,
        })
    }

    /// `recur` gives what each token reads, by way of [`Self::rule_inputs`].
    pub fn apply(
        &self,
        x: &Array,
        recur: impl FnOnce(Projected) -> Result<Array>,
    ) -> Result<Array> {
        let parts = match &self.inward {
            Inward::Direct(all) => all.parts(x)?,
            Inward::Narrowed { qkv, narrow, time_step, gate } => {
                let narrow = narrow.parts(x)?;
                vec![
                    qkv.whole(x)?,
                    gate.apply(&narrow[2])?,
                    narrow[1].clone(),
                    time_step.apply(&narrow[0])?,
                ]
            }
        };
        let time =
            parts[3].add(&*self.time_step_bias)?.reshape(&[x.dim(0), self.spec.value_heads, -1])?;
        let log_decay = match self.spec.decay {
            Decay::ByHead => ops::logaddexp(time, Array::from_f32(0.0))?.multiply(&*self.rate)?,
            Decay::ByChannel { floor } => {
                ops::sigmoid(time.multiply(self.rate.negative()?)?)?.times(floor)?
            }
        };
        let read = recur(Projected {
            qkv: parts[0].clone(),
            strength: ops::sigmoid(parts[2].as_dtype(Dtype::Float32)?)?,
            log_decay,
        })?;
        let read = self.norm.apply(&read.as_dtype(x.dtype())?)?.as_dtype(Dtype::Float32)?;
        let gate = parts[1].reshape(read.shape())?.as_dtype(Dtype::Float32)?;
        let gated = if self.spec.sigmoid_gate {
            ops::sigmoid(gate)?.multiply(read)?
        } else {
            Activation::Silu.apply(&gate, Some(&read))?
        };
        self.output.apply(&gated.as_dtype(x.dtype())?.reshape(&[x.dim(0), -1])?)
    }

    /// `window` is one sequence's `qkv`, after the rows that the convolution held.
    pub fn rule_inputs(
        &self,
        window: &Array,
        Projected { strength, log_decay, .. }: Projected,
    ) -> Result<DeltaInputs> {
        let DeltaSpec { key_heads, value_heads, key_dim, value_dim, .. } = self.spec;
        let mixed = self.convolution.apply(window)?;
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
