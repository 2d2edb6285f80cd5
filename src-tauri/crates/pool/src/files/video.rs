//! A recording as its transcript, and a video as its frames and the transcript of its sound.

use perch_ledger::MIB;
use perch_media::{VideoFacts, decoder_bytes};
use perch_prompt::{VideoPlan, VideoTrack, clock};

use super::{Audience, Expansion, FileReading};
use crate::{Code, ImageFile, Result};

/// A video's frames take at most this, or half of the context window.
const MAX_VIDEO_TOKENS: usize = 12_288;

impl Audience {
    /// `None` if it cannot see.
    pub(super) fn plan(&self, track: VideoTrack) -> Option<VideoPlan> {
        let budget = MAX_VIDEO_TOKENS.min(self.context_window / 2);
        Some(VideoPlan::new(&**self.processor.as_ref()?, track, budget, self.max_image_side))
    }
}

impl FileReading<'_> {
    pub(super) async fn video_facts(&mut self) -> Result<VideoFacts> {
        let (pool, subject) = (self.pool, (self.ticket, self.file));
        // The system's decoder looks at the first frames.
        let read = pool.run_reader(subject, [4 * MIB, 64 * MIB], |reader| reader.video_facts());
        self.cached("video", read).await
    }

    async fn frames(&mut self, plan: &VideoPlan) -> Result<Vec<ImageFile>> {
        let (pool, subject) = (self.pool, (self.ticket, self.file));
        let groups = plan.frames.chunks(plan.frames_per_picture());
        let names: Vec<_> =
            groups.clone().map(|group| format!("{group:?} {:?}", plan.size)).collect();
        // A PNG of noise is a little larger than its pixels.
        let group_bytes = 4 * plan.size.area() * plan.frames_per_picture() as u64 + 4096;
        let memory = [
            4 * MIB + 10 * plan.track.size.area() + 4 * group_bytes,
            decoder_bytes(plan.track.size),
        ];
        let take = |missing: Vec<usize>| {
            let frames = missing.iter().flat_map(|&index| groups.clone().nth(index)).flatten();
            let plan = VideoPlan { frames: frames.copied().collect(), ..plan.clone() };
            pool.run_reader(subject, memory, move |reader| reader.frames(plan.clone()))
        };
        let files = self.cached_images(&names, group_bytes * names.len() as u64, take).await?;
        Ok(files.into_iter().map(ImageFile::new).collect::<perch_prompt::Result<_>>()?)
    }

    async fn spoken_text(&mut self) -> Result<String> {
        match &self.file.options.transcript {
            Some(text) => Ok(text.clone()),
            None => self.transcribe_for_chat(&|_, _| ()).await,
        }
    }

    pub(super) async fn add_recording(&mut self, out: &mut Expansion) -> Result<()> {
        let text = self.spoken_text().await?;
        out.open("recording", self.file);
        out.write(&described(&text));
        out.close("recording");
        Ok(())
    }

    pub(super) async fn add_video(
        &mut self,
        audience: &Audience,
        out: &mut Expansion,
    ) -> Result<()> {
        let VideoFacts { track, has_sound } = self.video_facts().await?;
        let Some(track) = track else { return self.add_recording(out).await };
        let is_text_only = self.file.options.is_text_only;
        match audience.plan(track).zip(audience.processor.as_ref()).filter(|_| !is_text_only) {
            // Nothing goes around the frames, since the Qwens were trained with nothing there.
            Some((plan, processor)) => {
                out.parts = plan.parts(&**processor, self.frames(&plan).await?)
            }
            None => {
                if !is_text_only {
                    out.omit(audience, audience.cannot_see("a video's frames"))?;
                }
                out.write(&format!(
                    "[The frames of a video of {} are left out]\n",
                    clock(track.seconds())
                ));
            }
        }
        if !has_sound {
            return Ok(());
        }
        match self.spoken_text().await {
            Ok(text) => {
                out.open("sound_track", self.file);
                out.write(&described(&text));
                out.close("sound_track");
            }
            // The frames are worth an answer by themselves, and the user is told.
            Err(failure) if failure.code == Code::InvalidAttachment => {
                out.write("[The video has sound, which was not transcribed]\n");
                out.notes.push(format!("The model did not hear a video's sound. {failure}"));
            }
            Err(failure) => return Err(failure),
        }
        Ok(())
    }
}

fn described(transcript: &str) -> String {
    match transcript {
        "" => "[Nobody speaks in it]".into(),
        text => format!("[Transcript]\n{text}"),
    }
}
