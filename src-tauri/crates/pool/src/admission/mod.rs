//! The one way to memory and to a loaded model: take a place in the queue, and wait to be let in.

mod attempt;
mod policy;
mod refusal;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use perch_cache::Claim;
use perch_engine::{RequestEstimate, Weights};
use perch_ledger::{Bytes, Reservation};
use perch_prompt::Prompter;

pub(crate) use policy::{Resident, Scene, Verdict, Waiter};

use crate::catalog::Model;
use crate::part::Part;
use crate::state::State;
use crate::{Code, Failure, Pool, Result};

/// Requests that may wait, beside those that run.
const MAX_WAITING: usize = 64;
/// Other programs free memory without telling anyone.
const POLL: Duration = Duration::from_millis(200);

/// How long a request waits for other programs to give memory back, before it is judged anyway.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct Place {
    since: Instant,
    pool: Pool,
    model: String,
    arrived: u64,
    /// It is refused before any model is unloaded for it.
    spares_models: bool,
}

pub(crate) struct Demand {
    pub model: Arc<Model>,
    pub prompter: Arc<Prompter>,
    pub drafter: Option<Arc<perch_models::DraftBlueprint>>,
    pub purpose: Purpose,
}

pub(crate) enum Purpose {
    Load,
    /// Adds the tower to a model that is still set to be an LLM.
    Attach,
    /// Embedding or reranking, which takes this many bytes.
    Reading(u64),
    /// `pixel_bytes` are held beside the engine's own, and only for a request with images.
    Request {
        estimate: RequestEstimate,
        pixel_bytes: u64,
        /// The prompt, by which a finished state is found for it.
        tokens: Vec<u32>,
    },
}

/// Keeps a model in memory while a request runs on it.
pub(crate) struct Lease {
    pool: Pool,
    model: String,
    since: u64,
    spares_models: bool,
    pub text: Weights,
    pub tower: Option<Weights>,
    pub drafter: Option<Weights>,
    /// A finished state, which stands in for a part of the request's reservation.
    pub claim: Option<Claim>,
    _parts: Vec<Arc<Part>>,
}

/// What to do after one attempt at getting in.
enum Next<T> {
    Enter(T),
    ShedCaches(u64),
    /// Models were evicted, and the engine has yet to free them.
    CatchUp,
    Wait,
}

impl Pool {
    /// Memory for a short piece of work that needs no model. `what` starts a sentence.
    pub async fn reserve(&self, bytes: u64, what: &str) -> Result<Reservation> {
        self.queue_up("", false)?.scratch(bytes, what).await
    }

    /// `model` is empty for work that needs none.
    pub(crate) fn queue_up(&self, model: &str, is_request: bool) -> Result<Place> {
        let mut state = self.state();
        if state.queue.len() >= MAX_WAITING + self.max_running().saturating_sub(state.running()) {
            return Err(Code::Overloaded.because(format!(
                "{MAX_WAITING} requests are waiting already, which is the limit. Try again shortly."
            )));
        }
        let arrived = state.tick();
        state.queue.push(Waiter {
            model: model.to_owned(),
            arrived,
            is_request,
            is_blocked: false,
        });
        Ok(Place {
            since: Instant::now(),
            pool: self.clone(),
            model: model.to_owned(),
            arrived,
            spares_models: false,
        })
    }

    pub(crate) fn with_scene<T>(&self, state: &State, look: impl FnOnce(&Scene) -> T) -> T {
        self.with_pinned_scene(state, false, look)
    }

    fn with_pinned_scene<T>(
        &self,
        state: &State,
        pins_all: bool,
        look: impl FnOnce(&Scene) -> T,
    ) -> T {
        let settings = self.0.settings.get();
        let residents = state.slots.iter().filter_map(|(id, slot)| {
            let residence = slot.residence.as_ref()?;
            Some(Resident {
                model: id.clone(),
                bytes: residence.bytes(),
                is_pinned: slot.is_on() && (pins_all || settings.model(id).is_pinned == Some(true)),
                is_in_use: residence.is_busy(),
                ready_at: residence.ready_at,
                last_used: residence.last_used,
            })
        });
        let (ledger, residents) = (&self.0.ledger, residents.collect::<Vec<_>>());
        let room = policy::Room {
            capacity: ledger.capacity(),
            quiet_capacity: ledger.capacity() + self.0.meter.passing_overhead(),
            reserved: ledger.reserved(),
            cached: self.sheddable_bytes(),
        };
        look(&Scene { queue: &state.queue, residents: &residents, room })
    }

    /// Says whether `choose` found any to evict.
    pub(crate) fn evict_idle(
        &self,
        state: &mut State,
        choose: impl FnOnce(&Scene) -> Option<Vec<String>>,
        why: &str,
    ) -> bool {
        let victims = self.with_scene(state, choose).unwrap_or_default();
        victims.iter().for_each(|id| self.evict(state, id, why));
        !victims.is_empty()
    }

