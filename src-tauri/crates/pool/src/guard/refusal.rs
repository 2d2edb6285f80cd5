//! What an ask is for, and how its refusal is put to the user.

use perch_engine::RequestEstimate;
use perch_ledger::Bytes;
use perch_residency::{Component, DEADLINE, MAX_WAITING, Need, Part, Refusal, Shortage, State};

use super::{Guard, Waiter};
use crate::error::{Code, Failure};
use crate::sharing::is_loan;

/// The process's own footprint moves by a few megabytes from one request to the next. An advised
/// length leaves this much free, so that it still fits when it is tried.
const FOOTPRINT_DRIFT: u64 = 6 << 20;

pub(crate) enum Purpose {
    /// A request's body or image files.
    Input(u64),
    /// With words for the work that start a sentence.
    Scratch(u64, &'static str),
    Prepare,
    Load,
    /// Embedding or reranking.
    Embed(u64),
    /// One window of a recording.
    Transcribe(u64),
    /// `host_bytes`, for pixels and a grammar, are held beside the engine's own. See [`Need::Run`] for `credit`.
    Chat {
        estimate: Box<RequestEstimate>,
        host_bytes: u64,
        has_images: bool,
        credit: u64,
    },
}

impl Purpose {
    pub(super) fn need(&self) -> Need {
        match *self {
            Self::Input(bytes) => Need::Input(bytes),
            Self::Scratch(bytes, _) => Need::Scratch(bytes),
            Self::Prepare => Need::Prepare,
            Self::Load => Need::Load,
            Self::Embed(bytes) | Self::Transcribe(bytes) => Need::Run { bytes, credit: 0 },
            Self::Chat { ref estimate, host_bytes, credit, .. } => {
                Need::Run { bytes: estimate.admission() + host_bytes, credit }
            }
        }
    }

    /// What the work is, and how to make it fit in `free` bytes.
    fn advice(&self, free: u64) -> (&'static str, String) {
        let Self::Chat { estimate, host_bytes, has_images, .. } = self else {
            return match self {
                Self::Scratch(_, what) => (what, "Send less at once, or free some memory.".into()),
                Self::Input(_) => {
                    ("Reading the request", "Send less at once, or free some memory.".into())
                }
                Self::Transcribe(_) => ("Transcribing", "Use a smaller speech model.".into()),
                _ => ("The request", "Send shorter inputs.".into()),
            };
        };
        let free = free.saturating_sub(*host_bytes);
        let spare = FOOTPRINT_DRIFT.min(free / 4);
        let mut advice = match estimate.max_prompt_tokens(free - spare) {
            Some(tokens) => format!(
                "It fits with {} tokens; this prompt has {}.",
                grouped(tokens),
                grouped(estimate.prompt_tokens())
            ),
            None if *has_images => {
                "Send fewer or smaller images, or lower `max_image_side`.".into()
            }
            None => "Use a smaller model.".into(),
        };
        if let Some(bits) = estimate.kv_bits_within(free) {
            advice += &format!(
                " All of it fits with a quantized KV cache: set the model's `kv_bits` to {}.",
                bits as u8
            );
        }
        ("The request", advice)
    }
}

impl Guard {
    pub(super) fn explain(&self, state: &State, waiter: &Waiter, refusal: Refusal) -> Failure {
        let id = waiter.parts.id();
        let retry = |cause: String| Code::Overloaded.because(format!("{cause} Try again shortly."));
        match refusal {
            Refusal::TooLarge(shortage) => {
                self.explain_shortage(state, waiter, &shortage, Code::PrefillMemoryExceeded)
            }
            Refusal::Crowded(shortage) => {
                self.explain_shortage(state, waiter, &shortage, Code::Overloaded)
            }
            Refusal::Stuck => retry("Other requests hold the memory that this one needs.".into()),
            Refusal::QueueFull => {
                retry(format!("{MAX_WAITING} requests are waiting already, which is the limit."))
            }
            Refusal::TimedOut => retry(format!(
                "The request waited for {} s, which is the limit.",
                DEADLINE.as_secs()
            )),
            Refusal::Outdated => retry(format!(
                "{id} had to be loaded again while the request waited: its files, its settings or its peers changed, or the engine restarted."
            )),
            Refusal::TurnedOff if matches!(waiter.purpose, Purpose::Load) => {
                Code::Cancelled.because(format!("{id} was turned off while it loaded."))
            }
            Refusal::TurnedOff => Code::Cancelled.because(format!("{id} was unloaded meanwhile.")),
            Refusal::LoadFailed(_) => {
                waiter.failure.clone().unwrap_or_else(|| retry(format!("{id} did not load.")))
            }
        }
    }

