//! The agents honour `HTTP_PROXY` even for loopback, where a proxy cannot reach Perch.

use crate::Environment;

const PROXIES: [&str; 3] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"];
/// The agents disagree on which of the two counts.
const EXCEPTIONS: [&str; 2] = ["NO_PROXY", "no_proxy"];

/// Adds the host of `url` to the user's exceptions, if there is a proxy.
pub fn bypass(url: &str, inherited: &Environment) -> Vec<(&'static str, String)> {
    let is_proxy = |name: &str| PROXIES.contains(&name.to_uppercase().as_str());
    if !inherited.iter().any(|(name, value)| is_proxy(name) && !value.is_empty()) {
        return Vec::new();
    }
    let address = url.trim_start_matches("http://");
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    let theirs = EXCEPTIONS.iter().filter_map(|&name| inherited.get(name));
    let mut hosts = Vec::new();
    for listed in theirs.flat_map(|list| list.split(',')).map(str::trim).chain([host]) {
        if !listed.is_empty() && !hosts.contains(&listed) {
            hosts.push(listed);
        }
    }
    // It means every host only when it stands alone.
    let list = if hosts.contains(&"*") { "*".into() } else { hosts.join(",") };
    EXCEPTIONS.map(|name| (name, list.clone())).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exceptions(url: &str, inherited: &[(&str, &str)]) -> Option<String> {
        let inherited = inherited.iter().map(|&(name, value)| (name.into(), value.into()));
        bypass(url, &inherited.collect()).pop().map(|(_, list)| list)
    }

    #[test]
    fn perch_joins_the_exceptions_to_a_proxy() {
        let (url, proxy) = ("http://127.0.0.1:8000", ("https_proxy", "http://proxy.example"));
        assert_eq!(exceptions(url, &[("NO_PROXY", "a")]), None);
        assert_eq!(exceptions("http://[::1]:8000", &[proxy]).unwrap(), "::1");
        assert_eq!(exceptions(url, &[proxy, ("no_proxy", "*")]).unwrap(), "*");
        let both = [proxy, ("NO_PROXY", "a, b"), ("no_proxy", "b")];
        assert_eq!(exceptions(url, &both).unwrap(), "a,b,127.0.0.1");
    }
}
