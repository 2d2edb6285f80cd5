//! Starts a reader, which is this same program, and collects its answer.

mod allocator;
mod child;

use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use perch_ledger::MIB;
use perch_prompt::{AttachedFile, FileFormat, VideoPlan};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdout, Command};

pub use allocator::CappedAllocator;
pub use child::serve_if_asked;
pub(crate) use child::{Output, to_json};

use crate::{Document, Error, Picture, Result, Spectrogram, VideoFacts, invalid};

/// What a reader takes beside its heap: its stack, and the libraries' own data.
pub const READER_BYTES: u64 = 24 * MIB;
const IS_READER: &str = "PERCH_READER";
const DATA: u8 = 0;
const FAILURE: u8 = 1;

#[derive(Serialize, Deserialize)]
struct Order {
    path: PathBuf,
    memory: u64,
    task: Task,
}

#[derive(Serialize, Deserialize)]
enum Task {
    Document(FileFormat),
    Pictures(FileFormat, Vec<Picture>),
    Spectrogram { mels: usize },
    VideoFacts,
    Frames(VideoPlan),
}

impl Task {
    /// The most time for one piece of the answer, such as a page, and for all of it.
    fn time_limits(&self) -> [Duration; 2] {
        match self {
            Self::Document(_) | Self::VideoFacts => [10, 120],
            Self::Pictures(..) => [30, 240],
            Self::Spectrogram { .. } | Self::Frames(_) => [60, 1800],
        }
        .map(Duration::from_secs)
    }
}

/// Each method runs one child process. Dropping its future ends that.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub file: &'a AttachedFile,
    /// The limit on the reader's heap.
    pub memory: u64,
}

fn not_started(error: io::Error) -> Error {
    Error::System(format!("The file's reader cannot start: {error}."))
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| not_started(error.into()))
}

async fn next_piece(output: &mut BufReader<ChildStdout>) -> io::Result<(u8, Vec<u8>)> {
    let (tag, length) = (output.read_u8().await?, output.read_u32().await?);
    let mut bytes = vec![0; length as usize];
    output.read_exact(&mut bytes).await.map(|_| (tag, bytes))
}

impl Reader<'_> {
    pub async fn document(self) -> Result<Document> {
        let mut document = Document::default();
        let add = |page: Vec<u8>| parse(&page).map(|page| document.pages.push(page));
        self.run(Task::Document(self.file.facts.format), add).await.map(|()| document)
    }

    /// An image file for each picture.
    pub async fn pictures(self, pictures: Vec<Picture>) -> Result<Vec<Vec<u8>>> {
        self.collect(Task::Pictures(self.file.facts.format, pictures)).await
    }

    pub async fn spectrogram(self, mels: usize) -> Result<Spectrogram> {
        let mut spectrogram = Spectrogram::new(mels)?;
        self.run(Task::Spectrogram { mels }, |piece| spectrogram.append(&piece)).await?;
        Ok(spectrogram)
    }

    pub async fn video_facts(self) -> Result<VideoFacts> {
        parse(&self.collect(Task::VideoFacts).await?.concat())
    }

    /// An image file for each frame of the plan, or for each group of frames.
    pub async fn frames(self, plan: VideoPlan) -> Result<Vec<Vec<u8>>> {
        self.collect(Task::Frames(plan)).await
    }

    async fn collect(self, task: Task) -> Result<Vec<Vec<u8>>> {
        let mut pieces = Vec::new();
        let keep = |piece| {
            pieces.push(piece);
            Ok(())
        };
        self.run(task, keep).await.map(|()| pieces)
    }

    async fn run(self, task: Task, mut take: impl FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
        let ([each, all], started) = (task.time_limits(), Instant::now());
        let path = std::path::absolute(self.file.path()).map_err(not_started)?;
        let order = serde_json::to_string(&Order { path, memory: self.memory, task });
        let order = order.map_err(|error| not_started(error.into()))? + "\n";
        // On Linux this name holds even after an upgrade has replaced the file.
        let program = match cfg!(target_os = "linux") {
            true => PathBuf::from("/proc/self/exe"),
            false => std::env::current_exe().map_err(not_started)?,
        };
        let mut child = Command::new(program)
            .envs([(IS_READER, "1"), ("OPENBLAS_NUM_THREADS", "1")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map_err(not_started)?;
        let pipes = child.stdin.take().zip(child.stdout.take().map(BufReader::new));
        let (mut input, mut output) =
            pipes.ok_or_else(|| not_started(io::ErrorKind::BrokenPipe.into()))?;
        input.write_all(order.as_bytes()).await.map_err(not_started)?;
        loop {
            let wait = each.min(all.saturating_sub(started.elapsed()));
            match tokio::time::timeout(wait, next_piece(&mut output)).await {
                Ok(Ok((DATA, bytes))) if bytes.is_empty() => {}
                Ok(Ok((DATA, bytes))) => take(bytes)?,
                Ok(Ok((_, bytes))) => return Err(parse(&bytes)?),
                Ok(Err(_end)) => break,
                Err(_) => {
                    return Err(invalid(format!(
                        "The file takes too long to read. The limits are {} s for one part of it, and {} s for all.",
                        each.as_secs(),
                        all.as_secs()
                    )));
                }
            }
        }
        match child.wait().await.map_err(not_started)?.code() {
            Some(0) => Ok(()),
            Some(allocator::OVER_LIMIT) => Err(Error::Expands(self.memory)),
            _ => Err(invalid("The file is damaged: its parser failed on it.")),
        }
    }
}
