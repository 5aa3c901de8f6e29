//! Decides, for each vertex, whether it is stored or computed inside the kernels that use it.
//!
//! The pass runs from the results back to the inputs. When it reaches a vertex, all of its users have their kernels,
//! so it knows which kernels need which of its elements.

use ferrofuse_ir::{BinaryOp, Capabilities, DType, Layout, Param, UnaryOp};
use smallvec::SmallVec;

use super::anchors;
use super::flow::{Flow, Id, Kind};
use super::group::{Group, Place, Source, UseId};
use super::products::MAX_UNROLLED_ROW;
use super::space::{MapId, Space};
use super::step::{Schedule, Step};
use crate::graph::Op;

/// The most values in one kernel, which bounds compile times and register files.
const MAX_USES: usize = 512;
/// A kernel with no more points than this costs its launch, whatever it computes twice.
const SMALL_KERNEL: usize = 4096;
/// The most cheap ops on inputs that any number of kernels may repeat, at any number of points.
const TRIVIAL_OPS: u8 = 3;
/// Stands for "no step" where the earliest step that needs a vertex in memory is kept.
const NEVER: usize = usize::MAX;

/// A use, by its group and its place there.
type Request = (usize, UseId);

struct Fuser<'a> {
    flow: &'a Flow,
    device: &'a Capabilities,
    facts: Vec<Facts>,
    groups: Vec<Group>,
    /// The steps that are not bodies, with their positions.
    anchors: Vec<(Id, Step)>,
    /// For each vertex, the uses that wait for it.
    requests: Vec<SmallVec<[Request; 2]>>,
    /// For each vertex, the position of the first step that needs it in memory.
    needed_at: Vec<usize>,
    stored: Vec<bool>,
}

/// What is known of a vertex from its inputs alone.
#[derive(Clone, Copy)]
struct Facts {
    /// The cheap ops that lead to it from inputs and constants; the maximum if there are others on the way.
    ops: u8,
    /// Whether element-wise ops lead to it from a product that can take an epilogue.
    follows_product: bool,
    /// Whether that product is routed, so that a sum over its experts follows it too.
    follows_routed: bool,
}

pub(super) fn fuse(flow: &Flow, pinned: &[Id], device: &Capabilities) -> Schedule {
    let count = flow.vertices().len();
    let mut fuser = Fuser {
        flow,
        device,
        facts: gather_facts(flow, device),
        groups: Vec::new(),
        anchors: Vec::new(),
        requests: vec![SmallVec::new(); count],
        needed_at: vec![NEVER; count],
        stored: vec![false; count],
    };
    pinned.iter().for_each(|&id| fuser.need(id, count));
    (0..count).rev().for_each(|id| fuser.place(id));

    let mut steps = fuser.anchors;
    steps.extend(fuser.groups.into_iter().map(|group| (group.position, group.into_step(flow))));
    steps.sort_by_key(|&(position, _)| position);
    let values = flow.vertices().iter().zip(fuser.stored).map(|(vertex, stored)| Param {
        dtype: vertex.dtype,
        len: vertex.size(),
        local: !stored && vertex.kind != Kind::Input,
    });
    Schedule { steps: steps.into_iter().map(|(_, step)| step).collect(), values: values.collect() }
}

