//! Images as requests carry them: as base64, as a web address, or as a file.

mod address;
mod web;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use perch_pool::{
    Code, Failure, ImageFile, MAX_IMAGE_BYTES, Part, Pool, Result, Ticket, blocking, decode_base64,
};
use reqwest::Url;

use crate::fields::Fields;
use crate::spool::Spool;

const MAX_WEB_IMAGES: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct ImagePolicy {
    /// With their links resolved.
    pub folders: Vec<PathBuf>,
    pub allows_private_urls: bool,
}

/// Images that a request names by path or address are *links*. A first pass over the request
/// collects them, so that each is read once, and all under one reservation.
#[derive(Default)]
pub(crate) struct ImageReader {
    /// Each with the place in the request that first names it.
    links: RefCell<BTreeMap<Url, String>>,
    fetched: BTreeMap<Url, ImageFile>,
}

enum Source {
    File(PathBuf),
    Web(Spool),
}

fn refused(message: impl Into<String>) -> Failure {
    Code::InvalidImage.because(message)
}

impl ImageReader {
    /// `fields` is the part that holds it, for an error to name. A link that is not fetched yet
    /// gives an empty text.
    pub fn read(&self, source: &str, fields: &Fields) -> Result<Part> {
        let source = source.trim();
        let part = || match link(source)? {
            None => Ok(Part::Image(ImageFile::new(decode_base64(source)?)?)),
            Some(url) => {
                Ok(self.fetched.get(&url).cloned().map(Part::Image).unwrap_or_else(|| {
                    self.links.borrow_mut().entry(url).or_insert_with(|| fields.place().to_owned());
                    Part::Text(String::new())
                }))
            }
        };
        part().map_err(|failure: Failure| failure.about(fields.place()))
    }

    pub fn has_links(&self) -> bool {
        !self.links.borrow().is_empty()
    }

    /// Gives a reader that has all the links of the first pass.
    pub async fn fetch(
        self,
        policy: &ImagePolicy,
        pool: &Pool,
        ticket: &Ticket,
        model: &str,
    ) -> Result<Self> {
        let links = self.links.into_inner();
        if links.keys().filter(|url| url.scheme() != "file").count() > MAX_WEB_IMAGES {
            return Err(refused(format!(
                "A request may name at most {MAX_WEB_IMAGES} images by their address."
            )));
        }
        let _place = pool.reserve(ticket, 0, "Fetching the images").await?;
        let (mut sources, mut bytes) = (Vec::new(), 0);
        for (url, place) in links {
            let source = match url.scheme() {
                "file" => policy.allowed(&url.to_file_path().unwrap_or_default()).map(Source::File),
                _ => web::fetch(url.clone(), policy.allows_private_urls, Spool::new(pool))
                    .await
                    .map(Source::Web),
            };
            let source = source.map_err(|failure| failure.about(&place))?;
            bytes += match &source {
                Source::File(path) => {
                    path.metadata().map_or(0, |file| file.len()).min(MAX_IMAGE_BYTES as u64)
                }
                Source::Web(spool) => spool.size(),
            };
            sources.push((url, place, source));
        }
        ticket.keep(pool.reserve_input(ticket, model, bytes, true).await?, bytes);
        let ticket = ticket.clone();
        let open = move || {
            // The memory stays reserved until the reading ends, even if the client leaves.
            let _ticket = ticket;
            let open = |(url, place, source): (Url, String, Source)| {
                let file = match source {
                    Source::File(path) => ImageFile::read(&path),
                    Source::Web(spool) => ImageFile::new(spool.into_bytes()?),
                };
                Ok((url, file.map_err(|error| Failure::from(error).about(place))?))
            };
            sources.into_iter().map(open).collect::<Result<_>>()
        };
        Ok(Self { fetched: blocking(open).await??, ..Self::default() })
    }
}

/// `None` for base64.
fn link(source: &str) -> Result<Option<Url>> {
    let start = &source[..source.floor_char_boundary(20)];
    let has_scheme = start.split_once("://").is_some_and(|(scheme, _)| !scheme.starts_with("data"));
    // A JPEG's base64 starts with a slash too.
    let url = match source.starts_with('/') && !source.starts_with("/9j") {
        true => Url::from_file_path(source).ok(),
        false if has_scheme => Url::parse(source).ok(),
        false => return Ok(None),
    };
    url.map(Some).ok_or_else(|| refused("The image's address is not valid."))
}

impl ImagePolicy {
    /// The error does not tell a missing file from a forbidden one.
    fn allowed(&self, path: &Path) -> Result<PathBuf> {
        let is_allowed = |path: &PathBuf| {
            self.folders.iter().any(|folder| path.starts_with(folder)) && path.is_file()
        };
        path.canonicalize().ok().filter(is_allowed).ok_or_else(|| {
            refused("There is no such file under a folder allowed in Settings or with --allow-image-dir.")
        })
    }
}
