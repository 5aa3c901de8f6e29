//! Builds [`Matvec`]s: merges products of few rows that share an input, and folds their neighbours into them.
//!
//! Such a product is bound by reading its weights, and every further kernel around it only adds a launch. This pass is
//! what brings a transformer layer down to five kernels, without knowing what a transformer is.

use std::collections::VecDeque;

use ferrofuse_ir::{Anchor, Body, Capabilities, Matvec, Tensor, Weight};
use rustc_hash::FxHashSet;

use super::Id;
use super::space::split_axis;
use super::step::{Schedule, Step, copy_body};

/// How many steps away from a product the pass looks, which keeps it linear.
const REACH: usize = 48;
/// The most instructions of a prologue, which every group of threads repeats.
const MAX_PROLOGUE: usize = 64;
/// The most columns of a result whose loads are checked one by one. A wider product gains nothing by saving a launch.
const MAX_CHECKED_COLUMNS: usize = 1 << 20;

struct Pass<'a> {
    schedule: &'a mut Schedule,
    device: &'a Capabilities,
    /// For each value, the steps that read it, and one more if the caller wants it.
    readers: Vec<usize>,
    done: Vec<Step>,
    pending: VecDeque<Step>,
}

/// A matvec under construction.
struct Fused {
    matvec: Matvec,
    inherits: Vec<(Id, Id)>,
    /// At least as many as it will bind. A result that no epilogue has taken yet counts as one.
    params: usize,
}

pub(super) fn fuse_products(schedule: &mut Schedule, pinned: &[Id], device: &Capabilities) {
    if !schedule.steps.iter().any(|step| product(step, device).is_some()) {
        return;
    }
    let mut readers = vec![0; schedule.values.len()];
    schedule.steps.iter().flat_map(|step| &step.reads).chain(pinned).for_each(|&id| readers[id] += 1);
    let pending = std::mem::take(&mut schedule.steps).into();
    let mut pass = Pass { schedule, device, readers, done: Vec::new(), pending };
    while let Some(step) = pass.pending.pop_front() {
        match product(&step, device) {
            Some((input, weight)) => pass.fuse(input, weight),
            None => pass.done.push(step),
        }
    }
    schedule.steps = pass.done;
}

/// The input and the weight of a step that can be a matvec.
fn product(step: &Step, device: &Capabilities) -> Option<(Tensor, Weight)> {
    if let Anchor::PackedMatmul(op) = &step.anchor {
        let suits = op.sizes()[0] <= device.matvec_rows && device.packed.matvec.contains(&op.packing.format);
        let weight = || Weight { matrix: op.matrix.clone(), packing: Some(op.packing.clone()), result: op.out };
        return (suits && op.choice.is_none()).then(|| (op.lhs.clone(), weight()));
    }
    let Anchor::Matmul(matmul) = &step.anchor else { return None };
    let &[rows, _] = &matmul.lhs.layout.shape[..] else { return None };
    let along_depth = matmul.lhs.layout.strides[1] == 1 && matmul.rhs.layout.strides[0] == 1;
    (rows <= device.matvec_rows && along_depth && matmul.choice.is_none()).then(|| {
        let matrix = Tensor { param: matmul.rhs.param, layout: matmul.rhs.layout.select([1, 0]) };
        (matmul.lhs.clone(), Weight::dense(matrix, matmul.out))
    })
}

