//! Tokens and image features in, logits out.

use std::sync::Arc;

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::Result as Declared;

use super::batch::Batch;
use super::block::Block;
use super::connection::{Exit, spread};
use super::per_layer::PerLayerInputs;
use super::{DecoderSpec, MixerSpec, NormOffset, Segment, TextCosts};
use crate::layers::{Convolution, Matrix, RmsStyle};
use crate::ops::{ArrayExt, list};
use crate::weights::{Manifest, Scope};

/// Where transformers, old and new, and the MLX converters put a language model.
const ROOTS: [&str; 6] = [
    "model",
    "model.language_model",
    "model.text_model",
    "language_model.model",
    "language_model",
    "",
];
const HEAD_ROOTS: [&str; 2] = ["", "language_model"];

#[derive(Debug)]
pub struct Decoder {
    costs: TextCosts,
    dtype: Dtype,
    embedding: Matrix,
    per_layer: Option<PerLayerInputs>,
    blocks: Vec<Block>,
    exit: Exit,
    head: Matrix,
}

/// What a step gives, lazily.
pub struct Output {
    /// A row for each token that wanted one.
    pub logits: Vec<Array>,
    /// What a draft head reads: `[tokens, width]`, for all the tokens of the batch.
    pub hidden: Array,
}

/// The language model's place in the checkpoint, and how its norms are stored there.
pub(super) fn locate<'a>(
    manifest: &'a Manifest,
    spec: &DecoderSpec,
) -> Declared<(Scope<'a>, RmsStyle)> {
    let root = manifest.root(&ROOTS, "layers").with_aliases(spec.aliases);
    let convolved = spec.layers.iter().position(|layer| matches!(layer.mixer, MixerSpec::Delta(_)));
    let zero_centred = match (spec.norm_offset, convolved) {
        (NormOffset::UntilConverted, Some(layer)) => {
            Convolution::is_unconverted(&root.at("layers").at(layer).at("linear_attn.conv1d"))?
        }
        (offset, _) => offset != NormOffset::Never,
    };
    Ok((root, RmsStyle { eps: spec.eps, zero_centred }))
}

impl Decoder {
    pub(crate) fn declare(manifest: &Manifest, spec: &Arc<DecoderSpec>) -> Declared<Self> {
        let (root, norms) = locate(manifest, spec)?;
        let table_shape = [spec.vocabulary, spec.hidden];
        let embedding = Matrix::declare(&root.at("embed_tokens"), &table_shape)?;
        let head = manifest.root(&HEAD_ROOTS, "lm_head").at("lm_head");
        let tied = spec.tied || spec.tied_if_headless && !head.has("weight");
        Ok(Self {
            blocks: (0..spec.layers.len())
                .map(|index| Block::declare(&root.at("layers").at(index), index, spec, norms))
                .collect::<Declared<_>>()?,
            per_layer: spec
                .per_layer_inputs
                .map(|inputs| PerLayerInputs::declare(&root, inputs, spec, norms))
                .transpose()?,
            exit: Exit::declare(&root, spec, norms)?,
            head: if tied { embedding.clone() } else { Matrix::declare(&head, &table_shape)? },
            embedding,
            costs: TextCosts::new(spec.clone(), manifest.device()),
            dtype: manifest.dtype,
        })
    }

    pub fn spec(&self) -> &DecoderSpec {
        self.costs.spec()
    }

    pub fn costs(&self) -> &TextCosts {
        &self.costs
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Runs the segments as one ragged batch. After an error the states are unusable.
    pub fn forward(&self, segments: &mut [Segment]) -> Result<Output> {
        let (all, wanted) = self.run(segments)?;
        let logits =
            wanted.map_or(Ok(Vec::new()), |wanted| self.logits(&self.exit.apply(&wanted)?))?;
        Ok(Output { logits, hidden: self.exit.for_drafting(all)? })
    }

    /// The same, but gives what the output head would have been given.
    pub fn last_states(&self, segments: &mut [Segment]) -> Result<Vec<Array>> {
        self.run(segments)?.1.map_or(Ok(Vec::new()), |wanted| rows(&self.exit.apply(&wanted)?))
    }

    pub(super) fn logits(&self, states: &Array) -> Result<Vec<Array>> {
        let mut logits = self.head.apply(states, None)?;
        if let Some(cap) = self.spec().logit_cap {
            logits = ops::tanh(logits.times(cap.recip())?)?.times(cap)?;
        }
        rows(&logits)
    }

    pub(super) fn embed(&self, ids: &Array) -> Result<Array> {
        let rows = self.embedding.rows(ids)?;
        self.spec().embedding_scale.map_or(Ok(rows.clone()), |scale| rows.times(scale))
    }

    /// The last block's output: all its rows, and those that want logits.
    fn run(&self, segments: &mut [Segment]) -> Result<(Array, Option<Array>)> {
        let ids = self.lookup_ids(segments)?;
        let mut batch = Batch::new(segments, &self.costs);
        batch.begin(|tokens| self.costs.embedding_bytes(tokens))?;
        let mut x = spread(batch.insert_features(self.embed(&ids)?, 0)?, self.spec())?;
        let per_layer = self
            .per_layer
            .as_ref()
            .map(|inputs| inputs.apply(&ids, &x))
            .transpose()?
            .unwrap_or_default();
        per_layer
            .first()
            .into_iter()
            .chain([&x])
            .for_each(|input| drop(batch.pacer.note(input.clone())));
        for (index, block) in self.blocks.iter().enumerate() {
            // Building a block takes less time than running it, so the device never waits for one.
            if index.is_power_of_two() {
                batch.pacer.submit()?;
            }
            x = block.apply(&x, per_layer.get(index), &mut batch)?;
            x = batch.insert_features(x, index + 1)?;
        }
        let wanted = batch.finish(&x)?;
        Ok((x, wanted))
    }

    /// MLX does not check indices, so a token beyond the table must be stopped here.
    pub(super) fn lookup_ids(&self, segments: &[Segment]) -> Result<Array> {
        let (spec, mut ids) = (self.spec(), Vec::new());
        for segment in segments {
            let start = ids.len();
            ids.extend(segment.tokens);
            for (at, run) in segment.images.iter().flat_map(|image| image.runs()) {
                ids[start + at..][..run.len()].fill(spec.padding_token);
            }
        }
        let rows = spec.known_tokens();
        match ids.iter().find(|&&id| id >= rows) {
            Some(id) => Err(Exception::custom(format!(
                "token {id} is beyond the model's {rows} embeddings"
            ))),
            None => Ok(list(&ids)),
        }
    }
}

fn rows(matrix: &Array) -> Result<Vec<Array>> {
    (0..matrix.dim(0)).map(|row| matrix.narrow(0, row..row + 1)?.reshape(&[-1])).collect()
}
