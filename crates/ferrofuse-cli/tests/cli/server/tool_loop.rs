//! An agent's loop through each API computes little but what is new in each turn.

use serde_json::{Value, json};

use super::scripted::{chat_tide, messages_tide, random, responses_tide};
use super::{CHAT, MESSAGES, RESPONSES, Server, with};

const TURNS: usize = 30;

/// Makes a request for a history, adds the call and its result, and gives the cached tokens and all of the prompt.
type Turn = fn(&Server, &mut Vec<Value>, &str) -> [Value; 2];

fn ask(server: &Server, path: &str, fields: Value) -> Value {
    server.json(path, &with(&json!({"cache_salt": path, "reasoning_effort": "none"}), fields))
}

fn chat(server: &Server, history: &mut Vec<Value>, result: &str) -> [Value; 2] {
    let reply = ask(server, CHAT, json!({"messages": history, "tools": [chat_tide()], "tool_choice": chat_tide()}));
    let (message, usage) = (&reply["choices"][0]["message"], &reply["usage"]);
    let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result});
    history.extend([message.clone(), result]);
    [usage["prompt_tokens_details"]["cached_tokens"].clone(), usage["prompt_tokens"].clone()]
}

fn responses(server: &Server, history: &mut Vec<Value>, result: &str) -> [Value; 2] {
    let body = json!({"input": history, "tools": [responses_tide()], "tool_choice": responses_tide()});
    let reply = ask(server, RESPONSES, body);
    let (call, usage) = (&reply["output"][0], &reply["usage"]);
    history
        .extend([call.clone(), json!({"type": "function_call_output", "call_id": call["call_id"], "output": result})]);
    [usage["input_tokens_details"]["cached_tokens"].clone(), usage["input_tokens"].clone()]
}

fn messages(server: &Server, history: &mut Vec<Value>, result: &str) -> [Value; 2] {
    let body =
        json!({"messages": history, "tools": [messages_tide()], "tool_choice": {"type": "tool", "name": "tide"}});
    let reply = ask(server, MESSAGES, body);
    let result = json!({"type": "tool_result", "tool_use_id": reply["content"][0]["id"], "content": result});
    history.extend([
        json!({"role": "assistant", "content": reply["content"]}),
        json!({"role": "user", "content": [result]}),
    ]);
    let [cached, fresh] = ["cache_read_input_tokens", "input_tokens"].map(|key| reply["usage"][key].as_u64().unwrap());
    [cached.into(), (cached + fresh).into()]
}

fn assert_reuses_prompts(model: &str) {
    let (server, _model) = random(model);
    for turn in [chat as Turn, responses, messages] {
        let (mut history, mut earlier) = (vec![json!({"role": "user", "content": "Watch a tide. ".repeat(100)})], 0.0);
        for index in 0..TURNS {
            let [cached, prompt] = turn(&server, &mut history, &format!("{index} m")).map(|n| n.as_f64().unwrap());
            // The template opens a reply in another way than it writes a past one.
            let is_reused = cached > 0.9 * prompt && cached + 32.0 > earlier;
            assert!(if index == 0 { cached == 0.0 } else { is_reused }, "turn {index}: {cached} of {prompt}");
            earlier = prompt;
        }
    }
}

#[test]
fn a_dense_model_reuses_nine_tenths_of_each_prompt() {
    assert_reuses_prompts("qwen3");
}

#[test]
fn a_hybrid_model_reuses_nine_tenths_of_each_prompt() {
    assert_reuses_prompts("qwen3.5");
}
