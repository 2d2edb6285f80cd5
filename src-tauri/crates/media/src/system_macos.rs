//! Video, and sound in the rarer codecs, through AVFoundation.

// The calls that replace these are asynchronous, for the sake of a main thread. A reader has none.
#![allow(deprecated)]

use std::path::Path;
use std::ptr::NonNull;

use image::RgbImage;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::AnyObject;
use objc2_av_foundation::{
    AVAssetImageGenerator, AVAssetReader, AVAssetReaderAudioMixOutput, AVAssetReaderStatus,
    AVAssetReferenceRestrictions, AVAssetTrack, AVMediaType, AVMediaTypeAudio, AVMediaTypeVideo,
    AVURLAsset, AVURLAssetOverrideMIMETypeKey, AVURLAssetReferenceRestrictionsKey,
};
use objc2_avf_audio::{
    AVFormatIDKey, AVLinearPCMBitDepthKey, AVLinearPCMIsBigEndianKey, AVLinearPCMIsFloatKey,
    AVLinearPCMIsNonInterleaved, AVNumberOfChannelsKey, AVSampleRateKey,
};
use objc2_core_foundation::CGSize;
use objc2_core_media::{CMTime, kCMTimeZero};
use objc2_foundation::{NSArray, NSDictionary, NSNumber, NSURL, ns_string};
use perch_prompt::{Size, VideoTrack, pixels_of};

use crate::sound::{Container, SAMPLE_RATE, Sink};
use crate::video::{self, VideoFacts, damaged};
use crate::{Result, invalid};

const TICKS_PER_SECOND: i32 = 90_000;

/// The type is named, because a stored file has no extension, and so that none passes for a
/// playlist. References to other files and addresses are refused.
fn open(path: &Path, container: Container) -> Result<Retained<AVURLAsset>> {
    let url = NSURL::from_file_path(path).ok_or_else(|| damaged("its path cannot be used"))?;
    let forbid_all = NSNumber::new_usize(AVAssetReferenceRestrictions::ForbidAll.0);
    let mime_type = if container == Container::Wav {
        ns_string!("audio/wav")
    } else {
        ns_string!("video/quicktime")
    };
    let values: [&AnyObject; 2] = [mime_type, &forbid_all];
    // SAFETY: the keys are constants of the framework, and each value has the type that its key documents.
    unsafe {
        let keys = [AVURLAssetOverrideMIMETypeKey, AVURLAssetReferenceRestrictionsKey];
        Ok(AVURLAsset::URLAssetWithURL_options(
            &url,
            Some(&NSDictionary::from_slices(&keys, &values)),
        ))
    }
}

fn first_track(asset: &AVURLAsset, kind: Option<&AVMediaType>) -> Option<Retained<AVAssetTrack>> {
    // SAFETY: the asset is live.
    unsafe { asset.tracksWithMediaType(kind?) }.firstObject()
}

pub(crate) fn examine(path: &Path) -> Result<VideoFacts> {
    let asset = open(path, Container::Mp4)?;
    // SAFETY: the asset and its tracks are live, and the media types are constants of the framework.
    unsafe {
        if asset.hasProtectedContent() {
            return Err(invalid("The video is locked by copy protection."));
        }
        let track = first_track(&asset, AVMediaTypeVideo).map(|track| {
            let (CGSize { width, height }, turn) =
                (track.naturalSize(), track.preferredTransform());
            let [width, height] =
                [width * turn.a + height * turn.c, width * turn.b + height * turn.d]
                    .map(|side| side.abs().round() as u32);
            let seconds = track.timeRange().duration.seconds();
            video::track(Size { width, height }, seconds, track.nominalFrameRate().into())
        });
        let has_sound = first_track(&asset, AVMediaTypeAudio).is_some();
        Ok(VideoFacts { track: track.transpose()?, has_sound })
    }
}

