//! Fetches an image from the web, within limits, and only from addresses that were checked.

use std::time::Duration;

use perch_pool::{Bytes, Failure, MAX_IMAGE_BYTES, Result};
use reqwest::header::LOCATION;
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};

use super::address::is_public;
use super::refused;
use crate::spool::Spool;

const MAX_REDIRECTS: usize = 3;
const TIME_LIMIT: Duration = Duration::from_secs(15);

fn unfetched(cause: impl std::fmt::Display) -> Failure {
    refused(format!("The image cannot be fetched: {cause}."))
}

pub(super) async fn fetch(mut url: Url, allows_private: bool, spool: Spool) -> Result<Spool> {
    let follow = async {
        for _ in 0..=MAX_REDIRECTS {
            let response = get(&url, allows_private).await?;
            let target = response
                .headers()
                .get(LOCATION)
                .and_then(|target| url.join(target.to_str().ok()?).ok());
            match (response.status(), target) {
                (status, Some(target)) if status.is_redirection() => url = target,
                (status, _) if status.is_success() => return read(response, spool).await,
                (status, _) => return Err(unfetched(format!("its server answered {status}"))),
            }
        }
        Err(unfetched(format!("it redirects more than {MAX_REDIRECTS} times")))
    };
    let outcome = tokio::time::timeout(TIME_LIMIT, follow).await;
    outcome.map_err(|_| unfetched(format!("it took more than {} s", TIME_LIMIT.as_secs())))?
}

async fn get(url: &Url, allows_private: bool) -> Result<Response> {
    let place = url
        .host_str()
        .zip(url.port_or_known_default())
        .filter(|_| ["http", "https"].contains(&url.scheme()));
    let (host, port) = place.ok_or_else(|| unfetched("only http and https addresses are"))?;
    let found = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await;
    let addresses: Vec<_> =
        found.map_err(|_| unfetched(format!("{host:.200} was not found")))?.collect();
    if !allows_private && !addresses.iter().all(|address| is_public(address.ip())) {
        return Err(unfetched(
            "its address is private or loopback, which needs --allow-private-urls",
        ));
    }
    // Pinned, so that the name cannot resolve elsewhere the second time. A proxy would resolve it anew.
    let client =
        Client::builder().no_proxy().redirect(Policy::none()).resolve_to_addrs(host, &addresses);
    let client = client
        .user_agent(concat!("perch/", env!("CARGO_PKG_VERSION")))
        .build()
        .map_err(unfetched)?;
    client.get(url.clone()).send().await.map_err(|error| unfetched(error.without_url()))
}

async fn read(mut response: Response, mut spool: Spool) -> Result<Spool> {
    let declared = response.content_length().unwrap_or(0);
    while declared.max(spool.size()) <= MAX_IMAGE_BYTES as u64 {
        match response.chunk().await.map_err(|error| unfetched(error.without_url()))? {
            Some(chunk) => spool.append(&chunk)?,
            None => return Ok(spool),
        }
    }
    Err(unfetched(format!("it is larger than the limit of {}", Bytes(MAX_IMAGE_BYTES as u64))))
}
