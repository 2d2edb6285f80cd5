use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;

fn models(count: usize) -> Vec<String> {
    ["m", "n"].map(String::from)[..count].to_vec()
}

fn next(text: &str, images: &[u32]) -> NewMessage {
    NewMessage::Next { text: text.into(), images: images.into(), files: Vec::new() }
}

fn attach(history: &mut History, chat: u32, bytes: &[u8]) -> u32 {
    let attachment = Attachment { name: "[a].png".into(), ..Attachment::default() };
    history.add_image(chat, attachment, bytes).unwrap().id
}

/// An empty `text` is a failure.
fn finish(history: &mut History, reply: &Reply, text: &str) {
    let steps = vec![Step { text: text.into(), ..Step::default() }];
    let failure = text.is_empty().then(|| ReplyFailure {
        code: "overloaded".into(),
        message: "No.".into(),
        context_window: None,
    });
    let summary = failure.is_none().then(ReplySummary::default);
    history.put_reply(&Reply { steps, summary, failure, ..reply.clone() }).unwrap();
}

fn say(history: &mut History, chat: u32, message: NewMessage, answer: &str) -> u32 {
    let (id, replies) = history.add_message(chat, &message, &models(1)).unwrap();
    finish(history, &replies[0], answer);
    id
}

fn shown(history: &History, chat: u32) -> Vec<String> {
    let both = |own: Exchange| [own.text, own.reply.joined(|step| &step.text)];
    history.chat(chat, usize::MAX).unwrap().exchanges.into_iter().flat_map(both).collect()
}

#[test]
fn a_chat_and_its_draft_outlive_their_process() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("chats.sqlite");
    let (mut history, _) = History::open(&path).unwrap();
    let id = history.blank_chat().unwrap();
    let [sent, unsent] = [&b"sent"[..], b"unsent"].map(|bytes| attach(&mut history, id, bytes));
    let (_, mut replies) =
        history.add_message(id, &next("Look\n here", &[sent]), &models(1)).unwrap();
    replies[0].steps.push(Step { text: "Half a".into(), ..Step::default() });
    history.put_reply(&replies[0]).unwrap();
    let draft = Draft {
        text: "And".into(),
        images: vec![unsent],
        files: Vec::new(),
        edits: [(1, "See".into())].into(),
    };
    history.set_draft(id, &draft).unwrap();
    // As after a kill: nothing is closed.
    std::mem::forget(history);

    let (history, aside) = History::open(&path).unwrap();
    assert_eq!((history.chat(id, 0).unwrap().draft, aside), (draft, None));
    [sent, unsent].into_iter().for_each(|image| history.discard_image(image).unwrap());
    assert!(history.image(sent).unwrap() == b"sent" && history.image(unsent).is_err());
    assert_eq!(
        history.markdown(id).unwrap(),
        "# Look here\n\n## You\n\n![\\[a\\].png]()\n\nLook\n here\n\n## m\n\nHalf a\n\n*Perch was closed before this reply was complete.*\n"
    );
    assert!(history.json(id).unwrap().contains("c2VudA=="));
    history.delete(id).unwrap();
    assert!(history.image(sent).is_err() && history.list("").unwrap().is_empty());
}

#[test]
fn an_attempt_that_fails_gives_way_to_the_version_before_it() {
    let mut history = History::in_memory().unwrap();
    let chat = history.blank_chat().unwrap();
    let first = say(&mut history, chat, next("a", &[]), "A");
    say(&mut history, chat, next("b", &[]), "B");
    let again = history.add_replies(chat, first, &models(1)).unwrap();
    finish(&mut history, &again[0], "");
    assert_eq!(history.chat(chat, 0).unwrap().setback.unwrap().message, first);
    let edit = say(&mut history, chat, NewMessage::Edit { of: first, text: "c".into() }, "");
    assert_eq!(shown(&history, chat), ["a", "A", "b", "B"]);
    assert_eq!(history.chat(chat, 0).unwrap().setback.unwrap().message, edit);

    let both = history.add_replies(chat, edit, &models(2)).unwrap();
    finish(&mut history, &both[0], "");
    finish(&mut history, &both[1], "C");
    assert_eq!(
        (shown(&history, chat), history.chat(chat, 0).unwrap().setback),
        (vec!["c".into(), "C".into()], None)
    );
}

#[test]
fn an_export_closes_the_code_block_of_a_stopped_reply() {
    for (text, ending) in [
        ("```py\nx", "x\n```"),
        ("1. a\n   ~~~~\n   ~~~", "~~~\n   ~~~~"),
        ("```\nx\n```", "x\n```"),
    ] {
        let mut history = History::in_memory().unwrap();
        let chat = history.blank_chat().unwrap();
        say(&mut history, chat, next("a", &[]), text);
        assert!(
            history.markdown(chat).unwrap().ends_with(&format!("{ending}\n\n*Stopped.*\n")),
            "{text}"
        );
    }
}

#[test]
fn a_damaged_file_is_set_aside_and_a_newer_one_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    let (path, junk) = (dir.path().join("chats.sqlite"), "not a database ".repeat(100));
    std::fs::write(&path, &junk).unwrap();
    let (history, aside) = History::open(&path).unwrap();
    assert_eq!(std::fs::read_to_string(aside.unwrap()).unwrap(), junk);
    history.0.pragma_update(None, "user_version", 5).unwrap();
    drop(history);
    let before = std::fs::read(&path).unwrap();
    assert!(matches!(History::open(&path), Err(Error::Newer(5))));
    assert_eq!(std::fs::read(&path).unwrap(), before);
}

