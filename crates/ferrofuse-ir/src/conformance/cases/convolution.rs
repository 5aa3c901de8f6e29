//! Convolutions and the gradients of their filters.

use super::PRODUCT_TYPES;
use crate::conformance::{Builder, Case, Fill};
use crate::{Access, Anchor, BinaryOp, Capabilities, DType, Layout, ParamId, Product, Slide};

/// What a [`ConvolutionShape`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConvolutionForm {
    /// The convolution.
    Plain,
    /// The same with a scale for each channel, a residual in place, and a floor.
    Residual,
    /// The same with a bias for each image, stored to every second place along each axis.
    Interleaved,
    /// The same with the filters flipped and their outputs innermost, as in the gradient of an input.
    Transposed,
    /// The gradient of the filters.
    FilterGradient,
}

/// A convolution of random operands, with the same windows along each axis.
#[derive(Clone, Copy, Debug)]
pub struct ConvolutionShape {
    /// The operands' type.
    pub dtype: DType,
    /// The batch, and then the size of each axis.
    pub image: &'static [usize],
    /// The groups, and the channels and the outputs of each.
    pub channels: [usize; 3],
    /// The taps, the stride, the dilation, and the padding on both ends.
    pub window: [usize; 4],
    /// What is computed.
    pub form: ConvolutionForm,
}

/// Each form with aligned and odd channels, groups and depthwise filters, over one to three axes. The types take turns.
pub fn convolution(_: &Capabilities) -> Vec<Case> {
    use ConvolutionForm::*;
    let shapes: [(&[usize], _, _, &[ConvolutionForm]); 9] = [
        (&[2, 7, 6], [1, 16, 24], [3, 1, 1, 1], &[Residual, Transposed, FilterGradient]),
        (&[1, 15, 13], [1, 3, 16], [7, 2, 1, 3], &[Plain, FilterGradient]),
        (&[3, 29], [1, 5, 7], [4, 3, 2, 5], &[Interleaved, Transposed, FilterGradient]),
        (&[1, 4, 3, 5], [2, 8, 8], [2, 1, 1, 1], &[Residual, FilterGradient]),
        (&[2, 9, 9], [1, 40, 72], [1, 2, 1, 0], &[Interleaved]),
        (&[2, 6, 7], [24, 1, 1], [3, 1, 1, 1], &[Residual, Transposed, FilterGradient]),
        (&[1, 21], [5, 1, 3], [4, 2, 1, 0], &[Interleaved]),
        (&[1, 8, 8], [1, 1, 1], [3, 1, 2, 2], &[Residual, FilterGradient]),
        (&[1, 1], [1, 1, 1], [1, 1, 1, 0], &[Plain]),
    ];
    let mut cases = Vec::new();
    for (number, (image, channels, window, forms)) in shapes.into_iter().enumerate() {
        let types = PRODUCT_TYPES.into_iter().cycle().skip(number);
        cases.extend(
            forms
                .iter()
                .zip(types)
                .map(|(&form, dtype)| ConvolutionShape { dtype, image, channels, window, form }.case()),
        );
    }
    cases
}

impl ConvolutionShape {
    /// The case.
    pub fn case(self) -> Case {
        let ConvolutionShape { dtype, image, channels: [groups, channels, outputs], window, form } = self;
        let [taps, stride, dilation, padding] = window;
        let slide = |size: &usize| {
            let windows = (size + 2 * padding - (taps - 1) * dilation - 1) / stride + 1;
            Slide { windows, taps, stride, dilation, padding: padding as i64 }
        };
        let slides: Vec<Slide> = image[1..].iter().map(slide).collect();
        let rows: Vec<usize> = [image[0]].into_iter().chain(slides.iter().map(|slide| slide.windows)).collect();
        let (size, b) = (rows.iter().product::<usize>() * groups * outputs, Builder::default());
        let input = b.dense(dtype, &[image, &[groups, channels]].concat(), Fill::random());
        let filters = self.filters();
        let op = match form {
            ConvolutionForm::FilterGradient => {
                let cotangent = b.dense(dtype, &[&rows[..], &[groups, outputs]].concat(), Fill::random());
                Product::filter_gradient(cotangent, input, &slides, b.output(dtype, filters.size()))
            }
            ConvolutionForm::Plain | ConvolutionForm::Transposed => {
                Product::convolution(input, b.tensor(dtype, filters, Fill::random()), &slides, b.output(dtype, size))
            }
            ConvolutionForm::Residual | ConvolutionForm::Interleaved => {
                let result = b.local(dtype, size);
                self.write_epilogue(&b, &rows, result);
                let op = Product::convolution(input, b.tensor(dtype, filters, Fill::random()), &slides, result);
                Product { epilogues: vec![b.end()], ..op }
            }
        };
        b.finish(format!("{self:?}"), Anchor::Product(Box::new(op)))
    }

    fn filters(&self) -> Layout {
        let ([groups, channels, outputs], axes) = (self.channels, self.image.len() - 1);
        let taps = vec![self.window[0]; axes];
        let (first, last) = (0..1, axes + 2..axes + 3);
        let mut layout = if channels == 1 {
            // The groups lie innermost.
            let stored = Layout::contiguous(&[&[outputs], &taps[..], &[1, groups]].concat());
            stored.select(last.chain(0..axes + 2))
        } else if self.form == ConvolutionForm::Transposed {
            let stored = Layout::contiguous(&[&[groups, channels], &taps[..], &[outputs]].concat());
            stored.select(first.chain(last).chain(2..axes + 2).chain(1..2))
        } else {
            Layout::contiguous(&[&[groups, outputs], &taps[..], &[channels]].concat())
        };
        for axis in (2..axes + 2).filter(|_| self.form == ConvolutionForm::Transposed) {
            layout.offset += layout.strides[axis] * (layout.shape[axis] as i64 - 1);
            layout.strides[axis] *= -1;
        }
        layout
    }

    fn write_epilogue(&self, b: &Builder, rows: &[usize], result: ParamId) {
        let (dtype, width) = (self.dtype, self.channels[0] * self.channels[2]);
        if self.form == ConvolutionForm::Residual {
            let count = rows.iter().product();
            b.begin(&[count, width], 0);
            let scaled = b.mul(b.load(b.own(result)), b.view(dtype, 0, &[0, 1], Fill::random()));
            let residual = b.input(dtype, count * width, Fill::random());
            // The floor lies so low that some result near each one is large, for the tolerance to be relative to.
            let floor = b.constant(dtype, -1.0);
            return b.store(b.own(residual), b.binary(BinaryOp::Max, b.add(scaled, b.load(b.own(residual))), floor));
        }
        b.begin(&[rows, &[width]].concat(), 0);
        let mut bias = vec![0; rows.len() + 1];
        (bias[0], bias[rows.len()]) = (width as i64, 1);
        let sum = b.add(b.load(b.own(result)), b.view(dtype, 0, &bias, Fill::random()));
        let mut spread = Layout::contiguous(&rows.iter().map(|size| 2 * size).chain([width]).collect::<Vec<_>>());
        let canvas = b.output(dtype, spread.size());
        spread.strides[..rows.len()].iter_mut().for_each(|stride| *stride *= 2);
        b.store(Access::direct(canvas, spread), sum);
    }
}
