//! Images in the three chat APIs.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::{CHAT, COUNT_TOKENS, MESSAGES, RESPONSES, Server, with};
use crate::run::{ferrofuse, fixture, json};

const QUESTION: &str = "What is this?";

fn encoded(name: &str) -> String {
    STANDARD.encode(std::fs::read(fixture("images").join(name)).unwrap())
}

fn asking(image: Value) -> Value {
    json!([{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}])
}

#[test]
fn each_api_takes_an_image_and_replies_as_generate_does() {
    let server = Server::start("qwen3.5-vision");
    let expected =
        json(ferrofuse("generate qwen3.5-vision --dtype f32 --max-tokens 8 --image images/rgb.jpg -p").arg(QUESTION));
    let (data, limits) = (encoded("rgb.jpg"), json!({"max_tokens": 8, "temperature": 0}));
    let url = format!("data:image/jpeg;base64,{data}");
    let block = json!({"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}});
    let in_lines = format!("{}\r\n{}\n", &data[..76], &data[76..]);
    for (path, body, text) in [
        (
            CHAT,
            json!({"messages": asking(json!({"type": "image_url", "image_url": {"url": url}}))}),
            "/choices/0/message/content",
        ),
        (
            CHAT,
            json!({"messages": asking(json!({"type": "image_url", "image_url": in_lines}))}),
            "/choices/0/message/content",
        ),
        (
            RESPONSES,
            json!({"input": asking(json!({"type": "input_image", "image_url": url}))}),
            "/output/0/content/0/text",
        ),
        (MESSAGES, json!({"messages": asking(block.clone())}), "/content/0/text"),
    ] {
        let reply = server.json(path, &with(&limits, body));
        assert_eq!(reply.pointer(text), Some(&expected["text"]), "{reply}");
    }

    // A tool's result may be a screenshot.
    let count = |result: Value| {
        let call = json!({"type": "tool_use", "id": "a", "name": "look", "input": {}});
        let result = json!({"type": "tool_result", "tool_use_id": "a", "content": result});
        let turns = json!([{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]);
        server.json(COUNT_TOKENS, &json!({"messages": turns}))["input_tokens"].as_u64().unwrap()
    };
    // 43 x 29 pixels become 8 x 5 tokens, between two markers.
    assert_eq!(count(json!([block])) - count(json!([])), 42);
    let counted = server.json(COUNT_TOKENS, &json!({"messages": asking(block)}));
    assert_eq!(counted["input_tokens"], expected["prompt_tokens"]);
}

#[test]
fn only_images_in_the_request_itself_are_taken() {
    let server = Server::start("qwen3.5-vision");
    let chat = |url: &str| json!({"messages": asking(json!({"type": "image_url", "image_url": {"url": url}}))});
    let path = fixture("images/rgb.jpg").display().to_string();
    for url in [format!("{}/health", server.url), format!("file://{path}"), path] {
        server.assert_refuses(CHAT, &chat(&url), "fetches no URL and opens no file");
    }
    let data = encoded("rgb.jpg");
    server.assert_refuses(CHAT, &chat(&data[..1200]), "image 1 of the prompt: the JPEG image is damaged");
    server.assert_refuses(CHAT, &chat("data:image/gif;base64,R0lGODlh"), "format GIF");
    let mut in_reply = chat(&data);
    in_reply["messages"][0]["role"] = "assistant".into();
    server.assert_refuses(CHAT, &in_reply, "only the user's messages");
    Server::start("chat").assert_refuses(CHAT, &chat(&data), "no vision tower");
}
