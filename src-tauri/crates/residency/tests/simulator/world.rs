//! Stands where the pool does: plays requests through `step`, and checks each action against the truth.

use std::collections::BTreeMap;
use std::time::Duration;

use perch_residency::*;

use crate::mac::{HEADROOM, MB, Mac};

const TICK: Duration = Duration::from_millis(250);
const LAG: Duration = Duration::from_millis(2500);

pub fn model(version: u64, text: u64, tower: u64) -> ModelConfig {
    let part = |component, peak, resident| Part { component, version, peak, resident };
    let mut parts =
        vec![part(Component::Tokenizer, 280 * MB, 0), part(Component::Text, text, text)];
    parts.extend((tower > 0).then(|| part(Component::Tower, tower + tower / 8, tower)));
    ModelConfig { parts, ..ModelConfig::default() }
}

#[derive(Debug, Clone)]
pub struct Request {
    pub model: String,
    /// What it has yet to ask for, with how long it then works.
    pub needs: Vec<(Need, Duration)>,
    pub hangs_up_at: Option<Duration>,
    /// `None` while an ask waits.
    pub next_at: Option<Duration>,
    pub refusal: Option<Refusal>,
    pub is_over: bool,
}

impl Request {
    pub fn new(model: &str, at: Duration, needs: Vec<(Need, Duration)>) -> Self {
        Self {
            model: model.into(),
            needs,
            hangs_up_at: None,
            next_at: Some(at),
            refusal: None,
            is_over: false,
        }
    }
}

#[derive(Debug, Clone)]
pub enum Change {
    TurnOff(String),
    NewFiles(String),
    FailALoad,
    /// The running replies cannot grow by this much.
    Stall(u64),
}

struct Held {
    ask: Ask,
    /// `None` while it waits.
    bytes: Option<u64>,
    has_evicted: bool,
}

pub struct World {
    pub state: State,
    pub mac: Mac,
    pub models: BTreeMap<String, ModelConfig>,
    pub requests: Vec<Request>,
    pub changes: Vec<(Duration, Change)>,
    pub log: Vec<(Duration, Action)>,
    pub load_time: Duration,
    now: Duration,
    last_id: u64,
    asks: BTreeMap<u64, Held>,
    /// With when the load began, until it ends.
    parts: BTreeMap<Part, Option<Duration>>,
    /// When each reclaim ends, and the weights and cache entries that it then frees.
    reclaims: Vec<(Duration, u64, u64)>,
    cached: u64,
    fails_a_load: bool,
    has_stalled: bool,
    turned_off: Vec<String>,
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let (mac, now) = (&self.mac, self.now);
            eprintln!(
                "{:?}, lags {:?}, room {}, at {now:?}",
                mac.pressure,
                mac.lags,
                mac.usual_room()
            );
            self.log.iter().for_each(|(time, action)| eprintln!("{time:?} {action:?}"));
        }
    }
}

impl World {
    pub fn new(mac: Mac, models: BTreeMap<String, ModelConfig>, requests: Vec<Request>) -> Self {
        let (state, changes, log, now, asks, parts, reclaims) = Default::default();
        let load_time = Duration::from_secs(1);
        Self {
            state,
            mac,
            models,
            requests,
            changes,
            log,
            load_time,
            now,
            last_id: 0,
            asks,
            parts,
            reclaims,
            cached: 0,
            fails_a_load: false,
            has_stalled: false,
            turned_off: Vec::new(),
        }
    }

    pub fn count(&self, matches: impl Fn(&Action) -> bool) -> usize {
        self.log.iter().filter(|(_, action)| matches(action)).count()
    }

