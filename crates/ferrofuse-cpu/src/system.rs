//! What the operating system says about cores and memory.

use std::sync::LazyLock;

use sysinfo::System;

/// The physical cores, as far as this process may use them.
pub fn cores() -> usize {
    static CORES: LazyLock<usize> = LazyLock::new(|| {
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        System::physical_core_count().unwrap_or(allowed).clamp(1, allowed)
    });
    *CORES
}

/// Bytes of memory, within the limit of the process's container.
pub(crate) struct Ram {
    pub total: u64,
    /// Files that are only cached count as free.
    pub free: u64,
}

/// The state of memory now, if the system tells.
pub(crate) fn ram() -> Option<Ram> {
    let mut system = System::new();
    system.refresh_memory();
    let (total, free) = (system.total_memory(), system.available_memory());
    (total > 0).then(|| match system.cgroup_limits() {
        Some(limits) if limits.total_memory < total => {
            Ram { total: limits.total_memory, free: free.min(limits.total_memory.saturating_sub(limits.rss)) }
        }
        _ => Ram { total, free },
    })
}
