//! Rotary positions, along one axis or several.

use std::f64::consts::TAU;

use mlx_rs::error::Result;
use mlx_rs::{Array, fast, ops};
use perch_checkpoint::{Error, Result as Declared, Section};

use crate::ops::{ArrayExt, list};

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct RopeSpec {
    /// Radians per position, for each pair of channels. Later channels are left alone.
    speeds: Vec<f32>,
    /// The axis whose position turns each pair.
    axes: Vec<usize>,
    /// The channels form this many runs, each pairing its first half with its second.
    runs: i32,
    gain: f32,
}

fn geometric(theta: f64, dims: i32) -> impl Iterator<Item = f64> + Clone {
    (0..dims / 2).map(move |pair| theta.powf(-2.0 * f64::from(pair) / f64::from(dims)))
}

impl RopeSpec {
    /// `parameters` is the config's `rope_parameters` or `rope_scaling`; older configs keep the
    /// base and the share beside it, in `model`.
    pub fn read(
        model: Section,
        parameters: Section,
        head_dim: i32,
        default_theta: f64,
        default_share: f64,
    ) -> Declared<Self> {
        let either = |key, default| parameters.number(key, model.number(key, default)?);
        let (theta, share) =
            (either("rope_theta", default_theta)?, either("partial_rotary_factor", default_share)?);
        let (dims, factor) =
            ((f64::from(head_dim) * share) as i32, parameters.number("factor", 1.0)?);
        if !(2..=head_dim).contains(&dims) || head_dim % 2 != 0 || theta <= 0.0 || factor <= 0.0 {
            return Err(Error::Broken(format!(
                "the config's rope cannot turn {dims} of {head_dim} channels with base {theta} and factor {factor}"
            )));
        }
        let trained = || {
            parameters.number(
                "original_max_position_embeddings",
                model.number("max_position_embeddings", 8192.0)?,
            )
        };
        // 1 keeps a speed, and 0 slows it by the whole factor.
        let blend = |speed: f64, kept: f64| {
            speed * (kept.clamp(0.0, 1.0) * (1.0 - 1.0 / factor) + 1.0 / factor)
        };

        let (base, mut gain) = (geometric(theta, dims), 1.0);
        let speeds: Vec<f64> = match parameters.name("rope_type")?.or(parameters.name("type")?) {
            None | Some("default" | "mrope") => base.collect(),
            Some("linear") => base.map(|speed| speed / factor).collect(),
            Some("proportional") => {
                let turning = geometric(theta, head_dim).zip(0..);
                turning
                    .map(|(speed, pair)| if pair < dims / 2 { speed / factor } else { 0.0 })
                    .collect()
            }
            Some("llama3") => {
                let (low, high) = (
                    parameters.number("low_freq_factor", 1.0)?,
                    parameters.number("high_freq_factor", 4.0)?,
                );
                let trained = trained()?;
                base.map(|speed| {
                    blend(speed, (trained * speed / TAU - low) / (high - low).max(1e-9))
                })
                .collect()
            }
            Some("yarn") => {
                let trained = trained()?;
                let pair_making = |turns: f64| {
                    f64::from(dims) * (trained / (turns * TAU)).ln() / (2.0 * theta.ln())
                };
                let (mut first, mut last) = (
                    pair_making(parameters.number("beta_fast", 32.0)?),
                    pair_making(parameters.number("beta_slow", 1.0)?),
                );
                if parameters.flag("truncate", true)? {
                    (first, last) = (first.floor(), last.ceil());
                }
                (first, last) = (first.max(0.0), last.min(f64::from(dims - 1)));
                gain = parameters.number("attention_factor", 1.0 + 0.1 * factor.max(1.0).ln())?;
                base.zip(0..)
                    .map(|(speed, pair)| {
                        blend(speed, 1.0 - (f64::from(pair) - first) / (last - first).max(1e-3))
                    })
                    .collect()
            }
            Some(other) => {
                return Err(Error::Unsupported(format!("rope scaling `{other}` is not supported")));
            }
        };
        Ok(Self {
            axes: vec![0; speeds.len()],
            speeds: speeds.iter().map(|&speed| speed as f32).collect(),
            runs: 1,
            gain: gain as f32,
        })
    }

