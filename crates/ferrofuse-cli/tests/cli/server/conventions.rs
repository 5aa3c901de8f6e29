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
        (json!({"repetition_penalty": 1.5}), json!({"repeat_penalty": 1.5, "repeat_last_n": -1})),
        (json!({"repetition_penalty": 1.5}), json!({"repeat_penalty": 1.5, "repetition_context_size": 0})),
        (json!({"stop": "8"}), json!({"stop": [], "stop_sequences": ["8"]})),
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
        json!({"repeat_penalty": 1.5, "frequency_penalty": 2, "repeat_last_n": 0}),
        json!({"add_special_tokens": false, "reasoning_format": "auto", "thinking_budget_tokens": -1}),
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
    for (name, value) in [
        ("mirostat", json!(2)),
        ("typical_p", json!(0)),
        ("grammar", json!("a")),
        ("temprature", json!(1)),
        ("prompt_logprobs", json!(0)),
        ("thinking_budget_tokens", json!(0)),
        ("reasoning_format", json!("none")),
    ] {
        server.assert_refuses(CHAT, &question(json!({name: value})), &format!("`{name}` is not supported"));
    }
}

#[test]
fn the_penalties_see_only_their_window() {
    // Every logit of this model is 0 but the end token's, so the biases and the penalties alone decide.
    let (server, _model) = saying(&[]);
    let text = |path, fields| {
        let biased = json!({"logit_bias": {"1": -100, "3": 4, "4": 3.5, "5": 3, "6": 2.5}, "max_tokens": 8});
        let reply = server.json(path, &with(&biased, fields));
        let text = reply.pointer("/choices/0/text").or(reply.pointer("/output/0/content/0/text"));
        text.and_then(Value::as_str).unwrap_or_else(|| panic!("{reply}")).to_owned()
    };
    let spelled = |tokens: [u32; 8]| server.json("/detokenize", &json!({"tokens": tokens}))["content"].take();
    let cases = [(-1, [3, 4, 5, 6, 3, 3, 3, 3]), (1, [3, 4, 3, 4, 3, 4, 3, 4]), (2, [3, 4, 5, 3, 4, 5, 3, 4])];
    for (window, tokens) in cases {
        for (path, source) in [(COMPLETIONS, "prompt"), (RESPONSES, "input")] {
            let fields = json!({source: "a", "presence_penalty": 2, "repeat_last_n": window});
            assert_eq!(text(path, fields), spelled(tokens), "{path}, {window}");
        }
    }
}

#[test]
fn a_repetition_penalty_forgets_the_prompt_and_the_reply() {
    // The token 275 has a logit of 40 unless it is the last, and so beats the token 3 only without the penalty.
    let (server, _model) = saying(&["Ho"]);
    let body = json!({"logit_bias": {"1": -100, "3": 30}, "max_tokens": 6, "repeat_penalty": 2});
    let cases = [
        ([3, 3, 3], -1, "Ho!!!!!"),
        ([275, 3, 3], -1, "!!!!!!"),
        ([275, 3, 3], 2, "Ho!!Ho!!"),
        ([3, 275, 3], 2, "!Ho!!Ho!"),
    ];
    for (prompt, window, text) in cases {
        let reply = server.json(COMPLETIONS, &with(&body, json!({"prompt": prompt, "repeat_last_n": window})));
        assert_eq!(reply["choices"][0]["text"], text, "{prompt:?}, {window}");
    }

    // Without a bias, a reply that runs alone would otherwise keep its penalty on the device.
    let (server, windowed) = (Server::start("chat"), json!({"repeat_penalty": 1.5, "repeat_last_n": 2}));
    let text = |fields| content(&server, with(&windowed, fields));
    assert_eq!(text(json!({})), text(json!({"logit_bias": {"3": 0}})));
    assert_ne!(text(json!({})), text(json!({"repeat_last_n": -1})));
}

#[test]
fn an_order_of_samplers_is_refused_only_where_it_matters() {
    let server = Server::start("chat");
    let llama_cpp = json!({"samplers": ["penalties", "dry", "top_k", "top_p", "min_p", "temperature"], "seed": 1});
    let ours = json!({"samplers": ["temperature", "top_p"], "temperature": 0.7, "top_p": 0.9});
    for fields in [
        json!({"top_p": 0.9}),
        json!({"temperature": 0.7, "top_k": 5}),
        json!({"temperature": 1, "top_p": 0.9}),
        ours.clone(),
    ] {
        let fields = with(&llama_cpp, fields);
        assert_eq!(content(&server, fields.clone()), content(&server, with(&fields, json!({"samplers": null}))));
    }
    for fields in [with(&ours, llama_cpp), with(&ours, json!({"repeat_penalty": 1.1}))] {
        server.assert_refuses(CHAT, &question(fields), "`samplers` must be left out");
    }
}

#[test]
fn results_follow_the_order_of_their_calls() {
    let model = with_template(
        "{% if messages[0].content == 'Go.' %}{{ raise_exception(messages[2:] | map(attribute='content') | map('last') | join(' ')) }}{% endif %}",
    );
    let server = Server::start(&model.path().display().to_string());
    let (user, calls, results) = (json!({"role": "user", "content": "Go."}), ["a", "b", "c"], ["c", "a", "b"]);

    let asked = calls.map(|id| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}}));
    let mut messages = vec![user.clone(), json!({"role": "assistant", "tool_calls": asked})];
    messages.extend(results.map(|id| json!({"role": "tool", "tool_call_id": id, "content": id})));
    server.assert_refuses(CHAT, &json!({"messages": messages}), "a b c");

    let mut input = vec![user.clone()];
    input.extend(calls.map(|id| json!({"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"})));
    input.extend(results.map(|id| json!({"type": "function_call_output", "call_id": id, "output": id})));
    server.assert_refuses(RESPONSES, &json!({"input": input}), "a b c");

    let asked = calls.map(|id| json!({"type": "tool_use", "id": id, "name": "f", "input": {}}));
    let given = results.map(|id| json!({"type": "tool_result", "tool_use_id": id, "content": id}));
    let messages = json!([user, {"role": "assistant", "content": asked}, {"role": "user", "content": given}]);
    server.assert_refuses(MESSAGES, &json!({"messages": messages}), "a b c");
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
