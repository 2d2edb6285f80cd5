//! Loads a language model or a tower, a slice at a time.

use std::rc::Rc;
use std::sync::Arc;

use perch_ledger::Reservation;
use perch_models::{Bert, Blueprint, Costs, Decoder, LoadError, Loading, Tower};
use tokio::sync::oneshot;

use crate::{Error, Result, Weights};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Component {
    Text,
    Tower,
}

pub(crate) struct Request {
    pub blueprint: Arc<Blueprint>,
    pub component: Component,
    pub reservation: Reservation,
    pub progress: Box<dyn Fn(f32) + Send>,
    pub reply: oneshot::Sender<Result<Weights>>,
}

pub(crate) enum Loaded {
    Text(Rc<Decoder>),
    Encoder(Rc<Bert>),
    Tower(Rc<Tower>),
}

enum Partial {
    Text(Box<Loading<Decoder>>),
    Encoder(Box<Loading<Bert>>),
    Tower(Box<Loading<Tower>>),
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

    /// Gives the weights after the last slice, and leaves only their own bytes reserved.
    pub fn advance(&mut self) -> Result<Option<Loaded>> {
        let Request { blueprint, component, reservation, progress, .. } = &mut self.request;
        let mut partial = match (self.partial.take(), component) {
            (Some(partial), _) => partial,
            (None, Component::Text) if matches!(blueprint.costs, Costs::Encoder(_)) => {
                Partial::Encoder(Box::new(blueprint.load_encoder(reservation)?))
            }
            (None, Component::Text) => Partial::Text(Box::new(blueprint.load_text(reservation)?)),
            (None, Component::Tower) => {
                Partial::Tower(Box::new(blueprint.load_tower(reservation)?))
            }
        };
        let done = match &mut partial {
            Partial::Text(loading) => loading.step()?,
            Partial::Encoder(loading) => loading.step()?,
            Partial::Tower(loading) => loading.step()?,
        };
        progress(done);
        if done < 1.0 {
            self.partial = Some(partial);
            return Ok(None);
        }
        let (loaded, price) = match partial {
            Partial::Encoder(loading) => {
                (Loaded::Encoder(Rc::new(loading.finish()?)), blueprint.text_price)
            }
            Partial::Text(loading) => {
                (Loaded::Text(Rc::new(loading.finish()?)), blueprint.text_price)
            }
            Partial::Tower(loading) => {
                (Loaded::Tower(Rc::new(loading.finish()?)), blueprint.tower.clone()?.0)
            }
        };
        reservation.shrink_to(price.resident);
        Ok(Some(loaded))
    }
}
