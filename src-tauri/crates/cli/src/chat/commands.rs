//! What a line of input means: a message, or a command such as `/clear`.

pub const NAMES: [&str; 5] = ["/bye", "/clear", "/file", "/help", "/image"];
/// Opens and closes a message of several lines.
pub const FENCE: &str = r#"""""#;
pub const HELP: &str = r#"/image FILE...  Add images to the next message; you can drag them here
/file FILE...   The same for documents, recordings and videos
/clear          Start a new conversation
/help           Show this list
/bye            Leave; so does Ctrl-D

Ctrl-C stops a reply. Up and Down recall earlier lines, Ctrl-R searches them, and Tab completes.
For a message of several lines, paste it, or begin and end it with """.
A line that begins with a space is always a message, and is not kept in the history."#;

#[derive(Debug, PartialEq)]
pub enum Line<'a> {
    Blank,
    Message(&'a str),
    /// With the paths as they were typed.
    Image(&'a str),
    File(&'a str),
    Clear,
    Help,
    Bye,
    /// It has the form of a command, and is likely a mistyped one.
    Unknown(&'a str),
}

impl<'a> Line<'a> {
    pub fn parse(line: &'a str) -> Self {
        let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        // A message may well begin with a path, such as /etc/hosts.
        let is_word = |name: &str| name.chars().all(|letter| letter.is_ascii_alphabetic());
        match (word, rest.trim()) {
            _ if line.trim().is_empty() => Self::Blank,
            ("/image", paths) => Self::Image(paths),
            ("/file", paths) => Self::File(paths),
            ("/clear", "") => Self::Clear,
            ("/help" | "/?", "") => Self::Help,
            ("/bye" | "/exit" | "/quit", "") => Self::Bye,
            _ if word.strip_prefix('/').is_some_and(is_word) => Self::Unknown(line.trim_end()),
            _ => Self::Message(unfenced(line).unwrap_or(line)),
        }
    }
}

/// What is between an opening and a closing fence.
fn unfenced(text: &str) -> Option<&str> {
    Some(text.strip_prefix(FENCE)?.trim_end().strip_suffix(FENCE)?.trim_matches('\n'))
}

/// Whether Enter should start another line of the same message.
pub fn has_open_fence(text: &str) -> bool {
    text.strip_prefix(FENCE).is_some_and(|rest| !rest.contains(FENCE))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn commands_are_told_from_messages() {
        for (typed, meant) in [
            ("/bye ", Line::Bye),
            ("/image  a b.png ", Line::Image("a b.png")),
            ("/images a.png", Line::Unknown("/images a.png")),
            ("/clear it all", Line::Unknown("/clear it all")),
            ("/etc/hosts is what?", Line::Message("/etc/hosts is what?")),
            (" /bye", Line::Message(" /bye")),
            (" \t", Line::Blank),
        ] {
            assert_eq!(Line::parse(typed), meant);
        }
    }

    proptest! {
        #[test]
        fn fenced_text_is_a_message_once_it_is_closed(text in "(/bye|[a-z é])([a-z/ \n]{0,9}[a-z])?") {
            let (open, closed) = (format!("{FENCE}{text}"), format!("{FENCE}\n{text}\n{FENCE}"));
            prop_assert!(has_open_fence(&open) && !has_open_fence(&closed));
            prop_assert_eq!(Line::parse(&closed), Line::Message(&text));
        }
    }
}
