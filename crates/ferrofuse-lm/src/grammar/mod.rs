//! Constrained decoding: grammars that a reply must match, as masks over the vocabulary. llguidance does the matching.

mod schema;

use std::fmt::Display;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use self::schema::MAX_BRANCHING;
use crate::{Error, Result, Tokenizer};

/// Well over the items that an optional property or an alternative adds to a row of the Earley parser.
const ITEMS_PER_BRANCH: usize = 16;
/// How many such rows one mask may take, as in llguidance's defaults.
const ROWS_PER_MASK: usize = 25;

/// Makes grammars for one vocabulary.
pub struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    /// A compiler for a model with `vocabulary` token ids. Once a reply matches its grammar, `end_tokens` are allowed.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, end_tokens: &[u32]) -> Result<GrammarCompiler> {
        let end_tokens: Vec<u32> = end_tokens.iter().copied().filter(|&end| (end as usize) < vocabulary).collect();
        let &end = end_tokens.first().ok_or_else(|| failure("the model has no end token"))?;
        let bytes_of = |token: u32| {
            // No text matches a token that starts with the marker.
            let is_text = !tokenizer.is_special(token) && !end_tokens.contains(&token);
            let marker = (!is_text).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(tokenizer.token_bytes(token)).collect()
        };
        let token_bytes: Vec<Vec<u8>> = (0..vocabulary as u32).map(bytes_of).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, end), &token_bytes).with_eos_tokens(&end_tokens);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(failure)?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.max_items_in_row = MAX_BRANCHING * ITEMS_PER_BRANCH;
        limits.step_max_items = limits.max_items_in_row * ROWS_PER_MASK;
        Ok(GrammarCompiler(factory))
    }

    /// The JSON values that match a schema, each on one line. A keyword that cannot be enforced is an error.
    pub fn json(&self, schema: &Value) -> Result<Grammar> {
        self.lark(&format!("start: {}", json_rule(schema, Enforcement::Exact)?))
    }

    /// A grammar in llguidance's dialect of Lark.
    pub fn lark(&self, rules: &str) -> Result<Grammar> {
        let parser = self.0.create_parser(TopLevelGrammar::from_lark(rules.to_owned())).map_err(failure)?;
        let mut matcher = Matcher::new(Ok(parser));
        Ok(Grammar { allowed: matcher.compute_mask_or_eos().map_err(failure)?, matcher })
    }
}

/// A compiled grammar, with the matcher's state for one reply.
pub struct Grammar {
    matcher: Matcher,
    allowed: SimpleVob,
}

impl Grammar {
    /// A bit for each token that may come next.
    pub(crate) fn allowed(&self) -> &[u32] {
        self.allowed.as_slice()
    }

    /// Takes the next token of the reply. One that the grammar does not allow is an error.
    pub fn advance(&mut self, token: u32) -> Result<()> {
        // Once nothing but an end token can follow, the matcher takes no more.
        if self.matcher.is_stopped() && self.allowed.iter().any(|end| end == token) {
            return Ok(());
        }
        self.matcher.consume_token(token).map_err(failure)?;
        self.allowed = self.matcher.compute_mask_or_eos().map_err(failure)?;
        Ok(())
    }
}

impl Clone for Grammar {
    /// The clone shares no state, so the two do not use up each other's limits.
    fn clone(&self) -> Grammar {
        Grammar { matcher: self.matcher.deep_clone(), allowed: self.allowed.clone() }
    }
}

/// What becomes of a schema's keywords that cannot be enforced.
#[derive(PartialEq, Eq)]
pub(crate) enum Enforcement {
    /// They are errors.
    Exact,
    /// They are ignored.
    Lenient,
}

/// The expression for the JSON values of a schema.
pub(crate) fn json_rule(schema: &Value, enforcement: Enforcement) -> Result<String> {
    if !schema.is_object() {
        return Err(Error::Invalid("a JSON schema must be an object".to_owned()));
    }
    let mut schema = schema::prepare(schema)?;
    // Given the choice, a weak model writes white space for ever.
    let mut options = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    options["lenient"] = (enforcement == Enforcement::Lenient).into();
    schema["x-guidance"] = options;
    Ok(format!("%json {schema}"))
}

fn failure(error: impl Display) -> Error {
    // Later lines quote the whole grammar.
    let error = error.to_string();
    Error::Invalid(format!("the schema or grammar cannot be enforced: {}", error.lines().next().unwrap_or_default()))
}
