//! The tools of a Responses request. Models know only functions with plain names, so namespaces
//! are flattened, a free-form tool becomes a function of one string, and calls are turned back.

use std::collections::HashMap;

use perch_pool::{Failure, Result, Tool};
use serde_json::{Value, json};

use crate::fields::Fields;
use crate::tools::{hosted, tool};

/// The client-run `tool_search` has no name of its own.
pub(super) const SEARCH: &str = "tool_search";
/// The parameter that holds a free-form tool's text.
pub(super) const INPUT: &str = "input";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum CallKind {
    Function,
    Custom,
    Search,
}

/// A tool as the client knows it.
#[derive(Debug, Clone)]
pub(super) struct Origin {
    pub kind: CallKind,
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Debug, Default)]
pub(super) struct Toolbox {
    pub tools: Vec<Tool>,
    /// By the name that the model sees.
    origins: HashMap<String, Origin>,
    /// The first hosted tool. Such tools are left out.
    left_out: Option<Failure>,
}

/// The name that the model sees.
pub(super) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) if namespace.ends_with(['_', '.']) => format!("{namespace}{name}"),
        Some(namespace) if !namespace.is_empty() => format!("{namespace}__{name}"),
        _ => name.to_owned(),
    }
}

impl Toolbox {
    pub fn read(body: &Fields) -> Result<Self> {
        let (mut toolbox, listed) = (Self::default(), body.children("tools")?);
        // Without a search that the client runs, nothing would ever load a deferred tool.
        let skips_deferred = listed.iter().any(is_client_search);
        for fields in &listed {
            toolbox.add(fields, None, skips_deferred)?;
        }
        match toolbox.left_out.take() {
            Some(failure) if toolbox.tools.is_empty() => Err(failure),
            _ => Ok(toolbox),
        }
    }

    /// Adds the `tools` of an input item. Gives the text that tells the model of them.
    pub fn load(&mut self, item: &Fields) -> Result<String> {
        let (known, mut definitions) = (self.tools.len(), Vec::new());
        for fields in item.children("tools")? {
            definitions.extend(self.add(&fields, None, false)?);
        }
        self.tools[known..].iter_mut().for_each(|tool| tool.is_deferred = true);
        Ok(if definitions.is_empty() {
            "No tools were found.".into()
        } else {
            definitions.join("\n")
        })
    }

    /// Gives the definition of each tool that `fields` holds.
    fn add(
        &mut self,
        fields: &Fields,
        namespace: Option<&Fields>,
        skips_deferred: bool,
    ) -> Result<Vec<String>> {
        let (kind, mut own) = match fields.get("type")?.unwrap_or("function") {
            _ if skips_deferred && fields.flag("defer_loading")? => return Ok(Vec::new()),
            "function" => (
                CallKind::Function,
                tool(fields.child("function")?.as_ref().unwrap_or(fields), "parameters")?,
            ),
            "custom" => (CallKind::Custom, free_form(fields)?),
            _ if is_client_search(fields) => (CallKind::Search, search(fields)?),
            "namespace" if namespace.is_none() => {
                let members = fields.children("tools")?;
                let each = members.iter().map(|own| self.add(own, Some(fields), skips_deferred));
                return Ok(each.collect::<Result<Vec<_>>>()?.concat());
            }
            _ => {
                self.left_out.get_or_insert_with(|| hosted(fields));
                return Ok(Vec::new());
            }
        };
        let group = namespace.map(|own| own.require::<String>("name")).transpose()?;
        let is_first =
            self.tools.last().is_none_or(|last| self.origins[&last.name].namespace != group);
        if let Some(about) =
            namespace.filter(|_| is_first).and_then(|own| own.raw("description").as_str())
        {
            own.description = format!("{about}\n\n{}", own.description).trim().to_owned();
        }
        let name = flat_name(group.as_deref(), &own.name);
        let origin =
            Origin { kind, namespace: group, name: std::mem::replace(&mut own.name, name) };
        let definition = own.definition();
        if !self.origins.contains_key(&own.name) {
            self.origins.insert(own.name.clone(), origin);
            self.tools.push(own);
        }
        Ok(vec![definition])
    }

    /// The tools that an entry of `tool_choice` stands for.
    pub fn chosen(&self, entry: &Fields) -> Result<Vec<String>> {
        let entry = &entry.child("function")?.unwrap_or(entry.clone());
        let matching = |is_meant: &dyn Fn(&Origin) -> bool| -> Vec<String> {
            let names = self.tools.iter().map(|tool| tool.name.clone());
            names.filter(|name| is_meant(&self.origins[name])).collect()
        };
        Ok(match entry.get("type")?.unwrap_or("function") {
            "function" | "custom" => {
                let (namespace, name) = (entry.get("namespace")?, entry.require("name")?);
                let flat = flat_name(namespace, name);
                match matching(&|origin| origin.name == name) {
                    only if only.len() == 1 && namespace.is_none() => only,
                    _ => vec![flat],
                }
            }
            "namespace" => {
                matching(&|origin| origin.namespace.as_deref() == entry.raw("name").as_str())
            }
            SEARCH => matching(&|origin| origin.kind == CallKind::Search),
            _ => Vec::new(),
        })
    }

    /// A name that is not on offer counts as a plain function's.
    pub fn origin(&self, name: &str) -> Origin {
        let plain = || Origin { kind: CallKind::Function, namespace: None, name: name.into() };
        self.origins.get(name).cloned().unwrap_or_else(plain)
    }
}

fn is_client_search(fields: &Fields) -> bool {
    fields.raw("type") == SEARCH && fields.raw("execution") == "client"
}

fn search(fields: &Fields) -> Result<Tool> {
    Ok(Tool {
        name: SEARCH.into(),
        description: fields.get("description")?.unwrap_or_default(),
        parameters: fields
            .get("parameters")?
            .unwrap_or(json!({"type": "object", "properties": {}})),
        ..Tool::default()
    })
}

/// The model is shown the tool's grammar, and is not held to it.
fn free_form(fields: &Fields) -> Result<Tool> {
    let format = fields.raw("format");
    let about = match (format["syntax"].as_str(), format["definition"].as_str()) {
        (Some(syntax), Some(grammar)) => {
            format!("The tool's raw text, in this {syntax} grammar:\n{grammar}")
        }
        _ => "The tool's raw text".into(),
    };
    let properties = json!({INPUT: {"type": "string", "description": about}});
    Ok(Tool {
        name: fields.require("name")?,
        description: fields.get("description")?.unwrap_or_default(),
        parameters: json!({"type": "object", "properties": properties, "required": [INPUT]}),
        ..Tool::default()
    })
}

/// The text of a free-form call. A model may give its one parameter another name.
pub(super) fn free_form_text(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    let only =
        parsed.as_object().filter(|fields| fields.len() == 1).and_then(|own| own.values().next());
    parsed.get(INPUT).or(only).and_then(Value::as_str).unwrap_or(arguments).to_owned()
}
