//! One attention layer for decoders and towers. The caller decides which keys the queries see.

use std::ops::Range;

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};
use perch_checkpoint::{Error, Result as Declared};

use super::{Bundle, Linear, Norm, RmsStyle, Rotation};
use crate::backend::{Mask, backend};
use crate::device::{AttentionShape, Device, METAL};
use crate::ops::ArrayExt;
use crate::pacer::Pacer;
use crate::weights::Scope;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct AttentionSpec {
    pub heads: i32,
    pub kv_heads: i32,
    pub head_dim: i32,
    pub scale: f32,
    pub projections: Projections,
    pub norms_queries_and_keys: bool,
    pub norms_values: bool,
    /// The query projection also gives a gate for the output.
    pub gated: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Projections {
    Separate,
    /// One matrix gives queries, keys and values.
    Fused,
    KeysAreValues,
    /// Keys and values come from an earlier layer.
    QueriesOnly,
}

impl AttentionSpec {
    pub fn new(heads: i32, kv_heads: i32, head_dim: i32) -> Declared<Self> {
        if heads % kv_heads != 0 || !(1..=4096).contains(&head_dim) || heads > 4096 {
            return Err(Error::Broken(format!(
                "the config's {heads} attention heads of width {head_dim} cannot share {kv_heads} key heads"
            )));
        }
        Ok(Self {
            heads,
            kv_heads,
            head_dim,
            scale: (head_dim as f32).sqrt().recip(),
            projections: Projections::Separate,
            norms_queries_and_keys: false,
            norms_values: false,
            gated: false,
        })
    }

    pub fn shape(&self, queries: u64, keys: u64) -> AttentionShape {
        let [heads, kv_heads, head_dim] =
            [self.heads, self.kv_heads, self.head_dim].map(|size| size as u64);
        AttentionShape { heads, kv_heads, head_dim, queries, keys }
    }

    /// What one token takes on its way through the layer, without the scores.
    pub fn temporary_bytes(&self, device: Device, has_rope: bool) -> u64 {
        let (queries, keys) =
            ((self.heads * self.head_dim) as u64, (self.kv_heads * self.head_dim) as u64);
        let normed = u64::from(self.norms_queries_and_keys) * (queries + keys)
            + u64::from(self.norms_values) * keys;
        let turned =
            u64::from(has_rope) * (queries + keys) * if device.has_kernels { 1 } else { 3 };
        let mixed = (if device.has_kernels { 2 } else { 3 } + u64::from(self.gated)) * queries;
        (self.width() + device.norm_copies() * normed + turned + mixed) * device.element
    }

    /// Gives `[queries, heads * width]`. Where MLX would hold the whole score matrix, the queries go
    /// in runs that bound it.
    pub fn attend(
        &self,
        [queries, keys, values]: [&Array; 3],
        mask: Mask,
        pacer: &mut Pacer,
    ) -> Result<Array> {
        let (count, key_count) = (queries.dim(2), keys.dim(2));
        let at_once =
            self.shape(count as u64, key_count as u64).queries_at_once(pacer.device) as i32;
        let mut outputs = Vec::new();
        for start in (0..count).step_by(at_once as usize) {
            let run = start..count.min(start + at_once);
            let (mask, visible) = match mask {
                Mask::None => (mask, key_count),
                Mask::Causal => (mask, key_count - (count - run.end)),
                Mask::Allowed(allowed) => {
                    (Mask::Allowed(&allowed.narrow(0, run.clone())?), key_count)
                }
            };
            pacer.spend(self.shape(run.len() as u64, visible as u64).score_bytes(pacer.device))?;
            let inputs = [
                &queries.narrow(2, run)?,
                &keys.narrow(2, 0..visible)?,
                &values.narrow(2, 0..visible)?,
            ];
            outputs.push(pacer.note(backend(queries).attention(inputs, self.scale, mask)?));
        }
        ops::concatenate(&outputs, 0)
    }

    /// Of queries, keys, values and the output together.
    pub fn width(&self) -> u64 {
        (((2 + i32::from(self.gated)) * self.heads + 2 * self.kv_heads) * self.head_dim) as u64
    }
}

/// Each is `[1, heads, tokens, head_dim]`, after rope.
#[derive(Clone)]
pub(crate) struct Heads {
    pub queries: Array,
    pub keys_and_values: Option<[Array; 2]>,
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
        let mut pairs = match &self.keys_and_values {
            Some([keys, values]) => Some(split(keys)?.zip(split(values)?)),
            None => None,
        };
        let own = |queries| Self {
            queries,
            keys_and_values: pairs.as_mut().and_then(Iterator::next).map(Into::into),
        };
        Ok(split(&self.queries)?.map(own).collect())
    }

    /// Every token sees every other of its own span.
    pub fn attend_within(
        &self,
        spans: &[Range<i32>],
        spec: &AttentionSpec,
        pacer: &mut Pacer,
    ) -> Result<Array> {
        let outputs = self.split(spans.iter())?.into_iter().map(|own| match own {
            Self { queries, keys_and_values: Some([keys, values]) } => {
                let tokens = queries.dim(2) as u64;
                // Otherwise the CPU would copy them again for each run of queries.
                let in_runs = spec.shape(tokens, tokens).queries_at_once(pacer.device) < tokens;
                let packed = |x: Array| if in_runs && !METAL { x.contiguous() } else { Ok(x) };
                spec.attend([&queries, &packed(keys)?, &packed(values)?], Mask::None, pacer)
            }
            _ => Err(mlx_rs::error::Exception::custom("an encoder's layer has no keys")),
        });
        ops::concatenate(&outputs.collect::<Result<Vec<_>>>()?, 0)
    }
}

