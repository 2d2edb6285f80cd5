//! Plain text, and pages for documents that have none of their own.

use std::path::Path;

use super::Block;
use crate::{Result, invalid, unreadable};

/// About a printed page.
const PAGE_BYTES: usize = 3000;

pub(super) fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(unreadable)?;
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Err(invalid("The file has NUL bytes, so it is not plain text."));
    }
    if is_malformed {
        return Err(invalid(format!(
            "The text is not valid {}, so its characters cannot be told. Save it with the encoding UTF-8.",
            encoding.name()
        )));
    }
    Ok(text.trim_end().replace("\r\n", "\n").replace('\r', "\n"))
}

/// Pages end with a line, unless that is longer than a page. Together they hold all of `blocks`.
pub(super) fn paginate(blocks: Vec<Block>) -> Vec<Vec<Block>> {
    let (mut pages, mut page, mut room) = (Vec::new(), Vec::new(), PAGE_BYTES);
    for block in blocks {
        let Block::Text(text) = block else {
            page.push(block);
            continue;
        };
        let mut rest = &text[..];
        while rest.len() > room {
            let fitting = &rest[..rest.floor_char_boundary(room)];
            let within_line = || page.is_empty().then(|| fitting.rfind(' ')).flatten();
            let end = match fitting.rfind('\n').or_else(within_line) {
                Some(last) => last + 1,
                None if page.is_empty() => fitting.len(),
                None => 0,
            };
            page.extend((end > 0).then(|| Block::Text(rest[..end].into())));
            pages.push(std::mem::take(&mut page));
            (rest, room) = (&rest[end..], PAGE_BYTES);
        }
        room -= rest.len();
        page.extend((!rest.is_empty()).then(|| Block::Text(rest.into())));
    }
    pages.extend((pages.is_empty() || !page.is_empty()).then_some(page));
    pages
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn pages_are_short_and_lose_nothing(
            texts in prop::collection::vec(("[a 東\n]{0,9}", 0..900usize), 0..6)
        ) {
            let texts: Vec<_> = texts.iter().map(|(piece, count)| piece.repeat(*count)).collect();
            let pages = paginate(texts.iter().cloned().map(Block::Text).collect());
            let text = |block: &Block| if let Block::Text(own) = block { own.clone() } else { "?".into() };
            let pages: Vec<String> = pages.iter().map(|page| page.iter().map(text).collect()).collect();
            prop_assert!(pages.iter().all(|page| page.len() <= PAGE_BYTES));
            prop_assert!(pages.len() == 1 || pages.iter().all(|page| !page.is_empty()));
            prop_assert_eq!(pages.concat(), texts.concat());
        }
    }
}
