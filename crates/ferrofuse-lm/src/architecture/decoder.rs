//! A network of any architecture, as one type.

use std::borrow::Cow;
use std::collections::HashSet;
use std::convert::Infallible;
use std::hash::Hasher;
use std::sync::Arc;

use ferrofuse::fast::RopeOptions;
use ferrofuse::{Array, Arrays, DType, Device, ErrorKind, Tree, s};
use ferrofuse_nn::{Module, Weight};

use super::Architecture;
use super::rank_parameters::RankParameters;
use crate::blocks::{LearnedPositions, Renamed, Rope, Sharder};
use crate::cache::{Batch, Cache, Distribution, LayerState, Pass};

/// The network of a model, whatever its [`Architecture`]. Its parameters are named as in transformers.
pub struct Decoder {
    network: Box<dyn Network>,
    rotations: Arc<[RopeOptions]>,
    has_head: bool,
    /// On one of several ranks, its parameters. The network then holds stand-ins.
    local: Option<RankParameters>,
}

trait Network: Architecture {
    fn cloned(&self) -> Box<dyn Network>;
}

impl<A: Architecture + Clone> Network for A {
    fn cloned(&self) -> Box<dyn Network> {
        Box::new(self.clone())
    }
}

impl<A: Architecture + Clone> From<A> for Decoder {
    fn from(network: A) -> Decoder {
        // Arrays are lazy, so this computes nothing.
        let has_head = network.head(&Array::zeros(&[1, network.width()], DType::F32)).is_some();
        let rotations = network.find::<Rope>().into_iter().map(|(_, rope)| rope.0.clone()).collect();
        Decoder { rotations, has_head, network: Box::new(network), local: None }
    }
}

impl Decoder {
    /// The hidden states `[batch, tokens, width]` of whole sequences `[batch, tokens]`, with no cache.
    pub fn forward(&self, tokens: &Array) -> Array {
        self.run(tokens, &mut Pass::whole(tokens))
    }

    /// The hidden states of the next tokens of the sequences in `batch`, which it adds to the cache.
    pub fn forward_cached(&self, tokens: &Array, batch: &Batch, cache: &mut Cache) -> Array {
        let mut pass = Pass::cached(&[(tokens, batch)], cache);
        self.run(&pass.tokens(), &mut pass)
    }

    /// The hidden states of the tokens of any pass.
    pub fn run(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let Some(distribution) = self.distribution() else { return self.network.forward(tokens, pass) };
        let forward = |tokens: &Array, pass: &mut Pass| self.assembled().network.forward(tokens, pass);
        pass.distribute(distribution, tokens, forward).unwrap_or_else(Array::failed)
    }

    /// Hidden states after the final norm, which is what transformers calls `last_hidden_state`.
    pub fn last_hidden_state(&self, hidden: &Array) -> Array {
        self.assembled().network.final_norm(hidden)
    }

    /// From hidden states `[.., width]` to a score for each token of the vocabulary. It fails without a head.
    pub fn logits(&self, hidden: &Array) -> Array {
        let logits = self.assembled().network.head(&self.last_hidden_state(hidden)).filter(|_| self.has_head);
        let problem = "this model gives embeddings, and has no head to predict tokens with";
        logits.unwrap_or_else(|| Array::failed(ferrofuse::Error::new(ErrorKind::Value, problem)))
    }

    /// Whether it predicts tokens, which an encoder does not.
    pub fn has_lm_head(&self) -> bool {
        self.has_head
    }

    /// Guesses with the multi-token prediction head what follows `tokens`, `[batch, 1]`, which the layers have not read.
    ///
    /// It returns a state, which is `before` for the step after, and the logits. It fails without such a head.
    pub fn mtp_forward(
        &self,
        tokens: &Array,
        before: Option<&Array>,
        batch: &Batch,
        cache: &mut Cache,
    ) -> (Array, Array) {
        let mut pass = Pass::of_draft_head(tokens, batch, cache);
        let failed =
            || Array::failed(ferrofuse::Error::new(ErrorKind::Value, "no multi-token prediction head is loaded"));
        let state = self.network.draft(&pass.tokens(), before, &mut pass).unwrap_or_else(failed);
        let logits = self.network.head(&state).unwrap_or_else(failed);
        (state, logits)
    }

