//! From pixels to patches, ordered so that those which merge into one token are neighbours.

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype};
use perch_checkpoint::{Result as Declared, Section};
use perch_prompt::{RgbImage, Size};

use super::EncoderSpec;
use crate::layers::{Linear, Matrix};
use crate::ops::array_1d;
use crate::weights::Scope;

/// Each channel's byte becomes `byte * scale + shift`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Normalisation {
    scale: [f32; 3],
    shift: [f32; 3],
}

impl Normalisation {
    pub fn read(processor: Section, normalises_by_default: bool) -> Declared<Self> {
        let factor = if processor.flag("do_rescale", true)? {
            processor.number("rescale_factor", 1.0 / 255.0)?
        } else {
            1.0
        };
        let (mean, deviation) = match processor.flag("do_normalize", normalises_by_default)? {
            true => (processor.channels("image_mean", 0.5)?, processor.channels("image_std", 0.5)?),
            false => ([0.0; 3], [1.0; 3]),
        };
        Ok(Self {
            scale: deviation.map(|deviation| factor as f32 / deviation),
            shift: std::array::from_fn(|channel| -mean[channel] / deviation[channel]),
        })
    }

    /// For families whose processors assume CLIP's statistics.
    pub fn read_clip(processor: Section) -> Declared<Self> {
        let clip = serde_json::json!({"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]});
        Self::read(if processor.has("image_mean") { processor } else { Section(&clip) }, true)
    }

    /// Followed by a map from 0..1 to -1..1.
    pub fn centred(self) -> Self {
        Self {
            scale: self.scale.map(|scale| 2.0 * scale),
            shift: self.shift.map(|shift| 2.0 * shift - 1.0),
        }
    }
}

#[derive(Debug)]
pub(crate) struct PatchGrid {
    pub rows: u32,
    pub columns: u32,
    patch: i32,
    pub merge: u32,
}

impl PatchGrid {
    pub fn new(view: Size, spec: &EncoderSpec) -> Self {
        let patch = spec.patch as u32;
        Self {
            rows: view.height / patch,
            columns: view.width / patch,
            patch: spec.patch,
            merge: spec.merge as u32,
        }
    }

    /// The row and column of each patch, in order.
    pub fn cells(&self) -> Vec<[u32; 2]> {
        let (merge, across) = (self.merge, self.columns / self.merge);
        let cell = |index: u32| {
            let (token, within) = (index / (merge * merge), index % (merge * merge));
            [token / across * merge + within / merge, token % across * merge + within % merge]
        };
        (0..self.rows * self.columns).map(cell).collect()
    }

    /// `[patches, frames * patch * patch * 3]`, in float32. A view may hold several frames, each
    /// below the one before.
    pub fn cut(&self, view: &RgbImage, normalisation: &Normalisation) -> Result<Array> {
        let (patch, merge) = (self.patch, self.merge as i32);
        let [down, across] = [self.rows, self.columns].map(|count| count as i32 / merge);
        let pixels = array_1d(view.as_raw())
            .reshape(&[-1, down, merge, patch, across, merge, patch, 3])?
            .transpose_axes(&[1, 4, 2, 5, 0, 3, 6, 7])?
            .reshape(&[-1, 3])?;
        let values = pixels
            .as_dtype(Dtype::Float32)?
            .multiply(array_1d(&normalisation.scale))?
            .add(array_1d(&normalisation.shift))?;
        values.reshape(&[(self.rows * self.columns) as i32, -1])
    }
}

pub(super) fn patch_embedding(
    scope: &Scope,
    spec: &EncoderSpec,
    frames: Option<i32>,
) -> Declared<Linear> {
    match scope.shape("weight")?.len() {
        2 => Linear::as_stored(scope, 3 * spec.patch * spec.patch, spec.hidden),
        _ => strided_convolution(scope, [3, spec.hidden], spec.patch, frames),
    }
}

/// A patch embedding that takes a still image, or a group of a video's frames.
#[derive(Debug)]
pub(super) struct VideoEmbedding {
    still: Linear,
    still_inputs: i32,
    frames: Linear,
}

impl VideoEmbedding {
    pub fn declare(scope: &Scope, spec: &EncoderSpec, frames: i32) -> Declared<Self> {
        let (still, side) = (patch_embedding(scope, spec, Some(frames))?, spec.patch);
        let weight = match scope.shape("weight")? {
            stored if stored == [spec.hidden, frames, side, side, 3] => {
                scope.prepared("weight", &stored, |weight| weight.flatten(1, None))?
            }
            stored => scope.prepared("weight", &stored, |weight| {
                weight.move_axis(1, -1)?.flatten(1, None)?.contiguous()
            })?,
        };
        let bias = scope.has("bias").then(|| scope.float("bias", &[spec.hidden])).transpose()?;
        let frames = Linear::new(Matrix::Dense(weight), bias);
        Ok(Self { still, still_inputs: 3 * side * side, frames })
    }

    pub fn apply(&self, patches: &Array) -> Result<Array> {
        if patches.dim(1) == self.still_inputs { &self.still } else { &self.frames }.apply(patches)
    }
}

/// Declares a convolution whose stride equals its size as a linear layer over patches. It may be
/// stored channels-first or channels-last. A video convolution sees a still image `frames` times,
/// so its weights are summed over time.
pub(super) fn strided_convolution(
    scope: &Scope,
    [channels, outputs]: [i32; 2],
    side: i32,
    frames: Option<i32>,
) -> Declared<Linear> {
    fn flatten(channels_last: Array) -> Result<Array> {
        let square = channels_last.dim(-2).pow(2) * channels_last.dim(-1);
        channels_last.reshape(&[channels_last.dim(0), -1, square])?.sum_axis(1, false)?.contiguous()
    }
    let extent: Vec<i32> = frames.into_iter().chain([side; 2]).collect();
    let (channels_last, folds) =
        ([&[outputs], &extent[..], &[channels]].concat(), frames.unwrap_or(1));
    let weight = match scope.shape("weight")? == channels_last {
        true => scope.folded("weight", &channels_last, folds, flatten)?,
        false => scope.folded(
            "weight",
            &[&[outputs, channels], &extent[..]].concat(),
            folds,
            |weight| flatten(weight.move_axis(1, -1)?),
        )?,
    };
    Ok(Linear::new(
        Matrix::Dense(weight),
        scope.has("bias").then(|| scope.float("bias", &[outputs])).transpose()?,
    ))
}
