//! The engine thread's loop. Each round takes one step of a load, an embedding job, a transcription
//! and a model's batch, so that no job blocks another.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use perch_cache::Key;
use perch_ledger::{Reservation, Shortfall};
use perch_models::KvBits;

use crate::batch::Context;
use crate::command::Command;
use crate::embedding::{Embedder, EmbeddingJob, EmbeddingReply, EmbeddingTask};
use crate::headroom::Headroom;
use crate::job::Client;
use crate::load::{self, Load, Loaded};
use crate::options::catch_panic;
use crate::pipeline::Pipeline;
use crate::sequence::{Models, Sequence};
use crate::side_task::SideTask;
use crate::speech::{SpeechJob, SpeechReply, SpeechTask};
use crate::status::restarted;
use crate::step::Progress;
use crate::{EngineOptions, Error, Event, Job, Stage, Weights, device, prefix_key, schedule, step};

/// How often a job that waits is checked for having been cancelled.
const POLL: Duration = Duration::from_millis(20);

struct Resident {
    weights: Loaded,
    /// The model's key in the prefix cache, known once it has had a job.
    cache_key: Option<Key>,
    pipeline: Option<Pipeline>,
    _reservation: Reservation,
}

pub(crate) struct Worker<'a> {
    options: &'a EngineOptions,
    outbox: &'a mpsc::Sender<Command>,
    loads: VecDeque<Load>,
    embeddings: VecDeque<EmbeddingTask>,
    transcriptions: VecDeque<SpeechTask>,
    /// Until then, chats that have work go without sharing the device with transcriptions.
    next_transcription: Instant,
    /// Oldest first.
    running: Vec<Sequence>,
    residents: HashMap<u64, Resident>,
    headroom: &'a mut Headroom,
    is_stopping: &'a AtomicBool,
    last_model: u64,
    /// The models that made no progress at their last step, with the shortfall if they lacked
    /// memory.
    blocked: HashMap<u64, Option<Shortfall>>,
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
            embeddings: VecDeque::new(),
            transcriptions: VecDeque::new(),
            next_transcription: Instant::now(),
            running: Vec::new(),
            residents: HashMap::new(),
            headroom,
            is_stopping,
            last_model: 0,
            blocked: HashMap::new(),
        }
    }

    pub fn run(&mut self, inbox: &mpsc::Receiver<Command>) {
        device::wire(self.options.working_set);
        device::warm_up();
        loop {
            for command in self.wait_for_command(inbox).into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Load(request) => self.loads.push_back(Load::new(request)),
                    Command::Generate(job, client) => self.start(job, client),
                    Command::Embed(job, reply) => self.start_embedding(job, reply),
                    Command::Transcribe(job, reply) => self.start_transcription(job, reply),
                    Command::CheckKernels(reply) => drop(reply.send(
                        self.options.guarded(Stage::Embed, || Ok(perch_models::check_kernels()?)),
                    )),
                    Command::Link(id, links) => {
                        self.residents
                            .entry(id)
                            .and_modify(|own| own.pipeline = Some(links.into()));
                    }
                    Command::Free(id) => {
                        self.headroom.experts.retain(|model| model != id);
                        let key = self.residents.remove(&id).and_then(|freed| freed.cache_key);
                        for kv_bits in [None].into_iter().chain(KvBits::ALL.map(Some)) {
                            if let Some(key) = key {
                                self.headroom.cache.store_held_as_blocks(prefix_key(key, kv_bits));
                            }
                        }
                        if self.residents.is_empty() {
                            perch_models::clear_compiled();
                        }
                        device::drop_buffer_cache();
                    }
                    Command::WaitUntilFreed(reply) => {
                        self.forget_cancelled_loads();
                        self.close_finished();
                        self.headroom.release_buffer_cache();
                        reply.send(()).unwrap_or_default();
                    }
                    Command::ShedExperts(bytes, reply) => {
                        self.headroom.shed_experts(bytes);
                        reply.send(()).unwrap_or_default();
                    }
                    Command::AbortNewest(shortfall) => self.abort_newest(shortfall),
                    Command::Wake => self.blocked.retain(|_, shortfall| shortfall.is_some()),
                    Command::ShutDown => {
                        self.running.iter_mut().for_each(Sequence::abandon);
                        self.headroom.experts.retain(|_| false);
                        return self.close_finished();
                    }
                }
            }
            self.advance_load();
            self.advance_embedding();
            self.advance_transcription();
            self.close_finished();
            self.step_model();
            self.close_finished();
        }
    }

    /// Sleeps if there is nothing to do.
    fn wait_for_command(&mut self, inbox: &mpsc::Receiver<Command>) -> Option<Command> {
        if !self.loads.is_empty() || self.has_side_tasks() || !self.all_are_blocked() {
            return None;
        }
        let shortfall = self.blocked.drain().find_map(|(_, shortfall)| shortfall);
        if self.running.is_empty() {
            self.headroom.clear_stall();
            return Some(inbox.recv().unwrap_or(Command::ShutDown));
        }
        // With every sequence blocked, none will finish and free memory, so abort the newest.
        if let Some(shortfall) =
            shortfall.filter(|&shortfall| !self.headroom.keep_waiting(shortfall))
        {
            self.abort_newest(shortfall);
            self.headroom.clear_stall();
        }
        inbox.recv_timeout(POLL).ok()
    }

    fn abort_newest(&mut self, shortfall: Shortfall) {
        if let Some(newest) = self.running.iter_mut().rfind(|sequence| sequence.outcome.is_none()) {
            newest.outcome = Some(Err(Error::OutOfMemory(shortfall)));
        }
    }

    fn all_are_blocked(&self) -> bool {
        self.running.iter().all(|sequence| self.blocked.contains_key(&sequence.model()))
    }

    fn has_side_tasks(&self) -> bool {
        !self.embeddings.is_empty() || !self.transcriptions.is_empty()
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
            if let Loaded::Text(decoder, _) = &weights {
                self.headroom.experts.add(handle.id(), decoder);
            }
            self.residents.insert(
                handle.id(),
                Resident { weights, cache_key: None, pipeline: None, _reservation: reservation },
            );
            handle
        });
        drop(reply.send(handle));
    }

    fn start_embedding(&mut self, job: EmbeddingJob, reply: EmbeddingReply) {
        let embedder = match self.residents.get(&job.weights.id()).map(|resident| &resident.weights)
        {
            Some(Loaded::Text(decoder, _)) => {
                decoder.trust_files();
                Ok(Embedder::Decoder(decoder.clone()))
            }
            Some(Loaded::Encoder(encoder)) => Ok(Embedder::Encoder(encoder.clone())),
            Some(_) => Err(Error::Device("the job lacks a language model or an encoder".into())),
            None => Err(restarted()),
        };
        self.headroom.grow_expert_cache(job.weights.id(), &[]);
        match embedder {
            Ok(embedder) => self.embeddings.push_back(EmbeddingTask::new(embedder, job, reply)),
            Err(error) => {
                drop(job);
                drop(reply.send(Err(error)));
            }
        }
    }

    /// Takes one step of the task. Gives it back unless it has ended.
    fn advance_side_task<T: SideTask>(&mut self, mut task: T) -> Option<T> {
        self.headroom.adjust_buffer_cache(0);
        let outcome = match task.is_cancelled() {
            true => Err(Error::Stopped),
            false => self.options.guarded(T::STAGE, || task.advance()),
        };
        if matches!(outcome, Ok(false)) {
            return Some(task);
        }
        if self.running.is_empty() && !self.has_side_tasks() {
            self.headroom.set_buffer_cache(0);
        }
        task.close(outcome.map(drop));
        None
    }

    fn advance_embedding(&mut self) {
        let unfinished = self.embeddings.pop_front().and_then(|task| self.advance_side_task(task));
        self.embeddings.extend(unfinished);
    }

    fn start_transcription(&mut self, job: SpeechJob, reply: SpeechReply) {
        match self.residents.get(&job.weights.id()).map(|resident| &resident.weights) {
            Some(Loaded::Speech(model)) => {
                self.transcriptions.push_back(SpeechTask::new(model.clone(), job, reply));
            }
            _ => {
                drop(job);
                drop(reply.send(Err(restarted())));
            }
        }
    }

    /// Chats get as much time as each turn took, however short their own steps are.
    fn advance_transcription(&mut self) {
        let started = Instant::now();
        if started < self.next_transcription && !self.all_are_blocked() {
            return;
        }
        let Some(task) = self.transcriptions.pop_front() else { return };
        let unfinished = self.advance_side_task(task);
        self.transcriptions.extend(unfinished);
        self.next_transcription = Instant::now() + started.elapsed();
    }

    fn start(&mut self, job: Box<Job>, client: Client) {
        // Weights stay resident for as long as they have a handle, unless a restart freed them.
        let is_stale = |weights: &Weights| !self.residents.contains_key(&weights.id());
        if is_stale(&job.text) || job.tower.iter().chain(&job.drafter).any(is_stale) {
            drop(job);
            return client.send(Event::Failed(restarted()));
        }
        let mut borrowing = None;
        self.residents.entry(job.text.id()).and_modify(|text| {
            text.cache_key = Some(job.model_key);
            if let Some(Pipeline::First(first)) = &mut text.pipeline {
                borrowing = Some(first.enrol());
            }
        });
        let find =
            |weights: &Weights| self.residents.get(&weights.id()).map(|resident| &resident.weights);
        let tower = match job.tower.as_ref().and_then(find) {
            Some(Loaded::Tower(tower)) => Some(tower.clone()),
            _ => None,
        };
        let drafter = match job.drafter.as_ref().and_then(find) {
            Some(Loaded::Drafter(drafter)) => Some(drafter.clone()),
            _ => None,
        };
        let is_valid =
            !job.prompt.tokens.is_empty() && job.image_keys.len() == job.prompt.images.len();
        match find(&job.text) {
            Some(Loaded::Text(decoder, timings)) if is_valid => {
                self.blocked.remove(&job.text.id());
                decoder.trust_files();
                let models = Models {
                    decoder: decoder.clone(),
                    timings: timings.clone(),
                    tower,
                    drafter,
                    borrowing,
                };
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

    fn step_model(&mut self) {
        let Some(model) =
            schedule::round_robin(self.last_model, self.running.iter().map(Sequence::model))
        else {
            return;
        };
        self.last_model = model;
        if let Some(probe) = &self.options.probe {
            drop(probe(Stage::Schedule));
        }
        let any_decoding =
            self.running.iter().any(|sequence| sequence.is_decoding() && sequence.is_live());
        let running: Vec<_> = self.running.iter().map(Sequence::model).collect();
        let (options, is_stopping) = (self.options, self.is_stopping);
        let context = Context { options, any_decoding, is_stopping, running: &running };
        let sequences =
            self.running.iter_mut().filter(|sequence| sequence.model() == model).collect();
        let progress = match self.residents.get_mut(&model).and_then(|own| own.pipeline.as_mut()) {
            Some(Pipeline::First(first)) => first.advance(sequences, context, self.headroom),
            Some(Pipeline::Later(later)) => later.advance(sequences, context, self.headroom),
            None => step::step_model(sequences, context, self.headroom),
        };
        match progress {
            Progress::Worked => {
                self.blocked.clear();
                self.headroom.clear_stall();
            }
            Progress::Waiting => drop(self.blocked.insert(model, None)),
            Progress::Stalled(shortfall) => drop(self.blocked.insert(model, Some(shortfall))),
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
            // Wait for any step in flight, so that its buffers are freed.
            drop(catch_panic(|| perch_models::wait([])));
            self.headroom.set_buffer_cache(0);
            self.headroom.cache.set_busy(false);
        }
        self.blocked.clear();
        finished.into_iter().for_each(Sequence::close);
    }
}
