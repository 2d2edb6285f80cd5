//! The gated delta-net layer: a short convolution, then the gated delta rule, whose recurrent state
//! has a fixed size.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::Result as Declared;

use super::{Activation, Convolution, Decay, DeltaSpec, Linear, MergedLinear, Norm, RmsStyle};
use crate::backend::metal::{DeltaConvolution, DeltaRule};
use crate::backend::{DeltaInputs, fused};
use crate::ops::ArrayExt;
use crate::weights::{Param, Scope};

pub(crate) type DeltaKernels = (Rc<DeltaConvolution>, Rc<DeltaRule>);

impl DeltaSpec {
    /// The Metal kernels for this layer, if both have matched their reference implementations.
    pub fn kernels(&self, dtype: Dtype) -> Option<DeltaKernels> {
        DeltaConvolution::checked(*self, dtype).zip(DeltaRule::checked(self.sizes(), dtype))
    }
}

/// The layer's per-token projections, before the convolution and the delta rule.
pub(crate) struct DeltaProjections {
    /// Before the convolution: `[tokens, channels]`, and perhaps further columns.
    pub qkv: Array,
    beta: Array,
    log_decay: Array,
}

impl DeltaProjections {
    pub fn rule_inputs(&self, [queries, keys, values]: [Array; 3]) -> DeltaInputs {
        let (log_decay, beta) = (self.log_decay.clone(), self.beta.clone());
        DeltaInputs { queries, keys, values, log_decay, beta, dtype: self.qkv.dtype() }
    }

    pub fn rows(&self, rows: Range<i32>) -> Result<Self> {
        let own = |x: &Array| x.narrow(0, rows.clone());
        Ok(Self { qkv: own(&self.qkv)?, beta: own(&self.beta)?, log_decay: own(&self.log_decay)? })
    }
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a layer has one, and is boxed")]
enum InputProjection {
    /// One projection gives the queries, keys and values; beta; the time step; and the output gate.
    Direct(MergedLinear),
    /// The time step and the gate are low-rank. `narrow` holds their down projections, with beta's
    /// projection between them.
    Narrowed { qkv: MergedLinear, narrow: MergedLinear, time_step: Linear, gate: Linear },
}

#[derive(Debug)]
pub(crate) struct DeltaNet {
    pub spec: DeltaSpec,
    in_proj: InputProjection,
    convolution: Convolution,
    time_step_bias: Param,
    /// `-exp(A_log)`, the log decay per unit of time: `[heads, 1]`.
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
        let in_proj = match spec.decay {
            Decay::ByHead => {
                let parts = [
                    ("in_proj_qkv", channels),
                    ("in_proj_b", heads),
                    ("in_proj_a", heads),
                    ("in_proj_z", width),
                ];
                InputProjection::Direct(MergedLinear::declare(scope, hidden, &parts, linear)?)
            }
            Decay::ByChannel { .. } => {
                let narrow =
                    [("f_a_proj", spec.key_dim), ("b_proj", heads), ("g_a_proj", spec.key_dim)];
                InputProjection::Narrowed {
                    qkv: MergedLinear::declare_either(
                        scope,
                        "qkv_proj",
                        hidden,
                        &["q_proj", "k_proj", "v_proj"].map(|name| (name, width)),
                        linear,
                    )?,
                    narrow: MergedLinear::declare_either(
                        scope,
                        "fbg_a_proj",
                        hidden,
                        &narrow,
                        linear,
                    )?,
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
            in_proj,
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

    /// Returns the projections and, if `with_gate`, the output gate.
    pub fn project(&self, x: &Array, with_gate: bool) -> Result<(DeltaProjections, Option<Array>)> {
        let (qkv, beta, time, gate) = match &self.in_proj {
            InputProjection::Direct(all) => {
                let all = if with_gate { all } else { &all.only(0..3)? };
                let outputs = all.outputs(x)?;
                let (qkv, parts) = (outputs[0].clone(), all.split(outputs)?);
                (qkv, parts[1].clone(), parts[2].clone(), parts.get(3).cloned())
            }
            InputProjection::Narrowed { qkv, narrow, time_step, gate } => {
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
        let beta = fused((), [&beta], |(), [x]| ops::sigmoid(x.as_dtype(Dtype::Float32)?))?;
        Ok((DeltaProjections { qkv, beta, log_decay }, gate))
    }

    /// `run_delta_net` applies the convolution and the delta rule, with each sequence's own state.
    pub fn apply(
        &self,
        x: &Array,
        run_delta_net: impl FnOnce(&DeltaProjections) -> Result<Array>,
    ) -> Result<Array> {
        let (projections, gate) = self.project(x, true)?;
        let read = self.norm.apply(&run_delta_net(&projections)?.as_dtype(x.dtype())?)?;
        let gate = gate.expect("it was asked for").reshape(read.shape())?;
        let gated = match (self.spec.sigmoid_gate, x.dtype()) {
            (false, Dtype::Float32) => Activation::Silu.apply(&gate, Some(&read)),
            (is_sigmoid, _) => fused(is_sigmoid, [&gate, &read], |is_sigmoid, [gate, read]| {
                let wide = gate.as_dtype(Dtype::Float32)?;
                let open = if is_sigmoid {
                    ops::sigmoid(wide)
                } else {
                    Activation::Silu.with_mlx_ops(&wide)
                };
                open?.multiply(read)?.as_dtype(read.dtype())
            }),
        }?;
        self.output.apply(&gated.reshape(&[x.dim(0), -1])?)
    }
}
