//! Drives the real state machine through seeded histories. `world` holds what must always be true.

mod mac;
mod world;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use perch_residency::{Action, Cause, Component, Need, Refusal};

use self::mac::{GB, MB, Mac, Pressure};
use self::world::{Change, Request, World, model};

const HISTORIES: u64 = 10_000;

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

fn lags(rng: &mut Rng) -> [Duration; 2] {
    [(); 2].map(|()| Duration::from_millis(rng.u64(0..=2000)))
}

fn chat(model: &str, at: f64, bytes: u64) -> Request {
    let needs = [Need::Prepare, Need::Scratch(MB), Need::Run { bytes, credit: 0 }];
    Request::new(model, seconds(at), needs.map(|need| (need, seconds(0.2))).into())
}

fn load(model: &str, at: f64) -> Request {
    Request::new(model, seconds(at), vec![(Need::Load, Duration::ZERO)])
}

/// Names the seed if a check fails. `PROPTEST_RNG_SEED` chooses another set of seeds.
fn for_seeds(count: u64, mut play: impl FnMut(&mut Rng)) {
    let set = std::env::var("PROPTEST_RNG_SEED").map_or(0, |seed| seed.parse::<u64>().unwrap());
    for seed in (0..count).map(|index| set.wrapping_mul(HISTORIES).wrapping_add(index)) {
        let played = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            play(&mut Rng::with_seed(seed))
        }));
        assert!(played.is_ok(), "seed {seed}");
    }
}

fn random_world(rng: &mut Rng) -> World {
    let size = rng.choice([8, 16, 24, 32, 64]).unwrap();
    let mut mac = Mac::new(size, rng.u64(GB..size * GB / 2), lags(rng));
    mac.limit = (rng.u8(..4) == 0).then(|| rng.u64(2 * GB..size * GB));
    let room = mac.usual_room();
    mac.pressure = rng.bool().then(|| Pressure {
        start: seconds(0.25 + 8.0 * rng.f64()),
        length: seconds(if rng.bool() { 2.0 } else { 20.0 } * rng.f64()),
        bytes: rng.u64(..mac.total),
        is_critical: rng.bool(),
    });
    let keys = ["a", "b", "c", "d"];
    let models = keys.iter().zip(1..).map(|(key, version)| {
        let mut config = model(version, rng.u64(MB..room), rng.u64(..2) * rng.u64(..room / 8));
        (config.is_pinned, config.ttl) =
            (rng.u8(..8) == 0, (rng.u8(..4) == 0).then(|| seconds(2.0)));
        (key.to_string(), config)
    });
    let (models, mut at) = (models.collect(), 0.0);
    let requests = (0..rng.u8(1..12)).map(|_| {
        at += rng.f64() * rng.f64() * 2.0;
        let key = rng.choice(keys).unwrap();
        let mut request =
            if rng.u8(..6) == 0 { load(key, at) } else { chat(key, at, rng.u64(1..room / 3)) };
        request.needs.last_mut().unwrap().1 =
            seconds(if rng.u8(..8) == 0 { 15.0 } else { 2.0 } * rng.f64());
        for _ in 0..rng.u8(..5).saturating_sub(2) {
            let most = room / rng.choice([3, 30]).unwrap();
            request.needs.insert(0, (Need::Input(rng.u64(1..most)), seconds(0.2)));
        }
        request.hangs_up_at = (rng.u8(..8) == 0).then(|| seconds(at + 4.0 * rng.f64()));
        request
    });
    let mut world = World::new(mac, models, requests.collect());
    world.load_time = seconds(0.25 + 3.0 * rng.f64());
    for _ in 0..rng.u8(..3) {
        let key = rng.choice(keys).unwrap().to_owned();
        let change = [
            Change::TurnOff(key.clone()),
            Change::NewFiles(key),
            Change::FailALoad,
            Change::Stall(rng.u64(..room)),
        ][rng.usize(..4)]
        .clone();
        world.changes.push((seconds(8.0 * rng.f64()), change));
    }
    world
}

fn gives_way(action: &Action) -> bool {
    matches!(
        action,
        Action::Unload { cause: Cause::Pressure, .. }
            | Action::ShrinkCaches { cause: Cause::Pressure, .. }
            | Action::AbortNewest(_)
    )
}

fn assert_all_served(world: &World) {
    assert!(world.requests.iter().all(|own| own.refusal.is_none()), "{:?}", world.requests);
}

