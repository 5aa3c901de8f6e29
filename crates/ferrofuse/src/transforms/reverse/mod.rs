//! The backward pass: carries cotangents from results to sources, by one VJP rule for each primitive.
//!
//! Rules are written in ops, so what they build fuses and can be transformed again.

mod convolution;
mod elementwise;
mod index;
mod matmul;
mod reduce;
mod slices;

use ferrofuse_ir::{Dims, ReduceOp, UnaryOp};
use rustc_hash::FxHashMap;

use self::slices::{Cleared, SliceCotangents};
use super::checkpoint::recompute;
use super::grad::{matching, or_zeros};
use super::tape::Tape;
use crate::error::bail;
use crate::fast::rules;
use crate::graph::{Mark, Op, Pullback, Visit};
use crate::ops::inverse_permutation;
use crate::{Array, Result};

/// The cotangent of each source, given `seeds`: results with their cotangents. `None` stands for zeros.
pub(super) fn pull_back(sources: &[Array], seeds: Vec<(Array, Array)>) -> Result<Vec<Option<Array>>> {
    let (results, cotangents): (Vec<Array>, Vec<Array>) = seeds.into_iter().unzip();
    let tape = Tape::new(sources, &results);
    let mut pass = Pass::new(&tape);
    for (&at, cotangent) in tape.results.iter().zip(cotangents) {
        pass.add(at, cotangent)?;
    }
    for at in tape.program_order().into_iter().rev() {
        if let (true, Visit { array, op: Some(op), .. }) = (pass.active[at], &tape.visits[at]) {
            let _origin = array.0.origin.of_gradient().enter();
            array.device().scope(|| pass.step(TapeNode { tape: &tape, at }, op))?;
        }
    }
    tape.sources.iter().map(|source| source.map_or(Ok(None), |at| pass.take(at))).collect()
}

/// A node of a tape, as a rule sees it.
#[derive(Clone, Copy)]
struct TapeNode<'a> {
    tape: &'a Tape,
    at: usize,
}

impl<'a> TapeNode<'a> {
    fn array(self) -> &'a Array {
        &self.tape.visits[self.at].array
    }

    fn op(self) -> Option<&'a Op> {
        self.tape.visits[self.at].op.as_ref()
    }

    fn input_indices(self) -> &'a [usize] {
        &self.tape.visits[self.at].inputs
    }

    fn operand(self, index: usize) -> TapeNode<'a> {
        TapeNode { at: self.input_indices()[index], ..self }
    }

    fn input(self, index: usize) -> &'a Array {
        self.operand(index).array()
    }

    fn inputs(self) -> Vec<Array> {
        (0..self.input_indices().len()).map(|index| self.input(index).clone()).collect()
    }
}

struct Pass<'a> {
    tape: &'a Tape,
    /// Whether a gradient can pass from each node to a source.
    active: Vec<bool>,
    /// What has arrived at each node so far, other than through slices.
    sums: Vec<Option<Array>>,
    of_slices: FxHashMap<usize, SliceCotangents>,
    cleared: Cleared,
    /// For a node with several results, the cotangent of each.
    of_results: FxHashMap<usize, Vec<Option<Array>>>,
}

/// The inputs that a gradient of a node passes to.
fn differentiable(Visit { array, op, inputs }: &Visit) -> &[usize] {
    match op {
        Some(Op::Mark(Mark::Call { .. })) => inputs,
        _ if array.0.results.get().is_some() => inputs,
        _ if !array.dtype().is_float() => &[],
        Some(Op::Mark(Mark::StopGradient) | Op::Unary(UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round)) => &[],
        Some(Op::Mark(Mark::Identity | Mark::NoCse)) => &inputs[inputs.len() - 1..],
        _ => inputs,
    }
}

fn accumulate(sum: &mut Option<Array>, term: Array) -> Result<()> {
    let total = match sum.take() {
        Some(before) => before + term,
        None => term,
    };
    sum.insert(total).check()
}

