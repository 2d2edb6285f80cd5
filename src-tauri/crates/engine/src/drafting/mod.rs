//! Guesses tokens ahead, so that one step can check several. A guess is kept only if the model's
//! own sampler then picks it, so replies are those that it would have given anyway.

mod depth;
mod follower;
mod lookup;

use std::rc::Rc;
use std::time::Instant;

use mlx_rs::Array;
use perch_ledger::Reservation;
use perch_models::Decoder;

pub(crate) use depth::Timings;
pub(crate) use follower::Helper;

use self::depth::{Offer, Rate};
use self::follower::Follower;
use self::lookup::Lookup;
use crate::Result;

/// A reply's first guesses are made whatever they promise, to learn what they are worth.
const TRIAL_DEPTH: usize = 2;
/// The share of a reply's time that may go to trying a drafter that has not paid.
const PROBING_SHARE: f32 = 0.01;

/// What one sequence guesses with.
pub(crate) struct Drafting {
    lookup: Option<Lookup>,
    follower: Option<Follower>,
    has_tried: bool,
    /// Seconds that may be spent on a probe. It starts no probe while in debt.
    credit: f32,
    /// The drafter made the guesses that are being checked.
    is_following: bool,
}

/// A sequence's part in a round of guessing.
pub(crate) struct Seat<'a> {
    pub drafting: &'a mut Drafting,
    /// The prompt and the reply. Guesses are appended.
    pub tokens: &'a mut Vec<u32>,
    /// The most guesses that it has room for.
    pub room: usize,
    pub vocabulary: u32,
}

impl Drafting {
    pub fn new(
        looks_up: bool,
        helper: Option<Rc<Helper>>,
        reservation: &mut Reservation,
    ) -> Option<Self> {
        let follower = helper.map(|helper| Follower::new(helper, reservation.split_off(0)));
        (looks_up || follower.is_some()).then(|| Self {
            lookup: looks_up.then(Lookup::default),
            follower,
            has_tried: false,
            credit: 0.0,
            is_following: false,
        })
    }

    /// Keeps what a draft head will need of a step's `hidden` rows, the first of which is at
    /// `position`. Gives what must be evaluated for that.
    pub fn overhear(
        &mut self,
        hidden: &Array,
        position: usize,
        prompt_tokens: usize,
    ) -> Result<Option<Array>> {
        self.follower
            .as_mut()
            .map_or(Ok(None), |follower| follower.overhear(hidden, position, prompt_tokens))
    }

    /// Whether a draft head will read a step's hidden states, if `left` tokens of the prompt follow it.
    pub fn wants_hidden(&self, left: usize) -> bool {
        self.follower.as_ref().is_some_and(|follower| follower.wants_hidden(left))
    }

    /// What [`Self::overhear`] may add to MLX's memory.
    pub fn hidden_bytes(&self, tokens: usize) -> u64 {
        self.follower.as_ref().map_or(0, |follower| follower.hidden_bytes(tokens))
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.follower.as_ref().map_or(0, Follower::reserved_bytes)
    }

    pub fn held_bytes(&self) -> u64 {
        self.follower.as_ref().map_or(0, Follower::held_bytes)
    }

    /// After a step that gave the last `written` of `tokens`, and kept `accepted` of its guesses.
    pub fn learn(
        &mut self,
        tokens: &[u32],
        written: usize,
        (guessed, accepted): (usize, usize),
    ) -> Result<()> {
        if let Some(lookup) = &mut self.lookup {
            lookup.learn(&tokens[tokens.len() - written..]);
        }
        let Some(follower) = &mut self.follower else { return Ok(()) };
        if std::mem::take(&mut self.is_following) {
            follower.learn(guessed, accepted);
        }
        follower.retract(guessed - accepted)
    }

    /// Frees the drafter's state. It catches up again if there is ever room.
    pub fn give_up_memory(&mut self) {
        self.follower.iter_mut().for_each(Follower::forget);
    }
}

