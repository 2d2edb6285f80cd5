//! Tokens and image features in, logits out.

use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::Result as Declared;

use super::batch::{Batch, pick_rows};
use super::block::Block;
use super::connection::{FinalNorm, expand_streams};
use super::per_layer::PerLayerInputs;
use super::{DecoderSpec, MixerSpec, NormOffset, Output, Segment, TextCosts};
use crate::backend::fused;
use crate::layers::{Convolution, ExpertCounts, Matrix, RESIDUAL_SCALE, RmsStyle, StreamedExperts};
use crate::ops::{ArrayExt, array_1d};
use crate::weights::{Manifest, Scope};

/// Where transformers, old and new, and the MLX converters put a language model.
const ROOTS: [&str; 7] = [
    "model",
    "backbone",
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
    /// Those of its own layers.
    blocks: Vec<Block>,
    /// Of a split model, only the first stage has them.
    ends: Option<Ends>,
    /// What a step may take of the model's own reservation, to read experts into.
    pub reading_bytes: u64,
}

/// What comes before the first block and after the last.
#[derive(Debug)]
pub(super) struct Ends {
    embedding: Matrix,
    per_layer: Option<PerLayerInputs>,
    pub final_norm: FinalNorm,
    head: Matrix,
}

/// What goes from block to block, with a row for each token.
pub(super) struct Activations {
    pub x: Array,
    /// The per-layer inputs of all the layers, side by side.
    pub per_layer: Option<Array>,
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
        (NormOffset::ByValue, _) => has_centred_norms(&root, spec)?,
        (offset, _) => offset != NormOffset::Never,
    };
    Ok((root, RmsStyle { eps: spec.eps, zero_centred }))
}

/// Whether the norms before the mixers of `root`'s layers are stored minus one, as their values
/// show. In Qwen3.8-Flash-Next their mean is about 0.2 as published, and 1.15 with the one added.
pub(super) fn has_centred_norms(root: &Scope, spec: &DecoderSpec) -> Declared<bool> {
    let mean = |layer: usize| {
        let norm = root.at("layers").at(layer).at("attn_hyper_connection.hc_norm");
        norm.mean("weight", spec.stream_count() * spec.hidden)
    };
    let total = (0..spec.layers.len()).map(mean).sum::<Declared<f32>>()?;
    Ok(total / (spec.layers.len() as f32) < 0.65)
}

impl Ends {
    fn declare(root: &Scope, spec: &DecoderSpec, norms: RmsStyle) -> Declared<Self> {
        let table_shape = [spec.vocabulary, spec.hidden];
        let embedding = Matrix::declare(&root.at("embed_tokens"), &table_shape)?;
        let head = root.manifest().root(&HEAD_ROOTS, "lm_head").at("lm_head");
        let tied = spec.tied || spec.tied_if_headless && !head.has("weight");
        Ok(Self {
            per_layer: spec
                .per_layer_inputs
                .map(|inputs| PerLayerInputs::declare(root, inputs, spec, norms))
                .transpose()?,
            final_norm: FinalNorm::declare(root, spec, norms)?,
            head: if tied { embedding.clone() } else { Matrix::declare(&head, &table_shape)? },
            embedding,
        })
    }
}

impl Decoder {
    pub(crate) fn declare(manifest: &Manifest, spec: &Arc<DecoderSpec>) -> Declared<Self> {
        let ((root, norms), layers) = (locate(manifest, spec)?, spec.own_layers());
        Ok(Self {
            ends: (layers.start == 0).then(|| Ends::declare(&root, spec, norms)).transpose()?,
            blocks: layers
                .map(|index| Block::declare(&root.at("layers").at(index), index, spec, norms))
                .collect::<Declared<_>>()?,
            costs: TextCosts::new(spec.clone(), manifest.device()),
            dtype: manifest.dtype,
            reading_bytes: manifest.set_aside.get(),
        })
    }

    pub(super) fn ends(&self) -> Result<&Ends> {
        self.ends.as_ref().ok_or_else(|| Exception::custom("a later stage has no embeddings"))
    }

    pub fn spec(&self) -> &DecoderSpec {
        self.costs.spec()
    }

