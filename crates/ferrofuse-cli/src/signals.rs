//! Catches the signals that ask a program to stop, so that a command can first finish or tidy up.

use std::ffi::c_int;
use std::io::Result;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

#[cfg(windows)]
use signal_hook::consts::SIGBREAK as TERMINATE;
use signal_hook::consts::SIGINT;
#[cfg(not(windows))]
use signal_hook::consts::SIGTERM as TERMINATE;
use signal_hook::{flag, low_level};

/// A signal that follows another so soon is the same request: `timeout` signals a process and then its group.
const ECHO: Duration = Duration::from_millis(100);
/// A handler can only set a flag, so whoever waits for a signal looks at that so often.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// From when this is made, a signal only asks to stop.
#[derive(Clone, Default)]
pub struct Stop {
    /// The number of the signal, or 0.
    signal: Arc<AtomicUsize>,
    /// While this is set, a signal ends the process after all.
    is_fatal: Arc<AtomicBool>,
}

impl Stop {
    /// Catches Ctrl-C or SIGTERM once. A second signal ends the process at once.
    pub fn new() -> Result<Stop> {
        let stop = Stop::catching(&[SIGINT, TERMINATE])?;
        let watched = stop.clone();
        std::thread::Builder::new().spawn(move || {
            while !watched.is_asked() {
                std::thread::sleep(POLL_INTERVAL);
            }
            std::thread::sleep(ECHO);
            watched.is_fatal.store(true, Ordering::Relaxed);
        })?;
        Ok(stop)
    }

    /// Catches every Ctrl-C, but within [`Stop::while_idle`].
    pub fn on_interrupt() -> Result<Stop> {
        Stop::catching(&[SIGINT])
    }

    fn catching(signals: &[c_int]) -> Result<Stop> {
        let stop = Stop::default();
        for &signal in signals {
            flag::register_conditional_default(signal, stop.is_fatal.clone())?;
            flag::register_usize(signal, stop.signal.clone(), signal as usize)?;
        }
        Ok(stop)
    }

    pub fn is_asked(&self) -> bool {
        self.signal.load(Ordering::Relaxed) != 0
    }

    pub async fn asked(&self) {
        while !self.is_asked() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Forgets any signal so far, and lets one that comes during `wait` end the process.
    pub fn while_idle<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.is_fatal.store(true, Ordering::Relaxed);
        self.signal.store(0, Ordering::Relaxed);
        let result = wait();
        self.is_fatal.store(false, Ordering::Relaxed);
        result
    }

    /// Ends the process as the signal would have.
    pub fn obey(&self) -> Result<()> {
        low_level::emulate_default_handler(self.signal.load(Ordering::Relaxed) as i32)
    }
}
