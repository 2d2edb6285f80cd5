//! Placeholders for attachments that the model cannot be shown. An agent cannot take a message
//! back, so in a request that offers tools such an attachment is not an error.

use perch_prompt::{Part, Role};

use super::ChatRequest;
use crate::Pool;

const UNSEEN_IMAGE: &str = "[An image, which this model cannot see]";

/// What the model reads in place of an attachment.
pub fn placeholder(cause: &str) -> Part {
    Part::Text(format!("[An attachment was left out, because it cannot be read: {cause}]"))
}

impl ChatRequest {
    /// For a model that cannot see. A tool's image is replaced even if no tools are on offer,
    /// because the caller could not know what the tool would return.
    pub(super) fn omit_images(&mut self, offers_tools: bool) {
        let messages = self.conversation.messages.iter_mut();
        let parts = messages
            .filter(|own| offers_tools || own.role == Role::Tool)
            .flat_map(|own| &mut own.parts);
        for image in parts.filter(|part| matches!(part, Part::Image(_))) {
            *image = Part::Text(UNSEEN_IMAGE.into());
            self.omitted.push("The model cannot see images.".into());
        }
    }

    /// `damaged` has the index of each such image, in order, with the cause.
    pub(super) fn omit_damaged_images(&mut self, damaged: Vec<(usize, String)>) {
        let parts = self.conversation.messages.iter_mut().flat_map(|message| &mut message.parts);
        let mut images = parts.filter(|part| matches!(part, Part::Image(_))).enumerate();
        for (index, cause) in damaged {
            if let Some((_, image)) = images.find(|(own, _)| *own == index) {
                *image = placeholder(&cause);
                self.omitted.push(cause);
            }
        }
    }
}

impl Pool {
    /// Tells the user what the model was not given of files that it did get.
    pub(super) fn report_notes(&self, notes: &[String]) {
        for note in notes {
            if self.notifier().notices().iter().all(|notice| notice.text != *note) {
                self.notifier().post(note.clone());
            }
        }
    }

    /// One notice stands for each model, however many steps send the same history again.
    pub(super) fn report_omitted(&self, model: &str, causes: &[String]) {
        let Some(cause) = causes.last() else { return };
        // A file's name goes before its cause.
        let cause = cause
            .strip_prefix('"')
            .and_then(|own| own.rsplit_once("\": "))
            .map_or(&**cause, |own| own.1);
        // What follows a colon may quote an address from the request, and notices are logged.
        let cause =
            cause.split_once(": ").map_or(cause.to_owned(), |(start, _)| format!("{start}."));
        let subject = format!("A request to {model} had ");
        let text = match causes.len() {
            1 => format!("{subject}an attachment that the model was not shown. {cause}"),
            count => format!("{subject}{count} attachments that the model was not shown. {cause}"),
        };
        let notifier = self.notifier();
        if notifier.notices().iter().all(|notice| notice.text != text) {
            notifier.dismiss(|notice| notice.text.starts_with(&subject));
            notifier.post(text);
        }
    }
}
