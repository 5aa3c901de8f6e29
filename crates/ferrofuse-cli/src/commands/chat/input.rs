//! Reads what the user types, and catches Ctrl-C during a reply.

use std::io::{ErrorKind, IsTerminal, stdin, stdout};

use anyhow::{Result, bail};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::signals::StopSignal;

pub struct Input {
    editor: DefaultEditor,
    /// In the line editor, Ctrl-C is a key and no signal.
    stop: StopSignal,
}

impl Input {
    pub fn new() -> Result<Input> {
        // Typing shows on the terminal, even where the replies go to a file.
        let behavior =
            if stdin().is_terminal() && !stdout().is_terminal() { Behavior::PreferTerm } else { Behavior::Stdio };
        let editor = DefaultEditor::with_config(Config::builder().behavior(behavior).build())?;
        Ok(Input { editor, stop: StopSignal::on_interrupt()? })
    }

    /// What the user says next, or `None` at the end of the input. Pasted text comes whole, with its line ends.
    pub fn next_turn(&mut self) -> Result<Option<String>> {
        self.stop.clone().while_idle(|| self.read_lines())
    }

    /// Whether Ctrl-C has come since the last turn was read.
    pub fn is_interrupted(&self) -> bool {
        self.stop.is_received()
    }

    fn read_lines(&mut self) -> Result<Option<String>> {
        let mut text = String::new();
        let prompts = if stdin().is_terminal() { ["> ", ". "] } else { [""; 2] };
        loop {
            match self.editor.readline(prompts[usize::from(!text.is_empty())]) {
                Ok(line) => match line.strip_suffix('\\') {
                    Some(line) => text += &format!("{line}\n"),
                    None => {
                        text += &line;
                        self.editor.add_history_entry(&text)?;
                        return Ok(Some(text));
                    }
                },
                Err(ReadlineError::Interrupted) => text.clear(),
                Err(ReadlineError::Eof) => return Ok(Some(text).filter(|text| !text.is_empty())),
                Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                    notice!("That was not UTF-8 text, so it is left out.");
                    text.clear();
                }
                Err(error) => bail!("cannot read the input: {error}"),
            }
        }
    }
}
