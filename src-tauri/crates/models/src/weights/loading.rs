//! Fills declared tensors from disk: several threads read straight into the arrays.

use std::sync::Mutex;

use mlx_rs::error::Exception;
use mlx_rs::{Array, ops};
use perch_checkpoint::Tensor;
use perch_ledger::{MIB, Reservation};

use super::{DeclaredTensor, Manifest};
use crate::bytes::bytes_to_fill;
use crate::device::element_bytes;

/// About a second of reading.
const BYTES_PER_STEP: u64 = 256 * MIB;
/// An SSD reaches its speed only with several reads in flight.
const READERS: usize = 8;
const BYTES_PER_READ: usize = 4 << 20;
/// Less than this is read sooner than a thread starts.
const BYTES_PER_READER: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Files(#[from] perch_checkpoint::Error),
    #[error("{}", .0.what())]
    Device(#[from] Exception),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LoadEstimate {
    pub resident: u64,
    /// The most that is held at any moment of the load.
    pub peak: u64,
}

impl DeclaredTensor {
    pub(super) fn stored_bytes(&self) -> u64 {
        self.sources.iter().map(|tensor| tensor.bytes as u64).sum()
    }

    pub(super) fn resident_bytes(&self) -> u64 {
        self.converted_bytes() / self.folds
    }

    fn converted_bytes(&self) -> u64 {
        self.stored_bytes() / element_bytes(self.stored) * element_bytes(self.target)
    }

    pub(super) fn is_used_as_stored(&self) -> bool {
        self.stored == self.target && self.prepare.is_none()
    }

    /// The file's bytes are read into an array; that may be converted, and then rearranged.
    pub(super) fn peak_bytes(&self) -> u64 {
        let copies = u64::from(self.stored != self.target) + u64::from(self.prepare.is_some());
        self.stored_bytes() + copies * self.converted_bytes()
    }

    pub(super) fn convert(&self, stored: Array) -> mlx_rs::error::Result<Array> {
        self.prepare.unwrap_or(Ok)(stored.as_dtype(self.target)?)
    }

    fn finish(self, stored: Array) -> Result<(), LoadError> {
        let array = self.convert(stored)?;
        array.eval()?;
        self.param.0.get_or_init(|| array);
        Ok(())
    }
}

fn fill(batch: Vec<DeclaredTensor>) -> Result<(), LoadError> {
    // A recycled buffer may be larger than asked for, and would stay so for the model's life.
    mlx_rs::memory::clear_cache()?;
    let arrays = batch.iter().map(|declared| ops::zeros_dtype(&declared.shape, declared.stored));
    let arrays = arrays.collect::<Result<Vec<_>, _>>()?;
    crate::wait(&arrays)?;
    let mut reads = Vec::new();
    for (declared, array) in batch.iter().zip(&arrays) {
        // SAFETY: the array is evaluated, dense and known to nobody else.
        reads.extend(pieces_into(&declared.sources, unsafe { bytes_to_fill(array) }));
    }
    read_in_parallel(reads)?;
    batch.into_iter().zip(arrays).try_for_each(|(declared, array)| declared.finish(array))
}

/// Cuts the tensors into reads, each with its part of `buffer`.
pub(super) fn pieces_into<'a>(
    tensors: &[Tensor],
    mut buffer: &'a mut [u8],
) -> Vec<(Tensor, &'a mut [u8])> {
    let place = |piece: Tensor| {
        let part = buffer.split_off_mut(..piece.bytes).expect("`declare` checked the shapes");
        (piece, part)
    };
    tensors.iter().flat_map(|tensor| tensor.pieces(BYTES_PER_READ)).map(place).collect()
}

pub(super) fn read_in_parallel(reads: Vec<(Tensor, &mut [u8])>) -> perch_checkpoint::Result<()> {
    let bytes: usize = reads.iter().map(|(piece, _)| piece.bytes).sum();
    let readers = READERS.min(reads.len()).min(bytes / BYTES_PER_READER);
    let queue = Mutex::new(reads.into_iter());
    let read = || {
        std::iter::from_fn(|| queue.lock().ok()?.next())
            .try_for_each(|(piece, buffer)| piece.read_into(buffer))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (1..readers).map(|_| scope.spawn(read)).collect();
        let own = read();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("a read does not panic"))
            .and(own)
    })
}

impl Manifest {
    /// Orders the tensors so that the largest load first. Their temporary copies then fit in the
    /// memory reserved for the rest.
    fn sort(&self) {
        self.declared.borrow_mut().sort_by_key(DeclaredTensor::peak_bytes);
    }

    pub fn estimate(&self) -> LoadEstimate {
        self.sort();
        let (mut resident, mut peak) = (0, 0);
        for declared in self.declared.borrow().iter().rev() {
            peak = peak.max(resident + declared.peak_bytes());
            resident += declared.resident_bytes();
        }
        resident += self.set_aside.get();
        LoadEstimate { resident, peak: peak.max(resident) }
    }

    pub fn load<T>(self, model: T, reservation: &Reservation) -> Loading<T> {
        let estimate = self.estimate();
        reservation.assert_covers(estimate.peak);
        Loading {
            model,
            remaining: self.declared.into_inner(),
            done_bytes: 0,
            total_bytes: estimate.resident - self.set_aside.get(),
        }
    }
}

/// A model on its way into memory. Dropping it frees what has been read.
pub struct Loading<T> {
    model: T,
    remaining: Vec<DeclaredTensor>,
    done_bytes: u64,
    total_bytes: u64,
}

impl<T> Loading<T> {
    /// Reads for about a second, and returns the share that is done: 1 when all is.
    pub fn step(&mut self) -> Result<f32, LoadError> {
        let limit = self.done_bytes + BYTES_PER_STEP;
        while self.done_bytes < limit {
            // Tensors that need no conversion need no extra memory, so many are read at once.
            let mut batch: Vec<DeclaredTensor> = Vec::new();
            while self.done_bytes < limit
                && batch.last().is_none_or(DeclaredTensor::is_used_as_stored)
            {
                let joins =
                    |next: &mut DeclaredTensor| batch.is_empty() || next.is_used_as_stored();
                let Some(declared) = self.remaining.pop_if(joins) else { break };
                self.done_bytes += declared.resident_bytes();
                batch.push(declared);
            }
            if batch.is_empty() {
                return Ok(1.0);
            }
            fill(batch)?;
        }
        Ok((self.done_bytes as f32 / self.total_bytes as f32).min(0.99))
    }

    /// Reads whatever is left.
    pub fn finish(mut self) -> Result<T, LoadError> {
        while self.step()? < 1.0 {}
        Ok(self.model)
    }
}
