//! Finds stop strings in streamed text.

/// Holds back any text that may be the start of a stop string.
#[derive(Clone)]
pub(crate) struct StopStrings {
    stops: Vec<String>,
    /// Once a stop string is found, that and all after it.
    held: String,
    /// The index of the stop string that was found.
    found: Option<usize>,
}

impl StopStrings {
    pub fn new(stops: &[String]) -> StopStrings {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        StopStrings { stops, held: String::new(), found: None }
    }

    pub fn strings(&self) -> &[String] {
        &self.stops
    }

    /// Takes more text, and returns what is now certain to come before any stop string.
    pub fn push(&mut self, text: &str) -> String {
        self.held.push_str(text);
        // Of two that start at one place, the shorter is complete first.
        let found =
            self.stops.iter().enumerate().filter_map(|(at, stop)| Some((self.held.find(stop)?, stop.len(), at)));
        let (stop, index) = found.min().map(|(start, _, index)| (start, index)).unzip();
        self.found = index;
        let may_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let certain = stop.or_else(|| self.held.char_indices().map(|(start, _)| start).find(may_stop));
        self.held.drain(..certain.unwrap_or(self.held.len())).collect()
    }

    /// Returns what only looked like the start of a stop string.
    pub fn flush(&mut self) -> String {
        if self.found.is_some() { String::new() } else { std::mem::take(&mut self.held) }
    }

    pub fn found(&self) -> Option<&str> {
        self.found.map(|index| self.stops[index].as_str())
    }

    /// How many characters are held back.
    pub fn withheld(&self) -> usize {
        self.held.chars().count()
    }
}

/// Drops special tokens from a text, but keeps the text of those that are part of a stop string.
///
/// [`StopStrings`] then finds that like any other.
pub(super) struct SpecialTokenFilter {
    stops: Vec<String>,
    /// The suffix that may be the start of a stop string, including the text of its special tokens.
    tail: String,
    /// For each byte of it, whether that is to be dropped.
    is_hidden: Vec<bool>,
    /// How many of its bytes have gone out. The rest starts with a hidden one.
    sent: usize,
}

impl SpecialTokenFilter {
    pub fn new(stops: &[String]) -> SpecialTokenFilter {
        SpecialTokenFilter { stops: stops.to_vec(), tail: String::new(), is_hidden: Vec::new(), sent: 0 }
    }

    pub fn push_text(&mut self, text: &str) -> String {
        self.push(text, false)
    }

    pub fn push_special(&mut self, token_text: &str) -> String {
        self.push(token_text, true)
    }

    pub fn flush(&mut self) -> String {
        self.send(self.tail.len())
    }

    /// How many characters of ordinary text are held back.
    pub fn withheld(&self) -> usize {
        self.unsent(self.tail.len()).count()
    }

    fn push(&mut self, piece: &str, is_special: bool) -> String {
        self.tail.push_str(piece);
        self.is_hidden.resize(self.tail.len(), is_special);
        let mut kept_from = self.tail.len();
        for (start, _) in self.tail.char_indices() {
            for stop in &self.stops {
                if self.tail[start..].starts_with(stop) {
                    self.is_hidden[start..][..stop.len()].fill(false);
                } else if stop.starts_with(&self.tail[start..]) {
                    kept_from = kept_from.min(start);
                }
            }
        }
        let undecided = (kept_from..self.tail.len()).find(|&at| self.is_hidden[at]);
        let text = self.send(undecided.unwrap_or(self.tail.len()));
        self.tail.drain(..kept_from);
        self.is_hidden.drain(..kept_from);
        self.sent -= kept_from;
        text
    }

    fn send(&mut self, end: usize) -> String {
        let text = self.unsent(end).collect();
        self.sent = self.sent.max(end);
        text
    }

    fn unsent(&self, end: usize) -> impl Iterator<Item = char> {
        let is_due = move |at: usize| (self.sent..end).contains(&at) && !self.is_hidden[at];
        self.tail.char_indices().filter(move |&(at, _)| is_due(at)).map(|(_, character)| character)
    }
}
