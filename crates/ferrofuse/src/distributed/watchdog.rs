//! Ends all ranks together: when one fails, when one misses its heartbeats, and when all are done.
//!
//! A thread of each rank sends the others a heartbeat, so a rank may compute or idle for any time. Only one that is dead,
//! stopped or cut off is silent. That also ends the ranks which wait inside NCCL.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::mpi::{Comm, PendingSend, Tag};
use crate::error::bail;
use crate::{Error, ErrorKind, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(100);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// The other ranks wait this much longer than rank 0, so that only rank 0 reports a failure if it can reach them.
const GRACE: Duration = Duration::from_secs(2);
/// What the start of MPI may take in addition to the timeout.
const START: Duration = Duration::from_secs(10);
/// Short enough for MPI to send without waiting for the receiver.
const MAX_MESSAGE_CHARS: usize = 1000;

/// The first byte of a message.
mod kind {
    pub const ALIVE: u8 = 0;
    /// Alive, but the program is done.
    pub const LEAVING: u8 = 1;
    /// All are leaving, and this is the sender's last message.
    pub const GONE: u8 = 2;
    /// To rank 0, with the text to print.
    pub const FAILED: u8 = 3;
    /// The job has failed, and the reason was printed.
    pub const END: u8 = 4;
}

static WATCHDOG: OnceLock<Watchdog> = OnceLock::new();

struct Watchdog {
    world: Comm,
    timeout: Duration,
    is_leaving: Vec<AtomicBool>,
    are_all_gone: (Mutex<bool>, Condvar),
    thread: OnceLock<Thread>,
}

#[derive(Default)]
struct Peer {
    silence: Duration,
    is_gone: bool,
    heartbeat: Option<PendingSend>,
}

unsafe extern "C" {
    /// Runs no exit handler, since that of a GPU's driver may wait for a collective.
    safe fn _exit(status: c_int) -> !;
}

/// Prints `error: ` and a message, and ends all ranks with the status 1.
///
/// Rank 0 prints for all of them. If several ranks fail at once, it prints the first message that it gets.
pub fn abort(message: impl Display) -> ! {
    let Some(watchdog) = WATCHDOG.get() else { fail(message) };
    let rank = watchdog.world.rank;
    if rank == 0 {
        fail(message);
    }
    let message: String = format!("rank {rank}: {message}").chars().take(MAX_MESSAGE_CHARS).collect();
    watchdog.send_now(&[&[kind::FAILED], message.as_bytes()].concat(), 0..1);
    thread::sleep(watchdog.timeout);
    fail(message)
}

fn fail(message: impl Display) -> ! {
    // A second thread that fails waits here for the end.
    let mut stderr = std::io::stderr().lock();
    _ = stderr.write_all(format!("error: {message}\n").as_bytes());
    WATCHDOG.get().inspect(|watchdog| watchdog.end_others());
    _exit(1)
}

/// How long a rank may be silent.
pub(super) fn timeout() -> Result<Duration> {
    let Some(text) = std::env::var_os("FERROFUSE_TIMEOUT").filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_TIMEOUT);
    };
    match text.to_str().and_then(|text| text.parse::<u32>().ok()) {
        Some(seconds @ 2..) => Ok(Duration::from_secs(seconds.into())),
        _ => bail!(Value, "FERROFUSE_TIMEOUT is {text:?}, but must be a whole number of seconds, at least 2"),
    }
}

/// Runs the start of MPI, which waits for all ranks, and ends the job if one of them does not take part in time.
pub(super) fn within_timeout(rank: usize, timeout: Duration, start: fn() -> Result<Comm>) -> Result<Comm> {
    let (_waiting, started) = mpsc::channel::<()>();
    let timeout = timeout + START;
    let timer = move || {
        if started.recv_timeout(if rank == 0 { timeout } else { timeout + GRACE }) == Err(RecvTimeoutError::Timeout) {
            let seconds = timeout.as_secs();
            fail(format_args!("not all ranks have started MPI within {seconds} s; do all run the same command?"));
        }
    };
    thread::Builder::new().spawn(timer).map_err(spawn_error)?;
    start()
}

fn spawn_error(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Device, format!("cannot start a thread: {error}"))
}

/// Whether the program of a rank of the world is done.
pub(super) fn is_leaving(rank: usize) -> bool {
    WATCHDOG.get().is_some_and(|watchdog| watchdog.is_leaving[rank].load(SeqCst))
}

pub(super) fn start(world: Comm, timeout: Duration) -> Result<()> {
    let is_leaving = (0..world.size).map(|_| AtomicBool::new(false)).collect();
    let (are_all_gone, thread) = Default::default();
    let watchdog = WATCHDOG.get_or_init(|| Watchdog { world, timeout, is_leaving, are_all_gone, thread });
    let watch = || watchdog.watch().unwrap_or_else(|error| fail(error));
    let spawned = thread::Builder::new().name("ferrofuse-watchdog".into()).spawn(watch);
    let spawned = spawned.map_err(spawn_error)?;
    watchdog.thread.get_or_init(|| spawned.thread().clone());
    leave_at_exit();
    Ok(())
}

