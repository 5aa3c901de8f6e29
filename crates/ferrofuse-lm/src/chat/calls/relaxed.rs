//! Repairs the malformed JSON that models write, as it streams. Valid JSON passes unchanged.
//!
//! Only unambiguous errors are repaired. The rest stays invalid, so that a client does not run a guess.

use super::{escaped, json_literal};
use crate::chat::dialect::Syntax;
use crate::chat::scan::{self, Miss, Scan, after, first, require, strip};

#[derive(Clone)]
pub(super) struct RelaxedJson {
    syntax: &'static Syntax,
    /// The bracket that closes each object or list that is open. A parenthesis closes Python's keyword arguments.
    closers: Vec<char>,
    /// What closes the string that is open.
    quote: Option<&'static str>,
    next: Next,
}

/// What belongs next, outside a string.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Key,
    Value,
    Punctuation,
}

impl RelaxedJson {
    /// A reader after the brace that opens an object.
    pub fn in_object(syntax: &'static Syntax) -> RelaxedJson {
        RelaxedJson::within(syntax, &['}'])
    }

    /// A reader before a key, inside brackets that `closers` will close.
    pub fn within(syntax: &'static Syntax, closers: &[char]) -> RelaxedJson {
        RelaxedJson { syntax, closers: closers.to_vec(), quote: None, next: Next::Key }
    }

    fn is_in_keywords(&self) -> bool {
        self.closers.last() == Some(&')')
    }

    pub fn depth(&self) -> usize {
        self.closers.len()
    }

