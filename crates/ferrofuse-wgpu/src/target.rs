//! The features and limits that kernels are planned for.

use ferrofuse_ir::{Binding, Capabilities, DType, FusedRows};
use wgpu::{CooperativeScalarType, Features};

use crate::settings::{FEATURES, Settings};

/// The threads of a full workgroup. Every adapter allows this many.
pub(crate) const THREADS: usize = 256;

/// The workgroup memory that is kept free for reductions.
const SCRATCH_BYTES: usize = 8 << 10;

/// The most rows of a matrix-vector kernel.
pub(crate) const MATVEC_ROWS: usize = 8;

/// The most rows of a routed product that takes epilogues: 32 tokens with 8 experts each.
const ROUTED_ROWS: usize = 256;

/// What an adapter offers, less what the settings give up.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    /// The optional features in use.
    pub features: Features,
    /// The threads that are sure to share a subgroup; 1 without subgroups.
    pub lanes: usize,
    /// The most bytes of a buffer.
    pub buffer_bytes: usize,
    /// The most bytes of a binding.
    pub binding_bytes: usize,
    /// The most storage bindings of a shader.
    pub buffers: usize,
    /// The most workgroups of a dispatch.
    pub groups: usize,
    /// The bytes of workgroup memory.
    pub shared_bytes: usize,
    /// The side of the cooperative matrices: 8 for `f32` operands, 16 for `f16` ones.
    pub matrix_side: Option<usize>,
    /// The most multiply-adds, or work like them, of a dispatch or a submission: well under a second's worth.
    pub work: u64,
    /// Whether the adapter is a program on the CPU.
    pub software: bool,
}

impl Target {
    /// What kernels can use of an adapter.
    pub fn of(adapter: &wgpu::Adapter, settings: &Settings) -> Target {
        let (info, limits) = (adapter.get_info(), adapter.limits());
        let optional = FEATURES.iter().fold(Features::empty(), |all, &(_, feature)| all | feature);
        let mut features = adapter.features() & optional.difference(settings.off);
        // An `f64` is taken apart as a `u64`.
        if !features.contains(Features::SHADER_INT64) {
            features.remove(Features::SHADER_F64);
        }
        // Metal reports the range of all its GPUs, but Apple's own always have 32 lanes.
        let apple = info.backend == wgpu::Backend::Metal && info.name.starts_with("Apple M");
        let (fewest, most) = if apple { (32, 32) } else { (info.subgroup_min_size, info.subgroup_max_size) };
        let lanes = if features.contains(Features::SUBGROUP) { fewest.max(1) as usize } else { 1 };
        let matrix_side = matrix_side(adapter, features).filter(|_| lanes == 32 && most == 32);
        features.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, matrix_side.is_some());

        // Any other adapter shares the host's memory. A software one stands in for a GPU in tests.
        let has_own_memory = matches!(info.device_type, wgpu::DeviceType::DiscreteGpu | wgpu::DeviceType::Cpu);
        if has_own_memory && info.backend != wgpu::Backend::Metal {
            features |= adapter.features() & Features::MAPPABLE_PRIMARY_BUFFERS;
        }

