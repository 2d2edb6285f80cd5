//! A [`Blueprint`] is a checkpoint whose config and tensor shapes have been validated, with its
//! memory estimates. No weights have been read.

use std::ops::Range;
use std::sync::Arc;

use mlx_rs::Dtype;
use perch_checkpoint::{Checkpoint, Error, Result, SIDE_TABLE, Section, read_processor_config};
use perch_ledger::Reservation;
use perch_prompt::ImageProcessor;
use serde_json::Value;

use crate::device::Device;
use crate::encoder::{EncoderCosts, TextEncoder, TextEncoderSpec};
use crate::families::{self, Family};
use crate::speech::{SpeechCosts, SpeechModel, SpeechSpec};
use crate::vision::VisionSpec;
use crate::weights::Manifest;
use crate::{Decoder, DecoderSpec, LoadEstimate, Loading, Precision, TextCosts, Tower, TowerCosts};

/// What a config says, before any tensor is looked at.
#[derive(Debug, Clone)]
pub struct ModelSpec {
    pub text: Arc<DecoderSpec>,
    /// An error here leaves the model usable as an LLM.
    vision: Option<Result<VisionSpec>>,
}

impl ModelSpec {
    /// `processor` holds the image processor's settings, and is asked for only if there is a tower.
    pub fn read(config: &Value, processor: impl FnOnce() -> Result<Value>) -> Result<Self> {
        families::check_weight_format(config)?;
        let config = Section(config);
        let Family { text, vision, .. } = families::find(config)?;
        let text = text(config)?;
        let vision = vision
            .filter(|_| config.has("vision_config"))
            .map(|vision| vision(config, Section(&processor()?), &text));
        Ok(Self { text: Arc::new(text), vision })
    }

    /// The vision tower's memory estimates for Metal in half precision, on any machine.
    pub fn tower_costs_on_metal(&self) -> Option<TowerCosts> {
        Some(TowerCosts::new(
            self.vision.as_ref()?.as_ref().ok()?.encoder,
            Device::METAL,
            Dtype::Bfloat16,
        ))
    }

    pub fn image_processor(&self) -> Option<Result<Arc<dyn ImageProcessor>>> {
        Some(self.vision.clone()?.map(|vision| vision.processor))
    }
}

/// Whether the config is of an MTP head that was split from its model, and cannot run by itself.
pub(crate) fn is_standalone_mtp_head(config: &Value) -> bool {
    config["model_type"].as_str().is_some_and(|model_type| model_type.ends_with("_mtp"))
}

/// Whether Perch can run a model of this config, as far as the config shows.
pub fn check_config(config: &Value, processor: impl FnOnce() -> Result<Value>) -> Result<()> {
    match is_standalone_mtp_head(config) || families::assistant(config).is_some() {
        true => families::check_weight_format(config),
        false => Network::read(config, processor).map(drop),
    }
}

/// Roughly the size of a model's n-gram tables, which are never loaded.
pub fn bytes_left_on_disk(config: &Value) -> u64 {
    let Ok(spec) = ModelSpec::read(config, || Ok(Value::Null)) else { return 0 };
    let bits = [SIDE_TABLE, "quantization"].iter().find_map(|key| config[key]["bits"].as_u64());
    let tables = spec.text.layers.iter().filter_map(|layer| layer.ngrams);
    let values = tables.fold(0, |sum: u64, ngrams| sum.saturating_add(ngrams.table_values()));
    values.saturating_mul(bits.unwrap_or(16)) / 8
}

#[derive(Debug)]
enum Network {
    Decoder(ModelSpec),
    Encoder(TextEncoderSpec),
    Speech(SpeechSpec),
}

impl Network {
    fn vision(&self) -> Option<&Result<VisionSpec>> {
        if let Self::Decoder(spec) = self { spec.vision.as_ref() } else { None }
    }

