//! Work across the ranks of a [`Group`]: gradients for data parallelism, and linear layers for tensor parallelism.

use std::ops::Range;

use ferrofuse::distributed::{Group, all_sum};
use ferrofuse::{Array, Slice, Tree, concatenate, s};

use crate::Linear;

/// Gradients are concatenated into buckets of up to this size. A larger bucket saves little latency, and is held twice.
const BUCKET_BYTES: usize = 32 << 20;

/// The mean of all ranks' gradients, or of any other tree of float arrays, with one collective for many of them.
///
/// ```
/// # use ferrofuse::{Array, distributed, grad};
/// # use ferrofuse_nn::distributed::average_gradients;
/// let (world, weight) = (distributed::init()?, Array::scalar(3.0f32));
/// let gradient = average_gradients(&grad(|weight: &Array| weight.square())(&weight), &world);
/// assert_eq!(gradient.item::<f32>()?, 6.0);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn average_gradients<T: Tree + Clone>(gradients: &T, group: &Group) -> T {
    if group.transport() == "none" {
        return gradients.clone();
    }
    let mut means = means_over_ranks(&gradients.arrays(), group).into_iter();
    gradients.map_arrays(|_| means.next().expect("a mean for each array"))
}

fn means_over_ranks(arrays: &[&Array], group: &Group) -> Vec<Array> {
    let mut means: Vec<Array> = arrays.iter().map(|&array| array.clone()).collect();
    for bucket in buckets(arrays) {
        let parts: Vec<Array> = bucket.iter().map(|&at| arrays[at].flatten()).collect();
        // Dividing first keeps a sum in `f16` from overflowing.
        let joined = all_sum(&(concatenate(&parts, 0) / group.size() as f64), group);
        let mut start = 0;
        for at in bucket {
            means[at] = joined.slice(s![start..start + arrays[at].size()]).reshape(arrays[at].shape());
            start += arrays[at].size();
        }
    }
    means
}

/// The indices of the arrays in each bucket, which holds one type on one device.
fn buckets(arrays: &[&Array]) -> Vec<Vec<usize>> {
    let mut buckets: Vec<(Vec<usize>, usize)> = Vec::new();
    for (at, array) in arrays.iter().enumerate() {
        let is_alike = |other: &Array| (other.dtype(), other.device()) == (array.dtype(), array.device());
        match buckets.iter_mut().rfind(|(indices, _)| is_alike(arrays[indices[0]])) {
            Some((indices, bytes)) if *bytes + array.nbytes() <= BUCKET_BYTES => {
                indices.push(at);
                *bytes += array.nbytes();
            }
            _ => buckets.push((vec![at], array.nbytes())),
        }
    }
    buckets.into_iter().map(|(indices, _)| indices).collect()
}

/// The concatenation of some ranges of an axis.
#[track_caller]
fn cut(x: &Array, axis: usize, ranges: impl IntoIterator<Item = Range<usize>>) -> Array {
    let part = |range| x.slice(&[vec![Slice::from(..); axis], vec![Slice::from(range)]].concat());
    match &ranges.into_iter().map(part).collect::<Vec<_>>()[..] {
        [only] => only.clone(),
        parts => concatenate(parts, axis),
    }
}

/// Tensor parallelism: one layer keeps a shard of its outputs, and the next the same shard of its inputs.
///
/// A shard has memory of its own, and a quantised weight stays packed.
impl Linear {
    /// Keeps these ranges of the outputs, one after another: a column-parallel layer.
    #[track_caller]
    pub fn keep_outputs(&mut self, ranges: impl IntoIterator<Item = Range<usize>>) {
        let ranges: Vec<Range<usize>> = ranges.into_iter().collect();
        let keep =
            |x: &mut Array, from_end: usize| *x = cut(x, x.ndim().saturating_sub(from_end), ranges.clone()).copy();
        self.weight.visit_mut(&mut |part| keep(part, 2));
        self.bias.iter_mut().for_each(|bias| keep(bias, 1));
        self.lora.iter_mut().for_each(|lora| keep(&mut lora.up, 2));
    }

    /// Keeps a range of the inputs, and sums the outputs of all ranks: a row-parallel layer. Rank 0 keeps the bias.
    ///
    /// The ends of the range must be multiples of [`Linear::input_alignment`].
    #[track_caller]
    pub fn keep_inputs(&mut self, range: Range<usize>, group: &Group) {
        let inputs = self.inputs();
        let alignment = self.input_alignment();
        let fits = range.start < range.end && range.end <= inputs;
        if !fits || !range.start.is_multiple_of(alignment) || !range.end.is_multiple_of(alignment) {
            let problem = format!("{range:?} is not a shard of {inputs} inputs that is aligned to {alignment}");
            let failed = Array::failed(ferrofuse::Error::new(ferrofuse::ErrorKind::Shape, problem));
            return self.weight.visit_mut(&mut |part| *part = failed.clone());
        }
        // With transposed columns, the range is stored as this many separate runs.
        let runs = self.weight.grid.map_or(1, |[_, inner]| inner);
        self.weight.grid.iter_mut().for_each(|[outer, _]| *outer = *outer * range.len() / inputs);
        let is_whole = range.len() == inputs;
        self.weight.visit_mut(&mut |part| {
            let length = part.dim(-1);
            let column = |run: usize, input: usize| (run * inputs + input) * length / (runs * inputs);
            // A part with one value for each row applies to every shard.
            if length > 1 && !is_whole {
                let ranges = (0..runs).map(|run| column(run, range.start)..column(run, range.end));
                *part = cut(part, part.ndim() - 1, ranges).copy();
            }
        });
        self.lora.iter_mut().for_each(|lora| lora.down = cut(&lora.down, 1, [range.clone()]).copy());
        self.bias.take_if(|_| group.rank() > 0);
        self.group = Some(group.clone());
    }

    /// What the ends of a shard of the inputs must be multiples of. The blocks of a quantised weight cannot be cut.
    pub fn input_alignment(&self) -> usize {
        let Some(block) = self.weight.quantized().map(|packed| packed.format().block_values()) else { return 1 };
        let Some([outer, inner]) = self.weight.grid else { return block };
        let run = self.inputs() / (outer * inner);
        let whole_blocks = (1..outer).find(|&count| outer.is_multiple_of(count) && (count * run).is_multiple_of(block));
        whole_blocks.unwrap_or(outer) * inner * run
    }

    /// The all-reduce over the group that [`Linear::keep_inputs`] was given, if any.
    ///
    /// [`Linear::forward`] ends with it. After [`Linear::forward_routed`] it is left to the caller, who can first
    /// combine the experts' outputs, so that less is sent.
    #[track_caller]
    pub fn sum_shards(&self, output: &Array) -> Array {
        self.group.as_ref().map_or(output.clone(), |group| all_sum(output, group))
    }

    fn inputs(&self) -> usize {
        self.shape().last().copied().unwrap_or(0)
    }
}
