//! A pass whose layers run on several ranks, each of which keeps the state of its own.

use std::collections::BTreeSet;

use ferrofuse::distributed::{Group, Placement, Stages};
use ferrofuse::{Array, Arrays, ErrorKind, Tree};

use super::{Cache, CacheSize, Layer, Pass};

/// Where each part of a pass runs. Stage 0 is all that comes before the first layer, and stage `1 + i` starts with
/// layer `i`, in the numbering of [`Pass::layer`].
pub(crate) struct Distribution {
    pub group: Group,
    /// The place of each stage.
    pub places: Vec<Placement>,
    /// For each layer, the places that keep its state: its own, and those of the layers that share its KV cache.
    pub keepers: Vec<Vec<Placement>>,
}

/// The stages that read each of some arrays, and each layer's state.
pub(crate) struct Readers {
    pub of_arrays: Vec<BTreeSet<usize>>,
    pub of_states: Vec<BTreeSet<usize>>,
}

impl Distribution {
    /// Whether any of these places includes this rank.
    pub fn is_here(&self, mut places: impl Iterator<Item = Placement>) -> bool {
        places.any(|place| [Placement::Everywhere, Placement::Rank(self.group.rank())].contains(&place))
    }
}

impl Cache {
    /// The cache that `whole` makes, with only this rank's layers. The others are lazy placeholders, which only give a
    /// pass their shapes.
    pub(crate) fn on_this_rank(
        distribution: Option<&Distribution>,
        size: CacheSize,
        whole: impl Fn(CacheSize) -> Cache,
    ) -> Cache {
        let mut cache = whole(size);
        let Some(distribution) = distribution else { return cache };
        let placeholders = whole(CacheSize { pages: 1, window_pages: 1, ..size }).layers;
        for (index, (placeholder, keepers)) in placeholders.into_iter().zip(&distribution.keepers).enumerate() {
            if !distribution.is_here(keepers.iter().copied()) {
                cache.layers[index] = Layer::default();
                cache.remote_layers.push((index, placeholder));
            }
        }
        cache
    }
}

impl Pass<'_> {
    /// This rank's part of `forward`. Only rank 0 needs the real tokens, and only it is sure to get the real result.
    pub(crate) fn distribute(
        &mut self,
        distribution: &Distribution,
        tokens: &Array,
        forward: impl FnOnce(&Array, &mut Pass) -> Array,
    ) -> ferrofuse::Result<Array> {
        if !self.is_cached_or_padded() {
            let problem = "a model on several ranks runs only in an engine, whose passes the other ranks follow";
            return Err(ferrofuse::Error::new(ErrorKind::Value, problem));
        }
        if let Some(cache) = self.cache() {
            for (index, placeholder) in &cache.remote_layers {
                cache.layers[*index] = placeholder.clone();
            }
        }
        let (stages, hidden) = self.in_stages(tokens, forward);
        let layers = self.cache().map_or(Vec::new(), |cache| cache.layers.clone());
        let mut wanted = vec![(&hidden, vec![Placement::Rank(0)])];
        for (layer, keepers) in layers.iter().zip(&distribution.keepers) {
            wanted.extend(layer.arrays().into_iter().map(|array| (array, keepers.clone())));
        }
        let own = stages.distribute(&distribution.places, &wanted, &distribution.group);
        if let Some(cache) = self.cache() {
            let mut states = own.iter().flatten().skip(1);
            cache.layers.visit_mut(&mut |array| {
                if let Some(updated) = states.next() {
                    *array = updated.clone();
                }
            });
            for (index, _) in &cache.remote_layers {
                cache.layers[*index] = Layer::default();
            }
        }
        Ok(own?.swap_remove(0))
    }

    /// Traces `forward`, without computing anything, to find the stages that read each of `arrays` and each layer's
    /// state.
    pub(crate) fn readers(
        &mut self,
        arrays: &[&Array],
        forward: impl FnOnce(&Array, &mut Pass) -> Array,
    ) -> ferrofuse::Result<Readers> {
        let before = self.cache().map_or(Vec::new(), |cache| cache.layers.clone());
        let (stages, hidden) = self.in_stages(&self.tokens(), forward);
        let after = self.cache().map_or(Vec::new(), |cache| cache.layers.clone());
        let mut wanted = vec![(&hidden, vec![0])];
        for (stage, layer) in (1..).zip(&after) {
            wanted.extend(layer.arrays().into_iter().map(|array| (array, vec![stage])));
        }
        let mut of_arrays = stages.readers(&wanted, &[arrays, &before.arrays()].concat())?;
        let mut of_parts = of_arrays.split_off(arrays.len()).into_iter();
        let of_states = before.iter().map(|layer| of_parts.by_ref().take(layer.arrays().len()).flatten().collect());
        Ok(Readers { of_arrays, of_states: of_states.collect() })
    }

    fn in_stages(&mut self, tokens: &Array, forward: impl FnOnce(&Array, &mut Pass) -> Array) -> (Stages, Array) {
        let tokens = self.stages.insert(Stages::begin()).input(tokens);
        let before = std::mem::replace(&mut self.tokens, tokens.clone());
        let hidden = forward(&tokens, self);
        self.tokens = before;
        (self.stages.take().expect("they were begun above"), hidden)
    }
}
