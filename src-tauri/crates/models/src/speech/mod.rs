//! Whisper: an encoder hears a window of sound, and a decoder writes its text.

mod block;
mod choice;
mod costs;
mod decoder;
mod encoder;

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;
use perch_ledger::Reservation;
use perch_prompt::SpecialTokens;

pub use choice::choose_token;
pub use costs::SpeechCosts;
pub use decoder::SpeechState;

use self::decoder::SpeechDecoder;
use self::encoder::SpeechEncoder;
use crate::layers::{Activation, AttentionSpec};
use crate::pacer::Pacer;
use crate::weights::{Aliases, Manifest};

const EPS: f32 = 1e-5;
/// The names in OpenAI's code, as MLX conversions have them.
const ALIASES: Aliases = &[
    ("layers", "blocks"),
    ("self_attn", "attn"),
    ("self_attn_layer_norm", "attn_ln"),
    ("encoder_attn", "cross_attn"),
    ("encoder_attn_layer_norm", "cross_attn_ln"),
    ("final_layer_norm", "mlp_ln"),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("out_proj", "out"),
    ("fc1", "mlp1"),
    ("fc2", "mlp2"),
    ("layer_norm", "ln_post"),
    ("layer_norm", "ln"),
    ("embed_tokens", "token_embedding"),
];

#[derive(Debug, Clone, Copy)]
pub(crate) struct StackSpec {
    pub depth: i32,
    pub intermediate: i32,
    pub attention: AttentionSpec,
}

#[derive(Debug, Clone)]
pub(crate) struct SpeechSpec {
    pub mels: i32,
    pub width: i32,
    pub vocabulary: i32,
    pub text_positions: i32,
    pub encoder: StackSpec,
    pub decoder: StackSpec,
    pub activation: Activation,
    pub special: SpecialTokens,
}

#[derive(Debug)]
pub struct SpeechModel {
    encoder: SpeechEncoder,
    decoder: SpeechDecoder,
    costs: SpeechCosts,
}

/// A window part of the way through the encoder.
pub struct SpeechEncoding {
    /// `[positions, width]`
    hidden: Array,
    next_block: usize,
    state: SpeechState,
}

impl SpeechModel {
    pub(crate) fn declare(manifest: &Manifest, spec: &SpeechSpec) -> Declared<Self> {
        let root = manifest.root(&["model", ""], "encoder").with_aliases(ALIASES);
        Ok(Self {
            encoder: SpeechEncoder::declare(&root.at("encoder"), spec)?,
            decoder: SpeechDecoder::declare(&root.at("decoder"), spec)?,
            costs: SpeechCosts::new(spec.clone(), manifest.device()),
        })
    }

    pub fn costs(&self) -> &SpeechCosts {
        &self.costs
    }

    /// `spectrogram` is one window, `[frames, mels]`.
    pub fn begin(&self, spectrogram: &[f32], reservation: &Reservation) -> Result<SpeechEncoding> {
        reservation.assert_covers(self.costs.window_bytes());
        let hidden = self.encoder.embed(spectrogram)?;
        crate::wait([&hidden])?;
        Ok(SpeechEncoding { hidden, next_block: 0, state: SpeechState::default() })
    }

    /// Does a few hundredths of a second of work: the encoder's blocks, and then the keys and values
    /// that the decoder's blocks attend to. Returns the decoder's state after the last.
    pub fn advance(&self, encoding: &mut SpeechEncoding) -> Result<Option<SpeechState>> {
        let SpeechEncoding { hidden, next_block, state } = encoding;
        let (mut pacer, mut flops) = (Pacer::new(self.costs.device), 0);
        while flops < self.costs.flops_per_turn() && !self.decoder.is_ready(state) {
            if *next_block < self.encoder.depth() {
                *hidden = self.encoder.block(*next_block, hidden, &self.costs, &mut pacer)?;
                *next_block += 1;
                flops += self.costs.block_flops();
            } else {
                pacer.begin(self.costs.piece_bytes()[0])?;
                pacer.add_results(self.decoder.add_sound(state, hidden)?);
                flops += self.costs.projection_flops();
            }
        }
        crate::wait(state.arrays().chain([&*hidden]))?;
        Ok(self.decoder.is_ready(state).then(|| std::mem::take(state)))
    }

    /// Starts the device on `tokens`, which follow those in the state. Returns the logits after the
    /// last, `[vocabulary]`, in float32.
    pub fn decode(&self, state: &mut SpeechState, tokens: &Array) -> Result<Array> {
        let logits = self.decoder.forward(state, tokens, &self.costs)?;
        crate::work::start([&logits])?;
        Ok(logits)
    }
}