    /// The first `count` of the logits that [`Decoder::mtp_forward`] gave with a state, from only those rows of the head.
    pub(crate) fn first_logits(&self, state: &Array, logits: &Array, count: usize) -> Array {
        let cut = |rows: &Array| if rows.dim(0) == logits.dim(-1) { rows.slice(s![..count]) } else { rows.clone() };
        // A head whose rows share their scales cannot be cut like that.
        let first = self.map_arrays(cut).network.head(state).filter(|first| first.dim(-1) == count);
        first.unwrap_or_else(|| logits.slice(s![.., .., ..count]))
    }

    pub(crate) fn has_mtp_head(&self) -> bool {
        let tokens = Array::zeros(&[1, 1], DType::I32);
        self.network.draft(&tokens, None, &mut Pass::whole(&tokens)).is_some()
    }

    /// Keeps only the parameters of these names, on a device, and from now on runs this rank's part of each pass.
    pub(crate) fn keep_local(&mut self, names: &HashSet<String>, device: &Device, distribution: Distribution) {
        self.local = Some(RankParameters::take(self, names, device, distribution));
    }

    pub(crate) fn distribution(&self) -> Option<&Distribution> {
        self.local.as_ref().map(|local| &*local.distribution)
    }

    /// A decoder whose network holds the parameters.
    fn assembled(&self) -> Cow<'_, Decoder> {
        let Some(local) = &self.local else { return Cow::Borrowed(self) };
        let mut decoder = Decoder { local: None, ..self.clone() };
        local.fill(&mut decoder);
        Cow::Owned(decoder)
    }

    fn parameter_holder(&self) -> &dyn Module {
        match &self.local {
            Some(local) => local,
            None => &*self.network,
        }
    }

    fn parameter_holder_mut(&mut self) -> &mut dyn Module {
        match &mut self.local {
            Some(local) => local,
            None => &mut *self.network,
        }
    }

    /// Splits each block of one type, for [`Family::shard`].
    pub fn shard_each<B: Module>(&mut self, sharder: &mut Sharder, split: impl Fn(&mut B, &mut Sharder)) {
        let mut split = |block: &mut B| {
            split(block, sharder);
            Ok::<_, Infallible>(())
        };
        let Ok(()) = self.try_update(|_, block: &mut B| split(block));
        let Ok(()) = self.try_update(|_, block: &mut Renamed<B>| split(block));
    }

    /// The names of the parameters that make up a [`Weight`].
    pub(crate) fn weight_parts(&self) -> HashSet<String> {
        let weights = self.find::<Weight>();
        let parts =
            weights.iter().flat_map(|(layer, weight)| weight.parameters().into_iter().map(move |part| (layer, part)));
        parts.map(|(layer, (part, _))| format!("{layer}.{part}")).collect()
    }

    /// Marks a network whose checkpoint was saved without the head.
    pub(crate) fn disable_head(&mut self) {
        self.has_head = false;
    }

    /// The size of a hidden state.
    pub fn hidden_size(&self) -> usize {
        self.network.width()
    }

    /// The most tokens that a sequence can have at all.
    pub(crate) fn max_positions(&self) -> Option<usize> {
        self.find::<LearnedPositions>().into_iter().map(|(_, positions)| positions.count).min()
    }

    /// What each layer keeps of a sequence.
    pub(crate) fn states(&self) -> Vec<LayerState> {
        self.network.states()
    }

    /// Lengths of one class rotate their tokens alike.
    pub(crate) fn length_class(&self, length: usize) -> usize {
        self.rotations.iter().map(|rotation| rotation.length_class(length)).max().unwrap_or(0)
    }
}

impl Clone for Decoder {
    fn clone(&self) -> Decoder {
        Decoder {
            network: self.network.cloned(),
            rotations: self.rotations.clone(),
            has_head: self.has_head,
            local: self.local.clone(),
        }
    }
}

impl Arrays for Decoder {
    fn visit<'a>(&'a self, f: &mut dyn FnMut(&'a Array)) {
        self.parameter_holder().visit(f);
    }

    fn structure(&self, state: &mut dyn Hasher) {
        self.parameter_holder().structure(state);
    }
}

impl Tree for Decoder {
    fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Array)) {
        self.parameter_holder_mut().visit_mut(f);
    }
}

impl Module for Decoder {
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module)) {
        self.parameter_holder().children(f);
    }

    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module)) {
        self.parameter_holder_mut().children_mut(f);
    }
}
