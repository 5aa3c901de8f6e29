//! The operands of a handwritten kernel in one common form, in which any such kernel can be cut up to fit the bindings.

use std::ops::Range;

use ferrofuse_ir::{Dims, Layout, ParamId, Tensor};

use super::{OverLimit, Planner};
use crate::shader::{Shader, Use, coordinates};

/// Operands whose first axes are the same: those along which the work can be cut, and done in rising order.
///
/// An operand has a stride of 0 on each such axis that it does not vary along. Its own axes follow.
#[derive(Clone)]
pub(crate) struct Region {
    /// Where the region starts in the whole, on each common axis.
    pub origin: Dims,
    pub operands: Vec<Operand>,
}

/// A tensor, and the name by which WGSL knows it.
#[derive(Clone)]
pub(crate) struct Operand {
    pub name: &'static str,
    pub role: Role,
    pub tensor: Tensor,
}

/// What a kernel does with an operand.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Read,
    /// Reads eight floats at a time: along the last axis if its stride is 1, and else along another whose stride is.
    Read8,
    Write,
    Update,
}

/// Plans one region, or says that it does not fit.
type Kernel<'k> = &'k dyn Fn(&mut Planner, &Region) -> Result<(), OverLimit>;

impl Operand {
    /// An operand whose axes are given as sizes and strides.
    pub fn new(name: &'static str, role: Role, of: &Tensor, axes: impl IntoIterator<Item = (usize, i64)>) -> Operand {
        let (shape, strides) = axes.into_iter().unzip();
        let layout = Layout { shape, strides, offset: of.layout.offset };
        Operand { name, role, tensor: Tensor { param: of.param, layout } }
    }

    /// A tensor that fills its parameter in row-major order, with its axes put in another order.
    pub fn contiguous(name: &'static str, role: Role, param: ParamId, shape: &[usize], order: &[usize]) -> Operand {
        let layout = Layout::contiguous(shape).select(order.iter().copied());
        Operand { name, role, tensor: Tensor { param, layout } }
    }

    /// Declares the view, and `NAME_at(..)` for the position of an element. Its first index numbers the points of the
    /// first `merged` axes, and it takes one more for each other axis.
    pub fn declare(&self, shader: &mut Shader, merged: usize) {
        let (name, Tensor { param, layout }) = (self.name, &self.tensor);
        let uses: &[Use] = match self.role {
            Role::Read => &[Use::Load],
            Role::Read8 => &[Use::Load8 { aligned: is_aligned(layout) }],
            Role::Write => &[Use::Store],
            Role::Update => &[Use::Load, Use::Store],
        };
        let view = shader.view(name, *param, layout.span(), uses);
        let sizes: Vec<String> = layout.shape[..merged].iter().map(|&size| shader.word(size as i64)).collect();
        let leading = coordinates("first", sizes.iter().map(String::as_str).enumerate());
        let others: String = (merged..layout.shape.len()).map(|axis| format!(", c{axis}: u32")).collect();
        let position = shader.offset(view, layout.offset) + &shader.terms(layout.axes());
        shader.declare(&format!("fn {name}_at(first: u32{others}) -> u32 {{\n{leading}return {position};\n}}\n"));
    }

    /// The same elements, with each axis that repeats them taken once.
    fn distinct(&self) -> Tensor {
        let mut tensor = self.tensor.clone();
        tensor.layout.shape = tensor.layout.axes().map(|(size, stride)| if stride == 0 { 1 } else { size }).collect();
        tensor
    }
}

/// Whether the last axis of stride 1 consists of runs of eight elements that start at multiples of eight.
pub(crate) fn is_aligned(layout: &Layout) -> bool {
    let Some(unit) = layout.strides.iter().rposition(|&stride| stride == 1) else { return false };
    let keeps = |(axis, (size, stride)): (usize, (usize, i64))| axis == unit || size == 1 || stride % 8 == 0;
    layout.shape[unit].is_multiple_of(8) && layout.offset % 8 == 0 && layout.axes().enumerate().all(keeps)
}

impl Region {
    /// A whole kernel with this many common axes.
    pub fn new(axes: usize, operands: impl IntoIterator<Item = Operand>) -> Region {
        Region { origin: Dims::from_elem(0, axes), operands: operands.into_iter().collect() }
    }

    /// The operand with this name, if the kernel has it.
    pub fn find(&self, name: &str) -> Option<&Tensor> {
        self.operands.iter().find(|operand| operand.name == name).map(|operand| &operand.tensor)
    }

