//! Documents, recordings and videos in a request. The pool reads them; here they only reach the disk.

use std::collections::BTreeMap;

use perch_pool::{
    AttachedFile, Code, Failure, FileFormat, Part, Pool, Result, blocking, decode_base64_file,
};
use reqwest::Url;

use super::{AttachmentReader, ImagePolicy, link, web};
use crate::fields::Fields;
use crate::spool::Spool;

#[derive(Clone, Copy)]
pub(crate) enum FileSource<'a> {
    /// Bare, or as a data URL.
    Base64(&'a str),
    /// An address or a path. Base64 is taken here too.
    Url(&'a str),
    /// From `/v1/files`.
    Id(&'a str),
}

fn as_attachment(failure: Failure) -> Failure {
    match failure.code {
        Code::InvalidImage => Code::InvalidAttachment.because(failure.message),
        _ => failure,
    }
}

impl AttachmentReader {
    /// `fields` is the object that holds it, and may hold `pages` and `text_only`. A link that is
    /// not fetched yet gives an empty text.
    pub fn read_file(&self, source: FileSource, name: &str, fields: &Fields) -> Result<Part> {
        let (pages, is_text_only) = (fields.get::<&str>("pages")?, fields.flag("text_only")?);
        let part = || {
            let decoded =
                |text| Result::Ok(AttachedFile::from_reader(&decode_base64_file(text)?[..], name)?);
            let mut file = match source {
                FileSource::Id(id) => self.uploads.get(id)?,
                FileSource::Base64(text) => decoded(text)?,
                FileSource::Url(text) => match link(text.trim()).map_err(as_attachment)? {
                    None => decoded(text)?,
                    Some(url) if let Some(file) = self.fetched_files.get(&url) => file.clone()?,
                    Some(url) => {
                        self.file_links
                            .borrow_mut()
                            .entry(url)
                            .or_insert_with(|| fields.place().into());
                        return Ok(Part::Text(String::new()));
                    }
                },
            };
            (file.options.pages, file.options.is_text_only) =
                (pages.map(str::parse).transpose()?, is_text_only);
            Ok(Part::File(Box::new(file)))
        };
        part().or_else(|failure: Failure| match failure.code {
            Code::InvalidAttachment => self.omit(failure, fields),
            _ => Err(failure),
        })
    }

    /// For Ollama's `images`, which is that protocol's only place for an attachment. Bytes that are
    /// no image may be a PDF, a Word document, a recording or a video.
    pub fn read_image_or_file(&self, source: &str, fields: &Fields) -> Result<Part> {
        let start = decode_base64_file(&source[..source.floor_char_boundary(FORMAT_SYMBOLS)]);
        match start.and_then(|start| FileFormat::of_start(&start)) {
            Ok(FileFormat::Image | FileFormat::Text) | Err(_) => self.read(source, fields),
            Ok(_) => self.read_file(FileSource::Base64(source), "", fields),
        }
    }
}

/// This much base64 holds the bytes that tell a format.
const FORMAT_SYMBOLS: usize = 256;

/// `links` has the place in the request that names each. If it `goes_on`, a failure is kept for
/// that place, to become a placeholder.
pub(super) async fn fetch_all(
    links: BTreeMap<Url, String>,
    policy: &ImagePolicy,
    pool: &Pool,
    goes_on: bool,
) -> Result<BTreeMap<Url, Result<AttachedFile>>> {
    let mut fetched = BTreeMap::new();
    for (url, place) in links {
        let file = match fetch(&url, policy, pool).await {
            Err(failure) if !goes_on => return Err(failure.about(place)),
            file => file,
        };
        fetched.insert(url, file);
    }
    Ok(fetched)
}

async fn fetch(url: &Url, policy: &ImagePolicy, pool: &Pool) -> Result<AttachedFile> {
    if url.scheme() == "file" {
        let path =
            policy.allowed(&url.to_file_path().unwrap_or_default()).map_err(as_attachment)?;
        return Ok(blocking(move || AttachedFile::open(&path, &path.to_string_lossy())).await??);
    }
    let spool = web::FILE.fetch(url.clone(), policy.allows_private_urls, Spool::new(pool)).await?;
    let name = url.path().to_owned();
    blocking(move || spool.into_file(&name)).await?
}
