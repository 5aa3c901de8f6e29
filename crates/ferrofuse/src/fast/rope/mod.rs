//! Rotary position embedding (RoPE).

mod cache;
mod options;
mod phases;
mod scaling;

pub use options::RopeOptions;
pub use scaling::{RopeScaling, YarnOptions};

use cache::Contents;
use phases::Phases;

use crate::error::{bail, ensure};
use crate::ops::{Term, working_type};
use crate::{Array, DType, Operand, Result, async_eval, s, shape, r#where};

/// Rotates pairs of channels of `x`, `[batch, heads, tokens, size]`, by their positions times a frequency for each pair.
///
/// | `positions` | meaning |
/// | --- | --- |
/// | an integer, or an array `[]` | the first token's position in every sequence |
/// | `[batch]` | the first token's position in each sequence |
/// | `[batch, tokens]` | each token's position |
/// | `[3, batch, tokens]` | each token's time, height and width, for options with [sections](RopeOptions::sections) |
///
/// Angles are exact at any position, and the result is rounded to the type of `x` once. The rotation fuses with the
/// work around it, and happens in place if nothing else holds `x`.
///
/// ```
/// use ferrofuse::Array;
/// use ferrofuse::fast::{RopeOptions, rope};
///
/// let x = Array::from_slice(&[1.0f32, 0.0], &[1, 1, 1, 2]);
/// let rotated = rope(&x, 1_000_000, &RopeOptions::new(2, 10_000.0)).to_vec::<f32>()?;
/// assert!((rotated[1] - 1e6f64.sin() as f32).abs() < 2e-6);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn rope(x: &Array, positions: impl Operand, options: &RopeOptions) -> Array {
    #[track_caller]
    #[inline(never)]
    fn inner(x: &Array, positions: Term, options: &RopeOptions) -> Array {
        Array::op("rope", &[&[x], positions.array().as_slice()].concat(), || {
            let positions = token_positions(x, positions, options)?;
            if x.size() == 0 {
                return options.check().map(|()| x.clone());
            }
            rotate(x, &positions, &positions.max_keepdims([1, 2]).squeeze(2), options)
        })
    }
    inner(x, positions.term(), options)
}

/// [`rope`], where dynamic NTK and LongRoPE take each token's frequencies from `lengths`, `[batch, tokens]`.
///
/// A chunk of a prompt is then rotated as it would be in one call over the whole prompt.
///
/// ```
/// use ferrofuse::fast::{RopeOptions, RopeScaling, rope, rope_at_lengths};
/// use ferrofuse::{Array, DType, s};
///
/// let options = RopeOptions::new(4, 100.0).scaling(RopeScaling::dynamic_ntk(2.0, 4));
/// let x = Array::ones(&[1, 1, 9, 4], DType::F32);
/// let chunk = rope_at_lengths(&x.slice(s![.., .., ..3]), 0, &Array::full(&[1, 3], 9), &options);
/// assert_eq!(chunk.to_vec::<f32>()?, rope(&x, 0, &options).to_vec::<f32>()?[..12]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn rope_at_lengths(x: &Array, positions: impl Operand, lengths: &Array, options: &RopeOptions) -> Array {
    let positions = positions.term();
    Array::op("rope_at_lengths", &[&[x, lengths], positions.array().as_slice()].concat(), || {
        let positions = token_positions(x, positions, options)?;
        ensure!(lengths.shape() == [x.dim(0), x.dim(2)], Shape, "lengths must be [{}, {}]", x.dim(0), x.dim(2));
        ensure!(lengths.dtype().is_integer(), DType, "lengths must be integers, not {}", lengths.dtype());
        if x.size() == 0 {
            return options.check().map(|()| x.clone());
        }
        rotate(x, &positions, &(lengths.astype(DType::I32) - 1), options)
    })
}

/// Rotates `x` in sequences that end at the positions `last`.
fn rotate(x: &Array, positions: &Array, last: &Array, options: &RopeOptions) -> Result<Array> {
    let angles = Phases::new(options, last)?.angles(positions, working_type(x.dtype()));
    apply_rotation(x, cos_and_sin(&angles, options), options)
}

/// The cosines and the sines of the first `length` positions, each `f32 [length, pairs]`, for [`rope_with_table`].
///
/// They include the scaling's attention factor. Threads that ask for the same table on one device share it, if it is
/// among the last 64 MiB of tables.
///
/// ```
/// use ferrofuse::fast::{RopeOptions, rope_table};
///
/// let (cos, sin) = rope_table(4096, &RopeOptions::new(64, 10_000.0));
/// assert_eq!((cos.shape(), sin.shape()), (&[4096, 32][..], &[4096, 32][..]));
/// ```
#[track_caller]
pub fn rope_table(length: usize, options: &RopeOptions) -> (Array, Array) {
    let [cos, sin] = Array::ops("rope_table", &[], || {
        ensure!(length <= i32::MAX as usize, Size, "a table has at most {} positions, not {length}", i32::MAX);
        let positions = Array::arange(length).reshape(shape![1, length, 1]);
        let phases = Phases::new(options, &Array::full(&[1, 1], length as i32 - 1))?;
        cache::get(options, Contents::Table { length }, || {
            let angles = phases.angles(&positions, DType::F32).reshape(shape![length, options.dims() / 2]);
            let table = cos_and_sin(&angles, options);
            async_eval(&table).map(|()| table)
        })
    });
    (cos, sin)
}

