//! The experts' weights, in every layout that they are published in.

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};
use perch_checkpoint::Result as Declared;

use super::{ExpertsSpec, SORT_FROM, is_few_on_metal};
use crate::layers::{Gating, Matrix, MlpForm};
use crate::ops::ArrayExt;
use crate::weights::{Param, Scope};

/// One linear layer for each expert.
#[derive(Debug)]
struct Stack {
    /// `[count, outputs, inputs]`
    matrix: Matrix,
    /// `[count, outputs]`
    bias: Option<Param>,
}

impl Stack {
    /// Stored as a module, `proj.weight`.
    fn declare(scope: &Scope, shape: [i32; 3], has_bias: bool) -> Declared<Self> {
        let bias = has_bias.then(|| scope.float("bias", &shape[..2]));
        Ok(Self { matrix: Matrix::declare(scope, &shape)?, bias: bias.transpose()? })
    }

    /// Stored as a bare tensor, `proj`, or in MXFP4 as `proj_blocks`.
    fn declare_bare(
        experts: &Scope,
        name: &str,
        shape @ [count, outputs, inputs]: [i32; 3],
        (is_transposed, has_bias): (bool, bool),
    ) -> Declared<Self> {
        let matrix = if experts.has(&format!("{name}_blocks")) {
            Matrix::declare_mxfp4(experts, name, shape)?
        } else if is_transposed {
            Matrix::Dense(experts.prepared(name, &[count, inputs, outputs], |stack| {
                stack.swap_axes(1, 2)?.contiguous()
            })?)
        } else {
            Matrix::Dense(experts.float(name, &shape)?)
        };
        let bias = has_bias.then(|| experts.float(&format!("{name}_bias"), &shape[..2]));
        Ok(Self { matrix, bias: bias.transpose()? })
    }

    fn params(&self) -> Vec<&Param> {
        self.matrix.params().into_iter().chain(&self.bias).collect()
    }

    fn map(&self, new: &mut dyn FnMut(&Param) -> Result<Param>) -> Result<Self> {
        let matrix = self.matrix.map(&mut *new)?;
        Ok(Self { matrix, bias: self.bias.as_ref().map(new).transpose()? })
    }

    /// Loads `other` into it, concatenating their outputs, if both are stored alike.
    fn join(&self, other: &Self, scope: &Scope) -> bool {
        let [own, others] = [self, other].map(Self::params);
        let pairs: Vec<_> = own.iter().zip(&others).map(|(a, b)| vec![*a, *b]).collect();
        own.len() == others.len() && scope.manifest().join_stacks(&pairs)
    }

    /// See [`crate::backend::Backend::gather_matmul`].
    fn apply(&self, rows: &Array, chosen: &Array, is_sorted: bool) -> Result<Array> {
        let outputs = self.matrix.gather_matmul(rows, chosen, is_sorted)?;
        let Some(bias) = &self.bias else { return Ok(outputs) };
        outputs.add(bias.take_axis(chosen, 0)?.reshape(outputs.shape())?)
    }
}

#[derive(Debug)]
enum InputProjection {
    /// The gate's outputs, then the up projection's.
    Fused(Stack),
    Interleaved(Stack),
    Apart {
        gate: Stack,
        up: Stack,
    },
    Ungated(Stack),
}

#[derive(Debug)]
pub(super) struct Projections {
    in_proj: InputProjection,
    down: Stack,
    gating: Gating,
}

