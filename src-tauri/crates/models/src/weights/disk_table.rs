//! An embedding table that is never loaded: rows are read from the checkpoint as they are needed.

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype};
use perch_checkpoint::{Error, Result as Declared, Tensor};

use super::{Param, Scope, quantization_of};
use crate::bytes::take_array;
use crate::device::element_bytes;
use crate::ops::{QuantScheme, Quantized};
use crate::outage::outage;

/// Reads in flight at once, for a prefill. A disk is far faster with a queue.
const READERS: usize = 8;
const ROWS_PER_READER: usize = 256;

/// The index just past a shard's last row, and its tensors: the weights, and any scales and biases.
type Shard = (u64, Vec<Tensor>);

#[derive(Debug)]
pub(crate) struct DiskTable {
    shards: Vec<Shard>,
    /// The type and the width of each of a shard's tensors.
    parts: Vec<(Dtype, i32)>,
    scheme: Option<QuantScheme>,
    /// What all rows were divided by before they were stored.
    scale: Option<Param>,
}

impl DiskTable {
    /// The table is whole, or in shards as transformers, mlx-vlm or mlx-lm names them.
    pub fn declare(scope: &Scope, min_rows: u64, width: i32) -> Declared<Self> {
        let prefix = ["shard_", "shards.", ""]
            .into_iter()
            .find(|prefix| scope.has(&format!("{prefix}0.weight")));
        let places: Vec<Scope> = match prefix {
            Some(prefix) => (0..)
                .map(|index| scope.at(format_args!("{prefix}{index}")))
                .take_while(|shard| shard.has("weight"))
                .collect(),
            None => vec![scope.clone()],
        };
        let scheme = quantization_of(&places[0], width)?;
        let names: &[&str] = match scheme {
            None => &["weight"],
            Some(scheme) if scheme.mode == c"affine" => &["weight", "scales", "biases"],
            Some(_) => &["weight", "scales"],
        };
        let form = |shard: &Scope, name| {
            Ok((shard.stored_type(name)?, shard.shape(name)?.last().copied().unwrap_or(0)))
        };
        let parts =
            names.iter().map(|name| form(&places[0], name)).collect::<Declared<Vec<_>>>()?;
        let (mut shards, mut end) = (Vec::new(), 0);
        for shard in &places {
            let rows = shard.shape("weight")?.first().copied().unwrap_or(0);
            for (name, part) in names.iter().zip(&parts) {
                let expected = [rows, if scheme.is_some() { part.1 } else { width }];
                if shard.shape(name)? != expected || form(shard, name)? != *part {
                    return Err(Error::Broken(format!(
                        "tensor {} should have shape {expected:?} and type {:?}",
                        shard.name(name),
                        part.0
                    )));
                }
            }
            end += rows as u64;
            shards
                .push((end, names.iter().map(|name| shard.tensor(name)).collect::<Declared<_>>()?));
        }
        if end < min_rows {
            return Err(Error::Broken(format!(
                "{} has {end} rows, and the config asks for {min_rows}",
                scope.name("weight")
            )));
        }
        let scale = scope.has("weight_scale").then(|| scope.float("weight_scale", &[1]));
        Ok(Self { shards, parts, scheme, scale: scale.transpose()? })
    }

    /// `[rows, width]`
    pub fn read(&self, rows: &[u64], dtype: Dtype) -> Result<Array> {
        let stored = self.read_stored(rows, dtype)?;
        self.scale.iter().try_fold(stored, |rows, scale| rows.multiply(&**scale))
    }

    fn read_stored(&self, rows: &[u64], dtype: Dtype) -> Result<Array> {
        let parts = (0..self.parts.len())
            .map(|part| self.read_part(part, rows))
            .collect::<Result<Vec<_>>>()?;
        let Some(scheme) = self.scheme else { return parts[0].as_dtype(dtype) };
        let widened = |part: &Array| {
            if part.dtype().is_float() { part.as_dtype(dtype) } else { Ok(part.clone()) }
        };
        let biases = parts.get(2).map(widened).transpose()?;
        Quantized {
            weight: &parts[0],
            scales: &widened(&parts[1])?,
            biases: biases.as_ref(),
            scheme,
        }
        .dequantize(dtype)
    }

    fn read_part(&self, part: usize, rows: &[u64]) -> Result<Array> {
        let (dtype, width) = self.parts[part];
        let each = width as usize * element_bytes(dtype) as usize;
        let mut bytes = vec![0; rows.len() * each];
        let mut wanted: Vec<_> = rows.iter().copied().zip(bytes.chunks_mut(each)).collect();
        wanted.sort_unstable_by_key(|(row, _)| *row);
        let shards = &self.shards;
        let outcome = std::thread::scope(|threads| {
            let mut shares = wanted.chunks_mut(rows.len().div_ceil(READERS).max(ROWS_PER_READER));
            let own = shares.next().unwrap_or_default();
            let others: Vec<_> =
                shares.map(|share| threads.spawn(|| fill(shards, part, share))).collect();
            others.into_iter().fold(fill(shards, part, own), |so_far, other| {
                so_far.and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            })
        });
        outcome.map_err(|error| outage(format!("The n-gram table cannot be read: {error}")))?;
        take_array(&mut &bytes[..], &[rows.len() as i32, width], dtype)
    }
}

/// `wanted` is in order, so each shard's file is opened once.
fn fill(shards: &[Shard], part: usize, mut wanted: &mut [(u64, &mut [u8])]) -> Declared<()> {
    let mut first = 0;
    for (end, tensors) in shards {
        let own = wanted
            .split_off_mut(..wanted.partition_point(|(row, _)| row < end))
            .unwrap_or_default();
        if !own.is_empty() {
            tensors[part]
                .read_rows(own.iter_mut().map(|(row, bytes)| (*row - first, &mut **bytes)))?;
        }
        first = *end;
    }
    Ok(())
}
