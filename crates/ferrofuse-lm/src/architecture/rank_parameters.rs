//! The parameters that one rank holds of a network that runs on several.

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;

use ferrofuse::{Array, Device, Tree};
use ferrofuse_nn::{Module, Weight};

use super::Decoder;
use crate::cache::Distribution;

/// They keep their full names, so code that loads, counts or offloads weights sees these and no others.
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
    /// Moves the parameters with these names to a device, and leaves placeholders for all parameters in the decoder.
    pub fn take(
        decoder: &mut Decoder,
        names: &HashSet<String>,
        device: &Device,
        distribution: Distribution,
    ) -> RankParameters {
        let (mut weights, mut others) = (BTreeMap::new(), BTreeMap::new());
        for (layer, weight) in decoder.find::<Weight>() {
            if names.contains(&format!("{layer}.weight")) {
                weights.insert(layer, weight.map_arrays(|part| part.to(device)));
            }
        }
        let weight_parts = decoder.weight_parts();
        for (name, array) in decoder.parameters() {
            if names.contains(&name) && !weight_parts.contains(&name) {
                others.insert(name, array.to(device));
            }
        }
        // A placeholder is never evaluated. If one ever were, its NaN would show in every result.
        let placeholder = |like: &Array| Array::full(like.shape(), f32::NAN).astype(like.dtype());
        device.scope(|| decoder.visit_mut(&mut |array| *array = placeholder(array)));
        RankParameters { weights, others, distribution: Arc::new(distribution) }
    }

    /// Puts the parameters back in place of their placeholders.
    pub fn fill(&self, decoder: &mut Decoder) {
        replace(decoder, &self.weights);
        replace(decoder, &self.others);
    }
}

fn replace<T: Module + Clone>(decoder: &mut Decoder, own: &BTreeMap<String, T>) {
    let Ok(()) = decoder.try_update(|name, part: &mut T| {
        if let Some(own) = own.get(name) {
            *part = own.clone();
        }
        Ok::<_, Infallible>(())
    });
}
