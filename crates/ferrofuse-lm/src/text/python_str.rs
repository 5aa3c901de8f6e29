//! Prints values as Python's `str` does. minijinja differs only in floats that take an exponent, such as `1e-07`.

use minijinja::value::ValueKind;
use minijinja::{Environment, Value};

/// A template can nest values far deeper than the stack allows. No data does.
const MAX_DEPTH: usize = 128;

/// Makes `{{ x }}` and the filters `string` and `join` print as Python does.
pub(super) fn install(environment: &mut Environment) {
    environment.set_formatter(|out, state, value| minijinja::escape_formatter(out, state, &python_text(value)));
    environment.add_filter("string", |state: &minijinja::State, value: &Value| {
        minijinja::filters::string(state, &python_text(value))
    });
    environment.add_filter("join_items", minijinja::filters::join);
    environment.add_filter("join", |state: &mut minijinja::State, arguments: &[Value]| {
        let mut arguments = arguments.to_vec();
        if let Some(items) = arguments.first_mut().filter(|items| has_exponent(items, 0)) {
            let has_objects = items.try_iter()?.any(|item| item.kind() == ValueKind::Map);
            if !has_objects {
                *items = items.try_iter()?.map(|item| python_text(&item)).collect();
            }
        }
        state.apply_filter("join_items", &arguments)
    });
}

/// Replaces a value with Python's text for it if minijinja would print it differently, and leaves any other as it is.
pub(super) fn python_text(value: &Value) -> Value {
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
