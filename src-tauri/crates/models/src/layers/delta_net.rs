//! The gated delta-net layer: a short convolution, then a matrix memory of fixed size.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::{Error, Result as Declared};

use super::{Activation, Bundle, Convolution, Linear, Norm, RmsStyle};
use crate::backend::metal::{DeltaConvolution, DeltaRule};
use crate::backend::{DeltaInputs, backend, delta_rule, fused};
use crate::device::Device;
use crate::ops::ArrayExt;
use crate::weights::{Param, Scope};

const LENGTH_EPS: f32 = 1e-6;
/// The fewest tokens that MLX's own operations take through the rule at once.
const MIN_RUN: u64 = 64;

pub(crate) type DeltaKernels = (Rc<DeltaConvolution>, Rc<DeltaRule>);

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

    pub fn sizes(&self) -> delta_rule::Sizes {
        [self.key_heads, self.value_heads, self.value_dim, self.key_dim, self.decays_per_head()]
    }

    /// On Metal, if both have agreed with their reference implementations.
    pub fn kernels(&self, dtype: Dtype) -> Option<DeltaKernels> {
        DeltaConvolution::checked(*self, dtype).zip(DeltaRule::checked(self.sizes(), dtype))
    }

    /// What one token takes on its way to the rule and back.
    pub fn bytes_per_token(&self, device: Device) -> u64 {
        let (channels, values) =
            (self.channels() as u64, self.value_heads as u64 * self.value_dim as u64);
        let gates = self.value_heads as u64 * (1 + self.decays_per_head() as u64);
        match device.is_metal() {
            true => (channels + 5 * values + gates) * device.element + 4 * (channels + gates),
            false => {
                self.convolving_bytes(device)
                    + (channels + 3 * values) * device.element
                    + 4 * (3 * values + gates)
            }
        }
    }

    /// What one token takes in [`Self::heads`].
    fn convolving_bytes(&self, device: Device) -> u64 {
        ((2 + device.convolution_copies(self.kernel)) * device.element + 4) * self.channels() as u64
    }

    /// What `tokens` of one sequence hold beside [`Self::bytes_per_token`], unless Metal's kernels
    /// take them.
    pub fn run_bytes(&self, tokens: u64, device: Device) -> u64 {
        match (device.has_kernels, device.is_metal()) {
            (true, _) => 4 * self.memory_elements(),
            (_, true) => {
                delta_rule::temporary_bytes(self, tokens)
                    + 2 * tokens * self.convolving_bytes(device)
            }
            _ => delta_rule::temporary_bytes(self, tokens),
        }
    }

    /// On Metal, as many as keep [`Self::run_bytes`] within a submission. So an estimate holds even
    /// if a kernel is turned down.
    pub fn tokens_at_once(&self, device: Device) -> u64 {
        let runs = device.submission_bytes() / self.run_bytes(MIN_RUN, device);
        if device.is_metal() { MIN_RUN * runs.max(1) } else { i32::MAX as u64 / 2 }
    }

    /// Queries, keys and values, each `[tokens, heads, width]` in float32. `window` is one
    /// sequence's channels, after the rows that the convolution held.
    pub fn heads(&self, window: &Array, taps: &Array) -> Result<[Array; 3]> {
        let Self { key_heads, value_heads, key_dim, value_dim, .. } = *self;
        let mixed = backend(window).convolution(window, taps, 1)?;
        let mixed = Activation::Silu.apply(&mixed, None)?.as_dtype(Dtype::Float32)?;
        let parts = mixed.split_at_indices(&[key_heads * key_dim, 2 * key_heads * key_dim], -1)?;
        // An RMS norm gives a length of the root of the width.
        let root = (key_dim as f32).sqrt();
        let with_length = |x: &Array, length: f32| {
            backend(x)
                .norm(&x.reshape(&[-1, key_heads, key_dim])?, &[], LENGTH_EPS / key_dim as f32)?
                .times(length / root)
        };
        Ok([
            with_length(&parts[0], root.recip())?,
            with_length(&parts[1], 1.0)?,
            parts[2].reshape(&[-1, value_heads, value_dim])?,
        ])
    }

    /// Queries, keys and values side by side.
    pub fn channels(&self) -> i32 {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }
}

