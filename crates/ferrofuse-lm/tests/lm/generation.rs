//! Replies equal transformers', and end where they should.

use ferrofuse_lm::{ChatOptions, FinishReason, GenerateOptions, Generator, Message, Sampling, Session};
use serde_json::json;

use crate::fixtures::{self, assert_fails, copy, edit, expected, folder, generator, in_f32};

fn reply(generator: &mut Generator, change: impl FnOnce(&mut GenerateOptions)) -> (String, Vec<u32>, FinishReason) {
    let mut options = generator.default_options();
    options.max_tokens = Some(expected::<Vec<u32>>("reply").len());
    change(&mut options);
    let mut reply = generator.generate(&expected::<Vec<u32>>("prompt"), &options).unwrap();
    let text = reply.by_ref().map(Result::unwrap).collect();
    (text, reply.tokens().to_vec(), reply.finish_reason().unwrap())
}

fn run(session: &mut Session, prompts: &[&[u32]], sampling: &[Sampling]) -> Vec<Vec<u32>> {
    session.start(prompts, sampling, 12).unwrap();
    let steps: Vec<_> = std::iter::from_fn(|| session.next_tokens().unwrap()).collect();
    (0..prompts.len()).map(|row| steps.iter().map(|step| step[row]).collect()).collect()
}

#[test]
fn a_greedy_reply_equals_transformers() {
    let mut generator = generator(folder("chat"));
    let question = Message::user(expected::<String>("question"));
    assert_eq!(generator.chat_prompt(&[question], &ChatOptions::default()).unwrap(), expected::<Vec<u32>>("prompt"));
    for _ in 0..2 {
        assert_eq!(reply(&mut generator, |_| ()), (expected("text"), expected("reply"), FinishReason::Length));
    }
}

#[test]
fn the_generation_config_gives_the_defaults() {
    let folder = copy("chat");
    edit(&folder, "generation_config.json", json!({"repetition_penalty": 1.8, "temperature": 0.6}));
    assert_eq!(reply(&mut generator(&folder), |_| ()).1, expected::<Vec<u32>>("penalised_reply"));

    edit(&folder, "generation_config.json", json!({"do_sample": true, "top_k": 20, "top_p": 0.9}));
    let Sampling { temperature, top_k, top_p, .. } = generator(&folder).default_options().sampling;
    assert_eq!((temperature, top_k, top_p), (0.6, 20, 0.9));
}

#[test]
fn a_penalty_with_a_window_of_one_only_keeps_a_token_from_following_itself() {
    let (folder, usual) = (copy("chat"), expected::<Vec<u32>>("reply"));
    edit(&folder, "generation_config.json", json!({"repetition_penalty": 1.8, "repetition_context_size": 1}));
    let tokens = reply(&mut generator(&folder), |_| ()).1;
    let unrepeated = 1 + usual.windows(2).take_while(|pair| pair[0] != pair[1]).count();
    assert_ne!(usual[..unrepeated], expected::<Vec<u32>>("penalised_reply")[..unrepeated]);
    assert_eq!(tokens[..unrepeated], usual[..unrepeated]);
}

#[test]
fn a_reply_leaves_transformers_at_the_first_suppressed_token() {
    let (folder, usual) = (copy("chat"), expected::<Vec<u32>>("reply"));
    let first = usual.iter().position(|&token| token == usual[5]).unwrap();
    edit(&folder, "generation_config.json", json!({"suppress_tokens": [usual[5], 100_000]}));
    let tokens = reply(&mut generator(&folder), |_| ()).1;
    assert!(tokens.starts_with(&usual[..first]) && !tokens.contains(&usual[5]), "{tokens:?}");
}

#[test]
fn a_special_token_is_spelled_out_only_if_asked() {
    let mut generator = generator(folder("chat"));
    for (shown, text) in [(vec![], ""), (vec![2], "<turn>")] {
        let only_turn = |options: &mut GenerateOptions| {
            options.sampling.suppressed_tokens = (0..275).filter(|&token| token != 2).collect();
            (options.max_tokens, options.shown_tokens) = (Some(1), shown);
        };
        assert_eq!(reply(&mut generator, only_turn).0, text);
    }
}

#[test]
fn a_fault_of_the_generation_config_names_that_file() {
    for (fields, problem) in [
        (json!({"top_k": "many"}), "`top_k` has an invalid type"),
        (json!({"eos_token_id": ["</s>"]}), "`eos_token_id`"),
        (json!({"repetition_penalty": 0}), "the repetition penalty is 0"),
    ] {
        let folder = copy("chat");
        edit(&folder, "generation_config.json", fields);
        assert_fails(Generator::load(&folder, &in_f32()), &format!("generation_config.json: {problem}"));
    }
}

