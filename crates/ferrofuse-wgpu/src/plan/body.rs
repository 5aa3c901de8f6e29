//! Plans a body, cutting it up where its rows are long or its arrays exceed the bindings.

use ferrofuse_ir::{Access, BinaryOp, Body, DType, Expr, Indirect, ReduceOp, Scalar, Store, Tensor, Value};

use super::edit::{first_reduction, in_runs, narrowed, only_axes, span_of, store_axes, with_stores};
use super::{OverLimit, Planner};
use crate::kernels::map;
use crate::shader::MAX_ELEMENTS;

/// An access of a body.
#[derive(Clone, Copy)]
enum Site {
    Load(Value),
    Store(usize),
}

impl Planner<'_> {
    /// Plans a body of any size.
    pub fn map(&mut self, body: &Body) -> Result<(), OverLimit> {
        let longest = |first: usize| (first..body.dims.len()).max_by_key(|&axis| body.dims[axis]).unwrap_or(0);
        let row_axis = longest(body.dims.len() - body.row_axes);
        if let Some(runs) = map::runs_wanted(body) {
            return self.reduce_in_runs(body, row_axis, body.dims[row_axis].div_ceil(runs));
        }
        if body.size() > MAX_ELEMENTS {
            return self.halve(body, longest(0));
        }
        match map::step(self, body) {
            Ok(step) => self.push(step),
            Err(OverLimit::Bindings) => self.cut_widest(body)?,
            Err(OverLimit::Trips) if body.row_axes > 0 && body.dims[row_axis] > 1 => self.halve(body, row_axis)?,
            Err(over_limit) => return Err(over_limit),
        }
        Ok(())
    }

    /// Copies between two tensors of one shape and type.
    pub fn copy(&mut self, from: &Tensor, to: &Tensor) -> Result<(), OverLimit> {
        let mut body = Body { dims: to.layout.shape.clone(), ..Body::default() };
        let value = body.push(self.dtype(from.param), Expr::Load(Access::direct(from.param, from.layout.clone())));
        body.stores.push(Store { to: Access::direct(to.param, to.layout.clone()), value });
        self.map(&body)
    }

    /// Cuts a body along whatever spreads its widest access the most.
    fn cut_widest(&mut self, body: &Body) -> Result<(), OverLimit> {
        let loads = (0..).map(Value).zip(&body.instrs).filter_map(|(value, instr)| match &instr.expr {
            Expr::Load(access) => Some((Site::Load(value), access)),
            _ => None,
        });
        let stores = body.stores.iter().enumerate().map(|(index, store)| (Site::Store(index), &store.to));
        let bindings = |access: &Access| {
            let (low, high) = span_of(access, &body.dims);
            (high - low) / self.binding_elements(access.param)
        };
        let too_wide = loads.chain(stores).filter(|(_, access)| bindings(access) > 0);
        let (site, access) = too_wide.max_by_key(|(_, access)| bindings(access)).ok_or(OverLimit::Bindings)?;

        let (direct, indirect) = (access.at.over(&body.dims), access.indirect.iter());
        let axes = direct.axes().chain(indirect.map(|part| (part.extent, part.stride))).enumerate();
        let (axis, _) = axes.max_by_key(|&(_, (size, stride))| (size as i64 - 1) * stride.abs()).unwrap_or_default();
        match (axis.checked_sub(body.dims.len()), site) {
            (None, _) => self.halve(body, axis),
            (Some(part), Site::Load(load)) => self.scope(|planner| planner.gather(body, load, access, part)),
            (Some(part), Site::Store(store)) => self.scope(|planner| planner.scatter(body, store, part)),
        }
    }

    fn halve(&mut self, body: &Body, axis: usize) -> Result<(), OverLimit> {
        let size = body.dims[axis];
        if body.row_mask() >> axis & 1 == 1 {
            return self.reduce_in_runs(body, axis, size / 2);
        }
        self.map(&narrowed(body, axis, 0..size / 2))?;
        self.map(&narrowed(body, axis, size / 2..size))
    }

    /// A temporary with an element for each point on some of a body's axes.
    fn spill(&mut self, dtype: DType, dims: &[usize], axes: u64) -> Access {
        let Tensor { param, mut layout } = self.temporary(dtype, &only_axes(dims, axes));
        layout.strides = layout.axes().map(|(size, stride)| if size == 1 { 0 } else { stride }).collect();
        Access::direct(param, layout)
    }

    /// Plans a body in which one value is replaced by a load of it.
    fn map_with_spilled(&mut self, body: &Body, value: Value, spilled: Access) -> Result<(), OverLimit> {
        let mut rest = body.clone();
        rest.instrs[value.index()].expr = Expr::Load(spilled);
        let whole = with_stores(&rest, rest.stores.clone());
        if whole.row_axes == rest.row_axes {
            return self.map(&whole);
        }
        // Without a reduction there are no rows, so what a row stores once comes apart from what its points store.
        let varying = rest.varying_axes();
        let is_by_point = |store: &Store| store_axes(store, &varying) & rest.row_mask() != 0;
        let (by_point, by_row): (Vec<_>, Vec<_>) = rest.stores.iter().cloned().partition(is_by_point);
        let mut groups = [by_point, by_row].into_iter().filter(|stores| !stores.is_empty());
        groups.try_for_each(|stores| self.map(&with_stores(&rest, stores)))
    }

    /// Takes the first reduction out of a body: runs of `length` along a row axis are reduced, and then their results.
    fn reduce_in_runs(&mut self, body: &Body, axis: usize, length: usize) -> Result<(), OverLimit> {
        let value = first_reduction(body).ok_or(OverLimit::Bindings)?;
        let Expr::Reduce(op, _) = body.instrs[value.index()].expr else { return Err(OverLimit::Bindings) };
        let (dtype, axes, size) = (body.dtype(value), body.varying_axes()[value.index()], body.dims[axis]);
        let (full, count) = (size / length, size.div_ceil(length));
        self.scope(|planner| {
            let total = planner.spill(dtype, &body.dims, axes);
            let shape = [only_axes(&body.dims, axes), vec![count]].concat();
            let parts = planner.spill(dtype, &shape, u64::MAX);
            // The full runs, and then a shorter last one.
            for (first, runs, each) in [(0, full, length), (full, count - full, size % length)] {
                if runs > 0 {
                    let mut to = parts.clone();
                    to.at.offset = first as i64;
                    to.at.strides.rotate_right(1);
                    let runs = in_runs(&narrowed(body, axis, first * length..size), axis, runs, each);
                    planner.map(&with_stores(&runs, vec![Store { to, value }]))?;
                }
            }
            planner.map(&last_axis_reduced(op, dtype, &shape, parts, total.clone()))?;
            planner.map_with_spilled(body, value, total)
        })
    }

    /// Takes an indirect load out of a body. One pass for each slab of the source fetches the elements that lie in it.
    fn gather(&mut self, body: &Body, load: Value, access: &Access, part: usize) -> Result<(), OverLimit> {
        let Indirect { index, extent, .. } = access.indirect[part];
        let (dtype, kind) = (body.dtype(load), body.dtype(index));
        let fetched = self.spill(dtype, &body.dims, body.varying_axes()[load.index()]);
        for (start, length) in self.slabs(access, part, kind) {
            let mut pass = body.clone();
            let mut number = |value: usize| pass.push(kind, Expr::Arg(Scalar::from_i128(kind, value as i128)));
            let (zero, last) = (number(0), number(extent.min(index_limit(kind)) - 1));
            let above = pass.push(kind, Expr::Binary(BinaryOp::Max, index, zero));
            let clamped = pass.push(kind, Expr::Binary(BinaryOp::Min, above, last));
            let source = slab(&mut pass, access, part, clamped, start, length);
            // A store whose index lies outside its extent is dropped, so this one happens only within the slab.
            let to = Access { indirect: vec![Indirect { stride: 0, ..source.indirect[part] }], ..fetched.clone() };
            let value = pass.push(dtype, Expr::Load(source));
            self.map(&with_stores(&pass, vec![Store { to, value }]))?;
        }
        self.map_with_spilled(body, load, fetched)
    }

    /// Takes an indirect store out of a body, which keeps its indices and values for one pass over each slab.
    fn scatter(&mut self, body: &Body, store: usize, part: usize) -> Result<(), OverLimit> {
        let (mut first, mut later) = (body.clone(), Body { dims: body.dims.clone(), ..Body::default() });
        let Store { mut to, value } = first.stores.remove(store);
        let axes = store_axes(&body.stores[store], &body.varying_axes());
        let mut hand_over = |value: Value| {
            let kept = self.spill(body.dtype(value), &body.dims, axes);
            first.stores.push(Store { to: kept.clone(), value });
            later.push(body.dtype(value), Expr::Load(kept))
        };
        to.indirect.iter_mut().for_each(|part| part.index = hand_over(part.index));
        let (value, index) = (hand_over(value), to.indirect[part].index);
        self.map(&first)?;
        for (start, length) in self.slabs(&to, part, later.dtype(index)) {
            let mut pass = later.clone();
            let to = slab(&mut pass, &to, part, index, start, length);
            self.map(&with_stores(&pass, vec![Store { to, value }]))?;
        }
        Ok(())
    }

    /// Cuts the indices of an indirect part into at least two ranges that fit a binding, each a start and a length.
    fn slabs(&self, access: &Access, part: usize, kind: DType) -> impl Iterator<Item = (usize, usize)> + use<> {
        let Indirect { stride, extent, .. } = access.indirect[part];
        let each = ((self.binding_elements(access.param) / stride.abs()) as usize).clamp(1, extent / 2);
        let end = extent.min(index_limit(kind));
        (0..end).step_by(each).map(move |start| (start, each.min(end - start)))
    }
}

/// How many elements an index of this type can choose from.
fn index_limit(kind: DType) -> usize {
    if kind == DType::I32 { 1 << 31 } else { usize::MAX }
}

/// An access whose indirect part covers only `length` indices from `start` on, and follows `index`.
fn slab(body: &mut Body, access: &Access, part: usize, index: Value, start: usize, length: usize) -> Access {
    let (kind, mut slab) = (body.dtype(index), access.clone());
    let first = body.push(kind, Expr::Arg(Scalar::from_i128(kind, start as i128)));
    slab.indirect[part].index = body.push(kind, Expr::Binary(BinaryOp::Sub, index, first));
    slab.indirect[part].extent = length;
    slab.at.offset += start as i64 * access.indirect[part].stride;
    slab
}

/// A body that reduces `from` along the last of `dims`. The strides of `to` lack that axis.
fn last_axis_reduced(op: ReduceOp, dtype: DType, dims: &[usize], from: Access, mut to: Access) -> Body {
    let mut body = Body { dims: dims.into(), row_axes: 1, ..Body::default() };
    let each = body.push(dtype, Expr::Load(from));
    let value = body.push(dtype, Expr::Reduce(op, each));
    to.at.strides.push(0);
    body.stores.push(Store { to, value });
    body
}
