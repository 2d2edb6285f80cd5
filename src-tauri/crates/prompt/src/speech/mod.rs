//! Whisper's tokens: its tokenizer, the rules that limit what it writes, and its timestamps.

mod language;
mod rules;
mod segments;

use std::collections::HashMap;
use std::ops::Range;

use perch_checkpoint::{Checkpoint, Error, Result, Section};

pub use language::Language;
pub use rules::SpeechOptions;
pub use segments::{TimedTokens, split_window};

use crate::Vocabulary;

/// Whisper hears 30 seconds at a time, as this many frames of a log-mel spectrogram.
pub const WINDOW_FRAMES: usize = 3000;
pub const FRAMES_PER_SECOND: usize = 100;
const ENGLISH_ONLY_SIZE: u32 = 51_864;
const TIMESTAMPS: u32 = 1501;
/// Whisper writes these only to describe sounds and speakers, as in "[MUSIC]".
const NON_SPEECH: &str = "\" # ( ) * + / : ; < = > @ [ \\ ] ^ _ ` { | } ~ 「 」 『 』 << >> <<< >>> -- \
    --- -( -[ (' (\" (( )) ((( ))) [[ ]] {{ }} ♪♪ ♪♪♪";
const MUSICAL_SIGNS: &str = "♩♪♫♬♭♮♯";

/// The tokens that follow the text tokens. Their ids follow from the size of the vocabulary.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SpecialTokens {
    pub end: u32,
    pub start: u32,
    /// Empty if the model knows English alone.
    pub languages: Range<u32>,
    pub translate: u32,
    pub transcribe: u32,
    /// Opens the text that came before.
    pub previous: u32,
    pub no_speech: u32,
    pub no_timestamps: u32,
    /// For 0 seconds. Each later token is 20 ms more.
    pub first_timestamp: u32,
}

impl SpecialTokens {
    pub fn new(vocabulary: u32) -> Result<Self> {
        if !(ENGLISH_ONLY_SIZE..=ENGLISH_ONLY_SIZE + 2).contains(&vocabulary) {
            return Err(Error::Unsupported(format!(
                "a Whisper with a vocabulary of {vocabulary} tokens is not supported"
            )));
        }
        let is_multilingual = vocabulary > ENGLISH_ONLY_SIZE;
        let (end, first_timestamp) = (50_256 + u32::from(is_multilingual), vocabulary - TIMESTAMPS);
        Ok(Self {
            end,
            start: end + 1,
            languages: end + 2..if is_multilingual { first_timestamp - 6 } else { end + 2 },
            translate: first_timestamp - 6,
            transcribe: first_timestamp - 5,
            previous: first_timestamp - 3,
            no_speech: first_timestamp - 2,
            no_timestamps: first_timestamp - 1,
            first_timestamp,
        })
    }
}

#[derive(Debug)]
pub struct SpeechTokenizer {
    pub special: SpecialTokens,
    /// Text tokens that the model may not write.
    pub suppressed: Vec<u32>,
    /// The bytes of each text token.
    pieces: Vec<Vec<u8>>,
    ids: HashMap<Vec<u8>, u32>,
}

/// See the README beside this file.
fn built_in_pieces(is_multilingual: bool) -> Vec<Vec<u8>> {
    let mut rest: &[u8] = match is_multilingual {
        true => include_bytes!("multilingual.vocabulary"),
        false => include_bytes!("english.vocabulary"),
    };
    let next = || {
        let length = *rest.split_off_first()?;
        Some(rest.split_off(..usize::from(length))?.to_vec())
    };
    std::iter::from_fn(next).collect()
}

