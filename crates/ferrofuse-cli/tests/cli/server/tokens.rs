//! `/tokenize` and `/detokenize`.

use serde_json::json;

use super::Server;
use crate::run::read_json;

#[test]
fn tokens_are_those_of_transformers_in_either_servers_shape() {
    let (server, expected) = (Server::start("chat"), read_json("chat/expected.json"));
    let (prompt, tokens) = (expected["prompt"].as_array().unwrap(), |body| server.json("/tokenize", &body));
    let chat = tokens(json!({"messages": [{"role": "user", "content": expected["question"]}]}));
    assert_eq!(chat, json!({"count": prompt.len(), "max_model_len": 1024, "tokens": prompt}));

    let text = "<turn>USER\nWhy is the sky blue?</s>\n<turn>ASSISTANT\n";
    for body in [json!({"prompt": text}), json!({"content": text, "add_special": true})] {
        assert_eq!(tokens(body)["tokens"], json!(prompt));
    }
    for body in [json!({"content": text}), json!({"prompt": text, "add_special_tokens": false})] {
        assert_eq!(tokens(body)["tokens"], json!(prompt[1..]));
    }
    let pieces = tokens(json!({"content": "aé", "with_pieces": true}));
    assert_eq!([0, 1, 2].map(|at| pieces["tokens"][at]["piece"].clone()), [json!("a"), json!([0xC3]), json!([0xA9])]);
    assert_eq!(server.json("/detokenize", &json!({"tokens": prompt[1..]})), json!({"prompt": text, "content": text}));

    server.assert_refuses("/detokenize", &json!({"tokens": [275]}), "vocabulary");
    server.assert_refuses("/detokenize", &json!({"tokens": "a"}), "token ids");
    server.assert_refuses("/detokenize", &json!({"tokens": vec![5; 300_000]}), "more than");
}
