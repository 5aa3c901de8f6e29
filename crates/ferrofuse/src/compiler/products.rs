//! Merges products that share an input, and folds their neighbours into them as a prologue and epilogues.
//!
//! A product of few rows is bound by reading its weights, and every further kernel around it only adds a launch. This
//! pass is what brings a transformer layer down to five kernels, without knowing what a transformer is.

use std::collections::VecDeque;

use ferrofuse_ir::{Anchor, Body, Capabilities, Product, Store};
use rustc_hash::FxHashSet;

use super::space::split_axis;
use super::step::{Schedule, Step, Update};
use super::{Id, tile_epilogue};

/// How many steps away from a product the pass looks, which keeps it linear.
const WINDOW: usize = 48;
/// The most instructions of a prologue, which every thread block repeats.
const MAX_PROLOGUE: usize = 64;
/// The most columns of a result whose loads are checked one by one. A wider product gains nothing by saving a launch.
const MAX_CHECKED_COLUMNS: usize = 1 << 20;
/// The longest row that an epilogue reduces over: a head, or the experts of a token.
const MAX_REDUCED: usize = 512;
/// The longest row that is unrolled to make a pointwise epilogue, such as the taps of a short convolution.
pub(super) const MAX_UNROLLED_ROW: usize = 4;

struct Pass<'a> {
    schedule: &'a mut Schedule,
    device: &'a Capabilities,
    /// For each value, how many steps read it, plus one if the caller wants it.
    readers: Vec<usize>,
    done: Vec<Step>,
    pending: VecDeque<Step>,
}

/// A product under construction.
struct Fused {
    product: Product,
    updates: Vec<Update>,
    /// An upper bound on its parameters. A result that no epilogue has taken yet counts as one.
    params: usize,
}

pub(super) fn fuse_products(schedule: &mut Schedule, live_out: &[Id], device: &Capabilities) {
    let mut unfused: FxHashSet<Id> =
        schedule.steps.iter().filter_map(|step| Some(fusable(step, device)?.weights[0].result)).collect();
    if unfused.is_empty() {
        return;
    }
    let mut readers = vec![0; schedule.values.len()];
    schedule.steps.iter().flat_map(|step| &step.reads).chain(live_out).for_each(|&id| readers[id] += 1);
    let pending = std::mem::take(&mut schedule.steps).into();
    let mut pass = Pass { schedule, device, readers, done: Vec::new(), pending };
    while let Some(step) = pass.pending.pop_front() {
        match fusable(&step, device).filter(|product| unfused.remove(&product.weights[0].result)) {
            Some(product) => pass.fuse(product.clone()),
            None => pass.done.push(step),
        }
    }
    schedule.steps = pass.done;
}

/// The product of a step, if it has nothing fused yet and the device would gain by that.
fn fusable<'a>(step: &'a Step, device: &Capabilities) -> Option<&'a Product> {
    let Anchor::Product(op) = step.anchor()? else { return None };
    let is_plain = op.prologue.is_none() && op.weights.len() == 1 && op.epilogues.is_empty();
    (is_plain && (has_few_rows(op, device) || tile_epilogue::takes_epilogue(op, device))).then_some(op)
}

/// Whether a product takes siblings, a prologue and any epilogues.
fn has_few_rows(op: &Product, device: &Capabilities) -> bool {
    let most_rows = if op.is_linear_layer() {
        device.fused_rows.of(op.is_packed(), op.routing.is_some())
    } else if op.is_transposed_layer() {
        device.fused_rows.transposed
    } else {
        0
    };
    op.rows() <= most_rows
}

