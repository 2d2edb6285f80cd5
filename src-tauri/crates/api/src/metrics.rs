//! `/metrics`, for Prometheus. No label takes a value from a request, so a client cannot make the
//! number of series grow.

use std::time::Duration;

use axum::extract::{MatchedPath, State};
use axum::http::Method;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use perch_pool::{Code, ModelState, Pool};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::error::{ApiResult, code_name};
use crate::{RequestRecord, Shared};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// nginx's status for a client that left before the answer began.
const CLIENT_LEFT: u16 = 499;
const METHODS: [&str; 6] = ["GET", "HEAD", "POST", "PATCH", "DELETE", "OPTIONS"];
const OTHER: &str = "other";

type Labels = Vec<(&'static str, String)>;

/// A request's method and the pattern of its route, as labels.
pub(crate) struct Route(Labels);

impl Route {
    pub fn new(method: &Method, path: Option<&MatchedPath>) -> Self {
        let method = METHODS.into_iter().find(|known| *known == method.as_str()).unwrap_or(OTHER);
        let route = path.map_or(OTHER, MatchedPath::as_str);
        Self(vec![("method", method.into()), ("route", route.into())])
    }

    fn with(&self, name: &'static str, value: String) -> Labels {
        self.0.iter().cloned().chain([(name, value)]).collect()
    }
}

/// Histograms of 10 ms to 11 minutes.
#[derive(Debug, Clone)]
struct Timings(Family<Labels, Histogram>);

impl Default for Timings {
    fn default() -> Self {
        Self(Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.01, 2.0, 17))))
    }
}

/// What adds up from request to request. Clones share it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Metrics {
    requests: Family<Labels, Counter>,
    errors: Family<Labels, Counter>,
    prompt_tokens: Family<Labels, Counter>,
    cached_tokens: Family<Labels, Counter>,
    completion_tokens: Family<Labels, Counter>,
    durations: Timings,
    first_tokens: Timings,
}

impl Metrics {
    /// `is_served` says that the record's model is one of Perch's own names.
    pub fn count(&self, route: &Route, record: &RequestRecord, is_served: bool, took: Duration) {
        let status = record.status.unwrap_or(CLIENT_LEFT).to_string();
        self.requests.get_or_create(&route.with("status", status)).inc();
        self.durations.0.get_or_create(&route.0).observe(took.as_secs_f64());
        if let Some(code) = record.error {
            self.errors.get_or_create(&route.with("code", code_name(code))).inc();
        }
        let Some(model) = record.model.clone().filter(|_| is_served) else { return };
        let model = vec![("model", model)];
        self.prompt_tokens.get_or_create(&model).inc_by(record.prompt_tokens as u64);
        self.cached_tokens.get_or_create(&model).inc_by(record.cached_tokens as u64);
        self.completion_tokens.get_or_create(&model).inc_by(record.completion_tokens as u64);
        if let Some(milliseconds) = record.first_token_milliseconds {
            self.first_tokens.0.get_or_create(&model).observe(milliseconds as f64 / 1000.0);
        }
    }

    fn register(self, registry: &mut Registry) {
        for (name, help, counters) in [
            ("requests", "Requests that have ended", self.requests),
            ("request_errors", "Requests that failed, even in mid-stream", self.errors),
            ("prompt_tokens", "Prompt tokens, cached ones included", self.prompt_tokens),
            ("cached_tokens", "Prompt tokens taken from the cache", self.cached_tokens),
            ("completion_tokens", "Tokens of finished replies", self.completion_tokens),
        ] {
            registry.register(name, help, counters);
        }
        for (name, help, timings) in [
            ("request_duration_seconds", "From arrival to the end of the answer", self.durations),
            ("time_to_first_token_seconds", "Queueing, loading and prefill", self.first_tokens),
        ] {
            registry.register(name, help, timings.0);
        }
    }
}

fn gauges<'a>(
    label: &'static str,
    values: impl IntoIterator<Item = (&'a str, u64)>,
) -> Family<Labels, Gauge> {
    let family = Family::<Labels, Gauge>::default();
    for (name, value) in values {
        family.get_or_create(&vec![(label, name.into())]).set(value.try_into().unwrap_or(i64::MAX));
    }
    family
}

/// What the pool holds at this moment.
fn register_state(pool: &Pool, registry: &mut Registry) {
    let (status, mut loaded) = (pool.status(), pool.models());
    let (memory, caches) = (&status.memory, &status.memory.caches);
    loaded.retain(|model| model.state == ModelState::Loaded);
    for (name, help, value) in [
        ("requests_running", "Requests that a model is working on", status.running as u64),
        ("requests_waiting", "Requests in the queue", status.waiting as u64),
        (
            "admission_paused",
            "1 while memory is too short to admit requests",
            status.is_admission_paused.into(),
        ),
        ("models_loaded", "Models in memory", loaded.len() as u64),
        ("memory_process_bytes", "The footprint of the whole process", memory.process_bytes),
        ("memory_ceiling_bytes", "The most that the process may take", memory.ceiling_bytes),
        (
            "memory_reserved_bytes",
            "Reserved for weights, requests and caches",
            memory.reserved_bytes,
        ),
        ("memory_request_bytes", "Reserved for requests", memory.request_bytes),
        ("memory_mlx_active_bytes", "MLX's arrays", memory.mlx_active_bytes),
        ("memory_mlx_cache_bytes", "MLX's spare buffers", memory.mlx_cache_bytes),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    let weights = gauges("model", loaded.iter().map(|model| (&*model.id, model.memory_bytes)));
    registry.register("model_memory_bytes", "The weights of each loaded model", weights);
    let by_cache = |bytes: &[u64]| {
        let names = ["prefix_ram", "image_ram", "disk", "expert_ram"];
        gauges("cache", names.into_iter().zip(bytes.iter().copied()))
    };
    let sizes = [
        caches.prefix_ram_bytes,
        caches.image_ram_bytes,
        caches.disk_bytes,
        caches.expert_ram_bytes,
    ];
    let budgets =
        [caches.prefix_ram_budget_bytes, caches.image_ram_budget_bytes, caches.disk_budget_bytes];
    registry.register("cache_bytes", "What each cache holds", by_cache(&sizes));
    registry.register("cache_budget_bytes", "What each cache may hold", by_cache(&budgets));
    registry.register("images", "Images in answered requests", ConstCounter::new(caches.images));
    registry.register(
        "images_encoded",
        "Images that no cache had",
        ConstCounter::new(caches.images_encoded),
    );
}

pub(crate) async fn scrape(State(shared): State<Shared>) -> ApiResult<impl IntoResponse> {
    let (mut registry, mut text) = (Registry::with_prefix("perch"), String::new());
    shared.request_log.metrics.register(&mut registry);
    register_state(&shared.pool, &mut registry);
    encode(&mut text, &registry)
        .map_err(|_| Code::DeviceError.because("The metrics cannot be written."))?;
    Ok(([(CONTENT_TYPE, OPEN_METRICS)], text))
}
