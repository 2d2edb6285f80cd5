//! Gets a sequence the features of its images: from the cache if it can, else from the tower.

use std::ops::Range;
use std::task::Poll;
use std::time::Instant;

use perch_cache::{Key, Kind, Label};
use perch_models::{Encoding, Features, ImageRows};
use perch_prompt::{RgbImage, Size};

use super::Sequence;
use super::delivery::Delivery;
use crate::{Error, Job, Result};

/// One view of an image, until its positions have been read.
pub(super) struct View {
    image: usize,
    /// Of the weights, the upright pixels, how they are resized, and which view it is.
    pub key: Key,
    pub slots: Range<usize>,
    grid: Size,
    size: Size,
    stage: Stage,
}

enum Stage {
    Sought(Delivery),
    Pixels(RgbImage),
    Encoding(Encoding),
    Ready(Features),
}

/// What a sequence's next chunk lacks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lack {
    Nothing,
    /// Another thread, or another sequence, will bring it.
    Delivery,
    /// One view must go through the tower, or be taken from the cache.
    Work,
}

impl View {
    pub fn all_of(job: &Job) -> Vec<Self> {
        let mut views = Vec::new();
        for (index, (image, pixels)) in job.prompt.images.iter().zip(&job.image_keys).enumerate() {
            let layout = &image.layout;
            let resizing = format!("{:?}", (layout.via, layout.size, layout.cut, layout.filter));
            for (number, ((slots, grid), size)) in
                image.slots.iter().cloned().zip(layout.view_sizes()).enumerate()
            {
                let key = Key::of(&[
                    &job.model_key.0,
                    &pixels.0,
                    resizing.as_bytes(),
                    &number.to_le_bytes(),
                ]);
                let stage = Self::sought(key);
                views.push(Self { image: index, key, slots, grid, size, stage });
            }
        }
        views
    }

    fn sought(key: Key) -> Stage {
        Stage::Sought(Delivery::Unasked(Label::new(Kind::Features, key).key()))
    }

    fn is_ready(&self) -> bool {
        matches!(self.stage, Stage::Ready(_))
    }

    pub fn features_bytes(&self) -> u64 {
        let Stage::Ready(features) = &self.stage else { return 0 };
        features.depths.iter().map(|depth| depth.nbytes() as u64).sum()
    }

    /// The part of its features that falls in `chunk`.
    pub fn rows(&self, chunk: &Range<usize>) -> Option<ImageRows<'_>> {
        let Stage::Ready(features) = &self.stage else { return None };
        ImageRows::within(features, (&self.slots, self.grid), chunk)
    }
}

impl Sequence {
    /// The views that it has undertaken to encode, which other sequences therefore wait for.
    pub fn claims(&self) -> impl Iterator<Item = Key> {
        let asked = self.asked.as_ref().map(|(image, _)| *image);
        let is_claimed = move |view: &&View| {
            Some(view.image) == asked || matches!(view.stage, Stage::Pixels(_) | Stage::Encoding(_))
        };
        self.views.iter().filter(is_claimed).map(|view| view.key)
    }

    /// Asks for whatever the first unready view among the next `count` tokens needs.
    pub fn lack(&mut self, count: usize, claimed_by_others: impl Fn(Key) -> bool) -> Lack {
        let end = self.done() + count;
        let Some(view) = self
            .views
            .iter_mut()
            .find(|view| !view.is_ready())
            .filter(|view| view.slots.start < end)
        else {
            return Lack::Nothing;
        };
        let Stage::Sought(delivery) = &mut view.stage else { return Lack::Work };
        match delivery.poll(&self.cache, &self.client) {
            Poll::Pending => return Lack::Delivery,
            Poll::Ready(Some(_)) => return Lack::Work,
            Poll::Ready(None) => {}
        }
        if self.asked.is_none() && self.cache.keeps(Kind::Features) && claimed_by_others(view.key) {
            view.stage = View::sought(view.key);
            return Lack::Delivery;
        }

        let (image, missed) = (view.image, view.key);
        let (_, answer) =
            self.asked.get_or_insert_with(|| (image, self.client.ask_for_pixels(image)));
        let Ok(supplied) = answer.try_recv() else { return Lack::Delivery };
        self.asked = None;
        self.stats.images_encoded += 1;
        // The image's first views may lie behind the sequence already.
        let own = self.views.iter_mut().filter(|view| view.image == image).rev();
        for (view, pixels) in
            own.zip(supplied.into_iter().rev()).filter(|(view, _)| !view.is_ready())
        {
            if view.key == missed
                || !self.cache.contains(Label::new(Kind::Features, view.key).key())
            {
                view.stage = Stage::Pixels(pixels);
            }
        }
        Lack::Work
    }

    /// What the next call of [`Self::encode`] may add to MLX's memory.
    pub fn encoding_estimate(&self) -> u64 {
        let Some((view, tower)) =
            self.views.iter().find(|view| !view.is_ready()).zip(self.tower.as_ref())
        else {
            return 0;
        };
        let is_cached = matches!(view.stage, Stage::Sought(_));
        tower.costs().features_bytes(view.size)
            + if is_cached { 0 } else { tower.costs().encode_bytes(view.size) }
    }

    /// One step of work on the first view that has no features.
    pub fn encode(&mut self) -> Result<()> {
        let tower = self
            .tower
            .as_ref()
            .ok_or_else(|| Error::Device("the request has images and no vision tower".into()))?;
        let Some(view) = self.views.iter_mut().find(|view| !view.is_ready()) else { return Ok(()) };
        let reservation = &self.job.reservation;
        self.last_encoded = Instant::now();
        match &view.stage {
            Stage::Sought(Delivery::Arrived(Some(blob))) => {
                let features = tower.read_features(&blob.bytes, view.size, reservation);
                view.stage = features.map_or(Stage::Sought(Delivery::Arrived(None)), Stage::Ready);
            }
            Stage::Pixels(pixels) => {
                view.stage = Stage::Encoding(tower.begin(pixels, reservation)?)
            }
            _ => {}
        }
        if let Stage::Encoding(encoding) = &mut view.stage
            && let Some(features) = tower.advance(encoding, reservation)?
        {
            let (label, bytes) =
                (Label::new(Kind::Features, view.key), tower.costs().features_bytes(view.size));
            self.cache.put(label, bytes, |out| super::saved(features.write(out)));
            view.stage = Stage::Ready(features);
        }
        Ok(())
    }
}
