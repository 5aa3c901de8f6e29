//! An in-order queue of work, run by its own thread or by whoever waits for it.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ferrofuse_ir::{BackendError, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

/// The most jobs that can be pending. A thread that adds one more first waits until half of them are done.
const DEPTH: usize = 512;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Queue {
    state: Mutex<State>,
    /// Wakes the queue's thread.
    work: Condvar,
    /// Wakes the threads that wait for jobs to be done.
    progress: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// Whether some thread is running a job.
    busy: bool,
    done: u64,
    /// The fewest done jobs that a sleeping thread waits for.
    awaited: Option<u64>,
    /// The first job that failed, counted from 1. All later work may have read its output.
    failure: Option<(u64, BackendError)>,
    has_thread: bool,
    closed: bool,
}

impl State {
    fn submitted(&self) -> u64 {
        self.done + u64::from(self.busy) + self.jobs.len() as u64
    }

    fn next_job(&mut self) -> Option<Job> {
        if self.busy { None } else { self.jobs.pop_front() }
    }
}

impl Queue {
    /// How many jobs have been submitted.
    pub fn position(&self) -> u64 {
        self.state.lock().submitted()
    }

    /// Runs `job` on this thread if nothing is before it. Says whether it did.
    pub fn run_if_idle(&self, job: &dyn Fn()) -> bool {
        let mut state = self.state.lock();
        let idle = state.submitted() == state.done;
        if idle {
            self.run(&mut state, job);
            self.hand_over(&state);
        }
        idle
    }

    pub fn push(self: &Arc<Self>, job: Job) -> Result<()> {
        let mut state = self.state.lock();
        if !state.has_thread {
            let queue = Arc::clone(self);
            let spawned = std::thread::Builder::new().name("ferrofuse-queue".into()).spawn(move || queue.serve());
            spawned.map_err(|error| BackendError::Failed(format!("cannot start a thread: {error}")))?;
            state.has_thread = true;
        }
        if state.jobs.len() >= DEPTH {
            let half = state.done + DEPTH as u64 / 2;
            self.reach(&mut state, half);
        }
        state.jobs.push_back(job);
        self.hand_over(&state);
        Ok(())
    }

    /// Blocks until `position` jobs are done.
    pub fn wait(&self, position: u64) -> Result<()> {
        let mut state = self.state.lock();
        self.reach(&mut state, position);
        self.hand_over(&state);
        match &state.failure {
            Some((job, error)) if *job <= position => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Lets the queue's thread end when all jobs are done.
    pub fn close(&self) {
        self.state.lock().closed = true;
        self.work.notify_one();
    }

    /// Runs jobs, or sleeps while another thread does, until `position` of them are done.
    fn reach(&self, state: &mut MutexGuard<State>, position: u64) {
        while state.done < position {
            if let Some(job) = state.next_job() {
                self.run(state, job);
            } else {
                state.awaited = Some(state.awaited.map_or(position, |other| other.min(position)));
                self.progress.wait(state);
            }
        }
    }

    /// Wakes the queue's thread if it has something to do.
    fn hand_over(&self, state: &State) {
        if !state.busy && (state.closed || !state.jobs.is_empty()) {
            self.work.notify_one();
        }
    }

    fn run(&self, state: &mut MutexGuard<State>, job: impl FnOnce()) {
        state.busy = true;
        let outcome = MutexGuard::unlocked(state, || catch_unwind(AssertUnwindSafe(job)));
        state.busy = false;
        state.done += 1;
        let done = state.done;
        if let Err(panic) = outcome {
            state.failure.get_or_insert_with(|| (done, failure(&*panic)));
        }
        if state.awaited.take_if(|awaited| *awaited <= done).is_some() {
            self.progress.notify_all();
        }
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        while !(state.closed && state.jobs.is_empty()) {
            match state.next_job() {
                Some(job) => self.run(&mut state, job),
                None => self.work.wait(&mut state),
            }
        }
    }
}

fn failure(panic: &(dyn Any + Send)) -> BackendError {
    let message = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
    BackendError::Failed(format!("a CPU kernel failed: {}", message.unwrap_or("no reason given")))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn a_panic_in_a_task_fails_later_waits_only() {
        let queue = Arc::new(Queue::default());
        queue.push(Box::new(|| ())).unwrap();
        queue
            .push(Box::new(|| crate::pool::for_each(64, usize::MAX, &|task| assert!(task != 63, "task {task} broke"))))
            .unwrap();
        assert_eq!(queue.wait(2), Err(BackendError::Failed("a CPU kernel failed: task 63 broke".into())));
        assert_eq!(queue.wait(1), Ok(()));
        queue.close();
    }

    #[test]
    fn jobs_run_in_order_and_the_backlog_is_bounded() {
        let queue = Arc::new(Queue::default());
        let count = Arc::new(AtomicUsize::new(0));
        for job in 0..8 * DEPTH {
            let counter = Arc::clone(&count);
            queue.push(Box::new(move || assert_eq!(counter.fetch_add(1, Ordering::SeqCst), job))).unwrap();
            assert!(job <= count.load(Ordering::SeqCst) + DEPTH + 1);
        }
        queue.wait(queue.position()).unwrap();
        assert_eq!(count.load(Ordering::SeqCst), 8 * DEPTH);
        queue.close();
    }
}
