//! The steady decode step: layers, head and draw in one compiled function, whose inputs stay on the device.
//!
//! It advances its own lengths and takes its own last tokens. So the host uploads nothing until a sequence needs
//! another page or the batch changes, and on CUDA a token is one graph launch.

use ferrofuse::{Arrays, CompiledStateful, Tree, async_eval, compile_stateful, s};

use super::choose::{Choice, Chosen};
use super::packing::Segment;
use super::runner::Memory;
use super::work::Row;
use crate::Result;
use crate::cache::Batch;
use crate::model::Model;

type State = (Memory, Option<Resident>);
type Step = Box<dyn Fn(&mut State, &()) -> Chosen + Send + Sync>;

/// The inputs of the next step, but for the token that it adds to each length.
#[derive(Clone, Tree)]
pub(super) struct Resident {
    pub batch: Batch,
    pub choice: Choice,
}

pub(super) struct Steady {
    pub step: CompiledStateful<Step, Chosen>,
    /// The rows of the last pass, if it was a steady step.
    rows: Vec<Row>,
}

impl Steady {
    pub fn new(model: &Model) -> Steady {
        let model = model.clone();
        let step: Step = Box::new(move |(memory, resident), ()| {
            resident.as_mut().expect("a step's inputs are uploaded first").step(&model, memory)
        });
        Steady { step: compile_stateful(step), rows: Vec::new() }
    }

    /// Whether the device already holds the inputs for these rows.
    pub fn continues(&self, rows: &[Row]) -> bool {
        rows.len() == self.rows.len() && rows.iter().zip(&self.rows).all(|(row, before)| row.follows(before))
    }

    pub fn interrupt(&mut self) {
        self.rows.clear();
    }

    pub fn step(&mut self, state: &mut State, rows: &[Row]) -> Result<Chosen> {
        let chosen = self.step.call(state, &());
        async_eval(&chosen)?;
        self.rows = rows.to_vec();
        Ok(chosen)
    }
}

impl Resident {
    /// Starts to write the inputs over the last ones: a compiled step replays only while its state stays where it is.
    pub fn upload(state: &mut State, segment: Segment, choice: Choice) -> Result<()> {
        let tokens = segment.tokens_with(&state.0.latest).squeeze(1);
        async_eval(&tokens)?;
        let (batch, latest) = (segment.batch, &mut state.0.latest);
        *latest = match &batch.slots {
            Some(lanes) => latest.put(0, &[lanes], &tokens),
            None => latest.slice_update(s![..], tokens),
        };
        let mut new = Resident { batch: Batch { lengths: &batch.lengths - 1, ..batch }, choice };
        if let Some(old) = state.1.take() {
            let mut old = old.arrays().into_iter();
            new.visit_mut(&mut |new| {
                if let Some(old) = old.next().filter(|old| (old.shape(), old.dtype()) == (new.shape(), new.dtype())) {
                    *new = old.slice_update(s![..], &*new);
                }
            });
        }
        Ok(async_eval(&(&state.0.latest, &*state.1.insert(new)))?)
    }

    fn step(&mut self, model: &Model, Memory { cache, latest }: &mut Memory) -> Chosen {
        self.batch.lengths = &self.batch.lengths + 1;
        let tokens = self.batch.per_row(latest).expand_dims(1);
        let hidden = model.decoder().forward_cached(&tokens, &self.batch, cache);
        self.choice.sampler.observe(&tokens);
        let chosen = self.choice.make(&model.decoder().logits(&hidden.squeeze(1)), &self.batch.lengths);
        self.batch.set_per_row(latest, chosen.tokens.squeeze(1));
        chosen
    }
}
