//! One step of the language model, for the sequences that have their memory.

use std::time::Instant;

use mlx_rs::memory::reset_peak_memory;
use perch_models::{ArrayExt, Work, wait};

use crate::drafting::Plan;
use crate::sequence::Sequence;
use crate::{EngineOptions, MlxMemory, Result, Stage, StepWork, working_bytes};

/// Each sequence, with how many of its tokens run.
pub(crate) type Batch<'a> = Vec<(&'a mut Sequence, usize)>;

/// The result, how high MLX's memory should go if `work` adds at most `price`, and how high it went.
pub(crate) fn measured<T>(price: u64, work: impl FnOnce() -> Result<T>) -> (Result<T>, u64, u64) {
    let predicted = MlxMemory::read().active + price + working_bytes();
    let result = reset_peak_memory().map_err(Into::into).and_then(|()| work());
    (result, predicted, MlxMemory::read().peak)
}

pub(crate) fn run(mut batch: Batch, options: &EngineOptions) {
    let (size, is_decoding) =
        (batch.len(), batch.iter().all(|(sequence, _)| sequence.is_streaming()));
    if is_decoding
        && batch.iter().any(|(sequence, _)| sequence.drafts())
        && !guess(&mut batch, options)
    {
        return;
    }
    let prices = || batch.iter().map(|(sequence, count)| sequence.chunk_price(*count));
    // Buffers move one at a time.
    let price = prices().map(|(step, _)| step).sum::<u64>()
        + prices().map(|(_, growth)| growth).max().unwrap_or(0);
    let guessed: Vec<Vec<u32>> =
        batch.iter().map(|(sequence, _)| sequence.guesses().to_vec()).collect();
    let (guesses, started, work) =
        (guessed.iter().map(Vec::len).sum(), Instant::now(), Work::so_far());
    let stage = if is_decoding { Stage::Decode } else { Stage::Prefill };
    let (results, predicted, peak) =
        measured(price, || options.guarded(stage, || forward(&mut batch)));
    if is_decoding && results.is_ok() {
        batch[0].0.timings.borrow_mut().record(size, guesses, started.elapsed().as_secs_f32());
    }
    let Work { operations, waits } = Work::so_far() - work;
    let (tokens, bytes) =
        (size + guesses, peak.saturating_sub(predicted - price - working_bytes()));
    for ((index, (sequence, _)), guesses) in batch.into_iter().enumerate().zip(guessed) {
        sequence.measure(predicted, peak);
        sequence.stats.max_batch = sequence.stats.max_batch.max(size);
        if is_decoding && Work::counts_operations() {
            sequence.stats.steps.push(StepWork { guesses, tokens, operations, waits, bytes });
        }
        match results.as_ref().map_err(Clone::clone).and_then(|results| results[index].clone()) {
            Ok(()) => {
                sequence.advanced();
                save(sequence, false, options);
            }
            Err(error) => sequence.outcome = Some(Err(error)),
        }
    }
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
    let seats = batch.iter_mut().filter_map(|(sequence, _)| sequence.seat()).collect();
    let (result, predicted, peak) =
        measured(plan.bytes, || options.guarded(Stage::Draft, || plan.carry_out(seats, &decoder)));
    for (sequence, _) in batch {
        sequence.measure(predicted, peak);
        sequence.outcome = result.clone().err().map(Err);
    }
    result.is_ok()
}

/// A failure here costs a later miss, and not the request.
pub(crate) fn save(sequence: &mut Sequence, is_ending: bool, options: &EngineOptions) {
    let outcome = options.guarded(Stage::Save, || {
        sequence.save(is_ending);
        Ok(())
    });
    outcome.unwrap_or_else(|error| tracing::warn!("a prefix was not cached: {error}"));
}

/// A sequence that is still reading its prompt samples nothing.
fn forward(batch: &mut Batch) -> Result<Vec<Result<()>>> {
    let decoder = batch[0].0.decoder.clone();
    let mut segments: Vec<_> =
        batch.iter_mut().map(|(sequence, count)| sequence.segment(*count)).collect();
    let outputs: Vec<usize> = segments.iter().map(|segment| segment.outputs).collect();
    let output = decoder.forward(&mut segments)?;

    let (mut logits, mut row) = (&output.logits[..], 0);
    let (mut pending, mut overheard) = (Vec::new(), Vec::new());
    for ((sequence, count), outputs) in batch.iter_mut().zip(outputs) {
        let own = logits.split_off(..outputs).unwrap_or_default();
        pending.push((own, sequence.choose(own)?));
        overheard.extend(sequence.overhear(|| output.hidden.narrow(0, row..row + *count as i32))?);
        row += *count as i32;
    }
    drop(output.hidden);
    let choices =
        pending.iter().flat_map(|(_, choices)| choices).flat_map(|choice| choice.arrays());
    wait(
        choices
            .chain(&overheard)
            .chain(batch.iter().flat_map(|(sequence, _)| sequence.state().arrays())),
    )?;
    Ok(batch
        .iter_mut()
        .zip(pending)
        .map(|((sequence, _), (logits, choices))| sequence.record(logits, choices))
        .collect())
}
