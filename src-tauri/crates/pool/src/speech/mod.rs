//! Transcription. Each window of a recording is a request of its own to the guard and the engine,
//! so a long recording keeps nothing from a chat for long.

mod transcript;

use std::sync::Arc;

use perch_catalog::Model;
use perch_engine::SpeechJob;
use perch_ledger::MIB;
use perch_media::Spectrogram;
use perch_models::{Costs, SpeechCosts};
use perch_prompt::WINDOW_FRAMES;
use perch_residency::Component;
use perch_settings::check_range;

pub use transcript::{Segment, Transcript};

use crate::files::FileReading;
use crate::guard::Purpose;
use crate::{
    AttachedFile, Code, Failure, FileFormat, Kind, Language, Pool, Result, SpeechOptions, Ticket,
    blocking, checks,
};

/// OpenAI's name, which many clients cannot change. It stands for [`Pool::speech_model`].
const ANY_MODEL: &str = "whisper-1";
const MAX_PROMPT_BYTES: usize = 4096;
/// Most of it is an MP4's table of packets.
const READER_HEAP: u64 = 16 * MIB;
const SYSTEM_DECODER_BYTES: u64 = 16 * MIB;

#[derive(Debug, Clone)]
pub struct TranscribeRequest {
    /// Empty for whichever speech model there is.
    pub model: String,
    pub file: AttachedFile,
    /// A recording of more than one window has timestamps whatever these say.
    pub options: SpeechOptions,
}

/// Is told the share that is done, and the segments that are new.
type Progress<'a> = &'a (dyn Fn(f32, &[Segment]) + Sync);

fn check_options(model: &Model, costs: &SpeechCosts, options: &SpeechOptions) -> Result<()> {
    check_range("temperature", Some(options.temperature), 0.0..=2.0)?;
    let known = costs.special_tokens().languages.len().max(1);
    let problem = match options.language {
        _ if options.prompt.len() > MAX_PROMPT_BYTES => {
            format!("`prompt` may be at most {MAX_PROMPT_BYTES} bytes long.")
        }
        Some(language) if language.0 as usize >= known => {
            format!(
                "{} does not know {}. Use a multilingual model, or a later one.",
                model.id,
                language.name()
            )
        }
        _ if options.translates && known == 1 => {
            format!("{} knows English alone, so it cannot translate.", model.id)
        }
        _ => return Ok(()),
    };
    Err(Code::InvalidRequest.because(problem))
}

impl Pool {
    /// The one that transcribes for chats: one that is loaded, or else the largest that fits.
    fn speech_model(&self) -> Option<Arc<Model>> {
        let is_usable = |model: &&Arc<Model>| {
            model.detected_kind == Kind::Speech
                && model.problem(&self.settings().model(&model.key)).is_none()
        };
        let rank = |model: &&Arc<Model>| {
            let parts = self.guard.parts(model, &self.settings().model(&model.key)).list();
            let state = &self.guard.core().state;
            let fits = !matches!(
                state.forecast(&model.key, &parts),
                perch_residency::Forecast::TooLarge(_)
            );
            (state.is_on(&model.key), fits, model.size_bytes)
        };
        self.catalog().models().values().filter(is_usable).max_by_key(rank).cloned()
    }

    /// `code` is that of the failure if no name is given, and there is none.
    async fn find_speech_model(&self, name: &str, code: Code) -> Result<Arc<Model>> {
        if !name.is_empty() && (name != ANY_MODEL || self.look_up(name).is_some()) {
            return self.find(name).await;
        }
        let mut model = self.speech_model();
        if model.is_none() {
            self.rescan().await?;
            model = self.speech_model();
        }
        let model = model.ok_or_else(|| {
            let repo = self.speech_starter().repo;
            code.because(format!(
                "There is no speech model to transcribe with. Download one, such as {repo}."
            ))
        })?;
        self.find(&model.id).await
    }

    /// Dropping the future cancels it.
    pub async fn transcribe(
        &self,
        ticket: &Ticket,
        request: &TranscribeRequest,
        progress: Progress<'_>,
    ) -> Result<Transcript> {
        let model = self.find_speech_model(&request.model, Code::ModelNotFound).await?;
        let mut reading = FileReading::new(self, ticket, &request.file);
        let transcript = reading.transcript(&model, request.options.clone(), progress).await;
        transcript.inspect_err(|failure| self.alert_if_load_failed(failure))
    }

