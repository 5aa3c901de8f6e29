//! The transposed convolution, which is also the gradient of a convolution's image.
//!
//! It uses the polyphase decomposition. Window `p` adds its tap `t` at `p · stride + t` of the padded image. A position
//! `q · stride + phase` is reached only by the taps `phase + j · stride`, from the windows `q - j`. So each phase is a
//! convolution with a stride of 1, and no work is spent on zeros between the windows. Phases with equally many taps run
//! as one convolution, with a set of output channels for each.

use std::ops::Range;

use ferrofuse_ir::Slide;

use super::grouped::{convolve, every_other};
use crate::ops::helpers::along;
use crate::{Array, Result, Slice};

/// One axis of the result, as periods of `stride` positions.
struct Axis {
    slide: Slide,
    size: usize,
}

/// The phases of an axis that have equally many taps.
#[derive(Clone)]
struct Phases {
    phases: Range<usize>,
    /// The number of all phases.
    stride: usize,
    /// The periods that they reach, counted from the first one of the result.
    periods: Range<usize>,
    /// Their convolution.
    slide: Slide,
}

/// The adjoint of [`convolve`] with the same `slides`: from its `windows` to an image of these spatial `sizes`.
pub(crate) fn convolve_transposed(
    windows: &Array,
    filters: &Array,
    slides: &[Slide],
    sizes: &[usize],
) -> Result<Array> {
    let (batch, groups, channels, dtype) = (windows.dim(0), filters.dim(0), filters.dim(-1), windows.dtype());
    let zeros = |inner: &[usize]| Array::literal(0, &[&[batch], inner, &[groups, channels]].concat(), dtype);
    if windows.size() == 0 || filters.size() == 0 || sizes.contains(&0) {
        return zeros(sizes);
    }
    let mut windows = windows.clone();
    let mut axes = Vec::new();
    for (number, (&slide, &size)) in slides.iter().zip(sizes).enumerate() {
        let axis;
        (windows, axis) = Axis::new(&windows, 1 + number, slide, size)?;
        axes.push(axis);
    }

    // The image is assembled with two axes for each spatial one: its periods and its phases.
    let split_sizes: Vec<[usize; 2]> = axes.iter().map(|axis| [axis.periods(), axis.slide.stride]).collect();
    let mut image = zeros(split_sizes.as_flattened())?;
    for combination in combinations(&axes) {
        let part = convolve_phases(&windows, filters, &combination)?;
        let mut slices = vec![Slice::from(..)];
        for Phases { periods, phases, .. } in combination {
            slices.push(periods.into());
            slices.push(phases.into());
        }
        image = if part.shape() == image.shape() { part } else { image.slice_update(&slices, &part).checked()? };
    }

    let (mut shape, mut crop) = (vec![batch], vec![Slice::from(..)]);
    for axis in &axes {
        shape.push(axis.periods() * axis.slide.stride);
        crop.push(axis.crop().into());
    }
    shape.extend([groups, channels]);
    image.reshaped(&shape)?.slice(&crop).checked()
}

/// Every way to choose one set of phases from each axis.
fn combinations(axes: &[Axis]) -> Vec<Vec<Phases>> {
    let mut combinations = vec![Vec::new()];
    for axis in axes {
        let earlier = std::mem::take(&mut combinations);
        for phases in axis.phases() {
            for combination in &earlier {
                let mut extended = combination.clone();
                extended.push(phases.clone());
                combinations.push(extended);
            }
        }
    }
    combinations
}

