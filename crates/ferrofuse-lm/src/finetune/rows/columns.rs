//! What the fields of a data file stand for: by their usual names, or as the user says.

use std::str::FromStr;

use serde_json::Value;

use crate::finetune::invalid;
use crate::{Error, Result};

/// A part of an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Ids,
    Messages,
    Prompt,
    /// What an instruction is about, as in Alpaca. It follows the prompt.
    Input,
    Completion,
    Text,
    System,
    Tools,
    Variables,
}

/// The usual names of each part. Where a row has several, the first one counts.
const NAMES: [(Part, &[&str]); 9] = [
    (Part::Ids, &["input_ids"]),
    (Part::Messages, &["messages", "conversations", "conversation"]),
    (Part::Prompt, &["prompt", "instruction", "question", "query", "problem", "user"]),
    (Part::Input, &["input", "context"]),
    (Part::Completion, &["completion", "output", "response", "solution", "answer", "reply", "target", "assistant"]),
    (Part::Text, &["text"]),
    (Part::System, &["system", "system_prompt", "system_message"]),
    (Part::Tools, &["tools"]),
    (Part::Variables, &["chat_template_kwargs"]),
];

/// The last words of names whose value says whether or how much an example is to be learnt, as in `is_correct`.
const LABEL_SUFFIXES: &str = "chosen correct label labels loss mask masked preferred rejected reward trainable weight";
/// Whole names of that kind, and of a request's options.
const LABEL_NAMES: &str = "enable_thinking kto_tag tool_choice";
/// The last words of names whose value is more of an example's content, as in `gold_answer`, unless it is a count.
const CONTENT_SUFFIXES: &str = "answer answers audio audios choices completion completions context contexts conversation \
    conversations cot document documents explanation functions history image images input inputs instruction \
    instructions message messages options output outputs passage prompt query question rationale reasoning reply \
    response responses solution system target targets text thinking thought thoughts tools video videos";

/// Which fields hold the parts of an example, where the data does not have the usual names.
///
/// It is parsed from a list such as `prompt=q,completion=a,ignore=label`. The parts are `prompt`, `completion`, `text`,
/// `messages` and `system`. Texts that are named for the same part are joined, in order, by a blank line.
#[derive(Clone, Debug, Default)]
pub struct Columns {
    named: Vec<(Part, String)>,
    ignored: Vec<String>,
}

impl FromStr for Columns {
    type Err = Error;

    fn from_str(list: &str) -> Result<Columns> {
        let mut columns = Columns::default();
        for entry in list.split(',') {
            let (part, name) = entry.split_once('=').map_or(("", String::new()), |(part, name)| (part, key(name)));
            let part = match part.trim() {
                _ if name.is_empty() => return Err(invalid(format!("`{entry}` is not of the form PART=NAME"))),
                _ if columns.ignores(&name) || columns.named.iter().any(|(_, other)| *other == name) => {
                    return Err(invalid(format!("`{name}` is named twice")));
                }
                "ignore" => {
                    columns.ignored.push(name);
                    continue;
                }
                "prompt" => Part::Prompt,
                "completion" => Part::Completion,
                "text" => Part::Text,
                "messages" => Part::Messages,
                "system" => Part::System,
                other => {
                    return Err(invalid(format!(
                        "`{other}` is not prompt, completion, text, messages, system or ignore"
                    )));
                }
            };
            columns.named.push((part, name));
        }
        Ok(columns)
    }
}

impl Columns {
    /// Whether a field holds a part of an example.
    pub(crate) fn knows(&self, name: &str) -> bool {
        self.part(&key(name)).is_some()
    }

    pub(super) fn ignores(&self, key: &str) -> bool {
        self.ignored.iter().any(|ignored| ignored == key)
    }

    /// The keys that the user has named for parts, in order.
    pub(super) fn named(&self) -> impl Iterator<Item = (Part, &str)> {
        self.named.iter().map(|(part, key)| (*part, key.as_str()))
    }

    /// The part that a key stands for.
    pub(super) fn part(&self, key: &str) -> Option<Part> {
        let usual = || NAMES.iter().find(|(_, names)| names.contains(&key)).map(|&(part, _)| part);
        self.named().find(|&(_, named)| named == key).map(|(part, _)| part).or_else(usual)
    }
}

impl Part {
    pub(super) fn usual_names(self) -> &'static [&'static str] {
        NAMES.iter().find(|&&(part, _)| part == self).map_or(&[], |&(_, names)| names)
    }
}

/// A field's name in the form in which names are compared: `System Prompt` and `systemPrompt` are `system_prompt`.
pub(super) fn key(name: &str) -> String {
    let mut key = String::new();
    let mut follows_lowercase = false;
    for letter in name.trim().chars() {
        if follows_lowercase && letter.is_uppercase() {
            key.push('_');
        }
        follows_lowercase = letter.is_lowercase();
        key.extend(if matches!(letter, ' ' | '-') { '_' } else { letter }.to_lowercase());
    }
    key
}

/// Whether a field that holds no known part may still change what its row means. Others are metadata.
pub(super) fn may_matter(key: &str, value: &Value) -> bool {
    let is_count = |text: &str| text.parse::<f64>().is_ok() || text.to_lowercase().parse::<bool>().is_ok();
    let is_content = value.is_array() || value.is_object() || value.as_str().is_some_and(|text| !is_count(text));
    is_label(key) || (is_content && (is_among(last_word(key), CONTENT_SUFFIXES) || key == "reasoning_content"))
}

/// Whether a field says whether or how its row or message is to be learnt.
pub(super) fn is_label(key: &str) -> bool {
    is_among(last_word(key), LABEL_SUFFIXES) || is_among(key, LABEL_NAMES)
}

/// The last word of a key, without the number or the letter of `answer2` and `response_b`.
fn last_word(key: &str) -> &str {
    let mut words = key.rsplit('_').map(|word| word.trim_end_matches(|letter: char| letter.is_ascii_digit()));
    words.find(|word| word.len() > 1).unwrap_or_default()
}

fn is_among(word: &str, words: &str) -> bool {
    words.split_whitespace().any(|known| known == word)
}
