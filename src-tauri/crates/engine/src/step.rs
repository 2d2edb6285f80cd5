//! One scheduling round for one model: restore prefixes, encode an image, and run a batch.

use perch_ledger::Shortfall;

use crate::batch::{self, Batch, Context};
use crate::headroom::Headroom;
use crate::measure::measured;
use crate::options::catch_panic;
use crate::sequence::{ImageStatus, Sequence};
use crate::{Result, Stage, schedule};

pub(crate) enum Progress {
    Worked,
    /// Every sequence waits for another thread.
    Waiting,
    /// No sequence can run, and at least one lacks memory.
    Stalled(Shortfall),
}

impl Progress {
    pub fn or_worked(self, has_worked: bool) -> Self {
        if has_worked { Self::Worked } else { self }
    }
}

/// Advances `sequences`, which share a model and come oldest first.
pub(crate) fn step_model(
    mut sequences: Vec<&mut Sequence>,
    context: Context,
    headroom: &mut Headroom,
) -> Progress {
    let has_restored = restore_prefixes(&mut sequences, context);
    let run = |batch: Batch, skipped: Vec<&mut Sequence>| batch::run(batch, skipped, context);
    run_batch(sequences, context, headroom, run).or_worked(has_restored)
}

/// Returns whether anything was restored.
pub(crate) fn restore_prefixes(sequences: &mut Vec<&mut Sequence>, context: Context) -> bool {
    let (mut worked, options) = (false, context.options);
    for index in 0..sequences.len() {
        let sequence = sequences.remove(index);
        if sequence.is_unplanned() && sequence.is_live() {
            let mut plan =
                |sequence: &mut Sequence| catch_panic(|| sequence.plan(sequences, index)).flatten();
            match sequence.planning_estimate() {
                0 => sequence.outcome = plan(sequence).err().map(Err),
                estimate => run_measured(sequence, estimate, plan),
            }
        }
        if sequence.is_live() && sequence.can_restore() {
            worked = true;
            let estimate = sequence.restoring_estimate();
            run_measured(sequence, estimate, |sequence| {
                options.guarded(Stage::Restore, || sequence.restore())
            });
        }
        sequences.insert(index, sequence);
    }
    worked
}

/// Encodes an image, and has `run` take a step with the sequences that have memory for one. See
/// [`batch::run`] for its arguments.
pub(crate) fn run_batch<'s>(
    sequences: Vec<&'s mut Sequence>,
    context: Context,
    headroom: &mut Headroom,
    run: impl FnOnce(Batch, Vec<&'s mut Sequence>),
) -> Progress {
    let (mut worked, options) = (false, context.options);
    let (sequences, mut skipped): (Vec<_>, Vec<_>) =
        sequences.into_iter().partition(|sequence| sequence.wants_step());
    let prompts = sequences.iter().filter(|sequence| !sequence.is_decoding());
    let chunk = prompts.max_by_key(|sequence| sequence.computed()).map_or(1, |longest| {
        options
            .chunk_tokens
            .unwrap_or_else(|| longest.decoder.costs().chunk_tokens(longest.computed()))
    });

    let (ready, encoders) = partition_by_images(sequences, chunk);
    if let Some(sequence) = encoders.into_iter().min_by_key(|sequence| sequence.last_encoded) {
        worked = true;
        let estimate = sequence.encoding_estimate();
        headroom.adjust_buffer_cache(estimate);
        run_measured(sequence, estimate, |sequence| {
            options.guarded(Stage::Encode, || sequence.encode())
        });
    }

    let prompts = ready.iter().filter(|sequence| !sequence.is_decoding());
    let demands: Vec<usize> = prompts.map(|sequence| sequence.demand()).collect();
    let budget = schedule::prefill_budget(chunk, context.any_decoding);
    let mut grants = schedule::split_budget(budget, &demands).into_iter();
    let (mut batch, mut shortfall) = (Vec::new(), None);
    for sequence in ready {
        let grant = if sequence.is_decoding() { 1 } else { grants.next().unwrap_or(1) };
        match reserve(sequence, grant, headroom) {
            Ok(count) => batch.push((sequence, count)),
            Err(missing) => {
                shortfall = Some(missing);
                skipped.push(sequence);
            }
        }
    }
    skipped.retain(|sequence| sequence.is_in_flight());
    if batch.is_empty() && skipped.is_empty() {
        return shortfall.map_or(Progress::Waiting, Progress::Stalled).or_worked(worked);
    }
    if let Some((sequence, _)) = batch.first() {
        headroom.grow_expert_cache(sequence.model(), context.running);
    }
    headroom.adjust_buffer_cache(
        batch.iter().map(|(sequence, count)| sequence.temporary_bytes(*count)).sum(),
    );
    run(batch, skipped);
    Progress::Worked
}

/// Splits the sequences into those ready for their next chunk and those with an image to encode.
/// Those that are waiting are left out.
fn partition_by_images(
    mut sequences: Vec<&mut Sequence>,
    chunk: usize,
) -> (Vec<&mut Sequence>, Vec<&mut Sequence>) {
    let mut statuses = Vec::new();
    for index in 0..sequences.len() {
        let sequence = sequences.remove(index);
        let count = sequence.round_chunk(chunk.min(sequence.demand()));
        statuses.push(sequence.poll_images(count, |view| {
            sequences.iter().flat_map(|other| other.claims()).any(|claim| claim == view)
        }));
        sequences.insert(index, sequence);
    }
    let (mut ready, mut encoders) = (Vec::new(), Vec::new());
    for (sequence, status) in sequences.into_iter().zip(statuses) {
        match status {
            ImageStatus::Ready => ready.push(sequence),
            ImageStatus::NeedsEncoding => encoders.push(sequence),
            ImageStatus::Waiting => {}
        }
    }
    (ready, encoders)
}

/// Reserves a chunk and returns its size. If memory is short, it frees the draft state and the
/// caches first, and then tries smaller chunks.
pub(crate) fn reserve(
    sequence: &mut Sequence,
    wanted: usize,
    headroom: &mut Headroom,
) -> std::result::Result<usize, Shortfall> {
    let mut attempt = |count| {
        sequence.reserve_chunk(count).or_else(|shortfall| {
            sequence.free_draft_memory();
            headroom.shed_for(shortfall);
            sequence.reserve_chunk(count)
        })
    };
    let larger = schedule::chunk_sizes(wanted).filter(|&count| count > 1);
    larger.map(&mut attempt).find(|attempt| attempt.is_ok()).unwrap_or_else(|| attempt(1))
}

fn run_measured(
    sequence: &mut Sequence,
    estimate: u64,
    work: impl FnOnce(&mut Sequence) -> Result<()>,
) {
    let (result, memory) = measured(estimate, sequence.unspent_bytes(), || work(sequence));
    sequence.measure(memory);
    sequence.outcome = result.err().map(Err);
}
