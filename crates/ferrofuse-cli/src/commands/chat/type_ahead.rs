//! Keeps what is typed or pasted during a reply for the next prompt.

use std::io::{IsTerminal, stdin, stdout};

use nix::sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};

use crate::output;

const BRACKETED_PASTE_ON: &str = "\x1b[?2004h";
const BRACKETED_PASTE_OFF: &str = "\x1b[?2004l";
/// The line editor leaves these alone, and would take a paste's brackets for text.
const PLAIN_TERMINALS: [&str; 3] = ["dumb", "cons25", "emacs"];

/// While this lives, the terminal brackets pastes, and neither echoes input nor cuts its long lines.
pub struct TypeAhead {
    original: Termios,
}

impl TypeAhead {
    /// `None` unless the line editor has a terminal.
    pub fn begin() -> Option<TypeAhead> {
        let is_plain = std::env::var("TERM").is_ok_and(|name| PLAIN_TERMINALS.contains(&&*name.to_lowercase()));
        let original = tcgetattr(stdin()).ok().filter(|_| stdout().is_terminal() && !is_plain)?;
        let mut quiet = original.clone();
        quiet.local_flags.remove(LocalFlags::ECHO | LocalFlags::ICANON);
        tcsetattr(stdin(), SetArg::TCSANOW, &quiet).ok()?;
        let guard = TypeAhead { original };
        output::text(BRACKETED_PASTE_ON).ok().map(|()| guard)
    }
}

impl Drop for TypeAhead {
    fn drop(&mut self) {
        // A terminal that has gone needs no restoring.
        output::text(BRACKETED_PASTE_OFF).ok();
        tcsetattr(stdin(), SetArg::TCSANOW, &self.original).ok();
    }
}
