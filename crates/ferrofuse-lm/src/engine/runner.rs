//! Runs passes through the model's layers as compiled functions, and owns the memory that they update.

use ferrofuse::{
    Array, Arrays, CompiledStateful, DType, Tree, async_eval, compile_stateful, concatenate, eval, s, shape,
};

use super::budget::{Budget, PAGE_SIZE};
use super::choose::{Choice, Chosen};
use super::follower::Followers;
use super::packing::{Packer, PassInput, Placed, Segment};
use super::policy::power_of_four;
use super::round::Verifier;
use super::steady::{Resident, Steady};
use super::work::Row;
use crate::Result;
use crate::cache::{Cache, CacheSize, Pass, Pool};
use crate::model::Model;

const LEAST_TABLE_WIDTH: usize = 16;

type Forward = CompiledStateful<Box<dyn Fn(&mut Memory, &PassInput) -> Hidden + Send + Sync>, Hidden>;

/// What every pass may update.
#[derive(Clone, Tree)]
pub(super) struct Memory {
    pub cache: Cache,
    /// `[lanes]`: the token that was chosen last in each, so that the next pass need not wait for the host.
    pub latest: Array,
}

/// The result of a pass.
#[derive(Clone, Tree)]
pub(super) struct Hidden {
    /// `[rows, width]`: after the last token of each row.
    pub last: Array,
    /// `[tokens, width]`: after each token of the prompts, if that was asked for.
    pub all: Option<Array>,
}

pub(super) struct Runner {
    model: Model,
    budget: Budget,
    packer: Packer,
    /// One tree, as the steady step updates both.
    state: (Memory, Option<Resident>),
    /// A cache of recurrent slots alone.
    snapshots: Cache,
    passes: Passes,
    pub followers: Option<Followers>,
}

/// Each kind is compiled apart, so that prompts of many lengths do not push out the plans that every step needs.
struct Passes {
    replies: Forward,
    prompts: Forward,
    both: Forward,
    steady: Steady,
    drafts: Verifier,
}

impl Memory {
    /// It takes memory when it is first evaluated or used.
    pub fn new(model: &Model, size: CacheSize) -> Memory {
        let latest = model.device().scope(|| Array::zeros(&[size.slots], DType::I32));
        Memory { cache: Cache::new(model, size), latest }
    }
}

impl Runner {
    pub fn new(model: &Model, budget: Budget) -> Result<Runner> {
        Runner::with_packer(model, budget, Packer::new(model, budget))
    }

    pub fn with_packer(model: &Model, budget: Budget, packer: Packer) -> Result<Runner> {
        let followers = Followers::open(model, budget, packer);
        let memory = Memory::new(model, budget.cache_size(0));
        let snapshots = Cache::new(model, CacheSize::new(0, PAGE_SIZE, budget.snapshots));
        (&memory, &snapshots).arrays().into_iter().try_for_each(eval)?;
        let passes = Passes::new(model);
        Ok(Runner { model: model.clone(), budget, packer, state: (memory, None), snapshots, passes, followers })
    }

    pub fn memory(&mut self) -> &mut Memory {
        &mut self.state.0
    }

    /// Makes sure that the cache has the pages below `end`.
    pub fn reserve(&mut self, end: usize) -> Result<()> {
        let (cache, size) = (&mut self.state.0.cache, self.budget.cache_size(end));
        if size.pages <= cache.size().pages {
            return Ok(());
        }
        self.followers.iter().for_each(|followers| followers.reserve(end));
        // The passes that were compiled for the smaller cache will not run again.
        self.passes = Passes::new(&self.model);
        cache.grow_pool(Pool::Window, size.window_pages)?;
        cache.grow_pool(Pool::Full, size.pages)
    }

    /// Starts to give a lane the recurrent state of a snapshot, or an empty one.
    pub fn resume(&mut self, lane: usize, snapshot: Option<usize>) -> Result<()> {
        let cache = &mut self.state.0.cache;
        let Some(snapshot) = snapshot else {
            cache.clear_slots(lane..lane + 1);
            return Ok(async_eval(cache)?);
        };
        cache.copy_slot(&mut self.snapshots, snapshot, lane)
    }

    pub fn snapshot(&mut self, lane: usize, snapshot: usize) -> Result<()> {
        self.snapshots.copy_slot(&mut self.state.0.cache, lane, snapshot)
    }

    /// Makes the next steady step upload its inputs, since a lane may have changed hands.
    pub fn interrupt(&mut self) {
        self.passes.steady.interrupt();
    }