/// Gives `take` the frame at each index, as if the video had a constant rate.
pub(crate) fn decode_frames(
    path: &Path,
    track: &VideoTrack,
    indices: &[u32],
    take: &mut dyn FnMut(RgbImage) -> Result<()>,
) -> Result<()> {
    let asset = open(path, Container::Mp4)?;
    // SAFETY: the asset is live, and the time is a constant of the framework.
    let generator = unsafe {
        let generator = AVAssetImageGenerator::assetImageGeneratorWithAsset(&asset);
        generator.setAppliesPreferredTrackTransform(true);
        generator.setRequestedTimeToleranceBefore(kCMTimeZero);
        generator.setRequestedTimeToleranceAfter(kCMTimeZero);
        generator
    };
    indices.iter().try_for_each(|&index| {
        autoreleasepool(|_| {
            // A time well within the frame is safe from rounding.
            let seconds = (f64::from(index) + 0.25) / track.rate;
            // SAFETY: the generator is live, and the pointer for the actual time may be null.
            let image = unsafe {
                let time = CMTime::with_seconds(seconds, TICKS_PER_SECOND);
                generator.copyCGImageAtTime_actualTime_error(time, std::ptr::null_mut())
            };
            let image = image.map_err(|error| damaged(error.localizedDescription().to_string()))?;
            take(pixels_of(&image, track.size).ok_or_else(|| damaged("a frame cannot be drawn"))?)
        })
    })
}

/// A reader that has begun to give the first sound track as floats, in mono at Whisper's rate.
fn start_sound(
    asset: &AVURLAsset,
) -> Option<(Retained<AVAssetReader>, Retained<AVAssetReaderAudioMixOutput>)> {
    // SAFETY: the keys are constants of the framework, and each value is a number, as its key documents.
    unsafe {
        let settings = [
            (AVFormatIDKey?, u32::from_be_bytes(*b"lpcm")),
            (AVSampleRateKey?, SAMPLE_RATE),
            (AVNumberOfChannelsKey?, 1),
            (AVLinearPCMBitDepthKey?, 32),
            (AVLinearPCMIsFloatKey?, 1),
            (AVLinearPCMIsBigEndianKey?, 0),
            (AVLinearPCMIsNonInterleaved?, 0),
        ];
        let numbers = settings.map(|(_, value)| NSNumber::new_u32(value));
        let values = numbers.each_ref().map(|number| -> &AnyObject { number });
        let settings = NSDictionary::from_slices(&settings.map(|(key, _)| key), &values);
        let tracks = NSArray::from_retained_slice(&[first_track(asset, AVMediaTypeAudio)?]);
        let output =
            AVAssetReaderAudioMixOutput::assetReaderAudioMixOutputWithAudioTracks_audioSettings(
                &tracks,
                Some(&settings),
            );
        let reader = AVAssetReader::assetReaderWithAsset_error(asset).ok()?;
        reader.canAddOutput(&output).then(|| reader.addOutput(&output))?;
        reader.startReading().then_some((reader, output))
    }
}

/// Returns whether all of the sound was decoded.
pub(crate) fn decode_sound(path: &Path, container: Container, sink: Sink) -> Result<bool> {
    let Some((reader, output)) = start_sound(&*open(path, container)?) else { return Ok(false) };
    // SAFETY: the reader has started, and `samples` has room for the bytes that are copied.
    let next = || unsafe {
        let Some(block) = output.copyNextSampleBuffer()?.data_buffer() else {
            return Some(Vec::new());
        };
        let mut samples = vec![0f32; block.data_length() / 4];
        let (length, target) = (4 * samples.len(), NonNull::new(samples.as_mut_ptr().cast())?);
        (length == 0 || block.copy_data_bytes(0, length, target) == 0).then_some(samples)
    };
    while let Some(samples) = autoreleasepool(|_| next()) {
        sink(&samples, SAMPLE_RATE)?;
    }
    // SAFETY: the reader is live.
    Ok(unsafe { reader.status() } == AVAssetReaderStatus::Completed)
}