#[test]
fn the_options_of_format_2_are_kept() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("chats.sqlite");
    let old = rusqlite::Connection::open(&path).unwrap();
    old.execute_batch(concat!(include_str!("migrations/1.sql"), include_str!("migrations/2.sql")))
        .unwrap();
    old.execute_batch(
        r#"INSERT INTO chats (id, title, system_prompt, updated, options)
           VALUES (7, 'Birds', '', 0, '{"model":"a","enable_thinking":false}');
           PRAGMA user_version = 2;"#,
    )
    .unwrap();
    drop(old);
    let kept = crate::ChatOptions {
        model: Some("a".into()),
        enable_thinking: Some(false),
        ..Default::default()
    };
    assert_eq!(History::open(&path).unwrap().0.chat(7, 0).unwrap().options, kept);
}

#[test]
fn a_file_lasts_as_long_as_its_chat_unless_it_was_never_sent() {
    let dir = tempfile::tempdir().unwrap();
    let (mut history, _) = History::open(&dir.path().join("chats.sqlite")).unwrap();
    let chat = history.blank_chat().unwrap();
    let [(sent, kept), (unsent, dropped)] = ["memo*.m4a", "other.pdf"].map(|name| {
        let path = history.folder().unwrap().join(name);
        std::fs::write(&path, "bytes").unwrap();
        let info = FileInfo { name: name.into(), ..FileInfo::default() };
        let file = StoredFile { info, path: path.clone(), facts: 1.into() };
        (history.add_file(chat, file).unwrap().id, path)
    });
    history.set_transcript(sent, "Buy seeds.").unwrap();
    let message = NewMessage::Next { text: String::new(), images: Vec::new(), files: vec![sent] };
    let first = say(&mut history, chat, message, "Noted.");
    say(&mut history, chat, NewMessage::Edit { of: first, text: "Well?".into() }, "Yes.");
    [sent, unsent].into_iter().for_each(|id| history.discard_file(id).unwrap());
    assert_eq!((kept.exists(), dropped.exists()), (true, false));
    assert_eq!(history.context(chat, None).unwrap()[0].files, [sent]);
    assert!(
        history.markdown(chat).unwrap().contains("**File: memo\\*.m4a**\n\n```\nBuy seeds.\n```")
    );
    history.delete(chat).unwrap();
    assert!(!kept.exists());
}

/// Every text that the user can get to from the exchange at `depth`, by stepping through versions.
fn reachable(history: &History, chat: u32, depth: usize, texts: &mut BTreeSet<String>) {
    let at = || history.chat(chat, usize::MAX).unwrap().exchanges.into_iter().nth(depth);
    for message in at().map_or(Vec::new(), |own| own.versions) {
        history.choose(chat, Version::Message(message)).unwrap();
        for version in at().unwrap().reply_versions {
            history.choose(chat, Version::Reply(version)).unwrap();
            let exchange = at().unwrap();
            texts.insert(exchange.text);
            for reply in [exchange.reply].into_iter().chain(exchange.beside) {
                texts.insert(reply.joined(|step| &step.text));
                history.choose(chat, Version::Reply(reply.id)).unwrap();
                reachable(history, chat, depth + 1, texts);
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]
    #[test]
    fn whatever_was_written_can_be_stepped_to(
        actions in prop::collection::vec((0..3, any::<prop::sample::Index>(), prop::collection::vec(any::<bool>(), 1..3)), 1..10),
    ) {
        let (mut history, mut written) = (History::in_memory().unwrap(), BTreeSet::new());
        let chat = history.blank_chat().unwrap();
        for (number, (action, place, successes)) in actions.into_iter().enumerate() {
            let (path, text, models) = (history.context(chat, None).unwrap(), format!("q{number}"), models(successes.len()));
            let replies = match (action, (!path.is_empty()).then(|| place.get(&path).id)) {
                (1, Some(message)) => history.add_replies(chat, message, &models).unwrap(),
                (action, of) => {
                    written.insert(text.clone());
                    let edit = of.filter(|_| action == 2).map(|of| NewMessage::Edit { of, text: text.clone() });
                    history.add_message(chat, &edit.unwrap_or(next(&text, &[])), &models).unwrap().1
                }
            };
            for (reply, succeeds) in replies.iter().zip(successes) {
                let text = succeeds.then(|| format!("a{}", reply.id));
                finish(&mut history, reply, text.as_deref().unwrap_or(""));
                written.extend(text);
            }
        }
        let mut found = BTreeSet::new();
        reachable(&history, chat, 0, &mut found);
        found.remove("");
        prop_assert_eq!(found, written);
    }

    #[test]
    fn a_search_is_for_plain_words_in_any_case(word in "[a-céü%_'\"\\\\]{1,5}") {
        let mut history = History::in_memory().unwrap();
        let [id, _] = [format!("x {word} y"), "z".into()].map(|answer| {
            let chat = history.blank_chat().unwrap();
            say(&mut history, chat, next("one", &[]), &answer);
            chat
        });
        let found = history.list(&format!("{} ONE", word.to_uppercase())).unwrap();
        prop_assert_eq!(found.iter().map(|entry| entry.id).collect::<Vec<_>>(), [id]);
    }
}
