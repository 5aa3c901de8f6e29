//! Hoists a body to just after the last step that it depends on, and merges the two if they fit in one kernel.
//!
//! Topological order delays a result that nothing else uses, such as new state or an optimizer's update, until the end,
//! and keeps its inputs alive that long. It also leaves bodies separate that read the same elements or are too small to
//! be worth a launch each.

use ferrofuse_ir::{Access, Anchor, Body, Capabilities, Layout};
use rustc_hash::FxHashMap;

use super::Id;
use super::simplify::merge_bodies;
use super::space::split_axis;
use super::step::{Schedule, Step, Update};
use crate::ordering::sort_and_dedup;

/// Computing this many points early takes negligible memory.
const FEW_POINTS: usize = 1 << 14;
/// The longest row that is unrolled, such as the weights of a token's experts.
const SHORT_ROW: usize = 16;
/// The most instructions of a merged body.
const MAX_INSTRS: usize = 256;

/// Where a step runs in the new order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    /// The old index of the step itself if it stayed, or else of the step that it was hoisted behind.
    behind: usize,
    /// 0 for a step that stayed, and its old index for a hoisted one.
    order: usize,
}

/// `updates` are the inputs whose memory a result will take over.
pub(super) fn hoist(schedule: &mut Schedule, updates: &[Update], device: &Capabilities) {
    if schedule.steps.len() < 2 {
        return;
    }
    let replaced: FxHashMap<Id, Id> = updates.iter().map(|update| (update.new, update.old)).collect();
    let mut is_read = vec![false; schedule.values.len()];
    schedule.steps.iter().flat_map(|step| &step.reads).for_each(|&id| is_read[id] = true);
    // For each value, indices into `steps`.
    let (mut writer, mut last_reader) = (vec![None; is_read.len()], vec![None; is_read.len()]);
    let mut steps: Vec<Step> = Vec::with_capacity(schedule.steps.len());
    let mut positions: Vec<Position> = Vec::with_capacity(schedule.steps.len());
    for (index, step) in std::mem::take(&mut schedule.steps).into_iter().enumerate() {
        // A step also depends on the readers of what it may overwrite, or it could not run in place.
        let is_like_a_result =
            |&&old: &&Id| step.writes.iter().any(|&new| schedule.values[new] == schedule.values[old]);
        let overwritten =
            step.reads.iter().filter(is_like_a_result).chain(step.writes.iter().filter_map(|new| replaced.get(new)));
        let dependencies = step.reads.iter().map(|&id| writer[id]).chain(overwritten.map(|&id| last_reader[id]));
        let latest: Option<usize> = dependencies.flatten().max_by_key(|&at: &usize| positions[at]);

        let is_result = step.body().is_some() && !step.writes.iter().any(|&id| is_read[id]);
        let is_small = step.body().is_some_and(|body| body.size() <= FEW_POINTS);
        let partner = latest.filter(|&at| is_result || is_small || at + 1 == steps.len());
        let merged = partner.and_then(|at| Some((at, merge(&steps[at], &step, device)?)));
        let at = merged.as_ref().map_or(steps.len(), |&(at, _)| at);
        let position = match (&merged, latest) {
            (Some(_), _) => positions[at],
            (None, Some(latest)) if is_result => Position { behind: positions[latest].behind, order: index },
            _ => Position { behind: index, order: 0 },
        };
        step.writes.iter().for_each(|&id| writer[id] = Some(at));
        for &id in &step.reads {
            if last_reader[id].is_none_or(|last| last < steps.len() && positions[last] < position) {
                last_reader[id] = Some(at);
            }
        }
        match merged {
            Some((_, both)) => steps[at] = both,
            None => {
                steps.push(step);
                positions.push(position);
            }
        }
    }
    // The steps behind one step were pushed in their `order`, which a stable sort keeps.
    let keys: Vec<u64> = positions.iter().map(|position| position.behind as u64).collect();
    schedule.steps = steps;
    schedule.sort_steps(&keys);
}

