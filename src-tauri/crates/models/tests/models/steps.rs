use std::cell::Cell;
use std::path::Path;

use mlx_rs::{Array, Dtype};
use perch_checkpoint::Checkpoint;
use perch_ledger::{Ledger, Reservation};
use perch_models::{Blueprint, Decoder, Features, ImageRows, Precision, Segment, SequenceState};
use perch_prompt::{Conversation, ImageFile, Message, Part, Prompt, PromptOptions, Prompter, Role};

/// A model with a prompt of text, and two images if it can see.
struct Bench {
    decoder: Decoder,
    prompt: Prompt,
    features: Vec<Features>,
    plenty: Reservation,
}

impl Bench {
    fn new(dir: &Path, precision: Precision) -> Self {
        let plenty = Ledger::unlimited().reserve(1 << 40).unwrap();
        let blueprint = Blueprint::new(Checkpoint::open(dir).unwrap(), precision).unwrap();
        let processor = blueprint.image_processor();
        let mut parts = vec![Part::Text("the bird on the branch sings; ".repeat(6))];
        for name in ["211x137-0.png", "67x101-0.png"].into_iter().filter(|_| processor.is_some()) {
            let file =
                ImageFile::read(&crate::root().join("tests/fixtures/tiny/images").join(name))
                    .unwrap();
            parts.extend([Part::Image(file), Part::Text("and what now?".into())]);
        }
        let conversation = Conversation::new(vec![Message::new(Role::User, parts)]);
        let options = PromptOptions { context_window: 4096, max_image_side: None };
        let prompt = Prompter::open(&blueprint.checkpoint, processor)
            .unwrap()
            .prompt(&conversation, options)
            .unwrap();

        let mut features = Vec::new();
        for view in prompt.images.iter().flat_map(|image| image.render(&plenty).unwrap()) {
            let tower = blueprint.load_tower(&plenty).unwrap().finish().unwrap();
            let mut encoding = tower.begin(&view, 1, &plenty).unwrap();
            features.extend(
                std::iter::repeat_with(|| tower.advance(&mut encoding, &plenty).unwrap())
                    .flatten()
                    .take(1),
            );
        }
        Self {
            decoder: blueprint.load_text(&plenty).unwrap().finish().unwrap(),
            prompt,
            features,
            plenty,
        }
    }

    /// The last logits and the state, and whether a chunk ended inside an image.
    fn prefill(&self, chunk: usize) -> (Array, SequenceState, bool) {
        let total = self.prompt.tokens.len();
        let mut state = SequenceState::new(self.decoder.costs(), total, &self.plenty);
        let views: Vec<_> =
            self.prompt.images.iter().flat_map(|image| &image.slots).zip(&self.features).collect();
        let mut cut_an_image = false;
        loop {
            let (start, mut end) = (state.tokens(), total.min(state.tokens() + chunk));
            if let Some(((slots, _), _)) =
                views.iter().find(|((slots, _), _)| slots.start < end && end < slots.end)
            {
                match self.decoder.spec().keeps_images_whole() {
                    true => end = slots.end,
                    false => cut_an_image = true,
                }
            }
            let images = views.iter().filter_map(|((slots, grid), features)| {
                ImageRows::within(features, (slots, *grid, None), &(start..end))
            });
            let segment = Segment {
                images: images.collect(),
                outputs: (end == total).into(),
                ..Segment::new(&mut state, &self.prompt.tokens[..end], start, &self.plenty)
            };
            let logits = self.decoder.forward(&mut [segment]).unwrap().logits;
            mlx_rs::transforms::eval(state.arrays()).unwrap();
            if let Some(logits) = logits {
                return (logits, state, cut_an_image);
            }
        }
    }
}

fn fixtures(set: &str) -> Vec<std::path::PathBuf> {
    crate::subfolders(&crate::root().join("tests/fixtures").join(set))
}

#[test]
fn prefill_in_chunks_equals_prefill_in_one_piece() {
    for dir in [fixtures("tiny"), fixtures("wide")].concat() {
        let bench = Bench::new(&dir, Precision::Float32);
        let (whole, ..) = bench.prefill(4096);
        for chunk in [1, 7, 64] {
            let (logits, _, cut_an_image) = bench.prefill(chunk);
            assert!(
                logits.all_close(&whole, 0.0, 1e-3, None).unwrap(),
                "{dir:?} in chunks of {chunk}"
            );
            let can_be_cut =
                !bench.features.is_empty() && !bench.decoder.spec().keeps_images_whole();
            assert!(chunk == 64 || cut_an_image == can_be_cut, "{dir:?} in chunks of {chunk}");
        }
    }
}

