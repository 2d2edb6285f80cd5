use perch_checkpoint::{Section, read_config, read_processor_config};
use perch_models::{ModelSpec, TextCosts};
use serde_json::Value;

/// The bytes that each token adds to the full-attention KV cache in bfloat16, from the config
/// alone.
fn growth_per_token(text: &Value) -> u64 {
    let size = |key: &str| text[key].as_u64();
    let layers = size("num_hidden_layers").unwrap() - size("num_kv_shared_layers").unwrap_or(0);
    let is_gemma3 = text["model_type"] == "gemma3_text";
    let is_full = |layer: &u64| match text["layer_types"][*layer as usize].as_str() {
        Some(kind) => kind == "full_attention" || kind == "deepseek_sparse_attention",
        None => !is_gemma3 || layer % 6 == 5,
    };
    let global_heads =
        size("num_global_key_value_heads").filter(|_| text["attention_k_eq_v"] == true);
    // Gemma 3's configs leave these to their defaults.
    let heads = global_heads.or(size("num_key_value_heads")).unwrap_or(4);
    let derived = || {
        if is_gemma3 {
            256
        } else {
            size("hidden_size").unwrap() / size("num_attention_heads").unwrap()
        }
    };
    let width = size("global_head_dim").or(size("head_dim")).unwrap_or_else(derived);
    let index = size("indexer_head_dim").or(size("index_head_dim")).unwrap_or(0);
    (0..layers).filter(is_full).count() as u64
        * (size("kv_lora_rank").unwrap_or(2 * heads * width) + index)
        * 2
}

#[test]
fn published_configs_parse_to_their_shapes_or_give_a_reason() {
    for dir in crate::published_configs() {
        let config = read_config(&dir).unwrap();
        let text = Section(&config).text().0;
        let is_fp8 = config["quantization_config"]["quant_method"] == "fp8";
        let spec = match ModelSpec::read(&config, || read_processor_config(&dir)) {
            Ok(spec) => spec,
            Err(reason) => {
                assert!(is_fp8 && reason.to_string().contains("FP8"), "{dir:?}: {reason}");
                continue;
            }
        };
        assert!(!is_fp8, "{dir:?}");
        let shapes =
            [spec.text.hidden as usize, spec.text.vocabulary as usize, spec.text.layer_count()];
        for (key, found) in
            ["hidden_size", "vocab_size", "num_hidden_layers"].into_iter().zip(shapes)
        {
            assert!(text[key].is_null() || text[key] == found, "{dir:?}: {key}");
        }
        assert_eq!(
            spec.image_processor().map(|tower| tower.is_ok()),
            config["vision_config"].as_object().map(|_| true),
            "{dir:?}"
        );
        let costs = TextCosts::on_metal(spec.text);
        assert_eq!(
            (costs.state_bytes(8192, 1) - costs.state_bytes(4096, 1)) / 4096,
            growth_per_token(text),
            "{dir:?}"
        );
    }
}

#[test]
fn only_a_table_of_ngrams_is_left_on_disk() {
    for dir in crate::published_configs() {
        let config = read_config(&dir).unwrap();
        // 320 million rows of 160 numbers, in 4 bits.
        let expected = if config["model_type"] == "qwen4_exp" { 25_600_000_000 } else { 0 };
        assert_eq!(perch_models::bytes_left_on_disk(&config), expected, "{dir:?}");
    }
}
