//! The shape of a chat: its messages and replies with all their versions, and none of their text.

use std::collections::HashMap;

use rusqlite::{Connection, Row};

use crate::columns::{json, optional_json};
use crate::{Error, Exchange, Reply, Result};

pub(crate) struct MessageNode {
    pub id: u32,
    /// The reply that it follows.
    pub parent: Option<u32>,
    pub chosen: u32,
    has_recap: bool,
}

pub(crate) struct ReplyNode {
    pub id: u32,
    pub message: u32,
    pub chosen: u32,
    beside: Option<u32>,
    pub is_empty: bool,
    pub has_ended: bool,
    pub has_failed: bool,
    pub is_setback: bool,
}

impl ReplyNode {
    /// Two replies that were asked for together are one version, named by the first.
    pub fn version(&self) -> u32 {
        self.beside.unwrap_or(self.id)
    }
}

/// Each list is oldest first.
#[derive(Default)]
pub(crate) struct Tree {
    /// By parent.
    messages: HashMap<Option<u32>, Vec<MessageNode>>,
    /// By message.
    replies: HashMap<u32, Vec<ReplyNode>>,
    parents: HashMap<u32, Option<u32>>,
}

impl Tree {
    pub fn read(connection: &Connection, chat: u32) -> Result<Self> {
        let mut tree = Self::default();
        let select =
            "SELECT id, parent, chosen, recap NOT NULL FROM messages WHERE chat = ?1 ORDER BY id";
        let message = |row: &Row| {
            Ok(MessageNode {
                id: row.get(0)?,
                parent: row.get(1)?,
                chosen: row.get(2)?,
                has_recap: row.get(3)?,
            })
        };
        for node in connection.prepare_cached(select)?.query_map([chat], message)? {
            let node = node?;
            tree.parents.insert(node.id, node.parent);
            tree.messages.entry(node.parent).or_default().push(node);
        }
        let select = "SELECT id, message, chosen, beside, is_empty, coalesce(summary, failure) NOT NULL, failure NOT NULL, is_setback
                      FROM replies WHERE chat = ?1 ORDER BY id";
        let reply = |row: &Row| {
            Ok(ReplyNode {
                id: row.get(0)?,
                message: row.get(1)?,
                chosen: row.get(2)?,
                beside: row.get(3)?,
                is_empty: row.get(4)?,
                has_ended: row.get(5)?,
                has_failed: row.get(6)?,
                is_setback: row.get(7)?,
            })
        };
        for node in connection.prepare_cached(select)?.query_map([chat], reply)? {
            let node = node?;
            tree.replies.entry(node.message).or_default().push(node);
        }
        Ok(tree)
    }

    /// The message's versions, itself included. Empty if the chat has no such message.
    pub fn versions(&self, message: u32) -> &[MessageNode] {
        self.parents.get(&message).map_or(&[], |parent| &self.messages[parent])
    }

    pub fn replies(&self, message: u32) -> &[ReplyNode] {
        self.replies.get(&message).map_or(&[], Vec::as_slice)
    }

    pub fn all_replies(&self) -> impl Iterator<Item = &ReplyNode> {
        self.replies.values().flatten()
    }

    pub fn is_followed(&self, reply: u32) -> bool {
        self.messages.contains_key(&Some(reply))
    }

    pub fn chosen_reply(&self, message: u32) -> Option<&ReplyNode> {
        self.replies(message).iter().rev().max_by_key(|reply| reply.chosen)
    }

    /// The chosen messages, in order.
    pub fn path(&self) -> Vec<u32> {
        let after =
            |reply| Some(self.messages.get(&reply)?.iter().max_by_key(|own| own.chosen)?.id);
        let next = |&message: &u32| after(Some(self.chosen_reply(message)?.id));
        std::iter::successors(after(None), next).take(self.parents.len()).collect()
    }

    /// The index in `path` of the first message that the model sees.
    pub fn context_start(&self, path: &[u32]) -> usize {
        let has_recap =
            |&id: &u32| self.versions(id).iter().any(|own| own.id == id && own.has_recap);
        path.iter().rposition(has_recap).unwrap_or(0)
    }

    pub fn exchange(&self, connection: &Connection, id: u32) -> Result<Exchange> {
        let chosen = self.chosen_reply(id).ok_or(Error::Missing("reply"))?;
        let others = || self.replies(id).iter().filter(|own| own.version() != chosen.version());
        let beside = self
            .replies(id)
            .iter()
            .find(|own| own.version() == chosen.version() && own.id != chosen.id);
        // A version that came to nothing is not worth stepping to.
        let mut versions: Vec<&ReplyNode> = others()
            .filter(|own| !own.is_empty || self.is_followed(own.id))
            .chain([chosen])
            .collect();
        versions.sort_by_key(|own| (own.version(), std::cmp::Reverse(own.chosen)));
        versions.dedup_by_key(|own| own.version());
        let (reply, beside) = (
            read_reply(connection, chosen.id)?,
            beside.map(|own| read_reply(connection, own.id)).transpose()?,
        );
        let exchange = |row: &Row| {
            Ok(Exchange {
                id,
                text: row.get(0)?,
                images: json(row, 1)?,
                files: json(row, 4)?,
                withholds_images: row.get(2)?,
                recap: row.get(3)?,
                versions: self.versions(id).iter().map(|own| own.id).collect(),
                reply,
                beside,
                reply_versions: versions.iter().map(|own| own.id).collect(),
            })
        };
        let select =
            "SELECT text, images, withholds_images, recap, files FROM messages WHERE id = ?1";
        Ok(connection.prepare_cached(select)?.query_row([id], exchange)?)
    }
}

pub(crate) fn read_reply(connection: &Connection, id: u32) -> Result<Reply> {
    let reply = |row: &Row| {
        Ok(Reply {
            id,
            model: row.get(0)?,
            steps: json(row, 1)?,
            summary: optional_json(row, 2)?,
            failure: optional_json(row, 3)?,
        })
    };
    let select = "SELECT model, steps, summary, failure FROM replies WHERE id = ?1";
    Ok(connection.prepare_cached(select)?.query_row([id], reply)?)
}
