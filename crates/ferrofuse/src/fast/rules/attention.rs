//! Attention and its gradient by blocks of queries, so that only one block's scores exist at a time.

use std::ops::Range;

use ferrofuse_ir::ReduceOp;

use super::{select, transposed};
use crate::graph::{AttentionOptions, Op};
use crate::ops::working_type;
use crate::{Array, DType, Result, concatenate, s, shape, r#where};

/// The queries of one block: enough for fast products, and few enough that a causal pass skips nearly half the keys.
const BLOCK: usize = 256;

/// What [`Op::Attention`] gives, for any float type and head size.
pub(crate) fn attention_decomposed(options: &AttentionOptions, inputs: &[Array]) -> Result<Array> {
    let dtype = inputs[0].dtype();
    let problem = Problem::new(options, inputs, working_type(dtype))?;
    let mut parts: Vec<Array> = Vec::new();
    for block in problem.blocks() {
        let q = problem.rows(&problem.q, &block).depends(&parts.last().cloned());
        let out = problem.weights(&q, &block)?.matmul(&block.keys_of(&problem.v));
        parts.push(problem.by_head(&out, &block).swapaxes(1, 2).cast(dtype)?);
    }
    let out = concatenate(&parts, 1);
    out.check().map(|()| out)
}

/// The gradients of the `needed` inputs of [`Op::Attention`]. Products are in the operands' type, and sums in `f32`.
pub(crate) fn attention_vjp(
    options: &AttentionOptions,
    inputs: &[Array],
    cotangent: &Array,
    needed: &[bool],
) -> Result<Vec<Option<Array>>> {
    let (dtype, wide) = (inputs[0].dtype(), working_type(inputs[0].dtype()));
    let (problem, cotangent) = (Problem::new(options, inputs, dtype)?, cotangent.swapaxes(1, 2));
    let mut dq = Array::literal(0, problem.q.shape(), dtype)?;
    let [mut dk, mut dv] = [&problem.k, &problem.v].map(|x| Array::zeros(x.shape(), wide));
    let mut dmask = problem.bias().map(|bias| Array::zeros(bias.shape(), dtype));
    for block in problem.blocks() {
        let earlier: Vec<&Array> = [&dq, &dk, &dv].into_iter().chain(&dmask).collect();
        let [q, dout] = [&problem.q, &cotangent].map(|x| problem.rows(x, &block).depends(&earlier));
        let weights = problem.weights(&q, &block)?;
        let dweights = dout.matmul(&transposed(&block.keys_of(&problem.v))).cast(wide)?;
        let dscores = &weights * (&dweights - (&weights * &dweights).sum_keepdims(-1));
        let dproducts = (&dscores * options.scale.to_f64()).cast(dtype)?;

        let (queries, keys) = (block.queries.clone(), block.keys.clone());
        let dq_part = problem.by_head(&dproducts.matmul(&block.keys_of(&problem.k)), &block);
        dq = dq.slice_update(s![.., .., queries.clone()], dq_part);
        dk = block.add_to_keys(&dk, transposed(&dproducts).matmul(&q));
        dv = block.add_to_keys(&dv, transposed(&weights.cast(dtype)?).matmul(&dout));
        dmask = dmask.map(|dmask| dmask.slice_update(s![.., .., queries, keys], problem.by_head(&dscores, &block)));
    }
    let (dk, dv) = (problem.to_pages(&dk, &inputs[1])?, problem.to_pages(&dv, &inputs[2])?);
    let mut gradients = vec![Some(dq), Some(dk), Some(dv)];
    gradients.resize(inputs.len() - usize::from(options.has_mask), None);
    select(gradients.into_iter().chain([dmask]), needed)
}

/// The inputs, with each sequence's keys and values in one run and zeros past its length.
struct Problem<'a> {
    options: &'a AttentionOptions,
    q: Array,
    k: Array,
    v: Array,
    page_table: Option<Array>,
    /// `[batch, 1, 1, 1]`.
    lengths: Option<Array>,
    mask: Option<&'a Array>,
}

/// Some queries, and the keys that any of them may see.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
}

