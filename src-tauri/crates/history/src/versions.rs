//! Adds messages and replies, and chooses among their versions. Nothing that has any text is ever
//! replaced or removed.

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::Deserialize;

use crate::columns::{Json, json};
use crate::files::claim_file;
use crate::tree::{ReplyNode, Tree, read_reply};
use crate::{Draft, Error, History, INTERRUPTED, Reply, ReplyFailure, Result, Setback, one_line};

const FIRST_TITLE_LENGTH: usize = 60;

#[derive(Debug, Clone)]
pub enum NewMessage {
    /// At the chat's end. It takes the place of the draft.
    Next { text: String, images: Vec<u32>, files: Vec<u32> },
    /// Another version of a message, with the same attachments.
    Edit { of: u32, text: String },
}

#[derive(Debug, Clone, Copy, Deserialize, specta::Type)]
#[serde(rename_all = "lowercase")]
pub enum Version {
    Message(u32),
    Reply(u32),
}

impl History {
    /// Adds an empty reply by each of `models` too. Returns the message's id, and the replies.
    pub fn add_message(
        &mut self,
        chat: u32,
        message: &NewMessage,
        models: &[String],
    ) -> Result<(u32, Vec<Reply>)> {
        let change = self.0.transaction()?;
        let draft =
            change.query_row("SELECT draft FROM chats WHERE id = ?1", [chat], |row| json(row, 0));
        let mut draft: Draft = draft.optional()?.ok_or(Error::Missing("chat"))?;
        let id = |row: &Row| row.get::<_, u32>(0);
        let added = match message {
            NewMessage::Next { text, images, files } => {
                let tree = Tree::read(&change, chat)?;
                let parent =
                    tree.path().last().and_then(|&last| tree.chosen_reply(last)).map(|own| own.id);
                let names = images.iter().map(|&image| claim_image(&change, chat, image));
                let names = names.chain(files.iter().map(|&file| claim_file(&change, chat, file)));
                name_chat(&change, chat, text, &names.collect::<Result<Vec<_>>>()?)?;
                draft = Draft { edits: draft.edits, ..Draft::default() };
                let insert = "INSERT INTO messages (chat, parent, text, images, files) VALUES (?1, ?2, ?3, ?4, ?5) RETURNING id";
                change.query_row(
                    insert,
                    params![chat, parent, text, Json(images), Json(files)],
                    id,
                )?
            }
            NewMessage::Edit { of, text } => {
                draft.edits.remove(of);
                let insert = "INSERT INTO messages (chat, parent, text, images, files, withholds_images, recap)
                    SELECT chat, parent, ?3, images, files, withholds_images, recap FROM messages WHERE chat = ?1 AND id = ?2
                    RETURNING id";
                change
                    .query_row(insert, params![chat, of, text], id)
                    .optional()?
                    .ok_or(Error::Missing("message"))?
            }
        };
        change.execute("UPDATE chats SET draft = ?2 WHERE id = ?1", params![chat, Json(draft)])?;
        let replies = add_replies(&change, chat, added, models)?;
        change.commit()?;
        Ok((added, replies))
    }

    /// Adds a version of the reply to `message`: an empty one by each of `models`.
    pub fn add_replies(
        &mut self,
        chat: u32,
        message: u32,
        models: &[String],
    ) -> Result<Vec<Reply>> {
        let change = self.0.transaction()?;
        let replies = add_replies(&change, chat, message, models)?;
        change.commit()?;
        Ok(replies)
    }

    /// Marks a reply as being written again. Returns its message's id, and the reply as it was.
    pub fn reopen_reply(&mut self, chat: u32, id: u32) -> Result<(u32, Reply)> {
        let change = self.0.transaction()?;
        let reply = read_reply(&change, id)?;
        let update = "UPDATE replies SET summary = NULL, failure = NULL WHERE chat = ?1 AND id = ?2 RETURNING message";
        let message = change.query_row(update, [chat, id], |row| row.get(0)).optional()?;
        let reopened = (message.ok_or(Error::Missing("reply"))?, reply);
        change
            .execute("UPDATE replies SET is_setback = 0 WHERE chat = ?1 AND is_setback", [chat])?;
        change.commit()?;
        Ok(reopened)
    }

    /// Call as the reply grows, and at its end. The chat may have been deleted meanwhile.
    pub fn put_reply(&mut self, reply: &Reply) -> Result<()> {
        let change = self.0.transaction()?;
        let (summary, failure) =
            (reply.summary.as_ref().map(Json), reply.failure.as_ref().map(Json));
        let place = change.query_row(
            "UPDATE replies SET steps = ?2, is_empty = ?3, summary = ?4, failure = ?5 WHERE id = ?1 RETURNING chat, message",
            params![reply.id, Json(&reply.steps), reply.is_empty(), summary, failure],
            |row| Ok((row.get(0)?, row.get(1)?)),
        );
        if let Some((chat, message)) =
            place.optional()?.filter(|_| summary.is_some() || failure.is_some())
        {
            fall_back(&change, chat, message)?;
        }
        Ok(change.commit()?)
    }

    pub fn choose(&self, chat: u32, version: Version) -> Result<()> {
        choose(&self.0, chat, version)?;
        self.dismiss_setback(chat)
    }

    pub fn dismiss_setback(&self, chat: u32) -> Result<()> {
        self.0
            .execute("UPDATE replies SET is_setback = 0 WHERE chat = ?1 AND is_setback", [chat])?;
        Ok(())
    }

