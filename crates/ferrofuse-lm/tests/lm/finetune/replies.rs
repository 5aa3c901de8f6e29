//! Each reply is learnt after its real prompt, with all of its text, up to a token that stops the model.

use std::fs;

use ferrofuse_lm::finetune::Dataset;
use ferrofuse_lm::{ChatFormat, Conversation, Result, Tokenizer};
use serde_json::{Value, json};

use super::{PLAIN, base, examples, load, load_for};
use crate::fixtures::{assert_fails, copy, edit, folder, generator};

/// The text that each example teaches. It leaves out special tokens.
fn learnt(data: &Dataset) -> Vec<String> {
    let tokenizer = Tokenizer::load(folder("chat")).unwrap();
    let text = |(tokens, counts): (&[u32], Vec<bool>)| {
        let kept: Vec<u32> = tokens.iter().zip(counts).filter_map(|(&token, counts)| counts.then_some(token)).collect();
        tokenizer.decode(&kept).unwrap()
    };
    data.examples().map(text).collect()
}

fn chat(turns: &[(&str, &str)]) -> Value {
    json!({"messages": Vec::from_iter(turns.iter().map(|(role, content)| json!({"role": role, "content": content})))})
}

fn read(template: &str, row: Value) -> Result<Vec<String>> {
    examples(template, "data.jsonl", row.to_string(), "")
}

/// A template that writes `reply` for each of the model's messages `m`, and `opening` for a prompt.
fn template(reply: &str, opening: &str) -> String {
    let turn = format!("{{% if m.role == 'assistant' %}}{reply}{{% else %}}[{{{{ m.content }}}}]{{% endif %}}");
    format!("{{% for m in messages %}}{turn}{{% endfor %}}{{{{ '{opening}' if add_generation_prompt }}}}")
}

#[test]
fn only_replies_are_learnt() {
    let chat = |first_reply: &str| {
        let turns = [("user", "Hi"), ("assistant", first_reply), ("user", "Bye"), ("assistant", "So long")];
        json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))}).to_string()
    };
    assert_eq!(learnt(&load(chat("Hello")).unwrap()), ["Hello\nSo long\n"]);
    // This template drops the reasoning of earlier turns, so each reply needs a sequence of its own.
    assert_eq!(learnt(&load(chat("<think>hm</think>Hello")).unwrap()), ["So long\n", "<think>hm</think>Hello\n"]);

    let pair = r#"{"prompt": "Q:", "completion": "A"}"#;
    assert_eq!(learnt(&load(pair).unwrap()), ["A\n"]);
    let plain = copy("chat");
    fs::remove_file(plain.path().join("chat_template.jinja")).unwrap();
    assert_eq!(learnt(&load_for(plain.path(), pair).unwrap()), ["A"]);

    let text = load(r#"{"text": "All of it"}"#).unwrap();
    let tokens = text.examples().next().unwrap().0;
    assert_eq!((learnt(&text), tokens[0], tokens[tokens.len() - 1]), (vec!["All of it".to_owned()], 0, 1));
}

#[test]
fn a_reply_with_a_weight_of_0_is_only_context() {
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Go away", "weight": 0},
        {"role": "user", "content": "Oh"},
        {"role": "assistant", "content": "Sorry", "weight": 1},
    ]);
    assert_eq!(learnt(&load(json!({"messages": messages}).to_string()).unwrap()), ["Sorry\n"]);
}

