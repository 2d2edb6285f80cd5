//! An error's message without what could quote the request.
//!
//! Perch's messages put a value from the request in double quotes, and another library's words
//! after a colon. Both are left out unless they are known to be safe, so a new message cannot leak.

use perch_pool::{Code, Failure};

/// These end a lead-in whose cause holds positions, types and sizes, and none of the input.
const SAFE_LEAD_INS: [&str; 5] = [
    "is not valid",
    "not valid JSON",
    "not valid base64",
    "image cannot be decoded",
    "cannot be fetched",
];
/// A subject, as in "Input 3: …", has at most this many words.
const SUBJECT_WORDS: usize = 2;
const WITHHELD: &str = "The cause was sent to the client alone, since it may quote the request.";

pub(super) fn is_from_template(failure: &Failure) -> bool {
    failure.code == Code::InvalidRequest && failure.message.contains("chat template")
}

/// One line. Words of a cause that stand in `template`, the chat template's source, are kept.
pub(super) fn redact(failure: &Failure, template: &str) -> String {
    use Code::*;
    let message = match failure.code {
        InvalidRequest | InvalidImage | InvalidAttachment => {
            let (subject, sentence) = split_subject(&failure.message);
            format!("{subject}{}", redact_sentence(sentence, template))
        }
        // The subject is an attached file's name.
        _ if failure.message.starts_with('"') => without_quotes(&failure.message),
        // A panic's message may hold the string that it was about.
        DeviceError if !failure.message.starts_with("MLX") => redact_sentence(&failure.message, ""),
        _ => failure.message.clone(),
    };
    message.replace(char::is_control, " ")
}

fn split_subject(message: &str) -> (&str, &str) {
    let is_subject = |head: &&str| head.split(' ').count() <= SUBJECT_WORDS && !head.contains('"');
    let subject = message.split_once(": ").map(|(head, _)| head).filter(is_subject);
    message.split_at(subject.map_or(0, |subject| subject.len() + 2))
}

fn redact_sentence(sentence: &str, template: &str) -> String {
    let split = sentence.split_once(": ").filter(|(lead_in, _)| !lead_in.contains('"'));
    let Some((lead_in, cause)) = split else { return without_quotes(sentence) };
    let is_safe = SAFE_LEAD_INS.iter().any(|safe| lead_in.ends_with(safe))
        && !cause.contains('"')
        && !cause.contains("://");
    let phrases: Vec<&str> = cause.split(": ").filter_map(|own| start_in(own, template)).collect();
    match () {
        _ if is_safe => sentence.to_owned(),
        _ if phrases.is_empty() => format!("{lead_in}. {WITHHELD}"),
        _ => format!("{lead_in}: {} …", phrases.join(" … ")),
    }
}

/// The longest start of `phrase`, of two words or more, that the template spells out itself.
fn start_in<'a>(phrase: &'a str, template: &str) -> Option<&'a str> {
    let ends = phrase.match_indices(' ').map(|(end, _)| end).chain([phrase.len()]);
    ends.skip(1).map(|end| &phrase[..end]).take_while(|start| template.contains(start)).last()
}

/// A field's keyword stays, as in "`tools[0].type` is "web_search"". A value may hold quotes
/// itself, so all goes from the first to the last.
fn without_quotes(sentence: &str) -> String {
    let Some((before, rest)) = sentence.split_once('"') else { return sentence.to_owned() };
    let (value, after) = rest.rsplit_once('"').unwrap_or((rest, ""));
    let is_keyword = before.starts_with('`')
        && value.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-./".contains(letter));
    format!("{before}\"{}\"{after}", if is_keyword { value } else { "…" })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TEMPLATE: &str = "{{ raise_exception('Roles must alternate, unlike ' ~ m.content) }}";

    fn redacted(message: &str) -> String {
        redact(&Code::InvalidRequest.because(message), TEMPLATE)
    }

    #[test]
    fn what_was_refused_and_why_stays() {
        for message in [
            "`tools[0].type` is \"web_search\"; Perch calls only functions.",
            "`top_k` is not valid: invalid type: string, expected u32.",
            "messages[0].images[1]: The image is not valid base64: Invalid padding",
        ] {
            assert_eq!(redacted(message), message);
        }
        assert_eq!(
            redacted(
                "The chat template refused: invalid operation: Roles must alternate, unlike my text (in chat:1)"
            ),
            "The chat template refused: Roles must alternate, unlike …"
        );
    }

    proptest! {
        #[test]
        fn no_text_of_the_request_stays(text in "(\"|: | |\n|`|is not valid){0,4} SECRET(\"|: | |\n|SECRET){0,4}") {
            for message in [
                format!("The model's chat template refused the conversation: {text}"),
                format!("Input 3: The text cannot be tokenized: {text}"),
                format!("`stop` is not valid: invalid type: string \"{text}"),
                format!("A tool is named \"{text}\". Use letters."),
                format!("`type` is \"{text}\"; Perch reads text."),
            ] {
                let line = redacted(&message);
                prop_assert!(!line.contains("SECRET") && !line.contains('\n'), "{}", line);
            }
        }
    }
}
