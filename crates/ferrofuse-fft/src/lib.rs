//! Fourier transforms of rows in memory, by `rustfft`. Programs use them through `ferrofuse`.
//!
//! That library is generic, and so is compiled where it is used. This crate instantiates it once.

#![forbid(unsafe_code)]

mod real;
mod scratch;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use bytemuck::{cast_slice, cast_slice_mut};
use rustfft::{FftDirection, FftPlanner};

use crate::real::RealFft;
use crate::scratch::Scratch;

/// A planner keeps the twiddle factors of every length that it has seen, so it is replaced after this many.
const MAX_LENGTHS: usize = 32;

thread_local! {
    static PLANNER: RefCell<Planner> = RefCell::new(Planner::new());
}

/// The kinds of transform of `n` points. None divides by `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transform {
    /// From `n` complex numbers to `n`, with the factors `exp(-2πi jk/n)`.
    Forward,
    /// The same with `exp(2πi jk/n)`.
    Inverse,
    /// [`Transform::Forward`] of `n` real numbers, to the first `n / 2 + 1` frequencies.
    RealForward,
    /// [`Transform::Inverse`] of a Hermitian spectrum that is given by its first `n / 2 + 1` frequencies.
    RealInverse,
}

impl Transform {
    fn direction(self) -> FftDirection {
        match self {
            Transform::Forward | Transform::RealForward => FftDirection::Forward,
            Transform::Inverse | Transform::RealInverse => FftDirection::Inverse,
        }
    }
}

/// One thread's cache of plans.
struct Planner {
    complex: FftPlanner<f32>,
    real: HashMap<(Transform, usize), RealFft>,
    lengths: HashSet<usize>,
}

impl Planner {
    fn new() -> Planner {
        Planner { complex: FftPlanner::new(), real: HashMap::new(), lengths: HashSet::new() }
    }

    fn make_room_for(&mut self, n: usize) {
        if self.lengths.len() == MAX_LENGTHS && !self.lengths.contains(&n) {
            *self = Planner::new();
        }
        self.lengths.insert(n);
    }

    fn real(&mut self, transform: Transform, n: usize) -> &RealFft {
        let plan = || RealFft::new(&mut self.complex, n, transform.direction());
        self.real.entry((transform, n)).or_insert_with(plan)
    }
}

/// Transforms each row of `input` into one of `output`. A complex number is its real and then its imaginary part.
pub fn transform(transform: Transform, n: usize, input: &[f32], output: &mut [f32]) {
    PLANNER.with_borrow_mut(|planner| {
        planner.make_room_for(n);
        match transform {
            Transform::Forward | Transform::Inverse => {
                let plan = planner.complex.plan_fft(n, transform.direction());
                let mut scratch = Scratch::new(plan.get_immutable_scratch_len());
                plan.process_immutable_with_scratch(cast_slice(input), cast_slice_mut(output), &mut scratch);
            }
            Transform::RealForward => planner.real(transform, n).forward(input, cast_slice_mut(output)),
            Transform::RealInverse => planner.real(transform, n).inverse(cast_slice(input), output),
        }
    });
}
