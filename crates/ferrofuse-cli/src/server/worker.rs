//! The thread that owns the engine. It takes jobs from the handlers, and sends each its tokens without ever waiting.

use std::collections::HashMap;
use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};

use axum::http::StatusCode;
use ferrofuse_lm::{Engine, EngineStats, Output, Request, RequestId};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::{ApiError, Result};

/// The tokens of one reply, so at most a context of them. Dropping it cancels the request.
pub type Outputs = UnboundedReceiver<ferrofuse_lm::Result<Output>>;

struct Client {
    outputs: UnboundedSender<ferrofuse_lm::Result<Output>>,
    _permit: Option<Arc<OwnedSemaphorePermit>>,
}

/// How many of the queue's permits the parts of one HTTP request take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Permits {
    OneEach,
    /// For texts to embed, which are many and need only a prefill.
    OneForAll,
}

/// The choices of one request. They reach the engine together, so that their batches do not depend on timing.
type Submission = Vec<(Request, Client)>;

/// The handlers' end. The worker ends when this is dropped and all replies are done.
pub struct Queue {
    jobs: mpsc::Sender<Submission>,
    /// A permit for each reply that may run or wait.
    semaphore: Arc<Semaphore>,
    capacity: usize,
    stats: Arc<Mutex<EngineStats>>,
}

pub struct Worker {
    engine: Engine,
    jobs: mpsc::Receiver<Submission>,
    clients: HashMap<RequestId, Client>,
    stats: Arc<Mutex<EngineStats>>,
}

pub fn new(engine: Engine, max_waiting: usize) -> (Queue, Worker) {
    let (sender, receiver) = mpsc::channel();
    let stats = Arc::new(Mutex::new(engine.stats()));
    let capacity = engine.max_sequences() + max_waiting;
    let queue = Queue { jobs: sender, semaphore: Arc::new(Semaphore::new(capacity)), capacity, stats: stats.clone() };
    (queue, Worker { engine, jobs: receiver, clients: HashMap::new(), stats })
}

impl Queue {
    /// Queues all of the requests, or none.
    pub fn submit(&self, requests: Vec<Request>, cost: Permits) -> Result<Vec<Outputs>> {
        let count = if cost == Permits::OneEach { requests.len() } else { 1 };
        if count > self.capacity {
            return Err(ApiError::field("n", format!("asks for more than the {} choices that fit", self.capacity)));
        }
        let mut permits = self.semaphore.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again shortly").code("queue_full")
        })?;
        let mut permit = None;
        let connect = |request| {
            // When the permits run out, the last is shared.
            permit = permits.split(1).map(Arc::new).or(permit.take());
            let (outputs, receiver) = unbounded_channel();
            ((request, Client { outputs, _permit: permit.clone() }), receiver)
        };
        let (job, receivers) = requests.into_iter().map(connect).unzip();
        self.jobs.send(job).map_err(|_| stopped())?;
        Ok(receivers)
    }

    pub fn is_empty(&self) -> bool {
        self.semaphore.available_permits() == self.capacity
    }

    pub fn stats(&self) -> EngineStats {
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn next(outputs: &mut Outputs) -> Result<Output> {
    Ok(outputs.recv().await.ok_or_else(stopped)??)
}

fn stopped() -> ApiError {
    ApiError::internal("the engine has stopped; the server's log says why")
}

impl Worker {
    pub fn run(mut self) -> ferrofuse_lm::Result<()> {
        while self.take_jobs() {
            for (id, _) in self.clients.extract_if(|_, client| client.outputs.is_closed()) {
                self.engine.cancel(id);
            }
            let outputs = self.engine.step()?;
            *self.stats.lock().unwrap_or_else(PoisonError::into_inner) = self.engine.stats();
            for (id, output) in outputs {
                self.deliver(id, output);
            }
        }
        Ok(())
    }

    /// Takes the jobs that have come, and waits for one if there is nothing to do. False if none will come.
    fn take_jobs(&mut self) -> bool {
        loop {
            let job = if self.engine.is_idle() { self.jobs.recv().map_err(Into::into) } else { self.jobs.try_recv() };
            let job = match job {
                Ok(job) => job,
                Err(TryRecvError::Empty | TryRecvError::Disconnected) => return !self.engine.is_idle(),
            };
            let (requests, clients): (Vec<_>, Vec<_>) = job.into_iter().unzip();
            match self.engine.add_group(requests) {
                Ok(ids) => self.clients.extend(ids.into_iter().zip(clients)),
                // One choice's error ends the whole response.
                Err(error) => drop(clients[0].outputs.send(Err(error))),
            }
        }
    }

    fn deliver(&mut self, id: RequestId, output: ferrofuse_lm::Result<Output>) {
        let Some(outputs) = self.clients.get(&id).map(|client| client.outputs.clone()) else { return };
        // The permit is released before the client hears of the end, so that its next request finds it.
        if !output.as_ref().is_ok_and(|output| output.finish_reason.is_none()) {
            self.clients.remove(&id);
        }
        // A client that has left is noticed before the next step.
        drop(outputs.send(output));
    }
}
