//! Line editing, tab completion and history, from rustyline.

use std::io::{self, ErrorKind, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::error::ReadlineError;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::history::{FileHistory, History};
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Behavior, CompletionType, Config, Context, Editor, Helper};

use super::commands::{NAMES, has_open_fence};
use crate::output::note;

const PROMPT: &str = "> ";
const HISTORY_LINES: usize = 1000;

pub enum Input {
    Line(String),
    /// Ctrl-C.
    Interrupt,
    /// Ctrl-D.
    End,
}

pub struct LineEditor {
    history: FileHistory,
    /// `None` once it could not be read or written. rustyline lets only the user read it.
    history_file: Option<PathBuf>,
    /// To put back if SIGTERM comes while a line is being edited in raw mode.
    terminal_modes: Option<Termios>,
}

impl LineEditor {
    pub fn new(history_file: PathBuf) -> Self {
        let mut editor = Self {
            history: FileHistory::with_config(&config().unwrap_or_default()),
            history_file: Some(history_file),
            terminal_modes: tcgetattr(io::stdin()).ok(),
        };
        editor.use_history_file(|history, path| match history.load(path) {
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::NotFound => Ok(()),
            loaded => loaded,
        });
        editor
    }

    pub async fn read(&mut self) -> Result<Input> {
        let history = std::mem::take(&mut self.history);
        // rustyline takes SIGINT for as long as an `Editor` lives, so each line gets a new one.
        let edit = move || {
            let mut editor = Editor::with_history(config()?, history)?;
            editor.set_helper(Some(ChatHelper));
            let line = editor.readline(PROMPT);
            anyhow::Ok((line, std::mem::take(editor.history_mut())))
        };
        let line;
        (line, self.history) = tokio::task::spawn_blocking(edit).await??;
        match line {
            Ok(line) => {
                self.history.add(&line)?;
                // Line by line, so that a closed window loses nothing and other sessions keep theirs.
                self.use_history_file(|history, path| history.append(path));
                Ok(Input::Line(line))
            }
            Err(ReadlineError::Interrupted) => Ok(Input::Interrupt),
            Err(ReadlineError::Eof) => Ok(Input::End),
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                note("error: the terminal sent text that is not UTF-8, and the line was dropped");
                Ok(Input::Line(String::new()))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn use_history_file(
        &mut self,
        work: impl FnOnce(&mut FileHistory, &PathBuf) -> rustyline::Result<()>,
    ) {
        if let Some(path) = &self.history_file
            && let Err(error) = work(&mut self.history, path)
        {
            note(&format!("warning: the history is not saved: {}: {error}", path.display()));
            self.history_file = None;
        }
    }
}

impl Drop for LineEditor {
    fn drop(&mut self) {
        if let Some(modes) = &self.terminal_modes {
            // It fails only if the terminal is gone.
            let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, modes);
        }
    }
}

fn config() -> rustyline::Result<Config> {
    // With `> file`, the prompt belongs on the terminal, and only the replies in the file.
    let behavior = if io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
    Ok(Config::builder()
        .max_history_size(HISTORY_LINES)?
        .history_ignore_space(true)
        .completion_type(CompletionType::List)
        .behavior(behavior)
        .build())
}

struct ChatHelper;

impl Completer for ChatHelper {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        let typed = &line[..cursor];
        if typed.starts_with("/image ") || typed.starts_with("/file ") {
            return FilenameCompleter::new().complete_path(line, cursor);
        }
        let names = NAMES.iter().filter(|name| !typed.is_empty() && name.starts_with(typed));
        let pair = |name: &&str| Pair { display: (*name).into(), replacement: (*name).into() };
        Ok((0, names.map(pair).collect()))
    }
}

impl Validator for ChatHelper {
    fn validate(&self, line: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        Ok(match has_open_fence(line.input()) {
            true => ValidationResult::Incomplete,
            false => ValidationResult::Valid(None),
        })
    }
}

impl Hinter for ChatHelper {
    type Hint = String;
}

impl Highlighter for ChatHelper {}

impl Helper for ChatHelper {}
