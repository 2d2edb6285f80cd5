//! Finds model folders, and gives each an id.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use perch_checkpoint::is_model_dir;

/// Reaches `publisher/model`, as LM Studio lays its folder out.
const DEPTH: usize = 2;
const HUB_PREFIX: &str = "models--";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Found {
    pub dir: PathBuf,
    /// `org/repo`, or `parent/folder`.
    pub long_name: String,
    pub name: String,
}

/// Where two models have one name, the earlier folder keeps it, and the later is `parent--folder`.
pub(crate) fn discover<'a>(folders: impl Iterator<Item = &'a Path>) -> BTreeMap<String, Found> {
    let mut candidates = Vec::new();
    folders.for_each(|folder| visit(folder, DEPTH, &mut candidates));
    let (mut models, mut seen) = (BTreeMap::new(), HashSet::new());
    for (id, found) in candidates {
        if !seen.insert((id.clone(), fs::canonicalize(&found.dir).ok())) {
            continue;
        }
        let long = found.long_name.replace('/', "--");
        let numbered = (2..).map(|number| format!("{long}-{number}"));
        let free =
            [id, long.clone()].into_iter().chain(numbered).find(|id| !models.contains_key(id));
        models.extend(free.map(|id| (id, found)));
    }
    models
}

fn visit(dir: &Path, depth: usize, found: &mut Vec<(String, Found)>) {
    let name = name_of(dir);
    if let Some(id) = name.strip_prefix(HUB_PREFIX) {
        let long_name = id.replacen("--", "/", 1);
        let name = long_name.rsplit('/').next().unwrap_or(id).to_owned();
        let snapshot = snapshot(dir).filter(|dir| is_model_dir(dir));
        found.extend(snapshot.map(|dir| (id.to_owned(), Found { dir, long_name, name })));
    } else if is_model_dir(dir) && (depth < DEPTH || dir.join("config.json").exists()) {
        let long_name = format!("{}/{name}", name_of(dir.parent().unwrap_or(dir)));
        found.push((name.clone(), Found { dir: dir.to_owned(), long_name, name }));
    } else if depth > 0 {
        let is_other_repo =
            |name: &str| name.starts_with("datasets--") || name.starts_with("spaces--");
        for child in subfolders(dir).iter().filter(|child| !is_other_repo(&name_of(child))) {
            visit(child, depth - 1, found);
        }
    }
}

/// The folder in a Hugging Face cache that this is a snapshot of.
pub(super) fn repository(dir: &Path) -> Option<&Path> {
    let snapshots = dir.parent().filter(|parent| parent.ends_with("snapshots"))?;
    snapshots.parent().filter(|repo| name_of(repo).starts_with(HUB_PREFIX))
}

/// The revision that `main` names, or else the newest.
fn snapshot(repo: &Path) -> Option<PathBuf> {
    let main = fs::read_to_string(repo.join("refs/main")).unwrap_or_default();
    let changed = |dir: &PathBuf| fs::metadata(dir).and_then(|dir| dir.modified()).ok();
    let snapshots = subfolders(&repo.join("snapshots")).into_iter();
    snapshots.max_by_key(|dir| (is_model_dir(dir), name_of(dir) == main.trim(), changed(dir)))
}

fn subfolders(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut folders: Vec<_> =
        paths.filter(|path| path.is_dir() && !name_of(path).starts_with('.')).collect();
    folders.sort();
    folders
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_nested_and_hub_folders_get_distinct_ids() {
        let root = tempfile::tempdir().unwrap();
        let hub = "models--org--repo/snapshots";
        for dir in [
            "a",
            "pub/a",
            "pub/b",
            ".hidden/c",
            "x/y/too-deep",
            &format!("{hub}/111"),
            &format!("{hub}/222"),
        ] {
            fs::create_dir_all(root.path().join(dir)).unwrap();
            fs::write(root.path().join(dir).join("config.json"), "{}").unwrap();
        }
        fs::create_dir(root.path().join("models--org--repo/refs")).unwrap();
        fs::write(root.path().join("models--org--repo/refs/main"), "111\n").unwrap();

        let models = discover([root.path(), &root.path().join("a")].into_iter());
        assert_eq!(models.keys().collect::<Vec<_>>(), ["a", "b", "org--repo", "pub--a"]);
        assert!(models["org--repo"].dir.ends_with("111"));
        assert_eq!(models["org--repo"].long_name, "org/repo");
    }
}
