//! One forward pass of the language model, for the sequences that have reserved memory for it.
//!
//! On Metal, decode steps overlap: a step is submitted and not waited for. The next step takes its
//! input tokens straight from the device, and the host reads them only once that step is under way,
//! so the device never waits for the host.

use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use perch_models::{Work, submit, wait};

use crate::measure::{StepMemory, measured};
use crate::sequence::Sequence;
use crate::speculative::DraftPlan;
use crate::{EngineOptions, Result, Stage, StepWork, sampler};

/// What a step depends on, apart from its own sequences.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub options: &'a EngineOptions,
    /// Some sequence, of any model, is decoding.
    pub any_decoding: bool,
    pub is_stopping: &'a AtomicBool,
    /// The model of each running sequence.
    pub running: &'a [u64],
}

/// Each sequence, with the number of its tokens in this step.
pub(crate) type Batch<'a> = Vec<(&'a mut Sequence, usize)>;

/// Runs one step. `skipped` are sequences that are not in it, but still have a token in flight from
/// the previous step.
pub(crate) fn run(mut batch: Batch, mut skipped: Vec<&mut Sequence>, context: Context) {
    let options = context.options;
    let can_overlap = batch.iter().all(|(sequence, _)| sequence.can_overlap_steps());
    if batch.is_empty() || !can_overlap {
        let all = batch.iter_mut().map(|(sequence, _)| &mut **sequence);
        all.chain(skipped.drain(..)).for_each(Sequence::receive_token);
        batch.retain(|(sequence, _)| sequence.outcome.is_none());
        if batch.is_empty() {
            return;
        }
    }
    let (size, is_decoding) =
        (batch.len(), batch.iter().all(|(sequence, _)| sequence.is_decoding()));
    if is_decoding
        && batch.iter().any(|(sequence, _)| sequence.speculates())
        && !propose_drafts(&mut batch, options)
    {
        return;
    }
    let drafted: Vec<Vec<u32>> =
        batch.iter().map(|(sequence, _)| sequence.draft_tokens().to_vec()).collect();
    let (draft_count, started, work) =
        (drafted.iter().map(Vec::len).sum(), Instant::now(), Work::so_far());
    // Prefill is synchronous: the first token should go out at once, and a checkpoint may be due.
    let is_async = can_overlap && is_decoding;
    let (result, memory) =
        measure_step(&mut batch, context, |batch| forward(batch, &mut skipped, is_async, context));
    if is_decoding && !is_async && result.is_ok() {
        batch[0].0.timings.borrow_mut().record(size, draft_count, started.elapsed().as_secs_f32());
    }
    let Work { operations, waits } = Work::so_far() - work;
    let (tokens, bytes) = (size + draft_count, memory.peak.saturating_sub(memory.before));
    for ((sequence, _), draft_tokens) in batch.into_iter().zip(drafted) {
        if is_decoding && Work::counts_operations() {
            sequence.stats.steps.push(StepWork { draft_tokens, tokens, operations, waits, bytes });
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

/// Runs `forward` as a guarded step, and adds it to the stats of the batch's sequences.
pub(crate) fn measure_step(
    batch: &mut Batch,
    context: Context,
    forward: impl FnOnce(&mut Batch) -> Result<()>,
) -> (Result<()>, StepMemory) {
    let estimates = || batch.iter().map(|(sequence, count)| sequence.chunk_estimate(*count));
    // KV buffers grow one at a time, so only the largest old buffer counts.
    let estimate = estimates().map(|(step, _)| step).sum::<u64>()
        + estimates().map(|(_, growth)| growth).max().unwrap_or(0);
    let is_decoding = batch.iter().all(|(sequence, _)| sequence.is_decoding());
    let stage = if is_decoding { Stage::Decode } else { Stage::Prefill };
    let (size, reserved) = (batch.len(), reserved_bytes(batch));
    let reading = batch[0].0.decoder.reading_bytes;
    let (result, mut memory) = measured(estimate + reading, unspent_bytes(batch) + reading, || {
        context.options.guarded(stage, || forward(batch))
    });
    // Hidden states for an MTP head are reserved during the step.
    memory.reserved += reserved_bytes(batch).saturating_sub(reserved);
    let experts = batch[0].0.decoder.take_expert_counts();
    for (sequence, _) in batch {
        sequence.measure(memory);
        sequence.stats.max_batch = sequence.stats.max_batch.max(size);
        if let Some(experts) = experts {
            **sequence.stats.experts.get_or_insert_default() += experts;
        }
    }
    (result, memory)
}

fn reserved_bytes(batch: &Batch) -> u64 {
    batch.iter().map(|(sequence, _)| sequence.reserved_bytes()).sum()
}

fn unspent_bytes(batch: &Batch) -> u64 {
    batch.iter().map(|(sequence, _)| sequence.unspent_bytes()).sum()
}

/// Appends draft tokens where they should speed decoding up and there is memory for them. Returns
/// `false` if the device failed.
fn propose_drafts(batch: &mut Batch, options: &EngineOptions) -> bool {
    let (batch_size, decoder, timings) =
        (batch.len(), batch[0].0.decoder.clone(), batch[0].0.timings.clone());
    let mut draft_slots: Vec<_> =
        batch.iter_mut().filter_map(|(sequence, _)| sequence.draft_slot()).collect();
    let mut plan =
        DraftPlan::new(&mut draft_slots, batch_size, &timings.borrow(), options.draft_depth);
    for ((sequence, count), depth) in
        batch.iter_mut().filter(|(sequence, _)| sequence.speculates()).zip(plan.depths())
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
    let draft_slots = batch.iter_mut().filter_map(|(sequence, _)| sequence.draft_slot()).collect();
    let (result, memory) = measured(plan.bytes, unspent, || {
        options.guarded(Stage::Draft, || plan.propose(draft_slots, &decoder))
    });
    for (sequence, _) in batch {
        sequence.measure(memory);
        sequence.outcome = result.clone().err().map(Err);
    }
    result.is_ok()
}

/// Runs the model and the sampler. A sequence that has not finished its prefill samples nothing.
fn forward(
    batch: &mut Batch,
    skipped: &mut [&mut Sequence],
    is_async: bool,
    context: Context,
) -> Result<()> {
    let decoder = batch[0].0.decoder.clone();
    let overlaps = decoder.costs().overlaps_steps();
    let savepoints: Vec<_> =
        batch.iter().map(|(sequence, _)| overlaps.then(|| sequence.state().savepoint())).collect();
    let previous = batch.iter().find_map(|(sequence, _)| sequence.in_flight_samples());
    let prompts = batch.iter().filter(|(sequence, _)| !sequence.is_decoding());
    let prompts: Vec<_> = prompts.map(|(sequence, count)| (sequence.client(), *count)).collect();
    // Checked between layers. Stopping discards the whole batch's work, so it happens only if at
    // least half of the prefill tokens are for cancelled requests, or at shut-down.
    let is_cancelled = || {
        let tokens = |cancelled| {
            prompts.iter().filter(move |own| own.0.is_cancelled() == cancelled).map(|own| own.1)
        };
        let is_unwanted = tokens(true).sum::<usize>() >= tokens(false).sum::<usize>().max(1);
        overlaps
            && !prompts.is_empty()
            && (is_unwanted || context.is_stopping.load(Ordering::Relaxed))
    };

    let mut segments: Vec<_> =
        batch.iter_mut().map(|(sequence, count)| sequence.segment(*count)).collect();
    let wanted: Vec<_> = segments.iter().map(|own| (own.outputs, own.wants_hidden)).collect();
    let sampled = previous.as_ref().map(|samples| &samples.tokens);
    let output = decoder.step(&mut segments, sampled, &is_cancelled)?;
    drop(previous);

    // The device is now busy with this step, so waiting for the previous one costs it no time.
    skipped.iter_mut().for_each(|sequence| sequence.receive_token());
    for ((sequence, _), savepoint) in batch.iter_mut().zip(savepoints) {
        sequence.receive_token();
        if let Some(savepoint) =
            savepoint.filter(|_| output.is_none() || sequence.outcome.is_some())
        {
            sequence.roll_back(savepoint);
        }
    }
    let Some(output) = output else {
        return Ok(wait(batch.iter().flat_map(|(sequence, _)| sequence.state().arrays()))?);
    };

    let (mut hidden, mut recorded) = (output.hidden.into_iter(), Vec::new());
    for ((sequence, _), _) in batch.iter_mut().zip(&wanted).filter(|(_, wanted)| wanted.1) {
        recorded.extend(
            hidden.next().map(|own| sequence.record_hidden_states(&own)).transpose()?.flatten(),
        );
    }
    let rows =
        batch.iter().zip(&wanted).flat_map(|((sequence, _), wanted)| sequence.rows(wanted.0));
    let rows: Vec<_> = rows.collect();
    let samples =
        output.logits.as_ref().map(|logits| sampler::sample(logits, &rows)).transpose()?;
    let samples = samples.map(Rc::new);
    let states = batch.iter().flat_map(|(sequence, _)| sequence.state().arrays());
    let arrays = samples.iter().flat_map(|own| own.arrays()).chain(&recorded).chain(states);
    if is_async { submit(arrays) } else { wait(arrays) }?;

    let mut first = 0;
    for ((sequence, _), (count, _)) in batch.iter_mut().zip(wanted) {
        match samples.as_ref().zip(output.logits.as_ref()).filter(|_| count > 0) {
            Some((samples, _)) if is_async => sequence.set_in_flight(samples.clone(), first),
            Some((samples, logits)) => sequence.record(samples, (logits, first..first + count)),
            None => {}
        }
        first += count;
    }
    Ok(())
}
