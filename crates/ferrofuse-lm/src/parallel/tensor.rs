//! Tensor parallelism: every rank runs every layer, on its shard of the heads and channels.

use ferrofuse::distributed::{Group, Placement};
use ferrofuse::{Array, Arrays};

use crate::blocks::{Attention, Experts, GatedDeltaNet, LatentAttention, Mlp, Sharder};
use crate::{Family, Model, Result};

/// Slices all blocks to this rank's shards, and returns the place of each stage.
pub(super) fn split(model: &mut Model, family: &Family, group: &Group, layers: usize) -> Result<Vec<Placement>> {
    let (decoder, mut shard) = (model.decoder_mut(), Sharder::new(group));
    decoder.shard_each(&mut shard, Attention::shard);
    decoder.shard_each(&mut shard, LatentAttention::shard);
    decoder.shard_each(&mut shard, GatedDeltaNet::shard);
    decoder.shard_each(&mut shard, Mlp::shard);
    decoder.shard_each(&mut shard, Experts::shard);
    (family.shard)(decoder, &mut shard);
    shard.finish()?;
    decoder.arrays().into_iter().try_for_each(Array::check)?;
    Ok(super::after_rank_0(std::iter::repeat_n(Placement::Everywhere, layers)))
}
