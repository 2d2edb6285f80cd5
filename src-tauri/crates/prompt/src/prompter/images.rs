//! Puts the tokens for images into a prompt.

use super::{Prompt, PromptImage, PromptOptions, Prompter, too_long};
use crate::video::STILL_SIDE;
use crate::{Error, Frames, ImageFile, Piece, Result};

impl Prompter {
    fn image_token(&self, spelling: &str) -> Result<u32> {
        self.vocabulary.id(spelling).ok_or_else(|| {
            Error::VisionUnavailable(format!(
                "The model's tokenizer lacks {spelling}, which its images need."
            ))
        })
    }

    /// Adds the text that some processors put on both sides of each image.
    pub(super) fn with_margins(&self, text: String) -> String {
        let processor = self.processor.as_ref().filter(|processor| !processor.margin().is_empty());
        match processor.and_then(|processor| {
            Some((processor.margin(), self.vocabulary.added_spelling(processor.placeholder())?))
        }) {
            Some((margin, placeholder)) => {
                text.replace(&placeholder, &[margin, &placeholder, margin].concat())
            }
            None => text,
        }
    }

    /// Replaces each of the template's placeholders with its image's tokens.
    pub(super) fn place_images(
        &self,
        tokens: Vec<u32>,
        files: Vec<&ImageFile>,
        options: PromptOptions,
    ) -> Result<Prompt> {
        if files.is_empty() {
            return Ok(Prompt { tokens, ..Prompt::default() });
        }
        let processor = self
            .processor
            .as_ref()
            .ok_or_else(|| Error::VisionUnavailable("This model cannot see images.".into()))?;
        let placeholder = processor.placeholder();
        let places = tokens.iter().filter(|&&token| token == placeholder).count();
        if places != files.len() {
            return Err(Error::InvalidRequest(format!(
                "The conversation has {} images, but the model's chat template made room for {places}. Put images in user messages.",
                files.len()
            )));
        }

        let mut prompt = Prompt::default();
        let mut files = files.into_iter();
        for between in tokens.split(|&token| token == placeholder) {
            prompt.tokens.extend(between);
            let Some(file) = files.next() else { break };
            let mut slot_token = processor.slot_token();
            let (layout, frame_position) = match (file.frames, processor.video_form()) {
                (Some(Frames::Group { index, is_last, seconds }), Some(form)) => {
                    slot_token = form.token;
                    form.layout(file.size(), (index, is_last, seconds))
                }
                (frames, _) => {
                    let sides = options.max_image_side.into_iter();
                    let side = sides.chain(frames.map(|_| STILL_SIDE)).min();
                    (processor.layout(file.size(), side), None)
                }
            };
            // Groups that count from one position stand within one pair of the template's markers.
            if let Some(previous) = prompt.images.last()
                && previous.frame_position.is_some_and(|own| own.advance == 0)
            {
                prompt.tokens.truncate(previous.slots[0].0.end);
            }
            let mut slots = Vec::new();
            for piece in &layout.pieces {
                let start = prompt.tokens.len();
                match piece {
                    Piece::Text(text) => prompt.tokens.extend(self.vocabulary.encode(text)?),
                    Piece::Token(token) => prompt.tokens.push(*token),
                    Piece::Slots(grid) | Piece::Rows(grid, _) => {
                        let end = start + grid.area() as usize;
                        if end >= options.context_window {
                            return Err(too_long(end, options.context_window));
                        }
                        let separator = if let Piece::Rows(_, spelling) = piece {
                            Some(self.image_token(spelling)?)
                        } else {
                            None
                        };
                        for row in 0..grid.height {
                            prompt.tokens.extend(separator.filter(|_| row > 0));
                            prompt
                                .tokens
                                .extend(std::iter::repeat_n(slot_token, grid.width as usize));
                        }
                        slots.push((start..prompt.tokens.len(), *grid));
                    }
                }
            }
            prompt.images.push(PromptImage { file: file.clone(), layout, slots, frame_position });
        }
        Ok(prompt)
    }
}