fn gather_facts(flow: &Flow, device: &Capabilities) -> Vec<Facts> {
    use BinaryOp::{Atan2, Div, Pow, Rem};
    let mut facts: Vec<Facts> = Vec::with_capacity(flow.vertices().len());
    for vertex in flow.vertices() {
        let inputs = || vertex.inputs.iter().map(|&input| facts[input]);
        let after = |own: u8| Facts {
            ops: inputs().fold(own, |ops, input| ops.saturating_add(input.ops)),
            follows_product: inputs().any(|input| input.follows_product),
            follows_routed: inputs().any(|input| input.follows_routed),
        };
        facts.push(match &vertex.kind {
            Kind::Input | Kind::View(_) | Kind::Op(Op::Constant(_) | Op::Literal(_) | Op::Iota | Op::Copy) => after(0),
            Kind::Op(Op::Binary(Div | Rem | Pow | Atan2)) => after(u8::MAX),
            Kind::Op(Op::Unary(UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Not)) => after(1),
            Kind::Op(Op::Binary(_) | Op::Select | Op::Cast | Op::Bitcast) => after(1),
            Kind::Op(Op::Unary(_)) => after(u8::MAX),
            Kind::Op(op @ (Op::Matmul | Op::PackedMatmul(_))) => {
                let routed = flow[vertex.inputs[vertex.inputs.len() - 1]].dtype == DType::I32;
                let rows = vertex.size() / vertex.shape[vertex.shape.len() - 1];
                let fuses =
                    (routed || vertex.shape.len() == 2) && rows <= device.fused_rows.of(*op != Op::Matmul, routed);
                Facts { ops: u8::MAX, follows_product: fuses, follows_routed: fuses && routed }
            }
            Kind::Op(op) => {
                let sums_experts = matches!(op, Op::Reduce(..)) && inputs().any(|input| input.follows_routed);
                Facts { ops: u8::MAX, follows_product: sums_experts, follows_routed: false }
            }
        });
    }
    facts
}

