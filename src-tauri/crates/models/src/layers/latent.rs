//! Multi-head latent attention (MLA): one low-rank vector for each token replaces every head's key
//! and value. Queries are projected into the latent space, so the KV cache is never expanded.

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::{Error, Result as Declared};

use super::{AttentionSpec, Heads, Linear, Matrix, MergedLinear, Norm, RmsStyle};
use crate::weights::Scope;

#[derive(Debug, Clone, Copy)]
pub(crate) struct LatentSpec {
    pub query_rank: i32,
    pub key_dim: i32,
    pub value_dim: i32,
}

impl LatentSpec {
    pub fn checked(self) -> Declared<Self> {
        match self.key_dim.max(self.value_dim) {
            ..=4096 => Ok(self),
            width => {
                Err(Error::Broken(format!("the config's attention heads cannot be {width} wide")))
            }
        }
    }

    /// The elements of one token's temporaries, apart from attention in the latent space.
    pub fn temporary_elements(&self, heads: &AttentionSpec) -> u64 {
        3 * self.query_rank as u64 + heads.heads as u64 * (self.key_dim + 2 * self.value_dim) as u64
    }
}

#[derive(Debug)]
enum Expansion {
    /// `[heads * (key_dim + value_dim), rank]`, as published.
    Stacked(Matrix),
    /// `[heads, rank, key_dim]` and `[heads, value_dim, rank]`, as mlx-vlm converts it.
    Absorbed([Matrix; 2]),
}

#[derive(Debug)]
pub(crate) struct LatentAttention {
    spec: LatentSpec,
    heads: i32,
    /// The down projections: to the low-rank queries, and to the latent vector.
    in_proj: MergedLinear,
    norms: [Norm; 2],
    queries: Linear,
    expansion: Expansion,
    output: Linear,
}

impl LatentAttention {
    pub fn declare(
        scope: &Scope,
        spec: LatentSpec,
        attention: AttentionSpec,
        hidden: i32,
        norms: RmsStyle,
        has_bias: bool,
    ) -> Declared<Self> {
        let (LatentSpec { query_rank, key_dim, value_dim }, heads, rank) =
            (spec, attention.heads, attention.head_dim);
        let linear = |name: &str, inputs, outputs| {
            Linear::declare(&scope.at(name), inputs, outputs, has_bias)
        };
        let matrix = |name, shape: &[i32]| Matrix::declare(&scope.at(name), shape);
        let parts = [("q_a_proj", query_rank), ("kv_a_proj_with_mqa", rank)];
        Ok(Self {
            spec,
            heads,
            in_proj: MergedLinear::declare_either(scope, "qkv_a_proj", hidden, &parts, linear)?,
            norms: [
                norms.declare(&scope.at("q_a_layernorm"), query_rank)?,
                norms.declare(&scope.at("kv_a_layernorm"), rank)?,
            ],
            queries: Linear::declare(&scope.at("q_b_proj"), query_rank, heads * key_dim, false)?,
            expansion: match scope.has_under("embed_q") {
                true => Expansion::Absorbed([
                    matrix("embed_q", &[heads, rank, key_dim])?,
                    matrix("unembed_out", &[heads, value_dim, rank])?,
                ]),
                false => {
                    Expansion::Stacked(matrix("kv_b_proj", &[heads * (key_dim + value_dim), rank])?)
                }
            },
            output: linear("o_proj", heads * value_dim, hidden)?,
        })
    }

    /// Like [`super::Attention::apply`]. `mix` also gets the low-rank queries, for the indexer.
    pub fn apply(
        &self,
        x: &Array,
        mix: impl FnOnce(Heads, &Array) -> Result<Array>,
    ) -> Result<Array> {
        let (LatentSpec { key_dim, value_dim, .. }, tokens, parts) =
            (self.spec, x.dim(0), self.in_proj.parts(x)?);
        let (narrow, latent) = (
            self.norms[0].apply(&parts[0])?,
            self.norms[1].apply(&parts[1])?.reshape(&[1, 1, tokens, -1])?,
        );
        let by_head = |x: Array| x.reshape(&[tokens, self.heads, -1])?.swap_axes(0, 1);
        let queries = by_head(self.queries.apply(&narrow)?)?;
        let queries = match &self.expansion {
            Expansion::Stacked(both) => both.apply_by_head(&queries, 0..key_dim, false)?,
            Expansion::Absorbed([keys, _]) => {
                keys.apply_by_head(&queries, 0..latent.dim(3), true)?
            }
        };
        let heads = Heads { queries: queries.expand_dims(0)?, keys_and_values: vec![latent] };
        let mixed = by_head(mix(heads, &narrow)?)?;
        let values = match &self.expansion {
            Expansion::Stacked(both) => {
                both.apply_by_head(&mixed, key_dim..key_dim + value_dim, true)?
            }
            Expansion::Absorbed([_, values]) => values.apply_by_head(&mixed, 0..value_dim, true)?,
        };
        self.output.apply(&values.swap_axes(0, 1)?.reshape(&[tokens, -1])?)
    }
}
