//! Parses one tool call from the part of it that has been generated so far.

use serde_json::Value;

use super::cursor::{Cursor, Halt, Step};
use super::typing::Types;
use super::{CallFormat, Tool};

#[derive(Debug, Default)]
pub(crate) struct ParsedCall {
    pub name: Option<String>,
    /// The start of a JSON object, or all of it once the call is complete.
    pub arguments: String,
    /// How many bytes of the text were parsed.
    pub consumed: usize,
    pub is_complete: bool,
    /// Another call follows in the same list, with no opening marker of its own.
    pub has_next: bool,
    pub is_malformed: bool,
}

struct Call<'a> {
    format: CallFormat,
    tools: &'a [Tool],
    name: Option<String>,
    is_listed: bool,
    has_next: bool,
}

/// `text` follows the opening marker. With `is_all` the reply has ended, and the closing marker may
/// be missing.
pub(crate) fn read(text: &str, format: CallFormat, tools: &[Tool], is_all: bool) -> ParsedCall {
    let (mut cursor, mut call) =
        (Cursor::new(text), Call { format, tools, name: None, is_listed: false, has_next: false });
    let outcome = call.body(&mut cursor).and_then(|()| {
        serde_json::from_str::<Value>(&cursor.json).map_err(|_| Halt::Malformed)?;
        call.ending(&mut cursor).or_else(|halt| {
            cursor.rest = if is_all && halt == Halt::NeedsMore { "" } else { return Err(halt) };
            Ok(())
        })
    });
    ParsedCall {
        name: call.name,
        consumed: text.len() - cursor.rest.len(),
        arguments: cursor.json,
        is_complete: outcome.is_ok(),
        has_next: call.has_next,
        is_malformed: outcome == Err(Halt::Malformed) || is_all && outcome.is_err(),
    }
}

