//! The inverse error function.
//!
//! After M. Giles, `erfinv(x) / x` is a smooth function of `w = -ln(1 - x²)` in the centre and of `√w` in the tails.
//! Each table is the polynomial that interpolates it at Chebyshev points, from the highest power down, around the
//! middle of its range: `w` up to 6.25, and `√w` from 2.5 to 4 for `f32` and to 6.1 for `f64`.

use super::promote::literal;
use crate::{Array, DType, r#where};

const CENTRE_END: f64 = 6.25;

#[rustfmt::skip]
const SINGLE_CENTRE: &[f64] = &[
    6.983681e-10, -4.6076467e-9, -2.5652877e-8, 4.256628e-7, -1.3799743e-6, -1.388702e-5, 1.867594e-4,
    -7.406987e-4, -6.033683e-3, 2.4015819e-1, 1.6536546,
];
#[rustfmt::skip]
const SINGLE_TAIL: &[f64] = &[
    -2.6965834e-4, 9.413204e-4, -1.7191089e-3, 2.499769e-3, -3.7477056e-3, 5.3697964e-3, 1.0052589,
    3.0838857,
];
#[rustfmt::skip]
const DOUBLE_CENTRE: &[f64] = &[
    3.240704459379902e-21, -1.113483769832702e-21, -3.4996044354754177e-19, 1.150022252066253e-18,
    1.557432024623325e-17, -1.3016928016796445e-16, -4.0282154327661744e-17, 6.596407712420834e-15,
    -4.001237735091896e-14, -8.118399443074353e-14, 2.6304834740560442e-12, -1.2976885526532075e-11,
    -5.414287198084716e-11, 1.0512181539804126e-9, -4.11266082002324e-9, -2.9070382262927266e-8,
    4.234788173782339e-7, -1.3654691850603575e-6, -1.3882523394405316e-5, 1.8673420802464837e-4,
    -7.40702534154477e-4, -6.03367087142785e-3, 2.401581824255883e-1, 1.6536545626831027,
];
#[rustfmt::skip]
const DOUBLE_TAIL: &[f64] = &[
    2.884071031389936e-14, -1.1029082022898006e-13, -3.616632545681416e-13, 2.2928625901628364e-12,
    -2.267018154051261e-12, -6.765814914831376e-12, 3.4071389476879316e-11, -1.313331781861475e-10,
    3.02346881956331e-10, 9.889895585730423e-11, -3.0743603598168437e-9, 1.1055038601753348e-8,
    -2.099068384484357e-8, 7.709724004973983e-9, 1.0380911259353018e-7, -4.554571649094174e-7,
    1.2229145009527211e-6, -2.5342804231578034e-6, 4.519575390605092e-6, -8.142426929419134e-6,
    1.8785620240072512e-5, -5.832285755458829e-5, 1.9685383461770408e-4, -5.670163611133877e-4,
    6.246699907177004e-4, 1.0100450970686785, 4.142724044720679,
];

/// For `f32` and `f64`.
pub(super) fn erfinv(x: &Array) -> Array {
    let (centre, tail, tail_middle) =
        if x.dtype() == DType::F64 { (DOUBLE_CENTRE, DOUBLE_TAIL, 4.3) } else { (SINGLE_CENTRE, SINGLE_TAIL, 3.25) };
    let w = -((literal(1) - x) * (literal(1) + x)).log();
    let central = w.less(literal(CENTRE_END));
    // The root of 0 would put a NaN into the derivative, even where it is not chosen.
    let root = r#where(&central, literal(CENTRE_END), &w).sqrt();
    let ratio = r#where(&central, polynomial(centre, &w, CENTRE_END / 2.0), polynomial(tail, &root, tail_middle));
    x * r#where(&w.isposinf(), &w, ratio)
}

fn polynomial(coefficients: &[f64], x: &Array, middle: f64) -> Array {
    let offset = x - literal(middle);
    let mut sum = x.full_like(literal(coefficients[0]));
    for &coefficient in &coefficients[1..] {
        sum = sum * &offset + literal(coefficient);
    }
    sum
}
