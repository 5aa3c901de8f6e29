//! Rewrites a template's `a + b` or `a ~ b` as `(a)|filter(b)`, since minijinja has no hook for an operator.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

/// These bind less tightly than `+` and `-`.
const LOOSEST: [&str; 14] = [",", ":", "=", "!", "<", ">", "if", "else", "and", "or", "not", "in", "recursive", "as"];

/// A word, a literal or an operator, with its offset in the source.
type Token<'a> = (usize, &'a str);

/// How tightly a token binds its operands.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Precedence {
    Loosest,
    Sum,
    Concatenation,
    /// Any other operator, and every token that is not an operator.
    Tightest,
}

/// The source with a call of `filter` for each use of `operator`, which is `+` or `~`.
pub(super) fn to_filter(source: &str, operator: &str, filter: &str) -> String {
    let mut edits: Vec<(Range<usize>, String)> = Vec::new();
    let mut at = 0;
    while let Some(tokens) = next_tag(source, &mut at) {
        let is_use = |index: usize| tokens[index].1 == operator && precedence(&tokens, index) != Precedence::Tightest;
        for index in (0..tokens.len()).filter(|&index| is_use(index)) {
            let level = precedence(&tokens, index);
            let (left, right) =
                (left_operand(&tokens, index, |own| own <= level), right_operand(&tokens, index, level));
            if left.is_empty() || right.is_empty() {
                // The template's parser will report this syntax error.
                return source.to_owned();
            }
            // In `a + b + c` the second filter simply follows the first.
            let mut call = format!("|{filter}(");
            if !left.start.checked_sub(1).is_some_and(is_use) {
                let start = tokens[left_operand(&tokens, index, |own| own < level).start].0;
                edits.push((start..start, " (".to_owned()));
                call.insert(0, ')');
            }
            let last = right.end - 1;
            let (position, end) = (tokens[index].0, tokens[last].0 + tokens[last].1.len());
            edits.extend([(position..position + operator.len(), call), (end..end, ") ".to_owned())]);
        }
    }
    edits.sort_by_key(|(range, _)| (range.start, range.end));
    let (mut rewritten, mut copied) = (String::new(), 0);
    for (range, text) in edits {
        rewritten.extend([&source[copied..range.start], &text]);
        copied = range.end;
    }
    rewritten + &source[copied..]
}

fn precedence(tokens: &[Token], index: usize) -> Precedence {
    let before = |distance: usize| index.checked_sub(distance).map_or("", |index| tokens[index].1);
    // An attribute or a test may have the name of a keyword.
    let is_name = matches!((before(2), before(1)), (_, "." | "is") | ("is", "not"));
    let follows_operand = || {
        before(1).ends_with(|last: char| last.is_alphanumeric() || "_'\")]}".contains(last))
            && !(LOOSEST.contains(&before(1)) && before(2) != ".")
    };
    match tokens[index].1 {
        "+" | "-" if follows_operand() => Precedence::Sum,
        "~" => Precedence::Concatenation,
        token if LOOSEST.contains(&token) && !is_name => Precedence::Loosest,
        _ => Precedence::Tightest,
    }
}

/// The tokens before the operator at `index` that make up its operand.
fn left_operand(tokens: &[Token], index: usize, ends: impl Fn(Precedence) -> bool) -> Range<usize> {
    let mut depth = 0;
    let is_inside = |&index: &usize| {
        depth -= nesting(tokens[index].1);
        depth > 0 || (depth == 0 && !ends(precedence(tokens, index)))
    };
    index - (0..index).rev().take_while(is_inside).count()..index
}

/// The same, for those after it.
fn right_operand(tokens: &[Token], index: usize, level: Precedence) -> Range<usize> {
    let mut depth = 0;
    let is_inside = |&index: &usize| {
        depth += nesting(tokens[index].1);
        depth > 0 || (depth == 0 && precedence(tokens, index) > level)
    };
    index + 1..index + 1 + (index + 1..tokens.len()).take_while(is_inside).count()
}

fn nesting(token: &str) -> i32 {
    i32::from(matches!(token, "(" | "[" | "{")) - i32::from(matches!(token, ")" | "]" | "}"))
}

/// The tokens of the expressions in the next `{{ }}` or `{% %}` from `at` on. Moves `at` past it.
fn next_tag<'a>(source: &'a str, at: &mut usize) -> Option<Vec<Token<'a>>> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r#"(?s)"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[0-9][0-9_.]*[eE][-+]?[0-9]+|\w+|\S"#;
        Regex::new(pattern).expect("the pattern is valid")
    });
    let end = loop {
        *at += source[*at..].find('{')? + 1;
        match source.as_bytes().get(*at)? {
            b'#' => *at += source[*at..].find("#}")?,
            b'{' => break "}}",
            b'%' => break "%}",
            _ => {}
        }
    };
    // A sign just inside a tag controls white space.
    *at += 1 + usize::from(source[*at + 1..].starts_with(['-', '+']));
    let (mut tokens, mut braces) = (Vec::new(), 0);
    loop {
        let token = TOKEN.find_at(source, *at)?;
        *at = token.end();
        let rest = &source[token.start()..];
        if braces == 0 && rest.strip_prefix(['-', '+']).unwrap_or(rest).starts_with(end) {
            break;
        }
        braces += i32::from(token.as_str() == "{") - i32::from(token.as_str() == "}");
        tokens.push((token.start(), token.as_str()));
    }
    if end == "%}" && !tokens.is_empty() && tokens.remove(0).1 == "raw" {
        *at += source[*at..].find("endraw")?;
    }
    Some(tokens)
}
