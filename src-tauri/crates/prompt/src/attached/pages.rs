//! A choice of pages, as people type it in a print dialog: `1-5, 8, 12-`.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::{Error, Result};

const MAX_RANGES: usize = 200;
const OPEN_END: usize = usize::MAX;

/// Pages count from 1. The ranges are in order, and neither overlap nor touch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PageRanges(Vec<RangeInclusive<usize>>);

impl FromStr for PageRanges {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let range = |typed: &str| {
            let (first, last) = typed.split_once(['-', '–', '—']).unwrap_or((typed, typed));
            let first = first.trim().parse().ok()?;
            let last = if last.trim().is_empty() { OPEN_END } else { last.trim().parse().ok()? };
            (1..=last).contains(&first).then_some(first..=last)
        };
        let typed = text.split([',', ';']).filter(|own| !own.trim().is_empty());
        let ranges: Option<Vec<_>> = typed.take(MAX_RANGES + 1).map(range).collect();
        let mut ranges =
            ranges.filter(|own| (1..=MAX_RANGES).contains(&own.len())).ok_or_else(|| {
                Error::InvalidAttachment(format!(
                    "Write the pages like 1-5, 8, in at most {MAX_RANGES} ranges. The first page is 1."
                ))
            })?;
        ranges.sort_by_key(|own| *own.start());
        ranges.dedup_by(|next, kept| {
            let joins = *next.start() <= kept.end().saturating_add(1);
            if joins {
                *kept = *kept.start()..=*next.end().max(kept.end());
            }
            joins
        });
        Ok(Self(ranges))
    }
}

impl fmt::Display for PageRanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let written = self.0.iter().map(|range| match (*range.start(), *range.end()) {
            (first, OPEN_END) => format!("{first}-"),
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        });
        f.write_str(&written.collect::<Vec<_>>().join(", "))
    }
}

impl PageRanges {
    /// The chosen pages of a document that has `count`.
    pub fn numbers(&self, count: usize) -> Result<Vec<usize>> {
        let named = self.0.iter().flat_map(|own| [*own.start(), *own.end()]);
        match named.filter(|&page| page != OPEN_END).find(|&page| page > count) {
            Some(page) => Err(Error::InvalidAttachment(format!(
                "There is no page {page}. The last is page {count}."
            ))),
            None => {
                Ok(self.0.iter().flat_map(|own| *own.start()..=count.min(*own.end())).collect())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_names_no_page_is_refused() {
        for typed in ["", "0", "5-2", "a", "-3", "1-2-3", "1 2"] {
            assert!(typed.parse::<PageRanges>().is_err(), "{typed}");
        }
        assert_eq!("9 –, 2".parse::<PageRanges>().unwrap().numbers(10).unwrap(), [2, 9, 10]);
        assert!("2-11".parse::<PageRanges>().unwrap().numbers(10).is_err());
    }

    proptest! {
        #[test]
        fn each_typed_page_comes_once_and_in_order(
            ranges in prop::collection::vec((1..30usize, 0..9usize), 1..6)
        ) {
            let typed: Vec<_> = ranges.iter().map(|(first, more)| format!("{first} - {}", first + more)).collect();
            let pages: BTreeSet<_> = ranges.iter().flat_map(|&(first, more)| first..=first + more).collect();
            let parsed: PageRanges = typed.join(", ").parse().unwrap();
            prop_assert_eq!(parsed.numbers(40).unwrap(), Vec::from_iter(pages));
            prop_assert_eq!(parsed.to_string().parse(), Ok(parsed));
        }
    }
}
