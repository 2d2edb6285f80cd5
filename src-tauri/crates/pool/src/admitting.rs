//! Gets a sequence its memory, counting any cached state that it can take over.

use perch_cache::{Claim, Key};
use perch_engine::{RequestEstimate, prefix_key};

use crate::guard::{Parts, Purpose};
use crate::{Hold, Pool, Result, Ticket};

impl Pool {
    /// `host_bytes` are held beside the engine's own. `tokenizer` is released once the request has its
    /// place in the queue. Also returns the model's key in the caches.
    pub(crate) async fn admit_sequence(
        &self,
        ticket: &Ticket,
        parts: &Parts,
        estimate: &RequestEstimate,
        prompt: &[u32],
        (host_bytes, has_images): (u64, bool),
        tokenizer: Option<Hold>,
    ) -> Result<(Hold, Key, Option<Claim>)> {
        let ask = |credit| {
            let estimate = Box::new(estimate.clone());
            self.guard.ask(
                ticket,
                parts.clone(),
                Purpose::Chat { estimate, host_bytes, has_images, credit },
            )
        };
        // A cached state that the prompt continues is taken over, and stands in for most of the
        // reservation. It stays in the cache while the request waits, so it may be gone by then.
        let claim = |key: Key| self.guard.cache.claim(prefix_key(key, estimate.kv_bits()), prompt);
        let credit = |claim: &Option<Claim>| {
            claim.as_ref().map_or(0, |own| estimate.saved_by_takeover(own.bytes()))
        };
        let admission = ask(credit(&parts.known_cache_key().and_then(claim)));
        drop(tokenizer);
        let mut hold = admission.await?;
        let model_key = parts.known_cache_key().ok_or(perch_engine::Error::Stopped)?;
        let needed = |claim: &_| estimate.admission() + host_bytes - credit(claim);
        let mut claimed = claim(model_key);
        if hold.reservation.resize(needed(&claimed)).is_err() {
            drop(claimed);
            let admission = ask(0);
            drop(hold);
            hold = admission.await?;
            claimed = claim(model_key);
            hold.reservation.shrink_to(needed(&claimed));
        }
        Ok((hold, model_key, claimed))
    }
}