    /// The first sizes of the first operand, which start with those of the common axes.
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        self.operands[0].tensor.dims()
    }

    /// A shader in which every operand is declared with one index for each axis.
    pub fn shader<'p>(&self, planner: &'p Planner) -> Shader<'p> {
        let mut shader = Shader::new(planner);
        self.operands.iter().for_each(|operand| operand.declare(&mut shader, 1));
        shader
    }

    /// The region over a part of a common axis.
    fn narrowed(&self, axis: usize, range: Range<usize>) -> Region {
        let mut part = self.clone();
        part.origin[axis] += range.start;
        for Tensor { layout, .. } in part.operands.iter_mut().map(|operand| &mut operand.tensor) {
            layout.shape[axis] = range.len();
            layout.offset += layout.strides[axis] * range.start as i64;
        }
        part
    }
}

impl Planner<'_> {
    /// Plans a region of any size.
    pub fn fit(&mut self, region: &Region, kernel: Kernel) -> Result<(), OverLimit> {
        match self.scope(|planner| kernel(planner, region)) {
            Err(OverLimit::Bindings) => self.cut(region, kernel),
            outcome => outcome,
        }
    }

    /// Plans a region in pieces of at most `length` along a common axis.
    pub fn in_pieces(&mut self, region: &Region, axis: usize, length: usize, kernel: Kernel) -> Result<(), OverLimit> {
        let size = region.operands[0].tensor.layout.shape[axis];
        let mut starts = (0..size).step_by(length);
        starts.try_for_each(|start| self.fit(&region.narrowed(axis, start..size.min(start + length)), kernel))
    }

    /// Narrows the widest operand that can be narrowed: by halving the region, or by copying the operand to a
    /// contiguous temporary.
    fn cut(&mut self, region: &Region, kernel: Kernel) -> Result<(), OverLimit> {
        let common = region.origin.len();
        let reach = |(size, stride): (usize, i64)| (size as i64 - 1) * stride.abs();
        let bindings = |tensor: &Tensor, skipped: usize| {
            tensor.layout.axes().skip(skipped).map(reach).sum::<i64>() / self.binding_elements(tensor.param)
        };
        let operands = region.operands.iter().enumerate();
        let mut too_wide: Vec<_> = operands.filter(|(_, operand)| bindings(&operand.tensor, 0) > 0).collect();
        too_wide.sort_unstable_by_key(|&(index, operand)| (-bindings(&operand.tensor, 0), index));

        for (index, operand) in too_wide {
            let (tensor, elements) = (&operand.tensor, operand.distinct().layout.size() as i64);
            let axes = tensor.layout.axes().take(common).enumerate().filter(|&(_, axis)| reach(axis) > 0);
            let widest = axes.max_by_key(|&(_, axis)| reach(axis));
            // Halving cannot narrow an operand beyond what its own axes span.
            let contiguous_bindings = (elements - 1) / self.binding_elements(tensor.param);
            if contiguous_bindings < bindings(tensor, common) && (contiguous_bindings == 0 || widest.is_none()) {
                return self.scope(|planner| planner.with_contiguous(region, index, kernel));
            }
            if let Some((axis, (size, _))) = widest {
                return self.in_pieces(region, axis, half(size), kernel);
            }
        }
        Err(OverLimit::Bindings)
    }

    /// Plans a region with one operand replaced by a row-major temporary.
    fn with_contiguous(&mut self, region: &Region, index: usize, kernel: Kernel) -> Result<(), OverLimit> {
        let (role, scattered) = (region.operands[index].role, region.operands[index].distinct());
        let contiguous = self.temporary(self.dtype(scattered.param), &scattered.layout.shape);
        let mut replaced = region.clone();
        let Tensor { param, layout } = &mut replaced.operands[index].tensor;
        (*param, layout.offset) = (contiguous.param, 0);
        let strides = layout.strides.iter_mut().zip(&contiguous.layout.strides);
        strides.filter(|(old, _)| **old != 0).for_each(|(old, new)| *old = *new);

        if role != Role::Write {
            self.copy(&scattered, &contiguous)?;
        }
        self.fit(&replaced, kernel)?;
        if matches!(role, Role::Write | Role::Update) { self.copy(&contiguous, &scattered) } else { Ok(()) }
    }
}

/// About half of a size of at least 2; a multiple of eight if it can be, which keeps the pieces aligned.
fn half(size: usize) -> usize {
    if size > 8 { size.div_ceil(2).next_multiple_of(8) } else { size.div_ceil(2) }
}
