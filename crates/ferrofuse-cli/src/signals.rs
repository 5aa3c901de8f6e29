//! Catches the signals that ask a program to stop.

use std::io::Result;
use std::time::{Duration, Instant};

use futures_util::stream::{self, BoxStream, StreamExt};
#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};

/// A signal that follows another so soon is the same request: `timeout` signals a process and then its group.
pub const ECHO: Duration = Duration::from_millis(100);

/// Ctrl-C and SIGTERM. From when this is made, inside a runtime, they no longer end the process.
pub struct Signals {
    source: BoxStream<'static, ()>,
    latest: Option<Instant>,
}

impl Signals {
    pub fn new() -> Result<Signals> {
        Ok(Signals { source: stream::select(interrupts()?, terminations()?).boxed(), latest: None })
    }

    pub async fn next(&mut self) {
        while self.source.next().await.is_some() && self.latest.is_some_and(|latest| latest.elapsed() < ECHO) {}
        self.latest = Some(Instant::now());
    }
}

fn interrupts() -> Result<BoxStream<'static, ()>> {
    #[cfg(unix)]
    let mut source = signal(SignalKind::interrupt())?;
    #[cfg(windows)]
    let mut source = tokio::signal::windows::ctrl_c()?;
    Ok(stream::poll_fn(move |context| source.poll_recv(context)).boxed())
}

fn terminations() -> Result<BoxStream<'static, ()>> {
    #[cfg(unix)]
    let mut source = signal(SignalKind::terminate())?;
    #[cfg(windows)]
    let mut source = tokio::signal::windows::ctrl_break()?;
    Ok(stream::poll_fn(move |context| source.poll_recv(context)).boxed())
}
