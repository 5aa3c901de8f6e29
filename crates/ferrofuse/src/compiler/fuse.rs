//! Decides, for each vertex, whether it is stored or computed inside the kernels that use it.
//!
//! The pass runs from the results back to the inputs. When it reaches a vertex, all of its users have their kernels,
//! so it knows which kernels need which of its elements.

use ferrofuse_ir::{BinaryOp, Capabilities, DType, Layout, Param, UnaryOp};
use smallvec::SmallVec;

use super::anchors;
use super::dag::{Dag, Id, Kind};
use super::group::{Group, PendingAccess, PendingIndex, Source, UseId};
use super::overwrites::Overwrites;
use super::products::MAX_UNROLLED_ROW;
use super::space::{IndexSpace, MapId};
use super::step::{Schedule, Step};
use crate::graph::Op;

/// The most values in one kernel, which bounds compile time and register pressure.
const MAX_USES: usize = 512;
/// A kernel with at most this many points is bound by its launch, so recomputing values in it is free.
const SMALL_KERNEL: usize = 4096;
/// A vertex that is at most this many cheap ops away from inputs is always recomputed, never stored.
const TRIVIAL_OPS: u8 = 3;
/// The `needed_at` of a vertex that no step needs in memory.
const NEVER: usize = usize::MAX;

/// A use of a vertex that is not resolved yet.
#[derive(Clone, Copy, PartialEq)]
struct Request {
    group: usize,
    use_id: UseId,
}

struct Fuser<'a> {
    dag: &'a Dag,
    device: &'a Capabilities,
    ancestry: Vec<Ancestry>,
    overwrites: Overwrites<'a>,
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
struct Ancestry {
    /// How many cheap ops lead to it from inputs and constants, or `u8::MAX` if an expensive one is among them.
    cost: u8,
    /// Whether element-wise ops lead to it from a product that can take an epilogue.
    follows_product: bool,
    /// Whether that product is routed, so that a sum over its experts follows it too.
    follows_routed: bool,
}

pub(super) fn fuse(dag: &Dag, live_out: &[Id], device: &Capabilities) -> Schedule {
    let count = dag.vertices().len();
    let mut fuser = Fuser {
        dag,
        device,
        ancestry: analyze_ancestry(dag, device),
        overwrites: Overwrites::new(dag, live_out),
        groups: Vec::new(),
        anchors: Vec::new(),
        requests: vec![SmallVec::new(); count],
        needed_at: vec![NEVER; count],
        stored: vec![false; count],
    };
    live_out.iter().for_each(|&id| fuser.need_in_memory(id, count));
    (0..count).rev().for_each(|id| fuser.visit(id));

    let (mut positions, mut steps) = (Vec::new(), Vec::new());
    let fused = fuser.groups.into_iter().map(|group| (group.position, group.into_step(dag)));
    for (position, step) in fuser.anchors.into_iter().chain(fused) {
        positions.push(position as u64);
        steps.push(step);
    }
    let values = dag.vertices().iter().zip(fuser.stored).map(|(vertex, stored)| Param {
        dtype: vertex.dtype,
        len: vertex.size(),
        local: !stored && vertex.kind != Kind::Input,
    });
    let mut schedule = Schedule { steps, values: values.collect() };
    schedule.sort_steps(&positions);
    schedule
}

fn analyze_ancestry(dag: &Dag, device: &Capabilities) -> Vec<Ancestry> {
    use BinaryOp::{Atan2, Div, Pow, Rem};
    let mut ancestry: Vec<Ancestry> = Vec::with_capacity(dag.vertices().len());
    for vertex in dag.vertices() {
        let inputs = || vertex.inputs.iter().map(|&input| ancestry[input]);
        let after = |own: u8| Ancestry {
            cost: inputs().fold(own, |cost, input| cost.saturating_add(input.cost)),
            follows_product: inputs().any(|input| input.follows_product),
            follows_routed: inputs().any(|input| input.follows_routed),
        };
        ancestry.push(match &vertex.kind {
            Kind::Input | Kind::View(_) | Kind::Op(Op::Constant(_) | Op::Literal(_) | Op::Iota | Op::Copy) => after(0),
            Kind::Op(Op::Binary(Div | Rem | Pow | Atan2)) => after(u8::MAX),
            Kind::Op(Op::Unary(UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Not)) => after(1),
            Kind::Op(Op::Binary(_) | Op::Select | Op::Cast | Op::Bitcast) => after(1),
            Kind::Op(Op::Unary(_)) => after(u8::MAX),
            Kind::Op(op @ (Op::Matmul | Op::PackedMatmul(_))) => {
                let routed = dag[vertex.inputs[vertex.inputs.len() - 1]].dtype == DType::I32;
                let rows = vertex.size() / vertex.shape[vertex.shape.len() - 1];
                let fuses =
                    (routed || vertex.shape.len() == 2) && rows <= device.fused_rows.of(*op != Op::Matmul, routed);
                Ancestry { cost: u8::MAX, follows_product: fuses, follows_routed: fuses && routed }
            }
            Kind::Op(op) => {
                let sums_experts = matches!(op, Op::Reduce(..)) && inputs().any(|input| input.follows_routed);
                Ancestry { cost: u8::MAX, follows_product: sums_experts, follows_routed: false }
            }
        });
    }
    ancestry
}

