//! RoPE scaling: the ways to extend a context past the length that a model was trained on, and their frequencies.

use std::f64::consts::TAU;

use crate::Result;
use crate::error::ensure;

/// How [`rope`](super::rope) scales its frequencies, with the meanings that Hugging Face's transformers gives them.
///
/// `factor` is the wanted length over the `trained` one. Each function whose name ends in `_for` takes those two
/// lengths. A value out of range is an error of the op that uses it, or of [`RopeOptions::check`](super::RopeOptions).
///
/// ```
/// use ferrofuse::fast::{RopeOptions, RopeScaling};
///
/// let options = RopeOptions::new(4, 100.0).scaling(RopeScaling::linear_for(2048, 8192));
/// assert_eq!(options.frequencies(8192)?, [0.25, 0.025]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct RopeScaling {
    pub(super) rule: Rule,
    pub(super) factor: f32,
    attention_factor: Option<f32>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Rule {
    Linear,
    Proportional { fraction: f32 },
    Ntk,
    DynamicNtk { trained: usize },
    Yarn { trained: usize, options: YarnOptions },
    Llama3 { trained: usize, low: f32, high: f32 },
    LongRope { trained: usize, short: Vec<f32>, long: Vec<f32> },
}

/// The finer settings of [`RopeScaling::yarn`].
///
/// ```
/// use ferrofuse::fast::{RopeScaling, YarnOptions};
///
/// let deepseek = RopeScaling::yarn(40.0, 4096, YarnOptions::new().mscale(1.0, 1.0));
/// let gpt_oss = RopeScaling::yarn(32.0, 4096, YarnOptions::new().beta_fast(32.0).beta_slow(1.0).truncate(false));
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct YarnOptions {
    beta_fast: f32,
    beta_slow: f32,
    mscale: Option<(f32, f32)>,
    truncate: bool,
}

impl Default for YarnOptions {
    fn default() -> Self {
        YarnOptions { beta_fast: 32.0, beta_slow: 1.0, mscale: None, truncate: true }
    }
}

impl YarnOptions {
    /// The settings of the paper.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pairs that make more turns than this in the trained length keep their frequency. The default is 32.
    pub fn beta_fast(self, beta_fast: f32) -> Self {
        Self { beta_fast, ..self }
    }

    /// Pairs that make fewer turns than this in the trained length are slowed by the whole factor. The default is 1.
    pub fn beta_slow(self, beta_slow: f32) -> Self {
        Self { beta_slow, ..self }
    }

    /// Makes the attention factor `m(mscale) / m(mscale_all_dim)` with `m(a) = 1 + 0.1 a ln(factor)`. It is `m(1)` by
    /// default, and if either is 0.
    pub fn mscale(self, mscale: f32, mscale_all_dim: f32) -> Self {
        Self { mscale: (mscale != 0.0 && mscale_all_dim != 0.0).then_some((mscale, mscale_all_dim)), ..self }
    }

    /// Whether the ramp between kept and slowed pairs starts and ends at whole pairs, as it does by default.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    /// How far a pair is interpolated, from 0 (kept) to 1 (divided by the factor).
    fn ramp(&self, pair: usize, dims: usize, base: f32, trained: usize) -> f32 {
        let pair_with =
            |turns: f32| dims as f64 * (trained as f64 / (f64::from(turns) * TAU)).ln() / (2.0 * f64::from(base).ln());
        let (first, last) = (pair_with(self.beta_fast), pair_with(self.beta_slow));
        let (first, last) = if self.truncate { (first.floor(), last.ceil()) } else { (first, last) };
        let (first, last) = (first.max(0.0), last.min(dims as f64 - 1.0));
        let width = if first == last { 0.001 } else { last - first };
        ((pair as f32 - first as f32) / width as f32).clamp(0.0, 1.0)
    }
}

impl RopeScaling {
    fn new(rule: Rule, factor: f32) -> Self {
        RopeScaling { rule, factor, attention_factor: None }
    }

    /// Divides every frequency by `factor`.
    pub fn linear(factor: f32) -> Self {
        Self::new(Rule::Linear, factor)
    }

