//! Decodes and resizes a request's images, one at a time, off the engine's thread.

use std::collections::HashMap;
use std::sync::Arc;

use perch_cache::{Cache, Key, Kind, Label};
use perch_ledger::{MIB, Reservation};
use perch_prompt::{PromptImage, RgbImage};

use crate::caches::fetch;
use crate::error::blocking;
use crate::{Code, Failure, Result};

/// Views that may wait for the tower, beyond those of one image.
const READY_BYTES: u64 = 32 * MIB;

pub(super) struct PixelSource {
    images: Vec<PromptImage>,
    ready: HashMap<usize, Vec<RgbImage>>,
    reservation: Arc<Reservation>,
}

impl PixelSource {
    /// One image being rendered, beside the views that are ready or in the engine.
    pub fn estimate(images: &[PromptImage]) -> u64 {
        images.iter().map(PromptImage::render_bytes).max().unwrap_or(0) + Self::ready_budget(images)
    }

    /// A lone image's views are within the estimate of rendering it.
    fn ready_budget(images: &[PromptImage]) -> u64 {
        let views = || images.iter().map(|image| image.layout.views_bytes());
        if images.len() == 1 {
            0
        } else {
            views().sum::<u64>().min(views().max().unwrap_or(0) + READY_BYTES)
        }
    }

    /// Gives the hash of each image's pixels. A file that has been seen before is not decoded; a
    /// new one is, so that damage is found before the reply begins. It is an error, unless there is
    /// a list of `damaged` images to add it to.
    pub async fn prepare(
        images: &[PromptImage],
        reservation: Reservation,
        cache: &Cache,
        mut damaged: Option<&mut Vec<(usize, String)>>,
    ) -> Result<(Self, Vec<Key>)> {
        let mut source = Self {
            images: images.to_vec(),
            ready: HashMap::new(),
            reservation: Arc::new(reservation),
        };
        let (mut room, mut keys) = (Self::ready_budget(images), Vec::new());
        for (index, image) in images.iter().enumerate() {
            let file = image.file.clone();
            let label =
                Label::new(Kind::Identity, blocking(move || Key::of(&[file.bytes()])).await?);
            if let Some(known) =
                fetch(cache, &label).await.and_then(|blob| blob.bytes.first_chunk().copied())
            {
                keys.push(Key(known));
                continue;
            }
            let (key, views) = match (source.render(index).await, &mut damaged) {
                (Err(failure), Some(damaged)) if failure.code == Code::InvalidImage => {
                    damaged.push((index, failure.message));
                    continue;
                }
                (rendered, _) => rendered.map_err(|failure| about_image(failure, index))?,
            };
            cache.put(label, key.0.len() as u64, |out| out.extend(key.0));
            keys.push(key);
            if images.len() == 1 || room >= image.layout.views_bytes() {
                room = room.saturating_sub(image.layout.views_bytes());
                source.ready.insert(index, views);
            }
        }
        Ok((source, keys))
    }

    pub async fn take(&mut self, index: usize) -> Result<Vec<RgbImage>> {
        match self.ready.remove(&index) {
            Some(views) => Ok(views),
            None => Ok(self.render(index).await.map_err(|failure| about_image(failure, index))?.1),
        }
    }

    async fn render(&self, index: usize) -> Result<(Key, Vec<RgbImage>)> {
        let (image, reservation) = (self.images[index].clone(), self.reservation.clone());
        let rendered = blocking(move || {
            let picture = image.file.decode(&reservation)?;
            let key = Key::of(&[&picture.width().to_le_bytes(), picture.as_raw()]);
            Ok((key, image.views(picture, &reservation)?))
        });
        rendered.await?.map_err(|error: perch_prompt::Error| error.into())
    }
}

fn about_image(failure: Failure, index: usize) -> Failure {
    failure.about(format!("Image {}", index + 1))
}
