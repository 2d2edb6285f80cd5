//! Runs layers of a model for another Mac. Its weights and each of its sequences go through this Mac's
//! own guard, as a model and requests of its own would.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use perch_catalog::{Model, new_version};
use perch_checkpoint::sentence;
use perch_engine::{Event as JobEvent, Job, Lent, Links, RequestEstimate, Sampling};
use perch_models::KvBits;
use perch_peers::{
    Inbound, Link, ModelIdentity, Order, Outbox, Problem, ProblemKind, Report, ring,
};
use perch_prompt::Prompt;
use perch_residency::{Component, Event, Part};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::{LOAN_PREFIX, Loan, Stage};
use crate::guard::{Guard, Parts, Purpose};
use crate::{Bytes, Failure, Pool, Result, Ticket, blocking};

type Lending<T> = std::result::Result<T, Problem>;

/// Dropping it frees the layers, once their sequences have ended.
struct Registration(Arc<Guard>, String);

impl Drop for Registration {
    fn drop(&mut self) {
        let Self(guard, key) = self;
        guard.report(Event::TurnedOff(key.clone()));
        let ended = guard.sharing.loans.lock().remove(key);
        if let Some((Loan { model, memory_bytes, .. }, _)) = ended {
            guard.notifier.record(format!("Stopped lending {} for {model}.", Bytes(memory_bytes)));
        }
        guard.tick();
    }
}

/// A sequence's task, and the way to tell it how many of its reply's tokens to cache. It also ends if
/// that is dropped.
type Running = (oneshot::Sender<usize>, JoinHandle<()>);

impl Pool {
    /// Serves a borrower that has `key`, until either side ends the link. Dropping the future does.
    pub async fn lend(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        key: &str,
    ) {
        let Ok(mut link) = Link::<Report, Order>::open(stream, key, false).await else {
            return tracing::warn!(
                "a Mac asked to borrow memory, and did not prove that it has the key"
            );
        };
        let served = match link.next().await {
            Ok(Inbound::Message(Order::Survey(model))) => {
                self.offer(model).await.map(|bytes| link.outbox.send(&Report::Offer { bytes }))
            }
            Ok(Inbound::Message(Order::Load { model, layers, borrower })) => {
                self.serve_loan(&mut link, model, layers, &format!("{borrower:.64}")).await
            }
            _ => Ok(()),
        };
        served.unwrap_or_else(|problem| link.outbox.send(&Report::Refused(problem)));
    }

    async fn offer(&self, model: Option<ModelIdentity>) -> Lending<u64> {
        if let Some(model) = model {
            self.find_copy(model).await?;
        }
        self.guard.tick();
        let most = self.guard.core().state.most_for("");
        Ok(most.saturating_sub(ring::bytes_to_open()))
    }

    /// The model with these very weights, whatever it is called here.
    async fn find_copy(&self, wanted: ModelIdentity) -> Lending<Arc<Model>> {
        self.rescan().await?;
        let (models, has_namesake) =
            (self.catalog().models(), self.look_up(&wanted.name).is_some());
        let find = move || {
            let mut alike: Vec<_> = models
                .values()
                .filter_map(|model| Some((model, model.blueprint.as_ref().ok()?)))
                .filter(|(_, blueprint)| blueprint.checkpoint.tensor_bytes() == wanted.tensor_bytes)
                .collect();
            alike.sort_by_key(|(model, _)| model.id != wanted.name);
            let name = format!("{:.200}", wanted.name);
            let problem = match alike
                .iter()
                .find(|(model, _)| model.digest().as_ref() == Ok(&wanted.digest))
            {
                Some((model, own)) if own.precision_name() == wanted.precision => {
                    return Ok((*model).clone());
                }
                Some((_, own)) => format!(
                    "It would run {name} in {}, and not in {:.20}.",
                    own.precision_name(),
                    wanted.precision
                ),
                None if has_namesake => format!("Its {name} has other weights, or another config."),
                None => format!("It has no copy of {name} with the same weights."),
            };
            Err(ProblemKind::Lasting.because(problem))
        };
        blocking(find).await?
    }

