//! What a model's files say of it, for clients that describe models. No weights are read.

use std::time::SystemTime;

use perch_catalog::Model;
use perch_checkpoint::{Checkpoint, Stamp};

use crate::{Pool, Result, blocking};

#[derive(Debug, Clone)]
pub struct ModelFacts {
    /// Changes whenever its files do.
    pub digest: [u8; 32],
    pub modified: SystemTime,
    /// These three are `None` where the files cannot be read, or do not say.
    pub parameters: Option<u64>,
    pub hidden_size: Option<u64>,
    pub layers: Option<u64>,
    /// As in `4-bit` or `BF16`.
    pub weight_type: Option<String>,
}

impl ModelFacts {
    fn read(model: &Model) -> Self {
        let checkpoint = model.blueprint.as_ref().ok().map(|blueprint| &*blueprint.checkpoint);
        let size = |name: &str| {
            let config = &checkpoint?.config;
            config["text_config"][name].as_u64().or(config[name].as_u64())
        };
        let largest = checkpoint.and_then(|own| own.tensors.iter().max_by_key(|own| own.bytes));
        let modified = model.dir.join("config.json").metadata().and_then(|file| file.modified());
        Self {
            digest: Stamp::of(&model.dir).hash,
            modified: modified.unwrap_or(SystemTime::UNIX_EPOCH),
            parameters: checkpoint.map(count_parameters),
            hidden_size: size("hidden_size"),
            layers: size("num_hidden_layers"),
            weight_type: model
                .quantization
                .clone()
                .or(largest.map(|own| format!("{:?}", own.dtype))),
        }
    }
}

/// A quantized matrix is packed, so it is counted by its scales: one for each group of weights.
fn count_parameters(Checkpoint { config, tensors, .. }: &Checkpoint) -> u64 {
    let count = |name: &str| {
        let elements = tensors.get(name)?.shape.iter().product::<usize>() as u64;
        let (layer, role) = name.rsplit_once('.').unwrap_or_default();
        let group_size = |of: &serde_json::Value| of["group_size"].as_u64();
        let quantization = &config["quantization"];
        match role {
            "scales" => Some(
                elements
                    .saturating_mul(group_size(&quantization[layer]).or(group_size(quantization))?),
            ),
            "weight" | "biases" if tensors.get(&format!("{layer}.scales")).is_some() => None,
            _ => Some(elements),
        }
    };
    tensors.names().filter_map(count).fold(0, u64::saturating_add)
}

impl Pool {
    pub async fn facts(&self, name: &str) -> Result<ModelFacts> {
        let model = self.find(name).await?;
        blocking(move || ModelFacts::read(&model)).await
    }

    /// Its source. `None` if the model has none that can be read.
    pub async fn chat_template(&self, name: &str) -> Result<Option<String>> {
        let model = self.find_or_default(name).await?;
        blocking(move || model.blueprint.as_ref().ok()?.checkpoint.chat_template().ok()?).await
    }
}
