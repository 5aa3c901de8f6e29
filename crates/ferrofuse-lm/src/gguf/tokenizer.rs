//! Makes a model's `tokenizer.json` and `tokenizer_config.json` from a GGUF file's metadata.

use std::collections::{HashMap, HashSet};

use ferrofuse::io::GgufValue;
use serde_json::{Value, json};

use super::vocabulary::Kind;
use super::{Metadata, Vocabulary, object, pre_tokenizers};
use crate::Result;
use crate::checkpoint::files::Object;
use crate::text::sentence_piece_decoder;

/// No real piece of SentencePiece comes near this, and the work on one grows with the square of its length.
const MAX_PIECE_BYTES: usize = 256;
/// What the template `chatml` stands for.
const CHATML: &str = concat!(
    r"{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}",
    r"{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}",
);

/// The id of each token.
type Ids<'a> = HashMap<&'a str, usize>;

/// The fields of `tokenizer_config.json`.
pub(super) fn config(metadata: Metadata) -> Result<Object> {
    let vocabulary = Vocabulary::read(metadata)?;
    let mut fields = object(json!({"tokenizer_class": "PreTrainedTokenizerFast"}));
    for (name, field) in [("bos", "bos_token"), ("eos", "eos_token")] {
        fields.extend(vocabulary.special(name).map(|(_, token)| (field.to_owned(), token.into())));
    }
    for (name, field) in [("unknown", "unk_token"), ("padding", "pad_token")] {
        // To name an ordinary token here would make it a special one in a converted folder.
        let token = vocabulary.special(name).filter(|&(id, _)| vocabulary.kinds[id] != Kind::Normal);
        fields.extend(token.map(|(_, token)| (field.to_owned(), token.into())));
    }
    let [plain, tools] = ["tokenizer.chat_template", "tokenizer.chat_template.tool_use"]
        .map(|key| metadata.text(key).filter(|source| !source.is_empty()));
    let plain = match plain {
        Some("chatml") => tools.or(Some(CHATML)),
        plain => plain.or(tools),
    };
    let templates = match tools {
        Some(tools) => json!([{"name": "default", "template": plain}, {"name": "tool_use", "template": tools}]),
        None => json!(plain),
    };
    fields.insert("chat_template".to_owned(), templates);
    Ok(fields)
}

/// The fields of `tokenizer.json`.
pub(super) fn describe(metadata: Metadata) -> Result<Object> {
    let (vocabulary, key) = (Vocabulary::read(metadata)?, "tokenizer.ggml.model");
    // The converter fills the vocabulary up to the rows of the embedding. Those ids have no text.
    let count = vocabulary.kinds.iter().rposition(|&kind| kind != Kind::Unused).map_or(0, |last| last + 1);
    let ids: Ids = vocabulary.entries().take(count).map(|(id, token)| (token, id)).collect();
    let mut fields = match metadata.text(key) {
        Some("gpt2") => byte_level(metadata, &ids)?,
        Some("llama") => sentence_piece(&vocabulary, &ids)?,
        other => return Err(metadata.error(key, format!("is {other:?}, and only gpt2 and llama are supported"))),
    };
    fields["model"]["type"] = "BPE".into();
    fields["model"]["vocab"] = json!(ids);
    fields["added_tokens"] = added_tokens(&vocabulary);
    fields["post_processor"] = post_processor(&vocabulary);
    Ok(object(fields))
}

/// The tokens that are matched whole, before a text is split.
fn added_tokens(vocabulary: &Vocabulary) -> Value {
    // Phi-3's tokens swallow the white space after them, and llama.cpp knows that only by the model's name.
    let name = vocabulary.metadata.text("general.name").unwrap_or_default().to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let added = |(id, token): (usize, &str)| {
        let special = match vocabulary.kinds[id] {
            Kind::Control | Kind::Unknown if !token.is_empty() => true,
            Kind::UserDefined if !token.is_empty() => false,
            _ => return None,
        };
        let rstrip = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token);
        Some(json!({
            "id": id, "content": token, "special": special,
            "single_word": false, "lstrip": false, "rstrip": rstrip, "normalized": false,
        }))
    };
    vocabulary.entries().filter_map(added).collect()
}

