//! The parser's state machine: follows a reply from section to section, by what its dialect says of each marker.

use super::ReplyPart;
use super::tentative::TentativeCalls;
use crate::chat::calls::{Arguments, Call, Tools};
use crate::chat::dialect::{Markup, Section};
use crate::chat::prompt::{Opening, ReplyForm};
use crate::chat::scan::{self, Miss, Scan, after, first};
use crate::{Conversation, Tokenizer};

#[derive(Clone)]
enum State {
    At(Section),
    /// The prompt has opened the reasoning, which some models then do again.
    Reopening,
    /// In reasoning, at a tentative call that has been rejected.
    RejectedCall,
    /// The answer is the JSON value that was asked for, in which a marker is only text.
    Verbatim,
    Arguments(Box<Arguments>),
    /// After a call's closer, which may be repeated.
    AfterCloser,
    Done,
}

#[derive(Clone)]
pub(super) struct Splitter {
    state: State,
    /// Text that cannot be emitted yet.
    held: String,
    /// The parts that are ready.
    parts: Vec<ReplyPart>,
    tentative: Option<TentativeCalls>,
    /// Whether white space that comes now follows markup, and so is only layout.
    after_markup: bool,
    /// Whether more text may come.
    is_open: bool,
    /// What ends the latest call, besides the dialect's own closer.
    wrapper_closer: Option<&'static str>,
    form: ReplyForm,
    tools: Tools,
    special_markers: Vec<&'static str>,
    single_call: bool,
    has_schema: bool,
}

impl Splitter {
    pub fn new(conversation: &Conversation, form: ReplyForm, tokenizer: &Tokenizer) -> Splitter {
        let tools = Tools::of(conversation);
        let mut special_markers = form.markers(!tools.is_empty());
        special_markers.retain(|marker| tokenizer.special_id(marker).is_some());
        Splitter {
            state: match form.opening {
                Opening::Turn => State::At(Section::Start),
                Opening::Reasoning => State::Reopening,
                Opening::WithinReasoning => State::At(Section::Reasoning),
                Opening::Answer | Opening::WithinContent => State::At(Section::AnswerStart),
            },
            held: String::new(),
            parts: Vec::new(),
            tentative: None,
            after_markup: form.opening == Opening::Reasoning,
            is_open: true,
            wrapper_closer: None,
            form,
            tools,
            special_markers,
            single_call: conversation.allows_one_call(),
            has_schema: conversation.schema.is_some(),
        }
    }

    /// The markers that are special tokens.
    pub fn special_markers(&self) -> &[&'static str] {
        &self.special_markers
    }

    pub fn push(&mut self, text: &str) -> Vec<ReplyPart> {
        self.held.push_str(text);
        if let Some(tentative) = &mut self.tentative {
            tentative.text.push_str(text);
        }
        while let Some(next) = self.advance() {
            self.state = next;
        }
        std::mem::take(&mut self.parts)
    }

    pub fn finish(&mut self) -> Vec<ReplyPart> {
        self.is_open = false;
        let mut parts = self.push("");
        while let Some(tentative) = &self.tentative {
            if let Some(calls) = tentative.confirmed(if self.single_call { 1 } else { usize::MAX }) {
                parts.extend(calls);
                self.tentative = None;
            } else {
                self.state = self.reject_tentative();
                parts.extend(self.push(""));
            }
        }
        parts
    }

    /// Emits nothing more.
    pub fn stop(&mut self) {
        (self.state, self.tentative) = (State::Done, None);
    }

