//! Layers with a sliding window keep only that, also beside full layers, and still reuse prefixes.

use ferrofuse_lm::{Engine, Model, Output, Request};
use serde_json::json;

use crate::engine::{engine, prompt, request, run, run_one, tokens};
use crate::fixtures::{self, assert_close, in_f32};
use crate::scores::scores_without_cache;

/// The bytes of a page in one layer of the tiny models: keys and values of 2 heads of 6, in `f32`.
const PAGE_BYTES: u64 = 64 * 2 * 2 * 6 * 4;

/// Mistral has a window in every layer, and Qwen2 in all but its first.
fn windowed(name: &str, window: usize) -> Model {
    let (folder, mut options) = (fixtures::copy(name), in_f32());
    fixtures::edit(&folder, "config.json", json!({"sliding_window": window}));
    options.context = Some(4096);
    Model::load(folder, &options).unwrap()
}

fn scored(prompt: Vec<u32>, max_tokens: usize) -> Request {
    let mut request = request(prompt, max_tokens);
    request.logprobs = Some(0);
    request
}

fn check(model: &Model, request: &Request, reply: &[Output]) {
    let expected = scores_without_cache(model, &[&request.prompt[..], &tokens(reply)].concat());
    let found: Vec<f32> = reply.iter().map(|output| output.logprobs.as_ref().unwrap().chosen).collect();
    assert_close(&found, &expected[request.prompt.len() - 1..]);
}

fn cached(model: &Model, engine: &mut Engine, request: &Request) -> usize {
    let reply = run_one(engine, request);
    check(model, request, &reply);
    reply[0].cached_tokens
}

#[test]
fn sequences_run_together_in_far_less_than_their_tokens_would_take() {
    for (name, window, pages) in [("mistral", 100, 30), ("qwen2", 100, 80), ("qwen2", 1, 70), ("mistral", 65, 8)] {
        let model = windowed(name, window);
        // Four sequences of 12 pages would take 96 in two layers.
        let mut engine = engine(&model, Some(pages * PAGE_BYTES));
        let requests = [1, 2, 3, 4].map(|seed| scored(prompt(seed, 600 + 7 * seed), 130));
        requests.iter().zip(run(&mut engine, &requests)).for_each(|(request, reply)| check(&model, request, &reply));
        assert!(pages < 30 || engine.stats().preemptions == 0, "{name}, {window}: {:?}", engine.stats());
    }
}

#[test]
fn a_prompt_resumes_where_a_window_was_kept_and_else_before() {
    for name in ["mistral", "qwen2"] {
        let model = windowed(name, 100);
        let mut engine = engine(&model, Some(if name == "mistral" { 36 } else { 82 } * PAGE_BYTES));
        let mut first = scored(prompt(1, 1500), 300);
        first.branches = vec![700];
        let history = [first.prompt.clone(), tokens(&run_one(&mut engine, &first))].concat();
        let parting = |at: usize| scored([&history[..at], &[(history[at] + 1) % 37; 9]].concat(), 3);
        let later = [scored([&history[..], &[1]].concat(), 3), parting(1500), parting(700), parting(400), parting(400)];
        let reused = later.map(|request| cached(&model, &mut engine, &request));
        assert_eq!(reused, [1799, 1500, 700, 0, 409], "{name}");
    }
}

#[test]
fn the_plan_holds_the_windows_and_the_full_layers_and_little_more() {
    // Five layers with a window to each full one, as in Gemma.
    let (folder, mut options) = (fixtures::copy("qwen2"), in_f32());
    let layers = [["sliding_attention"; 25].as_slice(), &["full_attention"; 5]].concat();
    let sizes = json!({"sliding_window": 1024, "num_hidden_layers": 30, "layer_types": layers});
    fixtures::edit(&folder, "config.json", sizes);
    (options.context, options.random_weights) = (Some(32_768), true);
    let needed = (25 * 1024 + 5 * 32_768) / 64 * PAGE_BYTES;
    let ratio = Model::plan(folder, &options).unwrap().cache_bytes as f64 / needed as f64;
    assert!((1.0..1.2).contains(&ratio), "{ratio}");
}
