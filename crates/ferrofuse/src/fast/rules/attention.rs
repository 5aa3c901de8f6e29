//! Attention and its gradient by blocks of queries, so that only one block's scores exist at a time.

use std::ops::Range;

use ferrofuse_ir::ReduceOp;

use super::score::modified;
use super::{select, transposed};
use crate::graph::{AttentionInputs, AttentionParams, Op};
use crate::ops::working_type;
use crate::{Array, DType, Result, concatenate, s, shape, vjp, r#where};

/// The queries of one block: enough for fast products, and few enough that a causal pass skips nearly half the keys.
const BLOCK: usize = 256;

/// The output and the log-sum-exp of [`Op::Attention`], for any float type and head size.
pub(crate) fn attention_decomposed(options: &AttentionParams, inputs: &[Array]) -> Result<Vec<Array>> {
    let dtype = inputs[0].dtype();
    let problem = Problem::new(options, inputs, working_type(dtype))?;
    let (mut outs, mut log_sum_exps) = (Vec::<Array>::new(), Vec::new());
    for block in problem.blocks() {
        let q = problem.rows(&problem.q, &block).depends(&outs.last().cloned());
        let softmax = problem.softmax(&problem.scores(&q, &block)?, &block)?;
        let out = softmax.weights.matmul(&block.keys_of(&problem.v));
        outs.push(problem.by_head(&out, &block).swapaxes(1, 2).cast(dtype)?);
        log_sum_exps.push(softmax.log_sum_exp.squeeze(3).swapaxes(1, 2));
    }
    [outs, log_sum_exps].iter().map(|parts| concatenate(parts, 1).checked()).collect()
}

/// The gradients of the `needed` inputs of [`Op::Attention`]. Products are in the operands' type, and sums in `f32`.
pub(crate) fn attention_vjp(
    options: &AttentionParams,
    inputs: &[Array],
    cotangents: &[Option<Array>],
    needed: &[bool],
) -> Result<Vec<Option<Array>>> {
    let (dtype, wide) = (inputs[0].dtype(), working_type(inputs[0].dtype()));
    let problem = Problem::new(options, inputs, dtype)?;
    let given = &problem.given;
    let [of_out, of_log_sum_exp] = [0, 1].map(|result| Some(cotangents.get(result)?.as_ref()?.swapaxes(1, 2)));
    let of_out = of_out.unwrap_or_else(|| Array::zeros(&problem.q.shape_with(3, problem.v.dim(3))[..], dtype));

    let mut dq = Array::literal(0, problem.q.shape(), dtype)?;
    let [mut dk, mut dv] = [&problem.k, &problem.v].map(|x| Array::zeros(x.shape(), wide));
    let mut dmask = problem.bias().map(Array::zeros_like);
    let mut dsinks = given.sinks.map(Array::zeros_like);
    let mut dtables: Vec<Array> = given.tables.iter().map(|table| table.zeros_like()).collect();
    for block in problem.blocks() {
        let mut earlier = vec![&dq, &dk, &dv];
        earlier.extend(dmask.as_ref());
        earlier.extend(dsinks.as_ref());
        earlier.extend(&dtables);
        let [q, dout] = [&problem.q, &of_out].map(|x| problem.rows(x, &block).depends(&earlier));
        let scores = problem.scores(&q, &block)?;
        let Softmax { weights, sink_weights, .. } = problem.softmax(&scores, &block)?;
        let dweights = dout.matmul(&transposed(&block.keys_of(&problem.v))).cast(wide)?;
        // FlashAttention's `delta`: the softmax's backward pass subtracts this row sum from each weight's cotangent.
        let mut delta = (&weights * &dweights).sum_keepdims(-1);
        if let Some(cotangent) = &of_log_sum_exp {
            delta -= problem.rows(&cotangent.expand_dims(3), &block);
        }
        let dmasked = problem.by_head(&(&weights * (&dweights - &delta)), &block).checked()?;
        let (dscores, dtable_parts) = problem.through_score_body(&scores, &dmasked, &block);
        let dproducts = (dscores * options.scale.to_f64()).cast(dtype)?.reshaped(weights.shape())?;

        dq = block.with_queries(&dq, problem.by_head(&dproducts.matmul(&block.keys_of(&problem.k)), &block));
        dk = block.add_to_keys(&dk, transposed(&dproducts).matmul(&q));
        dv = block.add_to_keys(&dv, transposed(&weights.cast(dtype)?).matmul(&dout));
        dmask = dmask.map(|dmask| dmask.slice_update(s![.., .., block.queries.clone(), block.keys.clone()], &dmasked));
        let dsink_part = sink_weights.map(|weights| (-weights * problem.by_head(&delta, &block)).squeeze(3));
        dsinks = dsinks.zip(dsink_part).map(|(dsinks, part)| block.with_queries(&dsinks, part));
        dtables = dtables.iter().zip(dtable_parts).map(|(dtable, part)| block.with_queries(dtable, part)).collect();
    }

    let (dk, dv) = (problem.to_pages(&dk, given.k)?, problem.to_pages(&dv, given.v)?);
    let of_scales = |dpages: &Array, integers: &Array| Some((dpages * integers).sum(-1));
    let gradients = AttentionInputs {
        scales: given.scales.map(|_| [of_scales(&dk, given.k), of_scales(&dv, given.v)]),
        q: Some(dq),
        k: Some(dk.cast(dtype)?),
        v: Some(dv.cast(dtype)?),
        page_table: given.page_table.map(|_| None),
        lengths: given.lengths.map(|_| None),
        mask: given.mask.map(|_| dmask),
        sinks: dsinks.map(Some),
        tables: dtables.into_iter().map(Some).collect(),
    };
    select(gradients.into_list(), needed)
}

/// The inputs, with each sequence's keys and values gathered from their pages, dequantised, and zero past its length.
struct Problem<'a> {
    options: &'a AttentionParams,
    given: AttentionInputs<&'a Array>,
    q: Array,
    k: Array,
    v: Array,
    page_table: Option<Array>,
    /// `[batch, 1, 1, 1]`.
    lengths: Option<Array>,
}

