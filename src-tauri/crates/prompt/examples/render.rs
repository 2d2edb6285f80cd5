//! Renders a chat template: `render TEMPLATE < variables.json`. The input is a list of objects,
//! and the output has, for each, `{"text": …}` or `{"error": …}`.

use std::error::Error;

use perch_prompt::ChatTemplate;
use serde_json::{Map, Value, json};

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("name a template file")?;
    let template = ChatTemplate::new(&std::fs::read_to_string(path)?)?;
    let cases: Vec<Map<String, Value>> = serde_json::from_reader(std::io::stdin())?;
    let results = cases.iter().map(|variables| match template.render(variables) {
        Ok(text) => json!({"text": text}),
        Err(error) => json!({"error": error.to_string()}),
    });
    println!("{}", results.collect::<Value>());
    Ok(())
}
