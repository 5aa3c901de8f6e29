//! The part of a graph that lies between some traced arrays and some results.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use crate::graph::{GraphLock, Op, Recipe, Visit};
use crate::ordering::sort_indices;
use crate::{Array, DType, Result};

/// What stands for a node when a tape is rewritten: one value, or one for each result of a node with several.
pub(crate) type Values<V> = SmallVec<[V; 1]>;

/// Makes the replacement of a node, which applies an op, from its new inputs.
type Rule<'a, V> = dyn Fn(&Array, &Op, &[V]) -> Result<Values<V>> + 'a;

pub(super) struct Tape {
    /// Inputs first. Sources and constants have no op.
    pub visits: Vec<Visit>,
    /// The index of each source, unless no result depends on it.
    pub sources: Vec<Option<usize>>,
    /// The index of each result.
    pub results: Vec<usize>,
}

impl Tape {
    /// The nodes from `sources`, which are distinct, to `results`.
    pub fn new(sources: &[Array], results: &[Array]) -> Tape {
        let numbers: FxHashMap<u64, usize> = sources.iter().enumerate().map(|(number, x)| (x.0.id, number)).collect();
        let first = numbers.keys().copied().min().unwrap_or(u64::MAX);
        let (visits, results) = GraphLock::take().walk(&results.iter().collect::<Vec<_>>(), |node, _| {
            node.id > first && node.trace().is_some() && !numbers.contains_key(&node.id)
        });
        let mut indices = vec![None; sources.len()];
        for (at, visit) in visits.iter().enumerate().filter(|(_, visit)| visit.op.is_none()) {
            if let Some(&number) = numbers.get(&visit.array.0.id) {
                indices[number] = Some(at);
            }
        }
        Tape { visits, sources: indices, results }
    }

    /// The indices of the nodes in the order in which the program made them, which also puts inputs first.
    pub fn program_order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.visits.len()).collect();
        sort_indices(&mut order, &|at| self.visits[at].array.0.id);
        order
    }

    /// The results if the sources are `replaced`. `rule` makes each node that depends on them from its new inputs.
    pub fn rewrite<V: Clone + From<Array>>(&self, replaced: Vec<V>, rule: &Rule<V>) -> Result<Vec<V>> {
        let mut values: Vec<Option<Values<V>>> = vec![None; self.visits.len()];
        for (source, value) in self.sources.iter().zip(replaced) {
            if let Some(at) = *source {
                values[at] = Some(smallvec![value]);
            }
        }
        let value = |values: &[Option<Values<V>>], at: usize, index: usize| match &values[at] {
            Some(values) => values[index].clone(),
            None => V::from(self.visits[at].array.clone()),
        };
        for at in self.program_order() {
            let Visit { array, op: Some(op), inputs } = &self.visits[at] else { continue };
            if inputs.iter().all(|&input| values[input].is_none()) {
                continue;
            }
            values[at] = Some(if let Op::Output(index) = *op {
                smallvec![value(&values, inputs[0], index)]
            } else {
                let inputs: SmallVec<[V; 3]> = inputs.iter().map(|&input| value(&values, input, 0)).collect();
                let _origin = array.0.origin.enter();
                array.device().scope(|| rule(array, op, &inputs))?
            });
        }
        Ok(self.results.iter().map(|&at| value(&values, at, 0)).collect())
    }
}

/// A node like `old` with other inputs. `reshape` gives its shape, or that of each of its results, from the old one.
pub(crate) fn remake(
    old: &Array,
    op: Op,
    inputs: &[Array],
    reshape: impl Fn(&[usize]) -> Vec<usize>,
) -> Result<Values<Array>> {
    remake_with(old, op, inputs, &reshape)
}

fn remake_with(
    old: &Array,
    op: Op,
    inputs: &[Array],
    reshape: &dyn Fn(&[usize]) -> Vec<usize>,
) -> Result<Values<Array>> {
    inputs.iter().try_for_each(Array::check)?;
    let Some(results) = old.0.results.get() else {
        let recipe = Recipe { op, inputs: inputs.iter().cloned().collect() };
        return Ok(smallvec![Array::assemble(recipe, &reshape(old.shape()), old.dtype(), old.device().clone(), None)?]);
    };
    let shapes: Vec<Vec<usize>> = results.iter().map(|result| reshape(&result.shape)).collect();
    let results: Vec<(&[usize], DType)> = shapes.iter().zip(results).map(|(shape, x)| (&shape[..], x.dtype)).collect();
    Ok(Array::primitives(op, &inputs.iter().collect::<Vec<_>>(), &results)?.into())
}

/// Zeros with the shape, type and device of an array.
pub(crate) fn zeros_for(array: &Array) -> Result<Array> {
    array.device().scope(|| Array::literal(0, array.shape(), array.dtype()))
}
