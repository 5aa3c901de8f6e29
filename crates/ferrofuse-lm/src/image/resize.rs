//! Bicubic resampling with antialiasing, rounded as in Pillow.
//!
//! That means fixed-point weights, the rows first, and bytes between the two passes. Without that clipping, sharp
//! edges come out several levels away from what a model was trained on.

use super::Pixels;

const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

/// The weights of a run of inputs in one output.
struct Filter {
    first: usize,
    weights: Vec<i32>,
}

impl Pixels {
    pub(super) fn resized(self, [height, width]: [usize; 2]) -> Pixels {
        self.with_width(width).with_height(height)
    }

    fn with_width(self, width: usize) -> Pixels {
        if width == self.width {
            return self;
        }
        let (filters, mut rgb) = (filters(self.width, width), Vec::with_capacity(3 * width * self.height));
        for row in self.rgb.as_chunks::<3>().0.chunks(self.width) {
            for Filter { first, weights } in &filters {
                let mut sums = [HALF; 3];
                for (pixel, weight) in row[*first..].iter().zip(weights) {
                    sums = [0, 1, 2].map(|channel| sums[channel] + i32::from(pixel[channel]) * weight);
                }
                rgb.extend(sums.map(to_byte));
            }
        }
        Pixels { width, rgb, ..self }
    }

    fn with_height(self, height: usize) -> Pixels {
        if height == self.height {
            return self;
        }
        let row_bytes = 3 * self.width;
        let mut rgb = Vec::with_capacity(height * row_bytes);
        for Filter { first, weights } in filters(self.height, height) {
            let mut sums = vec![HALF; row_bytes];
            for (row, weight) in self.rgb[first * row_bytes..].chunks(row_bytes).zip(weights) {
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
            }
            rgb.extend(sums.into_iter().map(to_byte));
        }
        Pixels { height, rgb, ..self }
    }
}

fn filters(inputs: usize, outputs: usize) -> Vec<Filter> {
    let step = inputs as f64 / outputs as f64;
    // Shrinking widens the kernel, so that every input counts.
    let stretch = step.max(1.0);
    let filter = |output: usize| {
        let centre = (output as f64 + 0.5) * step;
        let [first, end] = [-2.0, 2.0].map(|reach| ((centre + reach * stretch + 0.5) as usize).min(inputs));
        let exact: Vec<f64> = (first..end).map(|input| catmull_rom((input as f64 + 0.5 - centre) / stretch)).collect();
        let unit = f64::from(1 << FRACTION_BITS) / exact.iter().sum::<f64>();
        Filter { first, weights: exact.iter().map(|weight| (weight * unit).round() as i32).collect() }
    };
    (0..outputs).map(filter).collect()
}

fn catmull_rom(distance: f64) -> f64 {
    match distance.abs() {
        x @ ..1.0 => 1.5 * x.powi(3) - 2.5 * x * x + 1.0,
        x @ ..2.0 => -0.5 * x.powi(3) + 2.5 * x * x - 4.0 * x + 2.0,
        _ => 0.0,
    }
}

fn to_byte(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}
