//! Trained models against transformers and sentence-transformers.
//! `scripts/make_fixtures.py --smollm2` and `scripts/make_trained_fixtures.py` record theirs.

use crate::run::{ferrofuse, json, read_json, text};

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct (270 MB)"]
fn smollm2s_greedy_replies_equal_transformers() {
    for case in read_json("smollm2.json").as_array().unwrap() {
        let mut command =
            ferrofuse("generate HuggingFaceTB/SmolLM2-135M-Instruct --dtype f32 --max-tokens 40 --prompt");
        let reply = json(command.arg(case["question"].as_str().unwrap()).env_remove("HF_HUB_OFFLINE"));
        assert_eq!((&reply["prompt_tokens"], &reply["tokens"]), (&case["prompt_tokens"], &case["reply"]), "{reply}");
    }
}

#[test]
#[ignore = "downloads GPT-2 (550 MB)"]
fn gpt2s_greedy_tokens_equal_transformers() {
    for case in read_json("trained/gpt2.json").as_array().unwrap() {
        let mut command = ferrofuse("generate openai-community/gpt2 --dtype f32 --max-tokens 40 --raw --prompt");
        let reply = json(command.arg(case["prompt"].as_str().unwrap()).env_remove("HF_HUB_OFFLINE"));
        assert_eq!(reply["tokens"], case["reply"], "{reply}");
    }
}

#[test]
#[ignore = "downloads all-MiniLM-L6-v2 (90 MB)"]
fn minilms_vectors_equal_sentence_transformers_batched_and_alone() {
    let cases: Vec<(String, Vec<f32>)> = serde_json::from_value(read_json("trained/minilm.json")).unwrap();
    for batch in [&cases[..]].into_iter().chain(cases.chunks(1)) {
        let mut command = ferrofuse("embed sentence-transformers/all-MiniLM-L6-v2");
        let lines = text(command.args(batch.iter().map(|(text, _)| text)).env_remove("HF_HUB_OFFLINE"));
        assert_eq!(lines.lines().count(), batch.len());
        for (line, (text, expected)) in lines.lines().zip(batch) {
            let vector: Vec<f32> = serde_json::from_str(line).unwrap();
            let distance = vector.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
            assert!(vector.len() == expected.len() && distance < 1e-4, "{text} is off by {distance:e}");
        }
    }
}
