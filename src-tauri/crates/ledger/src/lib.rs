//! The one account of memory. Functions that allocate take a [`Reservation`], and only a
//! [`Ledger`] can make one, so a path without a guard does not compile.

mod bytes;

use std::sync::Arc;

use parking_lot::Mutex;

pub use bytes::{Bytes, GIB, MIB};

/// The most that the process may use, and what sets that figure.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ceiling {
    pub bytes: u64,
    /// Completes "under …", as in "the memory limit".
    pub source: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error(
    "it needs {}, and {} is free under {} ({})",
    Bytes(*.needed), Bytes(*.free), .ceiling.source, Bytes(.ceiling.bytes)
)]
pub struct Shortfall {
    pub needed: u64,
    pub free: u64,
    pub ceiling: Ceiling,
}

#[derive(Debug)]
struct Account {
    ceiling: Ceiling,
    /// What the process uses outside all reservations: code, tokenizers, the window.
    overhead: u64,
    reserved: u64,
}

impl Account {
    fn free(&self) -> u64 {
        self.ceiling.bytes.saturating_sub(self.overhead).saturating_sub(self.reserved)
    }
}

#[derive(Debug, Clone)]
pub struct Ledger(Arc<Mutex<Account>>);

impl Ledger {
    pub fn new(ceiling: Ceiling) -> Self {
        Self(Arc::new(Mutex::new(Account { ceiling, overhead: 0, reserved: 0 })))
    }

    pub fn unlimited() -> Self {
        Self::new(Ceiling { bytes: u64::MAX, source: "no limit" })
    }

    /// Reservations already made stay good, even above a lower ceiling.
    pub fn update(&self, ceiling: Ceiling, overhead: u64) {
        let mut account = self.0.lock();
        account.ceiling = ceiling;
        account.overhead = overhead;
    }

    pub fn reserve(&self, bytes: u64) -> Result<Reservation, Shortfall> {
        let mut reservation = Reservation { ledger: self.clone(), bytes: 0 };
        reservation.resize(bytes)?;
        Ok(reservation)
    }

    /// Shows `decide` what is reserved, and reserves the bytes that it returns. No other thread can
    /// reserve in between, so a decision cannot be outdated by the time that it is carried out.
    pub fn grant(&self, decide: impl FnOnce(u64) -> u64) -> Reservation {
        let mut account = self.0.lock();
        let bytes = decide(account.reserved);
        account.reserved += bytes;
        Reservation { ledger: self.clone(), bytes }
    }

    pub fn reserved(&self) -> u64 {
        self.0.lock().reserved
    }

    pub fn free(&self) -> u64 {
        self.0.lock().free()
    }

    pub fn ceiling(&self) -> Ceiling {
        self.0.lock().ceiling
    }
}

/// Bytes set aside until this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Reservation {
    ledger: Ledger,
    bytes: u64,
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// On failure the reservation is unchanged.
    pub fn resize(&mut self, bytes: u64) -> Result<(), Shortfall> {
        let mut account = self.ledger.0.lock();
        let (needed, free) = (bytes.saturating_sub(self.bytes), account.free());
        if needed > free {
            return Err(Shortfall { needed, free, ceiling: account.ceiling });
        }
        account.reserved = account.reserved - self.bytes + bytes;
        self.bytes = bytes;
        Ok(())
    }

    /// Moves up to `bytes` into a reservation of their own.
    pub fn split_off(&mut self, bytes: u64) -> Reservation {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Reservation { ledger: self.ledger.clone(), bytes }
    }

    /// Takes over another reservation from the same ledger.
    pub fn merge(&mut self, mut other: Reservation) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    pub fn shrink_to(&mut self, bytes: u64) {
        drop(self.split_off(self.bytes.saturating_sub(bytes)));
    }

    /// Called by whatever allocates, to catch a caller that reserved the wrong estimate.
    #[track_caller]
    pub fn assert_covers(&self, estimate: u64) {
        assert!(self.bytes >= estimate, "reserved {} bytes of {estimate}", self.bytes);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.ledger.0.lock().reserved -= self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn never_overdrawn_and_nothing_leaks(moves in prop::collection::vec((0..4u8, 0..600u64), 0..60)) {
            let ledger = Ledger::new(Ceiling { bytes: 1000, source: "the test" });
            let mut held: Vec<Reservation> = Vec::new();
            for (kind, bytes) in moves {
                match (kind, held.pop()) {
                    (0, Some(mut last)) => {
                        let fits = bytes <= last.bytes() + ledger.free();
                        prop_assert_eq!(last.resize(bytes).is_ok(), fits);
                        held.push(last);
                    }
                    (1, Some(mut last)) => held.extend([last.split_off(bytes), last]),
                    (2, _) => {}
                    (_, last) => held.extend(last.into_iter().chain(ledger.reserve(bytes))),
                }
                prop_assert_eq!(ledger.reserved(), held.iter().map(Reservation::bytes).sum::<u64>());
                prop_assert!(ledger.reserved() <= 1000);
            }
            drop(held);
            prop_assert_eq!(ledger.free(), 1000);
        }
    }
}