#[test]
fn half_precision_stays_in_its_type() {
    let in_both = |dir: std::path::PathBuf| {
        [
            (dir.clone(), Precision::Native, Dtype::Bfloat16),
            (dir, Precision::Like(Dtype::Float16), Dtype::Float16),
        ]
    };
    for (dir, precision, dtype) in fixtures("tiny").into_iter().flat_map(in_both) {
        let bench = Bench::new(&dir, precision);
        for chunk in [1, 64] {
            let (logits, state, _) = bench.prefill(chunk);
            let features = bench.features.iter().flat_map(|features| &features.depths);
            for array in [&logits].into_iter().chain(state.keys_and_values()).chain(features) {
                assert_eq!(array.dtype(), dtype, "{dir:?}, shape {:?}", array.shape());
            }
            assert!(logits.is_finite().unwrap().all(None).unwrap().item_exact::<bool>(), "{dir:?}");
        }
    }
}

#[test]
fn a_step_that_is_cancelled_at_any_layer_can_be_rolled_back() {
    for dir in fixtures("wide") {
        let Bench { decoder, plenty, .. } = &Bench::new(&dir, Precision::Float32);
        let tokens: Vec<u32> = (0..400).map(|place| 40 + place % 97).collect();
        let step = |state: &mut SequenceState, end: usize, layers: usize| {
            let (start, begun) = (state.tokens(), Cell::new(0));
            let segment =
                Segment { outputs: 1, ..Segment::new(state, &tokens[..end], start, plenty) };
            let is_cancelled = || begun.replace(begun.get() + 1) == layers;
            decoder.step(&mut [segment], None, &is_cancelled).unwrap().and_then(|own| own.logits)
        };
        let mut state = SequenceState::new(decoder.costs(), 0, plenty);
        step(&mut state, 100, usize::MAX);
        // The second step makes the KV buffers grow, and reallocates the sliding windows.
        let mut attempts = (0..).map(|layers| {
            let savepoint = state.savepoint();
            step(&mut state, 400, layers).or_else(|| {
                state.roll_back(savepoint);
                None
            })
        });
        assert!(attempts.next().unwrap().is_none());
        let found = attempts.flatten().next().unwrap();
        let whole = step(&mut SequenceState::new(decoder.costs(), 0, plenty), 400, usize::MAX);
        assert!(found.all_close(whole.unwrap(), 0.0, 1e-3, None).unwrap(), "{dir:?}");
    }
}

#[test]
fn weights_that_are_used_as_stored_load_with_no_second_copy() {
    for name in ["llama", "llama-4bit", "qwen3_moe"] {
        let dir = crate::root().join("tests/fixtures/tiny").join(name);
        let estimate = Blueprint::new(Checkpoint::open(&dir).unwrap(), Precision::Native)
            .unwrap()
            .text_estimate;
        assert_eq!(estimate.peak, estimate.resident, "{name}");
    }
}

#[test]
fn a_short_prompt_restores_the_start_of_a_whole_block_within_its_own_reservation() {
    let mut checkpoint =
        Checkpoint::open(&crate::root().join("tests/fixtures/tiny/gemma3")).unwrap();
    // With so wide a window, the state of a whole block is larger than that of a short prompt.
    checkpoint.config["text_config"]["sliding_window"] = 1024.into();
    let (ledger, blueprint) =
        (Ledger::unlimited(), Blueprint::new(checkpoint, Precision::Float32).unwrap());
    let decoder = blueprint.load_text(&ledger.reserve(1 << 40).unwrap()).unwrap().finish().unwrap();
    let (costs, used, stored) = (decoder.costs(), 10, 256);
    let reservation = ledger.reserve(costs.state_bytes(used, 1)).unwrap();
    assert!(reservation.bytes() < costs.state_bytes(stored, 1));
    let mut state = SequenceState::new(costs, used, &reservation);
    let block = vec![0; costs.block_bytes(stored) as usize];
    decoder.read_block(&mut state, &block, stored, used, &reservation).unwrap();
    assert!((1..=reservation.bytes()).contains(&state.bytes()));
}
