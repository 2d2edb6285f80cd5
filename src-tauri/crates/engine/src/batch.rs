//! One step of the language model, for the sequences that have their memory.
//!
//! On Metal a decode step is left running. The next one takes its tokens straight from the device,
//! and the host reads them only once that step is under way, so the device never waits for the host.

use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use perch_models::{Work, submit, wait};

use crate::drafting::Plan;
use crate::measure::measured;
use crate::sequence::Sequence;
use crate::{EngineOptions, Result, Stage, StepWork, sampler};

/// What a turn depends on beside its own sequences.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub options: &'a EngineOptions,
    /// Some model is streaming a reply.
    pub has_streams: bool,
    pub is_stopping: &'a AtomicBool,
}

/// Each sequence, with how many of its tokens run.
pub(crate) type Batch<'a> = Vec<(&'a mut Sequence, usize)>;

/// `resting` are those that were in the last step, which may still be running, and are not in this one.
pub(crate) fn run(mut batch: Batch, mut resting: Vec<&mut Sequence>, context: Context) {
    let options = context.options;
    let runs_ahead = batch.iter().all(|(sequence, _)| sequence.can_run_ahead());
    if batch.is_empty() || !runs_ahead {
        let all = batch.iter_mut().map(|(sequence, _)| &mut **sequence);
        all.chain(resting.drain(..)).for_each(Sequence::land);
        batch.retain(|(sequence, _)| sequence.outcome.is_none());
        if batch.is_empty() {
            return;
        }
    }
    let (size, is_decoding) =
        (batch.len(), batch.iter().all(|(sequence, _)| sequence.is_streaming()));
    if is_decoding
        && batch.iter().any(|(sequence, _)| sequence.drafts())
        && !guess(&mut batch, options)
    {
        return;
    }
    let estimates = || batch.iter().map(|(sequence, count)| sequence.chunk_estimate(*count));
    // Buffers move one at a time.
    let estimate = estimates().map(|(step, _)| step).sum::<u64>()
        + estimates().map(|(_, growth)| growth).max().unwrap_or(0);
    let guessed: Vec<Vec<u32>> =
        batch.iter().map(|(sequence, _)| sequence.guesses().to_vec()).collect();
    let (guesses, started, work) =
        (guessed.iter().map(Vec::len).sum(), Instant::now(), Work::so_far());
    let stage = if is_decoding { Stage::Decode } else { Stage::Prefill };
    // A prefill chunk is waited for: its first token is due, and a checkpoint may be.
    let is_left_running = runs_ahead && is_decoding;
    let reserved = reserved_bytes(&batch);
    let (result, mut memory) = measured(estimate, unspent_bytes(&batch), || {
        options.guarded(stage, || forward(&mut batch, &mut resting, is_left_running, context))
    });
    // Hidden states for an MTP head are reserved during the step.
    memory.reserved += reserved_bytes(&batch).saturating_sub(reserved);
    if is_decoding && !is_left_running && result.is_ok() {
        batch[0].0.timings.borrow_mut().record(size, guesses, started.elapsed().as_secs_f32());
    }
    let Work { operations, waits } = Work::so_far() - work;
    let (tokens, bytes) = (size + guesses, memory.peak.saturating_sub(memory.before));
    for ((sequence, _), guesses) in batch.into_iter().zip(guessed) {
        sequence.measure(memory);
        sequence.stats.max_batch = sequence.stats.max_batch.max(size);
        if is_decoding && Work::counts_operations() {
            sequence.stats.steps.push(StepWork { guesses, tokens, operations, waits, bytes });
        }
        match &result {
            Err(error) => sequence.fail(error.clone()),
            Ok(()) => {
                sequence.advanced();
                if sequence.checkpoint_is_due() {
                    options.saving(|| sequence.save_checkpoint());
                }
            }
        }
    }
}

fn reserved_bytes(batch: &Batch) -> u64 {
    batch.iter().map(|(sequence, _)| sequence.reserved_bytes()).sum()
}

fn unspent_bytes(batch: &Batch) -> u64 {
    batch.iter().map(|(sequence, _)| sequence.unspent_bytes()).sum()
}

