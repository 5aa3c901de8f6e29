//! Reads prompts straight into their final form, as they may hold millions of token ids.

use std::fmt::{self, Formatter};

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Unexpected, Visitor};

const MAX_PROMPTS: usize = 2048;

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

/// The field, or a part of it.
pub enum Prompts {
    Token(u32),
    One(Prompt),
    Many(Vec<Prompt>),
}

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Prompts, D::Error> {
        deserializer.deserialize_any(PromptsVisitor)
    }
}

struct PromptsVisitor;

impl<'de> Visitor<'de> for PromptsVisitor {
    type Value = Prompts;

    fn expecting(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("a string, a list of token ids, or a list of either")
    }

    fn visit_u64<E: Error>(self, token: u64) -> Result<Prompts, E> {
        token.try_into().map(Prompts::Token).map_err(|_| E::invalid_value(Unexpected::Unsigned(token), &self))
    }

    fn visit_str<E>(self, text: &str) -> Result<Prompts, E> {
        Ok(Prompts::One(Prompt::Text(text.to_owned())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Prompts, A::Error> {
        let mut tokens = Vec::new();
        let mut prompts = Vec::new();
        while let Some(item) = items.next_element()? {
            match item {
                _ if prompts.len() == MAX_PROMPTS => {
                    return Err(Error::custom(format_args!("it has more than {MAX_PROMPTS} entries")));
                }
                Prompts::Token(token) if prompts.is_empty() => tokens.push(token),
                Prompts::One(prompt) if tokens.is_empty() => prompts.push(prompt),
                _ => return Err(Error::invalid_value(Unexpected::Other("a mixed or nested list"), &self)),
            }
        }
        Ok(if prompts.is_empty() { Prompts::One(Prompt::Tokens(tokens)) } else { Prompts::Many(prompts) })
    }
}
