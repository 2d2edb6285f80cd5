//! All that is known of a model without loading it. When its files change, it is examined anew.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use perch_cache::Key;
use perch_checkpoint::{
    Checkpoint, Detection, Error, Stamp, decode_text, family_of, fingerprint, is_classifier,
    is_whisper, read_config, read_json, sentence,
};
use perch_models::{Blueprint, Costs, DeviceKind, DraftBlueprint, Precision};
use perch_settings::{Kind, ModelSettings};
use serde_json::Value;

use crate::defaults::defaults;
use crate::discover::{Found, name_of, repository};
use crate::drafter::Choice;
use crate::registry::Identity;

const TEMPLATE_FILES: [&str; 4] =
    ["chat_template.jinja", "chat_template.json", "tokenizer_config.json", "processor_config.json"];
const MAX_TEMPLATE_FILE_BYTES: u64 = 16 << 20;

/// Where in its files a load found something broken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fault {
    Text,
    Tower,
}

pub struct Model {
    /// What its settings are stored under.
    pub key: String,
    /// What users and clients call it.
    pub id: String,
    /// Differs from that of every other model, and of this one before its files changed.
    pub version: u64,
    pub dir: PathBuf,
    /// Its folder's or its repository's, which namesakes share.
    pub name: String,
    /// `org/repo`, or `parent/folder`.
    pub long_name: String,
    /// If it is in a Hugging Face cache: a branch, a tag or a commit's hash.
    pub revision: Option<String>,
    pub size_bytes: u64,
    pub tokenizer_file_bytes: u64,
    pub family: String,
    pub quantization: Option<String>,
    pub detection: Detection,
    pub detected_kind: Kind,
    /// Or a sentence that says why it cannot run.
    pub blueprint: Result<Arc<Blueprint>, String>,
    /// Whether its files hold a multi-token prediction head that can be used.
    pub has_mtp_head: bool,
    /// Whether its chat template can be told to think less, or not at all.
    pub has_thinking_switch: bool,
    /// Perch cannot run it or its tower, however intact its files are.
    is_unsupported: bool,
    /// What applies where neither a request nor the settings say.
    pub defaults: ModelSettings,
    precision: Precision,
    /// The files' sizes and times when their contents were last known to be these.
    stamp: Mutex<Option<Stamp>>,
    /// Taken when it is first used. `None` if the files changed or failed meanwhile.
    fingerprint: OnceLock<Option<[u8; 32]>>,
    faults: Mutex<HashMap<Fault, String>>,
    digest: OnceLock<String>,
    streamed: OnceLock<(u64, Arc<Blueprint>)>,
    /// By `draft_model`, or `None` for its own multi-token prediction head.
    pub(crate) drafters: Mutex<HashMap<Option<String>, Choice>>,
}

/// Differs from every other version, of any model or part.
pub fn new_version() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed)
}

/// Such as `4-bit`, for the model in `dir`.
pub fn quantization_of(dir: &Path) -> Option<String> {
    quantization(&read_config(dir).ok()?)
}

fn quantization(config: &Value) -> Option<String> {
    config["quantization"]["bits"].as_u64().map(|bits| format!("{bits}-bit"))
}

/// Searches the files' text, because parsing every model's would slow the launch.
fn has_thinking_switch(dir: &Path) -> bool {
    let paths = TEMPLATE_FILES.iter().map(|name| dir.join(name)).filter(|path| path.is_file());
    paths.flat_map(std::fs::File::open).any(|file| {
        let mut bytes = Vec::new();
        let text =
            file.take(MAX_TEMPLATE_FILE_BYTES).read_to_end(&mut bytes).map(|_| decode_text(&bytes));
        text.is_ok_and(|text| text.contains("enable_thinking") || text.contains("reasoning_effort"))
    })
}

impl Model {
    pub(crate) fn missing(Identity { key, id }: Identity, dir: PathBuf) -> Self {
        let reason =
            format!("Its folder, {}, is missing. It loads again when that is back.", dir.display());
        Self {
            version: new_version(),
            name: id.clone(),
            long_name: name_of(&dir),
            revision: None,
            size_bytes: 0,
            tokenizer_file_bytes: 0,
            family: "unknown".into(),
            quantization: None,
            detection: Detection { has_tower: false, reason: "Its files cannot be read.".into() },
            detected_kind: Kind::Llm,
            blueprint: Err(reason),
            has_mtp_head: false,
            has_thinking_switch: false,
            is_unsupported: false,
            defaults: ModelSettings::default(),
            precision: Precision::default(),
            stamp: Mutex::default(),
            fingerprint: OnceLock::new(),
            faults: Mutex::default(),
            digest: OnceLock::new(),
            streamed: OnceLock::new(),
            drafters: Mutex::default(),
            key,
            id,
            dir,
        }
    }

