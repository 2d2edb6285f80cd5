//! The transformer blocks of a tower, in which every patch sees every other.

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::{Error, Result as Declared};

use crate::layers::{
    Activation, Attention, AttentionSpec, Linear, Mlp, Norm, Residual, RmsStyle, Rotation,
};
use crate::pacer::Pacer;
use crate::weights::Scope;

#[derive(Debug, Clone, Copy)]
pub(crate) struct EncoderSpec {
    pub depth: i32,
    pub hidden: i32,
    pub inner: i32,
    /// How many arrays of the inner width the feed-forward layer makes.
    pub inner_copies: u64,
    pub attention: AttentionSpec,
    pub has_rope: bool,
    pub activation: Activation,
    pub eps: f32,
    /// The side of a patch, in pixels.
    pub patch: i32,
    /// The side of the square of patches that makes one token.
    pub merge: i32,
    /// The language model's width, and how many of its layers take features, the embedding included.
    pub output: i32,
    pub output_depths: usize,
}

impl EncoderSpec {
    pub fn checked(self) -> Declared<Self> {
        if self.patch > 256 || self.merge > 16 || self.hidden > 1 << 16 {
            return Err(Error::Broken(format!(
                "the config's tower is impossible: width {}, patches of {} pixels, merged {} to a side",
                self.hidden, self.patch, self.merge
            )));
        }
        Ok(self)
    }

    /// The side of what one token covers, in pixels.
    pub fn token_side(&self) -> u32 {
        (self.patch * self.merge) as u32
    }

    pub fn merged_width(&self) -> i32 {
        self.hidden * self.merge * self.merge
    }
}

/// The tensor names of a block with layer norms and biases.
pub(super) struct BlockNames {
    pub norms: [&'static str; 2],
    pub attention: &'static str,
    pub attention_output: &'static str,
    pub mlp: [&'static str; 2],
}

#[derive(Debug)]
pub(crate) struct EncoderBlock {
    pub(super) attention: Attention,
    pub(super) mlp: Mlp,
    pub(super) residuals: [Residual; 2],
}

impl EncoderBlock {
    pub(super) fn classic(scope: &Scope, spec: &EncoderSpec, names: &BlockNames) -> Declared<Self> {
        let attention = scope.at(names.attention);
        let linear = |name: &str, inputs, outputs| {
            Linear::declare(&attention.at(name), inputs, outputs, true)
        };
        let residual =
            |name| Norm::layer(&scope.at(name), spec.hidden, spec.eps).map(Residual::new);
        Ok(Self {
            attention: Attention::declare(
                &attention,
                spec.attention,
                spec.hidden,
                RmsStyle::plain(spec.eps),
                names.attention_output,
                linear,
            )?,
            mlp: Mlp::plain(
                &scope.at("mlp"),
                names.mlp,
                [spec.hidden, spec.inner, spec.hidden],
                spec.activation,
            )?,
            residuals: [residual(names.norms[0])?, residual(names.norms[1])?],
        })
    }

    /// `pieces` are the temporaries of its two halves.
    pub(super) fn apply(
        &self,
        x: &Array,
        rotation: Option<&Rotation>,
        pieces: [u64; 2],
        pacer: &mut Pacer,
    ) -> Result<Array> {
        let whole = 0..x.dim(0);
        pacer.begin(pieces[0])?;
        let x = self.residuals[0].around(x, |normed| {
            self.attention.apply(normed, rotation, |heads| {
                heads.attend_within(&[whole], &self.attention.spec, pacer)
            })
        })?;
        let x = pacer.note(x);
        pacer.begin(pieces[1])?;
        Ok(pacer.note(self.residuals[1].around(&x, |normed| self.mlp.apply(normed))?))
    }
}
