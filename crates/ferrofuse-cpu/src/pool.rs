//! The thread pool that shares the tasks of a kernel.
//!
//! The thread that runs a kernel is the *leader*: it opens a job, works on it, and then waits only for workers that
//! joined in time. So a worker that is asleep, or has lost its core to another program, delays nothing.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::system;

/// Rough nanoseconds of one core. It decides where work runs, never what comes out.
pub(crate) type Cost = usize;

/// Work that costs less than this finishes sooner on one thread.
const WORTH_SHARING: Cost = 6_000;
/// How long a worker looks for the next job before it sleeps.
const SPIN: Duration = Duration::from_micros(500);
const MAX_THREADS: usize = 1024;

/// The bit fields of [`Pool::state`]: the count of workers inside the job, whether more may join, and the job's number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 16;
const NUMBER: u64 = OPEN << 1;

static THREADS: AtomicUsize = AtomicUsize::new(0);
static POOL: Pool =
    Pool { state: AtomicU64::new(0), job: AtomicPtr::new(std::ptr::null_mut()), workers: Mutex::new(Vec::new()) };

#[repr(align(128))]
struct Pool {
    state: AtomicU64,
    job: AtomicPtr<Job<'static>>,
    /// Locked by the leader.
    workers: Mutex<Vec<Worker>>,
}

struct Worker {
    thread: Thread,
    asleep: Arc<AtomicBool>,
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    /// One for each thread, which steals from the others when its own is empty.
    shares: SmallVec<[Share; 4]>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// Neighbouring tasks, which mostly read neighbouring memory.
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

pub(crate) fn set_threads(threads: usize) {
    THREADS.store(threads.min(MAX_THREADS), Relaxed);
}

/// How many threads share a kernel.
pub(crate) fn threads() -> usize {
    match THREADS.load(Relaxed) {
        0 => system::cores(),
        threads => threads,
    }
}

/// How many tasks a kernel should have at least: with several threads a few for each, so that all end together.
pub(crate) fn wanted_tasks() -> usize {
    match threads() {
        1 => 1,
        threads => 4 * threads,
    }
}

/// Calls `task` with each number below `tasks`, on several threads if that pays.
#[inline(never)]
pub(crate) fn for_each(tasks: usize, cost: Cost, task: &(dyn Fn(usize) + Sync)) {
    let threads = if cost < WORTH_SHARING { 1 } else { threads().min(tasks) };
    // While another queue has the workers, this one works alone.
    let workers = if threads > 1 { POOL.workers.try_lock() } else { None };
    let Some(mut workers) = workers else {
        return (0..tasks).for_each(task);
    };
    while workers.len() + 1 < threads {
        let Some(worker) = Worker::spawn(workers.len() + 1) else { break };
        workers.push(worker);
    }
    let share = |i| Share { next: AtomicUsize::new(tasks * i / threads), end: tasks * (i + 1) / threads };
    let job = Job { task, shares: (0..threads).map(share).collect(), panic: Mutex::new(None) };

    POOL.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
    POOL.state.fetch_add(NUMBER + OPEN, SeqCst);
    workers.iter().take(threads - 1).for_each(Worker::wake);
    job.work(0);
    POOL.state.fetch_sub(OPEN, SeqCst);
    while !spin_until(|| POOL.state.load(Acquire) & INSIDE == 0) {
        thread::sleep(Duration::from_micros(50));
    }
    if let Some(panic) = job.panic.into_inner() {
        resume_unwind(panic);
    }
}

/// Waits a short while for `ready`, letting any other thread have the core. Says whether it came true.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    let mut started = None;
    loop {
        for _ in 0..256 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if started.get_or_insert_with(Instant::now).elapsed() > SPIN {
            return false;
        }
        thread::yield_now();
    }
}

impl Job<'_> {
    fn work(&self, thread: usize) {
        let (before, after) = self.shares.split_at(thread);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for share in after.iter().chain(before) {
                loop {
                    let task = share.next.fetch_add(1, Relaxed);
                    if task >= share.end {
                        break;
                    }
                    (self.task)(task);
                }
            }
        }));
        if let Err(panic) = outcome {
            *self.panic.lock() = Some(panic);
        }
    }
}

impl Worker {
    fn spawn(number: usize) -> Option<Worker> {
        let asleep = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&asleep);
        let handle = thread::Builder::new().name(format!("ferrofuse-{number}")).spawn(move || serve(number, &flag));
        Some(Worker { thread: handle.ok()?.thread().clone(), asleep })
    }

    fn wake(&self) {
        if self.asleep.load(SeqCst) {
            self.thread.unpark();
        }
    }
}

/// The main loop of the worker with this number.
fn serve(number: usize, asleep: &AtomicBool) {
    let mut last = 0;
    loop {
        let is_new = |state: u64| state & OPEN != 0 && state / NUMBER != last;
        if number >= threads() || !spin_until(|| is_new(POOL.state.load(Relaxed))) {
            asleep.store(true, SeqCst);
            if !is_new(POOL.state.load(SeqCst)) {
                thread::park();
            }
            asleep.store(false, SeqCst);
        }
        let Ok(state) = POOL.state.fetch_update(Acquire, Relaxed, |state| is_new(state).then_some(state + 1)) else {
            continue;
        };
        last = state / NUMBER;
        // SAFETY: this worker joined while the job was open, and the leader keeps the job until all have left.
        let job = unsafe { &*POOL.job.load(Relaxed) };
        if number < job.shares.len() {
            job.work(number);
        }
        POOL.state.fetch_sub(1, Release);
    }
}
