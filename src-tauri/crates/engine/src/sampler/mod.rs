//! Picks the next token of every sequence of a step, on the device. The launches depend on which
//! options are in use, and not on how many sequences there are.

mod draw;
mod penalties;

use std::collections::BTreeMap;

use mlx_rs::error::Result;
use mlx_rs::ops::indexing::argmax_axis;
use mlx_rs::{Array, Dtype, ops};
use perch_models::{ArrayExt, array_1d};
use perch_prompt::Constraint;

use crate::{Error, Logprob, Sampled, Sampling};

/// Below this, dividing by the temperature overflows, and sampling is greedy anyway.
const MIN_TEMPERATURE: f32 = 1e-5;

pub(crate) struct Sampler {
    options: Sampling,
    vocabulary_size: usize,
    /// One random key for each position, so that a seeded reply depends on neither batching nor
    /// speculative decoding.
    keys: fastrand::Rng,
    /// Each token that is penalised, and how often the reply has used it.
    seen: BTreeMap<u32, u32>,
    pub constraint: Option<Constraint>,
}

/// One row of a step's logits.
pub(crate) struct Row<'a> {
    pub sampler: &'a Sampler,
    /// The draft tokens before this row, which the sampler has not accepted yet.
    pub draft_tokens: &'a [u32],
}

/// The sampled token of each row, as arrays that may not be evaluated yet.
pub(crate) struct SamplerOutput {
    /// `[rows]`
    pub tokens: Array,
    /// `[rows, 1]`: each sampled token's raw logit.
    logits: Array,
    /// The indices of the rows that report log-probabilities, ascending.
    reporting: Vec<u32>,
    reports: Option<Reports>,
}

struct Reports {
    /// `[reporting rows, 1]`: the logarithm of the softmax's denominator.
    normalisers: Array,
    /// The likeliest tokens in no order, and their logits: `[reporting rows, count]`.
    top: Option<[Array; 2]>,
}

impl Sampler {
    pub fn new(mut options: Sampling, vocabulary_size: usize, prompt: &[u32]) -> Self {
        let known = |token: &u32| (*token as usize) < vocabulary_size;
        options.logit_bias.retain(|(token, _)| known(token));
        let penalised = if options.repetition_penalty == 1.0 { &[] } else { prompt };
        let seen = penalised.iter().copied().filter(known).map(|token| (token, 0)).collect();
        let keys = options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        Self { options, vocabulary_size, keys, seen, constraint: None }
    }

    /// Reads one row's token from the device, and updates the penalties, the key and the grammar.
    pub fn accept(&mut self, samples: &SamplerOutput, row: usize) -> crate::Result<Sampled> {
        let (token, logit) =
            (cells(&samples.tokens, row)?[0], cells::<f32>(&samples.logits, row)?[0]);
        let (mut chosen, mut top) = (Logprob { token, logprob: logit }, Vec::new());
        let place = samples.reporting.binary_search(&(row as u32)).ok();
        if let Some((place, reports)) = place.zip(samples.reports.as_ref()) {
            let normaliser = cells::<f32>(&reports.normalisers, place)?[0];
            chosen.logprob -= normaliser;
            if let Some([tokens, logits]) = &reports.top {
                let pairs = cells(tokens, place)?.iter().zip(cells::<f32>(logits, place)?);
                top.extend(
                    pairs.map(|(&token, logit)| Logprob { token, logprob: logit - normaliser }),
                );
            }
        }
        if chosen.logprob.is_nan() {
            return Err(Error::Device(
                "the model's output is not a number; its weights may be damaged".into(),
            ));
        }
        top.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
        top.truncate(self.options.top_logprobs.unwrap_or(0));
        self.keys.u64(..);
        if self.options.is_penalised() {
            *self.seen.entry(chosen.token).or_default() += 1;
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.advance(chosen.token)?;
        }
        Ok(Sampled { chosen, top })
    }
}

