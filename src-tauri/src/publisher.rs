//! Carries each change in the pool to the tray and the window.

use std::time::Duration;

use perch_pool::{MemoryReading, Pool};
use tauri::{AppHandle, Manager};

use crate::events::{MemoryChanged, OverviewChanged, emit};
use crate::overview::Overview;
use crate::tray::Tray;

/// Changes that come faster than this are published together.
const PACE: Duration = Duration::from_millis(50);

/// The system's figures never stand still, and an idle window would be redrawn for each of them.
fn is_news(fresh: &MemoryReading, shown: &MemoryReading) -> bool {
    let steadied =
        |fresh: u64, shown: u64| if fresh.abs_diff(shown) <= shown / 100 { shown } else { fresh };
    *shown
        != MemoryReading {
            process_bytes: steadied(fresh.process_bytes, shown.process_bytes),
            system_available_bytes: steadied(
                fresh.system_available_bytes,
                shown.system_available_bytes,
            ),
            ceiling_bytes: steadied(fresh.ceiling_bytes, shown.ceiling_bytes),
            ..fresh.clone()
        }
}

/// The one path from the pool to the tray and the window, so that they always agree.
pub async fn publish(app: AppHandle, mut tray: Tray) {
    let pool = app.state::<Pool>();
    let (mut changes, mut readings, clicks) =
        (pool.notifier().changes(), pool.memory_readings(), tray.clicks());
    let mut overview = Overview::of(&app);
    emit(&app, OverviewChanged(overview.clone()));
    let mut shown = MemoryReading::default();
    changes.mark_changed();
    loop {
        tokio::select! {
            _ = changes.changed() => {
                let fresh = Overview::of(&app);
                if fresh != overview {
                    emit(&app, OverviewChanged(fresh.clone()));
                    overview = fresh;
                }
            }
            () = clicks.notified() => tray.forget_checks(),
            _ = readings.changed() => {
                let fresh = readings.borrow().clone();
                if is_news(&fresh, &shown) {
                    emit(&app, MemoryChanged(fresh.clone()));
                    shown = fresh;
                }
            }
        }
        let reading = readings.borrow().clone();
        if let Err(error) =
            tokio::task::block_in_place(|| tray.show(&overview, &reading, pool.activity()))
        {
            tracing::warn!("the tray was not updated: {error}");
        }
        tokio::time::sleep(PACE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reading_that_has_moved_reaches_the_window() {
        let shown = MemoryReading { ceiling_bytes: 1000, ..MemoryReading::default() };
        assert!(!is_news(&MemoryReading { ceiling_bytes: 992, ..shown.clone() }, &shown));
        assert!(is_news(&MemoryReading { ceiling_bytes: 980, ..shown.clone() }, &shown));
        assert!(is_news(&MemoryReading { reserved_bytes: 1, ..shown.clone() }, &shown));
    }
}
