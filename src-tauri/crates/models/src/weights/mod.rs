//! Loading in two phases. Layers first *declare* their tensors on a [`Manifest`], which checks
//! names and shapes and adds up the estimate without MLX. [`Loading`] then fills them one by one.

mod disk_stacks;
mod disk_table;
mod joining;
mod loading;
mod quantization;
mod scope;
mod unused;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::{Array, Dtype};
use perch_checkpoint::{Checkpoint, Tensor};

pub(crate) use disk_stacks::DiskStacks;
pub(crate) use disk_table::DiskTable;
pub use loading::{LoadError, LoadEstimate, Loading};
pub(crate) use quantization::quantization_of;
pub(crate) use scope::{Aliases, Scope};

use self::disk_stacks::FileTimes;
use crate::Precision;
use crate::device::{Device, has_cpu_kernels};
use crate::ops::QuantScheme;

/// A declared tensor. [`Loading`] hands a model out only once all of its parameters are filled.
#[derive(Debug, Clone, Default)]
pub(crate) struct Param(Rc<OnceCell<Array>>);

impl From<Array> for Param {
    fn from(array: Array) -> Self {
        Self(Rc::new(array.into()))
    }
}

impl Deref for Param {
    type Target = Array;

    fn deref(&self) -> &Array {
        self.0.get().expect("a model is used only after it has loaded")
    }
}

fn place(declared: &[DeclaredTensor], param: &Param) -> Option<usize> {
    declared.iter().rposition(|own| Rc::ptr_eq(&own.param.0, &param.0))
}

/// Brings a stored tensor into the layout that a layer computes with.
pub(crate) type Prepare = fn(Array) -> mlx_rs::error::Result<Array>;

#[derive(Debug)]
struct DeclaredTensor {
    /// The stored tensors, which are concatenated if there are several.
    sources: Vec<Tensor>,
    shape: Vec<i32>,
    stored: Dtype,
    target: Dtype,
    prepare: Option<Prepare>,
    /// How many stored values `prepare` sums into one.
    folds: u64,
    param: Param,
}

pub(crate) struct Manifest {
    checkpoint: Arc<Checkpoint>,
    /// The type of activations, and of all weights that are not quantized.
    pub dtype: Dtype,
    declared: RefCell<Vec<DeclaredTensor>>,
    /// The names of the stored tensors that are read.
    used: RefCell<BTreeSet<String>>,
    has_slow_weights: Cell<bool>,
    /// What the model keeps reserved beside its tensors, to read those that stay on disk.
    pub set_aside: Cell<u64>,
    file_times: Rc<FileTimes>,
}

impl Manifest {
    /// Declares one part of a model, such as its vision encoder. A `Native` part runs in the type
    /// that most of its own bytes are stored in, whatever else the files hold.
    pub fn of<T>(
        checkpoint: &Arc<Checkpoint>,
        precision: Precision,
        declare: impl Fn(&Self) -> perch_checkpoint::Result<T>,
    ) -> perch_checkpoint::Result<(Self, T)> {
        let dtype = match precision {
            Precision::Float32 => Dtype::Float32,
            Precision::Like(dtype) => dtype,
            // Try the likeliest first: the part's tensors are known only once it is declared.
            Precision::Native => Dtype::Bfloat16,
        };
        let manifest = Self::new(checkpoint.clone(), dtype);
        let part = declare(&manifest)?;
        match manifest.commonest_stored_type() {
            stored if precision == Precision::Native && stored != dtype => {
                Self::of(checkpoint, Precision::Like(stored), declare)
            }
            _ => manifest.check_unused().map(|()| (manifest, part)),
        }
    }

    /// By bytes, since many checkpoints keep a few small tensors in float32.
    fn commonest_stored_type(&self) -> Dtype {
        let declared = self.declared.borrow();
        let bytes_of = |stored: &Dtype| -> u64 {
            let alike =
                declared.iter().filter(|own| own.stored == *stored && own.target == self.dtype);
            alike.map(DeclaredTensor::stored_bytes).sum()
        };
        let types = [Dtype::Float32, Dtype::Float16, Dtype::Bfloat16];
        types.into_iter().max_by_key(bytes_of).unwrap_or(self.dtype)
    }

    fn new(checkpoint: Arc<Checkpoint>, dtype: Dtype) -> Self {
        let (declared, used, has_slow_weights, set_aside, file_times) = Default::default();
        Self { checkpoint, dtype, declared, used, has_slow_weights, set_aside, file_times }
    }

    fn add(
        &self,
        sources: Vec<Tensor>,
        shape: &[i32],
        [stored, target]: [Dtype; 2],
        prepare: Option<Prepare>,
    ) -> Param {
        let (shape, param) = (shape.to_vec(), Param::default());
        self.declared.borrow_mut().push(DeclaredTensor {
            sources,
            shape,
            stored,
            target,
            prepare,
            folds: 1,
            param: param.clone(),
        });
        param
    }

    /// The first of `roots` that has tensors under `child`; failing that, the first of all, so
    /// that an error names what is missing.
    pub fn root(&self, roots: &[&str], child: &str) -> Scope<'_> {
        let mut scopes = roots.iter().map(|root| Scope::new(self, root));
        scopes.find(|scope| scope.has_under(child)).unwrap_or_else(|| Scope::new(self, roots[0]))
    }

    /// Call this once all is declared: quantized weights change how fast the CPU multiplies.
    pub fn device(&self) -> Device {
        Device::this(self.dtype, self.has_slow_weights.get())
    }

    pub fn note_quantization(&self, scheme: QuantScheme) {
        let has_kernel =
            has_cpu_kernels(self.dtype) && scheme.mode == c"affine" && matches!(scheme.bits, 4 | 8);
        self.has_slow_weights.update(|is_slow| is_slow || !has_kernel);
    }
}

fn mlx_dtype(dtype: perch_checkpoint::Dtype) -> Option<Dtype> {
    use perch_checkpoint::Dtype::*;
    match dtype {
        BF16 => Some(Dtype::Bfloat16),
        F16 => Some(Dtype::Float16),
        F32 => Some(Dtype::Float32),
        I64 => Some(Dtype::Int64),
        I32 => Some(Dtype::Int32),
        U32 => Some(Dtype::Uint32),
        U8 => Some(Dtype::Uint8),
        _ => None,
    }
}
