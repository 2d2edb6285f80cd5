//! Finds the tool that a model means when it gets the name slightly wrong.

use super::Tool;

/// What stands between a namespace and a name.
const SEPARATORS: [char; 3] = [':', '.', '/'];

/// The same for `Files.Find-All` and `files__find_all`.
fn simplified(name: &str) -> String {
    name.to_lowercase().replace("__", ".").replace(SEPARATORS, ".").replace('-', "_")
}

/// The tools that `written` may stand for: the one of that name, or else those that differ from it
/// in case and punctuation, in a prefix that the model made up, or in a namespace that it left out.
pub(super) fn candidates<'a>(written: &str, tools: &'a [Tool]) -> Vec<&'a Tool> {
    let (simple, separators) = (simplified(written), written.match_indices(SEPARATORS));
    let tails: Vec<&str> = separators.take(8).map(|(at, _)| &written[at + 1..]).collect();
    let rules: [&dyn Fn(&str) -> bool; 4] = [
        &|name| name == written,
        &|name| simplified(name) == simple,
        &|name| tails.contains(&name),
        &|name| simplified(name).strip_suffix(&simple).is_some_and(|rest| rest.ends_with('.')),
    ];
    let matching = |rule: &&dyn Fn(&str) -> bool| {
        Some(tools.iter().filter(|tool| rule(&tool.name)).collect::<Vec<_>>())
            .filter(|found| !found.is_empty())
    };
    rules.iter().find_map(matching).unwrap_or_default()
}
