//! Catches the signals that ask a program to stop.

use std::io::Result;

use futures_util::stream::{self, BoxStream, StreamExt};
#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};

/// Ctrl-C and SIGTERM. From when this is made, inside a runtime, they no longer end the process.
pub struct Signals(BoxStream<'static, ()>);

impl Signals {
    pub fn new() -> Result<Signals> {
        Ok(Signals(stream::select(interrupts()?, terminations()?).boxed()))
    }

    pub async fn next(&mut self) {
        self.0.next().await;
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
