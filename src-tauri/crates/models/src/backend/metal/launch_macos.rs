//! Runs a kernel's source on the GPU.

use mlx_rs::error::Result;
use mlx_rs::fast::{
    MetalKernel, MetalKernelApplyOptions, MetalKernelOptions, MetalKernelOutput, TemplateArg,
};
use mlx_rs::{Array, Dtype};

use super::Source;

pub(super) struct Kernel(MetalKernel, MetalKernelApplyOptions);

impl Kernel {
    pub fn new(source: Source) -> Result<Self> {
        let Source { name, inputs, outputs, header, body, dtype, constants } = source;
        let [inputs, outputs] =
            [&inputs, &outputs].map(|names| names.iter().map(String::as_str).collect::<Vec<_>>());
        let options =
            MetalKernelOptions { header, ensure_row_contiguous: true, atomic_outputs: false };
        let numbers = constants.iter().map(|&(name, value)| (name.into(), TemplateArg::Int(value)));
        let template_args = numbers.chain([("T".into(), TemplateArg::Dtype(dtype))]).collect();
        Ok(Self(
            MetalKernel::new(&name, &inputs, &outputs, body, options)?,
            MetalKernelApplyOptions { template_args, ..Default::default() },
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
        [grid, group]: [[i32; 3]; 2],
    ) -> Result<Vec<Array>> {
        let outputs: Vec<_> = outputs
            .iter()
            .map(|(shape, dtype)| MetalKernelOutput { shape: shape.clone(), dtype: *dtype })
            .collect();
        // SAFETY: the caller's promise.
        unsafe { self.0.apply(inputs, &outputs, grid.into(), group.into(), self.1.clone()) }
    }
}
