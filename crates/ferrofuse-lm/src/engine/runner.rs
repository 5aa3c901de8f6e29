//! The model runner: runs forward passes as compiled functions, and owns the device memory that they update.

use ferrofuse::{Array, Arrays, CompiledStateful, DType, Tree, async_eval, compile_stateful, eval, s};

use super::budget::{Budget, PAGE_SIZE};
use super::follower::Followers;
use super::packing::{PackedRow, Packer, PassInput, SegmentInput};
use super::policy::Policy;
use super::policy::power_of_four;
use super::round::Verifier;
use super::sample::{BatchSampling, Sampled};
use super::steady::{Resident, Steady};
use super::work::Row;
use crate::Result;
use crate::cache::{Cache, CacheSize, Pass, Pool};
use crate::model::Model;

const MIN_TABLE_WIDTH: usize = 16;

type Forward = CompiledStateful<Box<dyn Fn(&mut DeviceState, &PassInput) -> Hidden + Send + Sync>, Hidden>;

/// The state that every pass may update in place.
#[derive(Clone, Tree)]
pub(super) struct DeviceState {
    pub cache: Cache,
    /// `[max_sequences]`: the token that was last sampled in each slot, so that the next pass need not wait for the
    /// host.
    pub last_tokens: Array,
}

/// The result of a pass.
#[derive(Clone, Tree)]
pub(super) struct Hidden {
    /// `[rows, hidden_size]`: the hidden state of each row's last token.
    pub last: Array,
    /// `[tokens, hidden_size]`: that of every prefill token, if it was asked for.
    pub all: Option<Array>,
}

pub(super) struct Runner {
    model: Model,
    budget: Budget,
    packer: Packer,
    /// One tree, as the steady step updates both.
    state: (DeviceState, Option<Resident>),
    /// A cache without pages, whose slots hold the snapshots of recurrent state.
    snapshots: Cache,
    passes: Passes,
    pub followers: Option<Followers>,
}

/// Each kind of pass has its own cache of plans, so that prompts of many lengths do not evict those that every step
/// needs.
struct Passes {
    decodes: Forward,
    prefills: Forward,
    mixed: Forward,
    steady: Steady,
    drafts: Verifier,
}

impl DeviceState {
    /// It is allocated when it is first evaluated or used.
    pub fn new(model: &Model, size: CacheSize) -> DeviceState {
        let last_tokens = model.device().scope(|| Array::zeros(&[size.slots], DType::I32));
        DeviceState { cache: Cache::new(model, size), last_tokens }
    }
}

impl Runner {
    pub fn new(model: &Model, budget: Budget) -> Result<Runner> {
        Runner::with_packer(model, budget, Packer::new(model, budget))
    }

    pub fn with_packer(model: &Model, budget: Budget, packer: Packer) -> Result<Runner> {
        let followers = Followers::open(model, budget, packer);
        let memory = DeviceState::new(model, budget.cache_size(0));
        let snapshots = Cache::new(model, CacheSize::new(0, PAGE_SIZE, budget.snapshots));
        (&memory, &snapshots).arrays().into_iter().try_for_each(eval)?;
        let passes = Passes::new(model);
        Ok(Runner { model: model.clone(), budget, packer, state: (memory, None), snapshots, passes, followers })
    }

    pub fn memory(&mut self) -> &mut DeviceState {
        &mut self.state.0
    }

    /// Grows the cache to at least `end` pages.
    pub fn reserve(&mut self, end: usize) -> Result<()> {
        let (cache, size) = (&mut self.state.0.cache, self.budget.cache_size(end));
        if size.pages <= cache.size().pages {
            return Ok(());
        }
        if let Some(followers) = &self.followers {
            followers.reserve(end);
        }
        // The passes that were compiled for the smaller cache will not run again.
        self.passes = Passes::new(&self.model);
        cache.grow_pool(Pool::Window, size.window_pages)?;
        cache.grow_pool(Pool::Full, size.pages)
    }

    /// Queues the reset of a slot's recurrent state, to a snapshot or to zeros.
    pub fn resume(&mut self, slot: usize, snapshot: Option<usize>) -> Result<()> {
        let cache = &mut self.state.0.cache;
        let Some(snapshot) = snapshot else {
            cache.clear_slots(slot..slot + 1);
            return Ok(async_eval(cache)?);
        };
        cache.copy_slot(&mut self.snapshots, snapshot, slot)
    }

    pub fn snapshot(&mut self, slot: usize, snapshot: usize) -> Result<()> {
        self.snapshots.copy_slot(&mut self.state.0.cache, slot, snapshot)
    }

    /// Makes the next steady step upload its inputs again, since a slot may now belong to another sequence.
    pub fn interrupt(&mut self) {
        self.passes.steady.interrupt();
    }

