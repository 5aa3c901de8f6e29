//! Reads what the user types, and catches Ctrl-C during a reply.

use std::io::{ErrorKind, IsTerminal, stdin, stdout};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use signal_hook::consts::SIGINT;

pub struct Input {
    editor: DefaultEditor,
    /// While this is set, SIGINT ends the program. In the line editor, Ctrl-C is a key and no signal.
    is_waiting: Arc<AtomicBool>,
    is_interrupted: Arc<AtomicBool>,
}

impl Input {
    pub fn new() -> Result<Input> {
        // Typing shows on the terminal, even where the replies go to a file.
        let behavior =
            if stdin().is_terminal() && !stdout().is_terminal() { Behavior::PreferTerm } else { Behavior::Stdio };
        let editor = DefaultEditor::with_config(Config::builder().behavior(behavior).build())?;
        let input = Input { editor, is_waiting: Arc::default(), is_interrupted: Arc::default() };
        signal_hook::flag::register_conditional_default(SIGINT, input.is_waiting.clone())?;
        signal_hook::flag::register(SIGINT, input.is_interrupted.clone())?;
        Ok(input)
    }

    /// What the user says next, or `None` at the end of the input. Pasted text comes whole, with its line ends.
    pub fn next_turn(&mut self) -> Result<Option<String>> {
        self.is_waiting.store(true, Ordering::Relaxed);
        self.is_interrupted.store(false, Ordering::Relaxed);
        let turn = self.read_lines();
        self.is_waiting.store(false, Ordering::Relaxed);
        turn
    }

    /// Whether Ctrl-C has come since the last turn was read.
    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Ordering::Relaxed)
    }

    fn read_lines(&mut self) -> Result<Option<String>> {
        let (mut text, prompts) = (String::new(), if stdin().is_terminal() { ["> ", ". "] } else { [""; 2] });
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
