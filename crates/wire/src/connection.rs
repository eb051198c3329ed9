//! The life of one connection, and the ways in which it can end.

use std::cell::{Cell, OnceCell};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use albireo_engine::Interrupt;
use albireo_types::{Error, Result, SqlState};
use futures::FutureExt;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::backend::Level;
use crate::conversation::Conversation;
use crate::link::Link;
use crate::server::Shared;
use crate::startup;

/// How long a client may take to authenticate.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(60);

/// How long the statements of a client that has hung up may go on. A client may send its last
/// statements and close without waiting for the answers.
const HANG_UP_GRACE: Duration = Duration::from_secs(1);

/// How long a connection that must end may wait for its client to read.
const CLOSING_GRACE: Duration = Duration::from_secs(2);

/// Serves a client until it leaves, or until `stop` is ready.
pub(crate) async fn serve(mut stream: TcpStream, shared: &Shared, stop: impl Future) {
    let (reader, writer) = stream.split();
    let socket: &TcpStream = writer.as_ref();
    let (closing, interrupt) = (Cell::new(false), OnceCell::new());
    let mut link = Link::new(reader, socket, &closing, shared.memory.reservation());

    let mut work = pin!(async {
        let outcome = AssertUnwindSafe(converse(&mut link, shared, &interrupt))
            .catch_unwind()
            .await;
        let panicked = |_| {
            Err(Error::internal(
                "the session ended because of an internal error",
            ))
        };
        if let Err(error) = outcome.unwrap_or_else(panicked) {
            tracing::debug!("connection ended: {error:?}");
            link.output.report(Level::Fatal, &error);
        }
        // The client may be gone.
        let _ = timeout(CLOSING_GRACE, link.flush()).await;
    });
    tokio::select! {
        biased;
        () = &mut work => return,
        _ = stop => {}
        () = hung_up(socket) => {}
    }
    closing.set(true);
    if let Some(interrupt) = interrupt.get() {
        interrupt.terminate();
    }
    // Dropping the work unwinds its fiber and rolls its transaction back.
    let _ = timeout(CLOSING_GRACE, work).await;
}

async fn converse(
    link: &mut Link<'_>,
    shared: &Shared,
    interrupt: &OnceCell<Arc<Interrupt>>,
) -> Result<()> {
    let too_slow = |_| {
        Error::new(
            SqlState::QUERY_CANCELED,
            "canceling authentication due to timeout",
        )
    };
    let opening = Box::pin(startup::open_session(link, shared));
    let Some((session, _registration)) = timeout(STARTUP_TIMEOUT, opening)
        .await
        .map_err(too_slow)??
    else {
        return Ok(());
    };
    interrupt.get_or_init(|| session.interrupt());
    Conversation::run(link, session).await
}

/// Waits for the client to close its end, without reading what it sent before.
async fn hung_up(socket: &TcpStream) {
    // The socket is not registered for urgent data, so only closing satisfies this interest.
    let _ = socket.ready(Interest::PRIORITY).await;
    sleep(HANG_UP_GRACE).await;
}
