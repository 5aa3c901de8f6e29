//! The batching rule of each primitive. The batch axis always comes first.

use std::ops::Range;
use std::sync::Arc;

use ferrofuse_ir::{Body, Dims, ReduceOp};
use smallvec::smallvec;

use super::tape::{Values, remake};
use super::vmap::Batch;
use crate::error::{bail, ensure};
use crate::graph::{Mark, Op, Pullback, Shared};
use crate::ops::convolve;
use crate::slice::Window;
use crate::{Array, Custom, DType, Format, Quantized, Result, quant};

/// The batched counterpart of an array: one for each example if it is `mapped`, or else one that they all share.
#[derive(Clone)]
pub(super) struct BatchValue {
    pub array: Array,
    pub mapped: bool,
}

impl From<Array> for BatchValue {
    fn from(array: Array) -> BatchValue {
        BatchValue { array, mapped: false }
    }
}

impl BatchValue {
    /// The shape for one example.
    fn shape(&self) -> &[usize] {
        &self.array.shape()[usize::from(self.mapped)..]
    }

    /// The array of each example, repeated if they share it.
    pub fn with_batch_axis(&self, size: usize) -> Result<Array> {
        self.array.device().scope(|| self.array.spread(&[&[size], self.shape()].concat()))
    }

    /// The arrays of the examples, joined along their own first axis.
    fn folded(&self, size: usize) -> Result<Array> {
        self.with_batch_axis(size)?.reshaped(&folded_shape(size, self.shape()))
    }
}

fn folded_shape(size: usize, shape: &[usize]) -> Vec<usize> {
    [&[size * shape[0]], &shape[1..]].concat()
}

/// The array with one axis moved to another position.
pub(super) fn move_axis(array: &Array, from: usize, to: usize) -> Result<Array> {
    let mut order: Dims = (0..array.ndim()).filter(|&axis| axis != from).collect();
    order.insert(to, from);
    let moved = if from == to { array.clone() } else { array.transpose(&order[..]) };
    moved.check().map(|()| moved)
}

/// What `old`, which applies `op`, becomes for a batch of `size` examples with these inputs.
pub(super) fn rule(size: usize, old: &Array, op: &Op, inputs: &[BatchValue]) -> Result<Values<BatchValue>> {
    let shared = match op {
        Op::Mark(Mark::Identity | Mark::NoCse) => !inputs[inputs.len() - 1].mapped,
        _ => inputs.iter().all(|input| !input.mapped),
    };
    let node = MappedNode { size, old, inputs };
    let arrays =
        if shared { remake(old, op.clone(), &node.input_arrays(), <[usize]>::to_vec) } else { node.mapped(op) };
    Ok(arrays?.into_iter().map(|array| BatchValue { array, mapped: !shared }).collect())
}

/// A node whose value differs between the examples.
struct MappedNode<'a> {
    size: usize,
    old: &'a Array,
    inputs: &'a [BatchValue],
}

