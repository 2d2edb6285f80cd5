//! The tools of a Messages request.

use perch_pool::{ChatRequest, Part, Result, Tool, ToolChoice};

use super::client_tools;
use crate::fields::Fields;
use crate::tools::{hosted, tool};

/// Tools with `defer_loading`, which the model is told of once a `tool_reference` names them.
#[derive(Default)]
pub(super) struct Deferred {
    waiting: Vec<Tool>,
    pub referenced: Vec<Tool>,
}

impl Deferred {
    /// The text that stands for a `tool_reference` block.
    pub fn refer_to(&mut self, name: &str) -> Part {
        self.referenced.extend(self.waiting.extract_if(.., |tool| tool.name == name));
        Part::Text(match self.referenced.iter().find(|tool| tool.name == name) {
            Some(tool) => tool.definition(),
            None => format!("See the function {name:.130}."),
        })
    }
}

pub(super) fn read(body: &Fields, request: &mut ChatRequest) -> Result<Deferred> {
    read_choice(body, request)?;
    let (mut tools, mut left_out, mut is_search_hosted) = (Vec::new(), None, false);
    for fields in body.children("tools")? {
        let kind = fields.get("type")?.unwrap_or("custom");
        let own = match kind {
            "custom" => Some(tool(&fields, "input_schema")?),
            _ => client_tools::define(kind, &fields)?,
        };
        let Some(own) = own else {
            is_search_hosted |= kind.starts_with("tool_search");
            left_out.get_or_insert(hosted(&fields));
            continue;
        };
        let is_chosen =
            matches!(&request.demands.tool_choice, ToolChoice::Named(name) if *name == own.name);
        tools.push(Tool { is_deferred: fields.flag("defer_loading")? && !is_chosen, ..own });
    }
    if let Some(failure) = left_out.filter(|_| tools.is_empty()) {
        return Err(failure);
    }
    // With no tool to search with, nothing would ever refer to them.
    if is_search_hosted || tools.iter().all(|tool| tool.is_deferred) {
        tools.iter_mut().for_each(|tool| tool.is_deferred = false);
    }
    let waiting = tools.extract_if(.., |tool| tool.is_deferred).collect();
    request.conversation.tools = tools;
    Ok(Deferred { waiting, referenced: Vec::new() })
}

fn read_choice(body: &Fields, request: &mut ChatRequest) -> Result<()> {
    let Some(choice) = body.child("tool_choice")? else { return Ok(()) };
    request.demands.is_single_call = choice.flag("disable_parallel_tool_use")?;
    request.demands.tool_choice = match choice.require("type")? {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(choice.require("name")?),
        _ => return Err(choice.invalid("type", "must be auto, none, any or tool")),
    };
    Ok(())
}
