//! Reads text that may end anywhere, and writes what it has read so far as JSON. What is written
//! for a text is always the start of what is written for a longer one.

use super::GEMMA_QUOTE;

const MAX_DEPTH: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Halt {
    NeedsMore,
    Malformed,
}

pub(super) type Step<T = ()> = Result<T, Halt>;

pub(super) struct Cursor<'a> {
    pub rest: &'a str,
    pub json: String,
}

impl<'a> Cursor<'a> {
    pub fn new(rest: &'a str) -> Self {
        Self { rest, json: String::new() }
    }

    pub fn sees(&self, word: &str) -> Step<bool> {
        match self.rest.starts_with(word) {
            false if word.starts_with(self.rest) => Err(Halt::NeedsMore),
            seen => Ok(seen),
        }
    }

    /// Skips whitespace, and says whether `word` is next.
    pub fn is_at(&mut self, word: &str) -> Step<bool> {
        self.rest = self.rest.trim_start();
        self.sees(word)
    }

    /// Skips whitespace, and then `word` if that is next.
    pub fn eats(&mut self, word: &str) -> Step<bool> {
        let seen = self.is_at(word)?;
        self.rest = &self.rest[if seen { word.len() } else { 0 }..];
        Ok(seen)
    }

    pub fn expect(&mut self, word: &str) -> Step {
        if self.eats(word)? { Ok(()) } else { Err(Halt::Malformed) }
    }

    fn next(&mut self) -> Step<char> {
        let letter = self.rest.chars().next().ok_or(Halt::NeedsMore)?;
        self.rest = &self.rest[letter.len_utf8()..];
        Ok(letter)
    }

    /// A name, a number or a keyword.
    pub fn word(&mut self) -> Step<&'a str> {
        self.up_to_any("{}[]()<>,:=\"")
    }

    /// A tool's name, which may hold a colon.
    pub fn name(&mut self) -> Step<&'a str> {
        self.up_to_any("{}[]()<>,=\"")
    }

    fn up_to_any(&mut self, ends: &str) -> Step<&'a str> {
        self.rest = self.rest.trim_start();
        let end = self.rest.find(|letter: char| letter.is_whitespace() || ends.contains(letter));
        let (word, rest) = self.rest.split_at(end.ok_or(Halt::NeedsMore)?);
        self.rest = rest;
        if word.is_empty() { Err(Halt::Malformed) } else { Ok(word) }
    }

    /// Writes everything up to the first of `ends` as a string, and skips that end.
    pub fn raw_string(&mut self, ends: &[&str]) -> Step {
        self.raw_string_before(ends, &[])
    }

    /// The same, but it also stops before any of the lines `next`, which is left to be read.
    pub fn raw_string_before(&mut self, ends: &[&str], next: &[String]) -> Step {
        self.json.push('"');
        'letters: loop {
            for end in ends {
                if self.sees(end)? {
                    self.rest = &self.rest[end.len()..];
                    break 'letters;
                }
            }
            for next in next.iter().take_while(|_| self.rest.starts_with('\n')) {
                if self.sees(next)? {
                    break 'letters;
                }
            }
            let letter = self.next()?;
            self.write_letter(letter);
        }
        self.json.push('"');
        Ok(())
    }

    fn write_letter(&mut self, letter: char) {
        if letter >= ' ' && letter != '"' && letter != '\\' {
            return self.json.push(letter);
        }
        let quoted = serde_json::Value::from(letter.to_string()).to_string();
        self.json.push_str(&quoted[1..quoted.len() - 1]);
    }

    /// After its opening quote. Models often leave line breaks and backslashes in it unescaped.
    fn json_string(&mut self) -> Step {
        self.json.push('"');
        loop {
            match self.next()? {
                '"' => break,
                '\\' => match self.next()? {
                    escape @ ('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u') => {
                        self.json.extend(['\\', escape])
                    }
                    '\'' => self.json.push('\''),
                    other => ['\\', other].into_iter().for_each(|letter| self.write_letter(letter)),
                },
                letter => self.write_letter(letter),
            }
        }
        self.json.push('"');
        Ok(())
    }

    /// After its opening quote. Templates do not escape a quote within it, so models may not.
    fn python_string(&mut self) -> Step {
        self.json.push('"');
        loop {
            match self.next()? {
                '\'' if ",:)]}"
                    .contains(self.rest.trim_start().chars().next().ok_or(Halt::NeedsMore)?) =>
                {
                    break;
                }
                '\\' => match self.next()? {
                    escape @ ('\\' | '"' | 'n' | 'r' | 't') => self.json.extend(['\\', escape]),
                    '\'' => self.json.push('\''),
                    other => ['\\', other].into_iter().for_each(|letter| self.write_letter(letter)),
                },
                letter => self.write_letter(letter),
            }
        }
        self.json.push('"');
        Ok(())
    }

    /// Runs `read`, and returns the value that it wrote instead of adding it to `json`.
    pub fn aside(&mut self, read: impl FnOnce(&mut Self) -> Step) -> Step<serde_json::Value> {
        let kept = std::mem::take(&mut self.json);
        let outcome = read(self);
        let written = std::mem::replace(&mut self.json, kept);
        outcome.and_then(|()| serde_json::from_str(&written).map_err(|_| Halt::Malformed))
    }

    pub fn is_at_string(&mut self) -> Step<bool> {
        Ok(self.is_at("\"")? || self.sees("'")? || self.sees(GEMMA_QUOTE)?)
    }

    /// After the opening brace. `member` reads and writes the value of each key.
    pub fn members(&mut self, mut member: impl FnMut(&mut Self, &str) -> Step) -> Step {
        self.sequence(["{", "}"], "}", |cursor| {
            let key = match cursor.is_at_string()? {
                true => cursor.aside(|cursor| cursor.value(0))?,
                false => cursor.word()?.into(),
            };
            cursor.expect(":")?;
            cursor.json.push_str(&format!("{key}:"));
            member(cursor, key.as_str().unwrap_or_default())
        })
    }

    /// Reads items up to `end`, and writes them between `open` and `close`.
    pub fn sequence(
        &mut self,
        [open, close]: [&str; 2],
        end: &str,
        mut item: impl FnMut(&mut Self) -> Step,
    ) -> Step {
        self.json.push_str(open);
        let mut is_first = true;
        while !self.eats(end)? {
            if !std::mem::take(&mut is_first) {
                self.expect(",")?;
                if self.eats(end)? {
                    break;
                }
                self.json.push(',');
            }
            item(self)?;
        }
        self.json.push_str(close);
        Ok(())
    }

    /// JSON, or Gemma's or Python's spelling of it.
    pub fn value(&mut self, depth: usize) -> Step {
        if depth > MAX_DEPTH {
            Err(Halt::Malformed)
        } else if self.eats("\"")? {
            self.json_string()
        } else if self.eats("'")? {
            self.python_string()
        } else if self.eats(GEMMA_QUOTE)? {
            self.raw_string(&[GEMMA_QUOTE])
        } else if self.eats("{")? {
            self.members(|cursor, _| cursor.value(depth + 1))
        } else if self.eats("[")? {
            self.sequence(["[", "]"], "]", |cursor| cursor.value(depth + 1))
        } else {
            let word = self.word()?;
            self.json.push_str(&super::typing::literal(word).ok_or(Halt::Malformed)?.to_string());
            Ok(())
        }
    }
}
