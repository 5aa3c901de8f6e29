//! Parses JSON within a budget of values, since a small one takes a hundred times more memory than its text.

use std::fmt::{self, Formatter};

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

pub const MAX_VALUES: usize = 100_000;

/// Counts the values of one request. As a seed it parses the next, and fails once there are too many.
#[derive(Default)]
pub struct ValueBudget {
    spent: usize,
}

impl ValueBudget {
    pub fn is_exceeded(&self) -> bool {
        self.spent > MAX_VALUES
    }

    /// Counts the values in a text that will be parsed later, as far as it is JSON.
    pub fn spend_on(&mut self, text: &str) {
        drop(self.deserialize(&mut serde_json::Deserializer::from_str(text)));
    }
}

impl<'de> DeserializeSeed<'de> for &mut ValueBudget {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        self.spent += 1;
        if self.is_exceeded() { Err(Error::custom("too many values")) } else { deserializer.deserialize_any(self) }
    }
}

impl<'de> Visitor<'de> for &mut ValueBudget {
    type Value = Value;

    fn expecting(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element_seed(&mut *self)? {
            list.push(item);
        }
        list.shrink_to_fit();
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(key) = entries.next_key()? {
            object.insert(key, entries.next_value_seed(&mut *self)?);
        }
        Ok(object.into())
    }
}
