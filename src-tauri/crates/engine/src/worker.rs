//! The engine thread's loop. Each round does a little of everything, so no job freezes another.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::mpsc;
use std::time::Duration;

use perch_cache::Key;
use perch_ledger::{Reservation, Shortfall};

use crate::batch::Context;
use crate::command::Command;
use crate::embedding::{EmbeddingJob, EmbeddingReply, Reader, Reading};
use crate::headroom::Headroom;
use crate::job::Client;
use crate::load::{self, Load, Loaded};
use crate::options::catch_panic;
use crate::sequence::{Models, Sequence};
use crate::status::restarted;
use crate::step::Turn;
use crate::{EngineOptions, Error, Event, Job, Stage, Weights, device, schedule, step};

/// How often a job that waits is checked for having been cancelled.
const POLL: Duration = Duration::from_millis(20);

struct Resident {
    weights: Loaded,
    /// What its states go by in the cache, once it has had a job.
    cache_key: Option<Key>,
    _reservation: Reservation,
}

pub(crate) struct Worker<'a> {
    options: &'a EngineOptions,
    outbox: &'a mpsc::Sender<Command>,
    loads: VecDeque<Load>,
    readings: VecDeque<Reading>,
    /// Oldest first.
    running: Vec<Sequence>,
    residents: HashMap<u64, Resident>,
    headroom: &'a mut Headroom,
    is_stopping: &'a AtomicBool,
    last_turn: u64,
    /// The models that could not move at their last turn, with what they lacked if it was memory.
    stuck: HashMap<u64, Option<Shortfall>>,
}

impl<'a> Worker<'a> {
    pub fn new(
        options: &'a EngineOptions,
        outbox: &'a mpsc::Sender<Command>,
        headroom: &'a mut Headroom,
        is_stopping: &'a AtomicBool,
    ) -> Self {
        Self {
            options,
            outbox,
            loads: VecDeque::new(),
            readings: VecDeque::new(),
            running: Vec::new(),
            residents: HashMap::new(),
            headroom,
            is_stopping,
            last_turn: 0,
            stuck: HashMap::new(),
        }
    }

