//! A sequence of a split model. Each Mac has its own, with the state of its own layers.

use std::rc::Rc;

use perch_peers::{Order, Outbox, Report};

use super::Sequence;
use crate::{Error, Result};

pub(super) enum Role {
    Borrowing(Borrowing),
    Lending(Lending),
}

/// What the first stage knows of the sequence on the others.
pub(crate) struct Borrowing {
    number: u64,
    lenders: Rc<[Outbox<Order>]>,
    is_started: bool,
    /// By lender: its position, and the largest step that it has reserved for.
    ready: Vec<Option<(usize, usize)>>,
    /// Its step is with the lenders.
    is_away: bool,
}

pub(super) struct Lending {
    number: u64,
    /// The borrower has been told that it is ready for a step, or that it has failed.
    is_ready: bool,
    has_failed: bool,
}

impl Borrowing {
    pub fn new(number: u64, lenders: Rc<[Outbox<Order>]>) -> Self {
        Self {
            number,
            ready: vec![None; lenders.len()],
            lenders,
            is_started: false,
            is_away: false,
        }
    }
}

impl Role {
    pub fn lending(number: u64) -> Self {
        Self::Lending(Lending { number, is_ready: false, has_failed: false })
    }
}

/// For either role.
impl Sequence {
    /// What the Macs call it among themselves.
    pub fn number(&self) -> Option<u64> {
        match self.role.as_ref()? {
            Role::Borrowing(Borrowing { number, .. }) | Role::Lending(Lending { number, .. }) => {
                Some(*number)
            }
        }
    }

    /// Whether another Mac may still need it for a step.
    pub(super) fn is_held_open(&self) -> bool {
        self.is_away() || self.is_lent() && !self.client.is_cancelled()
    }
}

/// For the first stage.
impl Sequence {
    fn borrowing(&self) -> Option<&Borrowing> {
        if let Some(Role::Borrowing(own)) = &self.role { Some(own) } else { None }
    }

    fn borrowing_mut(&mut self) -> Option<&mut Borrowing> {
        if let Some(Role::Borrowing(own)) = &mut self.role { Some(own) } else { None }
    }

    /// The largest step that every lender is ready for, which is 0 while any is not.
    pub(super) fn lenders_allow(&self) -> usize {
        let allowed = |ready: &Option<(usize, usize)>| {
            ready.filter(|(past, _)| *past == self.computed()).map_or(0, |(_, tokens)| tokens)
        };
        self.borrowing().and_then(|own| own.ready.iter().map(allowed).min()).unwrap_or(usize::MAX)
    }

    pub fn set_ready(&mut self, lender: usize, past: usize, tokens: usize) {
        if let Some(own) = self.borrowing_mut() {
            own.ready[lender] = Some((past, tokens));
        }
    }

    /// Brings all stages to the longest prefix that each can restore. Returns whether it was rewound.
    pub fn agree_on_prefix(&mut self) -> bool {
        let (limit, is_restored) = (self.computed(), self.is_live() && self.is_computing());
        let Some(Role::Borrowing(own)) = self.role.as_mut().filter(|_| is_restored) else {
            return false;
        };
        let sequence = own.number;
        if !std::mem::replace(&mut own.is_started, true) {
            let (prompt, images) = (self.tokens.clone(), self.image_symbols.clone());
            let kv_bits = self.job.kv_bits.map(|bits| bits as u32);
            let start = Order::Start { sequence, prompt, images, kv_bits, limit };
            own.lenders.iter().for_each(|lender| lender.send(&start));
        }
        for (lender, ready) in own.lenders.iter().zip(&mut own.ready) {
            if ready.take_if(|(past, _)| *past > limit).is_some() {
                lender.send(&Order::Rewind { sequence, limit });
            }
        }
        let shortest = own.ready.iter().flatten().map(|(past, _)| *past).min();
        shortest.filter(|&past| past < limit).map(|past| self.rewind(past)).is_some()
    }

    pub fn is_away(&self) -> bool {
        self.borrowing().is_some_and(|own| own.is_away)
    }

    pub fn go_away(&mut self) {
        if let Some(own) = self.borrowing_mut() {
            own.is_away = true;
            own.ready.fill(None);
        }
    }

    pub fn come_back(&mut self) {
        self.borrowing_mut().into_iter().for_each(|own| own.is_away = false);
    }

    pub(super) fn close_on_lenders(&self) {
        let Some(own) = self.borrowing().filter(|own| own.is_started) else { return };
        let tokens = self.client.tokens_wanted().min(self.tokens.len());
        own.lenders
            .iter()
            .for_each(|lender| lender.send(&Order::Close { sequence: own.number, tokens }));
    }
}

/// For a later stage.
impl Sequence {
    pub(super) fn is_lent(&self) -> bool {
        matches!(self.role, Some(Role::Lending(_)))
    }

    pub(super) fn set_lent_ready(&mut self, is_ready: bool) {
        if let Some(Role::Lending(own)) = &mut self.role {
            own.is_ready = is_ready;
        }
    }

    /// The largest step that the borrower may ask for next, unless one is reserved already.
    pub fn unreserved_chunk(&self) -> Option<usize> {
        let is_due = matches!(self.role, Some(Role::Lending(Lending { is_ready: false, .. })));
        (is_due && self.is_live() && self.is_computing())
            .then(|| self.pending().clamp(1, self.costs.chunk_tokens(self.computed())))
    }

    pub fn report_ready(&mut self, tokens: usize) -> Report {
        self.set_lent_ready(true);
        Report::Ready { sequence: self.number().unwrap_or_default(), past: self.computed(), tokens }
    }

    /// Once, if it has failed.
    pub fn report_failure(&mut self) -> Option<Report> {
        let (Some(Role::Lending(own)), Some(Err(error))) = (&mut self.role, &self.outcome) else {
            return None;
        };
        (!std::mem::replace(&mut own.has_failed, true))
            .then(|| Report::Failed { sequence: own.number, problem: error.clone().into() })
    }

    /// Takes the `tokens` of its next step, which after the prompt are news to it.
    pub fn follow(&mut self, tokens: &[u32]) -> Result<()> {
        for &token in tokens.iter().skip(self.pending()) {
            self.append(token);
        }
        self.set_lent_ready(false);
        self.reserve_chunk(tokens.len()).map(drop).map_err(Error::OutOfMemory)
    }
}
