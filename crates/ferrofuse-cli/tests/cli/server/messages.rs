//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::scripted::{CALLING, chat_tide, messages_tide, saying};
use super::{CHAT, COUNT_TOKENS, MESSAGES, Server, outline, question, typed_events, with};
use crate::run::read_json;

fn asking() -> Value {
    json!({
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [{"role": "user", "content": "Tide?"}],
        "tools": [messages_tide(), {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "max_tokens": 2000,
    })
}

#[test]
fn the_text_is_that_of_transformers() {
    let (server, expected) = (Server::start("chat"), read_json("chat/expected.json"));
    let body = question(json!({"thinking": {"type": "adaptive"}}));
    let message = server.json(MESSAGES, &body);
    assert_eq!(message["content"], json!([{"type": "text", "text": expected["text"]}]), "{message}");
    assert_eq!(message["stop_reason"], "max_tokens");
    let tokens = expected["prompt"].as_array().unwrap().len();
    assert_eq!([&message["usage"]["input_tokens"], &server.json(COUNT_TOKENS, &body)["input_tokens"]], [tokens; 2]);
}

#[test]
fn a_stream_has_its_events_in_order_and_they_add_up() {
    let (server, _model) = saying(CALLING);
    let whole = server.json(MESSAGES, &asking());
    let content = &whole["content"];
    assert_eq!(
        [&content[0]["thinking"], &content[1]["text"], &content[2]["name"]],
        ["Look it up.", "One moment.", "tide"]
    );
    assert_eq!((&content[2]["input"], &whole["stop_reason"]), (&json!({"port": "Leith"}), &json!("tool_use")));

    let events = typed_events(server.post(MESSAGES, &with(&asking(), json!({"stream": true}))));
    let blocks = "content_block_start content_block_delta content_block_stop ".repeat(3);
    assert_eq!(outline(&events).join(" "), format!("message_start {blocks}message_delta message_stop"));
    let joined = |index: usize, key: &str| -> String {
        events.iter().filter(|event| event["index"] == index).filter_map(|event| event["delta"][key].as_str()).collect()
    };
    assert_eq!([joined(0, "thinking"), joined(1, "text")], ["Look it up.", "One moment."]);
    assert_eq!(content[0]["signature"], joined(0, "signature"));
    assert_eq!(joined(2, "partial_json"), r#"{"port": "Leith"}"#);
    for usage in [&events[0]["message"]["usage"], &events[events.len() - 2]["usage"]] {
        assert_eq!(
            [&usage["input_tokens"], &usage["cache_read_input_tokens"]],
            [&json!(0), &whole["usage"]["input_tokens"]]
        );
    }
}

#[test]
fn a_history_gives_the_prompt_of_chat_completions() {
    let (server, _model) = saying(CALLING);
    let content = server.json(MESSAGES, &asking())["content"].take();
    let (id, user) = (&content[2]["id"], json!({"role": "user", "content": "Tide?"}));
    let calls =
        json!([{"id": id, "type": "function", "function": {"name": "tide", "arguments": r#"{"port": "Leith"}"#}}]);
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        user,
        {"role": "assistant", "content": "One moment.", "reasoning_content": "Look it up.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": id, "content": "Error: closed"},
        {"role": "user", "content": "Again."},
    ]);
    let chat = server.json(CHAT, &json!({"messages": messages, "tools": [chat_tide()]}));

    let text = |text| json!({"type": "text", "text": text});
    let result = json!({"type": "tool_result", "tool_use_id": id, "content": [text("closed")], "is_error": true});
    let messages =
        json!([user, {"role": "assistant", "content": content}, {"role": "user", "content": [result, text("Again.")]}]);
    let system = [text("x-anthropic-billing-header: cch=1234;"), text("Be brief.")];
    let body = with(&asking(), json!({"messages": messages, "system": system}));
    let usage = server.json(MESSAGES, &body)["usage"].take();
    assert_eq!(
        [&usage["input_tokens"], &usage["cache_read_input_tokens"]],
        [&json!(0), &chat["usage"]["prompt_tokens"]]
    );
    let another = server.json(MESSAGES, &with(&body, json!({"metadata": {"user_id": "another"}})));
    assert_eq!(another["usage"]["cache_read_input_tokens"], 0);
}

#[test]
fn a_reply_says_why_it_ended() {
    let (server, _model) = saying(&["One, ", "two; ", "three."]);
    let ending = |fields| {
        let message = server.json(MESSAGES, &question(fields));
        json!([message["content"][0]["text"], message["stop_reason"], message["stop_sequence"]])
    };
    assert_eq!(ending(json!({})), json!(["One, two; three.", "end_turn", null]));
    assert_eq!(ending(json!({"stop_sequences": ["!", "; t"]})), json!(["One, two", "stop_sequence", "; t"]));
    assert_eq!(ending(json!({"max_tokens": 5000, "ignore_eos": true}))[1], "model_context_window_exceeded");
    let begun = json!([{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, "}]);
    assert_eq!(ending(json!({"messages": begun}))[0], "two; three.");
}

#[test]
fn a_call_that_is_cut_off_still_has_an_object() {
    let (server, _model) = saying(CALLING);
    let message = server.json(MESSAGES, &with(&asking(), json!({"max_tokens": 4})));
    assert!(message["content"][2]["input"]["INVALID_JSON"].as_str().unwrap().starts_with(r#"{"port":"#), "{message}");
    assert_eq!(message["stop_reason"], "max_tokens");
}

#[test]
fn a_format_and_a_tool_choice_are_enforced_without_thinking() {
    let server = Server::start("chat");
    let format = json!({"type": "json_schema", "schema": {"const": [1, "a"]}});
    let message = server.json(MESSAGES, &question(json!({"output_config": {"format": format}})));
    assert_eq!(message["content"], json!([{"type": "text", "text": r#"[1, "a"]"#}]), "{message}");
    for choice in [json!({"type": "tool", "name": "tide"}), json!({"type": "any", "disable_parallel_tool_use": true})] {
        let body = question(json!({"tools": [messages_tide()], "tool_choice": choice, "max_tokens": 200}));
        let content = server.json(MESSAGES, &body)["content"].take();
        assert_eq!([&content[0]["input"], &content[1]], [&json!({"port": "Leith"}), &Value::Null], "{content}");
    }
}

#[test]
fn what_cannot_be_done_is_named_and_an_overflow_can_be_counted() {
    let server = Server::start("chat");
    let user = |content| json!({"messages": [{"role": "user", "content": content}]});
    let long = user(json!("x".repeat(2000)));
    let cases = [
        (json!({"messages": []}), "`messages` is empty"),
        (json!({"messages": [{"role": "tool", "content": ""}]}), "`messages[0]` must have the role"),
        (user(json!([{"type": "image", "source": {}}])), "no base64"),
        (user(json!([{"type": "tool_result"}])), "tool_use_id"),
        (user(json!([3])), "only text"),
        (json!({"tool_choice": {"type": "some"}}), "`tool_choice`"),
        (json!({"mcp_servers": [{}]}), "`mcp_servers`"),
        (json!({"output_config": {"schema": {}}}), "`output_config.schema`"),
        (long.clone(), "prompt is too long"),
    ];
    for (fields, mention) in cases {
        server.assert_refuses(MESSAGES, &question(fields), mention);
    }
    assert!(server.json(COUNT_TOKENS, &long)["input_tokens"].as_u64() > Some(2000));
}
