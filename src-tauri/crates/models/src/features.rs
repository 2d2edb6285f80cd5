//! Image features: what a vision tower hands to the language model.

use mlx_rs::Array;
use mlx_rs::error::Result;

use crate::bytes::bytes_of;

/// The features of one view: a whole image, or one tile of it.
#[derive(Debug, Clone)]
pub struct Features {
    /// Each `[tokens, width]`: the embeddings, then any deepstack features, which are added after
    /// the first layers.
    pub depths: Vec<Array>,
}

impl Features {
    pub fn write(&self, out: &mut Vec<u8>) -> Result<()> {
        for depth in &self.depths {
            out.extend_from_slice(bytes_of(&depth.contiguous()?)?);
        }
        Ok(())
    }
}
