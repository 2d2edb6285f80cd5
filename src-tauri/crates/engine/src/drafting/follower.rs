//! A drafter's own state for one sequence. It runs only when guesses are wanted, and then catches
//! up on the latest tokens, so its time and its memory do not grow with the chat.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use mlx_rs::ops::indexing::argmax_axis;
use mlx_rs::{Array, ops};
use perch_ledger::Reservation;
use perch_models::{ArrayExt, Decoder, Drafter, Segment, SequenceState, wait};

use super::depth::{Offer, Rate, blend};
use crate::{Error, Result};

/// The most tokens that it catches up on, and the fewer for a drafter that has seldom been right.
const REACH: usize = 1024;
const GLANCE: usize = 16;
const SELDOM: f32 = 0.2;
/// With more than this behind it, it starts again from the latest.
const MAX_CONTEXT: usize = 4096;
/// How many tokens before a segment a layer may read.
const LOOK_BACK: usize = 8;

/// A loaded drafter, and what it has been measured to do.
pub(crate) struct Helper {
    drafter: Drafter,
    rate: Cell<Rate>,
    /// For one guess.
    seconds: Cell<Option<f32>>,
}

impl Helper {
    pub fn new(drafter: Drafter) -> Self {
        Self { drafter, rate: Cell::new(Rate::prior(0.6)), seconds: Cell::new(None) }
    }

    fn reach(&self) -> usize {
        REACH.min(self.drafter.costs().chunk_tokens(0).max(GLANCE))
    }
}

pub(super) struct Follower {
    helper: Rc<Helper>,
    rate: Rate,
    state: Option<SequenceState>,
    /// The first of the sequence's tokens that the state lacks.
    next: usize,
    /// For a head: the target's hidden states at the positions that end at `heard`.
    hidden: VecDeque<Array>,
    heard: usize,
    reservation: Reservation,
}

impl Follower {
    pub fn new(helper: Rc<Helper>, reservation: Reservation) -> Self {
        Self {
            rate: helper.rate.get(),
            helper,
            state: None,
            next: 0,
            hidden: VecDeque::new(),
            heard: 0,
            reservation,
        }
    }

    fn hidden_rows(&self) -> usize {
        self.hidden.iter().map(|rows| rows.dim(0) as usize).sum()
    }

    pub fn wants_hidden(&self, left: usize) -> bool {
        self.helper.drafter.reads_hidden() && left < self.helper.reach()
    }

    pub fn hidden_bytes(&self, tokens: usize) -> u64 {
        u64::from(self.helper.drafter.reads_hidden())
            * self.helper.drafter.costs().hidden_bytes(tokens)
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.reservation.bytes()
    }

    pub fn held_bytes(&self) -> u64 {
        self.state.as_ref().map_or(0, SequenceState::bytes) + self.hidden_bytes(self.hidden_rows())
    }

    pub fn forget(&mut self) {
        (self.state, self.hidden) = (None, VecDeque::new());
        self.reservation.shrink_to(0);
    }

    pub fn overhear(
        &mut self,
        hidden: &Array,
        position: usize,
        prompt_tokens: usize,
    ) -> Result<Option<Array>> {
        let (count, reach) = (hidden.dim(0) as usize, self.helper.reach());
        let skipped = prompt_tokens.saturating_sub(position + reach);
        while self.hidden_rows() + count - skipped > reach && self.hidden.pop_front().is_some() {}
        if self.reservation.resize(self.held_bytes() + self.hidden_bytes(count)).is_err() {
            self.forget();
            return Ok(None);
        }
        self.heard = position + count;
        self.hidden.push_back(hidden.narrow(0, skipped as i32..count as i32)?.contiguous()?);
        Ok(self.hidden.back().cloned())
    }

    /// Forgets the hidden states of guesses that were wrong.
    pub fn retract(&mut self, tokens: usize) -> Result<()> {
        if let Some(rows) = self.hidden.back_mut().filter(|_| tokens > 0) {
            *rows = rows.narrow(0, 0..rows.dim(0) - tokens as i32)?;
            self.heard -= tokens;
        }
        Ok(())
    }

    pub fn learn(&mut self, guessed: usize, accepted: usize) {
        (0..guessed.min(accepted + 1)).for_each(|guess| self.rate.observe(guess < accepted));
        self.helper.rate.set(self.rate);
    }

    pub fn offer(&self, room: usize, row: f32) -> Offer {
        Offer {
            odds: vec![self.rate.share; room],
            seconds: row + self.helper.seconds.get().unwrap_or(row),
        }
    }

    /// Gets ready to guess `depth` tokens after `length`. Gives what that may add to MLX's memory,
    /// or `None` if it cannot be done.
    pub fn prepare(&mut self, length: usize, depth: usize) -> Option<u64> {
        let helper = self.helper.clone();
        let (costs, reach) = (
            helper.drafter.costs(),
            if self.rate.share < SELDOM { GLANCE } else { helper.reach() },
        );
        let mut first = length.saturating_sub(reach);
        if helper.drafter.reads_hidden() {
            self.hidden.back()?;
            first = first.max(self.heard + 1 - self.hidden_rows());
        }
        let most = MAX_CONTEXT.min(costs.spec().context_window);
        let next = self.next;
        if self
            .state
            .take_if(|state| next < first || state.tokens() + length - next + depth > most)
            .is_some()
            || self.state.is_none()
        {
            self.next = first;
        }
        let (past, count) =
            (self.state.as_ref().map_or(0, SequenceState::tokens), length - self.next);
        let (end, widest) = (past + count + depth, helper.reach());
        let whole = costs.state_bytes(end, widest)
            + costs.growth_bytes(past, end, widest)
            + costs.step_bytes(count, end)
            + costs.undo_bytes(1)
            + costs.logits_bytes()
            + self.hidden_bytes(self.hidden_rows() + 6 * count);
        let held = self.held_bytes();
        self.reservation.resize(whole).ok()?;
        Some(whole.saturating_sub(held))
    }