/// `logits` is `[rows, the model's vocabulary]`.
pub(crate) fn sample(logits: &Array, rows: &[Row]) -> Result<SamplerOutput> {
    let raw = logits.narrow(1, 0..rows[0].sampler.vocabulary_size as i32)?;
    let adjusted = penalties::adjust(&raw, rows)?;
    let places = |wanted: fn(&Sampling) -> bool| -> Vec<u32> {
        (0..).zip(rows).filter(|(_, row)| wanted(&row.sampler.options)).map(|own| own.0).collect()
    };
    let some = |x: &Array, places: &[u32]| match places.len() == rows.len() {
        true => Ok(x.clone()),
        false => x.take_axis(array_1d(places), 0),
    };

    let drawing = places(|options| options.temperature >= MIN_TEMPERATURE);
    let keyed = |&place: &u32| {
        let Row { sampler, draft_tokens } = &rows[place as usize];
        let mut keys = sampler.keys.clone();
        (&sampler.options, (0..=draft_tokens.len()).fold(0, |_, _| keys.u64(..)))
    };
    let drawn =
        || draw::draw(&some(&adjusted, &drawing)?, &drawing.iter().map(keyed).collect::<Vec<_>>());
    let tokens = match drawing.len() {
        0 => argmax_axis(&adjusted, 1, true)?,
        count if count == rows.len() => drawn()?,
        count => {
            let places = Array::from_slice(&drawing, &[count as i32, 1]);
            argmax_axis(&adjusted, 1, true)?.put_along_axis(places, drawn()?, 0)?
        }
    };

    let reporting = places(|options| options.top_logprobs.is_some());
    let report = |count: usize| -> Result<_> {
        let all = some(logits, &reporting)?.as_dtype(Dtype::Float32)?;
        let top = (count > 0).then(|| -> Result<_> {
            let tokens = top_k_indices(&all.narrow(1, 0..raw.dim(1))?, count)?.contiguous()?;
            Ok([tokens.clone(), all.take_along_axis(&tokens, 1)?])
        });
        Ok(Reports { normalisers: all.logsumexp_axis(1, true)?, top: top.transpose()? })
    };
    let most = rows.iter().filter_map(|row| row.sampler.options.top_logprobs).max();
    Ok(SamplerOutput {
        logits: logits.take_along_axis(&tokens, 1)?.as_dtype(Dtype::Float32)?,
        tokens: tokens.reshape(&[-1])?,
        reports: most.map(report).transpose()?,
        reporting,
    })
}

impl SamplerOutput {
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        let reports = self.reports.iter();
        let reports = reports.flat_map(|own| own.top.iter().flatten().chain([&own.normalisers]));
        [&self.tokens, &self.logits].into_iter().chain(reports)
    }
}

/// One row of a dense array. Waits for it, and launches nothing.
fn cells<T: mlx_rs::ArrayElement>(array: &Array, row: usize) -> crate::Result<&[T]> {
    let all = array.try_as_slice().map_err(|error| Error::Device(error.to_string()))?;
    let width = all.len() / array.dim(0) as usize;
    Ok(&all[row * width..][..width])
}

