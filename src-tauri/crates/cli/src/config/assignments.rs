//! From `KEY=VALUE` arguments to a patch of settings. The setting's type decides how its value is
//! read, so `model_alias=123` is text and `top_k=123` is a number.

use anyhow::{Context, Result, bail, ensure};
use perch_pool::ModelSettings;
use serde_json::{Map, Value, json};

use super::setting_names;

/// The one setting whose value is a sentence, which the shell splits into words if it is unquoted.
const SENTENCE: &str = "system_prompt";

pub fn parse(arguments: &[String]) -> Result<Map<String, Value>> {
    let known = setting_names();
    let mut typed: Vec<(String, String)> = Vec::new();
    for argument in arguments {
        match (argument.split_once('='), typed.last_mut()) {
            (Some((key, value)), _) => typed.push((key.trim().replace('-', "_"), value.into())),
            (None, Some((key, value))) if key == SENTENCE && !known.contains(argument) => {
                *value = format!("{value} {argument}").trim_start().into();
            }
            (None, _) => bail!(
                "{argument:?} is not KEY=VALUE. Write a setting as in `temperature=0.7`, and \
                 quote a value that has spaces."
            ),
        }
    }
    let read = |(key, text): (String, String)| {
        let names = known.join(", ");
        ensure!(known.contains(&key), "There is no setting `{key}`. The settings are {names}.");
        let value = value_of(&key, &text)?;
        Ok((key, value))
    };
    typed.into_iter().map(read).collect()
}

/// Ranges are not checked here: Perch does that when it applies the patch.
fn value_of(key: &str, text: &str) -> Result<Value> {
    // Asking the type itself means that a new setting needs no change here.
    let takes = |value: Value| serde_json::from_value::<ModelSettings>(json!({key: value})).is_ok();
    let word = text.trim().to_lowercase();
    let (value, expected) = match () {
        _ if text.is_empty() || text == "null" => return Ok(Value::Null),
        _ if takes(json!("any text")) => return Ok(text.into()),
        _ if takes(json!(true)) => (switch(&word).map(Value::from), "true or false"),
        _ if takes(json!(0.5)) => {
            let number = word.parse::<f64>().ok().filter(|number| number.is_finite());
            (number.map(Value::from), "a number, such as 0.7")
        }
        _ if takes(json!(1)) => {
            (word.parse::<u32>().ok().map(Value::from), "a whole number from 0 to 4294967295")
        }
        _ if takes(json!({})) => {
            let object = serde_json::from_str(text).ok().filter(Value::is_object);
            (object, r#"a JSON object, quoted for the shell, such as '{"name": true}'"#)
        }
        // One of a few words, which Perch lists if this is not among them.
        _ => return Ok(word.into()),
    };
    value.with_context(|| format!("`{key}` must be {expected}, and is {text:?}."))
}

fn switch(word: &str) -> Option<bool> {
    match word {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parsed(arguments: &[&str]) -> Result<Value> {
        parse(&arguments.iter().map(|&word| word.to_owned()).collect::<Vec<_>>()).map(Value::from)
    }

    #[test]
    fn a_value_is_read_as_its_setting_needs() {
        for (typed, expected) in [
            (&["temperature=.7", "top-k=40"][..], json!({"temperature": 0.7, "top_k": 40})),
            (&["is_pinned=True", "truncate=off"], json!({"is_pinned": true, "truncate": false})),
            (&["model_alias=123"], json!({"model_alias": "123"})),
            (&["model_type_override=VLM"], json!({"model_type_override": "vlm"})),
            (
                &["system_prompt=Be", "brief", "top_p="],
                json!({"system_prompt": "Be brief", "top_p": null}),
            ),
            (
                &["system_prompt=1+1=2", "min_p=null"],
                json!({"system_prompt": "1+1=2", "min_p": null}),
            ),
            (&[r#"chat_template_kwargs={"a":1}"#], json!({"chat_template_kwargs": {"a": 1}})),
        ] {
            assert_eq!(parsed(typed).unwrap(), expected);
        }
        for refused in
            [&["temperature=nan"][..], &["top_k", "4"], &["system_prompt=Hi", "top_k", "4"]]
        {
            assert!(parsed(refused).is_err(), "{refused:?}");
        }
    }

    proptest! {
        #[test]
        fn a_value_is_kept_as_its_type_or_refused_by_name(
            key in prop::sample::select(setting_names()),
            text in "-?[0-9]{1,11}|[0-9]?\\.[0-9]|true|inf|llm|\\{\\}|\\PC{1,3}",
        ) {
            let applied = parse(&[format!("{key}={text}")])
                .and_then(|patch| Ok(ModelSettings::default().patched(&patch)?));
            match applied {
                Ok(settings) => prop_assert!(!settings.fields()[&key].is_null()),
                Err(error) => prop_assert!(error.to_string().contains(&key)),
            }
        }
    }
}
