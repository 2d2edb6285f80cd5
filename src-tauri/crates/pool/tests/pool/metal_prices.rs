//! The worked examples of `docs/memory.md`, from the published configs.

use std::io::Write;

use perch_checkpoint::{read_config, read_processor_config};
use perch_engine::{RequestPrice, Sampling};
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
        // Prices read the layout, and never the file.
        PromptImage {
            file: ImageFile::read(&fixtures().join("images/67x101-0.png")).unwrap(),
            slots,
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
        RequestPrice::new(&prompt, &Sampling::default(), &costs, tower.as_ref()).admission(),
    ]
    .map(|bytes| bytes.div_ceil(1 << 20).to_string());
    format!("| {name} | {length} | {chunk} | {} |", megabytes.join(" | "))
}

#[test]
fn the_prices_for_metal_are_those_in_the_docs() {
    let root = fixtures().join("../../..");
    let corpus = std::env::var_os("PERCH_CORPUS").map_or(root.join("../shared/corpus"), Into::into);
    let Ok(configs) = corpus.join("configs").read_dir() else {
        // Not through `eprintln!`, which the test runner would swallow.
        return writeln!(
            std::io::stderr(),
            "skipped: no corpus of published configs; set PERCH_CORPUS"
        )
        .unwrap();
    };
    let mut rows = Vec::new();
    for dir in configs.map(|entry| entry.unwrap().path()) {
        let name = dir.file_name().unwrap().to_str().unwrap().strip_prefix("mlx-community--");
        let spec = ModelSpec::read(&read_config(&dir).unwrap(), || read_processor_config(&dir));
        rows.extend(name.zip(spec.ok()).map(|(name, spec)| row(name, &spec)));
    }
    rows.sort();
    let page = std::fs::read_to_string(root.join("docs/memory.md")).unwrap();
    assert!(
        !rows.is_empty() && page.contains(&rows.join("\n")),
        "the table should be:\n{}",
        rows.join("\n")
    );
}
