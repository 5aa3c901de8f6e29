//! How much memory the system lets this process use on an adapter.

/// The bytes that the process may use, and those that it uses now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Budget {
    pub total: u64,
    pub used: u64,
}

impl Budget {
    pub fn free(self) -> u64 {
        self.total.saturating_sub(self.used)
    }

    /// Metal's working set. Past it allocations still succeed, but the work that uses them fails.
    #[cfg(target_vendor = "apple")]
    pub fn of(adapter: &wgpu::Adapter) -> Option<Budget> {
        use objc2_metal::MTLDevice;

        // SAFETY: the adapter is only asked about its memory.
        let metal = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
        let device = metal.raw_device();
        Some(Budget { total: device.recommendedMaxWorkingSetSize(), used: device.currentAllocatedSize() as u64 })
    }

    /// What `VK_EXT_memory_budget` says, on a Vulkan adapter that has it.
    #[cfg(not(target_vendor = "apple"))]
    pub fn of(adapter: &wgpu::Adapter) -> Option<Budget> {
        use ash::vk;

        // SAFETY: the adapter is only asked about its memory.
        let vulkan = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
        let (instance, capabilities) = (vulkan.shared_instance(), vulkan.physical_device_capabilities());
        let version = instance.instance_api_version().min(capabilities.properties().api_version);
        if version < vk::API_VERSION_1_1 || !capabilities.supports_extension(ash::ext::memory_budget::NAME) {
            return None;
        }
        let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
        let device = vulkan.raw_physical_device();
        // SAFETY: the device belongs to the instance, and has the version and the extension that the query needs.
        unsafe { instance.raw_instance().get_physical_device_memory_properties2(device, &mut properties) };
        let memory = properties.memory_properties;
        let heaps = memory.memory_heaps_as_slice().iter().enumerate().map(|(index, heap)| {
            let budget = Budget { total: budgets.heap_budget[index], used: budgets.heap_usage[index] };
            (budget, heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
        });
        Budget::of_heaps(heaps, capabilities.properties().device_type == vk::PhysicalDeviceType::DISCRETE_GPU)
    }

    /// From Vulkan's heaps, each with whether it is local to the device.
    ///
    /// A discrete GPU keeps arrays in its largest local heap. The local heap of any other may be a small part of the
    /// host's memory, from which arrays spill into the rest at no cost.
    #[cfg(not(target_vendor = "apple"))]
    fn of_heaps(heaps: impl Iterator<Item = (Budget, bool)>, discrete: bool) -> Option<Budget> {
        let usable = heaps.filter(|&(_, local)| local || !discrete).map(|(budget, _)| budget);
        if discrete {
            usable.max_by_key(|budget| budget.total)
        } else {
            usable.reduce(|a, b| Budget { total: a.total + b.total, used: a.used + b.used })
        }
    }
}

#[cfg(all(test, not(target_vendor = "apple")))]
mod tests {
    use super::Budget;

    #[test]
    fn only_a_discrete_gpu_is_held_to_its_own_heap() {
        let heaps = [(256, 0, true), (8000, 1000, true), (32_000, 10, false)];
        let heaps = heaps.map(|(total, used, local)| (Budget { total, used }, local));
        assert_eq!(Budget::of_heaps(heaps.into_iter(), true).map(Budget::free), Some(7000));
        assert_eq!(Budget::of_heaps(heaps.into_iter(), false).map(Budget::free), Some(39_246));
    }
}