/// [`rope`] with the cosines and sines of each position read from a table, `[length, pairs]`, such as [`rope_table`]'s.
///
/// The options give the rotated size, the pairing and the sections. An integer start that would leave the table is an
/// error; a position in an array is clamped to the table.
///
/// ```
/// use ferrofuse::fast::{RopeOptions, rope_table, rope_with_table};
/// use ferrofuse::{Array, DType};
///
/// let options = RopeOptions::new(64, 10_000.0);
/// let (cos, sin) = rope_table(128, &options);
/// let x = Array::ones(&[1, 8, 28, 64], DType::BF16);
/// assert!(rope_with_table(&x, 100, &cos, &sin, &options).check().is_ok());
/// assert!(rope_with_table(&x, 101, &cos, &sin, &options).check().is_err());
/// ```
#[track_caller]
pub fn rope_with_table(x: &Array, positions: impl Operand, cos: &Array, sin: &Array, options: &RopeOptions) -> Array {
    let given = positions.term();
    Array::op("rope_with_table", &[&[x, cos, sin], given.array().as_slice()].concat(), || {
        options.check()?;
        let positions = token_positions(x, given, options)?.maximum(0);
        let (length, pairs, tokens) = (cos.dim(0), options.dims() / 2, x.dim(2));
        let fits = cos.shape() == [length, pairs] && sin.shape() == cos.shape();
        ensure!(fits, Shape, "the cosines and the sines must both be [length, {pairs}]");
        if let Term::Integer(start) = given {
            let end = start + tokens as i128;
            ensure!(start >= 0 && end <= length as i128, Index, "positions {start}..{end} leave a table of {length}");
        }
        let rows = |table: &Array| table.expand_dims(0).take_along_axis(&positions, 1).astype(working_type(x.dtype()));
        apply_rotation(x, [rows(cos), rows(sin)], options)
    })
}

/// Checks `x`, and gives each token's position as `i32 [batch or 1, tokens, 1]`, or each of its pairs' with sections.
fn token_positions(x: &Array, positions: Term, options: &RopeOptions) -> Result<Array> {
    let &[batch, _, tokens, size] = x.shape() else { bail!(Shape, "x must be [batch, heads, tokens, size]") };
    ensure!(x.dtype().is_float(), DType, "x must hold floats, not {}", x.dtype());
    ensure!(options.dims() <= size, Shape, "{} channels cannot be rotated in a head of {size}", options.dims());
    let dtype = Term::common_type(&[positions]);
    ensure!(dtype.is_integer(), DType, "positions must be integers, not {dtype}");
    let given = positions.spread(positions.array().map_or(&[], Array::shape), DType::I32)?;
    let for_batch = |count: usize| count == 1 || count == batch;
    let from = |starts: usize| Ok(given.reshaped(&[starts, 1, 1])? + Array::arange(tokens).expand_dims(-1));
    match (given.shape(), options.sections) {
        ([], _) => from(1),
        (&[starts], _) if for_batch(starts) => from(starts),
        (&[rows, count], _) if for_batch(rows) && count == tokens => given.reshaped(&[rows, tokens, 1]),
        (&[3, rows, count], Some(sections)) if for_batch(rows) && count == tokens => {
            let pairs = options.dims() / 2;
            let upload = || options.check().and_then(|()| Ok([Array::from_slice(&sections.axes(pairs)?, &[pairs])]));
            let [axes] = cache::get(options, Contents::Axes, upload)?;
            Ok(given.transpose([1, 2, 0]).take(&axes, -1))
        }
        _ => bail!(
            Shape,
            "positions must be [], [{batch}], [{batch}, {tokens}] or, with sections, [3, {batch}, {tokens}]"
        ),
    }
}

fn cos_and_sin(angles: &Array, options: &RopeOptions) -> [Array; 2] {
    let magnitude = options.magnitude();
    [angles.cos(), angles.sin()].map(|values| if magnitude == 1.0 { values } else { values * magnitude })
}

/// Rotates `x` by cosines and sines of `[batch or 1, tokens, pairs]`.
///
/// Each channel meets its partner through a view that reverses an axis of size 2. The compiler unrolls the `where` along
/// that axis, so a kernel reads each pair once, in place or in a product's epilogue. Where the rotated channels divide
/// the head, the others pass through the same kernel by a second `where`.
fn apply_rotation(x: &Array, cos_sin: [Array; 2], options: &RopeOptions) -> Result<Array> {
    let (dims, size, tokens) = (options.dims(), x.dim(3), x.dim(2));
    if !size.is_multiple_of(dims) {
        let part = s![.., .., .., ..dims];
        return Ok(x.slice_update(part, apply_rotation(&x.slice(part), cos_sin, options)?));
    }
    // The last three axes of a block of channels, of which the middle one runs through a pair.
    let (before, after) = if options.adjacent_pairs { (dims / 2, 1) } else { (1, dims / 2) };
    let blocks = x.reshaped(&[&x.shape()[..3], &[size / dims, before, 2, after]].concat())?;
    let [cos, sin] = cos_sin.map(|values| values.reshape(shape![values.dim(0), 1, tokens, 1, before, 1, after]));
    let own = blocks.cast(working_type(x.dtype()))?;
    let (cos_term, sin_term) = (&own * cos, own.slice(s![.., .., .., .., .., ..;-1, ..]) * sin);
    let is_second = Array::indices_along(blocks.shape(), 5)?;
    let mut rotated = r#where(&is_second, &cos_term + &sin_term, &cos_term - &sin_term).cast(x.dtype())?;
    if size > dims {
        rotated = r#where(&Array::indices_along(blocks.shape(), 3)?, &blocks, rotated);
    }
    rotated.reshaped(x.shape())
}
