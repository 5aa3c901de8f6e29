//! No request keeps the others waiting. Time is counted in steps.

use ferrofuse_lm::{Engine, Model, Request, RequestId};

use crate::engine::{engine, prompt, request, run, run_one};
use crate::fixtures::{folder, in_f32};

fn long_engine(name: &str) -> Engine {
    let mut options = in_f32();
    options.context = Some(16_384);
    engine(&Model::load(folder(name), &options).unwrap(), Some(16 << 20))
}

/// The steps until a request's first token, with `each_step` run before every one.
fn steps_until(engine: &mut Engine, id: RequestId, mut each_step: impl FnMut(&mut Engine)) -> usize {
    let is_answered = |_: &usize| {
        each_step(engine);
        engine.step().unwrap().iter().any(|(answered, _)| *answered == id)
    };
    (1..100).find(is_answered).expect("an answer")
}

fn steps_for(engine: &mut Engine, request: Request) -> usize {
    let id = engine.add(request).unwrap();
    steps_until(engine, id, |_| {})
}

#[test]
fn a_short_request_passes_long_prompts() {
    for name in ["llama", "qwen3.5"] {
        let mut engine = long_engine(name);
        let turn = request(prompt(9, 1500), 1);
        run_one(&mut engine, &turn);
        // More choices than there are places, and another prompt behind them that has not started.
        for seed in [1; 20].into_iter().chain([2]) {
            engine.add(request(prompt(seed, 10_000), 1)).unwrap();
        }
        let next_turn = [&turn.prompt[..], &prompt(3, 30)].concat();
        let same_start = [prompt(2, 70), prompt(4, 9)].concat();
        for (short, most) in [(vec![5], 3), (vec![6], 3), (next_turn, 3), (same_start, 5)] {
            let (length, steps) = (short.len(), steps_for(&mut engine, request(short, 1)));
            assert!(steps <= most, "{name}: {length} tokens took {steps} steps");
        }
        assert_eq!(engine.stats().generated_tokens, 5);
    }
}

#[test]
fn a_long_prompt_is_not_starved_by_a_stream_of_short_ones() {
    let alone = steps_for(&mut long_engine("llama"), request(prompt(1, 4096), 1));
    let (mut engine, mut count) = (long_engine("llama"), 0);
    let id = engine.add(request(prompt(1, 4096), 1)).unwrap();
    let add_short = |engine: &mut Engine| {
        count += 1;
        let mut short = request(prompt(2, 2048), 1);
        short.cache_salt = count.to_string();
        engine.add(short).unwrap();
    };
    assert!(steps_until(&mut engine, id, add_short) <= 2 * alone);
}

#[test]
fn prompts_that_arrive_together_read_their_common_start_once() {
    let requests: Vec<Request> = (1..6).map(|seed| request([prompt(9, 1300), prompt(seed, 40)].concat(), 2)).collect();
    // A hybrid model learns from the second prompt where to keep its state.
    for (name, expected) in [("llama", [0, 1280, 1280, 1280, 1280]), ("qwen3.5", [0, 0, 1280, 1280, 1280])] {
        let replies = run(&mut long_engine(name), &requests);
        assert_eq!(replies.iter().map(|reply| reply[0].cached_tokens).collect::<Vec<_>>(), expected, "{name}");
    }
}
