//! Describes the primitives that have tuned kernels as anchors. They read strided views in place if they can.

use ferrofuse_ir::{
    Anchor, Attention, Body, DeltaRule, Layout, Matmul, Packing, Product, Scan, Scatter, Sort, Tensor, Weight,
};

use super::dag::{Dag, Id, Kind, Vertex};
use super::simplify::simplify;
use super::step::{Step, Update};
use super::top_k;
use crate::graph::{AttentionInputs, CustomOp, Op, Shared};
use crate::runtime::CustomCall;

/// The step that computes vertex `id`. Whatever it reads must be stored, which for a view means a copy.
///
/// Attention takes a copy of the views that `is_free_to_copy` names.
pub(super) fn step(dag: &Dag, id: Id, op: &Op, is_free_to_copy: &dyn Fn(Id) -> bool) -> Step {
    let inputs = &dag[id].inputs;
    let strided = |index: usize| operand(dag, inputs[index], Some);
    let rows = |index: usize| operand(dag, inputs[index], as_rows);
    let matrices = |index: usize| operand(dag, inputs[index], as_matrices);
    let image = |index: usize| operand(dag, inputs[index], as_channels_last);
    let mut update = None;
    let anchor = match *op {
        Op::Matmul => {
            let routing = (inputs.len() > 2).then(|| strided(2));
            Anchor::Product(Box::new(Matmul { lhs: matrices(0), rhs: matrices(1), routing, out: id }.into()))
        }
        Op::PackedMatmul(format) => {
            let lhs = operand(dag, inputs[0], |layout| as_rows(layout).and_then(as_matrices));
            let packed = |index: usize| operand(dag, inputs[index], as_whole_rows);
            let end = 2 + format.external_arrays();
            let packing = Packing { format, scales_and_biases: (2..end).map(packed).collect() };
            let routing = (inputs.len() > end).then(|| strided(end));
            let weight = Weight { matrix: packed(1), packing: Some(packing), result: id };
            Anchor::Product(Box::new(Product::plain(lhs, routing, weight)))
        }
        Op::Convolution(ref slides) => {
            let filters = operand(dag, inputs[1], as_filters);
            Anchor::Product(Box::new(Product::convolution(image(0), filters, slides, id)))
        }
        Op::FilterGradient(ref slides) => {
            Anchor::Product(Box::new(Product::filter_gradient(image(0), image(1), slides, id)))
        }
        Op::Attention(ref options) => {
            let heads = |index: usize| {
                if is_free_to_copy(inputs[index]) { operand(dag, inputs[index], |_| None) } else { rows(index) }
            };
            let tensors = (0..inputs.len()).map(|index| if index < 3 { heads(index) } else { strided(index) });
            let AttentionInputs { q, k, v, scales, page_table, lengths, mask, sinks, tables } = options.name(tensors);
            let (out, log_sum_exp) = if options.gives_log_sum_exp { (id + 1, Some(id + 2)) } else { (id, None) };
            Anchor::Attention(Box::new(Attention {
                q,
                k,
                v,
                scales,
                page_table,
                lengths,
                mask,
                score: options.score.clone(),
                tables,
                sinks,
                causal: options.causal,
                window: options.window,
                scale: options.scale,
                out,
                log_sum_exp,
            }))
        }
        Op::DeltaRule { normalizes } => {
            let (out, state) = (id + 1, id + 2);
            update = Some(Update { old: dag.whole(inputs[5]), new: state });
            let (q, k, v, g, beta) = (rows(0), rows(1), rows(2), strided(3), strided(4));
            let (slots, states) = ((inputs.len() > 6).then(|| strided(6)), dag[state].shape[0]);
            Anchor::DeltaRule(Box::new(DeltaRule { q, k, v, g, beta, normalizes, slots, states, state, out }))
        }
        Op::Scan(op) => Anchor::Scan(Box::new(Scan { op, input: strided(0), out: id })),
        Op::ArgSort => Anchor::Sort(Box::new(Sort { input: strided(0), order: id })),
        Op::TopK(k) => Anchor::Map(top_k::body(strided(0), dag[inputs[0]].dtype, k, [id + 1, id + 2])),
        Op::Scatter(combine) => {
            update = Some(Update { old: dag.whole(inputs[0]), new: id });
            let (indices, updates, extent) = (strided(1), strided(2), dag[id].shape[1]);
            Anchor::Scatter(Box::new(Scatter { combine, indices, updates, target: id, extent }))
        }
        Op::Kernel(ref body) => Anchor::Map(bind_user_kernel(dag, id, body)),
        Op::Custom(ref op) => return custom(dag, id, op),
        _ => unreachable!("{op:?} is run by the evaluator or fused into a body"),
    };
    Step::new(anchor, update.as_slice())
}

