//! Image features: what a vision tower hands to the language model.

use mlx_rs::Array;
use mlx_rs::error::Result;

use crate::bytes::bytes_of;

/// All that the language model needs of one view.
#[derive(Debug, Clone)]
pub struct Features {
    /// Each `[tokens, width]`: the embeddings, then what is added after each early layer.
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