    /// The text that stands for a file's sound in a chat. See [`crate::FileOptions::transcript`].
    pub async fn transcribe_for_chat(
        &self,
        file: &AttachedFile,
        progress: Progress<'_>,
    ) -> Result<String> {
        FileReading::new(self, &Ticket::default(), file).transcribe_for_chat(progress).await
    }

    async fn transcribe_windows(
        &self,
        (ticket, model): (&Ticket, &Arc<Model>),
        (spectrogram, window_bytes): (Spectrogram, u64),
        mut options: SpeechOptions,
        progress: Progress<'_>,
    ) -> Result<Transcript> {
        let (total, spectrogram) = (spectrogram.frames(), Arc::new(spectrogram));
        options.has_timestamps |= total > WINDOW_FRAMES;
        let (mut segments, mut seek) = (Vec::new(), 0);
        while seek < total {
            let (frames, source) = (WINDOW_FRAMES.min(total - seek), spectrogram.clone());
            let Some(window) = blocking(move || source.window(seek)).await?? else {
                seek += frames;
                continue;
            };
            let parts = self.parts(model, &self.settings().model(&model.key)).await?;
            let mut hold = self.guard.ask(ticket, parts, Purpose::Transcribe(window_bytes)).await?;
            let tokenizer = hold.speech_tokenizer()?;
            let job = SpeechJob {
                weights: hold.weights(Component::Text).ok_or(perch_engine::Error::Stopped)?,
                tokenizer: tokenizer.clone(),
                spectrogram: window,
                options: options.clone(),
                seed: fastrand::u64(..),
                reservation: hold.reservation.split_off(u64::MAX),
            };
            let written = self.guard.engine.transcribe(job).await?;
            let (new, advance) = transcript::segments_of(&written, &tokenizer, (seek, frames));
            options.language = options.language.or((!new.is_empty()).then_some(written.language));
            seek += advance;
            progress(seek as f32 / total as f32, &new);
            segments.extend(new);
        }
        let language = options.language.unwrap_or(Language::ENGLISH).name().into();
        Ok(Transcript {
            model: model.id.clone(),
            language,
            seconds: spectrogram.seconds(),
            segments,
        })
    }
}

impl FileReading<'_> {
    async fn transcript(
        &mut self,
        model: &Arc<Model>,
        options: SpeechOptions,
        progress: Progress<'_>,
    ) -> Result<Transcript> {
        let (pool, ticket, file) = (self.pool, self.ticket, self.file);
        let settings = pool.settings().model(&model.key);
        let blueprint = checks::runnable(model, &settings)?;
        checks::serves(model, &settings, &[Kind::Speech])?;
        let Costs::Speech(costs) = &blueprint.costs else {
            return Err(Failure::broken_model(&model.id, "It is not a speech model."));
        };
        check_options(model, costs, &options)?;
        if !matches!(file.facts.format, FileFormat::Sound | FileFormat::Video) {
            let format = file.facts.format.described();
            return Err(
                Code::InvalidAttachment.because(format!("The file is {format}, and has no sound."))
            );
        }
        let hashed = model.clone();
        let what = format!("{:?} {options:?}", blocking(move || hashed.cache_key()).await?);
        let is_repeatable = options.temperature == 0.0;
        let compute = async {
            let read =
                pool.run_reader((ticket, file), [READER_HEAP, SYSTEM_DECODER_BYTES], |reader| {
                    reader.spectrogram(costs.mels())
                });
            pool.transcribe_windows(
                (ticket, model),
                (read.await?, costs.window_bytes()),
                options,
                progress,
            )
            .await
        };
        if is_repeatable { self.cached(&what, compute).await } else { compute.await }
    }

    /// A video's has times, so that the model can tell which frames the words go with.
    pub(crate) async fn transcribe_for_chat(&mut self, progress: Progress<'_>) -> Result<String> {
        let model = self.pool.find_speech_model("", Code::InvalidAttachment).await?;
        let has_timestamps = self.file.facts.format == FileFormat::Video;
        let options = SpeechOptions { has_timestamps, ..SpeechOptions::default() };
        let transcript = self.transcript(&model, options, progress).await?;
        Ok(if has_timestamps { transcript.timed_text() } else { transcript.text() })
    }
}
