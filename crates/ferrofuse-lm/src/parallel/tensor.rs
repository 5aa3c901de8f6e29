//! Tensor parallelism: every rank runs every layer, on its share of the heads and channels.

use std::convert::Infallible;

use ferrofuse::distributed::{Group, Placement};
use ferrofuse::{Array, Arrays};
use ferrofuse_nn::Module;

use crate::blocks::{Attention, DeltaNet, Experts, LatentAttention, Mlp, Renamed, Shard};
use crate::{Decoder, Family, Model, Result};

/// Cuts all blocks down to this rank's shares, and gives the place of each stage of a model with so many `layers`.
pub(super) fn split(model: &mut Model, family: &Family, group: &Group, layers: usize) -> Result<Vec<Placement>> {
    let (decoder, mut shard) = (model.decoder_mut(), Shard::new(group));
    decoder.split_each(&mut shard, Attention::split);
    decoder.split_each(&mut shard, LatentAttention::split);
    decoder.split_each(&mut shard, DeltaNet::split);
    decoder.split_each(&mut shard, Mlp::split);
    decoder.split_each(&mut shard, Experts::split);
    (family.split)(decoder, &mut shard);
    shard.finish()?;
    decoder.arrays().into_iter().try_for_each(Array::check)?;
    Ok(super::after_rank_0(std::iter::repeat_n(Placement::Everywhere, layers)))
}

impl Decoder {
    /// Splits each block of one type, for [`Family::split`].
    pub fn split_each<B: Module>(&mut self, shard: &mut Shard, split: impl Fn(&mut B, &mut Shard)) {
        let mut split = |block: &mut B| {
            split(block, shard);
            Ok::<_, Infallible>(())
        };
        let Ok(()) = self.try_update(|_, block: &mut B| split(block));
        let Ok(()) = self.try_update(|_, block: &mut Renamed<B>| split(block));
    }
}
