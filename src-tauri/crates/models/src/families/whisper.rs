//! Whisper, with the config of transformers or of OpenAI's own code, which MLX conversions keep.

use perch_checkpoint::{Error, Result, Section};
use perch_prompt::{SpecialTokens, WINDOW_FRAMES};

use crate::layers::{Activation, AttentionSpec};
use crate::speech::{SpeechSpec, StackSpec};

const TEXT_POSITIONS: i32 = 448;

pub(super) fn speech(config: Section) -> Result<SpeechSpec> {
    let size =
        |[key, original]: [&str; 2], default| config.size(key, config.size(original, default)?);
    let width = size(["d_model", "n_audio_state"], 384)?;
    let stack = |name: &str, original: &str| {
        let heads = size([&format!("{name}_attention_heads"), &format!("n_{original}_head")], 6)?;
        Result::Ok(StackSpec {
            depth: size([&format!("{name}_layers"), &format!("n_{original}_layer")], 4)?,
            intermediate: config.size(&format!("{name}_ffn_dim"), 4 * width)?,
            attention: AttentionSpec::new(heads, heads, width / heads)?,
        })
    };
    let positions = [
        size(["max_source_positions", "n_audio_ctx"], 1500)?,
        size(["max_target_positions", "n_text_ctx"], TEXT_POSITIONS)?,
    ];
    let (mels, vocabulary) =
        (size(["num_mel_bins", "n_mels"], 80)?, size(["vocab_size", "n_vocab"], 51_865)?);
    if positions != [WINDOW_FRAMES as i32 / 2, TEXT_POSITIONS] || ![80, 128].contains(&mels) {
        return Err(Error::Unsupported(format!(
            "a Whisper with {mels} mel bins and {positions:?} positions is not supported"
        )));
    }
    Ok(SpeechSpec {
        mels,
        width,
        vocabulary,
        text_positions: TEXT_POSITIONS,
        encoder: stack("encoder", "audio")?,
        decoder: stack("decoder", "text")?,
        activation: Activation::read(config, "activation_function", Activation::Gelu)?,
        special: SpecialTokens::new(vocabulary as u32)?,
    })
}
