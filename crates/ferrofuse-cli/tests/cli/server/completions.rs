//! What only OpenAI's completions do.

use serde_json::{Value, json};

use super::scripted::saying;
use super::{COMPLETIONS, Server, events, with};
use crate::run::{changed, fixture};

#[test]
fn a_suffix_is_filled_up_to_by_a_model_with_the_tokens_for_that() {
    let (server, _model) = saying(&["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "a + b"]);
    let body = json!({"prompt": "x = ", "suffix": ";"});
    let reply = server.json(COMPLETIONS, &body);
    assert_eq!(reply["choices"][0]["text"], "a + b", "{reply}");
    let spelled = server.json(COMPLETIONS, &json!({"prompt": "<|fim_prefix|>x = <|fim_suffix|>;<|fim_middle|>"}));
    assert_eq!(spelled["usage"]["prompt_tokens_details"]["cached_tokens"], reply["usage"]["prompt_tokens"]);

    server.assert_refuses(COMPLETIONS, &json!({"prompt": [5], "suffix": ";"}), "`suffix` needs a prompt that is text");
    Server::start("chat").assert_refuses(COMPLETIONS, &body, "`suffix` is not supported");
}

#[test]
fn an_echoed_prompt_has_the_scores_of_transformers() {
    let expected = ferrofuse::io::load_safetensors(fixture("llama/expected.safetensors")).unwrap();
    let (tokens, logits): (Vec<u32>, Vec<f32>) =
        (expected["tokens"].to_vec().unwrap(), expected["logits"].to_vec().unwrap());
    let folder = changed("llama", json!({}));
    std::fs::copy(fixture("chat/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    let server = Server::start(&folder.path().display().to_string());
    // The second time, the cache holds the prompt.
    for max_tokens in [0, 1] {
        let body = json!({"prompt": [tokens[..3], tokens], "echo": true, "logprobs": 1, "max_tokens": max_tokens});
        let reply = server.json(COMPLETIONS, &body);
        assert_eq!(reply["usage"]["completion_tokens"], 2 * max_tokens, "{reply}");
        let scores = reply["choices"][1]["logprobs"]["token_logprobs"].as_array().unwrap();
        assert_eq!((scores.len(), &scores[0]), (tokens.len() + max_tokens, &Value::Null));
        for ((row, &token), score) in logits.chunks(37).zip(&tokens[1..]).zip(&scores[1..]) {
            let logprob = row[token as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            assert!((score.as_f64().unwrap() - f64::from(logprob)).abs() < 1e-4, "{score} for {logprob}");
        }
    }
}

#[test]
fn an_echo_places_every_token_in_the_text_and_scores_the_end_token() {
    let (server, _model) = saying(&[" too"]);
    let body = json!({"prompt": "é<turn>a", "echo": true, "logprobs": 0});
    let choice = server.json(COMPLETIONS, &body)["choices"][0].take();
    assert_eq!(choice["text"], "é<turn>a too");
    let tokens = json!(["<s>", r"bytes:\xc3", r"bytes:\xa9", "<turn>", "a", " too", "</s>"]);
    assert_eq!(choice["logprobs"]["tokens"], tokens);
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 0, 0, 1, 7, 8, 12]));

    let chunks = events(server.post(COMPLETIONS, &with(&body, json!({"stream": true, "logprobs": null}))));
    assert_eq!(
        choice["text"],
        chunks.iter().filter_map(|chunk| chunk["choices"][0]["text"].as_str()).collect::<String>()
    );
    let many = json!({"prompt": vec![5; 4000], "echo": true, "n": 128});
    server.assert_refuses(COMPLETIONS, &many, "`echo` would give back more than");
}

#[test]
fn a_reply_has_no_tokens_or_at_least_some_on_request() {
    let (server, _model) = saying(&["Fine."]);
    let reply = server.json(COMPLETIONS, &json!({"prompt": vec![5; 4096], "max_tokens": 0}));
    assert_eq!([&reply["choices"][0]["text"], &reply["choices"][0]["finish_reason"]], ["", "length"], "{reply}");
    let reply = server.json(COMPLETIONS, &json!({"prompt": "a", "min_tokens": 4}));
    assert!(reply["usage"]["completion_tokens"].as_u64() > Some(4), "{reply}");
}