/// The softmax of a block, in the working type.
struct Softmax {
    /// In the block's [rows](Problem::rows).
    weights: Array,
    /// `[batch, heads, queries, 1]`, as is the field below.
    sink_weights: Option<Array>,
    log_sum_exp: Array,
}

/// Some queries, and the keys that any of them may see.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
}

impl<'a> Problem<'a> {
    fn new(options: &'a AttentionParams, inputs: &'a [Array], dtype: DType) -> Result<Problem<'a>> {
        let given = options.name(inputs);
        let AttentionInputs { q, k, v, .. } = given;
        let page_table = given.page_table.map(|table| table.maximum(0).minimum(k.dim(0) - 1));
        let capacity = k.dim(2) * page_table.as_ref().map_or(1, |table| table.dim(1));
        let lengths = given.lengths.map(|lengths| lengths.maximum(0).minimum(capacity).reshape(&[-1, 1, 1, 1]));
        let gather = |pages: &Array| {
            let gathered = page_table.as_ref().map_or(pages.clone(), |table| pages.take(table, 0).swapaxes(1, 2));
            gathered.reshaped(&[q.dim(0), pages.dim(1), capacity, pages.dim(3)])
        };
        let dense = |pages: &Array, which: usize| {
            let gathered = match given.scales {
                Some(scales) => (gather(pages)? * gather(&scales[which].expand_dims(3))?).cast(dtype)?,
                None => gather(pages)?.cast(dtype)?,
            };
            let Some(lengths) = &lengths else { return gathered.checked() };
            r#where(&Array::arange(capacity).expand_dims(-1).less(lengths), gathered, 0.0).cast(dtype)?.checked()
        };
        let (q, k, v) = (q.cast(dtype)?, dense(k, 0)?, dense(v, 1)?);
        Ok(Problem { options, given, q, k, v, page_table, lengths })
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
        block.queries_of(x).reshape(shape![x.dim(0), self.k.dim(1), rows, x.dim(3)])
    }

    /// The inverse of [`Problem::rows`].
    fn by_head(&self, rows: &Array, block: &Block) -> Array {
        rows.reshape(shape![self.q.dim(0), self.q.dim(1), block.queries.len(), rows.dim(3)])
    }

    fn bias(&self) -> Option<&Array> {
        self.given.mask.filter(|mask| mask.dtype() != DType::Bool)
    }

    /// The scaled products of a block's [rows](Problem::rows) of queries, by head and in the working type.
    fn scores(&self, q: &Array, block: &Block) -> Result<Array> {
        // Applying a power of two of the scale early is exact, and keeps the products within the range of f16.
        let (q, prescale) = if q.dtype() == DType::F16 { (q * 0.0625, 0.0625) } else { (q.clone(), 1.0) };
        let products = q.matmul(&transposed(&block.keys_of(&self.k)));
        let scaled = products.cast(working_type(q.dtype()))? * (self.options.scale.to_f64() / prescale);
        self.by_head(&scaled, block).checked()
    }

    fn softmax(&self, scores: &Array, block: &Block) -> Result<Softmax> {
        let mut scores = self.with_score_body(scores, &self.tables(block), block);
        if let Some(bias) = self.bias() {
            scores += block.part_of(bias);
        }
        let scores = self.visible(block).map_or(scores.clone(), |visible| r#where(&visible, scores, f64::NEG_INFINITY));
        let sinks = self.given.sinks.map(|sinks| block.queries_of(sinks).expand_dims(3));
        let mut largest = scores.max_keepdims(-1);
        if let Some(sinks) = &sinks {
            largest = largest.maximum(sinks);
        }
        let largest = largest.stop_gradient();
        let base = r#where(&largest.equal(f64::NEG_INFINITY), 0.0, &largest);
        let (exps, sink_exps) = ((&scores - &base).exp(), sinks.map(|sinks| (sinks - &base).exp()));
        let mut total = exps.sum_keepdims(-1);
        if let Some(sink_exps) = &sink_exps {
            total += sink_exps;
        }
        let total = r#where(&total.equal(0.0), 1.0, &total);
        let reciprocal = 1.0 / &total;
        let rows = self.q.dim(1) / self.k.dim(1) * block.queries.len();
        Ok(Softmax {
            weights: (exps * &reciprocal).checked()?.reshaped(&[
                self.q.dim(0),
                self.k.dim(1),
                rows,
                block.keys.len(),
            ])?,
            sink_weights: sink_exps.map(|exps| exps * &reciprocal),
            log_sum_exp: largest + total.log(),
        })
    }

    /// The positions of a block's queries and keys, which broadcast to its scores.
    fn positions(&self, Block { queries, keys }: &Block) -> [Array; 2] {
        let from_end = Array::arange(queries.len()).expand_dims(-1) - (self.q.dim(2) - queries.start);
        let query = self.lengths.as_ref().map_or_else(|| &from_end + self.k.dim(2), |lengths| &from_end + lengths);
        [query, Array::arange(keys.len()) + keys.start]
    }

    /// Which keys each query of a block sees, unless it sees all.
    fn visible(&self, block: &Block) -> Option<Array> {
        let [query, key] = self.positions(block);
        let distance = query - &key;
        let mut visible = Vec::from_iter(self.lengths.as_ref().map(|lengths| key.less(lengths)));
        visible.extend(self.options.causal.then(|| distance.greater_equal(0)));
        visible.extend(self.options.window.map(|window| distance.less(window.min(self.k.dim(2)))));
        let mask = self.given.mask.map(|mask| block.part_of(mask));
        visible.extend(
            mask.map(|mask| if mask.dtype() == DType::Bool { mask } else { mask.not_equal(f64::NEG_INFINITY) }),
        );
        visible.into_iter().reduce(|a, b| a & b)
    }

    /// A block's rows of the score body's tables.
    fn tables(&self, block: &Block) -> Vec<Array> {
        self.given.tables.iter().map(|table| block.queries_of(table)).collect()
    }

    fn with_score_body(&self, scores: &Array, tables: &[Array], block: &Block) -> Array {
        let Some(body) = &self.options.score else { return scores.clone() };
        // A hidden key is given a score of 0 and the query's own position. A body need not be finite at distances that no
        // query sees, and there a cotangent of 0 would not hide a NaN.
        let [query, key] = self.positions(block);
        let (scores, key) = match self.visible(block) {
            Some(visible) => (r#where(&visible, scores, 0.0), r#where(&visible, key, &query)),
            None => (scores.clone(), key),
        };
        modified(body, &scores, &[query, key], tables).unwrap_or_else(Array::failed)
    }

    /// The cotangents of a block's scores and of its rows of the tables, from that of the score body's result.
    fn through_score_body(&self, scores: &Array, cotangent: &Array, block: &Block) -> (Array, Vec<Array>) {
        if self.options.score.is_none() {
            return (cotangent.clone(), Vec::new());
        }
        let body = |(scores, tables): &(Array, Vec<Array>)| self.with_score_body(scores, tables, block);
        vjp(body, &(scores.clone(), self.tables(block)), cotangent).1
    }

    /// The gradient of `pages` from that of the sequences that were gathered from them. Sequences may share a page.
    fn to_pages(&self, gathered: &Array, pages: &Array) -> Result<Array> {
        gathered.check()?;
        let Some(table) = &self.page_table else { return Ok(gathered.clone()) };
        let (count, page) = (table.size(), pages.size() / pages.dim(0));
        let by_page = gathered.reshaped(&[table.dim(0), pages.dim(1), table.dim(1), pages.dim(2), pages.dim(3)])?;
        let updates = by_page.swapaxes(1, 2).reshaped(&[1, count, page])?;
        let indices = table.reshaped(&[1, count, 1])?.spread(updates.shape())?;
        let zeros = Array::literal(0, &[1, pages.dim(0), page], gathered.dtype())?;
        let add = Op::Scatter(Some(ReduceOp::Sum));
        let sums = Array::primitive(add, &[&zeros, &indices, &updates], zeros.shape(), gathered.dtype())?;
        sums.reshaped(pages.shape())
    }
}

impl Block {
    fn queries_of(&self, x: &Array) -> Array {
        x.slice(s![.., .., self.queries.clone()])
    }

    fn with_queries(&self, x: &Array, part: Array) -> Array {
        x.slice_update(s![.., .., self.queries.clone()], part)
    }

    fn part_of(&self, mask: &Array) -> Array {
        mask.slice(s![.., .., self.queries.clone(), self.keys.clone()])
    }

    fn keys_of(&self, gathered: &Array) -> Array {
        gathered.slice(s![.., .., self.keys.clone()])
    }

    fn add_to_keys(&self, gathered: &Array, part: Array) -> Array {
        gathered.slice_update(s![.., .., self.keys.clone()], self.keys_of(gathered) + part)
    }
}