impl Pass<'_> {
    fn fuse(&mut self, input: Tensor, weight: Weight) {
        let params = 2 + weight.tensors().count();
        let matvec = Matvec { prologue: None, input, weights: vec![weight], epilogues: Vec::new() };
        let mut fused = Fused { matvec, inherits: Vec::new(), params };
        let mut near: Vec<Step> = self.pending.drain(..self.pending.len().min(REACH)).collect();
        self.take_siblings(&mut fused, &mut near);
        let earlier = self.take_epilogues(&mut fused, &mut near);
        self.store_other_results(&mut fused);
        self.take_prologue(&mut fused);

        let step = Step::new(Anchor::Matvec(Box::new(fused.matvec)), fused.inherits);
        earlier.into_iter().chain([step]).chain(near).rev().for_each(|step| self.pending.push_front(step));
    }

    /// Takes in the later products of the same input whose weights are there already.
    ///
    /// One that repeats a matrix is a recomputation, which is there so that its result need not be held until then.
    fn take_siblings(&mut self, fused: &mut Fused, near: &mut Vec<Step>) {
        let mut unwritten: FxHashSet<Id> = near.iter().flat_map(|step| step.writes.iter().copied()).collect();
        unwritten.insert(fused.matvec.weights[0].result);
        near.retain(|step| {
            let Some((input, weight)) = product(step, self.device) else { return true };
            let params = 1 + weight.tensors().count();
            let joins = input == fused.matvec.input
                && fused.matvec.weights.iter().all(|taken| taken.matrix != weight.matrix)
                && weight.tensors().all(|tensor| !unwritten.contains(&tensor.param))
                && fused.params + params <= self.device.max_params;
            if joins {
                self.readers[input.param] -= 1;
                fused.params += params;
                fused.matvec.weights.push(weight);
            }
            !joins
        });
    }

    /// Takes in the steps that use up a result. Returns the steps that must now run before the matvec.
    fn take_epilogues(&mut self, fused: &mut Fused, near: &mut Vec<Step>) -> Vec<Step> {
        let results: Vec<Id> = fused.matvec.weights.iter().map(|weight| weight.result).collect();
        let mut dependent: FxHashSet<Id> = FxHashSet::default();
        let mut epilogues: Vec<Option<Body>> = Vec::new();
        let mut independent = Vec::new();
        for step in near.iter() {
            let direct = step.reads.iter().any(|id| results.contains(id));
            let indirect = step.reads.iter().any(|id| dependent.contains(id));
            if direct || indirect {
                dependent.extend(&step.writes);
            }
            independent.push(!direct && !indirect);
            let consumes = direct && !indirect && !step.inherits.iter().any(|(old, _)| results.contains(old));
            epilogues.push(step.body().filter(|_| consumes).and_then(|body| as_epilogue(body, &fused.matvec)));
        }

        let mut taken = vec![false; near.len()];
        for &result in &results {
            let (linked, readers) = linked_results(result, &results, near);
            let Some(bodies) = readers.iter().map(|&at| epilogues[at].as_ref()).collect::<Option<Vec<&Body>>>() else {
                continue;
            };
            let all_readers = |id: &Id| near.iter().filter(|step| step.reads.contains(id)).count() == self.readers[*id];
            let named: usize = readers.iter().map(|&at| params_beside(&near[at], &linked)).sum();
            if linked[0] == result
                && linked.iter().all(all_readers)
                && fused.params + named - linked.len() <= self.device.max_params
                && each_column_once(&bodies, &fused.matvec)
            {
                fused.params = fused.params + named - linked.len();
                fused.matvec.epilogues.extend(bodies.into_iter().cloned());
                fused.inherits.extend(readers.iter().flat_map(|&at| near[at].inherits.iter().copied()));
                readers.iter().for_each(|&at| taken[at] = true);
                linked.iter().for_each(|&id| self.schedule.values[id].local = true);
            }
        }

        let last_taken = taken.iter().rposition(|&taken| taken).unwrap_or(0);
        let mut earlier = Vec::new();
        for (at, step) in std::mem::take(near).into_iter().enumerate().filter(|&(at, _)| !taken[at]) {
            if independent[at] && at < last_taken { earlier.push(step) } else { near.push(step) }
        }
        earlier
    }

    /// Gives each result that other steps need an epilogue that stores it.
    fn store_other_results(&mut self, fused: &mut Fused) {
        let rows = fused.matvec.input.layout.shape[0];
        for weight in &mut fused.matvec.weights {
            if self.schedule.is_stored(weight.result) {
                let (stored, shape) = (weight.result, [rows, weight.matrix.layout.shape[0]]);
                weight.result = self.schedule.add_value(stored, true);
                fused.matvec.epilogues.push(copy_body(weight.result, stored, &shape, &self.schedule.values));
            }
        }
    }

    /// Takes in the step that makes the input, if that is small and nothing else needs it.
    fn take_prologue(&mut self, fused: &mut Fused) {
        let Matvec { input, weights, .. } = &fused.matvec;
        let id = input.param;
        let read_elsewhere =
            self.readers[id] != 1 || weights.iter().flat_map(Weight::tensors).any(|tensor| tensor.param == id);
        let whole = input.layout.is_contiguous() && input.layout.size() == self.schedule.values[id].len;
        let Some(back) = self.done.iter().rev().take(REACH).position(|step| step.writes == [id]) else { return };
        let at = self.done.len() - 1 - back;
        let step = &self.done[at];
        let small = |body: &&Body| body.size() <= self.device.prologue_elements && body.instrs.len() <= MAX_PROLOGUE;
        let fits = step.inherits.is_empty()
            && fused.params - 1 + step.reads.len() <= self.device.max_params
            && input.layout.size() <= self.device.prologue_elements;
        if let Some(body) = step.body().filter(small).filter(|_| whole && fits && !read_elsewhere) {
            fused.matvec.prologue = Some(body.clone());
            self.schedule.values[id].local = true;
            self.done.remove(at);
        }
    }
}

