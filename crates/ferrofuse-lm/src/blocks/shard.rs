//! Which heads and channels of a module each rank keeps under tensor parallelism.

use std::ops::Range;

use ferrofuse::distributed::Group;
use ferrofuse::{Array, s};
use ferrofuse_nn::Linear;

use crate::{Error, Result};

/// Matmuls are fastest where a row is a multiple of this, or else of as large a power of two as possible.
const PREFERRED_ALIGNMENT: usize = 128;
/// A coarser alignment is used only if each rank still gets this many units of it, so that shards stay about equal.
const MIN_UNITS_PER_RANK: usize = 8;

/// Assigns heads and channels to this rank, for modules' `shard` methods and for
/// [`Family::shard`](crate::Family::shard).
///
/// Shards may differ by a head or a few channels. A module that is not sharded is replicated on every rank.
pub struct Sharder {
    group: Group,
    /// How many MLPs have been sharded. It rotates the larger shards among the ranks.
    mlps: usize,
    /// The most ranks that all modules so far can be sharded over, and what sets that limit.
    limit: Option<(usize, String)>,
}

/// One rank's part of some heads or channels.
#[derive(Clone)]
pub struct Shard {
    range: Range<usize>,
    total: usize,
    group: Group,
}

impl Sharder {
    pub(crate) fn new(group: &Group) -> Sharder {
        Sharder { group: group.clone(), mlps: 0, limit: None }
    }

    /// Fails if a module could not be sharded, or if none was.
    pub(crate) fn finish(self) -> Result<()> {
        let (ranks, remedy) = (self.group.size(), "--parallel pipeline");
        let problem = match self.limit {
            None => format!("the layers of this model cannot be split by tensor; use {remedy}"),
            Some((1, why)) if ranks > 1 => {
                format!("this model cannot be split by tensor, as it has {why}; use {remedy}")
            }
            Some((most, why)) if ranks > most => format!(
                "this model cannot be split among {ranks} ranks, as it has {why}; use at most {most} ranks, or {remedy}"
            ),
            Some(_) => return Ok(()),
        };
        Err(Error::Unsupported(problem))
    }

    /// This rank's intermediate channels of an MLP, given its down projection.
    pub fn channels(&mut self, down_proj: &Linear) -> Shard {
        let (total, min_alignment) = (down_proj.shape().last().copied().unwrap_or(0), down_proj.input_alignment());
        if !self.allows(total / min_alignment, || format!("an MLP of {total} channels{}", in_blocks(min_alignment))) {
            return self.shard(0..total, total);
        }
        let (mut alignment, mut coarser) = (min_alignment, 2 * min_alignment);
        while coarser <= PREFERRED_ALIGNMENT {
            if total.is_multiple_of(coarser) && total / coarser >= MIN_UNITS_PER_RANK * self.group.size() {
                alignment = coarser;
            }
            coarser *= 2;
        }
        self.mlps += 1;
        let own = even_part(total / alignment, (self.group.rank() + self.mlps) % self.group.size(), self.group.size());
        self.shard(own.start * alignment..own.end * alignment, total)
    }

    /// This rank's query heads, and the KV heads that they use. With fewer KV heads than ranks, those are replicated.
    ///
    /// `alignment` is the [`Linear::input_alignment`] of the output projection.
    pub fn heads(&mut self, heads: usize, kv_heads: usize, head_dim: usize, alignment: usize) -> (Shard, Shard) {
        let (rank, ranks, group_size) = (self.group.rank(), self.group.size(), heads / kv_heads);
        let is_aligned = |count: &usize| (count * head_dim).is_multiple_of(alignment);
        // The fewest query heads that fill whole quantisation blocks: part of one GQA group, or else several whole
        // groups.
        let within = (1..=group_size).filter(|&count| group_size.is_multiple_of(count));
        let across = (2..=kv_heads).filter(|&count| kv_heads.is_multiple_of(count)).map(|count| count * group_size);
        let unit = within.chain(across).find(is_aligned).unwrap_or(heads);
        let own = if !self.allows(heads / unit, || format!("{heads} heads{}", in_blocks(unit))) {
            0..heads
        } else if ranks <= kv_heads {
            let unit = unit.max(group_size);
            let own = even_part(heads / unit, rank, ranks);
            own.start * unit..own.end * unit
        } else {
            let replicas = (0..kv_heads).map(|kv_head| even_part(ranks, kv_head, kv_heads));
            let (kv_head, replicas) =
                replicas.enumerate().find(|(_, replicas)| replicas.contains(&rank)).unwrap_or_default();
            let own = even_part(group_size / unit, rank - replicas.start, replicas.len());
            kv_head * group_size + own.start * unit..kv_head * group_size + own.end * unit
        };
        (self.shard(own.clone(), heads), self.shard(own.start / group_size..own.end.div_ceil(group_size), kv_heads))
    }

    /// Records that a module can be sharded over at most `most` ranks, and returns whether that is enough.
    fn allows(&mut self, most: usize, what: impl FnOnce() -> String) -> bool {
        if self.limit.as_ref().is_none_or(|(limit, _)| most < *limit) {
            self.limit = Some((most, what()));
        }
        self.group.size() <= most
    }

    fn shard(&self, range: Range<usize>, total: usize) -> Shard {
        Shard { range, total, group: self.group.clone() }
    }
}

impl Shard {
    /// How many heads or channels it has.
    pub fn count(&self) -> usize {
        self.range.len()
    }

    /// Its range in a row that starts at `first` and has `size` values for each head or channel.
    pub fn range(&self, first: usize, size: usize) -> Range<usize> {
        first + self.range.start * size..first + self.range.end * size
    }

    /// Whether this is rank 0, which alone adds a bias that the all-reduce would otherwise repeat.
    pub fn is_first(&self) -> bool {
        self.group.rank() == 0
    }

    /// Makes a layer column-parallel: of its outputs for all heads or channels, it keeps these.
    pub fn keep_outputs(&self, layer: &mut Linear) {
        let outputs = layer.shape().iter().rev().nth(1).copied().unwrap_or(0);
        layer.keep_outputs([self.range(0, outputs / self.total)]);
    }

    /// Makes a layer row-parallel: it keeps these inputs, and its outputs are summed over the ranks.
    pub fn keep_inputs(&self, layer: &mut Linear) {
        let inputs = layer.shape().last().copied().unwrap_or(0);
        layer.keep_inputs(self.range(0, inputs / self.total), &self.group);
    }

    /// Keeps these rows of an array whose first axis runs over all heads or channels.
    pub fn keep_rows(&self, array: &mut Array) {
        *array = array.slice(s![self.range(0, array.dim(0) / self.total)]).copy();
    }
}

/// One of `parts` nearly equal parts of `0..total`. The later ones are the larger, since rank 0 also has the LM head.
fn even_part(total: usize, part: usize, parts: usize) -> Range<usize> {
    total * part / parts..total * (part + 1) / parts
}

fn in_blocks(size: usize) -> String {
    if size == 1 { String::new() } else { format!(" that are quantised {size} at a time") }
}