    pub fn costs(&self) -> &TextCosts {
        &self.costs
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The layers whose experts are read from disk.
    pub fn streamed_experts(&self) -> impl Iterator<Item = &Rc<StreamedExperts>> {
        self.blocks.iter().filter_map(Block::streamed_experts)
    }

    /// Those of the step that has just been built, if it reads its experts from disk.
    pub fn take_expert_counts(&self) -> Option<ExpertCounts> {
        let mut step = ExpertCounts { steps: 1, ..ExpertCounts::default() };
        self.streamed_experts().for_each(|layer| step += layer.take_counts());
        self.streamed_experts().next().map(|_| step)
    }

    /// Call it once the files are known to hold the weights that were loaded, as they are at the start
    /// of a request. A step fails if it reads experts from a file that has changed since.
    pub fn trust_files(&self) {
        self.streamed_experts().take(1).for_each(|layer| layer.trust_files());
    }

    /// Checks Metal's kernels for its layers now, so that no request has to wait for that.
    pub fn prepare_kernels(&self) {
        self.spec().recurrences().for_each(|delta| drop(delta.kernels(self.dtype)));
    }

    /// Runs the segments as one ragged batch. After an error the states are unusable.
    pub fn forward(&self, segments: &mut [Segment]) -> Result<Output> {
        Ok(self.step(segments, None, &|| false)?.unwrap_or_default())
    }

    /// Like [`Self::forward`]. `sampled` holds input tokens that are still on the device, and
    /// `is_cancelled` is checked between layers. If it is cancelled it returns `None`, and each
    /// state must be rolled back to a savepoint.
    pub fn step(
        &self,
        segments: &mut [Segment],
        sampled: Option<&Array>,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Option<Output>> {
        let Some(mut output) = self.run(segments, sampled, is_cancelled)? else { return Ok(None) };
        output.logits = output.logits.map(|states| self.logits(&states)).transpose()?;
        Ok(Some(output))
    }

    /// Like [`Self::forward`], but returns the final hidden states in place of logits.
    pub fn last_states(&self, segments: &mut [Segment]) -> Result<Option<Array>> {
        Ok(self.run(segments, None, &|| false)?.and_then(|output| output.logits))
    }

    pub(super) fn logits(&self, states: &Array) -> Result<Array> {
        let logits = self.ends()?.head.apply(states, None)?;
        let Some(cap) = self.spec().logit_softcap else { return Ok(logits) };
        fused(cap.to_bits(), [&logits], |cap, [logits]| {
            let cap = f32::from_bits(cap);
            ops::tanh(logits.times(cap.recip())?)?.times(cap)
        })
    }

    pub(super) fn embed(&self, ids: &Array) -> Result<Array> {
        let rows = self.ends()?.embedding.rows(ids)?;
        let residual_scale =
            if self.spec().scales_residual(self.dtype) { RESIDUAL_SCALE } else { 1.0 };
        let scale = self.spec().embedding_scale.unwrap_or(1.0) * residual_scale;
        if scale == 1.0 { Ok(rows) } else { rows.times(scale) }
    }

    /// The forward pass up to the output head, whose input is returned in `logits`.
    fn run(
        &self,
        segments: &mut [Segment],
        sampled: Option<&Array>,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Option<Output>> {
        if self.spec().stage.is_some() {
            return Err(Exception::custom("a stage of a split model cannot run by itself"));
        }
        let ids = self.lookup_ids(segments, sampled)?;
        let mut batch = Batch::new(segments, &self.costs);
        let input = self.embed_batch(&ids, &mut batch)?;
        let Some(output) = self.run_blocks(input, &mut batch, is_cancelled)? else {
            return Ok(None);
        };
        self.ends()?.final_norm.finish(&output.x, batch).map(Some)
    }

    pub(super) fn embed_batch(&self, ids: &Array, batch: &mut Batch) -> Result<Activations> {
        batch.begin(TextCosts::embedding_bytes)?;
        let x = expand_streams(batch.insert_features(self.embed(ids)?, 0)?, self.spec())?;
        let inputs = self.ends()?.per_layer.as_ref();
        let per_layer = inputs.map(|inputs| inputs.apply(ids, &x)).transpose()?;
        batch.pacer.add_results(per_layer.iter().chain([&x]));
        Ok(Activations { x, per_layer })
    }

    /// Returns `None` if it is cancelled.
    pub(super) fn run_blocks(
        &self,
        Activations { mut x, mut per_layer }: Activations,
        batch: &mut Batch,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Option<Activations>> {
        let (spec, layers) = (self.spec(), self.spec().own_layers());
        let skips = spec.skips_unwanted_outputs()
            && batch.sequences.iter().any(|own| own.segment.wanted().start > 0);
        let (last_stateful, second_half) = (spec.last_stateful_layer(), spec.second_half());
        for (index, block) in layers.clone().zip(&self.blocks) {
            // Start an idle device early. Building a block's graph takes less time than running it.
            if batch.was_idle && (index - layers.start).is_power_of_two()
                || self.costs.device.is_metal() && index == second_half
            {
                batch.pacer.submit()?;
            }
            if index <= last_stateful && is_cancelled() {
                return Ok(None);
            }
            if index == last_stateful && skips {
                let earlier = batch.select(|segment| 0..segment.wanted().start);
                block.store(&pick_rows(&x, &earlier)?, batch)?;
                let wanted = batch.select(|segment| segment.wanted());
                if wanted.is_empty() {
                    break;
                }
                x = pick_rows(&x, &wanted)?;
                per_layer = per_layer.map(|inputs| pick_rows(&inputs, &wanted)).transpose()?;
            }
            x = block.apply(&x, per_layer.as_ref(), batch)?;
            x = batch.insert_features(x, index + 1)?;
        }
        Ok(Some(Activations { x, per_layer }))
    }

    /// MLX does not check indices, so a token beyond the table must be stopped here.
    pub(super) fn lookup_ids(
        &self,
        segments: &[Segment],
        sampled: Option<&Array>,
    ) -> Result<Array> {
        let (spec, mut ids, mut on_device) = (self.spec(), Vec::new(), Vec::new());
        for segment in segments {
            let start = ids.len();
            ids.extend(segment.tokens);
            on_device.extend(segment.sampled.map(|index| (start, index as u32)));
            for (at, run) in segment.images.iter().flat_map(|image| image.runs()) {
                ids[start + at..][..run.len()].fill(spec.padding_token);
            }
        }
        let rows = spec.embedding_rows();
        if let Some(id) = ids.iter().find(|&&id| id >= rows) {
            return Err(Exception::custom(format!(
                "token {id} is beyond the model's {rows} embeddings"
            )));
        }
        let Some(sampled) = sampled.filter(|_| !on_device.is_empty()) else {
            return Ok(array_1d(&ids));
        };
        if ids.len() == sampled.size() && on_device.iter().map(|own| own.1).eq(0..ids.len() as u32)
        {
            return Ok(sampled.clone());
        }
        let mut picks: Vec<u32> = (0..ids.len() as u32).collect();
        on_device.into_iter().for_each(|(row, index)| picks[row] = ids.len() as u32 + index);
        ops::concatenate(&[&array_1d(&ids), sampled], 0)?.take(array_1d(&picks))
    }
}
