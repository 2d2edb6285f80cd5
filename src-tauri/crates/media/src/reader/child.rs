//! The reader's own side. It takes one order from its standard input, and writes its answer in pieces.

use std::io::{self, Write};

use serde::Serialize;

use super::{DATA, FAILURE, IS_READER, Order, Task, allocator, not_started};
use crate::{Result, document, sound, video};

/// Parsers recurse into nested objects.
const STACK_BYTES: usize = 8 << 20;

/// Takes each piece of an answer. An empty one only shows that the reader is at work.
pub(crate) type Output<'a> = &'a mut dyn FnMut(&[u8]);

pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

fn send(tag: u8, bytes: &[u8]) {
    let mut out = io::stdout().lock();
    let pieces: [&[u8]; 3] = [&[tag], &(bytes.len() as u32).to_be_bytes(), bytes];
    if pieces.iter().try_for_each(|piece| out.write_all(piece)).and_then(|()| out.flush()).is_err()
    {
        end_group();
    }
}

/// Ends this process and any decoder that it has started.
fn end_group() {
    // SAFETY: it has no preconditions. A reader leads a process group of its own.
    unsafe { libc::killpg(libc::getpid(), libc::SIGKILL) };
    std::process::exit(1);
}

fn carry_out(Order { path, task, .. }: Order) -> Result<()> {
    let output = &mut |bytes: &[u8]| send(DATA, bytes);
    match task {
        Task::Document(format) => document::read(&path, format, output),
        Task::Pictures(format, pictures) => document::draw(&path, format, &pictures, output),
        Task::Spectrogram { mels } => sound::analyse(&path, mels, output),
        Task::VideoFacts => video::examine(&path).map(|facts| output(&to_json(&facts))),
        Task::Frames(plan) => video::take_frames(&path, &plan, output),
    }
}

/// Call this first in `main`. In a reader it does not return.
pub fn serve_if_asked() {
    if std::env::var_os(IS_READER).is_none() {
        return;
    }
    let line = io::stdin().lines().next().and_then(io::Result::ok).unwrap_or_default();
    let Ok(order) = serde_json::from_str::<Order>(&line) else { std::process::exit(1) };
    // The input closes when the answer is no longer wanted, or the parent has died.
    std::thread::spawn(|| {
        drop(io::copy(&mut io::stdin(), &mut io::sink()));
        end_group();
    });
    allocator::cap(order.memory);
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(|| carry_out(order));
    let outcome = match thread.map(|thread| thread.join()) {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(_panic)) => std::process::exit(1),
        Err(error) => Err(not_started(error)),
    };
    if let Err(error) = outcome {
        send(FAILURE, &to_json(&error));
    }
    // SAFETY: all output is flushed, and the libraries' exit handlers have nothing to do here.
    unsafe { libc::_exit(0) }
}
