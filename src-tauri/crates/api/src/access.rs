//! Who may call. A web page can post to loopback, and can point a name of its own at it, so both
//! `Origin` and `Host` are checked, key or no key.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::header::{self, AUTHORIZATION, HOST, ORIGIN};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use perch_pool::{Code, Failure};

use crate::Shared;
use crate::error::ApiError;

#[derive(Default)]
pub(crate) struct Access {
    /// Hashes compare in constant time.
    pub key: Option<blake3::Hash>,
    /// Other machines call it by one of this machine's addresses.
    pub is_exposed: bool,
    pub hosts: Vec<String>,
    pub origins: Vec<String>,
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
    fn lists_origin(&self, origin: &[u8]) -> bool {
        self.origins
            .iter()
            .any(|allowed| allowed.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin))
    }

    fn admits_host(&self, address: &str) -> bool {
        let host = host_of(address);
        is_local(address)
            || self.is_exposed && host.parse::<IpAddr>().is_ok()
            || self.hosts.iter().any(|allowed| host_of(allowed) == host)
    }

    fn admit(&self, headers: &HeaderMap, needs_key: bool) -> Result<(), Failure> {
        let header = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        if !header(ORIGIN.as_str())
            .is_none_or(|origin| is_local(origin) || self.lists_origin(origin.as_bytes()))
        {
            return Err(Code::Forbidden.because(
                "Web pages from other sites may not call Perch, unless Settings or --allow-origin names them.",
            ));
        }
        if !header(HOST.as_str()).is_none_or(|host| self.admits_host(host)) {
            return Err(Code::Forbidden.because(
                "Perch does not answer to that host name, unless --allow-host names it.",
            ));
        }
        let Some(key) = self.key.filter(|_| needs_key) else { return Ok(()) };
        let bearer = header(AUTHORIZATION.as_str())
            .and_then(|value| value.split_once(' '))
            .and_then(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer").then_some(token));
        if !bearer
            .into_iter()
            .chain(header("x-api-key"))
            .any(|offered| blake3::hash(offered.trim().as_bytes()) == key)
        {
            return Err(Code::InvalidApiKey.because(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
            ));
        }
        Ok(())
    }
}

pub(crate) async fn check(State(shared): State<Shared>, request: Request, next: Next) -> Response {
    let access = shared.policy.lock().access.clone();
    let listed = request
        .headers()
        .get(ORIGIN)
        .filter(|origin| access.lists_origin(origin.as_bytes()))
        .cloned();
    let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let is_preflight = listed.is_some() && request.method() == Method::OPTIONS;
    let mut response =
        match access.admit(request.headers(), !is_preflight && request.uri().path() != "/health") {
            Err(failure) => ApiError(failure).into_response(),
            Ok(()) if is_preflight => StatusCode::NO_CONTENT.into_response(),
            Ok(()) => next.run(request).await,
        };
    if let Some(origin) = listed {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::VARY, HeaderValue::from_static("Origin"));
        headers.insert(
            header::ACCESS_CONTROL_ALLOW_METHODS,
            HeaderValue::from_static("GET, POST, PATCH, DELETE"),
        );
        headers.extend(asked.map(|asked| (header::ACCESS_CONTROL_ALLOW_HEADERS, asked)));
    }
    response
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
