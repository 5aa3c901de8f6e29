//! Makes a model's tokenizer, chat template and end tokens from a GGUF file's metadata.

use std::collections::HashMap;

use ferrofuse::io::GgufValue;
use serde_json::{Value, json};

use super::{Metadata, object};
use crate::Result;
use crate::checkpoint::files::Object;

const TOKENS: &str = "tokenizer.ggml.tokens";
const NORMAL: i64 = 1;
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
/// No real piece of SentencePiece comes near this, and the work on one grows with the square of its length.
const MAX_PIECE_BYTES: usize = 256;

/// Control tokens that end a reply, although a file has only one or two keys to name such tokens with.
const END_TOKENS: [&str; 5] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];

const CONTRACTIONS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

pub(super) fn generation_config(metadata: Metadata) -> Result<Object> {
    let names = [("temp", "temperature"), ("top_k", "top_k"), ("top_p", "top_p"), ("min_p", "min_p")];
    let mut fields = metadata.fields("general.sampling", &names)?;
    fields.insert("do_sample".to_owned(), (!fields.is_empty()).into());
    fields.extend(metadata.fields("general.sampling", &[("penalty_repeat", "repetition_penalty")])?);

    let vocabulary = Vocabulary::read(metadata)?;
    let named = ["eos", "eot", "eom"].into_iter().filter_map(|name| vocabulary.special(name)).map(|(id, _)| id);
    let known = vocabulary.of_kinds(&[CONTROL]).filter(|(_, token)| END_TOKENS.contains(token)).map(|(id, _)| id);
    fields.insert("eos_token_id".to_owned(), named.chain(known).collect());
    Ok(fields)
}

