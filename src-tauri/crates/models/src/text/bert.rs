//! BERT and XLM-RoBERTa: encoders in which every token sees every other, for embedding and
//! reranking.

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::{Pooling, Result as Declared};
use perch_ledger::Reservation;
use perch_prompt::Passage;

use crate::device::Device;
use crate::layers::{Activation, Attention, AttentionSpec, Linear, Matrix, Mlp, Norm, RmsStyle};
use crate::ops::{ArrayExt, array_1d};
use crate::pacer::Pacer;
use crate::weights::{Manifest, Scope};

const ROOTS: [&str; 4] = ["", "bert", "roberta", "model"];

#[derive(Debug, Clone, Copy)]
pub struct BertSpec {
    pub(crate) vocabulary: i32,
    pub(crate) hidden: i32,
    pub(crate) intermediate: i32,
    pub(crate) depth: i32,
    pub(crate) attention: AttentionSpec,
    pub(crate) activation: Activation,
    pub(crate) eps: f32,
    pub(crate) positions: i32,
    pub(crate) first_position: i32,
    pub(crate) segments: i32,
    /// It is a cross-encoder, with a classifier head that gives one score.
    pub(crate) classifies: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct BertCosts {
    spec: BertSpec,
    device: Device,
}

impl BertCosts {
    pub fn context_window(&self) -> usize {
        (self.spec.positions - self.spec.first_position).max(0) as usize
    }

    fn piece_bytes(&self, tokens: usize) -> u64 {
        let (spec, element) = (&self.spec, self.device.element);
        let wider = spec
            .attention
            .temporary_bytes(self.device, false)
            .max(2 * spec.intermediate as u64 * element);
        tokens as u64 * (wider + 5 * spec.hidden as u64 * element)
    }

    /// The temporaries of a batch of `tokens` in all, with no passage longer than `longest`.
    pub fn step_bytes(&self, tokens: usize, longest: usize) -> u64 {
        self.device.peak_of([self.piece_bytes(tokens); 2])
            + self
                .spec
                .attention
                .shape(longest as u64, longest as u64)
                .excess_score_bytes(self.device)
    }

    /// How many tokens take about a second.
    pub fn chunk_tokens(&self) -> usize {
        let spec = &self.spec;
        let per_token = 2
            * spec.depth as u64
            * spec.hidden as u64
            * (spec.attention.width() + 2 * spec.intermediate as u64);
        (self.device.flops_per_step() / per_token)
            .min(2 * self.device.working_room() / self.piece_bytes(1)) as usize
    }
}

#[derive(Debug)]
struct Layer {
    attention: Attention,
    mlp: Mlp,
    norms: [Norm; 2],
}

#[derive(Debug)]
pub struct Bert {
    costs: BertCosts,
    /// The word, position and token-type embeddings.
    tables: [Matrix; 3],
    norm: Norm,
    layers: Vec<Layer>,
    /// Two layers with a tanh between them.
    head: Option<[Linear; 2]>,
}

impl Layer {
    fn declare(scope: &Scope, spec: &BertSpec) -> Declared<Self> {
        let linear = |name: &str, inputs, outputs| {
            let stored =
                [("q_proj", "self.query"), ("k_proj", "self.key"), ("v_proj", "self.value")];
            let name = stored
                .into_iter()
                .find(|(ours, _)| *ours == name)
                .map_or(name, |(_, theirs)| theirs);
            Linear::declare(&scope.at("attention").at(name), inputs, outputs, true)
        };
        let norm = |name| Norm::layer(&scope.at(name), spec.hidden, spec.eps);
        Ok(Self {
            attention: Attention::declare(
                scope,
                spec.attention,
                spec.hidden,
                RmsStyle::plain(spec.eps),
                "output.dense",
                linear,
            )?,
            mlp: Mlp::plain(
                scope,
                ["intermediate.dense", "output.dense"],
                [spec.hidden, spec.intermediate, spec.hidden],
                spec.activation,
            )?,
            norms: [norm("attention.output.LayerNorm")?, norm("output.LayerNorm")?],
        })
    }

