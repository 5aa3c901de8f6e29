//! An HTTP server with OpenAI's and Anthropic's APIs. One thread runs the engine, and another serves all connections.
//!
//! ```text
//! body ─ fields ─ api (reads) ─ conversation, settings ─ request ─ worker ─ choice ─ events ─ api (writes) ─ respond
//! ```

mod api;
mod body;
mod choice;
mod connections;
mod content;
mod conventions;
mod conversation;
mod echo;
mod error;
mod events;
mod fields;
mod guard;
mod lazy_json;
mod log;
mod metrics;
mod prompts;
mod request;
mod respond;
mod routes;
mod served;
mod settings;
mod stamps;
mod surrogates;
mod values;
mod worker;

use std::net::TcpListener;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use ferrofuse_lm::{ChatFormat, Embedder, Engine, Model};
use futures_util::future::{Either, select};
use tokio::sync::{Semaphore, oneshot};

pub use self::guard::Access;
use self::served::Served;
use crate::signals::Stop;

/// Compiling a grammar recurses over its schema.
const STACK_BYTES: usize = 16 << 20;
/// The most requests that are tokenised at once.
const READERS: usize = 8;
/// The most of them with a large body, so that small ones never wait behind those and their memory does not add up.
const LARGE_READERS: usize = 2;
/// At shutdown, how long clients have to fetch their replies after the last one is complete.
const GRACE_SECONDS: usize = 5;

pub struct Setup {
    pub name: String,
    pub model: Model,
    pub engine: Engine,
    /// Absent where the model has no tokenizer.
    pub format: Option<ChatFormat>,
    /// Present where it is an embedding model.
    pub embedder: Option<Embedder>,
    pub access: Access,
    pub max_waiting: usize,
}

/// What the handlers share.
struct Service {
    started: u64,
    /// The threads that read requests hold only this, so that none keeps the queue, and with it the engine, alive.
    served: Arc<Served>,
    access: Access,
    large_readers: Arc<Semaphore>,
    queue: worker::Queue,
    responses: metrics::Responses,
}

/// Serves until a signal comes and the running replies have ended. `announce` runs once signals are handled.
pub fn run(listener: TcpListener, setup: Setup, announce: impl FnOnce() -> Result<()>) -> Result<()> {
    let Setup { name, model, engine, format, embedder, access, max_waiting } = setup;
    let (generates, vocabulary, context) = (model.generates(), model.vocabulary(), engine.context());
    let max_body_bytes = body::max_bytes(model.check_images().is_ok());
    let served = Arc::new(Served {
        name,
        format,
        embedder,
        generates,
        vocabulary,
        context,
        max_body_bytes,
        store: Arc::default(),
    });
    let (started, responses) = (stamps::now(), metrics::Responses::default());
    let (queue, worker) = worker::new(engine, max_waiting);
    let large_readers = Arc::new(Semaphore::new(LARGE_READERS));
    let service = Arc::new(Service { started, served, access, large_readers, queue, responses });

    let (alive, ended) = oneshot::channel::<()>();
    let worker = std::thread::Builder::new().name("engine".to_owned()).stack_size(STACK_BYTES).spawn(move || {
        let _alive = alive;
        worker.run()
    })?;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().thread_stack_size(STACK_BYTES).max_blocking_threads(READERS);
    let runtime = runtime.build()?;
    let stop = Stop::new()?;
    announce()?;
    runtime.block_on(listen(listener, service, stop, ended))?;
    // Nobody is left to answer for a request that is still being read.
    runtime.shutdown_background();
    worker.join().map_err(|_| anyhow!("the engine panicked"))?.context("the engine has stopped")
}

async fn listen(
    listener: TcpListener,
    service: Arc<Service>,
    stop: Stop,
    engine_ended: oneshot::Receiver<()>,
) -> Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let (open, closed) = oneshot::channel::<()>();
    let server = tokio::spawn(connections::serve(listener, routes::router(service.clone()), closed));

    if let Either::Left(_) = select(pin!(stop.asked()), engine_ended).await {
        notice!("finishing the running replies; a second signal ends them");
    }
    drop(open);
    select(server, pin!(only_stragglers(&service))).await;
    Ok(())
}

/// Ends when the engine has had nothing to do for a while, so that a client that never reads cannot keep the server.
async fn only_stragglers(service: &Service) {
    let mut idle_seconds = 0;
    while idle_seconds < GRACE_SECONDS {
        tokio::time::sleep(Duration::from_secs(1)).await;
        idle_seconds = if service.queue.is_empty() { idle_seconds + 1 } else { 0 };
    }
}