/// The step of an [`Op::Custom`], which reads each input whole and in row-major order.
fn custom(dag: &Dag, id: Id, op: &Shared<CustomOp>) -> Step {
    let is_result = |vertex: &&Vertex| matches!(vertex.kind, Kind::Op(Op::Output(_))) && vertex.inputs[0] == id;
    let describe = |vertex: &Vertex| (vertex.shape.clone(), vertex.dtype);
    let call = CustomCall {
        op: op.clone(),
        inputs: dag[id].inputs.iter().map(|&input| describe(&dag[input])).collect(),
        results: dag.vertices()[id + 1..].iter().take_while(is_result).map(describe).collect(),
    };
    let results = (id + 1..=id + call.results.len()).collect();
    Step::custom(call, dag[id].inputs.iter().map(|&input| dag.whole(input)).collect(), results)
}

/// The body of an [`Op::Kernel`], with the values and strides of its inputs and results filled in.
fn bind_user_kernel(dag: &Dag, id: Id, body: &Body) -> Body {
    let (inputs, mut body) = (&dag[id].inputs, body.clone());
    for access in body.accesses_mut() {
        let vertex = inputs.get(access.param).copied().unwrap_or_else(|| id + 1 + access.param - inputs.len());
        let layout = dag.layout(vertex);
        let indirect = access.indirect.iter_mut().map(|part| &mut part.stride);
        let direct = access.at.strides.iter_mut().take(layout.shape.len() - indirect.len());
        direct
            .chain(indirect)
            .zip(layout.axes())
            .for_each(|(to, (size, stride))| *to = if size > 1 { stride } else { 0 });
        (access.param, access.at.offset) = (dag.base(vertex), layout.offset);
    }
    simplify(body)
}

/// A vertex as a view of its base if `accept` takes that layout, or else as a row-major copy.
fn operand(dag: &Dag, id: Id, accept: fn(Layout) -> Option<Layout>) -> Tensor {
    match accept(dag.layout(id)) {
        Some(layout) => Tensor { param: dag.base(id), layout },
        None => Tensor { param: id, layout: Layout::contiguous(&dag[id].shape) },
    }
}

/// The layout with a last stride of 1, if it can have that.
fn as_rows(mut layout: Layout) -> Option<Layout> {
    let last = layout.shape.len() - 1;
    let fits = layout.shape[last] == 1 || layout.strides[last] == 1;
    layout.strides[last] = 1;
    fits.then_some(layout)
}

/// The layout of an image, if the groups and the channels of each position are contiguous.
fn as_channels_last(layout: Layout) -> Option<Layout> {
    layout.select(layout.shape.len() - 2..layout.shape.len()).is_contiguous().then_some(layout)
}

/// The layout of filters, if their groups, their outputs or their channels have a stride of 1, for vector loads.
fn as_filters(layout: Layout) -> Option<Layout> {
    let last = layout.shape.len() - 1;
    let has_vectors = [0, 1, last].into_iter().any(|axis| layout.shape[axis] > 1 && layout.strides[axis] == 1);
    (has_vectors || layout.shape[last] == 1).then_some(layout)
}

/// The layout, if it is contiguous and starts a whole number of rows into its memory.
fn as_whole_rows(layout: Layout) -> Option<Layout> {
    let fits = layout.is_contiguous() && layout.offset % layout.shape[layout.shape.len() - 1] as i64 == 0;
    fits.then(|| Layout { offset: layout.offset, ..Layout::contiguous(&layout.shape) })
}

/// The layout as row-major or column-major matrices, if it is one of them.
fn as_matrices(layout: Layout) -> Option<Layout> {
    let last = layout.shape.len() - 1;
    [(last - 1, last), (last, last - 1)].into_iter().find_map(|(major, minor)| {
        let (mut layout, length) = (layout.clone(), layout.shape[minor] as i64);
        if length == 1 {
            layout.strides[minor] = 1;
        }
        if layout.shape[major] == 1 {
            layout.strides[major] = length;
        }
        (layout.strides[minor] == 1 && layout.strides[major] >= length).then_some(layout)
    })
}