    /// [`linear`](Self::linear) for the fastest `fraction` of the pairs. The others do not rotate.
    pub fn proportional(factor: f32, fraction: f32) -> Self {
        Self::new(Rule::Proportional { fraction }, factor)
    }

    /// NTK-aware: multiplies the base by `factor^(d / (d - 2))`, so that the fastest pair keeps its frequency and the
    /// slowest is slowed by `factor`.
    pub fn ntk(factor: f32) -> Self {
        Self::new(Rule::Ntk, factor)
    }

    /// No scaling up to the trained length, and past it [`ntk`](Self::ntk) by `1 + factor (length / trained - 1)`.
    /// A sequence's length is one more than its largest position in the call.
    pub fn dynamic_ntk(factor: f32, trained: usize) -> Self {
        Self::new(Rule::DynamicNtk { trained }, factor)
    }

    /// YaRN: fast pairs stay, slow ones are slowed by `factor`, and the result is scaled up a little.
    pub fn yarn(factor: f32, trained: usize, options: YarnOptions) -> Self {
        Self::new(Rule::Yarn { trained, options }, factor)
    }

    /// Llama 3.1's: pairs that make more than `high_freq_factor` turns in the trained length stay, those with fewer
    /// than `low_freq_factor` are slowed by `factor`, and those between are blended.
    pub fn llama3(factor: f32, trained: usize, low_freq_factor: f32, high_freq_factor: f32) -> Self {
        Self::new(Rule::Llama3 { trained, low: low_freq_factor, high: high_freq_factor }, factor)
    }

    /// LongRoPE: each pair is slowed by its own entry of `short`, or of `long` in a sequence that has a position at or
    /// past the trained length in the call. `factor` only sets the attention factor.
    pub fn long_rope(factor: f32, trained: usize, short: Vec<f32>, long: Vec<f32>) -> Self {
        Self::new(Rule::LongRope { trained, short, long }, factor)
    }

    /// The [`linear`](Self::linear) scaling that reaches a wanted length.
    pub fn linear_for(trained: usize, wanted: usize) -> Self {
        Self::linear(factor_for(trained, wanted))
    }

    /// The [`ntk`](Self::ntk) scaling that reaches a wanted length.
    pub fn ntk_for(trained: usize, wanted: usize) -> Self {
        Self::ntk(factor_for(trained, wanted))
    }

    /// The [`dynamic_ntk`](Self::dynamic_ntk) scaling for a wanted length.
    pub fn dynamic_ntk_for(trained: usize, wanted: usize) -> Self {
        Self::dynamic_ntk(factor_for(trained, wanted), trained)
    }

    /// The [`yarn`](Self::yarn) scaling that reaches a wanted length, with the settings of the paper.
    pub fn yarn_for(trained: usize, wanted: usize) -> Self {
        Self::yarn(factor_for(trained, wanted), trained, YarnOptions::new())
    }

    /// The [`llama3`](Self::llama3) scaling that reaches a wanted length, blending from 1 to 4 turns as Llama 3.1 does.
    pub fn llama3_for(trained: usize, wanted: usize) -> Self {
        Self::llama3(factor_for(trained, wanted), trained, 1.0, 4.0)
    }

    /// Multiplies the rotated channels by this, and not by what YaRN or LongRoPE derive from their factor.
    pub fn attention_factor(self, attention_factor: impl Into<Option<f32>>) -> Self {
        Self { attention_factor: attention_factor.into(), ..self }
    }

    /// What the cosines and sines are multiplied by.
    pub(super) fn magnitude(&self) -> f64 {
        let log = f64::from(self.factor).ln().max(0.0);
        let yarn = |mscale: f32| 1.0 + 0.1 * f64::from(mscale) * log;
        match (self.attention_factor, &self.rule) {
            (Some(given), _) => given.into(),
            (_, Rule::Yarn { options, .. }) => options.mscale.map_or(yarn(1.0), |(own, all)| yarn(own) / yarn(all)),
            (_, Rule::LongRope { trained, .. }) => (1.0 + log / (*trained as f64).ln()).sqrt(),
            _ => 1.0,
        }
    }

