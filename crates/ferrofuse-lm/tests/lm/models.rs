//! Every family gives transformers' logits, however its tokens are split, batched and placed in the cache.

use ferrofuse::{Array, DType, s};
use ferrofuse_lm::{Batch, Cache, CacheSize, LoadOptions, Model, Session};

use crate::fixtures::{self, assert_close, reference};

fn logits_in_passes(model: &Model, tokens: &[u32], sizes: &[usize]) -> Vec<f32> {
    let (mut session, mut rest, mut logits) = (Session::new(model, 1).unwrap(), tokens, Vec::new());
    for &size in sizes.iter().cycle() {
        let (pass, after) = rest.split_at(size.min(rest.len()));
        if pass.is_empty() {
            break;
        }
        logits.extend(session.logits(&[pass]).unwrap().to_vec::<f32>().unwrap());
        rest = after;
    }
    logits
}

fn without_cache(model: &Model, tokens: &[u32]) -> Array {
    let decoder = model.decoder();
    decoder.logits(&decoder.forward(&Array::from_slice(tokens, &[1, tokens.len()])))
}

fn check_family(name: &str) {
    let (model, (tokens, expected)) = (fixtures::model(name), reference(name));
    for sizes in [&[tokens.len()][..], &[2, 1, 5], &[1]] {
        assert_close(&logits_in_passes(&model, &tokens, sizes), &expected);
    }
    assert_close(&without_cache(&model, &tokens).to_vec().unwrap(), &expected);
}

#[test]
fn llama() {
    check_family("llama");
}

#[test]
fn mistral() {
    check_family("mistral");
}

#[test]
fn qwen2() {
    check_family("qwen2");
}

#[test]
fn qwen3() {
    check_family("qwen3");
}

#[test]
fn qwen3_with_experts() {
    check_family("qwen3-moe");
}

#[test]
fn qwen3_5_beside_a_vision_tower() {
    check_family("qwen3.5");
}

#[test]
fn qwen3_5_with_experts() {
    check_family("qwen3.5-moe");
}

#[test]
fn gemma3_beside_a_vision_tower() {
    check_family("gemma3");
}

#[test]
fn gemma4_with_keys_as_values() {
    check_family("gemma4");
}

#[test]
fn gemma4_with_experts() {
    check_family("gemma4-moe");
}

#[test]
fn gemma4_with_per_layer_embeddings_and_a_shared_cache() {
    check_family("gemma4-small");
}

#[test]
fn gpt_oss() {
    check_family("gpt-oss");
}

#[test]
fn mixtral() {
    check_family("mixtral");
}

#[test]
fn ministral3_beside_a_vision_tower() {
    check_family("ministral3");
}

#[test]
fn phi3() {
    check_family("phi3");
}

#[test]
fn qwen3_next() {
    check_family("qwen3-next");
}

#[test]
fn qwen4_past_its_indexers_budget() {
    check_family("qwen4");
}

#[test]
fn qwen4_with_experts_and_two_tables_of_ngrams() {
    check_family("qwen4-moe");
}

#[test]
fn qwen3_8_flash_next_beside_a_vision_tower() {
    check_family("qwen4-exp");
}

#[test]
fn lfm2() {
    check_family("lfm2");
}

#[test]
fn lfm2_with_experts() {
    check_family("lfm2-moe");
}

#[test]
fn lfm3() {
    check_family("lfm3");
}

#[test]
fn glm4_moe_lite() {
    check_family("glm4-moe-lite");
}

#[test]
fn inkling2() {
    check_family("inkling2");
}

#[test]
fn inkling2_with_a_loop() {
    check_family("inkling2-loop");
}

#[test]
fn gpt2() {
    check_family("gpt2");
}

