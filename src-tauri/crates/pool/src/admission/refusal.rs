//! Says why something can never fit, and what would help.

use perch_ledger::Bytes;

use super::attempt::Missing;
use super::{Demand, Purpose};
use crate::state::State;
use crate::{Code, Failure, Pool};

impl Pool {
    /// `most` is what could be free beside the parts of the model that are loaded already.
    pub(super) fn refuse(
        &self,
        state: &State,
        demand: &Demand,
        missing: Missing,
        most: u64,
    ) -> Failure {
        let id = &demand.model.id;
        let mut advice = Vec::new();
        let (code, what, needed, free) = match &demand.purpose {
            Purpose::Request { estimate, pixel_bytes, .. } if missing.peak() <= most => {
                let free = most - missing.resident();
                advice.push(match estimate.most_tokens(free.saturating_sub(*pixel_bytes)) {
                    Some(tokens) => format!(
                        "It fits with {} tokens; this prompt has {}.",
                        grouped(tokens),
                        grouped(estimate.prompt_tokens())
                    ),
                    None if *pixel_bytes > 0 => {
                        "Send fewer or smaller images, or lower `max_image_side`.".into()
                    }
                    None => "Use a smaller model.".into(),
                });
                (
                    Code::PrefillMemoryExceeded,
                    "The request".to_owned(),
                    demand.purpose.work_bytes(),
                    free,
                )
            }
            Purpose::Reading(bytes) if missing.peak() <= most => {
                advice.push("Send shorter inputs.".into());
                (
                    Code::PrefillMemoryExceeded,
                    "The request".to_owned(),
                    *bytes,
                    most - missing.resident(),
                )
            }
            _ => {
                if missing.drafter.is_some()
                    && (Missing { drafter: None, ..missing }).peak() <= most
                {
                    advice.push("It fits without its drafter.".into());
                } else if missing.tower.is_some()
                    && (Missing { tower: None, ..missing }).peak() <= most
                {
                    advice.push("It fits as an LLM, without its vision tower.".into());
                } else {
                    advice.push("Use a smaller model, or a conversion with fewer bits.".into());
                }
                let what = match (missing.text, missing.tower) {
                    (Some(_), _) => id.clone(),
                    (_, Some(_)) => format!("The vision tower of {id}"),
                    _ => format!("The drafter of {id}"),
                };
                (Code::InsufficientMemory, what, missing.peak(), most)
            }
        };
        self.with_scene(state, |scene| {
            let pinned = scene
                .residents
                .iter()
                .filter(|resident| resident.is_pinned && resident.model != *id);
            advice.extend(pinned.map(|resident| {
                format!("Unpinning {} would free {}.", resident.model, Bytes(resident.bytes))
            }));
        });
        self.refusal(code, &what, (needed, free), &advice.join(" "))
    }

    pub(super) fn refuse_scratch(&self, what: &str, needed: u64, free: u64) -> Failure {
        self.refusal(
            Code::PrefillMemoryExceeded,
            what,
            (needed, free),
            "Send less at once, or free some memory.",
        )
    }

    fn refusal(&self, code: Code, what: &str, (needed, free): (u64, u64), advice: &str) -> Failure {
        let ceiling = self.0.ledger.ceiling();
        let message = format!(
            "{what} needs {} of memory, and at most {} is free under {} ({}). {advice}",
            Bytes(needed),
            Bytes(free),
            ceiling.source,
            Bytes(ceiling.bytes)
        );
        self.0.decisions.record(format!("Refused: {message}"));
        Failure { code, message, bytes: Some((needed, free)) }
    }
}

/// As in "41,000".
fn grouped(number: usize) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}