/// The results that steps read together with `result`, at any remove and in their own order, and those steps' places.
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

/// The parameters that a step has besides `locals`.
fn params_beside(step: &Step, locals: &[Id]) -> usize {
    let read = step.body().into_iter().flat_map(Body::loads).map(|access| access.param);
    read.filter(|id| !locals.contains(id)).collect::<FxHashSet<Id>>().len() + step.writes.len()
}

fn width(matvec: &Matvec, id: Id) -> Option<usize> {
    matvec.weights.iter().find(|weight| weight.result == id).map(|weight| weight.matrix.layout.shape[0])
}

/// The body with the matvec's rows as its first axis, if it has the form of an epilogue.
fn as_epilogue(body: &Body, matvec: &Matvec) -> Option<Body> {
    let rows = matvec.input.layout.shape[0];
    let (first, first_width) = body.loads().find_map(|access| Some((access, width(matvec, access.param)?)))?;
    let mut body = body.clone();
    if rows == 1 {
        body.dims.insert(0, 1);
        body.affines_mut().for_each(|at| at.strides.insert(0, 0));
        for access in body.accesses_mut() {
            access.at.strides[0] = width(matvec, access.param).unwrap_or(0) as i64;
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
    for (access, width) in body.loads().filter_map(|access| Some((access, width(matvec, access.param)? as i64))) {
        let (low, high) = access.at.over(&body.dims).select(1..body.dims.len()).span();
        if !access.indirect.is_empty() || access.at.strides[0] != width || low < 0 || high >= width {
            return None;
        }
        columns += 1;
    }
    (body.row_axes == 0 && columns <= Matvec::MAX_COLUMNS).then_some(body)
}

/// Whether no column of a result is loaded twice, and so would be computed twice.
fn each_column_once(epilogues: &[&Body], matvec: &Matvec) -> bool {
    matvec.weights.iter().all(|weight| {
        let loads = epilogues.iter().flat_map(|body| body.loads().map(move |access| (body, access)));
        let columns: Vec<_> = loads
            .filter(|(_, access)| access.param == weight.result)
            .map(|(body, access)| access.at.over(&body.dims).select(1..body.dims.len()))
            .collect();
        if columns.is_empty() || matches!(&columns[..], [only] if only.is_contiguous()) {
            return true;
        }
        let width = weight.matrix.layout.shape[0];
        if width > MAX_CHECKED_COLUMNS {
            return false;
        }
        let mut seen = vec![false; width];
        let mut positions = columns.iter().flat_map(|layout| (0..layout.size()).map(|index| layout.position(index)));
        positions.all(|column| !std::mem::replace(&mut seen[column as usize], true))
    })
}
