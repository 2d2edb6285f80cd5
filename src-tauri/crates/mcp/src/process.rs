//! A stdio server's process, in a process group of its own.

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::config::Program;
use crate::flood::Meter;
use crate::limits::{EXIT_TIME, excerpt};
use crate::run::Stop;

/// The rest of Perch's environment may hold its own secrets.
const INHERITED: [&str; 8] =
    ["HOME", "LANG", "LC_ALL", "LOGNAME", "SHELL", "TERM", "TMPDIR", "USER"];
/// An app that Finder starts has none of the shell's PATH.
const USUAL_FOLDERS: [&str; 13] = [
    "~/.local/bin",
    "~/.cargo/bin",
    "~/.volta/bin",
    "~/.bun/bin",
    "~/.deno/bin",
    "~/.asdf/shims",
    "~/.local/share/mise/shims",
    "~/.local/share/fnm/aliases/default/bin",
    "~/.docker/bin",
    "/opt/homebrew/bin",
    "/usr/local/bin",
    "/usr/bin",
    "/bin",
];
const STDERR_BYTES_KEPT: usize = 2048;
const STDERR_LINES_SHOWN: usize = 12;

pub struct Process {
    child: Child,
    group: Pid,
    stderr: Arc<Mutex<Vec<u8>>>,
    stderr_reader: JoinHandle<()>,
}

impl Process {
    pub fn spawn(
        program: &Program,
        stop: &Stop,
    ) -> Result<(Self, ChildStdout, ChildStdin), String> {
        let path = expand_home(&program.command);
        let mut command = Command::new(&path);
        match program.cwd.as_deref().map(expand_home) {
            Some(dir) if !dir.is_dir() => {
                return Err(format!("cannot start: there is no folder {}", dir.display()));
            }
            Some(dir) => command.current_dir(dir),
            None => command
                .current_dir(env::home_dir().filter(|dir| dir.is_dir()).unwrap_or("/".into())),
        };
        command
            .args(program.args.iter().map(|arg| expand_home(arg)))
            .env_clear()
            .envs(INHERITED.iter().filter_map(|name| Some((name, env::var_os(name)?))))
            .env("PATH", search_path(&path))
            .envs(&program.env)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        let name = excerpt(&program.command);
        let mut child = command.spawn().map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                format!("cannot start: {name} was not found. Install it, or give its full path")
            }
            _ => format!("cannot start {name}: {error}"),
        })?;
        let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        let (Some(group), Some(stdin), Some(stdout), Some(pipe)) =
            (group, child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err("ended as soon as it started".into());
        };
        let stderr = Arc::default();
        let stderr_reader =
            tokio::spawn(keep_tail(pipe, Arc::clone(&stderr), Meter::of_stderr(stop)));
        Ok((Self { child, group, stderr, stderr_reader }, stdout, stdin))
    }

    /// Waits for the process to end, and says how it did.
    pub async fn exit(&mut self) -> String {
        match self.child.wait().await.map(|status| (status.code(), status.signal())) {
            Ok((Some(code), _)) => format!("quit with exit code {code}"),
            Ok((_, Some(signal))) => format!("was ended by signal {signal}"),
            _ => "quit".into(),
        }
    }

    /// Ends the whole group, since `npx` and `uvx` run the server as their child. Gives the last
    /// lines of stderr.
    pub async fn end(mut self) -> String {
        for signal in [Signal::TERM, Signal::KILL] {
            // It fails only if the group has ended already.
            if kill_process_group(self.group, signal).is_ok() {
                timeout(EXIT_TIME, self.child.wait()).await.ok();
            }
            // The pipe closes when the last of the group has ended.
            if signal == Signal::TERM {
                timeout(Duration::from_millis(500), &mut self.stderr_reader).await.ok();
            }
        }
        let text = String::from_utf8_lossy(&self.stderr.lock()).into_owned();
        let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
        lines[lines.len().saturating_sub(STDERR_LINES_SHOWN)..].join("\n")
    }
}

async fn keep_tail(mut pipe: ChildStderr, tail: Arc<Mutex<Vec<u8>>>, mut meter: Meter) {
    let mut chunk = vec![0; 64 << 10];
    while let Ok(count @ 1..) = pipe.read(&mut chunk).await {
        meter.add(count);
        let mut tail = tail.lock();
        tail.extend_from_slice(&chunk[..count]);
        let excess = tail.len().saturating_sub(STDERR_BYTES_KEPT);
        tail.drain(..excess);
    }
}

fn expand_home(word: &str) -> PathBuf {
    match (word.strip_prefix("~/"), env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        (None, Some(home)) if word == "~" => home,
        _ => word.into(),
    }
}

fn search_path(program: &Path) -> OsString {
    let inherited = env::var_os("PATH").unwrap_or_default();
    // An `npx` given by its full path looks for the `node` next to it.
    let beside = program.parent().map(Path::to_owned);
    let folders = env::split_paths(&inherited)
        .chain(beside)
        .chain(newest_nvm_node())
        .chain(USUAL_FOLDERS.map(expand_home));
    env::join_paths(folders.filter(|folder| folder.is_absolute())).unwrap_or(inherited)
}

fn newest_nvm_node() -> Option<PathBuf> {
    let version = |name: OsString| -> Vec<u32> {
        name.to_string_lossy().split(['v', '.']).filter_map(|part| part.parse().ok()).collect()
    };
    let installed = expand_home("~/.nvm/versions/node").read_dir().ok()?.flatten();
    Some(installed.max_by_key(|entry| version(entry.file_name()))?.path().join("bin"))
}
