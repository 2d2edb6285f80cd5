//! Estimates the memory of compiling a grammar, before it is compiled.
//!
//! llguidance limits the work of its lexer and parser. It does not limit the depth of a schema, the
//! copies that it makes to combine subschemas, or the size of a parsed pattern, and a few kilobytes
//! of any of these can take gigabytes. The constants here are measured by `tests/bounds`.

mod intersect;
mod keywords;
mod pattern;
mod schema;
mod shape;

use serde_json::Value;

use super::unenforceable;
use crate::Result;

/// For all of a request's schemas and patterns together.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Estimate {
    /// Freed by the end of compiling. Every copy counts, so this bounds the time too.
    temporary: u64,
    grammar: u64,
}

impl Estimate {
    pub fn total_bytes(self) -> u64 {
        self.temporary.saturating_add(self.grammar)
    }

    /// The part that the compiled grammar may keep.
    pub fn grammar_bytes(self) -> u64 {
        self.grammar
    }

    pub fn add_schema(&mut self, schema: Value) -> Result<()> {
        schema::add(self, schema)
    }

    pub fn add_pattern(&mut self, pattern: &str) -> Result<()> {
        self.add_grammar(pattern::Pattern::of(pattern).bytes)
    }

    fn add_temporary(&mut self, bytes: u64) -> Result<()> {
        self.temporary = self.temporary.saturating_add(bytes);
        self.check()
    }

    fn add_grammar(&mut self, bytes: u64) -> Result<()> {
        self.grammar = self.grammar.saturating_add(bytes);
        self.check()
    }

    fn check(self) -> Result<()> {
        if self.total_bytes() <= MAX_BYTES {
            return Ok(());
        }
        Err(unenforceable(format!(
            "compiling it could take more than the limit of {} MB. Use fewer tools, shorter patterns with fewer Unicode classes, or fewer combinations of `allOf` and `anyOf`.",
            MAX_BYTES >> 20
        )))
    }
}
