//! Gets the features of a sequence's images: from the cache if possible, else from the vision
//! tower.

use std::ops::Range;
use std::task::Poll;
use std::time::Instant;

use perch_cache::{Key, Kind, Label};
use perch_models::{Encoding, Features, ImageRows};
use perch_prompt::{FramePosition, RgbImage, Size};

use super::Sequence;
use super::fetch::CacheFetch;
use crate::{Error, Job, Result};

/// One input of the vision tower: a whole image, or one tile. It is dropped once it is prefilled.
pub(super) struct View {
    image: usize,
    /// A hash of the model, the image's pixels, how they are resized, and the view's index.
    pub key: Key,
    pub slots: Range<usize>,
    grid: Size,
    size: Size,
    frames: u32,
    frame_position: Option<FramePosition>,
    stage: Stage,
}

enum Stage {
    Fetching(CacheFetch),
    Pixels(RgbImage),
    Encoding(Encoding),
    Ready(Features),
}

/// Whether a sequence has the image features for its next chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ImageStatus {
    Ready,
    /// It waits for pixels, for a cache read, or for another sequence to encode the same view.
    Waiting,
    /// One view must go through the tower, or be taken from the cache.
    NeedsEncoding,
}

impl View {
    pub fn all_of(job: &Job) -> Vec<Self> {
        let mut views = Vec::new();
        for (index, (image, pixels)) in job.prompt.images.iter().zip(&job.image_keys).enumerate() {
            let layout = &image.layout;
            let mut resizing =
                format!("{:?}", (layout.via, layout.size, layout.cut, layout.filter));
            // The key also stands for the view in the prefix cache, where its position matters.
            resizing.extend(image.frame_position.map(|position| format!("{position:?}")));
            for (number, ((slots, grid), size)) in
                image.slots.iter().cloned().zip(layout.view_sizes()).enumerate()
            {
                let key = Key::of(&[
                    &job.model_key.0,
                    &pixels.0,
                    resizing.as_bytes(),
                    &number.to_le_bytes(),
                ]);
                let stage = Self::fetching(key);
                let (frames, frame_position) = (layout.frames(), image.frame_position);
                views.push(Self {
                    image: index,
                    key,
                    slots,
                    grid,
                    size,
                    frames,
                    frame_position,
                    stage,
                });
            }
        }
        views
    }

    fn fetching(key: Key) -> Stage {
        Stage::Fetching(CacheFetch::NotStarted(Label::new(Kind::Features, key).key()))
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
        ImageRows::within(features, (&self.slots, self.grid, self.frame_position), chunk)
    }
}

impl Sequence {
    /// The keys of the views that it is encoding or about to. Other sequences wait for those.
    pub fn claims(&self) -> impl Iterator<Item = Key> {
        let pixel_request = self.pixel_request.as_ref().map(|(image, _)| *image);
        let is_claimed = move |view: &&View| {
            Some(view.image) == pixel_request
                || matches!(view.stage, Stage::Pixels(_) | Stage::Encoding(_))
        };
        self.views.iter().filter(is_claimed).map(|view| view.key)
    }

    /// Checks the views among the next `count` tokens, and requests the cached features or the
    /// pixels of the first that is not ready.
    pub fn poll_images(
        &mut self,
        count: usize,
        claimed_by_others: impl Fn(Key) -> bool,
    ) -> ImageStatus {
        let end = self.computed() + count;
        let Some(view) = self
            .views
            .iter_mut()
            .find(|view| !view.is_ready())
            .filter(|view| view.slots.start < end)
        else {
            return ImageStatus::Ready;
        };
        let Stage::Fetching(fetch) = &mut view.stage else { return ImageStatus::NeedsEncoding };
        match fetch.poll(&self.cache, &self.client) {
            Poll::Pending => return ImageStatus::Waiting,
            Poll::Ready(Some(_)) => return ImageStatus::NeedsEncoding,
            Poll::Ready(None) => {}
        }
        if self.pixel_request.is_none()
            && self.cache.keeps(Kind::Features)
            && claimed_by_others(view.key)
        {
            view.stage = View::fetching(view.key);
            return ImageStatus::Waiting;
        }

        let (image, missed) = (view.image, view.key);
        let (_, answer) =
            self.pixel_request.get_or_insert_with(|| (image, self.client.ask_for_pixels(image)));
        let Ok(supplied) = answer.try_recv() else { return ImageStatus::Waiting };
        self.pixel_request = None;
        self.stats.images_encoded += 1;
        // The image's first views may be prefilled and dropped already, so match from the end.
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
        ImageStatus::NeedsEncoding
    }

    /// What the next call of [`Self::encode`] may add to MLX's memory.
    pub fn encoding_estimate(&self) -> u64 {
        let Some((view, tower)) =
            self.views.iter().find(|view| !view.is_ready()).zip(self.tower.as_ref())
        else {
            return 0;
        };
        let is_cached = matches!(view.stage, Stage::Fetching(_));
        tower.costs().features_bytes(view.size)
            + if is_cached { 0 } else { tower.costs().encode_frames_bytes(view.size, view.frames) }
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
            Stage::Fetching(CacheFetch::Done(Some(blob))) => {
                let features = tower.read_features(&blob.bytes, view.size, reservation);
                view.stage = features.map_or(Stage::Fetching(CacheFetch::Done(None)), Stage::Ready);
            }
            Stage::Pixels(pixels) => {
                view.stage = Stage::Encoding(tower.begin(pixels, view.frames, reservation)?)
            }
            _ => {}
        }
        if let Stage::Encoding(encoding) = &mut view.stage
            && let Some(features) = tower.advance(encoding, reservation)?
        {
            let (label, bytes) =
                (Label::new(Kind::Features, view.key), tower.costs().features_bytes(view.size));
            self.cache.put(label, bytes, |out| super::warn_if_unsaved(features.write(out)));
            view.stage = Stage::Ready(features);
        }
        Ok(())
    }
}
