//! A server's reply depends on its request and the weights that were loaded, and tells nothing of other clients.

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, Server, question};
use crate::run::{changed, ferrofuse};

#[test]
fn each_field_that_names_a_client_separates_the_cache() {
    let server = Server::start("chat");
    let is_cached = |fields: &Value| {
        let usage = &server.json(CHAT, &question(fields.clone()))["usage"];
        usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 0
    };
    let mut clients = vec![json!({}), json!({"user": ""}), json!({"user": "a", "cache_salt": "b"})];
    for field in ["user", "safety_identifier", "prompt_cache_key", "cache_salt"] {
        clients.extend(["a", "ab"].map(|name| json!({field: name})));
    }
    assert!(!clients.iter().any(is_cached));
    assert!(clients.iter().all(is_cached));
}

#[test]
fn several_choices_come_again_the_same_in_half_precision() {
    let server = Server::spawn(&mut ferrofuse("serve chat --dtype bf16 --port 0 --json"));
    let body = question(json!({"n": 12, "temperature": 1, "seed": 1, "logprobs": true}));
    let first = &server.json(CHAT, &body)["choices"];
    assert_ne!(first[0]["message"], first[1]["message"], "{first}");
    assert_eq!(&server.json(CHAT, &body)["choices"], first);
}

#[test]
fn a_stop_string_may_spell_a_special_token() {
    let server = Server::start("chat");
    // The token 3 is `!`, and the penalty lets `<turn>` win after three of it.
    let mut fields = json!({"logit_bias": {"3": 100, "2": 96}, "frequency_penalty": 2, "temperature": 0});
    fields["stop"] = json!("!<turn>");
    let chat = &server.json(CHAT, &question(fields.clone()))["choices"][0];
    fields["prompt"] = json!("a");
    let completion = &server.json(COMPLETIONS, &fields)["choices"][0];
    for (choice, text) in [(chat, &chat["message"]["content"]), (completion, &completion["text"])] {
        let is_cut = text.as_str().is_some_and(|text| text.len() < 5 && text.chars().all(|c| c == '!'));
        assert!(is_cut && choice["finish_reason"] == "stop", "{choice}");
    }
}

#[test]
fn weights_that_are_overwritten_or_cut_change_no_reply() {
    // Tensors of this size are mapped.
    let folder = changed("llama", json!({"vocab_size": 20_000}));
    let path = folder.path().join("model.safetensors");
    let mut tensors = ferrofuse::io::load_safetensors(&path).unwrap();
    for table in tensors.values_mut().filter(|tensor| tensor.dim(0) == 37) {
        *table = table.take(&(ferrofuse::Array::arange(20_000) % 37), 0).astype(ferrofuse::DType::F32);
    }
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(crate::run::fixture("chat").join(name), folder.path().join(name)).unwrap();
    }
    for kept_share in [1, 0] {
        ferrofuse::io::save_safetensors(&path, &tensors).unwrap();
        let server = Server::start(&folder.path().display().to_string());
        let ask = |user: &str| {
            let body = json!({"prompt": [5, 9, 3], "temperature": 0, "logprobs": 1, "ignore_eos": true, "user": user});
            server.json(COMPLETIONS, &body)["choices"][0]["logprobs"].take()
        };
        let before = ask("before");
        std::fs::write(&path, vec![0; kept_share * std::fs::metadata(&path).unwrap().len() as usize]).unwrap();
        assert!(before.is_object() && ask("after") == before, "{before}");
    }
}
