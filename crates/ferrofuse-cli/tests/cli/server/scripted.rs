//! Tiny models with a template for tools and reasoning, and some that always say the same.

use std::collections::BTreeMap;
use std::path::Path;

use ferrofuse::{Array, DType};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Server, with};
use crate::run::{changed, fixture, read_json};

/// That of the chat model's tokenizer.
const VOCABULARY: usize = 275;
const END_TOKEN: usize = 1;
const WIDTH: usize = 20;

const TEMPLATE: &str = r#"
{%- if tools %}<turn>tools {{ tools | tojson }}</s>{% endif %}
{%- for message in messages %}<turn>{{ message.role }} {{ message.tool_call_id or '' }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}<tool_call>{{ '\n' }}{{ call.function | tojson }}{{ '\n' }}</tool_call>{% endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}<turn>assistant {% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"#;

/// Reasoning, words and a call to `tide`, in pieces.
pub const CALLING: &[&str] = &[
    "<think>Look it",
    " up.</think>",
    "One moment.",
    "<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": ",
    "\"Leith\"}}\n</tool_call>",
];

pub fn tide_schema() -> Value {
    json!({"type": "object", "properties": {"port": {"const": "Leith"}}, "required": ["port"]})
}

pub fn chat_tide() -> Value {
    json!({"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": tide_schema()}})
}

pub fn responses_tide() -> Value {
    json!({"type": "function", "name": "tide", "description": "Tides.", "parameters": tide_schema(), "strict": false})
}

pub fn messages_tide() -> Value {
    json!({"name": "tide", "description": "Tides.", "input_schema": tide_schema()})
}

/// A fixture's architecture with random weights, the chat model's tokenizer and the template.
pub fn random(name: &str) -> (Server, TempDir) {
    let (config, sizes) =
        (read_json(&format!("{name}/config.json")), json!({"vocab_size": VOCABULARY, "eos_token_id": END_TOKEN}));
    let folder = changed(
        name,
        config.get("text_config").map_or(sizes.clone(), |text| json!({"text_config": with(text, sizes)})),
    );
    write_text(folder.path(), &[]);
    (Server::start(&format!("{} --random-weights --context 8192 --cache-memory 64M", folder.path().display())), folder)
}

/// A model whose reply is these pieces, a token each. It goes on after any piece that the prompt ends with.
pub fn saying(pieces: &[&str]) -> (Server, TempDir) {
    let (folder, vocabulary) = (TempDir::new().unwrap(), VOCABULARY + pieces.len());
    let config =
        with(&read_json("chat/config.json"), json!({"vocab_size": vocabulary, "max_position_embeddings": 4096}));
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    write_text(folder.path(), pieces);

    // The layers add nothing. An embedding says how many pieces have been said, and the head picks the next.
    let shards = ["1", "2"].map(|shard| fixture(&format!("chat/model-0000{shard}-of-00002.safetensors")));
    let tensors = shards.into_iter().flat_map(|shard| ferrofuse::io::load_safetensors(shard).unwrap());
    let mut tensors: BTreeMap<_, _> =
        tensors.map(|(name, tensor)| (name, Array::zeros(tensor.shape(), DType::F32))).collect();
    let (mut embeddings, mut head) = (vec![0.0f32; vocabulary * WIDTH], vec![0.0f32; vocabulary * WIDTH]);
    (0..vocabulary).for_each(|token| embeddings[token * WIDTH + (token + 1).saturating_sub(VOCABULARY)] = 1.0);
    (VOCABULARY..vocabulary).chain([END_TOKEN]).enumerate().for_each(|(said, token)| head[token * WIDTH + said] = 9.0);
    tensors.insert("model.embed_tokens.weight".to_owned(), Array::from_slice(&embeddings, &[vocabulary, WIDTH]));
    tensors.insert("lm_head.weight".to_owned(), Array::from_slice(&head, &[vocabulary, WIDTH]));
    tensors.insert("model.norm.weight".to_owned(), Array::ones(&[WIDTH], DType::F32));
    ferrofuse::io::save_safetensors(folder.path().join("model.safetensors"), &tensors).unwrap();
    (Server::start(&format!("{} --cache-memory 8M", folder.path().display())), folder)
}

fn write_text(folder: &Path, pieces: &[&str]) {
    let mut tokenizer = read_json("chat/tokenizer.json");
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for (id, piece) in (VOCABULARY..).zip(pieces) {
        added.push(with(&added[0], json!({"id": id, "content": piece, "special": false})));
    }
    std::fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    std::fs::copy(fixture("chat/tokenizer_config.json"), folder.join("tokenizer_config.json")).unwrap();
    std::fs::write(folder.join("chat_template.jinja"), TEMPLATE).unwrap();
}
