use proptest::prelude::*;

use super::*;

fn expected(text: &str) -> Vec<String> {
    parse(text.as_bytes())
        .unwrap()
        .questions
        .iter()
        .map(|question| question.expected.to_string())
        .collect()
}

#[test]
fn every_spelling_of_two_choice_questions_means_the_same() {
    let plain = parse(b"question,A,B,C,answer\nWhy?,x,y,z,B\nHow?,p,q,r,C").unwrap().questions;
    for text in [
        "Why?,x,y,z,B\nHow?,p,q,r,C\n",
        "My quiz\n\nWhy?;x;y;z;b\r\nHow?;p;q;r;(C)\r\n",
        "Answer\tOption A\tOption B\tOption C\tQuestion\ny\tx\ty\tz\tWhy?\nr\tp\tq\tr\tHow?",
        "question,choice1,choice2,choice3,correct\nWhy?,x,y,z,2\nHow?,p,q,r,3\nExported today",
        ",question,choices,answer\n0,Why?,['x' 'y' 'z'],1\n1,How?,\"['p', 'q', 'r']\",2",
        r#"{"question": "Why?", "choices": ["x", "y", "z"], "answer": 1}

           {"Question": "How?", "options": {"A": "p", "B": "q", "C": "r"}, "answer": "C"}"#,
        r#"[{"input": "Why?", "A": "x", "B": "y", "C": "z", "target": "B"},
            {"input": "How?", "A": "p", "B": "q", "C": "r", "target": "C"}]"#,
    ] {
        assert_eq!(parse(text.as_bytes()).unwrap().questions, plain, "{text}");
    }
}

#[test]
fn numbers_are_read_in_the_notation_of_their_file() {
    assert_eq!(
        expected("question,answer\na,\"2 + 2\n#### 1,250\"\nb,$18.50\nc,−3"),
        ["1250", "18.5", "-3"]
    );
    assert_eq!(expected("question;answer\na;1.250\nb;18,5\nc;1 000"), ["1250", "18.5", "1000"]);
    assert_eq!(expected("How many?,12\nHow far is it?,0.125"), ["12", "0.125"]);
}

#[test]
fn a_fault_is_refused_with_its_place() {
    for (text, cause) in [
        (" \n", "empty"),
        ("PK\u{3}\u{4}\0\0", "save it as CSV"),
        ("name,age\nx,y", "no questions were found"),
        ("question,answer\n", "no questions"),
        ("question,answer\n\na,\nb,2", "line 3 has no answer"),
        ("question,answer\na, b,2", "line 2 has more cells"),
        ("question,answer\n\"a,1\nb,2\nc,3", "line 2 has no answer"),
        ("question;answer\na;1.250", "line 2: \"1.250\" could be"),
        ("question,A,B,answer\na,x,y,E", "line 2: the answer \"E\" is none"),
        ("question,A,B,C,answer\na,x,y,z,1", "could name more than one"),
        ("{\"question\": \"a\", \"answer\": 1}\n\n{\"question\": \"b\"}", "line 3 needs"),
        ("{\"question\": \"a\", \"answer\": 1}\n{\"question\"", "line 2 is not valid JSON"),
    ] {
        let refusal = parse(text.as_bytes()).unwrap_err();
        assert!(refusal.contains(cause), "{text:?}: {refusal}");
    }
}

proptest! {
    #[test]
    fn a_table_reads_back_however_it_was_saved(
        rows in prop::collection::vec(("[a-zé][a-zé ,;\"\n|]{0,12}\\?", -999..999i32), 1..6),
        separator in prop::sample::select(b",;\t|".to_vec()),
        title in "(Quiz 1\n\n|sep=;\n)?",
        encoding in 0..4,
    ) {
        let mut writer = csv::WriterBuilder::new().delimiter(separator).from_writer(title.into_bytes());
        writer.write_record(["Question", "Answer"]).unwrap();
        rows.iter().for_each(|(question, answer)| writer.write_record([question, &answer.to_string()]).unwrap());
        let text = String::from_utf8(writer.into_inner().unwrap()).unwrap().replace('\n', "\r\n");
        let bytes = match encoding {
            0 => text.into_bytes(),
            1 => format!("\u{feff}{text}").into_bytes(),
            2 => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => WINDOWS_1252.encode(&text).0.into_owned(),
        };
        let questions = parse(&bytes).unwrap().questions;
        prop_assert_eq!(questions.len(), rows.len());
        for (found, (question, answer)) in questions.iter().zip(&rows) {
            prop_assert!(found.prompt.starts_with(question));
            prop_assert_eq!(found.expected.to_string(), answer.to_string());
        }
    }

    #[test]
    fn no_file_gives_an_empty_set(start in "(question,answer\n|\\{\"question\":)?", rest in "[a-c0-2,;\"\n{}\\[\\]é#.]{0,30}") {
        let text = format!("{start}{rest}");
        prop_assert!(parse(text.as_bytes()).ok().is_none_or(|set| !set.questions.is_empty()));
    }
}
