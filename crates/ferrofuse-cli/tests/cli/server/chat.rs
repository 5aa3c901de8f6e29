//! OpenAI's chat completions, and what completions share with them.

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, Server, events, question};
use crate::run::{self, ask, with_template};

#[test]
fn whole_and_streamed_replies_equal_generate() {
    let (server, expected) = (Server::start("chat"), run::json(&mut ask("chat")));
    let whole = server.json(CHAT, &question(json!({})));
    assert_eq!(whole["choices"][0]["message"]["content"], expected["text"], "{whole}");
    assert_eq!(whole["usage"]["prompt_tokens"], expected["prompt_tokens"]);

    let streamed = question(json!({"stream": true, "n": 2, "stream_options": {"include_usage": true}}));
    let mut chunks = events(server.post(CHAT, &streamed));
    let last = chunks.pop().unwrap();
    for index in 0..2 {
        let own: Vec<&Value> =
            chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|c| c["index"] == index).collect();
        assert_eq!(expected["text"], own.iter().filter_map(|c| c["delta"]["content"].as_str()).collect::<String>());
        assert_eq!(own[0]["delta"]["role"], "assistant");
        assert_eq!(own[own.len() - 1]["finish_reason"], expected["finish_reason"]);
    }
    assert_eq!(last["choices"], json!([]));
    assert_eq!(last["usage"]["completion_tokens"], 2 * expected["tokens"].as_array().unwrap().len());
    assert_eq!(last["usage"]["prompt_tokens_details"]["cached_tokens"], expected["prompt_tokens"]);

    let text = expected["text"].as_str().unwrap();
    let stop: String = text.chars().skip(5).take(3).collect();
    let stopped = &server.json(CHAT, &question(json!({"stop": stop})))["choices"][0];
    assert_eq!(stopped["message"]["content"], text[..text.find(&stop).unwrap()]);
    assert_eq!(stopped["finish_reason"], "stop");
}

#[test]
fn a_streamed_call_comes_in_pieces_that_add_up() {
    let server = Server::start("chat");
    let parameters = json!({"properties": {"city": {"const": "Oslo"}}, "required": ["city"]});
    let tool = json!({"type": "function", "function": {"name": "weather", "parameters": parameters}});
    let mut body = question(json!({"tools": [tool], "tool_choice": tool, "max_tokens": 200}));
    body["chat_template_kwargs"] = json!({"enable_thinking": false});
    let whole = &server.json(CHAT, &body)["choices"][0];
    let function = json!({"name": "weather", "arguments": r#"{"city": "Oslo"}"#});
    assert_eq!(whole["message"]["tool_calls"][0]["function"], function, "{whole}");

    body["stream"] = true.into();
    let chunks = events(server.post(CHAT, &body));
    let pieces: Vec<&Value> =
        chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0")).collect();
    assert!(
        pieces[0]["id"].is_string() && pieces[0]["function"]["name"] == "weather" && pieces.len() > 5,
        "{pieces:?}"
    );
    assert!(pieces[1..].iter().all(|piece| piece["index"] == 0 && piece.get("id").is_none()), "{pieces:?}");
    let arguments: String = pieces.iter().map(|piece| piece["function"]["arguments"].as_str().unwrap()).collect();
    assert_eq!(function["arguments"], arguments);
    assert_eq!(chunks[chunks.len() - 1]["choices"][0]["finish_reason"], "tool_calls");
}

#[test]
fn a_stop_string_has_no_scores_and_shifts_none() {
    let server = Server::start("chat");
    // The tokens 3 and 4 are `!` and `"`. The penalty lets the second win after three of the first.
    let steered = |stop: &str| {
        let bias = json!({"3": 100, "4": 96});
        json!({"max_tokens": 4, "logit_bias": bias, "frequency_penalty": 2, "temperature": 0, "stop": stop})
    };
    for (stop, offsets) in [("!!!x", json!([0, 1, 2, 3])), ("!\"", json!([0, 1]))] {
        let mut completion = steered(stop);
        (completion["prompt"], completion["logprobs"]) = (json!("a"), json!(0));
        let choice = &server.json(COMPLETIONS, &completion)["choices"][0];
        assert_eq!(choice["logprobs"]["text_offset"], offsets, "{choice}");
    }
    let mut chat = question(steered("!!"));
    chat["logprobs"] = true.into();
    assert_eq!(server.json(CHAT, &chat)["choices"][0]["logprobs"]["content"], json!([]));
}

#[test]
fn reasoning_is_counted_and_can_be_switched_off() {
    let model = with_template("Hi{% if enable_thinking is not false %}<think>{% endif %}");
    let server = Server::start(&model.path().display().to_string());
    for (effort, key, tokens) in [(json!(null), "reasoning_content", 3), (json!("none"), "content", 0)] {
        let reply = server
            .json(CHAT, &question(json!({"reasoning_effort": effort, "logit_bias": {"3": 100}, "max_tokens": 3})));
        assert_eq!(reply["choices"][0]["message"][key], "!!!", "{reply}");
        assert_eq!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"], tokens);
    }
}

#[test]
fn harmless_oddities_are_accepted() {
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"a\": "}});
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": []},
    ]);
    let format = json!({"type": "text", "json_schema": null});
    let body = question(json!({"messages": messages, "response_format": format, "prompt_cache_options": {}}));
    assert_eq!(Server::start("chat").post(CHAT, &body).status(), 200);
}

