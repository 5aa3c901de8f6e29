//! Gives images their runs of tokens in a prompt.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use ferrofuse::Array;

use super::Vision;
use super::preprocessor::Preprocessor;
use crate::image::{Image, Pixels};
use crate::{Error, Result};

/// The most pixels of all images in a prompt, which bounds the time that decoding them takes.
const MAX_PROMPT_PIXELS: usize = 4 * Image::MAX_PIXELS;
/// A prompt keeps this many bytes of pixels, those of its last images. The others are mostly in the KV cache by then,
/// and are decoded again if they are not.
const KEPT_BYTES: usize = 16 << 20;
/// A bit that no token id has.
const FINGERPRINT_BIT: u32 = 1 << 31;

/// Its key is secret, so nobody can craft an image that collides with another in the prefix cache.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// An image that has been decoded for one model, and its place in a prompt. Clones share the pixels.
#[derive(Clone)]
pub struct PlacedImage {
    start: usize,
    /// The rows and columns of its tokens.
    grid: [usize; 2],
    image: Image,
    preprocessor: Preprocessor,
    pixels: Option<Arc<Pixels>>,
    /// The hash of the pixels.
    digest: u64,
}

impl PlacedImage {
    /// The tokens of the prompt that it stands in for.
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.grid[0] * self.grid[1]
    }

    /// The rows and the columns that those tokens form.
    pub fn grid(&self) -> [usize; 2] {
        self.grid
    }

    /// What the tower gets: the resized and normalised pixels, as `F32 [height, width, 3]` on the current device.
    pub fn pixel_values(&self) -> Result<Array> {
        if let Some(pixels) = &self.pixels {
            return Ok(self.preprocessor.normalise(pixels));
        }
        let size = self.grid.map(|tokens| tokens * self.preprocessor.merged_patch_size);
        Ok(self.preprocessor.normalise(&self.image.pixels(size)?))
    }

    /// Its tokens' keys in the prefix cache: numbers that are no token ids, and that differ from those of another
    /// image.
    pub(crate) fn fingerprints(&self) -> impl Iterator<Item = u32> {
        (0..self.positions().len()).map(|index| HASHER.hash_one((self.digest, index)) as u32 | FINGERPRINT_BIT)
    }
}

impl fmt::Debug for PlacedImage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = formatter.debug_struct("PlacedImage");
        fields.field("image", &self.image).field("positions", &self.positions()).finish_non_exhaustive()
    }
}

impl Vision {
    /// Repeats each placeholder once for each token of its image, and returns where those start, with their grids.
    ///
    /// It decodes nothing.
    pub fn expand(
        &self,
        tokens: &mut Vec<u32>,
        placeholder: u32,
        images: &[Image],
    ) -> Result<Vec<(usize, [usize; 2])>> {
        let setup = self.setup()?;
        let (preprocessor, token) = (setup.preprocessor, setup.layout.image_token);
        let (placeholders, count) = (tokens.iter().filter(|&&token| token == placeholder).count(), images.len());
        if placeholders != count {
            let cause = if placeholders > count {
                "its text spells that token"
            } else {
                "the chat template must write one for each, and so must a raw prompt"
            };
            return Err(Error::Invalid(format!(
                "the prompt has {placeholders} image tokens, {token}, for {count} images; {cause}"
            )));
        }
        let pixels: usize = images.iter().map(|image| image.size().iter().product::<usize>()).sum();
        if pixels > MAX_PROMPT_PIXELS {
            let problem = format!("the images have {pixels} pixels together; the limit is {MAX_PROMPT_PIXELS}");
            return Err(Error::Invalid(problem));
        }
        let (mut expanded, mut places) = (Vec::new(), Vec::new());
        for (index, text) in tokens.split(|&token| token == placeholder).enumerate() {
            expanded.extend_from_slice(text);
            if let Some(image) = images.get(index) {
                let grid = preprocessor.grid(image).map_err(|error| of_image(index, error))?;
                places.push((expanded.len(), grid));
                expanded.resize(expanded.len() + grid[0] * grid[1], placeholder);
            }
        }
        *tokens = expanded;
        Ok(places)
    }

    /// [`Vision::expand`], and then, if the prompt fits in the `context`, loads the tower and decodes the images.
    pub fn place(
        &self,
        tokens: &mut Vec<u32>,
        placeholder: u32,
        images: &[Image],
        context: usize,
    ) -> Result<Vec<PlacedImage>> {
        let places = self.expand(tokens, placeholder, images)?;
        if tokens.len() > context {
            return Err(Error::ContextFull { tokens: tokens.len(), context });
        }
        let (preprocessor, mut placed, mut bytes) = (self.setup()?.preprocessor, Vec::new(), 0);
        for (index, (image, (start, grid))) in images.iter().zip(places).enumerate().rev() {
            let size = grid.map(|tokens| tokens * preprocessor.merged_patch_size);
            let pixels = image.pixels(size).map_err(|error| of_image(index, error))?;
            let digest = HASHER.hash_one((size, &pixels.rgb));
            bytes += pixels.rgb.len();
            let pixels = (bytes <= KEPT_BYTES).then(|| Arc::new(pixels));
            placed.push(PlacedImage { start, grid, image: image.clone(), preprocessor, pixels, digest });
        }
        placed.reverse();
        self.tower()?;
        Ok(placed)
    }
}

/// Fails unless the images lie within a prompt of this length, one after another.
pub(crate) fn check_places(images: &[PlacedImage], length: usize) -> Result<()> {
    let starts = images.iter().map(|image| image.start).chain([length]).skip(1);
    if images.iter().zip(starts).any(|(image, next)| image.positions().end > next) {
        return Err(Error::Invalid("the images must lie within the prompt, in their order".to_owned()));
    }
    Ok(())
}

fn of_image(index: usize, error: Error) -> Error {
    Error::Invalid(format!("image {} of the prompt: {error}", index + 1))
}
