//! When an idle model expires, under a pin, a client's keep-alive and its own setting.

use std::time::Duration;

use fastrand::Rng;
use perch_residency::*;

const MODEL: &str = "m";
const PART: Part = Part { component: Component::Text, version: 1, peak: 1, resident: 1 };

fn read(state: &mut State, seconds: u64) {
    let system = SystemReading { total: 1 << 40, available: 1 << 39, ..SystemReading::default() };
    let now = Duration::from_secs(seconds);
    step(state, Event::Read(Reading { now, system, ..Reading::default() }));
}

/// The model is in use until the ask is released.
fn load(state: &mut State, id: u64, seconds: u64) {
    let (model, parts, need) = (MODEL.into(), vec![PART], Need::Load);
    step(state, Event::Asked(Ask { id, ticket: id, model, need, parts, spares_models: false }));
    read(state, seconds);
    step(state, Event::Loaded(PART));
    read(state, seconds);
}

/// How many seconds after `start` the model goes, if it does within a minute.
fn lifetime(state: &mut State, start: u64) -> Option<Duration> {
    let is_gone = |seconds: &u64| {
        read(state, start + seconds);
        !state.is_on(MODEL)
    };
    (0..60).find(is_gone).map(Duration::from_secs)
}

#[test]
fn a_pin_beats_a_keep_alive_which_beats_the_setting_until_the_model_goes() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let mut some_time = || rng.bool().then(|| Duration::from_secs(rng.u64(..5)));
        let (ttl, wish, is_pinned) = (some_time(), some_time(), seed % 4 == 0);
        let models = [(MODEL.into(), ModelConfig { parts: vec![PART], is_pinned, ttl })].into();
        let mut state = State::default();
        step(&mut state, Event::Configured(Config { models, max_running: 1, ..Config::default() }));

        load(&mut state, 1, 0);
        let keep_alive = wish.map_or(KeepAlive::Forever, KeepAlive::For);
        step(&mut state, Event::KeptAlive(MODEL.into(), keep_alive));
        read(&mut state, 100);
        assert!(state.is_on(MODEL), "seed {seed}: it stays while it is in use");
        step(&mut state, Event::Released(1));
        let expected = wish.filter(|_| !is_pinned);
        assert_eq!(state.time_left(MODEL), expected, "seed {seed}");
        assert_eq!(lifetime(&mut state, 100), expected, "seed {seed}");

        if expected.is_some() {
            step(&mut state, Event::Freed);
            load(&mut state, 2, 200);
            step(&mut state, Event::Released(2));
            assert_eq!(lifetime(&mut state, 200), ttl, "seed {seed}");
        }
    }
}
