//! Benchmarks and the doctor, for the window.

use perch_benchmarks::{Benchmark, Outcome, Progress};
use perch_pool::{Code, Failure, Pool};
use tauri::State;
use tauri::ipc::Channel;
use tokio::sync::Notify;

#[derive(Default)]
pub struct Cancel(Notify);

#[tauri::command]
#[specta::specta]
pub async fn run_benchmark(
    pool: State<'_, Pool>,
    cancel: State<'_, Cancel>,
    model: String,
    benchmark: Benchmark,
    updates: Channel<Progress>,
) -> Result<Outcome, Failure> {
    let (cancelled, report) = (cancel.0.notified(), |progress| drop(updates.send(progress)));
    tokio::select! {
        outcome = perch_benchmarks::run(&pool, &model, benchmark, &report) => outcome,
        () = cancelled => Err(Code::Cancelled.because("Cancelled.")),
    }
}

#[tauri::command]
#[specta::specta]
pub fn cancel_benchmark(cancel: State<'_, Cancel>) {
    cancel.0.notify_waiters();
}