    /// Starts the passes that read some rows.
    pub fn read(&mut self, replies: Vec<Row>, prompts: Vec<Row>) -> Result<Vec<(Hidden, Vec<Placed>)>> {
        self.interrupt();
        let width = self.table_width(replies.iter().chain(&prompts));
        let run = |(input, rows): (PassInput, Vec<Placed>)| {
            let forward = match (&input.replies, &input.prompts) {
                (Some(_), None) => &self.passes.replies,
                (None, _) => &self.passes.prompts,
                (Some(_), Some(_)) => &self.passes.both,
            };
            let hidden = forward.call(&mut self.state.0, &input);
            async_eval(&hidden)?;
            Ok((hidden, rows))
        };
        self.packer.pack(replies, prompts, width).into_iter().map(run).collect()
    }

    /// Starts a pass with the shape of a steady step.
    pub fn read_unpadded(&mut self, replies: &[Row]) -> Result<()> {
        let replies = Some(self.packer.replies_alone(replies, self.table_width(replies.iter())));
        let input = PassInput { replies, prompts: None, keeps_all: false };
        Ok(async_eval(&self.passes.replies.call(&mut self.state.0, &input))?)
    }

    /// Starts a steady step, which reads the replies and chooses their next tokens.
    pub fn read_and_choose(&mut self, replies: &[Row], choice: impl FnOnce() -> Result<Choice>) -> Result<Chosen> {
        if !self.passes.steady.continues(replies) {
            let segment = self.packer.replies_alone(replies, self.table_width(replies.iter()));
            Resident::upload(&mut self.state, segment, choice()?)?;
        }
        self.passes.steady.step(&mut self.state, replies)
    }

    pub fn pack_drafts(&self, rows: &[Row]) -> Segment {
        self.packer.drafts(rows, self.table_width(rows.iter()))
    }

    /// The passes over drafts, and the memory to run them on.
    pub fn verifier(&mut self) -> (&Verifier, &mut Memory) {
        self.interrupt();
        (&self.passes.drafts, &mut self.state.0)
    }

    /// Attention is laid out for the table's width, so that follows the longest row, in few steps.
    fn table_width<'a>(&self, rows: impl Iterator<Item = &'a Row>) -> usize {
        let pages = rows.map(|row| row.pages.len()).max().unwrap_or(0);
        let width = match self.budget.grows {
            // Growing compiles the passes again in any case.
            true => (self.state.0.cache.size().pages / self.budget.lanes).max(pages.next_power_of_two()),
            false => power_of_four(pages.max(LEAST_TABLE_WIDTH)),
        };
        width.min(self.budget.context.div_ceil(PAGE_SIZE))
    }
}

impl Passes {
    fn new(model: &Model) -> Passes {
        Passes {
            replies: compiled(model),
            prompts: compiled(model),
            both: compiled(model),
            steady: Steady::new(model),
            drafts: Verifier::new(model),
        }
    }
}

pub(super) fn compiled(model: &Model) -> Forward {
    let model = model.clone();
    compile_stateful(Box::new(move |memory: &mut Memory, input: &PassInput| forward(&model, memory, input)))
}

fn forward(model: &Model, memory: &mut Memory, PassInput { replies, prompts, keeps_all }: &PassInput) -> Hidden {
    let reply_tokens = replies.as_ref().map(|replies| replies.tokens_with(&memory.latest));
    let replies = reply_tokens.iter().zip(replies).map(|(tokens, replies)| (tokens, &replies.batch));
    let batches: Vec<_> = replies.chain(prompts.iter().map(|prompts| (&prompts.tokens, &prompts.batch))).collect();
    let mut pass = match batches[..] {
        [(tokens, batch)] if model.is_encoder() => Pass::padded(tokens, &batch.lengths),
        _ => Pass::cached(&batches, &mut memory.cache),
    };
    let flat = model.decoder().run(&pass.tokens(), &mut pass).flatten_axes(0, 1);

    let first_prompt = reply_tokens.as_ref().map_or(0, Array::size);
    let (of_replies, of_prompts) = (flat.slice(s![..first_prompt]), flat.slice(s![first_prompt..]));
    let Some(prompts) = prompts else { return Hidden { last: of_replies, all: None } };
    let ends = of_prompts.reshape(shape![prompts.tokens.dim(0), prompts.tokens.dim(1), -1]).slice(s![.., -1]);
    Hidden { last: concatenate(&[of_replies, ends], 0), all: keeps_all.then_some(of_prompts) }
}
