//! Products of a few rows, with the prologues and epilogues that language models have.

use super::{PRODUCT_TYPES, rms_norm};
use crate::conformance::{Builder, Case, Fill};
use crate::{
    Access, Anchor, BinaryOp, Body, Capabilities, DType, Format, Layout, ParamId, Product, Tensor, UnaryOp, Value,
    Weight,
};

/// What comes before the products.
#[derive(Clone, Copy, Debug)]
pub enum Prologue {
    /// Nothing.
    None,
    /// The product of two inputs.
    Gate,
    /// An RMS norm of each row.
    Norm,
    /// The same, which is stored too.
    StoredNorm,
    /// An RMS norm of each of this many heads.
    HeadNorm(usize),
}

/// What comes after the products.
#[derive(Clone, Copy, Debug)]
pub enum Epilogue {
    /// A store.
    Plain,
    /// A bias, and a store as `f32`.
    Bias,
    /// An addition in place.
    Residual,
    /// `silu(gate) · up`, of two weights.
    GateUp,
    /// A sum over four interleaved columns of one weight.
    Interleaved,
    /// Queries, keys and values with heads of this size: two are rotated, and two go to a cache by an index.
    Qkv(usize),
    /// Three weights: an RMS norm of each head of this size for two of them, and a store for the third.
    HeadNorms(usize),
}

/// A [`Product`] with random operands.
#[derive(Clone, Copy, Debug)]
pub struct MatvecShape {
    /// The operands' type.
    pub dtype: DType,
    /// The rows of the input.
    pub rows: usize,
    /// The length of each row.
    pub depth: usize,
    /// The width of each weight; that of the queries is twice this.
    pub width: usize,
    /// Elements before and between the rows of each weight, and of an input with no prologue.
    pub padding: usize,
    /// What comes first.
    pub prologue: Prologue,
    /// What comes last.
    pub epilogue: Epilogue,
}

/// Each prologue and epilogue in each type, and every number of rows.
pub fn matvec(capabilities: &Capabilities) -> Vec<Case> {
    let most = capabilities.fused_rows.dense.max(1);
    let mut shapes = Vec::new();
    for dtype in PRODUCT_TYPES {
        let shape = |rows: usize, depth, width, padding, prologue, epilogue| MatvecShape {
            dtype,
            rows: rows.min(most),
            depth,
            width,
            padding,
            prologue,
            epilogue,
        };
        shapes.extend([
            shape(1, 1, 1, 0, Prologue::None, Epilogue::Plain),
            shape(1, 576, 1031, 0, Prologue::None, Epilogue::Plain),
            shape(2, 67, 33, 0, Prologue::None, Epilogue::Bias),
            shape(3, 128, 50, 3, Prologue::None, Epilogue::Plain),
            shape(1, 9000, 24, 0, Prologue::None, Epilogue::Residual),
            shape(1, 1024, 200, 0, Prologue::Norm, Epilogue::Bias),
            shape(2, 512, 96, 0, Prologue::HeadNorm(4), Epilogue::Residual),
            shape(5, 203, 70, 0, Prologue::Gate, Epilogue::Residual),
            shape(1, 576, 384, 0, Prologue::Norm, Epilogue::GateUp),
            shape(most, 100, 37, 0, Prologue::Norm, Epilogue::GateUp),
            shape(2, 64, 132, 8, Prologue::None, Epilogue::Interleaved),
            shape(1, 576, 192, 0, Prologue::Norm, Epilogue::Qkv(64)),
            shape(4, 90, 30, 0, Prologue::None, Epilogue::Qkv(10)),
            shape(1, 320, 64, 0, Prologue::StoredNorm, Epilogue::HeadNorms(32)),
            shape(7, 96, 40, 0, Prologue::StoredNorm, Epilogue::HeadNorms(20)),
        ]);
        if dtype == DType::BF16 {
            shapes.extend((1..=most).map(|rows| shape(rows, 256, 72, 0, Prologue::Norm, Epilogue::Residual)));
        }
    }
    let transposed = shapes.iter().filter(|shape| shape.rows <= capabilities.fused_rows.transposed).step_by(4);
    shapes.iter().map(MatvecShape::case).chain(transposed.map(MatvecShape::transposed_case)).collect()
}

impl MatvecShape {
    /// The case of this shape.
    pub fn case(&self) -> Case {
        self.build(format!("{self:?}"), |b, widths| self.weights(b, widths))
    }