/// One set of phases of each axis, as `[batch, (periods, phases).., groups, channels]`.
fn convolve_phases(windows: &Array, filters: &Array, combination: &[Phases]) -> Result<Array> {
    let (rank, groups, channels) = (combination.len(), filters.dim(0), filters.dim(-1));
    let mut filters = filters.clone();
    let (mut slides, mut phase_counts) = (Vec::new(), Vec::new());
    for (number, phases) in combination.iter().enumerate() {
        filters = phases.taps(&filters, 2 + 2 * number)?;
        slides.push(phases.slide);
        phase_counts.push(phases.phases.len());
    }
    // From `[groups, outputs, (taps, phases).., channels]` to `[groups, phases.. · channels, taps.., outputs]`.
    let order = [&[0], &every_other(3, rank)[..], &[2 + 2 * rank], &every_other(2, rank), &[1]].concat();
    let filters = filters.transpose(order).flatten_axes(1, 1 + rank).checked()?;
    let result = convolve(windows, &filters, &slides)?;

    let result = result.reshaped(&[&result.shape()[..=rank], &[groups], &phase_counts, &[channels]].concat())?;
    let mut order = vec![0];
    for axis in 0..rank {
        order.extend([1 + axis, 2 + rank + axis]);
    }
    order.extend([1 + rank, 2 + 2 * rank]);
    result.transpose(order).checked()
}

impl Phases {
    /// The filters with one axis replaced by two: the taps of a phase in reverse order, and these phases.
    fn taps(&self, filters: &Array, axis: usize) -> Result<Array> {
        let (phases, all) = (&self.phases, filters.dim(axis));
        if phases.len() == 1 {
            let taps = filters.slice(&along(axis, Slice::from(phases.start..).step(self.stride)));
            return taps.flip(axis).expand_dims(axis + 1).checked();
        }
        let (period, mut widths) = (self.stride.min(all), vec![(0, 0); filters.ndim()]);
        widths[axis].1 = all.next_multiple_of(period) - all;
        let shape = [&filters.shape()[..axis], &[all.div_ceil(period), period], &filters.shape()[axis + 1..]].concat();
        let mut part = along(axis, Slice::from(..self.slide.taps).step(-1));
        part.push(phases.clone().into());
        filters.pad(&widths).checked()?.reshaped(&shape)?.slice(&part).checked()
    }
}

impl Axis {
    /// The axis, with a stride or a dilation of 1, and the windows that go with it.
    fn new(windows: &Array, axis: usize, mut slide: Slide, size: usize) -> Result<(Array, Axis)> {
        slide.stride = if slide.windows == 1 { 1 } else { slide.stride };
        slide.dilation = if slide.taps == 1 { 1 } else { slide.dilation };
        if slide.stride == 1 || slide.dilation == 1 {
            return Ok((windows.clone(), Axis { slide, size }));
        }
        let spaced = Slide { windows: (slide.windows - 1) * slide.stride + 1, stride: 1, ..slide };
        let zeros = Array::literal(0, &windows.shape_with(axis, spaced.windows), windows.dtype())?;
        let windows = zeros.slice_update(&along(axis, Slice::from(..).step(slide.stride)), windows).checked()?;
        Ok((windows, Axis { slide: spaced, size }))
    }

    /// The positions of the result within its whole periods.
    fn crop(&self) -> Range<usize> {
        let first = self.slide.padding.rem_euclid(self.slide.stride as i64) as usize;
        first..first + self.size
    }

    fn periods(&self) -> usize {
        self.crop().end.div_ceil(self.slide.stride)
    }

    /// Up to two sets of phases. The others have no tap, or no position in the result.
    fn phases(&self) -> Vec<Phases> {
        let Slide { taps: all_taps, stride, dilation, padding, .. } = self.slide;
        let crop = self.crop();
        // The first `longer` phases have one tap more than the others.
        let (longer, fewest_taps) = (all_taps % stride, all_taps / stride);
        let mut sets = Vec::new();
        for (phases, taps) in [(0..longer, fewest_taps + 1), (longer..stride, fewest_taps)] {
            let periods = usize::from(phases.end <= crop.start)..crop.end.saturating_sub(phases.start).div_ceil(stride);
            if phases.is_empty() || taps == 0 || periods.is_empty() {
                continue;
            }
            let first = padding.div_euclid(stride as i64) + periods.start as i64;
            let padding = ((taps - 1) * dilation) as i64 - first;
            let slide = Slide { windows: periods.len(), taps, stride: 1, dilation, padding };
            sets.push(Phases { phases, stride, periods, slide });
        }
        sets
    }
}
