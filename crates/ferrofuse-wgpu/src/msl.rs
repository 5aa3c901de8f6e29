//! Translates WGSL to the Metal Shading Language with naga, and checks it against an Apple GPU's limits.

use ferrofuse_ir::{BackendError, Result};
use naga::back::msl;
use naga::valid::{SubgroupOperationSet, ValidationFlags, Validator};

use crate::target::Target;

/// The buffers of a Metal function. wgpu keeps two of them for itself.
const METAL_BUFFERS: usize = 31;

pub(crate) fn translate(wgsl: &str, target: &Target) -> Result<String> {
    let failed = |cause: String| BackendError::Failed(format!("a kernel cannot be translated to Metal: {cause}"));
    let module = naga::front::wgsl::parse_str(wgsl).map_err(|error| failed(error.emit_to_string(wgsl)))?;
    let info = Validator::new(ValidationFlags::all(), msl::supported_capabilities())
        .subgroup_stages(naga::valid::ShaderStages::COMPUTE)
        .subgroup_operations(SubgroupOperationSet::all())
        .validate(&module)
        .map_err(|error| failed(error.emit_to_string(wgsl)))?;

    let globals = || module.global_variables.iter().map(|(_, global)| global);
    let buffers = globals().filter(|global| global.binding.is_some()).count() + 2;
    let shared = globals().filter(|global| global.space == naga::AddressSpace::WorkGroup);
    let bytes = |global: &naga::GlobalVariable| module.types[global.ty].inner.size(module.to_ctx()) as usize;
    let shared_bytes: usize = shared.map(|global| bytes(global).next_multiple_of(16)).sum();
    if buffers > METAL_BUFFERS || shared_bytes > target.shared_bytes {
        return Err(failed(format!("it needs {buffers} buffers and {shared_bytes} bytes of workgroup memory")));
    }

    let options = msl::Options {
        lang_version: (3, 0),
        fake_missing_bindings: true,
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        ..msl::Options::default()
    };
    let written = msl::write_string(&module, &info, &options, &msl::PipelineOptions::default());
    let (source, entries) = written.map_err(|error| failed(error.to_string()))?;
    match entries.entry_point_names.into_iter().find_map(Result::err) {
        Some(error) => Err(failed(error.to_string())),
        None => Ok(source),
    }
}
