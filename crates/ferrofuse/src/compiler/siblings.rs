//! Turns large products that share their input into one, where their weights are adjacent in one buffer.
//!
//! One wide product fills a GPU better than several narrow ones. The results become views of the wide one.

use ferrofuse_ir::{Binding, Capabilities, Layout};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::dag::{Dag, Id, Kind, Vertex};
use crate::graph::Op;
use crate::ordering::{argsort, sort_indices};

/// Widths that are multiples of this keep every row of a merged result aligned.
const WIDTH_UNIT: usize = 8;

/// A product with a weight that is an input, or some whole rows of one, stored as `[width, depth]`.
#[derive(Clone, Copy)]
struct Candidate {
    id: Id,
    input: Id,
    weight: Id,
    offset: i64,
    width: usize,
}

/// The sets of inputs that are whole weights of products with a common input, and so are worth moving into one buffer.
pub(crate) fn sibling_weights(dag: &Dag, device: &Capabilities) -> Vec<Vec<Id>> {
    let whole = |product: &&Candidate| {
        let bytes = dag.size(product.weight) * dag[product.weight].dtype.size();
        dag.size(dag[product.id].inputs[1]) == dag.size(product.weight) && bytes.is_multiple_of(Binding::ALIGNMENT)
    };
    let weights = |products: &[Candidate]| products.iter().filter(whole).map(|product| product.weight).collect();
    candidates(dag, device).chunk_by(|a, b| a.input == b.input).map(weights).collect()
}

/// The DAG with its products merged, and the new id of each vertex.
pub(crate) fn merge_products(dag: &Dag, device: &Capabilities) -> (Dag, Vec<Id>) {
    // For each merged product: the weights of the wide one, and its own first column there.
    let mut merged: FxHashMap<Id, (Layout, i64)> = FxHashMap::default();
    let products = candidates(dag, device);
    let mut order: Vec<usize> = (0..products.len()).collect();
    sort_indices(&mut order, &|at| products[at].offset as u64);
    sort_indices(&mut order, &|at| products[at].weight as u64);
    sort_indices(&mut order, &|at| products[at].input as u64);
    let products: Vec<Candidate> = order.into_iter().map(|at| products[at]).collect();
    let adjacent = |a: &Candidate, b: &Candidate| {
        let depth = dag[a.input].shape[1];
        a.input == b.input && a.weight == b.weight && a.offset + (a.width * depth) as i64 == b.offset
    };
    for run in products.chunk_by(adjacent) {
        let (rows, depth) = (dag[run[0].input].shape[0], dag[run[0].input].shape[1]);
        if run.len() == 1 || rows <= device.fused_rows.dense {
            continue;
        }
        let width = run.iter().map(|product| product.width).sum();
        let wide =
            Layout { shape: smallvec![depth, width], strides: smallvec![1, depth as i64], offset: run[0].offset };
        for product in run {
            merged.insert(product.id, (wide.clone(), (product.offset - wide.offset) / depth as i64));
        }
    }

    let (mut new, mut ids) = (Dag::default(), Vec::<Id>::with_capacity(dag.vertices().len()));
    let mut wide_products: FxHashMap<[Id; 2], Id> = FxHashMap::default();
    for (id, vertex) in dag.vertices().iter().enumerate() {
        let mut copy = Vertex { inputs: vertex.inputs.iter().map(|&input| ids[input]).collect(), ..vertex.clone() };
        ids.push(match (&vertex.kind, merged.get(&id)) {
            (Kind::View(layout), _) => new.view_through(copy.inputs[0], layout),
            (_, Some((weights, column))) => {
                copy.inputs[1] = new.view(new.base(copy.inputs[1]), weights.clone());
                copy.shape[1] = weights.shape[1];
                let part = Layout { shape: vertex.shape.clone(), offset: *column, ..Layout::contiguous(&copy.shape) };
                let wide = *wide_products.entry([copy.inputs[0], copy.inputs[1]]).or_insert_with(|| new.push(copy));
                new.view(wide, part)
            }
            _ => new.push(copy),
        });
    }
    new.take_origins(dag, &ids);
    (new, ids)
}

/// The products that could be merged, sorted by their inputs. There are none unless the device gains from merging.
fn candidates(dag: &Dag, device: &Capabilities) -> Vec<Candidate> {
    let mut products = Vec::new();
    for (id, vertex) in dag.vertices().iter().enumerate().filter(|_| device.merges_products) {
        let (Kind::Op(Op::Matmul), &[input, weights], &[_, width]) =
            (&vertex.kind, &vertex.inputs[..], &vertex.shape[..])
        else {
            continue;
        };
        let (weight, layout) = (dag.base(weights), dag.layout(weights).select([1, 0]));
        if dag.is_input(weight) && layout.is_contiguous() && width.is_multiple_of(WIDTH_UNIT) {
            products.push(Candidate { id, input, weight, offset: layout.offset, width });
        }
    }
    let inputs: Vec<u64> = products.iter().map(|product| product.input as u64).collect();
    argsort(&inputs).into_iter().map(|at| products[at]).collect()
}
