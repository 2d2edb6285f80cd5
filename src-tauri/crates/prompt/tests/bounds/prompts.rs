//! `scratch_bytes` bounds rendering and tokenizing.

use std::fs;

use perch_prompt::{Conversation, Message, Part, PromptOptions, Prompter, RawInput, Role, Tool};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::heap::{Meter, take_turn};
use crate::{open, tiny_model};

const WINDOW: usize = 1 << 30;
const OPTIONS: PromptOptions = PromptOptions { context_window: WINDOW, max_image_side: None };
/// It indents its JSON, and recurses over a schema.
const TEMPLATE: &str = "{% macro walk(x) %}{% if x is mapping %}{% for k, v in x | items %}{{ k }}\
    {{ walk(v) }}{% endfor %}{% endif %}{% endmacro %}\
    {% for tool in tools or [] %}{{ tool | tojson(indent=4) }}{{ walk(tool) }}{% endfor %}\
    {{ extra | tojson(indent=4) }}{% for m in messages %}<|im_start|>{{ m.role }}\n\
    {% for _ in range(echoes | default(1)) %}{{ m.content }}{% endfor %}\
    {% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}\
    <|im_end|>\n{% endfor %}";

/// Its tokenizer splits at every digit, as Qwen's does, which is the most memory for a byte.
fn prompter() -> Prompter {
    let dir = tempfile::tempdir().unwrap();
    for file in fs::read_dir(tiny_model()).unwrap().flatten() {
        fs::copy(file.path(), dir.path().join(file.file_name())).unwrap();
    }
    let path = dir.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let digits = json!({"type": "Split", "pattern": {"Regex": r"\p{N}"}, "behavior": "Isolated", "invert": false});
    let stages = [digits, tokenizer["pre_tokenizer"].take()];
    tokenizer["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": stages});
    tokenizer["normalizer"] = json!({"type": "NFC"});
    fs::write(path, tokenizer.to_string()).unwrap();
    fs::write(dir.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    open(dir.path())
}

fn check(prompter: &Prompter, conversation: &Conversation) -> perch_prompt::Result<()> {
    let estimate = prompter.scratch_bytes(conversation.text_bytes(), WINDOW)?;
    let meter = Meter::start();
    let outcome = prompter.prompt(conversation, OPTIONS);
    eprintln!(
        "PROMPT {} of {estimate} {:?}",
        meter.peak(),
        outcome.as_ref().map(|p| p.tokens.len())
    );
    assert!(meter.peak() <= estimate, "{} bytes were used, of {estimate}", meter.peak());
    outcome.map(drop)
}

fn with_variable(name: &str, value: Value, text: &str) -> Conversation {
    let mut conversation = Conversation::new(vec![Message::text(Role::User, text)]);
    conversation.template_variables.insert(name.into(), value);
    conversation
}

#[test]
fn wide_and_deep_conversations_stay_within_their_estimate() {
    let (_turn, prompter) = (take_turn(), prompter());
    let text = "[a1 é\u{1}<|]{0,3}";
    let shapes = (0..6, 1..1500usize, 0..100usize, text, any::<bool>());
    proptest!(ProptestConfig::with_cases(36), |((place, width, depth, text, is_list) in shapes)| {
        let wrap = |inner, _| if is_list { json!([inner]) } else { json!({"a": inner}) };
        let value = (0..depth).fold(json!(vec![&text; width / (1 + depth / 10)]), wrap);
        let tool = |parameters| Tool { name: "f".into(), description: text.clone(), parameters, ..Tool::default() };
        let mut conversation = Conversation::new(vec![Message::text(Role::User, &text)]);
        match place {
            0 => conversation.messages = vec![Message::text(Role::User, &text); width],
            1 => conversation.messages[0].parts = vec![Part::Text(text.clone()); width],
            2 => conversation.tools = vec![tool(json!({})); width.min(512)],
            3 => conversation.tools = vec![tool(value)],
            4 => conversation = with_variable("extra", value, &text),
            _ => {
                let calls = json!([{"function": {"name": "f", "arguments": {"a": value}}}]);
                conversation.messages[0].fields.insert("tool_calls".into(), calls);
            }
        }
        prop_assert_eq!(check(&prompter, &conversation), Ok(()));
    });
}

#[test]
fn text_that_splits_at_every_byte_stays_within_its_estimate() {
    let (_turn, prompter) = (take_turn(), prompter());
    // Just past a power of two, where a growing list has the most spare room.
    let text = "7".repeat(33_000);
    // The template writes the shorter text twice, which is about as much as it may.
    let mut conversation = with_variable("echoes", 2.into(), &text[..16_500]);
    conversation.messages[0].fields.insert("unused".into(), text[..4_500].into());
    check(&prompter, &conversation).unwrap();

    let (estimate, meter) = (prompter.scratch_bytes(text.len(), WINDOW).unwrap(), Meter::start());
    prompter.raw_prompt(&RawInput::Text(text), WINDOW).unwrap();
    assert!(meter.peak() <= estimate, "{} bytes were used, of {estimate}", meter.peak());
}

#[test]
fn a_template_that_multiplies_its_input_is_refused_before_tokenizing() {
    let (_turn, prompter) = (take_turn(), prompter());
    let refusal = check(&prompter, &with_variable("echoes", 100.into(), &"7".repeat(1000)));
    assert!(refusal.unwrap_err().to_string().contains("chat template wrote"));
}
