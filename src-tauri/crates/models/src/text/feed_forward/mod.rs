//! The feed-forward half of a block. Each kind has one file, with its sizes, its memory estimates,
//! its weights and its forward pass.

mod dense;
mod parallel;
mod routed;

use std::fmt::Debug;

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

pub(crate) use dense::DenseSpec;
pub(crate) use parallel::ParallelSpec;
pub(crate) use routed::RoutedSpec;

use super::{DecoderSpec, TextCosts};
use crate::layers::{Experts, RmsStyle};
use crate::weights::Scope;

#[derive(Debug, Clone, Copy)]
pub(crate) enum FeedForwardSpec {
    /// The block has only a mixer.
    None,
    Dense(DenseSpec),
    Routed(RoutedSpec),
    Parallel(ParallelSpec),
}

impl FeedForwardSpec {
    pub fn dense(intermediate: i32) -> Self {
        Self::Dense(DenseSpec { intermediate })
    }

    pub(super) fn kind(&self) -> Option<&dyn FeedForwardKind> {
        match self {
            Self::None => None,
            Self::Dense(own) => Some(own),
            Self::Routed(own) => Some(own),
            Self::Parallel(own) => Some(own),
        }
    }
}

/// What a feed-forward layer's sizes tell, before any weights are loaded.
pub(super) trait FeedForwardKind {
    /// The intermediate size that one token goes through, over all its experts.
    fn active_width(&self) -> u64;

    fn temporary_bytes(&self, costs: &TextCosts, tokens: u64) -> u64;

    fn declare(
        &self,
        block: &Scope,
        model: &DecoderSpec,
        norms: RmsStyle,
    ) -> Declared<Box<dyn FeedForward>>;
}

pub(super) trait FeedForward: Debug {
    /// `raw` is what `normed` was before the block's norm.
    fn apply(&self, normed: &Array, raw: &Array) -> Result<Array>;

    fn experts(&self) -> Option<&Experts> {
        None
    }
}
