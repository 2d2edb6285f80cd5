//! The delta rule as one Metal kernel, which keeps the memory in registers.

use mlx_rs::error::{Exception, Result};
use mlx_rs::fast::{
    MetalKernel, MetalKernelApplyOptions, MetalKernelOptions, MetalKernelOutput, TemplateArg,
};
use mlx_rs::{Array, Dtype};

use super::{DeltaInputs, Kernel, Sizes};

/// Threads in a SIMD group on Apple GPUs.
const LANES: i32 = 32;

/// One SIMD group owns one row of one head's memory, and each lane every 32nd column of it.
const SOURCE: &str = r"
    constexpr int COLUMNS = KEY_DIM / 32;
    const int lane = thread_position_in_grid.x;
    const int row = thread_position_in_grid.y;
    const int head = thread_position_in_grid.z;
    const int key_head = head / (HEADS / KEY_HEADS);
    const int first_cell = (head * VALUE_DIM + row) * KEY_DIM + lane;

    float cells[COLUMNS];
    for (int c = 0; c < COLUMNS; ++c) {
        cells[c] = memory[first_cell + 32 * c];
    }
    for (int token = 0; token < values_shape[0]; ++token) {
        const int gate = token * HEADS + head;
        const int first_key = (token * KEY_HEADS + key_head) * KEY_DIM + lane;
        float recalled = 0.0f;
        for (int c = 0; c < COLUMNS; ++c) {
            cells[c] *= metal::precise::exp(log_decay[gate * DECAYS + (lane + 32 * c) % DECAYS]);
            recalled += cells[c] * keys[first_key + 32 * c];
        }
        const float change = strength[gate] * (values[gate * VALUE_DIM + row] - simd_sum(recalled));
        float answer = 0.0f;
        for (int c = 0; c < COLUMNS; ++c) {
            cells[c] += change * keys[first_key + 32 * c];
            answer += cells[c] * queries[first_key + 32 * c];
        }
        answer = simd_sum(answer);
        if (lane == 0) {
            outputs[gate * VALUE_DIM + row] = answer;
        }
    }
    for (int c = 0; c < COLUMNS; ++c) {
        new_memory[first_cell + 32 * c] = cells[c];
    }
";

pub(super) fn compile(sizes: Sizes) -> Result<Option<Kernel>> {
    let [_, heads, value_dim, key_dim, _] = sizes;
    if key_dim % LANES != 0 || value_dim % 4 != 0 {
        return Ok(None);
    }
    let kernel = MetalKernel::new(
        "perch_delta_rule",
        &["queries", "keys", "values", "log_decay", "strength", "memory"],
        &["outputs", "new_memory"],
        SOURCE,
        MetalKernelOptions { ensure_row_contiguous: true, ..Default::default() },
    )?;
    let names = ["KEY_HEADS", "HEADS", "VALUE_DIM", "KEY_DIM", "DECAYS"].map(String::from);
    let options = MetalKernelApplyOptions {
        template_args: names.into_iter().zip(sizes.map(TemplateArg::Int)).collect(),
        ..Default::default()
    };
    Ok(Some(Box::new(move |inputs: &DeltaInputs, memory: &Array| {
        let arrays = [
            &inputs.queries,
            &inputs.keys,
            &inputs.values,
            &inputs.log_decay,
            &inputs.strength,
            memory,
        ];
        let outputs = [&inputs.values, memory]
            .map(|like| MetalKernelOutput { shape: like.shape().to_vec(), dtype: Dtype::Float32 });
        // SAFETY: the kernel is looked up by `sizes`, so the arrays have the shapes that it indexes,
        // and the grid writes every element of both outputs once.
        let results = unsafe {
            kernel.apply(
                &arrays,
                &outputs,
                (LANES, value_dim, heads),
                (LANES, 4, 1),
                options.clone(),
            )
        }?;
        <[Array; 2]>::try_from(results)
            .map(Into::into)
            .map_err(|_| Exception::custom("the kernel did not give two outputs"))
    })))
}
