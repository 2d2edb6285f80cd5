//! Picks the next token, on the device.

use std::collections::BTreeMap;

use mlx_rs::error::Result;
use mlx_rs::ops::indexing::argmax;
use mlx_rs::{Array, Dtype, ops, random};
use perch_models::{ArrayExt, list};
use perch_prompt::Constraint;

use crate::{Error, Logprob, Sampled, Sampling};

/// Below this, dividing by the temperature overflows, and sampling is greedy anyway.
const MIN_TEMPERATURE: f32 = 1e-5;

pub(crate) struct Sampler {
    options: Sampling,
    vocabulary_size: usize,
    /// Draws a key for each token, so that a seeded reply depends on neither batching nor drafting.
    keys: fastrand::Rng,
    /// Each token that is penalised, and how often the reply has used it.
    seen: BTreeMap<u32, u32>,
    pub constraint: Option<Constraint>,
}

/// A lazy choice: the chosen token, then the likeliest ones in no order.
pub(crate) struct Choice {
    tokens: Array,
    logprobs: Array,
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

    /// `ahead` are tokens that it has not yet accepted, but that the logits follow.
    pub fn choose(&self, logits: &Array, ahead: &[u32]) -> Result<Choice> {
        let all = logits.as_dtype(Dtype::Float32)?;
        let raw = all.narrow(0, 0..self.vocabulary_size as i32)?;
        let adjusted = self.adjust(raw.clone(), ahead)?;
        let token = if self.options.temperature < MIN_TEMPERATURE {
            argmax(&adjusted, true)?
        } else {
            let mut keys = self.keys.clone();
            self.draw(&adjusted, (0..=ahead.len()).fold(0, |_, _| keys.u64(..)))?
        };
        let tokens = match self.options.top_logprobs {
            None => return Ok(Choice { logprobs: raw.take(&token)?, tokens: token }),
            Some(0) => token,
            Some(count) => ops::concatenate(&[token, best(&raw, count)?], 0)?,
        };
        Ok(Choice { logprobs: raw.take(&tokens)?.subtract(all.logsumexp(None)?)?, tokens })
    }

    /// Reads an evaluated choice.
    pub fn accept(&mut self, choice: &Choice) -> crate::Result<Sampled> {
        let unreadable = |error: mlx_rs::error::ConversionError| Error::Device(error.to_string());
        let (tokens, logprobs) = (
            choice.tokens.to_vec_exact().map_err(unreadable)?,
            choice.logprobs.to_vec_exact().map_err(unreadable)?,
        );
        let mut top: Vec<Logprob> = tokens
            .into_iter()
            .zip(logprobs)
            .map(|(token, logprob)| Logprob { token, logprob })
            .collect();
        let chosen = top.remove(0);
        if chosen.logprob.is_nan() {
            return Err(Error::Device(
                "the model's output is not a number; its weights may be damaged".into(),
            ));
        }
        top.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
        self.keys.u64(..);
        if self.options.is_penalised() {
            *self.seen.entry(chosen.token).or_default() += 1;
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.advance(chosen.token)?;
        }
        Ok(Sampled { chosen, top })
    }

    fn adjust(&self, mut logits: Array, ahead: &[u32]) -> Result<Array> {
        let options = &self.options;
        if !options.logit_bias.is_empty() {
            let (tokens, biases): (Vec<u32>, Vec<f32>) = options.logit_bias.iter().copied().unzip();
            let tokens = list(&tokens);
            logits =
                logits.put_along_axis(&tokens, logits.take(&tokens)?.add(list(&biases))?, 0)?;
        }
        let mut seen = self.seen.clone();
        ahead
            .iter()
            .filter(|_| options.is_penalised())
            .for_each(|&token| *seen.entry(token).or_default() += 1);
        if !seen.is_empty() {
            let cost = |uses: u32| {
                uses as f32 * options.frequency_penalty
                    + uses.min(1) as f32 * options.presence_penalty
            };
            let (tokens, costs): (Vec<u32>, Vec<f32>) =
                seen.iter().map(|(&token, &uses)| (token, cost(uses))).unzip();
            let (tokens, penalty) = (list(&tokens), options.repetition_penalty);
            let seen = logits.take(&tokens)?;
            let repeated = ops::select(
                seen.lt(Array::from_f32(0.0))?,
                seen.times(penalty)?,
                seen.times(penalty.recip())?,
            )?;
            logits = logits.put_along_axis(&tokens, repeated.subtract(list(&costs))?, 0)?;
        }
        match self.constraint.as_ref().and_then(Constraint::allowed) {
            Some(allowed) => ops::select(
                list(&allowed[..self.vocabulary_size]),
                logits,
                Array::from_f32(f32::NEG_INFINITY),
            ),
            None => Ok(logits),
        }
    }

    fn draw(&self, logits: &Array, key: u64) -> Result<Array> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.options;
        let never = Array::from_f32(f32::NEG_INFINITY);
        // With the best at zero, `min_p` is a plain threshold.
        let mut scores = logits.subtract(logits.max_axis(0, true)?)?.times(temperature.recip())?;
        // Which token each score belongs to, once they are no longer in the vocabulary's order.
        let mut tokens = None;
        if top_k > 0 {
            let kept = best(&scores, top_k as usize)?;
            (scores, tokens) = (scores.take(&kept)?, Some(kept));
        }
        if top_p < 1.0 {
            let order = ops::argsort(scores.negative()?)?;
            let mass_before = ops::softmax(scores.take(&order)?, true)?.cumsum(0, false, false)?;
            let kept = mass_before.lt(Array::from_f32(top_p.max(f32::MIN_POSITIVE)))?;
            scores = ops::select(kept.put_along_axis(&order, &kept, 0)?, scores, &never)?;
        }
        if min_p > 0.0 {
            scores = ops::select(scores.ge(Array::from_f32(min_p.ln()))?, &scores, &never)?;
        }
        // Back in the vocabulary's order, so that a seed's draw does not hang on near ties.
        if let Some(tokens) = tokens {
            scores =
                ops::broadcast_to(&never, logits.shape())?.put_along_axis(tokens, scores, 0)?;
        }
        random::categorical(&scores, None, None, &random::key(key)?)?.reshape(&[1])
    }
}

impl Choice {
    pub fn arrays(&self) -> [&Array; 2] {
        [&self.tokens, &self.logprobs]
    }
}

/// The indices of the `count` highest scores.
fn best(scores: &Array, count: usize) -> Result<Array> {
    let count = count.min(scores.size()) as i32;
    ops::argpartition(scores.negative()?, count - 1)?.narrow(0, 0..count)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARES: [f32; 5] = [0.15, 0.5, 0.05, 0.3, 0.0001];

    fn draws(options: Sampling, prompt: &[u32], count: usize) -> Vec<Sampled> {
        let mut sampler =
            Sampler::new(Sampling { seed: options.seed.or(Some(1)), ..options }, 4, prompt);
        let draw = |_| {
            let choice = sampler.choose(&list(&SHARES.map(f32::ln)), &[]).unwrap();
            sampler.accept(&choice).unwrap()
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