#[test]
fn openais_spellings_train_on_the_same_tokens() {
    let record = |role: &str, arguments: serde_json::Value| {
        let call = json!({"type": "function", "function": {"name": "w", "arguments": arguments}});
        let messages = json!([
            {"role": role, "content": "Be brief"},
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": null, "tool_calls": [call]},
        ]);
        json!({"messages": messages, "tools": [{"type": "function", "function": {"name": "w"}}]}).to_string()
    };
    let turns = |calls: &str| {
        format!("{{% for m in messages %}}{{{{ m.role }}}}:{{{{ m.content }}}}{calls};{{% endfor %}}")
            + "{{ 'assistant:' if add_generation_prompt }}"
    };
    let with_tools =
        "{{ tools | tojson }}".to_owned() + &turns("{{ m.tool_calls[0].function | tojson if m.tool_calls }}");
    let in_plain_text = "<tool_call>\n{\"name\": \"w\", \"arguments\": {\"city\":\"Oslo\"}}\n</tool_call>";
    for (template, reply) in
        [(with_tools, r#"{"name": "w", "arguments": {"city": "Oslo"}}"#), (turns(""), in_plain_text)]
    {
        let base = copy("chat");
        fs::write(base.path().join("chat_template.jinja"), template).unwrap();
        let plain = load_for(base.path(), record("system", json!({"city": "Oslo"}))).unwrap();
        let openai = load_for(base.path(), record("developer", json!(r#"{ "city":"Oslo" }"#))).unwrap();
        assert!(openai.examples().eq(plain.examples()));
        assert_eq!(learnt(&openai), [reply]);
    }
}

#[test]
fn a_system_text_that_only_the_last_question_gets_is_in_each_prompt() {
    let moving = "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %} {{ m.content }}</s>\
        {% else %}[{{ messages[0].content ~ ': ' if loop.last and messages[0].role == 'system' }}{{ m.content }}]\
        {% endif %}{% endfor %}";
    let row = chat(&[("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", "R"), ("assistant", "B")]);
    assert_eq!(read(moving, row.clone()).unwrap(), ["[Q] A</s>[S: R]« B</s>»", "[S: Q]« A</s>»"]);
    assert_fails(
        read(&PLAIN.replace("in messages", "in messages if m.role != 'system'"), row),
        "leaves out the system",
    );
}

#[test]
fn the_prompt_has_the_tokens_that_a_server_would_give() {
    let strict = PLAIN.replace("<turn>{{", "{{ raise_exception('no') if m.role == 'system' }}<turn>{{");
    // The tokenizer would join this prompt's last letter to the reply's first.
    let joining = template("t{{ m.content }}</s>", "t");
    for template in [strict, joining] {
        let (base, row) = (base(&template), chat(&[("system", "S"), ("user", "Q"), ("assistant", "he end")]));
        let mut conversation = Conversation::default();
        conversation.messages = serde_json::from_value(json!(row["messages"].as_array().unwrap()[..2])).unwrap();
        let prompt = ChatFormat::new(&generator(base.path())).request(&conversation).unwrap().0.prompt;
        let data = load_for(base.path(), row.to_string()).unwrap();
        let (tokens, mask) = data.examples().next().unwrap();
        assert_eq!(tokens[..mask.iter().position(|&counts| counts).unwrap()], prompt);
        assert_eq!(learnt(&data), ["he end"]);
    }
    assert_eq!(read("", json!({"prompt": "In t", "completion": "he end"})).unwrap(), ["<s>In t«he end</s>»"]);
}

#[test]
fn a_completion_gets_no_space_from_a_tokenizer_that_starts_texts_with_one() {
    let base = base("");
    let marks = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    let vocab = json!({"<s>": 0, "</s>": 1, "<turn>": 2, "▁": 3, "a": 4, "b": 5, "ab": 6, "\n": 7});
    let model = json!({"type": "BPE", "vocab": vocab, "merges": [["a", "b"]]});
    edit(&base, "tokenizer.json", json!({"pre_tokenizer": marks, "decoder": marks, "model": model}));
    let data = load_for(base.path(), r#"{"prompt": "a", "completion": "bab"}"#).unwrap();
    assert!(data.examples().eq([(&[0, 3, 4, 5, 6, 1][..], vec![false, false, false, true, true, true])]));
}

#[test]
fn reasoning_is_learnt_where_the_prompt_has_room_for_it() {
    let dropping = "A:{{ m.content.split('</think>')[-1] }}</s>";
    let answer = |fields: Value| json!({"prompt": "Q", "completion": fields});
    let inline = answer(json!("<think>\nHm.\n</think>\n\nYes"));
    let apart = answer(json!({"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}));
    let opened = template(dropping, "A:<think>\\n");
    for row in [&inline, &apart, &answer(json!({"role": "assistant", "content": "Yes", "thinking": "Hm."}))] {
        assert_eq!(read(&opened, row.clone()).unwrap(), ["[Q]A:<think>\n«Hm.\n</think>\n\nYes</s>»"]);
        assert_eq!(read(&template(dropping, "A:"), row.clone()).unwrap(), ["[Q]A:«<think>\nHm.\n</think>\n\nYes</s>»"]);
        assert_fails(read(&template(dropping, "A:<think></think>"), row.clone()), "line 1: the reply has reasoning");
    }
    assert_eq!(read(&opened, answer(json!("Yes"))).unwrap(), ["[Q]A:<think>\n«\n</think>\n\nYes</s>»"]);
    assert_fails(read(PLAIN, apart), "no place for the reply's reasoning");

    let row = json!({"prompt": "Q", "completion": "Yes", "chat_template_kwargs": {"enable_thinking": false}});
    assert!(load(row.to_string()).unwrap().preview().ends_with("<think></think>\n⟦Yes</s>\n⟧"));
}

#[test]
fn a_reply_that_the_template_cannot_hold_is_refused() {
    let calls = |count: usize| vec![json!({"function": {"name": "tide", "arguments": {}}}); count];
    let row = |content: &str, count: usize| json!({"prompt": "Q", "completion": {"role": "assistant", "content": content, "tool_calls": calls(count)}});
    let one_call = "{{ tools or '' }}".to_owned()
        + &template("{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}</s>", "");
    assert_eq!(read(&one_call, row("", 1)).unwrap(), ["[Q]«tide</s>»"]);
    assert_fails(read(&one_call, row("Wait.", 1)), "line 1: the chat template leaves out some of the reply's text");
    assert_fails(read(&one_call, row("", 2)), "line 1: the chat template cannot write all of the reply's tool calls");
    assert_fails(read(&template("A:{{ m.content }}</s>", "B:"), row("Yes", 0)), "line 1: the chat template opens");
    assert_fails(read(PLAIN, row("Yes</s> and no", 0)), "line 1: the model would stop at `</s>`");
    assert_eq!(read(&one_call, row("Yes</s>", 0)).unwrap(), ["[Q]«Yes</s>»"]);
}

#[test]
fn a_reply_ends_with_a_token_that_stops_the_model() {
    let row = chat(&[("user", "Q"), ("assistant", "A"), ("user", "R"), ("assistant", "B")]);
    let read = |reply: &str| read(&template(reply, ""), row.clone()).unwrap();
    assert_eq!(read("{{ m.content }}; "), ["[Q]A; [R]«B</s>»", "[Q]«A</s>»"]);
    assert_eq!(read("{{ m.content }}<turn>"), ["[Q]«A<turn>»[R]«B<turn>»"]);
    assert_eq!(read("{{ m.content }}</s>Next:"), ["[Q]«A</s>»Next:[R]«B</s>»"]);

    let endless = base("");
    edit(&endless, "tokenizer_config.json", json!({"eos_token": null}));
    let pair = r#"{"prompt": "Q", "completion": "A"}"#;
    assert_eq!(load_for(endless.path(), pair).unwrap().preview(), "<s>Q⟦A</s>⟧");
    edit(&endless, "config.json", json!({"eos_token_id": null}));
    assert_fails(load_for(endless.path(), pair), "no end token");
}

#[test]
fn text_that_was_formatted_beforehand_is_not_formatted_again() {
    assert_eq!(read(PLAIN, json!({"text": "<s>Otters nap.</s>\n"})).unwrap(), ["<s>«Otters nap.</s>\n»"]);
    assert_eq!(read("", json!({"prompt": "<s>Q", "completion": "A</s>"})).unwrap(), ["<s>Q«A</s>»"]);
    let formatted = json!({"prompt": "<turn>user:Q</s><turn>assistant:", "completion": "A"});
    assert_eq!(read(PLAIN, formatted).unwrap(), [super::pair("Q", "A")]);
}

#[test]
fn the_preview_is_short_and_holds_no_control_characters() {
    let preview = |row: Value| load_for(base(PLAIN).path(), row.to_string()).unwrap().preview().to_owned();
    assert_eq!(preview(json!({"text": "\u{1b}[2Jé\r\n."})), "<s>⟦\\u{1b}[2Jé\\r\n.</s>⟧");
    assert_eq!(preview(json!({"input_ids": [5, 6, 7]})), "5 ⟦6 7 ⟧");
    let long = preview(json!({"text": "x".repeat(996)}));
    assert!(long.contains("x … 400 more characters … x") && long.ends_with("x</s>⟧"), "{long}");
}

#[test]
fn reasoning_is_learnt_between_the_tags_of_the_templates_dialect() {
    // As Gemma 4's template does, this closes the channel in a prompt, and leaves it out of a conversation.
    let closed = "{{ '<|channel>thought\n<channel|>' if add_generation_prompt and not enable_thinking }}";
    let gemma = template("{{ m.content }}</s>", "") + closed;
    let mut row = chat(&[("user", "q"), ("assistant", "a")]);
    assert_eq!(read(&gemma, row.clone()).unwrap(), ["[q]<|channel>thought\n<channel|>«a</s>»"]);
    (row["messages"][1]["reasoning"], row["chat_template_kwargs"]) = ("r".into(), json!({"enable_thinking": true}));
    assert_eq!(read(&gemma, row).unwrap(), ["[q]«<|channel>thought\nr\n<channel|>a</s>»"]);
}
