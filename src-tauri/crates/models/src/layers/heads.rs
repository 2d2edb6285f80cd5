//! An attention layer's queries, keys and values, after the projections and before attention.

use std::ops::Range;

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use super::AttentionSpec;
use crate::backend::Mask;
use crate::ops::ArrayExt;
use crate::pacer::Pacer;

/// Each is `[1, heads, tokens, head_dim]`, after rope.
#[derive(Clone)]
pub(crate) struct Heads {
    pub queries: Array,
    /// The key heads and then the value heads, in one array or two. Empty if the layer shares
    /// another's KV cache.
    pub keys_and_values: Vec<Array>,
}

impl Heads {
    /// From `[tokens, heads, head_dim]`.
    pub fn by_head(x: &Array) -> Result<Array> {
        match *x.shape() {
            [1, heads, width] => x.reshape(&[1, heads, 1, width]),
            _ => x.swap_axes(0, 1)?.expand_dims(0),
        }
    }

    /// The heads of each span. The spans follow one another, from the first token to the last.
    pub fn split<'a>(&self, spans: impl Iterator<Item = &'a Range<i32>>) -> Result<Vec<Self>> {
        let starts: Vec<_> = spans.skip(1).map(|span| span.start).collect();
        if starts.is_empty() {
            return Ok(vec![self.clone()]);
        }
        let split = |x: &Array| x.split_at_indices(&starts, 2).map(Vec::into_iter);
        let mut parts = self.keys_and_values.iter().map(split).collect::<Result<Vec<_>>>()?;
        let own = |queries| Self {
            queries,
            keys_and_values: parts.iter_mut().filter_map(Iterator::next).collect(),
        };
        Ok(split(&self.queries)?.map(own).collect())
    }

    /// Bidirectional attention within each span.
    pub fn attend_within(
        &self,
        spans: &[Range<i32>],
        spec: &AttentionSpec,
        pacer: &mut Pacer,
    ) -> Result<Array> {
        let outputs =
            self.split(spans.iter())?.into_iter().map(|Self { queries, keys_and_values }| {
                let (keys, values) = match &keys_and_values[..] {
                    [keys, values] => (keys.clone(), values.clone()),
                    both => ops::concatenate(both, 1)?.halves(1)?,
                };
                let tokens = queries.dim(2) as u64;
                // Make keys and values contiguous once, or the CPU would copy them for each group
                // of queries.
                let in_runs = spec.shape(tokens, tokens).queries_at_once(pacer.device) < tokens;
                let is_copied = in_runs && !pacer.device.is_metal();
                let quantized = |x: Array| if is_copied { x.contiguous() } else { Ok(x) };
                spec.attend([&queries, &quantized(keys)?, &quantized(values)?], Mask::None, pacer)
            });
        ops::concatenate(&outputs.collect::<Result<Vec<_>>>()?, 0)
    }
}
