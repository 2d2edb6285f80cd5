//! The engine thread's loop. Each round does a little of everything, so no job freezes another.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::mpsc;
use std::time::Instant;

use perch_ledger::{Ledger, MIB, Reservation};
use tokio::sync::watch;

use crate::job::Client;
use crate::load::{self, Load, Loaded};
use crate::sequence::{Sequence, Waiting};
use crate::{
    EngineOptions, Error, Event, Finish, Job, RequestPrice, Stats, Weights, contained, schedule,
    step,
};

/// Freed buffers that MLX may keep for reuse.
const BUFFER_CACHE_BYTES: u64 = 128 * MIB;

pub(crate) enum Command {
    Load(load::Request),
    Generate(Box<Job>, Client),
    Free(u64),
    ShutDown,
}

struct Resident {
    weights: Loaded,
    _reservation: Reservation,
    /// Dropped last, to tell those who wait that the memory is back.
    alive: watch::Sender<()>,
}

pub(crate) struct Worker {
    ledger: Ledger,
    options: EngineOptions,
    outbox: mpsc::Sender<Command>,
    loads: VecDeque<Load>,
    waiting: VecDeque<Waiting>,
    /// Oldest first.
    running: Vec<Sequence>,
    residents: HashMap<u64, Resident>,
    last_id: u64,
    last_turn: u64,
    /// Models none of whose sequences could move at their last turn.
    stalled: HashSet<u64>,
}

impl Worker {
    pub fn new(ledger: Ledger, options: EngineOptions, outbox: mpsc::Sender<Command>) -> Self {
        if let Err(error) = mlx_rs::memory::set_cache_limit(BUFFER_CACHE_BYTES as usize) {
            tracing::warn!("MLX's buffer cache has no limit: {}", error.what());
        }
        Self {
            ledger,
            options,
            outbox,
            loads: VecDeque::new(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            residents: HashMap::new(),
            last_id: 0,
            last_turn: 0,
            stalled: HashSet::new(),
        }
    }

    pub fn run(mut self, inbox: &mpsc::Receiver<Command>) {
        loop {
            let idle = self.loads.is_empty() && self.waiting.is_empty() && self.running.is_empty();
            let first = idle.then(|| {
                drop_buffer_cache();
                inbox.recv().unwrap_or(Command::ShutDown)
            });
            for command in first.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Load(request) => self.loads.push_back(Load::new(request)),
                    Command::Generate(job, client) => self.enqueue(job, client),
                    Command::Free(id) => self.free(id),
                    Command::ShutDown => return,
                }
            }
            self.advance_load();
            self.close_finished();
            self.admit();
            self.take_turn();
            self.close_finished();
        }
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn free(&mut self, id: u64) {
        let alive = self.residents.remove(&id).map(|resident| resident.alive);
        drop_buffer_cache();
        drop(alive);
    }

    fn advance_load(&mut self) {
        self.loads.retain(|load| !load.request.reply.is_closed());
        let Some(mut load) = self.loads.pop_front() else { return };
        let Some(result) = contained(|| load.advance()).transpose() else {
            return self.loads.push_back(load);
        };
        let load::Request { reservation, reply, .. } = load.request;
        let handle = result.map(|weights| {
            let (id, (alive, watcher)) = (self.new_id(), watch::channel(()));
            self.residents.insert(id, Resident { weights, _reservation: reservation, alive });
            Weights::new(id, self.outbox.clone(), watcher)
        });
        drop(reply.send(handle));
    }

    fn enqueue(&mut self, job: Box<Job>, client: Client) {
        let find =
            |weights: &Weights| self.residents.get(&weights.id()).map(|resident| &resident.weights);
        let tower = match job.tower.as_ref().and_then(find) {
            Some(Loaded::Tower(tower)) => Some(tower.clone()),
            _ => None,
        };
        let has_all_pixels = job.pixels.len() == job.prompt.images.len();
        match find(&job.text) {
            Some(Loaded::Text(decoder)) if has_all_pixels && !job.prompt.tokens.is_empty() => {
                let price = RequestPrice::new(
                    &job.prompt,
                    decoder.costs(),
                    tower.as_ref().map(|tower| tower.costs()),
                );
                self.waiting.push_back(Waiting {
                    decoder: decoder.clone(),
                    tower,
                    price,
                    since: Instant::now(),
                    job,
                    client,
                });
            }
            _ => client.send(Event::Failed(Error::Device(
                "the job lacks a language model, a prompt or its pixels".into(),
            ))),
        }
    }

    /// In order of arrival, so that small requests cannot keep a large one out.
    fn admit(&mut self) {
        while self.running.len() < self.options.max_running {
            let Some(waiting) = self.waiting.pop_front() else { return };
            match self.ledger.reserve(waiting.price.admission()) {
                Ok(reservation) => {
                    let id = self.new_id();
                    self.running.push(Sequence::new(id, waiting, reservation));
                }
                Err(shortfall) if self.running.is_empty() => {
                    waiting.client.send(Event::Failed(Error::DoesNotFit(shortfall)))
                }
                Err(_) => return self.waiting.push_front(waiting),
            }
        }
    }

    fn take_turn(&mut self) {
        let Some(model) =
            schedule::next_turn(self.last_turn, self.running.iter().map(Sequence::model))
        else {
            return;
        };
        self.last_turn = model;
        let sequences =
            self.running.iter_mut().filter(|sequence| sequence.model() == model).collect();
        let Err(shortfall) = step::take_turn(sequences, self.options.chunk_tokens) else {
            return self.stalled.clear();
        };
        // Once nobody can move, nobody will free anything: the newest request makes way.
        self.stalled.insert(model);
        if self.running.iter().all(|sequence| self.stalled.contains(&sequence.model()))
            && let Some(newest) = self.running.iter_mut().max_by_key(|sequence| sequence.id)
        {
            newest.outcome = Some(Err(Error::OutOfMemory(shortfall)));
            self.stalled.clear();
        }
    }

    fn close_finished(&mut self) {
        self.waiting.retain(|waiting| {
            let left = waiting.client.has_left();
            if left {
                waiting.client.send(Event::Finished(Finish::Stopped, Stats::default()));
            }
            !left
        });
        self.running
            .extract_if(.., |sequence| sequence.outcome.is_some() || sequence.has_left())
            .for_each(Sequence::close);
    }
}

fn drop_buffer_cache() {
    if let Err(error) = mlx_rs::memory::clear_cache() {
        tracing::warn!("MLX's buffer cache was not cleared: {}", error.what());
    }
}
