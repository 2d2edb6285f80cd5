//! What guesses tokens ahead of a language model: a head that was trained with it, or a smaller model.

use std::sync::Arc;

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, ops};
use perch_checkpoint::{Error, Result as Declared};

use super::batch::Batch;
use super::block::Block;
use super::decoder::locate;
use super::{Decoder, DecoderSpec, Output, Segment, TextCosts};
use crate::layers::{Linear, Norm, RmsStyle};
use crate::weights::Manifest;

const ROOTS: [&str; 4] = ["mtp", "model.mtp", "language_model.mtp", "model.language_model.mtp"];

#[derive(Debug)]
pub enum Drafter {
    Head(Box<DraftHead>),
    Model(Box<Decoder>),
}

impl Drafter {
    pub fn costs(&self) -> &TextCosts {
        match self {
            Self::Head(head) => &head.costs,
            Self::Model(decoder) => decoder.costs(),
        }
    }

    /// Whether each token must come with the hidden state of the one before it.
    pub fn reads_hidden(&self) -> bool {
        matches!(self, Self::Head(_))
    }

    pub fn forward(
        &self,
        target: &Decoder,
        segments: &mut [Segment],
        hidden: Option<&Array>,
    ) -> Result<Output> {
        match (self, hidden) {
            (Self::Model(decoder), _) => decoder.forward(segments),
            (Self::Head(head), Some(hidden)) => head.forward(target, segments, hidden),
            (Self::Head(_), None) => Err(Exception::custom("a draft head needs hidden states")),
        }
    }
}

/// A multi-token prediction head. It has no embeddings and no output layer: it uses its target's.
#[derive(Debug)]
pub struct DraftHead {
    costs: TextCosts,
    /// Of the token's embedding, and of the hidden state.
    norms: [Norm; 2],
    fusion: Linear,
    blocks: Vec<Block>,
    norm: Norm,
}

impl DraftHead {
    /// `stands_alone` if the checkpoint holds nothing else, as mlx-vlm's splitter writes it.
    pub(crate) fn declare(
        manifest: &Manifest,
        target: &DecoderSpec,
        stands_alone: bool,
    ) -> Declared<Self> {
        let spec = Arc::new(
            target
                .draft_head_spec()
                .ok_or_else(|| Error::Unsupported("its config declares no MTP head".into()))?,
        );
        let mut root = manifest.root(&ROOTS, "layers");
        let norms = match stands_alone {
            false if !root.has_under("layers") => {
                return Err(Error::Unsupported(
                    "its config declares an MTP head, but its weights hold none".into(),
                ));
            }
            false => locate(manifest, target)?.1,
            // The splitter drops the prefix as it converts the norms.
            true if root.has_under("layers") => {
                RmsStyle { eps: spec.eps, zero_centred: spec.zero_centred_norms }
            }
            true => {
                root = manifest.root(&[""], "layers");
                RmsStyle::plain(spec.eps)
            }
        };
        let norm = |name| norms.declare(&root.at(name), spec.hidden);
        Ok(Self {
            norms: [norm("pre_fc_norm_embedding")?, norm("pre_fc_norm_hidden")?],
            fusion: Linear::declare(&root.at("fc"), 2 * spec.hidden, spec.hidden, false)?,
            blocks: (0..spec.layers.len())
                .map(|index| Block::declare(&root.at("layers").at(index), index, &spec, norms))
                .collect::<Declared<_>>()?,
            norm: norm("norm")?,
            costs: TextCosts::new(spec.clone(), manifest.device()),
        })
    }

    fn forward(
        &self,
        target: &Decoder,
        segments: &mut [Segment],
        hidden: &Array,
    ) -> Result<Output> {
        let embedded = target.embed(&target.lookup_ids(segments)?)?;
        let mut batch = Batch::new(segments, &self.costs);
        batch.begin(|tokens| self.costs.embedding_bytes(tokens))?;
        let both =
            ops::concatenate(&[self.norms[0].apply(&embedded)?, self.norms[1].apply(hidden)?], -1)?;
        let mut x = batch.pacer.note(self.fusion.apply(&both)?);
        for block in &self.blocks {
            x = block.apply(&x, None, &mut batch)?;
        }
        let wanted = batch.finish(&x)?;
        let logits =
            wanted.map_or(Ok(Vec::new()), |wanted| target.logits(&self.norm.apply(&wanted)?))?;
        Ok(Output { logits, hidden: self.norm.apply(&x)? })
    }
}
