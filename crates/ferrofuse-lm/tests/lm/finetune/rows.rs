//! What the fields of a row stand for.

use ferrofuse_lm::Result;
use ferrofuse_lm::finetune::Columns;
use serde_json::{Value, json};

use super::{PLAIN, examples, load, pair};
use crate::fixtures::assert_fails;

fn read(row: Value, columns: &str) -> Result<String> {
    examples(PLAIN, "data.jsonl", row.to_string(), columns).map(|examples| examples.concat())
}

fn turns() -> Value {
    json!([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}])
}

fn with(mut row: Value, fields: Value) -> Value {
    row.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    row
}

#[test]
fn the_usual_forms_are_one_example() {
    for row in [
        json!({"conversations": [{"from": "human", "value": "Q", "weight": 0.0}, {"from": "gpt", "value": "A", "weight": null}]}),
        json!({"conversation": [{"role": "User", "content": "Q"}, {"role": "model", "content": "A"}], "tools": ""}),
        json!({"messages": turns().to_string(), "tools": "[]", "system": ""}),
        json!({"messages": turns(), "prompt": "Q", "prompt_id": "f00", "text": null, "user": "ann"}),
        json!({"instruction": "Q", "input": "", "output": "A", "history": [], "text": "### Task\nQ\n### Response\nA"}),
        json!({"input": "Q", "output": "A"}),
        json!({"Question": "Q", "Answer": "A", "prompt": null}),
        json!({"prompt": [turns()[0]], "completion": turns()[1]}),
    ] {
        assert_eq!(read(row.clone(), "").unwrap(), pair("Q", "A"), "{row}");
    }
    assert_eq!(
        read(json!({"instruction": "Add", "input": "2, 2", "output": 4}), "").unwrap(),
        pair("Add\n\n2, 2", "4")
    );
    assert_eq!(read(json!({"instruction": "Q", "context": "C", "response": "A"}), "").unwrap(), pair("Q\n\nC", "A"));
    assert_fails(read(json!({"instruction": null, "input": "", "output": "A"}), ""), "fill in what is missing");
    assert_eq!(examples(PLAIN, "a", "{\"text\": \"\"}\n{\"text\": \"T\"}", "").unwrap(), ["<s>«T</s>»"]);
}

