//! The tensors that together are one quantised weight, and the grids of scales among them.

use std::collections::HashMap;
use std::sync::Arc;

use ferrofuse::{Array, DType, Quantized, stack};
use ferrofuse_nn::Weight;

use super::scheme::GROUP_SIZES;
use crate::{Error, Result};

/// What follows a layer's name in each part that any method has.
const PARTS: [&str; 13] = [
    "weight",
    "scales",
    "biases",
    "global_scale",
    "qweight",
    "qzeros",
    "g_idx",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight_global_scale",
    "weight_zero_point",
    "weight_g_idx",
];

/// The stored parts of a matrix, or of a stack of them.
pub(super) struct Parts<'a> {
    stored: &'a mut HashMap<String, Weight>,
    name: &'a str,
    /// The axes of a stack, which every part starts with.
    pub stack: &'a [usize],
    pub rows: usize,
    pub columns: usize,
}

impl<'a> Parts<'a> {
    /// `None` if the shape is no matrix's.
    pub fn new(stored: &'a mut HashMap<String, Weight>, name: &'a str, shape: &'a [usize]) -> Option<Parts<'a>> {
        let (stack, &[rows, columns]) = shape.split_last_chunk()?;
        Some(Parts { stored, name, stack, rows, columns })
    }

    pub fn has(&self, part: &str) -> bool {
        self.stored.contains_key(&self.name_of(part))
    }

    pub fn dtype(&self, part: &str) -> Option<DType> {
        self.stored.get(&self.name_of(part)).map(Weight::dtype)
    }

    /// The axes of the stack, and then these.
    pub fn shape(&self, axes: &[usize]) -> Vec<usize> {
        [self.stack, axes].concat()
    }

    /// Removes a part, which must have one of these types.
    pub fn take(&mut self, part: &str, dtypes: &[DType]) -> Result<Array> {
        let removed = self.stored.remove(&self.name_of(part));
        let array = removed.ok_or_else(|| self.error(part, "is missing from the checkpoint"))?.dense();
        array.check()?;
        if !dtypes.contains(&array.dtype()) {
            return Err(self.error(part, &format!("holds {}, not {}", array.dtype(), dtypes[0])));
        }
        Ok(array)
    }

    /// The same for a part that must have these axes after those of the stack.
    pub fn take_shaped(&mut self, part: &str, dtypes: &[DType], axes: &[usize]) -> Result<Array> {
        let (array, shape) = (self.take(part, dtypes)?, self.shape(axes));
        if array.shape() != shape {
            let problem = format!("has the shape {:?}, but the config calls for {shape:?}", array.shape());
            return Err(self.error(part, &problem));
        }
        Ok(array)
    }

    /// The same for a matrix of any size. A single number counts as one.
    pub fn take_matrix(&mut self, part: &str, dtypes: &[DType]) -> Result<Array> {
        let array = self.take(part, dtypes)?;
        match array.shape().strip_prefix(self.stack) {
            Some([] | [1]) => Ok(array.reshape(self.shape(&[1, 1]))),
            Some([_, _]) if array.size() > 0 => Ok(array),
            _ => Err(self.error(part, &format!("has the shape {:?}, which does not fit its weight", array.shape()))),
        }
    }

    /// The same for one float for each matrix, as `f32 [.., rows, 1]`.
    pub fn take_row_scales(&mut self, part: &str) -> Result<Array> {
        let scales = self.take_matrix(part, &FLOATS)?;
        if scales.shape() != self.shape(&[1, 1]) {
            return Err(self.error(part, "must hold one number for each matrix"));
        }
        Ok(scales.astype(DType::F32).broadcast_to(self.shape(&[self.rows, 1])).copy())
    }

    /// Which block of the matrix each scale in `part` covers. `block` has the sizes that the config gives for those.
    pub fn grid(&self, part: &str, scales: &Array, block: [Option<usize>; 2]) -> Result<ScaleGrid> {
        // The last block may be partial, which the counts alone cannot tell.
        let size = |length: usize, count: usize, given: Option<usize>| {
            given
                .filter(|&size| length.div_ceil(size) == count)
                .or(length.is_multiple_of(count).then(|| length / count))
        };
        let (rows, columns) = (self.rows, self.columns);
        let (Some(height), Some(width)) =
            (size(rows, scales.dim(-2), block[0]), size(columns, scales.dim(-1), block[1]))
        else {
            return Err(self.error(part, &format!("has a shape that does not divide a weight of {rows} by {columns}")));
        };
        let Some(group) = fitting_group(columns, width) else {
            let problem = format!("has groups of {width} in rows of {columns}, and both must be multiples of 32");
            return Err(self.error(part, &problem));
        };
        Ok(ScaleGrid { rows, columns, height, width, group })
    }

    pub fn error(&self, part: &str, problem: &str) -> Error {
        Error::tensor(&self.name_of(part), problem)
    }

    /// Stores the weight that the parts have made.
    pub fn replace_with(self, packed: Quantized) -> Result<()> {
        let problem =
            |error: ferrofuse::Error| format!("is no packed form of rows of {}: {}", self.columns, error.message());
        packed.check().map_err(|error| Error::tensor(self.name, problem(error)))?;
        self.stored.insert(self.name.to_owned(), packed.into());
        Ok(())
    }

    /// Stacked experts are parameters with no `.weight`, so `weight_scale` follows their name as `_scale`.
    fn name_of(&self, part: &str) -> String {
        match part.strip_prefix("weight") {
            Some(end) => format!("{}{end}", self.name),
            None => format!("{}.{part}", self.name.trim_end_matches(".weight")),
        }
    }
}

/// The types that scales may have.
pub(super) const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

/// Blocks of a matrix that each share a scale, and the size of a format's groups that fit in those.
pub(super) struct ScaleGrid {
    rows: usize,
    columns: usize,
    height: usize,
    pub width: usize,
    pub group: usize,
}

impl ScaleGrid {
    /// Turns a number for each block into one for each group of each row.
    pub fn expand(&self, blocks: &Array) -> Array {
        let repeated = |x: &Array, axis: i32, count: usize, times: usize| {
            if times == 1 {
                return x.clone();
            }
            let indices: Vec<u8> = (0..count).flat_map(|at| ((at / times) as u32).to_le_bytes()).collect();
            x.take(&Array::from_host(Arc::new(indices), &[count], DType::U32), axis)
        };
        let groups = repeated(blocks, -1, self.columns / self.group, self.width / self.group);
        repeated(&groups, -2, self.rows, self.height)
    }
}

/// The largest group of a format that divides both a row and the runs of it that share a scale.
pub(super) fn fitting_group(columns: usize, run: usize) -> Option<usize> {
    GROUP_SIZES.into_iter().find(|&group| columns.is_multiple_of(group) && run.is_multiple_of(group))
}

/// See [`QuantMethod::stack_experts`](super::QuantMethod::stack_experts). `layer` is a name such as
/// `mlp.experts.up_proj`.
pub(super) fn stack_experts(stored: &mut HashMap<String, Weight>, layer: &str, count: usize, scales: &str) {
    let Some((mlp, projection)) = layer.split_once(".experts.") else { return };
    let name = |expert: usize, part: &str| format!("{mlp}.experts.{expert}.{projection}.{part}");
    let kind =
        |expert: usize, part: &str| stored.get(&name(expert, part)).map(|tensor| (tensor.shape(), tensor.dtype()));
    let is_as_first = |expert: usize| PARTS.iter().all(|part| kind(expert, part) == kind(0, part));
    if kind(0, scales).is_none() || !(1..count).all(is_as_first) {
        return;
    }
    for part in PARTS {
        let each: Vec<Array> =
            (0..count).map_while(|expert| stored.remove(&name(expert, part))).map(|tensor| tensor.dense()).collect();
        if !each.is_empty() {
            stored.insert(format!("{layer}.{part}"), stack(&each, 0).into());
        }
    }
}
