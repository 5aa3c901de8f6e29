//! Accepts connections, and closes those that hold a file descriptor for nothing.

use std::io::{self, ErrorKind};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use axum::Router;
use futures_util::future::{Either, select};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Sleep, sleep};

/// How long a connection may go without the complete headers of a request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a client may go without reading a pending response.
const SEND_TIMEOUT: Duration = Duration::from_secs(60);
/// When descriptors run out, a connection has had this long to send its request.
const MIN_LIFETIME: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Serves until `stop` ends, and then until the responses under way have been sent.
pub async fn serve(listener: TcpListener, router: Router, stop: impl Future) {
    // Each connection that was opened up to the time sent here closes as soon as it is idle.
    let (closing, _) = watch::channel(None);
    drop(select(Box::pin(accept(listener, router, &closing)), pin!(stop)).await);
    closing.send_replace(Some(Instant::now()));
    closing.closed().await;
}

async fn accept(listener: TcpListener, router: Router, closing: &watch::Sender<Option<Instant>>) {
    let mut warned: Option<Instant> = None;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                drop(tokio::spawn(connection(stream, Instant::now(), router.clone(), closing.subscribe())))
            }
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
            Err(error) => {
                if warned.is_none_or(|warned| warned.elapsed() >= WARNING_INTERVAL) {
                    let open = closing.receiver_count();
                    tracing::warn!("cannot accept more than {open} connections: {error}; closing the idle ones");
                    warned = Some(Instant::now());
                }
                closing.send_replace(Instant::now().checked_sub(MIN_LIFETIME));
                sleep(RETRY_INTERVAL).await;
            }
        }
    }
}

async fn connection(stream: TcpStream, opened: Instant, router: Router, mut closing: watch::Receiver<Option<Instant>>) {
    // Each token is a small write, which must not wait for the next.
    drop(stream.set_nodelay(true));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    let socket = TokioIo::new(Socket { stream, send_deadline: None });
    let mut connection = pin!(http.serve_connection(socket, TowerToHyperService::new(router)));
    let is_due = async { drop(closing.wait_for(|until| *until >= Some(opened)).await) };
    let must_close = matches!(select(connection.as_mut(), pin!(is_due)).await, Either::Right(_));
    if must_close {
        connection.as_mut().graceful_shutdown();
        // An error here is the client's, and there is nobody to tell.
        drop(connection.await);
    }
}

/// A stream whose writes fail once the client has read nothing for [`SEND_TIMEOUT`].
struct Socket {
    stream: TcpStream,
    send_deadline: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        if written.is_ready() {
            self.send_deadline = None;
            return written;
        }
        let deadline = self.send_deadline.get_or_insert_with(|| Box::pin(sleep(SEND_TIMEOUT)));
        deadline.as_mut().poll(context).map(|()| Err(ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
