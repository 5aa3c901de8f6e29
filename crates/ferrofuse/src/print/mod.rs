//! Prints arrays as NumPy does: in nested brackets, with aligned columns, and only the corners of large ones.

mod numbers;

use std::fmt;

use ferrofuse_ir::Scalar;

use crate::{Array, Result, Slice, concatenate};

/// An array with more elements than this is summarised.
const THRESHOLD: usize = 1000;
/// The entries that a summary shows at each end of an axis.
const EDGE: usize = 3;
const LINE_WIDTH: usize = 75;
const ELLIPSIS: &str = "...";

/// Computes the array and shows it as NumPy's `print` does. A precision, as in `{:.3}`, limits the decimals.
///
/// Of more than 1,000 elements only the corners are fetched. An array with no value shows its error.
///
/// ```
/// # use ferrofuse::Array;
/// let x = Array::from_slice(&[1.0f32, -2.5, 3.125, 40.0], &[2, 2]);
/// assert_eq!(format!("{x}"), "[[ 1.    -2.5  ]\n [ 3.125 40.   ]]");
/// assert_eq!(format!("{:.2}", x.reshape(&[4]) / 3), "[ 0.33 -0.83  1.04 13.33]");
/// assert_eq!(Array::arange(5000).to_string(), "[   0    1    2 ... 4997 4998 4999]");
/// ```
impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match text(self, f.precision()) {
            Ok(text) => f.write_str(&text),
            Err(error) => write!(f, "Array(failed: {error})"),
        }
    }
}

/// An axis as it is shown.
#[derive(Clone, Copy)]
struct Axis {
    shown: usize,
    /// Whether entries are left out in the middle.
    is_elided: bool,
}

fn text(array: &Array, precision: Option<usize>) -> Result<String> {
    let axis = |&size: &usize| {
        let is_elided = array.size() > THRESHOLD && size > 2 * EDGE;
        Axis { shown: if is_elided { 2 * EDGE } else { size }, is_elided }
    };
    let axes: Vec<Axis> = array.shape().iter().map(axis).collect();
    let values = scalars(corners(array, &axes).lowered())?;
    Ok(match values[..] {
        [] => "[]".into(),
        _ if array.is_complex() => nested(&numbers::complex(&values, precision), &axes, 1),
        [value] if axes.is_empty() => numbers::scalar(value, precision),
        _ => nested(&numbers::aligned(&values, precision), &axes, 1),
    })
}

fn corners(array: &Array, axes: &[Axis]) -> Array {
    let mut corners = array.clone();
    for axis in (0..axes.len()).filter(|&axis| axes[axis].is_elided) {
        let part = |slice: Slice| corners.slice(&[vec![Slice::from(..); axis], vec![slice]].concat());
        corners = concatenate(&[part(Slice::from(..EDGE)), part(Slice::from(array.dim(axis) - EDGE..))], axis);
    }
    corners
}

fn scalars(array: &Array) -> Result<Vec<Scalar>> {
    let dtype = array.dtype();
    let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    Ok(array.to_bytes()?.chunks(dtype.size()).map(|bytes| Scalar::from_bits(dtype, bits(bytes))).collect())
}

/// The elements of a block in brackets. `depth` counts its own bracket and those around it.
fn nested(items: &[String], axes: &[Axis], depth: usize) -> String {
    let Some((axis, inner)) = axes.split_first() else { return items[0].clone() };
    let blocks = items.chunks(items.len() / axis.shown);
    let mut entries: Vec<String> = blocks.map(|block| nested(block, inner, depth + 1)).collect();
    if axis.is_elided {
        entries.insert(EDGE, ELLIPSIS.into());
    }
    if inner.is_empty() {
        entries = lines(entries, LINE_WIDTH.saturating_sub(2 * depth));
    }
    format!("[{}]", entries.join(&("\n".repeat(inner.len().max(1)) + &" ".repeat(depth))))
}

fn lines(items: Vec<String>, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for item in items {
        match lines.last_mut() {
            Some(line) if line.len() + 1 + item.len() <= width => line.extend([" ", &item]),
            Some(line) => {
                line.truncate(line.trim_end().len());
                lines.push(item);
            }
            None => lines.push(item),
        }
    }
    lines
}
