//! Fetches an image or a file from the web, within limits, and only from addresses that were checked.

use std::time::Duration;

use perch_pool::{Bytes, Code, Failure, MAX_IMAGE_BYTES, Result};
use reqwest::header::LOCATION;
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};

use super::address::is_public;
use crate::spool::Spool;

const MAX_REDIRECTS: usize = 3;

/// What is being fetched, and its limits.
pub(super) struct Fetch {
    noun: &'static str,
    code: Code,
    max_bytes: u64,
    seconds: u64,
}

pub(super) const IMAGE: Fetch = Fetch {
    noun: "image",
    code: Code::InvalidImage,
    max_bytes: MAX_IMAGE_BYTES as u64,
    seconds: 15,
};
pub(super) const FILE: Fetch =
    Fetch { noun: "file", code: Code::InvalidAttachment, max_bytes: 200 << 20, seconds: 60 };

impl Fetch {
    fn unfetched(&self, cause: impl std::fmt::Display) -> Failure {
        self.code.because(format!("The {} cannot be fetched: {cause}.", self.noun))
    }

    pub async fn fetch(&self, mut url: Url, allows_private: bool, spool: Spool) -> Result<Spool> {
        let follow = async {
            for _ in 0..=MAX_REDIRECTS {
                let response = self.get(&url, allows_private).await?;
                let target = response
                    .headers()
                    .get(LOCATION)
                    .and_then(|target| url.join(target.to_str().ok()?).ok());
                match (response.status(), target) {
                    (status, Some(target)) if status.is_redirection() => url = target,
                    (status, _) if status.is_success() => return self.read(response, spool).await,
                    (status, _) => {
                        return Err(self.unfetched(format!("its server answered {status}")));
                    }
                }
            }
            Err(self.unfetched(format!("it redirects more than {MAX_REDIRECTS} times")))
        };
        let outcome = tokio::time::timeout(Duration::from_secs(self.seconds), follow).await;
        outcome.map_err(|_| self.unfetched(format!("it took more than {} s", self.seconds)))?
    }

    async fn get(&self, url: &Url, allows_private: bool) -> Result<Response> {
        let place = url
            .host_str()
            .zip(url.port_or_known_default())
            .filter(|_| ["http", "https"].contains(&url.scheme()));
        let (host, port) =
            place.ok_or_else(|| self.unfetched("only http and https addresses are"))?;
        let found = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await;
        let addresses: Vec<_> =
            found.map_err(|_| self.unfetched(format!("{host:.200} was not found")))?.collect();
        if !allows_private && !addresses.iter().all(|address| is_public(address.ip())) {
            return Err(self.unfetched(
                "its address is private or loopback, which needs --allow-private-urls",
            ));
        }
        // Pinned, so that the name cannot resolve elsewhere the second time. A proxy would resolve it anew.
        let client = Client::builder()
            .no_proxy()
            .redirect(Policy::none())
            .resolve_to_addrs(host, &addresses);
        let client = client
            .user_agent(concat!("perch/", env!("CARGO_PKG_VERSION")))
            .build()
            .map_err(|error| self.unfetched(error))?;
        client.get(url.clone()).send().await.map_err(|error| self.unfetched(error.without_url()))
    }

    async fn read(&self, mut response: Response, mut spool: Spool) -> Result<Spool> {
        let declared = response.content_length().unwrap_or(0);
        while declared.max(spool.size()) <= self.max_bytes {
            match response.chunk().await.map_err(|error| self.unfetched(error.without_url()))? {
                Some(chunk) => spool.append(&chunk)?,
                None => return Ok(spool),
            }
        }
        Err(self.unfetched(format!("it is larger than the limit of {}", Bytes(self.max_bytes))))
    }
}
