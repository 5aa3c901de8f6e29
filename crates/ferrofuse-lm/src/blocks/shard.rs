//! Which heads and channels of a block one rank keeps under tensor parallelism.

use std::ops::Range;

use ferrofuse::distributed::Group;
use ferrofuse::{Array, s};
use ferrofuse_nn::Linear;

use crate::{Error, Result};

/// Products are fastest where a row is a multiple of this, or else of as large a power of two as can be.
const PREFERRED_GRANULE: usize = 128;
/// A coarser granule is taken only if each rank still gets so many of them, so that their shares stay even.
const LEAST_GRANULES: usize = 8;

/// Deals out the heads and channels of blocks, for their `split` methods and for [`Family::shard`](crate::Family).
///
/// Shares may differ by a head or a few channels. A block that is not split is whole on every rank.
pub struct Sharder {
    group: Group,
    /// How many blocks' channels were dealt. The larger shares go round by this.
    turn: usize,
    /// The most ranks that all blocks so far can be split among, and what sets that limit.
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
        Sharder { group: group.clone(), turn: 0, limit: None }
    }

    /// Fails if a block could not be split, or none was.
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

    /// A share of the channels that go into the last layer of an MLP.
    pub fn channels(&mut self, last: &Linear) -> Shard {
        let (total, least) = (last.shape().last().copied().unwrap_or(0), last.input_alignment());
        if !self.allows(total / least, || format!("an MLP of {total} channels{}", in_blocks(least))) {
            return self.share(0..total, total);
        }
        let suits = |&size: &usize| total.is_multiple_of(size) && total / size >= LEAST_GRANULES * self.group.size();
        let coarser = std::iter::successors(Some(2 * least), |size| Some(2 * size));
        let granule = coarser.take_while(|&size| size <= PREFERRED_GRANULE).filter(suits).last().unwrap_or(least);
        self.turn += 1;
        let own = even_part(total / granule, (self.group.rank() + self.turn) % self.group.size(), self.group.size());
        self.share(own.start * granule..own.end * granule, total)
    }

    /// A share of the query heads, and the KV heads that those use. With fewer of these than ranks, several keep each.
    ///
    /// The heads' outputs, of `head_size` each, go into a layer with this [`Linear::input_alignment`].
    pub fn heads(&mut self, heads: usize, kv_heads: usize, head_size: usize, granule: usize) -> (Shard, Shard) {
        let (rank, ranks, sharing) = (self.group.rank(), self.group.size(), heads / kv_heads);
        let fills_granules = |count: &usize| (count * head_size).is_multiple_of(granule);
        // The fewest heads that stay together: some of those of one KV head, or else all those of several.
        let within = (1..=sharing).filter(|&count| sharing.is_multiple_of(count));
        let across = (2..=kv_heads).filter(|&count| kv_heads.is_multiple_of(count)).map(|count| count * sharing);
        let unit = within.chain(across).find(fills_granules).unwrap_or(heads);
        let own = if !self.allows(heads / unit, || format!("{heads} heads{}", in_blocks(unit))) {
            0..heads
        } else if ranks <= kv_heads {
            let unit = unit.max(sharing);
            let own = even_part(heads / unit, rank, ranks);
            own.start * unit..own.end * unit
        } else {
            let keepers = (0..kv_heads).map(|kv_head| even_part(ranks, kv_head, kv_heads));
            let (kv_head, keepers) =
                keepers.enumerate().find(|(_, keepers)| keepers.contains(&rank)).unwrap_or_default();
            let own = even_part(sharing / unit, rank - keepers.start, keepers.len());
            kv_head * sharing + own.start * unit..kv_head * sharing + own.end * unit
        };
        (self.share(own.clone(), heads), self.share(own.start / sharing..own.end.div_ceil(sharing), kv_heads))
    }

    /// Notes that something divides among at most so many ranks, and says whether that is enough.
    fn allows(&mut self, most: usize, what: impl FnOnce() -> String) -> bool {
        if self.limit.as_ref().is_none_or(|(limit, _)| most < *limit) {
            self.limit = Some((most, what()));
        }
        self.group.size() <= most
    }

    fn share(&self, range: Range<usize>, total: usize) -> Shard {
        Shard { range, total, group: self.group.clone() }
    }
}

impl Shard {
    /// How many heads or channels it has.
    pub fn count(&self) -> usize {
        self.range.len()
    }

    /// Its places in a row that starts at `first` and has `size` values for each head or channel.
    pub fn places(&self, first: usize, size: usize) -> Range<usize> {
        first + self.range.start * size..first + self.range.end * size
    }

    /// Whether it is rank 0's, which alone adds what must be added once.
    pub fn is_first(&self) -> bool {
        self.group.rank() == 0
    }

    /// Cuts a layer that makes all the heads or channels down to these.
    pub fn keep_outputs(&self, layer: &mut Linear) {
        let outputs = layer.shape().iter().rev().nth(1).copied().unwrap_or(0);
        layer.keep_outputs([self.places(0, outputs / self.total)]);
    }

    /// Cuts a layer that takes all of them down to these. Its outputs are then summed over the ranks.
    pub fn keep_inputs(&self, layer: &mut Linear) {
        let inputs = layer.shape().last().copied().unwrap_or(0);
        layer.keep_inputs(self.places(0, inputs / self.total), &self.group);
    }

    /// Cuts an array whose first axis runs over all of them.
    pub fn keep_rows(&self, array: &mut Array) {
        *array = array.slice(s![self.places(0, array.dim(0) / self.total)]).copy();
    }
}

/// One of so many parts of `0..total`. The later ones are the larger, since rank 0 has the head as well.
fn even_part(total: usize, part: usize, parts: usize) -> Range<usize> {
    total * part / parts..total * (part + 1) / parts
}

fn in_blocks(size: usize) -> String {
    if size == 1 { String::new() } else { format!(" that are quantised {size} at a time") }
}
