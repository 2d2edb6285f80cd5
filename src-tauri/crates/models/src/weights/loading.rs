//! Fills declared tensors from disk, one at a time.

use mlx_rs::Array;
use mlx_rs::error::Exception;
use perch_ledger::{MIB, Reservation};

use super::{Manifest, Wanted, element_bytes};

/// About a second of reading.
const BYTES_PER_STEP: u64 = 256 * MIB;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Files(#[from] perch_checkpoint::Error),
    #[error("{}", .0.what())]
    Device(#[from] Exception),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LoadPrice {
    pub resident: u64,
    /// The most that is held at any moment of the load.
    pub peak: u64,
}

impl Wanted {
    fn stored_bytes(&self) -> u64 {
        self.sources.iter().map(|tensor| tensor.bytes as u64).sum()
    }

    fn resident_bytes(&self) -> u64 {
        self.converted_bytes() / self.folds
    }

    fn converted_bytes(&self) -> u64 {
        self.stored_bytes() / element_bytes(self.stored) * element_bytes(self.target)
    }

    /// The file's bytes are copied into an array and freed; that is converted, then rearranged.
    fn peak_bytes(&self) -> u64 {
        let rearranged = if self.prepare.is_some() { self.converted_bytes() } else { 0 };
        self.stored_bytes() + self.stored_bytes().max(self.converted_bytes()) + rearranged
    }

    fn fill(self) -> Result<(), LoadError> {
        // A recycled buffer may be larger than asked for, and would stay so for the model's life.
        mlx_rs::memory::clear_cache()?;
        let mut bytes = vec![0; self.stored_bytes() as usize];
        let mut filled = 0;
        for tensor in &self.sources {
            tensor.read_into(&mut bytes[filled..][..tensor.bytes])?;
            filled += tensor.bytes;
        }
        // SAFETY: the header was checked to give each tensor the bytes of its shape and type,
        // `declare` checked both against these, and MLX copies the data.
        let stored =
            unsafe { Array::from_raw_data(bytes.as_ptr().cast(), &self.shape, self.stored) };
        drop(bytes);
        let mut array = stored.as_dtype(self.target)?;
        drop(stored);
        if let Some(prepare) = self.prepare {
            array = prepare(array)?;
        }
        array.eval()?;
        self.param.0.get_or_init(|| array);
        Ok(())
    }
}

impl Manifest {
    /// The largest tensors go first, so that their copies fit in the room kept for the rest.
    fn sort(&self) {
        self.wanted.borrow_mut().sort_by_key(Wanted::peak_bytes);
    }

    pub fn price(&self) -> LoadPrice {
        self.sort();
        self.wanted.borrow().iter().rev().fold(LoadPrice::default(), |price, wanted| LoadPrice {
            resident: price.resident + wanted.resident_bytes(),
            peak: price.peak.max(price.resident + wanted.peak_bytes()),
        })
    }

    pub fn load<T>(self, model: T, reservation: &Reservation) -> Loading<T> {
        let price = self.price();
        reservation.assert_covers(price.peak);
        Loading {
            model,
            remaining: self.wanted.into_inner(),
            done_bytes: 0,
            total_bytes: price.resident,
        }
    }
}

/// A model on its way into memory. Dropping it frees what has been read.
pub struct Loading<T> {
    model: T,
    remaining: Vec<Wanted>,
    done_bytes: u64,
    total_bytes: u64,
}

impl<T> Loading<T> {
    /// Reads for about a second, and gives the share that is done: 1 when all is.
    pub fn step(&mut self) -> Result<f32, LoadError> {
        let limit = self.done_bytes + BYTES_PER_STEP;
        while self.done_bytes < limit {
            let Some(wanted) = self.remaining.pop() else { return Ok(1.0) };
            self.done_bytes += wanted.resident_bytes();
            wanted.fill()?;
        }
        Ok((self.done_bytes as f32 / self.total_bytes as f32).min(0.99))
    }

    /// Reads whatever is left.
    pub fn finish(mut self) -> Result<T, LoadError> {
        while self.step()? < 1.0 {}
        Ok(self.model)
    }
}
