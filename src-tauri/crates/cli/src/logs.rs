//! `perch logs`. It reads the files, so it works after Perch has quit or crashed.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use perch_pool::Home;
use serde_json::{Value, json};

use crate::output::{note, print, print_json_line};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);
const LEVELS: [&str; 5] = ["ERROR", "WARN", "INFO", "DEBUG", "TRACE"];

#[derive(clap::Args)]
pub struct Args {
    /// How many lines to print
    #[arg(short = 'n', long, value_name = "N", default_value_t = 100)]
    lines: usize,
    /// Keep printing new lines as they are written
    #[arg(short, long)]
    follow: bool,
    /// Print each line as a JSON object, with its time, level and message
    #[arg(long)]
    json: bool,
}

pub async fn run(home: &Home, args: Args) -> Result<()> {
    let show = |line: &String| if args.json { print_json_line(&fields(line)) } else { print(line) };
    let mut log = Log { dir: home.join("logs"), offsets: HashMap::new() };
    let last = log.new_lines(args.lines)?;
    if last.is_empty() && args.lines > 0 && !args.follow {
        note(&format!("The log in {} is empty.", log.dir.display()));
    }
    last.iter().try_for_each(show)?;
    while args.follow && !reader_has_left() {
        tokio::time::sleep(FOLLOW_INTERVAL).await;
        log.new_lines(usize::MAX)?.iter().try_for_each(show)?;
    }
    Ok(())
}

/// Without this, `perch logs -f | head -1` would not end until another line was logged.
fn reader_has_left() -> bool {
    let stdout = io::stdout();
    let mut watched = [PollFd::new(stdout.as_fd(), PollFlags::POLLOUT)];
    let is_closed = |events: PollFlags| events.intersects(PollFlags::POLLERR | PollFlags::POLLHUP);
    poll(&mut watched, PollTimeout::ZERO).is_ok() && watched[0].revents().is_some_and(is_closed)
}

/// A line that continues a message has no time or level of its own.
fn fields(line: &str) -> Value {
    let parts = line.split_once(' ').and_then(|(time, rest)| {
        let (level, message) = rest.trim_start().split_once(' ')?;
        LEVELS.contains(&level).then_some((Some(time), Some(level), message))
    });
    let (time, level, message) = parts.unwrap_or((None, None, line));
    json!({"time": time, "level": level, "message": message})
}

/// The daily files, read as one.
struct Log {
    dir: PathBuf,
    /// How many bytes of each file have been read.
    offsets: HashMap<PathBuf, u64>,
}

impl Log {
    /// The last `most` of the lines that were completed since the previous call.
    fn new_lines(&mut self, most: usize) -> Result<VecDeque<String>> {
        let mut lines = VecDeque::new();
        for path in self.files()? {
            let offset = self.offsets.entry(path.clone()).or_default();
            let read = read_lines(&path, offset, |line| {
                lines.push_back(line);
                if lines.len() > most {
                    lines.pop_front();
                }
            });
            match read {
                // The oldest file is deleted when a new day begins.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                read => read.with_context(|| path.display().to_string())?,
            }
        }
        Ok(lines)
    }

    /// Oldest first, because their names hold the date.
    fn files(&self) -> Result<Vec<PathBuf>> {
        let entries = match fs::read_dir(&self.dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| self.dir.display().to_string())?,
        };
        let is_log = |path: &PathBuf| path.extension().is_some_and(|end| end == "log");
        let mut files: Vec<_> = entries.flatten().map(|file| file.path()).filter(is_log).collect();
        files.sort();
        Ok(files)
    }
}

fn read_lines(path: &Path, offset: &mut u64, mut on_line: impl FnMut(String)) -> io::Result<()> {
    let mut file = File::open(path)?;
    let was_truncated = file.metadata()?.len() < *offset;
    *offset = file.seek(SeekFrom::Start(if was_truncated { 0 } else { *offset }))?;
    let (mut reader, mut line) = (BufReader::new(file), Vec::new());
    while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        *offset += line.len() as u64;
        on_line(String::from_utf8_lossy(line.trim_ascii_end()).into_owned());
        line.clear();
    }
    Ok(())
}