impl Fuser<'_> {
    /// Settles every use of a vertex, and gives it a step if it has to be stored.
    fn place(&mut self, id: Id) {
        let mut requests = std::mem::take(&mut self.requests[id]);
        let needed = self.needed_at[id] != NEVER;
        if requests.is_empty() && !needed {
            return;
        }
        let flow = self.flow;
        let computable = match &flow[id].kind {
            Kind::View(_) | Kind::Op(Op::Constant(_) | Op::Literal(_) | Op::Iota) => {
                requests.retain(|request| !self.compute(*request));
                true
            }
            Kind::Op(Op::Copy | Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast | Op::Bitcast)
            | Kind::Op(Op::Gather(_) | Op::Reduce(..)) => {
                if !needed && self.worth_fusing(id, &requests) {
                    requests.retain(|request| !self.compute(*request));
                } else if let Some(host) = self.store_in_first_user(id, &requests) {
                    requests.retain(|request| *request != host);
                }
                true
            }
            Kind::Input => false,
            Kind::Op(op) => {
                self.add_step(id, op);
                false
            }
        };
        if computable && !self.stored[id] && (needed || !requests.is_empty()) {
            self.store_alone(id);
        }
        for (group, use_id) in requests {
            let map = self.groups[group].get(use_id).map;
            self.groups[group].settle(use_id, Source::Load(Place::direct(id, map)));
        }
    }

    /// Whether computing a vertex in its users costs less than storing it.
    fn worth_fusing(&self, id: Id, requests: &[Request]) -> bool {
        let vertex = &self.flow[id];
        if !requests.iter().all(|&(group, _)| self.has_room(group, id, requests.len().min(4) - 1)) {
            return false;
        }
        let widens =
            vertex.kind == Kind::Op(Op::Cast) && self.flow[vertex.inputs[0]].dtype.size() < vertex.dtype.size();
        if widens || self.facts[id].ops <= TRIVIAL_OPS {
            return true;
        }
        if let Kind::Op(Op::Reduce(..)) = vertex.kind {
            return requests.len() == 1;
        }
        let each = |&(group, id): &Request| self.groups[group].space.evaluations(self.groups[group].get(id).map);
        let evaluations = || requests.iter().map(each).sum::<usize>();
        let is_pointwise = |&(group, _): &Request| self.groups[group].space.row_axes == 0;
        // Users that each take their own part of a product can all become its epilogues.
        if self.facts[id].follows_product && requests.iter().all(is_pointwise) && evaluations() <= vertex.size() {
            return true;
        }
        let group = &self.groups[requests[0].0];
        requests.iter().all(|request| request.0 == requests[0].0)
            && requests.len() <= 4
            && (group.space.size() <= SMALL_KERNEL || evaluations() <= 2 * vertex.size())
    }

    /// Whether a group stays within its limits if it computes a vertex `1 + repeats` times instead of loading it.
    fn has_room(&self, group: usize, id: Id, repeats: usize) -> bool {
        let group = &self.groups[group];
        let gathers = matches!(self.flow[id].kind, Kind::Op(Op::Gather(_)));
        let loaded = self.flow[id].inputs.iter().filter(|&&input| gathers || !self.is_generated(input));
        let added = loaded.count().saturating_sub(1);
        group.len() < MAX_USES && group.params + added * (1 + repeats) <= self.device.max_params
    }

    /// Whether a vertex needs no memory wherever it is used. A view of positions may, if it turns out not to be affine.
    fn is_generated(&self, id: Id) -> bool {
        self.is_uniform(id) || self.flow[id].kind == Kind::Op(Op::Iota)
    }

    /// Whether all elements of a vertex are one constant.
    fn is_uniform(&self, id: Id) -> bool {
        matches!(self.flow[self.flow.base(id)].kind, Kind::Op(Op::Constant(_) | Op::Literal(_)))
    }

    /// Has the first kernel that uses a vertex compute it and store it for the others, which saves a pass over memory.
    fn store_in_first_user(&mut self, id: Id, requests: &[Request]) -> Option<Request> {
        let request @ (index, use_id) = *requests.iter().min_by_key(|&&(group, _)| self.groups[group].position)?;
        let (group, vertex) = (&self.groups[index], &self.flow[id]);
        let map = group.get(use_id).map;
        // What follows a product is left to become its epilogue, unless this kernel can be that.
        let row: usize = group.space.dims.iter().rev().take(group.space.row_axes).product();
        let suits = (!self.facts[id].follows_product || (2..=MAX_UNROLLED_ROW).contains(&row))
            && group.position < self.needed_at[id]
            && requests.iter().filter(|request| request.0 == index).count() == 1
            && group.len() < MAX_USES
            && group.params + vertex.inputs.len() <= self.device.max_params
            && group.space.covers(map, vertex.size(), matches!(vertex.kind, Kind::Op(Op::Reduce(..))));
        if !(suits && self.compute(request)) {
            return None;
        }
        self.groups[index].stores.push((Place::direct(id, map), use_id));
        self.groups[index].params += 1;
        self.stored[id] = true;
        Some(request)
    }

    /// Starts a kernel that stores a vertex.
    fn store_alone(&mut self, id: Id) {
        let group = self.add_group(id, self.flow.size(id));
        let use_id = self.groups[group].add_use(id, Space::IDENTITY);
        self.groups[group].params += usize::from(!self.is_generated(id));
        self.groups[group].stores.push((Place::direct(id, Space::IDENTITY), use_id));
        let computed = self.compute((group, use_id));
        debug_assert!(computed, "a vertex can always be computed in its own order");
    }

    /// Computes a use inside its group, if its inputs' positions are affine there.
    fn compute(&mut self, (group, use_id): Request) -> bool {
        let used = self.groups[group].get(use_id);
        let Some(source) = self.source(group, used.vertex, used.map) else { return false };
        self.groups[group].params -= usize::from(!self.is_generated(used.vertex));
        self.groups[group].settle(use_id, source);
        true
    }

    fn source(&mut self, group: usize, id: Id, map: MapId) -> Option<Source> {
        let flow = self.flow;
        let vertex = &flow[id];
        let input_map = match &vertex.kind {
            Kind::View(layout) if !self.is_uniform(id) => self.groups[group].space.compose(map, layout)?,
            Kind::Op(Op::Reduce(_, axes)) => {
                self.groups[group].space.reduce(map, &flow[vertex.inputs[0]].shape, axes)?
            }
            Kind::Op(Op::Gather(axes)) => {
                let (source, indices) = (vertex.inputs[0], &vertex.inputs[1..]);
                let place = self.indexed(group, map, flow.base(source), &flow.layout(source), axes, indices)?;
                self.need(place.value, self.groups[group].position);
                self.groups[group].params += 1;
                return Some(Source::Load(place));
            }
            _ => map,
        };
        Some(Source::Compute(vertex.inputs.iter().map(|&input| self.request(group, input, input_map)).collect()))
    }

    /// The element of `value`, laid out as `layout`, that `indices` name along `axes`, for the index that `map` picks.
    fn indexed(
        &mut self,
        group: usize,
        map: MapId,
        value: Id,
        layout: &Layout,
        axes: &[usize],
        indices: &[Id],
    ) -> Option<Place> {
        let mut fixed = Layout { shape: self.flow[indices[0]].shape.clone(), ..layout.clone() };
        axes.iter().for_each(|&axis| fixed.strides[axis] = 0);
        let at = self.groups[group].space.compose(map, &fixed)?;
        let parts = axes.iter().zip(indices);
        let indirect =
            parts.map(|(&axis, &id)| (self.request(group, id, map), layout.strides[axis], layout.shape[axis]));
        Some(Place { value, map: at, indirect: indirect.collect() })
    }

    fn request(&mut self, group: usize, id: Id, map: MapId) -> UseId {
        let map = if self.is_uniform(id) { Space::IDENTITY } else { map };
        let (next, user) = (self.groups[group].len(), &mut self.groups[group]);
        // Most vertices are used once, so the first use of each stays out of the groups' tables.
        let use_id = match self.requests[id].first() {
            None => user.add_use(id, map),
            Some(&(first, use_id)) if first == group && user.get(use_id).map == map => use_id,
            Some(_) => user.share_use(id, map),
        };
        if use_id == next {
            self.requests[id].push((group, use_id));
            self.groups[group].params += usize::from(!self.is_generated(id));
        }
        use_id
    }

    /// Gives a step to a vertex that no other kernel can compute.
    fn add_step(&mut self, id: Id, op: &Op) {
        let flow = self.flow;
        match op {
            Op::Output(_) => self.need(flow[id].inputs[0], id),
            Op::Put(_) | Op::SliceUpdate(_) => self.add_update(id, op),
            _ => {
                // An epilogue stores a part of a product, such as the queries of a joined q, k and v. Reading that part
                // where it lies would have the whole stored, and keep the other parts' users from being epilogues.
                let is_part =
                    |view: Id| self.facts[view].follows_product && flow.size(view) < flow.size(flow.base(view));
                let step = anchors::step(flow, id, op, is_part);
                step.reads.iter().for_each(|&read| self.need(read, id));
                step.writes.iter().for_each(|&written| self.stored[written] = true);
                self.anchors.push((id, step));
            }
        }
    }

    /// Starts a kernel that computes an update and stores it into its base.
    fn add_update(&mut self, id: Id, op: &Op) {
        let flow = self.flow;
        let inputs = &flow[id].inputs;
        let (base, update, whole) = (flow.whole(inputs[0]), inputs[1], Layout::contiguous(&flow[id].shape));
        let group = self.add_group(id, flow.size(update));
        let place = match op {
            Op::Put(axes) => self.indexed(group, Space::IDENTITY, id, &whole, axes, &inputs[2..]),
            Op::SliceUpdate(window) => {
                let layout = window.within(&whole, &flow[update].shape);
                self.groups[group].space.compose(Space::IDENTITY, &layout).map(|map| Place::direct(id, map))
            }
            _ => None,
        };
        let store =
            (place.expect("any layout is affine in its own order"), self.request(group, update, Space::IDENTITY));
        self.groups[group].stores.push(store);
        self.groups[group].inherits = Some(base);
        self.need(base, id);
    }

    fn add_group(&mut self, id: Id, size: usize) -> usize {
        self.stored[id] = true;
        self.groups.push(Group::new(id, size));
        self.groups.len() - 1
    }

    fn need(&mut self, id: Id, position: usize) {
        self.needed_at[id] = self.needed_at[id].min(position);
    }
}
