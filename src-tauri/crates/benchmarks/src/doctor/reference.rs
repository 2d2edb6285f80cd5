//! The exact checks, on the bundled checkpoints in float32.

use std::io;
use std::path::Path;

use futures_util::future::try_join_all;
use perch_pool::{
    CacheSettings, ChatRequest, Home, ImageFile, Message, Part, Pool, PoolOptions, Precision,
    ResourceSettings, Result, Role,
};
use serde::Deserialize;
use serde_json::Value;

use super::bundle::{FAMILIES, unpack};
use super::{CheckResult, check, pass_if};
use crate::report::{Check, CheckStatus};
use crate::target::{Answer, Target};

pub(super) const CHECKS: usize = 3 * FAMILIES.len() + 1;
/// The largest difference in log-probability allowed between two of Perch's own runs.
const TOLERANCE: f32 = 1e-3;
const ALTERNATIVES: usize = 20;

#[derive(Deserialize)]
struct Case {
    tolerance: f32,
    messages: Vec<Value>,
    output_ids: Vec<u32>,
    steps: Vec<Step>,
}

/// The likeliest tokens at one position.
#[derive(Deserialize)]
struct Step {
    ids: Vec<u32>,
    logprobs: Vec<f32>,
}

struct Family<'a> {
    target: Target,
    dir: &'a Path,
    cases: Vec<Case>,
}

pub(super) async fn run_checks(dir: &Path, add: impl Fn(Check)) -> io::Result<()> {
    let models = dir.join("checkpoints");
    unpack(&models)?;
    let cache = CacheSettings { disk_bytes: Some(0), ..CacheSettings::default() };
    let options = PoolOptions {
        model_dirs: vec![models.clone()],
        precision: Precision::Float32,
        resources: ResourceSettings { cache, ..ResourceSettings::default() },
        ..PoolOptions::default()
    };
    let pool = Pool::open(Home::at(&dir.join("home"))?, options).await?;
    for name in FAMILIES {
        let family = Family {
            target: Target::find(&pool, name).await.map_err(io::Error::other)?,
            cases: serde_json::from_slice(&std::fs::read(
                models.join(name).join("expected.json"),
            )?)?,
            dir: &models,
        };
        let cold = family.cold().await;
        let cold = cold.as_deref().map_err(Clone::clone);
        let named = |what: &str| format!("Tiny {name}: {what}");
        add(check(
            named("reference answers"),
            cold.clone().and_then(|cold| family.matches_reference(cold)),
        ));
        let Ok(cold) = cold else { continue };
        add(check(named("cached equals cold"), family.cached(cold).await));
        add(check(named("batched equals solo"), family.batched(cold).await));
    }
    add(check("Custom kernels match their reference implementations", kernels(&pool).await));
    pool.shut_down().await;
    Ok(())
}

async fn kernels(pool: &Pool) -> CheckResult {
    let checks = pool.check_kernels().await?;
    if checks.is_empty() {
        return Ok((CheckStatus::Skip, "none is in use".into()));
    }
    let errors: Vec<_> =
        checks.iter().map(|check| format!("{} {:.0e}", check.name, check.error)).collect();
    pass_if(checks.iter().all(|check| check.passes()), errors.join(", "))
}

/// NaN counts as an infinite difference.
fn largest(gaps: impl Iterator<Item = f32>) -> f32 {
    gaps.map(|gap| if gap.is_nan() { f32::INFINITY } else { gap.abs() }).fold(0.0, f32::max)
}

/// The largest difference in log-probability; infinite if other tokens were chosen.
fn distance(answer: &Answer, chosen: &[u32], steps: &[Step]) -> f32 {
    if !answer.tokens.iter().map(|token| token.chosen.id).eq(chosen.iter().copied()) {
        return f32::INFINITY;
    }
    largest(answer.tokens.iter().zip(steps).flat_map(|(token, step)| {
        step.ids.iter().zip(&step.logprobs).map(|(id, expected)| {
            token
                .top
                .iter()
                .find(|found| found.id == *id)
                .map_or(f32::INFINITY, |found| found.logprob - expected)
        })
    }))
}