impl Fuser<'_> {
    /// Resolves every use of a vertex, and gives it a step if it has to be stored.
    fn visit(&mut self, id: Id) {
        let mut requests = std::mem::take(&mut self.requests[id]);
        let needed = self.needed_at[id] != NEVER;
        if requests.is_empty() && !needed {
            return;
        }
        let dag = self.dag;
        let computable = match &dag[id].kind {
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
            self.store_in_new_kernel(id);
        }
        for Request { group, use_id } in requests {
            let map = self.groups[group].get(use_id).map;
            self.groups[group].resolve(use_id, Source::Load(PendingAccess::direct(id, map)));
        }
    }

    /// Whether computing a vertex in its users costs less than storing it.
    fn worth_fusing(&self, id: Id, requests: &[Request]) -> bool {
        let vertex = &self.dag[id];
        if !requests.iter().all(|request| self.has_room(request.group, id, requests.len().min(4) - 1)) {
            return false;
        }
        let widens = vertex.kind == Kind::Op(Op::Cast) && self.dag[vertex.inputs[0]].dtype.size() < vertex.dtype.size();
        if widens || self.ancestry[id].cost <= TRIVIAL_OPS {
            return true;
        }
        if let Kind::Op(Op::Reduce(..)) = vertex.kind {
            return requests.len() == 1;
        }
        let evaluations_of = |request: &Request| {
            let group = &self.groups[request.group];
            group.space.evaluations(group.get(request.use_id).map)
        };
        let evaluations = || requests.iter().map(evaluations_of).sum::<usize>();
        let is_pointwise = |request: &Request| self.groups[request.group].space.row_axes == 0;
        // Users that each take their own part of a product can all become its epilogues.
        if self.ancestry[id].follows_product && requests.iter().all(is_pointwise) && evaluations() <= vertex.size() {
            return true;
        }
        let group = &self.groups[requests[0].group];
        requests.iter().all(|request| request.group == requests[0].group)
            && requests.len() <= 4
            && (group.space.size() <= SMALL_KERNEL || evaluations() <= 2 * vertex.size())
    }

    /// Whether a group stays within its limits if it computes a vertex `1 + repeats` times instead of loading it.
    fn has_room(&self, group: usize, id: Id, repeats: usize) -> bool {
        let group = &self.groups[group];
        let gathers = matches!(self.dag[id].kind, Kind::Op(Op::Gather(_)));
        let loaded = self.dag[id].inputs.iter().filter(|&&input| gathers || !self.is_generated(input));
        let added = loaded.count().saturating_sub(1);
        group.len() < MAX_USES && group.params + added * (1 + repeats) <= self.device.max_params
    }

    /// Whether a vertex needs no memory wherever it is used. A view of an iota may, if it turns out not to be affine.
    fn is_generated(&self, id: Id) -> bool {
        self.is_splat(id) || self.dag[id].kind == Kind::Op(Op::Iota)
    }

    /// Whether all elements of a vertex are one constant.
    fn is_splat(&self, id: Id) -> bool {
        matches!(self.dag[self.dag.base(id)].kind, Kind::Op(Op::Constant(_) | Op::Literal(_)))
    }

    /// Makes a vertex an extra output of the first kernel that uses it, which saves a pass over memory. Returns that use.
    fn store_in_first_user(&mut self, id: Id, requests: &[Request]) -> Option<Request> {
        let request = *requests.iter().min_by_key(|request| self.groups[request.group].position)?;
        let Request { group: index, use_id } = request;
        let (group, vertex) = (&self.groups[index], &self.dag[id]);
        let map = group.get(use_id).map;
        // What follows a product is left to become its epilogue, unless this kernel can be that.
        let row: usize = group.space.dims.iter().rev().take(group.space.row_axes).product();
        let suits = (!self.ancestry[id].follows_product || (2..=MAX_UNROLLED_ROW).contains(&row))
            && group.position < self.needed_at[id]
            && requests.iter().filter(|request| request.group == index).count() == 1
            && group.len() < MAX_USES
            && group.params + vertex.inputs.len() <= self.device.max_params
            && group.space.covers(map, vertex.size(), matches!(vertex.kind, Kind::Op(Op::Reduce(..))));
        if !(suits && self.compute(request)) {
            return None;
        }
        self.groups[index].stores.push((PendingAccess::direct(id, map), use_id));
        self.groups[index].params += 1;
        self.stored[id] = true;
        Some(request)
    }

    /// Starts a kernel that stores a vertex.
    fn store_in_new_kernel(&mut self, id: Id) {
        let group = self.add_group(id, self.dag.size(id));
        let use_id = self.groups[group].add_use(id, IndexSpace::IDENTITY);
        self.groups[group].params += usize::from(!self.is_generated(id));
        self.groups[group].stores.push((PendingAccess::direct(id, IndexSpace::IDENTITY), use_id));
        let computed = self.compute(Request { group, use_id });
        debug_assert!(computed, "a vertex can always be computed in its own order");
    }

    /// Computes a use inside its group, if its inputs' positions are affine there.
    fn compute(&mut self, Request { group, use_id }: Request) -> bool {
        let used = self.groups[group].get(use_id);
        let Some(source) = self.source(group, used.vertex, used.map) else { return false };
        self.groups[group].params -= usize::from(!self.is_generated(used.vertex));
        self.groups[group].resolve(use_id, source);
        true
    }

    /// How a group gets the element of a vertex that `map` picks. It requests the operands.
    fn source(&mut self, group: usize, id: Id, map: MapId) -> Option<Source> {
        let dag = self.dag;
        let vertex = &dag[id];
        let input_map = match &vertex.kind {
            Kind::View(layout) if !self.is_splat(id) => self.groups[group].space.compose(map, layout)?,
            Kind::Op(Op::Reduce(_, axes)) => {
                self.groups[group].space.reduce(map, &dag[vertex.inputs[0]].shape, axes)?
            }
            Kind::Op(Op::Gather(axes)) => {
                let (source, indices) = (vertex.inputs[0], &vertex.inputs[1..]);
                let access = self.indexed(group, map, dag.base(source), &dag.layout(source), axes, indices)?;
                self.need_in_memory(access.value, self.groups[group].position);
                self.groups[group].params += 1;
                return Some(Source::Load(access));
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
    ) -> Option<PendingAccess> {
        let mut fixed = Layout { shape: self.dag[indices[0]].shape.clone(), ..layout.clone() };
        axes.iter().for_each(|&axis| fixed.strides[axis] = 0);
        let at = self.groups[group].space.compose(map, &fixed)?;
        let indirect = axes.iter().zip(indices).map(|(&axis, &id)| PendingIndex {
            index: self.request(group, id, map),
            stride: layout.strides[axis],
            extent: layout.shape[axis],
        });
        Some(PendingAccess { value, map: at, indirect: indirect.collect() })
    }

    /// The use through which a group reads a vertex. It is resolved when the pass reaches that vertex.
    fn request(&mut self, group: usize, id: Id, map: MapId) -> UseId {
        let map = if self.is_splat(id) { IndexSpace::IDENTITY } else { map };
        let (next, user) = (self.groups[group].len(), &mut self.groups[group]);
        // Most vertices are used once, so the first use of each stays out of the groups' tables.
        let use_id = match self.requests[id].first() {
            None => user.add_use(id, map),
            Some(first) if first.group == group && user.get(first.use_id).map == map => first.use_id,
            Some(_) => user.share_use(id, map),
        };
        if use_id == next {
            self.requests[id].push(Request { group, use_id });
            self.groups[group].params += usize::from(!self.is_generated(id));
        }
        use_id
    }

    /// Gives a step to a vertex that no other kernel can compute.
    fn add_step(&mut self, id: Id, op: &Op) {
        let dag = self.dag;
        match op {
            Op::Output(_) => self.need_in_memory(dag[id].inputs[0], id),
            Op::Put(_) | Op::SliceUpdate(_) => self.add_update(id, op),
            _ => {
                // An epilogue can store a part of a product, such as the queries of a fused QKV projection. Reading that
                // part as a view would force the whole to be stored, and keep the other parts' users from being epilogues.
                let is_part =
                    |view: Id| self.ancestry[view].follows_product && dag.size(view) < dag.size(dag.base(view));
                let step = anchors::step(dag, id, op, &is_part);
                step.reads.iter().for_each(|&read| self.need_in_memory(read, id));
                step.writes.iter().for_each(|&written| self.stored[written] = true);
                self.anchors.push((id, step));
            }
        }
    }

    /// Starts a kernel that computes an update and stores it into its base.
    fn add_update(&mut self, id: Id, op: &Op) {
        let dag = self.dag;
        let inputs = &dag[id].inputs;
        let (base, update, whole) = (dag.whole(inputs[0]), inputs[1], Layout::contiguous(&dag[id].shape));
        let group = self.add_group(id, dag.size(update));
        let access = match op {
            Op::Put(axes) => self.indexed(group, IndexSpace::IDENTITY, id, &whole, axes, &inputs[2..]),
            Op::SliceUpdate(window) => {
                let layout = window.within(&whole, &dag[update].shape);
                self.groups[group]
                    .space
                    .compose(IndexSpace::IDENTITY, &layout)
                    .map(|map| PendingAccess::direct(id, map))
            }
            _ => None,
        };
        let store =
            (access.expect("any layout is affine in its own order"), self.request(group, update, IndexSpace::IDENTITY));
        self.groups[group].stores.push(store);
        if !(self.is_splat(base) && self.overwrites.cover_base_of(id)) {
            self.groups[group].updated = Some(base);
            self.need_in_memory(base, id);
        }
    }

    fn add_group(&mut self, id: Id, size: usize) -> usize {
        self.stored[id] = true;
        self.groups.push(Group::new(id, size));
        self.groups.len() - 1
    }

    /// Notes that the step at `position` reads a vertex from memory.
    fn need_in_memory(&mut self, id: Id, position: usize) {
        self.needed_at[id] = self.needed_at[id].min(position);
    }
}
