//! An authenticated, encrypted connection between two Macs, by the Noise protocol. The key is mixed into
//! the handshake, and is never sent.

use std::io;
use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::StatelessTransportState as Cipher;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use crate::{PROTOCOL, Problem, ProblemKind};

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this long without a heartbeat, the other end counts as hung.
const SILENCE: Duration = Duration::from_secs(5);
/// Noise's limit on a frame, less its authentication tag.
const FRAME_BYTES: usize = u16::MAX as usize - TAG_BYTES;
const TAG_BYTES: usize = 16;
/// Several times the activations of the largest prefill chunk.
const MAX_PACKET_BYTES: usize = 1 << 30;

/// A packet is a frame with its kind and its length, and then as many frames as its bytes take.
#[derive(Debug, Clone, Copy)]
enum Kind {
    Heartbeat,
    Message,
    Activations,
}

/// `None` closes the link, once all before it is sent.
type Outgoing = Option<(Kind, Vec<u8>)>;

#[derive(Debug)]
pub enum Inbound<M> {
    Message(M),
    /// Bytes from the other Mac's ring.
    Activations(Vec<u8>),
}

/// Queues packets, from any thread. If the link is lost they are dropped, and [`Link::next`] tells.
#[derive(Debug, Clone)]
pub struct Outbox<M>(UnboundedSender<Outgoing>, PhantomData<fn(M)>);

impl<M: Serialize> Outbox<M> {
    pub fn send(&self, message: &M) {
        let bytes = serde_json::to_vec(message).expect("a message is plain data");
        drop(self.0.send(Some((Kind::Message, bytes))));
    }

    pub fn send_activations(&self, bytes: Vec<u8>) {
        drop(self.0.send(Some((Kind::Activations, bytes))));
    }
}

/// Dropping it closes the connection.
#[derive(Debug)]
pub struct Link<Out, In> {
    pub outbox: Outbox<Out>,
    inbox: UnboundedReceiver<io::Result<Inbound<In>>>,
}

impl<Out, In> Drop for Link<Out, In> {
    fn drop(&mut self) {
        drop(self.outbox.0.send(None));
    }
}

impl<Out, In: DeserializeOwned + Send + 'static> Link<Out, In> {
    /// Fails unless the other end has the same key and protocol.
    pub async fn open(
        mut stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        key: &str,
        is_initiator: bool,
    ) -> io::Result<Self> {
        let cipher = timeout(SILENCE, shake_hands(&mut stream, key, is_initiator)).await??;
        let ((outbox, outgoing), (incoming, inbox)) = (unbounded_channel(), unbounded_channel());
        tokio::spawn(async move {
            let (reader, writer) = tokio::io::split(stream);
            let ended = tokio::select! {
                ended = read_packets(Frames::new(reader, &cipher), &incoming) => ended,
                ended = write_packets(Frames::new(writer, &cipher), outgoing) => ended,
            };
            ended.unwrap_or_else(|error| drop(incoming.send(Err(error))));
        });
        Ok(Self { outbox: Outbox(outbox, PhantomData), inbox })
    }

    /// An error means that the link is lost.
    pub async fn next(&mut self) -> Result<Inbound<In>, Problem> {
        let next = self.inbox.recv().await.unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()));
        next.map_err(|error| {
            ProblemKind::Passing.because(match error.kind() {
                io::ErrorKind::TimedOut => format!("It has not answered for {SILENCE:?}."),
                io::ErrorKind::InvalidData => format!("What it sent is damaged ({error})."),
                _ => "The connection to it was lost.".into(),
            })
        })
    }
}

fn damaged(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut frame).await?;
    Ok(frame)
}

/// Appends the frame that `seal` writes, which is at most `most` long, after its length.
fn append_frame(
    out: &mut Vec<u8>,
    most: usize,
    seal: impl FnOnce(&mut [u8]) -> Result<usize, snow::Error>,
) -> io::Result<()> {
    let start = out.len() + 2;
    out.resize(start + most, 0);
    let length = seal(&mut out[start..]).map_err(io::Error::other)?;
    out.truncate(start + length);
    out[start - 2..start].copy_from_slice(&(length as u16).to_be_bytes());
    Ok(())
}

async fn shake_hands(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    key: &str,
    is_initiator: bool,
) -> io::Result<Cipher> {
    let secret = blake3::derive_key("Perch peer link", key.as_bytes());
    let build = || {
        let builder = snow::Builder::new(PATTERN.parse()?).psk(0, &secret)?;
        let builder = builder.prologue(PROTOCOL.as_bytes())?;
        if is_initiator { builder.build_initiator() } else { builder.build_responder() }
    };
    let mut noise = build().map_err(io::Error::other)?;
    while !noise.is_handshake_finished() {
        if noise.is_my_turn() {
            let mut out = Vec::new();
            append_frame(&mut out, FRAME_BYTES, |frame| noise.write_message(&[], frame))?;
            stream.write_all(&out).await?;
            stream.flush().await?;
        } else {
            noise.read_message(&read_frame(stream).await?, &mut []).map_err(damaged)?;
        }
    }
    noise.into_stateless_transport_mode().map_err(io::Error::other)
}

