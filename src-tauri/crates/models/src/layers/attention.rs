//! One attention layer for decoders and towers. The caller decides which keys the queries see.

use mlx_rs::error::Result;
use mlx_rs::fast::{self, ScaledDotProductAttentionMask};
use mlx_rs::{Array, ops};
use perch_checkpoint::{Error, Result as Declared};

use super::{Linear, Norm, RmsStyle};
use crate::device::AttentionShape;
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

    /// What one token takes on its way through the layer, without the scores. A rope that turns
    /// by a table does so in float32.
    pub fn temporary_bytes(&self, element: u64, turns_by_table: bool) -> u64 {
        let (queries, keys) =
            ((self.heads * self.head_dim) as u64, (self.kv_heads * self.head_dim) as u64);
        let normed = 2
            * (u64::from(self.norms_queries_and_keys) * (queries + keys)
                + u64::from(self.norms_values) * keys);
        let mixed = (3 + u64::from(self.gated)) * queries;
        (self.width() + normed + mixed) * element
            + 3 * (queries + keys) * if turns_by_table { 4 } else { element }
    }

    /// Of queries, keys, values and the output together.
    pub fn width(&self) -> u64 {
        (((2 + i32::from(self.gated)) * self.heads + 2 * self.kv_heads) * self.head_dim) as u64
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Mask<'a> {
    None,
    Causal,
    Allowed(&'a Array),
}

/// Each is `[1, heads, tokens, head_dim]`, before rope.
pub(crate) struct Heads {
    pub queries: Array,
    pub keys_and_values: Option<(Array, Array)>,
}

#[derive(Debug)]
pub(crate) struct Attention {
    spec: AttentionSpec,
    /// Those of the query, key and value projections that the layer has, or the fused one.
    inputs: Vec<Linear>,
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
        let inputs: &[_] = match spec.projections {
            Projections::Separate => &separate,
            Projections::KeysAreValues => &separate[..2],
            Projections::QueriesOnly => &separate[..1],
            Projections::Fused => &[("qkv", width + 2 * kv_width)],
        };
        let norm = |name, wanted: bool| {
            wanted.then(|| norms.declare(&scope.at(name), spec.head_dim)).transpose()
        };
        Ok(Self {
            spec,
            inputs: inputs
                .iter()
                .map(|&(name, outputs)| linear(name, hidden, outputs))
                .collect::<Declared<_>>()?,
            output: linear(output_name, width, hidden)?,
            query_norm: norm("q_norm", spec.norms_queries_and_keys)?,
            key_norm: norm(
                "k_norm",
                spec.norms_queries_and_keys && spec.projections != Projections::QueriesOnly,
            )?,
            value_norm: spec.norms_values.then(|| norms.weightless()),
        })
    }

    /// `mix` turns the heads into `[1, heads, tokens, head_dim]`, by way of [`Self::attend`].
    pub fn apply(&self, x: &Array, mix: impl FnOnce(Heads) -> Result<Array>) -> Result<Array> {
        let AttentionSpec { heads, kv_heads, head_dim, .. } = self.spec;
        let tokens = x.dim(0);
        let mut projected =
            self.inputs.iter().map(|linear| linear.apply(x)).collect::<Result<Vec<_>>>()?;
        if self.spec.projections == Projections::Fused {
            projected = projected[0]
                .split_at_indices(&[heads * head_dim, (heads + kv_heads) * head_dim], -1)?;
        }
        let mut queries = projected[0].reshape(&[1, tokens, heads, -1])?;
        let mut gate = None;
        if self.spec.gated {
            let halves = queries.halves(-1)?;
            (queries, gate) = (halves.0, Some(halves.1));
        }
        let by_head = |x: Array, norm| Norm::apply_if(norm, x)?.swap_axes(1, 2);
        let kv = |x: &Array, norm| by_head(x.reshape(&[1, tokens, kv_heads, head_dim])?, norm);
        let keys_and_values = match &projected[1..] {
            [keys, .., values] => Some((kv(keys, &self.key_norm)?, kv(values, &self.value_norm)?)),
            [both] => Some((kv(both, &self.key_norm)?, kv(both, &self.value_norm)?)),
            [] => None,
        };

        let mut mixed =
            mix(Heads { queries: by_head(queries, &self.query_norm)?, keys_and_values })?
                .swap_axes(1, 2)?;
        if let Some(gate) = gate {
            mixed = mixed.multiply(ops::sigmoid(gate)?)?;
        }
        self.output.apply(&mixed.reshape(&[tokens, -1])?)
    }

    /// Where MLX would hold the whole score matrix, the queries go in runs that bound it.
    pub fn attend(
        &self,
        queries: &Array,
        (keys, values): (&Array, &Array),
        mask: Mask,
        pacer: &mut Pacer,
    ) -> Result<Array> {
        let (count, key_count) = (queries.dim(2), keys.dim(2));
        let at_once =
            self.spec.shape(count as u64, key_count as u64).queries_at_once(pacer.device) as i32;
        let mut outputs = Vec::new();
        for start in (0..count).step_by(at_once as usize) {
            let run = start..count.min(start + at_once);
            let rows;
            // A causal mask lines the last query up with the last key.
            let (mask, visible) = match mask {
                Mask::None => (None, key_count),
                Mask::Causal => {
                    (Some(ScaledDotProductAttentionMask::Causal), key_count - (count - run.end))
                }
                Mask::Allowed(allowed) => {
                    rows = allowed.narrow(0, run.clone())?;
                    (Some(ScaledDotProductAttentionMask::Array(&rows)), key_count)
                }
            };
            pacer.spend(
                self.spec.shape(run.len() as u64, visible as u64).score_bytes(pacer.device),
            )?;
            let (keys, values) = (keys.narrow(2, 0..visible)?, values.narrow(2, 0..visible)?);
            let output = fast::scaled_dot_product_attention(
                queries.narrow(2, run)?,
                keys,
                values,
                self.spec.scale,
                mask,
                None,
            )?;
            outputs.push(pacer.note(output));
        }
        ops::concatenate(&outputs, 2)
    }
}
