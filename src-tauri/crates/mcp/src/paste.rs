//! Reads the `mcpServers` JSON that people copy from a README or from another app.

use std::collections::HashSet;
use std::path::Path;

use jsonc_parser::{ast, parse_to_ast};
use serde_json::{Map, Value};

use crate::Error;
use crate::config::{Config, Target, about, check_name};
use crate::form::split_command;
use crate::limits::{MAX_TIMEOUT_SECONDS, excerpt};

const MAX_BYTES: usize = 1 << 20;
/// Other apps' names for a field, and Perch's.
const ALIASES: [(&str, &str); 4] =
    [("serverUrl", "url"), ("httpUrl", "url"), ("transport", "type"), ("transportType", "type")];
/// In an argument, any other `${…}` may be meant for a shell.
const EDITOR_VARIABLES: [&str; 4] = ["${input:", "${env:", "${workspace", "${userHome"];

pub fn parse(text: &str) -> Result<Vec<(String, Config)>, Error> {
    if text.len() > MAX_BYTES {
        return Err(Error("The text is longer than 1 MB.".into()));
    }
    let entries = find_entries(parse_object(unfence(text)?)?)?;
    if entries.is_empty() {
        return Err(Error("There are no servers in the text.".into()));
    }
    let read = |(name, entry): (String, Value)| {
        let name = name.trim().to_owned();
        check_name(&name)?;
        let config = read_entry(entry).map_err(|cause| about(&name, &cause))?;
        Ok((name, config))
    };
    entries.into_iter().map(read).collect()
}

/// What a Markdown code block holds, or all of the text if there is none.
fn unfence(text: &str) -> Result<&str, Error> {
    let text = text.trim_matches(|c: char| c == '\u{feff}' || c.is_whitespace());
    if text.starts_with(['{', '"']) {
        return Ok(text.trim_end_matches('`'));
    }
    // Backticks inside a JSON string are followed by its closing quote on the same line.
    let is_fence = |&(at, _): &(usize, &str)| {
        let rest = text[at + 3..].lines().next().unwrap_or_default();
        at == 0 || !rest.contains('"')
    };
    let fences: Vec<_> = text.match_indices("```").filter(is_fence).map(|(at, _)| at).collect();
    let code = match fences[..] {
        [] => return Ok(text),
        [start] => &text[start + 3..],
        [start, end] => &text[start + 3..end],
        _ => return Err(Error("The text has several code blocks. Paste one at a time.".into())),
    };
    Ok(code.trim_start_matches(char::is_alphanumeric).trim())
}

fn parse_object(text: &str) -> Result<Map<String, Value>, Error> {
    // A piece cut out of a file has no braces around it.
    let text = if text.starts_with('"') { format!("{{{text}\n}}") } else { text.to_owned() };
    let tree = parse_to_ast(&text, &Default::default(), &Default::default()).map_err(|error| {
        let hint = if text.contains(['“', '”']) { " Use straight quotes." } else { "" };
        Error(format!("This is not valid JSON: {error}.{hint}"))
    })?;
    if let Some(key) = tree.value.as_ref().and_then(repeated_key) {
        return Err(Error(format!("\"{}\" appears twice. Rename or remove one.", excerpt(key))));
    }
    match tree.value.map(Value::from) {
        Some(Value::Object(fields)) => Ok(fields),
        _ => Err(Error("Paste a JSON object, such as {\"mcpServers\": {…}}.".into())),
    }
}

/// A JSON parser keeps only the last, which would lose a server.
fn repeated_key<'a>(value: &'a ast::Value) -> Option<&'a str> {
    let mut seen = HashSet::new();
    value.as_object()?.properties.iter().find_map(|property| {
        let key = property.name.as_str();
        if seen.insert(key) { repeated_key(&property.value) } else { Some(key) }
    })
}

fn is_entry(value: &Value) -> bool {
    ["command", "url", "serverUrl", "httpUrl"].iter().any(|key| value[key].is_string())
}

