//! Reads a multipart form with one file. The file goes to disk as it arrives.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::body::{Body, BodyDataStream};
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use futures_util::{StreamExt, stream};
use perch_pool::{
    AttachedFile, Bytes, Code, Failure, MAX_FILE_BYTES, Pool, Result, Ticket, blocking,
};
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::Shared;
use crate::body::{IDLE_TIMEOUT, discard};
use crate::error::{ApiError, invalid};

/// The parser holds what is not the file's in memory, and may be this far ahead of the disk.
const MAX_BUFFERED_BYTES: u64 = 4 << 20;

pub(crate) struct Form {
    pub file: AttachedFile,
    fields: HashMap<String, Vec<String>>,
}

impl Form {
    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.fields.get(name).into_iter().flatten().map(String::as_str)
    }

    /// An empty field counts as absent.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.all(name).last().filter(|text| !text.is_empty())
    }
}

fn malformed(_: impl std::error::Error) -> Failure {
    invalid(
        "The body must be a whole `multipart/form-data` form, with small fields and one `file`.",
    )
}

/// Passes the body on, one chunk at a time, while it is at most a little ahead of what is `saved`.
fn metered(chunks: Arc<Mutex<BodyDataStream>>, saved: Arc<AtomicU64>) -> Body {
    Body::from_stream(stream::unfold((chunks, saved, 0), async |(chunks, saved, received)| {
        // The parser would otherwise take all that has arrived before it hands any on.
        tokio::task::yield_now().await;
        let chunk = match timeout(IDLE_TIMEOUT, chunks.lock().await.next()).await {
            _ if received > saved.load(Ordering::Relaxed) + MAX_BUFFERED_BYTES => {
                Err(io::ErrorKind::InvalidData.into())
            }
            Ok(chunk) => chunk?.map_err(io::Error::other),
            Err(elapsed) => Err(elapsed.into()),
        };
        let received = received + chunk.as_ref().map_or(0, |own| own.len() as u64);
        Some((chunk, (chunks, saved, received)))
    }))
}

async fn read(request: Request, saved: &AtomicU64, pool: &Pool) -> Result<Form> {
    // A place in the queue bounds how many are received at once.
    let _place = pool.reserve(&Ticket::default(), 0, "Receiving the request").await?;
    let mut form = Multipart::from_request(request, &()).await.map_err(malformed)?;
    let (mut fields, mut upload) = (HashMap::<_, Vec<_>>::new(), None);
    while let Some(mut field) = form.next_field().await.map_err(malformed)? {
        // Clients write a list's name with or without brackets.
        let name = field.name().unwrap_or_default().trim_end_matches("[]").to_owned();
        if name != "file" {
            fields.entry(name).or_default().push(field.text().await.map_err(malformed)?);
            continue;
        }
        if upload.is_some() {
            return Err(invalid("The form may hold only one `file`."));
        }
        let (file, path) = AttachedFile::temporary()?.into_parts();
        let (mut file, name) =
            (tokio::fs::File::from_std(file), field.file_name().map(String::from));
        while let Some(chunk) = field.chunk().await.map_err(malformed)? {
            if saved.fetch_add(chunk.len() as u64, Ordering::Relaxed) > MAX_FILE_BYTES {
                let limit = Bytes(MAX_FILE_BYTES);
                return Err(Code::RequestTooLarge
                    .because(format!("The file is larger than the limit of {limit}.")));
            }
            file.write_all(&chunk).await.map_err(AttachedFile::unsaved)?;
        }
        file.flush().await.map_err(AttachedFile::unsaved)?;
        upload = Some((path, name.unwrap_or_default()));
    }
    let (path, name) = upload.ok_or_else(|| invalid("`file` is missing."))?;
    Ok(Form { file: blocking(move || AttachedFile::from_temporary(path, &name)).await??, fields })
}

impl FromRequest<Shared> for Form {
    type Rejection = ApiError;

    async fn from_request(
        request: Request,
        shared: &Shared,
    ) -> std::result::Result<Self, ApiError> {
        let (head, body) = request.into_parts();
        let (chunks, saved) =
            (Arc::new(Mutex::new(body.into_data_stream())), Arc::<AtomicU64>::default());
        let mut request = Request::from_parts(head, metered(chunks.clone(), saved.clone()));
        DefaultBodyLimit::disable().apply(&mut request);
        let form = read(request, &saved, &shared.pool).await;
        if let Some(rest) = Arc::into_inner(chunks).filter(|_| form.is_err()) {
            discard(rest.into_inner());
        }
        Ok(form?)
    }
}
