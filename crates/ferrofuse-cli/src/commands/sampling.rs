//! The sampling flags.

use ferrofuse_lm::Sampling;

use crate::usage;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling options (the defaults are the model's own)")]
pub struct SamplingArgs {
    /// Higher is more varied; 0 is greedy decoding
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = setting(|s, t| s.temperature = t))]
    pub temperature: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Keep the fewest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = setting(|s, p| s.top_p = p))]
    pub top_p: Option<f32>,
    /// Keep the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = setting(|s, p| s.min_p = p))]
    pub min_p: Option<f32>,
    /// Above 1, makes tokens that have occurred less likely
    #[arg(long, value_name = "R", allow_negative_numbers = true, value_parser = setting(|s, r| s.repetition_penalty = r))]
    pub repetition_penalty: Option<f32>,
    /// Makes sampling repeatable
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

impl SamplingArgs {
    /// Overrides a model's defaults with the flags that were given.
    pub fn apply(&self, sampling: &mut Sampling) {
        // A filter would do nothing to a greedy default, so asking for one turns sampling on.
        let has_filter = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let implied = (has_filter && sampling.temperature == 0.0).then_some(1.0);
        sampling.temperature = self.temperature.or(implied).unwrap_or(sampling.temperature);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.repetition_penalty = self.repetition_penalty.unwrap_or(sampling.repetition_penalty);
        sampling.seed = self.seed;
    }
}

fn setting(set: fn(&mut Sampling, f32)) -> impl Fn(&str) -> anyhow::Result<f32> + Clone {
    usage::checked(Sampling::check, set)
}
