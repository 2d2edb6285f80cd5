//! Opus, the codec of most voice messages. Symphonia unpacks its packets, and does not decode them.

use std::ptr::NonNull;

use unsafe_libopus::{
    OpusMSDecoder, opus_multistream_decode_float, opus_multistream_decoder_create,
    opus_multistream_decoder_destroy,
};

use super::SAMPLE_RATE;

/// A packet lasts at most 120 ms.
const MAX_SAMPLES: usize = SAMPLE_RATE as usize * 120 / 1000;

pub(super) struct OpusDecoder {
    state: NonNull<OpusMSDecoder>,
    pub channels: usize,
}

impl OpusDecoder {
    /// `header` is the stream's identification header (RFC 7845, section 5.1).
    pub fn new(header: &[u8]) -> Option<Self> {
        let channels = *header.get(9).filter(|&&count| count > 0)?;
        let (streams, coupled, mapping) = match header.get(18..)? {
            [0, ..] => (1, channels - 1, &[0, 1][..]),
            [_, streams, coupled, mapping @ ..] => (*streams, *coupled, mapping),
            _ => return None,
        };
        let mapping = mapping.get(..channels.into())?;
        // SAFETY: the mapping has an entry for each channel, and the error code is optional.
        let state = unsafe {
            opus_multistream_decoder_create(
                SAMPLE_RATE as i32,
                channels.into(),
                streams.into(),
                coupled.into(),
                mapping.as_ptr(),
                std::ptr::null_mut(),
            )
        };
        Some(Self { state: NonNull::new(state)?, channels: channels.into() })
    }

    /// Fills `samples` with the channels interleaved, at Whisper's rate. `None` if the packet is damaged.
    pub fn decode(&mut self, packet: &[u8], samples: &mut Vec<f32>) -> Option<()> {
        samples.resize(MAX_SAMPLES * self.channels, 0.0);
        let (state, length) = (self.state.as_ptr(), packet.len().try_into().ok()?);
        // SAFETY: the decoder is live, and `samples` has the room that is stated.
        let count = unsafe {
            opus_multistream_decode_float(
                state,
                packet.as_ptr(),
                length,
                samples.as_mut_ptr(),
                MAX_SAMPLES as i32,
                0,
            )
        };
        samples.truncate(usize::try_from(count).ok()? * self.channels);
        Some(())
    }
}

impl Drop for OpusDecoder {
    fn drop(&mut self) {
        // SAFETY: it was made in `new`, and is not used again.
        unsafe { opus_multistream_decoder_destroy(self.state.as_ptr()) }
    }
}