impl<'a> Pass<'a> {
    fn new(tape: &'a Tape) -> Pass<'a> {
        let mut active = vec![false; tape.visits.len()];
        tape.sources.iter().flatten().for_each(|&at| active[at] = tape.visits[at].array.dtype().is_float());
        for (at, visit) in tape.visits.iter().enumerate().filter(|(_, visit)| visit.op.is_some()) {
            active[at] = differentiable(visit).iter().any(|&input| active[input]);
        }
        Pass {
            tape,
            sums: vec![None; active.len()],
            active,
            of_slices: FxHashMap::default(),
            cleared: Cleared::default(),
            of_results: FxHashMap::default(),
        }
    }

    fn add(&mut self, at: usize, cotangent: Array) -> Result<()> {
        cotangent.check()?;
        if !self.active[at] {
            return Ok(());
        }
        let array = &self.tape.visits[at].array;
        debug_assert_eq!((array.shape(), array.dtype()), (cotangent.shape(), cotangent.dtype()));
        accumulate(&mut self.sums[at], cotangent.transfer(array.device())?)
    }

    /// The whole cotangent of a node, once all of its users have been visited.
    fn take(&mut self, at: usize) -> Result<Option<Array>> {
        if let Some(slices) = self.of_slices.remove(&at) {
            self.add(at, slices.padded)?;
        }
        Ok(self.sums[at].take())
    }

    /// Propagates the cotangent of a node to its inputs.
    fn step(&mut self, node: TapeNode, op: &Op) -> Result<()> {
        if let Some(cotangents) = self.of_results.remove(&node.at) {
            return self.step_jointly(node, op, cotangents);
        }
        let Some(g) = self.take(node.at)? else { return Ok(()) };
        let input_indices = node.input_indices();
        match op {
            Op::Output(index) | Op::Mark(Mark::Result(index)) => {
                let cotangents = self.of_results.entry(input_indices[0]).or_default();
                cotangents.resize(cotangents.len().max(index + 1), None);
                accumulate(&mut cotangents[*index], g)
            }
            Op::Mark(_) => self.add(input_indices[input_indices.len() - 1], g),
            Op::Slice(window) => self.slice(node, window, g),
            Op::SliceUpdate(window) => self.slice_update(node, window, g),
            Op::Attention(_) => self.step_jointly(node, op, vec![Some(g)]),
            _ => (0..input_indices.len()).try_for_each(|index| {
                if !self.active[input_indices[index]] {
                    return Ok(());
                }
                let (target, cotangent) = match op {
                    Op::Matmul => matmul::cotangent(node, index, &g)?,
                    _ => (node.operand(index), cotangent(node, op, index, &g)?),
                };
                self.add(target.at, cotangent)
            }),
        }
    }

    /// Applies a rule that gives the cotangents of all inputs at once.
    fn step_jointly(&mut self, node: TapeNode, op: &Op, mut cotangents: Vec<Option<Array>>) -> Result<()> {
        let inputs = node.inputs();
        let needed: Vec<bool> = node.input_indices().iter().map(|&at| self.active[at]).collect();
        let pulled = match (op, &cotangents[..]) {
            (Op::Attention(options), cotangents) => rules::attention_vjp(options, &inputs, cotangents, &needed)?,
            (Op::TopK(k), [Some(g), ..]) => {
                let (_, positions) = inputs[0].topk(*k, 1);
                vec![Some(index::gather(&[1], &inputs[0], &[positions], g)?)]
            }
            (Op::DeltaRule { normalizes }, _) => {
                cotangents.resize(2, None);
                let whole = or_zeros(cotangents, &[inputs[2].clone(), inputs[5].clone()])?;
                let vjp = if *normalizes { rules::normalized_delta_rule_vjp } else { rules::delta_rule_vjp };
                let vjp = |inputs: &[Array], cotangents: [&Array; 2]| vjp(inputs, cotangents, &needed[..6]);
                match inputs.get(6) {
                    Some(slots) => rules::Slots::new(slots, &inputs[5]).vjp(&inputs, [&whole[0], &whole[1]], vjp)?,
                    None => vjp(&inputs, [&whole[0], &whole[1]])?,
                }
            }
            (Op::Custom(op), _) => {
                let results = node.array().results_of_custom();
                cotangents.resize(results.len(), None);
                let pulled = op.vjp(&inputs, &results, &cotangents, &needed)?.into_iter().zip(&inputs);
                let checked = |(g, input): (Option<Array>, &Array)| match g {
                    Some(g) => Ok(matching(std::slice::from_ref(input), vec![g.checked()?], "cotangent")?.pop()),
                    None => Ok(None),
                };
                pulled.map(checked).collect::<Result<_>>()?
            }
            (Op::Mark(Mark::Call { results, pullback }), _) => {
                cotangents.resize(*results, None);
                let (arguments, results) = inputs[..inputs.len() - 1].split_at(inputs.len() - 1 - results);
                match pullback {
                    Some(pullback) => custom(node.array(), &**pullback, arguments, results, cotangents)?,
                    None => recompute(arguments, &needed[..arguments.len()], results, &cotangents)?,
                }
            }
            _ => bail!(Transform, "a kernel of your own has no derivative: give it one with `custom_vjp`"),
        };
        let add =
            if matches!(op, Op::Mark(Mark::Call { pullback: None, .. })) { Pass::add_in_place } else { Pass::add };
        node.input_indices().iter().zip(pulled).try_for_each(|(&at, g)| g.map_or(Ok(()), |g| add(self, at, g)))
    }
}

/// The cotangents of a custom call's arguments and then of its results, which lead on to what its function captured.
fn custom(
    call: &Array,
    pullback: &Pullback,
    arguments: &[Array],
    results: &[Array],
    cotangents: Vec<Option<Array>>,
) -> Result<Vec<Option<Array>>> {
    let pulled = pullback(arguments, &or_zeros(cotangents.clone(), results)?, &call.results_of_call(results)?)?;
    Ok(pulled.into_iter().map(Some).chain(cotangents).collect())
}

/// The cotangent of one input of a node whose own is `g`.
fn cotangent(node: TapeNode, op: &Op, index: usize, g: &Array) -> Result<Array> {
    let x = node.input(index);
    match op {
        Op::Copy | Op::Transfer => Ok(g.clone()),
        Op::Cast => g.cast(x.dtype()),
        Op::Bitcast if x.dtype() == g.dtype() => Ok(g.clone()),
        Op::Bitcast => bail!(Transform, "a bitcast from {} to {} has no derivative", x.dtype(), g.dtype()),
        Op::Unary(op) => elementwise::unary(*op, x, node.array(), g),
        Op::Binary(op) => elementwise::binary(*op, node, index, g),
        Op::Select => elementwise::select(node.input(0), index, g),
        Op::Reshape => g.reshaped(x.shape()),
        Op::Transpose(order) => Ok(g.transpose(inverse_permutation(order))),
        Op::Broadcast => g.reduce(ReduceOp::Sum, &repeated_axes(x.shape(), g.shape()))?.reshaped(x.shape()),
        Op::Reduce(op, axes) => reduce::reduction(*op, axes, x, node.array(), g),
        Op::Scan(op) => reduce::scan(*op, x, node.array(), g),
        Op::Convolution(slides) => convolution::convolution(slides, node, index, g),
        Op::FilterGradient(slides) => convolution::of_filter_gradient(slides, node, index, g),
        Op::Gather(axes) => index::gather(axes, x, &node.inputs()[1..], g),
        Op::Put(axes) => index::put(axes, node, index, g),
        Op::Scatter(combine) => index::scatter(*combine, node, index, g),
        _ => bail!(Transform, "{op:?} has no derivative"),
    }
}

/// The axes of `to` along which broadcasting repeats an array of the shape `from`.
fn repeated_axes(from: &[usize], to: &[usize]) -> Dims {
    let added = to.len() - from.len();
    (0..to.len()).filter(|&axis| to[axis] != axis.checked_sub(added).map_or(1, |axis| from[axis])).collect()
}