    fn apply(
        &self,
        x: &Array,
        spans: &[std::ops::Range<i32>],
        piece: u64,
        pacer: &mut Pacer,
    ) -> Result<Array> {
        pacer.begin(piece)?;
        let mixed = self
            .attention
            .apply(x, None, |heads| heads.attend_within(spans, &self.attention.spec, pacer))?;
        let x = pacer.add_result(self.norms[0].apply(&x.add(mixed)?)?);
        pacer.begin(piece)?;
        Ok(pacer.add_result(self.norms[1].apply(&x.add(self.mlp.apply(&x)?)?)?))
    }
}

impl Bert {
    pub(crate) fn declare(manifest: &Manifest, spec: &BertSpec) -> Declared<Self> {
        let (root, top) =
            (manifest.root(&ROOTS, "encoder"), manifest.root(&[""], "classifier").at("classifier"));
        let table = |name, rows| {
            Matrix::declare(
                &root.at(format_args!("embeddings.{name}_embeddings")),
                &[rows, spec.hidden],
            )
        };
        let head = || {
            let (dense, outer) = if top.has_under("out_proj") {
                (top.at("dense"), top.at("out_proj"))
            } else {
                (root.at("pooler.dense"), top.clone())
            };
            Ok([
                Linear::declare(&dense, spec.hidden, spec.hidden, true)?,
                Linear::declare(&outer, spec.hidden, 1, true)?,
            ])
        };
        Ok(Self {
            tables: [
                table("word", spec.vocabulary)?,
                table("position", spec.positions)?,
                table("token_type", spec.segments)?,
            ],
            norm: Norm::layer(&root.at("embeddings.LayerNorm"), spec.hidden, spec.eps)?,
            layers: (0..spec.depth)
                .map(|index| Layer::declare(&root.at("encoder.layer").at(index), spec))
                .collect::<Declared<_>>()?,
            head: spec.classifies.then(head).transpose()?,
            costs: BertCosts { spec: *spec, device: manifest.device() },
        })
    }

    pub fn costs(&self) -> BertCosts {
        self.costs
    }

    /// Runs the passages as one ragged batch. Returns each its pooled vector or, with a head, its
    /// logit.
    pub fn forward(
        &self,
        passages: &[Passage],
        pooling: Pooling,
        reservation: &Reservation,
    ) -> Result<Vec<Array>> {
        let spec = &self.costs.spec;
        let (mut ids, mut spans): ([Vec<u32>; 3], Vec<_>) = Default::default();
        for Passage { tokens, segments } in passages {
            // MLX does not check indices.
            if tokens.len() > self.costs.context_window()
                || tokens.iter().any(|&token| token >= spec.vocabulary as u32)
            {
                return Err(Exception::custom("an input lies beyond the model's embeddings"));
            }
            spans.push(ids[0].len() as i32..(ids[0].len() + tokens.len()) as i32);
            ids[0].extend(tokens);
            ids[1].extend((spec.first_position as u32..).take(tokens.len()));
            ids[2].extend((0..tokens.len()).map(|index| {
                segments.get(index).map_or(0, |&segment| segment.min(spec.segments as u32 - 1))
            }));
        }
        let (piece, mut pacer) =
            (self.costs.piece_bytes(ids[0].len()), Pacer::new(self.costs.device));
        reservation.assert_covers(piece);
        let row = |table: usize| self.tables[table].rows(&array_1d(&ids[table]));
        pacer.begin(piece)?;
        let mut x = pacer.add_result(self.norm.apply(&row(0)?.add(row(2)?)?.add(row(1)?)?)?);
        for layer in &self.layers {
            x = layer.apply(&x, &spans, piece, &mut pacer)?;
        }
        spans.into_iter().map(|span| self.read_out(&x.narrow(0, span)?, pooling)).collect()
    }

    fn read_out(&self, states: &Array, pooling: Pooling) -> Result<Array> {
        let (count, wide) = (states.dim(0), states.as_dtype(Dtype::Float32)?);
        match (&self.head, pooling) {
            (Some([dense, outer]), _) => {
                outer.apply(&ops::tanh(dense.apply(&states.narrow(0, 0..1)?)?)?)
            }
            (None, Pooling::First) => wide.narrow(0, 0..1),
            (None, Pooling::Last) => wide.narrow(0, count - 1..count),
            (None, Pooling::Mean) => wide.mean_axes(&[0], false),
            (None, Pooling::RootMean) => {
                wide.sum_axis(0, false)?.times((count as f32).sqrt().recip())
            }
            (None, Pooling::Max) => wide.max_axis(0, false),
        }
    }
}