impl Watchdog {
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let Comm { rank, size, .. } = self.world;
        (0..size).filter(move |&other| other != rank)
    }

    fn watch(&self) -> Result<()> {
        let mut peers: Vec<(usize, Peer)> = self.others().map(|rank| (rank, Peer::default())).collect();
        let timeout = if self.world.rank == 0 { self.timeout } else { self.timeout + GRACE };
        let mut announced = kind::ALIVE;
        let (mut last_heartbeat, mut last_round) = (Instant::now(), Instant::now());
        while announced != kind::GONE || peers.iter().any(|(_, peer)| !peer.is_gone) {
            thread::park_timeout(if announced == kind::ALIVE { TICK } else { TICK / 10 });
            // Time in which this process was itself suspended does not count as the others' silence.
            let passed = std::mem::replace(&mut last_round, Instant::now()).elapsed().min(3 * TICK);
            peers.iter_mut().for_each(|(_, peer)| peer.silence += passed);
            if self.world.is_free_within(TICK) {
                peers.iter_mut().try_for_each(|(rank, peer)| self.listen(*rank, peer))?;
                let state = self.state(announced);
                if state != announced {
                    self.send_now(&[state], self.others());
                    announced = state;
                } else if state != kind::GONE && last_heartbeat.elapsed() > HEARTBEAT {
                    peers.iter_mut().try_for_each(|(rank, peer)| self.send_heartbeat(*rank, peer, state))?;
                    last_heartbeat = Instant::now();
                }
            }
            if let Some((rank, _)) = peers.iter().find(|(_, peer)| !peer.is_gone && peer.silence > timeout) {
                let (own, seconds) = (self.world.rank, timeout.as_secs());
                bail!(
                    Device,
                    "rank {own} has not heard from rank {rank} for {seconds} s: it has died, or the link is down"
                );
            }
        }
        *self.are_all_gone.0.lock() = true;
        self.are_all_gone.1.notify_all();
        // The work is done, so a link that fails while MPI ends is no failure.
        thread::sleep(self.timeout);
        _exit(0)
    }

    /// The state that follows the one that was `announced` last.
    fn state(&self, announced: u8) -> u8 {
        match announced {
            kind::ALIVE if self.is_leaving[self.world.rank].load(SeqCst) => kind::LEAVING,
            kind::LEAVING if self.is_leaving.iter().all(|is_leaving| is_leaving.load(SeqCst)) => kind::GONE,
            _ => announced,
        }
    }

    fn listen(&self, rank: usize, peer: &mut Peer) -> Result<()> {
        while let Some(length) = self.world.probe(rank, Tag::Watchdog)? {
            let mut message = vec![0; length];
            self.world.receive(&mut message, rank, Tag::Watchdog, &mut thread::yield_now)?;
            peer.silence = Duration::ZERO;
            match message[0] {
                kind::LEAVING => self.is_leaving[rank].store(true, SeqCst),
                kind::GONE => {
                    // This implies `LEAVING`, which the peer skips if its MPI was busy.
                    self.is_leaving[rank].store(true, SeqCst);
                    peer.is_gone = true;
                }
                kind::FAILED => fail(String::from_utf8_lossy(&message[1..])),
                kind::END => _exit(1),
                _ => {}
            }
        }
        Ok(())
    }

    fn send_heartbeat(&self, rank: usize, peer: &mut Peer, state: u8) -> Result<()> {
        if peer.heartbeat.as_mut().map_or(Ok(true), |last| self.world.is_sent(last))? {
            peer.heartbeat = Some(self.world.start_send(vec![state], rank, Tag::Watchdog)?);
        }
        Ok(())
    }

    /// Sends a message to some ranks, and gives up on any that cannot be reached in time.
    fn send_now(&self, message: &[u8], ranks: impl Iterator<Item = usize>) {
        if !self.world.is_free_within(HEARTBEAT) {
            return;
        }
        let start_send = |rank| self.world.start_send(message.to_vec(), rank, Tag::Watchdog).ok();
        let (mut pending, start): (Vec<PendingSend>, _) = (ranks.filter_map(start_send).collect(), Instant::now());
        while !pending.is_empty() && start.elapsed() < HEARTBEAT {
            pending.retain_mut(|message| !self.world.is_sent(message).unwrap_or(true));
            thread::yield_now();
        }
    }

    fn end_others(&self) {
        self.send_now(&[kind::END], self.others());
    }
}

/// At the end of the process: waits for the other ranks and ends MPI, or after a failure ends them at once.
fn leave(status: c_int) {
    let Some(watchdog) = WATCHDOG.get() else { return };
    if status != 0 {
        return watchdog.end_others();
    }
    watchdog.is_leaving[watchdog.world.rank].store(true, SeqCst);
    watchdog.thread.get().inspect(|thread| thread.unpark());
    let (are_all_gone, changed) = &watchdog.are_all_gone;
    changed.wait_while(&mut are_all_gone.lock(), |are_all_gone| !*are_all_gone);
    watchdog.world.finalize();
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn leave_at_exit() {
    unsafe extern "C" {
        safe fn on_exit(handler: extern "C" fn(c_int, usize), argument: usize) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: usize) {
        leave(status);
    }
    on_exit(handler, 0);
}

/// Only glibc tells a handler the status. Elsewhere a rank that fails is noticed when another waits for it.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn leave_at_exit() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> c_int;
    }
    extern "C" fn handler() {
        leave(0);
    }
    atexit(handler);
}