impl<'a> Problem<'a> {
    fn new(options: &'a AttentionOptions, inputs: &'a [Array], dtype: DType) -> Result<Problem<'a>> {
        let (q, k, v) = (&inputs[0], &inputs[1], &inputs[2]);
        let mut rest = inputs[3..].iter();
        let [page_table, lengths, mask] = [options.has_page_table, options.has_lengths, options.has_mask]
            .map(|present| if present { rest.next() } else { None });
        let page_table = page_table.map(|table| table.maximum(0).minimum(k.dim(0) - 1));
        let capacity = k.dim(2) * page_table.as_ref().map_or(1, |table| table.dim(1));
        let lengths = lengths.map(|lengths| lengths.maximum(0).minimum(capacity).reshape(&[-1, 1, 1, 1]));
        let gather = |pages: &Array| {
            let run = page_table.as_ref().map_or(pages.clone(), |table| pages.take(table, 0).swapaxes(1, 2));
            let run = run.reshaped(&[q.dim(0), pages.dim(1), capacity, pages.dim(3)])?.cast(dtype)?;
            let Some(lengths) = &lengths else { return Ok(run) };
            r#where(&Array::arange(capacity).expand_dims(-1).less(lengths), run, 0.0).cast(dtype)
        };
        let (q, k, v) = (q.cast(dtype)?, gather(k)?, gather(v)?);
        k.check().and(v.check())?;
        Ok(Problem { options, q, k, v, page_table, lengths, mask })
    }

    fn blocks(&self) -> impl Iterator<Item = Block> {
        let (count, capacity) = (self.q.dim(2), self.k.dim(2));
        // One past a query's position in a full sequence. A shorter one moves it back, by an amount not known here.
        let end_of = move |query: usize| (capacity + query + 1).saturating_sub(count);
        let window = self.options.window.filter(|_| self.lengths.is_none());
        (0..count).step_by(BLOCK).map(move |first| {
            let queries = first..count.min(first + BLOCK);
            let start = window.map_or(0, |window| end_of(first).saturating_sub(window));
            let end = if self.options.causal { end_of(queries.end - 1) } else { capacity };
            Block { queries, keys: start..end.max(start + 1) }
        })
    }

    /// A block's rows of `[batch, heads, queries, size]`, with those of the heads that share their keys in one matrix.
    fn rows(&self, x: &Array, block: &Block) -> Array {
        let rows = x.dim(1) / self.k.dim(1) * block.queries.len();
        x.slice(s![.., .., block.queries.clone()]).reshape(shape![x.dim(0), self.k.dim(1), rows, x.dim(3)])
    }

    /// The inverse of [`Problem::rows`].
    fn by_head(&self, rows: &Array, block: &Block) -> Array {
        rows.reshape(shape![self.q.dim(0), self.q.dim(1), block.queries.len(), rows.dim(3)])
    }

    fn bias(&self) -> Option<&Array> {
        self.mask.filter(|mask| mask.dtype() != DType::Bool)
    }

    /// The softmax of the scores of a block's [rows](Problem::rows) of queries, in the working type.
    fn weights(&self, q: &Array, block: &Block) -> Result<Array> {
        // An exact head start on the scale keeps the products within the range of f16.
        let (q, early) = if q.dtype() == DType::F16 { (q * 0.0625, 0.0625) } else { (q.clone(), 1.0) };
        let products = q.matmul(&transposed(&block.keys_of(&self.k)));
        let scaled = products.cast(working_type(q.dtype()))? * (self.options.scale.to_f64() / early);
        let scores = self.masked(self.by_head(&scaled, block), block);
        let largest = scores.max_keepdims(-1).stop_gradient();
        let powers = (&scores - r#where(&largest.equal(f64::NEG_INFINITY), 0.0, &largest)).exp();
        let total = powers.sum_keepdims(-1);
        let weights = powers * (1.0 / r#where(&total.equal(0.0), 1.0, &total));
        weights.check().and_then(|()| weights.reshaped(products.shape()))
    }

    /// The scores with the bias added, and minus infinity for each key that is hidden.
    fn masked(&self, mut scores: Array, block: &Block) -> Array {
        let Block { queries, keys } = block;
        let key = Array::arange(keys.len()) + keys.start;
        let from_end = Array::arange(queries.len()).expand_dims(-1) - (self.q.dim(2) - queries.start);
        let position = self.lengths.as_ref().map_or_else(|| &from_end + self.k.dim(2), |lengths| &from_end + lengths);
        let age = position - &key;
        let mut seen = Vec::from_iter(self.lengths.as_ref().map(|lengths| key.less(lengths)));
        seen.extend(self.options.causal.then(|| age.greater_equal(0)));
        seen.extend(self.options.window.map(|window| age.less(window.min(self.k.dim(2)))));
        match self.mask.map(|mask| mask.slice(s![.., .., queries.clone(), keys.clone()])) {
            Some(mask) if mask.dtype() == DType::Bool => seen.push(mask),
            Some(bias) => {
                seen.push(bias.not_equal(f64::NEG_INFINITY));
                scores += bias;
            }
            None => {}
        }
        seen.into_iter().reduce(|a, b| a & b).map_or(scores.clone(), |seen| r#where(&seen, scores, f64::NEG_INFINITY))
    }

    /// The gradient of `pages` from that of the run that was gathered from them. Sequences may share a page.
    fn to_pages(&self, run: &Array, pages: &Array) -> Result<Array> {
        run.check()?;
        let Some(table) = &self.page_table else { return run.cast(pages.dtype()) };
        let (count, page) = (table.size(), pages.size() / pages.dim(0));
        let by_page = run.reshaped(&[table.dim(0), pages.dim(1), table.dim(1), pages.dim(2), pages.dim(3)])?;
        let updates = by_page.swapaxes(1, 2).reshaped(&[1, count, page])?;
        let indices = table.reshaped(&[1, count, 1])?.spread(updates.shape())?;
        let zeros = Array::literal(0, &[1, pages.dim(0), page], run.dtype())?;
        let add = Op::Scatter(Some(ReduceOp::Sum));
        let sums = Array::primitive(add, &[&zeros, &indices, &updates], zeros.shape(), run.dtype())?;
        sums.reshaped(pages.shape())?.cast(pages.dtype())
    }
}

impl Block {
    fn keys_of(&self, run: &Array) -> Array {
        run.slice(s![.., .., self.keys.clone()])
    }

    fn add_to_keys(&self, run: &Array, part: Array) -> Array {
        run.slice_update(s![.., .., self.keys.clone()], self.keys_of(run) + part)
    }
}
