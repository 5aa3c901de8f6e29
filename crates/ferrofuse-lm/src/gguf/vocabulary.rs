//! A GGUF file's tokens and their roles. llama.cpp also recognises tokens by their text, whatever types the file gives
//! them.

use super::{Metadata, pre_tokenizers};
use crate::Result;
use crate::vocabularies::infill;

/// Tokens that end a reply.
const END_TOKENS: [&str; 24] = [
    "</s>",
    "<eos>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<turn|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
];

/// A control token for filling in the middle of code.
struct Infill {
    /// The keys that may give its id, without `tokenizer.ggml.` and `_token_id`.
    keys: &'static [&'static str],
    /// How it is found without them.
    texts: &'static [&'static str],
    ends_reply: bool,
}

const INFILL: [Infill; 6] = [
    Infill { keys: &["prefix", "fim_pre"], texts: infill::PREFIX, ends_reply: false },
    Infill { keys: &["suffix", "fim_suf"], texts: infill::SUFFIX, ends_reply: false },
    Infill { keys: &["middle", "fim_mid"], texts: infill::MIDDLE, ends_reply: false },
    Infill { keys: &["fim_pad"], texts: infill::PADDING, ends_reply: true },
    Infill { keys: &["fim_rep"], texts: infill::REPOSITORY, ends_reply: true },
    Infill { keys: &["fim_sep"], texts: infill::FILE_SEPARATOR, ends_reply: true },
];

/// The misspelling is the format's.
const SEPARATOR: &str = "seperator";

/// The markers within a reply in the Harmony format, which are shown.
const HARMONY_MARKERS: [&str; 4] = ["<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"];

/// The type of a token.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Normal,
    Unknown,
    /// Matched whole in a text, and left out of a reply.
    Control,
    /// Matched whole in a text, and shown.
    UserDefined,
    Unused,
    Byte,
}

/// How a text is split into tokens.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Algorithm {
    /// BPE over bytes, as in GPT-2.
    ByteLevel,
    /// BPE over characters, by the scores of pieces, as in Llama 2.
    SentencePiece,
    /// BPE over characters, by a list of merges, as in Gemma 4.
    CharacterLevel,
    /// The longest pieces of each word, as in BERT.
    WordPiece,
}

pub(super) struct Vocabulary<'a> {
    pub metadata: Metadata<'a>,
    /// `None` for one that is not supported.
    pub algorithm: Option<Algorithm>,
    pub tokens: &'a [String],
    pub kinds: Vec<Kind>,
    pub end_tokens: Vec<usize>,
}

