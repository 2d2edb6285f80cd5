//! The steps of a model that is split over several Macs. Neither side ever waits for the network: each
//! does its part when a packet has come, and other models run in between.

mod first_stage;
mod later_stage;

use perch_peers::{Inbound, Order, Outbox, Problem, Report};
use tokio::sync::mpsc::UnboundedReceiver;

pub(crate) use first_stage::FirstStage;
pub(crate) use later_stage::LaterStage;

/// A packet from the lender at this index, or why the link to it was lost.
pub type FromLender = (usize, Result<Inbound<Report>, Problem>);

/// How a loaded stage reaches the others. Whoever fills an inbox then calls [`crate::Engine::wake`].
pub enum Links {
    /// `lenders` are in the order of their layers, each with its address. Only the last one's activations
    /// come to `inbox`.
    First {
        lenders: Vec<(String, Outbox<Order>)>,
        inbox: UnboundedReceiver<FromLender>,
    },
    Later {
        borrower: Outbox<Report>,
        inbox: UnboundedReceiver<Inbound<Order>>,
    },
}

pub(crate) enum Pipeline {
    First(FirstStage),
    Later(LaterStage),
}

impl From<Links> for Pipeline {
    fn from(links: Links) -> Self {
        match links {
            Links::First { lenders, inbox } => Self::First(FirstStage::new(lenders, inbox)),
            Links::Later { borrower, inbox } => Self::Later(LaterStage::new(borrower, inbox)),
        }
    }
}
