//! NumPy's archive of arrays, in which most MLX conversions of Whisper keep their weights.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use crate::{Error, Result, Tensor};

pub const NPZ_FILE: &str = "weights.npz";
const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";

pub(crate) fn read_headers(path: &Path) -> Result<Vec<(String, Tensor)>> {
    let damaged = || Error::in_file(path, "it is damaged or cut short");
    let file = File::open(path).map_err(|error| Error::in_file(path, error))?;
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(|_| damaged())?;
    let (file, count): (Arc<Path>, _) = (path.into(), archive.len());
    let tensor = |index| {
        let mut entry = archive.by_index_raw(index).map_err(|_| damaged())?;
        if entry.compression() != CompressionMethod::Stored {
            return Err(Error::Unsupported(format!(
                "a compressed {NPZ_FILE} is not supported; use a safetensors version of this model"
            )));
        }
        let (dtype, shape, header_bytes) = read_header(&mut entry).ok_or_else(damaged)?;
        let bytes =
            shape.iter().fold(dtype.bitsize() / 8, |bytes, &size| size.saturating_mul(bytes));
        let start = entry.data_start().filter(|_| entry.size() - header_bytes == bytes as u64);
        let offset = start.ok_or_else(damaged)? + header_bytes;
        let name = entry.name().map_err(|_| damaged())?.trim_end_matches(".npy").to_owned();
        Ok((name, Tensor { dtype, shape, bytes, file: file.clone(), offset }))
    };
    (0..count).map(tensor).collect()
}

/// An array's type and shape, and the length of what precedes its values. The header reads
/// `{'descr': '<f2', 'fortran_order': False, 'shape': (384, 80), }`.
fn read_header(entry: &mut impl Read) -> Option<(Dtype, Vec<usize>, u64)> {
    let mut start = [0; 10];
    entry.read_exact(&mut start).ok()?;
    let length = u16::from_le_bytes(*start.strip_prefix(MAGIC)?.first_chunk()?);
    let mut header = String::new();
    entry.take(length.into()).read_to_string(&mut header).ok()?;
    let between = |key: &str, end| Some(header.split_once(key)?.1.split_once(end)?.0);
    let dtype = match between("'descr': '", '\'')? {
        "<f2" => Dtype::F16,
        "<f4" => Dtype::F32,
        // NumPy has no bfloat16, so MLX saves it as two bytes of no type.
        "<V2" | "|V2" => Dtype::BF16,
        "<u4" => Dtype::U32,
        "<i4" => Dtype::I32,
        "<i8" => Dtype::I64,
        "|u1" => Dtype::U8,
        _ => return None,
    };
    let sizes = between("'shape': (", ')')?.split(',').map(str::trim).filter(|own| !own.is_empty());
    let shape: Vec<usize> = sizes.map(|size| size.parse().ok()).collect::<Option<_>>()?;
    // MLX marks a vector as stored column by column. Whisper's table of alignment heads really is,
    // and is never read.
    let is_vector = shape.iter().filter(|&&size| size > 1).count() <= 1;
    let is_readable = between("'fortran_order': ", ',')? == "False"
        || is_vector
        || matches!(dtype, Dtype::I32 | Dtype::I64);
    is_readable.then_some((dtype, shape, 10 + header.len() as u64))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_header_gives_its_shape_and_no_cut_of_it_panics(
            shape in prop::collection::vec(0..5000usize, 0..4),
            cut in 0..80usize,
        ) {
            let order = if shape.len() == 1 { "True" } else { "False" };
            let sizes: String = shape.iter().map(|size| format!("{size}, ")).collect();
            let text = format!("{{'descr': '<f2', 'fortran_order': {order}, 'shape': ({sizes}), }}\n");
            let file = [MAGIC, &(text.len() as u16).to_le_bytes(), text.as_bytes()].concat();
            let whole = Some((Dtype::F16, shape, file.len() as u64));
            prop_assert_eq!(read_header(&mut &file[..]), whole);
            read_header(&mut &file[..cut.min(file.len())]);
        }
    }
}
