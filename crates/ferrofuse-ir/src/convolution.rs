//! Convolutions as implicit GEMMs: products whose matrices are gathered from their operands, and never stored.

use std::ops::{Add, Mul};

use crate::{
    Access, Affine, BinaryOp, Body, DType, Dims, Expr, Indirect, Layout, ParamId, Product, ReduceOp, Scalar, Store,
    Strides, Tensor, Value, Weight,
};

/// Makes a convolution of a [`Product`] that has one dense weight, and no prologue or routing.
///
/// Each operand is read as one matrix for each group, and the result is `[rows, groups, lines of the weight]`. The
/// product has at most one epilogue, which [is element-wise](Product::is_elementwise).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// The number of groups.
    pub groups: usize,
    /// For [`Product::input`]. Its lines are the rows.
    pub input: Gather,
    /// For [`Weight::matrix`]. The digits of its depth have the sizes of the input's.
    pub matrix: Gather,
}

/// How a tensor with any strides is read as matrices of `[lines, depth]`.
///
/// The number of a line, and that of a step along the depth, are written as mixed-radix digits, the most significant
/// first. Each digit moves along an axis of the tensor. An element is 0 if that leads outside the tensor, which may
/// happen on up to [`Position::MAX_PADDED`] axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gather {
    /// The axis that numbers the groups. No digit moves along it.
    pub group_axis: usize,
    /// The first element's index on each axis, which is negative in the padding.
    pub origin: Strides,
    /// The digits of a line's number.
    pub lines: Vec<Digit>,
    /// The digits of a step along the depth.
    pub depth: Vec<Digit>,
}

/// One digit of a [`Gather`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digit {
    /// How many values it has.
    pub size: usize,
    /// The axis of the tensor that it moves along.
    pub axis: usize,
    /// How far each unit moves.
    pub step: i64,
}

/// How windows slide along one axis of an image: a tap reads `window · stride + tap · dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slide {
    /// The number of windows.
    pub windows: usize,
    /// The elements of each.
    pub taps: usize,
    /// The step from one window to the next.
    pub stride: usize,
    /// The step from one tap to the next.
    pub dilation: usize,
    /// The zeros before the image. A negative number crops it.
    pub padding: i64,
}

/// A [`Gather`] as loops use it: an element lies at `origin`, plus each digit times its [`Position`].
#[derive(Clone, Debug)]
pub struct Addressing {
    /// The parameter.
    pub param: ParamId,
    /// The first element of the first group.
    pub origin: Position,
    /// The distance from one group to the next.
    pub group_stride: i64,
    /// The size and the step of each digit of a line. There is at least one, and digits that are contiguous in memory
    /// are merged.
    pub lines: Vec<(usize, Position)>,
    /// The same for the depth.
    pub depth: Vec<(usize, Position)>,
    /// The size of each padded axis.
    pub extents: Dims,
}

/// A place in a parameter, or the distance between two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// In elements of the parameter. It means nothing in the padding.
    pub offset: i64,
    /// The index on each padded axis.
    pub padded: [i64; Position::MAX_PADDED],
}

impl Product {
    /// The convolution of `image`, `[batch, sizes.., groups, channels]`, with `filters`, `[groups, outputs, taps..,
    /// channels]`. The result is `[batch, windows.., groups, outputs]`.
    pub fn convolution(image: Tensor, filters: Tensor, slides: &[Slide], result: ParamId) -> Product {
        let matrix = Gather::dense(&filters.layout, 0, 1..2, 2..slides.len() + 3);
        let patches = Gather::patches(&image.layout, slides);
        Product::gathered(image, patches, filters, matrix, result)
    }

    /// The gradient of the filters of [`Product::convolution`], as `[outputs, groups, taps.., channels]`, given the
    /// `cotangent` of its result.
    pub fn filter_gradient(cotangent: Tensor, image: Tensor, slides: &[Slide], result: ParamId) -> Product {
        let group_axis = slides.len() + 1;
        let input = Gather::dense(&cotangent.layout, group_axis, group_axis + 1..group_axis + 2, 0..group_axis);
        let mut patches = Gather::patches(&image.layout, slides);
        std::mem::swap(&mut patches.lines, &mut patches.depth);
        Product::gathered(cotangent, input, image, patches, result)
    }

    fn gathered(
        input: Tensor,
        input_gather: Gather,
        matrix: Tensor,
        matrix_gather: Gather,
        result: ParamId,
    ) -> Product {
        let groups = input.layout.shape[input_gather.group_axis];
        let convolution = Some(Box::new(Convolution { groups, input: input_gather, matrix: matrix_gather }));
        Product { convolution, ..Product::plain(input, None, Weight::dense(matrix, result)) }
    }
}

impl Convolution {
    /// The rows, the columns of one group, and the depth.
    pub fn sizes(&self) -> [usize; 3] {
        [&self.input.lines, &self.matrix.lines, &self.input.depth].map(|digits| digits.iter().map(|d| d.size).product())
    }

