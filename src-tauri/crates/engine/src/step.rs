//! One turn of one model: restore, encode, run a batch, record.

use perch_ledger::Shortfall;

use crate::batch::{self, measured};
use crate::headroom::Headroom;
use crate::sequence::{Lack, Sequence};
use crate::{EngineOptions, Result, Stage, schedule};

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
    options: &EngineOptions,
    headroom: &mut Headroom,
) -> Turn {
    let mut worked = false;
    for index in 0..sequences.len() {
        let (older, rest) = sequences.split_at_mut(index);
        let sequence = &mut *rest[0];
        sequence.plan(older);
        if sequence.can_restore() {
            worked = true;
            let price = sequence.restoring_price();
            alone(sequence, price, |sequence| {
                options.guarded(Stage::Restore, || sequence.restore())
            });
        }
    }
    sequences.retain(|sequence| sequence.is_computing() && sequence.outcome.is_none());
    let Some(decoder) = sequences.first().map(|sequence| sequence.decoder.clone()) else {
        return if worked { Turn::Worked } else { Turn::Waiting };
    };
    let longest = sequences
        .iter()
        .filter(|sequence| !sequence.is_streaming())
        .map(|sequence| sequence.done())
        .max();
    let chunk =
        options.chunk_tokens.unwrap_or_else(|| decoder.costs().chunk_tokens(longest.unwrap_or(0)));

    let (ready, encoders) = sort_by_lack(sequences, chunk);
    if let Some(sequence) = encoders.into_iter().min_by_key(|sequence| sequence.last_encoded) {
        worked = true;
        let price = sequence.encoding_price();
        alone(sequence, price, |sequence| options.guarded(Stage::Encode, || sequence.encode()));
    }

    let demands: Vec<usize> = ready.iter().map(|sequence| sequence.demand()).collect();
    let grants =
        schedule::share(chunk, &demands, ready.iter().any(|sequence| sequence.is_streaming()));
    let (mut batch, mut shortfall) = (Vec::new(), None);
    for (sequence, grant) in ready.into_iter().zip(grants) {
        match reserve(sequence, grant, headroom) {
            Ok(count) => batch.push((sequence, count)),
            Err(lack) => shortfall = Some(lack),
        }
    }
    if batch.is_empty() && !worked {
        return shortfall.map_or(Turn::Waiting, Turn::Stalled);
    }
    if !batch.is_empty() {
        batch::run(batch, options);
    }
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
    mut wanted: usize,
    headroom: &mut Headroom,
) -> std::result::Result<usize, Shortfall> {
    loop {
        let attempt = sequence.reserve_chunk(wanted).or_else(|shortfall| {
            sequence.give_up_drafting_memory();
            headroom.shed_for(shortfall);
            sequence.reserve_chunk(wanted)
        });
        if attempt.is_ok() || wanted == 1 {
            return attempt;
        }
        wanted /= 2;
    }
}

fn alone(sequence: &mut Sequence, price: u64, work: impl FnOnce(&mut Sequence) -> Result<()>) {
    let (result, predicted, peak) = measured(price, || work(sequence));
    sequence.measure(predicted, peak);
    sequence.outcome = result.err().map(Err);
}