    /// Queues the forward passes over some rows.
    pub fn forward(&mut self, decodes: Vec<Row>, prefills: Vec<Row>) -> Result<Vec<(Hidden, Vec<PackedRow>)>> {
        self.interrupt();
        let width = self.table_width(decodes.iter().chain(&prefills));
        let run = |(input, rows): (PassInput, Vec<PackedRow>)| {
            let forward = match (&input.decodes, &input.prefills) {
                (Some(_), None) => &self.passes.decodes,
                (None, _) => &self.passes.prefills,
                (Some(_), Some(_)) => &self.passes.mixed,
            };
            let hidden = forward.call(&mut self.state.0, &input);
            async_eval(&hidden)?;
            Ok((hidden, rows))
        };
        self.packer.pack(decodes, prefills, width).into_iter().map(run).collect()
    }

    /// Queues a decode pass with the shape of a steady step, for the ranks that do not sample.
    pub fn decode_unpadded(&mut self, decodes: &[Row]) -> Result<()> {
        let decodes = Some(self.packer.unpadded_decodes(decodes, self.table_width(decodes.iter())));
        let input = PassInput { decodes, prefills: None, keeps_all: false };
        Ok(async_eval(&self.passes.decodes.call(&mut self.state.0, &input))?)
    }

    /// Queues a steady step, which decodes and samples.
    pub fn decode_and_sample(
        &mut self,
        decodes: &[Row],
        sampling: impl FnOnce() -> Result<BatchSampling>,
    ) -> Result<Sampled> {
        if !self.passes.steady.continues(decodes) {
            let segment = self.packer.unpadded_decodes(decodes, self.table_width(decodes.iter()));
            Resident::upload(&mut self.state, segment, sampling()?)?;
        }
        self.passes.steady.step(&mut self.state, decodes)
    }

    pub fn pack_drafts(&self, rows: &[Row]) -> SegmentInput {
        self.packer.drafts(rows, self.table_width(rows.iter()))
    }

    /// The compiled rounds of speculation, and the state to run them on.
    pub fn verifier(&mut self) -> (&Verifier, &mut DeviceState) {
        self.interrupt();
        (&self.passes.drafts, &mut self.state.0)
    }

    /// The width of the page tables. Attention is planned for that width, so it follows the longest row, in coarse
    /// buckets.
    fn table_width<'a>(&self, rows: impl Iterator<Item = &'a Row>) -> usize {
        let pages = rows.map(|row| row.pages.len()).max().unwrap_or(0);
        let width = match self.budget.grows {
            // Growing compiles the passes again in any case.
            true => (self.state.0.cache.size().pages / self.budget.max_sequences).max(pages.next_power_of_two()),
            false => power_of_four(pages.max(MIN_TABLE_WIDTH)),
        };
        width.min(self.budget.context.div_ceil(PAGE_SIZE))
    }
}

impl Passes {
    fn new(model: &Model) -> Passes {
        Passes {
            decodes: compiled(model),
            prefills: compiled(model),
            mixed: compiled(model),
            steady: Steady::new(model),
            drafts: Verifier::new(model),
        }
    }
}

pub(super) fn compiled(model: &Model) -> Forward {
    let model = model.clone();
    compile_stateful(Box::new(move |memory: &mut DeviceState, input: &PassInput| forward(&model, memory, input)))
}

fn forward(model: &Model, memory: &mut DeviceState, PassInput { decodes, prefills, keeps_all }: &PassInput) -> Hidden {
    let decode_tokens = decodes.as_ref().map(|decodes| decodes.tokens_with(&memory.last_tokens));
    let decodes = decode_tokens.iter().zip(decodes).map(|(tokens, decodes)| (tokens, &decodes.batch));
    let batches: Vec<_> = decodes.chain(prefills.iter().map(|prefills| (&prefills.tokens, &prefills.batch))).collect();
    let mut pass = match batches[..] {
        [(tokens, batch)] if model.is_encoder() => Pass::padded(tokens, &batch.lengths),
        _ => Pass::cached(&batches, &mut memory.cache),
    };
    let run = |pass: &mut Pass| model.decoder().run(&pass.tokens(), pass).flatten_axes(0, 1);
    let Some(prefills) = prefills else { return Hidden { last: run(&mut pass), all: None } };

    let first_prefill = decode_tokens.as_ref().map_or(0, Array::size);
    let (rows, length) = (prefills.tokens.dim(0), prefills.tokens.dim(1));
    // The flat index of each row's last token. Those of padding rows are out of range.
    let ends = |count: usize| {
        let row = model.device().scope(|| Array::arange(count));
        &row + (&row + 1 - first_prefill).maximum(0) * (length - 1)
    };
    let outputs = Policy::of(model.device()).output_rows(first_prefill + rows);
    if !keeps_all && outputs < first_prefill + rows * length {
        pass.read_only_at(&ends(outputs));
    }
    let flat = run(&mut pass);
    Hidden { last: flat.take(&ends(first_prefill + rows), 0), all: keeps_all.then(|| flat.slice(s![first_prefill..])) }
}