    pub(super) fn check(&self, dims: usize, base: f32) -> Result<()> {
        positive("factor", self.factor)?;
        match &self.rule {
            Rule::Linear | Rule::Ntk => {}
            Rule::Proportional { fraction } => {
                ensure!((0.0..=1.0).contains(fraction), Value, "the fraction {fraction} must be from 0 to 1");
            }
            Rule::DynamicNtk { trained } => {
                positive("trained length", *trained as f32)?;
                ensure!(base > 1.0, Value, "dynamic NTK needs a base above 1, not {base}");
            }
            Rule::Yarn { trained, options } => {
                positive("trained length", *trained as f32)?;
                positive("beta_fast", options.beta_fast)?;
                positive("beta_slow", options.beta_slow)?;
                ensure!(base > 1.0, Value, "YaRN needs a base above 1, not {base}");
            }
            Rule::Llama3 { trained, low, high } => {
                positive("trained length", *trained as f32)?;
                positive("low_freq_factor", *low)?;
                ensure!(low <= high, Value, "the high_freq_factor {high} must be at least the low_freq_factor {low}");
            }
            Rule::LongRope { trained, short, long } => {
                positive("trained length", *trained as f32)?;
                for (name, factors) in [("short factor", short), ("long factor", long)] {
                    let (count, pairs) = (factors.len(), dims / 2);
                    ensure!(count == pairs, Value, "there are {count} {name}s for {pairs} pairs of channels");
                    factors.iter().try_for_each(|&factor| positive(name, factor))?;
                }
            }
        }
        positive("attention factor", self.magnitude() as f32)
    }

    /// The frequency of one pair, for a sequence of `length` tokens.
    pub(super) fn frequency(&self, pair: usize, dims: usize, base: f32, length: usize) -> f32 {
        let (period, factor) = (period(pair, dims, base), self.factor);
        let plain = 1.0 / period;
        match &self.rule {
            Rule::Proportional { fraction } if pair >= (fraction * dims as f32 / 2.0) as usize => 0.0,
            Rule::Linear | Rule::Proportional { .. } => plain / factor,
            Rule::Ntk => ntk_frequency(pair, dims, base, factor.into()),
            Rule::DynamicNtk { trained } => {
                let excess = length.saturating_sub(*trained) as f64 / *trained as f64;
                ntk_frequency(pair, dims, base, 1.0 + f64::from(factor) * excess)
            }
            Rule::Yarn { trained, options } => {
                let kept = 1.0 - options.ramp(pair, dims, base, *trained);
                1.0 / (factor * period) * (1.0 - kept) + plain * kept
            }
            Rule::Llama3 { trained, low, high } => {
                let turns = *trained as f32 / (TAU as f32 / plain);
                let kept = if turns <= *low { 0.0 } else { ((turns - low) / (high - low)).min(1.0) };
                (1.0 - kept) * plain / factor + kept * plain
            }
            Rule::LongRope { trained, short, long } => {
                1.0 / (if length > *trained { long[pair] } else { short[pair] } * period)
            }
        }
    }
}

/// The positions that a pair takes to rotate by one radian, before any scaling.
pub(super) fn period(pair: usize, dims: usize, base: f32) -> f32 {
    base.powf((2 * pair) as f32 / dims as f32)
}

pub(super) fn ntk_frequency(pair: usize, dims: usize, base: f32, factor: f64) -> f32 {
    let base = f64::from(base) * factor.powf(dims as f64 / (dims as f64 - 2.0));
    1.0 / period(pair, dims, base as f32)
}

pub(super) fn positive(name: &str, value: f32) -> Result<()> {
    ensure!(value.is_finite() && value > 0.0, Value, "the {name} must be finite and positive, not {value}");
    Ok(())
}

/// A wanted length within the trained one needs no scaling.
fn factor_for(trained: usize, wanted: usize) -> f32 {
    (wanted.max(trained) as f64 / trained as f64) as f32
}
