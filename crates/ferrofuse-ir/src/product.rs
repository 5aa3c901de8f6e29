//! The one anchor for matrix products: a prologue, an input, weights and epilogues.

use crate::{Access, Body, Convolution, DType, Expr, Layout, Packing, ParamId, Store, Tensor};

/// The most experts of a token whose sum is unrolled.
const MAX_SUMMED_EXPERTS: usize = 16;

/// Products of one input with one or more weights, fused with the work before and after them.
///
/// It means: run the prologue, then every product, then every epilogue. A back end may do just that, with scratch
/// memory for the local parameters. The rules below also let each group of threads on a GPU run the whole prologue for
/// itself, take some points of an epilogue, and compute just the results that those points load: an element that a
/// body stores to memory is touched by no other body.
///
/// The *rows* of a product are those of all matrices of its batch, numbered consecutively.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    /// Fills `input`, which is then local and contiguous. It may reduce, and may store to other parameters that the
    /// kernel does not read. It loads no local parameter, and its stores have no indirect part.
    pub prologue: Option<Body>,
    /// `[batch.., rows, depth]`. The batch strides are arbitrary. See [`Weight::matrix`] for the others.
    pub input: Tensor,
    /// `I32 [batch..]`: the expert of each weight that a matrix of the input is routed to, clamped to those there are.
    pub routing: Option<Tensor>,
    /// The matrices that multiply the input.
    pub weights: Vec<Weight>,
    /// Bodies that load results, with no indirect part. They load no other local parameter, and store to none.
    ///
    /// One without a reduction is *pointwise*. Its first axis runs over the rows, even when there is only one. It has
    /// from one to [`Product::MAX_COLUMNS`] loads from the results, which are local. The first stride of each is the
    /// result's width, so its offset and other axes choose a column, and no column is loaded twice.
    ///
    /// One that reduces, as over a head or over a token's experts, may load any elements of results that no pointwise
    /// one loads.
    pub epilogues: Vec<Body>,
    /// How the matrices are gathered from `input` and the weight, which may then have any shape. It has rules of its
    /// own.
    pub convolution: Option<Box<Convolution>>,
}

/// One factor of a [`Product`]: `result = input · matrixᵀ`, rounded to the operands' type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Weight {
    /// `[batch.., width, depth]`, or `[experts, width, depth]` with a routing.
    ///
    /// Dense matrices, and the input that they multiply, are row-major or column-major: one of the last two strides is
    /// 1, and the other is at least the size of that unit-stride axis, even where a size is 1. Packed ones have words
    /// in place of the depth and no batch axes, and the last stride of their input is 1.
    pub matrix: Tensor,
    /// How `matrix` is quantised, if it is.
    pub packing: Option<Packing>,
    /// `[batch.., rows, width]`. It is local if only epilogues need it.
    pub result: ParamId,
}

/// One dense factor of a [`Product`] in the terms of BLAS, for loops that fuse nothing.
#[derive(Clone, Debug)]
pub struct Matmul {
    /// `[batch.., m, k]`.
    pub lhs: Tensor,
    /// `[batch.., k, n]`, or `[experts, k, n]` with a routing.
    pub rhs: Tensor,
    /// See [`Product::routing`].
    pub routing: Option<Tensor>,
    /// `[batch.., m, n]`.
    pub out: ParamId,
}

/// The most rows of a [`Product`] that gains from a prologue and epilogues on a device.
#[derive(Clone, Copy, Debug)]
pub struct FusedRows {
    /// With dense weights and no routing.
    pub dense: usize,
    /// The same, where the weights are stored as `[in, out]`.
    pub transposed: usize,
    /// With packed weights and no routing.
    pub packed: usize,
    /// With a routing.
    pub routed: usize,
    /// With more rows than `dense` or `transposed`, when it takes one [element-wise](Product::is_elementwise) epilogue.
    pub tiled: usize,
    /// As a convolution, which takes the same.
    pub convolution: usize,
}

impl Product {
    /// The most columns of the results that one point of a pointwise epilogue loads.
    pub const MAX_COLUMNS: usize = 4;

    /// A product with one weight and nothing fused.
    pub fn plain(input: Tensor, routing: Option<Tensor>, weight: Weight) -> Product {
        Product { prologue: None, input, routing, weights: vec![weight], epilogues: Vec::new(), convolution: None }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        match &self.convolution {
            Some(convolution) => convolution.sizes()[0],
            None => self.input.layout.size() / self.depth(),
        }
    }

    /// The length of each row of the input.
    pub fn depth(&self) -> usize {
        let shape = &self.input.layout.shape;
        match &self.convolution {
            Some(convolution) => convolution.sizes()[2],
            None => shape[shape.len() - 1],
        }
    }

    /// The columns of the first weight's result.
    pub fn width(&self) -> usize {
        match &self.convolution {
            Some(convolution) => convolution.groups * convolution.sizes()[1],
            None => self.weights[0].width(),
        }
    }

    /// Whether each point of a body loads the element of the first weight's result that has its own row-major position,
    /// and no other. Its last axis then runs over the columns, and the others over the rows.
    pub fn is_elementwise(&self, body: &Body) -> bool {
        let mut loads = body.loads().filter(|load| self.weight_of(load).is_some());
        let (Some(load), None) = (loads.next(), loads.next()) else { return false };
        let in_order = load.indirect.is_empty() && load.at.offset == 0 && load.at.over(&body.dims).is_contiguous();
        let is_whole = body.dims.len() > 1 && body.dims.last() == Some(&self.width());
        let is_whole = is_whole && body.size() == self.rows() * self.width();
        body.row_axes == 0 && load.param == self.weights[0].result && in_order && is_whole
    }

