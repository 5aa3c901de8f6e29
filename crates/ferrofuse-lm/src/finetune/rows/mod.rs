//! Reads what a row of a data file says. Each field is used, refused, or listed as metadata.

mod columns;
mod fields;
mod tools;
mod turns;

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;

pub use self::columns::Columns;
use self::columns::Part;
use self::fields::{Field, Fields};
use super::invalid;
use crate::{Conversation, Message, Result};

/// Data whose rows each have fields of their own would otherwise fill the screen with their names.
const MAX_LISTED: usize = 100;

/// What there is to learn in a row.
pub(super) enum Row {
    Ids(Vec<u32>),
    Text(String),
    /// A prompt and its completion, with nothing else that only a chat template could write.
    Pair(String, String),
    /// A conversation, and the indices of the replies to learn.
    Chat(Box<Conversation>, Vec<usize>),
}

/// Reads the rows of one file.
pub(super) struct RowReader<'a> {
    columns: &'a Columns,
    /// The keys that were named in `columns`, and that no row has had yet.
    unseen: Vec<&'a str>,
    ignored: BTreeSet<String>,
}

impl<'a> RowReader<'a> {
    pub fn new(columns: &'a Columns) -> RowReader<'a> {
        RowReader { columns, unseen: columns.named().map(|(_, key)| key).collect(), ignored: BTreeSet::new() }
    }

    /// The row that a record holds, or `None` if all its fields are blank.
    pub fn read(&mut self, record: Value) -> Result<Option<Row>> {
        let Value::Object(object) = record else { return Err(invalid("an example is a JSON object; this is not")) };
        let has_fields = !object.is_empty();
        let mut fields = Fields::new(object, self.columns);
        self.unseen.retain(|&key| fields.remaining.iter().all(|field| field.key != key));
        if has_fields && fields.remaining.iter().all(Field::is_blank) {
            return Ok(None);
        }
        let form = form(&fields)?;
        let row = match form {
            Part::Ids => Row::Ids(ids(&mut fields)?),
            Part::Text => Row::Text(text(required(&mut fields, Part::Text)?)?),
            _ => self.chat(&mut fields, form)?,
        };
        self.check_unused(&fields, form, &row)?;
        Ok(Some(row))
    }

    /// The names of the fields that were not used. It is an error if a column was named that no row has.
    pub fn finish(self) -> Result<Vec<String>> {
        match self.unseen.first() {
            Some(key) => Err(invalid(format!("--columns names `{key}`, which no row has"))),
            None => Ok(self.ignored.into_iter().collect()),
        }
    }

    /// The row of a `form` that has turns.
    fn chat(&self, fields: &mut Fields, form: Part) -> Result<Row> {
        let mut turns = turns::Turns::new(self.columns);
        let (first_reply, is_plain) = if form == Part::Messages {
            turns.add_list(required(fields, Part::Messages)?)?;
            (0, false)
        } else {
            let prompt = prompt(fields)?;
            let completion = required(fields, Part::Completion)?;
            let is_plain =
                [&prompt, &completion].iter().all(|field| !field.value.is_array() && !field.value.is_object());
            turns.add(prompt, "user")?;
            let first_reply = turns.messages.len();
            turns.add(completion, "assistant")?;
            (first_reply, is_plain)
        };
        let system = fields.take_unless_blank(Part::System)?;
        let tools = fields.take_unless_blank(Part::Tools)?;
        let variables = fields.take_unless_blank(Part::Variables)?;
        let is_plain = is_plain && system.is_none() && tools.is_none() && variables.is_none();

        let mut conversation = Conversation { messages: turns.messages, ..Conversation::default() };
        let added = system.map_or(Ok(0), |system| add_system(&mut conversation.messages, system))?;
        tools::add(&mut conversation, tools, turns.has_arrow_nulls)?;
        if let Some(field) = variables {
            let Value::Object(variables) = field.into_json()? else {
                return Err(invalid("`chat_template_kwargs` must be an object"));
            };
            conversation.variables = variables.into_iter().filter(|(_, value)| !value.is_null()).collect();
        }
        let replies = turns::replies(&conversation.messages, first_reply + added)?;
        Ok(match &mut conversation.messages[..] {
            [prompt, reply] if is_plain => {
                Row::Pair(std::mem::take(&mut prompt.content), std::mem::take(&mut reply.content))
            }
            _ => Row::Chat(Box::new(conversation), replies),
        })
    }

    /// Lists the fields that are left as ignored, or refuses them if they may change what the row means.
    fn check_unused(&mut self, fields: &Fields, form: Part, row: &Row) -> Result<()> {
        let is_chosen = fields.is_named(form) || (form == Part::Completion && fields.is_named(Part::Prompt));
        let matters = |field: &Field| match fields.part(field) {
            _ if self.columns.ignores(&field.key) => false,
            // Token ids were made from the text in the same row.
            Some(_) if form == Part::Ids => false,
            Some(part @ (Part::System | Part::Tools | Part::Variables)) => !fields.is_named(part) || form == Part::Text,
            Some(Part::Input) => (!is_chosen || form == Part::Completion) && !row.is_repeated_by(field),
            // In a row with a conversation or a text, this is the author.
            Some(Part::Prompt) if field.key == "user" => false,
            Some(_) => !is_chosen && !row.is_repeated_by(field),
            None => columns::may_matter(&field.key, &field.value) && !row.is_repeated_by(field),
        };
        let filled = fields.remaining.iter().filter(|field| !field.is_blank());
        let (refused, ignored): (Vec<&Field>, Vec<&Field>) = filled.partition(|field| matters(field));
        if !refused.is_empty() {
            let names: Vec<String> = refused.iter().map(|field| format!("`{}`", field.name)).collect();
            let entries: Vec<String> = refused.iter().map(|field| format!("ignore={}", field.key)).collect();
            return Err(invalid(format!(
                "{} may change what this example means, and would not be used; name the fields to learn from with \
                 --columns prompt=NAME,completion=NAME, or go without: --columns {}",
                names.join(" and "),
                entries.join(",")
            )));
        }
        let room = MAX_LISTED.saturating_sub(self.ignored.len());
        self.ignored.extend(ignored.into_iter().take(room).map(|field| field.name.clone()));
        Ok(())
    }
}

impl Row {
    /// Whether a field only repeats the row: one of its texts, or as `text` all of them in some layout.
    fn is_repeated_by(&self, field: &Field) -> bool {
        let Some(other) = field.value.as_str().map(str::trim) else { return false };
        let texts: Vec<&str> = match self {
            Row::Ids(_) => return false,
            Row::Text(text) => return text.trim() == other,
            Row::Pair(prompt, completion) => vec![prompt, completion],
            Row::Chat(conversation, _) => conversation.messages.iter().map(|turn| turn.content.as_str()).collect(),
        };
        if field.key == "text" {
            return texts.iter().flat_map(|text| text.split("\n\n")).all(|paragraph| other.contains(paragraph.trim()));
        }
        texts.iter().any(|text| text.trim() == other)
    }
}

/// The part that decides a row's form: one that the user has named before others, and a filled one before a blank one.
fn form(fields: &Fields) -> Result<Part> {
    let has_prompt =
        fields.get(Part::Prompt).is_some() || fields.get(Part::Input).is_some_and(|input| !input.is_blank());
    let priority = |part: Part| {
        let field = fields.get(part).filter(|_| part != Part::Completion || has_prompt)?;
        let is_named = fields.is_named(part) || (part == Part::Completion && fields.is_named(Part::Prompt));
        Some(((!field.is_blank(), is_named), part))
    };
    // Of equals, the last one wins.
    let forms = [Part::Text, Part::Completion, Part::Messages, Part::Ids].into_iter().filter_map(priority);
    forms.max_by_key(|&(priority, _)| priority).map(|(_, part)| part).ok_or_else(|| {
        let names: Vec<&str> = fields.remaining.iter().map(|field| field.name.as_str()).collect();
        invalid(format!(
            "an example is an object with `messages`, with `prompt` and `completion`, or with `text`; this has values \
             for {names:?}; fill in what is missing, or name other fields with --columns prompt=NAME,completion=NAME"
        ))
    })
}

fn required(fields: &mut Fields, part: Part) -> Result<Field> {
    fields.take(part)?.ok_or_else(|| invalid(format!("`{}` is missing", part.usual_names()[0])))
}

/// The prompt, followed by the input that it is about. Either may stand alone.
fn prompt(fields: &mut Fields) -> Result<Field> {
    match (fields.take(Part::Prompt)?, fields.take(Part::Input)?) {
        (Some(prompt), Some(input)) if prompt.value != input.value => fields::joined(prompt, input),
        (prompt, input) => prompt.or(input).ok_or_else(|| invalid("`prompt` is missing")),
    }
}

fn text(field: Field) -> Result<String> {
    match field.value {
        Value::String(text) if text.trim().is_empty() => Err(invalid("the text to learn is empty")),
        Value::String(text) => Ok(text),
        _ => Err(invalid(format!("`{}` must be a string", field.name))),
    }
}

/// Starts the messages with a system text, unless they start with it already. Returns how many it added.
fn add_system(messages: &mut Vec<Message>, field: Field) -> Result<usize> {
    let name = field.name.clone();
    let text = field.into_text()?;
    match messages.first().filter(|first| first.role == "system") {
        Some(first) if first.content.trim() == text.trim() => Ok(0),
        Some(_) => {
            let remedy = format!("to keep that of the messages, use --columns ignore={}", columns::key(&name));
            Err(invalid(format!("`{name}` differs from the system message; {remedy}")))
        }
        None => {
            messages.insert(0, Message::system(text));
            Ok(1)
        }
    }
}

/// Token ids, all of which are learnt. Labels and masks must say the same.
fn ids(fields: &mut Fields) -> Result<Vec<u32>> {
    let ids = required(fields, Part::Ids)?.into_json()?;
    for field in fields.take_keys(|key| key == "labels" || key.contains("_mask")) {
        let name = field.name.clone();
        let is_labels = field.key == "labels";
        let marks = field.into_json()?;
        if is_labels && marks != ids {
            return Err(invalid("`labels` that differ from `input_ids` are not supported; use `messages`"));
        }
        if !is_labels && marks.as_array().is_some_and(|mask| mask.iter().any(|bit| bit == 0 || bit == false)) {
            let remedy = "drop padding, or use `messages`";
            return Err(invalid(format!("`{name}` leaves tokens out, which is not supported; {remedy}")));
        }
    }
    Vec::deserialize(ids).map_err(|_| invalid("`input_ids` must be a list of token ids"))
}