impl Pass<'_> {
    fn fuse(&mut self, product: Product) {
        let params = 2 + product.weights[0].tensors().chain(&product.routing).count();
        let mut fused = Fused { product, updates: Vec::new(), params };
        let mut window: Vec<Step> = self.pending.drain(..self.pending.len().min(WINDOW)).collect();
        let few_rows = has_few_rows(&fused.product, self.device);
        if few_rows {
            self.take_siblings(&mut fused, &mut window);
        }
        let earlier = self.take_epilogues(&mut fused, &mut window, few_rows);
        if few_rows {
            self.take_prologue(&mut fused, &earlier);
        }

        let step = Step::new(Anchor::Product(Box::new(fused.product)), &fused.updates);
        earlier.into_iter().chain([step]).chain(window).rev().for_each(|step| self.pending.push_front(step));
    }

    /// Merges in the later products of the same input whose weights are already computed.
    ///
    /// One with a matrix that the product already has is left alone: it is a deliberate recomputation, to save memory.
    fn take_siblings(&mut self, fused: &mut Fused, window: &mut Vec<Step>) {
        let mut unwritten: FxHashSet<Id> = window.iter().flat_map(|step| step.writes.iter().copied()).collect();
        unwritten.insert(fused.product.weights[0].result);
        window.retain(|step| {
            let sibling = fusable(step, self.device).filter(|op| has_few_rows(op, self.device));
            let Some(Product { input, routing, weights, .. }) = sibling else { return true };
            let weight = &weights[0];
            let params = 1 + weight.tensors().count();
            let joins = (input, routing) == (&fused.product.input, &fused.product.routing)
                && (routing.is_none()
                    || weight.matrix.layout.shape[0] == fused.product.weights[0].matrix.layout.shape[0])
                && fused.product.weights.iter().all(|taken| taken.matrix != weight.matrix)
                && weight.tensors().all(|tensor| !unwritten.contains(&tensor.param))
                && fused.params + params <= self.device.max_params;
            if joins {
                [input].into_iter().chain(routing).for_each(|shared| self.readers[shared.param] -= 1);
                fused.params += params;
                fused.product.weights.push(weight.clone());
            }
            !joins
        });
    }

    /// Fuses the steps that consume a result, as epilogues. Returns the steps that must now run before the product.
    fn take_epilogues(&mut self, fused: &mut Fused, window: &mut Vec<Step>, few_rows: bool) -> Vec<Step> {
        let results: Vec<Id> = fused.product.weights.iter().map(|weight| weight.result).collect();
        let mut dependent: FxHashSet<Id> = FxHashSet::default();
        let mut consumers: Vec<Option<&Body>> = Vec::new();
        let mut independent = Vec::new();
        for step in window.iter() {
            let direct = step.reads.iter().any(|id| results.contains(id));
            let indirect = step.reads.iter().any(|id| dependent.contains(id));
            if direct || indirect {
                dependent.extend(&step.writes);
            }
            independent.push(!direct && !indirect);
            let consumes = direct && !indirect && !step.updates.iter().any(|update| results.contains(&update.old));
            consumers.push(step.body().filter(|_| consumes));
        }

        let taken = if few_rows {
            let mut taken = self.take_pointwise(fused, &results, window, &consumers);
            self.take_reducing(fused, &results, window, &consumers, &mut taken);
            taken
        } else {
            self.take_tile_epilogue(fused, window, &consumers)
        };
        for id in results {
            let inside = window.iter().zip(&taken).filter(|&(step, &taken)| taken && step.reads.contains(&id));
            self.schedule.values[id].local = inside.count() == self.readers[id];
        }

        let last_taken = taken.iter().rposition(|&taken| taken).unwrap_or(0);
        let mut earlier = Vec::new();
        for (at, step) in std::mem::take(window).into_iter().enumerate().filter(|&(at, _)| !taken[at]) {
            if independent[at] && at < last_taken { earlier.push(step) } else { window.push(step) }
        }
        earlier
    }

    /// Fuses pointwise epilogues, where they are the only readers of a result. Returns which steps it took.
    fn take_pointwise(
        &self,
        fused: &mut Fused,
        results: &[Id],
        window: &[Step],
        consumers: &[Option<&Body>],
    ) -> Vec<bool> {
        let epilogues: Vec<_> = consumers.iter().map(|body| as_pointwise_epilogue((*body)?, &fused.product)).collect();
        let mut taken = vec![false; window.len()];
        for &result in results {
            let (linked, readers) = linked_results(result, results, window);
            let Some(bodies) = readers.iter().map(|&at| epilogues[at].as_ref()).collect::<Option<Vec<&Body>>>() else {
                continue;
            };
            let all_readers =
                |id: &Id| window.iter().filter(|step| step.reads.contains(id)).count() == self.readers[*id];
            let added: usize = readers.iter().map(|&at| params_excluding(&window[at], &linked)).sum();
            if linked[0] == result
                && linked.iter().all(all_readers)
                && fused.params + added - linked.len() <= self.device.max_params
                && each_column_once(&bodies, &fused.product)
            {
                fused.params = fused.params + added - linked.len();
                fused.product.epilogues.extend(bodies.into_iter().cloned());
                for &at in &readers {
                    fused.updates.extend_from_slice(&window[at].updates);
                    taken[at] = true;
                }
            }
        }
        taken
    }

    /// Fuses the remaining consumers that reduce over short rows, and marks them as `taken`.
    fn take_reducing(
        &self,
        fused: &mut Fused,
        results: &[Id],
        window: &[Step],
        consumers: &[Option<&Body>],
        taken: &mut [bool],
    ) {
        for (at, body) in consumers.iter().enumerate() {
            let Some(body) = body.filter(|body| !taken[at] && is_reducing_epilogue(body, &fused.product)) else {
                continue;
            };
            let added = params_excluding(&window[at], results);
            if fused.params + added <= self.device.max_params {
                fused.params += added;
                fused.product.epilogues.push(body.clone());
                fused.updates.extend_from_slice(&window[at].updates);
                taken[at] = true;
            }
        }
    }

    /// Fuses the only reader of the result, if it is element-wise. Returns which steps it took.
    fn take_tile_epilogue(&self, fused: &mut Fused, window: &[Step], consumers: &[Option<&Body>]) -> Vec<bool> {
        let (result, mut taken) = (fused.product.weights[0].result, vec![false; window.len()]);
        if self.readers[result] == 1
            && let Some((at, body)) = consumers.iter().enumerate().find_map(|(at, body)| Some((at, (*body)?)))
            && fused.params - 1 + params_excluding(&window[at], &[result]) <= self.device.max_params
            && let Some(epilogue) = tile_epilogue::as_epilogue(body, &fused.product)
        {
            fused.product.epilogues.push(epilogue);
            fused.updates.extend_from_slice(&window[at].updates);
            taken[at] = true;
        }
        taken
    }

    /// Fuses the step that produces the input as a prologue, if it is small. It still stores what other steps need.
    fn take_prologue(&mut self, fused: &mut Fused, earlier: &[Step]) {
        let Product { input, routing, weights, epilogues, .. } = &fused.product;
        let id = input.param;
        let Some(back) = self.done.iter().rev().take(WINDOW).position(|step| step.writes.contains(&id)) else { return };
        let at = self.done.len() - 1 - back;
        let step = &self.done[at];
        let Some(body) = step.body() else { return };

        let is_whole = input.layout.is_contiguous() && input.layout.size() == self.schedule.values[id].len;
        let is_small = body.size().max(input.layout.size()) <= self.device.max_prologue_elements;
        let is_simple = body.instrs.len() <= MAX_PROLOGUE && step.updates.is_empty();
        let is_shared = self.readers[id] > 1;
        let stored = step.writes.len() - usize::from(!is_shared);
        let fits = fused.params - 1 + step.reads.len() + stored <= self.device.max_params;
        // What a prologue stores is visible only once the whole product has run.
        let by_weights = weights.iter().flat_map(|weight| weight.tensors()).map(|tensor| tensor.param);
        let updated = fused.updates.iter().map(|update| update.old);
        let by_epilogues = epilogues.iter().flat_map(Body::loads).map(|load| load.param).chain(updated);
        let by_steps = self.done[at + 1..].iter().chain(earlier).flat_map(|step| step.reads.iter().copied());
        let is_needed_sooner = by_weights.chain(by_epilogues).chain(by_steps).any(|read| step.writes.contains(&read));
        if routing.is_some() || is_needed_sooner || !(is_whole && is_small && is_simple && fits) {
            return;
        }

        let mut prologue = body.clone();
        self.done.remove(at);
        if is_shared {
            let local = self.schedule.add_value(id, true);
            let mut copies: Vec<Store> = prologue.stores.iter().filter(|store| store.to.param == id).cloned().collect();
            copies.iter_mut().for_each(|store| store.to.param = local);
            prologue.stores.extend(copies);
            fused.product.input.param = local;
        } else {
            self.schedule.values[id].local = true;
        }
        fused.product.prologue = Some(prologue);
    }
}

