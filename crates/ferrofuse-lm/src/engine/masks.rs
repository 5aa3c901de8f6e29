//! Computes a grammar's masks on the engine's thread while they are cheap, and otherwise in the background.
//!
//! A sequence skips the steps in which its mask is not ready, so a slow grammar delays only its own group.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use crate::{Error, Grammar, Result};

/// How long a mask may take on the engine's thread, on average.
const ALLOWANCE: Duration = Duration::from_millis(1);
/// How far a sequence's masks may exceed that in total. The first masks in a new state of the lexer are slower than the
/// rest.
const MAX_OVERRUN: Duration = Duration::from_millis(20);
/// The lexer recurses over a pattern.
const STACK_BYTES: usize = 16 << 20;

struct Job {
    grammar: Grammar,
    token: u32,
    result: Sender<Result<Grammar>>,
    /// Dead once the sequence has ended.
    owner: Weak<()>,
}

/// The background thread of a group. It starts with the first job, and ends with the last clone.
#[derive(Clone, Default)]
pub(super) struct MaskThread(Arc<OnceLock<Sender<Job>>>);

impl MaskThread {
    /// A job that cannot run is dropped, which its sequence notices.
    fn submit(&self, job: Job) {
        let start = || {
            let (sender, jobs) = mpsc::channel::<Job>();
            let run = move || {
                for mut job in jobs.into_iter().filter(|job| job.owner.strong_count() > 0) {
                    drop(job.result.send(job.grammar.advance(job.token).map(|()| job.grammar)));
                }
            };
            drop(std::thread::Builder::new().name("grammar masks".to_owned()).stack_size(STACK_BYTES).spawn(run));
            sender
        };
        drop(self.0.get_or_init(start).send(job));
    }
}

/// A sequence's grammar, if it has one.
pub(super) struct Masks {
    /// Absent while the background thread has it.
    grammar: Option<Grammar>,
    pending: Option<Receiver<Result<Grammar>>>,
    in_background: bool,
    overrun: Duration,
    thread: MaskThread,
    alive: Arc<()>,
}

impl Masks {
    /// The cost of masks adds up over a group's sequences, so a group of several starts in the background.
    pub fn new(grammar: Option<Grammar>, thread: MaskThread, group_size: usize) -> Masks {
        let in_background = grammar.is_some() && group_size > 1;
        Masks { grammar, pending: None, in_background, overrun: Duration::ZERO, thread, alive: Arc::new(()) }
    }

    pub fn none() -> Masks {
        Masks::new(None, MaskThread::default(), 1)
    }

    pub fn has_grammar(&self) -> bool {
        self.grammar.is_some() || self.is_pending()
    }

    /// A bit for each token that may come next, unless all may.
    pub fn allowed(&self) -> Option<&[u32]> {
        debug_assert!(!self.is_pending(), "no token is chosen before its mask is ready");
        self.grammar.as_ref().map(Grammar::allowed)
    }

    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Whether a pass that starts now, with `in_flight` tokens in flight, would end before its mask is ready.
    pub fn would_be_late(&self, in_flight: usize) -> bool {
        self.is_pending() || (self.in_background && in_flight > 0)
    }

    /// Takes the next token of the reply, and computes the mask after it or starts to.
    pub fn advance(&mut self, token: u32) -> Result<()> {
        if let Some(grammar) = self.grammar.take_if(|_| self.in_background) {
            let (result, pending) = mpsc::channel();
            self.thread.submit(Job { grammar, token, result, owner: Arc::downgrade(&self.alive) });
            self.pending = Some(pending);
        } else if let Some(grammar) = &mut self.grammar {
            let start = Instant::now();
            grammar.advance(token)?;
            self.overrun = (self.overrun + start.elapsed()).saturating_sub(ALLOWANCE);
            self.in_background = self.overrun > MAX_OVERRUN;
        }
        Ok(())
    }

    /// Takes the grammar back from the thread, if its mask is ready by the `deadline`. Without one, it waits for the
    /// mask.
    pub fn collect(&mut self, deadline: Option<Instant>) -> Result<()> {
        let Some(pending) = &self.pending else { return Ok(()) };
        let received = match deadline {
            Some(deadline) => pending.recv_timeout(deadline.saturating_duration_since(Instant::now())),
            None => pending.recv().map_err(RecvTimeoutError::from),
        };
        match received {
            Ok(grammar) => (self.grammar, self.pending) = (Some(grammar?), None),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::Invalid("the thread that computes the grammar's masks has stopped".to_owned()));
            }
        }
        Ok(())
    }
}