impl MappedNode<'_> {
    fn mapped(&self, op: &Op) -> Result<Values<Array>> {
        let shifted = |axes: &Dims| axes.iter().map(|axis| axis + 1).collect::<Dims>();
        match op {
            Op::Copy | Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast | Op::Bitcast => {
                self.with_leading_axis(op.clone())
            }
            Op::Reshape | Op::Transfer => self.with_leading_axis(op.clone()),
            Op::Transpose(order) => {
                self.with_leading_axis(Op::Transpose([0].into_iter().chain(shifted(order)).collect()))
            }
            Op::Broadcast => self.broadcast(),
            Op::Slice(window) => self.with_leading_axis(Op::Slice(window_with_batch_axis(window))),
            Op::SliceUpdate(window) => self.with_leading_axis(Op::SliceUpdate(window_with_batch_axis(window))),
            Op::Reduce(op, axes) => self.with_leading_axis(Op::Reduce(*op, shifted(axes))),
            Op::Gather(axes) if !self.inputs[0].mapped => self.gather_from_shared(axes),
            Op::Gather(axes) => self.with_leading_axis(Op::Gather(shifted(axes))),
            Op::Put(axes) => self.with_leading_axis(Op::Put(shifted(axes))),
            Op::Matmul => self.matmul(),
            Op::Convolution(_) if !self.inputs[1].mapped => {
                self.with_batch_folded(op, &[self.inputs[0].folded(self.size)?, self.inputs[1].array.clone()])
            }
            Op::Convolution(_) | Op::FilterGradient(_) => Ok(smallvec![self.as_more_groups(op)?]),
            Op::PackedMatmul(format) => Ok(smallvec![self.packed_matmul(*format)?]),
            Op::Attention(options) if options.has_page_table => self.paged_attention(op, options.paged_inputs()),
            Op::DeltaRule { .. } if self.inputs.len() > 6 => self.delta_rule_in_slots(op),
            Op::Scan(_) | Op::ArgSort | Op::TopK(_) | Op::Scatter(_) | Op::Attention(_) | Op::DeltaRule { .. } => {
                self.with_batch_folded(op, &self.each_input(BatchValue::folded)?)
            }
            Op::Kernel(body) => {
                let mut body = Body::clone(body);
                body.dims.insert(0, self.size);
                body.affines_mut().for_each(|at| at.strides.insert(0, 0));
                self.with_leading_axis(Op::Kernel(Shared(Arc::new(body))))
            }
            Op::Custom(op) => self.custom(&***op),
            Op::Mark(mark) => self.mark(mark),
            _ => bail!(Transform, "{op:?} cannot be mapped"),
        }
    }

    fn input_arrays(&self) -> Vec<Array> {
        self.inputs.iter().map(|input| input.array.clone()).collect()
    }

    fn each_input(&self, convert: fn(&BatchValue, usize) -> Result<Array>) -> Result<Vec<Array>> {
        self.inputs.iter().map(|input| convert(input, self.size)).collect()
    }

    fn with_batch(&self, shape: &[usize]) -> Vec<usize> {
        [&[self.size], shape].concat()
    }

    fn remade(&self, op: Op, inputs: &[Array]) -> Result<Values<Array>> {
        remake(self.old, op, inputs, |shape| self.with_batch(shape))
    }

    /// For a primitive that takes any number of leading axes.
    fn with_leading_axis(&self, op: Op) -> Result<Values<Array>> {
        self.remade(op, &self.each_input(BatchValue::with_batch_axis)?)
    }

    /// For a primitive whose first axis is a batch already, with the examples joined along it in `inputs`.
    fn with_batch_folded(&self, op: &Op, inputs: &[Array]) -> Result<Values<Array>> {
        let unfold = |x: Array| x.reshaped(&[&[self.size, x.dim(0) / self.size], &x.shape()[1..]].concat());
        remake(self.old, op.clone(), inputs, |shape| folded_shape(self.size, shape))?.into_iter().map(unfold).collect()
    }

    fn broadcast(&self) -> Result<Values<Array>> {
        let input = &self.inputs[0];
        let padded = [&[self.size], &vec![1; self.old.ndim() - input.shape().len()][..], input.shape()].concat();
        self.remade(Op::Broadcast, &[input.array.reshaped(&padded)?])
    }

    /// One longer gather, so that its gradient is one table and not one for each example.
    fn gather_from_shared(&self, axes: &Dims) -> Result<Values<Array>> {
        let (axis, mut shape) = (axes[0], self.old.shape().to_vec());
        let unfolded = [&shape[..axis], &[self.size], &shape[axis..]].concat();
        shape[axis] *= self.size;
        let mut inputs = vec![self.inputs[0].array.clone()];
        for indices in &self.inputs[1..] {
            inputs.push(move_axis(&indices.with_batch_axis(self.size)?, 0, axis)?.reshaped(&shape)?);
        }
        let gathered = remake(self.old, Op::Gather(axes.clone()), &inputs, |_| shape.clone())?;
        Ok(smallvec![move_axis(&gathered[0].reshaped(&unfolded)?, axis, 0)?])
    }

    fn matmul(&self) -> Result<Values<Array>> {
        match self.inputs {
            [lhs, rhs] if !rhs.mapped && self.old.ndim() == 2 => {
                self.with_batch_folded(&Op::Matmul, &[lhs.folded(self.size)?, rhs.array.clone()])
            }
            [lhs, matrices, routing] => {
                let (pool, routing) = match matrices.mapped {
                    true => (matrices.folded(self.size)?, self.offset_by_example(routing, matrices.shape()[0])?),
                    false => (matrices.array.clone(), routing.with_batch_axis(self.size)?),
                };
                self.remade(Op::Matmul, &[lhs.with_batch_axis(self.size)?, pool, routing])
            }
            _ => self.with_leading_axis(Op::Matmul),
        }
    }

    /// A grouped convolution, in which each example has groups of its own.
    fn as_more_groups(&self, op: &Op) -> Result<Array> {
        let image_axis = self.old.ndim() - 2;
        let joined = |index: usize, axis: usize| {
            move_axis(&self.inputs[index].with_batch_axis(self.size)?, 0, axis)?.flatten_axes(axis, axis + 1).checked()
        };
        let (result, axis) = match op {
            Op::Convolution(slides) => (convolve(&joined(0, image_axis)?, &joined(1, 0)?, slides)?, image_axis),
            _ => {
                let inputs = [&joined(0, image_axis)?, &joined(1, image_axis)?];
                let shape = self.old.shape_with(1, self.size * self.old.dim(1));
                (Array::primitive(op.clone(), &inputs, &shape, self.old.dtype())?, 1)
            }
        };
        let (before, after) = self.old.shape().split_at(axis);
        move_axis(&result.reshaped(&[before, &[self.size], after].concat())?, axis, 0)
    }

    /// The product is made anew, since the device may have no kernel for its new shape.
    fn packed_matmul(&self, format: Format) -> Result<Array> {
        let (parts, routing) = self.inputs[1..].split_at(1 + format.external_arrays());
        let multiply = |x: Array, part: &dyn Fn(&BatchValue) -> Result<Array>, routing: Option<Array>| {
            let weight = Quantized::from_parts(format, x.dtype(), parts.iter().map(part).collect::<Result<_>>()?);
            quant::multiply(&x, &weight, routing.as_ref())?.reshaped(&self.with_batch(self.old.shape()))
        };
        let (x, size, shared) =
            (self.inputs[0].with_batch_axis(self.size)?, self.size, |part: &BatchValue| Ok(part.array.clone()));
        match (parts.iter().any(|part| part.mapped), routing.first()) {
            (false, None) => multiply(self.inputs[0].folded(size)?, &shared, None),
            (false, Some(routing)) => multiply(x, &shared, Some(routing.with_batch_axis(size)?)),
            (true, None) => multiply(x, &|part| part.with_batch_axis(size), Some(Array::positions(&[size])?)),
            (true, Some(routing)) => {
                multiply(x, &|part| part.folded(size), Some(self.offset_by_example(routing, parts[0].shape()[0])?))
            }
        }
    }

    /// The `paged` inputs stay as they are if all examples share them. The page table follows them.
    fn paged_attention(&self, op: &Op, paged: Range<usize>) -> Result<Values<Array>> {
        let (mut inputs, pages, table) = (self.input_arrays(), &self.inputs[paged.clone()], paged.end);
        let own_pages = pages.iter().any(|input| input.mapped);
        for (index, input) in self.inputs.iter().enumerate().filter(|(index, _)| own_pages || !paged.contains(index)) {
            inputs[index] = input.folded(self.size)?;
        }
        if own_pages {
            inputs[table] =
                self.offset_by_example(&self.inputs[table], pages[0].shape()[0])?.reshaped(inputs[table].shape())?;
        }
        self.with_batch_folded(op, &inputs)
    }

    /// Each example has states of its own, and a slot that is out of range stays so.
    fn delta_rule_in_slots(&self, op: &Op) -> Result<Values<Array>> {
        let (mut inputs, count) = (self.each_input(BatchValue::folded)?, self.inputs[5].shape()[0]);
        let offset = self.offset_by_example(&self.inputs[6], count)?.reshaped(inputs[6].shape())?;
        inputs[6] = crate::r#where(&(inputs[6].greater_equal(0) & inputs[6].less(count)), offset, -1).checked()?;
        self.with_batch_folded(op, &inputs)
    }

    /// Turns indices into `count` items of one example into indices into the concatenated items of all examples.
    fn offset_by_example(&self, indices: &BatchValue, count: usize) -> Result<Array> {
        let indices = indices.with_batch_axis(self.size)?;
        (indices.maximum(0).minimum(count - 1) + Array::indices_along(indices.shape(), 0)? * count).cast(DType::I32)
    }

    fn custom(&self, op: &dyn Custom) -> Result<Values<Array>> {
        let mapped: Vec<bool> = self.inputs.iter().map(|input| input.mapped).collect();
        let results = op.vmap(&self.input_arrays(), &mapped)?;
        results.iter().try_for_each(Array::check)?;
        let expected = self.old.0.results.get().into_iter().flatten().map(|x| (self.with_batch(&x.shape), x.dtype));
        let fits = expected.eq(results.iter().map(|x| (x.shape().to_vec(), x.dtype())));
        ensure!(fits, Transform, "the batching rule of {} gives other shapes or types than its shape rule", op.name());
        Ok(results.into())
    }

    fn mark(&self, mark: &Mark) -> Result<Values<Array>> {
        let (mut inputs, last) = (self.input_arrays(), self.inputs.len() - 1);
        let Mark::Call { results, pullback } = mark else {
            inputs[last] = self.inputs[last].with_batch_axis(self.size)?;
            return self.remade(Op::Mark(mark.clone()), &inputs);
        };
        let arguments = last - results;
        for (input, result) in inputs[arguments..last].iter_mut().zip(&self.inputs[arguments..]) {
            *input = result.with_batch_axis(self.size)?;
        }
        let mapped = self.inputs[..arguments].iter().map(|argument| argument.mapped).collect();
        let pullback = pullback.clone().map(|pullback| mapped_pullback(pullback, mapped));
        remake(self.old, Op::Mark(Mark::Call { results: *results, pullback }), &inputs, <[usize]>::to_vec)
    }
}

