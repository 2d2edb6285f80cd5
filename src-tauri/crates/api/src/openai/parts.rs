//! Roles and content, as Chat Completions and Responses both write them.

use perch_pool::{Code, Part, Result, Role};
use serde_json::Value;

use crate::attachments::{AttachmentReader, FileSource};
use crate::fields::Fields;

pub(crate) fn role(fields: &Fields) -> Result<Role> {
    match fields.require("role")? {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" => Ok(Role::Tool),
        _ => Err(fields.invalid("role", "must be system, developer, user, assistant or tool")),
    }
}

pub(crate) fn content(fields: &Fields, name: &str, images: &AttachmentReader) -> Result<Vec<Part>> {
    match fields.raw(name) {
        Value::String(text) => Ok(vec![Part::Text(text.clone())]),
        Value::Array(_) => {
            fields.children(name)?.iter().map(|fields| part(fields, images)).collect()
        }
        _ => Err(fields.invalid(name, "must be a string or a list of parts")),
    }
}

fn part(fields: &Fields, images: &AttachmentReader) -> Result<Part> {
    match fields.require("type")? {
        "text" | "input_text" | "output_text" => Ok(Part::Text(fields.require("text")?)),
        "refusal" => Ok(Part::Text(fields.require("refusal")?)),
        "input_image" if fields.raw("image_url").is_null() && fields.raw("file_id").is_string() => {
            images.read_file(FileSource::Id(fields.require("file_id")?), "", fields)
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
        kind @ ("file" | "input_file" | "input_audio" | "audio_url" | "video_url"
        | "input_video") => file(fields, kind, images),
        _ => images.unknown(fields, "text, images, files, sound and video"),
    }
}

/// Chat Completions puts a file's fields in an object named after its type, and Responses in the part.
fn file(part: &Fields, kind: &str, reader: &AttachmentReader) -> Result<Part> {
    let nested = if part.raw(kind).is_object() { part.child(kind)? } else { None };
    let fields = nested.as_ref().unwrap_or(part);
    let text = |names: &[&str]| names.iter().find_map(|name| fields.raw(name).as_str());
    let source = text(&["file_data", "data"])
        .map(FileSource::Base64)
        .or(text(&["file_url", "url", "video_url", "audio_url"]).map(FileSource::Url))
        .or(text(&["file_id"]).map(FileSource::Id));
    let needed = match kind {
        "file" | "input_file" => "file_data",
        "input_audio" => "data",
        _ => "url",
    };
    let named_by_format = text(&["format"]).map(|format| format!("recording.{format}"));
    let name = text(&["filename"]).or(named_by_format.as_deref()).unwrap_or_default();
    match source {
        Some(source) => reader.read_file(source, name, fields),
        None => {
            reader.omit(Code::InvalidAttachment.because(format!("It has no `{needed}`.")), fields)
        }
    }
}