/// The results that steps read together with `result`, transitively and in order, and the indices of those steps.
fn linked_results(result: Id, results: &[Id], steps: &[Step]) -> (Vec<Id>, Vec<usize>) {
    let mut linked = vec![result];
    loop {
        let readers: Vec<usize> =
            (0..steps.len()).filter(|&at| steps[at].reads.iter().any(|id| linked.contains(id))).collect();
        let is_linked = |id: &Id| *id == result || readers.iter().any(|&at| steps[at].reads.contains(id));
        let wider: Vec<Id> = results.iter().copied().filter(is_linked).collect();
        if wider.len() == linked.len() {
            return (wider, readers);
        }
        linked = wider;
    }
}

/// How many parameters a step has other than `locals`.
fn params_excluding(step: &Step, locals: &[Id]) -> usize {
    let read = step.body().into_iter().flat_map(Body::loads).map(|access| access.param);
    read.filter(|id| !locals.contains(id)).collect::<FxHashSet<Id>>().len() + step.writes.len()
}

fn width(product: &Product, id: Id) -> Option<usize> {
    product.weights.iter().find(|weight| weight.result == id).map(|weight| weight.width())
}

/// Whether a body reduces over a head or over a token's experts. One that reduces over whole rows of a result makes a
/// better prologue for the next product.
fn is_reducing_epilogue(body: &Body, product: &Product) -> bool {
    let length: usize = body.split_dims().1.iter().product();
    let mut loads = body.loads().filter_map(|load| Some((load, product.weight_of(load)?.width())));
    body.row_axes > 0 && length <= MAX_REDUCED && loads.all(|(load, width)| load.indirect.is_empty() && length < width)
}

