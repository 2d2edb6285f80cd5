//! What a benchmark found, as data and as text to paste.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use specta::Type;

#[derive(Debug, Clone, Serialize, Deserialize, Type)]
pub struct Outcome {
    pub model: String,
    pub report: Report,
    pub text: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, Type)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Report {
    Speed {
        measures: Vec<Measure>,
    },
    Accuracy {
        source: String,
        overall: Score,
        categories: Vec<Score>,
        answers: Vec<Graded>,
        notes: Vec<String>,
    },
    Doctor {
        system: Vec<String>,
        checks: Vec<Check>,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize, Type)]
pub struct Measure {
    pub name: String,
    pub value: f64,
    pub unit: String,
    pub detail: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, Type)]
pub struct Score {
    pub name: String,
    pub correct: usize,
    pub total: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize, Type)]
pub struct Graded {
    pub category: String,
    pub prompt: String,
    pub expected: String,
    pub reply: String,
    pub is_correct: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Type)]
#[serde(rename_all = "lowercase")]
pub enum CheckStatus {
    Pass,
    Fail,
    Skip,
}

#[derive(Debug, Clone, Serialize, Deserialize, Type)]
pub struct Check {
    pub name: String,
    pub status: CheckStatus,
    pub detail: String,
}

impl Outcome {
    pub(crate) fn new(model: String, report: Report) -> Self {
        let title = match report {
            Report::Speed { .. } => "Speed of",
            Report::Accuracy { .. } => "Accuracy of",
            Report::Doctor { .. } => "Perch doctor, with",
        };
        Self { text: format!("{title} {model}\n{report}"), model, report }
    }
}

impl Report {
    /// False only if one of the doctor's checks failed.
    pub fn is_healthy(&self) -> bool {
        let Self::Doctor { checks, .. } = self else { return true };
        checks.iter().all(|check| check.status != CheckStatus::Fail)
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Speed { measures } => {
                measures.iter().try_for_each(|Measure { name, value, unit, detail }| {
                    write!(out, "\n{name:17}{value:>9.1} {unit:9} {detail}")
                })
            }
            Self::Accuracy { source, overall, categories, notes, .. } => {
                writeln!(out, "{source}")?;
                let scores = || categories.iter().filter(|_| categories.len() > 1).chain([overall]);
                let width = scores().map(|score| score.name.chars().count()).max().unwrap_or(0);
                for Score { name, correct, total } in scores() {
                    let (share, percent) =
                        (format!("{correct}/{total}"), 100.0 * *correct as f64 / *total as f64);
                    write!(out, "\n{name:width$}  {share:>9}  {percent:5.1}%")?;
                }
                notes.iter().try_for_each(|note| write!(out, "\nNote: {note}"))
            }
            Self::Doctor { system, checks } => {
                system.iter().try_for_each(|line| writeln!(out, "{line}"))?;
                for Check { name, status, detail } in checks {
                    write!(out, "\n{}  {name}: {detail}", format!("{status:?}").to_uppercase())?;
                }
                match checks.iter().filter(|check| check.status == CheckStatus::Fail).count() {
                    0 => write!(out, "\n\nAll checks passed."),
                    failed => write!(out, "\n\n{failed} of {} checks failed.", checks.len()),
                }
            }
        }
    }
}
