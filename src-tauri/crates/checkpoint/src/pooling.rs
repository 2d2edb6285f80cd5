//! How a model's hidden states become one vector or one score, as sentence-transformers records it.

use serde_json::Value;

use crate::{Checkpoint, Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pooling {
    First,
    Mean,
    /// The sum over the root of the length.
    RootMean,
    Max,
    Last,
}

const MODES: [(Pooling, &str, &str); 5] = [
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
];

#[derive(Debug, Clone, Copy)]
pub struct SentenceSettings {
    /// `None` if the checkpoint does not say.
    pub pooling: Option<Pooling>,
    pub normalises: bool,
    pub max_tokens: Option<usize>,
    /// Otherwise a cross-encoder's logit goes through a sigmoid.
    pub scores_are_logits: bool,
}

impl Checkpoint {
    pub fn sentence_settings(&self) -> Result<SentenceSettings> {
        let modules = self.sidecar("modules.json")?;
        let (mut pooling, mut normalises) = (None, modules.is_null());
        for module in modules.as_array().into_iter().flatten() {
            match module["type"].as_str().unwrap_or_default().rsplit('.').next().unwrap_or_default()
            {
                "Transformer" | "LogitScore" => {}
                "Normalize" => normalises = true,
                "Pooling" => pooling = self.pooling(module["path"].as_str().unwrap_or_default())?,
                other => {
                    return Err(Error::Unsupported(format!(
                        "the sentence-transformers module `{other:.60}` is not supported"
                    )));
                }
            }
        }
        let saved = self.sidecar("config_sentence_transformers.json")?;
        let activations = [
            &saved["activation_fn"],
            &self.config["sentence_transformers"]["activation_fn"],
            &self.config["sbert_ce_default_activation_function"],
        ];
        let lengths = [
            self.sidecar("sentence_bert_config.json")?["max_seq_length"].as_u64(),
            self.sidecar("tokenizer_config.json")?["model_max_length"].as_u64(),
        ];
        Ok(SentenceSettings {
            pooling,
            normalises,
            max_tokens: lengths.into_iter().flatten().next().map(|length| length as usize),
            scores_are_logits: activations
                .into_iter()
                .find_map(Value::as_str)
                .is_some_and(|name| name.ends_with("Identity")),
        })
    }

    /// Converters often copy `modules.json` without the folders that it names.
    fn pooling(&self, folder: &str) -> Result<Option<Pooling>> {
        let config = if folder.contains(['/', '.']) {
            Value::Null
        } else {
            self.sidecar(&format!("./{folder}/config.json"))?
        };
        let mut chosen = MODES
            .into_iter()
            .filter(|(_, name, flag)| config["pooling_mode"] == *name || config[flag] == true);
        match (chosen.next(), chosen.next()) {
            (None, _) if config.is_null() => Ok(None),
            (Some((pooling, ..)), None) => Ok(Some(pooling)),
            _ => Err(Error::Unsupported(
                "its pooling is not supported; Perch does one of first, mean, max and last".into(),
            )),
        }
    }
}
