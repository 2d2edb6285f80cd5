//! Stacks of experts that stay in the checkpoint's files, and are read an expert at a time.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops};
use perch_checkpoint::{Error, Tensor};

use super::loading::{pieces_into, read_in_parallel};
use super::{DeclaredTensor, Manifest, Param, place};
use crate::bytes::{bytes_of, bytes_to_fill};
use crate::outage::outage;
use crate::work;

/// The modification times of a model's files, when they were last known to hold its weights.
#[derive(Debug, Default)]
pub(super) struct FileTimes(RefCell<HashMap<Arc<Path>, Option<SystemTime>>>);

fn modified(file: &Path) -> Option<SystemTime> {
    file.metadata().and_then(|status| status.modified()).ok()
}

impl FileTimes {
    /// Other bytes at the same offsets would give wrong answers.
    fn check(&self, file: &Arc<Path>) -> perch_checkpoint::Result<()> {
        match self.0.borrow()[file] == modified(file) {
            true => Ok(()),
            false => Err(Error::in_file(file, "it has changed since the request began")),
        }
    }
}

/// All the tensors of one layer's experts. Each has the experts along its first axis.
#[derive(Debug)]
pub(crate) struct DiskStacks {
    stacks: Vec<DeclaredTensor>,
    /// How many experts are converted at once, if they are not used as they are stored.
    batch: usize,
    times: Rc<FileTimes>,
}

impl Manifest {
    /// The parameters are not loaded. In their place, the estimate has room to read `top_k` experts.
    pub fn leave_on_disk(&self, params: &[&Param], top_k: usize) -> DiskStacks {
        let mut declared = self.declared.borrow_mut();
        let take = |param: &&Param| {
            let index = place(&declared, param).expect("it was declared on this manifest");
            declared.remove(index)
        };
        let stacks: Vec<_> = params.iter().map(take).collect();
        for tensor in stacks.iter().flat_map(|stack| &stack.sources) {
            let mut times = self.file_times.0.borrow_mut();
            times.entry(tensor.file().clone()).or_insert_with(|| modified(tensor.file()));
        }
        let converted = stacks.iter().filter(|stack| !stack.is_used_as_stored());
        let staging: u64 = converted.map(|stack| stack.peak_bytes() / stack.experts()).sum();
        let stacks = DiskStacks { stacks, batch: top_k, times: self.file_times.clone() };
        self.set_aside.update(|most| most.max(top_k as u64 * (stacks.expert_bytes() + staging)));
        stacks
    }
}

impl DeclaredTensor {
    fn experts(&self) -> u64 {
        self.shape[0] as u64
    }

    /// A stack is stored whole, or as the same number of tensors for each expert.
    fn sources_of(&self, expert: usize) -> Vec<Tensor> {
        match self.sources.len() / self.experts() as usize {
            0 => vec![self.sources[0].rows(expert..expert + 1)],
            each => self.sources[expert * each..][..each].to_vec(),
        }
    }

    fn zeros(&self, experts: usize, dtype: Dtype) -> Result<Array> {
        ops::zeros_dtype(&[&[experts as i32], &self.shape[1..]].concat(), dtype)
    }
}

impl DiskStacks {
    pub fn expert_bytes(&self) -> u64 {
        self.stacks.iter().map(|stack| stack.resident_bytes() / stack.experts()).sum()
    }

    /// For all the layers of its model.
    pub fn trust_files(&self) {
        self.times.0.borrow_mut().iter_mut().for_each(|(file, time)| *time = modified(file));
    }

    /// An evaluated array for each tensor, with room for this many experts.
    pub fn allocate(&self, slots: usize) -> Result<Vec<Array>> {
        let allocate = |stack: &DeclaredTensor| {
            // The lazy result shows the shape that `prepare` gives, and is never evaluated.
            let like = stack.convert(stack.zeros(slots, stack.stored)?)?;
            ops::zeros_dtype(like.shape(), like.dtype())
        };
        let arrays = self.stacks.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        work::wait(&arrays).map(|()| arrays)
    }

    /// Reads each expert into its slot of `arrays`, which are from [`Self::allocate`].
    ///
    /// # Safety
    /// Nothing else may read or write the arrays meanwhile.
    pub unsafe fn read(&self, reads: &[(usize, usize)], arrays: &[Array]) -> Result<()> {
        let is_direct = self.stacks.iter().all(DeclaredTensor::is_used_as_stored);
        let mut batches = reads.chunks(if is_direct { usize::MAX } else { self.batch });
        // SAFETY: as the caller has promised.
        batches.try_for_each(|batch| unsafe { self.read_batch(batch, arrays) })
    }

    unsafe fn read_batch(&self, reads: &[(usize, usize)], arrays: &[Array]) -> Result<()> {
        let stage = |stack: &DeclaredTensor| {
            (!stack.is_used_as_stored()).then(|| stack.zeros(reads.len(), stack.stored)).transpose()
        };
        let staging = self.stacks.iter().map(stage).collect::<Result<Vec<_>>>()?;
        if staging.iter().any(Option::is_some) {
            work::wait(staging.iter().flatten())?;
        }
        let mut pieces = Vec::new();
        for ((stack, staged), array) in self.stacks.iter().zip(&staging).zip(arrays) {
            // SAFETY: a staging array is new, and the caller answers for the others.
            let mut rows = unsafe { rows_to_fill(staged.as_ref().unwrap_or(array)) };
            for (index, &(expert, slot)) in reads.iter().enumerate() {
                let row = std::mem::take(&mut rows[if staged.is_some() { index } else { slot }]);
                pieces.extend(pieces_into(&stack.sources_of(expert), row));
            }
        }
        let mut files: Vec<_> = pieces.iter().map(|(piece, _)| piece.file().clone()).collect();
        files.sort_unstable();
        files.dedup();
        read_in_parallel(pieces)
            .and_then(|()| files.iter().try_for_each(|file| self.times.check(file)))
            .map_err(|cause| {
                outage(format!("The model's experts are read from disk, and {cause}"))
            })?;

        for ((stack, staged), array) in self.stacks.iter().zip(staging).zip(arrays) {
            let Some(staged) = staged else { continue };
            let converted = stack.convert(staged)?;
            work::wait([&converted])?;
            // SAFETY: as the caller has promised.
            let mut rows = unsafe { rows_to_fill(array) };
            for (row, &(_, slot)) in bytes_of(&converted)?.chunks(rows[0].len()).zip(reads) {
                rows[slot].copy_from_slice(row);
            }
        }
        Ok(())
    }
}

/// [`bytes_to_fill`], split along the first axis.
#[expect(clippy::mut_from_ref, reason = "an array is a shared handle on its buffer")]
unsafe fn rows_to_fill(array: &Array) -> Vec<&mut [u8]> {
    // SAFETY: as the caller has promised.
    unsafe { bytes_to_fill(array) }.chunks_mut(array.nbytes() / array.dim(0) as usize).collect()
}
