//! Sinkhorn's balancing of small square matrices. In plain operations it takes a hundred
//! launches, twice a layer, so Metal has a kernel for it.

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use super::guarded::Guarded;
use super::twins::noise;
use crate::ops::ArrayExt;

/// The side, the rounds, and the bits of what keeps a sum from zero.
type Form = (i32, i32, u32);
type Kernel = Box<dyn Fn(&Array) -> Result<Array>>;

thread_local! {
    static KERNEL: Guarded<Form, Kernel> = Guarded::new("balancing");
}

pub(super) fn run(scores: &Array, rounds: i32, eps: f32) -> Result<Array> {
    let form = (scores.dim(1), rounds, eps.to_bits());
    match KERNEL.with(|guarded| guarded.get(form, || compile(form), |kernel| trial(kernel, form))) {
        Some(kernel) => kernel(scores),
        None => with_operations(scores, rounds, eps),
    }
}

fn with_operations(scores: &Array, rounds: i32, eps: f32) -> Result<Array> {
    let eps = Array::from_f32(eps);
    let mut matrix = ops::softmax_axis(scores, 2, true)?.add(&eps)?;
    for pass in 1..2 * rounds {
        matrix = matrix.divide(matrix.sum_axis(2 - pass % 2, true)?.add(&eps)?)?;
    }
    Ok(matrix)
}

fn trial(kernel: &Kernel, (side, rounds, eps): Form) -> Result<Vec<[Array; 2]>> {
    let scores = noise(1, &[5, side, side])?.times(4.0)?;
    Ok(vec![[kernel(&scores)?, with_operations(&scores, rounds, f32::from_bits(eps))?]])
}

/// `None` where there is no such kernel.
pub(super) fn try_metal_kernel() -> Result<Option<Vec<[Array; 2]>>> {
    let form = (4, 20, 1e-6f32.to_bits());
    compile(form)?.map(|kernel| trial(&kernel, form)).transpose()
}

#[cfg(not(target_os = "macos"))]
fn compile(_: Form) -> Result<Option<Kernel>> {
    Ok(None)
}

#[cfg(target_os = "macos")]
fn compile((side, rounds, eps): Form) -> Result<Option<Kernel>> {
    use mlx_rs::fast::{
        MetalKernel, MetalKernelApplyOptions, MetalKernelOptions, MetalKernelOutput, TemplateArg,
    };

    /// One thread takes one matrix.
    const SOURCE: &str = r"
        const uint first = thread_position_in_grid.x * SIDE * SIDE;
        const float guard = eps[0];
        float cells[SIDE * SIDE];
        for (int row = 0; row < SIDE * SIDE; row += SIDE) {
            float highest = scores[first + row];
            for (int c = 1; c < SIDE; ++c) highest = metal::max(highest, scores[first + row + c]);
            float total = 0.0f;
            for (int c = 0; c < SIDE; ++c) {
                cells[row + c] = metal::precise::exp(scores[first + row + c] - highest);
                total += cells[row + c];
            }
            for (int c = 0; c < SIDE; ++c) cells[row + c] = cells[row + c] / total + guard;
        }
        for (int turn = 1; turn < 2 * ROUNDS; ++turn) {
            const int along = turn % 2 == 1 ? SIDE : 1;
            const int between = turn % 2 == 1 ? 1 : SIDE;
            for (int line = 0; line < SIDE; ++line) {
                float total = guard;
                for (int c = 0; c < SIDE; ++c) total += cells[line * between + c * along];
                for (int c = 0; c < SIDE; ++c) cells[line * between + c * along] /= total;
            }
        }
        for (int cell = 0; cell < SIDE * SIDE; ++cell) balanced[first + cell] = cells[cell];
    ";
    let contiguous = MetalKernelOptions { ensure_row_contiguous: true, ..Default::default() };
    let kernel =
        MetalKernel::new("perch_balance", &["scores", "eps"], &["balanced"], SOURCE, contiguous)?;
    let template_args = [("SIDE", side), ("ROUNDS", rounds)]
        .map(|(name, value)| (name.to_owned(), TemplateArg::Int(value)));
    let options = MetalKernelApplyOptions {
        template_args: template_args.into_iter().collect(),
        ..Default::default()
    };
    Ok(Some(Box::new(move |scores: &Array| {
        let output =
            [MetalKernelOutput { shape: scores.shape().to_vec(), dtype: mlx_rs::Dtype::Float32 }];
        let (inputs, count) = ([scores, &crate::list(&[f32::from_bits(eps)])], scores.dim(0));
        // SAFETY: the kernel is looked up by the matrices' side, and each thread writes one whole.
        let mut results = unsafe {
            kernel.apply(&inputs, &output, (count, 1, 1), (count.min(32), 1, 1), options.clone())
        }?;
        results.pop().ok_or_else(|| mlx_rs::error::Exception::custom("the kernel gave no output"))
    })))
}