    fn read(config: &Value, processor: impl FnOnce() -> Result<Value>) -> Result<Self> {
        if is_standalone_mtp_head(config) {
            return Err(Error::Unsupported("it is an MTP head; name it as the `draft_model` of the model that it was split from".into()));
        }
        if families::assistant(config).is_some() {
            return Err(Error::Unsupported("it is an assistant; name it as the `draft_model` of the model that it was trained for".into()));
        }
        families::check_weight_format(config)?;
        if let Some(spec) = families::speech(Section(config)) {
            return spec.map(Self::Speech);
        }
        match families::encoder(Section(config)) {
            Some(spec) => spec.map(Self::Encoder),
            None => ModelSpec::read(config, processor).map(Self::Decoder),
        }
    }
}

#[derive(Debug, Clone)]
pub enum Costs {
    Decoder(TextCosts),
    Encoder(EncoderCosts),
    Speech(SpeechCosts),
}

#[derive(Debug)]
pub struct Blueprint {
    pub checkpoint: Arc<Checkpoint>,
    /// The memory to load the language model, the encoder or the speech model.
    pub text_estimate: LoadEstimate,
    pub costs: Costs,
    /// The vision tower's estimates, or the reason that it cannot be used.
    pub tower: Result<(LoadEstimate, TowerCosts)>,
    network: Network,
    pub(crate) precision: Precision,
    /// The type that the language model or the encoder runs in.
    pub(crate) dtype: Dtype,
}

impl Blueprint {
    /// Fails if the language model cannot run. A fault in the tower alone is kept in `tower`.
    pub fn new(checkpoint: Checkpoint, precision: Precision) -> Result<Self> {
        let mut network =
            Network::read(&checkpoint.config, || read_processor_config(&checkpoint.dir))?;
        let checkpoint = Arc::new(checkpoint);
        if let Network::Decoder(spec) = &mut network {
            // sentence-transformers saves a language model without its head.
            Arc::make_mut(&mut spec.text).tied_if_headless |=
                checkpoint.dir.join("modules.json").exists();
        }
        if let Network::Encoder(spec) = &mut network {
            spec.add_modules(checkpoint.sentence_settings()?)?;
        }
        let (text, costs) = Manifest::of(&checkpoint, precision, |manifest| match &network {
            Network::Encoder(spec) => {
                Ok(Costs::Encoder(TextEncoder::declare(manifest, spec)?.costs().clone()))
            }
            Network::Speech(spec) => {
                Ok(Costs::Speech(SpeechModel::declare(manifest, spec)?.costs().clone()))
            }
            Network::Decoder(spec) => {
                Ok(Costs::Decoder(Decoder::declare(manifest, &spec.text)?.costs().clone()))
            }
        })?;
        let dtype = text.dtype;
        let declare = |manifest: &_| declare_tower(manifest, &checkpoint, network.vision(), dtype);
        let tower = Manifest::of(&checkpoint, precision, declare)
            .map(|(manifest, tower)| (manifest.estimate(), tower.costs().clone()));
        Ok(Self {
            text_estimate: text.estimate(),
            costs,
            tower,
            checkpoint,
            network,
            precision,
            dtype,
        })
    }

    pub fn has_experts(&self) -> bool {
        matches!(&self.network, Network::Decoder(spec) if spec.text.has_experts())
    }

    /// The same model, with its experts left on disk.
    pub fn streaming_experts(&self) -> Result<Self> {
        self.variant(|spec| spec.streams_experts = true)
    }

    /// One Mac's range of the layers. The range that begins with layer 0 has the embeddings and the head.
    pub fn stage(&self, layers: Range<usize>) -> Result<Self> {
        let count = self.language_model()?.text.layer_count();
        if layers.is_empty() || layers.end > count {
            return Err(Error::Unsupported(format!("it has {count} layers, and not {layers:?}")));
        }
        self.variant(|spec| spec.stage = Some(layers))
    }

