//! Several Macs that run one model. The *borrower* takes the requests and runs the first layers. Each
//! *lender* runs a later range of them, and the last hands its result back.
//!
//! Activations leave and enter MLX by its ring back end. That has no authentication, so its sockets end
//! on loopback, and their bytes cross the network in a [`Link`], beside the messages that steer a step.

mod dial;
mod link;
mod messages;
mod plan;
pub mod ring;

pub use dial::{PATH, dial};
pub use link::{Inbound, Link, Outbox};
pub use messages::{ModelIdentity, Order, Problem, ProblemKind, Report, StepRow};
pub use plan::plan_split;

/// The HTTP `Upgrade` token. Both ends must have the same. The last number counts changes to the
/// messages within a version.
pub const PROTOCOL: &str = concat!("perch/", env!("CARGO_PKG_VERSION"), "+1");
