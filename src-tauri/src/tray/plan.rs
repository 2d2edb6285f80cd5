//! What the menu should hold, as plain data.

use std::collections::HashMap;

use perch_pool::{Activity, Bytes, Kind, MemoryReading, ModelInfo, ModelState};

use super::actions::Action;
use crate::events::Screen;
use crate::overview::Overview;

/// With more models than this, only those that matter now stay at the top.
const MOST_AT_TOP: usize = 12;
const PAGE: usize = 20;
const REASON_LENGTH: usize = 90;
const KINDS: [(Option<Kind>, &str); 3] =
    [(None, "Treat as Auto"), (Some(Kind::Llm), "Treat as LLM"), (Some(Kind::Vlm), "Treat as VLM")];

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

/// A model under a name that no other has.
#[derive(Clone, Copy)]
struct Entry<'a>(&'a str, &'a ModelInfo);

impl Entry<'_> {
    fn nodes(self) -> Vec<Node> {
        let Self(name, model) = self;
        let kind = match model.kind {
            Kind::Llm => "LLM",
            Kind::Vlm => "VLM",
            Kind::Embedding => "embedding",
            Kind::Reranker => "reranker",
        };
        let state = match model.state {
            ModelState::Unloaded => "off".into(),
            ModelState::Loading => {
                format!("loading {:.0}%", 100.0 * model.load_progress.unwrap_or(0.0))
            }
            ModelState::Loaded => "loaded".into(),
            ModelState::Failed => "failed".into(),
            ModelState::Missing => "missing".into(),
        };
        let label = format!("{name} ({kind}) · {} · {state}", Bytes(model.size_bytes));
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
        }
        nodes
    }

    fn kinds(self) -> Node {
        let Self(name, model) = self;
        let choice = |(kind, label)| {
            node(
                Action::TreatAs(model.id.clone(), kind).id(),
                label,
                Shape::Check(model.settings.model_type_override == kind),
            )
        };
        submenu(&model.id, name, KINDS.map(choice).into())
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
    nodes.extend(
        (!top.is_empty())
            .then(|| submenu("", "Treat As", top.into_iter().map(Entry::kinds).collect())),
    );
    nodes
}

pub fn menu(overview: &Overview, reading: &MemoryReading, activity: Activity) -> Vec<Node> {
    let status = match activity {
        Activity::Idle => "Idle",
        Activity::Loading => "Loading…",
        Activity::Generating => "Generating…",
        Activity::Pressure => "Memory is short",
    };
    let memory =
        format!("Memory: {} of {}", Bytes(reading.process_bytes), Bytes(reading.ceiling_bytes));
    let button = |action: Action, label: &str| node(action.id(), label, Shape::Button);
    let mut nodes = vec![
        node("status", status, Shape::Text),
        node("memory", memory, Shape::Text),
        separator("status"),
    ];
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
