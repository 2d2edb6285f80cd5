//! `constraint_bytes` bounds compiling a grammar, and `retained_bytes` bounds following it.

use perch_prompt::{CallFormat, Demands, OutputFormat, Prompter, ReplyFormat, Tool, ToolChoice};
use proptest::prelude::*;
use serde_json::{Map, Value, json};

use crate::heap::{Meter, take_turn};
use crate::{open, tiny_model};

/// What estimating, and so refusing, may take without a reservation.
const UNRESERVED_BYTES: u64 = 16 << 20;

/// Compiles the grammar, and follows it for up to `tokens` tokens.
fn follow(
    prompter: &Prompter,
    demands: &Demands,
    tools: &[Tool],
    tokens: u32,
) -> Result<(), String> {
    let meter = Meter::start();
    let estimate = prompter.constraint_bytes(demands, tools);
    assert!(meter.peak() <= UNRESERVED_BYTES, "estimating took {} bytes", meter.peak());

    let calls = Some(CallFormat::Tagged).filter(|_| !tools.is_empty());
    let compiled = prompter.constraint(demands, tools, ReplyFormat { calls, ..Default::default() });
    let (peak, most) = (meter.peak(), if estimate == 0 { UNRESERVED_BYTES } else { estimate });
    assert!(peak <= most, "compiling took {peak} bytes, of {most}");

    let mut constraint = compiled.map_err(|error| error.to_string())?.unwrap();
    let most = constraint.retained_bytes();
    meter.forget_peak();
    let outcome = (0..tokens).try_for_each(|step| {
        let flags = (0..).zip(constraint.allowed().unwrap());
        let is_open = |(token, is_allowed): &(u32, &bool)| {
            **is_allowed && !prompter.end_tokens().contains(token)
        };
        let allowed: Vec<u32> = flags.filter(is_open).map(|(token, _)| token).collect();
        let pick = (step.wrapping_mul(0x9E37_79B9) >> 16) as usize % allowed.len().max(1);
        allowed.get(pick).map_or(Ok(()), |&token| constraint.advance(token))
    });
    assert!(meter.peak() <= most, "the reply took {} bytes, of {most}", meter.peak());
    outcome.map_err(|error| error.to_string())
}

fn follow_format(prompter: &Prompter, format: OutputFormat, tokens: u32) -> Result<(), String> {
    follow(prompter, &Demands { format: Some(format), ..Demands::default() }, &[], tokens)
}

fn named(count: usize, each: impl Fn(usize) -> Value) -> Map<String, Value> {
    (0..count).map(|index| (format!("n{index}"), each(index))).collect()
}

