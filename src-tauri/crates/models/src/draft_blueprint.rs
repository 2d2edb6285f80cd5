//! A drafter that is checked against its target and estimated, with no weights read.

use std::sync::Arc;

use perch_checkpoint::{Checkpoint, Error, Result};
use perch_ledger::Reservation;

use crate::blueprint::is_lone_head;
use crate::text::DraftHead;
use crate::weights::Manifest;
use crate::{Blueprint, Costs, Decoder, DecoderSpec, Drafter, LoadEstimate, Loading, Precision};

#[derive(Debug)]
enum Form {
    Head { target: Arc<DecoderSpec>, stands_alone: bool },
    Model(Arc<DecoderSpec>),
}

#[derive(Debug)]
pub struct DraftBlueprint {
    pub estimate: LoadEstimate,
    checkpoint: Arc<Checkpoint>,
    form: Form,
    precision: Precision,
}

fn language_model(blueprint: &Blueprint) -> Result<Arc<DecoderSpec>> {
    match &blueprint.costs {
        Costs::Decoder(costs) => Ok(costs.shared_spec()),
        Costs::Encoder(_) => Err(Error::Unsupported("an encoder writes no text".into())),
    }
}

impl DraftBlueprint {
    /// The head in `target`'s own files, or what `other` holds.
    pub fn new(target: &Blueprint, other: Option<Checkpoint>) -> Result<Self> {
        let (spec, precision) = (language_model(target)?, target.precision);
        let (checkpoint, form) = match other {
            None => (target.checkpoint.clone(), Form::Head { target: spec, stands_alone: false }),
            Some(other) if is_lone_head(&other.config) => {
                (Arc::new(other), Form::Head { target: spec, stands_alone: true })
            }
            Some(other) => {
                let other = Blueprint::new(other, precision)?;
                (other.checkpoint.clone(), Form::Model(language_model(&other)?))
            }
        };
        let precision = match form {
            Form::Head { .. } => Precision::Like(target.dtype),
            Form::Model(_) => precision,
        };
        let mut blueprint = Self { estimate: LoadEstimate::default(), checkpoint, form, precision };
        blueprint.estimate = blueprint.declare()?.0.estimate();
        Ok(blueprint)
    }

    /// Whether it has a tokenizer of its own, which must be its target's.
    pub fn is_model(&self) -> bool {
        matches!(self.form, Form::Model(_))
    }

    fn declare(&self) -> Result<(Manifest, Drafter)> {
        Manifest::of(&self.checkpoint, self.precision, |manifest| match &self.form {
            Form::Head { target, stands_alone } => {
                Ok(Drafter::Head(Box::new(DraftHead::declare(manifest, target, *stands_alone)?)))
            }
            Form::Model(spec) => Ok(Drafter::Model(Box::new(Decoder::declare(manifest, spec)?))),
        })
    }

    pub fn load(&self, reservation: &Reservation) -> Result<Loading<Drafter>> {
        self.declare().map(|(manifest, drafter)| manifest.load(drafter, reservation))
    }
}
