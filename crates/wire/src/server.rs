//! Accepts connections, and gives each to the least busy of the threads that serve them.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use albireo_engine::Engine;
use albireo_types::MemoryBudget;
use futures::FutureExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::LocalSet;

use crate::connection;
use crate::registry::Registry;

const BACKLOG: u32 = 4096;

/// Sockets allowed beyond the sessions: clients that are authenticating, cancelling or being told
/// that there is no room.
const SPARE_SOCKETS: usize = 1000;

/// How long to wait after `accept` fails, which it does when file descriptors run out.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct ServerSettings {
    pub threads: usize,
    pub max_connections: usize,
    /// Pays for large messages while they arrive.
    pub memory: MemoryBudget,
}

/// What all connections use.
pub(crate) struct Shared {
    /// Set once the node has reached its cluster.
    pub engine: OnceLock<Engine>,
    pub memory: MemoryBudget,
    pub registry: Registry,
    /// Makes the salts of users who do not exist.
    pub decoy_key: [u8; 32],
}

/// Binds the address. Accepted sockets inherit its options.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    // Finds clients whose machines vanished without closing, and so frees their locks.
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub struct Server {
    shared: Arc<Shared>,
    workers: Vec<Worker>,
    max_sockets: usize,
}

struct Worker {
    arrivals: mpsc::UnboundedSender<(std::net::TcpStream, Seat)>,
    sockets: Arc<AtomicUsize>,
    finished: oneshot::Receiver<()>,
}

/// Counts a socket against its worker until dropped.
struct Seat(Arc<AtomicUsize>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Server {
    /// Clients are told that the node is starting up until [`Server::open`].
    pub fn start(settings: ServerSettings) -> io::Result<Server> {
        let shared = Arc::new(Shared {
            engine: OnceLock::new(),
            memory: settings.memory,
            registry: Registry::new(settings.max_connections),
            decoy_key: rand::random(),
        });
        let workers =
            (0..settings.threads.max(1)).map(|number| Worker::spawn(number, shared.clone()));
        Ok(Server {
            workers: workers.collect::<io::Result<_>>()?,
            max_sockets: settings.max_connections.saturating_add(SPARE_SOCKETS),
            shared,
        })
    }

    pub fn open(&self, engine: Engine) {
        self.shared.engine.get_or_init(|| engine);
    }

    /// Accepts connections until the future is dropped.
    pub async fn accept(&self, listener: &TcpListener) -> std::convert::Infallible {
        loop {
            match listener
                .accept()
                .await
                .and_then(|(stream, _)| stream.into_std())
            {
                Ok(stream) => self.assign(stream),
                Err(error) => {
                    tracing::warn!("could not accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }

    fn assign(&self, stream: std::net::TcpStream) {
        let sockets = |worker: &&Worker| worker.sockets.load(Ordering::Relaxed);
        let total: usize = self.workers.iter().map(|worker| sockets(&worker)).sum();
        if total < self.max_sockets
            && let Some(worker) = self.workers.iter().min_by_key(sockets)
        {
            worker.sockets.fetch_add(1, Ordering::Relaxed);
            // A worker runs until `stop`.
            let _ = worker.arrivals.send((stream, Seat(worker.sockets.clone())));
        }
    }

    /// Ends every session, rolling back its transaction, and waits for the threads.
    pub async fn stop(self) {
        let threads: Vec<_> = self
            .workers
            .into_iter()
            .map(|worker| worker.finished)
            .collect();
        futures::future::join_all(threads).await;
    }
}

impl Worker {
    fn spawn(number: usize, shared: Arc<Shared>) -> io::Result<Worker> {
        let (arrivals, queue) = mpsc::unbounded_channel();
        let (finish, finished) = oneshot::channel::<()>();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("sql-blocking")
            .build()?;
        std::thread::Builder::new()
            .name(format!("sql-{number}"))
            .spawn(move || {
                let connections = LocalSet::new();
                connections.spawn_local(start_connections(queue, shared));
                runtime.block_on(connections);
                drop(runtime);
                drop(finish);
            })?;
        Ok(Worker {
            arrivals,
            sockets: Arc::default(),
            finished,
        })
    }
}

/// Returns when the queue closes, which tells the connections to end.
async fn start_connections(
    mut queue: mpsc::UnboundedReceiver<(std::net::TcpStream, Seat)>,
    shared: Arc<Shared>,
) {
    let (_running, stopped) = oneshot::channel::<()>();
    let stopped = stopped.shared();
    while let Some((stream, seat)) = queue.recv().await {
        let (shared, stopped) = (shared.clone(), stopped.clone());
        tokio::task::spawn_local(async move {
            match TcpStream::from_std(stream) {
                Ok(stream) => connection::serve(stream, &shared, stopped).await,
                Err(error) => tracing::warn!("could not serve a connection: {error}"),
            }
            drop(seat);
        });
    }
}
