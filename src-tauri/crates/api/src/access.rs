//! Who may call: anyone with the key, or, where there is no key, programs on this machine.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::{HeaderMap, Uri};
use axum::middleware::Next;
use axum::response::Response;
use perch_pool::{Code, Failure};

use crate::error::ApiResult;

#[derive(Clone)]
pub(crate) struct Access {
    /// Hashes compare in constant time.
    key: Option<blake3::Hash>,
}

impl Access {
    pub fn new(key: Option<&str>) -> Self {
        Self { key: key.map(|key| blake3::hash(key.as_bytes())) }
    }

    fn admit(&self, headers: &HeaderMap, needs_key: bool) -> Result<(), Failure> {
        let header = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        // A web page can post to loopback, and can point a name of its own at it.
        if !header(ORIGIN.as_str()).is_none_or(is_local) {
            return Err(Code::Forbidden.because("Web pages from other sites may not call Perch."));
        }
        let Some(key) = self.key else {
            return match header(HOST.as_str()).is_none_or(is_local) {
                true => Ok(()),
                false => Err(Code::Forbidden.because(
                    "Call Perch as localhost or 127.0.0.1, or start it with an --api-key.",
                )),
            };
        };
        let bearer = header(AUTHORIZATION.as_str())
            .and_then(|value| value.split_once(' '))
            .and_then(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer").then_some(token));
        let is_right = |offered: &str| blake3::hash(offered.trim().as_bytes()) == key;
        if needs_key && !bearer.into_iter().chain(header("x-api-key")).any(is_right) {
            return Err(Code::InvalidApiKey.because(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
            ));
        }
        Ok(())
    }
}

/// Takes an origin, or a host with its port.
fn is_local(address: &str) -> bool {
    let uri = address.parse::<Uri>().unwrap_or_default();
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

pub(crate) async fn check(
    State(access): State<Access>,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    access.admit(request.headers(), request.uri().path() != "/health")?;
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
        }
    }
}
