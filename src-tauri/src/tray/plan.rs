//! What the menu should hold, as plain data.

use std::collections::HashMap;

use perch_pool::{
    Activity, Bytes, Download, Kind, Loan, MemoryReading, ModelInfo, ModelState, Stage,
};

use super::actions::Action;
use crate::events::Screen;
use crate::overview::Overview;

/// With more models than this, only those that matter now stay at the top.
const MOST_AT_TOP: usize = 12;
const PAGE: usize = 20;
const REASON_LENGTH: usize = 90;
const GIGABYTE: u64 = 1 << 30;

pub struct Node {
    /// Unique among its siblings. An action's id, if it has one.
    pub key: String,
    pub label: String,
    pub shape: Shape,
}

pub enum Shape {
    Separator,
    Text,
    Button,
    Check(bool),
    Submenu(Vec<Node>),
}

fn node(key: impl Into<String>, label: impl Into<String>, shape: Shape) -> Node {
    Node { key: key.into(), label: label.into(), shape }
}

fn separator(after: &str) -> Node {
    node(format!("after {after}"), "", Shape::Separator)
}

/// On Linux a submenu cannot be renamed, so its label is part of its key.
fn submenu(key: &str, label: &str, children: Vec<Node>) -> Node {
    node(format!("menu {key} {label}"), label, Shape::Submenu(children))
}

/// With as many decimals as the window shows.
fn size(bytes: u64) -> String {
    match bytes {
        GIGABYTE.. => format!("{:.2} GB", bytes as f64 / GIGABYTE as f64),
        _ => Bytes(bytes).to_string(),
    }
}

fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Llm => "LLM",
        Kind::Vlm => "VLM",
        Kind::Embedding => "embedding",
        Kind::Reranker => "reranker",
        Kind::Speech => "speech",
    }
}

fn layers(&Stage { first_layer, last_layer, .. }: &Stage) -> String {
    match first_layer == last_layer {
        true => format!("layer {first_layer}"),
        false => format!("layers {first_layer}–{last_layer}"),
    }
}

/// A model under a name that no other has.
#[derive(Clone, Copy)]
struct Entry<'a>(&'a str, &'a ModelInfo);

impl Entry<'_> {
    fn nodes(self) -> Vec<Node> {
        let Self(name, model) = self;
        let kind = kind_name(model.kind);
        let state = match model.state {
            ModelState::Unloaded => "off".into(),
            ModelState::Loading => {
                format!("loading {:.0}%", 100.0 * model.load_progress.unwrap_or(0.0))
            }
            ModelState::Loaded => "loaded".into(),
            ModelState::Failed => "failed".into(),
            ModelState::Missing => "missing".into(),
        };
        let (memory, disk) = (size(model.memory_bytes), size(model.size_bytes));
        let facts = match model.state {
            // Its kind and size are not known.
            ModelState::Missing => String::new(),
            ModelState::Failed => format!(" ({kind}) · {disk} on disk"),
            ModelState::Loaded if let [own, .., last] = &model.stages[..] => {
                format!(" ({kind}) · uses {memory} for {} of {}", layers(own), last.last_layer)
            }
            ModelState::Loaded => format!(" ({kind}) · uses {memory}"),
            ModelState::Unloaded | ModelState::Loading => format!(" ({kind}) · needs {memory}"),
        };
        let label = format!("{name}{facts} · {state}");
        let mut nodes = vec![node(
            Action::Toggle(model.id.clone()).id(),
            label,
            Shape::Check(model.state.is_on()),
        )];
        if let Some(reason) = model.reason.as_ref().filter(|_| model.state == ModelState::Failed) {
            let rest = if reason.chars().count() > REASON_LENGTH { "…" } else { "" };
            nodes.push(node(
                Action::Retry(model.id.clone()).id(),
                format!("    Retry: {reason:.REASON_LENGTH$}{rest}"),
                Shape::Button,
            ));
            nodes.extend((model.is_damaged && model.repo.is_some()).then(|| {
                node(
                    Action::DownloadAgain(model.id.clone()).id(),
                    "    Download Again",
                    Shape::Button,
                )
            }));
        }
        nodes
    }

    /// `None` if there is no choice to make.
    fn kinds(self) -> Option<Node> {
        let Self(name, model) = self;
        let choice = |kind: Option<Kind>| {
            node(
                Action::TreatAs(model.id.clone(), kind).id(),
                format!("Treat as {}", kind.map_or("Auto", kind_name)),
                Shape::Check(model.settings.model_type_override == kind),
            )
        };
        let kinds = [None].into_iter().chain(model.kind_choices.iter().copied().map(Some));
        (!model.kind_choices.is_empty())
            .then(|| submenu(&model.id, name, kinds.map(choice).collect()))
    }
}

fn entries(models: &[ModelInfo]) -> Vec<Entry<'_>> {
    let mut namesakes = HashMap::<&str, usize>::new();
    models.iter().for_each(|model| *namesakes.entry(&model.name).or_default() += 1);
    let mut entries: Vec<_> = models
        .iter()
        .map(|model| {
            Entry(if namesakes[&*model.name] > 1 { &model.id } else { &model.name }, model)
        })
        .collect();
    entries.sort_by_cached_key(|entry| entry.0.to_lowercase());
    entries
}

