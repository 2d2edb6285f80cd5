//! Failures as HTTP responses.

use axum::Json;
use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use perch_pool::{Code, Failure};
use serde_json::{Value, json};

/// OpenAI's and Anthropic's SDKs retry a 409 or a 5xx unless this header says not to.
pub(crate) const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

pub(crate) struct ApiError(pub Failure);

pub(crate) type ApiResult<T> = Result<T, ApiError>;

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> Failure {
    Code::InvalidRequest.because(message)
}

/// As clients see it, such as `model_not_found`.
pub(crate) fn code_name(code: Code) -> String {
    json!(code).as_str().unwrap_or_default().to_owned()
}

impl ApiError {
    pub fn status(&self) -> StatusCode {
        use Code::*;
        match self.0.code {
            InvalidImage
            | InvalidAttachment
            | VisionUnavailable
            | ContextLengthExceeded
            | InvalidRequest
            | PrefillMemoryExceeded => StatusCode::BAD_REQUEST,
            InvalidApiKey => StatusCode::UNAUTHORIZED,
            Forbidden => StatusCode::FORBIDDEN,
            ModelNotFound | ResponseNotFound => StatusCode::NOT_FOUND,
            ModelLoadFailed | Cancelled => StatusCode::CONFLICT,
            RequestTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Overloaded | DeviceError => StatusCode::SERVICE_UNAVAILABLE,
            InsufficientMemory => StatusCode::INSUFFICIENT_STORAGE,
            DownloadFailed | StorageError => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    pub fn envelope(&self) -> Value {
        let kind =
            if self.status().is_server_error() { "server_error" } else { "invalid_request_error" };
        let mut error =
            json!({"message": self.0.message, "type": kind, "param": null, "code": self.0.code});
        if let Some((estimated, limit)) = self.0.bytes {
            (error["estimated_bytes"], error["limit_bytes"]) = (estimated.into(), limit.into());
        }
        json!({"error": error})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status(), Json(self.envelope())).into_response();
        if self.status() == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("2"));
        }
        if matches!(self.status(), StatusCode::CONFLICT | StatusCode::INSUFFICIENT_STORAGE) {
            response.headers_mut().insert(SHOULD_RETRY, HeaderValue::from_static("false"));
        }
        response.extensions_mut().insert(self.0);
        response
    }
}

pub(crate) async fn no_route(method: Method, uri: Uri) -> Response {
    let error = ApiError(invalid(format!("There is no route {method} {:.200}.", uri.path())));
    (StatusCode::NOT_FOUND, error).into_response()
}

pub(crate) async fn wrong_method(method: Method, uri: Uri) -> Response {
    (StatusCode::METHOD_NOT_ALLOWED, no_route(method, uri).await).into_response()
}
