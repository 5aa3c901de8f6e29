//! WGSL expressions for the IR's values, in terms of the library's functions.

use std::fmt::Debug;

use ferrofuse_ir::{DType, Kind, Scalar};

/// The type that holds an element while it is computed with.
pub(crate) fn register(dtype: DType) -> DType {
    match (Kind::of(dtype), dtype.size()) {
        (Kind::Unsigned, ..4) => DType::U32,
        (Kind::Signed, ..4) => DType::I32,
        (Kind::Float, ..4) => DType::F32,
        _ => dtype,
    }
}

/// The library's function for an operation of the IR, such as `add_f32`.
pub(crate) fn operation(op: impl Debug, dtype: DType) -> String {
    format!("{op:?}_{}", register(dtype)).to_lowercase()
}

/// A value in a register, wrapped or rounded to its element type.
pub(crate) fn narrowed(dtype: DType, value: &str) -> String {
    if register(dtype) == dtype { value.to_owned() } else { format!("narrow_{dtype}({value})") }
}

/// An element from the expressions for its words, the low one first.
pub(super) fn from_words(dtype: DType, mut word: impl FnMut(u32) -> String) -> String {
    let bits = if dtype.size() == 8 { format!("join_words({}, {})", word(0), word(1)) } else { word(0) };
    format!("decode_{dtype}({bits})")
}

/// A constant. A float stays hidden from the compiler, which might else simplify `x · 0` or drop an infinity.
pub(crate) fn literal(value: Scalar) -> String {
    let mask = if value.dtype().is_float() { " ^ args.zero" } else { "" };
    from_words(value.dtype(), |word| format!("{:#x}u{mask}", (value.bits() >> (32 * word)) as u32))
}

/// The named value converted as [`Scalar::cast`] does.
pub(super) fn cast(value: &str, from: DType, to: DType) -> String {
    let (source, result) = (register(from), register(to));
    match (Kind::of(from), Kind::of(to)) {
        (_, Kind::Bool) => format!("ne_{source}({value}, {source}())"),
        (Kind::Bool, _) => format!("select({result}(0), {result}(1), {value})"),
        (_, Kind::Float) if source == result => narrowed(to, value),
        (_, Kind::Float) => narrowed(to, &format!("exact_{result}({result}({value}))")),
        (Kind::Float, _) => saturated(value, source, to),
        _ => narrowed(to, &resized(value, source, result)),
    }
}

/// An integer in a register of another type. A wider one keeps the sign, and a narrower one the low bits.
fn resized(value: &str, source: DType, result: DType) -> String {
    let bits = match (source, result.size()) {
        (DType::I32, 8) => format!("encode_i64(i64({value}))"),
        (_, 8) => format!("u64(encode_{source}({value}))"),
        _ => format!("u32(encode_{source}({value}))"),
    };
    format!("decode_{result}({bits})")
}

/// A float cut toward zero and held within an integer type's range, with 0 for a NaN.
fn saturated(value: &str, source: DType, to: DType) -> String {
    let result = register(to);
    let [lowest, highest] = [f64::NEG_INFINITY, f64::INFINITY].map(|end| Scalar::from_f64(to, end));
    let [below, above] = [lowest, highest].map(|end| literal(end.cast(source)));
    let capped = format!("select({result}({value}), {}, le_{source}({above}, {value}))", literal(highest));
    let held = format!("select({capped}, {}, le_{source}({value}, {below}))", literal(lowest));
    format!("select({held}, {result}(0), is_nan_{source}({value}))")
}
