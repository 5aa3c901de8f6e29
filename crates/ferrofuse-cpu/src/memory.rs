//! Allocations, adopted host memory, and the scratch memory of a task.

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::mem::ManuallyDrop;

use ferrofuse_ir::{BackendError, Binding, HostBytes, Result};
use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;
/// From this size on an allocation is mapped, so that freeing it gives it back to the system.
const MIN_MAPPED_BYTES: usize = 256 << 10;

/// An address that the tasks of a kernel share. They write disjoint parts of its memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address(pub *mut u8);

// SAFETY: an address is only a number; each access through it is justified where it happens.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

impl Address {
    /// The address of element `index` of an array of `T` that starts here.
    #[inline(always)]
    pub fn at<T>(self, index: i64) -> *mut T {
        self.0.cast::<T>().wrapping_offset(index as isize)
    }

    /// The address of element `index` of an array whose elements have `size` bytes.
    #[inline(always)]
    pub fn element(self, index: i64, size: usize) -> Address {
        Address(self.at(index * size as i64))
    }
}

/// The object behind a [`Memory`](ferrofuse_ir::Memory).
pub(crate) struct Allocation {
    start: Address,
    bytes: usize,
    owner: Owner,
}

enum Owner {
    Heap(Layout),
    Mapping { _pages: MmapMut },
    Host { _bytes: HostBytes },
}

impl Allocation {
    /// Zeroed memory, aligned to [`Binding::ALIGNMENT`].
    pub fn new(bytes: usize) -> Result<Allocation> {
        let allocation = if bytes < MIN_MAPPED_BYTES { Allocation::on_heap(bytes) } else { Allocation::mapped(bytes) };
        allocation.ok_or(BackendError::OutOfMemory(bytes))
    }

    fn on_heap(bytes: usize) -> Option<Allocation> {
        let layout = Layout::from_size_align(bytes.max(1), Binding::ALIGNMENT).ok()?;
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc::alloc_zeroed(layout) };
        (!start.is_null()).then(|| Allocation { start: Address(start), bytes, owner: Owner::Heap(layout) })
    }

    fn mapped(bytes: usize) -> Option<Allocation> {
        let alignment = if bytes < HUGE_PAGE { Binding::ALIGNMENT } else { HUGE_PAGE };
        let mut pages = MmapMut::map_anon(bytes.checked_add(alignment)?).ok()?;
        let skipped = pages.as_ptr().align_offset(alignment);
        // Huge pages make the first touch several times quicker. Without them the memory works all the same.
        #[cfg(target_os = "linux")]
        let _ = pages.advise_range(memmap2::Advice::HugePage, skipped, bytes - bytes % HUGE_PAGE);
        Some(Allocation {
            start: Address(pages[skipped..].as_mut_ptr()),
            bytes,
            owner: Owner::Mapping { _pages: pages },
        })
    }

    /// Read-only memory that is `host` itself.
    pub fn adopt(host: &HostBytes) -> Allocation {
        let bytes: &[u8] = (**host).as_ref();
        let owner = Owner::Host { _bytes: HostBytes::clone(host) };
        Allocation { start: Address(bytes.as_ptr().cast_mut()), bytes: bytes.len(), owner }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Owner::Heap(layout) = self.owner {
            // SAFETY: `on_heap` allocated it with this layout.
            unsafe { alloc::dealloc(self.start.0, layout) }
        }
    }
}

/// The address of a binding, after checking that it holds `bytes` bytes, and that those are writable if `written`.
pub(crate) fn resolve(binding: &Binding, bytes: usize, written: bool) -> Result<Address> {
    let allocation = binding.memory.handle.get::<Allocation>()?;
    let (offset, size) = (binding.offset, allocation.bytes);
    if offset.checked_add(bytes).is_none_or(|end| end > size) {
        return Err(BackendError::Failed(format!(
            "{bytes} bytes at offset {offset} do not fit in memory of {size} bytes"
        )));
    }
    if written && matches!(allocation.owner, Owner::Host { .. }) {
        return Err(BackendError::Failed("adopted memory cannot be written".into()));
    }
    Ok(Address(allocation.start.0.wrapping_add(offset)))
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([f32; CacheLine::WORDS]);

impl CacheLine {
    const WORDS: usize = 16;
}

thread_local! {
    static FREE_LIST: RefCell<Vec<Vec<CacheLine>>> = const { RefCell::new(Vec::new()) };
}

/// Memory for one task, with unspecified contents. Each thread reuses its own, so it tends to be in the cache.
pub(crate) struct Scratch {
    /// Never dropped in place, which keeps the cleanup code out of every user.
    lines: ManuallyDrop<Vec<CacheLine>>,
    start: Address,
}

impl Scratch {
    /// Larger scratch memory is not kept.
    const KEPT_BYTES: usize = 4 << 20;

    #[inline(never)]
    pub fn new(bytes: usize) -> Scratch {
        let mut lines = FREE_LIST.try_with(|free| free.borrow_mut().pop()).ok().flatten().unwrap_or_default();
        let count = bytes.div_ceil(size_of::<CacheLine>());
        if lines.len() < count {
            lines = vec![CacheLine([0.0; CacheLine::WORDS]); count];
        }
        Scratch { start: Address(lines.as_mut_ptr().cast()), lines: ManuallyDrop::new(lines) }
    }

    /// Scratch memory, and the starts of parts of it with these lengths in 32-bit words. Each starts a cache line.
    pub fn with_parts<const N: usize>(words: [usize; N]) -> (Scratch, [*mut f32; N]) {
        let mut starts = [std::ptr::null_mut(); N];
        let scratch = Scratch::split(&words, &mut starts);
        (scratch, starts)
    }

    #[inline(never)]
    fn split(words: &[usize], starts: &mut [*mut f32]) -> Scratch {
        let mut total = 0;
        for count in words {
            total += count.next_multiple_of(CacheLine::WORDS);
        }
        let scratch = Scratch::new(total * size_of::<f32>());
        let mut next = scratch.start.at::<f32>(0);
        for (start, count) in starts.iter_mut().zip(words) {
            *start = next;
            next = next.wrapping_add(count.next_multiple_of(CacheLine::WORDS));
        }
        scratch
    }

    pub fn start(&self) -> Address {
        self.start
    }
}

impl Drop for Scratch {
    #[inline(never)]
    fn drop(&mut self) {
        let lines = std::mem::take(&mut *self.lines);
        if size_of_val(&lines[..]) <= Scratch::KEPT_BYTES {
            // A thread that is ending has nowhere to keep it.
            let _ = FREE_LIST.try_with(|free| free.borrow_mut().push(lines));
        }
    }
}