        let cap = |limit: u64, forced: Option<usize>| limit.min(forced.unwrap_or(usize::MAX) as u64) as usize;
        let aligned = |bytes: usize| bytes - bytes % Binding::ALIGNMENT;
        // Metal counts the buffer of arguments with the others.
        let all_buffers = limits.max_buffers_and_acceleration_structures_per_shader_stage.saturating_sub(1);
        Target {
            features,
            lanes,
            buffer_bytes: aligned(cap(limits.max_buffer_size, None)),
            binding_bytes: aligned(cap(limits.max_storage_buffer_binding_size, settings.binding_bytes)),
            buffers: cap(limits.max_storage_buffers_per_shader_stage.min(all_buffers).min(28).into(), settings.buffers),
            groups: cap(limits.max_compute_workgroups_per_dimension.into(), settings.groups),
            shared_bytes: limits.max_compute_workgroup_storage_size.min(48 << 10) as usize,
            matrix_side,
            work: if info.device_type == wgpu::DeviceType::DiscreteGpu { 1 << 38 } else { 1 << 35 },
            software: info.device_type == wgpu::DeviceType::Cpu,
        }
    }

    /// The GPU of an M1 or later, as wgpu presents it.
    pub fn apple() -> Target {
        let integers = Features::SHADER_I16 | Features::SHADER_INT64;
        Target {
            features: Features::SUBGROUP | Features::SHADER_F16 | integers | Features::EXPERIMENTAL_COOPERATIVE_MATRIX,
            lanes: 32,
            buffer_bytes: u32::MAX as usize - (Binding::ALIGNMENT - 1),
            binding_bytes: u32::MAX as usize - (Binding::ALIGNMENT - 1),
            buffers: 28,
            groups: 65_535,
            shared_bytes: 32 << 10,
            matrix_side: Some(8),
            work: 1 << 35,
            software: false,
        }
    }

    /// Whether kernels can use elements of this type.
    pub fn supports(&self, dtype: DType) -> bool {
        match dtype {
            DType::F64 => self.features.contains(Features::SHADER_F64),
            DType::I64 | DType::U64 => self.features.contains(Features::SHADER_INT64),
            _ => true,
        }
    }

    /// The most loop iterations of one thread. Mesa's software Vulkan silently leaves its loops after 65,535.
    pub fn trips(&self) -> usize {
        if self.software { 60_000 } else { usize::MAX }
    }

    /// The most elements that a matrix-vector kernel keeps in workgroup memory. Padding takes up to a ninth.
    pub fn max_prologue_elements(&self) -> usize {
        (self.shared_bytes - SCRATCH_BYTES) / size_of::<f32>() * 8 / 9
    }

    /// The facts for the compiler, about an adapter called `name`.
    pub fn capabilities(&self, name: &str) -> Capabilities {
        Capabilities {
            description: format!("{name}; {}", self.summary()),
            dtypes: DType::ALL.iter().copied().filter(|&dtype| self.supports(dtype)).collect(),
            memory_bytes: None,
            is_accelerator: true,
            can_offload: self.features.contains(Features::MAPPABLE_PRIMARY_BUFFERS),
            max_allocation: self.buffer_bytes,
            // Two buffers are kept for parameters that need more than one binding.
            max_params: self.buffers - 2,
            fused_rows: FusedRows {
                dense: MATVEC_ROWS,
                transposed: MATVEC_ROWS,
                packed: MATVEC_ROWS,
                routed: ROUTED_ROWS,
                tiled: 0,
                convolution: 0,
            },
            max_prologue_elements: self.max_prologue_elements(),
            merges_products: false,
            max_packed_rows: |_| usize::MAX,
        }
    }

    fn summary(&self) -> String {
        let used = FEATURES.iter().filter(|(_, feature)| self.features.contains(*feature));
        let names: Vec<&str> = used.map(|&(name, _)| name).collect();
        let features = if names.is_empty() { "no optional features".into() } else { names.join(", ") };
        let (binding, shared) = (size_text(self.binding_bytes), size_text(self.shared_bytes));
        format!("{features}; {binding} a binding, {} buffers a kernel, {shared} of workgroup memory", self.buffers)
    }
}

/// The side of the best square cooperative matrices that accumulate in `f32`.
fn matrix_side(adapter: &wgpu::Adapter, features: Features) -> Option<usize> {
    if !features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX) {
        return None;
    }
    let shapes = adapter.cooperative_matrix_properties();
    let offers = |side: u32, operands: CooperativeScalarType| {
        let mut square = shapes.iter().filter(|shape| [shape.m_size, shape.n_size, shape.k_size] == [side; 3]);
        square.any(|shape| shape.ab_type == operands && shape.cr_type == CooperativeScalarType::F32)
    };
    if offers(8, CooperativeScalarType::F32) {
        Some(8)
    } else {
        (features.contains(Features::SHADER_F16) && offers(16, CooperativeScalarType::F16)).then_some(16)
    }
}

/// A size in whole KiB or MiB.
pub(crate) fn size_text(bytes: usize) -> String {
    if bytes < 1 << 20 { format!("{} KiB", bytes >> 10) } else { format!("{} MiB", (bytes + (1 << 19)) >> 20) }
}