/// What the layer makes of each token before it looks at any other.
pub(crate) struct DeltaProjections {
    /// Before the convolution: `[tokens, channels]`, and perhaps further columns.
    pub qkv: Array,
    strength: Array,
    log_decay: Array,
}

impl DeltaProjections {
    pub fn rule_inputs(&self, [queries, keys, values]: [Array; 3]) -> DeltaInputs {
        let (log_decay, strength) = (self.log_decay.clone(), self.strength.clone());
        DeltaInputs { queries, keys, values, log_decay, strength, dtype: self.qkv.dtype() }
    }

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
    /// Queries, keys and values; the strength of a write; the time step; the output's gate.
    Direct(Bundle),
    /// The time step and the gate come through narrow layers, which are bundled around the strength.
    Narrowed { qkv: Bundle, narrow: Bundle, time_step: Linear, gate: Linear },
}

#[derive(Debug)]
pub(crate) struct DeltaNet {
    pub spec: DeltaSpec,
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
                    ("in_proj_b", heads),
                    ("in_proj_a", heads),
                    ("in_proj_z", width),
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

    pub fn taps(&self) -> Result<Array> {
        self.convolution.taps()
    }

    /// With the output's gate, if it is wanted.
    pub fn project(&self, x: &Array, with_gate: bool) -> Result<(DeltaProjections, Option<Array>)> {
        let (qkv, strength, time, gate) = match &self.inward {
            Inward::Direct(all) => {
                let all = if with_gate { all } else { &all.only(0..3)? };
                let products = all.products(x)?;
                let (qkv, parts) = (products[0].clone(), all.split(products)?);
                (qkv, parts[1].clone(), parts[2].clone(), parts.get(3).cloned())
            }
            Inward::Narrowed { qkv, narrow, time_step, gate } => {
                let narrow = narrow.parts(x)?;
                let gate = with_gate.then(|| gate.apply(&narrow[2])).transpose()?;
                (qkv.whole(x)?, narrow[1].clone(), time_step.apply(&narrow[0])?, gate)
            }
        };
        let shape = [x.dim(0), self.spec.value_heads, -1];
        let inputs =
            [&time.reshape(&shape)?, &self.time_step_bias.reshape(&shape[1..])?, &self.rate];
        let log_decay = match self.spec.decay {
            Decay::ByHead => fused((), inputs, |(), [time, bias, rate]| {
                ops::logaddexp(time.add(bias)?, Array::from_f32(0.0))?.multiply(rate)
            }),
            Decay::ByChannel { floor } => {
                fused(floor.to_bits(), inputs, |floor, [time, bias, rate]| {
                    ops::sigmoid(time.add(bias)?.multiply(rate.negative()?)?)?
                        .times(f32::from_bits(floor))
                })
            }
        }?;
        let strength = fused((), [&strength], |(), [x]| ops::sigmoid(x.as_dtype(Dtype::Float32)?))?;
        Ok((DeltaProjections { qkv, strength, log_decay }, gate))
    }

    /// `recur` gives what each token reads from the recurrent state.
    pub fn apply(
        &self,
        x: &Array,
        recur: impl FnOnce(&DeltaProjections) -> Result<Array>,
    ) -> Result<Array> {
        let (projections, gate) = self.project(x, true)?;
        let read = self.norm.apply(&recur(&projections)?.as_dtype(x.dtype())?)?;
        let gate = gate.expect("it was asked for").reshape(read.shape())?;
        let gated = match (self.spec.sigmoid_gate, x.dtype()) {
            (false, Dtype::Float32) => Activation::Silu.apply(&gate, Some(&read)),
            (is_sigmoid, _) => fused(is_sigmoid, [&gate, &read], |is_sigmoid, [gate, read]| {
                let wide = gate.as_dtype(Dtype::Float32)?;
                let open = if is_sigmoid {
                    ops::sigmoid(wide)
                } else {
                    Activation::Silu.by_operations(&wide)
                };
                open?.multiply(read)?.as_dtype(read.dtype())
            }),
        }?;
        self.output.apply(&gated.reshape(&[x.dim(0), -1])?)
    }
}
