//! The parser reads what it can of a damaged file, and says nothing of the rest. These checks do.

use std::io;

use flate2::read::ZlibDecoder;
use hayro::hayro_syntax::object::{Array, Dict, Stream};
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{Filter, Pdf};
use perch_ledger::{Bytes, MIB};

use super::damaged;
use crate::{Result, invalid};

/// Viewers look this far back for the end marker.
const TAIL_BYTES: usize = 2048;
const MAX_CONTENT_BYTES: u64 = 64 * MIB;

pub(super) fn check_end(file: &[u8]) -> Result<()> {
    // Some scanners pad a file with zeros.
    let end = file.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    match file[end.saturating_sub(TAIL_BYTES)..end].windows(5).any(|own| own == b"%%EOF") {
        true => Ok(()),
        false => Err(damaged("it is cut short")),
    }
}

pub(super) fn check_page_count(pdf: &Pdf) -> Result<()> {
    let catalog = pdf.xref().get::<Dict>(pdf.xref().root_id());
    let stated = catalog.and_then(|own| own.get::<Dict>("Pages")?.get::<usize>("Count"));
    match (pdf.pages().len(), stated) {
        (0, _) => Err(damaged("it has no pages")),
        (found, Some(stated)) if found < stated => {
            Err(damaged(format!("only {found} of its {stated} pages can be found")))
        }
        _ => Ok(()),
    }
}

pub(super) fn check_contents(page: &Page, number: usize) -> Result<()> {
    let lost = || damaged(format!("the contents of page {number} cannot be read"));
    let streams: Vec<Stream> =
        match (page.raw().get("Contents"), page.raw().get::<Array>("Contents")) {
            (Some(stream), _) => vec![stream],
            (None, Some(list))
                if list.filter_iter::<Stream>().count() == list.raw_iter().count() =>
            {
                list.filter_iter().collect()
            }
            (None, None) if page.raw().get_ref("Contents").is_none() => Vec::new(),
            _ => return Err(lost()),
        };
    let mut room = MAX_CONTENT_BYTES;
    for stream in streams.iter().filter(|own| own.filters().first() == Some(&Filter::FlateDecode)) {
        let packed = stream.raw_data();
        let mut unpacked = io::Read::take(ZlibDecoder::new(&packed[..]), room);
        match io::copy(&mut unpacked, &mut io::sink()) {
            // Some writers leave the checksum out, and an empty stream without a header.
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(lost()),
            _ => room = unpacked.limit(),
        }
        if room == 0 {
            return Err(invalid(format!(
                "Page {number} of the PDF expands to more than {}, which is the limit.",
                Bytes(MAX_CONTENT_BYTES)
            )));
        }
    }
    Ok(())
}
