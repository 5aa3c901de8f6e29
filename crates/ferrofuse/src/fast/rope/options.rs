//! The parameters of a rotation, which are checked and rotated into frequencies on the host.

use super::scaling::{RopeScaling, Rule, period, positive};
use crate::Result;
use crate::error::{bail, ensure};

/// Far more channels than any head has. It keeps a bad size from becoming a huge table.
const MAX_DIMS: usize = 1 << 16;

/// How [`rope`](super::rope) rotates the channels of a head.
///
/// ```
/// use ferrofuse::fast::{RopeOptions, RopeScaling};
///
/// let llama = RopeOptions::new(128, 500_000.0).scaling(RopeScaling::llama3(8.0, 8192, 1.0, 4.0));
/// let qwen = RopeOptions::new(64, 1e7).interleaved_sections([11, 11, 10]);
/// let gpt_j = RopeOptions::new(64, 10_000.0).adjacent_pairs();
/// assert!([llama, qwen, gpt_j].iter().all(|options| options.check().is_ok()));
/// assert!(RopeOptions::new(63, 10_000.0).check().is_err());
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct RopeOptions {
    pub(super) source: Source,
    pub(super) scaling: Option<RopeScaling>,
    pub(super) adjacent_pairs: bool,
    pub(super) sections: Option<Sections>,
}

/// Where the frequencies come from.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Source {
    Base { dims: usize, base: f32 },
    Given(Vec<f32>),
}

/// How mRoPE assigns the pairs to the three axes of position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sections {
    counts: [usize; 3],
    interleaved: bool,
}

impl RopeOptions {
    /// Rotates the first `dims` channels, pairing `i` with `i + dims / 2` at the frequency `1 / base^(2i / dims)`.
    pub fn new(dims: usize, base: f32) -> Self {
        Self::from_source(Source::Base { dims, base })
    }

    /// Rotates one pair of channels for each of these frequencies, in radians a position. They take no scaling.
    pub fn with_frequencies(frequencies: Vec<f32>) -> Self {
        Self::from_source(Source::Given(frequencies))
    }

    fn from_source(source: Source) -> Self {
        RopeOptions { source, scaling: None, adjacent_pairs: false, sections: None }
    }

    /// Scales the frequencies for a longer context.
    pub fn scaling(self, scaling: impl Into<Option<RopeScaling>>) -> Self {
        Self { scaling: scaling.into(), ..self }
    }

    /// Pairs channel `2i` with `2i + 1`, as the original paper and GPT-J do.
    pub fn adjacent_pairs(self) -> Self {
        Self { adjacent_pairs: true, ..self }
    }

    /// For positions with three axes (mRoPE): how many pairs follow time, then height, then width.
    pub fn sections(self, counts: [usize; 3]) -> Self {
        Self { sections: Some(Sections { counts, interleaved: false }), ..self }
    }

    /// [`sections`](Self::sections) that are interleaved, as in Qwen3-VL. The pairs that remain follow time.
    pub fn interleaved_sections(self, counts: [usize; 3]) -> Self {
        Self { sections: Some(Sections { counts, interleaved: true }), ..self }
    }

    /// How many channels of a head are rotated.
    pub fn dims(&self) -> usize {
        match &self.source {
            Source::Base { dims, .. } => *dims,
            Source::Given(frequencies) => 2 * frequencies.len(),
        }
    }

    /// The error that an op would give for these options. This needs no device.
    pub fn check(&self) -> Result<()> {
        self.frequencies(0).map(drop)
    }

    /// Each pair's frequency in radians a position, after scaling. Only dynamic NTK and LongRoPE look at the `length`.
    pub fn frequencies(&self, length: usize) -> Result<Vec<f32>> {
        let dims = self.dims();
        let valid = (2..=MAX_DIMS).contains(&dims) && dims.is_multiple_of(2);
        ensure!(valid, Value, "the rotated size must be even and from 2 to {MAX_DIMS}, not {dims}");
        let frequencies = match (&self.source, &self.scaling) {
            (Source::Given(frequencies), None) => frequencies.clone(),
            (Source::Given(_), Some(_)) => bail!(Value, "frequencies that are given one by one take no scaling"),
            (&Source::Base { base, .. }, None) => {
                positive("base", base)?;
                (0..dims / 2).map(|pair| 1.0 / period(pair, dims, base)).collect()
            }
            (&Source::Base { base, .. }, Some(scaling)) => {
                positive("base", base)?;
                scaling.check(dims, base)?;
                (0..dims / 2).map(|pair| scaling.frequency(pair, dims, base, length)).collect()
            }
        };
        ensure!(frequencies.iter().all(|frequency| frequency.is_finite()), Value, "a frequency is not finite");
        Ok(frequencies)
    }

    /// The shortest length with the same [frequencies](Self::frequencies) as `length`.
    ///
    /// It is 0 unless dynamic NTK or LongRoPE is past its trained length. Keys that were rotated for one length serve
    /// another only if this is the same for both.
    pub fn length_class(&self, length: usize) -> usize {
        match self.scaling.as_ref().map(|scaling| &scaling.rule) {
            Some(&Rule::DynamicNtk { trained }) if length > trained => length,
            Some(&Rule::LongRope { trained, .. }) if length > trained => trained + 1,
            _ => 0,
        }
    }

    /// What the cosines and sines are multiplied by.
    pub(super) fn magnitude(&self) -> f64 {
        self.scaling.as_ref().map_or(1.0, RopeScaling::magnitude)
    }
}

impl Sections {
    /// The axis of position that each pair follows. Text needs none, so a config's sections may well not fit.
    pub fn axes(self, pairs: usize) -> Result<Vec<i32>> {
        let Sections { counts, interleaved } = self;
        let total = counts.iter().fold(0usize, |total, &count| total.saturating_add(count));
        ensure!(total == pairs, Value, "the sections {counts:?} do not add up to the {pairs} pairs of channels");
        let axis = |pair: usize| match interleaved {
            true if pair / 3 < counts[pair % 3] => (pair % 3) as i32,
            true => 0,
            false => i32::from(pair >= counts[0]) + i32::from(pair >= counts[0] + counts[1]),
        };
        Ok((0..pairs).map(axis).collect())
    }
}