impl Call<'_> {
    fn body(&mut self, cursor: &mut Cursor) -> Step {
        match self.format {
            CallFormat::Gemma => {
                cursor.expect("call:")?;
                self.named(cursor.word()?)?;
                self.arguments(cursor)
            }
            CallFormat::Tagged if cursor.eats("<function=")? => {
                self.named(cursor.word()?)?;
                cursor.expect(">")?;
                self.tagged_parameters(cursor)
            }
            CallFormat::Tagged | CallFormat::Bare => self.envelope(cursor),
            CallFormat::Keyed => {
                self.named(cursor.word()?)?;
                if cursor.is_at("{")? {
                    self.arguments(cursor)
                } else {
                    self.keyed_parameters(cursor)
                }
            }
            CallFormat::Mistral if cursor.eats("[")? || cursor.is_at("{")? => {
                self.is_listed = true;
                self.envelope(cursor)
            }
            CallFormat::Mistral => {
                self.named(cursor.word()?)?;
                if cursor.eats("[CALL_ID]")? {
                    cursor.word()?;
                }
                cursor.eats("[ARGS]")?;
                self.arguments(cursor)
            }
            CallFormat::Python => {
                self.is_listed = true;
                cursor.eats("[")?;
                self.named(cursor.word()?)?;
                cursor.expect("(")?;
                if cursor.is_at("{")? {
                    self.arguments(cursor).and_then(|()| cursor.expect(")"))
                } else {
                    self.keywords(cursor)
                }
            }
        }
    }

    fn ending(&mut self, cursor: &mut Cursor) -> Step {
        self.has_next = self.is_listed && cursor.eats(",")?;
        if self.is_listed && !self.has_next {
            cursor.expect("]")?;
        }
        match self.format.markers()[1] {
            close if close.is_empty() || self.has_next => Ok(()),
            close => cursor.expect(close),
        }
    }

    /// Without markers, only a known name tells a call from any other JSON.
    fn named(&mut self, name: &str) -> Step {
        if self.name.is_some()
            || self.format == CallFormat::Bare && self.tools.iter().all(|tool| tool.name != name)
        {
            return Err(Halt::Malformed);
        }
        self.name = Some(name.to_owned());
        Ok(())
    }

    fn types(&self, parameter: &str) -> Types {
        let tool = self.tools.iter().find(|tool| Some(&tool.name) == self.name.as_ref());
        Types::of(tool.map_or(&Value::Null, |tool| &tool.parameters), parameter)
    }

    /// `{"name": …, "arguments": …}`, in either order.
    fn envelope(&mut self, cursor: &mut Cursor) -> Step {
        let mut deferred = Value::Object(Default::default());
        cursor.expect("{")?;
        loop {
            let key = cursor.aside(|cursor| cursor.value(0))?;
            cursor.expect(":")?;
            let is_arguments =
                (key == "arguments" || key == "parameters") && cursor.json.is_empty();
            if is_arguments && self.name.is_some() && !cursor.is_at_string()? {
                self.arguments(cursor)?;
            } else {
                match cursor.aside(|cursor| cursor.value(0))? {
                    Value::String(name) if key == "name" => self.named(&name)?,
                    value if is_arguments => deferred = value,
                    _ => {}
                }
            }
            if cursor.eats("}")? {
                break;
            }
            cursor.expect(",")?;
        }
        self.name.as_ref().ok_or(Halt::Malformed)?;
        if cursor.json.is_empty() {
            let text = deferred.as_str().map_or_else(|| deferred.to_string(), str::to_owned);
            let mut whole = Cursor::new(&text);
            self.arguments(&mut whole).map_err(|_| Halt::Malformed)?;
            cursor.json = whole.json;
        }
        Ok(())
    }

    fn arguments(&self, cursor: &mut Cursor) -> Step {
        cursor.expect("{")?;
        cursor.members(|cursor, key| self.argument(cursor, key))
    }

    fn argument(&self, cursor: &mut Cursor, key: &str) -> Step {
        let types = self.types(key);
        // What needs no converting is written as it comes.
        if cursor.is_at_string()? && types.allows("string")
            || cursor.sees("{")?
            || cursor.sees("[")?
        {
            return cursor.value(1);
        }
        let value = cursor.aside(|cursor| cursor.value(1))?;
        cursor.json.push_str(&types.convert(value).to_string());
        Ok(())
    }

    /// `key=value, …)`
    fn keywords(&self, cursor: &mut Cursor) -> Step {
        cursor.sequence(["{", "}"], ")", |cursor| {
            let key = cursor.word()?;
            cursor.expect("=")?;
            cursor.json.push_str(&format!("{}:", Value::from(key)));
            self.argument(cursor, key)
        })
    }

    fn tagged_parameters(&self, cursor: &mut Cursor) -> Step {
        cursor.json.push('{');
        while !cursor.eats("</function>")? {
            cursor.expect("<parameter=")?;
            let key = cursor.aside(|cursor| cursor.raw_string(&[">"]))?;
            cursor.rest = &cursor.rest[usize::from(cursor.sees("\n")?)..];
            self.unquoted_argument(cursor, &key, &["\n</parameter>", "</parameter>"])?;
        }
        cursor.json.push('}');
        Ok(())
    }

    fn keyed_parameters(&self, cursor: &mut Cursor) -> Step {
        cursor.json.push('{');
        while !cursor.is_at("</tool_call>")? {
            cursor.expect("<arg_key>")?;
            let key = cursor.aside(|cursor| cursor.raw_string(&["</arg_key>"]))?;
            cursor.expect("<arg_value>")?;
            self.unquoted_argument(cursor, &key, &["</arg_value>"])?;
        }
        cursor.json.push('}');
        Ok(())
    }

    /// Only the schema can say whether the text up to one of `ends` is a string.
    fn unquoted_argument(&self, cursor: &mut Cursor, key: &Value, ends: &[&str]) -> Step {
        let separator = if cursor.json.len() > 1 { "," } else { "" };
        cursor.json.push_str(&format!("{separator}{key}:"));
        let types = self.types(key.as_str().unwrap_or_default());
        if types.is_only_text() {
            return cursor.raw_string(ends);
        }
        let text = cursor.aside(|cursor| cursor.raw_string(ends))?;
        cursor.json.push_str(&types.read(text.as_str().unwrap_or_default()).to_string());
        Ok(())
    }
}