    /// `why` completes "Unloaded the model …".
    pub(crate) fn evict(&self, state: &mut State, id: &str, why: &str) {
        if let Some(text) = self.put_away(state, id, why) {
            self.alert("A model was unloaded", text);
        }
    }

    /// An eviction that the user expects, and is not alerted to. Gives what was recorded.
    pub(crate) fn put_away(&self, state: &mut State, id: &str, why: &str) -> Option<String> {
        let residence = state.slots.get_mut(id)?.residence.take()?;
        let text = format!("Unloaded {id} ({}) {why}.", Bytes(residence.bytes()));
        self.0.decisions.record(text.clone());
        Some(text)
    }
}

impl Place {
    pub fn sparing(mut self, spares_models: bool) -> Self {
        self.spares_models = spares_models;
        self
    }

    fn with_scene<T>(&self, state: &State, look: impl FnOnce(&Scene) -> T) -> T {
        self.pool.with_pinned_scene(state, self.spares_models, look)
    }

    /// Says why a refusal came sooner than it would for other work.
    fn excuse(&self, mut refusal: Failure) -> Failure {
        if self.spares_models {
            refusal.message += " A benchmark unloads no model to make room; unload one yourself.";
        }
        refusal
    }

    /// Memory for a short piece of work, such as tokenizing. `what` starts a sentence.
    pub async fn scratch(&self, bytes: u64, what: &str) -> Result<Reservation> {
        self.wait(|state| {
            let verdict =
                self.with_scene(state, |scene| scene.judge_out_of_turn(&self.waiter(), bytes));
            match verdict {
                Verdict::Refuse(most) => {
                    Err(self.excuse(self.pool.refuse_scratch(what, bytes, most)))
                }
                verdict => Ok(self.follow(state, verdict, bytes)),
            }
        })
        .await
    }

    /// Loads what is missing. A request gets a lease, and the memory that it asked for.
    pub async fn admit(self, demand: &Demand) -> Result<Option<(Lease, Reservation)>> {
        let mut awaited = Vec::new();
        self.wait(|state| self.attempt(state, demand, &mut awaited)).await
    }

    async fn wait<T>(&self, mut attempt: impl FnMut(&mut State) -> Result<Next<T>>) -> Result<T> {
        let mut changes = self.pool.changes();
        loop {
            changes.mark_unchanged();
            let reading = self.pool.read_memory();
            let is_paused = self.pool.0.meter.is_paused.load(Ordering::Relaxed)
                && reading.process_bytes > reading.ceiling_bytes
                && self.since.elapsed() < LONGEST_PAUSE;
            let next = if is_paused { Next::Wait } else { attempt(&mut self.pool.state())? };
            match next {
                Next::Enter(grant) => return Ok(grant),
                Next::ShedCaches(bytes) => self.pool.shed_caches(bytes, "to make room").await,
                Next::CatchUp => self.pool.0.engine.catch_up().await,
                Next::Wait => drop(tokio::time::timeout(POLL, changes.changed()).await),
            }
        }
    }

    fn waiter(&self) -> Waiter {
        Waiter {
            model: self.model.clone(),
            arrived: self.arrived,
            is_request: false,
            is_blocked: false,
        }
    }

    /// Carries out a verdict other than a refusal, and reserves `bytes` if it says to go.
    fn follow(&self, state: &mut State, verdict: Verdict, bytes: u64) -> Next<Reservation> {
        for waiter in state.queue.iter_mut().filter(|waiter| waiter.arrived == self.arrived) {
            waiter.is_blocked = !matches!(verdict, Verdict::Go | Verdict::WaitForTurn);
        }
        match verdict {
            // The engine may have taken the room since the verdict.
            Verdict::Go => self.pool.0.ledger.reserve(bytes).map_or(Next::Wait, Next::Enter),
            Verdict::ShedCaches(bytes) => Next::ShedCaches(bytes),
            Verdict::Evict(victims) => {
                let whom = if self.model.is_empty() { "a request" } else { &self.model };
                for victim in victims {
                    self.pool.evict(state, &victim, &format!("to make room for {whom}"));
                }
                Next::CatchUp
            }
            Verdict::WaitForTurn | Verdict::WaitForMemory | Verdict::Refuse(_) => Next::Wait,
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = self.pool.state();
        state.queue.retain(|waiter| waiter.arrived != self.arrived);
        state.see_off();
        drop(state);
        self.pool.remember();
        self.pool.changed();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.pool.state();
        state.sparing -= usize::from(self.spares_models);
        let residence = state.slots.get_mut(&self.model).and_then(|slot| slot.residence.as_mut());
        if let Some(residence) = residence.filter(|residence| residence.since == self.since) {
            residence.users -= 1;
            residence.last_used = Instant::now();
        }
        state.see_off();
        drop(state);
        self.pool.remember();
        self.pool.changed();
    }
}
