//! Images as requests carry them: as base64, as a web address, or as a file.

mod address;
mod web;

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use perch_pool::{Code, Failure, ImageFile, Part, Pool, Reservation, Result, decode_base64};
use reqwest::Url;
use tokio::runtime::Handle;

use crate::fields::Fields;

const MAX_WEB_IMAGES: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct ImagePolicy {
    /// With their links resolved.
    pub folders: Vec<PathBuf>,
    pub allows_private_urls: bool,
}

/// For one request, on a thread that may block. The default reads base64 alone.
#[derive(Default)]
pub(crate) struct ImageReader {
    outside: Option<(Arc<ImagePolicy>, Pool)>,
    fetched: Cell<usize>,
    reservations: RefCell<Vec<Reservation>>,
}

fn refused(message: impl Into<String>) -> Failure {
    Code::InvalidImage.because(message)
}

impl ImageReader {
    pub fn new(policy: Arc<ImagePolicy>, pool: Pool) -> Self {
        Self { outside: Some((policy, pool)), ..Self::default() }
    }

    /// `fields` is the part that holds it, for an error to name.
    pub fn read(&self, source: &str, fields: &Fields) -> Result<Part> {
        self.open(source.trim()).map(Part::Image).map_err(|failure| failure.about(fields.place()))
    }

    fn open(&self, source: &str) -> Result<ImageFile> {
        let has_scheme = source
            .split_once("://")
            .is_some_and(|(scheme, _)| scheme.len() <= 16 && !scheme.starts_with("data"));
        // A JPEG's base64 starts with a slash too.
        let is_path = source.starts_with('/') && !source.starts_with("/9j");
        let Some((policy, pool)) = self.outside.as_ref().filter(|_| has_scheme || is_path) else {
            return Ok(ImageFile::new(decode_base64(source)?)?);
        };
        let url = if is_path { Url::from_file_path(source).ok() } else { Url::parse(source).ok() };
        let url = url.ok_or_else(|| refused("The image's address is not valid."))?;
        let mut reserve = async |bytes| {
            let reservation = pool.reserve(bytes, "Reading an image").await?;
            self.reservations.borrow_mut().push(reservation);
            Ok(())
        };
        match url.scheme() {
            "file" => {
                let path = policy.allowed(&url.to_file_path().unwrap_or_default())?;
                let size = path
                    .metadata()
                    .map_or(0, |file| file.len())
                    .min(perch_pool::MAX_IMAGE_BYTES as u64);
                Handle::current().block_on(reserve(size))?;
                Ok(ImageFile::read(&path)?)
            }
            _ if self.fetched.replace(self.fetched.get() + 1) >= MAX_WEB_IMAGES => Err(refused(
                format!("A request may name at most {MAX_WEB_IMAGES} images by their address."),
            )),
            _ => Ok(ImageFile::new(Handle::current().block_on(web::fetch(
                url,
                policy.allows_private_urls,
                &mut reserve,
            ))?)?),
        }
    }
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
