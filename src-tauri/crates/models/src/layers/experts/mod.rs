//! A mixture of experts, whose weights are in memory or are read from disk as they are chosen.

mod projections;
mod slots;
mod streamed;

use std::rc::Rc;

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};
use perch_checkpoint::{Error, Result as Declared};

pub use streamed::{ExpertCounts, StreamedExperts};

use self::projections::Projections;
use super::Gating;
use crate::device::Device;
use crate::weights::Scope;
use crate::{DecoderSpec, DeviceKind};

/// From this many rows on, sorting them by expert saves more weight reads than the sort costs.
const SORT_FROM: i32 = 64;

/// Metal's kernel for sorted rows needs several for each expert, which a decode step never has.
fn is_few_on_metal(tokens: i32) -> bool {
    DeviceKind::current().is_metal() && tokens < 32
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ExpertsSpec {
    pub count: i32,
    /// How many experts each token is routed to.
    pub top_k: i32,
    pub intermediate: i32,
    pub has_biases: bool,
    /// In a fused input projection, the gate's outputs alternate with the up projection's.
    pub is_interleaved: bool,
}

impl ExpertsSpec {
    pub fn new(count: i32, top_k: i32, intermediate: i32) -> Declared<Self> {
        if top_k > count {
            return Err(Error::Broken(format!("the config picks {top_k} of only {count} experts")));
        }
        Ok(Self { count, top_k, intermediate, has_biases: false, is_interleaved: false })
    }

    /// The elements of one token's temporaries, in experts of this `width`.
    pub fn temporary_elements(&self, width: i32, gating: Gating) -> u64 {
        let (inner, outer) = (self.intermediate as u64, width as u64);
        let biases = u64::from(self.has_biases) * (2 * inner + outer);
        self.top_k as u64 * (gating.copies() * inner + 3 * outer + biases)
    }

    /// When it emulates Metal, the CPU back end copies half-precision experts to float32.
    pub fn upcast_bytes(&self, width: i32, device: Device) -> u64 {
        let is_upcast = device.kind == DeviceKind::MetalOnCpu && device.element == 2;
        u64::from(is_upcast) * 12 * self.count as u64 * self.intermediate as u64 * width as u64
    }
}

#[derive(Debug)]
enum Weights {
    Resident(Projections),
    Streamed(Rc<StreamedExperts>),
}

#[derive(Debug)]
pub(crate) struct Experts(Weights);

impl Experts {
    pub fn declare(
        parent: &Scope,
        spec: ExpertsSpec,
        width: i32,
        model: &DecoderSpec,
    ) -> Declared<Self> {
        let projections = Projections::declare(parent, spec, width, model.gating)?;
        Ok(Self(match model.streams_experts {
            true => {
                Weights::Streamed(StreamedExperts::new(parent.manifest(), spec, projections).into())
            }
            false => Weights::Resident(projections),
        }))
    }

    pub fn streamed(&self) -> Option<&Rc<StreamedExperts>> {
        if let Weights::Streamed(streamed) = &self.0 { Some(streamed) } else { None }
    }

    /// The weighted sum of the chosen experts' outputs, plus any `shared` expert's. `chosen` and
    /// `weights` are `[tokens, top_k]`.
    pub fn apply(
        &self,
        x: &Array,
        (chosen, weights): (&Array, &Array),
        shared: Option<&Array>,
    ) -> Result<Array> {
        let (tokens, top_k) = (chosen.dim(0), chosen.dim(1));
        let outputs = match &self.0 {
            Weights::Resident(projections) => projections.apply(x, chosen)?,
            Weights::Streamed(streamed) => streamed.apply(x, chosen)?,
        };
        let outputs = outputs.reshape(&[tokens, top_k, -1])?;
        if !is_few_on_metal(tokens) {
            let sum = outputs.multiply(weights.expand_dims(2)?)?.sum_axis(1, false)?;
            return shared.into_iter().try_fold(sum, |sum, shared| sum.add(shared));
        }
        // In a decode step launches cost more than arithmetic, and a matmul is just one.
        match shared {
            Some(shared) => {
                ops::addmm(shared.expand_dims(1)?, weights.expand_dims(1)?, outputs, None, None)
            }
            None => weights.expand_dims(1)?.matmul(outputs),
        }?
        .squeeze_axes(&[1])
    }
}
