//! The pool on real MLX, with a probe that can hold or fail any step of the engine.

mod cancelling;
mod failures;
mod metal_estimates;
mod pressure;
mod sparing;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use perch_engine::{Error, Stage};
use perch_pool::*;

type Hook = Box<dyn FnMut(Stage) -> std::result::Result<(), Error> + Send>;

/// MLX's counters belong to the process, so the tests take turns.
static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

struct Rig {
    pool: Pool,
    hook: Arc<Mutex<Option<Hook>>>,
    _home: tempfile::TempDir,
    _turn: tokio::sync::MutexGuard<'static, ()>,
}

fn fixtures() -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../tests/fixtures/tiny")
}

impl Rig {
    async fn new() -> Self {
        let (turn, home) = (TURN.lock().await, tempfile::tempdir().unwrap());
        let hook = Arc::<Mutex<Option<Hook>>>::default();
        let shared = hook.clone();
        let probe =
            Arc::new(move |stage| shared.lock().as_mut().map_or(Ok(()), |hook| hook(stage)));
        let engine = EngineOptions {
            chunk_tokens: Some(32),
            probe: Some(probe),
            ..EngineOptions::default()
        };
        let options = PoolOptions {
            model_dirs: vec![fixtures()],
            engine,
            precision: Precision::Float32,
            resources: ResourceSettings { max_concurrent_requests: Some(2), ..Default::default() },
            ..PoolOptions::default()
        };
        Self {
            pool: Pool::open(Home::at(home.path()).unwrap(), options).await.unwrap(),
            hook,
            _home: home,
            _turn: turn,
        }
    }

    fn set_hook(&self, hook: impl FnMut(Stage) -> std::result::Result<(), Error> + Send + 'static) {
        *self.hook.lock() = Some(Box::new(hook));
    }

    /// Holds the engine after its `count`th step of a kind. The first channel says that it is
    /// held; dropping the second lets it go.
    fn hold_at(
        &self,
        wanted: Stage,
        mut count: usize,
    ) -> (tokio::sync::oneshot::Receiver<()>, std::sync::mpsc::Sender<()>) {
        let ((held, is_held), (release, released)) =
            (tokio::sync::oneshot::channel(), std::sync::mpsc::channel());
        let mut held = Some(held);
        self.set_hook(move |stage| {
            count = count.saturating_sub(usize::from(stage == wanted));
            if let Some(held) = held.take_if(|_| count == 0) {
                held.send(()).unwrap();
                released.recv().unwrap_or_default();
            }
            Ok(())
        });
        (is_held, release)
    }

    async fn answer(&self, request: ChatRequest) -> Result<(Vec<TokenChoice>, Summary)> {
        let (_, tokens, summary) = self.pool.chat(request).await?.whole().await?;
        Ok((tokens, summary))
    }

    /// What the request gives with nothing cached. Leaves nothing cached.
    async fn cold_answer(&self, request: ChatRequest) -> Vec<TokenChoice> {
        self.pool.clear_caches().await.unwrap();
        let (tokens, _) = self.answer(request).await.unwrap();
        self.pool.clear_caches().await.unwrap();
        tokens
    }

    async fn until(&self, holds: impl Fn(&Pool) -> bool) {
        for _ in 0..6000 {
            if holds(&self.pool) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("the condition never held: {:?}", self.pool.status());
    }

    async fn finish(self) {
        self.until(|pool| (pool.status().running, pool.status().request_bytes) == (0, 0)).await;
        self.pool.shut_down().await;
    }
}

/// About 400 tokens, and an image at the end if the model can see.
fn request(rig: &Rig, model: &str) -> ChatRequest {
    let mut parts = vec![Part::Text("the bird on the branch sings; ".repeat(30))];
    if rig.pool.models().iter().any(|found| found.id == model && found.kind == Kind::Vlm) {
        parts.push(Part::Image(ImageFile::read(&fixtures().join("images/211x137-0.png")).unwrap()));
    }
    ChatRequest {
        model: model.into(),
        conversation: Conversation::new(vec![Message::new(Role::User, parts)]),
        options: ModelSettings {
            max_tokens: Some(6),
            temperature: Some(0.0),
            ..ModelSettings::default()
        },
        logprobs: Some(0),
        ..ChatRequest::default()
    }
}

/// One that goes on to the end of the context window.
fn endless(rig: &Rig, model: &str) -> ChatRequest {
    ChatRequest {
        options: ModelSettings::default(),
        logit_bias: vec![(70, 100.0)],
        ..request(rig, model)
    }
}

fn assert_same(found: &[TokenChoice], expected: &[TokenChoice]) {
    assert_eq!(found.len(), expected.len());
    for (TokenChoice { chosen: found, .. }, TokenChoice { chosen: expected, .. }) in
        found.iter().zip(expected)
    {
        assert!(
            found.id == expected.id && (found.logprob - expected.logprob).abs() < 1e-3,
            "{found:?} is not {expected:?}"
        );
    }
}