    /// The case with its weights stored as `[in, out]`.
    pub fn transposed_case(&self) -> Case {
        let weight = |b: &Builder, width: usize| {
            let (strides, bound) = ([1, (width + self.padding) as i64], 2.0 / (self.depth as f64).sqrt());
            let layout = Layout::strided(&[width, self.depth], &strides, self.padding as i64);
            Weight::dense(
                b.tensor(self.dtype, layout, Fill::uniform(-bound, bound)),
                b.local(self.dtype, self.rows * width),
            )
        };
        self.build(format!("{self:?}, transposed"), |b, widths| widths.iter().map(|&width| weight(b, width)).collect())
    }

    /// The case with weights of these formats, in turn and repeated. `None` is a dense weight.
    pub fn packed_case(&self, formats: &[Option<Format>]) -> Case {
        let weight = |b: &Builder, width: usize, format: Option<Format>| {
            let Some(format) = format else { return self.weights(b, &[width]).remove(0) };
            let (matrix, packing) = b.packed(format, self.dtype, &[width], self.depth);
            Weight { matrix, packing: Some(packing), result: b.local(self.dtype, self.rows * width) }
        };
        self.build(format!("{self:?} of {formats:?}"), |b, widths| {
            widths.iter().zip(formats.iter().cycle()).map(|(&width, &format)| weight(b, width, format)).collect()
        })
    }

    fn build(&self, name: String, weights: impl Fn(&Builder, &[usize]) -> Vec<Weight>) -> Case {
        let b = Builder::default();
        let (prologue, input) = self.input(&b);
        let widths = match self.epilogue {
            Epilogue::GateUp => vec![self.width; 2],
            Epilogue::Qkv(_) | Epilogue::HeadNorms(_) => vec![2 * self.width, self.width, self.width],
            _ => vec![self.width],
        };
        let weights = weights(&b, &widths);
        let results: Vec<ParamId> = weights.iter().map(|weight| weight.result).collect();
        let epilogues = match self.epilogue {
            Epilogue::Qkv(head_size) => self.qkv(&b, &results, head_size),
            Epilogue::HeadNorms(head_size) => {
                let mut norms = [0, 1].map(|at| self.head_norm(&b, results[at], widths[at], head_size)).to_vec();
                norms.push(self.pointwise(&b, &results[2..]));
                norms
            }
            Epilogue::Interleaved => vec![self.interleaved(&b, results[0])],
            _ => vec![self.pointwise(&b, &results)],
        };
        b.finish(
            name,
            Anchor::Product(Box::new(Product {
                prologue,
                input,
                routing: None,
                weights,
                epilogues,
                convolution: None,
            })),
        )
    }

    fn padded(&self, rows: usize) -> Layout {
        Layout::strided(&[rows, self.depth], &[(self.depth + self.padding) as i64, 1], self.padding as i64)
    }

    fn input(&self, b: &Builder) -> (Option<Body>, Tensor) {
        let &MatvecShape { dtype, rows, depth, .. } = self;
        let norm = |dims: &[usize], gain_strides: &[i64]| {
            b.begin(dims, 1);
            let gain = b.view(dtype, 0, gain_strides, Fill::uniform(0.5, 1.0));
            rms_norm(b, b.read(dtype, Fill::random()), gain, dims[dims.len() - 1])
        };
        let value = match self.prologue {
            Prologue::None => return (None, b.tensor(dtype, self.padded(rows), Fill::random())),
            Prologue::Gate => {
                b.begin(&[rows * depth], 0);
                b.mul(b.read(dtype, Fill::random()), b.read(dtype, Fill::random()))
            }
            Prologue::Norm | Prologue::StoredNorm => norm(&[rows, depth], &[0, 1]),
            Prologue::HeadNorm(heads) => norm(&[rows, heads, depth / heads], &[0, 0, 1]),
        };
        if let Prologue::StoredNorm = self.prologue {
            b.emit(value);
        }
        let param = b.local(dtype, rows * depth);
        b.store(b.own(param), value);
        (Some(b.end()), Tensor { param, layout: Layout::contiguous(&[rows, depth]) })
    }

