//! Reads a row's tools as a client would send them, and clears them and their calls of the nulls that Arrow leaves.
//!
//! Arrow has one type for a column, so each object gets the keys of all the others, as nulls: one tool has the other
//! tools' properties, and one call their arguments. A null that the data means must stay.

use serde_json::{Value, json};

use super::fields::{Field, parsed};
use crate::finetune::invalid;
use crate::{Conversation, Result};

/// The keywords of a schema whose value may be null.
const NULLABLE: [&str; 2] = ["default", "const"];
/// The keywords whose values are data, not schemas.
const DATA: [&str; 4] = ["default", "const", "enum", "examples"];

/// Gives a conversation the tools in `field`. `has_arrow_nulls` says that its messages have been through Arrow.
pub(super) fn add(conversation: &mut Conversation, field: Option<Field>, mut has_arrow_nulls: bool) -> Result<()> {
    if let Some(field) = field {
        let name = field.name.clone();
        let mut tools = functions(field.into_json()?, &name)?;
        for (index, tool) in tools.iter_mut().enumerate() {
            if let Some(schema) = tool.pointer_mut("/function/parameters") {
                *schema = parsed(schema.take(), &format!("{name}[{index}].function.parameters"))?;
            }
            if !tool["function"]["name"].is_string() {
                return Err(invalid(format!("`{name}[{index}]` must be a function with a name")));
            }
        }
        let mut found = false;
        tools.iter_mut().for_each(|tool| found |= strip_schema_nulls(tool, false, false));
        if found {
            tools.iter_mut().for_each(|tool| _ = strip_schema_nulls(tool, false, true));
        }
        conversation.tools = tools;
        has_arrow_nulls = has_arrow_nulls || found;
    }
    let calls = conversation.messages.iter_mut().filter_map(|turn| turn.extra.get_mut("tool_calls")?.as_array_mut());
    for call in calls.flatten().filter_map(Value::as_object_mut) {
        call.retain(|_, value| !value.is_null());
        let Some(function) = call.get_mut("function") else { continue };
        let tool = conversation.tools.iter().find(|tool| tool["function"]["name"] == function["name"]);
        let schema = tool.map_or(&Value::Null, |tool| &tool["function"]["parameters"]);
        strip_argument_nulls(&mut function["arguments"], schema, has_arrow_nulls);
    }
    Ok(())
}

/// Tools or calls as a list of `{"type": "function", "function": ..}`. Data sets also hold the bare functions, a single
/// one, or the JSON text of each.
pub(super) fn functions(list: Value, name: &str) -> Result<Vec<Value>> {
    let entries = match list {
        Value::Array(entries) => entries,
        Value::Null => Vec::new(),
        single => vec![single],
    };
    let wrapped = |entry: Value| match parsed(entry, name)? {
        Value::Object(entry) if entry.get("function").is_some_and(Value::is_object) => Ok(entry.into()),
        Value::Object(mut function) => {
            let mut entry = json!({"type": "function"});
            function.shift_remove("type");
            if let Some(id) = function.shift_remove("id") {
                entry["id"] = id;
            }
            entry["function"] = function.into();
            Ok(entry)
        }
        _ => Err(invalid(format!("`{name}` must be a list of functions"))),
    };
    entries.into_iter().map(wrapped).collect()
}

/// Removes the nulls that no schema may hold, and tells whether there were any.
///
/// `is_properties` is for an object of properties. With `strictly`, a `default: null` goes too, unless its type has null.
fn strip_schema_nulls(schema: &mut Value, is_properties: bool, strictly: bool) -> bool {
    let keeps_null = !is_properties && (!strictly || admits_null(schema));
    let mut found = false;
    match schema {
        Value::Array(schemas) => {
            schemas.iter_mut().for_each(|schema| found |= strip_schema_nulls(schema, false, strictly))
        }
        Value::Object(fields) => fields.retain(|key, value| {
            if is_properties || !DATA.contains(&key.as_str()) {
                found |= strip_schema_nulls(value, !is_properties && key == "properties", strictly);
            }
            let stays = !value.is_null() || (keeps_null && NULLABLE.contains(&key.as_str()));
            found |= !stays;
            stays
        }),
        _ => {}
    }
    found
}

/// Removes the null arguments that the schema does not declare. After Arrow, only those stay whose type has null.
fn strip_argument_nulls(arguments: &mut Value, schema: &Value, has_arrow_nulls: bool) {
    match arguments {
        Value::Array(items) => {
            items.iter_mut().for_each(|item| strip_argument_nulls(item, &schema["items"], has_arrow_nulls))
        }
        Value::Object(fields) => fields.retain(|name, value| {
            let property = &schema["properties"][name];
            strip_argument_nulls(value, property, has_arrow_nulls);
            let is_undeclared = schema["properties"].is_object() && property.is_null();
            !value.is_null() || admits_null(property) || !(is_undeclared || has_arrow_nulls)
        }),
        _ => {}
    }
}

fn admits_null(schema: &Value) -> bool {
    let any =
        |keyword: &str, holds: fn(&Value) -> bool| schema[keyword].as_array().is_some_and(|all| all.iter().any(holds));
    schema["type"] == "null"
        || schema["nullable"] == true
        || any("type", |kind| kind == "null")
        || any("enum", Value::is_null)
        || any("anyOf", admits_null)
        || any("oneOf", admits_null)
}