    pub(crate) fn setback(&self, chat: u32) -> Result<Option<Setback>> {
        let setback = |row: &Row| {
            Ok(Setback { message: row.get(0)?, model: row.get(1)?, failure: json(row, 2)? })
        };
        let select = "SELECT message, model, failure FROM replies WHERE chat = ?1 AND is_setback";
        Ok(self.0.query_row(select, [chat], setback).optional()?)
    }

    /// Ends the replies that were being written when Perch last ended.
    pub(crate) fn close_interrupted(&mut self) -> Result<()> {
        let select = "SELECT id FROM replies WHERE summary IS NULL AND failure IS NULL";
        let ids: rusqlite::Result<Vec<u32>> =
            self.0.prepare(select)?.query_map([], |row| row.get(0))?.collect();
        let message = "Perch was closed before this reply was complete.".into();
        let failure =
            Some(ReplyFailure { code: INTERRUPTED.into(), message, context_window: None });
        for id in ids? {
            self.put_reply(&Reply { failure: failure.clone(), ..read_reply(&self.0, id)? })?;
        }
        Ok(())
    }
}

/// Gives the image's name.
fn claim_image(change: &Connection, chat: u32, image: u32) -> Result<String> {
    let update = "UPDATE images SET is_sent = 1 WHERE chat = ?1 AND id = ?2 RETURNING name";
    change
        .query_row(update, [chat, image], |row| row.get(0))
        .optional()?
        .ok_or(Error::Missing("image"))
}

/// After its first message, or that message's attachments.
fn name_chat(change: &Connection, chat: u32, text: &str, images: &[String]) -> Result<()> {
    let title =
        [one_line(text), one_line(&images.join(", "))].into_iter().find(|own| !own.is_empty());
    let title = format!("{:.FIRST_TITLE_LENGTH$}", title.as_deref().unwrap_or("Untitled"));
    change.execute(
        "UPDATE chats SET title = ?2 WHERE id = ?1 AND title = ''",
        params![chat, title],
    )?;
    Ok(())
}

fn choose(change: &Connection, chat: u32, version: Version) -> Result<()> {
    let (table, group, id) = match version {
        Version::Message(id) => ("messages", "parent", id),
        Version::Reply(id) => ("replies", "message", id),
    };
    let update = format!(
        "UPDATE {table} AS own SET chosen = 1 + (SELECT max(chosen) FROM {table} WHERE chat = ?1 AND {group} IS own.{group})
         WHERE chat = ?1 AND id = ?2"
    );
    if change.execute(&update, [chat, id])? == 0 { Err(Error::Missing("version")) } else { Ok(()) }
}

fn add_replies(
    change: &Connection,
    chat: u32,
    message: u32,
    models: &[String],
) -> Result<Vec<Reply>> {
    choose(change, chat, Version::Message(message))?;
    let tree = Tree::read(change, chat)?;
    let came_to_nothing = |version: u32| {
        let mut members = tree.replies(message).iter().filter(|own| own.version() == version);
        members.all(|own| own.is_empty && !tree.is_followed(own.id))
    };
    for reply in tree.all_replies() {
        if reply.message == message && came_to_nothing(reply.version()) {
            change.execute("DELETE FROM replies WHERE id = ?1", [reply.id])?;
        } else if reply.is_setback {
            change.execute("UPDATE replies SET is_setback = 0 WHERE id = ?1", [reply.id])?;
        }
    }
    let mut replies: Vec<Reply> = Vec::new();
    for model in models {
        let id = change.query_row(
            "INSERT INTO replies (chat, message, model, beside, chosen) VALUES (?1, ?2, ?3, ?4, 0) RETURNING id",
            params![chat, message, model, replies.first().map(|first| first.id)],
            |row| row.get(0),
        )?;
        replies.push(Reply { id, model: model.clone(), ..Reply::default() });
    }
    choose(change, chat, Version::Reply(replies.first().ok_or(Error::Missing("model"))?.id))?;
    change.execute("UPDATE chats SET updated = unixepoch() WHERE id = ?1", [chat])?;
    Ok(replies)
}

/// If the chosen reply to `message` ended with nothing written, chooses what was shown before it:
/// the reply beside it, an earlier reply, or an earlier version of the message.
fn fall_back(change: &Connection, chat: u32, message: u32) -> Result<()> {
    let tree = Tree::read(change, chat)?;
    let (replies, chosen) = (tree.replies(message), tree.chosen_reply(message));
    let is_over = replies.iter().all(|own| own.has_ended);
    let Some(empty) = chosen.filter(|own| own.is_empty && is_over && !tree.is_followed(own.id))
    else {
        return Ok(());
    };
    let is_worth_showing = |own: &&ReplyNode| !own.is_empty || tree.is_followed(own.id);
    let is_beside = |own: &ReplyNode| own.version() == empty.version();
    let reply =
        replies.iter().filter(is_worth_showing).max_by_key(|own| (is_beside(own), own.chosen));
    let answered = tree
        .versions(message)
        .iter()
        .filter(|own| tree.replies(own.id).iter().any(|own| is_worth_showing(&own)));
    match (reply, answered.max_by_key(|own| own.chosen)) {
        (Some(reply), _) if is_beside(reply) => {
            return choose(change, chat, Version::Reply(reply.id));
        }
        (Some(reply), _) => choose(change, chat, Version::Reply(reply.id))?,
        (None, Some(earlier)) => choose(change, chat, Version::Message(earlier.id))?,
        (None, None) => return Ok(()),
    }
    change.execute(
        "UPDATE replies SET is_setback = ?2 WHERE id = ?1",
        params![empty.id, empty.has_failed],
    )?;
    Ok(())
}
