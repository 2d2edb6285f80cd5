//! The image files that the user names, after `--image` or `/image`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use perch_pool::ImageFile;
use reqwest::Url;
use serde_json::{Value, json};

const FLAG: &str = "--image";
const EXTENSIONS: [&str; 11] =
    ["avif", "bmp", "gif", "heic", "heif", "jpeg", "jpg", "png", "tif", "tiff", "webp"];

/// As the content parts of a message.
pub fn read(paths: &[PathBuf]) -> Result<Vec<Value>> {
    let part = |path: &PathBuf| {
        let file = ImageFile::read(path).with_context(|| path.display().to_string())?;
        Ok(json!({"type": "image_url", "image_url": {"url": STANDARD.encode(file.bytes())}}))
    };
    paths.iter().map(part).collect()
}

/// Turns `--image a.png b.png` into `--image a.png --image b.png`. If clap took many values for the
/// flag, it would also take the model or the prompt that follows them.
pub fn repeat_image_flag(arguments: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut arguments = arguments.into_iter().peekable();
    let mut repeated: Vec<OsString> = arguments.by_ref().take(2).collect();
    let is_chat = repeated.get(1).is_some_and(|command| command == "chat");
    while let Some(argument) = arguments.next_if(|argument| is_chat && argument != "--") {
        let (is_flag, has_value) =
            (argument == FLAG, argument.as_encoded_bytes().starts_with(b"--image="));
        repeated.push(argument);
        repeated.extend(arguments.next_if(|_| is_flag));
        while let Some(path) = arguments.next_if(|next| (is_flag || has_value) && is_image(next)) {
            repeated.extend([FLAG.into(), path]);
        }
    }
    repeated.extend(arguments);
    repeated
}

/// "Describe b.png" is a prompt, unless there is such a file.
fn is_image(argument: &OsString) -> bool {
    let (path, text) = (Path::new(argument), argument.to_string_lossy());
    let has_extension =
        |known: &&str| path.extension().is_some_and(|e| e.eq_ignore_ascii_case(known));
    EXTENSIONS.iter().any(has_extension)
        && !text.starts_with('-')
        && (path.exists() || !text.contains(char::is_whitespace))
}

/// A dragged file arrives quoted, escaped with backslashes or as a `file:` URL, depending on the
/// terminal. A pasted path arrives as it is, spaces and all.
pub fn paths_in(typed: &str) -> Result<Vec<PathBuf>> {
    ensure!(!typed.is_empty(), "The command needs a file, as in `/image ~/Desktop/photo.png`");
    let whole = expand(typed);
    let words = shlex::split(typed).unwrap_or_default();
    let split: Vec<PathBuf> = words.iter().map(|word| expand(word)).collect();
    // If nothing is found, the error should name the path that the user had in mind.
    let is_split = split.len() == 1 || split.iter().any(|path| path.is_file());
    Ok(if is_split && !whole.exists() { split } else { vec![whole] })
}

fn expand(word: &str) -> PathBuf {
    let in_home = || Some(std::env::home_dir()?.join(word.strip_prefix("~/")?));
    let of_url = || Url::parse(word).ok().filter(|url| url.scheme() == "file")?.to_file_path().ok();
    in_home().or_else(of_url).unwrap_or_else(|| word.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_image_files_join_the_flag_before_them() {
        for (typed, meant) in [
            ("chat|m|--image|a|b.PNG|Why?|c.png", "chat|m|--image|a|--image|b.PNG|Why?|c.png"),
            ("chat|--image=a.png|b.jpg|m", "chat|--image=a.png|--image|b.jpg|m"),
            ("chat|m|--image|a.png|Describe a.png", "chat|m|--image|a.png|Describe a.png"),
            ("chat|m|--image|a.png|--image=b.png", "chat|m|--image|a.png|--image=b.png"),
            ("chat|m|--|--image|a.png|b.png", "chat|m|--|--image|a.png|b.png"),
            ("launch|codex|--image|a.png|b.png", "launch|codex|--image|a.png|b.png"),
        ] {
            let arguments = ["perch"].into_iter().chain(typed.split('|')).map(OsString::from);
            assert_eq!(repeat_image_flag(arguments)[1..], meant.split('|').collect::<Vec<_>>());
        }
    }

    proptest! {
        #[test]
        fn a_file_is_found_however_the_terminal_writes_it(name in "[a-zé '\"\\\\#&(%\u{202f}]{1,8}") {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join(name + ".png");
            std::fs::write(&path, "").unwrap();
            let plain = path.to_str().unwrap();
            let escape = |letter: char| match letter.is_ascii() && !letter.is_alphanumeric() {
                true => format!("\\{letter}"),
                false => letter.to_string(),
            };
            let escaped: String = plain.chars().map(escape).collect();
            let quoted = shlex::try_quote(plain).unwrap();
            let url = Url::from_file_path(&path).unwrap();
            for typed in [plain, &escaped, &quoted, url.as_str()] {
                prop_assert_eq!(paths_in(typed).unwrap(), [path.as_path()], "{}", typed);
            }
            prop_assert_eq!(paths_in(&format!("{escaped} {quoted}")).unwrap(), [path.as_path(); 2]);
        }
    }
}
