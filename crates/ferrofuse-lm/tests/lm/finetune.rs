//! Data files, and training on them.

use std::fs;
use std::path::Path;

use ferrofuse::DType;
use ferrofuse_lm::finetune::{DataOptions, Dataset, Existing, RunFolder, Settings, Trainer};
use ferrofuse_lm::{LoadOptions, Model, Result, Tokenizer};
use serde_json::json;
use tempfile::TempDir;

use crate::fixtures::{assert_close, assert_fails, copy, edit, folder, in_f32, model, reference};

fn load_for(base: &Path, bytes: impl AsRef<[u8]>) -> Result<Dataset> {
    let scratch = TempDir::new().unwrap();
    fs::write(scratch.path().join("data"), bytes).unwrap();
    Dataset::load(scratch.path().join("data"), base, &DataOptions::new(&Model::load(base, &in_f32())?))
}

fn load(bytes: impl AsRef<[u8]>) -> Result<Dataset> {
    load_for(&folder("chat"), bytes)
}

/// The text that each example teaches. It leaves out special tokens.
fn learnt(data: &Dataset) -> Vec<String> {
    let tokenizer = Tokenizer::load(folder("chat")).unwrap();
    let text = |(tokens, counts): (&[u32], Vec<bool>)| {
        let kept: Vec<u32> = tokens.iter().zip(counts).filter_map(|(&token, counts)| counts.then_some(token)).collect();
        tokenizer.decode(&kept).unwrap()
    };
    data.examples().map(text).collect()
}

/// The start of a model's reference tokens as an example, once for each length.
fn prefixes(name: &str, lengths: &[usize]) -> Dataset {
    let tokens = reference(name).0;
    let lines: Vec<String> = lengths.iter().map(|&length| json!({"input_ids": tokens[..length]}).to_string()).collect();
    load_for(&folder(name), lines.join("\n")).unwrap()
}

