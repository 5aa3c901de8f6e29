//! The derivative of a loop: a loop in the other direction, which carries the cotangents.
//!
//! Its steps read the *residuals* that the forward loop has stacked, which are the carries and the costly values that
//! the derivative needs. Element-wise work is recomputed.

use ferrofuse_ir::BinaryOp;

use super::body::{StepGraph, ValueId};
use super::builder::LoopBuilder;
use super::{Loop, Steps};
use crate::graph::{Mark, Op, Visit};
use crate::ops::working_type;
use crate::transforms::grad::Differentiating;
use crate::transforms::reverse::pull_back;
use crate::transforms::tape::{Tape, zeros_for};
use crate::{Array, Result};

/// A product of at most this depth, such as a weight's gradient for a small batch, is bound by writing its result.
const SHALLOW_PRODUCT: usize = 128;

/// One step of the derivative, on placeholders.
struct Backward {
    builder: LoopBuilder,
    /// The array of each value of the forward step.
    values: Vec<Array>,
    /// The placeholder for the cotangent of each result that has one.
    cotangent_placeholders: Vec<Option<Array>>,
    /// The cotangent of each parameter.
    pulled: Vec<Option<Array>>,
}

impl Loop {
    /// The residuals that a derivative by the traced inputs will need. A loop that stores them need not run again.
    pub(super) fn likely_residuals(&self, inputs: &[Array]) -> Vec<ValueId> {
        let needed: Vec<bool> = inputs.iter().map(|x| x.dtype().is_float() && x.0.trace().is_some()).collect();
        let _not_differentiating = Differentiating::set(false);
        // A body without a derivative is an error only if that is asked for.
        let backward = self.device.scope(|| Backward::trace(self, inputs, &vec![true; self.results.len()], &needed));
        backward.map_or(Vec::new(), |backward| backward.residuals(self))
    }

    /// The cotangents of the `needed` inputs.
    pub(super) fn pull_back(
        &self,
        inputs: &[Array],
        results: &[Array],
        cotangents: &[Option<Array>],
        needed: &[bool],
    ) -> Result<Vec<Option<Array>>> {
        let backward =
            Backward::trace(self, inputs, &cotangents.iter().map(Option::is_some).collect::<Vec<_>>(), needed)?;
        let residuals = backward.residuals(self);
        let stacks = self.stacks(&residuals, inputs, results)?;
        let Backward { mut builder, values, cotangent_placeholders, pulled } = backward;
        residuals.iter().zip(&stacks).for_each(|(&value, stack)| builder.slice_as(stack, &values[value]));

        let mut next = Vec::new();
        for (at, (dummy, given)) in cotangent_placeholders.iter().zip(cotangents).enumerate() {
            let Some(dummy) = dummy else { continue };
            let or_zeros = |cotangent: &Option<Array>| cotangent.clone().map_or_else(|| zeros_for(dummy), Ok);
            if at < self.carries {
                builder.carry_as(&or_zeros(given)?, dummy);
                next.push(or_zeros(&pulled[at])?);
            } else {
                builder.slice_as(&or_zeros(given)?, dummy);
            }
        }
        let mut outputs: Vec<Array> = pulled[self.slices()].iter().flatten().cloned().collect();
        let sources: Vec<Array> = cotangent_placeholders.iter().flatten().cloned().collect();
        let mut sums = Vec::new();
        for term in &pulled[self.slices().end..] {
            let sum =
                term.as_ref().map(|term| ConstantCotangent::new(&sources, term, &mut builder, &mut next, &mut outputs));
            sums.push(sum.transpose()?);
        }

        let (last, stacks) = builder.finish(&next, &outputs)?;
        let (mut carried, mut stacked) = (last.iter().cloned(), stacks.iter().cloned());
        let of_carries =
            cotangent_placeholders[..self.carries].iter().map(|dummy| dummy.as_ref().and_then(|_| carried.next()));
        let of_sequences = pulled[self.slices()].iter().map(|slice| slice.as_ref().and_then(|_| stacked.next()));
        let of_constants = sums.iter().map(|sum| sum.as_ref().map(|sum| sum.total(&last, &stacks)).transpose());
        of_carries.chain(of_sequences).map(Ok).chain(of_constants).collect()
    }

    /// These values in all steps. Unless the loop has stored them all, it runs again.
    fn stacks(&self, values: &[ValueId], inputs: &[Array], results: &[Array]) -> Result<Vec<Array>> {
        if let Some(stacks) = values.iter().map(|&value| self.stack_of(value, inputs, results).cloned()).collect() {
            return Ok(stacks);
        }
        let mut again = Loop { results: self.results[..self.carries].to_vec(), ..self.clone() };
        again.store(values);
        again.stacks(values, inputs, &again.clone().apply(inputs)?)
    }
}

