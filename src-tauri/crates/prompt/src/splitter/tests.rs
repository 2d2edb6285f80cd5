use proptest::prelude::*;
use serde_json::{Value, json};

use super::Delta::*;
use super::*;

const THINK: [&str; 2] = ["<think>", "</think>"];
const FORMATS: [CallFormat; 6] = [
    CallFormat::Tagged,
    CallFormat::Gemma,
    CallFormat::Bare,
    CallFormat::Keyed,
    CallFormat::Mistral,
    CallFormat::Python,
];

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
        (
            CallFormat::Keyed,
            "<tool_call>f\n<arg_key>s</arg_key><arg_value>12</arg_value><arg_key>n</arg_key>\n<arg_value>3</arg_value><arg_key>o</arg_key><arg_value>{\"k\": [true, null]}</arg_value></tool_call>",
        ),
        (
            CallFormat::Mistral,
            r#"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"s": "12", "n": 3, "o": {"k": [true, null]}}"#,
        ),
        (
            CallFormat::Python,
            "<|tool_call_start|>[f(s='12', n=3, o={'k': [True, None]})]<|tool_call_end|>",
        ),
    ] {
        assert_eq!(split(splitter(format, false), text, 1), expected, "{text}");
    }
}

#[test]
fn several_calls_may_share_their_markers() {
    let expected = [
        Call("f".into()),
        Arguments(r#"{"s":"it's"}"#.into()),
        Call("g".into()),
        Arguments("{}".into()),
    ];
    for (format, text) in [
        (CallFormat::Python, "<|tool_call_start|>[f(s='it's'), g()]<|tool_call_end|>"),
        (
            CallFormat::Mistral,
            r#"[TOOL_CALLS] [{"name": "f", "arguments": {"s": "it's"}, "id": "a"}, {"name": "g", "arguments": {}}]"#,
        ),
        (CallFormat::Mistral, r#"[TOOL_CALLS]f[ARGS]{"s": "it's"}[TOOL_CALLS]g[ARGS]{}"#),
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
        "<tool_call>f<arg_key>s</arg_key><arg_value>",
        "</arg_value>",
        "[TOOL_CALLS]f[ARGS]{\"s\": \"",
        "<|tool_call_start|>[f(s='",
        "')",
        "]",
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
            (CallFormat::Keyed, format!("<tool_call>f<arg_key>s</arg_key><arg_value>{text}</arg_value></tool_call>")),
            (CallFormat::Mistral, format!("[TOOL_CALLS]f[ARGS]{}", json!({"s": text}))),
            (CallFormat::Python, format!("<|tool_call_start|>[f(s='{}')]<|tool_call_end|>", text.replace('\\', "\\\\"))),
            (CallFormat::Gemma, format!("<|tool_call>call:f{{s:<|\"|>{text}<|\"|>}}<tool_call|>")),
        ] {
            let deltas = split(splitter(format, false), &call, size);
            let [Call(_), Arguments(arguments)] = &deltas[..] else { panic!("{deltas:?}") };
            prop_assert_eq!(serde_json::from_str::<Value>(arguments).unwrap(), json!({"s": text}));
        }
    }
}
