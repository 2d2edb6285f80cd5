//! The engine's own life cycle, on a tiny model.

use std::path::Path;

use perch_cache::{Budgets, Key};
use perch_checkpoint::Checkpoint;
use perch_ledger::GIB;
use perch_models::{Blueprint, Precision};
use perch_prompt::Prompt;

use super::*;

struct Rig {
    engine: Engine,
    ledger: Ledger,
    cache: Cache,
    /// Set to make the worker panic once, outside any guard.
    panics: Arc<AtomicBool>,
    _dir: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        let (dir, ledger) = (tempfile::tempdir().unwrap(), Ledger::unlimited());
        let budgets = Budgets { prefix_ram: GIB, ..Budgets::default() };
        let cache = Cache::open(dir.path().into(), budgets, ledger.clone()).unwrap();
        let panics = Arc::<AtomicBool>::default();
        let is_due = panics.clone();
        let probe: Probe = Arc::new(move |stage| {
            assert!(stage != Stage::Schedule || !is_due.swap(false, Ordering::SeqCst), "injected");
            Ok(())
        });
        let options = EngineOptions { probe: Some(probe), ..EngineOptions::default() };
        let engine =
            Engine::start(options, ledger.clone(), cache.clone(), Box::new(|_| false)).unwrap();
        Self { engine, ledger, cache, panics, _dir: dir }
    }

    async fn load(&self) -> Result<Weights> {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../tests/fixtures/tiny/llama");
        let blueprint = Blueprint::new(Checkpoint::open(&dir)?, Precision::Float32)?;
        let reservation = self.ledger.reserve(GIB).unwrap();
        self.engine.load(Source::Text(Arc::new(blueprint)), reservation, |_| {}).await
    }

    /// The prompt is 300 of `token`, which is long enough for the cache to hold its state.
    fn job(&self, weights: &Weights, token: u32) -> Job {
        Job {
            text: weights.clone(),
            tower: None,
            drafter: None,
            prompt_lookup: false,
            model_key: Key([1; 32]),
            kv_bits: None,
            prompt: Prompt { tokens: vec![token; 300], ..Prompt::default() },
            image_keys: Vec::new(),
            claim: None,
            reservation: self.ledger.reserve(GIB).unwrap(),
            sampling: Sampling::default(),
            constraint: None,
            max_tokens: 3,
            end_tokens: Vec::new(),
            may_stop_early: false,
            vocabulary_size: 100,
            lent: None,
        }
    }

    async fn generate(&self, job: Job) -> Result<Vec<u32>> {
        let (mut handle, mut tokens) = (self.engine.submit(job), Vec::new());
        loop {
            match handle.next().await {
                Event::Token(sampled) => tokens.push(sampled.chosen.token),
                Event::Finished(..) => return Ok(tokens),
                Event::Failed(error) => return Err(error),
                _ => {}
            }
        }
    }
}

fn is_restart(outcome: Result<Vec<u32>>) -> bool {
    matches!(outcome, Err(Error::Device(cause)) if cause.contains("restarted"))
}

#[tokio::test]
async fn a_panic_outside_a_guard_fails_requests_frees_everything_and_restarts_the_worker() {
    let rig = Rig::new();
    let old = rig.load().await.unwrap();
    let expected = rig.generate(rig.job(&old, 50)).await.unwrap();
    assert!(rig.engine.is_running() && rig.cache.ram_bytes() > 0);

    rig.panics.store(true, Ordering::SeqCst);
    assert!(is_restart(rig.generate(rig.job(&old, 51)).await));
    assert_eq!((rig.engine.restarts(), rig.ledger.reserved()), (1, 0));

    let new = rig.load().await.unwrap();
    assert!(rig.engine.is_running());
    assert!(is_restart(rig.generate(rig.job(&old, 50)).await));
    drop(old);
    assert_eq!(rig.generate(rig.job(&new, 50)).await.unwrap(), expected);
    assert_eq!(rig.engine.restarts(), 1);

    rig.engine.shut_down();
    assert!(!rig.engine.is_running());
    assert!(matches!(rig.generate(rig.job(&new, 50)).await, Err(Error::Stopped)));
    assert!(matches!(rig.load().await, Err(Error::Stopped)));
}

#[tokio::test]
async fn a_job_that_reserved_too_little_fails_alone() {
    let rig = Rig::new();
    let weights = rig.load().await.unwrap();
    let job = Job { reservation: rig.ledger.reserve(0).unwrap(), ..rig.job(&weights, 50) };
    assert!(
        matches!(rig.generate(job).await, Err(Error::Device(cause)) if cause.contains("reserved"))
    );
    assert_eq!(rig.generate(rig.job(&weights, 50)).await.unwrap().len(), 3);
    assert_eq!(rig.engine.restarts(), 0);
}
