//! The sampler draws from the distribution that its settings define.

use ferrofuse::Array;
use ferrofuse_lm::{Sampler, Sampling};

const DRAWS: usize = 2000;
const VOCABULARY: usize = 600;
/// Tokens from several of the sampler's groups. All others are all but impossible.
const PROBABILITIES: [(usize, f32); 5] = [(599, 0.4), (3, 0.25), (256, 0.2), (255, 0.1), (0, 0.05)];

fn logits() -> Vec<f32> {
    let mut logits = vec![-60.0; VOCABULARY];
    PROBABILITIES.iter().for_each(|&(token, probability)| logits[token] = probability.ln() + 3.0);
    logits
}

fn draw(logits: &[f32], allowed: Option<&Array>, change: impl Fn(&mut Sampling)) -> Vec<i32> {
    let mut sampling = Sampling::new().temperature(1.0).seed(1);
    change(&mut sampling);
    let sampler = Sampler::new(&vec![sampling; DRAWS], logits.len()).unwrap();
    let logits = Array::from_slice(logits, &[logits.len()]).broadcast_to(&[DRAWS, logits.len()]);
    sampler.sample(&logits, &Array::arange(DRAWS), allowed).to_vec().unwrap()
}

/// Checks each token's share against its weight, within four standard deviations.
#[track_caller]
fn assert_shares(tokens: &[i32], weights: [f32; 5]) {
    let count = |token: usize| tokens.iter().filter(|&&drawn| drawn as usize == token).count();
    assert_eq!(PROBABILITIES.iter().map(|&(token, _)| count(token)).sum::<usize>(), DRAWS);
    for ((token, _), weight) in PROBABILITIES.into_iter().zip(weights) {
        let (share, expected) = (count(token) as f32 / DRAWS as f32, weight / weights.iter().sum::<f32>());
        let deviation = (expected * (1.0 - expected) / DRAWS as f32).sqrt();
        assert!((share - expected).abs() <= 4.0 * deviation, "token {token} has {share}, not {expected}");
    }
}

#[test]
fn a_suppressed_token_gives_its_share_to_the_others() {
    let tokens = draw(&logits(), None, |sampling| sampling.suppressed_tokens = vec![599, 255, u32::MAX]);
    assert_shares(&tokens, [0.0, 0.25, 0.2, 0.0, 0.05]);
}

#[test]
fn temperature_takes_a_power_of_the_probabilities() {
    for temperature in [0.5, 1.0, 2.0] {
        let weights = PROBABILITIES.map(|(_, probability)| probability.powf(1.0 / temperature));
        assert_shares(&draw(&logits(), None, |s| s.temperature = temperature), weights);
    }
    for temperature in [0.0, 1e-30] {
        assert_shares(&draw(&logits(), None, |s| s.temperature = temperature), [1.0, 0.0, 0.0, 0.0, 0.0]);
    }
}

#[test]
fn each_filter_keeps_its_tokens() {
    assert_shares(&draw(&logits(), None, |s| s.top_k = 3), [0.4, 0.25, 0.2, 0.0, 0.0]);
    assert_shares(&draw(&logits(), None, |s| s.top_k = 10_000), [0.4, 0.25, 0.2, 0.1, 0.05]);
    assert_shares(&draw(&logits(), None, |s| s.top_p = 0.66), [0.4, 0.25, 0.2, 0.0, 0.0]);
    assert_shares(&draw(&logits(), None, |s| s.top_p = 0.64), [0.4, 0.25, 0.0, 0.0, 0.0]);
    assert_shares(&draw(&logits(), None, |s| s.top_p = 0.0), [0.4, 0.0, 0.0, 0.0, 0.0]);
    assert_shares(&draw(&logits(), None, |s| s.min_p = 0.2), [0.4, 0.25, 0.2, 0.1, 0.0]);
}

#[test]
fn top_p_measures_what_top_k_left() {
    assert_shares(&draw(&logits(), None, |s| (s.top_k, s.top_p) = (3, 0.75)), [0.4, 0.25, 0.0, 0.0, 0.0]);
}

#[test]
fn top_k_is_sharp_in_a_nearly_flat_distribution() {
    let ramp: Vec<f32> = (0..VOCABULARY).map(|token| token as f32 * 0.01).collect();
    let tokens = draw(&ramp, None, |s| (s.temperature, s.top_k) = (1000.0, 50));
    assert_eq!((tokens.iter().min(), tokens.iter().max()), (Some(&550), Some(&599)));
}

#[test]
fn a_masked_token_is_never_chosen() {
    let allowed = Array::arange(VOCABULARY).less(599);
    assert_shares(&draw(&logits(), Some(&allowed), |s| s.top_k = 2), [0.0, 0.25, 0.2, 0.0, 0.0]);
    assert_shares(&draw(&logits(), Some(&allowed), |s| s.temperature = 0.0), [0.0, 1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn logits_that_are_not_finite_give_no_token() {
    for (temperature, bad) in [0.0, 1.0].into_iter().flat_map(|t| [(t, f32::NAN), (t, f32::INFINITY)]) {
        let mut logits = logits();
        logits[300] = bad;
        assert_eq!(draw(&logits, None, |s| (s.temperature, s.top_p) = (temperature, 0.9)), [Sampler::NO_TOKEN; DRAWS]);
    }
}

#[test]
fn the_seed_decides_the_draws() {
    let with_seed = |seed| draw(&logits(), None, |s| s.seed = Some(seed));
    assert_eq!(with_seed(5), with_seed(5));
    assert_ne!(with_seed(5), with_seed(5 + (1 << 32)));
}

#[test]
fn a_setting_out_of_range_is_named() {
    let sampling = Sampling::new().top_p(f32::NAN);
    crate::fixtures::assert_fails(Sampler::new(&[sampling], 4), "top-p is NaN");
}