/// Submenus named as the spines of an encyclopedia are, if one list would be too long.
fn paged<'a>(entries: &[Entry<'a>], nodes: impl Fn(Entry<'a>) -> Vec<Node>) -> Vec<Node> {
    let list = |entries: &[Entry<'a>]| entries.iter().copied().flat_map(&nodes).collect();
    if entries.len() <= PAGE {
        return list(entries);
    }
    let page = |page: &[Entry<'a>]| {
        submenu(
            &page[0].1.id,
            &format!("{:.24} – {:.24}", page[0].0, page[page.len() - 1].0),
            list(page),
        )
    };
    entries.chunks(PAGE).map(page).collect()
}

fn models(models: &[ModelInfo]) -> Vec<Node> {
    if models.is_empty() {
        return vec![node(Action::Open(Screen::Discover).id(), "Get a Model…", Shape::Button)];
    }
    let all = entries(models);
    let is_crowded = all.len() > MOST_AT_TOP;
    let is_favourite = |model: &ModelInfo| {
        [model.settings.is_pinned, model.settings.is_default].contains(&Some(true))
    };
    let mut top: Vec<_> = all
        .iter()
        .copied()
        .filter(|Entry(_, model)| {
            !is_crowded || model.state != ModelState::Unloaded || is_favourite(model)
        })
        .collect();
    if top.len() > MOST_AT_TOP {
        top.sort_by_key(|Entry(_, model)| (!model.state.is_on(), !is_favourite(model)));
        top.truncate(MOST_AT_TOP);
    }
    let mut nodes: Vec<_> = top.iter().copied().flat_map(Entry::nodes).collect();
    nodes.extend(is_crowded.then(|| submenu("", "All Models", paged(&all, Entry::nodes))));
    let kinds: Vec<_> = top.into_iter().filter_map(Entry::kinds).collect();
    nodes.extend((!kinds.is_empty()).then(|| submenu("", "Treat As", kinds)));
    nodes
}

/// In whole percent, so that the label changes seldom.
fn progress(Download { repo, done_bytes, total_bytes, .. }: &Download) -> String {
    match done_bytes.saturating_mul(100).checked_div(*total_bytes) {
        Some(percent) => format!("{repo} · {}% of {}", percent.min(100), size(*total_bytes)),
        None => repo.clone(),
    }
}

fn downloads(overview: &Overview) -> Vec<Node> {
    let resume = |download: &Download| {
        let label = format!("Resume {}", progress(download));
        node(Action::ResumeDownload(download.repo.clone()).id(), label, Shape::Button)
    };
    // One runs at a time, so no other can be resumed meanwhile.
    let mut nodes: Vec<_> = match &overview.download {
        Some(running) => vec![
            node("download", format!("Downloading {}", progress(running)), Shape::Text),
            node(Action::CancelDownload.id(), "Cancel Download", Shape::Button),
        ],
        None => overview.unfinished_downloads.iter().take(MOST_AT_TOP).map(resume).collect(),
    };
    nodes.extend((!nodes.is_empty()).then(|| separator("downloads")));
    nodes
}

fn loans(loans: &[Loan]) -> Vec<Node> {
    let line = |(index, Loan { model, stage, memory_bytes }): (usize, &Loan)| {
        let (memory, borrower) = (size(*memory_bytes), stage.peer.as_deref().unwrap_or_default());
        let label = format!("Lending {memory} to {borrower} · {} of {model}", layers(stage));
        node(format!("loan {index}"), label, Shape::Text)
    };
    loans.iter().enumerate().map(line).collect()
}

pub fn menu(overview: &Overview, reading: &MemoryReading, activity: Activity) -> Vec<Node> {
    let status = match activity {
        Activity::Idle => "Idle",
        Activity::Loading => "Loading…",
        Activity::Generating => "Generating…",
        Activity::Pressure => "Memory is short",
    };
    let memory =
        format!("Memory: {} of {}", size(reading.process_bytes), size(reading.ceiling_bytes));
    let button = |action: Action, label: &str| node(action.id(), label, Shape::Button);
    let mut nodes = vec![node("status", status, Shape::Text), node("memory", memory, Shape::Text)];
    nodes.extend(loans(&overview.loans));
    nodes.push(separator("status"));
    nodes.extend(downloads(overview));
    nodes.extend(models(&overview.models));
    nodes.extend([
        separator("models"),
        button(Action::Open(Screen::Chat), "Open Chat"),
        button(Action::Open(Screen::Models), "Models…"),
        button(Action::Open(Screen::Settings), "Settings…"),
        separator("screens"),
        match overview.api_address {
            Some(_) => button(Action::CopyAddress, "Copy API Address"),
            None => node("no address", "The API is off", Shape::Text),
        },
        node(Action::ToggleLogin.id(), "Launch at Login", Shape::Check(overview.launches_at_login)),
        separator("tools"),
        button(Action::Quit, "Quit"),
    ]);
    nodes
}
