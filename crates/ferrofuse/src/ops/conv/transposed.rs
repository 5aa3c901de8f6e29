//! The transposed convolution, which is also the gradient of a convolution's image.
//!
//! Window `p` adds its tap `t` at `p · stride + t` of the padded image. Written as `q · stride + phase`, such a place is
//! reached only by the taps `phase + j · stride`, from the windows `q - j`. So each phase is a convolution with a stride
//! of 1, and no product is spent on zeros between the windows. Phases with equally many taps run as one convolution,
//! with a set of outputs for each.

use std::ops::Range;

use ferrofuse_ir::Slide;

use super::convolve;
use crate::ops::helpers::along;
use crate::{Array, Result, Slice};

/// One axis of the result, as periods of `stride` places.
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

/// The image of `sizes` that `filters` spread `windows` over: the adjoint of [`convolve`] with the same `slides`.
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
    let (mut windows, mut axes) = (windows.clone(), Vec::new());
    for (number, (&slide, &size)) in slides.iter().zip(sizes).enumerate() {
        let axis;
        (windows, axis) = Axis::new(&windows, 1 + number, slide, size)?;
        axes.push(axis);
    }

    let mut canvas = zeros(&axes.iter().flat_map(|axis| [axis.periods(), axis.slide.stride]).collect::<Vec<_>>())?;
    let mut choices: Vec<Vec<Phases>> = vec![Vec::new()];
    for axis in &axes {
        choices = axis
            .phases()
            .flat_map(|last| choices.iter().map(move |first| [&first[..], std::slice::from_ref(&last)].concat()))
            .collect();
    }
    for choice in choices {
        let part = convolve_phases(&windows, filters, &choice)?;
        let place = choice.into_iter().flat_map(|each| [each.periods, each.phases].map(Slice::from));
        let place: Vec<Slice> = [Slice::from(..)].into_iter().chain(place).collect();
        canvas = if part.shape() == canvas.shape() { part } else { canvas.slice_update(&place, &part).checked()? };
    }

    let whole = axes.iter().map(|axis| axis.periods() * axis.slide.stride);
    let canvas = canvas.reshaped(&[batch].into_iter().chain(whole).chain([groups, channels]).collect::<Vec<_>>())?;
    let crop: Vec<Slice> = [Slice::from(..)].into_iter().chain(axes.iter().map(|axis| axis.crop().into())).collect();
    canvas.slice(&crop).checked()
}

/// Some phases of each axis, as `[batch, (periods, phases).., groups, channels]`.
fn convolve_phases(windows: &Array, filters: &Array, choice: &[Phases]) -> Result<Array> {
    let (rank, groups, channels) = (choice.len(), filters.dim(0), filters.dim(-1));
    let mut filters = filters.clone();
    for (number, each) in choice.iter().enumerate() {
        filters = each.taps(&filters, 2 + 2 * number)?;
    }
    let (taps, phases) = ((0..rank).map(|axis| 2 + 2 * axis), (0..rank).map(|axis| 3 + 2 * axis));
    let order: Vec<usize> = [0].into_iter().chain(phases).chain([2 + 2 * rank]).chain(taps).chain([1]).collect();
    let slides: Vec<Slide> = choice.iter().map(|each| each.slide).collect();
    let result = convolve(windows, &filters.transpose(order).flatten_axes(1, 1 + rank).checked()?, &slides)?;

    let phases: Vec<usize> = choice.iter().map(|each| each.phases.len()).collect();
    let result = result.reshaped(&[&result.shape()[..=rank], &[groups], &phases, &[channels]].concat())?;
    let pairs = (0..rank).flat_map(|axis| [1 + axis, 2 + rank + axis]);
    result.transpose([0].into_iter().chain(pairs).chain([1 + rank, 2 + 2 * rank]).collect::<Vec<_>>()).checked()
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

    /// The places of the result among those of its periods.
    fn crop(&self) -> Range<usize> {
        let first = self.slide.padding.rem_euclid(self.slide.stride as i64) as usize;
        first..first + self.size
    }

    fn periods(&self) -> usize {
        self.crop().end.div_ceil(self.slide.stride)
    }

    /// Up to two sets of phases. The others have no tap, or no place in the result.
    fn phases(&self) -> impl Iterator<Item = Phases> {
        let (Slide { taps, stride, dilation, padding, .. }, crop) = (self.slide, self.crop());
        let sets = [(0..taps % stride, taps / stride + 1), (taps % stride..stride, taps / stride)];
        sets.into_iter().filter(|(phases, taps)| !phases.is_empty() && *taps > 0).filter_map(move |(phases, taps)| {
            let periods = usize::from(phases.end <= crop.start)..crop.end.saturating_sub(phases.start).div_ceil(stride);
            let first = padding.div_euclid(stride as i64) + periods.start as i64;
            let padding = ((taps - 1) * dilation) as i64 - first;
            let slide = Slide { windows: periods.len(), taps, stride: 1, dilation, padding };
            (!periods.is_empty()).then_some(Phases { phases, stride, periods, slide })
        })
    }
}