    /// Where each row of the input starts.
    pub fn row_starts(&self) -> Layout {
        self.input.layout.select(0..self.input.layout.shape.len() - 1)
    }

    /// Whether any weight is packed.
    pub fn is_packed(&self) -> bool {
        self.weights.iter().any(|weight| weight.packing.is_some())
    }

    /// Whether each result is the dot product of two contiguous rows, and all rows share their weights unless they are
    /// routed. That is how a model's weights are stored, and what fused kernels take.
    pub fn is_linear_layer(&self) -> bool {
        let along_depth = |tensor: &Tensor| tensor.layout.strides.last() == Some(&1);
        (self.routing.is_some() || self.input.layout.shape.len() == 2)
            && along_depth(&self.input)
            && self.weights.iter().all(|weight| along_depth(&weight.matrix))
    }

    /// Whether it is such a layer without a routing, but for its weights, which are stored as `[in, out]`.
    pub fn is_transposed_layer(&self) -> bool {
        let along_width = |weight: &Weight| matches!(weight.matrix.layout.strides[..], [1, _]);
        matches!(self.input.layout.strides[..], [_, 1])
            && self.routing.is_none()
            && self.weights.iter().all(along_width)
    }

    /// The weight whose result an access reads.
    pub fn weight_of(&self, load: &Access) -> Option<&Weight> {
        self.weights.iter().find(|weight| weight.result == load.param)
    }

    /// Whether a pointwise epilogue takes the result of a weight.
    pub fn is_consumed(&self, weight: &Weight) -> bool {
        let mut loads = self.epilogues.iter().filter(|body| body.row_axes == 0).flat_map(Body::loads);
        loads.any(|load| load.param == weight.result)
    }

    /// The form for kernels that compute each result where it is loaded, and the epilogues that must run after those.
    ///
    /// In it, pointwise epilogues take all results: a new one stores each result that had none. `local` makes the
    /// parameter for such a result, given its length.
    pub fn split_at_reductions(&self, dtype: DType, mut local: impl FnMut(usize) -> ParamId) -> (Product, Vec<Body>) {
        let mut fused = self.clone();
        let reducing = fused.epilogues.extract_if(.., |body| body.row_axes > 0).collect();
        for weight in fused.weights.iter_mut().filter(|weight| !self.is_consumed(weight)) {
            let layout = Layout::contiguous(&[self.rows(), weight.width()]);
            let stored = std::mem::replace(&mut weight.result, local(layout.size()));
            let mut copy = Body { dims: layout.shape.clone(), ..Body::default() };
            let value = copy.push(dtype, Expr::Load(Access::direct(weight.result, layout.clone())));
            copy.stores.push(Store { to: Access::direct(stored, layout), value });
            fused.epilogues.push(copy);
        }
        (fused, reducing)
    }

    /// If all that a routed product does with its result is to sum it over the experts of each token: that epilogue as
    /// a pointwise one whose first axis runs over the tokens, and the number of experts.
    pub fn unrolled_sum(&self) -> Option<(Body, usize)> {
        let ([weight], [body]) = (&self.weights[..], &self.epilogues[..]) else { return None };
        let (outer, &[experts]) = body.split_dims() else { return None };
        let mut loads = body.loads().filter(|load| load.param == weight.result);
        let (Some(load), None) = (loads.next(), loads.next()) else { return None };

        let (width, tokens, taken) = (weight.width() as i64, self.rows() / experts, load.at.over(&body.dims));
        let token_axes = usize::from(tokens > 1);
        let runs_over_tokens = tokens == 1 || taken.axes().next() == Some((tokens, experts as i64 * width));
        let runs_over_experts = self.rows().is_multiple_of(experts) && taken.strides[outer.len()] == width;
        if !(experts <= MAX_SUMMED_EXPERTS && outer.len() > token_axes && runs_over_tokens && runs_over_experts) {
            return None;
        }
        let (low, high) = taken.select(token_axes..outer.len()).span();
        let mut unrolled = body.with_rows_unrolled();
        if tokens == 1 {
            unrolled.dims.insert(0, 1);
            unrolled.affines_mut().for_each(|at| at.strides.insert(0, 0));
        }
        (low >= 0 && high < width).then_some((unrolled, experts))
    }

    /// The product with one of the weights, which is dense.
    pub fn matmul(&self, weight: &Weight) -> Matmul {
        Matmul {
            lhs: self.input.clone(),
            rhs: weight.matrix.transposed(),
            routing: self.routing.clone(),
            out: weight.result,
        }
    }
}

impl From<Matmul> for Product {
    fn from(Matmul { lhs, rhs, routing, out }: Matmul) -> Product {
        Product::plain(lhs, routing, Weight::dense(rhs.transposed(), out))
    }
}

impl Weight {
    /// A matrix that is not packed.
    pub fn dense(matrix: Tensor, result: ParamId) -> Weight {
        Weight { matrix, packing: None, result }
    }

    /// The columns of the result.
    pub fn width(&self) -> usize {
        self.matrix.layout.shape[self.matrix.layout.shape.len() - 2]
    }

    /// The matrix, and any external scales and biases.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.matrix].into_iter().chain(self.packing.iter().flat_map(|packing| &packing.scales_and_biases))
    }
}

impl FusedRows {
    /// The limit for one kind of product.
    pub fn of(&self, packed: bool, routed: bool) -> usize {
        match (routed, packed) {
            (true, _) => self.routed,
            (false, true) => self.packed,
            (false, false) => self.dense,
        }
    }
}
