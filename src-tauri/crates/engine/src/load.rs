//! Loads a language model, a vision tower or a drafter in short steps, so that other jobs keep
//! running.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use perch_ledger::Reservation;
use perch_models::{
    Blueprint, Costs, Decoder, DraftBlueprint, Drafter, LoadError, LoadEstimate, Loading,
    SpeechModel, TextEncoder, Tower,
};
use tokio::sync::oneshot;

use crate::speculative::{LoadedDrafter, Timings};
use crate::{Error, Result, Weights};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Component {
    Text,
    Tower,
    Drafter,
}

#[derive(Debug, Clone)]
pub enum Source {
    Text(Arc<Blueprint>),
    Tower(Arc<Blueprint>),
    Drafter(Arc<DraftBlueprint>),
}

impl Source {
    pub fn component(&self) -> Component {
        match self {
            Self::Text(_) => Component::Text,
            Self::Tower(_) => Component::Tower,
            Self::Drafter(_) => Component::Drafter,
        }
    }

    pub fn estimate(&self) -> LoadEstimate {
        match self {
            Self::Text(blueprint) => blueprint.text_estimate,
            Self::Tower(blueprint) => {
                blueprint.tower.as_ref().map_or(LoadEstimate::default(), |tower| tower.0)
            }
            Self::Drafter(blueprint) => blueprint.estimate,
        }
    }
}

pub(crate) struct Request {
    pub source: Source,
    pub reservation: Reservation,
    pub progress: Box<dyn Fn(f32) + Send>,
    pub reply: oneshot::Sender<Result<Weights>>,
}

pub(crate) enum Loaded {
    Text(Rc<Decoder>, Rc<RefCell<Timings>>),
    Drafter(Rc<LoadedDrafter>),
    Encoder(Rc<TextEncoder>),
    Speech(Rc<SpeechModel>),
    Tower(Rc<Tower>),
}

enum Partial {
    Text(Box<Loading<Decoder>>),
    Encoder(Box<Loading<TextEncoder>>),
    Speech(Box<Loading<SpeechModel>>),
    Tower(Box<Loading<Tower>>),
    Drafter(Box<Loading<Drafter>>),
}

pub(crate) struct Load {
    partial: Option<Partial>,
    pub request: Request,
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        match error {
            LoadError::Files(error) => error.into(),
            LoadError::Device(exception) => exception.into(),
        }
    }
}

impl Load {
    pub fn new(request: Request) -> Self {
        Self { partial: None, request }
    }

    /// Reads about a second's worth. After the last step it returns the weights, and shrinks the
    /// reservation to their size.
    pub fn advance(&mut self) -> Result<Option<Loaded>> {
        let Request { source, reservation, progress, .. } = &mut self.request;
        let mut partial = match (self.partial.take(), &*source) {
            (Some(partial), _) => partial,
            (None, Source::Text(blueprint)) => match blueprint.costs {
                Costs::Decoder(_) => Partial::Text(Box::new(blueprint.load_text(reservation)?)),
                Costs::Encoder(_) => {
                    Partial::Encoder(Box::new(blueprint.load_encoder(reservation)?))
                }
                Costs::Speech(_) => Partial::Speech(Box::new(blueprint.load_speech(reservation)?)),
            },
            (None, Source::Tower(blueprint)) => {
                Partial::Tower(Box::new(blueprint.load_tower(reservation)?))
            }
            (None, Source::Drafter(blueprint)) => {
                Partial::Drafter(Box::new(blueprint.load(reservation)?))
            }
        };
        let done = match &mut partial {
            Partial::Text(loading) => loading.step()?,
            Partial::Encoder(loading) => loading.step()?,
            Partial::Speech(loading) => loading.step()?,
            Partial::Tower(loading) => loading.step()?,
            Partial::Drafter(loading) => loading.step()?,
        };
        progress(done);
        if done < 1.0 {
            self.partial = Some(partial);
            return Ok(None);
        }
        let loaded = match partial {
            Partial::Encoder(loading) => Loaded::Encoder(Rc::new(loading.finish()?)),
            Partial::Text(loading) => {
                let decoder = loading.finish()?;
                decoder.prepare_kernels();
                Loaded::Text(Rc::new(decoder), Rc::default())
            }
            Partial::Speech(loading) => Loaded::Speech(Rc::new(loading.finish()?)),
            Partial::Tower(loading) => Loaded::Tower(Rc::new(loading.finish()?)),
            Partial::Drafter(loading) => {
                Loaded::Drafter(Rc::new(LoadedDrafter::new(loading.finish()?)))
            }
        };
        reservation.shrink_to(source.estimate().resident);
        Ok(Some(loaded))
    }
}