impl Backward {
    fn trace(scan_loop: &Loop, inputs: &[Array], has_cotangent: &[bool], needed: &[bool]) -> Result<Backward> {
        let (body, steps) = (&scan_loop.body, Steps { is_reversed: !scan_loop.steps.is_reversed, ..scan_loop.steps });
        let builder = LoopBuilder::begin(steps, scan_loop.device.clone());
        let placeholder = |value: ValueId| builder.placeholder(body.shape(value), body.dtype(value));
        let parameter = |(value, input): (ValueId, &Array)| {
            if value < scan_loop.slices().end {
                placeholder(value)
            } else {
                input.marked(Mark::Identity, &[], Some(&builder.trace.0)).checked()
            }
        };
        let values = body.apply(inputs.iter().enumerate().map(parameter).collect::<Result<_>>()?)?;

        let is_active = scan_loop.dependents(needed, &|value| body.dtype(value).is_float());
        let active: Vec<ValueId> = (0..inputs.len()).filter(|&value| is_active[value]).collect();
        let sources: Vec<Array> = active.iter().map(|&value| values[value].clone()).collect();
        let dummy = |(&value, &has): (&ValueId, &bool)| (has && is_active[value]).then(|| placeholder(value));
        let placeholders = scan_loop.results.iter().zip(has_cotangent).map(dummy).map(Option::transpose);
        let mut cotangent_placeholders: Vec<Option<Array>> = placeholders.collect::<Result<_>>()?;
        // A carry that gets a cotangent in one step has one in the step before.
        loop {
            let seeds = scan_loop.results.iter().zip(&cotangent_placeholders);
            let seeds = seeds.filter_map(|(&value, cotangent)| Some((values[value].clone(), cotangent.clone()?)));
            let mut pulled = vec![None; inputs.len()];
            active.iter().zip(pull_back(&sources, seeds.collect())?).for_each(|(&value, found)| pulled[value] = found);
            let Some(at) =
                (0..scan_loop.carries).find(|&at| pulled[at].is_some() && cotangent_placeholders[at].is_none())
            else {
                return Ok(Backward { builder, values, cotangent_placeholders, pulled });
            };
            cotangent_placeholders[at] = Some(placeholder(at)?);
        }
    }

    /// The carries, slices and costly values of the forward step that this one reads.
    fn residuals(&self, scan_loop: &Loop) -> Vec<ValueId> {
        let candidates: Vec<ValueId> = (0..scan_loop.slices().end).chain(scan_loop.body.costly_values()).collect();
        let arrays = candidates.iter().map(|&value| &self.values[value]);
        let parameters: Vec<&Array> = arrays.chain(self.cotangent_placeholders.iter().flatten()).collect();
        let graph =
            StepGraph::new(&self.builder.trace.0, &parameters, &self.pulled.iter().flatten().collect::<Vec<_>>());
        candidates.into_iter().enumerate().filter(|&(at, _)| graph.uses(at)).map(|(_, value)| value).collect()
    }
}

/// The sum of a constant's cotangent over all steps.
///
/// Shallow products among its terms are not added up step by step. Their operands are stacked, for one deep product.
struct ConstantCotangent {
    /// The index among the outputs of each such product's two operands, and the views that lead from it to the sum.
    products: Vec<(usize, Views)>,
    /// The index of the carry that adds up the other terms.
    carry: Option<usize>,
    like: Array,
}

/// The op and the shape of each view, the outermost first.
#[derive(Clone, Default)]
struct Views(Vec<(Op, Vec<usize>)>);

impl Views {
    fn of(&self, array: Array) -> Result<Array> {
        self.0.iter().try_rfold(array, |x, (op, shape)| Array::primitive(op.clone(), &[&x], shape, x.dtype()))
    }
}

impl ConstantCotangent {
    /// Adds what the sum of `term`, which follows from `sources`, needs to a step and to its results.
    fn new(
        sources: &[Array],
        term: &Array,
        builder: &mut LoopBuilder,
        next: &mut Vec<Array>,
        outputs: &mut Vec<Array>,
    ) -> Result<ConstantCotangent> {
        let Tape { visits, results, .. } = Tape::new(sources, std::slice::from_ref(term));
        let mut users = vec![0; visits.len()];
        visits.iter().flat_map(|visit| &visit.inputs).for_each(|&input| users[input] += 1);
        // A matrix or its transpose, without transposes that cancel, so that one which has a stack already is recognised.
        let oriented = |mut at: usize, mut is_transposed: bool| {
            while matches!(&visits[at].op, Some(Op::Transpose(order)) if order[..] == [1, 0]) {
                (at, is_transposed) = (visits[at].inputs[0], !is_transposed);
            }
            if is_transposed { visits[at].array.t() } else { visits[at].array.clone() }
        };

        let (mut products, mut others, mut pending) = (Vec::new(), Vec::new(), vec![(results[0], Views::default())]);
        while let Some((at, mut views)) = pending.pop() {
            let Visit { array, op, inputs } = &visits[at];
            match (op.as_ref().filter(|_| users[at] <= 1), &inputs[..]) {
                (Some(view @ (Op::Reshape | Op::Transpose(_))), &[input]) => {
                    views.0.push((view.clone(), array.shape().to_vec()));
                    pending.push((input, views));
                }
                (Some(Op::Binary(BinaryOp::Add)), &[a, b]) => pending.extend([(a, views.clone()), (b, views)]),
                (Some(Op::Matmul), &[lhs, rhs]) if array.ndim() == 2 && visits[rhs].array.dim(0) <= SHALLOW_PRODUCT => {
                    products.push((outputs.len(), views));
                    outputs.extend([oriented(lhs, true), oriented(rhs, false)]);
                }
                _ => others.push(views.of(array.clone())?.cast(working_type(term.dtype()))?),
            }
        }
        let carry = (!others.is_empty()).then_some(next.len());
        if let Some(first) = others.first() {
            let so_far = builder.carry(&zeros_for(first)?)?;
            next.push(others.iter().fold(so_far, |sum, other| sum + other).checked()?);
        }
        Ok(ConstantCotangent { products, carry, like: term.clone() })
    }

    fn total(&self, carries: &[Array], stacks: &[Array]) -> Result<Array> {
        let mut total = self.carry.map(|at| carries[at].clone());
        for (at, views) in &self.products {
            let [lhs, rhs] = [&stacks[*at], &stacks[at + 1]].map(|stack| stack.flatten_axes(0, 1));
            let product = views.of(lhs.t().matmul(&rhs).checked()?)?;
            total = Some(match total {
                Some(before) => before + product,
                None => product,
            });
        }
        total.expect("a sum has a term").checked()?.cast(self.like.dtype())
    }
}
