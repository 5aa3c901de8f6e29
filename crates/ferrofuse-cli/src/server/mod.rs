//! An HTTP server with OpenAI's and Anthropic's APIs. One thread runs the engine, and another serves all connections.
//!
//! ```text
//! body ─ fields ─ api (parses) ─ conversation, settings ─ request ─ worker ─ choice ─ events ─ api (writes) ─ respond
//! ```

mod access;
mod api;
mod body;
mod choice;
mod compatibility;
mod connections;
mod content;
mod conversation;
mod echo;
mod error;
mod events;
mod fields;
mod ids;
mod lazy_json;
mod log;
mod metrics;
mod prompts;
mod request;
mod respond;
mod routes;
mod served;
mod settings;
mod surrogates;
mod value_budget;
mod worker;

use std::net::TcpListener;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use ferrofuse_lm::{ChatFormat, Embedder, Engine, Model};
use futures_util::future::{Either, select};
use tokio::sync::{Semaphore, oneshot};

pub use self::access::Access;
use self::served::ServedModel;
use crate::signals::StopSignal;

/// Compiling a grammar recurses over its schema.
const STACK_BYTES: usize = 16 << 20;
/// The most requests that are parsed and tokenised at once.
const PARSER_THREADS: usize = 8;
/// The most of them with a large body, so that small ones never wait behind those and their memory does not add up.
const LARGE_BODY_PARSERS: usize = 2;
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
struct ServerState {
    started: u64,
    /// The threads that parse requests hold only this, so that none keeps the queue, and with it the engine, alive.
    served: Arc<ServedModel>,
    access: Access,
    large_body_permits: Arc<Semaphore>,
    queue: worker::Queue,
    responses: metrics::Responses,
}

/// Serves until a signal comes and the running replies have ended. `announce` runs once signals are handled.
pub fn run(listener: TcpListener, setup: Setup, announce: impl FnOnce() -> Result<()>) -> Result<()> {
    let Setup { name, model, engine, format, embedder, access, max_waiting } = setup;
    let generates = model.generates();
    let vocabulary = model.vocabulary();
    let context = engine.context();
    let max_body_bytes = body::max_bytes(model.check_images().is_ok());
    let served = Arc::new(ServedModel {
        name,
        format,
        embedder,
        generates,
        vocabulary,
        context,
        max_body_bytes,
        store: Arc::default(),
    });
    let started = ids::unix_time();
    let responses = metrics::Responses::default();
    let (queue, worker) = worker::new(engine, max_waiting);
    let large_body_permits = Arc::new(Semaphore::new(LARGE_BODY_PARSERS));
    let state = Arc::new(ServerState { started, served, access, large_body_permits, queue, responses });

    let (alive, ended) = oneshot::channel::<()>();
    let worker = std::thread::Builder::new().name("engine".to_owned()).stack_size(STACK_BYTES).spawn(move || {
        let _alive = alive;
        worker.run()
    })?;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().thread_stack_size(STACK_BYTES).max_blocking_threads(PARSER_THREADS);
    let runtime = runtime.build()?;
    let stop = StopSignal::new()?;
    announce()?;
    runtime.block_on(listen(listener, state, stop, ended))?;
    // Nobody is left to answer for a request that is still being parsed.
    runtime.shutdown_background();
    worker.join().map_err(|_| anyhow!("the engine panicked"))?.context("the engine has stopped")
}

async fn listen(
    listener: TcpListener,
    state: Arc<ServerState>,
    stop: StopSignal,
    engine_ended: oneshot::Receiver<()>,
) -> Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let (open, closed) = oneshot::channel::<()>();
    let server = tokio::spawn(connections::serve(listener, routes::router(state.clone()), closed));

    if let Either::Left(_) = select(pin!(stop.received()), engine_ended).await {
        notice!("finishing the running replies; a second signal ends them");
    }
    drop(open);
    select(server, pin!(engine_stays_idle(&state))).await;
    Ok(())
}

/// Ends when the engine has had nothing to do for a while, so that a client that never reads cannot keep the server.
async fn engine_stays_idle(state: &ServerState) {
    let mut idle_seconds = 0;
    while idle_seconds < GRACE_SECONDS {
        tokio::time::sleep(Duration::from_secs(1)).await;
        idle_seconds = if state.queue.is_empty() { idle_seconds + 1 } else { 0 };
    }
}
