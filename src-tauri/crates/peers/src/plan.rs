//! Splits a model's layers over Macs, in proportion to their free memory.

use std::ops::Range;

/// `sizes` are those of the shortest stages, and `free` is each Mac's memory, the borrower's first.
/// Gives each Mac a range of `sizes`, in order, so that the fullest is as empty as it can be. A lender
/// gets none if it is too small for any, or there are too few. `None` if no split fits.
pub fn plan_split(sizes: &[u64], free: &[u64]) -> Option<Vec<Range<usize>>> {
    let mut macs: Vec<usize> = (0..free.len()).collect();
    while macs.len() > 1 {
        let theirs: Vec<_> = macs.iter().map(|&mac| free[mac]).collect();
        if let Some(ranges) = split_over_all(sizes, &theirs) {
            let mut plan = vec![0..0; free.len()];
            macs.into_iter().zip(ranges).for_each(|(mac, range)| plan[mac] = range);
            return Some(plan);
        }
        macs.remove((1..macs.len()).rev().min_by_key(|&place| theirs[place])?);
    }
    None
}

fn split_over_all(sizes: &[u64], free: &[u64]) -> Option<Vec<Range<usize>>> {
    // By how many stages the Macs so far hold: the share of memory on the fullest, and the ranges.
    let mut best = vec![None; sizes.len() + 1];
    best[0] = Some((0.0, Vec::new()));
    for &free in free {
        let extended = |range: Range<usize>| {
            let (fullest, ranges): &(f64, Vec<_>) = best[range.start].as_ref()?;
            let bytes: u64 = sizes[range.clone()].iter().sum();
            let share = fullest.max(bytes as f64 / free as f64);
            (bytes <= free).then(|| (share, [&ranges[..], &[range]].concat()))
        };
        let ending_at = |end| {
            (0..end).filter_map(|start| extended(start..end)).min_by(|a, b| a.0.total_cmp(&b.0))
        };
        best = (0..=sizes.len()).map(ending_at).collect();
    }
    Some(best.pop()??.1)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_plan_covers_the_layers_in_order_and_fits(
            sizes in vec(1..50u64, 1..12),
            free in vec(0..200u64, 1..5),
        ) {
            let Some(plan) = plan_split(&sizes, &free) else {
                let (first, rest) = (sizes[0], sizes[1..].iter().sum::<u64>());
                prop_assert!(rest == 0 || first > free[0] || free[1..].iter().all(|&own| own < rest));
                return Ok(());
            };
            prop_assert!(plan.iter().cloned().flatten().eq(0..sizes.len()));
            prop_assert!(!plan[0].is_empty() && plan[0].len() < sizes.len());
            for (range, free) in plan.into_iter().zip(free) {
                prop_assert!(sizes[range].iter().sum::<u64>() <= free);
            }
        }

        #[test]
        fn equal_layers_are_shared_in_proportion(free in vec(100..400u64, 2..5)) {
            let (plan, all) = (plan_split(&[1; 60], &free).unwrap(), free.iter().sum::<u64>());
            for (range, own) in plan.iter().zip(&free) {
                let fair = 60.0 * *own as f64 / all as f64;
                prop_assert!((range.len() as f64 - fair).abs() <= free.len() as f64);
            }
        }
    }
}
