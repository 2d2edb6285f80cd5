//! Reaches a lender on its API's own port, so that it needs no other.

use std::error::Error;
use std::sync::LazyLock;
use std::time::Duration;

use reqwest::header::{CONNECTION, UPGRADE};
use reqwest::{Client, StatusCode};

use crate::ProblemKind::{Lasting, Passing};
use crate::{Link, Order, PROTOCOL, Problem, Report};

/// The route that turns an HTTP connection into a [`Link`].
pub const PATH: &str = "/v1/share";
const PATIENCE: Duration = Duration::from_secs(3);

/// Shared, since building one sets up TLS. It keeps no connection, which could outlive its peer.
static CLIENT: LazyLock<reqwest::Result<Client>> =
    LazyLock::new(|| Client::builder().no_proxy().http1_only().pool_max_idle_per_host(0).build());

pub async fn dial(url: &str, key: &str) -> Result<Link<Order, Report>, Problem> {
    let silent = |_| Passing.because(format!("It did not answer within {PATIENCE:?}."));
    tokio::time::timeout(PATIENCE, connect(url, key)).await.map_err(silent)?
}

fn unreachable(error: &reqwest::Error) -> Problem {
    let causes = std::iter::successors(Some(error as &dyn Error), |&cause| cause.source());
    Passing.because(format!("It cannot be reached: {}.", causes.last().unwrap_or(error)))
}

async fn connect(url: &str, key: &str) -> Result<Link<Order, Report>, Problem> {
    let client = CLIENT.as_ref().map_err(unreachable)?;
    let request = client.get(format!("{url}{PATH}")).header(CONNECTION, "upgrade");
    let response =
        request.header(UPGRADE, PROTOCOL).send().await.map_err(|error| unreachable(&error))?;
    let theirs = response.headers().get(UPGRADE).and_then(|value| value.to_str().ok());
    let problem = match (response.status(), theirs) {
        (StatusCode::SWITCHING_PROTOCOLS, _) => {
            let stream = response.upgrade().await.map_err(|error| unreachable(&error))?;
            let refused = |_| Lasting.because("It refused the key. The peer key is its API key.");
            return Link::open(stream, key, true).await.map_err(refused);
        }
        (_, Some(PROTOCOL)) => {
            "It does not lend its memory. Turn that on in its Settings, or start it with --share."
                .into()
        }
        (_, Some(theirs)) => {
            format!("It runs another version, {theirs:.40}, and this Mac runs {PROTOCOL}.")
        }
        (status, None) => {
            format!("It runs another version of Perch, or another program (HTTP {status}).")
        }
    };
    Err(Lasting.because(problem))
}
