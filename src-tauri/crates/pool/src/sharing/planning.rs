//! Decides whether a model is split, and how, by asking the peers what they can lend.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::join_all;
use perch_catalog::{Model, new_version};
use perch_checkpoint::sentence;
use perch_engine::RequestEstimate;
use perch_models::{Blueprint, Costs};
use perch_peers::{
    Inbound, ModelIdentity, Order, Problem, ProblemKind, Report, dial, plan_split, ring,
};
use perch_residency::{Component, Part};
use serde::Serialize;

use super::{Split, may_split};
use crate::{Bytes, Code, Failure, ModelSettings, Pool, Result, Topic, blocking};

/// The bytes that a peer could lend.
type Offer = std::result::Result<u64, Problem>;

/// A model that leaves no room for this many tokens is split too, though its weights would fit.
const USEFUL_CONTEXT: usize = 4096;

/// When a model's last survey ended, and its failure. Requests that waited for it share its outcome, so
/// that a silent peer is waited for once.
pub(super) type LastSurvey = tokio::sync::Mutex<Option<(Instant, Option<Failure>)>>;

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct PeerCheck {
    pub url: String,
    /// What it could lend, or else why it cannot.
    pub bytes: Option<u64>,
    pub problem: Option<String>,
}

async fn survey(url: &str, key: &str, model: Option<&ModelIdentity>) -> Offer {
    let mut link = dial(url, key).await?;
    link.outbox.send(&Order::Survey(model.cloned()));
    match link.next().await? {
        Inbound::Message(Report::Offer { bytes }) => Ok(bytes),
        Inbound::Message(Report::Refused(problem)) => Err(problem),
        _ => Err(ProblemKind::Lasting.because("It gave an answer that makes no sense.")),
    }
}

impl Pool {
    pub async fn check_peers(&self) -> Vec<PeerCheck> {
        let check = |(url, offer): (String, Offer)| PeerCheck {
            url,
            bytes: offer.clone().ok(),
            problem: offer.err().map(|own| own.message),
        };
        self.survey_all(None).await.into_iter().map(check).collect()
    }

    async fn survey_all(&self, model: Option<&ModelIdentity>) -> Vec<(String, Offer)> {
        let peers = self.peers();
        let key = peers.key.unwrap_or_default();
        let offers = join_all(peers.urls.iter().map(|url| survey(url, &key, model))).await;
        peers.urls.into_iter().zip(offers).collect()
    }

