//! Fourier transforms of lengths that take every path, against the sum that defines them.

use std::f64::consts::TAU;

use ferrofuse::fft::{self, FftOptions, StftOptions};
use ferrofuse::{Array, DType, ErrorKind, compile};

use crate::support::{assert_close, floats, noise, noisy};

/// Frequency `k` of the complex signal with these pairs.
fn frequency(pairs: &[f32], k: usize) -> [f32; 2] {
    let n = pairs.len() / 2;
    let sum = pairs.chunks(2).enumerate().fold([0.0; 2], |[re, im], (j, x)| {
        let ((sin, cos), a, b) = ((-TAU * (j * k % n) as f64 / n as f64).sin_cos(), f64::from(x[0]), f64::from(x[1]));
        [re + a * cos - b * sin, im + a * sin + b * cos]
    });
    sum.map(|part| part as f32)
}

#[test]
fn lengths_of_one_stage_of_several_and_with_large_prime_factors() {
    for n in [1, 2, 64, 67, 400, 1024, 3 * 67, 50_021] {
        let (x, values) = (noisy(&[2, n, 2], n as u64).view_as_complex(), noise(4 * n, n as u64));
        let spectrum = compile(|x: &Array| fft::fft(x, -1)).call(&x);
        let (got, sampled) = (floats(&spectrum.view_as_real()), (0..n).step_by(n.div_ceil(13)).chain([n - 1]));
        let want: Vec<f32> = sampled.clone().flat_map(|k| frequency(&values[2 * n..], k)).collect();
        assert_close(
            &sampled.flat_map(|k| [0, 1].map(|part| got[2 * (n + k) + part])).collect::<Vec<_>>(),
            &want,
            1e-5,
        );
        let back = fft::irfft_with(&fft::rfft(&x.real(), -1), -1, FftOptions::new().length(n));
        assert_close(&floats(&back), &floats(&x.real()), 1e-5);
    }
}

/// Even and odd lengths take different paths, and those that 4 divides have a frequency without a partner.
#[test]
fn real_transforms_of_every_short_length() {
    for n in (1..=20).chain([1024, 1026]) {
        let (x, samples) = (noisy(&[2, n], n as u64), noise(2 * n, n as u64));
        let pairs: Vec<f32> = samples.iter().flat_map(|&sample| [sample, 0.0]).collect();
        let want: Vec<f32> = pairs.chunks(2 * n).flat_map(|row| (0..=n / 2).flat_map(|k| frequency(row, k))).collect();
        assert_close(&floats(&fft::rfft(&x, -1).view_as_real()), &want, 1e-5);
        let spectrum = Array::from_slice(&want, &[2, n / 2 + 1, 2]).view_as_complex();
        assert_close(&floats(&fft::irfft_with(&spectrum, -1, FftOptions::new().length(n))), &samples, 1e-5);
    }
}

#[test]
fn a_signal_comes_back_from_its_frames() {
    let x = noisy(&[2, 100], 1);
    let options = StftOptions::new(16).hop_length(5).window(&Array::hanning(13, DType::F32)).length(100);
    assert_close(&floats(&fft::istft(&fft::stft(&x, &options), &options)), &floats(&x), 1e-5);
}

#[test]
fn bad_settings_are_errors() {
    let (x, kind) = (noisy(&[8], 1), |x: Array| x.check().unwrap_err().kind());
    assert_eq!(kind(fft::rfft(&x.astype(DType::C64), 0)), ErrorKind::DType);
    assert_eq!([fft::fftfreq(0, 1.0), fft::rfftfreq(0, 1.0)].map(kind), [ErrorKind::Shape; 2]);
    assert_eq!(kind(fft::fft2(&x)), ErrorKind::Index);
    assert_eq!(kind(fft::fft_with(&x, 0, FftOptions::new().length(0))), ErrorKind::Shape);
    assert_eq!(kind(fft::fft_with(&x, 0, FftOptions::new().length(usize::MAX))), ErrorKind::Size);
    assert_eq!(kind(fft::fftn_with(&x, .., FftOptions::new().lengths(&[2, 2]))), ErrorKind::Value);
    assert_eq!(kind(fft::stft(&x, &StftOptions::new(4).hop_length(0))), ErrorKind::Value);
    assert_eq!(kind(fft::stft(&x, &StftOptions::new(9).center(false))), ErrorKind::Shape);
    assert_eq!(kind(fft::stft(&x, &StftOptions::new(4).window(&x))), ErrorKind::Shape);
    assert_eq!(kind(fft::istft(&x.reshape(&[4, 2]), &StftOptions::new(4))), ErrorKind::Shape);
    assert_eq!(kind(fft::istft(&noisy(&[3, 9], 1), &StftOptions::new(4).hop_length(usize::MAX))), ErrorKind::Size);
}
