//! Plans the launch of [`Attention`]: picks one of four kernels, and builds the arguments that they share.

mod flash;
mod split;
#[cfg(test)]
mod tests;

use ferrofuse_ir::{Attention, DType, Param, Result};

use super::sequence::{self, view};
use crate::plan::{Arg, Place, Plan, Target};

/// Up to this many queries for a key head, reading the cache takes longer than multiplying it.
const MOST_DECODE_ROWS: usize = 64;

/// The keys in one step of a tensor-core product, which the tuned kernels need to lie in one page.
const RUN: usize = 16;

/// An attention and the sizes that its plan goes by.
struct Problem<'a> {
    op: &'a Attention,
    target: &'a Target,
    dtype: DType,
    mask_dtype: Option<DType>,
    batch: usize,
    heads: usize,
    kv_heads: usize,
    queries: usize,
    key_size: usize,
    value_size: usize,
}

pub fn plan(op: &Attention, params: &[Param], target: &Target) -> Result<Plan> {
    let problem = Problem::new(op, params, target)?;
    let tuned =
        sequence::suits_tensor_cores([&op.q, &op.k, &op.v], 2, problem.dtype, target) && problem.run(RUN) == RUN;
    let plan = match tuned {
        true if problem.rows_per_key_head() <= MOST_DECODE_ROWS => Some(split::decode(&problem)),
        true => flash::plan(&problem),
        false => None,
    };
    Ok(plan.unwrap_or_else(|| split::general(&problem)))
}

impl<'a> Problem<'a> {
    fn new(op: &'a Attention, params: &[Param], target: &'a Target) -> Result<Problem<'a>> {
        let ([batch, heads, queries, key_size], [pages, kv_heads, _, value_size]) = (op.q.dims(), op.v.dims());
        let counts = [("queries", batch * heads * queries), ("keys", op.capacity()), ("pages", pages)];
        sequence::check_counts("attention", &counts)?;
        let (dtype, mask_dtype) = (params[op.q.param].dtype, op.mask.as_ref().map(|mask| params[mask.param].dtype));
        Ok(Problem { op, target, dtype, mask_dtype, batch, heads, kv_heads, queries, key_size, value_size })
    }

    fn rows_per_key_head(&self) -> usize {
        self.queries * self.heads / self.kv_heads
    }

    fn scale(&self) -> f32 {
        self.op.scale.to_f64() as f32
    }

    fn page_size(&self) -> usize {
        self.op.k.layout.shape[2]
    }

    fn pages_each(&self) -> usize {
        self.op.capacity() / self.page_size()
    }

    /// The page size, if it is a cache's setting. Any other may follow a length, and stays out of the source.
    fn fixed_page_size(&self) -> Option<usize> {
        let size = self.page_size();
        (self.op.page_table.is_some() && size.is_power_of_two() && (RUN..=256).contains(&size)).then_some(size)
    }

    /// The largest power of two, up to `wanted`, such that no aligned run of so many keys crosses into another page.
    fn run(&self, wanted: usize) -> usize {
        match self.pages_each() == 1 && self.fixed_page_size().is_none() {
            true => wanted,
            false => wanted.min(1 << self.page_size().trailing_zeros()),
        }
    }

    /// The text of a kernel that is made of `problem.cu` and these files.
    fn source(&self, constants: &[(&str, usize)], files: &[&str]) -> String {
        let op = self.op;
        let common = [
            ("HEADS", self.heads),
            ("KV_HEADS", self.kv_heads),
            ("KEY_SIZE", self.key_size),
            ("VALUE_SIZE", self.value_size),
            ("PAGES", op.page_table.is_some().into()),
            ("PAGE_SIZE", self.fixed_page_size().unwrap_or(0)),
            ("LENGTHS", op.lengths.is_some().into()),
            ("CAUSAL", op.causal.into()),
            ("WINDOW", op.window.is_some().into()),
            ("MASK_IS_BOOL", (self.mask_dtype == Some(DType::Bool)).into()),
            ("MASK_IS_ADDED", (self.mask_dtype == Some(self.dtype)).into()),
        ];
        sequence::source(self.dtype, &[&common, constants].concat(), &[&[include_str!("problem.cu")], files].concat())
    }

    /// The `Problem` of `problem.cu`.
    fn argument(&self) -> Arg {
        let op = self.op;
        let window = op.window.unwrap_or(0).min(op.capacity());
        let pages = op.k.layout.shape[0];
        let sizes = [self.batch, self.queries, pages, self.pages_each(), self.page_size(), op.capacity(), window];
        let mut fields: Vec<_> =
            [&op.q, &op.k, &op.v].into_iter().flat_map(|x| view::<3>(Some(x), self.dtype)).collect();
        fields.extend(view::<4>(op.mask.as_ref(), self.mask_dtype.unwrap_or(self.dtype)));
        fields.extend(view::<2>(op.page_table.as_ref(), DType::I32));
        fields.extend(view::<1>(op.lengths.as_ref(), DType::I32));
        fields.push(Place::Param(op.out, 0).into());
        fields.extend(sizes.map(Arg::int));
        fields.push(Arg::float(self.scale()));
        Arg::Struct(fields)
    }
}
