//! Fourier transforms of rows in memory, by `rustfft` and `realfft`. Programs use them through `ferrofuse`.
//!
//! Those libraries are generic, and so are compiled where they are used. This crate has that done once.

#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::collections::HashSet;

use bytemuck::{cast_slice, cast_slice_mut};
use num_complex::Complex32;
use realfft::RealFftPlanner;
use rustfft::{FftDirection, FftPlanner};

/// A planner keeps the tables of every length that it has seen, so after this many a thread starts anew.
const MAX_LENGTHS: usize = 32;
const CACHE_LINE: usize = 64;

/// The kinds of transform of `n` points. None divides by `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

struct Planners {
    complex: FftPlanner<f32>,
    real: RealFftPlanner<f32>,
    lengths: HashSet<usize>,
}

impl Planners {
    fn new() -> Planners {
        Planners { complex: FftPlanner::new(), real: RealFftPlanner::new(), lengths: HashSet::new() }
    }

    fn plan<Plan>(n: usize, plan: impl FnOnce(&mut Planners) -> Plan) -> Plan {
        thread_local!(static PLANNERS: RefCell<Planners> = RefCell::new(Planners::new()));
        PLANNERS.with_borrow_mut(|planners| {
            if planners.lengths.insert(n) && planners.lengths.len() > MAX_LENGTHS {
                *planners = Planners::new();
            }
            plan(planners)
        })
    }
}

/// Transforms each row of `input` into one of `output`. A complex number is its real and then its imaginary part.
pub fn transform(transform: Transform, n: usize, input: &[f32], output: &mut [f32]) {
    match transform {
        Transform::Forward => complex(FftDirection::Forward, n, cast_slice(input), cast_slice_mut(output)),
        Transform::Inverse => complex(FftDirection::Inverse, n, cast_slice(input), cast_slice_mut(output)),
        Transform::RealForward => from_real(n, input, cast_slice_mut(output)),
        Transform::RealInverse => to_real(n, cast_slice(input), output),
    }
}

fn complex(direction: FftDirection, n: usize, input: &[Complex32], output: &mut [Complex32]) {
    let plan = Planners::plan(n, |planners| planners.complex.plan_fft(n, direction));
    plan.process_immutable_with_scratch(input, output, aligned(&mut Vec::new(), plan.get_immutable_scratch_len()));
}

fn from_real(n: usize, input: &[f32], output: &mut [Complex32]) {
    let plan = Planners::plan(n, |planners| planners.real.plan_fft_forward(n));
    let (mut first, mut second) = (Vec::new(), Vec::new());
    let (row, scratch) = (aligned(&mut first, n), aligned(&mut second, plan.get_scratch_len()));
    for (signal, spectrum) in input.chunks(n).zip(output.chunks_mut(n / 2 + 1)) {
        row.copy_from_slice(signal);
        plan.process_with_scratch(row, spectrum, scratch).expect("the lengths are the plan's");
    }
}

fn to_real(n: usize, input: &[Complex32], output: &mut [f32]) {
    let plan = Planners::plan(n, |planners| planners.real.plan_fft_inverse(n));
    let (mut first, mut second) = (Vec::new(), Vec::new());
    let (row, scratch) = (aligned(&mut first, n / 2 + 1), aligned(&mut second, plan.get_scratch_len()));
    for (spectrum, signal) in input.chunks(n / 2 + 1).zip(output.chunks_mut(n)) {
        row.copy_from_slice(spectrum);
        // The frequencies that are their own mirror images are real.
        row[0].im = 0.0;
        if n.is_multiple_of(2) {
            row[n / 2].im = 0.0;
        }
        plan.process_with_scratch(row, signal, scratch).expect("the lengths are the plan's");
    }
}

/// Room in `memory` that starts a cache line, so that no vector load straddles two.
fn aligned<T: Copy + Default>(memory: &mut Vec<T>, len: usize) -> &mut [T] {
    let spare = CACHE_LINE / size_of::<T>();
    memory.resize(len + spare, T::default());
    let start = memory.as_ptr().align_offset(CACHE_LINE).min(spare);
    &mut memory[start..start + len]
}
