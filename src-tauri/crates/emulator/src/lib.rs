//! Runs the source of a Metal kernel on MLX's CPU back end, as one primitive. The source is
//! compiled as C++, after `metal.h`. Off Linux this crate is empty.

#![cfg(target_os = "linux")]

mod compiler;

use std::ffi::c_void;

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, Dtype, Stream, ops};

unsafe extern "C" {
    fn perch_emulate(
        entry: *const c_void,
        threads: *const [[i32; 3]; 2],
        stream: *mut c_void,
        inputs: *const *mut c_void,
        input_count: usize,
        outputs: *const *mut c_void,
        output_count: usize,
    ) -> bool;
    fn perch_sum_in_float32(matmul: *mut c_void) -> bool;
}

/// Makes a quantized or gathered matmul, not yet evaluated, accumulate in float32 as on Metal.
pub fn sum_in_float32(matmul: Array) -> Result<Array> {
    // SAFETY: the handle is live, and this is its only owner.
    let is_made =
        matmul.dtype() == Dtype::Float32 || unsafe { perch_sum_in_float32(matmul.as_ptr().ctx) };
    is_made.then_some(matmul).ok_or_else(|| Exception::custom("MLX refused a matmul"))
}

/// What `mlx::core::fast::metal_kernel` takes.
#[derive(Debug)]
pub struct Kernel {
    /// The names of the inputs, and then of the outputs.
    pub arguments: Vec<String>,
    pub header: String,
    pub body: &'static str,
    /// The template arguments: the type `T`, and the integer `constants`.
    pub dtype: Dtype,
    pub constants: Vec<(&'static str, i32)>,
}

fn type_name(dtype: Dtype) -> Result<&'static str> {
    match dtype {
        Dtype::Float32 => Ok("float"),
        Dtype::Float16 => Ok("float16_t"),
        Dtype::Bfloat16 => Ok("bfloat16_t"),
        Dtype::Int32 => Ok("int"),
        _ => Err(Exception::custom(format!("an emulated kernel cannot take {dtype:?}"))),
    }
}

impl Kernel {
    fn program(&self, inputs: &[&Array], outputs: &[Array]) -> Result<String> {
        let (mut parameters, mut values) = (String::new(), String::new());
        let arrays = inputs.iter().copied().chain(outputs);
        for (index, (name, array)) in self.arguments.iter().zip(arrays).enumerate() {
            let access = if index < inputs.len() { "const " } else { "" };
            let pointer = format!("{access}{}*", type_name(array.dtype())?);
            parameters += &format!("{pointer} {name}, const int* {name}_shape, ");
            values += &format!("({pointer})data[{index}], shapes[{index}], ");
        }
        let constants: String = self
            .constants
            .iter()
            .map(|(name, value)| format!("constexpr int {name} = {value};\n"))
            .collect();
        let (Self { header, body, .. }, element) = (self, type_name(self.dtype)?);
        Ok(format!(
            "{header}\nusing T = {element};\n{constants}\
             simt::Thread run({parameters}uint3 thread_position_in_grid) {{\n{body}\nco_return;\n}}\n\
             extern \"C\" void launch(void* const* data, const int* const* shapes, const int* threads) {{\n\
             simt::dispatch(threads, [&](uint3 position) {{ return run({values}position); }});\n}}\n"
        ))
    }

    /// `threads` is the size of the grid, and of a threadgroup.
    ///
    /// # Safety
    ///
    /// The kernel must stay within its arrays.
    pub unsafe fn launch(
        &self,
        inputs: &[&Array],
        outputs: &[(Vec<i32>, Dtype)],
        threads: [[i32; 3]; 2],
    ) -> Result<Vec<Array>> {
        // These are never evaluated: they only carry a shape and a type.
        let outputs = outputs.iter().map(|(shape, dtype)| ops::zeros_dtype(shape, *dtype));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let entry = compiler::entry(&self.program(inputs, &outputs)?)
            .map_err(|error| Exception::custom(format!("a kernel did not compile: {error}")))?;
        let sources: Vec<_> = inputs.iter().map(|array| array.as_ptr().ctx).collect();
        let results: Vec<_> = outputs.iter().map(|array| array.as_ptr().ctx).collect();
        let stream = Stream::thread_local_or_default();
        // SAFETY: the handles are live, and `entry` was compiled for these types.
        let is_made = unsafe {
            perch_emulate(
                entry,
                &raw const threads,
                stream.as_ptr().ctx,
                sources.as_ptr(),
                sources.len(),
                results.as_ptr(),
                results.len(),
            )
        };
        is_made.then_some(outputs).ok_or_else(|| Exception::custom("MLX refused a kernel"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(body: &'static str, count: i32) -> Result<Vec<f32>> {
        let kernel = Kernel {
            arguments: vec!["x".into(), "y".into()],
            header: String::new(),
            body,
            dtype: Dtype::Float32,
            constants: Vec::new(),
        };
        // A strided view of 0, 2, 4 and so on.
        let x = Array::from_iter((0..2 * count).map(|value| value as f32), &[count, 2]);
        let x = &x.split_equal(2, 1)?[0];
        // SAFETY: each body reads and writes at its thread's position alone.
        let outputs = unsafe {
            kernel.launch(&[x], &[(vec![count], Dtype::Float32)], [[count, 1, 1], [64, 1, 1]])
        }?;
        outputs[0].eval()?;
        Ok(outputs[0].as_slice().to_vec())
    }

    #[test]
    fn simd_functions_reach_the_32_lanes_of_their_own_group() {
        let sums = run("uint i = thread_position_in_grid.x; y[i] = simd_sum(x[i]);", 35).unwrap();
        assert_eq!(sums, [vec![992.0; 32], vec![198.0; 3]].concat());
        let pairs = run("uint i = thread_position_in_grid.x; y[i] = simd_shuffle_xor(x[i], 1);", 3);
        assert!(matches!(pairs.unwrap()[..], [2.0, 0.0, lost] if lost.is_nan()));
    }

    #[test]
    fn a_long_quantized_sum_is_rounded_once() {
        let half = |x: Array| x.as_dtype(Dtype::Bfloat16).unwrap();
        let ones = half(ops::ones::<f32>(&[1, 2048]).unwrap());
        let (weight, scales, biases) = ops::quantize(&ones, 64, 4).unwrap();
        let matmul = ops::quantized_matmul(&ones, weight, scales, &biases, true, 64, 4).unwrap();
        let sum = sum_in_float32(matmul).unwrap();
        assert_eq!(sum.dtype(), Dtype::Bfloat16);
        // In bfloat16, adding one stops counting at 256.
        assert_eq!(sum.as_dtype(Dtype::Float32).unwrap().item_exact::<f32>(), 2048.0);
    }

    #[test]
    fn a_kernels_mistakes_show() {
        assert!(run("y[0] = x[0];", 2).unwrap()[1].is_nan());
        let diverging = "uint i = thread_position_in_grid.x;
            if (i == 0) y[i] = simd_sum(x[i]);
            else y[i] = simd_sum(x[i]);";
        assert!(run(diverging, 2).unwrap().iter().all(|sum| sum.is_nan()));
        assert!(run("y[0] = z;", 1).unwrap_err().what().contains("not declared"));
    }
}
