//! Benchmarks and the doctor. They use a model as it is loaded, and ask the pool to unload no
//! other model for them.

mod accuracy;
mod doctor;
mod pictures;
mod report;
mod speed;
mod target;

use perch_pool::{Code, Pool, Result};
use serde::{Deserialize, Serialize};

pub use accuracy::{AccuracyOptions, MAX_FILE_BYTES, QuestionFile};
pub use doctor::self_check_if_asked;
pub use report::{Outcome, Report};
pub use speed::SpeedOptions;

#[derive(Debug, Clone, Serialize, Deserialize, specta::Type)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Benchmark {
    Speed(SpeedOptions),
    Accuracy(AccuracyOptions),
    Doctor,
}

#[derive(Debug, Clone, Serialize, Deserialize, specta::Type)]
pub struct Progress {
    pub step: String,
    pub done: usize,
    pub total: usize,
}

#[derive(Clone, Copy)]
struct Reporter<'a>(&'a (dyn Fn(Progress) + Sync));

impl Reporter<'_> {
    fn step(self, step: &str, done: usize, total: usize) {
        self.0(Progress { step: step.into(), done, total });
    }
}

/// Loads the model if it is off and fits beside the others. Dropping the future cancels it.
pub async fn run(
    pool: &Pool,
    model: &str,
    benchmark: Benchmark,
    on_progress: &(dyn Fn(Progress) + Sync),
) -> Result<Outcome> {
    let (target, reporter) = (target::Target::find(pool, model).await?, Reporter(on_progress));
    let report = match benchmark {
        Benchmark::Speed(options) => speed::run(&target, options, reporter).await?,
        Benchmark::Accuracy(options) => accuracy::run(&target, options, reporter).await?,
        Benchmark::Doctor => doctor::run(&target, reporter).await,
    };
    Ok(Outcome::new(target.name, report))
}

fn within(name: &str, value: Option<u32>, most: u32) -> Result<Option<usize>> {
    match value {
        Some(value) if !(1..=most).contains(&value) => Err(Code::InvalidRequest
            .because(format!("`{name}` must be from 1 to {most}, and is {value}."))),
        value => Ok(value.map(|value| value as usize)),
    }
}
