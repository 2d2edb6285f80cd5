//! The one path for attached files: each becomes text and images before the prompt is written.

mod caching;
mod document;
mod measure;
mod video;

use std::sync::Arc;

use perch_catalog::Model;
use perch_prompt::ImageProcessor;

pub(crate) use caching::{FileReading, KeyLocks};
pub use measure::{FileContents, FileCost};

use crate::{
    AttachedFile, ChatRequest, Code, Failure, FileFormat, ImageFile, Kind, ModelSettings, Part,
    Pool, Result, Role, blocking, checks, placeholder,
};

const MAX_FILES: usize = 100;

/// The model that a file is read for.
struct Audience {
    model: Arc<Model>,
    /// `None` if it is not treated as a VLM.
    processor: Option<Arc<dyn ImageProcessor>>,
    max_image_side: Option<u32>,
    /// Its own, which sets a video's share.
    context_window: usize,
    /// A file's pictures are not drawn if they take more tokens than this.
    most_tokens: usize,
    /// What it cannot be shown becomes a placeholder, and not an error.
    takes_placeholders: bool,
}

/// What a file has become.
#[derive(Default)]
struct Expansion {
    parts: Vec<Part>,
    /// Why some of it became a placeholder.
    omitted: Option<Failure>,
    notes: Vec<String>,
}

impl Audience {
    /// `what` is a plural.
    fn cannot_see(&self, what: &str) -> Failure {
        let remedy = match self.model.detection.has_tower {
            true => "It is set to be treated as an LLM. Treat it as a VLM",
            false => "Use a vision model",
        };
        Code::VisionUnavailable.because(format!(
            "{} cannot see {what}. {remedy}, or send the text alone with `text_only`.",
            self.model.id
        ))
    }
}

impl Expansion {
    fn write(&mut self, text: &str) {
        match self.parts.last_mut() {
            Some(Part::Text(last)) => *last += text,
            _ => self.parts.push(Part::Text(text.into())),
        }
    }

    /// Tags tell the model where the file begins and ends.
    fn open(&mut self, tag: &str, file: &AttachedFile) {
        match &*file.name {
            "" => self.write(&format!("<{tag}>\n")),
            name => self.write(&format!("<{tag} name=\"{}\">\n", name.replace('"', "'"))),
        }
    }

    fn close(&mut self, tag: &str) {
        let has_ended = matches!(self.parts.last(), Some(Part::Text(last)) if last.ends_with('\n'));
        self.write(&format!("{}</{tag}>\n", if has_ended { "" } else { "\n" }));
    }

    /// An error, unless the audience takes placeholders.
    fn omit(&mut self, audience: &Audience, failure: Failure) -> Result<()> {
        if !audience.takes_placeholders {
            return Err(failure);
        }
        self.omitted = Some(failure);
        Ok(())
    }
}

impl FileReading<'_> {
    async fn expand(&mut self, audience: &Audience) -> Result<Expansion> {
        let (file, mut expansion) = (self.file, Expansion::default());
        if file.options.pages.is_some() && !file.facts.format.is_document() {
            let format = file.facts.format.described();
            return Err(
                Code::InvalidAttachment.because(format!("It is {format}, and has no `pages`."))
            );
        }
        match file.facts.format {
            FileFormat::Image => {
                self.keep(file.facts.size).await?;
                let file = file.clone();
                expansion
                    .parts
                    .push(Part::Image(blocking(move || ImageFile::read(file.path())).await??));
            }
            FileFormat::Sound => self.add_recording(&mut expansion).await?,
            FileFormat::Video => self.add_video(audience, &mut expansion).await?,
            _ => self.add_document(audience, &mut expansion).await?,
        }
        Ok(expansion)
    }
}

impl Pool {
    async fn audience(&self, name: &str, own: &ModelSettings) -> Result<Audience> {
        let model = self.find_or_default(name).await?;
        let settings = self.settings().model(&model.key);
        let blueprint = checks::runnable(&model, &settings)?;
        checks::serves(&model, &settings, &[Kind::Llm, Kind::Vlm])?;
        let options = own.clone().over(&self.merged_settings(&model, name));
        let context_window = options.context_window(blueprint.context_window());
        Ok(Audience {
            processor: blueprint.image_processor().filter(|_| model.kind(&settings) == Kind::Vlm),
            max_image_side: options.max_image_side,
            context_window,
            most_tokens: context_window,
            takes_placeholders: false,
            model,
        })
    }

    /// Replaces each of the request's files with what the model gets of it. `window` replaces the
    /// model's own as the limit on pictures.
    pub(crate) async fn read_files(
        &self,
        request: &mut ChatRequest,
        window: Option<usize>,
    ) -> Result<()> {
        match request.conversation.files().count() {
            0 => return Ok(()),
            1..=MAX_FILES => request.check()?,
            // An agent answers this error by compacting its history.
            _ => {
                return Err(Code::ContextLengthExceeded.because(format!(
                    "The prompt is too long: a request may hold at most {MAX_FILES} files."
                )));
            }
        }
        let mut audience = self.audience(&request.model, &request.options).await?;
        audience.most_tokens = window.unwrap_or(audience.most_tokens);
        let offers_tools = !request.conversation.tools.is_empty();
        for message in &mut request.conversation.messages {
            audience.takes_placeholders = offers_tools || message.role == Role::Tool;
            for part in std::mem::take(&mut message.parts) {
                let Part::File(file) = part else {
                    message.parts.push(part);
                    continue;
                };
                let mut reading = FileReading::new(self, &request.ticket, &file);
                let is_unreadable = |own: &Failure| {
                    matches!(own.code, Code::InvalidAttachment | Code::InvalidImage)
                };
                let expansion = match Box::pin(reading.expand(&audience)).await {
                    Ok(expansion) => expansion,
                    Err(failure) if audience.takes_placeholders && is_unreadable(&failure) => {
                        Expansion {
                            parts: vec![placeholder(&failure.clone().about_file(&file).message)],
                            omitted: Some(failure),
                            notes: Vec::new(),
                        }
                    }
                    Err(failure) if failure.code == Code::ContextLengthExceeded => {
                        return Err(failure);
                    }
                    Err(failure) => return Err(failure.about_file(&file)),
                };
                request.files_read += usize::from(reading.was_read);
                request.omitted.extend(expansion.omitted.map(|own| own.about_file(&file).message));
                request.file_notes.extend(expansion.notes);
                message.parts.extend(expansion.parts);
            }
        }
        Ok(())
    }
}
