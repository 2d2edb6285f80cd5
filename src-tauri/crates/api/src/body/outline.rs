//! What must be known of a JSON body before there is memory to parse it in: how many values it has,
//! which model it names, and how long its strings are. A parser would buffer each string whole; this
//! keeps a kilobyte.

use memchr::memchr2;
use perch_pool::{MAX_IMAGE_BYTES, MAX_TEXT_BYTES};

/// Longer than any model's name.
const MAX_STRING_BYTES: usize = 1024;
/// The keys under which the protocols put an image's base64.
const IMAGE_KEYS: [&[u8]; 3] = [b"url", b"image_url", b"data"];
/// Those under which they put only other files'.
const FILE_KEYS: [&[u8]; 2] = [b"file_data", b"video_url"];
/// Ollama's key for a list of them.
const IMAGE_LIST_KEY: &[u8] = b"images";

#[derive(Default)]
pub(super) struct Outline {
    /// About as many as there are, keys included.
    pub values: u64,
    depth: i64,
    is_in_string: bool,
    is_escaped: bool,
    /// The start of the latest string, without its quotes.
    string: Vec<u8>,
    string_bytes: usize,
    /// Of the value that is being read. Empty in a list.
    key: Vec<u8>,
    /// The depth of the list of images that is being read.
    image_list: Option<i64>,
    model: Vec<u8>,
    text_bytes: usize,
    pub longest_image: usize,
}

impl Outline {
    pub fn extend(&mut self, mut bytes: &[u8]) {
        while let Some(&byte) = bytes.first() {
            let read =
                if self.is_in_string { self.read_string(bytes) } else { self.read_syntax(byte) };
            bytes = &bytes[read..];
        }
    }

    /// Empty if it names none.
    pub fn model(&self) -> Result<String, &'static str> {
        if self.depth != 0 || self.is_in_string {
            return Err("its brackets or quotes do not match");
        }
        let name = String::from_utf8_lossy(&self.model);
        Ok(serde_json::from_str(&format!("\"{name}\"")).unwrap_or_else(|_| name.into_owned()))
    }

    /// Whether its text or an image is over the limit, unless that is in a field which is ignored.
    pub fn looks_oversized(&self) -> bool {
        self.text_bytes > MAX_TEXT_BYTES || self.longest_image / 4 * 3 > MAX_IMAGE_BYTES
    }

    /// Both give the number of bytes that they read.
    fn read_syntax(&mut self, byte: u8) -> usize {
        self.values += u64::from(matches!(byte, b',' | b':' | b'[' | b'{'));
        match byte {
            b'{' | b'[' => {
                self.depth += 1;
                if byte == b'[' && self.key == IMAGE_LIST_KEY {
                    self.image_list = Some(self.depth);
                }
            }
            b'}' | b']' => {
                self.image_list.take_if(|depth| *depth == self.depth);
                self.depth -= 1;
            }
            b':' => self.key.clone_from(&self.string),
            b',' => self.key.clear(),
            b'"' => {
                (self.is_in_string, self.string_bytes) = (true, 0);
                self.string.clear();
            }
            _ => {}
        }
        1
    }

    fn read_string(&mut self, bytes: &[u8]) -> usize {
        let length = match (std::mem::take(&mut self.is_escaped), bytes[0]) {
            (true, _) => 1,
            (false, b'\\') => {
                self.is_escaped = true;
                1
            }
            (false, b'"') => {
                self.end_string();
                return 1;
            }
            (false, _) => memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len()),
        };
        self.string.extend(&bytes[..length.min(MAX_STRING_BYTES - self.string.len())]);
        self.string_bytes += length;
        // A tool call's arguments are parsed in their turn. An escape may spell a comma, or that key.
        if self.key == b"arguments" || self.key.contains(&b'\\') {
            let starts_value = |byte: &&u8| matches!(byte, b',' | b':' | b'[' | b'{' | b'\\');
            self.values += bytes[..length].iter().filter(starts_value).count() as u64;
        }
        length
    }

    fn end_string(&mut self) {
        self.is_in_string = false;
        match &self.key[..] {
            b"model" if self.depth == 1 => self.model.clone_from(&self.string),
            key if IMAGE_KEYS.contains(&key) || self.image_list == Some(self.depth) => {
                self.longest_image = self.longest_image.max(self.string_bytes)
            }
            key if FILE_KEYS.contains(&key) => {}
            _ => self.text_bytes += self.string_bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn long_text_is_oversized_and_an_image_of_that_length_is_not() {
        for (key, is_oversized) in [("content", true), ("stop", true), ("url", false)] {
            let mut outline = Outline::default();
            outline
                .extend(format!(r#"{{"{key}": "{}"}}"#, "a".repeat(MAX_TEXT_BYTES + 1)).as_bytes());
            assert_eq!(outline.looks_oversized(), is_oversized, "{key}");
        }
    }

    proptest! {
        #[test]
        fn each_string_in_a_list_of_images_is_an_image_and_none_after_it(
            images in prop::collection::vec("[a-z]{0,40}", 0..4),
            text in "[a-z]{50}",
        ) {
            let outline = |images: &[String]| {
                let mut outline = Outline::default();
                outline.extend(json!({"images": images, "stop": [text, text]}).to_string().as_bytes());
                outline
            };
            prop_assert_eq!(outline(&images).longest_image, images.iter().map(String::len).max().unwrap_or(0));
            prop_assert_eq!(outline(&images).text_bytes, outline(&[]).text_bytes);
        }

        #[test]
        fn it_finds_the_model_in_any_chunks_and_sees_a_body_that_is_cut_short(
            (model, text) in (r#"[a-z"\\é/]{0,9}"#, r#"(model|["\\:,\[\]{} ])*"#),
            (chunk, cut) in (1..9usize, any::<prop::sample::Index>()),
        ) {
            let body = json!({"a": {"model": text}, "b": "model", "model": model, "c": [text, {"model": "x"}]}).to_string();
            let outline = |bytes: &[u8]| {
                let mut outline = Outline::default();
                bytes.chunks(chunk).for_each(|piece| outline.extend(piece));
                outline
            };
            let whole = outline(body.as_bytes());
            prop_assert_eq!((whole.model(), whole.values), (Ok(model), 14));
            prop_assert!(outline(&body.as_bytes()[..=cut.index(body.len() - 1)]).model().is_err());
        }
    }
}
