//! What clients send because other servers take it.

use serde_json::{Value, json};

use super::scripted::{chat_tide, saying};
use super::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, Server, question, read, with};
use crate::run::with_template;

fn content(server: &Server, fields: Value) -> String {
    let reply = server.json(CHAT, &question(fields));
    reply["choices"][0]["message"]["content"].as_str().unwrap_or_else(|| panic!("{reply}")).to_owned()
}

#[test]
fn another_servers_name_means_the_same_as_ours() {
    let server = Server::start("chat");
    let (plain, schema) = (content(&server, json!({})), json!({"const": [1]}));
    let format = json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let pairs = [
        (json!({"repetition_penalty": 1.5}), json!({"repeat_penalty": 1.5, "repeat_last_n": 64})),
        (json!({"max_tokens": 3}), json!({"max_tokens": null, "n_predict": 3})),
        (json!({"max_tokens": 3}), json!({"max_tokens": null, "options": {"num_predict": 3, "num_ctx": 512}})),
        (json!({"stop": "8"}), json!({"stop_token_ids": [26]})),
        (json!({"temperature": 3, "seed": 1}), json!({"temperature": 3, "random_seed": 1})),
        (json!({"logit_bias": {"224": -100, "9": 2}}), json!({"logit_bias": [[224, false], [9, 2]]})),
        (format.clone(), json!({"response_format": {"type": "json_object", "schema": schema}})),
        (format.clone(), json!({"json_schema": schema})),
        (format.clone(), json!({"structured_outputs": {"json": schema}})),
        (format, json!({"format": schema})),
    ];
    for (ours, theirs) in pairs {
        let expected = content(&server, ours);
        assert!(expected != plain && content(&server, theirs.clone()) == expected, "{theirs}");
    }
}

#[test]
fn special_and_neutral_values_change_nothing() {
    let server = Server::start("chat");
    let plain = content(&server, json!({}));
    let cases = [
        json!({"repeat_penalty": 1.5, "repeat_last_n": 0}),
        json!({"temperature": -1}),
        json!({"temperature": 2, "do_sample": false}),
        json!({"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "top_n_sigma": -1, "grammar": "", "lora": []}),
        json!({"keep_alive": "5m", "cache_prompt": true, "verbosity": "low", "best_of": 1, "not_yet_invented": false}),
    ];
    for fields in cases {
        assert_eq!(content(&server, fields.clone()), plain, "{fields}");
    }
    let random = json!({"temperature": 5, "seed": -1});
    assert_ne!(content(&server, random.clone()), content(&server, random));
    let endless = server.json(COMPLETIONS, &json!({"prompt": vec![5; 990], "max_tokens": -1, "ignore_eos": true}));
    assert_eq!(endless["usage"]["total_tokens"], 1024);
    for (name, value) in
        [("mirostat", json!(2)), ("typical_p", json!(0)), ("grammar", json!("a")), ("temprature", json!(1))]
    {
        server.assert_refuses(CHAT, &question(json!({name: value})), &format!("`{name}` is not supported"));
    }
}

#[test]
fn reasoning_is_asked_for_under_any_name() {
    // The template tells the variables in its refusal of the question.
    let model = with_template(
        "{% set told = [enable_thinking | default('unset'), reasoning_effort | default('unset')] %}\
         {{ raise_exception(told | tojson) if 'sky' in messages[0].content }}",
    );
    let server = Server::start(&model.path().display().to_string());
    let cases = [
        (json!({}), r#"["unset", "unset"]"#),
        (json!({"reasoning_effort": "low"}), r#"[true, "low"]"#),
        (json!({"think": "high"}), r#"[true, "high"]"#),
        (json!({"reasoning": {"effort": "medium"}}), r#"[true, "medium"]"#),
        (json!({"think": true}), r#"[true, "unset"]"#),
        (json!({"enable_thinking": false}), "[false, "),
        (json!({"thinking": {"type": "disabled"}}), "[false, "),
        (json!({"reasoning": {"enabled": false}}), "[false, "),
    ];
    for (fields, variables) in cases {
        server.assert_refuses(CHAT, &question(fields), variables);
    }
}

#[test]
fn a_last_reply_is_continued_unless_a_new_one_is_asked_for() {
    let (server, _model) = saying(&["It is the", " wren."]);
    let begun = json!({"messages": [{"role": "user", "content": "Name a bird."}, {"role": "assistant", "content": "It is the"}]});
    for fields in [json!({}), json!({"continue_final_message": true, "add_generation_prompt": false})] {
        assert_eq!(content(&server, with(&begun, fields)), " wren.");
    }
    for fields in [json!({"continue_final_message": false}), json!({"add_generation_prompt": true})] {
        assert_eq!(content(&server, with(&begun, fields)), "It is the wren.");
    }
    // Agents ask for the summary of a finished conversation in this way.
    assert_eq!(content(&server, with(&begun, json!({"json_schema": {"const": [1]}, "think": false}))), "[1]");
}

#[test]
fn only_an_allowed_tool_is_called() {
    let server = Server::start("chat");
    let other = json!({"type": "function", "function": {"name": "other"}});
    for allowed in [chat_tide(), other.clone()] {
        let choice = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [allowed]}});
        let body =
            question(json!({"tools": [chat_tide(), other], "tool_choice": choice, "think": false, "max_tokens": 60}));
        let message = server.json(CHAT, &body)["choices"][0]["message"].take();
        assert_eq!(message["tool_calls"][0]["function"]["name"], allowed["function"]["name"], "{message}");
    }
}

#[test]
fn half_of_a_surrogate_pair_is_a_replacement_character() {
    let server = Server::start("chat");
    let body = format!("\u{feff}{}", r#"{"content": "\ud83d \ud83d\ud83d\ude00\uDE00 \\ud83d \u00e9\ud83d"}"#);
    let tokens = read(server.send("POST", "/tokenize", &[("x-api-key", "secret")], &body))["tokens"].take();
    assert_eq!(server.json("/detokenize", &json!({"tokens": tokens}))["content"], "� �😀� \\ud83d é�");
}

#[test]
fn an_overflow_has_the_words_that_clients_look_for() {
    let server = Server::start("chat");
    let messages = json!([{"role": "user", "content": "x".repeat(2000)}]);
    let bodies = [
        (CHAT, json!({"messages": messages})),
        (MESSAGES, json!({"messages": messages})),
        (RESPONSES, json!({"input": messages})),
        (COMPLETIONS, json!({"prompt": vec![5; 2000]})),
    ];
    for (path, body) in bodies {
        server.assert_refuses(path, &body, "tokens > 1024 maximum. This model's maximum context length is 1024 tokens");
        assert!(path == MESSAGES || server.json(path, &body)["error"]["code"] == "context_length_exceeded");
    }
}

#[test]
fn special_tokens_are_spelled_out_on_request() {
    let server = Server::start("chat");
    let turns = json!({"logit_bias": {"2": 100}, "max_tokens": 2});
    assert_eq!(content(&server, turns.clone()), "");
    assert_eq!(content(&server, with(&turns, json!({"skip_special_tokens": false}))), "<turn><turn>");
}
