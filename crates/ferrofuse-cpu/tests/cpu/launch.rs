//! Runs kernels of `f32` on given values.

use std::sync::Arc;

use ferrofuse_cpu::InstructionSet;
use ferrofuse_ir::{Backend, Binding, Kernel, Launch, Param};

/// A back end for each instruction set of this processor.
pub fn backends() -> impl Iterator<Item = Arc<dyn Backend>> {
    InstructionSet::available().into_iter().map(|set| ferrofuse_cpu::open_with(set).unwrap())
}

/// The last bound parameter after a run in which each one started as `values`, repeated.
pub fn run(cpu: &dyn Backend, kernel: &Kernel, values: &[f32]) -> Vec<f32> {
    let filled = |param: &Param| -> Vec<f32> { values.iter().copied().cycle().take(param.len).collect() };
    let bind = |param: &Param| {
        let binding = cpu.allocate(param.bytes().next_multiple_of(Binding::ALIGNMENT)).unwrap().into();
        cpu.write(&binding, bytemuck::cast_slice(&filled(param))).unwrap();
        binding
    };
    let (params, program) = (kernel.bound_params(), cpu.compile(&[kernel]).unwrap().remove(0));
    let launch = Launch { program, bindings: params.iter().map(bind).collect(), workspace: None };
    cpu.launch(&launch).unwrap();
    let last = params.len() - 1;
    let mut result = filled(&params[last]);
    cpu.read(&launch.bindings[last], &cpu.fence().unwrap(), bytemuck::cast_slice_mut(&mut result)).unwrap();
    result
}
