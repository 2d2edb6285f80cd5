//! One linear layer for dense and quantized weights.

use std::ops::Range;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::{Error, Result as Declared};

use crate::backend::{Weights, backend, fused};
use crate::ops::{ArrayExt, QuantScheme, Quantized};
use crate::weights::{Param, Scope, quantization_of};

/// `[outputs, inputs]`, or a stack of such matrices.
#[derive(Debug, Clone)]
pub(crate) enum Matrix {
    Dense(Param),
    Quantized {
        weight: Param,
        scales: Param,
        biases: Option<Param>,
        scheme: QuantScheme,
        dtype: Dtype,
    },
}

impl Matrix {
    pub fn declare(scope: &Scope, shape: &[i32]) -> Declared<Self> {
        let (rows, inputs) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        let Some(scheme) = quantization_of(scope, inputs)? else {
            return Ok(Self::Dense(scope.float("weight", shape)?));
        };
        let (packed_width, groups) = (inputs * scheme.bits / 32, inputs / scheme.group);
        scope.manifest().note_quantization(scheme);
        let (per_group, affine) = ([rows, &[groups]].concat(), scheme.mode == c"affine");
        Ok(Self::Quantized {
            weight: scope.declare(
                "weight",
                &[rows, &[packed_width]].concat(),
                Dtype::Uint32,
                None,
            )?,
            scales: scope.declare(
                "scales",
                &per_group,
                if affine { scope.dtype() } else { Dtype::Uint8 },
                None,
            )?,
            biases: affine.then(|| scope.float("biases", &per_group)).transpose()?,
            scheme,
            dtype: scope.dtype(),
        })
    }

    /// A stack in MXFP4 as OpenAI stores it: `name_blocks` and `name_scales`.
    pub fn declare_mxfp4(
        scope: &Scope,
        name: &str,
        [count, outputs, inputs]: [i32; 3],
    ) -> Declared<Self> {
        let scheme = QuantScheme { bits: 4, group: 32, mode: c"mxfp4" };
        if inputs % scheme.group != 0 {
            return Err(Error::Broken(format!("MXFP4 cannot hold the config's {inputs} inputs")));
        }
        let groups = [count, outputs, inputs / scheme.group];
        scope.manifest().note_quantization(scheme);
        Ok(Self::Quantized {
            weight: scope.blocks(&format!("{name}_blocks"), &groups)?,
            scales: scope.declare(&format!("{name}_scales"), &groups, Dtype::Uint8, None)?,
            biases: None,
            scheme,
            dtype: scope.dtype(),
        })
    }

