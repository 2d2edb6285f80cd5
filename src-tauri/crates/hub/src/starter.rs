//! The models that are offered to someone who has none.

use perch_ledger::GIB;
use serde::Serialize;

const SHOWN: usize = 4;

/// The working set in GB that each runs well in, its repository, and its size in MB. Within a
/// working set, the first is the one to start with. A CPU has no working set.
const STARTERS: [(u64, &str, u64, &str); 8] = [
    (
        10,
        "mlx-community/Qwen3-VL-4B-Instruct-4bit",
        3100,
        "Reads photos, screenshots and documents.",
    ),
    (
        24,
        "mlx-community/Qwen3-30B-A3B-4bit",
        17200,
        "Reasons, writes and codes, fast for its size.",
    ),
    (
        16,
        "mlx-community/Qwen3-VL-8B-Instruct-4bit",
        5800,
        "Reads fine print and charts more closely.",
    ),
    (10, "mlx-community/Qwen3-8B-4bit", 4600, "Reasons and calls tools. Text only."),
    (
        4,
        "mlx-community/Qwen3-VL-2B-Instruct-4bit",
        1800,
        "Reads photos and screenshots, in little memory.",
    ),
    (4, "mlx-community/Qwen3-1.7B-4bit", 980, "A quick assistant for text."),
    (
        0,
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        518,
        "Describes images and reads short text, even on a CPU.",
    ),
    (0, "HuggingFaceTB/SmolLM2-135M-Instruct", 272, "The smallest that chats. Text only."),
];

const SPEECH_STARTERS: [(u64, &str, u64, &str); 2] = [
    (10, "mlx-community/whisper-large-v3-turbo", 1610, "Transcribes speech in 100 languages."),
    (0, "openai/whisper-base", 295, "Transcribes clear speech, even on a CPU."),
];

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct Starter {
    pub repo: String,
    pub name: String,
    /// Roughly.
    pub size_bytes: u64,
    pub summary: String,
}

fn starter((_, repo, megabytes, summary): (u64, &str, u64, &str)) -> Starter {
    Starter {
        repo: repo.into(),
        name: repo.rsplit('/').next().unwrap_or(repo).into(),
        size_bytes: megabytes * 1_000_000,
        summary: summary.into(),
    }
}

/// A few that run well in this working set. The first is a small vision model.
pub fn starters(working_set: u64) -> Vec<Starter> {
    let suited = STARTERS.into_iter().filter(|(least, ..)| *least <= working_set / GIB);
    suited.take(SHOWN).map(starter).collect()
}

/// The speech model to offer in this working set.
pub fn speech_starter(working_set: u64) -> Starter {
    let [large, small] = SPEECH_STARTERS;
    starter(if large.0 <= working_set / GIB { large } else { small })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_machine_is_offered_a_vision_model_and_none_that_fills_it(working_set in GIB..200 * GIB) {
            let starters = starters(working_set);
            prop_assert!(starters[0].name.contains("VL"));
            prop_assert!(starters.iter().all(|starter| starter.size_bytes < working_set / 4 * 3));
        }
    }
}
