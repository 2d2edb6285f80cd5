//! One turn of one model: restore, encode, run a batch, record.

use perch_ledger::Shortfall;

use crate::batch::{self, Context};
use crate::headroom::Headroom;
use crate::measure::measured;
use crate::options::catch_panic;
use crate::sequence::{Lack, Sequence};
use crate::{Result, Stage, schedule};

pub(crate) enum Turn {
    Worked,
    /// Nothing can be done until another thread delivers.
    Waiting,
    /// Nothing can be done for want of memory.
    Stalled(Shortfall),
}

/// Advances `sequences`, which share a model and come oldest first.
pub(crate) fn take_turn(
    mut sequences: Vec<&mut Sequence>,
    context: Context,
    headroom: &mut Headroom,
) -> Turn {
    let (mut worked, options) = (false, context.options);
    for index in 0..sequences.len() {
        let sequence = sequences.remove(index);
        if sequence.is_unplanned() && sequence.is_live() {
            let mut plan =
                |own: &mut Sequence| catch_panic(|| own.plan(&mut sequences, index)).flatten();
            match sequence.planning_estimate() {
                0 => sequence.outcome = plan(sequence).err().map(Err),
                estimate => alone(sequence, estimate, plan),
            }
        }
        if sequence.is_live() && sequence.can_restore() {
            worked = true;
            let estimate = sequence.restoring_estimate();
            alone(sequence, estimate, |sequence| {
                options.guarded(Stage::Restore, || sequence.restore())
            });
        }
        sequences.insert(index, sequence);
    }
    let (sequences, mut resting): (Vec<_>, Vec<_>) =
        sequences.into_iter().partition(|sequence| sequence.wants_step());
    let prompts = sequences.iter().filter(|sequence| !sequence.is_streaming());
    let chunk = prompts.max_by_key(|sequence| sequence.done()).map_or(1, |longest| {
        options.chunk_tokens.unwrap_or_else(|| longest.decoder.costs().chunk_tokens(longest.done()))
    });

    let (ready, encoders) = sort_by_lack(sequences, chunk);
    if let Some(sequence) = encoders.into_iter().min_by_key(|sequence| sequence.last_encoded) {
        worked = true;
        let estimate = sequence.encoding_estimate();
        headroom.tend(estimate);
        alone(sequence, estimate, |sequence| options.guarded(Stage::Encode, || sequence.encode()));
    }

    let prompts = ready.iter().filter(|sequence| !sequence.is_streaming());
    let demands: Vec<usize> = prompts.map(|sequence| sequence.demand()).collect();
    let budget = schedule::prefill_budget(chunk, context.has_streams);
    let mut grants = schedule::share(budget, &demands).into_iter();
    let (mut batch, mut shortfall) = (Vec::new(), None);
    for sequence in ready {
        let grant = if sequence.is_streaming() { 1 } else { grants.next().unwrap_or(1) };
        match reserve(sequence, grant, headroom) {
            Ok(count) => batch.push((sequence, count)),
            Err(lack) => {
                shortfall = Some(lack);
                resting.push(sequence);
            }
        }
    }
    resting.retain(|sequence| sequence.is_in_flight());
    if batch.is_empty() && resting.is_empty() {
        return if worked { Turn::Worked } else { shortfall.map_or(Turn::Waiting, Turn::Stalled) };
    }
    headroom.tend(batch.iter().map(|(sequence, count)| sequence.temporary_bytes(*count)).sum());
    batch::run(batch, resting, context);
    Turn::Worked
}

/// Those that can run their next chunk, and those that have work for the tower first.
fn sort_by_lack(
    mut sequences: Vec<&mut Sequence>,
    chunk: usize,
) -> (Vec<&mut Sequence>, Vec<&mut Sequence>) {
    let mut lacks = Vec::new();
    for index in 0..sequences.len() {
        let sequence = sequences.remove(index);
        let count = sequence.round_chunk(chunk.min(sequence.demand()));
        lacks.push(sequence.lack(count, |view| {
            sequences.iter().flat_map(|other| other.claims()).any(|claim| claim == view)
        }));
        sequences.insert(index, sequence);
    }
    let (mut ready, mut encoders) = (Vec::new(), Vec::new());
    for (sequence, lack) in sequences.into_iter().zip(lacks) {
        match lack {
            Lack::Nothing => ready.push(sequence),
            Lack::Work => encoders.push(sequence),
            Lack::Delivery => {}
        }
    }
    (ready, encoders)
}

/// The drafter and the caches give way first, and then the chunk shrinks.
fn reserve(
    sequence: &mut Sequence,
    wanted: usize,
    headroom: &mut Headroom,
) -> std::result::Result<usize, Shortfall> {
    let mut attempt = |count| {
        sequence.reserve_chunk(count).or_else(|shortfall| {
            sequence.give_up_drafting_memory();
            headroom.shed_for(shortfall);
            sequence.reserve_chunk(count)
        })
    };
    let larger = schedule::shrinking(wanted).filter(|&count| count > 1);
    larger.map(&mut attempt).find(|attempt| attempt.is_ok()).unwrap_or_else(|| attempt(1))
}

fn alone(sequence: &mut Sequence, estimate: u64, work: impl FnOnce(&mut Sequence) -> Result<()>) {
    let (result, memory) = measured(estimate, sequence.unspent_bytes(), || work(sequence));
    sequence.measure(memory);
    sequence.outcome = result.err().map(Err);
}
