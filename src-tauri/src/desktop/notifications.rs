//! Passes the pool's alerts on to the system.

use std::time::{Duration, Instant};

use perch_pool::Alert;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

/// A client that retries, or that alternates between two models, must not fill the screen.
const WINDOW: Duration = Duration::from_secs(60);
const MOST_IN_WINDOW: usize = 5;

pub async fn relay(mut alerts: Receiver<Alert>) {
    let mut recent: Vec<(Instant, Alert)> = Vec::new();
    loop {
        let alert = match alerts.recv().await {
            Ok(alert) => alert,
            Err(RecvError::Lagged(_)) => continue,
            Err(RecvError::Closed) => return,
        };
        recent.retain(|(time, _)| time.elapsed() < WINDOW);
        if recent.len() < MOST_IN_WINDOW && recent.iter().all(|(_, shown)| *shown != alert) {
            if let Err(error) = super::post::post(&alert).await {
                tracing::info!("a notification was not shown: {error}");
            }
            recent.push((Instant::now(), alert));
        }
    }
}
