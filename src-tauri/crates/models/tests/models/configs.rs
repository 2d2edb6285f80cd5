use perch_checkpoint::{Section, read_config, read_processor_config};
use perch_models::{ModelSpec, TextCosts};
use serde_json::Value;

const SUPPORTED: [&str; 8] =
    ["llama", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma4"];

/// Worked out from the config alone: the bytes of keys and values that one more token costs for
/// good, in bfloat16.
fn growth_per_token(text: &Value) -> u64 {
    let size = |key: &str| text[key].as_u64();
    let layers = size("num_hidden_layers").unwrap() - size("num_kv_shared_layers").unwrap_or(0);
    let is_full = |layer: &u64| {
        text["layer_types"][*layer as usize].as_str().is_none_or(|kind| kind == "full_attention")
    };
    let global_heads =
        size("num_global_key_value_heads").filter(|_| text["attention_k_eq_v"] == true);
    let heads = global_heads.or(size("num_key_value_heads")).unwrap();
    let default_width = size("hidden_size").unwrap() / size("num_attention_heads").unwrap();
    let width = size("global_head_dim").or(size("head_dim")).unwrap_or(default_width);
    (0..layers).filter(is_full).count() as u64 * 2 * heads * width * 2
}

#[test]
fn published_configs_parse_to_their_shapes_or_give_a_reason() {
    for dir in crate::published_configs() {
        let config = read_config(&dir).unwrap();
        let (family, text) = (config["model_type"].as_str().unwrap(), Section(&config).text().0);
        let is_fp8 = config["quantization_config"]["quant_method"] == "fp8";
        let spec = match ModelSpec::read(&config, || read_processor_config(&dir)) {
            Ok(spec) => spec,
            Err(reason) => {
                assert!(is_fp8 || !SUPPORTED.contains(&family), "{dir:?}: {reason}");
                assert!(
                    reason.to_string().contains(if is_fp8 { "FP8" } else { family }),
                    "{dir:?}: {reason}"
                );
                continue;
            }
        };
        assert!(!is_fp8 && SUPPORTED.contains(&family), "{dir:?}");
        let shapes =
            [spec.text.hidden as usize, spec.text.vocabulary as usize, spec.text.layer_count()];
        assert_eq!(
            ["hidden_size", "vocab_size", "num_hidden_layers"].map(|key| text[key].clone()),
            shapes,
            "{dir:?}"
        );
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
