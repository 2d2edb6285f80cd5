//! Tokens and image features in, logits out.

use std::sync::Arc;

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::Result as Declared;
use perch_ledger::Reservation;

use super::block::Block;
use super::per_layer::PerLayerInputs;
use super::segment::Running;
use super::{DecoderSpec, MixerSpec, Segment, TextCosts};
use crate::SequenceState;
use crate::layers::{DeltaNet, Matrix, Norm, RmsStyle};
use crate::ops::{ArrayExt, list};
use crate::pacer::Pacer;
use crate::state::KvCache;
use crate::weights::Manifest;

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
    spec: Arc<DecoderSpec>,
    costs: TextCosts,
    dtype: Dtype,
    embedding: Matrix,
    per_layer: Option<PerLayerInputs>,
    blocks: Vec<Block>,
    norm: Norm,
    head: Matrix,
}

impl Decoder {
    pub(crate) fn declare(manifest: &Manifest, spec: &Arc<DecoderSpec>) -> Declared<Self> {
        let root = manifest.root(&ROOTS, "layers");
        let convolved =
            spec.layers.iter().position(|layer| matches!(layer.mixer, MixerSpec::Delta(_)));
        let unconverted = convolved.map_or(Ok(true), |layer| {
            DeltaNet::is_unconverted(&root.at("layers").at(layer).at("linear_attn"))
        })?;
        let norms =
            RmsStyle { eps: spec.eps, zero_centred: spec.zero_centred_norms && unconverted };

        let table_shape = [spec.vocabulary, spec.hidden];
        let embedding = Matrix::declare(&root.at("embed_tokens"), &table_shape)?;
        let head = manifest.root(&HEAD_ROOTS, "lm_head").at("lm_head");
        let tied = spec.tied || spec.tied_if_headless && !head.has("weight");
        Ok(Self {
            blocks: (0..spec.layers.len())
                .map(|index| Block::declare(&root, index, spec, norms))
                .collect::<Declared<_>>()?,
            per_layer: spec
                .per_layer_inputs
                .map(|inputs| PerLayerInputs::declare(&root, inputs, spec, norms))
                .transpose()?,
            norm: norms.declare(&root.at("norm"), spec.hidden)?,
            head: if tied { embedding.clone() } else { Matrix::declare(&head, &table_shape)? },
            embedding,
            costs: TextCosts::new(spec.clone(), manifest.device()),
            spec: spec.clone(),
            dtype: manifest.dtype,
        })
    }

    pub fn spec(&self) -> &DecoderSpec {
        &self.spec
    }

    pub fn costs(&self) -> &TextCosts {
        &self.costs
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub(crate) fn pacer(&self) -> Pacer {
        Pacer::new(self.costs.device)
    }

    /// An empty state that makes room for `expected` tokens at its first step.
    pub fn new_state(&self, expected: usize, reservation: &Reservation) -> SequenceState {
        reservation.assert_covers(self.costs.state_bytes(expected, 1));
        SequenceState {
            caches: self
                .spec
                .cached_layers()
                .map(|layer| KvCache::new(layer.window, expected))
                .collect(),
            recurrent: self.spec.delta_layers().map(|_| None).collect(),
            tokens: 0,
            position: 0,
        }
    }

    /// Runs the segments as one ragged batch, the end of it lazily. Gives a row of logits for each segment that
    /// wants one. After an error the states are unusable.
    pub fn forward(&self, segments: &mut [Segment]) -> Result<Vec<Array>> {
        let Some(states) = self.run(segments)? else { return Ok(Vec::new()) };
        let mut logits = self.head.apply(&states)?;
        if let Some(cap) = self.spec.logit_cap {
            logits = ops::tanh(logits.times(cap.recip())?)?.times(cap)?;
        }
        rows(&logits)
    }

    /// The same, but gives what the output head would have been given.
    pub fn last_states(&self, segments: &mut [Segment]) -> Result<Vec<Array>> {
        self.run(segments)?.map_or(Ok(Vec::new()), |states| rows(&states))
    }

    fn run(&self, segments: &mut [Segment]) -> Result<Option<Array>> {
        let ids = self.lookup_ids(segments)?;
        let mut sequences: Vec<Running> = Vec::new();
        for segment in segments {
            let (tokens, past) = (segment.tokens.len(), segment.state.tokens);
            segment.reservation.assert_covers(
                self.costs.state_bytes(past + tokens, tokens) + self.costs.step_bytes(tokens, past),
            );
            let first_row = sequences.last().map_or(0, |previous| previous.rows.end);
            sequences.push(Running::new(&self.spec, segment, first_row)?);
        }

        let mut pacer = self.pacer();
        pacer.begin(self.costs.embedding_bytes(ids.size()))?;
        let mut x = self.embedding.rows(&ids)?;
        if let Some(scale) = self.spec.embedding_scale {
            x = x.times(scale)?;
        }
        x = insert_features(x, &sequences, 0)?;
        let per_layer = self
            .per_layer
            .as_ref()
            .map(|inputs| inputs.apply(&ids, &x))
            .transpose()?
            .unwrap_or_default();
        per_layer.first().into_iter().chain([&x]).for_each(|input| drop(pacer.note(input.clone())));
        for (index, block) in self.blocks.iter().enumerate() {
            x = block.apply(&x, &mut sequences, per_layer.get(index), &self.costs, &mut pacer)?;
            x = insert_features(x, &sequences, index + 1)?;
        }

        let wanted = sequences.iter().filter(|sequence| sequence.segment.wants_logits);
        let last_rows: Vec<i32> = wanted.map(|sequence| sequence.rows.end - 1).collect();
        sequences.into_iter().for_each(Running::finish);
        if last_rows.is_empty() {
            return Ok(None);
        }
        if last_rows.len() < x.dim(0) as usize {
            x = x.take_axis(list(&last_rows), 0)?;
        }
        self.norm.apply(&x).map(Some)
    }

    /// MLX does not check indices, so a token beyond the table must be stopped here.
    fn lookup_ids(&self, segments: &[Segment]) -> Result<Array> {
        let mut ids = Vec::new();
        for segment in segments {
            let start = ids.len();
            ids.extend(segment.tokens);
            for image in &segment.images {
                ids[start + image.at..][..image.rows.len()].fill(self.spec.padding_token);
            }
        }
        let rows = self
            .spec
            .per_layer_inputs
            .map_or(i32::MAX, |inputs| inputs.vocabulary)
            .min(self.spec.vocabulary);
        match ids.iter().find(|&&id| id >= rows as u32) {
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

/// The features at depth 0 take the place of embeddings. Deeper ones are added after a layer.
fn insert_features(mut x: Array, sequences: &[Running], depth: usize) -> Result<Array> {
    for sequence in sequences {
        for image in &sequence.segment.images {
            let Some(features) = image.features.depths.get(depth) else { continue };
            let mut rows = features.narrow(0, image.rows.start as i32..image.rows.end as i32)?;
            let start = sequence.rows.start + image.at as i32;
            if depth > 0 {
                rows = rows.add(x.narrow(0, start..start + rows.dim(0))?)?;
            }
            x = x.overwrite(0, start, &rows)?;
        }
    }
    Ok(x)
}