#[test]
fn every_rope_scaling() {
    let (tokens, _) = reference("llama");
    for case in fixtures::read_json(&fixtures::folder("scalings.json")).as_array().unwrap() {
        let (folder, mut options) = (fixtures::copy("llama"), fixtures::in_f32());
        fixtures::edit(&folder, "config.json", case["config"].clone());
        options.context = Some(tokens.len());
        let mut session = Session::new(&Model::load(&folder, &options).unwrap(), 1).unwrap();
        let last_row = |pass| session.logits(&[pass]).unwrap().slice(s![0, -1]).to_vec::<f32>().unwrap();
        let expected: Vec<f32> = serde_json::from_value(case["logits"].clone()).unwrap();
        let error = fixtures::relative_error(&[&tokens[..20], &tokens[20..]].map(last_row).concat(), &expected);
        assert!(error < 1e-4, "{} is off by {error:e}", case["config"]);
    }
}

#[test]
fn half_precision_stays_near_f32() {
    for (dtype, tolerance) in [(DType::BF16, 3e-2), (DType::F16, 4e-3)] {
        let mut options = LoadOptions::default();
        options.dtype = Some(dtype);
        let (model, (tokens, expected)) =
            (Model::load(fixtures::folder("llama"), &options).unwrap(), reference("llama"));
        let error = fixtures::relative_error(&logits_in_passes(&model, &tokens, &[30, 1]), &expected);
        assert!(error < tolerance, "{dtype} is off by {error:e}");
    }
}

/// Two sequences on scattered pages and slots, with padding, and with passes in which one of them idles.
#[test]
fn sequences_in_a_batch_do_not_see_each_other() {
    const SIZE: usize = 8;
    let ints = |values: &[i32], shape: &[usize]| Array::from_slice(values, shape);
    for name in [
        "llama",
        "qwen3.5",
        "gemma4-small",
        "gpt-oss",
        "gpt2",
        "ministral3",
        "lfm3",
        "glm4-moe-lite",
        "inkling2",
        "qwen4",
        "qwen4-exp",
    ] {
        let (model, (tokens, expected)) = (fixtures::model(name), reference(name));
        let mut cache = Cache::new(&model, CacheSize::new(9, 4, 3));
        let (mut lengths, mut logits) = ([0, 0], [Vec::new(), Vec::new()]);
        for counts in [[8, 1], [0, 2], [5, 8], [2, 0], [1, 3]] {
            let mut padded = [[0; SIZE]; 2];
            for row in 0..2 {
                padded[row][SIZE - counts[row]..].copy_from_slice(&tokens[lengths[row]..][..counts[row]]);
                lengths[row] += counts[row];
            }
            let page_table = ints(&[7, 2, 0, 5, 1, 8, 4, 3], &[2, 4]);
            let mut batch = Batch::new(ints(&lengths.map(|length| length as i32), &[2]), page_table);
            batch.counts = Some(ints(&counts.map(|count| count as i32), &[2]));
            batch.slots = Some(ints(&[2, 0], &[2]));
            let padded = Array::from_slice(padded.as_flattened(), &[2, SIZE]);
            let scores = model.decoder().logits(&model.decoder().forward_cached(&padded, &batch, &mut cache));
            for row in 0..2 {
                logits[row].extend(scores.slice(s![row, SIZE - counts[row]..]).to_vec::<f32>().unwrap());
            }
        }
        logits.iter().for_each(|row| assert_close(row, &expected[..row.len()]));
    }
}

/// Long enough for several chunks, for the cache to grow, and for a sliding window to reuse its pages.
#[test]
fn a_long_sequence_equals_one_pass_without_a_cache() {
    for name in ["mistral", "qwen3.5", "gemma4-small", "gpt-oss"] {
        let model = fixtures::model(name);
        let tokens: Vec<u32> = (0..1300u32).map(|index| (index * index / 7 + index) % 37).collect();
        let whole = without_cache(&model, &tokens).to_vec().unwrap();
        assert_close(&logits_in_passes(&model, &tokens, &[500, 1, 700]), &whole);
    }
}