    /// Until every request has ended, and any pressure has passed.
    pub fn run(&mut self) {
        let calm_at =
            self.mac.pressure.map_or(Duration::ZERO, |own| own.start + own.length + 3 * LAG);
        self.dispatch(None);
        while self.requests.iter().any(|own| !own.is_over)
            || !self.state.is_idle()
            || self.now < calm_at
        {
            self.now += TICK;
            assert!(self.now < DEADLINE, "requests hang: {:?}", self.requests);
            self.finish_loads_and_reclaims();
            let due: Vec<_> = self.changes.extract_if(.., |own| own.0 <= self.now).collect();
            due.into_iter().for_each(|(_, change)| self.apply(change));
            (0..self.requests.len()).for_each(|index| self.advance(index));
            self.dispatch(None);
        }
        assert_eq!(self.reserved(), self.state.weight_bytes() + self.cached, "memory leaked");
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::TurnOff(model) => {
                self.turned_off.push(model.clone());
                self.dispatch(Some(Event::TurnedOff(model)));
            }
            Change::NewFiles(model) => {
                self.models
                    .get_mut(&model)
                    .unwrap()
                    .parts
                    .iter_mut()
                    .for_each(|part| part.version += 100);
            }
            Change::Stall(bytes) => {
                self.has_stalled = true;
                self.dispatch(Some(Event::ReplyStalled(bytes)));
                self.has_stalled = false;
            }
            Change::FailALoad => self.fails_a_load = true,
        }
    }

    fn finish_loads_and_reclaims(&mut self) {
        while let Some(part) = self
            .parts
            .iter()
            .find(|(_, since)| since.is_some_and(|own| own + self.load_time <= self.now))
            .map(|own| *own.0)
        {
            self.parts.insert(part, None);
            let fails = std::mem::take(&mut self.fails_a_load);
            self.dispatch(Some(if fails { Event::LoadFailed(part) } else { Event::Loaded(part) }));
        }
        while let Some(index) = self.reclaims.iter().position(|own| own.0 <= self.now) {
            self.cached -= self.reclaims.remove(index).2.min(self.cached);
            self.dispatch(Some(Event::Freed));
        }
    }

    fn advance(&mut self, index: usize) {
        let (request, ticket) = (&mut self.requests[index], index as u64 + 1);
        let has_left =
            request.refusal.is_some() || request.hangs_up_at.is_some_and(|at| at <= self.now);
        if request.is_over || !has_left && request.next_at.is_none_or(|at| at > self.now) {
            return;
        }
        let need = request.needs.first().map(|own| own.0).filter(|_| !has_left);
        (request.is_over, request.next_at) = (need.is_none(), None);
        // An input is kept to the end, and the tokenizer until the request asks to run.
        let is_kept = |own: Need| match own {
            Need::Input(_) => need.is_some(),
            Need::Prepare => matches!(need, Some(Need::Scratch(_))),
            _ => false,
        };
        let own =
            self.asks.values().filter(|held| held.ask.ticket == ticket && !is_kept(held.ask.need));
        let done: Vec<u64> = own.map(|held| held.ask.id).collect();
        if let Some(need) = need {
            let model = request.model.clone();
            let parts = match need {
                Need::Input(_) | Need::Scratch(_) => Vec::new(),
                Need::Prepare => self.models[&model].parts[..1].to_vec(),
                Need::Load | Need::Run { .. } => self.models[&model].parts.clone(),
            };
            self.last_id += 1;
            let ask = Ask { id: self.last_id, ticket, model, need, parts, spares_models: false };
            self.asks.insert(ask.id, Held { ask: ask.clone(), bytes: None, has_evicted: false });
            self.dispatch(Some(Event::Asked(ask)));
        }
        for id in done {
            // Half of what a reply held stays behind as its KV cache.
            if let Some(Held {
                ask: Ask { need: Need::Run { .. }, .. }, bytes: Some(bytes), ..
            }) = self.asks.remove(&id)
            {
                self.cached += bytes / 2;
            }
            self.dispatch(Some(Event::Released(id)));
        }
    }

    fn granted(&self, is_run: bool) -> u64 {
        let own =
            self.asks.values().filter(|held| matches!(held.ask.need, Need::Run { .. }) == is_run);
        own.filter_map(|held| held.bytes).sum()
    }

    fn freeing(&self) -> u64 {
        self.reclaims.iter().map(|own| own.1).sum()
    }

    fn reserved(&self) -> u64 {
        let weights =
            self.parts.iter().map(|(part, since)| since.map_or(part.resident, |_| part.peak));
        weights.sum::<u64>()
            + self.freeing()
            + self.granted(true)
            + self.granted(false)
            + self.cached
    }

    fn dispatch(&mut self, event: Option<Event>) {
        let mut actions = event.map(|event| step(&mut self.state, event)).unwrap_or_default();
        let limits = Limits { margin_percent: 8, limit: self.mac.limit };
        let config = Config { limits, max_running: 3, lag: LAG, models: self.models.clone() };
        step(&mut self.state, Event::Configured(config));
        let share = |since: Duration| (self.now - since).div_duration_f64(self.load_time).min(1.0);
        let weights = self
            .parts
            .iter()
            .map(|(part, since)| (part.resident as f64 * since.map_or(1.0, share)) as u64);
        let allocated = weights.sum::<u64>() + self.freeing() + self.granted(true) + self.cached;
        let system = self.mac.read(self.now, allocated + self.granted(false));
        let reading = Reading {
            now: self.now,
            system,
            allocated,
            headroom: HEADROOM,
            reserved: self.reserved(),
            cached: self.cached,
        };
        actions.extend(step(&mut self.state, Event::Read(reading)));
        for action in actions {
            self.carry_out(&action);
            assert!(
                action.reserves() == 0 || self.reserved() <= self.mac.usual_room(),
                "{action:?} passes the ceiling"
            );
            self.log.push((self.now, action));
        }
    }

    fn carry_out(&mut self, action: &Action) {
        match action {
            Action::Admit { ask, bytes } => {
                let held = self.asks.get_mut(ask).unwrap();
                assert!(
                    held.ask.parts.iter().all(|part| self.parts.get(part) == Some(&None)),
                    "admitted unloaded"
                );
                held.bytes = Some(*bytes);
                let request = &mut self.requests[held.ask.ticket as usize - 1];
                request.next_at = Some(self.now + request.needs.remove(0).1);
            }
            Action::Refuse { ask, refusal } => {
                let held = self.asks.remove(ask).unwrap();
                self.check_refusal(&held, refusal);
                self.requests[held.ask.ticket as usize - 1].refusal = Some(refusal.clone());
            }
            Action::Load { part, .. } => {
                assert!(self.parts.insert(*part, Some(self.now)).is_none(), "loaded twice")
            }
            Action::Unload { model, parts, cause } => {
                let mut in_use = self
                    .asks
                    .values()
                    .filter(|held| held.bytes.is_some())
                    .flat_map(|held| &held.ask.parts);
                assert!(!in_use.any(|part| parts.contains(part)), "{action:?} while in use");
                if let Cause::Room(ask) = cause {
                    self.asks.get_mut(ask).unwrap().has_evicted = true;
                }
                let is_chosen = !matches!(cause, Cause::Outdated | Cause::Unwanted);
                assert!(
                    !is_chosen || !self.models[model].is_pinned || self.turned_off.contains(model),
                    "{action:?} though pinned"
                );
                let bytes = parts
                    .iter()
                    .map(|part| self.parts.remove(part).unwrap().map_or(part.resident, |_| 0));
                self.reclaims.push((self.now + TICK, bytes.sum(), 0));
            }
            Action::ShrinkCaches { bytes, .. } => self.reclaims.push((self.now + TICK, 0, *bytes)),
            Action::AbortNewest(_) => {
                let runs = self.asks.values().filter(|held| {
                    held.bytes.is_some() && matches!(held.ask.need, Need::Run { .. })
                });
                let newest = runs.map(|held| held.ask.ticket).max().unwrap();
                self.requests[newest as usize - 1].hangs_up_at = Some(self.now);
            }
            Action::Pause(_) | Action::Resume => {}
        }
    }

    fn check_refusal(&self, Held { ask, has_evicted, .. }: &Held, refusal: &Refusal) {
        let inputs = |is_own: bool| -> u64 {
            let held = self.asks.values().filter(|held| matches!(held.ask.need, Need::Input(_)));
            held.filter(|held| (held.ask.ticket == ask.ticket) == is_own)
                .filter_map(|held| held.bytes)
                .sum()
        };
        let work = match ask.need {
            Need::Input(bytes) | Need::Scratch(bytes) | Need::Run { bytes, .. } => bytes,
            Need::Prepare | Need::Load => 0,
        };
        let pinned = self.models.iter().filter(|(key, own)| own.is_pinned && **key != ask.model);
        let pinned: u64 = pinned.map(|(_, own)| Part::resident_of(&own.parts)).sum();
        let parts = &self.models[&ask.model].parts;
        let alone = pinned
            + inputs(true)
            + Part::peak_of(parts).max(Part::resident_of(parts) + work.max(280 * MB));
        let is_lasting = self.mac.pressure.is_some_and(|own| own.length > Duration::from_secs(2));
        match refusal {
            Refusal::TooLarge(_) => {
                assert!(alone > self.mac.fixed_room(), "{ask:?} fits alone: {refusal:?}")
            }
            Refusal::Crowded(_) => {
                assert!(is_lasting || alone > self.mac.usual_room(), "{ask:?} fits: {refusal:?}")
            }
            Refusal::Stuck if self.has_stalled => return assert!(inputs(true) > 0),
            Refusal::Stuck => assert!(
                is_lasting
                    || inputs(true) > 0 && (inputs(false) > 0 || alone > self.mac.usual_room()),
                "{ask:?} held nobody up"
            ),
            Refusal::TimedOut | Refusal::QueueFull => panic!("{ask:?}: {refusal:?}"),
            Refusal::TurnedOff | Refusal::Outdated | Refusal::LoadFailed(_) => return,
        }
        // Only what happened after the eviction can excuse it: a pinned model's load, or lasting pressure.
        assert!(
            !has_evicted || pinned > 0 || is_lasting,
            "{ask:?} evicted, and was refused: {refusal:?}"
        );
    }
}