/// Adds guesses where they promise a gain and there is memory for them. `false` if the device failed.
fn guess(batch: &mut Batch, options: &EngineOptions) -> bool {
    let (streams, decoder, timings) =
        (batch.len(), batch[0].0.decoder.clone(), batch[0].0.timings.clone());
    let mut seats: Vec<_> = batch.iter_mut().filter_map(|(sequence, _)| sequence.seat()).collect();
    let mut plan = Plan::new(&mut seats, streams, &timings.borrow(), options.draft_depth);
    for ((sequence, count), depth) in
        batch.iter_mut().filter(|(sequence, _)| sequence.drafts()).zip(plan.depths())
    {
        if *depth > 0 && sequence.reserve_chunk(1 + *depth).is_err() {
            *depth = 0;
        }
        *count += *depth;
    }
    if batch.iter().all(|(_, count)| *count == 1) {
        return true;
    }
    let unspent = unspent_bytes(batch);
    let seats = batch.iter_mut().filter_map(|(sequence, _)| sequence.seat()).collect();
    let (result, memory) = measured(plan.bytes, unspent, || {
        options.guarded(Stage::Draft, || plan.carry_out(seats, &decoder))
    });
    for (sequence, _) in batch {
        sequence.measure(memory);
        sequence.outcome = result.clone().err().map(Err);
    }
    result.is_ok()
}

/// A sequence that is still in its prompt samples nothing.
fn forward(
    batch: &mut Batch,
    resting: &mut [&mut Sequence],
    is_left_running: bool,
    context: Context,
) -> Result<()> {
    let decoder = batch[0].0.decoder.clone();
    let overlaps = decoder.costs().overlaps_steps();
    let bookmarks: Vec<_> =
        batch.iter().map(|(sequence, _)| overlaps.then(|| sequence.state().bookmark())).collect();
    let previous = batch.iter().find_map(|(sequence, _)| sequence.pending_choices());
    let prompts = batch.iter().filter(|(sequence, _)| !sequence.is_streaming());
    let prompts: Vec<_> = prompts.map(|(sequence, count)| (sequence.client(), *count)).collect();
    // The others lose their part of the step, so most of it has to be unwanted.
    let is_cancelled = || {
        let tokens = |has_left| {
            prompts.iter().filter(move |own| own.0.has_left() == has_left).map(|own| own.1)
        };
        let is_unwanted = tokens(true).sum::<usize>() >= tokens(false).sum::<usize>().max(1);
        overlaps
            && !prompts.is_empty()
            && (is_unwanted || context.is_stopping.load(Ordering::Relaxed))
    };

    let mut segments: Vec<_> =
        batch.iter_mut().map(|(sequence, count)| sequence.segment(*count)).collect();
    let wanted: Vec<_> = segments.iter().map(|own| (own.outputs, own.wants_hidden)).collect();
    let sampled = previous.as_ref().map(|choices| &choices.tokens);
    let output = decoder.step(&mut segments, sampled, &is_cancelled)?;
    drop(previous);

    // The device has this step to work on, so the last one's tokens can be read.
    resting.iter_mut().for_each(|sequence| sequence.land());
    for ((sequence, _), bookmark) in batch.iter_mut().zip(bookmarks) {
        sequence.land();
        if let Some(bookmark) = bookmark.filter(|_| output.is_none() || sequence.outcome.is_some())
        {
            sequence.rewind(bookmark);
        }
    }
    let Some(output) = output else {
        return Ok(wait(batch.iter().flat_map(|(sequence, _)| sequence.state().arrays()))?);
    };

    let (mut hidden, mut recorded) = (output.hidden.into_iter(), Vec::new());
    for ((sequence, _), _) in batch.iter_mut().zip(&wanted).filter(|(_, wanted)| wanted.1) {
        recorded.extend(hidden.next().map(|own| sequence.overhear(&own)).transpose()?.flatten());
    }
    let rows =
        batch.iter().zip(&wanted).flat_map(|((sequence, _), wanted)| sequence.rows(wanted.0));
    let rows: Vec<_> = rows.collect();
    let choices =
        output.logits.as_ref().map(|logits| sampler::choose(logits, &rows)).transpose()?;
    let choices = choices.map(Rc::new);
    let states = batch.iter().flat_map(|(sequence, _)| sequence.state().arrays());
    let arrays = choices.iter().flat_map(|own| own.arrays()).chain(&recorded).chain(states);
    if is_left_running { submit(arrays) } else { wait(arrays) }?;

    let mut first = 0;
    for ((sequence, _), (count, _)) in batch.iter_mut().zip(wanted) {
        match choices.as_ref().zip(output.logits.as_ref()).filter(|_| count > 0) {
            Some((choices, _)) if is_left_running => sequence.take_off(choices.clone(), first),
            Some((choices, logits)) => sequence.record(choices, (logits, first..first + count)),
            None => {}
        }
        first += count;
    }
    Ok(())
}
