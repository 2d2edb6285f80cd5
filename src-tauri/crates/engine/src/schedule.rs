//! Scheduling policy: how many tokens each sequence gets in a step. Plain arithmetic, with no MLX.

use std::ops::Range;

/// Decoding sequences wait for the whole step, so a prefill chunk is divided by this while any
/// runs.
const CHUNK_DIVISOR_WHILE_DECODING: usize = 4;

/// How many prompt tokens one step may prefill, given the model's largest chunk.
pub(crate) fn prefill_budget(chunk: usize, any_decoding: bool) -> usize {
    if any_decoding { chunk / CHUNK_DIVISOR_WHILE_DECODING } else { chunk }
}

/// The chunk sizes to try when memory is short, largest first.
pub(crate) fn chunk_sizes(wanted: usize) -> impl Iterator<Item = usize> {
    // After `wanted`, the powers of two below it.
    std::iter::successors(Some(wanted), |&last| (last > 1).then(|| 1 << (last - 1).ilog2()))
}

/// Splits a budget among prompts that each want `demands` tokens. Everyone gets at least one, and
/// what a short prompt leaves goes to the longer ones.
pub(crate) fn split_budget(mut left: usize, demands: &[usize]) -> Vec<usize> {
    let mut by_demand: Vec<usize> = (0..demands.len()).collect();
    by_demand.sort_by_key(|&index| demands[index]);
    let mut grants = vec![0; demands.len()];
    for (served, index) in by_demand.into_iter().enumerate() {
        grants[index] = demands[index].min((left / (demands.len() - served)).max(1));
        left = left.saturating_sub(grants[index]);
    }
    grants
}

/// Moves a chunk's end out of a span that must stay whole: back to the span's start, or, if the
/// chunk starts there, on to its end.
pub(crate) fn chunk_end(
    chunk: Range<usize>,
    whole: impl IntoIterator<Item = Range<usize>>,
) -> usize {
    match whole.into_iter().find(|span| span.start < chunk.end && chunk.end < span.end) {
        Some(span) if span.start > chunk.start => span.start,
        Some(span) => span.end,
        None => chunk.end,
    }
}

/// A shorter common prefix is not worth waiting for, or saving a checkpoint at.
pub(crate) const MIN_SHARED_TOKENS: usize = 8;

/// Picks an older sequence that is about to compute a prefix that a new one needs. `older` yields
/// each one's computed tokens and common prefix length; `cached` tokens can be had without waiting.
/// Returns its index, and the position to wait for.
pub(crate) fn leader(
    cached: usize,
    older: impl Iterator<Item = (usize, usize)>,
) -> Option<(usize, usize)> {
    let useful = older.enumerate().filter(|(_, (computed, shared))| {
        computed < shared && *shared >= cached + MIN_SHARED_TOKENS
    });
    useful
        .max_by_key(|&(_, (computed, shared))| (shared, computed))
        .map(|(index, (_, shared))| (index, shared))
}

/// The positions of a prompt's `count` checkpoints: before the generation prompt, after the first
/// message, and after the latest ones.
pub(crate) fn checkpoint_positions(
    turn_ends: &[usize],
    reply_start: usize,
    count: usize,
) -> Vec<usize> {
    let earlier = turn_ends[..turn_ends.partition_point(|&end| end < reply_start)].iter().copied();
    let mut checkpoint_positions = vec![reply_start];
    checkpoint_positions
        .extend(earlier.clone().take(1).chain(earlier.skip(1).rev()).take(count.saturating_sub(1)));
    checkpoint_positions
}

/// The lowest candidate above `last`, or else the lowest of all.
pub(crate) fn round_robin(last: u64, candidates: impl Iterator<Item = u64>) -> Option<u64> {
    candidates.min_by_key(|&candidate| (candidate <= last, candidate))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn nobody_starves_and_the_chunk_is_used_but_not_overrun(
            chunk in 1..600usize,
            demands in prop::collection::vec(1..900usize, 1..9),
            any_decoding: bool,
        ) {
            let budget = prefill_budget(chunk, any_decoding);
            let grants = split_budget(budget, &demands);
            prop_assert!(grants.iter().zip(&demands).all(|(grant, demand)| (1..=*demand).contains(grant)));
            let total: usize = grants.iter().sum();
            prop_assert!(total <= budget.max(demands.len()));
            prop_assert!(total >= budget.min(demands.iter().sum()));
        }

        #[test]
        fn chunks_advance_and_never_cut_a_whole_span(
            chunk in 1..50usize,
            gaps_and_lengths in prop::collection::vec((0..30usize, 1..80usize), 0..5),
        ) {
            let mut total = 0;
            let spans: Vec<_> = gaps_and_lengths.iter().map(|(gap, length)| {
                total += gap + length;
                total - length..total
            }).collect();
            let mut computed = 0;
            while computed < total {
                let end = chunk_end(computed..total.min(computed + chunk), spans.iter().cloned());
                prop_assert!(end > computed);
                prop_assert!(spans.iter().all(|span| end <= span.start || end >= span.end));
                computed = end;
            }
        }

        #[test]
        fn a_sequence_waits_only_for_work_that_is_coming_and_spares_it_some(
            cached in 0..60usize,
            older in prop::collection::vec((0..60usize, 0..60usize), 0..6),
        ) {
            match leader(cached, older.iter().copied()) {
                Some((index, goal)) => prop_assert!(older[index].0 < goal && goal == older[index].1 && goal > cached),
                None => prop_assert!(older.iter().all(|&(computed, shared)| computed >= shared || shared < cached + MIN_SHARED_TOKENS)),
            }
        }

        #[test]
        fn checkpoints_follow_the_first_and_last_messages_and_keep_to_their_count(
            ends in prop::collection::btree_set(1..100usize, 1..20),
            count in 3..8usize,
        ) {
            let ends: Vec<_> = ends.into_iter().collect();
            let checkpoint_positions = checkpoint_positions(&ends, 100, count);
            prop_assert_eq!(checkpoint_positions.len(), count.min(ends.len() + 1));
            prop_assert!([100, ends[0], ends[ends.len() - 1]].iter().all(|checkpoint_at| checkpoint_positions.contains(checkpoint_at)));
        }

        #[test]
        fn everyone_has_a_turn_in_each_round(mut last in 0..20u64, all in prop::collection::btree_set(0..20u64, 1..8)) {
            let mut served = BTreeSet::new();
            for _ in 0..all.len() {
                last = round_robin(last, all.iter().copied()).unwrap();
                served.insert(last);
            }
            prop_assert_eq!(served, all);
        }
    }
}
