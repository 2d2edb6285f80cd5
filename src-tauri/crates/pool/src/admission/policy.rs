//! Who may take memory now, and what must make way. Plain arithmetic, with no MLX in it.

use std::time::Instant;

#[derive(Debug, Clone)]
pub(crate) struct Waiter {
    pub model: String,
    pub arrived: u64,
    pub is_request: bool,
    /// It waits for memory, so those who came later wait behind it.
    pub is_blocked: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct Resident {
    pub model: String,
    pub bytes: u64,
    pub is_pinned: bool,
    pub is_in_use: bool,
    pub ready_at: u64,
    pub last_used: Instant,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Room {
    /// The ceiling, less what the process uses outside all reservations.
    pub capacity: u64,
    /// The same, once the work in flight is over.
    pub quiet_capacity: u64,
    pub reserved: u64,
    /// The part of `reserved` that caches would give up.
    pub cached: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Verdict {
    Go,
    ShedCaches(u64),
    Evict(Vec<String>),
    WaitForTurn,
    WaitForMemory,
    /// With the most that could ever be free for it.
    Refuse(u64),
}

pub(crate) struct Scene<'a> {
    pub queue: &'a [Waiter],
    pub residents: &'a [Resident],
    pub room: Room,
}

impl Scene<'_> {
    /// With every request over, the caches empty, and all other unpinned models evicted.
    pub fn most_room_for(&self, model: &str) -> u64 {
        let staying =
            self.residents.iter().filter(|resident| resident.is_pinned || resident.model == model);
        self.room.quiet_capacity.saturating_sub(staying.map(|resident| resident.bytes).sum())
    }

    /// Those who waited for a model's load go ahead of older waiters, so that each load serves a
    /// whole group. Nobody else does, so nobody starves.
    fn was_loaded_for(&self, waiter: &Waiter) -> bool {
        self.residents
            .iter()
            .any(|resident| resident.model == waiter.model && waiter.arrived < resident.ready_at)
    }

    pub fn judge(&self, waiter: &Waiter, bytes: u64) -> Verdict {
        let is_behind =
            self.queue.iter().any(|other| other.is_blocked && other.arrived < waiter.arrived);
        match self.judge_out_of_turn(waiter, bytes) {
            refusal @ Verdict::Refuse(_) => refusal,
            _ if is_behind && !self.was_loaded_for(waiter) => Verdict::WaitForTurn,
            verdict => verdict,
        }
    }

    /// For memory that is soon given back.
    pub fn judge_out_of_turn(&self, waiter: &Waiter, bytes: u64) -> Verdict {
        let most = self.most_room_for(&waiter.model);
        let deficit = self.room.reserved.saturating_add(bytes).saturating_sub(self.room.capacity);
        match () {
            _ if bytes == 0 || deficit == 0 => Verdict::Go,
            _ if bytes > most => Verdict::Refuse(most),
            _ if deficit <= self.room.cached => Verdict::ShedCaches(deficit),
            _ => self
                .victims(Some(waiter), deficit - self.room.cached)
                .map_or(Verdict::WaitForMemory, Verdict::Evict),
        }
    }

    /// The idle models that were used longest ago and hold `bytes` between them, if there are enough.
    pub fn victims(&self, waiter: Option<&Waiter>, bytes: u64) -> Option<Vec<String>> {
        let mut idle = self.evictable(waiter).into_iter();
        let (mut victims, mut freed) = (Vec::new(), 0);
        while freed < bytes {
            let victim = idle.next()?;
            freed += victim.bytes;
            victims.push(victim);
        }
        // A large victim may make a small one before it unnecessary.
        for index in (0..victims.len()).rev() {
            if freed - victims[index].bytes >= bytes {
                freed -= victims.remove(index).bytes;
            }
        }
        Some(victims.into_iter().map(|victim| victim.model.clone()).collect())
    }

    /// Least recently used first.
    pub fn evictable(&self, waiter: Option<&Waiter>) -> Vec<&Resident> {
        let arrived = waiter.map_or(0, |waiter| waiter.arrived);
        let is_wanted = |resident: &Resident| {
            waiter.is_some_and(|waiter| waiter.model == resident.model)
                || self.queue.iter().any(|other| {
                    other.model == resident.model
                        && !other.is_blocked
                        && other.arrived < arrived.max(resident.ready_at)
                })
        };
        let is_idle = |resident: &&Resident| {
            !resident.is_pinned && !resident.is_in_use && !is_wanted(resident)
        };
        let mut idle: Vec<_> = self.residents.iter().filter(is_idle).collect();
        idle.sort_by_key(|resident| resident.last_used);
        idle
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CAPACITY: u64 = 100;

    /// Plays requests `(model, work, duration)` through the policy, one arriving at each tick.
    /// Gives the numbers of loads and of refusals.
    fn play(
        sizes: &[u64],
        pinned: Option<usize>,
        requests: &[(usize, u64, u64)],
    ) -> (usize, usize) {
        let (mut queue, mut residents) = (Vec::<Waiter>::new(), Vec::<Resident>::new());
        let mut running: Vec<(String, u64, u64)> = Vec::new();
        let (mut loads, mut refusals) = (0, 0);
        for now in 0..20_000 {
            if let Some((model, ..)) = requests.get(now as usize) {
                queue.push(Waiter {
                    model: model.to_string(),
                    arrived: now,
                    is_request: true,
                    is_blocked: false,
                });
            }
            running.retain(|(.., end)| *end > now);
            if queue.is_empty() && now >= requests.len() as u64 {
                return (loads, refusals);
            }
            for waiter in queue.clone() {
                for resident in &mut residents {
                    resident.is_in_use = resident.ready_at > now
                        || running.iter().any(|(model, ..)| *model == resident.model);
                }
                let (model, work, duration) = requests[waiter.arrived as usize];
                let own = residents.iter().find(|resident| resident.model == waiter.model).cloned();
                let reserved = residents
                    .iter()
                    .map(|resident| resident.bytes)
                    .chain(running.iter().map(|run| run.1))
                    .sum();
                assert!(reserved <= CAPACITY);
                let room =
                    Room { capacity: CAPACITY, quiet_capacity: CAPACITY, reserved, cached: 0 };
                let bytes = work + if own.is_some() { 0 } else { sizes[model] };
                let verdict = match &own {
                    Some(own) if own.ready_at > now => Verdict::WaitForTurn,
                    _ => Scene { queue: &queue, residents: &residents, room }.judge(&waiter, bytes),
                };
                let place = queue.iter().position(|other| other.arrived == waiter.arrived).unwrap();
                queue[place].is_blocked =
                    matches!(verdict, Verdict::WaitForMemory | Verdict::Evict(_));
                match verdict {
                    Verdict::Go if own.is_none() => {
                        loads += 1;
                        residents.push(Resident {
                            model: waiter.model,
                            bytes: sizes[model],
                            is_pinned: pinned == Some(model),
                            is_in_use: true,
                            ready_at: now + 10,
                            last_used: Instant::now(),
                        });
                    }
                    Verdict::Go => running.push((queue.remove(place).model, work, now + duration)),
                    Verdict::Evict(victims) => {
                        for victim in
                            residents.extract_if(.., |resident| victims.contains(&resident.model))
                        {
                            assert!(!victim.is_pinned && !victim.is_in_use);
                        }
                    }
                    Verdict::Refuse(_) => {
                        let others = pinned
                            .filter(|&pinned| pinned != model)
                            .map_or(0, |pinned| sizes[pinned]);
                        assert!(sizes[model] + work + others > CAPACITY);
                        refusals += 1;
                        queue.remove(place);
                    }
                    _ => {}
                }
            }
        }
        panic!("starved: {queue:?}");
    }

    #[test]
    fn alternating_between_two_models_does_not_thrash() {
        let requests: Vec<_> = (0..40).map(|index| (index % 2, 1, 5)).collect();
        let (loads, refusals) = play(&[60, 60], None, &requests);
        assert!(loads <= 4 && refusals == 0, "{loads} loads, {refusals} refusals");
    }

    proptest! {
        #[test]
        fn all_are_served_or_could_never_fit(
            sizes in prop::collection::vec(1..110u64, 4),
            pinned in prop::option::of(0..4usize),
            requests in prop::collection::vec((0..4usize, 1..60u64, 1..30u64), 1..40),
        ) {
            let (loads, refusals) = play(&sizes, pinned, &requests);
            prop_assert!(loads <= 2 * requests.len());
            prop_assert!(refusals >= requests.iter().filter(|(model, work, _)| sizes[*model] + work > CAPACITY).count());
        }
    }
}
