//! The text of the elements, with as few digits as tell a float from its neighbours.

use ferrofuse_ir::Scalar;

use crate::DType;

const DEFAULT_PRECISION: usize = 8;
/// Anything smaller than this gets an exponent.
const SMALL: f64 = 1e-4;
/// So do all elements if the largest is more than this many times the smallest.
const WIDEST_RATIO: f64 = 1000.0;
/// The decimals after the first digit that tell any two `f64` apart.
const MAX_DECIMALS: usize = 16;

/// The element of an array with no axes.
pub(super) fn scalar(value: Scalar, precision: Option<usize>) -> String {
    if let Some(text) = non_float_text(value) {
        return text;
    }
    let large = if value.dtype() == DType::F64 { 1e16 } else { large(value.dtype()) };
    let (magnitude, precision) = (shortest(value).abs(), precision.unwrap_or(usize::MAX));
    if magnitude != 0.0 && !(SMALL..large).contains(&magnitude) {
        return with_exponent(value, mantissa_decimals(value, precision), 2).replace(".e", "e");
    }
    let text = positional(value, precision);
    if text.ends_with('.') { text + "0" } else { text }
}

/// The elements of an array, all of one width and with their points in one column.
pub(super) fn aligned(values: &[Scalar], precision: Option<usize>) -> Vec<String> {
    let floats: Vec<Scalar> = values.iter().copied().filter(|&value| non_float_text(value).is_none()).collect();
    let mut floats = float_texts(&floats, precision.unwrap_or(DEFAULT_PRECISION)).into_iter();
    let texts: Vec<String> =
        values.iter().filter_map(|&value| non_float_text(value).or_else(|| floats.next())).collect();
    let least = if values[0].dtype() == DType::Bool { "False".len() } else { 0 };
    let width = texts.iter().map(String::len).fold(least, usize::max);
    texts.into_iter().map(|text| format!("{text:>width$}")).collect()
}

/// The elements of a complex array, from their pairs of parts.
pub(super) fn complex(parts: &[Scalar], precision: Option<usize>) -> Vec<String> {
    let reals: Vec<Scalar> = parts.iter().copied().step_by(2).collect();
    let imags = || parts.iter().skip(1).step_by(2).map(|part| part.to_f64());
    let magnitudes: Vec<Scalar> = imags().map(|imag| Scalar::from_f64(DType::F32, imag.abs())).collect();
    let text = |((real, magnitude), imag): ((String, String), f64)| {
        let sign = if imag.is_sign_negative() && !imag.is_nan() { '-' } else { '+' };
        real + &magnitude.replacen(magnitude.trim(), &format!("{sign}{}j", magnitude.trim()), 1)
    };
    aligned(&reals, precision).into_iter().zip(aligned(&magnitudes, precision)).zip(imags()).map(text).collect()
}

/// The text of anything but a finite float.
fn non_float_text(value: Scalar) -> Option<String> {
    match value.dtype() {
        DType::Bool => Some(if value.bits() == 0 { "False" } else { "True" }.into()),
        dtype if dtype.is_integer() => Some(value.to_i128().to_string()),
        _ => (!value.to_f64().is_finite()).then(|| value.to_f64().to_string().to_lowercase()),
    }
}

/// Finite floats, each with as many characters after its point as the others.
fn float_texts(values: &[Scalar], precision: usize) -> Vec<String> {
    if needs_exponents(values) {
        let decimals = values.iter().map(|&value| mantissa_decimals(value, precision)).max().unwrap_or(0);
        let long = values.iter().any(|&value| parts(value.to_f64(), decimals).1.abs() >= 100);
        return values.iter().map(|&value| with_exponent(value, decimals, if long { 3 } else { 2 })).collect();
    }
    let texts: Vec<String> = values.iter().map(|&value| positional(value, precision)).collect();
    let most = texts.iter().map(|text| decimals(text)).max().unwrap_or(0);
    texts.iter().map(|text| format!("{text}{}", " ".repeat(most - decimals(text)))).collect()
}

fn needs_exponents(values: &[Scalar]) -> bool {
    let magnitudes = || values.iter().map(|value| value.to_f64().abs()).filter(|&magnitude| magnitude != 0.0);
    let (Some(least), Some(most)) = (magnitudes().reduce(f64::min), magnitudes().reduce(f64::max)) else {
        return false;
    };
    let dtype = values[0].dtype();
    let rounded = |value: f64| Scalar::from_f64(dtype, value).to_f64();
    most >= large(dtype) || least < rounded(SMALL) || rounded(most / least) > WIDEST_RATIO
}

/// The magnitude from which a float of this type gets an exponent.
fn large(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e8,
        DType::F32 => 1e6,
        _ => 1e3,
    }
}

/// The number with the fewest digits that rounds to this value in its own type.
fn shortest(value: Scalar) -> f64 {
    let exact = value.to_f64();
    let mut rounded = (0..MAX_DECIMALS).filter_map(|decimals| format!("{exact:.decimals$e}").parse().ok());
    rounded.find(|&short| Scalar::from_f64(value.dtype(), short) == value).unwrap_or(exact)
}

/// Digits with a point and no zeros at the end.
fn positional(value: Scalar, precision: usize) -> String {
    let mut text = shortest(value).to_string();
    if decimals(&text) > precision {
        text = format!("{:.precision$}", value.to_f64());
    }
    if text.contains('.') { text.trim_end_matches('0').into() } else { text + "." }
}

fn mantissa_decimals(value: Scalar, precision: usize) -> usize {
    let needed = format!("{:e}", shortest(value)).split('e').next().map_or(0, decimals);
    decimals(parts(value.to_f64(), needed.min(precision)).0.trim_end_matches('0'))
}

fn with_exponent(value: Scalar, decimals: usize, exponent_digits: usize) -> String {
    let (mantissa, exponent) = parts(value.to_f64(), decimals);
    format!("{mantissa}e{exponent:+0width$}", width = exponent_digits + 1)
}

/// The mantissa, which always has a point, and the exponent.
fn parts(value: f64, decimals: usize) -> (String, i32) {
    let text = format!("{value:.decimals$e}");
    let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    (format!("{mantissa}{}", if decimals == 0 { "." } else { "" }), exponent.parse().unwrap_or(0))
}

fn decimals(text: &str) -> usize {
    text.split_once('.').map_or(0, |(_, fraction)| fraction.len())
}
