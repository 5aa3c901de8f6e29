//! The KV cache in 8 bits.

use ferrofuse::{Array, Arrays, DType};
use ferrofuse_lm::{Cache, CacheSize, CacheType, LoadOptions, Model, Session};
use serde_json::json;

use crate::engine::{alone, engine, prompt, request, run, tokens};
use crate::fixtures::{copy, edit, folder, in_f32, logits_of, reference, relative_error};

fn q8() -> LoadOptions {
    let mut options = in_f32();
    options.cache_type = CacheType::Q8;
    options
}

/// With windows, shared caches, sinks, keys as values and a score body.
#[test]
fn logits_stay_near_those_of_transformers() {
    for name in ["llama", "gemma4-small", "gpt-oss", "glm4-moe-lite", "inkling2"] {
        let (tokens, expected) = reference(name);
        let error = relative_error(&logits_of(folder(name), &q8(), &tokens), &expected);
        assert!((1e-4..5e-2).contains(&error), "{name}: {error}");
    }
}

#[test]
fn attention_over_chosen_blocks_keeps_the_models_type() {
    let (tokens, expected) = reference("qwen4");
    assert!(relative_error(&logits_of(folder("qwen4"), &q8(), &tokens), &expected) < 1e-4);
}

#[test]
fn a_token_takes_a_byte_for_each_channel_and_four_for_each_head() {
    let copied = copy("llama");
    edit(&copied, "config.json", json!({"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}));
    let mut options = q8();
    (options.random_weights, options.dtype, options.context) = (true, Some(DType::BF16), Some(4096));
    let cache = Cache::new(&Model::load(copied.path(), &options).unwrap(), CacheSize::new(1, 1, 1));
    let (layers, keys_and_values, heads) = (2, 2, 2);
    assert_eq!(
        cache.arrays().into_iter().map(Array::nbytes).sum::<usize>(),
        layers * keys_and_values * heads * (64 + 4)
    );

    let planned = |options: &LoadOptions| Model::plan(copied.path(), options).unwrap().cache_bytes as f64;
    let quantized = planned(&options);
    options.cache_type = CacheType::Auto;
    assert!(quantized <= 0.55 * planned(&options));
}

/// The scales follow their pages when those are added, shared and copied.
#[test]
fn replies_are_the_same_in_a_batch_and_from_a_reused_prefix() {
    let model = Model::load(folder("qwen2"), &q8()).unwrap();
    let (mut engine, mut session) = (engine(&model, None), Session::new(&model, 1).unwrap());
    let mut requests = [(1, 70), (2, 150), (3, 9)].map(|(seed, length)| request(prompt(seed, length), 5));
    for _ in 0..2 {
        for (request, reply) in requests.iter().zip(run(&mut engine, &requests)) {
            assert_eq!(tokens(&reply), alone(&mut session, request));
        }
        requests.iter_mut().for_each(|request| request.prompt.extend([7, 8, 9]));
    }
    assert!(engine.stats().cached_tokens > 200);
}