    async fn serve_loan(
        &self,
        link: &mut Link<Report, Order>,
        model: ModelIdentity,
        layers: Range<usize>,
        borrower: &str,
    ) -> Lending<()> {
        let ((orders, inbox), outbox) = (unbounded_channel(), link.outbox.clone());
        let links = Links::Later { borrower: outbox.clone(), inbox };
        let (parts, _registration) = tokio::select! {
            loaded = self.load_stage(model, layers, borrower, links) => loaded?,
            _ = link.next() => return Ok(()),
        };
        outbox.send(&Report::Loaded);
        let mut running = HashMap::<u64, Running>::new();
        loop {
            let packet = tokio::select! {
                () = orders.closed() => return Err(ProblemKind::Passing.because("Its engine has stopped.")),
                packet = link.next() => packet?,
            };
            match packet {
                Inbound::Message(Order::End) => {
                    return Err(ProblemKind::Passing.because("A step failed."));
                }
                Inbound::Message(Order::Start { sequence, prompt, images, kv_bits, limit }) => {
                    let (lent, (close, closed)) =
                        (Lent { number: sequence, images, limit }, oneshot::channel());
                    let (pool, parts, kv_bits) =
                        (self.clone(), parts.clone(), kv_bits.and_then(KvBits::new));
                    let ran =
                        async move { pool.run_lent(&parts, lent, prompt, kv_bits, closed).await };
                    let mut task = Box::pin(report_failure(ran, sequence, outbox.clone()));
                    // It joins the queue now. If two lenders admitted two sequences in different orders,
                    // each could wait for the other.
                    if futures_util::poll!(&mut task).is_pending() {
                        running.insert(sequence, (close, tokio::spawn(task)));
                    }
                }
                Inbound::Message(Order::Close { sequence, tokens }) => {
                    let Some((close, task)) = running.remove(&sequence) else { continue };
                    close.send(tokens).unwrap_or_default();
                    // The borrower's next request may continue this one, so its state must be cached first.
                    drop(task.await);
                }
                packet => {
                    drop(orders.send(packet));
                    self.guard.engine.wake();
                }
            }
        }
    }

    async fn load_stage(
        &self,
        model: ModelIdentity,
        layers: Range<usize>,
        borrower: &str,
        links: Links,
    ) -> Lending<(Parts, Registration)> {
        let model = self.find_copy(model).await?;
        let broken = |reason: String| Failure::broken_model(&model.id, &reason);
        let (whole, own) = (model.blueprint.clone().map_err(broken)?, layers.clone());
        let stage =
            blocking(move || whole.stage(own)).await?.map_err(|cause| broken(sentence(cause)))?;
        self.open_ring().await?;

        let version = new_version();
        let key = format!("{LOAN_PREFIX}{version}");
        let parts = Parts::lent(&model, key.clone(), version, stage.into(), layers.clone());
        let (stage, memory_bytes) =
            (Stage::new(Some(borrower), &layers), Part::resident_of(&parts.list()));
        let loan = Loan { model: model.id.clone(), stage, memory_bytes };
        self.guard.sharing.loans.lock().insert(key.clone(), (loan, parts.list()));
        let registration = Registration(self.guard.clone(), key);
        let hold = self.guard.ask(&Ticket::default(), parts.clone(), Purpose::Load).await?;
        let weights = hold.weights(Component::Text).ok_or(perch_engine::Error::Stopped)?;
        self.guard.engine.link(&weights, links);
        self.notifier().record(format!(
            "Lent {} to {borrower} for {}.",
            Bytes(memory_bytes),
            model.id
        ));
        Ok((parts, registration))
    }

    async fn run_lent(
        &self,
        parts: &Parts,
        lent: Lent,
        tokens: Vec<u32>,
        kv_bits: Option<KvBits>,
        mut closed: oneshot::Receiver<usize>,
    ) -> Result<()> {
        let costs = parts.text_costs().ok_or(perch_engine::Error::Stopped)?.with_kv_bits(kv_bits);
        let estimate = RequestEstimate::of_later_stage(tokens.len(), &lent, &costs);
        let ticket = Ticket::default();
        let admitted = self.admit_sequence(&ticket, parts, &estimate, &tokens, (0, false), None);
        let (mut hold, model_key, claim) = tokio::select! {
            admitted = admitted => admitted?,
            _ = &mut closed => return Ok(()),
        };
        let mut job = self.guard.engine.submit(Job {
            text: hold.weights(Component::Text).ok_or(perch_engine::Error::Stopped)?,
            tower: None,
            drafter: None,
            prompt_lookup: false,
            model_key,
            kv_bits,
            prompt: Prompt { tokens, ..Prompt::default() },
            image_keys: Vec::new(),
            claim,
            reservation: hold.reservation.split_off(u64::MAX),
            sampling: Sampling::default(),
            constraint: None,
            max_tokens: usize::MAX,
            end_tokens: Vec::new(),
            may_stop_early: false,
            vocabulary_size: costs.spec().vocabulary as usize,
            lent: Some(lent),
        });
        let mut is_closed = false;
        loop {
            tokio::select! {
                tokens = &mut closed, if !is_closed => {
                    is_closed = true;
                    job.stop(tokens.unwrap_or(0));
                    self.guard.engine.wake();
                }
                event = job.next() => match event {
                    JobEvent::Finished(..) => return Ok(()),
                    JobEvent::Failed(error) => return Err(error.into()),
                    _ => {}
                },
            }
        }
    }
}

async fn report_failure(
    ran: impl Future<Output = Result<()>>,
    sequence: u64,
    borrower: Outbox<Report>,
) {
    if let Err(failure) = ran.await {
        borrower.send(&Report::Failed { sequence, problem: failure.into() });
    }
}