    /// Where the elements of the input and of the matrix lie, in the product that this belongs to.
    pub fn addressing(&self, op: &Product) -> [Addressing; 2] {
        [self.input.addressing(&op.input), self.matrix.addressing(&op.weights[0].matrix)]
    }

    /// Whether neighbouring groups are neighbours in both operands, so that a vector can hold one element of each.
    pub fn is_depthwise(&self, op: &Product) -> bool {
        self.groups > 1 && self.addressing(op).iter().all(|operand| operand.group_stride == 1)
    }

    /// A body that stores the result of `op`, whose operands are of `dtype`. Its rows run along the depth.
    pub fn as_reduction(&self, op: &Product, dtype: DType) -> Body {
        let Convolution { groups, input, matrix } = self;
        let sizes = |digits: &[Digit]| digits.iter().map(|digit| digit.size).collect::<Vec<_>>();
        let outer = [sizes(&input.lines), vec![*groups], sizes(&matrix.lines)].concat();
        let dims = [&outer[..], &sizes(&input.depth)].concat().into();
        let mut body = Body { dims, row_axes: input.depth.len(), ..Body::default() };
        let group = input.lines.len();
        let left = input.load(&mut body, (&op.input, dtype), [0, group, outer.len()]);
        let right = matrix.load(&mut body, (&op.weights[0].matrix, dtype), [group + 1, group, outer.len()]);
        let term = body.push(DType::F32, Expr::Binary(BinaryOp::Mul, left, right));
        let sum = body.push(DType::F32, Expr::Reduce(ReduceOp::Sum, term));
        let mut to = Access::direct(op.weights[0].result, Layout::contiguous(&outer));
        to.at.strides.resize(body.dims.len(), 0);
        let value = body.push(dtype, Expr::Cast(sum));
        body.stores.push(Store { to, value });
        body
    }
}

impl Gather {
    fn dense(
        layout: &Layout,
        group_axis: usize,
        lines: impl Iterator<Item = usize>,
        depth: impl Iterator<Item = usize>,
    ) -> Gather {
        let whole = |axis| Digit::whole(layout, axis);
        let origin = Strides::from_elem(0, layout.shape.len());
        Gather { group_axis, origin, lines: lines.map(whole).collect(), depth: depth.map(whole).collect() }
    }

    /// The windows of an image as lines, as in im2col.
    fn patches(image: &Layout, slides: &[Slide]) -> Gather {
        let group_axis = slides.len() + 1;
        let mut patches = Gather::dense(image, group_axis, 0..1, 0..0);
        for (slide, axis) in slides.iter().zip(1..) {
            let digit = |size: usize, step: usize| Digit { size, axis, step: if size > 1 { step as i64 } else { 1 } };
            patches.origin[axis] = -slide.padding;
            patches.lines.push(digit(slide.windows, slide.stride));
            patches.depth.push(digit(slide.taps, slide.dilation));
        }
        patches.depth.push(Digit::whole(image, group_axis + 1));
        patches
    }

    /// The size and the step of each digit that moves along an axis.
    pub(crate) fn moves_along(&self, axis: usize) -> impl Iterator<Item = (usize, i64)> {
        let digits = self.lines.iter().chain(&self.depth);
        digits.filter(move |digit| digit.axis == axis).map(|digit| (digit.size, digit.step))
    }

    /// The axes on which some element lies outside a tensor of this shape.
    pub(crate) fn padded_axes(&self, shape: &[usize]) -> Dims {
        let leaves = |&axis: &usize| {
            let (sizes, strides) = self.moves_along(axis).unzip();
            let (low, high) = Layout { shape: sizes, strides, offset: self.origin[axis] }.span();
            low < 0 || high >= shape[axis] as i64
        };
        (0..shape.len()).filter(leaves).collect()
    }

    fn addressing(&self, Tensor { param, layout }: &Tensor) -> Addressing {
        let padded = self.padded_axes(&layout.shape);
        let unit = |axis: usize| Position {
            offset: layout.strides[axis],
            padded: std::array::from_fn(|number| i64::from(padded.get(number) == Some(&axis))),
        };
        let merged = |digits: &[Digit]| {
            let mut merged: Vec<(usize, Position)> = Vec::new();
            for digit in digits.iter().filter(|digit| digit.size > 1) {
                let step = unit(digit.axis) * digit.step;
                match merged.last_mut() {
                    Some(outer) if outer.1 == step * digit.size as i64 => *outer = (outer.0 * digit.size, step),
                    _ => merged.push((digit.size, step)),
                }
            }
            if merged.is_empty() { vec![(1, Position::default())] } else { merged }
        };
        let start = Position { offset: layout.offset, ..Position::default() };
        Addressing {
            param: *param,
            origin: self.origin.iter().enumerate().fold(start, |origin, (axis, &index)| origin + unit(axis) * index),
            group_stride: if layout.shape[self.group_axis] > 1 { layout.strides[self.group_axis] } else { 0 },
            lines: merged(&self.lines),
            depth: merged(&self.depth),
            extents: padded.iter().map(|&axis| layout.shape[axis]).collect(),
        }
    }

