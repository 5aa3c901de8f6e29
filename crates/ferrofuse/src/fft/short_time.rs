//! The short-time Fourier transform (STFT) and its inverse.

use super::{FftOptions, Norm, fft_with, ifft_with, irfft_with, resized, rfft_with};
use crate::error::ensure;
use crate::ops::{along, example, literal};
use crate::{Array, DType, PadMode, Result, Slice, s, r#where};

/// The settings of [`stft`] and [`istft`].
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct StftOptions {
    n_fft: usize,
    hop_length: usize,
    window: Option<Array>,
    center: bool,
    pad_mode: Option<PadMode>,
    onesided: bool,
    norm: Norm,
    length: Option<usize>,
}

impl StftOptions {
    /// Frames of `n_fft` samples that start a quarter of that apart, centred, under a rectangular window.
    pub fn new(n_fft: usize) -> StftOptions {
        StftOptions {
            n_fft,
            hop_length: (n_fft / 4).max(1),
            window: None,
            center: true,
            pad_mode: Some(PadMode::Reflect),
            onesided: true,
            norm: Norm::Backward,
            length: None,
        }
    }

    /// The samples from the start of one frame to that of the next.
    pub fn hop_length(self, hop_length: usize) -> StftOptions {
        StftOptions { hop_length, ..self }
    }

    /// The vector that multiplies each frame. A shorter one is centred and zero-padded.
    pub fn window(self, window: &Array) -> StftOptions {
        StftOptions { window: Some(window.clone()), ..self }
    }

    /// Whether the signal is padded by half a frame at each end, so that the first frame is centred on its start.
    pub fn center(self, center: bool) -> StftOptions {
        StftOptions { center, ..self }
    }

    /// What that padding holds: [`PadMode::Reflect`] by default, and zeros with `None`.
    pub fn pad_mode(self, pad_mode: Option<PadMode>) -> StftOptions {
        StftOptions { pad_mode, ..self }
    }

    /// Whether the signal is real and only the first `n_fft / 2 + 1` frequencies are kept. A complex one needs `false`.
    pub fn onesided(self, onesided: bool) -> StftOptions {
        StftOptions { onesided, ..self }
    }

    /// How each frame's transform is scaled.
    pub fn norm(self, norm: Norm) -> StftOptions {
        StftOptions { norm, ..self }
    }

    /// The samples that [`istft`] gives, truncated or zero-padded to fit.
    pub fn length(self, length: usize) -> StftOptions {
        StftOptions { length: Some(length), ..self }
    }

    /// The window at the length of a frame. This also checks the settings.
    fn padded_window(&self) -> Result<Array> {
        ensure!(self.n_fft > 0 && self.hop_length > 0, Value, "the lengths of a frame and of a hop must be positive");
        let Some(window) = &self.window else { return Array::literal(1, &[self.n_fft], DType::F32) };
        window.check()?;
        let fits = window.ndim() == 1 && window.size() <= self.n_fft;
        ensure!(fits, Shape, "the window must be a vector of at most {} samples", self.n_fft);
        let padding = self.n_fft - window.size();
        window.cast(DType::F32)?.pad(&[(padding / 2, padding.div_ceil(2))]).checked()
    }

    fn padding(&self) -> usize {
        if self.center { self.n_fft / 2 } else { 0 }
    }

    fn frame_options(&self) -> FftOptions {
        FftOptions::new().length(self.n_fft).norm(self.norm)
    }
}

/// The short-time Fourier transform along the last axis, as `[.., frequencies, frames]`.
#[doc = example!(
    "let options = fft::StftOptions::new(400).hop_length(160).window(&Array::hanning(400, DType::F32));",
    "assert_eq!(fft::stft(&Array::ones(&[16_000], DType::F32), &options).shape(), [201, 101]);",
)]
#[track_caller]
pub fn stft(x: &Array, options: &StftOptions) -> Array {
    Array::op("stft", &[x], || {
        let (window, StftOptions { n_fft, hop_length, .. }) = (options.padded_window()?, options);
        ensure!(x.dim(-1) > 0, Shape, "the signal needs an axis with at least one sample");
        let mut widths = vec![(0, 0); x.ndim()];
        widths[x.ndim() - 1] = (options.padding(), options.padding());
        let padded = options.pad_mode.map_or_else(|| x.pad(&widths), |mode| x.pad_with(&widths, mode)).checked()?;
        ensure!(padded.dim(-1) >= *n_fft, Shape, "the signal is shorter than a frame of {n_fft} samples");
        let starts = Array::arange(padded.dim(-1)).slice(s![..padded.dim(-1) - n_fft + 1]);
        let starts = starts.slice(&[Slice::from(..).step(*hop_length)]);
        let frames = padded.take(&(starts.expand_dims(1) + Array::arange(*n_fft)), -1) * window;
        let transform = if options.onesided { rfft_with } else { fft_with };
        Ok(transform(&frames, -1, options.frame_options()).matrix_transpose())
    })
}

/// The inverse of [`stft`] with the same settings. A sample that no window covers is 0.
#[doc = example!(
    "let (x, options) = (Array::linspace(1.0, 2.0, 30, DType::F32), fft::StftOptions::new(8).length(30));",
    "assert!(fft::istft(&fft::stft(&x, &options), &options).allclose(&x).item::<bool>()?);",
)]
#[track_caller]
pub fn istft(spectra: &Array, options: &StftOptions) -> Array {
    Array::op("istft", &[spectra], || {
        let (window, &StftOptions { n_fft, hop_length, onesided, .. }) = (options.padded_window()?, options);
        let frequencies = if onesided { n_fft / 2 + 1 } else { n_fft };
        let fits = spectra.dim(-2) == frequencies && spectra.dim(-1) > 0;
        ensure!(fits, Shape, "the last axes must be {frequencies} frequencies and at least one frame");
        let transform = if onesided { irfft_with } else { ifft_with };
        let frames = (transform(&spectra.matrix_transpose(), -1, options.frame_options()) * &window).checked()?;
        let envelope = overlap_add(&window.square().spread(&[spectra.dim(-1), n_fft])?, hop_length)?;
        let signal = overlap_add(&frames, hop_length)? / r#where(&envelope.equal(literal(0)), literal(1), &envelope);
        let (last, start) = (spectra.ndim() - 2, options.padding());
        let length = options.length.unwrap_or(envelope.size() - 2 * start);
        Ok(resized(&signal.slice(&along(last, start..)), last, length))
    })
}

/// The sum of `[.., count, size]` frames that start `hop` apart.
///
/// Each frame is cut into hops. Row `j` of a table gets hop `j` of every frame, and reading that table with rows that are
/// one hop shorter moves row `j` by `j` hops, to where its hops belong.
fn overlap_add(frames: &Array, hop: usize) -> Result<Array> {
    let (leading, count, size) = (&frames.shape()[..frames.ndim() - 2], frames.dim(-2), frames.dim(-1));
    let (batch, hops) = (leading.iter().product(), size.div_ceil(hop));
    let cut = resized(&frames.reshaped(&[batch, count, size])?, 2, hops.saturating_mul(hop));
    let table = resized(&cut.reshaped(&[batch, count, hops, hop])?.swapaxes(1, 2), 2, count + hops).checked()?;
    let width = (count + hops - 1) * hop;
    let skewed = table.flatten_axes(1, 3).slice(s![.., ..hops * width]).reshaped(&[batch, hops, width])?;
    let length = (count - 1) * hop + size;
    skewed.sum(1).slice(s![.., ..length]).reshaped(&[leading, &[length]].concat())
}
