//! Who gets how many tokens in a step. Plain arithmetic, with no MLX in it.

use std::ops::Range;

/// Running streams wait for the whole step, so prefill beside them takes this share of a chunk.
const SHARE_BESIDE_STREAMS: usize = 4;

/// The tokens of prompts that one step takes, given the model's largest chunk.
pub(crate) fn prefill_budget(chunk: usize, has_streams: bool) -> usize {
    if has_streams { chunk / SHARE_BESIDE_STREAMS } else { chunk }
}

/// The chunks to try in turn, while memory is short.
pub(crate) fn shrinking(wanted: usize) -> impl Iterator<Item = usize> {
    // Past the first, powers of two: so 512 is tried before anything smaller.
    std::iter::successors(Some(wanted), |&last| (last > 1).then(|| 1 << (last - 1).ilog2()))
}

/// Splits a budget among prompts that each want `demands` tokens. Everyone gets at least one, and
/// what a short prompt leaves goes to the longer ones.
pub(crate) fn share(mut left: usize, demands: &[usize]) -> Vec<usize> {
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

/// Fewer tokens than this are not worth a wait or a checkpoint.
pub(crate) const WORTH_SHARING: usize = 8;

/// Which older sequence a new one should wait for, and up to where. `older` gives how far each
/// has come, and how much of its prompt the two share; `cached` is what needs no waiting.
pub(crate) fn leader(
    cached: usize,
    older: impl Iterator<Item = (usize, usize)>,
) -> Option<(usize, usize)> {
    let useful = older
        .enumerate()
        .filter(|(_, (done, shared))| done < shared && *shared >= cached + WORTH_SHARING);
    useful
        .max_by_key(|&(_, (done, shared))| (shared, done))
        .map(|(index, (_, shared))| (index, shared))
}

/// Where a prompt gets its `count` checkpoints: before the generation prompt, after the first
/// message, and after the latest ones.
pub(crate) fn checkpoint_marks(
    turn_ends: &[usize],
    reply_start: usize,
    count: usize,
) -> Vec<usize> {
    let earlier = turn_ends[..turn_ends.partition_point(|&end| end < reply_start)].iter().copied();
    let mut marks = vec![reply_start];
    marks
        .extend(earlier.clone().take(1).chain(earlier.skip(1).rev()).take(count.saturating_sub(1)));
    marks
}

/// The next of `candidates` after `last`, going round.
pub(crate) fn next_turn(last: u64, candidates: impl Iterator<Item = u64>) -> Option<u64> {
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
            has_streams: bool,
        ) {
            let budget = prefill_budget(chunk, has_streams);
            let grants = share(budget, &demands);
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
            let mut done = 0;
            while done < total {
                let end = chunk_end(done..total.min(done + chunk), spans.iter().cloned());
                prop_assert!(end > done);
                prop_assert!(spans.iter().all(|span| end <= span.start || end >= span.end));
                done = end;
            }
        }

        #[test]
        fn a_sequence_waits_only_for_work_that_is_coming_and_spares_it_some(
            cached in 0..60usize,
            older in prop::collection::vec((0..60usize, 0..60usize), 0..6),
        ) {
            match leader(cached, older.iter().copied()) {
                Some((index, goal)) => prop_assert!(older[index].0 < goal && goal == older[index].1 && goal > cached),
                None => prop_assert!(older.iter().all(|&(done, shared)| done >= shared || shared < cached + WORTH_SHARING)),
            }
        }

        #[test]
        fn marks_hold_the_first_and_last_turns_and_no_more_than_asked(
            ends in prop::collection::btree_set(1..100usize, 1..20),
            count in 3..8usize,
        ) {
            let ends: Vec<_> = ends.into_iter().collect();
            let marks = checkpoint_marks(&ends, 100, count);
            prop_assert_eq!(marks.len(), count.min(ends.len() + 1));
            prop_assert!([100, ends[0], ends[ends.len() - 1]].iter().all(|mark| marks.contains(mark)));
        }

        #[test]
        fn everyone_has_a_turn_in_each_round(mut last in 0..20u64, all in prop::collection::btree_set(0..20u64, 1..8)) {
            let mut served = BTreeSet::new();
            for _ in 0..all.len() {
                last = next_turn(last, all.iter().copied()).unwrap();
                served.insert(last);
            }
            prop_assert_eq!(served, all);
        }
    }
}