    /// Moves a character, a word or some of a string from `text` to `json`. A marker that breaks the call off is a miss.
    pub fn take<'a>(&mut self, text: &'a str, json: &mut String) -> Scan<&'a str> {
        match self.quote {
            Some(quote) => self.take_in_string(text, quote, json),
            None => self.take_outside(text, json),
        }
    }

    fn take_in_string<'a>(&mut self, text: &'a str, quote: &str, json: &mut String) -> Scan<&'a str> {
        let is_raw = Some(quote) == self.syntax.string_delimiter;
        let before_closer = |last: &str| strip(strip(text, last)?, self.syntax.call_closer.ok_or(Miss::Mismatch)?);
        // A string may contain the call's closer. But after the last brace, or at the start of a line, the closer shows
        // that a quote is missing. Only in the first case is it clear where, so only that is repaired.
        let left_open = require(is_raw).and_then(|()| before_closer("}")).map(|_| text);
        match first([strip(text, quote), left_open]) {
            Err(Miss::Mismatch) => {}
            end => {
                let rest = end?;
                (self.quote, self.next) = (None, Next::Punctuation);
                json.push('"');
                return Ok(rest);
            }
        }
        match require(!is_raw).and_then(|()| before_closer("\n")) {
            Err(Miss::Mismatch) => {}
            closer => return closer.and(Err(Miss::Mismatch)),
        }
        if !is_raw && let Some(escape) = text.strip_prefix('\\') {
            return take_escape(escape, quote, json);
        }
        let may_matter = |character: char| matches!(character, '\\' | '\n' | '}') || quote.starts_with(character);
        let end = text.char_indices().skip(1).find(|&(_, character)| may_matter(character));
        let (plain, rest) = text.split_at(end.map_or(text.len(), |(at, _)| at));
        json.push_str(&escaped(plain));
        Ok(rest)
    }

    fn take_outside<'a>(&mut self, text: &'a str, json: &mut String) -> Scan<&'a str> {
        let character = text.chars().next().ok_or(Miss::Incomplete)?;
        match first(self.markers().map(|marker| strip(text, marker).map(|rest| (marker, rest)))) {
            Err(Miss::Mismatch) => {}
            marker => return marker.and_then(|(marker, rest)| self.take_marker(marker, text, rest, json)),
        }
        let rest = &text[character.len_utf8()..];
        let (last_closer, character) = match character {
            ')' if self.is_in_keywords() => (")", '}'),
            '=' if self.is_in_keywords() => (")", ':'),
            other => (if self.is_in_keywords() { ")" } else { "}" }, other),
        };
        match character {
            '"' | '\'' => {
                self.open_string(if character == '"' { "\"" } else { "'" }, json);
                return Ok(rest);
            }
            '{' => {
                self.closers.push('}');
                self.next = Next::Key;
            }
            '[' => {
                self.closers.push(']');
                self.next = Next::Value;
            }
            '}' | ']' => {
                self.closers.pop();
                self.next = Next::Punctuation;
            }
            ':' => self.next = Next::Value,
            ',' => match first([after(rest, last_closer), after(rest, "]")]) {
                Err(Miss::Mismatch) => {
                    self.next = if self.closers.last() == Some(&']') { Next::Value } else { Next::Key }
                }
                trailing => return trailing.map(|_| rest),
            },
            _ if character.is_whitespace() => {}
            _ => return self.take_word(text, json),
        }
        json.push(character);
        Ok(rest)
    }

    fn take_marker<'a>(
        &mut self,
        marker: &'static str,
        text: &'a str,
        rest: &'a str,
        json: &mut String,
    ) -> Scan<&'a str> {
        if Some(marker) == self.syntax.string_delimiter {
            // After a whole value, it is the stray end of a string that had no start.
            if self.next != Next::Punctuation {
                self.open_string(marker, json);
            }
            return Ok(rest);
        }
        // A model that closes the call after a whole value has only left out brackets.
        require(Some(marker) == self.syntax.call_closer && self.next == Next::Punctuation)?;
        json.extend(self.closers.pop().map(|closer| if closer == ')' { '}' } else { closer }));
        Ok(text)
    }

    fn open_string(&mut self, quote: &'static str, json: &mut String) {
        self.quote = Some(quote);
        json.push('"');
    }

    /// A number, a literal, or a key or a string without quotes.
    fn take_word<'a>(&mut self, text: &'a str, json: &mut String) -> Scan<&'a str> {
        let is_key = self.next == Next::Key;
        let after_key = if self.is_in_keywords() { "=" } else { ":" };
        let own_ends = is_key.then_some(after_key).into_iter().chain(self.is_in_keywords().then_some(")"));
        let ends: Vec<&str> = self.markers().chain([",", "{", "}", "[", "]", "\"", "\n"]).chain(own_ends).collect();
        let (length, end) = scan::find(text, &ends).ok_or(Miss::Incomplete)?;
        let (end, word) = (end.ok_or(Miss::Incomplete)?, text[..length].trim_end());
        let literal = json_literal(word);
        let is_literal = ["null", "true", "false"].contains(&literal) || word.starts_with(|c: char| !c.is_alphabetic());
        let is_string = self.next == Next::Value && self.syntax.string_delimiter.is_some() && !is_literal;
        if is_string || (is_key && end == after_key) {
            json.push_str(&format!("\"{}\"", escaped(word)));
        } else {
            json.push_str(literal);
        }
        self.next = Next::Punctuation;
        Ok(&text[word.len()..])
    }

    fn markers(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.syntax.markers.iter().chain(self.syntax.call_markers).copied()
    }
}

/// Takes what follows a backslash. Unless that makes an escape, the backslash is meant as itself.
fn take_escape<'a>(text: &'a str, quote: &str, json: &mut String) -> Scan<&'a str> {
    let mut characters = text.chars();
    let is_escape = match characters.next().ok_or(Miss::Incomplete)? {
        '\'' if quote == "'" => {
            json.push('\'');
            return Ok(&text[1..]);
        }
        'u' => match characters.take(4).position(|digit| !digit.is_ascii_hexdigit()) {
            None if text.len() < "u0000".len() => return Err(Miss::Incomplete),
            other => other.is_none(),
        },
        character => "\"\\/bfnrt".contains(character),
    };
    let (taken, rest) = if is_escape { text.split_at(1) } else { ("\\", text) };
    json.extend(["\\", taken]);
    Ok(rest)
}
