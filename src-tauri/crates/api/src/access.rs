//! Access control: the API key, and CORS. A web page can post to loopback, or point its own DNS
//! name at it (DNS rebinding), so `Origin` and `Host` are checked even when there is no key.

use std::net::IpAddr;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, AsHeaderName, HOST, ORIGIN, RETRY_AFTER};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use perch_pool::{Code, Failure, SHARE_PATH};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::Shared;
use crate::error::{ApiResult, SHOULD_RETRY};

/// Two say only that Perch runs, and the last checks the key by itself.
const KEYLESS_PATHS: [&str; 3] = ["/", "/health", SHARE_PATH];

#[derive(Default)]
pub(crate) struct Access {
    /// Hashes compare in constant time.
    pub key: Option<blake3::Hash>,
    /// The server listens beyond loopback, so `Host` may be any IP address.
    pub is_exposed: bool,
    pub hosts: Vec<String>,
    pub origins: Vec<String>,
}

/// A value that is not ASCII reads as empty, which nothing allows.
fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Takes an origin, or a host with its port.
fn host_of(address: &str) -> String {
    address
        .parse::<Uri>()
        .unwrap_or_default()
        .host()
        .unwrap_or_default()
        .trim_matches(['[', ']'])
        .to_ascii_lowercase()
}

fn is_local(address: &str) -> bool {
    let host = host_of(address);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

impl Access {
    fn admits_origin(&self, origin: &str) -> bool {
        let is_same = |allowed: &String| allowed.trim_end_matches('/').eq_ignore_ascii_case(origin);
        is_local(origin) || self.origins.iter().any(is_same)
    }

    fn admits_host(&self, address: &str) -> bool {
        let host = host_of(address);
        is_local(address)
            || self.is_exposed && host.parse::<IpAddr>().is_ok()
            || self.hosts.iter().any(|allowed| host_of(allowed) == host)
    }

    fn check_site(&self, headers: &HeaderMap) -> Result<(), Failure> {
        if !header(headers, ORIGIN).is_none_or(|origin| self.admits_origin(origin)) {
            return Err(Code::Forbidden.because(
                "Web pages from other sites may not call Perch, unless Settings or --allow-origin names them.",
            ));
        }
        if !header(headers, HOST).is_none_or(|host| self.admits_host(host)) {
            return Err(Code::Forbidden.because(
                "Perch does not answer to that host name, unless --allow-host names it.",
            ));
        }
        Ok(())
    }

    fn check_key(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let Some(key) = self.key else { return Ok(()) };
        let bearer = header(headers, AUTHORIZATION)
            .and_then(|value| value.split_once(' '))
            .and_then(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer").then_some(token));
        if !bearer
            .into_iter()
            .chain(header(headers, "x-api-key"))
            .any(|offered| blake3::hash(offered.trim().as_bytes()) == key)
        {
            return Err(Code::InvalidApiKey.because(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
            ));
        }
        Ok(())
    }
}

/// A request passes the `Origin` and `Host` check, then CORS, then the key check. So a foreign
/// page's preflight gets 403, a local or listed page's needs no key, and it can read a 401.
pub(crate) fn protect(routes: Router, shared: &Shared) -> Router {
    let policy = shared.policy.clone();
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(move |origin, _| {
            origin.to_str().is_ok_and(|origin| policy.lock().access.admits_origin(origin))
        }))
        .allow_methods([Method::GET, Method::POST, Method::PATCH, Method::DELETE])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([RETRY_AFTER, SHOULD_RETRY]);
    routes
        .layer(from_fn_with_state(shared.clone(), require_key))
        .layer(cors)
        .layer(from_fn_with_state(shared.clone(), require_known_site))
}

async fn require_known_site(
    State(shared): State<Shared>,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    // A peer calls this Mac by any name, and a web page cannot speak its protocol.
    if request.uri().path() != SHARE_PATH {
        shared.policy.lock().access.check_site(request.headers())?;
    }
    let is_preflight = request.method() == Method::OPTIONS;
    let mut response = next.run(request).await;
    if is_preflight {
        // `CorsLayer` answers 200, and Perch's API promises 204.
        *response.status_mut() = StatusCode::NO_CONTENT;
    }
    Ok(response)
}

async fn require_key(
    State(shared): State<Shared>,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    if !KEYLESS_PATHS.contains(&request.uri().path()) {
        shared.policy.lock().access.check_key(request.headers())?;
    }
    Ok(next.run(request).await)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn only_loopback_names_are_local(
            scheme in "(https?://)?",
            host in r"localhost|127\.0\.0\.1|\[::1\]",
            port in "(:[1-9][0-9]{0,3})?",
            other in r"[a-z]{1,8}\.example",
        ) {
            let (local, suffixed, with_user) = (
                format!("{scheme}{host}{port}"),
                format!("{scheme}localhost.{other}{port}"),
                format!("{scheme}localhost@{other}{port}"),
            );
            prop_assert!(is_local(&local));
            prop_assert!(!is_local(&suffixed) && !is_local(&with_user) && !is_local("null"));
            let exposed = Access { is_exposed: true, ..Access::default() };
            prop_assert!(exposed.admits_host("192.168.1.7:8000") && !exposed.admits_host(&suffixed));
        }
    }
}
