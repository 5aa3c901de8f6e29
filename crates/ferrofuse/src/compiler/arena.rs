//! Packs temporary values into few allocations, so that those whose lifetimes do not overlap share bytes.

use std::collections::BTreeSet;

use ferrofuse_ir::Binding;

use crate::Result;
use crate::error::bail;
use crate::ordering::argsort;

/// Memory that is in use from one step through another.
#[derive(Clone, Copy)]
pub(crate) struct Lifetime {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// Allocations, and a location in them for each of some lifetimes.
pub(crate) struct Arenas {
    /// The bytes of each allocation.
    pub sizes: Vec<usize>,
    pub locations: Vec<Location>,
}

/// A byte of an arena.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Location {
    pub arena: usize,
    pub offset: usize,
}

impl Location {
    pub fn plus(self, bytes: usize) -> Location {
        Location { offset: self.offset + bytes, ..self }
    }
}

impl Arenas {
    /// Best-fit packing: gives each lifetime, in the order of their first steps, the smallest gap that holds it.
    pub fn pack(lifetimes: &[Lifetime], max_allocation: usize) -> Result<Arenas> {
        // Events `2 * index` and `2 * index + 1` start and end a lifetime. Within a step, starts come before ends.
        let mut times = Vec::with_capacity(2 * lifetimes.len());
        for lifetime in lifetimes {
            times.push(2 * lifetime.first as u64);
            times.push((lifetime.last as u64).saturating_mul(2) | 1);
        }
        let mut allocator = Allocator::default();
        let mut locations = vec![Location::default(); lifetimes.len()];
        for event in argsort(&times) {
            let (index, is_start) = (event / 2, event % 2 == 0);
            let bytes = lifetimes[index].bytes.next_multiple_of(Binding::ALIGNMENT);
            if bytes == 0 {
                continue;
            }
            if is_start {
                locations[index] = allocator.allocate(bytes, max_allocation);
            } else {
                allocator.free(locations[index], bytes);
            }
        }
        if allocator.sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size)).is_none() {
            bail!(Size, "the temporary arrays of this computation are too large to address");
        }
        Ok(Arenas { sizes: allocator.sizes, locations })
    }

    /// The bytes of all allocations.
    pub fn total(&self) -> usize {
        self.sizes.iter().sum()
    }
}

/// Arenas that grow on demand, and their free list in two orders.
#[derive(Default)]
struct Allocator {
    sizes: Vec<usize>,
    /// `[arena, offset, bytes]` of each gap.
    gaps_by_location: BTreeSet<[usize; 3]>,
    /// `[bytes, arena, offset]` of each gap.
    gaps_by_size: BTreeSet<[usize; 3]>,
}

impl Allocator {
    fn allocate(&mut self, bytes: usize, max_allocation: usize) -> Location {
        if let Some(&[size, arena, offset]) = self.gaps_by_size.range([bytes, 0, 0]..).next() {
            let start = Location { arena, offset };
            self.remove_gap(start);
            self.add_gap(start.plus(bytes), size - bytes);
            return start;
        }
        if let Some(&size) = self.sizes.last() {
            let end = Location { arena: self.sizes.len() - 1, offset: size };
            let start = self.gap_before(end).unwrap_or(end);
            if let Some(grown) = start.offset.checked_add(bytes).filter(|&grown| grown <= max_allocation) {
                self.remove_gap(start);
                self.sizes[start.arena] = grown;
                return start;
            }
        }
        self.sizes.push(bytes);
        Location { arena: self.sizes.len() - 1, offset: 0 }
    }

    /// Frees a range, and coalesces it with the gaps on both sides.
    fn free(&mut self, location: Location, bytes: usize) {
        let start = self.gap_before(location).unwrap_or(location);
        let coalesced = self.remove_gap(start) + bytes + self.remove_gap(location.plus(bytes));
        self.add_gap(start, coalesced);
    }

    /// The start of the gap that ends at `end`.
    fn gap_before(&self, end: Location) -> Option<Location> {
        let &[arena, offset, bytes] = self.gaps_by_location.range(..[end.arena, end.offset, 0]).next_back()?;
        let start = Location { arena, offset };
        (start.plus(bytes) == end).then_some(start)
    }

    fn add_gap(&mut self, Location { arena, offset }: Location, bytes: usize) {
        if bytes > 0 {
            self.gaps_by_location.insert([arena, offset, bytes]);
            self.gaps_by_size.insert([bytes, arena, offset]);
        }
    }

    /// Returns the size of the gap, which is 0 if none starts there.
    fn remove_gap(&mut self, start: Location) -> usize {
        match self.gaps_by_location.range([start.arena, start.offset, 0]..).next() {
            Some(&[arena, offset, bytes]) if start == (Location { arena, offset }) => {
                self.gaps_by_location.remove(&[arena, offset, bytes]);
                self.gaps_by_size.remove(&[bytes, arena, offset]);
                bytes
            }
            _ => 0,
        }
    }
}