    /// Adds the load of an element, as `f32`, to a body whose axes hold the digits from these places on.
    fn load(&self, body: &mut Body, (tensor, dtype): (&Tensor, DType), [lines, group, depth]: [usize; 3]) -> Value {
        let constant = Affine { offset: 0, strides: Strides::from_elem(0, body.dims.len()) };
        let mut indices: Vec<Affine> =
            self.origin.iter().map(|&offset| Affine { offset, ..constant.clone() }).collect();
        indices[self.group_axis].strides[group] = 1;
        for (digit, axis) in self.lines.iter().zip(lines..).chain(self.depth.iter().zip(depth..)) {
            indices[digit.axis].strides[axis] = if digit.size > 1 { digit.step } else { 0 };
        }

        let padded = self.padded_axes(&tensor.layout.shape);
        let mut access = Access::direct(tensor.param, Affine { offset: tensor.layout.offset, ..constant });
        let mut conditions = Vec::new();
        for (axis, (index, (extent, stride))) in indices.into_iter().zip(tensor.layout.axes()).enumerate() {
            if !padded.contains(&axis) {
                access.at.offset += index.offset * stride;
                access.at.strides.iter_mut().zip(&index.strides).for_each(|(total, step)| *total += step * stride);
                continue;
            }
            let (low, high) = index.over(&body.dims).span();
            let kind = if high.max(-low).max(extent as i64) < 1 << 31 { DType::I32 } else { DType::I64 };
            let index = body.push(kind, Expr::Index(index));
            access.indirect.push(Indirect { index, stride, extent });
            let [before, end] = [-1, extent as i128].map(|at| body.push(kind, Expr::Arg(Scalar::from_i128(kind, at))));
            let compare = |(a, b)| body.push(DType::Bool, Expr::Binary(BinaryOp::Lt, a, b));
            conditions.extend([(before, index), (index, end)].map(compare));
        }
        let element = body.push(dtype, Expr::Load(access));
        let mut element = body.push(DType::F32, Expr::Cast(element));
        let zero = body.push(DType::F32, Expr::Const(Scalar::from_bits(DType::F32, 0)));
        for inside in conditions {
            element = body.push(DType::F32, Expr::Select(inside, element, zero));
        }
        element
    }
}

impl Digit {
    fn whole(layout: &Layout, axis: usize) -> Digit {
        Digit { size: layout.shape[axis], axis, step: 1 }
    }
}

impl Addressing {
    /// Whether the operand is K-major: best read along its depth, and not across its lines.
    pub fn is_depth_major(&self) -> bool {
        let is_unit = |digits: &[(usize, Position)]| digits[digits.len() - 1].1.offset == 1;
        is_unit(&self.depth) || !is_unit(&self.lines)
    }

    /// A bound on the size of any index along a padded axis, and of any difference between two.
    pub fn max_padded_index(&self) -> usize {
        let largest =
            |position: Position| position.padded.iter().map(|index| index.unsigned_abs() as usize).sum::<usize>();
        let moves = self.lines.iter().chain(&self.depth).map(|&(size, step)| (size - 1) * largest(step));
        largest(self.origin) + moves.sum::<usize>() + self.extents.iter().sum::<usize>()
    }

    /// The widest vector, a power of two up to `most`, in which it can be read that way: its elements are neighbours,
    /// start at a multiple of its width, and lie all inside the tensor or all outside.
    pub fn vector_width(&self, most: usize) -> usize {
        let (along, across) =
            if self.is_depth_major() { (&self.depth, &self.lines) } else { (&self.lines, &self.depth) };
        let [outer @ .., (size, Position::NEXT)] = &along[..] else { return 1 };
        let steps = outer.iter().chain(across).map(|(_, step)| step.offset);
        let bits = steps.fold(self.origin.offset | self.group_stride, |bits, step| bits | step);
        1 << (bits | (size | most) as i64).trailing_zeros()
    }
}

impl Position {
    /// The most axes of a tensor that a [`Gather`] may leave.
    pub const MAX_PADDED: usize = 3;
    /// The step to the next element in memory, along an axis that is not padded.
    pub const NEXT: Position = Position { offset: 1, padded: [0; _] };
}

impl Add for Position {
    type Output = Position;

    #[inline]
    fn add(self, other: Position) -> Position {
        let padded = std::array::from_fn(|axis| self.padded[axis] + other.padded[axis]);
        Position { offset: self.offset + other.offset, padded }
    }
}

impl Mul<i64> for Position {
    type Output = Position;

    #[inline]
    fn mul(self, count: i64) -> Position {
        Position { offset: self.offset * count, padded: self.padded.map(|index| index * count) }
    }
}
