//! Published chat templates and vocabularies. They stay out of the repository, so these tests are run by hand:
//!
//! ```sh
//! python scripts/record_templates.py path/to/llama.cpp /tmp/templates.json
//! LLAMA_CPP=path/to/llama.cpp TEMPLATES=/tmp/templates.json cargo test -p ferrofuse-lm --test lm published -- --ignored
//! ```

use std::fs;
use std::path::PathBuf;

use ferrofuse_lm::{ChatOptions, ChatTemplate, Conversation, Message, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::chat::assert_splits;
use crate::dialects::{GEMMA_TOKENS, HARMONY_TOKENS};
use crate::fixtures::{edit, folder_with_tokens, generator, read_json};

#[derive(Deserialize)]
struct Record {
    name: String,
    source: String,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    messages: Vec<Message>,
    variables: Map<String, Value>,
    opens_reply: bool,
    /// `None` where the template refuses the conversation.
    text: Option<String>,
    reply: Option<Reply>,
}

/// The last message as the template writes it.
#[derive(Deserialize)]
struct Reply {
    text: String,
    parts: Value,
}

fn path_in(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}")).into()
}

fn records() -> Vec<Record> {
    Vec::deserialize(read_json(&path_in("TEMPLATES"))).unwrap()
}

#[test]
#[ignore = "needs a record of published templates"]
fn templates_render_as_in_transformers() {
    for Record { name, source, cases } in records() {
        let template = ChatTemplate::new(&source, &[("bos_token", "<s>"), ("eos_token", "</s>")]);
        for (index, case) in cases.iter().enumerate() {
            let mut options = ChatOptions::default();
            (options.variables, options.add_generation_prompt) = (case.variables.clone(), case.opens_reply);
            let text = template.render(&case.messages, &options);
            assert_eq!(text.as_ref().ok(), case.text.as_ref(), "{name}, case {index}: {:?}", text.as_ref().err());
        }
        println!("{name}: {} renderings", cases.iter().filter(|case| case.text.is_some()).count());
    }
}

#[test]
#[ignore = "needs a record of published templates"]
fn a_reply_that_a_template_writes_parses_into_its_message() {
    for Record { name, source, cases } in records() {
        let tokens: Vec<&str> = GEMMA_TOKENS.into_iter().chain(HARMONY_TOKENS).collect();
        let folder = folder_with_tokens(&source, &tokens, true);
        edit(&folder, "config.json", serde_json::json!({"max_position_embeddings": 16384}));
        let (generator, mut replies) = (generator(folder.path()), 0);
        for Case { mut messages, mut variables, reply, .. } in cases {
            let Some(reply) = reply else { continue };
            let mut conversation = Conversation::default();
            messages.pop();
            conversation.tools = Vec::deserialize(variables.remove("tools").unwrap()).unwrap();
            (conversation.messages, conversation.variables) = (messages, variables);
            assert_splits(&generator, &conversation, &reply.text, &reply.parts);
            replies += 1;
        }
        println!("{name}: {replies} replies");
        assert!(replies > 0);
    }
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn the_texts_of_llama_cpps_vocabulary_tests_get_its_ids() {
    let files = fs::read_dir(path_in("LLAMA_CPP").join("models")).unwrap().map(|entry| entry.unwrap().path());
    let inputs: Vec<PathBuf> = files.filter(|path| path.extension().is_some_and(|end| end == "inp")).collect();
    assert!(!inputs.is_empty());
    for input in inputs {
        let tokenizer = Tokenizer::load(input.with_extension("")).unwrap();
        let [texts, ids] = [input.clone(), input.with_extension("out")].map(|path| fs::read_to_string(path).unwrap());
        for (text, ids) in texts.split("\n__ggml_vocab_test__\n").zip(ids.lines()) {
            let ids: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode_verbatim(text).unwrap(), ids, "{input:?}: {text:?}");
        }
        println!("{}: {} texts", input.display(), ids.lines().count());
    }
}
