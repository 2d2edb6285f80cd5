//! Transcribes one window of sound, in turns that are short enough not to hold up a chat.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mlx_rs::Array;
use perch_ledger::Reservation;
use perch_models::{ArrayExt, SpeechEncoding, SpeechModel, SpeechState, array_1d, choose_token};
use perch_prompt::{Language, SpeechOptions, SpeechTokenizer};
use tokio::sync::oneshot;

use crate::side_task::SideTask;
use crate::{Error, Result, Stage, Weights};

const TURN: Duration = Duration::from_millis(40);

pub struct SpeechJob {
    pub weights: Weights,
    pub tokenizer: Arc<SpeechTokenizer>,
    /// `[frames, mels]`
    pub spectrogram: Vec<f32>,
    pub options: SpeechOptions,
    pub seed: u64,
    /// Covers [`perch_models::SpeechCosts::window_bytes`].
    pub reservation: Reservation,
}

/// What the model wrote for one window.
#[derive(Debug, Clone)]
pub struct WindowTokens {
    /// Without the end token.
    pub tokens: Vec<u32>,
    pub language: Language,
    pub no_speech_probability: f32,
    /// Of the tokens and the end token together.
    pub logprob: f32,
}

pub(crate) type SpeechReply = oneshot::Sender<Result<WindowTokens>>;

enum Phase {
    New,
    Encoding(SpeechEncoding),
    /// With the next token's logits, and how many more tokens there is room for.
    Decoding(SpeechState, Array, usize),
    Done,
}

pub(crate) struct SpeechTask {
    model: Rc<SpeechModel>,
    phase: Phase,
    written: WindowTokens,
    job: SpeechJob,
    reply: SpeechReply,
}

fn read<T: mlx_rs::ArrayElement + Copy>(array: &Array) -> Result<T> {
    array.eval()?;
    let values = array.to_vec_exact().map_err(|error| Error::Device(error.to_string()))?;
    Ok(values[0])
}

impl SpeechTask {
    pub fn new(model: Rc<SpeechModel>, job: SpeechJob, reply: SpeechReply) -> Self {
        let language = job.options.language.unwrap_or(Language::ENGLISH);
        let written =
            WindowTokens { tokens: Vec::new(), language, no_speech_probability: 0.0, logprob: 0.0 };
        Self { model, phase: Phase::New, written, job, reply }
    }

    /// What the model expects after the start token tells the language, and whether anyone speaks.
    fn start_decoding(&mut self, mut state: SpeechState) -> Result<Phase> {
        let SpeechJob { tokenizer, options, .. } = &self.job;
        let (special, languages) = (&tokenizer.special, &tokenizer.special.languages);
        let logits = self.model.decode(&mut state, &array_1d(&[special.start]))?;
        let no_speech = logits.take(array_1d(&[special.no_speech]))?;
        self.written.no_speech_probability =
            read(&no_speech.subtract(logits.logsumexp(None)?)?.exp()?)?;
        if options.language.is_none() && !languages.is_empty() {
            let scores = logits.narrow(0, languages.start as i32..languages.end as i32)?;
            self.written.language = Language(read(&mlx_rs::ops::indexing::argmax(scores, true)?)?);
        }
        state.rewind();
        let prefix = tokenizer.prefix(options, self.written.language);
        let logits = self.model.decode(&mut state, &array_1d(&prefix))?;
        Ok(Phase::Decoding(state, logits, self.model.costs().context_window() - prefix.len()))
    }

    fn write(&mut self, mut state: SpeechState, logits: &Array, room: usize) -> Result<Phase> {
        let SpeechJob { tokenizer, options, seed, .. } = &self.job;
        let tokens = &mut self.written.tokens;
        let mask = tokenizer.logit_mask(tokens, options.has_timestamps);
        let drawing = (options.temperature, seed.wrapping_add(tokens.len() as u64));
        let [token, logprob] =
            choose_token(logits, (&mask, tokenizer.special.first_timestamp), drawing)?;
        // The next pass is queued before this token is read, so the device never waits for the host.
        let next = self.model.decode(&mut state, &token)?;
        let token: u32 = read(&token)?;
        self.written.logprob += read::<f32>(&logprob)?;
        if self.written.logprob.is_nan() {
            return Err(Error::Device(
                "the model's output is not a number; its weights may be damaged".into(),
            ));
        }
        tokens.extend((token != tokenizer.special.end).then_some(token));
        if token != tokenizer.special.end && room > 1 {
            return Ok(Phase::Decoding(state, next, room - 1));
        }
        perch_models::wait([&next])?;
        Ok(Phase::Done)
    }
}

impl SideTask for SpeechTask {
    const STAGE: Stage = Stage::Transcribe;

    fn is_cancelled(&self) -> bool {
        self.reply.is_closed()
    }

    fn advance(&mut self) -> Result<bool> {
        let started = Instant::now();
        while started.elapsed() < TURN && !matches!(self.phase, Phase::Done) {
            self.phase = match std::mem::replace(&mut self.phase, Phase::Done) {
                Phase::New => {
                    Phase::Encoding(self.model.begin(&self.job.spectrogram, &self.job.reservation)?)
                }
                Phase::Encoding(mut encoding) => match self.model.advance(&mut encoding)? {
                    Some(state) => self.start_decoding(state)?,
                    None => Phase::Encoding(encoding),
                },
                Phase::Decoding(state, logits, room) => self.write(state, &logits, room)?,
                Phase::Done => Phase::Done,
            };
        }
        if let Phase::Decoding(_, logits, _) = &self.phase {
            perch_models::wait([logits])?;
        }
        Ok(matches!(self.phase, Phase::Done))
    }

    fn close(self, outcome: Result<()>) {
        let Self { model, phase, written, job, reply } = self;
        drop((model, phase, job));
        drop(reply.send(outcome.map(|()| written)));
    }
}
