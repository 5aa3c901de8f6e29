//! Steps of a tokenizer, as `tokenizer.json` describes them.

use serde_json::{Value, json};

/// The decoder of a SentencePiece vocabulary.
pub(crate) fn sentence_piece_decoder(strips_first_space: bool) -> Value {
    let spaces = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
    let mut steps = vec![spaces, json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    steps.extend(strips_first_space.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
    json!({"type": "Sequence", "decoders": steps})
}

/// BERT's normaliser. By default it strips accents if it lowercases.
pub(crate) fn bert_normalizer(lowercase: bool, strip_accents: Option<bool>, splits_chinese: bool) -> Value {
    json!({
        "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": splits_chinese,
        "strip_accents": strip_accents, "lowercase": lowercase,
    })
}
