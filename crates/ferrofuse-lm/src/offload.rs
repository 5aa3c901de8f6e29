//! Chooses the weights that stay in the host's memory when a GPU has no room for all.

use std::cmp::Reverse;
use std::collections::HashSet;

use ferrofuse::{Array, ErrorKind, Tree};
use ferrofuse_nn::{Embedding, Module, Weight};
use serde::{Deserialize, Serialize};

use crate::bytes::is_offloaded;
use crate::checkpoint::layer_index;
use crate::{Model, Result, bytes};

/// The bytes of a model's weights that are offloaded to host memory, by kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HostWeights {
    /// Embedding tables, of which a token reads one row.
    pub table_bytes: u64,
    /// Experts, of which a token reads only those that it is routed to.
    pub expert_bytes: u64,
    /// The layers' other matrices, which every pass reads whole.
    pub layer_bytes: u64,
}

impl HostWeights {
    /// The sum of the three kinds.
    pub fn total_bytes(&self) -> u64 {
        self.table_bytes + self.expert_bytes + self.layer_bytes
    }
}

/// The kinds of weights in the order in which they are offloaded: the less of one a token reads, the sooner.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Table,
    Experts,
    Layer,
}

impl Kind {
    /// Outside the layers, only embedding tables are ever offloaded.
    fn of(name: &str, weight: &Weight) -> Kind {
        match (layer_index(name), weight.shape().len()) {
            (None, _) => Kind::Table,
            (_, 3) => Kind::Experts,
            _ => Kind::Layer,
        }
    }
}

impl Model {
    /// The weights that are offloaded because the GPU had no room for them.
    pub fn host_weights(&self) -> HostWeights {
        let mut host = HostWeights::default();
        for (name, weight) in self.decoder().find::<Weight>().into_iter().filter(|(_, weight)| is_offloaded(*weight)) {
            let sum = match Kind::of(&name, weight) {
                Kind::Table => &mut host.table_bytes,
                Kind::Experts => &mut host.expert_bytes,
                Kind::Layer => &mut host.layer_bytes,
            };
            *sum += bytes::total(weight);
        }
        host
    }

    /// Offloads at least `wanted` more bytes of weights that have not been read, as long as all offloaded weights
    /// together stay within `host_room`.
    pub(crate) fn offload(&mut self, mut wanted: u64, host_room: u64) -> Result<()> {
        let mut room = host_room.saturating_sub(self.host_weights().total_bytes());
        let mut chosen = HashSet::new();
        for (name, bytes) in self.candidates()? {
            if wanted > 0 && bytes <= room {
                wanted = wanted.saturating_sub(bytes);
                room -= bytes;
                chosen.insert(name);
            }
        }
        self.decoder_mut().try_update(|name, weight: &mut Weight| {
            if chosen.contains(name) {
                *weight = (*weight).map_arrays(Array::offload);
            }
            Ok(weight.check()?)
        })
    }

    /// The names and bytes of the weights that can still be offloaded, in the order in which they should be.
    ///
    /// One projection is offloaded from all layers before the next is. Its copies then share one staging buffer, and
    /// each is fetched while the rest of its layer is computed.
    fn candidates(&self) -> Result<Vec<(String, u64)>> {
        let mut tables = HashSet::new();
        for (name, _) in self.decoder().find::<Embedding>() {
            if !self.serves_as_head(&name)? {
                tables.insert(name);
            }
        }
        let mut weights = self.decoder().find::<Weight>();
        weights
            .retain(|(name, weight)| !is_offloaded(*weight) && (layer_index(name).is_some() || tables.contains(name)));
        weights.sort_by_cached_key(|(name, weight)| {
            (Kind::of(name, weight), Reverse(bytes::total(*weight)), name.replace(char::is_numeric, ""))
        });
        Ok(weights.into_iter().map(|(name, weight)| (name, bytes::total(weight))).collect())
    }

    /// Whether a table is tied to the LM head. Offloading it would free nothing, since each pass would fetch it whole.
    ///
    /// The test is whether the logits can still be traced with an error in the weight's place.
    fn serves_as_head(&self, name: &str) -> Result<bool> {
        let mut without = self.decoder().clone();
        without.try_update(|own, weight: &mut Weight| {
            if own == name {
                *weight = Array::failed(ferrofuse::Error::new(ErrorKind::Value, "it is left out")).into();
            }
            Ok::<_, crate::Error>(())
        })?;
        let hidden = self.device().scope(|| Array::zeros(&[1, without.hidden_size()], self.dtype()));
        Ok(without.has_lm_head() && without.logits(&hidden).check().is_err())
    }
}
