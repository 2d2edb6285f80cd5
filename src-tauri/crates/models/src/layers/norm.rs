//! Normalisation, and the residual connection that it frames.

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

use crate::backend::backend;
use crate::ops::ArrayExt;
use crate::weights::{Param, Scope};

#[derive(Debug)]
pub(crate) enum Norm {
    Rms { weight: Option<Param>, eps: f32 },
    Layer { weight: Param, bias: Param, eps: f32 },
}

/// How a model's RMS norms are stored.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RmsStyle {
    pub eps: f32,
    /// The file holds the weight minus one.
    pub zero_centred: bool,
}

impl RmsStyle {
    pub fn plain(eps: f32) -> Self {
        Self { eps, zero_centred: false }
    }

    pub fn weight(self, scope: &Scope, width: i32) -> Declared<Param> {
        match self.zero_centred {
            true => scope.prepared("weight", &[width], |weight| weight.plus(1.0)),
            false => scope.float("weight", &[width]),
        }
    }

    pub fn declare(self, scope: &Scope, width: i32) -> Declared<Norm> {
        Ok(Norm::Rms { weight: Some(self.weight(scope, width)?), eps: self.eps })
    }

    pub fn weightless(self) -> Norm {
        Norm::Rms { weight: None, eps: self.eps }
    }
}

impl Norm {
    pub fn layer(scope: &Scope, width: i32, eps: f32) -> Declared<Self> {
        // The first BERT checkpoints keep TensorFlow's names.
        let [weight, bias] =
            if scope.has("gamma") { ["gamma", "beta"] } else { ["weight", "bias"] };
        Ok(Self::Layer {
            weight: scope.float(weight, &[width])?,
            bias: scope.float(bias, &[width])?,
            eps,
        })
    }

    pub fn apply(&self, x: &Array) -> Result<Array> {
        match self {
            Self::Rms { weight, eps } => backend(x).norm(x, weight.as_deref().as_slice(), *eps),
            Self::Layer { weight, bias, eps } => backend(x).norm(x, &[weight, bias], *eps),
        }
    }

    pub fn apply_if(norm: &Option<Self>, x: Array) -> Result<Array> {
        match norm {
            Some(norm) => norm.apply(&x),
            None => Ok(x),
        }
    }
}

/// `x + after(layer(before(x)))`.
#[derive(Debug)]
pub(crate) struct Residual {
    before: Norm,
    after: Option<Norm>,
}

impl Residual {
    pub fn new(before: Norm) -> Self {
        Self { before, after: None }
    }

    /// The two of a block: around its attention, and around its feed-forward layer. A sandwich
    /// also has a norm after each.
    pub fn pair(block: &Scope, width: i32, style: RmsStyle, sandwich: bool) -> Declared<[Self; 2]> {
        let norm = |name| style.declare(&block.at(format_args!("{name}_layernorm")), width);
        if !sandwich {
            return Ok([Self::new(norm("input")?), Self::new(norm("post_attention")?)]);
        }
        let framed = |before, after| Ok(Self { before: norm(before)?, after: Some(norm(after)?) });
        Ok([framed("input", "post_attention")?, framed("pre_feedforward", "post_feedforward")?])
    }

    pub fn around(&self, x: &Array, layer: impl FnOnce(&Array) -> Result<Array>) -> Result<Array> {
        x.add(Norm::apply_if(&self.after, layer(&self.before.apply(x)?)?)?)
    }
}
