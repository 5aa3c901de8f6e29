//! Packs temporary values into few allocations, so that those that are not alive together share bytes.

use std::collections::{BTreeMap, BTreeSet};

use ferrofuse_ir::Binding;

use crate::Result;
use crate::error::bail;

/// Memory that is in use from one step through another.
#[derive(Clone, Copy)]
pub(crate) struct Lifetime {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// Allocations, and a place in them for each of some lifetimes.
#[derive(Default)]
pub(crate) struct Arenas {
    /// The bytes of each allocation.
    pub sizes: Vec<usize>,
    /// For each lifetime, its allocation and its offset there.
    pub places: Vec<Place>,
    gaps: BTreeMap<Place, usize>,
    gaps_by_size: BTreeSet<(usize, Place)>,
}

type Place = (usize, usize);

impl Arenas {
    /// Gives each lifetime, in the order of their beginnings, the smallest gap that holds it.
    pub fn pack(lifetimes: &[Lifetime], max_allocation: usize) -> Result<Arenas> {
        let mut arenas = Arenas { places: vec![(0, 0); lifetimes.len()], ..Arenas::default() };
        let mut events: Vec<(usize, bool, usize)> = Vec::with_capacity(2 * lifetimes.len());
        for (index, lifetime) in lifetimes.iter().enumerate().filter(|(_, lifetime)| lifetime.bytes > 0) {
            events.extend([(lifetime.first, false, index), (lifetime.last, true, index)]);
        }
        events.sort_unstable();
        for (_, ends, index) in events {
            let bytes = lifetimes[index].bytes.next_multiple_of(Binding::ALIGNMENT);
            if ends {
                arenas.release(arenas.places[index], bytes);
            } else {
                arenas.places[index] = arenas.claim(bytes, max_allocation);
            }
        }
        if arenas.sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size)).is_none() {
            bail!(Size, "the temporary arrays of this computation are too large to address");
        }
        Ok(arenas)
    }

    /// The bytes of all allocations.
    pub fn total(&self) -> usize {
        self.sizes.iter().sum()
    }

    fn claim(&mut self, bytes: usize, max_allocation: usize) -> Place {
        if let Some(&(size, place)) = self.gaps_by_size.range((bytes, (0, 0))..).next() {
            self.remove_gap(place);
            self.add_gap((place.0, place.1 + bytes), size - bytes);
            return place;
        }
        if let Some(&end) = self.sizes.last() {
            let end = (self.sizes.len() - 1, end);
            let place = self.gap_before(end).unwrap_or(end);
            if let Some(grown) = place.1.checked_add(bytes).filter(|&grown| grown <= max_allocation) {
                self.remove_gap(place);
                self.sizes[place.0] = grown;
                return place;
            }
        }
        self.sizes.push(bytes);
        (self.sizes.len() - 1, 0)
    }

    fn release(&mut self, place: Place, bytes: usize) {
        let start = self.gap_before(place).unwrap_or(place);
        let joined = self.remove_gap(start) + bytes + self.remove_gap((place.0, place.1 + bytes));
        self.add_gap(start, joined);
    }

    /// The start of the gap that ends at `place`.
    fn gap_before(&self, place: Place) -> Option<Place> {
        let (&start, size) = self.gaps.range(..place).next_back()?;
        ((start.0, start.1 + size) == place).then_some(start)
    }

    fn add_gap(&mut self, place: Place, bytes: usize) {
        if bytes > 0 {
            self.gaps.insert(place, bytes);
            self.gaps_by_size.insert((bytes, place));
        }
    }

    /// Returns the size of the gap, which is 0 if none starts there.
    fn remove_gap(&mut self, place: Place) -> usize {
        let bytes = self.gaps.remove(&place).unwrap_or(0);
        self.gaps_by_size.remove(&(bytes, place));
        bytes
    }
}
