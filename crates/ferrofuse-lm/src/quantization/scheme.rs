//! Quantises a model as the user asks, and tells what that leaves as it is.

use ferrofuse::Format;
use ferrofuse_nn::{Module, Weight};

use crate::{Error, Result};

/// The layers that choose experts. They are tiny, and an error in them changes which weights run.
const ROUTERS: [&str; 4] = [".gate", ".shared_expert_gate", ".router", ".router.proj"];
pub(super) const GROUP_SIZES: [usize; 3] = [128, 64, 32];

/// An affine format for a whole model.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Scheme {
    pub bits: usize,
    pub group: usize,
}

impl Scheme {
    /// Whether a layer's weight is to be quantised. A router, and one whose rows are no whole groups, stay as they are.
    pub fn changes(self, layer: &str, weight: &Weight) -> bool {
        let done = weight.quantized().is_some_and(|packed| packed.format() == self.format());
        !done && has_whole_groups(weight, self.group) && !is_router(layer)
    }

    pub fn quantize(self, weight: &Weight) -> Weight {
        weight.dense().quantize(self.bits, self.group).into()
    }

    pub fn format(self) -> Format {
        Format::Affine { bits: self.bits, group: self.group }
    }

    /// Fails unless there is such a format.
    pub fn checked(self) -> Result<Scheme> {
        if !self.format().exists() {
            let known = "bits are 2, 3, 4, 5, 6 or 8, and groups 32, 64 or 128";
            return Err(Error::Invalid(format!("weights cannot be quantised to {}: {known}", self.format())));
        }
        Ok(self)
    }
}

/// The weights that quantising leaves as they are stored, because their rows are no whole number of groups.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Unquantized {
    /// Their share of all weights, above 0 and up to 1.
    pub share: f64,
    /// The largest of the group sizes that leave the least, and the share that it leaves, if that is less.
    pub better: Option<(usize, f64)>,
}

impl Unquantized {
    pub(crate) fn of(network: &impl Module, scheme: Scheme) -> Option<Unquantized> {
        let weights = network.find::<Weight>();
        let size = |(_, weight): &(String, &Weight)| weight.shape().iter().map(|&size| size as f64).product::<f64>();
        let share_left = |group: usize| {
            let left = weights.iter().filter(|(layer, weight)| !is_router(layer) && !has_whole_groups(weight, group));
            left.map(size).fold(0.0, |sum, size| sum + size) / weights.iter().map(size).sum::<f64>()
        };
        let share = share_left(scheme.group);
        let best = GROUP_SIZES.into_iter().map(|group| (group, share_left(group))).min_by(|a, b| a.1.total_cmp(&b.1));
        (share > 0.0).then_some(Unquantized { share, better: best.filter(|&(_, left)| left < share) })
    }
}

pub(crate) fn is_router(layer: &str) -> bool {
    ROUTERS.iter().any(|router| layer.ends_with(router))
}

fn has_whole_groups(weight: &Weight, group: usize) -> bool {
    weight.shape().last().is_some_and(|columns| columns.is_multiple_of(group))
}
