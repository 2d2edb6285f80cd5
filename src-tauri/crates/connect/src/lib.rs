//! What each coding agent needs in order to use Perch. A recipe is only variables and arguments,
//! so it leaves the user's configuration alone. Nothing here reads a file or starts a process.

mod choice;
mod claude;
mod codex;
mod opencode;
mod proxy;
mod shell;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use choice::{Candidate, choose};

/// How long an agent waits on a reply. A long prefill outlasts the defaults, which suit a cloud.
const TIMEOUT_MS: u32 = 60 * 60 * 1000;
/// Sent where an agent insists on a key and Perch asks for none.
const NO_KEY: &str = "unused";
/// What the agents ask for when they are not told.
const LONGEST_REPLY: u32 = 32_000;
/// Below this, an agent's own instructions and tools leave little room for work.
const SMALLEST_USEFUL_WINDOW: u32 = 32_000;

/// The variables that the agent would inherit.
pub type Environment = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, specta::Type)]
#[serde(rename_all = "lowercase")]
pub enum Agent {
    Claude,
    Codex,
    OpenCode,
}

/// A model, and the Perch that serves it.
#[derive(Debug, Clone)]
pub struct Target {
    /// With no path: `http://127.0.0.1:8000`.
    pub url: String,
    pub api_key: Option<String>,
    pub model: String,
    pub context_window: Option<u32>,
    pub sees_images: bool,
}

/// How to start an agent. The key is never among the arguments, which other users can read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Recipe {
    pub program: &'static str,
    pub set: Vec<(&'static str, String)>,
    /// Inherited variables that would send the agent, or another service's key, to the wrong place.
    pub unset: &'static [&'static str],
    /// They go before the user's own, which can therefore override them.
    pub args: Vec<String>,
}

impl Agent {
    pub const ALL: [Self; 3] = [Self::Claude, Self::Codex, Self::OpenCode];

    /// Also its name in `perch launch`.
    pub fn program(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Codex => "codex",
            Self::OpenCode => "opencode",
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Claude => "Claude Code",
            Self::Codex => "Codex",
            Self::OpenCode => "OpenCode",
        }
    }

    pub fn install_command(self) -> &'static str {
        match self {
            Self::Claude => "npm install -g @anthropic-ai/claude-code",
            Self::Codex => "npm install -g @openai/codex",
            Self::OpenCode => "npm install -g opencode-ai",
        }
    }

    /// `perch` is the name or the path of Perch's own command.
    pub fn launch_command(self, perch: &str, model: &str) -> String {
        // After a space, a name that starts with a hyphen would be read as a flag.
        let separator = if model.starts_with('-') { '=' } else { ' ' };
        let (perch, model) = (shell::quote(perch), shell::quote(model));
        format!("{perch} launch {} --model{separator}{model}", self.program())
    }

    pub fn recipe(self, target: &Target, inherited: &Environment) -> Result<Recipe, String> {
        let mut recipe = match self {
            Self::Claude => claude::recipe(target),
            Self::Codex => codex::recipe(target),
            Self::OpenCode => opencode::recipe(target, inherited)?,
        };
        recipe.set.extend(proxy::bypass(&target.url, inherited));
        Ok(recipe)
    }
}

impl Target {
    pub fn openai_url(&self) -> String {
        format!("{}/v1", self.url)
    }

    /// Why an agent would do badly on this model, if there is a reason.
    pub fn warning(&self) -> Option<String> {
        let window = self.context_window.filter(|&window| window < SMALLEST_USEFUL_WINDOW)?;
        let window = match window / 1000 {
            0 => window.to_string(),
            thousands => format!("{thousands},{:03}", window % 1000),
        };
        Some(format!(
            "This model's context window is {window} tokens. A coding agent's own instructions \
             take about 10,000, so choose a model with 32,000 or more."
        ))
    }

    /// The agents keep this much of the window free, so it must leave most of a small one.
    fn longest_reply(&self) -> u32 {
        self.context_window.map_or(LONGEST_REPLY, |window| (window / 4).clamp(1, LONGEST_REPLY))
    }

    fn key_or_placeholder(&self) -> &str {
        self.api_key.as_deref().unwrap_or(NO_KEY)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    pub fn target(model: &str) -> Target {
        Target {
            url: "http://127.0.0.1:8000".into(),
            api_key: Some("sesame".into()),
            model: model.into(),
            context_window: Some(65_536),
            sees_images: true,
        }
    }

    proptest! {
        #[test]
        fn the_key_is_in_a_variable_and_never_in_an_argument(key in "key-[a-z0-9]{12}") {
            let target = Target { api_key: Some(key.clone()), ..target("qwen") };
            for agent in Agent::ALL {
                let recipe = agent.recipe(&target, &Environment::new()).unwrap();
                prop_assert!(recipe.set.iter().any(|(_, value)| value.contains(&key)));
                prop_assert!(!recipe.args.concat().contains(&key));
            }
        }

        #[test]
        fn a_reply_leaves_most_of_the_window_to_the_prompt(window in 2..2_000_000u32) {
            let reply = Target { context_window: Some(window), ..target("qwen") }.longest_reply();
            prop_assert!((1..=LONGEST_REPLY).contains(&reply) && reply <= window / 2);
        }
    }

    #[test]
    fn only_a_small_window_gets_a_warning() {
        let warning = |context_window| Target { context_window, ..target("qwen") }.warning();
        assert!(warning(Some(8192)).unwrap().contains("8,192"));
        assert_eq!((warning(Some(32_768)), warning(None)), (None, None));
    }

    #[test]
    fn the_launch_command_keeps_a_name_from_the_shell_and_from_the_flags() {
        let command = |model| Agent::Codex.launch_command("perch", model);
        assert_eq!(command("my model"), "perch launch codex --model 'my model'");
        assert_eq!(command("-x"), "perch launch codex --model=-x");
    }
}
