//! A checkpoint that Perch knows how to run: checked and priced, with no weights read.

use std::sync::Arc;

use perch_checkpoint::{
    Checkpoint, Error, Result, Section, check_weight_format, read_processor_config,
};
use perch_ledger::Reservation;
use perch_prompt::ImageProcessor;
use serde_json::Value;

use crate::device::Device;
use crate::families::{self, Family};
use crate::vision::VisionSpec;
use crate::weights::Manifest;
use crate::{Decoder, DecoderSpec, LoadPrice, Loading, Precision, TextCosts, Tower, TowerCosts};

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
        check_weight_format(config)?;
        let config = Section(config);
        let Family { text, vision, .. } = families::find(config)?;
        let text = text(config)?;
        let vision = vision
            .filter(|_| config.has("vision_config"))
            .map(|vision| vision(config, Section(&processor()?), &text));
        Ok(Self { text: Arc::new(text), vision })
    }

    /// What the tower costs on a Mac in half precision, whatever this machine is.
    pub fn tower_costs_on_metal(&self) -> Option<TowerCosts> {
        Some(TowerCosts::new(self.vision.as_ref()?.as_ref().ok()?.encoder, Device::METAL))
    }

    pub fn image_processor(&self) -> Option<Result<Arc<dyn ImageProcessor>>> {
        Some(self.vision.clone()?.map(|vision| vision.processor))
    }
}

#[derive(Debug)]
pub struct Blueprint {
    pub checkpoint: Arc<Checkpoint>,
    pub spec: ModelSpec,
    pub text_price: LoadPrice,
    pub text_costs: TextCosts,
    /// Or why there can be no tower.
    pub tower: Result<(LoadPrice, TowerCosts)>,
    precision: Precision,
}

impl Blueprint {
    /// Fails if the language model cannot run. A fault in the tower alone is kept in `tower`.
    pub fn new(checkpoint: Checkpoint, precision: Precision) -> Result<Self> {
        let spec = ModelSpec::read(&checkpoint.config, || read_processor_config(&checkpoint.dir))?;
        let checkpoint = Arc::new(checkpoint);
        let manifest = || Manifest::new(checkpoint.clone(), precision);
        let (for_text, for_tower) = (manifest(), manifest());
        let text_costs = Decoder::declare(&for_text, &spec.text)?.costs().clone();
        let tower = declare_tower(&for_tower, &checkpoint, &spec)
            .map(|tower| (for_tower.price(), tower.costs().clone()));
        Ok(Self { text_price: for_text.price(), text_costs, tower, checkpoint, spec, precision })
    }

    pub fn load_text(&self, reservation: &Reservation) -> Result<Loading<Decoder>> {
        let manifest = Manifest::new(self.checkpoint.clone(), self.precision);
        let decoder = Decoder::declare(&manifest, &self.spec.text)?;
        Ok(manifest.load(decoder, reservation))
    }

    pub fn load_tower(&self, reservation: &Reservation) -> Result<Loading<Tower>> {
        let manifest = Manifest::new(self.checkpoint.clone(), self.precision);
        let tower = declare_tower(&manifest, &self.checkpoint, &self.spec)?;
        Ok(manifest.load(tower, reservation))
    }
}

fn declare_tower(manifest: &Manifest, checkpoint: &Checkpoint, spec: &ModelSpec) -> Result<Tower> {
    let detection = checkpoint.detect();
    match &spec.vision {
        _ if !detection.has_tower => Err(Error::Unsupported(detection.reason)),
        Some(vision) => Tower::declare(manifest, vision.as_ref().map_err(Error::clone)?),
        None => Err(Error::Unsupported("this family's vision tower is not supported".into())),
    }
}
