use mlx_rs::Array;
use perch_checkpoint::Checkpoint;
use perch_ledger::Ledger;
use perch_models::{ArrayExt, Blueprint, DraftBlueprint, Precision, Segment, SequenceState};
use serde_json::{Value, from_value};

#[test]
fn heads_give_the_logits_of_mlx_vlm_in_their_model_and_split_from_it() {
    let plenty = Ledger::unlimited().reserve(1 << 40).unwrap();
    for dir in crate::subfolders(&crate::root().join("tests/fixtures/mtp")) {
        let Ok(expected) = std::fs::read(dir.join("expected.json")) else { continue };
        let case = &serde_json::from_slice::<Value>(&expected).unwrap()[0];
        let mut tokens: Vec<u32> = from_value(case["prompt_ids"].clone()).unwrap();
        let blueprint =
            Blueprint::new(Checkpoint::open(&dir).unwrap(), Precision::Float32).unwrap();
        let target = blueprint.load_text(&plenty).unwrap().finish().unwrap();
        let mut state = SequenceState::new(target.costs(), 0, &plenty);
        let prompt =
            Segment { wants_hidden: true, ..Segment::new(&mut state, &tokens, 0, &plenty) };
        let prefill = target.forward(&mut [prompt]).unwrap();
        tokens.push(from_value(case["output_ids"][0].clone()).unwrap());

        let standalone = Checkpoint::open(format!("{}-mtp", dir.display()).as_ref()).unwrap();
        for source in [None, Some(standalone)] {
            let head = DraftBlueprint::new(&blueprint, source)
                .unwrap()
                .load(&plenty)
                .unwrap()
                .finish()
                .unwrap();
            let (mut hidden, mut pending) = (prefill.hidden[0].clone(), tokens[1..].to_vec());
            let mut state = SequenceState::new(head.costs(), 0, &plenty);
            for step in case["guesses"][0].as_array().unwrap() {
                let segment = Segment {
                    outputs: 1,
                    wants_hidden: true,
                    ..Segment::new(&mut state, &pending, 0, &plenty)
                };
                let output = head.forward(&target, &mut [segment], Some(&hidden)).unwrap();
                let ids: Vec<u32> = from_value(step["ids"].clone()).unwrap();
                let logits: Vec<f32> = from_value(step["logits"].clone()).unwrap();
                let found = output.logits.unwrap().take(Array::from_slice(&ids, &[5])).unwrap();
                assert!(
                    found.all_close(Array::from_slice(&logits, &[5]), 0.0, 1e-3, None).unwrap(),
                    "{dir:?}: {found:?}, not {logits:?}"
                );
                hidden = output.hidden[0]
                    .narrow(0, pending.len() as i32 - 1..pending.len() as i32)
                    .unwrap();
                pending = vec![ids[0]];
            }
        }
    }
}