/// The indices of each row's `count` highest scores.
fn top_k_indices(scores: &Array, count: usize) -> Result<Array> {
    let first = scores.dim(1) - (count as i32).min(scores.dim(1));
    ops::argpartition_axis(scores, first, 1)?.narrow(1, first..scores.dim(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARES: [f32; 5] = [0.15, 0.5, 0.05, 0.3, 0.0001];

    fn logits(rows: usize) -> Array {
        Array::from_slice(&SHARES.map(f32::ln).repeat(rows), &[rows as i32, 5])
    }

    fn draws(options: Sampling, prompt: &[u32], count: usize) -> Vec<Sampled> {
        let mut sampler =
            Sampler::new(Sampling { seed: options.seed.or(Some(1)), ..options }, 4, prompt);
        let draw = |_| {
            let samples =
                sample(&logits(1), &[Row { sampler: &sampler, draft_tokens: &[] }]).unwrap();
            sampler.accept(&samples, 0).unwrap()
        };
        (0..count).map(draw).collect()
    }

    fn tokens(options: Sampling, prompt: &[u32], count: usize) -> Vec<u32> {
        draws(options, prompt, count).iter().map(|sampled| sampled.chosen.token).collect()
    }

    #[test]
    fn each_filter_leaves_the_distribution_that_it_should() {
        let warm = Sampling { temperature: 1.0, ..Sampling::default() };
        for (options, weights) in [
            (warm.clone(), [0.15, 0.5, 0.05, 0.3]),
            (Sampling { temperature: 0.5, ..warm.clone() }, [0.0225, 0.25, 0.0025, 0.09]),
            (Sampling { top_k: 2, ..warm.clone() }, [0.0, 0.5, 0.0, 0.3]),
            (Sampling { top_k: 99, top_p: 0.85, ..warm.clone() }, [0.15, 0.5, 0.0, 0.3]),
            (Sampling { top_p: 0.0, ..warm.clone() }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { min_p: 0.5, ..warm.clone() }, [0.0, 0.5, 0.0, 0.3]),
        ] {
            let drawn = tokens(options.clone(), &[], 1500);
            for (token, weight) in (0..).zip(weights) {
                let share = drawn.iter().filter(|&&drawn| drawn == token).count() as f32 / 1500.0;
                let allowed = if weight == 0.0 { 0.0 } else { 0.04 };
                assert!(
                    (share - weight / weights.iter().sum::<f32>()).abs() <= allowed,
                    "{options:?}: {token} at {share}"
                );
            }
        }
    }

    #[test]
    fn penalties_and_bias_move_the_greedy_choice() {
        let greedy = Sampling::default;
        assert_eq!(tokens(Sampling { repetition_penalty: 2.0, ..greedy() }, &[1], 2), [3, 1]);
        assert_eq!(tokens(Sampling { presence_penalty: 1.0, ..greedy() }, &[1], 4), [1, 3, 1, 1]);
        assert_eq!(tokens(Sampling { frequency_penalty: 1.0, ..greedy() }, &[1], 4), [1, 3, 1, 0]);
        assert_eq!(
            tokens(Sampling { logit_bias: vec![(2, 5.0), (4, 100.0)], ..greedy() }, &[], 1),
            [2]
        );
    }

    #[test]
    fn each_row_of_a_batch_gets_what_it_would_alone() {
        let warm = |seed| Sampling { temperature: 1.3, seed: Some(seed), ..Sampling::default() };
        let all = [
            Sampling { top_k: 2, top_logprobs: Some(3), ..warm(1) },
            Sampling { frequency_penalty: 1.0, ..Sampling::default() },
            Sampling { top_p: 0.8, repetition_penalty: 1.5, ..warm(2) },
            Sampling { min_p: 0.3, top_logprobs: Some(1), ..warm(3) },
            Sampling { top_k: 3, logit_bias: vec![(2, 2.0)], ..warm(4) },
        ];
        let alone = all.clone().map(|options| draws(options, &[1], 40));
        let mut samplers = all.map(|options| Sampler::new(options, 4, &[1]));
        for step in 0..40 {
            let rows: Vec<_> =
                samplers.iter().map(|sampler| Row { sampler, draft_tokens: &[] }).collect();
            let samples = sample(&logits(5), &rows).unwrap();
            for (row, (sampler, alone)) in samplers.iter_mut().zip(&alone).enumerate() {
                assert_eq!(sampler.accept(&samples, row).unwrap(), alone[step], "row {row}");
            }
        }
    }

    #[test]
    fn draws_are_even_over_a_wide_vocabulary() {
        let seeded = |seed| Sampling { temperature: 1.0, seed: Some(seed), ..Sampling::default() };
        let mut samplers: Vec<_> =
            (0..6400).map(|seed| Sampler::new(seeded(seed), 320, &[])).collect();
        let rows: Vec<_> =
            samplers.iter().map(|sampler| Row { sampler, draft_tokens: &[] }).collect();
        let samples = sample(&ops::zeros::<f32>(&[6400, 320]).unwrap(), &rows).unwrap();
        let mut counts = [0.0f32; 320];
        for (row, sampler) in samplers.iter_mut().enumerate() {
            counts[sampler.accept(&samples, row).unwrap().chosen.token as usize] += 1.0;
        }
        let chi_square: f32 = counts.iter().map(|count| (count - 20.0).powi(2) / 20.0).sum();
        // The 0.1% and 99.9% points for 319 degrees of freedom.
        assert!((246.0..403.0).contains(&chi_square), "{chi_square}");
    }

    #[test]
    fn a_seed_fixes_the_draws_and_logprobs_stay_raw() {
        let seeded = |seed| Sampling {
            temperature: 1.7,
            top_k: 3,
            top_logprobs: Some(2),
            seed: Some(seed),
            ..Sampling::default()
        };
        assert_eq!(draws(seeded(7), &[], 30), draws(seeded(7), &[], 30));
        assert_ne!(draws(seeded(7), &[], 30), draws(seeded(8), &[], 30));
        for Sampled { chosen, top } in draws(seeded(7), &[], 5) {
            assert!((chosen.logprob.exp() - SHARES[chosen.token as usize]).abs() < 1e-3);
            assert_eq!([top[0].token, top[1].token], [1, 3]);
        }
    }
}
