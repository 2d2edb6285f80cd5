//! The engine thread's loop. Each round does a little of everything, so no job freezes another.

use std::collections::{HashMap, VecDeque};
use std::sync::mpsc;
use std::time::Duration;

use perch_ledger::Reservation;
use tokio::sync::oneshot;

use crate::device::{self, drop_buffer_cache};
use crate::job::Client;
use crate::load::{self, Load, Loaded};
use crate::sequence::Sequence;
use crate::step::Turn;
use crate::{EngineOptions, Error, Event, Job, Weights, contained, schedule, step};

/// How often a job that waits on another thread is checked for having been cancelled.
const POLL: Duration = Duration::from_millis(20);

pub(crate) enum Command {
    Load(load::Request),
    Generate(Box<Job>, Client),
    Free(u64),
    CatchUp(oneshot::Sender<()>),
    /// Another thread has delivered something.
    Wake,
    ShutDown,
}

struct Resident {
    weights: Loaded,
    _reservation: Reservation,
}

pub(crate) struct Worker {
    options: EngineOptions,
    outbox: mpsc::Sender<Command>,
    loads: VecDeque<Load>,
    /// Oldest first.
    running: Vec<Sequence>,
    residents: HashMap<u64, Resident>,
    last_id: u64,
    last_turn: u64,
    /// The models that could not move at their last turn, and why.
    stuck: HashMap<u64, Turn>,
}

impl Worker {
    pub fn new(options: EngineOptions, outbox: mpsc::Sender<Command>) -> Self {
        device::set_limits(options.working_set);
        Self {
            options,
            outbox,
            loads: VecDeque::new(),
            running: Vec::new(),
            residents: HashMap::new(),
            last_id: 0,
            last_turn: 0,
            stuck: HashMap::new(),
        }
    }

    pub fn run(mut self, inbox: &mpsc::Receiver<Command>) {
        loop {
            for command in self.rest(inbox).into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Load(request) => self.loads.push_back(Load::new(request)),
                    Command::Generate(job, client) => self.start(job, client),
                    Command::Free(id) => drop(self.residents.remove(&id)),
                    Command::CatchUp(reply) => {
                        self.forget_cancelled_loads();
                        drop_buffer_cache();
                        reply.send(()).unwrap_or_default();
                    }
                    Command::Wake => {}
                    Command::ShutDown => return,
                }
            }
            self.advance_load();
            self.close_finished();
            self.take_turn();
            self.close_finished();
        }
    }

    /// Sleeps if there is nothing to do.
    fn rest(&mut self, inbox: &mpsc::Receiver<Command>) -> Option<Command> {
        if !self.loads.is_empty() || !self.all_are_stuck() {
            return None;
        }
        self.stuck.clear();
        if !self.running.is_empty() {
            return inbox.recv_timeout(POLL).ok();
        }
        drop_buffer_cache();
        Some(inbox.recv().unwrap_or(Command::ShutDown))
    }

    fn all_are_stuck(&self) -> bool {
        self.running.iter().all(|sequence| self.stuck.contains_key(&sequence.model()))
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn forget_cancelled_loads(&mut self) {
        self.loads.retain(|load| !load.request.reply.is_closed());
    }

    fn advance_load(&mut self) {
        self.forget_cancelled_loads();
        let Some(mut load) = self.loads.pop_front() else { return };
        let Some(result) = contained(|| load.advance()).transpose() else {
            return self.loads.push_back(load);
        };
        let load::Request { reservation, reply, .. } = load.request;
        let handle = result.map(|weights| {
            let id = self.new_id();
            self.residents.insert(id, Resident { weights, _reservation: reservation });
            Weights::new(id, self.outbox.clone())
        });
        drop(reply.send(handle));
    }

    fn start(&mut self, job: Box<Job>, client: Client) {
        let find =
            |weights: &Weights| self.residents.get(&weights.id()).map(|resident| &resident.weights);
        let tower = match job.tower.as_ref().and_then(find) {
            Some(Loaded::Tower(tower)) => Some(tower.clone()),
            _ => None,
        };
        match find(&job.text) {
            Some(Loaded::Text(decoder)) if !job.prompt.tokens.is_empty() => {
                self.running.push(Sequence::new(job, client, decoder.clone(), tower));
            }
            _ => client.send(Event::Failed(Error::Device(
                "the job lacks a language model or a prompt".into(),
            ))),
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
        match step::take_turn(sequences, self.options.chunk_tokens) {
            Turn::Worked => return self.stuck.clear(),
            stuck => self.stuck.insert(model, stuck),
        };
        // Once nobody can move, nobody will free anything: the newest request makes way.
        if self.all_are_stuck()
            && self.stuck.values().all(|turn| matches!(turn, Turn::Stalled(_)))
            && let Some(Turn::Stalled(shortfall)) = self.stuck.get(&model)
            && let Some(newest) = self.running.last_mut()
        {
            newest.outcome = Some(Err(Error::OutOfMemory(*shortfall)));
            self.stuck.clear();
        }
    }

    fn close_finished(&mut self) {
        self.running
            .extract_if(.., |sequence| sequence.outcome.is_some() || sequence.has_left())
            .for_each(Sequence::close);
    }
}
