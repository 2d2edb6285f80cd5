//! Rotary positions, along one axis or several.

use std::f64::consts::TAU;

use mlx_rs::Array;
use perch_checkpoint::{Error, Result as Declared, Section};

use crate::DeviceKind;
use crate::backend::Rotation;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct RopeSpec {
    /// Radians per position, for each pair of channels. Later channels are left alone.
    speeds: Vec<f32>,
    /// The axis whose position turns each pair.
    axes: Vec<usize>,
    /// The channels form this many runs, each pairing its first half with its second.
    runs: i32,
    head_dim: i32,
    gain: f32,
    /// Queries grow by this much, times the logarithm of how many such spans of positions lie behind.
    query_growth: Option<(f32, u32)>,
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
                let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
                let weights = parameters
                    .optional_number("mscale")?
                    .zip(parameters.optional_number("mscale_all_dim")?);
                let implied = weights
                    .filter(|(own, all)| own * all != 0.0)
                    .map_or(growth(1.0), |(own, all)| growth(own) / growth(all));
                gain = parameters.number("attention_factor", implied)?;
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
            head_dim,
            gain: gain as f32,
            query_growth: parameters
                .optional_number("llama_4_scaling_beta")?
                .zip(Some(trained()?))
                .map(|(beta, span)| (beta as f32, (span as u32).max(1))),
        })
    }

    /// Deals the pairs out in turn to time, rows and columns, until the last two have their count.
    pub fn interleave_axes(&mut self, counts: [i32; 3]) {
        for (pair, axis) in self.axes.iter_mut().enumerate() {
            *axis = if pair < 3 * counts[pair % 3] as usize { pair % 3 } else { 0 };
        }
    }

    /// The first pairs go to time, the next to rows and the last to columns.
    pub fn section_axes(&mut self, [time, rows, _]: [i32; 3]) {
        for (pair, axis) in (0..).zip(&mut self.axes) {
            *axis = usize::from(pair >= time) + usize::from(pair >= time + rows);
        }
    }

    /// Of an axial rope: the second axis takes the speeds halfway between those of the first.
    pub fn staggered(mut self) -> Self {
        let half = self.speeds.len() / 2;
        let step = if half > 1 { self.speeds[1].sqrt() } else { 1.0 };
        self.speeds[half..].iter_mut().for_each(|speed| *speed *= step);
        self
    }

    /// How many channels it turns.
    pub fn turned(&self) -> i32 {
        2 * self.speeds.len() as i32
    }

    /// Half the pairs for each of two axes, as towers use.
    pub fn axial(theta: f64, head_dim: i32, runs: i32) -> Declared<Self> {
        if head_dim % 4 != 0 || theta <= 0.0 {
            return Err(Error::Broken(format!(
                "the tower's rope cannot turn {head_dim} channels with base {theta}"
            )));
        }
        Ok(Self::axial_in_runs(theta, head_dim, runs))
    }

    pub fn axial_in_runs(theta: f64, head_dim: i32, runs: i32) -> Self {
        let half = geometric(theta, head_dim / 2).map(|speed| speed as f32);
        let axes = (0..head_dim / 2).map(|pair| usize::from(pair >= head_dim / 4)).collect();
        Self {
            speeds: half.clone().chain(half).collect(),
            axes,
            runs,
            head_dim,
            gain: 1.0,
            query_growth: None,
        }
    }

    pub fn has_axes(&self) -> bool {
        self.axes.iter().any(|&axis| axis > 0)
    }

    pub fn at<const AXES: usize>(&self, positions: &[[u32; AXES]]) -> Rotation {
        let (pairs, per_run) = (self.speeds.len(), self.speeds.len() / self.runs as usize);
        let mut turns = vec![0.0; positions.len() * 2 * pairs];
        for (turns, position) in turns.chunks_mut(2 * pairs).zip(positions) {
            for (pair, (speed, &axis)) in self.speeds.iter().zip(&self.axes).enumerate() {
                let ((sin, cos), first) =
                    ((position[axis] as f32 * speed).sin_cos(), pair + pair / per_run * per_run);
                (turns[first], turns[first + per_run]) = (cos * self.gain, sin * self.gain);
            }
        }
        let fills_heads = (self.head_dim as usize).is_multiple_of(2 * per_run);
        let whole_heads = (DeviceKind::current().is_metal() && fills_heads)
            .then(|| self.factors_of_whole_heads(&turns, per_run));
        let turns = Array::from_slice(&turns, &[positions.len() as i32, 2 * pairs as i32]);
        let growth = self
            .query_growth
            .filter(|&(_, span)| positions.iter().any(|position| position[0] >= span));
        let query_gains = growth.map(|(rate, span)| {
            let gains =
                positions.iter().map(|position| 1.0 + rate * ((position[0] / span) as f32).ln_1p());
            Array::from_iter(gains, &[positions.len() as i32, 1, 1])
        });
        let mut rotation = Rotation::new(turns, self.runs);
        (rotation.query_gains, rotation.whole_heads) = (query_gains, whole_heads);
        rotation
    }

    /// Channels that rope leaves alone become runs with an angle of zero.
    fn factors_of_whole_heads(&self, turns: &[f32], per_run: usize) -> [Array; 2] {
        let (runs, turned) = (self.head_dim as usize / (2 * per_run), self.turned() as usize);
        let unturned = [vec![1.0; per_run], vec![0.0; per_run]].concat();
        let [mut by_first, mut by_second] = [Vec::<f32>::new(), Vec::new()];
        for token in turns.chunks(turned) {
            for run in token.chunks(2 * per_run).chain(std::iter::repeat(&unturned[..])).take(runs)
            {
                let (cos, sin) = run.split_at(per_run);
                by_first.extend(run);
                by_second.extend(sin.iter().map(|sin| -sin).chain(cos.iter().copied()));
            }
        }
        let shape = [turns.len() / turned, 1, runs, 2, per_run].map(|size| size as i32);
        [by_first, by_second].map(|factors| Array::from_slice(&factors, &shape))
    }
}
