//! What templates expect of Python and of the environment that transformers gives them.

use std::fmt::Write;

use minijinja::value::{Kwargs, Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind};

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    // MiniJinja takes `none` for an empty sequence.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
    });
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// The options of Python's `json.dumps`.
struct Dumps {
    ensure_ascii: bool,
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
}

fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(64));
    let (item_separator, key_separator) =
        match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
            Some([item, key]) => (item.clone(), key.clone()),
            _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
        };
    let dumps = Dumps {
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        item_separator,
        key_separator,
    };
    dumps.write(value, 0)
}

impl Dumps {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > 128 {
            return Err(invalid("a value is nested too deeply for tojson"));
        }
        Ok(match value.kind() {
            ValueKind::Undefined | ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number if value.is_integer() => value.to_string(),
            ValueKind::Number => float(f64::try_from(value.clone())?),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.write(&item, depth + 1));
                self.join(['[', ']'], items.collect::<Result<_, _>>()?, depth)
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let items = keys.iter().map(|key| {
                    let item = self.write(&value.get_item(key)?, depth + 1)?;
                    Ok(format!("{}{}{item}", self.string(&key.to_string()), self.key_separator))
                });
                self.join(['{', '}'], items.collect::<Result<_, Error>>()?, depth)
            }
            _ => self.string(&value.to_string()),
        })
    }

    fn join(&self, [open, close]: [char; 2], items: Vec<String>, depth: usize) -> String {
        let line = |depth: usize| match self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", " ".repeat(indent * depth)),
            _ => String::new(),
        };
        let inner = line(depth + 1);
        format!(
            "{open}{inner}{}{}{close}",
            items.join(&format!("{}{inner}", self.item_separator)),
            line(depth)
        )
    }

    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        quoted.encode_utf16().fold(String::new(), |mut output, unit| {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7F) => output.push(byte.into()),
                _ => drop(write!(output, "\\u{unit:04x}")),
            }
            output
        })
    }
}

/// Python switches to an exponent where Rust does, and writes it with a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
