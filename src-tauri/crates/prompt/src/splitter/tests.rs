use proptest::prelude::*;
use serde_json::{Value, json};

use super::Delta::*;
use super::*;

const THINK: [&str; 2] = ["<think>", "</think>"];
const FORMATS: [CallFormat; 3] = [CallFormat::Tagged, CallFormat::Gemma, CallFormat::Bare];

fn splitter(calls: CallFormat, starts_thinking: bool) -> Splitter {
    let properties = json!({"s": {"type": "string"}, "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]}, "o": {"type": "object"}});
    let tool = Tool {
        name: "f".into(),
        description: String::new(),
        parameters: json!({"properties": properties}),
        is_strict: false,
    };
    Splitter::new(
        ReplyFormat { calls: Some(calls), thinking: Some(THINK), starts_thinking },
        vec![tool],
    )
}

/// Feeds `text` in pieces of `size` characters, and joins the deltas of each kind.
fn split(mut splitter: Splitter, text: &str, size: usize) -> Vec<Delta> {
    let letters: Vec<char> = text.chars().collect();
    let mut deltas: Vec<_> = letters
        .chunks(size)
        .flat_map(|piece| splitter.push(&String::from_iter(piece), false))
        .collect();
    deltas.extend(splitter.push("", true));
    deltas.dedup_by(|next, joined| match (next, joined) {
        (Reasoning(next), Reasoning(joined))
        | (Text(next), Text(joined))
        | (Arguments(next), Arguments(joined)) => {
            joined.push_str(next);
            true
        }
        _ => false,
    });
    deltas
}

#[test]
fn every_format_gives_typed_arguments() {
    let expected =
        [Call("f".into()), Arguments(r#"{"s":"12","n":3,"o":{"k":[true,null]}}"#.into())];
    for (format, text) in [
        (
            CallFormat::Tagged,
            r#"<tool_call> {"name": "f", "arguments": {"s": 12, "n": "3", "o": {"k": [true, null]}}} </tool_call> "#,
        ),
        (
            CallFormat::Tagged,
            r#"<tool_call>{"arguments": "{\"s\":\"12\",\"n\":3,\"o\":{\"k\":[true,null]}}", "name": "f"}"#,
        ),
        (
            CallFormat::Tagged,
            "<tool_call>\n<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=n>\n3\n</parameter>\n<parameter=o>\n{\"k\": [true, null]}\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            CallFormat::Gemma,
            r#"<|tool_call>call:f{s:<|"|>12<|"|>,n:3,o:{k:[true,None]}}<tool_call|>"#,
        ),
        (
            CallFormat::Bare,
            r#" {"name": "f", "parameters": {"s": "12", "n": 3, "o": {"k": [true, null]}}}"#,
        ),
    ] {
        assert_eq!(split(splitter(format, false), text, 1), expected, "{text}");
    }
}

#[test]
fn reasoning_is_split_off_only_at_the_start() {
    let expected = [Reasoning("Hm,\nso.".into()), Text("A <think> b".into())];
    assert_eq!(
        split(
            splitter(CallFormat::Tagged, false),
            "\n<think>\nHm,\nso.\n</think>\n\nA <think> b",
            2
        ),
        expected
    );
    assert_eq!(
        split(splitter(CallFormat::Tagged, true), "Hm,\nso.\n</think>\n\nA <think> b", 2),
        expected
    );
}

#[test]
fn a_call_that_does_not_parse_is_text() {
    for (format, text) in [
        (
            CallFormat::Tagged,
            "See <tool_call>{\"name\": \"f\", \"arguments\": {\"s\": oops}}</tool_call> there",
        ),
        (CallFormat::Tagged, "<tool_call>\n<function=f>\n<parameter=s>\ncut"),
        (CallFormat::Bare, "{\"name\": \"Ada\"}"),
    ] {
        assert_eq!(split(splitter(format, false), text, 3), [Text(text.into())]);
    }
}

#[test]
fn long_arguments_stream_and_are_taken_back_if_they_break() {
    let (mut splitter, opening) = (
        splitter(CallFormat::Tagged, false),
        format!("<tool_call><function=f><parameter=s>{}", "x".repeat(200)),
    );
    assert_eq!(splitter.push(&opening, false)[0], Call("f".into()));
    assert_eq!(splitter.push("\"y", false), [Arguments("\\\"y".into())]);
    assert_eq!(splitter.push("", true)[0], CallBroken);
}

fn fragments() -> impl Strategy<Value = String> {
    let long = "é".repeat(60);
    let pieces = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<|tool_call>call:f{s:",
        "<tool_call|>",
        "<|\"|>",
        "<function=f>",
        "</function>",
        "<parameter=s>",
        "<parameter=n>",
        "</parameter>",
        "{\"name\": \"f\", \"arguments\": {\"s\": \"",
        "\"}}",
        "\"",
        "}",
        "{",
        ",",
        "\n",
        " ",
        "7",
        "<",
        "\\",
        &long,
    ];
    prop::collection::vec(prop::sample::select(pieces.map(String::from).to_vec()), 0..14)
        .prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(3000))]

    #[test]
    fn the_result_is_the_same_wherever_the_stream_is_cut(
        text in fragments(),
        format in prop::sample::select(&FORMATS[..]),
        starts_thinking in prop::bool::weighted(0.2),
        size in 1..9usize,
    ) {
        prop_assert_eq!(split(splitter(format, starts_thinking), &text, size), split(splitter(format, starts_thinking), &text, usize::MAX));
    }

    #[test]
    fn any_string_survives_each_format(text in "[a-c\"\\\\ \n<{}🐦]{0,130}", size in 1..9usize) {
        for (format, call) in [
            (CallFormat::Tagged, format!("<tool_call>{}</tool_call>", json!({"name": "f", "arguments": {"s": text}}))),
            (CallFormat::Tagged, format!("<tool_call><function=f><parameter=s>\n{text}\n</parameter></function></tool_call>")),
            (CallFormat::Gemma, format!("<|tool_call>call:f{{s:<|\"|>{text}<|\"|>}}<tool_call|>")),
        ] {
            let deltas = split(splitter(format, false), &call, size);
            let [Call(_), Arguments(arguments)] = &deltas[..] else { panic!("{deltas:?}") };
            prop_assert_eq!(serde_json::from_str::<Value>(arguments).unwrap(), json!({"s": text}));
        }
    }
}
