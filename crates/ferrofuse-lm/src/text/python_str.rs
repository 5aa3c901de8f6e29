//! Prints values as Python's `str` does. minijinja differs only in floats that take an exponent, such as `1e-07`.

use minijinja::value::ValueKind;
use minijinja::{Environment, Value};

/// Turns a value into its text if minijinja would spell it differently, and leaves any other as it is.
const SPELL: &str = "as_in_python";
/// A template can nest values far deeper than the stack allows. No data does.
const MAX_DEPTH: usize = 128;
/// These bind less tightly than `~`, so they end an operand of it.
const LOOSER: [&str; 24] = [
    "~",
    "+",
    "-",
    ",",
    ":",
    "=",
    "!",
    "<",
    ">",
    "if",
    "else",
    "elif",
    "and",
    "or",
    "not",
    "in",
    "recursive",
    "set",
    "do",
    "include",
    "extends",
    "import",
    "from",
    "as",
];

/// Makes `{{ x }}` and the filters `string` and `join` print as Python does. [`spell_concatenations`] does so for `~`.
pub(super) fn install(environment: &mut Environment) {
    environment.set_formatter(|out, state, value| minijinja::escape_formatter(out, state, &spell(value)));
    environment.add_filter(SPELL, spell);
    environment.add_filter("string", |state: &minijinja::State, value: &Value| {
        minijinja::filters::string(state, &spell(value))
    });
    environment.add_filter("join_items", minijinja::filters::join);
    environment.add_filter("join", |state: &mut minijinja::State, arguments: &[Value]| {
        let mut arguments = arguments.to_vec();
        if let Some(items) = arguments.first_mut().filter(|items| has_exponent(items, 0)) {
            let has_objects = items.try_iter()?.any(|item| item.kind() == ValueKind::Map);
            if !has_objects {
                *items = items.try_iter()?.map(|item| spell(&item)).collect();
            }
        }
        state.apply_filter("join_items", &arguments)
    });
}

fn spell(value: &Value) -> Value {
    if has_exponent(value, 0) { repr(value, 0).into() } else { value.clone() }
}

fn as_float(value: &Value) -> Option<f64> {
    (value.is_number() && !value.is_integer()).then(|| f64::try_from(value.clone()).ok()).flatten()
}

/// Whether a value is or holds a float that Python prints with an exponent.
pub(super) fn has_exponent(value: &Value, depth: usize) -> bool {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Seq if depth < MAX_DEPTH => items().any(|item| has_exponent(&item, depth + 1)),
        ValueKind::Map if depth < MAX_DEPTH => {
            items().any(|key| value.get_item(&key).is_ok_and(|item| has_exponent(&item, depth + 1)))
        }
        _ => as_float(value).is_some_and(|number| number != 0.0 && !(1e-4..1e16).contains(&number.abs())),
    }
}

fn repr(value: &Value, depth: usize) -> String {
    let list = |item: &dyn Fn(Value) -> String| value.try_iter().into_iter().flatten().map(item).collect::<Vec<_>>();
    match value.kind() {
        ValueKind::Seq if depth < MAX_DEPTH => format!("[{}]", list(&|item| repr(&item, depth + 1)).join(", ")),
        ValueKind::Map if depth < MAX_DEPTH => {
            let entry = |key: Value| format!("{key:?}: {}", repr(&value.get_item(&key).unwrap_or_default(), depth + 1));
            format!("{{{}}}", list(&entry).join(", "))
        }
        _ => as_float(value).map_or_else(|| format!("{value:?}"), float),
    }
}

/// Rust's debug form changes to an exponent where Python does, but writes it without a sign or a leading zero.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text.to_lowercase(),
    }
}

/// Rewrites each `a ~ b` to filter both operands, since minijinja has no hook for that operator.
pub(super) fn spell_concatenations(source: &str) -> String {
    let mut insertions: Vec<(usize, String)> = Vec::new();
    let mut at = 0;
    while let Some(tokens) = next_tag(source, &mut at) {
        let mut operands: Vec<(usize, usize)> = Vec::new();
        for tilde in (0..tokens.len()).filter(|&index| tokens[index].1 == "~") {
            let before = operand_length(tokens[..tilde].iter().rev(), ")]}", "([{");
            let after = operand_length(tokens[tilde + 1..].iter(), "([{", ")]}");
            operands.extend([(tilde - before, tilde), (tilde + 1, tilde + 1 + after)]);
        }
        operands.sort_unstable();
        operands.dedup();
        for (first, end) in operands.into_iter().filter(|(first, end)| first < end) {
            let (start, text) = tokens[end - 1];
            insertions.extend([(tokens[first].0, " (".to_owned()), (start + text.len(), format!(")|{SPELL} "))]);
        }
    }
    insertions.sort_by_key(|&(position, _)| position);
    let (mut rewritten, mut copied) = (String::new(), 0);
    for (position, text) in insertions {
        rewritten.extend([&source[copied..position], &text]);
        copied = position;
    }
    rewritten + &source[copied..]
}

/// How many of some tokens, which lead away from a `~`, make up its operand.
fn operand_length<'a>(tokens: impl Iterator<Item = &'a (usize, &'a str)>, opening: &str, closing: &str) -> usize {
    let mut depth = 0;
    let is_inside = |&&(_, token): &&(usize, &str)| {
        depth += i32::from(opening.contains(token)) - i32::from(closing.contains(token));
        depth > 0 || (depth == 0 && !LOOSER.contains(&token))
    };
    tokens.take_while(is_inside).count()
}

/// The tokens of the next `{{ }}` or `{% %}` from `at` on, each with its position. Moves `at` past it.
fn next_tag<'a>(source: &'a str, at: &mut usize) -> Option<Vec<(usize, &'a str)>> {
    static TOKEN: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
        let pattern = r#"(?s)"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[0-9][0-9_.]*[eE][-+]?[0-9]+|\w+|\S"#;
        regex::Regex::new(pattern).expect("the pattern is valid")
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
    *at += 1;
    let (mut tokens, mut braces) = (Vec::new(), 0);
    loop {
        let token = TOKEN.find_at(source, *at)?;
        *at = token.end();
        if braces == 0 && source[token.start()..].starts_with(end) {
            break;
        }
        braces += i32::from(token.as_str() == "{") - i32::from(token.as_str() == "}");
        tokens.push((token.start(), token.as_str()));
    }
    if tokens.iter().map(|&(_, token)| token).filter(|token| !["-", "+"].contains(token)).eq(["raw"]) {
        *at += source[*at..].find("endraw")?;
    }
    Some(tokens)
}