/// The window with all of a new first axis.
fn window_with_batch_axis(window: &Window) -> Box<Window> {
    let mut window = Box::new(window.clone());
    window.starts.insert(0, 0);
    window.steps.insert(0, 1);
    window
}

/// A custom derivative for each example of a batch, summed for the arguments that are not `mapped`.
fn mapped_pullback(pullback: Shared<Pullback>, mapped: Vec<bool>) -> Shared<Pullback> {
    Shared(Arc::new(move |arguments: &[Array], cotangents: &[Array], results: &[Array]| {
        let all = arguments.iter().chain(cotangents).chain(results).zip(mapped.iter().chain(std::iter::repeat(&true)));
        let batch = Batch::new(all.map(|(array, &mapped)| BatchValue { array: array.clone(), mapped }).collect())?;
        let example_arguments = batch.example_arguments();
        let (one, rest) = example_arguments.split_at(arguments.len());
        let pulled = batch.finish(&pullback(one, &rest[..results.len()], &rest[results.len()..])?)?;
        let summed =
            |each: Array, like: &Array| each.reduce(ReduceOp::Sum, &[0])?.cast(like.dtype())?.reshaped(like.shape());
        let finish = |((each, like), &mapped)| if mapped { Ok(each) } else { summed(each, like) };
        pulled.into_iter().zip(arguments).zip(&mapped).map(finish).collect()
    }))
}
