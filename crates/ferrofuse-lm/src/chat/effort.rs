//! Reasoning effort, and its mapping to the nearest level that a chat template accepts.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use serde_json::{Map, Value};

use super::dialect;
use crate::{ChatOptions, ChatTemplate, Error, Message};

const EFFORT: &str = "reasoning_effort";
const SWITCH: &str = "enable_thinking";

/// How long a model is to think before it answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ReasoningEffort {
    /// Not at all, or else as little as it can.
    None,
    /// `minimal`
    Minimal,
    /// `low`
    Low,
    /// `medium`
    Medium,
    /// `high`
    High,
    /// `xhigh`
    XHigh,
    /// `max`
    Max,
}

const LEVELS: [(ReasoningEffort, &str); 7] = [
    (ReasoningEffort::None, "none"),
    (ReasoningEffort::Minimal, "minimal"),
    (ReasoningEffort::Low, "low"),
    (ReasoningEffort::Medium, "medium"),
    (ReasoningEffort::High, "high"),
    (ReasoningEffort::XHigh, "xhigh"),
    (ReasoningEffort::Max, "max"),
];

impl ReasoningEffort {
    /// Adds the variables that ask a template for this effort, unless they are set already.
    ///
    /// These are `enable_thinking`, and `reasoning_effort` at the nearest level that the template takes. Of two that
    /// are as near, that is the higher.
    pub fn apply(self, template: &ChatTemplate, variables: &mut Map<String, Value>) {
        variables.entry(SWITCH).or_insert((self != ReasoningEffort::None).into());
        if variables.contains_key(EFFORT) || !template.mentions(EFFORT) {
            return;
        }
        let dialect = dialect::of(template);
        let mut levels = LEVELS.map(|(level, _)| level).to_vec();
        // A request for some reasoning must not be rounded down to none.
        levels.retain(|&level| level != ReasoningEffort::None || self == level);
        levels.retain(|&level| dialect.is_none_or(|dialect| dialect.knows_effort(level)));
        let mut options = ChatOptions { variables: variables.clone(), ..ChatOptions::default() };
        let distance = |level: &ReasoningEffort| ((*level as u8).abs_diff(self as u8), *level < self);
        while let Some(nearest) = levels.iter().copied().min_by_key(distance) {
            options.variables.insert(EFFORT.to_owned(), nearest.to_string().into());
            if template.render(&[Message::user("?")], &options).is_ok() {
                variables.insert(EFFORT.to_owned(), nearest.to_string().into());
                return;
            }
            levels.retain(|&level| level != nearest);
        }
    }
}

impl Display for ReasoningEffort {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(LEVELS[*self as usize].1)
    }
}

impl FromStr for ReasoningEffort {
    type Err = Error;

    fn from_str(text: &str) -> Result<ReasoningEffort, Error> {
        let names = || LEVELS.map(|(_, name)| name).join(", ");
        let level = LEVELS.into_iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        level.map(|(level, _)| level).ok_or_else(|| Error::Invalid(format!("the effort must be one of {}", names())))
    }
}
