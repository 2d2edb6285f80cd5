//! A server as the form in Settings shows it.

use serde::{Deserialize, Serialize};
use specta::Type;

use crate::Error;
use crate::config::{Endpoint, Launch, Pairs, Program, Target, about, check_name};

const SHELL_OPERATORS: [&str; 9] = ["|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Type)]
pub struct McpForm {
    pub name: String,
    pub target: McpTarget,
    /// In seconds.
    pub timeout: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Type)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum McpTarget {
    Stdio { command_line: String, env: Vec<McpPair>, cwd: String },
    Http { url: String, headers: Vec<McpPair> },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Type)]
pub struct McpPair {
    pub name: String,
    pub value: String,
}

impl McpForm {
    pub(crate) fn of(name: &str, launch: &Launch) -> Self {
        let list = |pairs: &Pairs| {
            pairs.clone().into_iter().map(|(name, value)| McpPair { name, value }).collect()
        };
        let target = match &launch.target {
            Target::Stdio(Program { command, args, env, cwd }) => {
                let words = [command].into_iter().chain(args).map(String::as_str);
                let line = shlex::Quoter::new().allow_nul(true).join(words);
                McpTarget::Stdio {
                    command_line: line.unwrap_or_default(),
                    env: list(env),
                    cwd: cwd.clone().unwrap_or_default(),
                }
            }
            Target::Http(Endpoint { url, headers }) => {
                McpTarget::Http { url: url.clone(), headers: list(headers) }
            }
        };
        Self { name: name.to_owned(), target, timeout: launch.timeout }
    }

    pub(crate) fn read(self) -> Result<(String, Launch), Error> {
        let name = self.name.trim().to_owned();
        check_name(&name)?;
        let launch = read_target(self.target)
            .map(|target| Launch { target, timeout: self.timeout })
            .and_then(|launch| launch.check().map(|()| launch))
            .map_err(|cause| about(&name, &cause))?;
        Ok((name, launch))
    }
}

fn read_target(target: McpTarget) -> Result<Target, String> {
    Ok(match target {
        McpTarget::Stdio { command_line, env, cwd } => {
            let (command, args) = split_command(&command_line)?;
            let cwd = Some(cwd.trim().to_owned()).filter(|cwd| !cwd.is_empty());
            Target::Stdio(Program { command, args, env: read_pairs(env)?, cwd })
        }
        McpTarget::Http { url, headers } => {
            Target::Http(Endpoint { url: url.trim().to_owned(), headers: read_pairs(headers)? })
        }
    })
}

fn read_pairs(list: Vec<McpPair>) -> Result<Pairs, String> {
    let mut pairs = Pairs::new();
    for McpPair { name, value } in list {
        let name = name.trim();
        let is_blank = name.is_empty() && value.is_empty();
        if !is_blank && pairs.insert(name.to_owned(), value).is_some() {
            return Err(format!("has {name} twice"));
        }
    }
    Ok(pairs)
}

/// Splits it as a shell would, and refuses what only a shell could do.
pub(crate) fn split_command(line: &str) -> Result<(String, Vec<String>), String> {
    let words = shlex::split(line).ok_or("has a quote in its command that is not closed")?;
    let is_bare = |word: &&String| line.split_whitespace().any(|typed| typed == *word);
    if let Some(word) = words.iter().filter(is_bare).find(|w| SHELL_OPERATORS.contains(&w.as_str()))
    {
        return Err(format!(
            "has {word} in its command, which runs without a shell. Use sh -c '…'"
        ));
    }
    let (command, args) = words.split_first().ok_or("has no command")?;
    if command.split_once('=').is_some_and(|(name, _)| !name.contains('/')) {
        return Err("sets a variable in its command. Put it with the environment variables".into());
    }
    Ok((command.clone(), args.to_vec()))
}