#[test]
fn a_system_field_is_the_system_message() {
    let told = json!([{"role": "system", "content": "S"}, turns()[0], turns()[1]]);
    for row in [
        json!({"system": "S", "messages": turns()}),
        json!({"system": "S", "messages": told}),
        json!({"System Prompt": "S", "question": "Q", "response": "A"}),
    ] {
        assert_eq!(read(row, "").unwrap(), format!("<turn>system:S</s>{}", pair("Q", "A")));
    }
    assert_fails(read(json!({"system": "T", "messages": told}), ""), "`system` differs from the system message");
    assert_fails(examples("", "a", r#"{"system": "S", "prompt": "Q", "completion": "A"}"#, ""), "`system`");
}

#[test]
fn a_field_that_may_change_the_meaning_is_refused_until_it_is_ignored() {
    let (text, both) = (json!({"text": "Q A"}), json!({"prompt": "Q", "completion": "A"}));
    let cases = [
        (&text, "completion", json!("A")),
        (&text, "system", json!("S")),
        (&text, "label", json!(1)),
        (&both, "label", json!(false)),
        (&both, "is_correct", json!(false)),
        (&both, "weight", json!(0)),
        (&both, "rejected", json!("B")),
        (&both, "answer", json!("B")),
        (&both, "response_b", json!("B")),
        (&both, "reasoning", json!("Because")),
        (&both, "history", json!([["Hi", "Hello"]])),
        (&both, "choices", json!(["A", "B"])),
        (&both, "images", json!(["a.png"])),
        (&both, "text", json!("A passage")),
        (&json!({"messages": turns()}), "functions", json!([{"name": "f"}])),
        (&json!({"messages": turns()}), "context", json!("C")),
        (&json!({"input_ids": [5, 6]}), "label", json!(0)),
    ];
    for (row, name, value) in cases {
        let extended = with(row.clone(), json!({name: value}));
        assert_fails(read(extended.clone(), ""), &format!("line 1: `{name}` may change"));
        assert_eq!(read(extended, &format!("ignore={name}")).unwrap(), read(row.clone(), "").unwrap());
    }
    let flagged = json!({"messages": [turns()[0], with(turns()[1].clone(), json!({"train": false}))]});
    assert_fails(read(flagged.clone(), ""), "`messages[1]` has `train`");
    assert_eq!(read(flagged, "ignore=train").unwrap(), pair("Q", "A"));
}

#[test]
fn metadata_is_ignored_and_listed() {
    let metadata = json!({"id": 7, "source": "web", "prompt_id": "f00", "num_messages": 2, "has_image": false});
    let file =
        format!("{}\n{}", with(json!({"messages": turns()}), metadata), json!({"text": "T", "url": "u", "x": null}));
    assert_eq!(load(file).unwrap().ignored(), ["has_image", "id", "num_messages", "prompt_id", "source", "url"]);
}

#[test]
fn columns_name_the_fields() {
    let row = json!({"Q text": "Q", "a": "A", "doc": "D", "text": "T", "answer": "B", "chat": turns(), "rules": "S"});
    let named = |columns: &str| read(row.clone(), columns);
    assert_eq!(named("prompt=Q text, completion=a").unwrap(), pair("Q", "A"));
    assert_eq!(named("prompt=doc,prompt=q_text").unwrap(), pair("D\n\nQ", "B"));
    assert_eq!(named("text=doc,ignore=q_text").unwrap(), "<s>«D</s>»");
    assert_eq!(
        named("messages=chat,system=rules,ignore=q_text").unwrap(),
        format!("<turn>system:S</s>{}", pair("Q", "A"))
    );
    assert_fails(named("prompt=q_text,completion=a,system=rule"), "names `rule`, which no row has");
    assert_eq!(examples(PLAIN, "a.csv", "de;en\nRot;Red\n", "prompt=de,completion=en").unwrap(), [pair("Rot", "Red")]);
    for (list, problem) in [("prompt", "PART=NAME"), ("reply=a", "`reply` is not"), ("text=a,ignore=A", "named twice")]
    {
        assert_fails(list.parse::<Columns>(), problem);
    }
}

/// A row that calls the tool `tide`, whose parameters have these properties.
fn tool_use(properties: Value, arguments: Value) -> Value {
    let function = json!({"name": "tide", "parameters": {"type": "object", "properties": properties}});
    let call = json!({"type": "function", "function": {"name": "tide", "arguments": arguments}});
    let messages = json!([turns()[0], {"role": "assistant", "tool_calls": [call]}]);
    json!({"messages": messages, "tools": [{"type": "function", "function": function}]})
}

#[test]
fn tools_are_the_same_as_json_text_and_as_bare_functions() {
    let plain = tool_use(json!({"port": {"type": "string"}}), json!({"port": "Oslo"}));
    let (tool, call) = (&plain["tools"][0], &plain["messages"][1]["tool_calls"][0]);
    let text_schema = json!({"name": "tide", "parameters": tool["function"]["parameters"].to_string()});
    let sharegpt =
        json!([{"from": "human", "value": "Q"}, {"from": "function_call", "value": call["function"].to_string()}]);
    let expected = read(plain.clone(), "").unwrap();
    assert!(expected.ends_with(r#"«[{"name": "tide", "arguments": {"port": "Oslo"}}]</s>»"#), "{expected}");
    for fields in [
        json!({"tools": plain["tools"].to_string()}),
        json!({"tools": [tool.to_string()]}),
        json!({"tools": [text_schema]}),
        json!({"tools": json!([tool["function"]]).to_string(), "messages": sharegpt}),
        json!({"messages": [turns()[0], {"role": "assistant", "tool_calls": json!([call]).to_string()}]}),
    ] {
        assert_eq!(read(with(plain.clone(), fields), "").unwrap(), expected);
    }
    assert_fails(
        read(with(plain.clone(), json!({"tools": "tide(port)"})), ""),
        "`tools` is text that is not valid JSON",
    );
    assert_fails(read(with(plain, json!({"tools": [{}]})), ""), "`tools[0]` must be a function with a name");
}

#[test]
fn the_nulls_of_arrow_go_and_those_that_are_meant_stay() {
    let optional = json!({"type": ["string", "null"], "enum": ["m", null], "default": null});
    let clean = tool_use(
        json!({"port": {"type": "string"}, "unit": optional, "day": {"type": "string"}}),
        json!({"port": "Oslo", "unit": null}),
    );
    let padded = tool_use(
        json!({"port": {"type": "string", "default": null, "items": null}, "default": null, "unit": optional, "day": {"type": "string"}}),
        json!({"port": "Oslo", "ticker": null, "unit": null, "day": null}),
    );
    let expected = read(clean, "").unwrap();
    assert!(
        expected.contains(r#"["m", null], "default": null}"#) && expected.contains(r#""unit": null}}]"#),
        "{expected}"
    );
    assert_eq!(read(padded, "").unwrap(), expected);

    let typed = read(tool_use(json!({"day": {"type": "string", "default": null}}), json!({"day": null})), "").unwrap();
    assert!(typed.contains(r#""default": null"#) && typed.contains(r#"{"day": null}"#), "{typed}");
}
