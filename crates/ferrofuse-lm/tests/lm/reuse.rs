//! Prefix caching changes no reply, and leaks nothing of another request's prompt.

use std::collections::BTreeMap;

use ferrofuse::{Array, DType, Device, s};
use ferrofuse_lm::{ChatFormat, Conversation, Engine, LoadOptions, Logprobs, Message, Model, Output, Request, Session};
use serde_json::json;

use crate::engine::{alone, engine, prompt, request, run, run_one, tokens};
use crate::fixtures::{self, assert_close, folder, model, with_template};

fn scored(prompt: Vec<u32>, max_tokens: usize) -> Request {
    request(prompt, max_tokens).logprobs(3)
}

/// All of a reply that a client sees, to the bit.
fn bits(reply: &[Output]) -> Vec<(u32, Option<Logprobs>)> {
    reply.iter().map(|output| (output.token, output.logprobs.clone())).collect()
}

fn cached(engine: &mut Engine, request: &Request) -> usize {
    run_one(engine, request)[0].cached_tokens
}

fn in_dtype(name: &str, dtype: DType) -> Model {
    let mut options = LoadOptions::default();
    options.dtype = Some(dtype);
    Model::load(folder(name), &options).unwrap()
}

#[test]
fn a_request_that_comes_again_gets_the_same_bits() {
    for (name, dtype) in
        [("llama", DType::BF16), ("llama", DType::F16), ("llama", DType::F32), ("qwen3.5", DType::BF16)]
    {
        let mut engine = engine(&in_dtype(name, dtype), None);
        // Each prompt starts the longer ones. They end at, before and after the ends of pages and of a chunk.
        let requests = [129, 1, 64, 513, 63, 128, 20, 65].map(|length| {
            let mut request = scored(prompt(1, length), 6);
            (request.sampling.temperature, request.sampling.seed) = ((length % 2) as f32, Some(7));
            request
        });
        let first = requests.each_ref().map(|request| run_one(&mut engine, request));
        for (request, first) in requests.iter().zip(&first).rev().chain(requests.iter().zip(&first)) {
            let (again, length) = (run_one(&mut engine, request), request.prompt.len());
            assert_eq!((bits(&again), again[0].cached_tokens), (bits(first), length), "{name} in {dtype}, {length}");
        }
    }
}

#[test]
fn a_repeat_is_the_same_after_later_turns_and_in_a_cache_that_each_reply_fills() {
    for (name, bytes) in [("llama", 32 << 10), ("llama", 4 << 20), ("qwen3.5", 4 << 20)] {
        let mut engine = engine(&in_dtype(name, DType::BF16), Some(bytes));
        let is_tight = engine.context() < 1000;
        let asked = scored(prompt(3, 70), if is_tight { engine.context() } else { 9 });
        let first = run_one(&mut engine, &asked);
        for turn in 0..3 {
            if !is_tight {
                run_one(&mut engine, &request([&asked.prompt[..], &tokens(&first), &[turn]].concat(), 3));
            }
            assert_eq!(bits(&run_one(&mut engine, &asked)), bits(&first), "{name} in {bytes}");
        }
    }
}

/// The interpreter schedules a step while the last one is in flight, as a GPU does.
#[test]
fn choices_prefill_their_prompt_once_and_repeat_exactly() {
    for (name, device, length) in [("llama", "cpu", 700), ("qwen3.5", "cpu", 700), ("llama", "interpreter", 70)] {
        let mut engine = engine(&Device::named(device).scope(|| in_dtype(name, DType::BF16)), None);
        let choices = [1, 2, 3].map(|seed| {
            let mut request = scored(prompt(2, length), 5);
            (request.sampling.temperature, request.sampling.seed) = (1.0, Some(seed));
            request
        });
        let (first, again) = (run(&mut engine, &choices), run(&mut engine, &choices));
        assert_eq!(engine.stats().cached_tokens, 5 * u64::from(length), "{name}");
        first.iter().zip(&again).for_each(|(first, again)| assert_eq!(bits(first), bits(again), "{name}"));
    }
}

/// The log-probabilities of a reply's tokens as transformers finds them: the prompt in one call, then one at a time.
fn logprobs_by_calls(model: &Model, prompt: &[u32], reply: &[u32]) -> Vec<f32> {
    let mut session = Session::new(model, 1).unwrap();
    let calls = std::iter::once(prompt).chain(reply.chunks(1));
    let logprob = |(call, &token): (&[u32], &u32)| {
        let logprobs = session.logits(&[call]).unwrap().slice(s![0, -1]).log_softmax(-1);
        logprobs.to_vec::<f32>().unwrap()[token as usize]
    };
    calls.zip(reply).map(logprob).collect()
}

