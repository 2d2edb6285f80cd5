//! Rolls a sequence's state back: by one step, or to an earlier token.

use mlx_rs::Array;
use mlx_rs::error::Result;

use super::SequenceState;
use super::kv_cache::KvCache;
use crate::TextCosts;
use crate::pacer::Pacer;

/// A state's position before a step. It keeps the earlier recurrent state alive.
#[derive(Debug)]
pub struct Savepoint {
    tokens: usize,
    position: usize,
    appended: Vec<usize>,
    conv_states: Vec<Option<Array>>,
    recurrent_states: Vec<Option<Array>>,
}

impl SequenceState {
    pub fn savepoint(&self) -> Savepoint {
        Savepoint {
            tokens: self.tokens,
            position: self.position,
            appended: self.kv_caches.iter().map(|kv_cache| kv_cache.appended).collect(),
            conv_states: self
                .conv_states
                .iter()
                .map(|conv_state| conv_state.rows.clone())
                .collect(),
            recurrent_states: self
                .recurrent_states
                .iter()
                .map(|recurrent_state| recurrent_state.matrix.clone())
                .collect(),
        }
    }

    /// Undoes the one step since `savepoint`, whether it went through all layers or only some.
    pub fn roll_back(&mut self, savepoint: Savepoint) {
        (self.tokens, self.position) = (savepoint.tokens, savepoint.position);
        for (kv_cache, appended) in self.kv_caches.iter_mut().zip(savepoint.appended) {
            kv_cache.trim(kv_cache.appended - appended);
        }
        self.conv_states
            .iter_mut()
            .zip(savepoint.conv_states)
            .for_each(|(own, rows)| own.rows = rows);
        self.recurrent_states
            .iter_mut()
            .zip(savepoint.recurrent_states)
            .for_each(|(own, matrix)| own.matrix = matrix);
    }

    /// Keeps the full-attention KV cache of the first `tokens`. The rest of the state is valid only
    /// at its old position, so it is dropped, and a checkpoint must be restored next.
    pub fn truncate(&mut self, tokens: usize) {
        for kv_cache in &mut self.kv_caches {
            match kv_cache.spec.window {
                Some(_) => *kv_cache = KvCache::new(kv_cache.spec, 0),
                None => kv_cache.trim(kv_cache.visible().end - tokens),
            }
        }
        self.conv_states.iter_mut().for_each(|conv_state| conv_state.rows = None);
        self.recurrent_states.iter_mut().for_each(|recurrent_state| recurrent_state.matrix = None);
        (self.tokens, self.position) = (tokens, tokens);
    }

    /// Grows the full-attention KV cache to hold `tokens`, a layer at a time.
    pub fn make_room(&mut self, tokens: usize, costs: &TextCosts) -> Result<()> {
        let mut pacer = Pacer::new(costs.device);
        self.kv_caches.iter_mut().try_for_each(|kv_cache| kv_cache.expect(tokens, &mut pacer))
    }

    /// A length and a chunk size for which [`TextCosts::state_bytes`] covers its buffers.
    pub fn extent(&self) -> (usize, usize) {
        let extents = self.kv_caches.iter().map(KvCache::extent);
        extents.fold((self.tokens, 0), |most, own| (most.0.max(own.0), most.1.max(own.1)))
    }
}