impl<'a> Vocabulary<'a> {
    pub fn read(metadata: Metadata<'a>) -> Result<Vocabulary<'a>> {
        let (tokens, key) = (metadata.texts("tokenizer.ggml.tokens")?, "tokenizer.ggml.token_type");
        let kinds = match metadata.integers(key) {
            Some(types) if types.len() < tokens.len() => return Err(metadata.error(key, "lacks some tokens")),
            Some(types) => types[..tokens.len()].iter().map(|&number| kind(number)).collect(),
            None => vec![Kind::Normal; tokens.len()],
        };
        let algorithm = match metadata.text("tokenizer.ggml.model") {
            Some("gpt2") => Some(Algorithm::ByteLevel),
            Some("llama") => Some(Algorithm::SentencePiece),
            Some("gemma4") => Some(Algorithm::CharacterLevel),
            Some("bert") => Some(Algorithm::WordPiece),
            _ => None,
        };
        let mut vocabulary = Vocabulary { metadata, algorithm, tokens, kinds, end_tokens: Vec::new() };
        vocabulary.assign_roles();
        Ok(vocabulary)
    }

    /// Finds the end tokens, and retypes those that are known by their text.
    fn assign_roles(&mut self) {
        // No token of interest is a plain word, and this leaves few tokens to search.
        let is_marker = |token: &str| token.ends_with(['>', ']', '[']);
        let markers: Vec<(usize, &str)> = self.entries().filter(|(_, token)| is_marker(token)).collect();
        let find = |text: &&str| markers.iter().find(|(_, token)| token == text).map(|&(id, _)| id);
        let has = |text: &str| find(&text).is_some();

        let named = ["eos", "eot", "eom"].into_iter().filter_map(|name| self.special(name));
        let mut ends: Vec<usize> = named.map(|(id, _)| id).collect();
        for id in END_TOKENS.iter().filter_map(find) {
            self.kinds[id] = Kind::Control;
            ends.push(id);
        }
        for infill in INFILL {
            let mut id = infill.keys.iter().find_map(|key| self.special(key)).map(|(id, _)| id);
            if let (None, Some(found)) = (id, infill.texts.iter().find_map(find)) {
                (id, self.kinds[found]) = (Some(found), Kind::Control);
            }
            ends.extend(id.filter(|_| infill.ends_reply));
        }

        // In Harmony, `<|end|>` ends one message of a reply. In Gemma 4's vocabulary, `</s>` is HTML.
        let is_harmony = (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>"));
        let exceptions = [("<|end|>", is_harmony, Kind::UserDefined), ("</s>", has("<|tool_response>"), Kind::Normal)];
        for (text, applies, kind) in exceptions {
            if let Some(id) = find(&text).filter(|_| applies) {
                self.kinds[id] = kind;
                ends.retain(|&end| end != id);
            }
        }
        for id in HARMONY_MARKERS.iter().filter_map(find) {
            self.kinds[id] = Kind::UserDefined;
        }
        for id in ends {
            if !self.end_tokens.contains(&id) {
                self.end_tokens.push(id);
            }
        }
    }

    /// The id and the text of a token such as `bos`.
    pub fn special(&self, name: &str) -> Option<(usize, &'a str)> {
        let given = self.metadata.integer(&format!("tokenizer.ggml.{name}_token_id"));
        let given = given.and_then(|id| usize::try_from(id).ok()).filter(|&id| id < self.tokens.len());
        let usual: &[(&str, usize)] = match self.algorithm {
            Some(Algorithm::SentencePiece) => &[("unknown", 0), ("bos", 1), ("eos", 2)],
            Some(Algorithm::WordPiece) => &[("unknown", 100), ("bos", 101), (SEPARATOR, 102)],
            _ => &[],
        };
        let id = given.or_else(|| usual.iter().find(|&&(usual, _)| usual == name).map(|&(_, id)| id))?;
        self.tokens.get(id).map(|token| (id, token.as_str()))
    }

    /// The token before a text, if the model wants one.
    pub fn start(&self) -> Option<(usize, &'a str)> {
        let flag = self.metadata.flag("tokenizer.ggml.add_bos_token");
        let adds = match self.algorithm? {
            Algorithm::WordPiece => return self.special("cls").or(self.special("bos")),
            Algorithm::ByteLevel => flag.unwrap_or(pre_tokenizers::of(self.metadata).is_ok_and(|pre| pre.adds_bos)),
            Algorithm::SentencePiece => flag.unwrap_or(true),
            // The first files of Gemma 4 wrongly say that it wants none.
            Algorithm::CharacterLevel => true,
        };
        self.special("bos").filter(|_| adds)
    }

    /// The token after a plain text, if the model wants one.
    pub fn end(&self) -> Option<(usize, &'a str)> {
        if self.algorithm == Some(Algorithm::WordPiece) {
            return self.special(SEPARATOR);
        }
        self.special("eos").filter(|_| self.metadata.flag("tokenizer.ggml.add_eos_token") == Some(true))
    }

    /// Each token with its id.
    pub fn entries(&self) -> impl Iterator<Item = (usize, &'a str)> + use<'a> {
        self.tokens.iter().map(String::as_str).enumerate()
    }
}

fn kind(number: i64) -> Kind {
    match number {
        1 => Kind::Normal,
        2 => Kind::Unknown,
        3 => Kind::Control,
        4 => Kind::UserDefined,
        6 => Kind::Byte,
        _ => Kind::Unused,
    }
}
