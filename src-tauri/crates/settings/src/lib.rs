//! What the user has chosen, and the other small files in Perch's home folder.

mod general;
mod home;
mod instance;
mod last_session;
mod model;
mod peers;
mod resources;
mod server;
mod store;

pub use general::{HubSettings, Settings};
pub use home::{Home, variable};
pub use instance::{Announcement, Instance};
pub use last_session::{LastSession, SessionFile};
pub use model::{Kind, ModelSettings, StoredModel, check_range};
pub use peers::PeerSettings;
pub use resources::{CacheSettings, MemorySettings, ResourceSettings, Tier};
pub use server::ServerSettings;
pub use store::{Format, Notify, Store, apply_changes};

/// Each holds a sentence for the user.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unsaved(String),
}

pub type Result<T> = std::result::Result<T, Error>;
