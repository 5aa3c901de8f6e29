//! Embeddings against those of sentence-transformers, alone and in batches.

use std::fs;

use ferrofuse::io;
use ferrofuse_lm::{Embedder, Request, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::engine::{engine, run, run_one};
use crate::fixtures::{self, assert_close, assert_fails, folder, in_f32, read_json};

/// The chat model with the files of one of the recorded cases.
fn with_files(case: &Value) -> TempDir {
    let folder = fixtures::copy("chat");
    fs::create_dir(folder.path().join("1_Pooling")).unwrap();
    for (name, content) in case["files"].as_object().unwrap() {
        fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    folder
}

fn first_case() -> TempDir {
    with_files(&read_json(&folder("embeddings.json"))["cases"][0])
}

#[test]
fn every_pooling_of_a_decoder_equals_sentence_transformers() {
    let recorded = read_json(&folder("embeddings.json"));
    for case in recorded["cases"].as_array().unwrap() {
        let embedder = Embedder::load(with_files(case), &in_f32()).unwrap();
        let request = |text: &Value| {
            let (tokens, _) = embedder.truncated_tokens(text.as_str().unwrap(), usize::MAX).unwrap();
            embedder.request(tokens, None).unwrap()
        };
        let requests: Vec<Request> = recorded["texts"].as_array().unwrap().iter().map(request).collect();
        let expected: Vec<Vec<f32>> = serde_json::from_value(case["vectors"].clone()).unwrap();
        let mut engine = engine(embedder.model(), None);
        for ((request, together), expected) in requests.iter().zip(run(&mut engine, &requests)).zip(expected) {
            assert_close(&together[0].embedding, &expected);
            // Now the cache holds the text.
            assert_close(&run_one(&mut engine, request)[0].embedding, &expected);
        }
    }
}

#[test]
fn an_encoder_gives_the_mean_of_transformers_states_in_any_batch_and_no_reply() {
    let expected = io::load_safetensors(folder("bert/expected.safetensors")).unwrap();
    let (tokens, model) = (expected["tokens"].to_vec::<u32>().unwrap(), fixtures::model("bert"));
    let tokenizer = Tokenizer::load(folder("chat")).unwrap();
    let embedder = Embedder::for_model(&model, &tokenizer, folder("bert")).unwrap().unwrap();
    let mut engine = engine(&model, None);
    // More texts than places, and more tokens than a step takes. The longest fills the table of positions.
    let text = |length: usize| tokens.iter().copied().cycle().take(length).collect::<Vec<_>>();
    let lengths = [70, 1, 75, 66, 2, 9, 11].into_iter().cycle().take(40);
    let requests: Vec<Request> = lengths.map(|length| embedder.request(text(length), None).unwrap()).collect();
    let together = run(&mut engine, &requests);
    assert_close(&together[0][0].embedding, &expected["states"].mean(0).to_vec().unwrap());
    for (request, together) in requests.iter().zip(together) {
        assert_close(&together[0].embedding, &run_one(&mut engine, request)[0].embedding);
    }
    assert_fails(engine.add(Request::new(vec![1])), "cannot generate");
}

#[test]
fn fewer_dimensions_are_normalised_again_and_a_named_prompt_replaces_the_default() {
    let embedder = Embedder::load(first_case(), &in_f32()).unwrap();
    let (mut engine, tokens) = (engine(embedder.model(), None), embedder.tokens("blue").unwrap());
    let mut vector = |size| run_one(&mut engine, &embedder.request(tokens.clone(), size).unwrap()).remove(0).embedding;
    let whole = vector(None);
    let length = whole[..7].iter().map(|x| x * x).sum::<f32>().sqrt();
    assert_close(&vector(Some(7)), &whole[..7].iter().map(|x| x / length).collect::<Vec<_>>());
    assert_eq!(embedder.with_prompt("document").unwrap().tokens("Find: blue").unwrap(), tokens);
}

#[test]
fn what_cannot_be_followed_is_refused_by_name() {
    let embedder = Embedder::load(first_case(), &in_f32()).unwrap();
    assert_fails(embedder.tokens(&"one two ".repeat(400)), "the context of 1024");
    assert_fails(embedder.request(vec![1], Some(21)), "from 1 to 20");
    assert_fails(embedder.request(Vec::new(), None), "empty");
    assert!(Embedder::for_model(embedder.model(), embedder.tokenizer(), folder("chat")).unwrap().is_none());
    assert_fails(embedder.with_prompt("passage"), "it has document, query");

    let modules = |classes: [&str; 3], path| json!(classes.map(|class| json!({"path": path, "type": class})));
    for (file, content, mention) in [
        ("1_Pooling/config.json", json!({"pooling_mode": "weightedmean"}), "`weightedmean`"),
        ("1_Pooling/config.json", json!({"pooling_mode": ["cls", "max"]}), "`cls` with `max`"),
        ("modules.json", modules(["a.Transformer", "a.Pooling", "a.Dense"], ""), "Dense"),
        ("modules.json", modules(["Transformer", "Pooling", "Normalize"], ".."), "inside"),
        ("sentence_bert_config.json", json!({"max_seq_length": "long"}), "sentence_bert_config.json"),
    ] {
        let folder = first_case();
        fs::write(folder.path().join(file), content.to_string()).unwrap();
        assert_fails(Embedder::load(folder, &in_f32()), mention);
    }
}