/// One step that does the work of two, if each point of the second reads only what the same point of the first stores.
fn merge(first: &Step, second: &Step, device: &Capabilities) -> Option<Step> {
    let (a, b) = (first.body()?, second.body()?);
    let unrolled = unrolled_per_row(b, a);
    let b = unrolled.as_ref().unwrap_or(b);
    let mut values: Vec<Id> = [&first.reads, &first.writes, &second.reads, &second.writes].map(|ids| &ids[..]).concat();
    sort_and_dedup(&mut values);
    let fits =
        a.size() == b.size() && a.instrs.len() + b.instrs.len() <= MAX_INSTRS && values.len() <= device.max_params;
    let touches = |id: &Id| first.reads.contains(id) || first.writes.contains(id);
    if !fits || second.updates.iter().any(|update| touches(&update.old)) {
        return None;
    }
    // A pointwise body takes on the rows of a reduction only to save a launch.
    let adapts = b.row_axes == 0 && (a.row_axes == 0 || b.size() <= FEW_POINTS);
    let (a, mut b) =
        if adapts { (with_axes_split_like(a, b), with_axes_split_like(b, a)) } else { (a.clone(), b.clone()) };
    if adapts {
        b.row_axes = a.row_axes;
    }
    let is_partial = |id: Id| first.updates.iter().any(|update| update.new == id);
    let is_forwardable = |load: &Access| {
        !is_partial(load.param) && load.indirect.is_empty() && a.stores.iter().any(|store| store.to == *load)
    };
    let is_pointwise = b.loads().filter(|load| first.writes.contains(&load.param)).all(is_forwardable);
    if !is_pointwise || a.dims != b.dims || a.row_axes != b.row_axes {
        return None;
    }
    let updates = [&first.updates[..], &second.updates].concat();
    Some(Step::new(Anchor::Map(merge_bodies(a, b)), &updates))
}

/// A body with few points for each row of `other`, as work that is done once for each of those rows.
fn unrolled_per_row(body: &Body, other: &Body) -> Option<Body> {
    let (outer, row) = other.split_dims();
    let length = body.size() / outer.iter().product::<usize>();
    let is_short = (1..=SHORT_ROW).contains(&length) && length < row.iter().product();
    if !is_short || length * body.instrs.len() > MAX_INSTRS {
        return None;
    }
    let short_rows = Body { dims: [outer, &[length]].concat().into(), ..Body::default() };
    let mut body = if body.row_axes == 0 { with_axes_split_like(body, &short_rows) } else { body.clone() };
    if length == 1 && body.row_axes == 0 {
        body.dims.push(1);
        body.affines_mut().for_each(|at| at.strides.push(0));
    }
    (body.dims == short_rows.dims && body.row_axes <= 1).then(|| {
        let mut unrolled = Body { row_axes: 1, ..body }.with_rows_unrolled();
        unrolled.affines_mut().for_each(|at| at.strides.resize(other.dims.len(), 0));
        Body { dims: other.dims.clone(), row_axes: other.row_axes, ..unrolled }
    })
}

/// The body with its axes split at the boundaries between those of `other`, as far as their sizes divide.
fn with_axes_split_like(body: &Body, other: &Body) -> Body {
    let (mut body, mut dims) = (body.clone(), body.dims.clone());
    for boundary in Layout::contiguous(&other.dims).strides.iter().map(|&stride| stride as usize) {
        let strides = Layout::contiguous(&dims).strides;
        let Some(axis) = strides.iter().position(|&stride| stride as usize <= boundary) else { continue };
        let (stride, inner) = (strides[axis] as usize, boundary / strides[axis] as usize);
        if inner > 1 && boundary.is_multiple_of(stride) && dims[axis].is_multiple_of(inner) {
            body.row_axes += usize::from(axis >= dims.len() - body.row_axes);
            split_axis(&mut dims, body.affines_mut(), axis, inner);
        }
    }
    Body { dims, ..body }
}