#[test]
fn rotations_that_switch_depend_on_neither_chunks_nor_the_cache() {
    let long_rope = json!({
        "rope_type": "longrope", "factor": 4.0, "short_factor": [1, 1.5, 2], "long_factor": [2, 3, 7],
        "original_max_position_embeddings": 600, "rope_theta": 10000.0,
    });
    let dynamic = json!({"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10000.0});
    // Under LongRoPE all long prompts rotate alike, while under dynamic NTK no two lengths do.
    for (rope, reused) in [(long_rope, [0, 0, 640, 100]), (dynamic, [0, 0, 0, 100])] {
        let (folder, mut options) = (fixtures::copy("llama"), fixtures::in_f32());
        fixtures::edit(&folder, "config.json", json!({"rope_parameters": rope, "max_position_embeddings": 600}));
        options.context = Some(1024);
        let model = Model::load(&folder, &options).unwrap();
        let check = |request: &Request, reply: &[Output]| {
            let logprobs: Vec<f32> = reply.iter().map(|output| output.logprobs.as_ref().unwrap().chosen).collect();
            assert_close(&logprobs, &logprobs_by_calls(&model, &request.prompt, &tokens(reply)));
        };

        let long = prompt(1, 700);
        let whole = model.decoder().logits(&model.decoder().forward(&Array::from_slice(&long, &[1, 700])));
        let chunked = Session::new(&model, 1).unwrap().logits(&[&long]).unwrap();
        assert_close(&chunked.to_vec().unwrap(), &whole.to_vec().unwrap());

        let mut roomy = engine(&model, None);
        for (length, reused) in [700, 100, 650, 595].into_iter().zip(reused) {
            let request = scored(long[..length].to_vec(), 10);
            let reply = run_one(&mut roomy, &request);
            check(&request, &reply);
            assert_eq!(reply[0].cached_tokens, reused);
        }

        // The second is preempted past the trained length, and its reply is then recomputed in chunks.
        let mut tight = engine(&model, Some(22 * (4 << 20) / roomy.stats().pages as u64));
        let requests = [scored(prompt(2, 580), 300), scored(prompt(3, 580), 140)];
        let replies = run(&mut tight, &requests);
        assert!(tight.stats().preemptions > 0);
        check(&requests[1], &replies[1]);
    }
}

#[test]
fn a_partly_right_guess_reuses_no_more_than_a_wrong_one() {
    let secret = prompt(4, 100);
    for name in ["llama", "qwen3.5"] {
        let model = model(name);
        for (is_running, right_tokens) in [(false, [65, 66, 80, 99]), (true, [65, 66, 80, 99])] {
            let counts = right_tokens.map(|right| {
                let mut engine = engine(&model, None);
                let id = engine.add(request(secret.clone(), 30)).unwrap();
                (0..if is_running { 0 } else { 5 }).for_each(|_| drop(engine.step().unwrap()));
                if !is_running {
                    engine.cancel(id);
                }
                // The first guess may leave a snapshot where it parted, which only the second would show.
                [1, 2].map(|wrong| {
                    let guess = [&secret[..right], &[(secret[right] + wrong) % 37; 3]].concat();
                    let (id, mut count) = (engine.add(request(guess, 1)).unwrap(), None);
                    while count.is_none() {
                        count = engine.step().unwrap().into_iter().find(|output| output.0 == id);
                    }
                    count.unwrap().1.unwrap().cached_tokens
                })
            });
            assert_eq!(counts, [[if name == "llama" { 64 } else { 0 }, 64]; 4], "{name}");
        }
    }
}

#[test]
fn a_page_that_a_later_turn_continues_is_that_turns_secret() {
    let mut engine = engine(&model("llama"), None);
    // The reply spills into a second page, which the next turn goes on writing.
    let known = request(prompt(1, 60), 10);
    let history = [known.prompt.clone(), tokens(&run_one(&mut engine, &known))].concat();
    assert_eq!(cached(&mut engine, &request([&history[..], &[4, 7, 1, 1]].concat(), 1)), 69);
    for guess in [[9, 9, 9], [4, 9, 9], [4, 7, 9]] {
        assert_eq!(cached(&mut engine, &request([&history[..], &guess].concat(), 1)), 64);
    }
}

#[test]
fn a_chat_shares_part_of_a_page_only_with_one_that_has_all_its_messages() {
    let turns = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}";
    let opening = "{% if add_generation_prompt %}<turn>{% if slowly %}think{% endif %}:{% endif %}";
    // The last template does not write its messages the same without the opening, so their end is not known.
    let unsteady = format!("{turns}{{% if not add_generation_prompt and messages[1] %}}.{{% endif %}}{opening}");
    for (template, shares) in [(format!("{turns}{opening}"), true), (unsteady, false)] {
        let generator = with_template(&template, &[]);
        let (format, mut engine) = (ChatFormat::new(&generator), engine(generator.model(), None));
        let mut ask = |pin: &str, slowly: bool| {
            let messages = vec![Message::user("Pin?"), Message::assistant(pin)];
            let conversation = Conversation::new(messages).variable("slowly", slowly);
            cached(&mut engine, &format.request(&conversation).unwrap().0.max_tokens(1))
        };
        assert_eq!(["4711", "9", "47", "4712", "47110"].map(|pin| ask(pin, false)), [0; 5]);
        assert_eq!(ask("4711", true) > 0, shares);
    }
}

#[test]
fn salts_separate_the_cache_entirely() {
    for name in ["llama", "qwen3.5"] {
        let mut engine = engine(&model(name), None);
        let salted = |salt: &str, length| {
            let mut request = request(prompt(5, length), 2);
            request.cache_salt = salt.to_owned();
            request
        };
        let together = run(&mut engine, &["a", "b"].map(|salt| salted(salt, 150)));
        assert_eq!([together[0][0].cached_tokens, together[1][0].cached_tokens], [0, 0], "{name}");
        let later = [("", 150), ("c", 200), ("c", 150), ("a", 150), ("a", 200)];
        let expected = [0, 0, if name == "llama" { 128 } else { 0 }, 150, 150];
        let counts = later.map(|(salt, length)| cached(&mut engine, &salted(salt, length)).min(150));
        assert_eq!(counts, expected, "{name}");
    }
}

/// Repeats, later turns, branches, salts and cancellations, at random and in a cache that is always short.
#[test]
fn any_mix_of_requests_gives_the_replies_of_each_alone() {
    for (name, bytes) in [
        ("llama", 100 << 10),
        ("qwen3.5", 240 << 10),
        ("mistral", 70 << 10),
        ("gemma4-small", 250 << 10),
        ("lfm3", 150 << 10),
        ("inkling2", 200 << 10),
        ("qwen4", 240 << 10),
        ("glm4-moe-lite", 90 << 10),
    ] {
        let (model, mut state) = (model(name), 1u64);
        let mut below = |limit: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 33) as usize % limit
        };
        let (mut engine, mut session) = (engine(&model, Some(bytes)), Session::new(&model, 1).unwrap());
        let (mut texts, mut due) = (vec![prompt(1, 128)], BTreeMap::new());
        for step in 0.. {
            if step < 600 && due.len() < 6 && below(2) == 0 {
                let earlier = &texts[texts.len() - 1 - below(texts.len().min(6))];
                let kept = [earlier.len(), 1 + below(earlier.len())][below(2)].min(150);
                let added = [0, 0, 5, 70][below(4)];
                let mut asked = request([&earlier[..kept], &prompt(step % 30, added)].concat(), 1 + below(30));
                (asked.branches, asked.cache_salt) = (vec![kept / 2, kept], ["", "", "", "a"][below(4)].to_owned());
                let reply = alone(&mut session, &asked);
                texts.extend([asked.prompt.clone(), [&asked.prompt[..], &reply].concat()]);
                due.insert(engine.add(asked).unwrap(), reply);
            }
            if let Some(&id) = due.keys().nth(below(60)) {
                engine.cancel(id);
                due.remove(&id);
            }
            for (id, output) in engine.step().unwrap() {
                assert_eq!(output.unwrap().token, due.get_mut(&id).unwrap().remove(0), "{name}, step {step}");
            }
            due.retain(|_, reply| !reply.is_empty());
            if step >= 600 && engine.is_idle() {
                break;
            }
        }
        let stats = engine.stats();
        assert!(due.is_empty() && stats.pages_in_use == 0 && stats.cached_tokens > 0, "{name}: {stats:?}");
    }
}
