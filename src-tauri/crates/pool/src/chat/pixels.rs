//! Decodes and resizes a request's images, one at a time, off the engine's thread.

use std::collections::HashMap;
use std::sync::Arc;

use perch_ledger::{MIB, Reservation};
use perch_prompt::{PromptImage, RgbImage};

use crate::error::blocking;
use crate::{Failure, Result};

/// Views that may wait for the tower, beyond those of one image.
const READY_BYTES: u64 = 32 * MIB;

pub(super) struct PixelSource {
    images: Vec<PromptImage>,
    ready: HashMap<usize, Vec<RgbImage>>,
    reservation: Arc<Reservation>,
}

impl PixelSource {
    /// One image being rendered, beside the views that are ready or in the engine.
    pub fn price(images: &[PromptImage]) -> u64 {
        images.iter().map(PromptImage::render_bytes).max().unwrap_or(0) + Self::ready_budget(images)
    }

    fn ready_budget(images: &[PromptImage]) -> u64 {
        let views = || images.iter().map(|image| image.layout.views_bytes());
        views().sum::<u64>().min(views().max().unwrap_or(0) + READY_BYTES)
    }

    /// Decodes every image, so that a damaged one fails the request before its reply begins.
    pub async fn prepare(images: &[PromptImage], reservation: Reservation) -> Result<Self> {
        let mut source = Self {
            images: images.to_vec(),
            ready: HashMap::new(),
            reservation: Arc::new(reservation),
        };
        let mut room = Self::ready_budget(images);
        for (index, image) in images.iter().enumerate() {
            let views = source.take(index).await?;
            if let Some(left) = room.checked_sub(image.layout.views_bytes()) {
                room = left;
                source.ready.insert(index, views);
            }
        }
        Ok(source)
    }

    pub async fn take(&mut self, index: usize) -> Result<Vec<RgbImage>> {
        if let Some(views) = self.ready.remove(&index) {
            return Ok(views);
        }
        let (image, reservation) = (self.images[index].clone(), self.reservation.clone());
        let views = blocking(move || image.render(&reservation)).await?;
        views.map_err(|error| Failure::from(error).about(format!("Image {}", index + 1)))
    }
}
