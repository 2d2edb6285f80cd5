//! What must be known of a JSON body before there is memory to parse it in: how many values it has,
//! and which model it names. A parser would buffer each string whole; this keeps a kilobyte.

use memchr::memchr2;

/// Longer than any model's name.
const MAX_STRING_BYTES: usize = 1024;

#[derive(Default)]
pub(super) struct Outline {
    /// About as many as there are, keys included.
    pub values: u64,
    depth: i64,
    is_in_string: bool,
    is_escaped: bool,
    /// The start of the latest string, without its quotes.
    string: Vec<u8>,
    is_after_model_key: bool,
    model: Vec<u8>,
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

    /// Both give the number of bytes that they read.
    fn read_syntax(&mut self, byte: u8) -> usize {
        self.values += u64::from(matches!(byte, b',' | b':' | b'[' | b'{'));
        match byte {
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth -= 1,
            b':' => self.is_after_model_key = self.depth == 1 && self.string == b"model",
            b',' => self.is_after_model_key = false,
            b'"' => {
                self.is_in_string = true;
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
                self.is_in_string = false;
                if self.is_after_model_key && self.depth == 1 {
                    self.model.clone_from(&self.string);
                }
                return 1;
            }
            (false, _) => memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len()),
        };
        self.string.extend(&bytes[..length.min(MAX_STRING_BYTES - self.string.len())]);
        length
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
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
