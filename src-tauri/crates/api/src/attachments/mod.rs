//! Attachments as requests carry them: as base64, as a web address, as a path or as an upload's id.

mod address;
mod file;
mod web;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use perch_pool::{
    AttachedFile, Code, Failure, ImageFile, MAX_IMAGE_BYTES, Part, Pool, Result, Ticket, blocking,
    decode_base64, placeholder,
};
use reqwest::Url;

pub(crate) use file::FileSource;

use crate::fields::Fields;
use crate::files;
use crate::spool::Spool;

const MAX_WEB_IMAGES: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct ImagePolicy {
    /// With their links resolved.
    pub folders: Vec<PathBuf>,
    pub allows_private_urls: bool,
}

/// Attachments that a request names by path or address are *links*. A first pass over the request
/// collects them, so that each is read once, and all under one reservation.
#[derive(Default)]
pub(crate) struct AttachmentReader {
    /// Each with the place in the request that first names it.
    links: RefCell<BTreeMap<Url, String>>,
    fetched: BTreeMap<Url, Result<ImageFile>>,
    file_links: RefCell<BTreeMap<Url, String>>,
    fetched_files: BTreeMap<Url, Result<AttachedFile>>,
    uploads: files::Store,
    allows_placeholders: Cell<bool>,
    /// The cause of each placeholder so far.
    omitted: RefCell<Vec<String>>,
}

enum Source {
    File(PathBuf),
    Web(Spool),
}

fn refused(message: impl Into<String>) -> Failure {
    Code::InvalidImage.because(message)
}

impl AttachmentReader {
    pub fn new(uploads: files::Store) -> Self {
        Self { uploads, ..Self::default() }
    }

    /// `fields` is the part that holds it, for an error to name. A link that is not fetched yet
    /// gives an empty text.
    pub fn read(&self, source: &str, fields: &Fields) -> Result<Part> {
        let source = source.trim();
        let part = || match link(source)? {
            None => Ok(Part::Image(ImageFile::new(decode_base64(source)?)?)),
            Some(url) => match self.fetched.get(&url) {
                Some(file) => file.clone().map(Part::Image),
                None => {
                    self.links.borrow_mut().entry(url).or_insert_with(|| fields.place().to_owned());
                    Ok(Part::Text(String::new()))
                }
            },
        };
        part().or_else(|failure| self.omit(failure, fields))
    }

    /// An agent cannot take a message back. So if the request `offers_tools`, what cannot be read
    /// becomes a placeholder, and not an error.
    pub fn allow_placeholders(&self, offers_tools: bool) {
        self.allows_placeholders.set(offers_tools);
    }

    /// For [`perch_pool::ChatRequest::omitted`].
    pub fn omitted(&self) -> Vec<String> {
        self.omitted.take()
    }

    /// The placeholder for what `fields` holds, or else the failure.
    pub fn omit(&self, failure: Failure, fields: &Fields) -> Result<Part> {
        if !self.allows_placeholders.get() {
            return Err(failure.about(fields.place()));
        }
        let part = placeholder(&failure.message);
        self.omitted.borrow_mut().push(failure.message);
        Ok(part)
    }

    /// For a `type` that is new to Perch. `known` lists what it reads.
    pub fn unknown(&self, fields: &Fields, known: &str) -> Result<Part> {
        let kind = format!("{:.60}", fields.raw("type").as_str().unwrap_or_default());
        let failure =
            Code::InvalidRequest.because(format!("Perch does not know the type \"{kind}\"."));
        self.omit(failure, fields)
            .map_err(|_| fields.invalid("type", &format!("is \"{kind}\"; Perch reads {known}")))
    }

    pub fn has_links(&self) -> bool {
        !self.links.borrow().is_empty() || !self.file_links.borrow().is_empty()
    }

    /// Gives a reader that has all the links of the first pass.
    pub async fn fetch(
        self,
        policy: &ImagePolicy,
        pool: &Pool,
        ticket: &Ticket,
        model: &str,
    ) -> Result<Self> {
        let (links, goes_on) = (self.links.into_inner(), self.allows_placeholders.get());
        let file_links = self.file_links.into_inner();
        if links.keys().chain(file_links.keys()).filter(|url| url.scheme() != "file").count()
            > MAX_WEB_IMAGES
        {
            let limit = format!(
                "request may name at most {MAX_WEB_IMAGES} images and files by their address."
            );
            return Err(match goes_on {
                // An agent answers this error by compacting its history.
                true => Code::ContextLengthExceeded
                    .because(format!("The prompt is too long: a {limit}")),
                false => refused(format!("A {limit}")),
            });
        }
        let _place = pool.reserve(ticket, 0, "Fetching the images").await?;
        let fetched_files = file::fetch_all(file_links, policy, pool, goes_on).await?;
        let (mut sources, mut fetched, mut bytes) = (Vec::new(), BTreeMap::new(), 0);
        for (url, place) in links {
            let source = match url.scheme() {
                "file" => policy.allowed(&url.to_file_path().unwrap_or_default()).map(Source::File),
                _ => web::IMAGE
                    .fetch(url.clone(), policy.allows_private_urls, Spool::new(pool))
                    .await
                    .map(Source::Web),
            };
            let source = match source {
                Err(failure) if goes_on && failure.code == Code::InvalidImage => {
                    fetched.insert(url, Err(failure));
                    continue;
                }
                source => source.map_err(|failure| failure.about(&place))?,
            };
            bytes += match &source {
                Source::File(path) => {
                    path.metadata().map_or(0, |file| file.len()).min(MAX_IMAGE_BYTES as u64)
                }
                Source::Web(spool) => spool.size(),
            };
            sources.push((url, source));
        }
        ticket.keep(pool.reserve_input(ticket, model, bytes, !sources.is_empty()).await?, bytes);
        let ticket = ticket.clone();
        let open = move || {
            // The memory stays reserved until the reading ends, even if the client leaves.
            let _ticket = ticket;
            for (url, source) in sources {
                let file = match source {
                    Source::File(path) => ImageFile::read(&path),
                    Source::Web(spool) => ImageFile::new(spool.into_bytes()?),
                };
                fetched.insert(url, file.map_err(Failure::from));
            }
            Result::Ok(fetched)
        };
        Ok(Self { fetched: blocking(open).await??, fetched_files, ..Self::new(self.uploads) })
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