impl SpeechTokenizer {
    pub fn open(checkpoint: &Checkpoint, special: SpecialTokens) -> Result<Self> {
        let pieces = if checkpoint.dir.join("tokenizer.json").exists() {
            let vocabulary = Vocabulary::open(&checkpoint.dir)?;
            (0..special.end).map(|id| vocabulary.bytes(id)).collect()
        } else {
            built_in_pieces(!special.languages.is_empty())
        };
        let mut tokenizer = Self::new(special, pieces);
        let generation = checkpoint.sidecar("generation_config.json")?;
        if let Some(listed) = Section(&generation).counts("suppress_tokens").ok().flatten() {
            let listed = listed.into_iter().map(|id| id as u32);
            tokenizer.suppressed = listed.filter(|&id| id < tokenizer.special.end).collect();
        }
        Ok(tokenizer)
    }

    fn new(special: SpecialTokens, pieces: Vec<Vec<u8>>) -> Self {
        let ids = pieces.iter().cloned().zip(0..).collect();
        let mut tokenizer = Self { special, suppressed: Vec::new(), pieces, ids };
        let spellings = |sign: &str| [sign.to_owned(), format!(" {sign}")];
        let whole = NON_SPEECH.split(' ').flat_map(spellings).chain([" -".into(), " '".into()]);
        let whole = whole.filter_map(|sign| tokenizer.ids.get(sign.as_bytes()).copied());
        let musical = MUSICAL_SIGNS.chars().flat_map(|sign| spellings(&sign.to_string()));
        let musical = musical.filter_map(|sign| tokenizer.encode(&sign).first().copied());
        tokenizer.suppressed = whole.chain(musical).collect();
        tokenizer
    }

    /// Byte-pair encoding, word by word. A merge's priority is the id of its result.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        let mut tokens = Vec::new();
        for word in text.as_bytes().chunk_by(|_, next| *next != b' ') {
            let mut bounds = Vec::from_iter(0..=word.len());
            let merged = |own: &[usize]| self.ids.get(&word[own[0]..own[2]]);
            while let Some((_, index)) =
                bounds.windows(3).zip(1..).filter_map(|(own, at)| Some((merged(own)?, at))).min()
            {
                bounds.remove(index);
            }
            tokens.extend(bounds.windows(2).filter_map(|own| self.ids.get(&word[own[0]..own[1]])));
        }
        tokens
    }

    /// Special tokens give no text.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let pieces = tokens.iter().filter_map(|&token| self.pieces.get(token as usize));
        String::from_utf8_lossy(&pieces.flatten().copied().collect::<Vec<_>>()).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::LazyLock;

    use proptest::prelude::*;

    use super::*;

    pub(super) static MULTILINGUAL: LazyLock<SpeechTokenizer> = LazyLock::new(|| {
        SpeechTokenizer::new(SpecialTokens::new(51_865).unwrap(), built_in_pieces(true))
    });

    #[test]
    fn the_special_tokens_are_those_of_the_published_checkpoints() {
        let ids = |size| {
            let own = SpecialTokens::new(size).unwrap();
            (own.start, own.languages.len(), own.transcribe, own.no_timestamps)
        };
        assert_eq!(ids(51_864), (50_257, 0, 50_358, 50_362));
        assert_eq!(ids(51_865), (50_258, 99, 50_359, 50_363));
        assert_eq!(ids(51_866), (50_258, 100, 50_360, 50_364));
        assert_eq!(built_in_pieces(false).len(), 50_256);
        assert_eq!(Language::find("Cantonese"), Some(Language(99)));
    }

    #[test]
    fn without_a_list_the_same_tokens_are_suppressed_as_with_one() {
        // From the `suppress_tokens` of openai/whisper-tiny.
        let suppressed = BTreeSet::from_iter(MULTILINGUAL.suppressed.iter().copied());
        assert_eq!((suppressed.len(), suppressed.iter().sum::<u32>()), (82, 826_094));
    }

    proptest! {
        #[test]
        fn text_comes_back_from_its_tokens(text in "[a-z é東🙂.\n]{0,30}") {
            prop_assert_eq!(MULTILINGUAL.decode(&MULTILINGUAL.encode(&text)), text);
        }
    }
}