impl Projections {
    pub fn declare(
        parent: &Scope,
        spec: ExpertsSpec,
        hidden: i32,
        gating: Gating,
    ) -> Declared<Self> {
        let ExpertsSpec { count, intermediate, has_biases, .. } = spec;
        let (experts, is_gated) = (parent.at("experts"), gating.form != MlpForm::Ungated);
        let (in_name, outputs) =
            if is_gated { ("gate_up_proj", 2 * intermediate) } else { ("up_proj", intermediate) };
        let (in_shape, down_shape) = ([count, outputs, hidden], [count, hidden, intermediate]);
        let whole = |stack| match (is_gated, spec.is_interleaved) {
            (false, _) => InputProjection::Ungated(stack),
            (true, false) => InputProjection::Fused(stack),
            (true, true) => InputProjection::Interleaved(stack),
        };
        if [in_name, "down_proj", "down_proj_blocks"].iter().any(|name| experts.has(name)) {
            // Qwen3-VL and gpt-oss store both transposed, which shows in one that is not square.
            let is_transposed = [(in_name, in_shape), ("down_proj", down_shape)].iter().any(
                |&(name, [_, outputs, inputs])| {
                    inputs != outputs
                        && experts.shape(name).is_ok_and(|own| own == [count, inputs, outputs])
                },
            );
            let bare = |name, shape| {
                Stack::declare_bare(&experts, name, shape, (is_transposed, has_biases))
            };
            let in_proj = whole(bare(in_name, in_shape)?);
            return Ok(Self { in_proj, down: bare("down_proj", down_shape)?, gating });
        }
        let converted =
            ["switch_mlp", "experts.switch_glu"].into_iter().find(|name| parent.has_under(name));
        let scope = match converted {
            Some(name) => parent.at(name),
            None if experts.has_under("down_proj") => experts,
            None => experts.stacked(count),
        };
        let module = |name, shape| Stack::declare(&scope.at(name), shape, has_biases);
        let in_proj = if !is_gated || scope.has("gate_up_proj.weight") {
            whole(module(in_name, in_shape)?)
        } else {
            let shape = [count, intermediate, hidden];
            match (module("gate_proj", shape)?, module("up_proj", shape)?) {
                (gate, up) if gate.join(&up, &scope) => InputProjection::Fused(gate),
                (gate, up) => InputProjection::Apart { gate, up },
            }
        };
        Ok(Self { in_proj, down: module("down_proj", down_shape)?, gating })
    }

    /// Each has the experts along its first axis.
    pub fn params(&self) -> Vec<&Param> {
        use InputProjection::*;
        let stacks = match &self.in_proj {
            Fused(stack) | Interleaved(stack) | Ungated(stack) => vec![stack, &self.down],
            Apart { gate, up } => vec![gate, up, &self.down],
        };
        stacks.into_iter().flat_map(Stack::params).collect()
    }

    /// The same layout over other arrays, which are in the order of [`Self::params`].
    pub fn over(&self, arrays: &[Array]) -> Result<Self> {
        use InputProjection::*;
        let mut arrays = arrays.iter();
        let new = &mut |_: &Param| Ok(arrays.next().expect("one for each").clone().into());
        let in_proj = match &self.in_proj {
            Fused(stack) => Fused(stack.map(new)?),
            Interleaved(stack) => Interleaved(stack.map(new)?),
            Ungated(stack) => Ungated(stack.map(new)?),
            Apart { gate, up } => Apart { gate: gate.map(new)?, up: up.map(new)? },
        };
        Ok(Self { in_proj, down: self.down.map(new)?, gating: self.gating })
    }

    /// Each token's output from each of its `chosen` experts: `[tokens * top_k, width]`.
    pub fn apply(&self, x: &Array, chosen: &Array) -> Result<Array> {
        let (tokens, top_k) = (chosen.dim(0), chosen.dim(1));
        if is_few_on_metal(tokens) || tokens * top_k < SORT_FROM {
            return self.run(x, chosen, false);
        }
        let chosen = chosen.reshape(&[-1])?;
        let order = ops::argsort(&chosen)?;
        let owners = order.floor_divide(Array::from_slice(&[top_k as u32], &[]))?;
        let sorted = chosen.take(&order)?.reshape(&[-1, 1])?;
        self.run(&x.take_axis(owners, 0)?, &sorted, true)?.take_axis(ops::argsort(&order)?, 0)
    }

    pub fn run(&self, rows: &Array, chosen: &Array, sorted: bool) -> Result<Array> {
        let project = |stack: &Stack| stack.apply(rows, chosen, sorted);
        let gated = |(gate, up): (Array, Array)| self.gating.apply(&gate, Some(&up));
        let inner = match &self.in_proj {
            InputProjection::Fused(both) => gated(project(both)?.halves(-1)?)?,
            InputProjection::Interleaved(both) => {
                let count = chosen.size() as i32;
                gated(project(both)?.reshape(&[count, -1, 2])?.halves(-1)?)?
                    .reshape(&[count, -1])?
            }
            InputProjection::Apart { gate, up } => gated((project(gate)?, project(up)?))?,
            InputProjection::Ungated(up) => self.gating.apply(&project(up)?, None)?,
        };
        self.down.apply(&inner, &chosen.reshape(&[-1, 1])?, sorted)
    }
}
