//! A network of any architecture behind one type.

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
    ropes: Arc<[RopeOptions]>,
    has_head: bool,
    /// On one of several ranks, the parameters that this rank holds. The network then holds placeholders.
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
        Decoder::new(Box::new(network))
    }
}

impl Decoder {
    fn new(network: Box<dyn Network>) -> Decoder {
        // Arrays are lazy, so this computes nothing.
        let has_head = network.lm_head(&Array::zeros(&[1, network.hidden_size()], DType::F32)).is_some();
        let mut decoder = Decoder { network, ropes: Arc::default(), has_head, local: None };
        decoder.ropes = decoder.find::<Rope>().into_iter().map(|(_, rope)| rope.0.clone()).collect();
        decoder
    }

    /// The hidden states `[batch, tokens, hidden_size]` of whole sequences `[batch, tokens]`, with no cache.
    pub fn forward(&self, tokens: &Array) -> Array {
        self.run(tokens, &mut Pass::whole(tokens))
    }

    /// The hidden states of the next tokens of the sequences in `batch`, which it adds to the cache.
    pub fn forward_cached(&self, tokens: &Array, batch: &Batch, cache: &mut Cache) -> Array {
        let mut pass = Pass::cached(&[(tokens, batch)], cache);
        self.run(&pass.tokens(), &mut pass)
    }

    /// The hidden states of the tokens of any [`Pass`].
    pub fn run(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let Some(distribution) = self.distribution() else { return self.network.forward(tokens, pass) };
        let forward = |tokens: &Array, pass: &mut Pass| self.assembled().network.forward(tokens, pass);
        pass.distribute(distribution, tokens, forward).unwrap_or_else(Array::failed)
    }

    /// Hidden states after the final norm, which is what transformers calls `last_hidden_state`.
    pub fn last_hidden_state(&self, hidden: &Array) -> Array {
        self.assembled().network.final_norm(hidden)
    }

    /// From hidden states `[.., hidden_size]` to logits, through the final norm and the LM head. It fails without an LM
    /// head.
    pub fn logits(&self, hidden: &Array) -> Array {
        let logits = self.assembled().network.lm_head(&self.last_hidden_state(hidden)).filter(|_| self.has_head);
        let problem = "this model gives embeddings, and has no head to predict tokens with";
        logits.unwrap_or_else(|| Array::failed(ferrofuse::Error::new(ErrorKind::Value, problem)))
    }

    /// Whether it has an LM head, which an encoder does not.
    pub fn has_lm_head(&self) -> bool {
        self.has_head
    }

    /// One step of the multi-token prediction (MTP) head, which drafts the token after `tokens`, `[batch, 1]`. The main
    /// layers have not seen those yet.
    ///
    /// It returns the head's hidden state, which is `previous` for the next step, and the logits. It fails without an
    /// MTP head.
    pub fn mtp_forward(
        &self,
        tokens: &Array,
        previous: Option<&Array>,
        batch: &Batch,
        cache: &mut Cache,
    ) -> (Array, Array) {
        let mut pass = Pass::of_draft_head(tokens, batch, cache);
        let failed =
            || Array::failed(ferrofuse::Error::new(ErrorKind::Value, "no multi-token prediction head is loaded"));
        let state = self.network.mtp_forward(&pass.tokens(), previous, &mut pass).unwrap_or_else(failed);
        let logits = self.network.lm_head(&state).unwrap_or_else(failed);
        (state, logits)
    }

    /// The first `count` of the logits that [`Decoder::mtp_forward`] gave with a state, computed from only those rows
    /// of the LM head.
    pub(crate) fn first_logits(&self, state: &Array, logits: &Array, count: usize) -> Array {
        let cut = |rows: &Array| if rows.dim(0) == logits.dim(-1) { rows.slice(s![..count]) } else { rows.clone() };
        // An LM head whose rows share their scales cannot be sliced.
        let first = self.map_arrays(cut).network.lm_head(state).filter(|first| first.dim(-1) == count);
        first.unwrap_or_else(|| logits.slice(s![.., .., ..count]))
    }

    pub(crate) fn has_mtp_head(&self) -> bool {
        let tokens = Array::zeros(&[1, 1], DType::I32);
        self.network.mtp_forward(&tokens, None, &mut Pass::whole(&tokens)).is_some()
    }

    /// Keeps only the parameters of these names, on a device, and from now on runs this rank's part of each pass.
    pub(crate) fn keep_local(&mut self, names: &HashSet<String>, device: &Device, distribution: Distribution) {
        self.local = Some(RankParameters::take(self, names, device, distribution));
    }

    pub(crate) fn distribution(&self) -> Option<&Distribution> {
        self.local.as_ref().map(|local| &*local.distribution)
    }

    /// A decoder whose network holds this rank's parameters in place of their placeholders.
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

    /// Shards every module of type `B`, also where it is [`Renamed`]. It is for
    /// [`Family::shard`](crate::Family::shard).
    pub fn shard_each<B: Module>(&mut self, sharder: &mut Sharder, shard: impl Fn(&mut B, &mut Sharder)) {
        let mut shard_one = |block: &mut B| {
            shard(block, sharder);
            Ok::<_, Infallible>(())
        };
        let Ok(()) = self.try_update(|_, block: &mut B| shard_one(block));
        let Ok(()) = self.try_update(|_, block: &mut Renamed<B>| shard_one(block));
    }

    /// The names of the parameters that make up a [`Weight`].
    pub(crate) fn weight_parts(&self) -> HashSet<String> {
        let mut names = HashSet::new();
        for (layer, weight) in self.find::<Weight>() {
            for (part, _) in weight.parameters() {
                names.insert(format!("{layer}.{part}"));
            }
        }
        names
    }

    /// Marks a network whose checkpoint was saved without the LM head.
    pub(crate) fn disable_head(&mut self) {
        self.has_head = false;
    }

    /// The size of a hidden state.
    pub fn hidden_size(&self) -> usize {
        self.network.hidden_size()
    }

    /// The size of the table of learned positions, if there is one. No sequence can be longer.
    pub(crate) fn max_positions(&self) -> Option<usize> {
        self.find::<LearnedPositions>().into_iter().map(|(_, positions)| positions.max_positions).min()
    }

    /// What each layer caches of a sequence.
    pub(crate) fn states(&self) -> Vec<LayerState> {
        self.network.states()
    }

    /// Sequences whose lengths have the same class get the same RoPE frequencies, and so can share cached keys.
    pub(crate) fn length_class(&self, length: usize) -> usize {
        self.ropes.iter().map(|rope| rope.length_class(length)).max().unwrap_or(0)
    }
}

impl Clone for Decoder {
    fn clone(&self) -> Decoder {
        Decoder {
            network: self.network.cloned(),
            ropes: self.ropes.clone(),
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
