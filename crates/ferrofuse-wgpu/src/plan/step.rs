//! One shader of a plan, with its arguments, its bindings and its grid.

use crate::shader::link;
use crate::target::{THREADS, Target};

/// A shader that fits the target, and what it runs on.
pub(crate) struct Step {
    /// The shader without the library functions that it calls. Pipelines are cached by it.
    pub code: String,
    /// The kernel's own arguments.
    pub words: Vec<u32>,
    pub buffer_ranges: Vec<BufferRange>,
    pub grid: Grid,
}

/// The bytes that one binding covers.
#[derive(Clone, Copy)]
pub(crate) struct BufferRange {
    pub place: Place,
    pub offset: usize,
    pub bytes: usize,
}

/// The memory of a launch that a buffer range lies in.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Param(usize),
    Workspace,
    /// The grids of packed formats.
    Grids,
}

/// The workgroups of a step, which are independent of each other.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub groups: usize,
    pub threads: usize,
    /// An estimate of one thread's work, in multiply-adds.
    pub work: usize,
    /// A bound on one thread's loop iterations.
    pub trips: usize,
}

/// The groups of a grid that one dispatch runs.
#[derive(Clone, Copy)]
pub(crate) struct Slice {
    first: u32,
    pub groups: u32,
    pub work: u64,
}

impl Grid {
    /// Full workgroups that give each of `items` a team of threads, each of which makes `trips` trips to memory.
    pub fn of_teams(items: usize, team: usize, trips: usize) -> Grid {
        Grid { groups: items.div_ceil(THREADS / team), threads: THREADS, work: 32 * trips.max(1), trips }
    }
}

impl Step {
    /// The words that every shader takes before its own: its first group, and a zero.
    const COMMON_WORDS: usize = 2;

    /// The whole module.
    pub fn wgsl(&self) -> String {
        link(&self.code)
    }

    /// Cuts the grid into dispatches of no more groups than the target takes, and too short to trip a watchdog.
    pub fn slices(&self, target: &Target) -> impl Iterator<Item = Slice> + use<> {
        let Grid { groups, threads, work, .. } = self.grid;
        let group_work = (threads * work).max(1) as u64;
        let most = (target.work / group_work).clamp(1, target.groups as u64) as usize;
        let each = groups.div_ceil(groups.div_ceil(most));
        (0..groups).step_by(each).map(move |first| {
            let groups = each.min(groups - first) as u32;
            Slice { first: first as u32, groups, work: u64::from(groups) * group_work }
        })
    }

    /// The contents of `args` for one dispatch.
    pub fn arguments(&self, slice: &Slice) -> Vec<u32> {
        let common: [u32; Self::COMMON_WORDS] = [slice.first, 0];
        [&common[..], &self.words].concat()
    }

    /// The size of the binding of `args`.
    pub fn argument_bytes(&self) -> usize {
        ((Self::COMMON_WORDS + self.words.len()) * size_of::<u32>()).next_multiple_of(16)
    }
}
