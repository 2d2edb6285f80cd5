//! One turn of one model: schedule, run, record.

use mlx_rs::memory::reset_peak_memory;
use perch_ledger::Shortfall;

use crate::sequence::Sequence;
use crate::{MlxMemory, Result, Sampled, contained, schedule};

pub(crate) enum Turn {
    Worked,
    /// Nothing can be done until another thread delivers.
    Waiting,
    /// Nothing can be done for want of memory.
    Stalled(Shortfall),
}

/// Advances `sequences`, which share a model, by one step of a tower and one ragged batch.
pub(crate) fn take_turn(sequences: Vec<&mut Sequence>, chunk_tokens: Option<usize>) -> Turn {
    let Some(decoder) = sequences.first().map(|sequence| sequence.decoder.clone()) else {
        return Turn::Waiting;
    };
    let longest = sequences
        .iter()
        .filter(|sequence| !sequence.is_streaming())
        .map(|sequence| sequence.done())
        .max();
    let chunk = chunk_tokens.unwrap_or_else(|| decoder.costs().chunk_tokens(longest.unwrap_or(0)));

    let (mut encoders, ready): (Vec<_>, Vec<_>) = sequences.into_iter().partition(|sequence| {
        sequence.must_encode(sequence.round_chunk(chunk.min(sequence.pending())))
    });
    let is_waiting = !encoders.is_empty();
    encoders.retain_mut(|sequence| sequence.has_pixels());
    if let Some(oldest) = encoders.first_mut() {
        let (encoded, peak) = measured(|| oldest.encode());
        oldest.measure(1, peak);
        oldest.outcome = encoded.err().map(Err);
    }

    let demands: Vec<usize> = ready.iter().map(|sequence| sequence.pending()).collect();
    let grants =
        schedule::share(chunk, &demands, ready.iter().any(|sequence| sequence.is_streaming()));
    let (mut batch, mut shortfall) = (Vec::new(), None);
    for (sequence, grant) in ready.into_iter().zip(grants) {
        match sequence.reserve_chunk(grant) {
            Ok(count) => batch.push((sequence, count)),
            Err(lack) => shortfall = Some(lack),
        }
    }
    if batch.is_empty() {
        return match shortfall {
            _ if !encoders.is_empty() => Turn::Worked,
            Some(shortfall) if !is_waiting => Turn::Stalled(shortfall),
            _ => Turn::Waiting,
        };
    }

    let (results, peak) = measured(|| run(&mut batch));
    let size = batch.len();
    for (index, (sequence, _)) in batch.into_iter().enumerate() {
        sequence.measure(size, peak);
        match results.as_ref().map(|results| results[index].clone()) {
            Ok(Ok(sampled)) => sequence.record(sampled),
            Ok(Err(error)) => sequence.outcome = Some(Err(error)),
            Err(error) => sequence.outcome = Some(Err(error.clone())),
        }
    }
    Turn::Worked
}

/// The result, and the most that MLX held meanwhile.
fn measured<T>(work: impl FnOnce() -> Result<T>) -> (Result<T>, u64) {
    let result = contained(|| {
        reset_peak_memory()?;
        work()
    });
    (result, MlxMemory::read().peak)
}

/// Waits on the device once. A sequence that is still reading its prompt samples nothing.
fn run(batch: &mut [(&mut Sequence, usize)]) -> Result<Vec<Result<Option<Sampled>>>> {
    let decoder = batch[0].0.decoder.clone();
    let mut segments: Vec<_> =
        batch.iter_mut().map(|(sequence, count)| sequence.segment(*count)).collect();
    let mut logits = decoder.forward(&mut segments)?.into_iter();

    let mut choices = Vec::new();
    for (sequence, _) in batch.iter_mut() {
        let own = if sequence.pending() == 0 { logits.next() } else { None };
        choices.push(own.map(|logits| sequence.sampler.choose(&logits)).transpose()?);
    }
    let states = batch.iter().flat_map(|(sequence, _)| sequence.state().arrays());
    mlx_rs::transforms::eval(
        choices.iter().flatten().flat_map(|choice| choice.arrays()).chain(states),
    )?;

    let accepted = batch.iter_mut().zip(&choices).map(|((sequence, _), choice)| {
        choice.as_ref().map(|choice| sequence.sampler.accept(choice)).transpose()
    });
    Ok(accepted.collect())
}