    /// `code` is for work that does not fit beside its model.
    fn explain_shortage(
        &self,
        state: &State,
        waiter: &Waiter,
        shortage: &Shortage,
        code: Code,
    ) -> Failure {
        let (Shortage { missing, work, most, ceiling }, id) = (shortage, waiter.parts.id());
        let has = |component| missing.iter().any(|part| part.component == component);
        let peak_without = |component| {
            let rest = missing.iter().filter(|part| part.component != component);
            rest.map(|part| part.peak).sum::<u64>()
        };
        let fits_without = |component| peak_without(component) <= *most;
        let fits_if_streamed = || {
            let streamed =
                waiter.parts.model.as_ref().and_then(|model| model.with_experts_on_disk());
            streamed.is_some_and(|(_, own)| {
                own.text_estimate.peak + peak_without(Component::Text) <= *most
            })
        };
        let (code, what, needed, free, mut advice) = if Part::peak_of(missing) <= *most {
            let free = most - Part::resident_of(missing);
            let (what, advice) = waiter.purpose.advice(free);
            (code, what.to_owned(), *work, free, advice)
        } else {
            let what = match () {
                _ if has(Component::Text) => id.to_owned(),
                _ if has(Component::Tokenizer) => format!("The tokenizer of {id}"),
                _ if has(Component::Tower) => format!("The vision tower of {id}"),
                _ => format!("The drafter of {id}"),
            };
            let advice = match () {
                _ if fits_without(Component::Drafter) => "It fits without its drafter.",
                _ if fits_without(Component::Tower) => {
                    "It fits as an LLM, without its vision tower."
                }
                _ if fits_if_streamed() => {
                    "It fits with its experts read from disk, which is slower: set the model's `stream_experts` to true."
                }
                _ => "Use a smaller model, or a conversion with fewer bits.",
            };
            (Code::InsufficientMemory, what, Part::peak_of(missing), *most, advice.to_owned())
        };
        for (key, bytes) in state.pinned() {
            let (pinned, bytes) = (self.id_of(key), Bytes(bytes));
            advice += &match pinned == id {
                _ if is_loan(key) => format!(" {bytes} is lent to another Mac."),
                true => format!(" {id} is pinned, and holds {bytes}."),
                false => format!(" Unpinning {pinned} would free {bytes}."),
            };
        }
        if waiter.spares_models
            && !matches!(waiter.purpose, Purpose::Input(_) | Purpose::Scratch(..))
        {
            advice += " A benchmark unloads no model to make room; unload one yourself.";
        }
        let message = format!(
            "{what} needs {} of memory, and at most {} is free under {} ({}). {}",
            Bytes(needed),
            Bytes(free),
            ceiling.source,
            Bytes(ceiling.bytes),
            self.pin_warning(state).unwrap_or(advice)
        );
        self.notifier.record(format!("Refused: {message}"));
        Failure { code, message, bytes: Some((needed, free)) }
    }

    /// If the pinned models leave no memory for any request.
    pub fn pin_warning(&self, state: &State) -> Option<String> {
        let (capacity, pinned) = (state.capacity(), state.pinned());
        let (room, held) =
            (capacity.idle_under(capacity.fixed), pinned.iter().map(|own| own.1).sum());
        let ids: Vec<String> = pinned.iter().map(|(key, _)| self.id_of(key)).collect();
        (held > room).then(|| format!(
            "Pinned models hold {}, and {} leaves {} for models. Unpin {}, or allow more memory.",
            Bytes(held),
            capacity.fixed.source,
            Bytes(room),
            ids.join(" or ")
        ))
    }
}

/// As in "41,000".
fn grouped(number: usize) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}
