//! Roles and content, as Chat Completions and Responses both write them.

use perch_pool::{Part, Result, Role};
use serde_json::Value;

use crate::fields::Fields;
use crate::images::ImageReader;

pub(crate) fn role(fields: &Fields) -> Result<Role> {
    match fields.require("role")? {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" => Ok(Role::Tool),
        _ => Err(fields.invalid("role", "must be system, developer, user, assistant or tool")),
    }
}

pub(crate) fn content(fields: &Fields, name: &str, images: &ImageReader) -> Result<Vec<Part>> {
    match fields.raw(name) {
        Value::String(text) => Ok(vec![Part::Text(text.clone())]),
        Value::Array(_) => {
            fields.children(name)?.iter().map(|fields| part(fields, images)).collect()
        }
        _ => Err(fields.invalid(name, "must be a string or a list of parts")),
    }
}

fn part(fields: &Fields, images: &ImageReader) -> Result<Part> {
    match fields.require("type")? {
        "text" | "input_text" | "output_text" => Ok(Part::Text(fields.require("text")?)),
        "refusal" => Ok(Part::Text(fields.require("refusal")?)),
        "input_image" if fields.raw("image_url").is_null() && fields.raw("file_id").is_string() => {
            images.unreadable("images by their file id", fields)
        }
        "image_url" | "input_image" => {
            let source = fields.raw("image_url");
            let url = source.as_str().or(source["url"].as_str());
            images.read(
                url.ok_or_else(|| {
                    fields.invalid("image_url", "must be a URL, or an object with a `url`")
                })?,
                fields,
            )
        }
        "file" | "input_file" => images.unreadable("PDFs and other files", fields),
        "input_audio" | "audio_url" => images.unreadable("sound", fields),
        "video_url" | "input_video" => images.unreadable("video", fields),
        _ => images.unknown(fields, "text and images"),
    }
}
