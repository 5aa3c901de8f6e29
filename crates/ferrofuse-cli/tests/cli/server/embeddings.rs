//! `/v1/embeddings`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, EMBEDDINGS, Server, question};
use crate::embed::{assert_close, case};
use crate::run::{changed, fixture};

fn floats(reply: &Value) -> Vec<f32> {
    let vectors = reply["data"].as_array().unwrap_or_else(|| panic!("{reply}")).iter().enumerate();
    let vector = |(index, entry): (usize, &Value)| {
        assert_eq!(entry["index"], index);
        serde_json::from_value::<Vec<f32>>(entry["embedding"].clone()).unwrap()
    };
    vectors.flat_map(vector).collect()
}

#[test]
fn vectors_are_those_of_sentence_transformers_in_either_encoding() {
    let (folder, texts, expected) = case(0);
    // A request may have more inputs than the queue has places.
    let server = Server::start(&format!("{} --max-sequences 2 --max-queue 0", folder.path().display()));
    assert_close(&floats(&server.json(EMBEDDINGS, &json!({"input": texts}))), &expected);

    let reply = server.json(EMBEDDINGS, &json!({"input": texts[0], "dimensions": 7, "encoding_format": "base64"}));
    let bytes = BASE64_STANDARD.decode(reply["data"][0]["embedding"].as_str().unwrap()).unwrap();
    let short: Vec<f32> = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    let length = expected[..7].iter().map(|x| x * x).sum::<f32>().sqrt();
    assert_close(&short, &expected[..7].iter().map(|x| x / length).collect::<Vec<_>>());

    let tokens = server.json("/tokenize", &json!({"prompt": format!("Find: {}", texts[0])}));
    assert_eq!(reply["usage"]["prompt_tokens"], tokens["count"]);
    assert_close(&floats(&server.json(EMBEDDINGS, &json!({"input": [tokens["tokens"]]}))), &expected[..20]);

    let cases = [
        (json!({"input": []}), "empty"),
        (json!({"input": [275]}), "vocabulary"),
        (json!({"input": ["a", "x".repeat(2000)]}), "maximum context length is 1024"),
        (json!({"input": vec!["a"; 2049]}), "2048"),
        (json!({"input": vec![vec![5; 1000]; 301]}), "300000 tokens"),
        (json!({"input": "a", "dimensions": 21}), "`dimensions`"),
        (json!({"input": "a", "encoding_format": "int8"}), "`encoding_format`"),
    ];
    cases.into_iter().for_each(|(body, mention)| server.assert_refuses(EMBEDDINGS, &body, mention));
}

#[test]
fn a_model_says_what_it_cannot_do_before_a_stream_starts() {
    Server::start("chat").assert_refuses(EMBEDDINGS, &json!({"input": "a"}), "not an embedding model");

    let encoder = changed("bert", json!({}));
    std::fs::copy(fixture("chat/tokenizer.json"), encoder.path().join("tokenizer.json")).unwrap();
    let server = Server::start(&encoder.path().display().to_string());
    assert_eq!(floats(&server.json(EMBEDDINGS, &json!({"input": [[1, 2, 3], [4]]}))).len(), 2 * 20);
    server.assert_refuses(CHAT, &question(json!({"stream": true})), "only /v1/embeddings");
    server.assert_refuses(COMPLETIONS, &json!({"prompt": [1], "stream": true}), "only /v1/embeddings");
}
