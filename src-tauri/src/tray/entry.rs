//! One model's items in the tray.

use perch_pool::{Kind, ModelInfo, ModelState};
use tauri::menu::{CheckMenuItem, Submenu};
use tauri::{AppHandle, Result, Wry};

use super::actions::Action;

const CHOICES: [(Option<Kind>, &str); 3] =
    [(None, "Treat as Auto"), (Some(Kind::Llm), "Treat as LLM"), (Some(Kind::Vlm), "Treat as VLM")];

pub struct Entry {
    pub id: String,
    pub name: String,
    pub switch: CheckMenuItem<Wry>,
    pub kinds: Submenu<Wry>,
    choices: Vec<CheckMenuItem<Wry>>,
    label: String,
}

/// In a menu, a single ampersand marks a shortcut.
fn plain(text: &str) -> String {
    text.replace('&', "&&").replace(char::is_control, " ")
}

impl Entry {
    pub fn new(app: &AppHandle, id: &str, name: &str) -> Result<Self> {
        let check = |action: Action, text| {
            CheckMenuItem::with_id(app, action.id(), text, true, false, None::<&str>)
        };
        let kinds = Submenu::new(app, plain(name), true)?;
        let mut choices = Vec::new();
        for (kind, text) in CHOICES {
            let choice = check(Action::TreatAs(id.into(), kind), text)?;
            kinds.append(&choice)?;
            choices.push(choice);
        }
        let switch = check(Action::Toggle(id.into()), name)?;
        Ok(Self { id: id.into(), name: name.into(), switch, kinds, choices, label: String::new() })
    }

    pub fn show(&mut self, model: &ModelInfo) -> Result<()> {
        let note = match (model.state, model.kind) {
            (ModelState::Loading, _) => {
                format!("loading {:.0}%", 100.0 * model.load_progress.unwrap_or(0.0))
            }
            (ModelState::Failed, _) => "cannot load".into(),
            (_, Kind::Llm) => "LLM".into(),
            (_, Kind::Vlm) => "VLM".into(),
            (_, Kind::Embedding) => "embedding".into(),
            (_, Kind::Reranker) => "reranker".into(),
        };
        let label = format!("{} ({note})", plain(&self.name));
        if label != self.label {
            self.switch.set_text(&label)?;
            self.label = label;
        }
        self.switch.set_checked(model.state.is_on())?;
        let mut choices = self.choices.iter().zip(CHOICES);
        choices.try_for_each(|(item, (kind, _))| {
            item.set_checked(model.settings.model_type_override == kind)
        })
    }
}
