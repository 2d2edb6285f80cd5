//! Turns a tool's result into what a model can read.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde_json::Value;

use crate::Output;
use crate::limits::{RESULT_IMAGES, RESULT_TEXT_BYTES, cut, excerpt};

pub fn read(result: &Value) -> Output {
    let blocks = result["content"].as_array().map_or(&[][..], Vec::as_slice);
    let (mut parts, mut images, mut images_left_out) = (Vec::new(), Vec::new(), 0);
    for block in blocks {
        let kind = block["type"].as_str().unwrap_or("unknown");
        let body = if kind == "resource" { &block["resource"] } else { block };
        let field = |key| body[key].as_str();
        let media_type = field("mimeType").unwrap_or(kind);
        let is_image = media_type.starts_with("image") && !media_type.contains("svg");
        match (field("text"), field("data").or(field("blob")).filter(|_| is_image), field("uri")) {
            (Some(text), ..) => parts.push(text.to_owned()),
            (_, Some(_), _) if images.len() == RESULT_IMAGES => images_left_out += 1,
            (_, Some(data), _) => match decode(data) {
                Some(bytes) => images.push(bytes),
                None => parts.push("[An image was left out: it is not valid base64.]".into()),
            },
            (.., Some(uri)) if kind == "resource_link" => parts.push(format!("[Link: {uri}]")),
            _ => parts.push(format!("[Content of type {} was left out.]", excerpt(media_type))),
        }
    }
    let structured = &result["structuredContent"];
    if !structured.is_null() && !repeats_text(structured, blocks) {
        parts.push(structured.to_string());
    }
    let mut text = shorten(&parts.join("\n"));
    if images_left_out > 0 {
        let all = RESULT_IMAGES + images_left_out;
        text += &format!("\n[Only the first {RESULT_IMAGES} of {all} images were kept.]");
    }
    Output { text, images, is_error: result["isError"] == true }
}

pub fn of_error(message: &str) -> Output {
    Output { text: shorten(message), images: Vec::new(), is_error: true }
}

/// Most servers send the same value both ways. The Python SDK wraps it in `{"result": …}`.
fn repeats_text(structured: &Value, blocks: &[Value]) -> bool {
    let is_wrapped =
        structured.as_object().is_some_and(|fields| fields.keys().eq(["result"].iter()));
    let mut texts = blocks.iter().filter_map(|block| block["text"].as_str());
    texts.any(|text| {
        is_wrapped || serde_json::from_str::<Value>(text).is_ok_and(|v| v == *structured)
    })
}

/// Encoders differ in padding and line breaks.
fn decode(data: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD_NO_PAD.decode(data.replace(['=', '\r', '\n'], "")).ok()
}

fn shorten(text: &str) -> String {
    if text.len() <= RESULT_TEXT_BYTES {
        return text.to_owned();
    }
    let (start, all) = (cut(text, RESULT_TEXT_BYTES), text.len().div_ceil(1024));
    format!(
        "{start}\n[The result was cut to its first {} KB, of {all} KB.]",
        RESULT_TEXT_BYTES >> 10
    )
}