    /// Deals the pairs out in turn to time, rows and columns, until the last two have their count.
    pub fn interleave_axes(&mut self, counts: [i32; 3]) {
        for (pair, axis) in self.axes.iter_mut().enumerate() {
            *axis = if pair < 3 * counts[pair % 3] as usize { pair % 3 } else { 0 };
        }
    }

    /// Half the pairs for each of two axes, as towers use.
    pub fn axial(theta: f64, head_dim: i32, runs: i32) -> Declared<Self> {
        if head_dim % 4 != 0 || theta <= 0.0 {
            return Err(Error::Broken(format!(
                "the tower's rope cannot turn {head_dim} channels with base {theta}"
            )));
        }
        let half = geometric(theta, head_dim / 2).map(|speed| speed as f32);
        let axes = (0..head_dim / 2).map(|pair| usize::from(pair >= head_dim / 4)).collect();
        Ok(Self { speeds: half.clone().chain(half).collect(), axes, runs, gain: 1.0 })
    }

    pub fn has_axes(&self) -> bool {
        self.axes.iter().any(|&axis| axis > 0)
    }

    /// For tokens that follow each other from `offset`, on every axis alike.
    pub fn starting_at(&self, offset: usize) -> Rotation {
        let periods: Vec<f32> = self.speeds.iter().map(|speed| speed.recip()).collect();
        Rotation::Run { periods: list(&periods), offset: offset as i32, gain: self.gain }
    }

    pub fn at<const AXES: usize>(&self, positions: &[[u32; AXES]]) -> Result<Rotation> {
        let angles = positions.iter().flat_map(|position| {
            self.speeds.iter().zip(&self.axes).map(|(speed, &axis)| position[axis] as f32 * speed)
        });
        let angles = list(&angles.collect::<Vec<_>>()).reshape(&[
            positions.len() as i32,
            self.runs,
            1,
            -1,
        ])?;
        Ok(Rotation::Table {
            cos: angles.cos()?.times(self.gain)?,
            sin: angles.sin()?.times(self.gain)?,
        })
    }
}

/// The turn of each token of one sequence in one step. All layers share it.
#[derive(Debug)]
pub(crate) enum Rotation {
    Run {
        periods: Array,
        offset: i32,
        gain: f32,
    },
    /// `[tokens, runs, 1, pairs in a run]`
    Table {
        cos: Array,
        sin: Array,
    },
}

impl Rotation {
    /// `x` is `[1, heads, tokens, head_dim]`.
    pub fn apply(&self, x: &Array) -> Result<Array> {
        let width = x.dim(-1);
        let (turned, dims) = match self {
            Self::Run { periods, offset, gain } => {
                let dims = 2 * periods.dim(0);
                let turned = fast::rope(x, dims, false, None, 1.0, *offset, periods)?;
                if *gain == 1.0 {
                    return Ok(turned);
                }
                (turned.narrow(-1, 0..dims)?.times(*gain)?, dims)
            }
            Self::Table { cos, sin } => {
                let (heads, tokens, runs, pairs) = (x.dim(1), x.dim(2), cos.dim(1), cos.dim(3));
                let dims = 2 * runs * pairs;
                let (a, b) =
                    x.narrow(-1, 0..dims)?.reshape(&[heads, tokens, runs, 2, pairs])?.halves(-2)?;
                let halves = [
                    a.multiply(cos)?.subtract(b.multiply(sin)?)?,
                    b.multiply(cos)?.add(a.multiply(sin)?)?,
                ];
                (
                    ops::concatenate(&halves, -2)?
                        .reshape(&[1, heads, tokens, dims])?
                        .as_dtype(x.dtype())?,
                    dims,
                )
            }
        };
        if dims == width {
            Ok(turned)
        } else {
            ops::concatenate(&[turned, x.narrow(-1, dims..width)?], -1)
        }
    }
}