#[derive(Debug)]
pub(crate) struct Attention {
    pub spec: AttentionSpec,
    /// Those of the query, key and value projections that the layer has.
    inputs: Bundle,
    output: Linear,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    value_norm: Option<Norm>,
}

impl Attention {
    /// `linear` declares a layer from its name, inputs and outputs.
    pub fn declare(
        scope: &Scope,
        spec: AttentionSpec,
        hidden: i32,
        norms: RmsStyle,
        output_name: &str,
        linear: impl Fn(&str, i32, i32) -> Declared<Linear>,
    ) -> Declared<Self> {
        let (width, kv_width) = (spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim);
        let separate = [
            ("q_proj", if spec.gated { 2 * width } else { width }),
            ("k_proj", kv_width),
            ("v_proj", kv_width),
        ];
        let bundle = |count| Bundle::declare(scope, hidden, &separate[..count], &linear);
        let inputs = match spec.projections {
            Projections::Separate => bundle(3)?,
            Projections::KeysAreValues => bundle(2)?,
            Projections::QueriesOnly => bundle(1)?,
            Projections::Fused => Bundle::stored(
                linear("qkv", hidden, width + 2 * kv_width)?,
                &[width, kv_width, kv_width],
            ),
        };
        let norm = |name, wanted: bool| {
            wanted.then(|| norms.declare(&scope.at(name), spec.head_dim)).transpose()
        };
        Ok(Self {
            spec,
            inputs,
            output: linear(output_name, width, hidden)?,
            query_norm: norm("q_norm", spec.norms_queries_and_keys)?,
            key_norm: norm(
                "k_norm",
                spec.norms_queries_and_keys && spec.projections != Projections::QueriesOnly,
            )?,
            value_norm: spec.norms_values.then(|| norms.weightless()),
        })
    }

    /// `mix` turns the heads into `[tokens, heads * head_dim]`, by way of [`AttentionSpec::attend`].
    pub fn apply(
        &self,
        x: &Array,
        rotation: Option<&Rotation>,
        mix: impl FnOnce(Heads) -> Result<Array>,
    ) -> Result<Array> {
        let (mut parts, gate) = self.project(x, rotation)?;
        if let Some(gains) = rotation.and_then(|rotation| rotation.query_gains.as_ref()) {
            parts[0] = parts[0].multiply(gains.as_dtype(x.dtype())?)?;
        }
        let parts = parts.iter().map(Heads::by_head).collect::<Result<Vec<_>>>()?;
        let keys_and_values = parts[1..].first_chunk().cloned();
        let mut mixed = mix(Heads { queries: parts[0].clone(), keys_and_values })?;
        if let Some(gate) = gate {
            mixed = ops::sigmoid(gate)?.reshape(mixed.shape())?.multiply(mixed)?;
        }
        self.output.apply(&mixed)
    }

    /// The queries and any keys and values, each `[tokens, heads, head_dim]`, and the gate.
    fn project(
        &self,
        x: &Array,
        rotation: Option<&Rotation>,
    ) -> Result<(Vec<Array>, Option<Array>)> {
        let AttentionSpec { heads, kv_heads, head_dim, projections, gated, .. } = self.spec;
        let by_token = |x: &Array| x.reshape(&[x.dim(0), -1, head_dim]);
        let turn =
            |x: Array| rotation.map_or(Ok(x.clone()), |rotation| backend(&x).rope(&x, rotation));
        let is_bare = !gated && self.query_norm.is_none() && self.value_norm.is_none();
        // With nothing between the projection and rope, queries and keys turn as one array.
        if is_bare
            && self.inputs.is_joined()
            && matches!(projections, Projections::Separate | Projections::Fused)
        {
            let halves =
                by_token(&self.inputs.whole(x)?)?.split_at_indices(&[heads + kv_heads], 1)?;
            let mut parts = turn(halves[0].clone())?.split_at_indices(&[heads], 1)?;
            parts.push(halves[1].clone());
            return Ok((parts, None));
        }
        let projected = self.inputs.parts(x)?;
        let (queries, gate) = match gated {
            true => projected[0]
                .reshape(&[x.dim(0), heads, -1])?
                .halves(-1)
                .map(|(queries, gate)| (queries, Some(gate)))?,
            false => (by_token(&projected[0])?, None),
        };
        let mut parts = vec![turn(Norm::apply_if(&self.query_norm, queries)?)?];
        if let Some((keys, values)) = projected.get(1).zip(projected.last()) {
            parts.push(turn(Norm::apply_if(&self.key_norm, by_token(keys)?)?)?);
            parts.push(Norm::apply_if(&self.value_norm, by_token(values)?)?);
        }
        Ok((parts, gate))
    }
}
