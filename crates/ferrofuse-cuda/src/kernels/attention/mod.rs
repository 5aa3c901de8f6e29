//! Plans the launch of [`Attention`]: picks one of five kernels, and builds the arguments that they share.

mod flash;
mod score;
mod split;
#[cfg(test)]
mod tests;

use ferrofuse_ir::{Attention, DType, Param, Result};

use super::sequence::{self, view};
use crate::plan::{Arg, LaunchPlan, Place, Target};

/// Up to this many queries for a KV head, counting its whole GQA group, attention is bound by reading the KV cache.
const MAX_DECODE_ROWS: usize = 64;

/// The largest key or value of which a warp can hold whole rows.
const WARP_HEAD_SIZE: usize = 256;

/// Device code for the kernels that use tensor cores. It comes after `fragments.cu`.
const CACHE: &str = include_str!("cache.cu");

/// The keys in one step of a tensor-core product, which the tuned kernels need to lie in one page.
const RUN: usize = 16;

/// An attention and its sizes.
struct Problem<'a> {
    op: &'a Attention,
    target: &'a Target,
    dtype: DType,
    mask_dtype: Option<DType>,
    sink_dtype: DType,
    /// The source of the score body.
    score_source: String,
    /// Its arguments.
    score_args: Arg,
    batch: usize,
    heads: usize,
    kv_heads: usize,
    queries: usize,
    key_size: usize,
    value_size: usize,
}

pub fn plan(op: &Attention, params: &[Param], target: &Target) -> Result<LaunchPlan> {
    let problem = Problem::new(op, params, target)?;
    let tuned = sequence::suits_tensor_cores([&op.q, &op.k, &op.v], 2, problem.dtype, target)
        && problem.keys_in_one_page(RUN) == RUN;
    let plan = match tuned {
        true if problem.is_wide() => split::wide(&problem),
        true if problem.rows_per_kv_head() <= MAX_DECODE_ROWS => Some(split::decode(&problem)),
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
        let sink_dtype = op.sinks.as_ref().map_or(dtype, |sinks| params[sinks.param].dtype);
        let (score_source, score_args) = score::generate(op, params);
        Ok(Problem {
            op,
            target,
            dtype,
            mask_dtype,
            sink_dtype,
            score_source,
            score_args,
            batch,
            heads,
            kv_heads,
            queries,
            key_size,
            value_size,
        })
    }

    fn rows_per_kv_head(&self) -> usize {
        self.queries * self.heads / self.kv_heads
    }

    fn is_wide(&self) -> bool {
        self.key_size.max(self.value_size) > WARP_HEAD_SIZE
    }

    /// Whether each value is a prefix of its key, as in multi-head latent attention (MLA).
    fn keys_are_values(&self) -> bool {
        let Attention { k, v, scales, .. } = self.op;
        let same_place = (k.param, k.layout.offset, k.strides::<3>()) == (v.param, v.layout.offset, v.strides());
        same_place && self.value_size <= self.key_size && scales.as_ref().is_none_or(|[keys, values]| keys == values)
    }

    fn page_size(&self) -> usize {
        self.op.k.layout.shape[2]
    }

    fn pages_per_sequence(&self) -> usize {
        self.op.capacity() / self.page_size()
    }

    /// The page size, if it is a cache's setting. Any other may follow a length, and stays out of the source.
    fn fixed_page_size(&self) -> Option<usize> {
        let size = self.page_size();
        (self.op.page_table.is_some() && size.is_power_of_two() && (RUN..=256).contains(&size)).then_some(size)
    }

    /// The largest power of two, up to `wanted`, such that no aligned run of so many keys crosses into another page.
    fn keys_in_one_page(&self, wanted: usize) -> usize {
        match self.pages_per_sequence() == 1 && self.fixed_page_size().is_none() {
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
            ("IS_F16", (self.dtype == DType::F16).into()),
            ("QUANTIZED", op.scales.is_some().into()),
            ("SCORE_BODY", op.score.is_some().into()),
            ("SINKS", op.sinks.is_some().into()),
            ("SINKS_ARE_F32", (self.sink_dtype == DType::F32).into()),
            ("LOG_SUM_EXP", op.log_sum_exp.is_some().into()),
            ("MASK_IS_BOOL", (self.mask_dtype == Some(DType::Bool)).into()),
            ("MASK_IS_ADDED", (self.mask_dtype == Some(self.dtype)).into()),
        ];
        let files = [&[include_str!("problem.cu")], files].concat();
        self.score_source.clone() + &sequence::source(self.dtype, &[&common, constants].concat(), &files)
    }

    /// The `Problem` of `problem.cu`.
    fn argument(&self) -> Arg {
        let op = self.op;
        let window = op.window.unwrap_or(0).min(op.capacity());
        let pages = op.k.layout.shape[0];
        let sizes =
            [self.batch, self.queries, pages, self.pages_per_sequence(), self.page_size(), op.capacity(), window];
        let mut fields = vec![self.score_args.clone()];
        fields.extend(view::<3>(Some(&op.q), self.dtype));
        for (which, cache) in [&op.k, &op.v].into_iter().enumerate() {
            let scales = op.scales.as_ref().map(|scales| &scales[which]);
            fields.extend(view::<3>(Some(cache), scales.map_or(self.dtype, |_| DType::I8)));
            fields.extend(view::<3>(scales, DType::F32));
        }
        fields.extend(view::<3>(op.sinks.as_ref(), self.sink_dtype));
        fields.extend(view::<4>(op.mask.as_ref(), self.mask_dtype.unwrap_or(self.dtype)));
        fields.extend(view::<2>(op.page_table.as_ref(), DType::I32));
        fields.extend(view::<1>(op.lengths.as_ref(), DType::I32));
        fields.push(Place::Param(op.out, 0).into());
        fields.push(op.log_sum_exp.map_or(Arg::NULL, |param| Place::Param(param, 0).into()));
        fields.extend(sizes.map(Arg::int));
        Arg::Struct(fields)
    }
}
