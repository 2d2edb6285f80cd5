//! Counts what a server sends, and stops one that sends too much.

use std::sync::Arc;
use std::time::Instant;

use rmcp::RoleClient;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;

use crate::limits::{
    FLOOD_WINDOW, MESSAGE_BYTES, MESSAGES_PER_WINDOW, STDERR_BYTES_PER_WINDOW,
    STDOUT_BYTES_PER_WINDOW, UNREAD_MESSAGES, message_too_large, seconds,
};
use crate::run::Stop;
use crate::session::CLOSED;

/// Stops the server once it has sent more than `limit` of something in one window of time.
pub struct Meter {
    limit: usize,
    /// The limit in words.
    amount: String,
    count: usize,
    since: Instant,
    stop: Stop,
}

impl Meter {
    fn new(limit: usize, amount: String, stop: &Stop) -> Self {
        Self { limit, amount, count: 0, since: Instant::now(), stop: stop.clone() }
    }

    fn of_messages(stop: &Stop) -> Self {
        Self::new(MESSAGES_PER_WINDOW, format!("{MESSAGES_PER_WINDOW} messages"), stop)
    }

    pub fn of_stderr(stop: &Stop) -> Self {
        let amount = format!("{} MB to stderr", STDERR_BYTES_PER_WINDOW >> 20);
        Self::new(STDERR_BYTES_PER_WINDOW, amount, stop)
    }

    pub fn add(&mut self, count: usize) {
        if self.since.elapsed() > FLOOD_WINDOW {
            (self.count, self.since) = (0, Instant::now());
        }
        self.count += count;
        if self.count > self.limit {
            let (amount, window) = (&self.amount, seconds(FLOOD_WINDOW));
            self.stop.because(format!("sent more than {amount} in {window} and was stopped"));
        }
    }
}

/// To be called with each chunk of stdout. rmcp skips long lines and lines that are not JSON, and
/// would do so for ever.
pub fn stdout_meter(stop: &Stop) -> impl FnMut(&[u8]) + Send + use<> {
    let amount = format!("{} MB", STDOUT_BYTES_PER_WINDOW >> 20);
    let mut bytes = Meter::new(STDOUT_BYTES_PER_WINDOW, amount, stop);
    let (mut lines, mut line_bytes, stop) = (Meter::of_messages(stop), 0, stop.clone());
    move |chunk| {
        bytes.add(chunk.len());
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            line_bytes += piece.len();
            if line_bytes > MESSAGE_BYTES {
                stop.because(message_too_large());
            }
            if piece.ends_with(b"\n") {
                line_bytes = 0;
                lines.add(1);
            }
        }
    }
}

/// A transport that counts messages, since rmcp starts a task for each.
pub struct Metered<T> {
    inner: T,
    received: Meter,
    /// Each send holds a clone until it is done.
    sends: Arc<()>,
}

impl<T> Metered<T> {
    pub fn new(inner: T, stop: &Stop) -> Self {
        Self { inner, received: Meter::of_messages(stop), sends: Arc::default() }
    }
}

impl<T: Transport<RoleClient>> Transport<RoleClient> for Metered<T> {
    type Error = T::Error;

    fn send(
        &mut self,
        message: ClientJsonRpcMessage,
    ) -> impl Future<Output = Result<(), T::Error>> + Send + 'static {
        if Arc::strong_count(&self.sends) > UNREAD_MESSAGES {
            self.received.stop.because("left its messages unread and was stopped");
        }
        let (counted, send) = (self.sends.clone(), self.inner.send(message));
        async move {
            let _counted = counted;
            send.await
        }
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        let message = self.inner.receive().await;
        match message {
            Some(_) => self.received.add(1),
            None => self.received.stop.because(CLOSED),
        }
        message
    }

    fn close(&mut self) -> impl Future<Output = Result<(), T::Error>> + Send {
        self.inner.close()
    }
}