    pub fn is_reasoning(&self) -> bool {
        self.tentative.is_some() || matches!(self.state, State::At(Section::Reasoning) | State::Reopening)
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    pub fn withheld(&self) -> usize {
        self.tentative.as_ref().map_or(&self.held, |tentative| &tentative.text).chars().count()
    }

    /// Emits what the current state can, and returns the next state if that is known.
    fn advance(&mut self) -> Option<State> {
        if self.after_markup {
            self.keep_last(self.held.trim_start().len());
            self.after_markup = self.held.is_empty();
        }
        match &mut self.state {
            State::At(Section::Start) => self.read_opening(Section::Start, State::At(Section::AnswerStart)),
            State::At(Section::AnswerStart) => {
                let text = if self.has_schema { State::Verbatim } else { State::At(Section::Content) };
                self.read_opening(Section::AnswerStart, text)
            }
            State::At(Section::AfterCall) => self.follow_call(Section::AfterCall),
            State::AfterCloser => self.follow_call(Section::AnswerStart),
            &mut State::At(section) => self.read_text(section, false),
            State::RejectedCall => {
                self.state = State::At(Section::Reasoning);
                self.read_text(Section::Reasoning, true)
            }
            State::Reopening => match after(&self.held, self.form.reasoning?.open).map(str::len) {
                Ok(left) => Some(self.enter(Section::Reasoning, left)),
                Err(miss) => self.unless_open(miss, State::At(Section::Reasoning)),
            },
            State::Verbatim => {
                let closer = scan::find(&self.held, self.form.dialect.syntax().content_closer.as_slice());
                self.emit(Section::Content, closer.map_or(self.held.len(), |(at, _)| at));
                closer?.1.map(|_| State::Done)
            }
            State::Arguments(reader) => {
                let (mut rest, mut json) = (self.held.as_str(), String::new());
                let has_ended = reader.read(&mut rest, &mut json);
                self.keep_last(if has_ended || self.is_open { rest.len() } else { 0 });
                if !json.is_empty() {
                    self.add(ReplyPart::Arguments(json));
                }
                has_ended.then(|| self.after_call())
            }
            State::Done => None,
        }
    }

    /// The markup that the held text has at `start`, and how many bytes follow it.
    fn read_markup(&self, start: usize, section: Section) -> Scan<(Markup, usize)> {
        let text = &self.held[start..];
        let tag = match (self.form.reasoning, section) {
            (Some(tags), Section::Start) => {
                after(text, tags.open).map(|rest| (Markup::Enter(Section::Reasoning), rest))
            }
            (Some(tags), Section::Reasoning) => {
                after(text, tags.close).map(|rest| (Markup::Enter(Section::AnswerStart), rest))
            }
            _ => Err(Miss::Mismatch),
        };
        let (markup, rest) = first([tag, self.form.dialect.read_markup(text, section, &self.tools)])?;
        match markup {
            Markup::Call(call) if section == Section::Reasoning && !self.tools.allows_unmarked(&call.name) => {
                Err(Miss::Mismatch)
            }
            markup => Ok((markup, rest.len())),
        }
    }

    /// Follows the markup at the start of a section. Without any, the next state is `otherwise`.
    fn read_opening(&mut self, section: Section, otherwise: State) -> Option<State> {
        match self.read_markup(0, section) {
            Ok((markup, left)) => self.follow(markup, left),
            Err(miss) => self.unless_open(miss, otherwise),
        }
    }

    /// Emits reasoning or content up to the next markup, without the white space before that.
    fn read_text(&mut self, section: Section, mut skips_marker: bool) -> Option<State> {
        let syntax = self.form.dialect.syntax();
        let closer = self.form.reasoning.filter(|_| section == Section::Reasoning).map(|tags| tags.close);
        let of_calls = if self.tools.is_empty() { &[] } else { syntax.call_markers };
        let markers = [closer.as_slice(), syntax.markers, of_calls].concat();
        let mut searched = 0;
        while let Some((offset, marker)) = scan::find(&self.held[searched..], &markers) {
            let start = searched + offset;
            let is_markup = marker.is_some() && !std::mem::take(&mut skips_marker);
            let miss = if marker.is_some() { Miss::Mismatch } else { Miss::Incomplete };
            match if is_markup { self.read_markup(start, section) } else { Err(miss) } {
                Ok((markup, left)) => {
                    self.emit(section, self.held[..start].trim_end().len());
                    if section == Section::Reasoning && matches!(markup, Markup::Call(_)) {
                        self.tentative = Some(TentativeCalls::new(self.held.clone()));
                    }
                    return self.follow(markup, left);
                }
                Err(Miss::Incomplete) if self.is_open => {
                    self.emit(section, self.held[..start].trim_end().len());
                    return None;
                }
                Err(_) => match marker.filter(|marker| self.special_markers.contains(marker)) {
                    Some(special) => {
                        self.held.replace_range(start..start + special.len(), "");
                        searched = start;
                    }
                    None => searched = self.held.ceil_char_boundary(start + 1),
                },
            }
        }
        let may_meet_markup = self.is_open && !markers.is_empty();
        self.emit(section, if may_meet_markup { self.held.trim_end().len() } else { self.held.len() });
        None
    }

    fn follow(&mut self, markup: Markup, bytes_left: usize) -> Option<State> {
        match markup {
            Markup::Enter(section) => Some(self.enter(section, bytes_left)),
            Markup::Call(call) => {
                self.keep_last(bytes_left);
                Some(self.begin_call(call))
            }
            Markup::Unfinished if self.is_open => None,
            Markup::Unfinished => {
                self.held.clear();
                None
            }
        }
    }

    fn enter(&mut self, section: Section, bytes_left: usize) -> State {
        self.keep_last(bytes_left);
        self.after_markup = true;
        State::At(section)
    }

    fn begin_call(&mut self, call: Call) -> State {
        let meant = self.tools.find(&call.name).and_then(|function| function["name"].as_str());
        self.add(ReplyPart::Call(meant.unwrap_or(&call.name).to_owned()));
        self.add(ReplyPart::Arguments(call.arguments));
        self.wrapper_closer = call.closer.or(self.wrapper_closer);
        call.reader.map_or_else(|| self.after_call(), |reader| State::Arguments(reader.into()))
    }

    fn after_call(&self) -> State {
        if self.single_call && self.tentative.is_none() { State::Done } else { State::At(Section::AfterCall) }
    }

    /// Skips what closes a call, up to the next call or to text.
    fn follow_call(&mut self, section: Section) -> Option<State> {
        let separators = if section == Section::AfterCall { ",;]}" } else { "" };
        let is_separator = |character: char| character.is_whitespace() || separators.contains(character);
        self.keep_last(self.held.trim_start_matches(is_separator).len());
        let of_reasoning = self.form.reasoning.filter(|_| self.tentative.is_some()).map(|tags| tags.close);
        let closers = [self.wrapper_closer, self.form.dialect.syntax().call_closer, of_reasoning];
        match first(closers.into_iter().flatten().map(|closer| after(&self.held, closer).map(|_| closer))) {
            Ok(closer) => {
                self.keep_last(self.held.len() - closer.len());
                self.wrapper_closer.take_if(|wrapper| *wrapper == closer);
                if let Some(tentative) = &mut self.tentative {
                    tentative.is_closed |= Some(closer) == of_reasoning;
                }
                return Some(State::AfterCloser);
            }
            // A closer that the end of the reply cuts short is no content either.
            Err(Miss::Incomplete) => return None,
            Err(Miss::Mismatch) if self.held.is_empty() => return None,
            Err(Miss::Mismatch) => {}
        }
        let Some(tentative) = &self.tentative else { return self.read_opening(section, State::At(Section::Content)) };
        match self.read_markup(0, section) {
            Ok((Markup::Call(call), left)) if !tentative.is_closed && self.tools.allows_unmarked(&call.name) => {
                self.follow(Markup::Call(call), left)
            }
            Err(Miss::Incomplete) if self.is_open => None,
            _ => Some(self.reject_tentative()),
        }
    }

    fn reject_tentative(&mut self) -> State {
        self.held = self.tentative.take().map(|tentative| tentative.text).unwrap_or_default();
        self.wrapper_closer = None;
        State::RejectedCall
    }

    /// The state after a miss, unless more text may yet turn that into a match.
    fn unless_open(&self, miss: Miss, next: State) -> Option<State> {
        (miss == Miss::Mismatch || !self.is_open).then_some(next)
    }

    fn keep_last(&mut self, bytes: usize) {
        self.held.drain(..self.held.len() - bytes);
    }

    /// Emits the first bytes of the held text.
    fn emit(&mut self, section: Section, bytes: usize) {
        let part = if section == Section::Reasoning { ReplyPart::Reasoning } else { ReplyPart::Content };
        if bytes > 0 {
            self.parts.push(part(self.held.drain(..bytes).collect()));
        }
    }

    fn add(&mut self, part: ReplyPart) {
        match &mut self.tentative {
            Some(tentative) => tentative.add(part),
            None => self.parts.push(part),
        }
    }
}
