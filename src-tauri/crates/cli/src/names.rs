//! From what the user typed to one of the models in a list of `/v1/models` entries.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde_json::Value;

pub struct Match<'a> {
    pub entry: &'a Value,
    /// What follows the colon in `model:profile`. The profile may not exist.
    pub profile: Option<&'a str>,
    /// False if the user typed only part of the name, or typed it in another case.
    pub is_exact: bool,
}

impl Match<'_> {
    pub fn id(&self) -> &str {
        field(self.entry, "id")
    }

    /// The id, with the profile if there is one.
    pub fn name(&self) -> String {
        self.profile.map_or(self.id().to_owned(), |profile| format!("{}:{profile}", self.id()))
    }
}

/// The whole name of the model that `name` means: by id, alias, `org/repo` or folder, or else by a
/// part of its id or alias. `None` if no model matches, and an error that lists them if several do.
pub fn resolve(name: &str, entries: &[Value]) -> Result<Option<String>> {
    Ok(find(name, entries)?.map(|found| found.name()))
}

/// As [`resolve`], with the model's entry.
pub fn find<'a>(name: &'a str, entries: &'a [Value]) -> Result<Option<Match<'a>>> {
    let models = distinct_models(entries);
    if let Some(dir) = as_folder(name) {
        let is_there = |entry: &&Value| {
            std::fs::canonicalize(field(entry, "path")).is_ok_and(|path| path == dir)
        };
        let entry = models.into_iter().find(is_there);
        return Ok(entry.map(|entry| Match { entry, profile: None, is_exact: true }));
    }
    // A model's own name may hold a colon, so the whole is tried before `model:profile`.
    let with_profile = name.rsplit_once(':').map(|(model, profile)| (model, Some(profile)));
    let readings = [(name, None)].into_iter().chain(with_profile);
    let readings = readings.filter(|(model, _)| !model.is_empty());
    for (model, profile) in readings.clone() {
        if let Some(entry) = by_whole_name(model, &models) {
            return Ok(Some(Match { entry, profile, is_exact: true }));
        }
    }
    // `org/repo` is a repository to download, even if `org/repo-4bit` is here.
    for (model, profile) in readings.filter(|(model, _)| !model.contains('/')) {
        if let Some(entry) = by_part(model, &models)? {
            return Ok(Some(Match { entry, profile, is_exact: false }));
        }
    }
    Ok(None)
}

/// The real path, if `name` is the path of a model's folder. A bare word is never a path.
pub fn as_folder(name: &str) -> Option<PathBuf> {
    let is_folder = name.contains('/') && Path::new(name).join("config.json").exists();
    std::fs::canonicalize(name).ok().filter(|_| is_folder)
}

/// One entry for each model. Its profiles and aliases follow it in the list, with the same path.
pub fn distinct_models(entries: &[Value]) -> Vec<&Value> {
    let mut seen = HashSet::new();
    let is_new = |entry: &&Value| {
        let identity = entry["path"].as_str().unwrap_or(field(entry, "id"));
        entry["profile_of"].is_null() && seen.insert(identity.to_owned())
    };
    entries.iter().filter(is_new).collect()
}

fn field<'a>(entry: &'a Value, name: &str) -> &'a str {
    entry[name].as_str().unwrap_or_default()
}

/// In the catalog's order of precedence.
fn by_whole_name<'a>(name: &str, models: &[&'a Value]) -> Option<&'a Value> {
    let first = |matches: &dyn Fn(&Value) -> bool| models.iter().copied().find(|own| matches(own));
    let with_parent = format!("/{name}");
    first(&|entry| entry["id"] == name)
        .or_else(|| first(&|entry| entry["alias"] == name))
        .or_else(|| {
            let is_pair = name.matches('/').count() == 1;
            first(&|entry| is_pair && field(entry, "path").ends_with(&with_parent))
        })
        .or_else(|| first(&|entry| entry["id"] == name.replacen('/', "--", 1)))
}

/// Case is ignored. A whole name, or a whole repository name, beats the names that contain it.
fn by_part<'a>(part: &str, models: &[&'a Value]) -> Result<Option<&'a Value>> {
    let wanted = part.to_lowercase();
    let matching = |matches: &dyn Fn(&str) -> bool| -> Vec<&Value> {
        let has_name = |entry: &&Value| {
            ["id", "alias", "name"].iter().any(|name| matches(&field(entry, name).to_lowercase()))
        };
        models.iter().copied().filter(has_name).collect()
    };
    let whole = matching(&|name| name == wanted);
    let found = if whole.is_empty() { matching(&|name| name.contains(&wanted)) } else { whole };
    if found.len() > 1 {
        let ids: Vec<&str> = found.iter().map(|entry| field(entry, "id")).collect();
        bail!("{part:?} matches several models. Name one of them:\n  {}", ids.join("\n  "));
    }
    Ok(found.first().copied())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn names_are_read_as_people_type_them() {
        let entries = [
            json!({"id": "org--Qwen3-4B", "name": "Qwen3-4B", "path": "/hub/1", "alias": "work"}),
            json!({"id": "org--Qwen3-4B:fast", "path": "/hub/1", "profile_of": "org--Qwen3-4B"}),
            json!({"id": "work", "path": "/hub/1"}),
            json!({"id": "org--Qwen3-4B-8bit", "name": "Qwen3-4B-8bit", "path": "/hub/2"}),
            json!({"id": "gemma:2b", "path": "/models/gemma:2b"}),
        ];
        for (typed, meant) in [
            ("org/Qwen3-4B", Some("org--Qwen3-4B")),
            ("qwen3-4b", Some("org--Qwen3-4B")),
            ("wor", Some("org--Qwen3-4B")),
            ("work:fast", Some("org--Qwen3-4B:fast")),
            ("8BIT:new", Some("org--Qwen3-4B-8bit:new")),
            ("mma:2", Some("gemma:2b")),
            ("models/gemma:2b", Some("gemma:2b")),
            ("org/Qwen3", None),
            ("fast", None),
            (":fast", None),
            ("", None),
        ] {
            assert_eq!(resolve(typed, &entries).unwrap().as_deref(), meant, "{typed}");
        }
    }

    proptest! {
        #[test]
        fn a_part_names_a_model_only_if_it_is_whole_or_in_no_other(
            ids in prop::collection::btree_set("[ab]{1,4}", 0..5),
            typed in "[ab]{1,3}",
        ) {
            let entries: Vec<Value> = ids.iter().map(|id| json!({"id": id})).collect();
            let holders: Vec<&String> = ids.iter().filter(|id| id.contains(&typed)).collect();
            match resolve(&typed, &entries) {
                found if ids.contains(&typed) => prop_assert_eq!(found.unwrap(), Some(typed)),
                Ok(found) => prop_assert_eq!(Vec::from_iter(&found), holders),
                Err(error) => {
                    let error = error.to_string();
                    let listed: Vec<&str> = error.lines().skip(1).map(str::trim).collect();
                    prop_assert!(holders.len() > 1);
                    prop_assert_eq!(listed, holders);
                }
            }
        }
    }
}
