//! Schemas as pydantic, zod and schemars write them are enforced, or else refused before the reply starts.

use ferrofuse_lm::{ChatFormat, Conversation, GrammarCompiler, Message, Tokenizer, ToolChoice};
use serde_json::{Value, json};

use crate::fixtures::{assert_fails, folder, with_template};

fn compiler() -> (Tokenizer, GrammarCompiler) {
    let tokenizer = Tokenizer::load(folder("chat")).unwrap();
    let compiler = GrammarCompiler::new(&tokenizer, 275, &[1]).unwrap();
    (tokenizer, compiler)
}

#[track_caller]
fn assert_enforced(schema: &Value, valid: &[&str], invalid: &[&str]) {
    let (tokenizer, compiler) = compiler();
    let grammar = compiler.json(schema).unwrap();
    let follow = |text: &str| {
        let (mut grammar, tokens) = (grammar.clone(), tokenizer.encode_verbatim(&format!("{text}</s>")).unwrap());
        tokens.into_iter().try_for_each(|token| grammar.advance(token))
    };
    valid.iter().for_each(|text| follow(text).unwrap_or_else(|error| panic!("{text}: {error}")));
    invalid.iter().for_each(|text| assert!(follow(text).is_err(), "{text}"));
}

fn optional_properties(count: usize) -> Value {
    let properties: Value = (0..count).map(|index| (format!("p{index}"), json!({"type": "integer"}))).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

#[test]
fn many_optional_properties_are_enforced_to_the_end() {
    let (valid, invalid) = ([r#"{"p0": 1, "p1": 2, "p519": 3}"#, "{}"], [r#"{"p0": true}"#]);
    let mut open = optional_properties(520);
    open["additionalProperties"] = true.into();
    let either = json!({"anyOf": [optional_properties(520), optional_properties(521)]});
    for schema in [optional_properties(520), optional_properties(2048), open, either] {
        assert_enforced(&schema, &valid, &invalid);
    }
}

#[test]
fn too_many_at_once_are_refused_at_the_start() {
    let (reference, wide) = (json!({"$ref": "#/$defs/wide"}), optional_properties(1500));
    let nested = json!({"type": "array", "items": optional_properties(2049)});
    for schema in [nested, json!({"anyOf": [reference, optional_properties(1500)], "$defs": {"wide": wide}})] {
        assert_fails(compiler().1.json(&schema), "the limit is 2048");
    }
    // A required property closes those before it, and a value that holds itself opens none.
    let mut divided = optional_properties(2049);
    (divided["required"], divided["properties"]["p0"]) = (json!(["p9"]), json!({"$ref": "#"}));
    assert_enforced(&divided, &[r#"{"p0": {"p9": 1}, "p9": 1}"#], &["{}"]);

    let (format, mut conversation) = (ChatFormat::new(&with_template("Hi", &[])), Conversation::default());
    let function = json!({"name": "wide", "parameters": optional_properties(2049)});
    (conversation.messages, conversation.tool_choice) = (vec![Message::user("")], ToolChoice::Required);
    conversation.tools = vec![json!({"type": "function", "function": function})];
    assert!(format.request(&conversation).unwrap().0.grammar.is_some());
    conversation.tools[0]["function"]["strict"] = true.into();
    assert_fails(format.request(&conversation), "the tool `wide`");
}

#[test]
fn the_bounds_of_machine_numbers_are_enforced() {
    let (nanoseconds, beyond) = ("1767225600123456789", "9223372036854775808");
    let signed = json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX});
    assert_enforced(&signed, &["0", "-5", nanoseconds, "-9223372036854770000"], &[beyond, "-9223372036854775809"]);
    assert_enforced(&json!({"type": "integer", "minimum": i64::MIN}), &["-5", beyond], &["-9223372036854775809"]);
    let unsigned = json!({"type": "integer", "format": "uint64", "minimum": 0, "maximum": u64::MAX});
    assert_enforced(&unsigned, &["0", nanoseconds], &["-1", "18446744073709551616"]);
    let exclusive = json!({"type": "integer", "exclusiveMinimum": i64::MIN, "exclusiveMaximum": i64::MAX});
    assert_enforced(&exclusive, &["7"], &["9223372036854775807"]);
    for most in [f64::from(f32::MAX), f64::MAX] {
        let float = json!({"type": "number", "minimum": -most, "maximum": most});
        assert_enforced(&float, &["-1.5", "12345678.25"], &[&"9".repeat(310)]);
    }
}

#[test]
fn formats_outside_the_standard_are_annotations_or_patterns() {
    let string = |format: &str| json!({"type": "string", "format": format});
    for format in ["path", "file-path", "binary", "password"] {
        assert_enforced(&json!({"type": "array", "items": string(format)}), &[r#"["/a b"]"#], &["[1]"]);
    }
    let version_4 = r#""123e4567-e89b-42d3-a456-426614174000""#;
    assert_enforced(&string("uuid4"), &[version_4], &[&version_4.replace("42d3", "12d3"), r#""x""#]);
    assert_enforced(&string("base64"), &[r#""aGk=""#], &[r#""aGk""#]);
    assert_enforced(&string("date"), &[r#""2026-01-31""#], &[r#""soon""#]);
    assert_fails(compiler().1.json(&string("regex")), "regex");
    // Data and names that look like keywords are left alone.
    let lookalike = json!({"properties": {"format": {"const": {"format": "path"}}}, "required": ["format"]});
    assert_enforced(&lookalike, &[r#"{"format": {"format": "path"}}"#], &[r#"{"format": {}}"#]);
}

#[test]
fn the_keys_of_a_map_are_enforced() {
    let map =
        |names: Value, values: Value| json!({"type": "object", "propertyNames": names, "additionalProperties": values});
    let (integer, wrong) = (json!({"type": "integer"}), [r#"{"c": 1}"#, r#"{"a": "x"}"#]);
    for names in [json!({"enum": ["a", "b"]}), json!({"$ref": "#/$defs/Key"}), json!({"pattern": "^[ab]$"})] {
        let mut schema = map(names, integer.clone());
        schema["$defs"] = json!({"Key": {"enum": ["a", "b"], "title": "Key", "type": "string"}});
        assert_enforced(&schema, &["{}", r#"{"b": 1}"#, r#"{"a": 1, "b": 2}"#], &wrong);
    }
    assert_enforced(&map(json!({"const": "a"}), integer.clone()), &[r#"{"a": 1}"#], &wrong);
    assert_enforced(&map(json!({"enum": [1, 2]}), integer.clone()), &[r#"{"2": 1}"#], &wrong);
    assert_enforced(&map(json!({"type": "string"}), integer.clone()), &[r#"{"c": 1}"#], &wrong[1..]);
    assert_fails(compiler().1.json(&map(json!({"not": {"const": "a"}}), integer.clone())), "propertyNames");

    let deep = (0..20).fold(integer, |values, _| map(json!({"enum": ["a", "b", "d"]}), values));
    assert_enforced(&deep, &[r#"{"a": {"d": {}}}"#], &[r#"{"a": {"c": {}}}"#]);
}
