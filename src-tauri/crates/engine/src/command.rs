//! What other threads send to the engine's thread.

use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};

use perch_ledger::Shortfall;
use tokio::sync::oneshot;

use crate::embedding::EmbeddingReply;
use crate::job::Client;
use crate::speech::{SpeechJob, SpeechReply};
use crate::{EmbeddingJob, Job, Links, load};

pub(crate) enum Command {
    Load(load::Request),
    Generate(Box<Job>, Client),
    Embed(EmbeddingJob, EmbeddingReply),
    Transcribe(SpeechJob, SpeechReply),
    CheckKernels(oneshot::Sender<crate::Result<Vec<perch_models::KernelCheck>>>),
    /// Makes loaded weights a stage of a split model.
    Link(u64, Links),
    Free(u64),
    WaitUntilFreed(oneshot::Sender<()>),
    ShedExperts(u64, oneshot::Sender<()>),
    AbortNewest(Shortfall),
    /// Another thread has supplied pixels, a cache entry, a receipt or a peer's packet.
    Wake,
    ShutDown,
}

/// Ends the worker's sleep, for code that has no other command to send.
pub(crate) fn waker(commands: mpsc::Sender<Command>) -> Waker {
    struct WakeSender(mpsc::Sender<Command>);

    impl Wake for WakeSender {
        fn wake(self: Arc<Self>) {
            drop(self.0.send(Command::Wake));
        }
    }

    Arc::new(WakeSender(commands)).into()
}