/// What each seat will guess, and by what means.
pub(crate) struct Plan {
    /// With the tokens, if they were looked up.
    guesses: Vec<(usize, Option<Vec<u32>>)>,
    /// What running the drafter may add to MLX's memory.
    pub bytes: u64,
}

impl Plan {
    pub fn new(
        seats: &mut [Seat],
        streams: usize,
        timings: &Timings,
        fixed_depth: Option<usize>,
    ) -> Self {
        let costs = timings.costs(streams);
        let (offers, found): (Vec<_>, Vec<_>) =
            seats.iter_mut().map(|seat| seat.offer(costs.map_or(0.0, |costs| costs.row))).unzip();
        let chosen = costs.map(|costs| depth::choose(&offers, streams, costs.plain));
        let mut plan = Self { guesses: Vec::new(), bytes: 0 };
        for (index, (seat, found)) in seats.iter_mut().zip(found).enumerate() {
            let (drafting, most) = (&mut *seat.drafting, offers[index].odds.len());
            drafting.credit +=
                PROBING_SHARE * costs.map_or(0.0, |costs| costs.plain) / streams as f32;
            let mut depth = match (fixed_depth, &chosen) {
                (Some(depth), _) => depth,
                (None, None) => 0,
                (None, Some(chosen)) if !drafting.has_tried => chosen[index].max(TRIAL_DEPTH),
                (None, Some(chosen)) => {
                    chosen[index].max((found.is_none() && drafting.credit > 0.0).into())
                }
            }
            .min(most);
            if let Some(follower) =
                drafting.follower.as_mut().filter(|_| depth > 0 && found.is_none())
            {
                match follower.prepare(seat.tokens.len(), depth) {
                    Some(bytes) => plan.bytes += bytes,
                    None => depth = 0,
                }
            }
            drafting.has_tried |= depth > 0;
            plan.guesses.push((depth, found));
        }
        plan
    }

    pub fn depths(&mut self) -> impl Iterator<Item = &mut usize> {
        self.guesses.iter_mut().map(|(depth, _)| depth)
    }

    /// Appends the guesses to each seat's tokens.
    pub fn carry_out(self, seats: Vec<Seat>, target: &Decoder) -> Result<()> {
        let (mut following, mut credits) = (Vec::new(), Vec::new());
        for (seat, (depth, found)) in seats.into_iter().zip(self.guesses) {
            match (found, &mut seat.drafting.follower) {
                (Some(found), _) => seat.tokens.extend(&found[..depth]),
                (None, Some(follower)) if depth > 0 => {
                    seat.drafting.is_following = true;
                    following.push(follower::Guessing {
                        follower,
                        tokens: seat.tokens,
                        depth,
                        vocabulary: seat.vocabulary,
                    });
                    credits.push(&mut seat.drafting.credit);
                }
                _ => {}
            }
        }
        let started = Instant::now();
        follower::guess(&mut following, target)?;
        // Checking the guesses costs about as much again. Debts do not add up, as guessing that
        // pays is no probe.
        let seconds = 2.0 * started.elapsed().as_secs_f32() / credits.len().max(1) as f32;
        credits.into_iter().for_each(|credit| *credit = -seconds);
        Ok(())
    }
}

impl Seat<'_> {
    /// The better of what lookup found and what the drafter would guess. `row` is the time that
    /// checking a guess adds to a step.
    fn offer(&mut self, row: f32) -> (Offer, Option<Vec<u32>>) {
        let found = self
            .drafting
            .lookup
            .as_mut()
            .map(|lookup| lookup.find(self.tokens, self.room, self.vocabulary));
        let (found, odds) = found.unwrap_or_default();
        let followed =
            self.drafting.follower.as_ref().map(|follower| follower.offer(self.room, row));
        match followed {
            Some(offer) if odds.is_empty() || offer.odds.first() > odds.first() => (offer, None),
            _ => (Offer { odds, seconds: row }, Some(found)),
        }
    }
}
