//! The shapes of a sequence's state, for all layers together.

/// A KV cache grows by this many tokens at a time.
pub(super) const STEP: usize = 256;

#[derive(Debug, Clone, Copy)]
pub(crate) struct TrackSpec {
    pub heads: i32,
    pub width: i32,
    pub window: Option<usize>,
}

impl TrackSpec {
    pub fn elements_per_token(&self) -> u64 {
        self.heads as u64 * self.width as u64
    }

    /// The most slots that the buffer has once `length` tokens came, at most `chunk` at a time.
    pub fn capacity(&self, length: usize, chunk: usize) -> usize {
        match self.window {
            // The spare half step keeps a full window from being moved on every token.
            Some(window) => (length.min(window - 1 + chunk) + STEP / 2).next_multiple_of(STEP),
            None => length.next_multiple_of(STEP),
        }
    }
}

/// The state that some layers keep. Estimates, snapshots and roll-backs know these three kinds, and
/// nothing of the layers.
#[derive(Debug, Clone, Default)]
pub(crate) struct Layout {
    pub tracks: Vec<TrackSpec>,
    pub recents: Vec<[i32; 2]>,
    pub memories: Vec<[i32; 3]>,
}

/// Where a layer's own state starts, in each kind.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Slots {
    pub track: usize,
    pub recent: usize,
    pub memory: usize,
}

impl Layout {
    pub fn end(&self) -> Slots {
        Slots { track: self.tracks.len(), recent: self.recents.len(), memory: self.memories.len() }
    }
}
