//! Decides what is in memory and who waits. It is one pure function, [`step`], with no I/O, clock,
//! threads or MLX: the pool reports [`Event`]s and carries out the [`Action`]s.

mod admission;
mod ceiling;
mod gauge;
mod messages;
mod pressure;
mod reclaim;
mod state;

pub use admission::{DEADLINE, MAX_WAITING};
pub use ceiling::{Limits, SystemReading};
pub use gauge::Capacity;
pub use messages::{
    Action, Ask, Cause, Component, Config, Event, KeepAlive, ModelConfig, Need, Part, Reading,
    Refusal, Shortage,
};
pub use reclaim::Forecast;
pub use state::{Phase, State};

/// Memory is handed out only in answer to a [`Reading`], so the pool follows each event with one.
pub fn step(state: &mut State, event: Event) -> Vec<Action> {
    match event {
        Event::Asked(ask) => state.enqueue(ask),
        Event::Shrunk { ask, bytes } => state.shrink_input(ask, bytes),
        Event::Released(ask) => state.release(ask),
        Event::Loaded(part) => state.finish_load(part),
        Event::LoadFailed(part) => state.fail_load(part),
        Event::TurnedOff(model) => state.turn_off(&model),
        Event::KeptAlive(model, keep_alive) => state.keep_alive(model, keep_alive),
        Event::Freed => state.reclaims = state.reclaims.saturating_sub(1),
        Event::Configured(config) => state.config = config,
        Event::ReplyStalled(bytes) => state.relieve_reply(bytes),
        Event::Read(reading) => {
            state.measure(reading);
            state.unload_unwanted();
            state.admit_waiters();
            state.relieve_pressure();
            state.unload_unwanted();
        }
    }
    std::mem::take(&mut state.actions)
}
