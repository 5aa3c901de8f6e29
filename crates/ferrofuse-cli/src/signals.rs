//! Catches the signals that ask a program to stop, so that a command can first finish or clean up.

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

/// A signal that follows another within this time is the same request: `timeout` signals a process and then its group.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// A handler can only set a flag, so waiting for a signal polls it.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Once this exists, a signal sets a flag instead of ending the process.
#[derive(Clone, Default)]
pub struct StopSignal {
    /// The number of the signal, or 0.
    signal: Arc<AtomicUsize>,
    /// While this is set, a signal ends the process after all.
    is_fatal: Arc<AtomicBool>,
}

impl StopSignal {
    /// Catches Ctrl-C or SIGTERM once. A second signal ends the process at once.
    pub fn new() -> Result<StopSignal> {
        let stop = StopSignal::catching(&[SIGINT, TERMINATE])?;
        let watched = stop.clone();
        std::thread::Builder::new().spawn(move || {
            while !watched.is_received() {
                std::thread::sleep(POLL_INTERVAL);
            }
            std::thread::sleep(DEBOUNCE);
            watched.is_fatal.store(true, Ordering::Relaxed);
        })?;
        Ok(stop)
    }

    /// Catches every Ctrl-C, except within [`StopSignal::while_idle`].
    pub fn on_interrupt() -> Result<StopSignal> {
        StopSignal::catching(&[SIGINT])
    }

    fn catching(signals: &[c_int]) -> Result<StopSignal> {
        let stop = StopSignal::default();
        for &signal in signals {
            flag::register_conditional_default(signal, stop.is_fatal.clone())?;
            flag::register_usize(signal, stop.signal.clone(), signal as usize)?;
        }
        Ok(stop)
    }

    pub fn is_received(&self) -> bool {
        self.signal.load(Ordering::Relaxed) != 0
    }

    pub async fn received(&self) {
        while !self.is_received() {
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
    pub fn reraise(&self) -> Result<()> {
        low_level::emulate_default_handler(self.signal.load(Ordering::Relaxed) as i32)
    }
}
