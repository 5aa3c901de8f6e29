//! Random bits, integers and choices.

use std::ops::Range;

use super::continuous::{gumbel, uniform};
use super::threefry::Keys;
use crate::error::ensure;
use crate::ops::{AsTerm, Term, arrays_among, as_float, example, literal, working_type};
use crate::{Array, DType, Element, Integer, Operand, Shape, element, shape};

/// `u32` values whose bits are all random.
#[doc = example!("assert_eq!(random::bits(&random::key(0), &[]).item::<u32>()?, 0x6b20_0159 ^ 0x99ba_4efe);")]
#[track_caller]
pub fn bits(key: &Array, shape: impl Shape) -> Array {
    Array::op("random::bits", &[key], || Keys::new(key)?.words(&shape::sizes(shape)?, DType::U32))
}

/// Integers uniformly distributed over a range, of that range's type.
#[doc = example!(
    "let dice = random::randint(&random::key(0), &[100], 1..7);",
    "assert_eq!((dice.min(..).item::<i32>()?, dice.max(..).item::<i32>()?), (1, 6));",
)]
#[track_caller]
pub fn randint<T: Element + Integer>(key: &Array, shape: impl Shape, range: Range<T>) -> Array {
    let (start, end) = (element::scalar(range.start).to_i128(), element::scalar(range.end).to_i128());
    Array::op("random::randint", &[key], || {
        ensure!(start < end, Value, "the range {start}..{end} is empty");
        let word = if T::DTYPE.size() == 8 { DType::U64 } else { DType::U32 };
        let [high, low] = Keys::new(key)?.word_pairs(&shape::sizes(shape)?, word)?;
        let span = Term::Integer(end - start).spread(&[], word)?;
        // Two words as a fraction, times the span: with only one word, a large span would be biased.
        let middle = &high * &*span;
        let carry = (&middle + multiply_high(&low, &span)).less(&middle);
        Ok((multiply_high(&high, &span) + carry).cast(T::DTYPE)? + Array::scalar(range.start))
    })
}

/// The upper word of the product of two unsigned words, from products of their halves.
fn multiply_high(a: &Array, b: &Array) -> Array {
    let half = 4 * a.dtype().size() as u32;
    let upper = |word: &Array| word >> literal(half);
    let lower = |word: &Array| word & literal(u32::MAX >> (32 - half));
    let first = upper(a) * lower(b) + upper(&(lower(a) * lower(b)));
    let second = lower(a) * upper(b) + lower(&first);
    upper(a) * upper(b) + upper(&first) + upper(&second)
}

/// Bools that are true with a probability, which is a scalar or an array that broadcasts to the result.
#[doc = example!(
    "let kept = random::bernoulli(&random::key(0), &[10_000], 0.9);",
    "assert!((kept.mean(..).item::<f32>()? - 0.9).abs() < 0.02);",
)]
#[track_caller]
pub fn bernoulli(key: &Array, shape: impl Shape, probability: impl Operand) -> Array {
    let probability = probability.term();
    Array::op("random::bernoulli", &arrays_among(&[key.term(), probability]), || {
        let dtype = working_type(as_float(Term::common_type(&[probability])));
        let draws = uniform(key, shape, dtype).checked()?;
        Ok(draws.less(&*probability.spread(draws.shape(), dtype)?))
    })
}

/// Indices along `axis`, each drawn with the probability that the softmax of `logits` gives it.
///
/// It samples by the Gumbel-max trick. A logit of minus infinity is never drawn while there is another. The axes of a
/// batch of keys pair with the leading axes of `logits`. For several draws from one distribution, broadcast it.
#[doc = example!(
    "let logits = Array::from([0.0f32, 30.0, f32::NEG_INFINITY]).broadcast_to(&[4, 3]);",
    "assert_eq!(random::categorical(&random::key(0), &logits, -1).to_vec::<i32>()?, [1; 4]);",
)]
#[track_caller]
pub fn categorical(key: &Array, logits: &Array, axis: impl Integer) -> Array {
    Array::op("random::categorical", &[key, logits], || {
        let (batch, axis) = (Keys::new(key)?.batch(), shape::axis(axis, logits.ndim())?);
        ensure!(
            batch.len() <= axis,
            Shape,
            "the logits need an axis before axis {axis} for each batch axis of the keys"
        );
        let dtype = working_type(as_float(logits.dtype()));
        Ok((logits.cast(dtype)? + gumbel(key, &logits.shape()[batch.len()..], dtype)).argmax(axis))
    })
}

/// The `i32` integers from 0 up to, but excluding, `count`, in random order. [`Array::take`] shuffles an array by them.
#[doc = example!(
    "let order = random::permutation(&random::key(0), 4);",
    "assert_eq!(order.sort(0).to_vec::<i32>()?, [0, 1, 2, 3]);",
)]
#[track_caller]
pub fn permutation(key: &Array, count: usize) -> Array {
    Array::op("random::permutation", &[key], || {
        // Equal words keep their order in a sort, so a second round shuffles what the first left in place.
        let [first, second] = Keys::new(key)?.blocks(&[count])?;
        Ok(first.argsort(-1).take_along_axis(&second.argsort(-1), -1))
    })
}