    pub(crate) fn examine(identity: Identity, found: Found, precision: Precision) -> Self {
        let Found { dir, long_name, revision, .. } = found;
        let (stamp, name) = (Stamp::of(&dir), name_of(Path::new(&long_name)));
        let config = read_config(&dir).unwrap_or_default();
        let checkpoint = Checkpoint::open(&dir);
        let mut detection =
            checkpoint.as_ref().map(Checkpoint::detect).unwrap_or_else(|_| Detection {
                has_tower: config["vision_config"].is_object(),
                reason: "Judged by the config alone, because the weights cannot be read.".into(),
            });
        let blueprint = checkpoint.and_then(|checkpoint| Blueprint::new(checkpoint, precision));
        let window = blueprint.as_ref().ok().map(|blueprint| blueprint.context_window());
        let is_encoder =
            blueprint.as_ref().is_ok_and(|blueprint| matches!(blueprint.costs, Costs::Encoder(_)));
        let mut detected_kind = if detection.has_tower { Kind::Vlm } else { Kind::Llm };
        if is_whisper(&config) {
            (detected_kind, detection.reason) =
                (Kind::Speech, "The config describes a Whisper.".into());
        } else if let Some((kind, reason)) = retrieval_kind(&dir, &name, &config, is_encoder) {
            (detected_kind, detection.reason) = (kind, reason.into());
        }
        let obstacle = match &blueprint {
            Ok(blueprint) => blueprint.tower.as_ref().err().filter(|_| detection.has_tower),
            Err(error) => Some(error),
        };
        Self {
            is_unsupported: matches!(obstacle, Some(Error::Unsupported(_))),
            has_mtp_head: blueprint
                .as_ref()
                .is_ok_and(|own| DraftBlueprint::new(own, None).is_ok()),
            has_thinking_switch: has_thinking_switch(&dir),
            size_bytes: stamp.size_bytes,
            tokenizer_file_bytes: dir
                .join("tokenizer.json")
                .metadata()
                .map_or(0, |file| file.len()),
            family: format!("{:.60}", family_of(&config)),
            quantization: quantization(&config),
            defaults: defaults(&dir, &config, window),
            blueprint: blueprint.map(Arc::new).map_err(sentence),
            stamp: Mutex::new(Some(stamp)),
            name,
            long_name,
            revision,
            detection,
            detected_kind,
            precision,
            ..Self::missing(identity, dir)
        }
    }

    pub fn missing_notice(&self) -> String {
        format!("The folder of {} is missing. The model loads again when it is back.", self.id)
    }

    /// A cheap look at the files' sizes and times. If it fails, a scan finds out more.
    pub fn looks_unchanged(&self) -> bool {
        Some(Stamp::of(&self.dir)) == *self.stamp.lock()
    }

    /// Touching a file, or adding one that Perch does not read, changes nothing.
    pub(crate) fn is_unchanged(&self) -> bool {
        let stamp = Some(Stamp::of(&self.dir));
        if stamp == *self.stamp.lock() {
            return true;
        }
        let Some(Some(known)) = self.fingerprint.get() else { return false };
        // A passing read error is no reason to unload it. The next scan looks again.
        let Ok(now) = fingerprint(&self.dir) else { return true };
        if now == *known {
            *self.stamp.lock() = stamp;
        }
        now == *known
    }

    /// Stands for these weights, as this Perch computes with them, in the caches. The first call
    /// reads files.
    pub fn cache_key(&self) -> Key {
        let take = || fingerprint(&self.dir).ok().filter(|_| self.looks_unchanged());
        let contents = match self.fingerprint.get_or_init(take) {
            Some(hash) => hash.to_vec(),
            None => {
                format!("{} {} {:?}", std::process::id(), self.version, self.stamp.lock()).into()
            }
        };
        let arithmetic = format!(
            "{} {:?} {:?}",
            env!("CARGO_PKG_VERSION"),
            self.precision,
            DeviceKind::current()
        );
        Key::of(&[&contents, self.key.as_bytes(), arithmetic.as_bytes()])
    }

    /// The same, if the model has been loaded before. It reads no files.
    pub fn known_cache_key(&self) -> Option<Key> {
        self.fingerprint.get().map(|_| self.cache_key())
    }

    /// See [`Checkpoint::digest`]. The first call reads files.
    pub fn digest(&self) -> Result<String, String> {
        if let Some(digest) = self.digest.get() {
            return Ok(digest.clone());
        }
        let digest = self.blueprint.as_ref()?.checkpoint.digest().map_err(sentence)?;
        Ok(self.digest.get_or_init(|| digest).clone())
    }

