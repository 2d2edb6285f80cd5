//! All that a sequence remembers. Models hold only weights.

mod recurrent;
mod rewind;
mod snapshot;
mod track;

use mlx_rs::Array;
use mlx_rs::error::Result;

pub use rewind::Bookmark;

use self::recurrent::{Memory, Recent};
use self::track::Track;
use crate::TextCosts;
use crate::pacer::Pacer;

#[derive(Debug, Default)]
pub struct SequenceState {
    pub(crate) tracks: Vec<Track>,
    pub(crate) recents: Vec<Recent>,
    pub(crate) memories: Vec<Memory>,
    pub(crate) tokens: usize,
    /// How many of the last tokens may yet be taken back.
    pub(crate) tentative: usize,
    /// Of the next text token. With three-axis rope, an image takes fewer positions than tokens.
    pub(crate) position: usize,
}

impl SequenceState {
    /// It makes room for `expected` tokens at its first step.
    pub fn new(
        costs: &TextCosts,
        expected: usize,
        reservation: &perch_ledger::Reservation,
    ) -> Self {
        reservation.assert_covers(costs.state_bytes(expected, 1));
        let layout = costs.layout();
        Self {
            tracks: layout.tracks.iter().map(|&spec| Track::new(spec, expected)).collect(),
            recents: layout.recents.iter().copied().map(Recent::new).collect(),
            memories: layout.memories.iter().copied().map(Memory::new).collect(),
            tokens: 0,
            tentative: 0,
            position: 0,
        }
    }

    /// How many tokens have gone through the model.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub fn bytes(&self) -> u64 {
        self.arrays().map(|array| array.nbytes() as u64).sum()
    }

    pub fn keys_and_values(&self) -> impl Iterator<Item = &Array> {
        self.tracks.iter().flat_map(|track| &track.buffer)
    }

    /// Float32 first, which keeps every array of a checkpoint aligned.
    fn recurrent(&self) -> impl Iterator<Item = &Array> {
        self.memories
            .iter()
            .flat_map(|memory| &memory.cells)
            .chain(self.recents.iter().flat_map(|recent| &recent.rows))
    }

    /// What must be evaluated for a step to be done.
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.keys_and_values().chain(self.recurrent())
    }

    /// Takes back the last `rejected` tentative tokens, and makes the others final. What is kept
    /// must lie within the first tentative segment.
    pub fn settle(&mut self, rejected: usize, costs: &TextCosts) -> Result<()> {
        let kept = std::mem::take(&mut self.tentative) - rejected;
        let (redone, mut pacer) = ((rejected > 0).then_some(kept as i32), Pacer::new(costs.device));
        (self.tokens, self.position) = (self.tokens - rejected, self.position - rejected);
        self.tracks.iter_mut().for_each(|track| track.retract(rejected));
        self.recents.iter_mut().try_for_each(|recent| recent.settle(redone))?;
        for memory in &mut self.memories {
            memory.settle(redone)?;
            if rejected > 0 && kept > 0 {
                pacer.begin(costs.rule_bytes(kept))?;
                memory.cells.iter().for_each(|cells| drop(pacer.note(cells.clone())));
            }
        }
        if rejected > 0 && self.recurrent().next().is_some() {
            pacer.finish(self.recurrent())
        } else {
            Ok(())
        }
    }
}
