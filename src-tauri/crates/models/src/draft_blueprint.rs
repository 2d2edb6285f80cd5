//! A drafter that has been validated against its target model, with its memory estimate.
//! No weights have been read.

use std::sync::Arc;

use perch_checkpoint::{Checkpoint, Error, Result, Section};
use perch_ledger::Reservation;

use crate::blueprint::is_standalone_mtp_head;
use crate::families;
use crate::text::{Assistant, AssistantSpec, MtpHead};
use crate::weights::Manifest;
use crate::{Blueprint, Costs, Decoder, DecoderSpec, Drafter, LoadEstimate, Loading, Precision};

#[derive(Debug)]
enum Form {
    Head { target: Arc<DecoderSpec>, is_standalone: bool },
    Assistant { target: Arc<DecoderSpec>, spec: AssistantSpec },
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
        Costs::Speech(_) => Err(Error::Unsupported("a speech model continues no text".into())),
    }
}

impl DraftBlueprint {
    /// The drafter in `other` or, with `None`, the MTP head in `target`'s own files.
    pub fn new(target: &Blueprint, other: Option<Checkpoint>) -> Result<Self> {
        let (spec, precision) = (language_model(target)?, target.precision);
        let (checkpoint, form) = match other {
            None => (target.checkpoint.clone(), Form::Head { target: spec, is_standalone: false }),
            Some(other) if is_standalone_mtp_head(&other.config) => {
                (Arc::new(other), Form::Head { target: spec, is_standalone: true })
            }
            Some(other) if let Some(read) = families::assistant(&other.config) => {
                let own = read(Section(&other.config), &spec)?;
                (Arc::new(other), Form::Assistant { target: spec, spec: own })
            }
            Some(other) => {
                let other = Blueprint::new(other, precision)?;
                (other.checkpoint.clone(), Form::Model(language_model(&other)?))
            }
        };
        families::check_weight_format(&checkpoint.config)?;
        let precision = match form {
            Form::Head { .. } | Form::Assistant { .. } => Precision::Like(target.dtype),
            Form::Model(_) => precision,
        };
        let mut blueprint = Self { estimate: LoadEstimate::default(), checkpoint, form, precision };
        blueprint.estimate = blueprint.declare()?.0.estimate();
        Ok(blueprint)
    }

    /// Whether it is a separate model, whose tokenizer must match the target's.
    pub fn is_model(&self) -> bool {
        matches!(self.form, Form::Model(_))
    }

    fn declare(&self) -> Result<(Manifest, Drafter)> {
        Manifest::of(&self.checkpoint, self.precision, |manifest| match &self.form {
            Form::Head { target, is_standalone } => {
                Ok(Drafter::Head(Box::new(MtpHead::declare(manifest, target, *is_standalone)?)))
            }
            Form::Assistant { target, spec } => {
                Ok(Drafter::Assistant(Box::new(Assistant::declare(manifest, spec, target)?)))
            }
            Form::Model(spec) => Ok(Drafter::Model(Box::new(Decoder::declare(manifest, spec)?))),
        })
    }

    pub fn load(&self, reservation: &Reservation) -> Result<Loading<Drafter>> {
        self.declare().map(|(manifest, drafter)| manifest.load(drafter, reservation))
    }
}
