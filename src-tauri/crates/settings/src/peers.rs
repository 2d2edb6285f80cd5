//! The other Macs whose memory this one borrows.

use serde::{Deserialize, Serialize};
use url::Url;

use crate::{Error, Result, ServerSettings};

const MAX_PEERS: usize = 15;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, specta::Type)]
#[serde(default)]
pub struct PeerSettings {
    pub urls: Vec<String>,
    /// The API key of each of them.
    pub key: Option<String>,
}

/// The origin of a peer's address, which may lack a scheme and a port, or end in `/v1`.
fn peer_url(address: &str) -> Result<String> {
    let address = address.trim();
    let plain = address.trim_end_matches('/').trim_end_matches("/v1");
    let has_port = plain.rsplit_once(':').is_some_and(|(_, port)| !port.contains(']'));
    let full = match () {
        _ if plain.contains("://") => plain.to_owned(),
        _ if has_port => format!("http://{plain}"),
        _ => format!("http://{plain}:{}", ServerSettings::default().port),
    };
    let is_origin = |url: &Url| {
        ["http", "https"].contains(&url.scheme())
            && url.as_str().trim_end_matches('/') == url.origin().ascii_serialization()
    };
    let url = full.parse().ok().filter(is_origin).ok_or_else(|| {
        let example = "http://studio.local:8000";
        Error::Invalid(format!("\"{address:.200}\" is not a peer's address, such as {example}."))
    })?;
    Ok(url.origin().ascii_serialization())
}

impl PeerSettings {
    /// With each address once, in its one form.
    pub fn checked(self) -> Result<Self> {
        let mut urls = Vec::new();
        for address in self.urls.iter().take(MAX_PEERS + 1) {
            let url = peer_url(address)?;
            urls.extend((!urls.contains(&url)).then_some(url));
        }
        let problem = if self.urls.len() > MAX_PEERS {
            format!("There may be at most {MAX_PEERS} peers.")
        } else if !urls.is_empty() && self.key.as_ref().is_none_or(String::is_empty) {
            "Peers need a peer key, which is the API key that they lend with.".into()
        } else {
            return Ok(Self { urls, ..self });
        };
        Err(Error::Invalid(problem))
    }

    /// Fills what is unset from `lower`.
    pub fn over(&self, lower: &Self) -> Self {
        let urls = if self.urls.is_empty() { &lower.urls } else { &self.urls };
        Self { urls: urls.clone(), key: self.key.clone().or_else(|| lower.key.clone()) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_way_of_typing_an_address_gives_its_origin(
            host in r"[a-w]{1,8}(\.local)?|10\.0\.0\.[1-9]|\[fe80::[1-9]\]",
            port in prop::option::of(1024..9999u16),
            scheme in "(http://)?",
            ending in "(/v1)?/? ?",
        ) {
            let typed = match port {
                Some(port) => format!(" {scheme}{}:{port}{ending}", host.to_uppercase()),
                None => format!("{host}{ending}"),
            };
            let url = peer_url(&typed).unwrap();
            prop_assert_eq!(&url, &format!("http://{host}:{}", port.unwrap_or(8000)));
            prop_assert_eq!(peer_url(&url), Ok(url.clone()));
            for wrong in [format!("{url}/chat"), format!("{url}?a"), format!("ftp://{host}")] {
                prop_assert!(peer_url(&wrong).is_err());
            }
        }
    }
}