#[test]
fn every_history_stays_under_the_ceiling_and_ends() {
    let mut seen = BTreeMap::<String, usize>::new();
    for_seeds(HISTORIES, |rng| {
        let mut world = random_world(rng);
        world.run();
        if world.mac.pressure.is_none_or(|own| own.length <= seconds(2.0)) {
            assert_eq!(world.count(gives_way), 0, "one spike of pressure evicts nothing");
        }
        for (_, action) in &world.log {
            let kind = match action {
                Action::Refuse { refusal, .. } => format!("{refusal:?}"),
                Action::Unload { cause, .. } => format!("Unload{cause:?}"),
                Action::AbortNewest(_) => "AbortNewest".into(),
                _ => continue,
            };
            *seen.entry(kind.split('(').next().unwrap().into()).or_default() += 1;
        }
    });
    let kinds = "AbortNewest Crowded LoadFailed Outdated Stuck TooLarge TurnedOff UnloadExpired UnloadOutdated UnloadPressure UnloadRoom UnloadStalledReply UnloadUnwanted";
    assert!(kinds.split(' ').eq(seen.keys()), "the histories should reach every case: {seen:?}");
}

#[test]
fn swapping_two_models_that_each_fit_alone_never_fails() {
    for_seeds(1000, |rng| {
        let mac = Mac::new(32, rng.u64(2 * GB..16 * GB), lags(rng));
        let most = mac.usual_room() - 280 * MB;
        let mut size = || if rng.bool() { most } else { rng.u64(most / 3 * 2..most) };
        let models = [("a".into(), model(1, size(), 0)), ("b".into(), model(2, size(), 0))];
        let (mut at, mut changes) = (0.0, Vec::new());
        let requests = (0..6).map(|index| {
            let (key, other) = [("a", "b"), ("b", "a")][index % 2];
            at += 4.0 * rng.f64();
            changes.extend(rng.bool().then(|| (seconds(at), Change::TurnOff(other.into()))));
            if rng.bool() { load(key, at) } else { chat(key, at, 200 * MB) }
        });
        let mut world = World::new(mac, models.into(), requests.collect());
        world.changes = changes;
        world.run();
        world.requests.retain(|own| own.refusal != Some(Refusal::TurnedOff));
        assert_all_served(&world);
    });
}

#[test]
fn a_27b_model_at_4_bits_runs_on_24_gb_and_a_35b_on_32_gb() {
    // At 4.5 bits a weight, with a tower in 16 bits, beside 5 GB of other programs.
    for (gigabytes, text, tower) in
        [(24, 15_200_000_000, 920_000_000), (32, 19_500_000_000, 900_000_000)]
    {
        let mac = Mac::new(gigabytes, 5 * GB, [seconds(2.0); 2]);
        let requests = vec![load("m", 0.0), chat("m", 0.5, 500 * MB), chat("m", 3.0, 500 * MB)];
        let mut world = World::new(mac, [("m".into(), model(1, text, tower))].into(), requests);
        world.run();
        assert_all_served(&world);
        assert!(world.state.is_on("m"));
    }
}

#[test]
fn lasting_pressure_evicts_and_a_spike_does_not() {
    for (length, is_critical) in [(2.0, false), (2.0, true), (10.0, false), (10.0, true)] {
        let mut mac = Mac::new(16, 4 * GB, [seconds(2.0); 2]);
        let bytes = if is_critical { 0 } else { 8 * GB };
        mac.pressure =
            Some(Pressure { start: seconds(8.0), length: seconds(length), bytes, is_critical });
        let mut world =
            World::new(mac, [("m".into(), model(1, 8 * GB, 0))].into(), vec![load("m", 0.0)]);
        world.run();
        assert_eq!(world.state.is_on("m"), length <= 2.0, "{length} s");
    }
}

#[test]
fn requests_that_alternate_between_two_models_are_served_in_groups() {
    let models = [("a".into(), model(1, 6 * GB, 0)), ("b".into(), model(2, 6 * GB, 0))];
    let requests = (0..40).map(|index| chat(["a", "b"][index % 2], index as f64 / 10.0, 100 * MB));
    let mut world =
        World::new(Mac::new(16, 4 * GB, [seconds(1.0); 2]), models.into(), requests.collect());
    world.run();
    assert_all_served(&world);
    let loads = world.count(
        |action| matches!(action, Action::Load { part, .. } if part.component == Component::Text),
    );
    assert!(loads <= 4, "{loads} loads");
}

#[test]
fn large_inputs_that_each_fit_alone_are_served_in_turn() {
    let mac = Mac::new(8, 2 * GB, [seconds(2.0); 2]);
    let requests = (0..24).map(|_| {
        let mut request = chat("m", 0.0, 2 * GB);
        request.needs.insert(0, (Need::Input(GB), seconds(0.2)));
        request
    });
    let mut world = World::new(mac, [("m".into(), model(1, GB, 0))].into(), requests.collect());
    world.run();
    assert_all_served(&world);
}