    /// While the result is held, the guard's parts for the model are those of that split.
    pub(crate) async fn choose_split(
        &self,
        model: &Arc<Model>,
        settings: &ModelSettings,
    ) -> Result<Option<Arc<Split>>> {
        let (arrived, is_forced) = (Instant::now(), settings.use_peers == Some(true));
        let current = || self.guard.split_of(model, settings);
        let has_peers = || !self.peers().urls.is_empty();
        if !may_split(model, settings) || !is_forced && !has_peers() {
            return Ok(None);
        }
        if let Some(split) = current() {
            return Ok(Some(split));
        }
        let Ok(blueprint @ Blueprint { costs: Costs::Decoder(costs), .. }) =
            model.blueprint.as_deref()
        else {
            return Ok(None);
        };
        let whole = self.guard.whole_parts(model, settings).list();
        let loaded = self.guard.core().state.parts_of(&model.key);
        let is_loaded = |part: &Part| part.component == Component::Text && loaded.contains(part);
        if !is_forced && whole.iter().any(is_loaded) {
            return Ok(None);
        }
        self.guard.tick();
        let most = self.guard.core().state.most_for(&model.key);
        let context = settings.context_window(blueprint.context_window()).min(USEFUL_CONTEXT);
        let work = RequestEstimate::of_text(context, costs).admission();
        if !is_forced && Part::with_work(&whole, work) <= most {
            return Ok(None);
        }

        let last = self.guard.sharing.surveys.lock().entry(model.key.clone()).or_default().clone();
        let mut last = last.lock().await;
        let outcome = match (current(), &*last) {
            (Some(split), _) => return Ok(Some(split)),
            (None, Some((ended, Some(failure)))) if *ended > arrived => Err(failure.clone()),
            _ => {
                // Boxed, or its HTTP client would be a part of every request's future.
                let outcome = self.plan(model, &whole, most).boxed().await;
                *last = Some((Instant::now(), outcome.as_ref().err().cloned()));
                outcome
            }
        };
        match outcome {
            Err(_) if !is_forced && Part::peak_of(&whole) <= most => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// `whole` are the model's parts if it is not split, and `most` is the memory here for them.
    async fn plan(&self, model: &Arc<Model>, whole: &[Part], most: u64) -> Result<Arc<Split>> {
        let (blueprint, identity, units) = {
            let model = model.clone();
            blocking(move || examine(&model)).await??
        };
        let (mut lenders, mut problems) = (Vec::new(), Vec::new());
        for (url, offer) in self.survey_all(Some(&identity)).await {
            let topic = Topic::Peer(url.clone());
            match offer {
                Ok(bytes) => {
                    self.notifier().resolve(&topic);
                    lenders.push((url, bytes));
                }
                Err(problem) => {
                    let text =
                        format!("Peer {url} is not used for {}. {}", model.id, problem.message);
                    self.notifier().post_about(topic, text);
                    problems.push(problem.of_peer(&url));
                }
            }
        }
        let stays =
            |part: &&Part| matches!(part.component, Component::Tokenizer | Component::Tower);
        let beside =
            whole.iter().filter(stays).map(|part| part.peak).sum::<u64>() + ring::bytes_to_open();
        let offers = lenders.iter().map(|(_, bytes)| *bytes);
        let free: Vec<_> = [most.saturating_sub(beside)].into_iter().chain(offers).collect();
        let sizes: Vec<_> = units.iter().map(|(_, bytes)| *bytes).collect();
        let Some(plan) = plan_split(&sizes, &free) else {
            let failure = explain(&model.id, &sizes, &free, &problems);
            self.notifier().record(format!("Refused: {failure}"));
            return Err(failure);
        };
        let layers = |own: &Range<usize>| units[own.start].0.start..units[own.end - 1].0.end;
        let used = lenders.into_iter().zip(&plan[1..]).filter(|(_, own)| !own.is_empty());
        let (own_layers, stage) = (layers(&plan[0]), layers(&plan[0]));
        let first_stage = blocking(move || blueprint.stage(stage)).await?;
        self.open_ring().await?;
        let split = Arc::new(Split {
            model_version: model.version,
            version: new_version(),
            identity,
            first_stage: first_stage
                .map_err(|cause| Failure::broken_model(&model.id, &sentence(cause)))?
                .into(),
            own_layers,
            lenders: used.map(|((url, _), own)| (url, layers(own))).collect(),
            key: self.peers().key.unwrap_or_default(),
            is_lost: false.into(),
        });
        self.guard.sharing.splits.lock().insert(model.key.clone(), Arc::downgrade(&split));
        Ok(split)
    }
}

type ShortestStages = Vec<(Range<usize>, u64)>;

/// It reads the model's files.
fn examine(model: &Model) -> Result<(Arc<Blueprint>, ModelIdentity, ShortestStages)> {
    let broken = |reason: String| Failure::broken_model(&model.id, &reason);
    let blueprint = model.blueprint.clone().map_err(broken)?;
    let identity = ModelIdentity {
        name: model.id.clone(),
        tensor_bytes: blueprint.checkpoint.tensor_bytes(),
        digest: model.digest().map_err(broken)?,
        precision: blueprint.precision_name(),
    };
    let stages = blueprint.shortest_stages().map_err(|cause| broken(sentence(cause)))?;
    Ok((blueprint, identity, stages))
}

/// Why no split fits. While a peer may come back, the failure is a passing one.
fn explain(id: &str, sizes: &[u64], free: &[u64], problems: &[Problem]) -> Failure {
    let (needed, lent) = (sizes.iter().sum(), free[1..].iter().sum());
    let mut message = match (sizes.len(), free.len()) {
        (1, _) => format!("{id} cannot be split, because its layers depend on each other."),
        (_, 1) => format!(
            "{id} cannot be split, because no peer can be used. It needs {}, and this Mac has {} for it.",
            Bytes(needed),
            Bytes(free[0])
        ),
        _ => format!(
            "{id} needs {} of memory, in whole layers and with at least {} here. This Mac has {} for it, and its peers lend {}.",
            Bytes(needed),
            Bytes(sizes[0]),
            Bytes(free[0]),
            Bytes(lent)
        ),
    };
    message.extend(problems.iter().map(|problem| format!(" {}", problem.message)));
    match problems.iter().any(|problem| problem.kind == ProblemKind::Passing) {
        true => Code::DeviceError.because(message),
        false => Failure {
            bytes: Some((needed, free[0] + lent)),
            ..Code::InsufficientMemory.because(message)
        },
    }
}
