//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::scripted::{CALLING, chat_tide, responses_tide, saying, tide_schema};
use super::{CHAT, RESPONSES, Server, outline, read, typed_events, with};
use crate::run::read_json;

fn asking() -> Value {
    json!({"instructions": "Be brief.", "input": "Tide?", "tools": [responses_tide(), {"type": "web_search"}]})
}

fn input_tokens(response: &Value) -> (u64, u64) {
    let count = |path| response.pointer(path).and_then(Value::as_u64).unwrap_or_else(|| panic!("{response}"));
    (count("/usage/input_tokens"), count("/usage/input_tokens_details/cached_tokens"))
}

#[test]
fn the_text_is_that_of_transformers() {
    let (server, expected) = (Server::start("chat"), read_json("chat/expected.json"));
    let response = server.json(RESPONSES, &json!({"input": expected["question"], "max_output_tokens": 24}));
    assert_eq!(response["output"][0]["content"][0]["text"], expected["text"], "{response}");
    assert_eq!([&response["status"], &response["output"][0]["status"]], ["incomplete"; 2]);
    assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
    assert_eq!(response["usage"]["total_tokens"], expected["prompt"].as_array().unwrap().len() + 24);
}

#[test]
fn a_stream_has_its_events_in_order_and_they_add_up() {
    let (server, _model) = saying(CALLING);
    let events = typed_events(server.post(RESPONSES, &with(&asking(), json!({"stream": true}))));
    let order = "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed";
    assert_eq!(outline(&events).join(" ").replace("response.", ""), order);
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));

    let response = &events[events.len() - 1]["response"];
    let texts = [
        ("/content/0/text", "Look it up."),
        ("/content/0/text", "One moment."),
        ("/arguments", r#"{"port": "Leith"}"#),
    ];
    for (index, (path, text)) in texts.into_iter().enumerate() {
        let own: Vec<&Value> = events.iter().filter(|event| event["output_index"] == index).collect();
        let item = &response["output"][index];
        assert_eq!(own.iter().filter_map(|event| event["delta"].as_str()).collect::<String>(), text);
        assert_eq!((item.pointer(path).unwrap(), item), (&json!(text), &own[own.len() - 1]["item"]));
        assert!(own.iter().all(|event| event["item_id"] == item["id"] || event["item"]["id"] == item["id"]));
    }
    assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], 2);
    assert_eq!(&read(server.call("GET", &format!("{RESPONSES}/{}", response["id"].as_str().unwrap()))), response);
}

