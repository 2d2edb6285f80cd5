//! A request fitted when Perch was last idle, and the heap has grown since. Others wait behind it.

use std::time::Duration;

use perch_residency::{
    Action, Ask, Config, Event, Limits, Need, Reading, Refusal, State, SystemReading, step,
};

const LIMIT: u64 = 1000;

fn ask(state: &mut State, id: u64, need: Need) {
    let ask = Ask { id, ticket: id, model: "a".into(), need, parts: vec![], spares_models: false };
    step(state, Event::Asked(ask));
}

fn read(state: &mut State, second: u64, footprint: u64, reserved: u64) -> Vec<Action> {
    let system = SystemReading {
        footprint,
        total: 100 * LIMIT,
        available: 10 * LIMIT,
        ..Default::default()
    };
    let now = Duration::from_secs(second);
    step(state, Event::Read(Reading { now, system, reserved, ..Default::default() }))
}

fn idle() -> State {
    let (mut state, limits) = (State::default(), Limits { margin_percent: 0, limit: Some(LIMIT) });
    step(&mut state, Event::Configured(Config { limits, max_running: 4, ..Default::default() }));
    read(&mut state, 0, 100, 0);
    state
}

#[test]
fn a_place_in_the_queue_does_not_hide_that_the_request_no_longer_fits() {
    let mut state = idle();
    ask(&mut state, 2, Need::Scratch(0));
    read(&mut state, 1, 100, 0);
    ask(&mut state, 1, Need::Run { bytes: 850, credit: 0 });
    ask(&mut state, 3, Need::Input(10));
    let actions = read(&mut state, 2, 200, 0);
    assert!(
        matches!(
            actions[..],
            [
                Action::Refuse { ask: 1, refusal: Refusal::TooLarge(_) },
                Action::Admit { ask: 3, .. }
            ]
        ),
        "{actions:?}"
    );
}

#[test]
fn if_nothing_frees_the_memory_that_request_is_refused_and_not_those_behind_it() {
    let mut state = idle();
    ask(&mut state, 1, Need::Run { bytes: 850, credit: 0 });
    ask(&mut state, 2, Need::Run { bytes: 10, credit: 0 });
    let actions: Vec<_> = (1..8).flat_map(|second| read(&mut state, second, 200, 1)).collect();
    let refuse = Action::Refuse { ask: 1, refusal: Refusal::Stuck };
    assert_eq!(actions, [refuse, Action::Admit { ask: 2, bytes: 10 }]);
}
