//! A recipe as a command to paste into sh, bash or zsh.

use crate::Recipe;

impl Recipe {
    /// The variables last for this one command, and stay out of `env`'s arguments.
    pub fn to_shell(&self) -> String {
        let mut lines: Vec<_> =
            self.set.iter().map(|(name, value)| format!("{name}={}", quote(value))).collect();
        if !self.unset.is_empty() {
            lines.push(format!("env -u {}", self.unset.join(" -u ")));
        }
        let mut command = self.program.to_owned();
        for arg in &self.args {
            command += if arg.starts_with('-') { " \\\n  " } else { " " };
            command += &quote(arg);
        }
        lines.push(command);
        lines.join(" \\\n")
    }
}

/// One word. A control character is spelled out, so that printing it cannot steer the terminal.
pub fn quote(text: &str) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_./:,@".contains(letter);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.into();
    }
    let mut word = String::from("'");
    for letter in text.chars() {
        match letter {
            '\'' => word += r"'\''",
            // Command substitution would drop a newline.
            _ if letter.is_control() && letter != '\n' => {
                let octal: String =
                    letter.to_string().bytes().map(|byte| format!(r"\{byte:03o}")).collect();
                word += &format!(r#"'"$(printf '{octal}')"'"#);
            }
            _ => word.push(letter),
        }
    }
    word + "'"
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn a_shell_reads_back_what_was_written(text in r#"[\x02-\x7e'"$`\\ \n\u{9b}é]{0,16}"#) {
            let script = r#"printf '%s|%s|%s' "$KEPT" "$GONE" "$1""#;
            let recipe = Recipe {
                program: "sh",
                set: vec![("KEPT", text.clone())],
                unset: &["GONE"],
                args: vec!["-c".into(), script.into(), "sh".into(), text.clone()],
            };
            let command = recipe.to_shell();
            prop_assert!(!command.contains(|letter: char| letter.is_control() && letter != '\n'));
            let output = Command::new("sh").args(["-c", &command]).env("GONE", "x").output().unwrap();
            prop_assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("{text}||{text}"));
        }
    }
}
