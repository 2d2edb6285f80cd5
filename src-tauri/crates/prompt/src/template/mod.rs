//! A checkpoint's Jinja chat template, run as transformers runs it.

mod python;

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};

use crate::stack::on_large_stack;
use crate::{Error, Result};

const NAME: &str = "chat template";
/// Instructions that a template may run: a base, and more for each message and tool, up to a limit.
const BASE_FUEL: u64 = 1_000_000;
const FUEL_PER_ITEM: u64 = 50_000;
const MAX_FUEL: u64 = 200_000_000;
pub(crate) const MAX_OUTPUT_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    pub fn new(source: &str) -> perch_checkpoint::Result<Self> {
        let broken = |error| {
            perch_checkpoint::Error::Broken(format!("the chat template does not parse: {error}"))
        };
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()
                .map_err(broken)?,
        );
        // Debug output would quote the conversation in errors.
        environment.set_debug(false);
        python::install(&mut environment);
        environment.add_template_owned(NAME, without_generation_tags(source)).map_err(broken)?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &Map<String, Value>) -> Result<String> {
        let items: usize = variables.values().filter_map(Value::as_array).map(Vec::len).sum();
        let mut environment = self.0.clone();
        environment.set_fuel(Some(MAX_FUEL.min(BASE_FUEL + FUEL_PER_ITEM * items as u64)));
        let mut output = Capped(Vec::new());
        let template = environment.get_template(NAME).map_err(explain)?;
        // A macro may recurse once for each level of a tool's schema.
        on_large_stack(|| {
            template.render_captured_to(Serde(variables), &mut output).map(drop).map_err(explain)
        })?;
        Ok(String::from_utf8_lossy(&output.0).into_owned())
    }
}

fn explain(error: minijinja::Error) -> Error {
    let causes = std::iter::successors(Some(&error), |error| {
        std::error::Error::source(*error)?.downcast_ref()
    });
    let cause = causes.last().unwrap_or(&error);
    Error::InvalidRequest(match cause.kind() {
        ErrorKind::OutOfFuel => {
            "The model's chat template ran for too long and was stopped.".into()
        }
        ErrorKind::WriteFailure => {
            "The model's chat template wrote more than 16 MB and was stopped.".into()
        }
        _ => format!("The model's chat template refused the conversation: {cause}"),
    })
}

/// `{% generation %}` marks text for training. An `if` trims the same whitespace.
fn without_generation_tags(source: &str) -> String {
    let mut pieces = source.split("{%");
    let mut output = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let tag = piece
            .split_once("%}")
            .map(|(tag, _)| tag.trim_matches(|c: char| c.is_whitespace() || "+-".contains(c)));
        output.push_str("{%");
        output.push_str(&match tag {
            Some(tag @ "generation") => piece.replacen(tag, "if true", 1),
            Some(tag @ "endgeneration") => piece.replacen(tag, "endif", 1),
            _ => piece.to_owned(),
        });
    }
    output
}

struct Capped(Vec<u8>);

impl io::Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
