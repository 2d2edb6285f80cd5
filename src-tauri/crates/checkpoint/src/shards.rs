//! Decides which files of a folder are the weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path};

use crate::{Error, NPZ_FILE, Result, read_json};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";

#[derive(Debug, Default)]
pub(crate) struct Shards {
    /// Relative to the folder.
    pub files: BTreeSet<String>,
    /// The index's word on which file has each tensor; empty without a valid index.
    pub owners: BTreeMap<String, String>,
}

pub(crate) fn find(dir: &Path) -> Result<Shards> {
    let index = read_index(dir);
    let missing = match &index {
        Ok(index) => index.files.iter().filter(|file| !dir.join(file).is_file()).cloned().collect(),
        Err(_) => Vec::new(),
    };
    let index = match index {
        Ok(index) if !index.files.is_empty() && missing.is_empty() => return Ok(index),
        other => other,
    };

    // Converters often leave the source's index beside shards of their own.
    let names = file_names(dir);
    let unindexed = |files| Ok(Shards { files, owners: BTreeMap::new() });
    if names.contains(SINGLE) {
        return unindexed([SINGLE.to_owned()].into());
    }
    let sets = numbered_sets(&names);
    if let Some((_, files)) = sets.iter().find(|((_, total), files)| files.len() == *total) {
        return unindexed(files.clone());
    }
    if let Some(((_, total), files)) = sets.first_key_value() {
        return Err(Error::Unfinished(format!("{} of {total} weight files are here", files.len())));
    }
    index?;
    if let Some(file) = missing.first() {
        return Err(Error::Unfinished(format!("{file} is missing")));
    }
    let has_npz = names.contains(NPZ_FILE);
    let loose: BTreeSet<_> = names
        .into_iter()
        .filter(|name| name.ends_with(".safetensors") && !name.starts_with("adapter"))
        .collect();
    if loose.is_empty() && has_npz {
        return unindexed([NPZ_FILE.to_owned()].into());
    }
    if loose.is_empty() {
        return Err(
            foreign_format(dir).unwrap_or(Error::Unfinished("there are no weight files".into()))
        );
    }
    unindexed(loose)
}

fn read_index(dir: &Path) -> Result<Shards> {
    let index = read_json(&dir.join(INDEX))?.unwrap_or_default();
    let mut shards = Shards::default();
    for (tensor, file) in index["weight_map"].as_object().into_iter().flatten() {
        let stays_inside = |file: &&str| {
            Path::new(file)
                .components()
                .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        let Some(file) = file.as_str().filter(stays_inside) else {
            return Err(Error::Broken(format!(
                "{INDEX} points outside the model's folder, to {file}"
            )));
        };
        shards.files.insert(file.to_owned());
        shards.owners.insert(tensor.clone(), file.to_owned());
    }
    Ok(shards)
}

/// Groups `STEM-00001-of-00003.safetensors` by stem and total.
fn numbered_sets(names: &BTreeSet<String>) -> BTreeMap<(&str, usize), BTreeSet<String>> {
    fn set_of(name: &str) -> Option<(&str, usize)> {
        let (head, total) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
        Some((head.rsplit_once('-')?.0, total.parse().ok()?))
    }
    let mut sets: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for name in names {
        if let Some(set) = set_of(name) {
            sets.entry(set).or_default().insert(name.clone());
        }
    }
    sets
}

/// Without hidden files, such as the `._` files that macOS leaves on other file systems.
pub(crate) fn file_names(dir: &Path) -> BTreeSet<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.path().is_file())
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| !name.starts_with('.'))
        .collect()
}

/// Whether any file directly in the folder has it.
pub fn has_extension(dir: &Path, extension: &str) -> bool {
    file_names(dir)
        .iter()
        .any(|name| Path::new(name).extension().is_some_and(|found| found == extension))
}

pub(crate) fn foreign_format(dir: &Path) -> Option<Error> {
    let formats =
        [("gguf", "GGUF"), ("bin", "PyTorch .bin"), ("pth", "PyTorch .pth"), ("onnx", "ONNX")];
    let (_, format) = formats.into_iter().find(|(extension, _)| has_extension(dir, extension))?;
    Some(Error::Unsupported(format!(
        "{format} weights are not supported; use a safetensors or MLX version of this model"
    )))
}
