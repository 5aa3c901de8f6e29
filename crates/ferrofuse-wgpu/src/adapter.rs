//! Finds the machine's adapters and opens them.

use std::sync::{Arc, LazyLock};

use ferrofuse_ir::{Backend, BackendError, Binding, Result};
use wgpu::DeviceType;

use crate::device::Device;
use crate::settings::Settings;
use crate::target::{THREADS, Target};

/// A GPU, or a program that stands in for one, as one graphics API presents it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Adapter {
    /// Its name, API, features and limits, for people.
    pub description: String,
    /// Whether it runs on the CPU. Such an adapter is far slower than the CPU back end.
    pub software: bool,
}

/// The adapters that can run kernels: hardware before software, and the best first. The list is never empty.
///
/// # Errors
/// [`BackendError::Absent`] when there is none, and [`BackendError::Unusable`] when `FERROFUSE_WGPU` is malformed.
pub fn adapters() -> Result<Vec<Adapter>> {
    let settings = Settings::from_env("")?;
    let describe = |adapter: &wgpu::Adapter| {
        let target = Target::of(adapter, &settings);
        Adapter { description: target.capabilities(&name(adapter)).description, software: target.software }
    };
    Ok(found()?.iter().map(describe).collect())
}

/// False if the machine surely has no GPU, which on Linux shows in `/dev`. Unlike [`adapters`], this loads no driver: a
/// software one takes long to load and prints to standard error.
pub fn may_have_hardware() -> bool {
    const GPU_NODES: [&str; 6] = ["dri", "nvidia", "dxg", "kgsl", "mali", "nvgpu"];
    let is_gpu =
        |entry: std::fs::DirEntry| GPU_NODES.iter().any(|node| entry.file_name().to_string_lossy().starts_with(node));
    !cfg!(target_os = "linux") || std::fs::read_dir("/dev").map_or(true, |entries| entries.flatten().any(is_gpu))
}

/// Opens the adapter at this place in [`adapters`], with the settings in `FERROFUSE_WGPU`.
pub fn open(index: usize) -> Result<Arc<dyn Backend>> {
    open_with(index, "")
}

/// Like [`open`], with further settings in the syntax of `FERROFUSE_WGPU`, such as `"no-subgroups,binding=1M"`.
pub fn open_with(index: usize, settings: &str) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(open_device(index, settings)?))
}

pub(crate) fn open_device(index: usize, settings: &str) -> Result<Device> {
    let (settings, found) = (Settings::from_env(settings)?, found()?);
    let adapter = found.get(index).ok_or_else(|| {
        BackendError::Absent(format!("there is no wgpu adapter {index}: the last is {}", found.len() - 1))
    })?;
    Device::open(adapter, &name(adapter), &settings)
}

fn found() -> Result<&'static [wgpu::Adapter]> {
    static FOUND: LazyLock<Vec<wgpu::Adapter>> = LazyLock::new(search);
    if FOUND.is_empty() {
        let remedy = if cfg!(target_vendor = "apple") {
            "Metal needs a Mac's own GPU, which a virtual machine may not offer"
        } else if cfg!(windows) {
            "install the driver from the GPU's maker"
        } else {
            "install libvulkan1 and the GPU's Vulkan driver (mesa-vulkan-drivers for AMD and Intel)"
        };
        return Err(BackendError::Absent(format!("no Metal, Vulkan or DirectX 12 adapter was found; {remedy}")));
    }
    Ok(&FOUND)
}

fn search() -> Vec<wgpu::Adapter> {
    // Debug builds would otherwise load the drivers' validation layers; WGPU_VALIDATION=1 still does.
    let (backends, flags) = (wgpu::Backends::PRIMARY, wgpu::InstanceFlags::empty());
    let options =
        wgpu::InstanceDescriptor { backends, flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
    let instance = wgpu::Instance::new(options.with_env());
    let mut found = pollster::block_on(instance.enumerate_adapters(backends));
    found.retain(is_capable);
    found.sort_by_key(rank);
    found
}

/// Whether an adapter has what WebGPU promises of every device, which kernels take for granted.
fn is_capable(adapter: &wgpu::Adapter) -> bool {
    let limits = adapter.limits();
    let alignment = limits.min_storage_buffer_offset_alignment.max(limits.min_uniform_buffer_offset_alignment);
    limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) as usize >= THREADS
        && limits.max_storage_buffers_per_shader_stage >= 8
        && limits.max_compute_workgroup_storage_size >= 16 << 10
        && alignment as usize <= Binding::ALIGNMENT
}

/// Lower is better. Where a GPU has two APIs, DirectX comes second because it offers fewer features.
fn rank(adapter: &wgpu::Adapter) -> (u8, bool) {
    let info = adapter.get_info();
    let kind = match info.device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    };
    (kind, info.backend == wgpu::Backend::Dx12)
}

fn name(adapter: &wgpu::Adapter) -> String {
    let info = adapter.get_info();
    let kind = if info.device_type == DeviceType::Cpu { "software " } else { "" };
    format!("{} through {kind}{:?}", info.name, info.backend)
}