pub(super) fn tokenizer_config(metadata: Metadata) -> Result<Object> {
    let vocabulary = Vocabulary::read(metadata)?;
    let mut fields = object(json!({"tokenizer_class": "PreTrainedTokenizerFast"}));
    for (name, field) in
        [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")]
    {
        fields.extend(vocabulary.special(name).map(|(_, token)| (field.to_owned(), token.into())));
    }
    let templates = match ["tokenizer.chat_template", "tokenizer.chat_template.tool_use"].map(|key| metadata.text(key))
    {
        [Some(plain), Some(tools)] => {
            json!([{"name": "default", "template": plain}, {"name": "tool_use", "template": tools}])
        }
        [plain, _] => json!(plain),
    };
    fields.insert("chat_template".to_owned(), templates);
    Ok(fields)
}

pub(super) fn tokenizer(metadata: Metadata) -> Result<Object> {
    let (vocabulary, key) = (Vocabulary::read(metadata)?, "tokenizer.ggml.model");
    let ids: HashMap<&str, usize> = vocabulary.tokens.iter().map(String::as_str).zip(0..).collect();
    let (mut fields, starts_by_default) = match metadata.text(key) {
        Some("gpt2") => vocabulary.byte_level(&ids)?,
        Some("llama") => (vocabulary.sentence_piece(&ids)?, true),
        other => return Err(metadata.error(key, format!("is {other:?}, and only gpt2 and llama are supported"))),
    };
    fields["model"]["type"] = "BPE".into();
    fields["model"]["vocab"] = json!(ids);

    let added = |kinds: &'static [i64], special: bool| {
        vocabulary.of_kinds(kinds).filter(|(_, token)| !token.is_empty()).map(move |(id, token)| {
            json!({"id": id, "content": token, "special": special,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        })
    };
    fields["added_tokens"] = added(&[CONTROL, UNKNOWN], true).chain(added(&[USER_DEFINED], false)).collect();
    fields["post_processor"] = vocabulary.frame(starts_by_default);
    Ok(object(fields))
}

struct Vocabulary<'a> {
    metadata: Metadata<'a>,
    tokens: &'a [String],
    /// The kind of each token, if the file says.
    kinds: &'a [i64],
}

impl<'a> Vocabulary<'a> {
    fn read(metadata: Metadata<'a>) -> Result<Vocabulary<'a>> {
        let kinds = metadata.integers("tokenizer.ggml.token_type").unwrap_or_default();
        Ok(Vocabulary { metadata, tokens: metadata.texts(TOKENS)?, kinds })
    }

    /// The id and the spelling of a token such as `bos`.
    fn special(&self, name: &str) -> Option<(usize, &'a str)> {
        let id = self.metadata.integer(&format!("tokenizer.ggml.{name}_token_id"))?.try_into().ok()?;
        self.tokens.get(id).map(|token: &String| (id, token.as_str()))
    }

    fn of_kinds(&self, kinds: &'static [i64]) -> impl Iterator<Item = (usize, &'a str)> {
        let tokens = self.tokens.iter().map(String::as_str).enumerate();
        tokens.filter(move |&(id, _)| kinds.contains(self.kinds.get(id).unwrap_or(&NORMAL)))
    }

    /// What puts a start token before a plain text, and an end token after it, where the model wants them.
    fn frame(&self, starts_by_default: bool) -> Value {
        let wanted = |name: &str, default| {
            let flag = self.metadata.flag(&format!("tokenizer.ggml.add_{name}_token"));
            self.special(name).filter(|_| flag.unwrap_or(default))
        };
        let (start, end) = (wanted("bos", starts_by_default), wanted("eos", false));
        let piece = |(_, token): (usize, &str)| json!({"SpecialToken": {"id": token, "type_id": 0}});
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        let pieces: Vec<Value> = start.map(piece).into_iter().chain([text]).chain(end.map(piece)).collect();
        let entry =
            |(id, token): (usize, &str)| (token.to_owned(), json!({"id": token, "ids": [id], "tokens": [token]}));
        let tokens: Object = start.into_iter().chain(end).map(entry).collect();
        json!({"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens})
    }

    /// Byte-level BPE, and whether its family starts a text with a token.
    fn byte_level(&self, ids: &HashMap<&str, usize>) -> Result<(Value, bool)> {
        let (merges_key, split_key) = ("tokenizer.ggml.merges", "tokenizer.ggml.pre");
        let pair = |merge: &'a String| {
            let known = |&(a, b): &(&str, &str)| [a, b, &[a, b].concat()].iter().all(|token| ids.contains_key(token));
            let problem = || self.metadata.error(merges_key, format!("holds {merge:?}, which is no pair of tokens"));
            merge.split_once(' ').filter(known).ok_or_else(problem)
        };
        let merges: Vec<(&str, &str)> = self.metadata.texts(merges_key)?.iter().map(pair).collect::<Result<_>>()?;

        let name = self.metadata.text(split_key).unwrap_or("default");
        let unknown =
            || self.metadata.error(split_key, format!("is `{name}`, a way to split text that is not supported"));
        let whole_words = matches!(name, "llama3" | "llama-v3" | "llama-bpe" | "tekken");
        let fields = json!({
            "normalizer": matches!(name, "qwen2" | "qwen35" | "deepseek-r1-qwen").then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters(name).ok_or_else(unknown)?},
            "decoder": bytes(false),
            "model": {"merges": merges, "ignore_merges": whole_words},
        });
        Ok((fields, whole_words))
    }

    /// SentencePiece's BPE, which joins the neighbours that make the piece with the highest score.
    fn sentence_piece(&self, ids: &HashMap<&str, usize>) -> Result<Value> {
        let key = "tokenizer.ggml.scores";
        let scores = match self.metadata.values.get(key) {
            Some(GgufValue::Floats(scores)) if scores.len() == self.tokens.len() => scores,
            _ => return Err(self.metadata.error(key, "must hold a number for each token")),
        };
        let mut pieces: Vec<_> = self.of_kinds(&[NORMAL]).filter(|(_, piece)| piece.len() <= MAX_PIECE_BYTES).collect();
        pieces.sort_by(|a, b| scores[b.0].total_cmp(&scores[a.0]));
        let halves =
            pieces.iter().flat_map(|(_, piece)| piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at)));
        let merges: Vec<_> = halves.filter(|(a, b)| ids.contains_key(a) && ids.contains_key(b)).collect();

        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", "▁")];
        let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.metadata.flag("tokenizer.ggml.add_space_prefix").unwrap_or(true) {
            normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let unknown = self.of_kinds(&[UNKNOWN]).next().map(|(_, token)| token);
        Ok(json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": unknown},
        }))
    }
}

/// The steps by which a family cuts a text into words of bytes.
fn splitters(family: &str) -> Option<Vec<Value>> {
    let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let before = r"[^\r\n\p{L}\p{N}]?";
    let words = |letters: &str, digits: &str| {
        format!(r"{CONTRACTIONS}|{before}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}")
    };
    let pattern = match family {
        "default" | "gpt-2" => return Some(vec![bytes(true)]),
        "smollm" | "starcoder" => return Some(vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)]),
        "llama3" | "llama-v3" | "llama-bpe" | "smaug-bpe" | "dbrx" => words(r"\p{L}", "{1,3}"),
        "qwen2" | "deepseek-r1-qwen" => words(r"\p{L}", ""),
        "qwen35" => words(r"\p{L}\p{M}", ""),
        "tekken" => {
            format!(
                r"{before}{upper}*{lower}+|{before}{upper}+{lower}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
            )
        }
        _ => return None,
    };
    Some(vec![
        json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
        bytes(false),
    ])
}

/// The step between text and bytes, which may also split as GPT-2 does.
fn bytes(splits: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits})
}
