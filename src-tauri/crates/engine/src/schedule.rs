//! Who gets how many tokens in a step. Plain arithmetic, with no MLX in it.

use std::ops::Range;

/// Running streams wait for the whole step, so prefill beside them takes this share of a chunk.
const SHARE_BESIDE_STREAMS: usize = 4;

/// Splits a chunk among sequences that each want `demands` tokens. A stream wants one. Everyone
/// gets at least one, and what a short prompt leaves goes to the longer ones.
pub(crate) fn share(chunk: usize, demands: &[usize], has_streams: bool) -> Vec<usize> {
    let mut left = if has_streams { chunk / SHARE_BESIDE_STREAMS } else { chunk };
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
            let grants = share(chunk, &demands, has_streams);
            let budget = if has_streams { chunk / SHARE_BESIDE_STREAMS } else { chunk };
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