/// What puts a start token before a plain text, and an end token after it, where the model wants them.
fn post_processor(vocabulary: &Vocabulary) -> Value {
    let (start, end) = (vocabulary.start(), vocabulary.end());
    let piece = |(_, token): (usize, &str)| json!({"SpecialToken": {"id": token, "type_id": 0}});
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let pieces: Vec<Value> = start.map(piece).into_iter().chain([text]).chain(end.map(piece)).collect();
    let entry = |(id, token): (usize, &str)| (token.to_owned(), json!({"id": token, "ids": [id], "tokens": [token]}));
    let tokens: Object = start.into_iter().chain(end).map(entry).collect();
    json!({"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens})
}

/// Byte-level BPE. llama.cpp does not normalise a text, even where the original tokenizer does.
fn byte_level(metadata: Metadata, ids: &Ids) -> Result<Value> {
    let key = "tokenizer.ggml.merges";
    let (mut merges, mut seen) = (Vec::new(), HashSet::new());
    for merge in metadata.texts(key)? {
        // A merge of what is no token never applies, and of two that are the same the first counts.
        let pair = merge.split_once(' ').filter(|(a, b)| ids.contains_key(a) && ids.contains_key(b));
        let Some((a, b)) = pair.filter(|&pair| seen.insert(pair)) else { continue };
        if !ids.contains_key([a, b].concat().as_str()) {
            return Err(metadata.error(key, format!("holds {merge:?}, which makes no token")));
        }
        merges.push((a, b));
    }
    let key = "tokenizer.ggml.metaspace.prepend_scheme";
    if let Some(scheme) = metadata.text(key).filter(|&scheme| scheme != "never") {
        return Err(metadata.error(key, format!("is `{scheme}`, which is not supported for byte-level BPE")));
    }

    let pre = pre_tokenizers::of(metadata)?;
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split =
        |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let steps: Vec<Value> = pre.patterns.iter().map(split).chain([bytes.clone()]).collect();
    Ok(json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": bytes,
        "model": {"merges": merges, "ignore_merges": pre.ignores_merges},
    }))
}

/// SentencePiece's BPE, which joins the neighbours that make the piece with the highest score.
fn sentence_piece(vocabulary: &Vocabulary, ids: &Ids) -> Result<Value> {
    let (metadata, key, count) = (vocabulary.metadata, "tokenizer.ggml.scores", vocabulary.tokens.len());
    let scores: Vec<f64> = match metadata.values.get(key) {
        Some(GgufValue::Floats(scores)) if scores.len() >= count => scores.clone(),
        Some(GgufValue::Integers(scores)) if scores.len() >= count => scores.iter().map(|&x| x as f64).collect(),
        _ => return Err(metadata.error(key, "must hold a number for each token")),
    };
    let is_piece =
        |&(id, piece): &(usize, &str)| vocabulary.kinds[id] == Kind::Normal && piece.len() <= MAX_PIECE_BYTES;
    let mut pieces: Vec<_> = vocabulary.entries().filter(is_piece).collect();
    pieces.sort_by(|a, b| scores[b.0].total_cmp(&scores[a.0]));
    let halves = pieces.iter().flat_map(|(_, piece)| piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at)));
    let merges: Vec<_> = halves.filter(|(a, b)| ids.contains_key(a) && ids.contains_key(b)).collect();

    let adds_space = metadata.flag("tokenizer.ggml.add_space_prefix").unwrap_or(true);
    let mut normalizers = vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})];
    normalizers.extend(adds_space.then(|| json!({"type": "Prepend", "prepend": "▁"})));
    let unknown = vocabulary.entries().find(|&(id, _)| vocabulary.kinds[id] == Kind::Unknown).map(|(_, token)| token);
    Ok(json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": sentence_piece_decoder(adds_space),
        "model": {"merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": unknown},
    }))
}
