//! Runs passes through the model's layers, as compiled functions of a few rounded sizes.

use std::iter::{repeat, repeat_n};

use ferrofuse::{Array, Arrays, CompiledStateful, Device, Tree, async_eval, compile_stateful, eval, s, r#where};

use super::budget::Budget;
use super::work::Row;
use crate::session::{Layout, PAGE_SIZE};
use crate::{Batch, Cache, Model, Result};

/// The lane of a row that only pads a batch. Whatever is written there is dropped.
pub(super) const NO_LANE: i32 = i32::MAX;
/// Stands for the token that the device chose last in the row's lane.
const LATEST: i32 = -1;
const LEAST_TABLE_WIDTH: usize = 16;

type Forward = CompiledStateful<Box<dyn Fn(&mut Cache, &Pass) -> Array + Send + Sync>, Array>;

#[derive(Clone, Tree)]
struct Pass {
    /// `[batch, size]`, with each row's padding first.
    tokens: Array,
    /// `[batch, 3 + pages]`: each row's length, its count of real tokens, its lane and its page table.
    places: Array,
    /// `[batch]`, if the rotation depends on them.
    prompt_lengths: Option<Array>,
    /// `[lanes]`.
    latest: Array,
    /// Present if a pass of this shape may hold padding.
    padded: Option<()>,
}

pub(super) struct Runner {
    pub cache: Cache,
    /// Apart, so that prompts of many lengths do not push out the plans that every step needs.
    prefill: Forward,
    decode: Forward,
    layout: Layout,
    is_cpu: bool,
    rotates_by_length: bool,
    widest_table: usize,
}

impl Runner {
    pub fn new(model: &Model, budget: Budget) -> Result<Runner> {
        let cache = Cache::new(model, budget.cache_size(0));
        cache.arrays().into_iter().try_for_each(eval)?;
        Ok(Runner {
            cache,
            prefill: compiled(model),
            decode: compiled(model),
            layout: Layout::new(model, 1),
            is_cpu: model.device() == &Device::cpu(),
            rotates_by_length: model.rotates_by_length(),
            widest_table: budget.context.div_ceil(PAGE_SIZE),
        })
    }

    /// Makes sure that the cache has so many pages.
    pub fn reserve(&mut self, model: &Model, pages: usize) -> Result<()> {
        if pages > self.cache.size().pages {
            // The passes that were compiled for the smaller cache will not run again.
            (self.prefill, self.decode) = (compiled(model), compiled(model));
        }
        self.cache.grow(pages)
    }

    /// Starts a pass, and returns the hidden state of each row's last token. Rows of padding may follow those.
    pub fn pass(&mut self, rows: &[Row], latest: &Array) -> Result<Array> {
        let (batch, size) = (self.batch_size(rows.len()), self.layout.rounded(rows[0].tokens.len().max(1)));
        let width = self.table_width(rows.iter().map(|row| row.pages.len()).max().unwrap_or(0));
        let (mut tokens, mut places) = (Vec::new(), Vec::new());
        for row in rows {
            let count = row.tokens.len().max(1);
            let real = row.tokens.iter().map(|&token| token as i32).chain([LATEST]);
            tokens.extend(repeat_n(0, size - count).chain(real).take(size));
            let table = row.pages.iter().copied().chain(repeat(0)).take(width);
            places.extend([row.length, count, row.lane].into_iter().chain(table).map(|value| value as i32));
        }
        tokens.resize(batch * size, 0);
        for _ in rows.len()..batch {
            places.extend([1, 0, NO_LANE].into_iter().chain(repeat_n(0, width)));
        }
        let prompt_lengths = || {
            let lengths = rows.iter().map(|row| row.prompt_length as i32).chain(repeat(1));
            Array::from_slice(&lengths.take(batch).collect::<Vec<_>>(), &[batch])
        };
        let pass = Pass {
            tokens: Array::from_slice(&tokens, &[batch, size]),
            places: Array::from_slice(&places, &[batch, 3 + width]),
            prompt_lengths: self.rotates_by_length.then(prompt_lengths),
            latest: latest.clone(),
            padded: (size > 1 || self.batch_size(batch - 1) == batch).then_some(()),
        };
        let hidden = if size > 1 { &self.prefill } else { &self.decode }.call(&mut self.cache, &pass);
        async_eval(&hidden)?;
        Ok(hidden)
    }

    /// A row of padding costs the CPU its full price, and a GPU next to nothing.
    fn batch_size(&self, rows: usize) -> usize {
        match (self.is_cpu, rows) {
            (true, ..=8) | (false, ..=2) => rows,
            (true, _) => rows.next_multiple_of(rows.next_power_of_two() / 4),
            (false, ..=64) => rows.next_power_of_two(),
            (false, _) => rows.next_multiple_of(rows.next_power_of_two() / 4),
        }
    }

    /// Attention is laid out for the table's width, so that follows the longest row, in few steps.
    fn table_width(&self, pages: usize) -> usize {
        let mut width = LEAST_TABLE_WIDTH;
        while width < pages {
            width *= 4;
        }
        width.min(self.widest_table)
    }
}

fn compiled(model: &Model) -> Forward {
    let model = model.clone();
    compile_stateful(Box::new(move |cache: &mut Cache, pass: &Pass| forward(&model, cache, pass)))
}

fn forward(model: &Model, cache: &mut Cache, pass: &Pass) -> Array {
    let [lengths, counts, lanes] = [0, 1, 2].map(|column| pass.places.slice(s![.., column]));
    let tokens = r#where(&pass.tokens.equal(LATEST), pass.latest.take(&lanes, 0).expand_dims(1), &pass.tokens);
    let page_table = pass.places.slice(s![.., 3..]);
    let (counts, prompt_lengths) = (pass.padded.map(|()| counts), pass.prompt_lengths.clone());
    let batch = Batch { lengths, page_table, window_page_table: None, counts, slots: Some(lanes), prompt_lengths };
    model.decoder().forward_cached(&tokens, &batch, cache).slice(s![.., -1])
}
