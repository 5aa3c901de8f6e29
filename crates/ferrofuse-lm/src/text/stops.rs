//! Ends a text before the first of some stop strings.

/// Holds back any text that may be the start of a stop string.
#[derive(Clone)]
pub(crate) struct StopStrings {
    stops: Vec<String>,
    /// Once a stop string is found, that and all after it.
    held: String,
    found: bool,
}

impl StopStrings {
    pub fn new(stops: &[String]) -> StopStrings {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        StopStrings { stops, held: String::new(), found: false }
    }

    /// Takes more text, and returns what is now certain to come before any stop string.
    pub fn push(&mut self, text: &str) -> String {
        self.held.push_str(text);
        let stop = self.stops.iter().filter_map(|stop| self.held.find(stop)).min();
        self.found = stop.is_some();
        let may_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let certain = stop.or_else(|| self.held.char_indices().map(|(start, _)| start).find(may_stop));
        self.held.drain(..certain.unwrap_or(self.held.len())).collect()
    }

    /// Returns what only looked like the start of a stop string.
    pub fn flush(&mut self) -> String {
        if self.found { String::new() } else { std::mem::take(&mut self.held) }
    }

    pub fn found(&self) -> bool {
        self.found
    }

    /// How many characters have come in and not gone out.
    pub fn withheld(&self) -> usize {
        self.held.chars().count()
    }
}
