//! The streamable HTTP transport. No message quotes the URL, which may hold a key.

use std::collections::HashMap;

use reqwest::header::{HeaderName, HeaderValue};
use reqwest::redirect::Policy;
use reqwest::{Client, StatusCode, Url};
use rmcp::transport::streamable_http_client::{
    StreamableHttpClientTransportConfig, StreamableHttpError,
};
use rmcp::transport::{DynamicTransportError, StreamableHttpClientTransport};

use crate::config::Endpoint;
use crate::limits::{MESSAGE_BYTES, excerpt, message_too_large};

const MAX_REDIRECTS: usize = 5;
/// rmcp sets these itself.
const PROTOCOL_HEADERS: [&str; 4] = ["accept", "content-type", "last-event-id", "mcp-session-id"];

pub fn check(endpoint: &Endpoint) -> Result<(), String> {
    url(endpoint).and(headers(endpoint)).map(drop)
}

fn url(endpoint: &Endpoint) -> Result<Url, String> {
    let url = Url::parse(&endpoint.url).ok();
    url.filter(|url| ["http", "https"].contains(&url.scheme()))
        .ok_or_else(|| "needs a valid URL that starts with http:// or https://".into())
}

fn headers(endpoint: &Endpoint) -> Result<HashMap<HeaderName, HeaderValue>, String> {
    let mut headers = HashMap::new();
    for (name, value) in &endpoint.headers {
        let key = HeaderName::try_from(name)
            .map_err(|_| "has a header whose name is empty, or holds a space or a colon")?;
        let mut value = HeaderValue::try_from(value.trim())
            .map_err(|_| format!("has a line break or a control character in its {name} header"))?;
        value.set_sensitive(true);
        if !PROTOCOL_HEADERS.contains(&key.as_str()) {
            headers.insert(key, value);
        }
    }
    Ok(headers)
}

pub fn transport(endpoint: &Endpoint) -> Result<StreamableHttpClientTransport<Client>, String> {
    let url = url(endpoint)?;
    let origin = url.origin();
    // The headers hold secrets, which another host must not get.
    let redirects = Policy::custom(move |attempt| {
        let keeps_body = [307, 308].contains(&attempt.status().as_u16());
        let is_safe = keeps_body && attempt.url().origin() == origin;
        if is_safe && attempt.previous().len() <= MAX_REDIRECTS {
            attempt.follow()
        } else {
            attempt.stop()
        }
    });
    let mut client = Client::builder()
        .redirect(redirects)
        .user_agent(concat!("Perch/", env!("CARGO_PKG_VERSION")));
    if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
        client = client.no_proxy();
    }
    let config = StreamableHttpClientTransportConfig::with_uri(url.as_str())
        .custom_headers(headers(endpoint)?)
        .max_sse_event_size(MESSAGE_BYTES)
        .max_json_response_size(MESSAGE_BYTES);
    let client = client.build().map_err(|error| unreachable(&error))?;
    Ok(StreamableHttpClientTransport::with_client(client, config))
}

/// None if the error is not from this transport.
pub fn describe(error: &DynamicTransportError) -> Option<String> {
    use StreamableHttpError as Failure;
    Some(match error.error.downcast_ref::<Failure<reqwest::Error>>()? {
        Failure::Client(error) => error.status().map_or_else(|| unreachable(error), refused),
        Failure::AuthRequired(_) => refused(StatusCode::UNAUTHORIZED),
        Failure::InsufficientScope(_) => refused(StatusCode::FORBIDDEN),
        Failure::HttpStatus(error) => refused(StatusCode::from_u16(error.status).ok()?),
        Failure::ResponseBodyTooLarge { .. } => message_too_large(),
        Failure::UnexpectedContentType(_) => {
            "answered with something that is not MCP. Check its URL".into()
        }
        Failure::UnexpectedServerResponse(text) => {
            let code = text.strip_prefix("HTTP ").and_then(|rest| rest.get(..3)?.parse().ok());
            code.map_or_else(
                || format!("gave an answer that is not MCP: {}", excerpt(text)),
                refused,
            )
        }
        other => format!("lost its connection: {}", root_cause(other)),
    })
}

fn refused(status: StatusCode) -> String {
    let hint = match status.as_u16() {
        300..=399 => ". Use the URL that it redirects to",
        401 | 403 => ". Check the token in its headers; Perch cannot sign in with OAuth",
        404 | 405 => ". Check its URL, which usually ends in /mcp; legacy SSE is not supported",
        _ => "",
    };
    format!("answered with HTTP {status}{hint}")
}

fn unreachable(error: &reqwest::Error) -> String {
    match std::error::Error::source(error) {
        Some(source) => format!("cannot be reached: {}", root_cause(source)),
        None => "cannot be reached".into(),
    }
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| excerpt(error), root_cause)
}