/// One direction of the connection.
struct Frames<'a, S> {
    stream: S,
    cipher: &'a Cipher,
    nonce: u64,
}

impl<'a, S> Frames<'a, S> {
    fn new(stream: S, cipher: &'a Cipher) -> Self {
        Self { stream, cipher, nonce: 0 }
    }

    fn seal(&mut self, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        self.nonce += 1;
        let seal = |frame: &mut _| self.cipher.write_message(self.nonce, plain, frame);
        append_frame(out, plain.len() + TAG_BYTES, seal)
    }
}

impl<S: AsyncRead + Unpin> Frames<'_, S> {
    async fn read(&mut self) -> io::Result<Vec<u8>> {
        let frame = timeout(SILENCE, read_frame(&mut self.stream)).await??;
        let mut plain = vec![0; frame.len().saturating_sub(TAG_BYTES)];
        self.nonce += 1;
        self.cipher.read_message(self.nonce, &frame, &mut plain).map_err(damaged)?;
        Ok(plain)
    }
}

async fn read_packets<In: DeserializeOwned>(
    mut frames: Frames<'_, impl AsyncRead + Unpin>,
    incoming: &UnboundedSender<io::Result<Inbound<In>>>,
) -> io::Result<()> {
    loop {
        let [kind, length @ ..] = <[u8; 5]>::try_from(&*frames.read().await?).map_err(damaged)?;
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_PACKET_BYTES {
            return Err(damaged("a packet is too long"));
        }
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            bytes.extend(frames.read().await?);
        }
        drop(incoming.send(Ok(match kind {
            _ if kind == Kind::Heartbeat as u8 => continue,
            _ if kind == Kind::Activations as u8 => Inbound::Activations(bytes),
            _ => Inbound::Message(serde_json::from_slice(&bytes).map_err(damaged)?),
        })));
    }
}

async fn write_packets(
    mut frames: Frames<'_, impl AsyncWrite + Unpin>,
    mut outgoing: UnboundedReceiver<Outgoing>,
) -> io::Result<()> {
    let mut out = Vec::new();
    loop {
        let next = timeout(HEARTBEAT, outgoing.recv()).await.map(Option::flatten);
        let Some((kind, bytes)) = next.unwrap_or(Some((Kind::Heartbeat, Vec::new()))) else {
            return frames.stream.write_all(&out).await.and(frames.stream.shutdown().await);
        };
        frames
            .seal(&[&[kind as u8], &(bytes.len() as u32).to_be_bytes()[..]].concat(), &mut out)?;
        for plain in bytes.chunks(FRAME_BYTES) {
            frames.seal(plain, &mut out)?;
            if out.len() >= FRAME_BYTES {
                frames.stream.write_all(&std::mem::take(&mut out)).await?;
            }
        }
        // The packets of one step go out in one write.
        if outgoing.is_empty() {
            frames.stream.write_all(&std::mem::take(&mut out)).await?;
            frames.stream.flush().await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::io::{DuplexStream, duplex};

    use super::*;

    type Texts = Link<String, String>;

    async fn pair(
        streams: (DuplexStream, DuplexStream),
        keys: [&str; 2],
    ) -> [io::Result<Texts>; 2] {
        tokio::join!(Link::open(streams.0, keys[0], true), Link::open(streams.1, keys[1], false))
            .into()
    }

    fn paused(test: impl Future<Output = ()>) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(test);
    }

    #[test]
    fn another_key_opens_no_link() {
        paused(async {
            assert!(pair(duplex(999), ["one", "other"]).await.iter().all(Result::is_err));
        });
    }

    #[test]
    fn an_idle_link_lives_and_a_silent_one_is_lost() {
        paused(async {
            let [mut near, _far] = pair(duplex(999), ["key"; 2]).await.map(Result::unwrap);
            assert!(timeout(10 * SILENCE, near.next()).await.is_err());

            let (one, mut other) = duplex(999);
            let (near, _) =
                tokio::join!(Texts::open(one, "key", true), shake_hands(&mut other, "key", false));
            assert!(near.unwrap().next().await.unwrap_err().message.contains("not answered"));
        });
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]

        #[test]
        fn packets_arrive_whole_and_in_order_before_the_link_closes(
            lengths in prop::collection::vec(
                prop_oneof![0..99usize, FRAME_BYTES - 1..FRAME_BYTES + 2, 0..3 * FRAME_BYTES],
                1..4,
            )
        ) {
            paused(async {
                let [near, mut far] = pair(duplex(4096), ["key"; 2]).await.map(Result::unwrap);
                let bytes = |length: usize| (0..length).map(|at| (at % 251) as u8).collect::<Vec<_>>();
                for &length in &lengths {
                    near.outbox.send(&length.to_string());
                    near.outbox.send_activations(bytes(length));
                }
                drop(near);
                for length in lengths {
                    assert!(matches!(far.next().await, Ok(Inbound::Message(own)) if own == length.to_string()));
                    assert!(matches!(far.next().await, Ok(Inbound::Activations(own)) if own == bytes(length)));
                }
                assert!(far.next().await.is_err());
            });
        }
    }
}