    /// Its language model with the experts left on disk, and a version for that. `None` if it has none.
    pub fn with_experts_on_disk(&self) -> Option<(u64, Arc<Blueprint>)> {
        let whole = self.blueprint.as_ref().ok().filter(|blueprint| blueprint.has_experts())?;
        if self.streamed.get().is_none() {
            drop(self.streamed.set((new_version(), Arc::new(whole.streaming_experts().ok()?))));
        }
        self.streamed.get().cloned()
    }

    /// The same, if the settings ask for it.
    pub fn streamed(&self, settings: &ModelSettings) -> Option<(u64, Arc<Blueprint>)> {
        settings.stream_experts?.then(|| self.with_experts_on_disk())?
    }

    /// Remembered until its files change, or they are read again.
    pub fn record_fault(&self, fault: Fault, reason: String) {
        self.faults.lock().insert(fault, reason);
    }

    pub fn forget_faults(&self) {
        self.faults.lock().clear();
        self.drafters.lock().retain(|_, choice| choice.drafter.is_ok());
    }

    /// Why the tower that its files hold cannot be used.
    pub fn tower_problem(&self) -> Option<String> {
        let blueprint = self.blueprint.as_ref().ok().filter(|_| self.detection.has_tower)?;
        let recorded = self.faults.lock().get(&Fault::Tower).cloned();
        blueprint.tower.as_ref().err().map(sentence).or(recorded)
    }

    /// Why it cannot be loaded as the kind that it is set to be.
    pub fn problem(&self, settings: &ModelSettings) -> Option<String> {
        let in_tower = || {
            let problem = self.tower_problem().filter(|_| self.kind(settings) == Kind::Vlm)?;
            Some(format!(
                "Its vision tower is broken. {problem} Choose Treat as LLM to use it for text."
            ))
        };
        let recorded = self.faults.lock().get(&Fault::Text).cloned();
        self.blueprint.as_ref().err().cloned().or(recorded).or_else(in_tower)
    }

    /// Whether other copies of its files might mend what is wrong with it.
    pub fn is_damaged(&self) -> bool {
        let is_broken = self.blueprint.is_err() || self.tower_problem().is_some();
        is_broken && !self.is_unsupported || !self.faults.lock().is_empty()
    }

    /// If it is in a Hugging Face cache: its repository's id, and that cache.
    pub fn hub_source(&self) -> Option<(String, &Path)> {
        let folder = repository(&self.dir)?;
        let repo = name_of(folder).split_once("--")?.1.replacen("--", "/", 1);
        Some((repo, folder.parent()?)).filter(|(repo, _)| repo.contains('/'))
    }

    pub fn can_be(&self, kind: Kind) -> bool {
        let is_language_model = match &self.blueprint {
            Ok(blueprint) => matches!(blueprint.costs, Costs::Decoder(_)),
            Err(_) => self.detected_kind != Kind::Speech,
        };
        match kind {
            _ if kind == self.detected_kind => true,
            Kind::Speech => false,
            Kind::Vlm => is_language_model && self.detection.has_tower,
            Kind::Llm | Kind::Embedding | Kind::Reranker => is_language_model,
        }
    }

    /// No override can make a model what its files are not.
    pub fn kind(&self, settings: &ModelSettings) -> Kind {
        settings.model_type_override.filter(|&kind| self.can_be(kind)).unwrap_or(self.detected_kind)
    }
}

/// What marks a model as one for embedding or reranking, if anything does.
fn retrieval_kind(
    dir: &Path,
    name: &str,
    config: &Value,
    is_encoder: bool,
) -> Option<(Kind, &'static str)> {
    let modules =
        read_json(&dir.join("modules.json")).ok().flatten().unwrap_or_default().to_string();
    let is_named = |word| !is_encoder && name.to_lowercase().contains(word);
    [
        (
            is_classifier(config),
            Kind::Reranker,
            "The config describes a classifier that gives a score.",
        ),
        (
            modules.contains("LogitScore") && !is_encoder,
            Kind::Reranker,
            "Its sentence-transformers modules give a score.",
        ),
        (
            modules.contains("Pooling"),
            Kind::Embedding,
            "Its sentence-transformers modules pool its output.",
        ),
        (is_encoder, Kind::Embedding, "It is an encoder with no head."),
        // Qwen3's forms differ from its chat models in nothing but their training.
        (is_named("rerank"), Kind::Reranker, "Its name says that it reranks."),
        (is_named("embed"), Kind::Embedding, "Its name says that it embeds."),
    ]
    .into_iter()
    .find_map(|(holds, kind, reason)| holds.then_some((kind, reason)))
}
