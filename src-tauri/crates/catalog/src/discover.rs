//! Finds model folders.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use perch_checkpoint::{NPZ_FILE, Stamp, has_extension, is_whisper, read_json};

use crate::revision::{preferred, revision_of};

/// Reaches `publisher/model`, as LM Studio lays its folder out.
const DEPTH: usize = 2;
pub(crate) const HUB_PREFIX: &str = "models--";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Found {
    pub dir: PathBuf,
    /// `dir`, or in a Hugging Face cache the repository that it is a snapshot of.
    pub location: PathBuf,
    /// `org/repo`, or `parent/folder`.
    pub long_name: String,
    pub size_bytes: u64,
    /// In a Hugging Face cache.
    pub revision: Option<String>,
}

impl Found {
    fn new(dir: PathBuf, location: &Path) -> Self {
        let (name, parent) = (name_of(location), name_of(location.parent().unwrap_or(location)));
        let in_hub = name.strip_prefix(HUB_PREFIX).map(|id| id.replacen("--", "/", 1));
        let long_name = in_hub.unwrap_or(format!("{parent}/{name}"));
        Self {
            size_bytes: Stamp::of(&dir).size_bytes,
            revision: revision_of(&dir),
            dir,
            location: location.to_owned(),
            long_name,
        }
    }

    pub fn long_id(&self) -> String {
        self.long_name.replace('/', "--")
    }

    /// The first that is free of its folder's name, `parent--folder`, and that with a number.
    pub fn first_name(&self, is_free: impl Fn(&str) -> bool) -> String {
        let (name, long) = (name_of(&self.location), self.long_id());
        let plain = name.strip_prefix(HUB_PREFIX).unwrap_or(&name).to_owned();
        let numbered = (2..).map(|number| format!("{long}-{number}"));
        [plain, long.clone()].into_iter().chain(numbered).find(|name| is_free(name)).unwrap_or(name)
    }
}

/// In the order of the folders. One that is reached twice under one name is listed once.
pub(crate) fn discover(folders: &[PathBuf]) -> Vec<Found> {
    let mut seen = HashSet::new();
    let found = folders.iter().flat_map(|folder| visit(folder, DEPTH));
    found.filter(|own| seen.insert((name_of(&own.location), own.dir.canonicalize().ok()))).collect()
}

/// No stray file hides a folder's models: its subfolders are searched whatever it holds.
fn visit(dir: &Path, depth: usize) -> Vec<Found> {
    if name_of(dir).starts_with(HUB_PREFIX) {
        return Vec::from_iter(
            snapshot(dir).filter(|own| is_model(own)).map(|own| Found::new(own, dir)),
        );
    }
    let is_other_repo =
        |name: String| name.starts_with("datasets--") || name.starts_with("spaces--");
    let children = if depth > 0 { subfolders(dir) } else { Vec::new() };
    let children = children.iter().filter(|child| !is_other_repo(name_of(child)));
    let mut found: Vec<Found> = children.flat_map(|child| visit(child, depth - 1)).collect();
    // An incomplete one is listed to say why it cannot run, unless it is only a loose GGUF file.
    let is_listed = is_complete(dir)
        || found.is_empty() && is_model(dir) && (depth < DEPTH || has_model_config(dir));
    if is_listed {
        found.retain(|nested| is_complete(&nested.dir));
        found.insert(0, Found::new(dir.to_owned(), dir));
    }
    found
}

/// A `config.json` that cannot be read may be a model's, and one that names no architecture is not.
pub(crate) fn has_model_config(dir: &Path) -> bool {
    read_json(&dir.join("config.json")).map_or(true, |config| {
        config.is_some_and(|own| {
            own.get("model_type").or(own.get("architectures")).is_some() || is_whisper(&own)
        })
    })
}

fn is_complete(dir: &Path) -> bool {
    (has_extension(dir, "safetensors") || dir.join(NPZ_FILE).exists()) && has_model_config(dir)
}

/// Whether the folder means to be a model, even one that Perch cannot run.
fn is_model(dir: &Path) -> bool {
    has_model_config(dir)
        || has_extension(dir, "gguf")
        || has_extension(dir, "safetensors") && dir.join("config.json").exists()
}

/// The folder in a Hugging Face cache that this is a snapshot of.
pub(crate) fn repository(dir: &Path) -> Option<&Path> {
    let snapshots = dir.parent().filter(|parent| parent.ends_with("snapshots"))?;
    snapshots.parent().filter(|repo| name_of(repo).starts_with(HUB_PREFIX))
}

/// The revision that was downloaded last, or else `main`, or else the newest.
fn snapshot(repo: &Path) -> Option<PathBuf> {
    let preferred = preferred(repo);
    let rank = |dir: &PathBuf| preferred.iter().rev().rposition(|(_, own)| own == dir);
    let changed = |dir: &PathBuf| fs::metadata(dir).and_then(|dir| dir.modified()).ok();
    let snapshots = subfolders(&repo.join("snapshots")).into_iter();
    snapshots.max_by_key(|dir| (is_model(dir), rank(dir), changed(dir)))
}

fn subfolders(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut folders: Vec<_> =
        paths.filter(|path| path.is_dir() && !name_of(path).starts_with('.')).collect();
    folders.sort();
    folders
}

pub(crate) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn long_names(files: &[&str]) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        for file in files {
            let path = root.path().join("root").join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            let is_unrelated = file.starts_with("pub/config") || file.starts_with("config");
            let text =
                if is_unrelated { r#"{"theme": "dark"}"# } else { r#"{"model_type": "llama"}"# };
            fs::write(path, if file.ends_with("main") { "111\n" } else { text }).unwrap();
        }
        let found = discover(&["root", "root/a"].map(|dir| root.path().join(dir)));
        assert!(found.iter().all(|own| own.dir == own.location || own.dir.ends_with("111")));
        found.into_iter().map(|own| own.long_name).collect()
    }

    #[test]
    fn plain_nested_and_hub_folders_are_found_once() {
        let files = [
            "a/config.json",
            "pub/a/config.json",
            ".hidden/c/config.json",
            "x/y/too-deep/config.json",
            "models--org--repo/snapshots/111/config.json",
            "models--org--repo/snapshots/222/config.json",
            "models--org--repo/refs/main",
        ];
        assert_eq!(long_names(&files), ["root/a", "org/repo", "pub/a"]);
    }

    #[test]
    fn a_stray_file_hides_no_model_and_makes_none() {
        for stray in ["x.gguf", "pub/x.gguf", "config.json", "pub/config.json", "pub/x.safetensors"]
        {
            let files = ["pub/m/config.json", "pub/m/model.safetensors", stray];
            assert_eq!(long_names(&files), ["pub/m"], "{stray}");
        }
        assert!(long_names(&["pub/config.json"]).is_empty());
    }
}
