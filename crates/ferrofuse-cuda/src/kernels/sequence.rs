//! What the plans of attention and of the delta rule have in common.

use std::fmt::Display;

use ferrofuse_ir::{BackendError, DType, Result, Tensor};

use crate::plan::{Arg, Place, Target, defines};

/// Device code for all of their kernels.
const SEQUENCE: &str = include_str!("sequence.cu");

/// Device code for those that use tensor cores.
pub const FRAGMENTS: &str = include_str!("fragments.cu");

/// Device code for those that use what sm_90a adds. It comes after [`FRAGMENTS`].
pub const HOPPER: &str = include_str!("hopper.cu");

/// The elements of a half type in the widest access.
pub const PIECE: usize = 8;

/// The text of a kernel: its element type, its constants and its files.
pub fn source(dtype: DType, constants: &[(&str, usize)], files: &[&str]) -> String {
    let constants = constants.iter().map(|(name, value)| (*name, value as &dyn Display));
    let all: Vec<_> = [("T", &dtype as &dyn Display)].into_iter().chain(constants).collect();
    defines(&all) + SEQUENCE + &files.concat()
}

/// A tensor's address and the strides of its first `AXES` axes. With three, that is a `View`.
pub fn view<const AXES: usize>(tensor: Option<&Tensor>, dtype: DType) -> impl Iterator<Item = Arg> + use<AXES> {
    let address = tensor.map_or(Arg::NULL, |tensor| Place::of(tensor, dtype).into());
    let strides: [i64; AXES] = tensor.map_or([0; AXES], Tensor::strides);
    [address].into_iter().chain(strides.map(Arg::int))
}

/// Whether the tensor cores can take these operands: a type that they know, in rows of whole, aligned pieces, with
/// a step from one token to the next that `rows_after` can take.
pub fn suits_tensor_cores(operands: [&Tensor; 3], token_axis: usize, dtype: DType, target: &Target) -> bool {
    let near =
        |tensor: &Tensor| tensor.layout.shape[token_axis] == 1 || tensor.layout.strides[token_axis].abs() < 1 << 30;
    let aligned = |tensor: &Tensor| {
        let steps = tensor.layout.axes().take(3).filter(|&(size, _)| size > 1).map(|(_, stride)| stride);
        steps.chain([tensor.layout.offset, tensor.layout.shape[3] as i64]).all(|count| count % PIECE as i64 == 0)
    };
    (dtype == DType::F16 || dtype == DType::BF16 && target.arch >= 80)
        && operands.into_iter().all(|x| aligned(x) && near(x))
}

/// The bytes of a `SharedTile` matrix.
pub fn shared_tile_bytes(height: usize, width: usize) -> usize {
    height * (width + PIECE) * 2
}

/// Refuses counts that the kernels' 32-bit arithmetic cannot hold.
pub fn check_counts(operation: &str, counts: &[(&str, usize)]) -> Result<()> {
    const LIMIT: usize = 1 << 30;
    match counts.iter().find(|&&(_, count)| count >= LIMIT) {
        Some((what, count)) => {
            Err(BackendError::Unsupported(format!("{operation} on CUDA takes fewer than {LIMIT} {what}, not {count}")))
        }
        None => Ok(()),
    }
}