#[test]
fn token_ids_need_no_tokenizer() {
    let server = Server::start("qwen3.5 --random-weights --context 256");
    let body = json!({"prompt": [[1, 2], [3]], "max_tokens": 3, "logit_bias": {"9": 100}, "logprobs": 2});
    let reply = server.json(COMPLETIONS, &body);
    assert_eq!(reply["choices"][1]["text"], " 9 9 9", "{reply}");
    assert_eq!(reply["choices"][1]["logprobs"]["text_offset"], json!([0, 2, 4]));
    assert_eq!(reply["usage"]["total_tokens"], 9);
    assert_eq!(server.post(CHAT, &question(json!({}))).status(), 400);
}

#[test]
fn bad_requests_are_refused_with_their_cause() {
    let server = Server::start("chat");
    let schema = |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let user = |content| json!({"messages": [{"role": "user", "content": content}]});
    let cases = [
        (json!({"messages": null}), 400, "`messages` is missing"),
        (json!({"temperature": 300}), 400, "`temperature`"),
        (json!({"n": "two"}), 400, "`n`"),
        (json!({"reasoning_effort": "great"}), 400, "`reasoning_effort`"),
        (json!({"logit_bias": {"275": 1}}), 400, "vocabulary"),
        (json!({"tool_choice": "required"}), 400, "not among the tools"),
        (user(json!([{"type": "input_audio"}])), 400, "only text"),
        (user(json!("x".repeat(2000))), 400, "context"),
        (user(json!("x".repeat(7 << 20))), 400, "context"),
        (json!({"response_format": {"type": "json_object", "json_schema": {}}}), 400, "`response_format.json_schema`"),
        (
            json!({"response_format": {"type": "json_schema", "json_schema": {"type": "array"}}}),
            400,
            "json_schema.type`",
        ),
        (schema(json!({"type": "shape"})), 400, "cannot be enforced"),
        (schema(json!({"title": "x".repeat(70_000)})), 400, "limit"),
        (json!({"user": "x".repeat(9 << 20)}), 413, "body"),
    ];
    for (fields, status, mention) in cases {
        let response = server.post(CHAT, &question(fields));
        assert_eq!(response.status(), status, "{mention}");
        let error: Value = serde_json::from_reader(response.into_body().into_reader()).unwrap();
        assert!(error["error"]["message"].as_str().unwrap().contains(mention), "{error}");
    }
    assert_eq!(server.post("/v1/images", &json!({})).status(), 404);
}
