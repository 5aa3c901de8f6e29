//! The parameters that one rank holds of a network that is spread over several.

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;

use ferrofuse::{Array, Device, Tree};
use ferrofuse_nn::{Module, Weight};

use super::Decoder;
use crate::cache::Distribution;

/// They go by their whole names, so reading, counting and placing weights see these and no others.
#[derive(Clone, Module)]
pub(super) struct RankParameters {
    #[module(flatten)]
    weights: BTreeMap<String, Weight>,
    #[module(flatten)]
    others: BTreeMap<String, Array>,
    #[module(skip)]
    pub distribution: Arc<Distribution>,
}

impl RankParameters {
    /// Takes the parameters with these names to a device, and leaves stand-ins for all in the decoder.
    pub fn take(
        decoder: &mut Decoder,
        names: &HashSet<String>,
        device: &Device,
        distribution: Distribution,
    ) -> RankParameters {
        let is_own = |(layer, _): &(String, &Weight)| names.contains(&format!("{layer}.weight"));
        let weights = decoder.find::<Weight>().into_iter().filter(is_own);
        let weights = weights.map(|(layer, weight)| (layer, weight.map_arrays(|part| part.to(device)))).collect();
        let of_weights = decoder.weight_parts();
        let others =
            decoder.parameters().into_iter().filter(|(name, _)| names.contains(name) && !of_weights.contains(name));
        let others = others.map(|(name, array)| (name, array.to(device))).collect();
        // A stand-in is never computed. If one ever were, no result could look right.
        let stand_in = |like: &Array| Array::full(like.shape(), f32::NAN).astype(like.dtype());
        device.scope(|| decoder.visit_mut(&mut |array| *array = stand_in(array)));
        RankParameters { weights, others, distribution: Arc::new(distribution) }
    }

    /// Puts the parameters back among the stand-ins.
    pub fn fill(&self, decoder: &mut Decoder) {
        replace(decoder, &self.weights);
        replace(decoder, &self.others);
    }
}

fn replace<T: Module + Clone>(decoder: &mut Decoder, own: &BTreeMap<String, T>) {
    let Ok(()) = decoder.try_update(|name, part: &mut T| {
        own.get(name).into_iter().for_each(|own| *part = own.clone());
        Ok::<_, Infallible>(())
    });
}
