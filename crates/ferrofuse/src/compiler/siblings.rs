//! Turns large products that share their input into one, where their weights lie one after another.
//!
//! One wide product fills a GPU better than several narrow ones. The results become views of the wide one.

use std::collections::BTreeMap;

use ferrofuse_ir::{Binding, Capabilities, Layout};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::flow::{Flow, Id, Kind, Vertex};
use crate::graph::Op;

/// Widths that are multiples of this keep every row of a merged result aligned.
const WIDTH_UNIT: usize = 8;

/// A product with a weight that is an input, or some whole rows of one, stored as `[width, depth]`.
struct Product {
    id: Id,
    weight: Id,
    offset: i64,
    width: usize,
}

/// The sets of inputs that are whole weights of products with a common input, and so are worth laying side by side.
pub(crate) fn sibling_weights(flow: &Flow, device: &Capabilities) -> Vec<Vec<Id>> {
    let whole = |product: &Product| {
        let bytes = flow.size(product.weight) * flow[product.weight].dtype.size();
        flow.size(flow[product.id].inputs[1]) == flow.size(product.weight) && bytes.is_multiple_of(Binding::ALIGNMENT)
    };
    let weights = |products: Vec<Product>| products.into_iter().filter(whole).map(|product| product.weight).collect();
    by_input(flow, device).into_values().map(weights).collect()
}

/// The flow with its products merged, and the new id of each vertex.
pub(crate) fn merge_products(flow: &Flow, device: &Capabilities) -> (Flow, Vec<Id>) {
    // For each merged product: the weights of the wide one, and its own first column there.
    let mut merged: FxHashMap<Id, (Layout, i64)> = FxHashMap::default();
    for (input, mut products) in by_input(flow, device) {
        let (rows, depth) = (flow[input].shape[0], flow[input].shape[1]);
        products.sort_by_key(|product| (product.weight, product.offset));
        let adjacent =
            |a: &Product, b: &Product| a.weight == b.weight && a.offset + (a.width * depth) as i64 == b.offset;
        for run in products.chunk_by(adjacent).filter(|run| run.len() > 1 && rows > device.fused_rows.dense) {
            let width = run.iter().map(|product| product.width).sum();
            let wide =
                Layout { shape: smallvec![depth, width], strides: smallvec![1, depth as i64], offset: run[0].offset };
            merged.extend(
                run.iter().map(|product| (product.id, (wide.clone(), (product.offset - wide.offset) / depth as i64))),
            );
        }
    }

    let (mut new, mut ids) = (Flow::default(), Vec::<Id>::with_capacity(flow.vertices().len()));
    let mut wide_products: FxHashMap<[Id; 2], Id> = FxHashMap::default();
    for (id, vertex) in flow.vertices().iter().enumerate() {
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
    new.take_origins(flow, &ids);
    (new, ids)
}

fn by_input(flow: &Flow, device: &Capabilities) -> BTreeMap<Id, Vec<Product>> {
    let mut products: BTreeMap<Id, Vec<Product>> = BTreeMap::new();
    for (id, vertex) in flow.vertices().iter().enumerate().filter(|_| device.merges_products) {
        let (Kind::Op(Op::Matmul), &[input, weights], &[_, width]) =
            (&vertex.kind, &vertex.inputs[..], &vertex.shape[..])
        else {
            continue;
        };
        let (weight, layout) = (flow.base(weights), flow.layout(weights).select([1, 0]));
        if flow.is_input(weight) && layout.is_contiguous() && width.is_multiple_of(WIDTH_UNIT) {
            products.entry(input).or_default().push(Product { id, weight, offset: layout.offset, width });
        }
    }
    products
}
