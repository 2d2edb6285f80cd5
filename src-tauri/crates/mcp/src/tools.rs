//! The tools that servers list, and the names under which the model sees them.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::Value;

use crate::OfferedTool;
use crate::limits::{DESCRIPTION_BYTES, SCHEMA_BYTES, TOOL_NAME_BYTES, TOOLS, cut, excerpt};

const MAX_OFFERED_NAME: usize = 64;

pub struct Tool {
    pub description: String,
    pub parameters: Value,
}

/// One server's.
#[derive(Default)]
pub struct Tools {
    /// Sorted, since a server may list them in another order each time.
    pub usable: BTreeMap<String, Tool>,
    /// A sentence for each of the others.
    pub left_out: Vec<String>,
}

impl Tools {
    pub fn add(&mut self, tool: rmcp::model::Tool) -> Result<(), String> {
        if self.usable.len() + self.left_out.len() == TOOLS {
            return Err(format!("listed more than {TOOLS} tools and was stopped"));
        }
        let (name, parameters) = (tool.name.to_string(), tool.schema_as_json_value());
        let cause = if name.is_empty() || name.len() > TOOL_NAME_BYTES {
            format!("its name is not 1 to {TOOL_NAME_BYTES} bytes long")
        } else if parameters.to_string().len() > SCHEMA_BYTES {
            format!("its schema is larger than {} KB", SCHEMA_BYTES >> 10)
        } else if let Entry::Vacant(place) = self.usable.entry(name.clone()) {
            let description = tool.description.unwrap_or_default();
            let description = cut(description.trim(), DESCRIPTION_BYTES).to_owned();
            place.insert(Tool { description, parameters });
            return Ok(());
        } else {
            "another tool has its name".to_owned()
        };
        self.left_out.push(format!("“{}” is left out: {cause}.", excerpt(name)));
        Ok(())
    }

    /// Without names, which `assign_names` gives.
    pub fn offered(&self, server: &str) -> impl Iterator<Item = OfferedTool> {
        self.usable.iter().map(move |(name, tool)| OfferedTool {
            name: String::new(),
            server: server.to_owned(),
            tool: name.clone(),
            description: tool.description.clone(),
            parameters: tool.parameters.clone(),
        })
    }
}

/// A tool keeps its own name, which its description may use, unless another tool has it too.
pub fn assign_names(tools: &mut [OfferedTool]) {
    let mut counts = HashMap::<_, usize>::new();
    tools.iter().for_each(|tool| *counts.entry(plain(&tool.tool)).or_default() += 1);
    let mut taken = HashSet::new();
    for tool in tools {
        let mut stem = plain(&tool.tool);
        if counts[&stem] > 1 {
            stem = plain(&format!("{}_{stem}", cut(&plain(&tool.server), 24)));
        }
        tool.name = stem.clone();
        let mut number = 1;
        while !taken.insert(tool.name.clone()) {
            number += 1;
            tool.name = format!("{}_{number}", cut(&stem, MAX_OFFERED_NAME - 4));
        }
    }
}

fn plain(name: &str) -> String {
    let replace = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    name.chars().map(replace).take(MAX_OFFERED_NAME).collect()
}
