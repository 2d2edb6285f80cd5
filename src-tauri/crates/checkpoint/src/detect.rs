//! Tells a vision model from a text model by its config and its tensor names together.

use crate::Checkpoint;

/// The names under which transformers and mlx-vlm keep a vision tower.
const TOWER_NAMES: [&str; 6] =
    ["vision_model", "vision_tower", "visual", "vision_encoder", "vision_embedder", "patch_dense"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Detection {
    pub has_tower: bool,
    /// A sentence for the user.
    pub reason: String,
}

/// Whether the config describes a model that scores a whole text.
pub fn is_classifier(config: &serde_json::Value) -> bool {
    config["architectures"][0]
        .as_str()
        .is_some_and(|name| name.ends_with("ForSequenceClassification"))
}

/// Whether the config describes a Whisper. Early MLX conversions name no `model_type`.
pub fn is_whisper(config: &serde_json::Value) -> bool {
    config["model_type"] == "whisper"
        || config["model_type"].is_null() && config["n_audio_state"].is_number()
}

/// The config's `model_type`, for display.
pub fn family_of(config: &serde_json::Value) -> &str {
    config["model_type"].as_str().unwrap_or(if is_whisper(config) { "whisper" } else { "unknown" })
}

impl Checkpoint {
    pub fn detect(&self) -> Detection {
        let described = self.config["vision_config"].is_object();
        let in_tower = |name: &&str| name.split('.').any(|part| TOWER_NAMES.contains(&part));
        let tensors = self.tensors.names().filter(in_tower).count();
        let reason = match (described, tensors) {
            (true, 0) => {
                "The config describes a vision tower, but the weights hold no vision tensors."
                    .into()
            }
            (true, _) => format!(
                "The config describes a vision tower, and the weights hold its {tensors} tensors."
            ),
            (false, 0) => "Neither the config nor the weights hold a vision tower.".into(),
            (false, _) => format!(
                "The weights hold {tensors} vision tensors, but the config describes no vision tower."
            ),
        };
        Detection { has_tower: described && tensors > 0, reason }
    }
}