fn object(properties: Map<String, Value>) -> Value {
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

fn reference(index: usize) -> Value {
    json!({"$ref": format!("#/$defs/n{index}")})
}

/// Definitions that each wrap a reference to the next.
fn chain(length: usize, wrap: impl Fn(Value) -> Value) -> Value {
    let link =
        |index| if index < length { wrap(reference(index + 1)) } else { json!({"type": "null"}) };
    json!({"$defs": named(length + 1, link), "$ref": "#/$defs/n0"})
}

/// Ways to wrap a schema. Most of them multiply the work of compiling what is inside.
fn wrapped(inner: Value, (way, width): (usize, usize)) -> Value {
    let names: Vec<String> =
        named(width, |_| Value::Null).into_iter().map(|(name, _)| name).collect();
    let either =
        |name: &String| json!({"anyOf": [{"required": [name]}, {"properties": {name: true}}]});
    match way {
        0 => object(named(width.min(3), |_| inner.clone())),
        1 => json!({"type": vec!["array"; width], "items": inner}),
        2 => json!({"type": "object", "required": names, "additionalProperties": inner}),
        3 => {
            json!({"properties": {"x": inner}, "allOf": names.iter().map(either).collect::<Value>()})
        }
        4 => json!({"anyOf": [inner, {"enum": names}, {"$ref": "#"}]}),
        5 => json!({"type": "array", "items": inner, "maxItems": 7u64.pow(width as u32)}),
        6 => json!({"patternProperties": {"^n": inner}, "properties": named(width, |_| json!({}))}),
        7 => json!({"allOf": [inner, inner]}),
        _ => json!({"prefixItems": vec![true; width], "allOf": [{"items": inner}]}),
    }
}

#[test]
fn nested_schemas_stay_within_their_estimates() {
    let (_turn, prompter) = (take_turn(), open(&tiny_model()));
    let leaves = vec![
        json!({"const": "x".repeat(500)}),
        json!({"type": "string", "pattern": r"^\pL+[a-f]?$", "maxLength": 90}),
        json!({"type": "integer", "minimum": -9007199254740991i64}),
        json!({"$ref": "#"}),
    ];
    let shapes =
        (prop::sample::select(leaves), prop::collection::vec((0..9usize, 1..8usize), 1..5));
    proptest!(ProptestConfig::with_cases(40), |((leaf, layers) in shapes)| {
        // A refusal is as good as a grammar, if it is made within the same bounds.
        let _ = follow_format(&prompter, OutputFormat::Json(layers.into_iter().fold(leaf, wrapped)), 10);
    });
}

#[test]
fn nested_patterns_stay_within_their_estimates() {
    let (_turn, prompter) = (take_turn(), open(&tiny_model()));
    let item = r"(a|\.|\\pL|\\w|\[a-k\]|\(\?i:k\))(\?|\*|\{2,900\})?";
    let layers = prop::collection::vec((item, 1..200usize, r"(\?|\*|\{1,99\}|\|)?"), 1..6);
    proptest!(ProptestConfig::with_cases(20), |(layers in layers)| {
        let wrap = |inner, (item, count, suffix): (String, usize, String)| {
            format!("({inner}{}){suffix}", item.repeat(count))
        };
        let _ = follow_format(&prompter, OutputFormat::Regex(layers.into_iter().fold(String::new(), wrap)), 5);
    });
}

#[test]
fn what_is_past_a_limit_is_refused_with_its_cause() {
    let (_turn, prompter) = (take_turn(), open(&tiny_model()));
    let either =
        |index| json!({"anyOf": [{"required": [format!("a{index}")]}, {"maxItems": index}]});
    let endless = |index| json!({"type": "array", "items": {"const": index}, "maxItems": u64::MAX});
    let pattern = |index| json!({"type": "string", "pattern": format!("[a-z]{index}")});
    let mut counted = object(named(300, |_| json!({})));
    counted["minProperties"] = 1.into();
    let schemas = [
        (chain(400, |next| object(named(1, |_| next.clone()))), "1024 levels deep"),
        (json!({"allOf": (0..24).map(either).collect::<Value>()}), "60000 subschemas"),
        (object(named(2001, |_| json!({}))), "2000 properties"),
        (object(named(200, endless)), "256 MB"),
        (counted, "256 MB"),
        (json!({"allOf": (0..24).map(pattern).collect::<Value>()}), "256 MB"),
        (json!({"$id": "x".repeat(300)}), "256 bytes"),
        (json!({"pattern": r"\pL".repeat(20_000)}), "256 MB"),
        (json!({"$ref": "#"}), "nothing that the model can write"),
    ];
    let patterns = [(r"\pL".repeat(20_000), "256 MB"), ("a\\".into(), "backslash")];
    let schemas = schemas.map(|(schema, cause)| (OutputFormat::Json(schema), cause));
    let patterns = patterns.map(|(pattern, cause)| (OutputFormat::Regex(pattern), cause));
    for (format, cause) in schemas.into_iter().chain(patterns) {
        let refusal = follow_format(&prompter, format, 0).unwrap_err();
        assert!(refusal.contains(cause), "{cause}: {refusal}");
    }
}

#[test]
fn the_schemas_that_libraries_write_are_compiled() {
    let (_turn, prompter) = (take_turn(), open(&tiny_model()));
    let list_of = |items| json!({"type": "array", "items": items});
    let optional = |inner| json!({"anyOf": [inner, {"type": "null"}], "default": null});
    // Pydantic's, for forty models that refer to each other.
    let model =
        |index| object(named(3, |field| optional(list_of(reference((index + field) % 40)))));
    let extension = |index| json!({"properties": named(20, |_| json!({"enum": [index, 0, "x"]}))});
    for schema in [
        json!({"$defs": named(40, model), "allOf": [reference(0)]}),
        // Zod's and TypeBox's recursion.
        json!({"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"more": list_of(json!({"$ref": "#"}))}}),
        json!({"$id": "T0", "type": "object", "properties": {"more": list_of(json!({"$ref": "T0"}))}}),
        json!({"$defs": named(3, extension), "type": "object", "allOf": [reference(0), reference(1), reference(2)]}),
        json!({"type": "string", "enum": (0..2000).map(|index| format!("v{index}")).collect::<Value>()}),
        chain(300, |next| object(named(1, |_| next.clone()))),
    ] {
        assert_eq!(follow_format(&prompter, OutputFormat::Json(schema), 20), Ok(()));
    }
    let tool = |index| Tool {
        name: format!("tool{index}"),
        description: String::new(),
        parameters: object(named(4, |_| json!({"type": "string", "description": "A path"}))),
        is_strict: true,
        is_deferred: false,
    };
    let demands = Demands { tool_choice: ToolChoice::Required, ..Demands::default() };
    assert_eq!(follow(&prompter, &demands, &Vec::from_iter((0..512).map(tool)), 40), Ok(()));
}

#[test]
fn a_long_reply_outlives_the_lexers_cache_and_ends_at_the_limit() {
    let (_turn, prompter) = (take_turn(), open(&tiny_model()));
    // Every character leads to a new state of the lexer.
    let format = || OutputFormat::Json(json!({"type": "string", "minLength": 1_000_000}));
    assert_eq!(follow_format(&prompter, format(), 6_000), Ok(()));
    let counted = OutputFormat::Regex("a{1000000}".into());
    assert!(follow_format(&prompter, counted, 100_000).unwrap_err().contains("16 MB"));
}

#[test]
fn a_token_that_the_model_cannot_write_is_named() {
    let (_turn, prompter) = (take_turn(), open(&tiny_model()));
    let demands = Demands { format: Some(OutputFormat::Regex("~".into())), ..Demands::default() };
    let mut constraint =
        prompter.constraint(&demands, &[], ReplyFormat::default()).unwrap().unwrap();
    let masked = prompter.vocabulary().encode("a").unwrap()[0];
    assert!(constraint.advance(masked).unwrap_err().to_string().contains(r#"("~")"#));
}