    /// Matrices that give results of about 1. The first has its own parameter, and the others share one.
    fn weights(&self, b: &Builder, widths: &[usize]) -> Vec<Weight> {
        let bound = 2.0 / (self.depth as f64).sqrt();
        let mut weights = Vec::new();
        for group in [&widths[..1], &widths[1..]].into_iter().filter(|group| !group.is_empty()) {
            let mut matrix = b.tensor(self.dtype, self.padded(group.iter().sum()), Fill::uniform(-bound, bound));
            for &width in group {
                matrix.layout.shape[0] = width;
                weights.push(Weight::dense(matrix.clone(), b.local(self.dtype, self.rows * width)));
                matrix.layout.offset += width as i64 * matrix.layout.strides[0];
            }
        }
        weights
    }

    fn pointwise(&self, b: &Builder, results: &[ParamId]) -> Body {
        b.begin(&[self.rows, self.width], 0);
        let y = b.load(b.own(results[0]));
        match self.epilogue {
            Epilogue::Bias => b.emit(b.cast(DType::F32, b.add(y, b.view(self.dtype, 0, &[0, 1], Fill::random())))),
            Epilogue::Residual => {
                let residual = b.own(b.input(self.dtype, self.rows * self.width, Fill::random()));
                b.store(residual.clone(), b.add(b.load(residual), y));
            }
            Epilogue::GateUp => b.emit(b.mul(b.mul(y, b.unary(UnaryOp::Sigmoid, y)), b.load(b.own(results[1])))),
            _ => b.emit(y),
        }
        b.end()
    }

    fn head_norm(&self, b: &Builder, result: ParamId, width: usize, head_size: usize) -> Body {
        b.begin(&[self.rows * width / head_size, head_size], 1);
        let gain = b.view(self.dtype, 0, &[0, 1], Fill::uniform(0.5, 1.0));
        b.emit(rms_norm(b, b.load(b.own(result)), gain, head_size));
        b.end()
    }

    fn interleaved(&self, b: &Builder, result: ParamId) -> Body {
        b.begin(&[self.rows, self.width / 4], 0);
        let [p, q, r, s] = [0, 1, 2, 3].map(|column| b.load(Access::strided(result, column, &[self.width as i64, 4])));
        b.emit(b.add(b.mul(p, q), b.binary(BinaryOp::Sub, r, s)));
        b.end()
    }

    fn qkv(&self, b: &Builder, results: &[ParamId], head_size: usize) -> Vec<Body> {
        let &MatvecShape { dtype, rows, width, .. } = self;
        let (heads, half, slots) = (width / head_size, head_size / 2, 2 * rows + 3);
        let angles = b.input(DType::F32, rows * half, Fill::uniform(-3.0, 3.0));
        let positions =
            b.input(DType::I32, rows, Fill::each(|row, _| if row == 2 { -1.0 } else { 2.0 * row as f64 + 1.0 }));
        let [keys, values] = [(); 2].map(|()| b.input(dtype, slots * width, Fill::random()));
        let queries = b.output(dtype, rows * 2 * width);
        let cached = |cache, offset| {
            let slot = b.load(Access::strided(positions, 0, &[1, 0, 0]));
            Access::strided(cache, offset, &[0, (slots * head_size) as i64, 1]).indexed(slot, head_size as i64, slots)
        };
        let by_head =
            |param, offset, heads| Access::strided(param, offset, &[(heads * head_size) as i64, head_size as i64, 1]);
        let rotated = |result, heads, target: &dyn Fn(i64) -> Access| {
            b.begin(&[rows, heads, half], 0);
            let offsets = [0, half as i64];
            let angle = b.load(Access::strided(angles, 0, &[half as i64, 0, 1]));
            let pair = rotate(b, offsets.map(|offset| b.load(by_head(result, offset, heads))), angle);
            offsets.into_iter().zip(pair).for_each(|(offset, value)| b.store(target(offset), value));
            b.end()
        };
        let q = rotated(results[0], 2 * heads, &|offset| by_head(queries, offset, 2 * heads));
        let k = rotated(results[1], heads, &|offset| cached(keys, offset));
        b.begin(&[rows, heads, head_size], 0);
        b.store(cached(values, 0), b.load(b.own(results[2])));
        vec![q, k, b.end()]
    }
}

fn rotate(b: &Builder, pair: [Value; 2], angle: Value) -> [Value; 2] {
    let [x, y] = pair.map(|value| b.cast(DType::F32, value));
    let (cos, sin) = (b.unary(UnaryOp::Cos, angle), b.unary(UnaryOp::Sin, angle));
    let rotated = [b.binary(BinaryOp::Sub, b.mul(x, cos), b.mul(y, sin)), b.add(b.mul(y, cos), b.mul(x, sin))];
    rotated.map(|value| b.cast(b.dtype(pair[0]), value))
}
