//! Which of a layer's experts are in which slots of its cache. The least recently used one goes first.

#[derive(Debug, Clone, Copy, Default)]
struct Slot {
    expert: Option<usize>,
    last_used: u64,
}

#[derive(Debug)]
pub(super) struct Slots {
    slots: Vec<Slot>,
    /// By expert.
    places: Vec<Option<usize>>,
    clock: u64,
}

/// Experts that are in the cache together.
#[derive(Debug, Default)]
pub(super) struct Round {
    pub experts: Vec<usize>,
    /// Those that have to be read first, each with its slot.
    pub reads: Vec<(usize, usize)>,
}

impl Slots {
    pub fn new(capacity: usize, experts: usize) -> Self {
        Self { slots: vec![Slot::default(); capacity], places: vec![None; experts], clock: 0 }
    }

    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    pub fn place(&self, expert: usize) -> Option<usize> {
        self.places[expert]
    }

    /// With room for all, an expert's slot is its own number, so the router's choice needs no lookup.
    pub fn fits_all(&self) -> bool {
        self.slots.len() == self.places.len()
    }

    pub fn absent(&self) -> impl Iterator<Item = usize> {
        (0..self.places.len()).filter(|&expert| self.places[expert].is_none())
    }

    /// Takes as many of the `wanted` experts as fit at once. Those in the cache go first, so none is
    /// evicted and then read again.
    pub fn next_round(&mut self, wanted: &mut Vec<usize>) -> Round {
        self.clock += 1;
        let mut round = Round::default();
        wanted.retain(|&expert| {
            let Some(slot) = self.places[expert] else { return true };
            self.slots[slot].last_used = self.clock;
            round.experts.push(expert);
            false
        });
        let room = wanted.len().min(self.capacity() - round.experts.len());
        for expert in wanted.drain(..room) {
            round.experts.push(expert);
            round.reads.push((expert, self.insert(expert, self.clock)));
        }
        round
    }

    fn insert(&mut self, expert: usize, last_used: u64) -> usize {
        let oldest = || (0..self.capacity()).min_by_key(|&slot| self.slots[slot].last_used);
        let slot = if self.fits_all() { expert } else { oldest().unwrap_or_default() };
        self.empty(slot);
        (self.slots[slot], self.places[expert]) =
            (Slot { expert: Some(expert), last_used }, Some(slot));
        slot
    }

    pub fn empty(&mut self, slot: usize) {
        if let Some(expert) = std::mem::take(&mut self.slots[slot]).expert {
            self.places[expert] = None;
        }
    }

    /// Keeps the most recently used experts that fit. Returns the old and the new slot of each.
    pub fn resized(&self, capacity: usize) -> (Self, Vec<(usize, usize)>) {
        let mut new = Self { clock: self.clock, ..Self::new(capacity, self.places.len()) };
        let held = self.slots.iter().enumerate();
        let mut held: Vec<_> =
            held.filter_map(|(slot, own)| Some((own.last_used, own.expert?, slot))).collect();
        held.sort_unstable();
        let kept = held.into_iter().rev().take(capacity);
        let moves = kept.map(|(used, expert, slot)| (slot, new.insert(expert, used))).collect();
        (new, moves)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const EXPERTS: usize = 12;

    proptest! {
        #[test]
        fn each_expert_is_in_its_slot_and_is_read_only_if_it_was_absent(
            steps in prop::collection::vec(
                (1..=EXPERTS, prop::collection::btree_set(0..EXPERTS, 1..=EXPERTS)),
                1..20,
            )
        ) {
            let (mut slots, mut memory) = (Slots::new(0, EXPERTS), Vec::new());
            for (capacity, chosen) in steps {
                let held = EXPERTS - slots.absent().count();
                let moves;
                (slots, moves) = slots.resized(capacity);
                prop_assert_eq!(moves.len(), held.min(capacity));
                let old = std::mem::replace(&mut memory, vec![None; capacity]);
                moves.into_iter().for_each(|(from, to)| memory[to] = old[from]);

                let absent: Vec<_> = slots.absent().filter(|own| chosen.contains(own)).collect();
                let (mut wanted, mut read, mut ran) = (Vec::from_iter(chosen.clone()), vec![], vec![]);
                while !wanted.is_empty() {
                    let round = slots.next_round(&mut wanted);
                    for (expert, slot) in round.reads {
                        prop_assert!(capacity < EXPERTS || slot == expert);
                        memory[slot] = Some(expert);
                        read.push(expert);
                    }
                    for expert in round.experts {
                        prop_assert_eq!(memory[slots.place(expert).unwrap()], Some(expert));
                        ran.push(expert);
                    }
                }
                ran.sort_unstable();
                prop_assert_eq!((read, ran), (absent, Vec::from_iter(chosen)));
            }
        }
    }
}
