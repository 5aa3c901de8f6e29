//! Moves a body up to the last step that it has to wait for, and makes one kernel of the two if they fit together.
//!
//! A graph's order puts off a result that nothing else uses, such as new state or an optimizer's update, until the end,
//! and keeps its inputs alive that long. It also leaves bodies apart that read the same elements or are too small to be
//! worth a launch each.

use ferrofuse_ir::{Anchor, Body, Capabilities, Layout};
use rustc_hash::FxHashMap;

use super::Id;
use super::space::split_axis;
use super::step::{Schedule, Step};
use super::tidy::joined;

/// Computing this many points early costs no memory worth the name.
const FEW_POINTS: usize = 1 << 14;
/// The longest row that is unrolled, such as the weights of a token's experts.
const SHORT_ROW: usize = 16;
/// The most instructions of a merged body.
const MAX_INSTRS: usize = 256;

/// Steps run in the order of these: the place of a step that stayed, then a count among those that moved up behind it.
type Turn = (usize, usize);

/// `updates` pairs inputs with the values that will take over their memory.
pub(super) fn hoist(schedule: &mut Schedule, updates: &[(Id, Id)], device: &Capabilities) {
    if schedule.steps.len() < 2 {
        return;
    }
    let replaced: FxHashMap<Id, Id> = updates.iter().map(|&(old, new)| (new, old)).collect();
    let mut is_read = vec![false; schedule.values.len()];
    schedule.steps.iter().flat_map(|step| &step.reads).for_each(|&id| is_read[id] = true);
    let (mut writer, mut last_reader) = (vec![None; is_read.len()], vec![None; is_read.len()]);
    let mut placed: Vec<(Turn, Step)> = Vec::with_capacity(schedule.steps.len());
    for (now, step) in std::mem::take(&mut schedule.steps).into_iter().enumerate() {
        // A step also waits for the readers of what it may write over, or it could not do that in place.
        let alike = |&&old: &&Id| step.writes.iter().any(|&new| schedule.values[new] == schedule.values[old]);
        let overwritten = step.reads.iter().filter(alike).chain(step.writes.iter().filter_map(|new| replaced.get(new)));
        let awaited = step.reads.iter().map(|&id| writer[id]).chain(overwritten.map(|&id| last_reader[id]));
        let awaited: Option<usize> = awaited.flatten().max_by_key(|&at: &usize| placed[at].0);

        let is_result = step.body().is_some() && !step.writes.iter().any(|&id| is_read[id]);
        let is_small = step.body().is_some_and(|body| body.size() <= FEW_POINTS);
        let partner = awaited.filter(|&at| is_result || is_small || at + 1 == placed.len());
        let merged = partner.and_then(|at| Some((at, merge(&placed[at].1, &step, device)?)));
        let at = merged.as_ref().map_or(placed.len(), |&(at, _)| at);
        let turn = match (&merged, awaited) {
            (Some(_), _) => placed[at].0,
            (None, Some(awaited)) if is_result => (placed[awaited].0.0, now),
            _ => (now, 0),
        };
        step.writes.iter().for_each(|&id| writer[id] = Some(at));
        for &id in &step.reads {
            if last_reader[id].is_none_or(|last| last < placed.len() && placed[last].0 < turn) {
                last_reader[id] = Some(at);
            }
        }
        match merged {
            Some((_, both)) => placed[at].1 = both,
            None => placed.push((turn, step)),
        }
    }
    placed.sort_by_key(|&(turn, _)| turn);
    schedule.steps = placed.into_iter().map(|(_, step)| step).collect();
}

/// One step that does the work of two, if each point of the second needs nothing of the first but the same point's.
fn merge(first: &Step, second: &Step, device: &Capabilities) -> Option<Step> {
    let (a, b) = (first.body()?, second.body()?);
    let unrolled = once_a_row(b, a);
    let b = unrolled.as_ref().unwrap_or(b);
    let mut values: Vec<Id> = [&first.reads, &first.writes, &second.reads, &second.writes].map(|ids| &ids[..]).concat();
    values.sort_unstable();
    values.dedup();
    let fits =
        a.size() == b.size() && a.instrs.len() + b.instrs.len() <= MAX_INSTRS && values.len() <= device.max_params;
    let touches = |id: &Id| first.reads.contains(id) || first.writes.contains(id);
    if !fits || second.inherits.iter().any(|(old, _)| touches(old)) {
        return None;
    }
    // A pointwise body takes on the rows of a reduction only to save a launch.
    let adapts = b.row_axes == 0 && (a.row_axes == 0 || b.size() <= FEW_POINTS);
    let (a, mut b) = if adapts { (refined(a, b), refined(b, a)) } else { (a.clone(), b.clone()) };
    if adapts {
        b.row_axes = a.row_axes;
    }
    let is_partial = |id: Id| first.inherits.iter().any(|&(_, new)| new == id);
    let mut dependent = b.loads().filter(|load| first.writes.contains(&load.param));
    let pointwise = dependent.all(|load| {
        !is_partial(load.param) && load.indirect.is_empty() && a.stores.iter().any(|store| store.to == *load)
    });
    drop(dependent);
    (pointwise && (&a.dims, a.row_axes) == (&b.dims, b.row_axes))
        .then(|| Step::new(Anchor::Map(joined(a, b)), first.inherits.iter().chain(&second.inherits).copied()))
}

/// A body with few points for each row of `other`, as work that is done once for each of those rows.
fn once_a_row(body: &Body, other: &Body) -> Option<Body> {
    let (outer, row) = other.split_dims();
    let length = body.size() / outer.iter().product::<usize>();
    let is_short = (1..=SHORT_ROW).contains(&length) && length < row.iter().product();
    if !is_short || length * body.instrs.len() > MAX_INSTRS {
        return None;
    }
    let short_rows = Body { dims: [outer, &[length]].concat().into(), ..Body::default() };
    let mut body = if body.row_axes == 0 { refined(body, &short_rows) } else { body.clone() };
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

/// The body with its axes split wherever those of `other` meet, as far as their sizes divide.
fn refined(body: &Body, other: &Body) -> Body {
    let (mut body, mut dims) = (body.clone(), body.dims.clone());
    for boundary in Layout::contiguous(&other.dims).strides.iter().map(|&place| place as usize) {
        let places = Layout::contiguous(&dims).strides;
        let Some(axis) = places.iter().position(|&place| place as usize <= boundary) else { continue };
        let (place, inner) = (places[axis] as usize, boundary / places[axis] as usize);
        if inner > 1 && boundary.is_multiple_of(place) && dims[axis].is_multiple_of(inner) {
            body.row_axes += usize::from(axis >= dims.len() - body.row_axes);
            split_axis(&mut dims, body.affines_mut(), axis, inner);
        }
    }
    Body { dims, ..body }
}
