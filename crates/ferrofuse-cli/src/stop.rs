//! Lets a command tidy up before Ctrl-C or SIGTERM ends it.

use std::io::Result;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::sleep;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use crate::signals::ECHO;

/// From when this is made, the first signal only asks to stop. A second ends the process at once.
pub struct Stop {
    /// The number of the signal, or 0.
    signal: Arc<AtomicUsize>,
}

impl Stop {
    pub fn new() -> Result<Stop> {
        let (stop, is_second) = (Stop { signal: Arc::default() }, Arc::new(AtomicBool::new(false)));
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, is_second.clone())?;
            flag::register_usize(signal, stop.signal.clone(), signal as usize)?;
        }
        let signal = stop.signal.clone();
        std::thread::Builder::new().spawn(move || {
            while signal.load(Ordering::Relaxed) == 0 {
                sleep(ECHO);
            }
            sleep(ECHO);
            is_second.store(true, Ordering::Relaxed);
        })?;
        Ok(stop)
    }

    pub fn is_asked(&self) -> bool {
        self.signal.load(Ordering::Relaxed) != 0
    }

    /// Ends the process as the signal would have.
    pub fn obey(&self) -> Result<()> {
        low_level::emulate_default_handler(self.signal.load(Ordering::Relaxed) as i32)
    }
}
