//! From a spectrogram to one hidden state for every two frames.

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::Result as Declared;
use perch_prompt::WINDOW_FRAMES;

use super::block::Block;
use super::{EPS, SpeechCosts, SpeechSpec};
use crate::layers::{Activation, Linear, Matrix, Norm};
use crate::ops::array_1d;
use crate::pacer::Pacer;
use crate::weights::{Param, Scope};

pub(super) const POSITIONS: i32 = WINDOW_FRAMES as i32 / 2;
const KERNEL: i32 = 3;

#[derive(Debug)]
pub(super) struct SpeechEncoder {
    convolutions: [Linear; 2],
    /// MLX conversions leave them out, since they are not learned.
    positions: Option<Param>,
    blocks: Vec<Block>,
    norm: Norm,
    dtype: Dtype,
}

/// Declares a convolution, stored channels-first or channels-last, as a linear layer over
/// neighbouring rows.
fn convolution(scope: &Scope, inputs: i32, outputs: i32) -> Declared<Linear> {
    let weight = match scope.shape("weight")? == [outputs, KERNEL, inputs] {
        true => scope.prepared("weight", &[outputs, KERNEL, inputs], |own| own.flatten(1, None))?,
        false => scope.prepared("weight", &[outputs, inputs, KERNEL], |own| {
            own.swap_axes(1, 2)?.flatten(1, None)?.contiguous()
        })?,
    };
    Ok(Linear::new(Matrix::Dense(weight), Some(scope.float("bias", &[outputs])?)))
}

/// Every `stride`-th row of `x` with the rows before and after it: `[rows / stride, 3 * width]`.
fn neighbours(x: &Array, stride: i32) -> Result<Array> {
    let (rows, width) = (x.dim(0), x.dim(1));
    let edge = ops::zeros_dtype(&[1, width], x.dtype())?;
    let padded = ops::concatenate(&[&edge, x, &edge], 0)?;
    let strides = [i64::from(stride * width), 1];
    padded.as_strided(&[rows / stride, KERNEL * width][..], &strides[..], 0)?.contiguous()
}

/// `[positions, width]`: sines, and then cosines.
fn sinusoids(width: i32) -> Result<Array> {
    let decay = -10_000f32.ln() / (width / 2 - 1).max(1) as f32;
    let rates =
        Array::from_iter((0..width / 2).map(|own| (decay * own as f32).exp()), &[1, width / 2]);
    let angles = ops::arange::<i32, f32>(0, POSITIONS, 1)?.expand_dims(1)?.multiply(rates)?;
    ops::concatenate(&[angles.sin()?, angles.cos()?], 1)
}

impl SpeechEncoder {
    pub fn declare(scope: &Scope, spec: &SpeechSpec) -> Declared<Self> {
        let block = |index| Block::declare(&scope.at("layers").at(index), spec, spec.encoder);
        let positions = scope.at("embed_positions");
        let stored = || positions.float("weight", &[POSITIONS, spec.width]);
        Ok(Self {
            convolutions: [
                convolution(&scope.at("conv1"), spec.mels, spec.width)?,
                convolution(&scope.at("conv2"), spec.width, spec.width)?,
            ],
            positions: positions.has("weight").then(stored).transpose()?,
            blocks: (0..spec.encoder.depth).map(block).collect::<Declared<_>>()?,
            norm: Norm::layer(&scope.at("layer_norm"), spec.width, EPS)?,
            dtype: scope.dtype(),
        })
    }

    pub fn depth(&self) -> usize {
        self.blocks.len()
    }

    pub fn embed(&self, spectrogram: &[f32]) -> Result<Array> {
        let frames = array_1d(spectrogram).reshape(&[WINDOW_FRAMES as i32, -1])?;
        let mut x = frames.as_dtype(self.dtype)?;
        for (convolution, stride) in self.convolutions.iter().zip(1..) {
            x = Activation::Gelu.apply(&convolution.apply(&neighbours(&x, stride)?)?, None)?;
        }
        match &self.positions {
            Some(stored) => x.add(&**stored),
            None => x.add(sinusoids(x.dim(1))?.as_dtype(self.dtype)?),
        }
    }

    /// The last block ends with the encoder's norm.
    pub fn block(
        &self,
        index: usize,
        x: &Array,
        costs: &SpeechCosts,
        pacer: &mut Pacer,
    ) -> Result<Array> {
        let Block { attention: (around_attention, attention), mlp: (around_mlp, mlp) } =
            &self.blocks[index];
        let ([attention_bytes, mlp_bytes], all) = (costs.piece_bytes(), 0..POSITIONS);
        pacer.begin(attention_bytes)?;
        let x = around_attention.around(x, |normed| {
            attention
                .apply(normed, None, |heads| heads.attend_within(&[all], &attention.spec, pacer))
        })?;
        let x = pacer.add_result(x);
        pacer.begin(mlp_bytes)?;
        let x = around_mlp.around(&x, |normed| mlp.apply(normed))?;
        Ok(pacer.add_result(if index + 1 == self.depth() { self.norm.apply(&x)? } else { x }))
    }
}
