//! A repository's id, from whatever was pasted.

use reqwest::Url;

use crate::repository::is_plain;
use crate::{Error, Result};

const HUB_HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];
/// Pages of the Hub that are not models.
const OTHER_SECTIONS: [&str; 4] = ["datasets", "spaces", "collections", "papers"];

/// `org/repo` for `hf.co/org/repo`, and any other name as it is.
pub fn without_hub_host(name: &str) -> &str {
    let address = name.strip_prefix("https://").unwrap_or(name);
    HUB_HOSTS.iter().find_map(|host| address.strip_prefix(host)).unwrap_or(name)
}

/// `org/repo`, from that or from the address of any page or file of it, on the Hub or a mirror.
pub(crate) fn repo_id(text: &str) -> Result<String> {
    let text = text.trim();
    let has_host = HUB_HOSTS.iter().any(|host| text.starts_with(host));
    let url = Url::parse(&if has_host { format!("https://{text}") } else { text.into() }).ok();
    let parts: Vec<&str> = match url.as_ref().and_then(Url::path_segments) {
        Some(segments) => segments.take(2).collect(),
        None => text.trim_matches('/').split('/').collect(),
    };
    let is_name = |name: &str| is_plain(name) && !name.contains("--");
    match parts[..] {
        [org, repo] if is_name(org) && is_name(repo) && !OTHER_SECTIONS.contains(&org) => {
            Ok(format!("{org}/{}", repo.trim_end_matches(".git")))
        }
        _ => Err(Error::Invalid(format!(
            "\"{text:.200}\" is not a repository id, such as HuggingFaceTB/SmolVLM-256M-Instruct."
        ))),
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_repository_id_is_two_plain_names(text in "(hf.co/)?[a./\\\\ ?#-]{0,8}") {
            if let Ok(id) = repo_id(&text) {
                let parts: Vec<_> = Path::new(&id).components().collect();
                prop_assert!(matches!(parts[..], [Component::Normal(_), Component::Normal(_)]));
                prop_assert!(!id.contains(['?', '#', ' ', '\\']));
            }
        }

        #[test]
        fn every_address_of_a_repository_names_it(
            host in r"(https?://)?(huggingface\.co|hf\.co)|https://mirror\.example",
            page in r"|/|/tree/main|/blob/main/config\.json|\?library=mlx|#usage|\.git",
        ) {
            let address = format!(" {host}/org/Model-1.5B{page}\n");
            prop_assert_eq!(repo_id(&address).unwrap(), "org/Model-1.5B");
            let dataset = format!("{host}/datasets/org/name");
            prop_assert!(repo_id(&dataset).is_err());
        }
    }
}