    /// The hidden states before each of the tokens that it has yet to read.
    fn take_hidden(&mut self, count: usize) -> Result<Array> {
        let all = ops::concatenate(&Vec::from(std::mem::take(&mut self.hidden)), 0)?;
        Ok(all.narrow(0, all.dim(0) - count as i32..all.dim(0))?)
    }
}

pub(super) struct Guessing<'a> {
    pub follower: &'a mut Follower,
    pub tokens: &'a mut Vec<u32>,
    pub depth: usize,
    pub vocabulary: u32,
}

/// Appends `depth` guesses to each one's tokens. Those that share a drafter run as one batch.
pub(super) fn guess(all: &mut [Guessing], target: &Decoder) -> Result<()> {
    all.sort_by_key(|one| (Rc::as_ptr(&one.follower.helper), std::cmp::Reverse(one.depth)));
    for group in all.chunk_by_mut(|a, b| Rc::ptr_eq(&a.follower.helper, &b.follower.helper)) {
        let helper = group[0].follower.helper.clone();
        let mut counts: Vec<usize> =
            group.iter().map(|one| one.tokens.len() - one.follower.next).collect();
        let mut hidden = Vec::new();
        for (one, &count) in group.iter_mut().zip(&counts) {
            hidden.extend(
                helper
                    .drafter
                    .reads_hidden()
                    .then(|| one.follower.take_hidden(count))
                    .transpose()?,
            );
            let Follower { state, reservation, next, .. } = &mut *one.follower;
            state.get_or_insert_with(|| SequenceState::new(helper.drafter.costs(), 0, reservation));
            *next = one.tokens.len();
        }
        for round in 0..group[0].depth {
            let (started, taking_part) =
                (Instant::now(), group.partition_point(|one| one.depth > round));
            hidden.truncate(taking_part);
            hidden = guess_one(
                &mut group[..taking_part],
                (&counts, &hidden),
                round > 0,
                (&helper.drafter, target),
            )?;
            if counts.iter().all(|&count| count < GLANCE) {
                let seconds = started.elapsed().as_secs_f32() / taking_part as f32;
                helper.seconds.set(Some(blend(helper.seconds.get(), seconds)));
            }
            counts.fill(1);
        }
        for Guessing { follower, depth, .. } in group {
            follower
                .state
                .iter_mut()
                .try_for_each(|state| state.settle(*depth - 1, helper.drafter.costs()))?;
            follower.reservation.shrink_to(follower.held_bytes());
        }
    }
    Ok(())
}

/// Reads each one's last `counts` tokens, and appends the likeliest next. Gives the drafter's own
/// hidden states, if it reads any.
fn guess_one(
    group: &mut [Guessing],
    (counts, hidden): (&[usize], &[Array]),
    is_tentative: bool,
    (drafter, target): (&Drafter, &Decoder),
) -> Result<Vec<Array>> {
    // An image's placeholder may lie beyond the drafter's table.
    let known = drafter.costs().spec().known_tokens();
    let read = |(one, count): (&Guessing, &usize)| {
        let start = one.tokens.len().saturating_sub(count + LOOK_BACK);
        one.tokens[start..].iter().map(|&token| if token < known { token } else { 0 }).collect()
    };
    let inputs: Vec<Vec<u32>> = group.iter().zip(counts).map(read).collect();
    let segments =
        group.iter_mut().zip(&inputs).zip(counts).filter_map(|((one, tokens), count)| {
            let Follower { state, reservation, .. } = &mut *one.follower;
            Some(Segment {
                outputs: 1,
                wants_hidden: !hidden.is_empty(),
                is_tentative,
                ..Segment::new(state.as_mut()?, tokens, tokens.len() - count, reservation)
            })
        });
    let joined = (!hidden.is_empty()).then(|| ops::concatenate(hidden, 0)).transpose()?;
    let output = drafter.forward(target, &mut segments.collect::<Vec<_>>(), joined.as_ref())?;

    let logits = output.logits.ok_or_else(|| Error::Device("the drafter gave no logits".into()))?;
    let choices =
        argmax_axis(logits.narrow(1, 0..logits.dim(1).min(group[0].vocabulary as i32))?, 1, false)?;
    let last = |rows: &Array| rows.narrow(0, rows.dim(0) - 1..rows.dim(0))?.contiguous();
    let states = output.hidden.iter().map(last).collect::<mlx_rs::error::Result<Vec<_>>>()?;
    let kept = group.iter().flat_map(|one| &one.follower.state).flat_map(SequenceState::arrays);
    wait([&choices].into_iter().chain(&states).chain(kept))?;
    group.iter_mut().zip(choices.as_slice()).for_each(|(one, &choice)| one.tokens.push(choice));
    Ok(states)
}
