//! The kernels' thread pool. A decode step has hundreds of kernels of a few microseconds each, so
//! the calling thread works too, and the workers spin between kernels before they sleep.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{LazyLock, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

const SPIN_TIME: Duration = Duration::from_millis(1);
/// A kernel with fewer multiplications than this runs on the calling thread alone.
const MIN_PARALLEL_WORK: usize = 100_000;

type Job<'a> = &'a (dyn Fn() + Sync);

static JOB: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());
static JOBS_POSTED: AtomicUsize = AtomicUsize::new(0);
static ACTIVE_WORKERS: AtomicUsize = AtomicUsize::new(0);
static WORKERS: LazyLock<Mutex<Vec<Thread>>> = LazyLock::new(|| {
    // One variable bounds these threads and those of the BLAS alike.
    let asked = std::env::var("OPENBLAS_NUM_THREADS").ok().and_then(|count| count.parse().ok());
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let spawn = |_| thread::Builder::new().name("kernels".into()).spawn(work_loop).ok();
    let workers = (1..cores.min(asked.unwrap_or(cores))).filter_map(spawn);
    Mutex::new(workers.map(|worker| worker.thread().clone()).collect())
});

fn work_loop() {
    let (mut seen, mut last_worked) = (0, Instant::now());
    loop {
        let posted = JOBS_POSTED.load(SeqCst);
        if posted == seen {
            if last_worked.elapsed() < SPIN_TIME {
                thread::yield_now()
            } else {
                thread::park()
            }
            continue;
        }
        ACTIVE_WORKERS.fetch_add(1, SeqCst);
        // SAFETY: the poster withdraws the job and then waits for `ACTIVE_WORKERS` to be zero.
        if let Some(job) = unsafe { JOB.load(SeqCst).cast::<Job>().as_ref() } {
            job();
        }
        ACTIVE_WORKERS.fetch_sub(1, SeqCst);
        (seen, last_worked) = (posted, Instant::now());
    }
}

/// Hands out each number below its end once.
pub(crate) struct Tasks {
    next: AtomicUsize,
    end: usize,
}

impl Iterator for &Tasks {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        Some(self.next.fetch_add(1, Relaxed)).filter(|&task| task < self.end)
    }
}

/// Runs `work` on this thread and on any that are free, until `count` tasks are done.
pub(crate) fn parallel_for(count: usize, multiplications: usize, work: impl Fn(&Tasks) + Sync) {
    let tasks = Tasks { next: AtomicUsize::new(0), end: count };
    let job: Job = &|| work(&tasks);
    let is_large = count > 1 && multiplications >= MIN_PARALLEL_WORK;
    let Some(workers) = is_large.then(|| WORKERS.try_lock().ok()).flatten() else { return job() };
    JOB.store((&raw const job).cast_mut().cast(), SeqCst);
    JOBS_POSTED.fetch_add(1, SeqCst);
    workers.iter().for_each(Thread::unpark);
    job();
    JOB.store(std::ptr::null_mut(), SeqCst);
    while ACTIVE_WORKERS.load(SeqCst) > 0 {
        thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whoever_posts() {
        let post = || {
            for count in 0..200 {
                let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                parallel_for(count, usize::MAX, |tasks| {
                    for task in tasks {
                        runs[task].fetch_add(1, Relaxed);
                    }
                });
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| drop([scope.spawn(post), scope.spawn(post)]));
    }
}
