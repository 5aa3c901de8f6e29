//! Writes results to standard output, and progress and warnings to standard error.

use std::fmt;
use std::io::{ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

/// Whoever read standard output has stopped, as `head` does. That ends the command, but is no failure.
#[derive(Debug)]
pub struct BrokenPipe;

impl fmt::Display for BrokenPipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for BrokenPipe {}

static IS_MUTE: AtomicBool = AtomicBool::new(false);

/// Drops all results and notices from now on, as the ranks after the first do.
pub fn mute() {
    IS_MUTE.store(true, Ordering::Relaxed);
}

pub fn is_mute() -> bool {
    IS_MUTE.load(Ordering::Relaxed)
}

/// `eprintln!`, but if nobody reads standard error any more the command goes on, and so can still save its work.
macro_rules! notice {
    ($($format:tt)+) => {{
        use std::io::Write;
        if !$crate::output::is_mute() {
            _ = writeln!(std::io::stderr(), $($format)+);
        }
    }};
}

/// Writes text at once.
pub fn text(text: &str) -> Result<()> {
    if is_mute() {
        return Ok(());
    }
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(BrokenPipe.into()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

/// Writes a value as one line of JSON.
pub fn json(value: &impl Serialize) -> Result<()> {
    text(&(serde_json::to_string(value)? + "\n"))
}

/// A bar on standard error, if that is a terminal, which goes away when it is dropped.
pub fn progress(length: u64, template: &str) -> Result<ProgressBar> {
    Ok(if is_mute() { ProgressBar::hidden() } else { ProgressBar::new(length) }
        .with_style(ProgressStyle::with_template(template)?)
        .with_finish(ProgressFinish::AndClear))
}

/// Writes labels and values in two columns.
pub fn table(rows: &[(impl AsRef<str>, String)]) -> Result<()> {
    let width = rows.iter().map(|(label, _)| label.as_ref().len()).max().unwrap_or(0);
    rows.iter().try_for_each(|(label, value)| text(&format!("{:width$}  {value}\n", label.as_ref())))
}
