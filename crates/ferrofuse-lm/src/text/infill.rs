//! Fill-in-the-middle prompts, in which a code model is shown what comes before and after the text that it writes.

use super::Tokenizer;
use crate::Result;

/// The spellings that each token has in some vocabulary.
#[rustfmt::skip]
pub(crate) mod spellings {
    pub const PREFIX: &[&str] = &[
        "<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>", "<|code_prefix|>", "<|prefix|>",
    ];
    pub const SUFFIX: &[&str] = &[
        "<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>", "<|code_suffix|>", "<|suffix|>",
    ];
    pub const MIDDLE: &[&str] = &[
        "<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>", "<|code_middle|>", "<|middle|>",
    ];
    pub const PADDING: &[&str] = &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"];
    pub const REPOSITORY: &[&str] = &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"];
    pub const FILE_SEPARATOR: &[&str] = &["<|file_sep|>"];
    pub const END: &[&str] = &["<|endoftext|>", "▁<EOT>", "<EOT>"];
}

/// A vocabulary's tokens for filling in the middle.
pub(crate) struct InfillTokens {
    prefix: u32,
    suffix: u32,
    middle: u32,
    /// Those with which a model leaves the middle. The generation config of a chat model does not list them.
    pub ends: Vec<u32>,
}

impl InfillTokens {
    pub fn of(tokenizer: &Tokenizer) -> Option<InfillTokens> {
        use spellings::{END, FILE_SEPARATOR, MIDDLE, PADDING, PREFIX, REPOSITORY, SUFFIX};
        let find = |spellings: &[&str]| spellings.iter().find_map(|spelling| tokenizer.token_id(spelling));
        let ends = [PREFIX, SUFFIX, MIDDLE, PADDING, REPOSITORY, FILE_SEPARATOR, END].into_iter().filter_map(find);
        Some(InfillTokens { prefix: find(PREFIX)?, suffix: find(SUFFIX)?, middle: find(MIDDLE)?, ends: ends.collect() })
    }

    /// The prompt in the order prefix, suffix, middle.
    pub fn prompt(&self, tokenizer: &Tokenizer, prefix: &str, suffix: &str) -> Result<Vec<u32>> {
        let (before, after) =
            (tokenizer.encode_verbatim_in_pieces(prefix)?, tokenizer.encode_verbatim_in_pieces(suffix)?);
        Ok([tokenizer.frame()?.0, vec![self.prefix], before, vec![self.suffix], after, vec![self.middle]].concat())
    }
}
