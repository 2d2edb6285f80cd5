//! Failures as callers see them: a code to match on, and a sentence to show.

use perch_checkpoint::sentence;
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, specta::Type)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidImage,
    InvalidAttachment,
    VisionUnavailable,
    ContextLengthExceeded,
    InvalidRequest,
    PrefillMemoryExceeded,
    InvalidApiKey,
    Forbidden,
    ModelNotFound,
    ResponseNotFound,
    ModelLoadFailed,
    RequestTooLarge,
    Overloaded,
    DeviceError,
    InsufficientMemory,
    Cancelled,
    DownloadFailed,
    StorageError,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, specta::Type, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
    /// For a lack of memory: the bytes needed, and the most that could have been had.
    #[serde(skip)]
    pub bytes: Option<(u64, u64)>,
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Code {
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { code: self, message: message.into(), bytes: None }
    }
}

impl Failure {
    pub(crate) fn broken_model(id: &str, reason: &str) -> Self {
        Code::ModelLoadFailed.because(format!("{id} cannot be loaded. {reason}"))
    }

    /// Puts what the failure is about in front, as in "Image 2: …".
    pub fn about(self, subject: impl std::fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// The quotes keep the name out of the logs.
    pub fn about_file(self, file: &perch_prompt::AttachedFile) -> Self {
        if file.name.is_empty() { self } else { self.about(format_args!("\"{}\"", file.name)) }
    }
}

impl From<perch_prompt::Error> for Failure {
    fn from(error: perch_prompt::Error) -> Self {
        use perch_prompt::Error::*;
        match error {
            InvalidImage(message) => Code::InvalidImage.because(message),
            InvalidAttachment(message) => Code::InvalidAttachment.because(message),
            Storage(message) => Code::StorageError.because(message),
            InvalidRequest(message) => Code::InvalidRequest.because(message),
            VisionUnavailable(message) => Code::VisionUnavailable.because(message),
            TooLong(message) => Code::ContextLengthExceeded.because(message),
        }
    }
}

impl From<perch_media::Error> for Failure {
    fn from(error: perch_media::Error) -> Self {
        let is_system = matches!(error, perch_media::Error::System(_));
        if is_system { Code::StorageError } else { Code::InvalidAttachment }
            .because(error.to_string())
    }
}

impl From<perch_engine::Error> for Failure {
    fn from(error: perch_engine::Error) -> Self {
        use perch_engine::Error::*;
        match error {
            Files(cause) => Code::ModelLoadFailed.because(sentence(cause)),
            Device(cause) => Code::DeviceError.because(format!("MLX failed: {cause}. Try again.")),
            Outage(cause) => Code::DeviceError.because(sentence(cause)),
            OutOfMemory(shortfall) => Failure {
                bytes: Some((shortfall.needed, shortfall.free)),
                ..Code::InsufficientMemory.because(format!(
                    "The request was stopped, because memory ran out: {shortfall}. Close other apps or unload a model, then try again."
                ))
            },
            Peer(problem) => problem.into(),
            Grammar(cause) => cause.into(),
            Stopped => Code::Overloaded.because("Perch is shutting down."),
        }
    }
}

impl From<perch_settings::Error> for Failure {
    fn from(error: perch_settings::Error) -> Self {
        match error {
            perch_settings::Error::Invalid(message) => Code::InvalidRequest.because(message),
            perch_settings::Error::Unsaved(message) => Code::StorageError.because(message),
        }
    }
}

impl From<perch_hub::Error> for Failure {
    fn from(error: perch_hub::Error) -> Self {
        let code = match error {
            perch_hub::Error::Invalid(_) => Code::InvalidRequest,
            perch_hub::Error::Failed(_) => Code::DownloadFailed,
            perch_hub::Error::Cancelled => Code::Cancelled,
        };
        code.because(error.to_string())
    }
}

/// Runs slow work off the async threads, so that a panic in it fails one request.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|error| Code::DeviceError.because(format!("Internal error: {error}.")))
}
