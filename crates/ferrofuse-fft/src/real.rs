//! Transforms of real signals, by complex transforms.
//!
//! A signal of even length `n` is read as `n / 2` complex numbers, with its even samples as their real parts. A *split*
//! step turns the transform of those into the signal's spectrum, and back. An odd length takes a transform of `n` points.

use std::f64::consts::TAU;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use num_complex::Complex32;
use rustfft::{Fft, FftDirection, FftPlanner};

use crate::scratch::Scratch;

/// The transform of real signals of one length, in one direction.
pub struct RealFft {
    length: usize,
    complex: Arc<dyn Fft<f32>>,
    /// `None` for an odd length.
    split: Option<Split>,
}

impl RealFft {
    pub fn new(planner: &mut FftPlanner<f32>, length: usize, direction: FftDirection) -> RealFft {
        let split = length.is_multiple_of(2).then(|| Split::new(length, direction));
        let complex = planner.plan_fft(if split.is_some() { length / 2 } else { length }, direction);
        RealFft { length, complex, split }
    }

    /// From rows of `n` samples to rows of `n / 2 + 1` frequencies.
    pub fn forward(&self, signals: &[f32], spectra: &mut [Complex32]) {
        let (n, half) = (self.length, self.length / 2);
        let (mut row, mut scratch) = self.buffers();
        for (signal, spectrum) in signals.chunks_exact(n).zip(spectra.chunks_exact_mut(half + 1)) {
            if let Some(split) = &self.split {
                self.complex.process_immutable_with_scratch(cast_slice(signal), &mut row, &mut scratch);
                spectrum[0] = Complex32::from(row[0].re + row[0].im);
                spectrum[half] = Complex32::from(row[0].re - row[0].im);
                split.apply(&row[1..], &mut spectrum[1..half]);
            } else {
                row.iter_mut().zip(signal).for_each(|(number, &sample)| *number = sample.into());
                self.complex.process_with_scratch(&mut row, &mut scratch);
                spectrum.copy_from_slice(&row[..=half]);
                spectrum[0].im = 0.0;
            }
        }
    }

    /// The inverse, without scaling. The imaginary parts at frequency 0 and at the Nyquist frequency are ignored.
    pub fn inverse(&self, spectra: &[Complex32], signals: &mut [f32]) {
        let (n, half) = (self.length, self.length / 2);
        let (mut row, mut scratch) = self.buffers();
        for (spectrum, signal) in spectra.chunks_exact(half + 1).zip(signals.chunks_exact_mut(n)) {
            if let Some(split) = &self.split {
                let (mean, nyquist) = (spectrum[0].re, spectrum[half].re);
                row[0] = Complex32::new(mean + nyquist, mean - nyquist);
                split.apply(&spectrum[1..half], &mut row[1..]);
                self.complex.process_immutable_with_scratch(&row, cast_slice_mut(signal), &mut scratch);
            } else {
                row[0] = spectrum[0].re.into();
                for k in 1..=half {
                    (row[k], row[n - k]) = (spectrum[k], spectrum[k].conj());
                }
                self.complex.process_with_scratch(&mut row, &mut scratch);
                signal.iter_mut().zip(row.iter()).for_each(|(sample, number)| *sample = number.re);
            }
        }
    }

    /// Room for one row of the complex transform, and the scratch memory of that transform.
    fn buffers(&self) -> (Scratch, Scratch) {
        let scratch = match self.split {
            Some(_) => self.complex.get_immutable_scratch_len(),
            None => self.complex.get_inplace_scratch_len(),
        };
        (Scratch::new(self.complex.len()), Scratch::new(scratch))
    }
}

/// With `a = input[k]` and `b = conj(input[n/2 - k])`, for `0 < k < n/2`:
///
/// ```text
/// output[k]       =      scale (a + b) + twiddle[k] (a - b)
/// output[n/2 - k] = conj(scale (a + b) - twiddle[k] (a - b))
/// ```
///
/// Forward, the scale is 1/2 and the twiddle is `-i/2 exp(-2πik/n)`. Backward, they are 1 and `i exp(2πik/n)`.
struct Split {
    scale: f32,
    /// The two parts of each twiddle from `k = 1`, stored apart so that the loop over them vectorises.
    twiddles_re: Vec<f32>,
    twiddles_im: Vec<f32>,
}

impl Split {
    fn new(n: usize, direction: FftDirection) -> Split {
        let (scale, sign) = if direction == FftDirection::Forward { (0.5, -1.0) } else { (1.0, 1.0) };
        let angles = (1..=(n / 2 - 1) / 2).map(|k| TAU * k as f64 / n as f64);
        Split {
            scale: scale as f32,
            twiddles_re: angles.clone().map(|angle| (-scale * angle.sin()) as f32).collect(),
            twiddles_im: angles.map(|angle| (sign * scale * angle.cos()) as f32).collect(),
        }
    }

    /// Both slices start at `k = 1` and end before `n / 2`.
    fn apply(&self, input: &[Complex32], output: &mut [Complex32]) {
        let pairs = self.twiddles_re.len();
        let (low, rest) = output.split_at_mut(pairs);
        let (middle, high) = rest.split_at_mut(rest.len() - pairs);
        // Where `4` divides `n`, frequency `n / 4` is its own partner.
        if let [middle] = middle {
            *middle = input[pairs].conj() * (2.0 * self.scale);
        }
        self.apply_to_pairs(&input[..pairs], &input[input.len() - pairs..], low, high);
    }

    /// The four slices are separate arguments so that the compiler knows that they do not overlap.
    #[inline(never)]
    fn apply_to_pairs(
        &self,
        low: &[Complex32],
        high: &[Complex32],
        to_low: &mut [Complex32],
        to_high: &mut [Complex32],
    ) {
        let pairs = low.len();
        let (high, to_low, to_high) = (&high[..pairs], &mut to_low[..pairs], &mut to_high[..pairs]);
        let (twiddles_re, twiddles_im) = (&self.twiddles_re[..pairs], &self.twiddles_im[..pairs]);
        for k in 0..pairs {
            let mirror = pairs - 1 - k;
            let (a, b) = (low[k], high[mirror].conj());
            let even = (a + b) * self.scale;
            let odd = (a - b) * Complex32::new(twiddles_re[k], twiddles_im[k]);
            to_low[k] = even + odd;
            to_high[mirror] = Complex32::new(even.re - odd.re, odd.im - even.im);
        }
    }
}