#[test]
fn a_session_goes_on_after_logits_that_were_not_finite() {
    let (greedy, mut session) = ([Sampling::default()], Session::new(&fixtures::spoilt_by(36, "qwen3"), 1).unwrap());
    session.start(&[&[36; 40]], &greedy, 4).unwrap();
    assert_fails(session.next_tokens(), "--dtype bf16 or f32");
    let (tokens, logits) = fixtures::reference("qwen3");
    session.reset();
    fixtures::assert_close(&session.logits(&[&tokens[..2]]).unwrap().to_vec().unwrap(), &logits[..2 * 37]);
}

#[test]
fn an_end_token_from_any_file_stops_the_reply() {
    let tokens: Vec<u32> = expected("reply");
    let end = tokens[3];
    let through_end = &tokens[..=tokens.iter().position(|&token| token == end).unwrap()];
    let vocabulary = fixtures::read_json(&folder("chat/tokenizer.json"))["model"]["vocab"].clone();
    let (spelling, _) = vocabulary.as_object().unwrap().iter().find(|(_, id)| **id == end).unwrap();
    let edits = [
        ("config.json", json!({"eos_token_id": end})),
        ("generation_config.json", json!({"eos_token_id": [2, end]})),
        ("tokenizer_config.json", json!({"eos_token": {"content": spelling}})),
    ];
    for (file, fields) in edits {
        let folder = copy("chat");
        edit(&folder, file, fields);
        let (_, tokens, reason) = reply(&mut generator(&folder), |_| ());
        assert_eq!((&tokens[..], reason), (through_end, FinishReason::Stop), "{file}");
    }
}

#[test]
fn a_stop_string_ends_the_reply() {
    let whole: String = expected("text");
    let stop: String = whole.chars().skip(5).take(3).collect();
    let (text, _, reason) = reply(&mut generator(folder("chat")), |options| options.stop = vec![stop.clone()]);
    assert_eq!((&text[..], reason), (&whole[..whole.find(&stop).unwrap()], FinishReason::Stop));
}

#[test]
fn the_context_limits_the_prompt_and_the_reply() {
    let mut options = in_f32();
    let context = expected::<Vec<u32>>("prompt").len() + 5;
    options.context = Some(context);
    let mut generator = Generator::load(folder("chat"), &options).unwrap();
    let (_, tokens, reason) = reply(&mut generator, |_| ());
    assert_eq!((&tokens[..], reason), (&expected::<Vec<u32>>("reply")[..5], FinishReason::Length));

    let options = generator.default_options();
    assert_fails(generator.generate(&vec![5; context + 1], &options), &format!("the context of {context}"));
    assert_fails(generator.generate(&[], &options), "the prompt is empty");
    assert_fails(generator.generate(&[9999], &options), "9999 is outside the vocabulary");
}

#[test]
fn a_batch_gives_each_sequence_what_it_gets_alone() {
    let mut varied = Sampling::default();
    (varied.temperature, varied.top_k, varied.top_p, varied.seed) = (1.5, 9, 0.9, Some(7));
    let sampling = [Sampling::default(), varied];
    for name in ["llama", "qwen3.5"] {
        let (model, (tokens, _)) = (fixtures::model(name), fixtures::reference(name));
        let prompts = [&tokens[..], &tokens[20..23]];
        let mut single = Session::new(&model, 1).unwrap();
        let alone = [0, 1].map(|row| run(&mut single, &prompts[row..=row], &sampling[row..=row]).remove(0));
        assert_eq!(run(&mut Session::new(&model, 2).unwrap(), &prompts, &sampling), alone);
    }
}

#[test]
fn a_batch_out_of_range_is_an_error() {
    for batch in [0, 1 << 20, usize::MAX] {
        fixtures::assert_fails(Session::new(&fixtures::model("llama"), batch), "must be from 1 to 65536");
    }
}

#[test]
fn decoding_goes_on_unchanged_when_the_cache_grows() {
    let (model, prompt) = (fixtures::model("llama"), (0..506).map(|index| index * index % 37).collect::<Vec<u32>>());
    let mut roomy = Session::new(&model, 1).unwrap();
    roomy.reserve(1024).unwrap();
    let greedy = [Sampling::default()];
    assert_eq!(run(&mut Session::new(&model, 1).unwrap(), &[&prompt], &greedy), run(&mut roomy, &[&prompt], &greedy));
}
