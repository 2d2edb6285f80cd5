use proptest::prelude::*;

use super::*;

fn message(chat: Option<u32>, position: u32, text: &str, images: &[u32]) -> NewMessage {
    NewMessage {
        chat,
        position,
        text: text.into(),
        images: images.into(),
        model: "m".into(),
        ..NewMessage::default()
    }
}

fn attach(history: &mut History, bytes: &[u8]) -> u32 {
    history
        .add_image(Attachment { name: "[a].png".into(), ..Attachment::default() }, bytes)
        .unwrap()
        .id
}

#[test]
fn a_chat_outlives_its_process_and_an_unsent_image_does_not() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("chats.sqlite");
    let (mut history, _) = History::open(&path).unwrap();
    let (sent, unsent) = (attach(&mut history, b"sent"), attach(&mut history, b"unsent"));
    let id = history.put_message(&message(None, 0, "Look\n here", &[sent])).unwrap();
    history
        .put_reply(id, 0, &Reply { model: "m".into(), text: "Half a".into(), ..Reply::default() })
        .unwrap();
    let before = history.chat(id).unwrap();
    // As after a kill: nothing is closed.
    std::mem::forget(history);

    let (history, aside) = History::open(&path).unwrap();
    assert_eq!((history.chat(id).unwrap(), aside), (before, None));
    assert_eq!(history.image(sent).unwrap(), b"sent");
    assert!(history.image(unsent).is_err());
    assert_eq!(
        history.markdown(id).unwrap(),
        "# Look here\n\n## You\n\n![\\[a\\].png]()\n\nLook\n here\n\n## m\n\nHalf a\n"
    );
    assert!(history.json(id).unwrap().contains("c2VudA=="));
    history.delete(id).unwrap();
    assert!(history.image(sent).is_err() && history.list("").unwrap().is_empty());
}

#[test]
fn resending_keeps_its_own_images_and_drops_what_came_after() {
    let mut history = History::in_memory().unwrap();
    let [first, second] = [b"1", b"2"].map(|bytes| attach(&mut history, bytes));
    let id = history.put_message(&message(None, 0, "a", &[first])).unwrap();
    history.put_message(&message(Some(id), 1, "b", &[second])).unwrap();
    assert!(history.put_message(&message(Some(id), 0, "lost", &[99])).is_err());
    assert_eq!(history.chat(id).unwrap().exchanges.len(), 2);
    history.put_message(&message(Some(id), 0, "c", &[first])).unwrap();
    let exchanges = history.chat(id).unwrap().exchanges;
    assert_eq!((exchanges.len(), &*exchanges[0].text, exchanges[0].images[0].id), (1, "c", first));
    assert!(history.image(second).is_err());
}

#[test]
fn a_damaged_file_is_set_aside_and_a_newer_one_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    let (path, junk) = (dir.path().join("chats.sqlite"), "not a database ".repeat(100));
    std::fs::write(&path, &junk).unwrap();
    let (history, aside) = History::open(&path).unwrap();
    assert_eq!(std::fs::read_to_string(aside.unwrap()).unwrap(), junk);
    history.0.pragma_update(None, "user_version", 2).unwrap();
    drop(history);
    let before = std::fs::read(&path).unwrap();
    assert!(matches!(History::open(&path), Err(Error::Newer(2))));
    assert_eq!(std::fs::read(&path).unwrap(), before);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]
    #[test]
    fn a_search_is_for_plain_words_in_any_case(word in "[a-céü%_'\"\\\\]{1,5}") {
        let mut history = History::in_memory().unwrap();
        let id = history.put_message(&message(None, 0, "one", &[])).unwrap();
        history.put_reply(id, 0, &Reply { text: format!("x {word} y"), ..Reply::default() }).unwrap();
        history.put_message(&message(None, 0, "one", &[])).unwrap();
        let found = history.list(&format!("{} ONE", word.to_uppercase())).unwrap();
        prop_assert_eq!(found.iter().map(|entry| entry.id).collect::<Vec<_>>(), [id]);
    }
}
