//! The model that is offered to someone who has none.

use perch_ledger::GIB;
use serde::Serialize;

use crate::Pool;

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Starter {
    pub repo: String,
    pub name: String,
    /// Roughly.
    pub size_bytes: u64,
    pub summary: String,
}

impl Pool {
    /// The best small vision model that runs well here. On a CPU, that is the smallest.
    pub fn starter(&self) -> Starter {
        let working_set = self.memory_readings().borrow().working_set_bytes.unwrap_or(0);
        let (repo, megabytes, summary) = match working_set / GIB {
            10.. => (
                "mlx-community/Qwen3-VL-4B-Instruct-4bit",
                3100,
                "Reads photos, screenshots and documents.",
            ),
            4.. => (
                "mlx-community/Qwen3-VL-2B-Instruct-4bit",
                1800,
                "Reads photos and screenshots, in little memory.",
            ),
            _ => (
                "HuggingFaceTB/SmolVLM-256M-Instruct",
                518,
                "Describes images and reads short text, even on a CPU.",
            ),
        };
        let name = repo.rsplit('/').next().unwrap_or(repo);
        Starter {
            repo: repo.into(),
            name: name.into(),
            size_bytes: megabytes * 1_000_000,
            summary: summary.into(),
        }
    }
}
