//! In each family, a reply is the same alone, in a batch, preempted, with lookup drafts and from a reused prefix.

use ferrofuse_lm::{Draft, Engine, EngineOptions, Model};

use crate::drafts::{assert_same, assert_some_right_and_some_wrong, repetitive};
use crate::engine::{engine, run, run_one, tokens};
use crate::fixtures::model;

/// An engine for three sequences, whose cache holds three pages of 64 tokens.
fn cramped(model: &Model, draft: Draft) -> Engine {
    let mut options = EngineOptions::default();
    (options.max_sequences, options.draft) = (Some(3), draft);
    let with = |kibibytes: u64| {
        options.cache_bytes = Some(kibibytes << 10);
        Engine::new(model, &options).ok().filter(|engine| engine.context() >= 192)
    };
    (8..1024).step_by(2).find_map(with).unwrap()
}

fn check(name: &str) {
    // Each needs a second page so soon that no other has ended, however many of its drafts are right.
    let (model, requests) = (model(name), [0, 1, 2].map(|seed| repetitive(seed, 58 + seed, 30)));
    let mut roomy = engine(&model, None);
    let alone = requests.each_ref().map(|request| run_one(&mut roomy, request));
    let mut next = requests[2].clone();
    next.prompt = [next.prompt.clone(), tokens(&alone[2]), vec![7, 8]].concat();
    (next.max_tokens, next.cache_salt) = (Some(5), "cold".to_owned());
    let cold = [run_one(&mut roomy, &next)];
    next.cache_salt.clear();

    for draft in [Draft::None, Draft::Lookup] {
        let (drafts, mut engine) = (matches!(draft, Draft::Lookup), cramped(&model, draft));
        assert_same(&run(&mut engine, &requests), &alone);
        assert!(engine.stats().preemptions > 0, "{:?}", engine.stats());
        assert_same(&[run_one(&mut engine, &requests[2])], &alone[2..]);
        let warm = [run_one(&mut engine, &next)];
        assert_eq!([cold[0][0].cached_tokens, warm[0][0].cached_tokens], [0, next.prompt.len() - 3]);
        assert_same(&warm, &cold);
        if drafts {
            // Some models hardly repeat themselves. This reply is held to one token, so its drafts are right.
            let mut constant = repetitive(4, 40, 30);
            constant.logit_bias.insert(3, 1000.0);
            assert_same(&[run_one(&mut engine, &constant)], &[run_one(&mut roomy, &constant)]);
            assert_some_right_and_some_wrong(&engine);
        }
    }
}

macro_rules! families {
    ($($test:ident: $name:literal,)*) => {$(
        #[test]
        fn $test() {
            check($name);
        }
    )*};
}

families! {
    qwen3_next: "qwen3-next",
    qwen4: "qwen4",
    qwen4_with_experts: "qwen4-moe",
    flash_next: "qwen4-exp",
    inkling2: "inkling2",
    inkling2_with_a_loop: "inkling2-loop",
    lfm2: "lfm2",
    lfm2_with_experts: "lfm2-moe",
    lfm3: "lfm3",
    glm4_moe_lite: "glm4-moe-lite",
    ministral3: "ministral3",
    phi3: "phi3",
    mixtral: "mixtral",
}
