//! The worked examples of `docs/memory.md`, from the published configs.

use std::io::Write;

use perch_checkpoint::{read_config, read_processor_config};
use perch_engine::{RequestEstimate, Sampling};
use perch_models::{ModelSpec, TextCosts};
use perch_prompt::{Piece, Prompt, PromptImage, Size};

use super::*;

const SCREENSHOT: Size = Size { width: 1920, height: 1080 };

fn row(name: &str, spec: &ModelSpec) -> String {
    let (costs, tower) = (TextCosts::on_metal(spec.text.clone()), spec.tower_costs_on_metal());
    let length = spec.text.context_window.min(160_000);
    let images = spec.image_processor().map(|processor| {
        let layout = processor.unwrap().layout(SCREENSHOT, None);
        let grids = layout
            .pieces
            .iter()
            .filter_map(|piece| if let Piece::Slots(grid) = piece { Some(*grid) } else { None });
        let slots = grids.map(|grid| (length - grid.area() as usize..length, grid)).collect();
        // Estimates read the layout, and never the file.
        PromptImage {
            file: ImageFile::read(&fixtures().join("images/67x101-0.png")).unwrap(),
            slots,
            frame_position: None,
            layout,
        }
    });
    let encoding = tower
        .as_ref()
        .zip(images.as_ref())
        .map(|(tower, image)| tower.encode_bytes(image.layout.view_sizes()[0]));
    let prompt = Prompt {
        tokens: vec![0; length],
        images: images.into_iter().collect(),
        ..Prompt::default()
    };
    let chunk = costs.chunk_tokens(length);
    let megabytes = [
        costs.state_bytes(length, chunk),
        costs.checkpoint_bytes(length),
        costs.step_bytes(chunk, length - chunk),
        encoding.unwrap_or(0),
        RequestEstimate::new(&prompt, &Sampling::default(), &costs, tower.as_ref()).admission(),
    ]
    .map(|bytes| bytes.div_ceil(1 << 20).to_string());
    format!("| {name} | {length} | {chunk} | {} |", megabytes.join(" | "))
}

/// The models that mlx-community publishes, by name. `None` if this machine lacks their configs.
fn published() -> Option<Vec<(String, ModelSpec)>> {
    let root = fixtures().join("../../..");
    let corpus = std::env::var_os("PERCH_CORPUS").map_or(root.join("../shared/corpus"), Into::into);
    let Ok(configs) = corpus.join("configs").read_dir() else {
        // Not through `eprintln!`, which the test runner would swallow.
        let reason = "skipped: no corpus of published configs; set PERCH_CORPUS\n";
        std::io::stderr().write_all(reason.as_bytes()).unwrap();
        return None;
    };
    let mut models = Vec::new();
    for dir in configs.map(|entry| entry.unwrap().path()) {
        let name = dir.file_name().unwrap().to_str().unwrap().strip_prefix("mlx-community--");
        let spec = ModelSpec::read(&read_config(&dir).unwrap(), || read_processor_config(&dir));
        models.extend(name.map(String::from).zip(spec.ok()));
    }
    models.sort_by(|a, b| a.0.cmp(&b.0));
    Some(models)
}

fn assert_in_docs(rows: &[String]) {
    let page = std::fs::read_to_string(fixtures().join("../../../docs/memory.md")).unwrap();
    let table = rows.join("\n");
    assert!(!rows.is_empty() && page.contains(&table), "the table should be:\n{table}");
}

#[test]
fn the_estimates_for_metal_are_those_in_the_docs() {
    let Some(models) = published() else { return };
    assert_in_docs(&models.iter().map(|(name, spec)| row(name, spec)).collect::<Vec<_>>());
}

/// Billions of parameters, a vision encoder's included.
const PARAMETERS: [(&str, f64); 8] = [
    ("Qwen3-0.6B-4bit", 0.6),
    ("Qwen3-30B-A3B-4bit", 30.5),
    ("Qwen3.6-27B-4bit", 28.0),
    ("Qwen3.6-35B-A3B-4bit", 36.0),
    ("gemma-3-4b-it-4bit", 4.3),
    ("gemma-4-26b-a4b-it-4bit", 26.0),
    ("gemma-4-31b-it-4bit", 31.0),
    ("gemma-4-e4b-it-4bit", 8.0),
];
/// Metal's recommended working set on Macs of 16, 32 and 128 GB, in GB.
const WORKING_SETS: [f64; 3] = [16.0 * 2.0 / 3.0, 32.0 * 2.0 / 3.0, 96.0];
/// The process itself, and a step's working room.
const OVERHEAD_BYTES: f64 = 600e6;

#[test]
fn published_models_prefill_in_whole_chunks_unless_memory_forbids_it() {
    let Some(models) = published() else { return };
    let mut rows = Vec::new();
    for (name, billions) in PARAMETERS {
        let spec = &models.iter().find(|model| model.0 == name).unwrap().1;
        let chunk = |working_set: f64, length: usize| {
            let ceiling = working_set * f64::from(1 << 30);
            let free = (ceiling - OVERHEAD_BYTES - billions * 1e9 * 4.5 / 8.0) as u64;
            let estimate =
                RequestEstimate::of_text(length, &TextCosts::on_metal(spec.text.clone()));
            estimate.chunk_within(length - 2048, free)
        };
        assert_eq!([8192, 32_768].map(|length| chunk(96.0, length)), [Some(2048); 2], "{name}");
        let cells = WORKING_SETS.map(|working_set| {
            let cell =
                |length| chunk(working_set, length).map_or("-".into(), |own| own.to_string());
            [8192, 32_768].map(cell).join(", ")
        });
        rows.push(format!("| {name} | {} |", cells.join(" | ")));
    }
    assert_in_docs(&rows);
}
