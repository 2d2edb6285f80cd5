//! The forward pass of a model that is split by layers. A *stage* is one Mac's range of them. The
//! first also has the embeddings and the output head, so the last hands its result back to it.

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use super::batch::Batch;
use super::decoder::Activations;
use super::{Decoder, Placement, Segment};
use crate::ops::ArrayExt;

impl Decoder {
    /// What the later stages must know of a segment. Call it before the segment runs.
    pub fn placement(&self, segment: &Segment) -> Placement {
        let (positions, _) = segment.positions(self.spec().has_image_axes());
        Placement { positions, image_spans: segment.image_spans().collect() }
    }

    /// The shape that a later stage takes, for this many tokens.
    pub fn stage_input_shape(&self, tokens: usize) -> [i32; 2] {
        [tokens as i32, self.costs().activation_width() as i32]
    }

    /// The shape that the last stage hands back, for this many tokens that want logits.
    pub fn stage_result_shape(&self, outputs: usize) -> [i32; 2] {
        [outputs as i32, self.costs().streams_width() as i32]
    }

    /// `input` is the previous stage's output, or `None` in the first. The last stage returns only the
    /// rows that want logits, if any do.
    pub fn run_stage(
        &self,
        segments: &mut [Segment],
        input: Option<Array>,
    ) -> Result<Option<Array>> {
        let ids = self.lookup_ids(segments, None)?;
        let mut batch = Batch::new(segments, self.costs());
        let input = match input {
            Some(packed) => self.unpack(&packed)?,
            None => self.embed_batch(&ids, &mut batch)?,
        };
        let Some(Activations { x, per_layer }) = self.run_blocks(input, &mut batch, &|| false)?
        else {
            return Ok(None);
        };
        let output = match self.spec().own_layers().end == self.spec().layer_count() {
            true => batch.outputs(&x)?,
            false => Some(ops::concatenate(&Vec::from_iter([x].into_iter().chain(per_layer)), 1)?),
        };
        batch.finish();
        output.map(|output| output.as_dtype(self.dtype())?.contiguous()).transpose()
    }

    fn unpack(&self, packed: &Array) -> Result<Activations> {
        let (width, all) = (self.costs().streams_width() as i32, packed.dim(1));
        let columns = |range| packed.narrow(1, range)?.contiguous();
        let per_layer = (all > width).then(|| columns(width..all)).transpose()?;
        Ok(Activations { x: columns(0..width)?, per_layer })
    }

    /// In the first stage, for what the last has handed back.
    pub fn stage_logits(&self, result: &Array) -> Result<Array> {
        self.logits(&self.ends()?.final_norm.apply(result)?)
    }
}
