//! The fallback for an unknown dialect. It guesses nothing, and so leaves the model's own calls as content.
//!
//! A call that a grammar enforces is written between Hermes' tags, which no other text is mistaken for.

use super::{Dialect, Hermes, Lark, Markup, Scan, Section, Syntax, Tools, after};
use crate::ChatTemplate;
use crate::chat::calls;

pub(in crate::chat) struct Unknown;

impl Dialect for Unknown {
    fn recognizes(&self, _: &ChatTemplate) -> bool {
        false
    }

    fn syntax(&self) -> &'static Syntax {
        Hermes.syntax()
    }

    fn read_markup<'a>(&self, text: &'a str, _: Section, tools: &Tools) -> Scan<(Markup, &'a str)> {
        calls::marked(after(text, Hermes::CALL)?, tools, self.syntax())
    }

    fn calls_rule(&self, lark: &mut Lark) -> String {
        Hermes.calls_rule(lark)
    }
}
