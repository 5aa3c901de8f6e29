//! The size and the values that transformers gives an image: whole tokens, in about its own proportions.

use ferrofuse::{Array, DType};

use crate::checkpoint::Config;
use crate::image::{Image, Pixels};
use crate::{Error, Result};

/// The most that one side may be longer than the other.
const MAX_ASPECT_RATIO: usize = 200;
/// Pillow's number for the filter.
const BICUBIC: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct Preprocessor {
    pub merged_patch_size: usize,
    min_pixels: usize,
    max_pixels: usize,
    /// For each channel, what a byte is multiplied by, and what is then added.
    scales: [f32; 3],
    offsets: [f32; 3],
}

impl Preprocessor {
    pub fn read(config: &Config, merged_patch_size: usize, max_tokens: Option<usize>) -> Result<Preprocessor> {
        let is_on = |field| Ok::<_, Error>(config.optional(field)?.unwrap_or(true));
        if !is_on("do_resize")? || config.optional("resample")?.is_some_and(|filter: usize| filter != BICUBIC) {
            return Err(Error::config("resample", "must be 3, with `do_resize`: only bicubic resizing is supported"));
        }
        // The fields of `size` count pixels too, despite their names.
        let size = config.nested("size")?;
        let pixels = |old, new| match config.optional_size(old)?.or(size.optional_size(old)?) {
            Some(pixels) => Ok(pixels),
            None => size.size(new),
        };
        let asked =
            max_tokens.map_or(usize::MAX, |tokens| tokens.saturating_mul(merged_patch_size * merged_patch_size));
        let max_pixels = pixels("max_pixels", "longest_edge")?.min(asked).clamp(1, Image::MAX_PIXELS);
        let min_pixels = pixels("min_pixels", "shortest_edge")?.min(max_pixels);

        let factor = if is_on("do_rescale")? { config.positive("rescale_factor")?.unwrap_or(1.0 / 255.0) } else { 1.0 };
        let channels = |field| config.required::<f32>(field).map(|all| [all; 3]).or_else(|_| config.required(field));
        let (means, deviations) = match is_on("do_normalize")? {
            true => (channels("image_mean")?, channels("image_std")?),
            false => ([0.0; 3], [1.0; 3]),
        };
        if deviations.contains(&0.0) {
            return Err(Error::config("image_std", "holds 0"));
        }
        let offsets = [0, 1, 2].map(|channel| -means[channel] / deviations[channel]);
        Ok(Preprocessor {
            merged_patch_size,
            min_pixels,
            max_pixels,
            scales: deviations.map(|each| factor / each),
            offsets,
        })
    }

    /// The rows and columns of tokens for an image.
    pub fn grid(&self, image: &Image) -> Result<[usize; 2]> {
        let [height, width] = image.size();
        if height.max(width) > MAX_ASPECT_RATIO * height.min(width) {
            return Err(Error::Invalid(format!(
                "the image has {width} x {height} pixels, but one side can be at most {MAX_ASPECT_RATIO} times the other"
            )));
        }
        let (sides, area, token) =
            ([height as f64, width as f64], (height * width) as f64, self.merged_patch_size as f64);
        let nearest = sides.map(|side| (side / token).round_ties_even() as usize);
        let pixels = nearest[0] * nearest[1] * self.merged_patch_size * self.merged_patch_size;
        Ok(if pixels > self.max_pixels {
            let divisor = (area / self.max_pixels as f64).sqrt();
            sides.map(|side| ((side / divisor / token) as usize).max(1))
        } else if pixels < self.min_pixels {
            let factor = (self.min_pixels as f64 / area).sqrt();
            sides.map(|side| (side * factor / token).ceil() as usize)
        } else {
            nearest
        })
    }

    /// `F32 [height, width, 3]`, on the current device.
    pub fn normalise(&self, Pixels { height, width, rgb }: &Pixels) -> Array {
        let values = Array::from_slice(rgb, &[*height, *width, 3]).astype(DType::F32);
        values * Array::from(self.scales) + Array::from(self.offsets)
    }
}
