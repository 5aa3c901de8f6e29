//! Fill-in-the-middle prompts, in which a code model is shown what comes before and after the text that it writes.

use super::Tokenizer;
use crate::Result;
use crate::vocabularies::infill::{END, FILE_SEPARATOR, MIDDLE, PADDING, PREFIX, REPOSITORY, SUFFIX};

/// A vocabulary's tokens for filling in the middle.
pub(crate) struct InfillTokens {
    prefix: u32,
    suffix: u32,
    middle: u32,
    /// The tokens that end the middle. The generation config of a chat model does not list them.
    pub ends: Vec<u32>,
}

impl InfillTokens {
    pub fn of(tokenizer: &Tokenizer) -> Option<InfillTokens> {
        let find = |names: &[&str]| names.iter().find_map(|name| tokenizer.token_id(name));
        let ends = [PREFIX, SUFFIX, MIDDLE, PADDING, REPOSITORY, FILE_SEPARATOR, END].into_iter().filter_map(find);
        Some(InfillTokens { prefix: find(PREFIX)?, suffix: find(SUFFIX)?, middle: find(MIDDLE)?, ends: ends.collect() })
    }

    /// The prompt in the order prefix, suffix, middle.
    pub fn prompt(&self, tokenizer: &Tokenizer, prefix: &str, suffix: &str) -> Result<Vec<u32>> {
        let (before, after) =
            (tokenizer.encode_verbatim_in_pieces(prefix)?, tokenizer.encode_verbatim_in_pieces(suffix)?);
        Ok([tokenizer.special_affixes()?.0, vec![self.prefix], before, vec![self.suffix], after, vec![self.middle]]
            .concat())
    }
}