fn quick(batch: usize) -> Settings {
    let mut settings = Settings::default();
    (settings.batch, settings.learning_rate) = (batch, 0.01);
    settings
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
        "{{ tools | tojson }}".to_owned() + &turns("{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls }}");
    let in_plain_text = "<tool_call>\n{\"name\": \"w\", \"arguments\": {\"city\":\"Oslo\"}}\n</tool_call>;";
    for (template, reply) in [(with_tools, r#"{"city": "Oslo"};"#), (turns(""), in_plain_text)] {
        let base = copy("chat");
        fs::write(base.path().join("chat_template.jinja"), template).unwrap();
        let plain = load_for(base.path(), record("system", json!({"city": "Oslo"}))).unwrap();
        let openai = load_for(base.path(), record("developer", json!(r#"{ "city":"Oslo" }"#))).unwrap();
        assert!(openai.examples().eq(plain.examples()));
        assert_eq!(learnt(&openai), [reply]);
    }
}

#[test]
fn the_layout_of_the_file_changes_nothing() {
    let clean = fs::read_to_string(folder("fact.jsonl")).unwrap();
    let array = format!("[{}]", clean.trim_end().replace('\n', ","));
    let pretty = format!("{:#}", serde_json::from_str::<serde_json::Value>(&array).unwrap());
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [format!("\u{feff}{clean}"), clean.replace('\n', "\r\n"), clean.replace('\n', "\n \n"), array, pretty];
    let expected = load(&clean).unwrap();
    assert_eq!(expected.examples().len(), 4);
    for variant in texts.map(String::into_bytes).into_iter().chain([utf16, clean.trim_end().into()]) {
        assert!(load(variant).unwrap().examples().eq(expected.examples()));
    }
}

#[test]
fn a_bad_line_is_named() {
    let long = json!({"text": "x".repeat(2000)}).to_string();
    let reply = |reply: serde_json::Value| json!({"prompt": "?", "completion": [reply]}).to_string();
    let weighted = reply(json!({"role": "assistant", "content": "!", "weight": 0.5}));
    let call = reply(json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}));
    let lines: [(&[u8], &str); 13] = [
        (br#"{"text": "cut"#, "this is not valid JSON"),
        (b"{\"text\": \"caf\xe9\"}", "the text is not UTF-8"),
        (br#"{"question": "?"}"#, "an example is an object with"),
        (br#"{"text": 7}"#, "`text` must be a string"),
        (br#"{"text": ""}"#, "the text to learn is empty"),
        (br#"{"messages": [{"role": "user", "content": "?"}]}"#, "there is no `assistant` message"),
        (br#"{"messages": [{"role": "bot", "content": "!"}]}"#, "`messages[0]` must have the role"),
        (br#"{"prompt": "?", "completion": ""}"#, "the reply to learn is empty"),
        (weighted.as_bytes(), "a reply's `weight` must be 0 or 1"),
        (call.as_bytes(), "the arguments of a tool call to learn are not a JSON object"),
        (br#"{"input_ids": [1, 2, 0], "attention_mask": [1, 1, 0]}"#, "`attention_mask` leaves tokens out"),
        (br#"{"input_ids": [1, 9999]}"#, "the token 9999 is outside"),
        (long.as_bytes(), "its 2002 tokens are more than the limit of 1024"),
    ];
    for (line, problem) in lines {
        let file = [b"{\"text\": \"a\"}\r\n\r\n", line, b"\n{\"text\": \"b\"}\n"].concat();
        assert_fails(load(file), &format!("line 3: {problem}"));
    }
    assert_fails(load("[\n{\"text\": \"a\"},\n{}]"), "line 3: an example");
    assert_fails(load("[{\"text\": \"a\"},"), "ends before its array");
    assert_fails(load("\n"), "no examples");
}

#[test]
fn the_first_loss_follows_from_transformers_logits_whatever_the_padding() {
    for name in ["llama", "qwen3.5", "qwen3.5-moe"] {
        let (model, (tokens, logits), lengths) = (model(name), reference(name), [5, 40]);
        let surprise =
            |(row, &next): (&[f32], &u32)| row.iter().map(|x| x.exp()).sum::<f32>().ln() - row[next as usize];
        let each: Vec<f32> = logits.chunks(model.vocabulary()).zip(&tokens[1..]).map(surprise).collect();
        let counted: Vec<f32> = lengths.iter().flat_map(|length| &each[..length - 1]).copied().collect();

        let mut trainer = Trainer::new(&model, prefixes(name, &lengths), &quick(2)).unwrap();
        let losses: Vec<f32> = (0..12).map(|_| trainer.step().unwrap().loss).collect();
        assert_close(&losses[..1], &[counted.iter().sum::<f32>() / counted.len() as f32]);
        assert!(losses[11] < 0.8 * losses[0], "{name}: {losses:?}");
    }
}

#[test]
fn half_and_quantised_models_learn() {
    let wide = copy("llama");
    edit(&wide, "config.json", json!({"hidden_size": 64, "intermediate_size": 64}));
    for (dtype, bits) in [(DType::BF16, None), (DType::F16, None), (DType::BF16, Some(4))] {
        let mut options = LoadOptions::default();
        (options.dtype, options.bits, options.random_weights) = (Some(dtype), bits, true);
        let model = Model::load(wide.path(), &options).unwrap();
        let mut trainer = Trainer::new(&model, prefixes("llama", &[16]), &quick(1)).unwrap();
        let losses: Vec<f32> = (0..20).map(|_| trainer.step().unwrap().loss).collect();
        assert!(losses[19] < 0.5 * losses[0], "{dtype} {bits:?}: {losses:?}");
    }
}

#[test]
fn a_saved_adapter_gives_the_loss_that_training_had_reached() {
    let (mut options, out) = (in_f32(), TempDir::new().unwrap());
    options.adapter = Some(folder("adapters/llama"));
    let start = |options: &LoadOptions| {
        Trainer::new(&Model::load(folder("llama"), options).unwrap(), prefixes("llama", &[16]), &quick(1)).unwrap()
    };
    let mut trainer = start(&options);
    let run = RunFolder::open(out.path(), Existing::Refuse, &mut trainer).unwrap();
    assert_fails(RunFolder::open(out.path(), Existing::Overwrite, &mut trainer), "another run is using");
    trainer.step().unwrap();
    run.save(&trainer, "llama").unwrap();
    options.adapter = Some(out.path().to_owned());
    assert_close(&[start(&options).step().unwrap().loss], &[trainer.step().unwrap().loss]);
}