    fn weights(&self) -> Weights<'_> {
        match self {
            Self::Dense(weight) => Weights::Dense(weight),
            Self::Quantized { weight, scales, biases, scheme, .. } => {
                Weights::Quantized(Quantized {
                    weight,
                    scales,
                    biases: biases.as_deref(),
                    scheme: *scheme,
                })
            }
        }
    }

    pub(super) fn params(&self) -> Vec<&Param> {
        match self {
            Self::Dense(weight) => vec![weight],
            Self::Quantized { weight, scales, biases, .. } => {
                [weight, scales].into_iter().chain(biases).collect()
            }
        }
    }

    /// `x @ self.T + bias`.
    pub fn apply(&self, x: &Array, bias: Option<&Array>) -> Result<Array> {
        backend(x).matmul(x, self.weights(), bias)
    }

    /// A view of the rows that give these outputs.
    fn narrow(&self, outputs: &Range<i32>) -> Result<Self> {
        self.map(|param| param.narrow(0, outputs.clone()).map(Param::from))
    }

    /// Replaces each parameter, in the order of [`Self::params`].
    pub(super) fn map(&self, mut own: impl FnMut(&Param) -> Result<Param>) -> Result<Self> {
        Ok(match self {
            Self::Dense(weight) => Self::Dense(own(weight)?),
            Self::Quantized { weight, scales, biases, scheme, dtype } => Self::Quantized {
                weight: own(weight)?,
                scales: own(scales)?,
                biases: biases.as_ref().map(own).transpose()?,
                scheme: *scheme,
                dtype: *dtype,
            },
        })
    }

    /// `x @ matrix.T`, for an array that is not a weight.
    pub fn matmul(x: &Array, matrix: &Array) -> Result<Array> {
        backend(x).matmul(x, Weights::Dense(matrix), None)
    }

    /// A matmul for each of these `heads`. `x` is `[those heads or 1, tokens, width]`. Each of all
    /// `count` heads owns an equal share of the matrix's rows, and `rows` selects within that share.
    pub fn apply_by_head(
        &self,
        x: &Array,
        (heads, count): (Range<i32>, i32),
        rows: Range<i32>,
        transposed: bool,
    ) -> Result<Array> {
        let own = |param: &Param| {
            param
                .reshape(&[count, -1, param.dim(-1)])?
                .narrow(0, heads.clone())?
                .narrow(1, rows.clone())
        };
        match self {
            Self::Dense(weight) if transposed => x.matmul(own(weight)?.swap_axes(1, 2)?),
            Self::Dense(weight) => x.matmul(own(weight)?),
            Self::Quantized { weight, scales, biases, scheme, .. } => {
                let biases = biases.as_ref().map(own).transpose()?;
                Quantized {
                    weight: &own(weight)?,
                    scales: &own(scales)?,
                    biases: biases.as_ref(),
                    scheme: *scheme,
                }
                .matmul(x, transposed)
            }
        }
    }

    /// See [`crate::backend::Backend::gather_matmul`].
    pub fn gather_matmul(&self, x: &Array, chosen: &Array, is_sorted: bool) -> Result<Array> {
        backend(x).gather_matmul(x, self.weights(), chosen, is_sorted)
    }

    /// Looks up rows, using the matrix as an embedding table.
    pub fn rows(&self, ids: &Array) -> Result<Array> {
        let pick = |table: &Param| table.take_axis(ids, 0);
        match self {
            Self::Dense(weight) => pick(weight),
            Self::Quantized { weight, scales, biases, scheme, dtype } => {
                let biases = biases.as_ref().map(pick).transpose()?;
                Quantized {
                    weight: &pick(weight)?,
                    scales: &pick(scales)?,
                    biases: biases.as_ref(),
                    scheme: *scheme,
                }
                .dequantize(*dtype)
            }
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Linear {
    matrix: Matrix,
    bias: Option<Param>,
    /// The bounds that the input and the output are clipped to: `[[min, max]; 2]`.
    clips: Option<[[Param; 2]; 2]>,
}

impl Linear {
    pub fn new(matrix: Matrix, bias: Option<Param>) -> Self {
        Self { matrix, bias, clips: None }
    }

    pub fn declare(scope: &Scope, inputs: i32, outputs: i32, bias: bool) -> Declared<Self> {
        let matrix = Matrix::declare(scope, &[outputs, inputs])?;
        Ok(Self::new(matrix, bias.then(|| scope.float("bias", &[outputs])).transpose()?))
    }

    /// Declares a layer that has a bias if the checkpoint has one.
    pub fn as_stored(scope: &Scope, inputs: i32, outputs: i32) -> Declared<Self> {
        Self::declare(scope, inputs, outputs, scope.has("bias"))
    }

    pub fn clipped(self, scope: &Scope) -> Declared<Self> {
        let range = |side| {
            Ok([
                scope.float(&format!("{side}_min"), &[])?,
                scope.float(&format!("{side}_max"), &[])?,
            ])
        };
        Ok(Self { clips: Some([range("input")?, range("output")?]), ..self })
    }

    pub fn apply(&self, x: &Array) -> Result<Array> {
        let clip = |x: &Array, [least, most]: &[Param; 2]| {
            fused((), [x, least, most], |(), [x, least, most]| {
                ops::minimum(ops::maximum(x, least)?, most)
            })
        };
        match &self.clips {
            Some([input, output]) => clip(&self.unclipped(&clip(x, input)?)?, output),
            None => self.unclipped(x),
        }
    }

    /// The layer that gives only these outputs. Its weights are views.
    pub(super) fn narrow(&self, outputs: Range<i32>) -> Result<Self> {
        let bias = self.bias.as_ref().map(|bias| bias.narrow(0, outputs.clone()).map(Param::from));
        Ok(Self {
            matrix: self.matrix.narrow(&outputs)?,
            bias: bias.transpose()?,
            clips: self.clips.clone(),
        })
    }

    fn unclipped(&self, x: &Array) -> Result<Array> {
        self.matrix.apply(x, self.bias.as_deref())
    }

    /// Merges the layers into one if their tensors are stored alike. Otherwise returns them
    /// unchanged.
    pub(super) fn join(scope: &Scope, mut linears: Vec<Self>) -> Vec<Self> {
        let params: Vec<Vec<_>> = linears
            .iter()
            .map(|linear| linear.matrix.params().into_iter().chain(&linear.bias).collect())
            .collect();
        let is_alike = linears.iter().all(|linear| linear.clips.is_none())
            && params.iter().all(|own| own.len() == params[0].len());
        let groups = || {
            (0..params[0].len())
                .map(|index| params.iter().map(|own| own[index]).collect())
                .collect::<Vec<_>>()
        };
        if is_alike && scope.manifest().join(&groups()) {
            linears.truncate(1);
        }
        linears
    }
}
