//! The one way to memory and to a loaded model: ask with a ticket, and wait for a hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use perch_engine::{Error as EngineError, Weights};
use perch_ledger::Reservation;
use perch_prompt::{Prompter, SpeechTokenizer};
use perch_residency::{Ask, Component, Event, Part};
use tokio::sync::oneshot;

use super::parts::{Contents, Parts};
use super::refusal::Purpose;
use super::{Guard, Waiter};
use crate::error::Result;

fn next_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A request's place in the queue, from its body to its last token. Clones share it.
#[derive(Debug, Clone)]
pub struct Ticket {
    number: u64,
    spares_models: bool,
    /// The memory of its body and image files, which is freed with the last clone.
    inputs: Arc<Mutex<Vec<Hold>>>,
}

impl Default for Ticket {
    fn default() -> Self {
        Self { number: next_number(), spares_models: false, inputs: Arc::default() }
    }
}

impl Ticket {
    /// For benchmarks: it is refused rather than have any model loaded or unloaded for it.
    pub fn sparing(self) -> Self {
        Self { spares_models: true, ..self }
    }

    /// Keeps `bytes` of an input for the rest of the request.
    pub fn keep(&self, mut input: Hold, bytes: u64) {
        if bytes < input.reservation.bytes() {
            input.reservation.shrink_to(bytes);
            input.entry.guard.report(Event::Shrunk { ask: input.entry.id, bytes });
        }
        self.inputs.lock().push(input);
    }
}

/// Memory that was granted, and the parts of a model that stay loaded while this is held.
pub struct Hold {
    pub(crate) reservation: Reservation,
    contents: Vec<(Part, Contents)>,
    // Last, so that the state machine hears of the release once the memory is back.
    entry: Entry,
}

impl std::fmt::Debug for Hold {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.reservation.fmt(formatter)
    }
}

impl Hold {
    pub(crate) fn prompter(&self) -> Result<Arc<Prompter>> {
        match self.find(Component::Tokenizer) {
            Some(Contents::Tokenizer(prompter)) => Ok(prompter.clone()),
            _ => Err(EngineError::Stopped.into()),
        }
    }

    pub(crate) fn speech_tokenizer(&self) -> Result<Arc<SpeechTokenizer>> {
        match self.find(Component::Tokenizer) {
            Some(Contents::SpeechTokenizer(tokenizer)) => Ok(tokenizer.clone()),
            _ => Err(EngineError::Stopped.into()),
        }
    }

    pub(crate) fn weights(&self, component: Component) -> Option<Weights> {
        match self.find(component)? {
            Contents::Weights(weights) => Some(weights.clone()),
            Contents::Tokenizer(_) | Contents::SpeechTokenizer(_) => None,
        }
    }

    fn find(&self, component: Component) -> Option<&Contents> {
        self.contents.iter().find(|(part, _)| part.component == component).map(|own| &own.1)
    }
}

/// An ask in the state machine. Dropping it releases the ask, whether it waits or was granted.
struct Entry {
    guard: Arc<Guard>,
    id: u64,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.guard.core().waiters.remove(&self.id);
        self.guard.report(Event::Released(self.id));
    }
}

impl Guard {
    /// Joins the queue at once. Dropping the future leaves it.
    pub fn ask(
        self: &Arc<Self>,
        ticket: &Ticket,
        parts: Parts,
        purpose: Purpose,
    ) -> impl Future<Output = Result<Hold>> + use<> {
        let (id, spares_models, (reply, answer)) =
            (next_number(), ticket.spares_models, oneshot::channel());
        let ask = Ask {
            id,
            ticket: ticket.number,
            model: parts.key().to_owned(),
            need: purpose.need(),
            parts: parts.list(),
            spares_models,
        };
        self.core()
            .waiters
            .insert(id, Waiter { purpose, parts, spares_models, failure: None, reply });
        self.report(Event::Asked(ask));
        let entry = Entry { guard: self.clone(), id };
        async move {
            let (reservation, contents) = answer.await.map_err(|_| EngineError::Stopped)??;
            Ok(Hold { reservation, contents, entry })
        }
    }
}