/// The body with the product's rows as its first axis, if it has the form of a pointwise epilogue.
fn as_pointwise_epilogue(body: &Body, product: &Product) -> Option<Body> {
    let rows = product.rows();
    let has_short_rows = body.row_axes > 0 && body.split_dims().1.iter().product::<usize>() <= MAX_UNROLLED_ROW;
    let mut body = if has_short_rows && product.routing.is_none() { body.with_rows_unrolled() } else { body.clone() };
    let (first, first_width) = body.loads().find_map(|access| Some((access.clone(), width(product, access.param)?)))?;
    if rows == 1 {
        body.dims.insert(0, 1);
        body.affines_mut().for_each(|at| at.strides.insert(0, 0));
        for access in body.accesses_mut() {
            access.at.strides[0] = width(product, access.param).unwrap_or(0) as i64;
        }
    } else {
        let spans_rows = |(size, stride)| size as i64 * stride == (rows * first_width) as i64 && size % rows == 0;
        let axis = first.at.over(&body.dims).axes().position(spans_rows)?;
        let mut dims = std::mem::take(&mut body.dims);
        let inner = dims[axis] / rows;
        if inner > 1 {
            split_axis(&mut dims, body.affines_mut(), axis, inner);
        }
        dims[..=axis].rotate_right(1);
        body.affines_mut().for_each(|at| at.strides[..=axis].rotate_right(1));
        body.dims = dims;
    }
    let mut columns = 0;
    for (access, width) in body.loads().filter_map(|access| Some((access, width(product, access.param)? as i64))) {
        let (low, high) = access.at.over(&body.dims).select(1..body.dims.len()).span();
        if !access.indirect.is_empty() || access.at.strides[0] != width || low < 0 || high >= width {
            return None;
        }
        columns += 1;
    }
    (body.row_axes == 0 && columns <= Product::MAX_COLUMNS).then_some(body)
}

/// Whether no column of a result is loaded twice, and so would be computed twice.
fn each_column_once(epilogues: &[&Body], product: &Product) -> bool {
    product.weights.iter().all(|weight| {
        let loads = epilogues.iter().flat_map(|body| body.loads().map(move |access| (body, access)));
        let columns: Vec<_> = loads
            .filter(|(_, access)| access.param == weight.result)
            .map(|(body, access)| access.at.over(&body.dims).select(1..body.dims.len()))
            .collect();
        if columns.is_empty() || matches!(&columns[..], [only] if only.is_contiguous()) {
            return true;
        }
        let width = weight.width();
        if width > MAX_CHECKED_COLUMNS {
            return false;
        }
        let mut seen = vec![false; width];
        let mut positions = columns.iter().flat_map(|layout| (0..layout.size()).map(|index| layout.position(index)));
        positions.all(|column| !std::mem::replace(&mut seen[column as usize], true))
    })
}
