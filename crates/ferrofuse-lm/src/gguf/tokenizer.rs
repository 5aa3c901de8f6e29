//! Makes a model's `tokenizer.json` and `tokenizer_config.json` from a GGUF file's metadata.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use ferrofuse::io::GgufValue;
use serde_json::{Value, json};

use super::vocabulary::{Algorithm, Kind};
use super::{Metadata, Vocabulary, object, pre_tokenizers};
use crate::Result;
use crate::checkpoint::files::Object;
use crate::vocabularies::{bert_normalizer, sentence_piece_decoder};

/// No real piece of SentencePiece comes near this, and the work on one grows with the square of its length.
const MAX_PIECE_BYTES: usize = 256;
/// What WordPiece puts before a piece that does not start a word.
const WITHIN_WORD: &str = "##";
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
    let vocabulary = Vocabulary::read(metadata)?;
    let Some(algorithm) = vocabulary.algorithm else {
        let key = "tokenizer.ggml.model";
        let name = metadata.text(key).unwrap_or_default();
        return Err(metadata.error(key, format!("is `{name}`, and only gpt2, llama, gemma4 and bert are supported")));
    };
    // The converter fills the vocabulary up to the rows of the embedding. Those ids have no text.
    let count = vocabulary.kinds.iter().rposition(|&kind| kind != Kind::Unused).map_or(0, |last| last + 1);
    let text_of = |(id, token)| match algorithm {
        Algorithm::WordPiece => word_piece_text(token, vocabulary.kinds[id]),
        _ => Cow::Borrowed(token),
    };
    let texts: Vec<Cow<str>> = vocabulary.entries().take(count).map(text_of).collect();
    let ids: Ids = texts.iter().map(AsRef::as_ref).zip(0..).collect();
    let mut fields = match algorithm {
        Algorithm::ByteLevel => byte_level(metadata, &ids)?,
        Algorithm::SentencePiece => sentence_piece(&vocabulary, &ids)?,
        Algorithm::CharacterLevel => character_level(&vocabulary, &ids)?,
        Algorithm::WordPiece => word_piece(&vocabulary)?,
    };
    fields["model"]["vocab"] = json!(ids);
    fields["added_tokens"] = added_tokens(&vocabulary, &texts);
    fields["post_processor"] = post_processor(&vocabulary);
    Ok(object(fields))
}

/// The tokens that are matched whole, before a text is split.
fn added_tokens(vocabulary: &Vocabulary, texts: &[Cow<str>]) -> Value {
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
    texts.iter().map(AsRef::as_ref).enumerate().filter_map(added).collect()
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

/// The merges that a file lists.
fn listed_merges<'a>(metadata: Metadata<'a>, ids: &Ids) -> Result<Vec<(&'a str, &'a str)>> {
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
    Ok(merges)
}

/// The step that splits a text into the matches of a pattern, and what lies between them.
fn split(pattern: impl AsRef<str>) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern.as_ref()}, "behavior": "Isolated", "invert": false})
}

/// Byte-level BPE. llama.cpp does not normalise a text, even where the original tokenizer does.
fn byte_level(metadata: Metadata, ids: &Ids) -> Result<Value> {
    let key = "tokenizer.ggml.metaspace.prepend_scheme";
    if let Some(scheme) = metadata.text(key).filter(|&scheme| scheme != "never") {
        return Err(metadata.error(key, format!("is `{scheme}`, which is not supported for byte-level BPE")));
    }

    let pre = pre_tokenizers::of(metadata)?;
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let steps: Vec<Value> = pre.patterns.iter().map(split).chain([bytes.clone()]).collect();
    Ok(json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": bytes,
        "model": {"type": "BPE", "merges": listed_merges(metadata, ids)?, "ignore_merges": pre.ignores_merges},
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

    Ok(over_characters(vocabulary, &merges, metadata.flag("tokenizer.ggml.add_space_prefix").unwrap_or(true)))
}

/// Gemma 4's BPE, whose merges never join a line end to other text.
fn character_level(vocabulary: &Vocabulary, ids: &Ids) -> Result<Value> {
    let mut fields = over_characters(vocabulary, &listed_merges(vocabulary.metadata, ids)?, false);
    fields["pre_tokenizer"] = split(r"\n+");
    Ok(fields)
}

/// BPE that writes a space as `▁`, and a character that it lacks as bytes.
fn over_characters(vocabulary: &Vocabulary, merges: &[(&str, &str)], adds_space: bool) -> Value {
    let mut normalizers = vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})];
    normalizers.extend(adds_space.then(|| json!({"type": "Prepend", "prepend": "▁"})));
    let unknown = vocabulary.entries().find(|&(id, _)| vocabulary.kinds[id] == Kind::Unknown).map(|(_, token)| token);
    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": sentence_piece_decoder(adds_space),
        "model": {"type": "BPE", "merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": unknown},
    })
}

/// BERT's tokenizer. A file that does not say otherwise is uncased.
fn word_piece(vocabulary: &Vocabulary) -> Result<Value> {
    let metadata = vocabulary.metadata;
    let missing = || metadata.error("tokenizer.ggml.unknown_token_id", "is missing");
    let (id, unknown) = vocabulary.special("unknown").ok_or_else(missing)?;
    let lowercase = metadata.flag("tokenizer.ggml.normalizer.lowercase").unwrap_or(true);
    let strip_accents = metadata.flag("tokenizer.ggml.normalizer.strip_accents").unwrap_or(lowercase);
    Ok(json!({
        "normalizer": bert_normalizer(lowercase, Some(strip_accents), true),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": WITHIN_WORD, "cleanup": true},
        "model": {
            "type": "WordPiece", "unk_token": word_piece_text(unknown, vocabulary.kinds[id]),
            "continuing_subword_prefix": WITHIN_WORD, "max_input_chars_per_word": 100,
        },
    }))
}

/// llama.cpp's converter marks the pieces that start a word with `▁`, in place of marking the others.
fn word_piece_text(token: &str, kind: Kind) -> Cow<'_, str> {
    let is_reserved = kind == Kind::Control || (token.starts_with('[') && token.ends_with(']'));
    match token.strip_prefix('▁') {
        Some(start) => start.into(),
        None if is_reserved => token.into(),
        None => format!("{WITHIN_WORD}{token}").into(),
    }
}
