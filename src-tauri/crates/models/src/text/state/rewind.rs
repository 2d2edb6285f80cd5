//! Takes a sequence's state back: by one step, or to an earlier token.

use mlx_rs::Array;
use mlx_rs::error::Result;

use super::SequenceState;
use super::track::Track;
use crate::TextCosts;
use crate::pacer::Pacer;

/// Where a state stood before a step. It keeps the earlier recurrent state alive.
#[derive(Debug)]
pub struct Bookmark {
    tokens: usize,
    position: usize,
    appended: Vec<usize>,
    recents: Vec<Option<Array>>,
    memories: Vec<Option<Array>>,
}

impl SequenceState {
    pub fn bookmark(&self) -> Bookmark {
        Bookmark {
            tokens: self.tokens,
            position: self.position,
            appended: self.tracks.iter().map(|track| track.appended).collect(),
            recents: self.recents.iter().map(|recent| recent.rows.clone()).collect(),
            memories: self.memories.iter().map(|memory| memory.cells.clone()).collect(),
        }
    }

    /// Undoes the one step since `bookmark`, whether it went through all layers or only some.
    pub fn rewind(&mut self, bookmark: Bookmark) {
        (self.tokens, self.position) = (bookmark.tokens, bookmark.position);
        for (track, appended) in self.tracks.iter_mut().zip(bookmark.appended) {
            track.retract(track.appended - appended);
        }
        self.recents.iter_mut().zip(bookmark.recents).for_each(|(own, rows)| own.rows = rows);
        self.memories.iter_mut().zip(bookmark.memories).for_each(|(own, cells)| own.cells = cells);
    }

    /// Keeps the full-attention KV cache of the first `tokens`. The rest of the state holds only for
    /// the position where it was, so it is dropped, and a checkpoint has to follow.
    pub fn truncate(&mut self, tokens: usize) {
        for track in &mut self.tracks {
            match track.spec.window {
                Some(_) => *track = Track::new(track.spec, 0),
                None => track.retract(track.visible().end - tokens),
            }
        }
        self.recents.iter_mut().for_each(|recent| recent.rows = None);
        self.memories.iter_mut().for_each(|memory| memory.cells = None);
        (self.tokens, self.position) = (tokens, tokens);
    }

    /// Grows the full-attention KV cache to hold `tokens`, a layer at a time.
    pub fn make_room(&mut self, tokens: usize, costs: &TextCosts) -> Result<()> {
        let mut pacer = Pacer::new(costs.device);
        self.tracks.iter_mut().try_for_each(|track| track.expect(tokens, &mut pacer))
    }

    /// A length and a chunk size for which [`TextCosts::state_bytes`] covers its buffers.
    pub fn extent(&self) -> (usize, usize) {
        let extents = self.tracks.iter().map(Track::extent);
        extents.fold((self.tokens, 0), |most, own| (most.0.max(own.0), most.1.max(own.1)))
    }
}