fn find_entries(mut fields: Map<String, Value>) -> Result<Map<String, Value>, Error> {
    // VS Code's settings have `"mcp": {"servers": …}`. A server may have any of these names too.
    let is_outer = |key: &&str| fields.get(*key).is_some_and(|value| !is_entry(value));
    let outer: Vec<_> = ["mcpServers", "servers", "mcp"].into_iter().filter(is_outer).collect();
    match outer[..] {
        [] => {}
        [key] => {
            let inner = fields.shift_remove(key);
            if let Some((stray, _)) = fields.iter().find(|(_, value)| is_entry(value)) {
                return Err(about(&excerpt(stray), &format!("is outside \"{key}\". Move it in")));
            }
            return match inner {
                Some(Value::Object(inner)) => find_entries(inner),
                _ => Err(Error(format!("\"{key}\" must be an object of servers by name."))),
            };
        }
        [first, second, ..] => {
            return Err(Error(format!(
                "The text has both \"{first}\" and \"{second}\". Paste one at a time."
            )));
        }
    }
    let whole = Value::Object(fields.clone());
    match whole["name"].as_str() {
        _ if !is_entry(&whole) => Ok(fields),
        Some(name) => Ok(Map::from_iter([(name.to_owned(), whole.clone())])),
        None => Err(Error("The server has no name. Write it as {\"my-server\": {…}}.".into())),
    }
}

fn read_entry(mut entry: Value) -> Result<Config, String> {
    if let Value::Object(fields) = &mut entry {
        translate(fields)?;
    }
    let Config { mut launch, disabled, .. } = Config::read(entry)?;
    let placeholder = match &mut launch.target {
        Target::Stdio(program) => {
            // Some apps take a whole command line.
            if program.args.is_empty() && !Path::new(&program.command).exists() {
                (program.command, program.args) = split_command(&program.command)?;
            }
            let words = program.args.iter().chain([&program.command]).chain(&program.cwd);
            find_placeholder(words, &EDITOR_VARIABLES)
                .or_else(|| find_placeholder(program.env.values(), &["${"]))
        }
        Target::Http(endpoint) => {
            find_placeholder(endpoint.headers.values().chain([&endpoint.url]), &["${"])
        }
    };
    if let Some(placeholder) = placeholder {
        return Err(format!("has the placeholder {placeholder}. Replace it with its value"));
    }
    // Nothing else is kept: pasted text must not allow a tool.
    Ok(Config { disabled, ..Config::new(launch) })
}

/// Rewrites other apps' fields as Perch's.
fn translate(fields: &mut Map<String, Value>) -> Result<(), String> {
    for (alias, key) in ALIASES {
        let Some(value) = fields.shift_remove(alias) else { continue };
        if fields.insert(key.into(), value.clone()).is_some_and(|other| other != value) {
            return Err(format!("has both \"{alias}\" and \"{key}\". Keep one"));
        }
    }
    if fields.contains_key("envFile") {
        return Err("has an \"envFile\", which Perch does not read. Use \"env\"".into());
    }
    if fields.get("enabled") == Some(&false.into()) {
        fields.insert("disabled".into(), true.into());
    }
    // Some apps count in milliseconds.
    let most = u64::from(MAX_TIMEOUT_SECONDS);
    if let Some(count) = fields.get("timeout").and_then(Value::as_u64).filter(|&n| n > most) {
        fields.insert("timeout".into(), count.div_ceil(1000).min(most).into());
    }
    Ok(())
}

fn find_placeholder<'a>(
    mut texts: impl Iterator<Item = &'a String>,
    openings: &[&str],
) -> Option<String> {
    texts.find_map(|text| {
        let rest = &text[openings.iter().find_map(|opening| text.find(opening))?..];
        Some(excerpt(&rest[..=rest.find('}')?]))
    })
}