fn distance_between(found: &[Answer], expected: &[Answer]) -> f32 {
    largest(found.iter().zip(expected).map(|(found, expected)| {
        let chosen: Vec<u32> = expected.tokens.iter().map(|token| token.chosen.id).collect();
        // The last of the alternatives may change places with one that is not listed.
        let step = |token: &perch_pool::TokenChoice| {
            let (ids, logprobs) =
                token.top.iter().take(ALTERNATIVES / 4).map(|top| (top.id, top.logprob)).unzip();
            Step { ids, logprobs }
        };
        distance(found, &chosen, &expected.tokens.iter().map(step).collect::<Vec<_>>())
    }))
}

impl Family<'_> {
    fn message(&self, message: &Value) -> Result<Message> {
        let role =
            [Role::System, Role::Assistant].into_iter().find(|role| message["role"] == role.name());
        let part = |part: &Value| match part["image_url"]["url"].as_str() {
            Some(path) => Ok(Part::Image(ImageFile::read(&self.dir.join(path))?)),
            None => {
                Ok(Part::Text(part["text"].as_str().or(part.as_str()).unwrap_or_default().into()))
            }
        };
        let content = &message["content"];
        let parts = content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice);
        Ok(Message::new(role.unwrap_or(Role::User), parts.iter().map(part).collect::<Result<_>>()?))
    }

    fn request(&self, case: &Case) -> Result<ChatRequest> {
        let messages =
            case.messages.iter().map(|message| self.message(message)).collect::<Result<_>>()?;
        let mut request = self.target.request(messages, case.output_ids.len());
        // The reference left this to the template.
        request.options.enable_thinking = None;
        Ok(ChatRequest { logprobs: Some(ALTERNATIVES), ..request })
    }

    async fn ask(&self, case: &Case) -> Result<Answer> {
        self.target.ask(self.request(case)?).await
    }

    async fn cold(&self) -> Result<Vec<Answer>> {
        self.target.load_for_chat().await?;
        let mut answers = Vec::new();
        for case in &self.cases {
            self.target.pool.clear_caches().await?;
            answers.push(self.ask(case).await?);
        }
        Ok(answers)
    }

    fn matches_reference(&self, cold: &[Answer]) -> CheckResult {
        let gaps = || {
            cold.iter().zip(&self.cases).map(|(answer, case)| {
                (distance(answer, &case.output_ids, &case.steps), case.tolerance)
            })
        };
        let (good, worst) = (
            gaps().filter(|(gap, tolerance)| gap <= tolerance).count(),
            largest(gaps().map(|(gap, _)| gap)),
        );
        pass_if(
            good == cold.len(),
            format!("{good} of {} match transformers, off by at most {worst:.0e}", cold.len()),
        )
    }

    async fn cached(&self, cold: &[Answer]) -> CheckResult {
        let mut warm = Vec::new();
        for case in &self.cases {
            self.ask(case).await?;
            warm.push(self.ask(case).await?);
        }
        let reused: usize = warm.iter().map(|answer| answer.summary.stats.cached_tokens).sum();
        let gap = distance_between(&warm, cold);
        pass_if(
            reused > 0 && gap <= TOLERANCE,
            format!("{reused} tokens reused, off by at most {gap:.0e}"),
        )
    }

    async fn batched(&self, solo: &[Answer]) -> CheckResult {
        self.target.pool.clear_caches().await?;
        // A long reply runs beside them, so that they are batched however quickly each ends.
        let long =
            self.target.request(vec![Message::text(Role::User, "Go on.")], self.target.window);
        let _long_reply = self.target.pool.chat(ChatRequest { ignores_end: true, ..long }).await?;
        let together = try_join_all(self.cases.iter().map(|case| self.ask(case))).await?;
        let widest =
            together.iter().map(|answer| answer.summary.stats.max_batch).max().unwrap_or(0);
        let gap = distance_between(&together, solo);
        pass_if(
            widest > 1 && gap <= TOLERANCE,
            format!("{widest} at once, off by at most {gap:.0e}"),
        )
    }
}
