//! What Jinja's `indent`, `escape`, `+` and `~` do to text, where minijinja's do something else.

use std::sync::LazyLock;

use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, State, Value, context};
use regex::Regex;

use super::operators;
use super::python_str::{has_exponent, python_text};

const ADD: &str = "jinja_add";
const CONCATENATE: &str = "jinja_concatenate";
/// The most bytes that one `indent` may add.
const MAX_INDENTATION: usize = 1 << 26;
/// Where Python's `splitlines` splits, besides `\r\n`.
const LINE_ENDS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];

pub(super) fn install(environment: &mut Environment) {
    environment.add_filter("indent", indent);
    environment.add_filter("escape", escape);
    environment.add_filter("e", escape);
    environment.add_filter(ADD, add);
    environment
        .add_filter(CONCATENATE, |left: &Value, right: &Value| format!("{}{}", python_text(left), python_text(right)));
}

/// The source with Jinja's operators in place of minijinja's, if they could differ in this context.
pub(super) fn with_operators(mut source: String, context: &Value) -> String {
    static MARKS_SAFE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\|\s*(safe|e|escape)\b").expect("the pattern is valid"));
    let marks_safe = MARKS_SAFE.is_match(&source);
    if source.contains('~') && (marks_safe || has_exponent(context, 0)) {
        source = operators::to_filter(&source, "~", CONCATENATE);
    }
    if marks_safe { operators::to_filter(&source, "+", ADD) } else { source }
}

/// Text that is added to a safe string is escaped, even though a chat template is no HTML.
fn add(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    match (left.as_str(), right.as_str()) {
        (Some(_), Some(_)) if left.is_safe() || right.is_safe() => {
            Ok(Value::from_safe_string(format!("{}{}", escape(left), escape(right))))
        }
        (Some(left), Some(right)) => Ok([left, right].concat().into()),
        _ => state
            .env()
            .compile_expression("left + right")?
            .eval(context! { left => left.clone(), right => right.clone() }),
    }
}

fn escape(value: &Value) -> Value {
    const ENTITIES: [(char, &str); 5] = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    if value.is_safe() {
        return value.clone();
    }
    let mut text = python_text(value).to_string();
    for (letter, entity) in ENTITIES {
        text = text.replace(letter, entity);
    }
    Value::from_safe_string(text)
}

/// The width is a number of spaces, or a text.
fn indent(
    value: &Value,
    width: Option<Value>,
    first: Option<bool>,
    blank: Option<bool>,
    named: Kwargs,
) -> Result<Value, Error> {
    let invalid = |problem: &'static str| Error::new(ErrorKind::InvalidOperation, problem);
    let width = width.or(named.get("width")?).unwrap_or(4.into());
    let (first, blank) = (first.or(named.get("first")?) == Some(true), blank.or(named.get("blank")?) == Some(true));
    named.assert_all_used()?;

    let text =
        format!("{}\n", value.as_str().ok_or_else(|| invalid("only a text can be indented"))?).replace("\r\n", "\n");
    let lines: Vec<&str> = text.split_terminator(LINE_ENDS).collect();
    let (unit, count) = match width.as_str() {
        Some(prefix) => (prefix, 1),
        None => (" ", usize::try_from(width.clone())?),
    };
    if count.saturating_mul(unit.len()).saturating_mul(lines.len()) > MAX_INDENTATION {
        return Err(invalid("the indent is too wide"));
    }
    let prefix = unit.repeat(count);
    let indented = |(number, line): (usize, &str)| {
        let is_indented = if number == 0 { first } else { blank || !line.is_empty() };
        if is_indented { format!("{prefix}{line}") } else { line.to_owned() }
    };
    let text = lines.into_iter().enumerate().map(indented).collect::<Vec<_>>().join("\n");
    Ok(if value.is_safe() { Value::from_safe_string(text) } else { text.into() })
}