    /// The shortest stages that it can be split into, in order, each with the size of its weights.
    pub fn shortest_stages(&self) -> Result<Vec<(Range<usize>, u64)>> {
        let spec = &self.language_model()?.text;
        // Image features never leave the first stage.
        let first = self.tower.as_ref().map_or(0, |tower| tower.1.deepstack_layers());
        let cuts = (first..spec.layer_count()).filter(|&layer| spec.can_cut_before(layer));
        let bounds: Vec<_> = [0].into_iter().chain(cuts).chain([spec.layer_count()]).collect();
        let sized =
            |layers: Range<_>| Ok((layers.clone(), self.stage(layers)?.text_estimate.resident));
        bounds.windows(2).map(|pair| sized(pair[0]..pair[1])).collect()
    }

    /// The name of the type that the language model runs in.
    pub fn precision_name(&self) -> String {
        format!("{:?}", self.dtype).to_lowercase()
    }

    /// The same language model in the same type, with only a part of it in this Mac's memory.
    fn variant(&self, change: impl FnOnce(&mut DecoderSpec)) -> Result<Self> {
        let mut spec = self.language_model()?.clone();
        change(Arc::make_mut(&mut spec.text));
        let declare = |manifest: &_| Ok(Decoder::declare(manifest, &spec.text)?.costs().clone());
        let (text, costs) = Manifest::of(&self.checkpoint, Precision::Like(self.dtype), declare)?;
        Ok(Self {
            text_estimate: text.estimate(),
            costs: Costs::Decoder(costs),
            network: Network::Decoder(spec),
            checkpoint: self.checkpoint.clone(),
            tower: self.tower.clone(),
            ..*self
        })
    }

    fn language_model(&self) -> Result<&ModelSpec> {
        match &self.network {
            Network::Decoder(spec) => Ok(spec),
            _ => Err(Error::Unsupported("it is not a language model".into())),
        }
    }

    pub fn context_window(&self) -> usize {
        match &self.costs {
            Costs::Decoder(costs) => costs.spec().context_window,
            Costs::Encoder(costs) => costs.context_window(),
            Costs::Speech(costs) => costs.context_window(),
        }
    }

    pub fn image_processor(&self) -> Option<Arc<dyn ImageProcessor>> {
        Some(self.network.vision()?.as_ref().ok()?.processor.clone())
    }

    fn load<T>(
        &self,
        precision: Precision,
        reservation: &Reservation,
        declare: impl Fn(&Manifest) -> Result<T>,
    ) -> Result<Loading<T>> {
        let (manifest, model) = Manifest::of(&self.checkpoint, precision, declare)?;
        Ok(manifest.load(model, reservation))
    }

    pub fn load_text(&self, reservation: &Reservation) -> Result<Loading<Decoder>> {
        let (spec, precision) = (&self.language_model()?.text, Precision::Like(self.dtype));
        self.load(precision, reservation, |manifest| Decoder::declare(manifest, spec))
    }

    pub fn load_encoder(&self, reservation: &Reservation) -> Result<Loading<TextEncoder>> {
        let Network::Encoder(spec) = &self.network else {
            return Err(Error::Unsupported("it is not an encoder".into()));
        };
        self.load(self.precision, reservation, |manifest| TextEncoder::declare(manifest, spec))
    }

    pub fn load_speech(&self, reservation: &Reservation) -> Result<Loading<SpeechModel>> {
        let Network::Speech(spec) = &self.network else {
            return Err(Error::Unsupported("it is not a speech model".into()));
        };
        self.load(self.precision, reservation, |manifest| SpeechModel::declare(manifest, spec))
    }

    pub fn load_tower(&self, reservation: &Reservation) -> Result<Loading<Tower>> {
        self.load(self.precision, reservation, |manifest| {
            declare_tower(manifest, &self.checkpoint, self.network.vision(), self.dtype)
        })
    }
}

fn declare_tower(
    manifest: &Manifest,
    checkpoint: &Checkpoint,
    vision: Option<&Result<VisionSpec>>,
    text_dtype: Dtype,
) -> Result<Tower> {
    let detection = checkpoint.detect();
    match vision {
        _ if !detection.has_tower => Err(Error::Unsupported(detection.reason)),
        Some(vision) => {
            Tower::declare(manifest, vision.as_ref().map_err(Error::clone)?, text_dtype)
        }
        None => Err(Error::Unsupported("this family's vision tower is not supported".into())),
    }
}