    pub fn run(&mut self, inbox: &mpsc::Receiver<Command>) {
        device::wire(self.options.working_set);
        device::warm_up();
        loop {
            for command in self.rest(inbox).into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Load(request) => self.loads.push_back(Load::new(request)),
                    Command::Generate(job, client) => self.start(job, client),
                    Command::Read(job, reply) => self.start_reading(job, reply),
                    Command::CheckKernels(reply) => drop(reply.send(
                        self.options.guarded(Stage::Embed, || Ok(perch_models::check_kernels()?)),
                    )),
                    Command::Free(id) => {
                        let key = self.residents.remove(&id).and_then(|freed| freed.cache_key);
                        key.into_iter().for_each(|key| self.headroom.cache.cut_held(key));
                        if self.residents.is_empty() {
                            perch_models::forget_chains();
                        }
                        device::drop_buffer_cache();
                    }
                    Command::CatchUp(reply) => {
                        self.forget_cancelled_loads();
                        self.close_finished();
                        self.headroom.give_up_buffers();
                        reply.send(()).unwrap_or_default();
                    }
                    Command::AbortNewest(shortfall) => self.abort_newest(shortfall),
                    Command::Wake => {}
                    Command::ShutDown => {
                        self.running.iter_mut().for_each(Sequence::abandon);
                        return self.close_finished();
                    }
                }
            }
            self.advance_load();
            self.advance_reading();
            self.close_finished();
            self.take_turn();
            self.close_finished();
        }
    }

    /// Sleeps if there is nothing to do.
    fn rest(&mut self, inbox: &mpsc::Receiver<Command>) -> Option<Command> {
        if !self.loads.is_empty() || !self.readings.is_empty() || !self.all_are_stuck() {
            return None;
        }
        let shortfall = self.stuck.drain().find_map(|(_, shortfall)| shortfall);
        if self.running.is_empty() {
            self.headroom.moved();
            return Some(inbox.recv().unwrap_or(Command::ShutDown));
        }
        // Once nobody can move, nobody will free anything: the newest request makes way.
        if let Some(shortfall) = shortfall.filter(|&shortfall| !self.headroom.endure(shortfall)) {
            self.abort_newest(shortfall);
            self.headroom.moved();
        }
        inbox.recv_timeout(POLL).ok()
    }

    fn abort_newest(&mut self, shortfall: Shortfall) {
        if let Some(newest) = self.running.iter_mut().rfind(|own| own.outcome.is_none()) {
            newest.outcome = Some(Err(Error::OutOfMemory(shortfall)));
        }
    }

    fn all_are_stuck(&self) -> bool {
        self.running.iter().all(|sequence| self.stuck.contains_key(&sequence.model()))
    }

    fn forget_cancelled_loads(&mut self) {
        self.loads.retain(|load| !load.request.reply.is_closed());
    }

    fn advance_load(&mut self) {
        self.forget_cancelled_loads();
        let Some(mut load) = self.loads.pop_front() else { return };
        let Some(result) = self.options.guarded(Stage::Load, || load.advance()).transpose() else {
            return self.loads.push_back(load);
        };
        let load::Request { reservation, reply, .. } = load.request;
        let handle = result.map(|weights| {
            let outbox = self.outbox.clone();
            let handle = Weights::new(move |id| drop(outbox.send(Command::Free(id))));
            self.residents.insert(
                handle.id(),
                Resident { weights, cache_key: None, _reservation: reservation },
            );
            handle
        });
        drop(reply.send(handle));
    }

    fn start_reading(&mut self, job: EmbeddingJob, reply: EmbeddingReply) {
        let reader = match self.residents.get(&job.weights.id()).map(|resident| &resident.weights) {
            Some(Loaded::Text(decoder, _)) => Ok(Reader::Decoder(decoder.clone())),
            Some(Loaded::Encoder(bert)) => Ok(Reader::Encoder(bert.clone())),
            Some(_) => Err(Error::Device("the job lacks a language model or an encoder".into())),
            None => Err(restarted()),
        };
        match reader {
            Ok(reader) => self.readings.push_back(Reading::new(reader, job, reply)),
            Err(error) => {
                drop(job);
                drop(reply.send(Err(error)));
            }
        }
    }

    fn advance_reading(&mut self) {
        let Some(mut reading) = self.readings.pop_front() else { return };
        self.headroom.tend(0);
        let outcome = match reading.reply.is_closed() {
            true => Err(Error::Stopped),
            false => self.options.guarded(Stage::Embed, || reading.advance()),
        };
        if matches!(outcome, Ok(false)) {
            return self.readings.push_back(reading);
        }
        if self.running.is_empty() && self.readings.is_empty() {
            self.headroom.set_buffers(0);
        }
        reading.close(outcome.map(drop));
    }

    fn start(&mut self, job: Box<Job>, client: Client) {
        // Weights stay resident for as long as they have a handle, unless a restart freed them.
        let is_stale = |weights: &Weights| !self.residents.contains_key(&weights.id());
        if is_stale(&job.text) || job.tower.iter().chain(&job.drafter).any(is_stale) {
            drop(job);
            return client.send(Event::Failed(restarted()));
        }
        self.residents.entry(job.text.id()).and_modify(|text| text.cache_key = Some(job.model_key));
        let find =
            |weights: &Weights| self.residents.get(&weights.id()).map(|resident| &resident.weights);
        let tower = match job.tower.as_ref().and_then(find) {
            Some(Loaded::Tower(tower)) => Some(tower.clone()),
            _ => None,
        };
        let helper = match job.drafter.as_ref().and_then(find) {
            Some(Loaded::Drafter(helper)) => Some(helper.clone()),
            _ => None,
        };
        let is_whole =
            !job.prompt.tokens.is_empty() && job.image_keys.len() == job.prompt.images.len();
        match find(&job.text) {
            Some(Loaded::Text(decoder, timings)) if is_whole => {
                self.stuck.remove(&job.text.id());
                let models =
                    Models { decoder: decoder.clone(), timings: timings.clone(), tower, helper };
                let cache = &self.headroom.cache;
                match catch_panic(|| Sequence::new(job, client.clone(), models, cache.clone())) {
                    Ok(sequence) => {
                        cache.set_busy(true);
                        self.running.push(sequence);
                    }
                    Err(error) => client.send(Event::Failed(error)),
                }
            }
            _ => client.send(Event::Failed(Error::Device(
                "the job lacks a language model, a prompt or an image's key".into(),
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
        if let Some(probe) = &self.options.probe {
            drop(probe(Stage::Schedule));
        }
        let has_streams = self.running.iter().any(|own| own.is_streaming() && own.is_live());
        let context = Context { options: self.options, has_streams, is_stopping: self.is_stopping };
        let sequences =
            self.running.iter_mut().filter(|sequence| sequence.model() == model).collect();
        match step::take_turn(sequences, context, self.headroom) {
            Turn::Worked => {
                self.stuck.clear();
                self.headroom.moved();
            }
            Turn::Waiting => drop(self.stuck.insert(model, None)),
            Turn::Stalled(shortfall) => drop(self.stuck.insert(model, Some(shortfall))),
        }
    }

    fn close_finished(&mut self) {
        let mut finished: Vec<_> = self.running.extract_if(.., Sequence::can_close).collect();
        if finished.is_empty() {
            return;
        }
        for sequence in &mut finished {
            self.options.saving(|| sequence.save());
        }
        if self.running.is_empty() {
            // A step that was left running has buffers to give back.
            drop(catch_panic(|| perch_models::wait([])));
            self.headroom.set_buffers(0);
            self.headroom.cache.set_busy(false);
        }
        self.stuck.clear();
        finished.into_iter().for_each(Sequence::close);
    }
}