#[test]
fn every_way_to_send_a_history_gives_the_prompt_of_chat_completions() {
    let (server, _model) = saying(CALLING);
    let first = server.json(RESPONSES, &with(&asking(), json!({"include": ["reasoning.encrypted_content"]})));
    let [reasoning, words, call] = first["output"].as_array().unwrap().as_slice() else { panic!("{first}") };
    let (id, user) = (&call["call_id"], json!({"role": "user", "content": [{"type": "input_text", "text": "Tide?"}]}));
    let calls = json!([{"id": id, "type": "function", "function": {"name": "tide", "arguments": call["arguments"]}}]);
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "content": "One moment.", "reasoning_content": "Look it up.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": id, "content": "High"},
    ]);
    let chat = server.json(CHAT, &json!({"messages": messages, "tools": [chat_tide()]}));
    let tokens = chat["usage"]["prompt_tokens"].as_u64().unwrap();

    let result = json!({"type": "function_call_output", "call_id": id, "output": "High"});
    let reference = |item: &Value| json!({"type": "item_reference", "id": item["id"]});
    let summary = json!({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look it up."}]});
    let ways = [
        json!({"input": [user, reasoning, words, call, result]}),
        json!({"input": [user, with(reasoning, json!({"content": null})), words, call, result]}),
        json!({"input": [user, summary, {"type": "web_search_call"}, words, call, result]}),
        json!({"input": [user, reference(reasoning), reference(words), reference(call), result]}),
        json!({"input": [result], "previous_response_id": first["id"]}),
    ];
    for way in ways {
        // Only the same prompt is found in the cache to its end.
        assert_eq!(input_tokens(&server.json(RESPONSES, &with(&asking(), way))), (tokens, tokens));
    }
}

#[test]
fn tools_in_a_namespace_and_custom_tools_are_called_as_they_were_declared() {
    let (server, _model) = saying(&[
        "<tool_call>\n{\"name\": \"sea__tide\", \"arguments\": {}}\n</tool_call>",
        "\n<tool_call>\n{\"name\": \"patch\", \"arguments\": {\"input\": \"a\\n\\\"b\\\"\"}}\n</tool_call>",
    ]);
    let sea = json!({"type": "namespace", "name": "sea", "description": "Ports.", "tools": [responses_tide()]});
    let body = json!({"input": "Go.", "tools": [sea, {"type": "custom", "name": "patch"}], "stream": true});
    let events = typed_events(server.post(RESPONSES, &body));
    let response = &events[events.len() - 1]["response"];
    let (function, custom) = (&response["output"][0], &response["output"][1]);
    assert_eq!([&function["type"], &function["namespace"], &function["name"]], ["function_call", "sea", "tide"]);
    assert_eq!([&custom["type"], &custom["name"], &custom["input"]], ["custom_tool_call", "patch", "a\n\"b\""]);
    let delta = events.iter().find(|event| event["type"] == "response.custom_tool_call_input.delta").unwrap();
    assert_eq!(delta["delta"], custom["input"]);

    let flat =
        with(&responses_tide(), json!({"name": "sea__tide", "description": "Tides.\n\nAbout all sea tools: Ports."}));
    let same = server.json(RESPONSES, &json!({"input": "Go.", "tools": [flat, body["tools"][1]]}));
    assert_eq!(input_tokens(&same).1, input_tokens(response).0);

    let result = json!({"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Done"});
    let next = json!({"input": [result], "previous_response_id": response["id"], "stream": false});
    assert_eq!(server.json(RESPONSES, &with(&body, next))["status"], "completed");
}

#[test]
fn a_format_and_a_tool_choice_are_enforced() {
    let server = Server::start("chat");
    let plain = json!({"input": "Tide?", "reasoning": {"effort": "none", "summary": "auto"}});
    let format = json!({"type": "json_schema", "name": "port", "strict": true, "schema": {"const": [1, "a"]}});
    let response = server.json(RESPONSES, &with(&plain, json!({"text": {"format": format, "verbosity": "low"}})));
    assert_eq!(response["output"][0]["content"][0]["text"], r#"[1, "a"]"#, "{response}");

    let other = json!({"type": "function", "name": "other", "parameters": tide_schema()});
    for name in ["tide", "other"] {
        let named = json!({"type": "function", "name": name});
        for choice in [json!({"type": "allowed_tools", "mode": "required", "tools": [named]}), named] {
            let tools =
                json!({"tools": [responses_tide(), other], "tool_choice": choice, "parallel_tool_calls": false});
            let output = server.json(RESPONSES, &with(&plain, tools))["output"].take();
            assert_eq!([&output[0]["name"], &output[0]["arguments"]], [name, r#"{"port": "Leith"}"#], "{output}");
        }
    }
}

#[test]
fn the_store_forgets_what_is_deleted_or_oldest_and_never_a_part_of_a_chain() {
    let (server, _model) = saying(&["Fine."]);
    let create = |fields| server.json(RESPONSES, &with(&json!({"input": "Hi"}), fields));
    let path = |response: &Value| format!("{RESPONSES}/{}", response["id"].as_str().unwrap());
    let is_stored = |response: &Value| server.call("GET", &path(response)).status() == 200;
    assert!(!is_stored(&create(json!({"store": false}))));

    let first = create(json!({}));
    let second = create(json!({"previous_response_id": first["id"]}));
    assert_eq!(read(server.call("DELETE", &path(&first)))["deleted"], true);
    assert_eq!(create(json!({"previous_response_id": first["id"]}))["error"]["code"], "previous_response_not_found");
    let lengths = [&first, &second, &create(json!({"previous_response_id": second["id"]}))].map(|r| input_tokens(r).0);
    assert!(lengths[0] < lengths[1] && lengths[2] - lengths[1] == lengths[1] - lengths[0], "{lengths:?}");

    let padded = json!({"input": [{"role": "user", "content": "Hi", "id": "x".repeat(7 << 20)}]});
    let large: Vec<Value> = (0..10).map(|_| create(padded.clone())).collect();
    assert_eq!([&second, &large[0], &large[1], &large[9]].map(is_stored), [false, false, true, true]);
    let longer = create(with(&padded, json!({"previous_response_id": large[9]["id"]})));
    assert_eq!(server.post(RESPONSES, &json!({"previous_response_id": longer["id"]})).status(), 413);
}

#[test]
fn what_cannot_be_done_is_named() {
    let server = Server::start("chat");
    let cases = [
        (json!({"input": null}), "`input` is missing"),
        (json!({"input": []}), "`input` is empty"),
        (json!({"input": [3]}), "`input[0]` must have the role"),
        (json!({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}), "input_file"),
        (json!({"input": [{"type": "compaction"}]}), "compaction"),
        (json!({"input": [{"type": "function_call", "name": "f"}]}), "call_id"),
        (json!({"input": [{"id": "msg_0_0"}]}), "not stored"),
        (json!({"background": true}), "`background`"),
        (json!({"conversation": "conv_1"}), "`conversation`"),
        (json!({"top_logprobs": 2}), "`top_logprobs`"),
        (json!({"tool_choice": {"type": "web_search"}}), "`tool_choice`"),
        (json!({"tools": [{"type": "namespace", "name": "x".repeat(300)}]}), "256 bytes"),
        (json!({"tools": [3]}), "`tools[0]`"),
        (json!({"text": {"format": {"type": "grammar"}}}), "`text.format`"),
        (json!({"text": {"schema": {}}}), "`text.schema`"),
    ];
    for (rest, mention) in [("%FF", "no response"), ("resp_0?stream=true", "`stream`")] {
        let error = read(server.call("GET", &format!("{RESPONSES}/{rest}")));
        assert!(error["error"]["message"].as_str().unwrap().contains(mention), "{error}");
    }
    for (fields, mention) in cases {
        server.assert_refuses(RESPONSES, &with(&json!({"input": "Hi"}), fields), mention);
    }
}
