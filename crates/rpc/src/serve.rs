//! Connections that peers dialled: admitting them, and running their requests.

use std::any::Any;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use albireo_types::{NodeId, Result, SqlState};
use bytes::BytesMut;
use futures::future::{BoxFuture, ready};
use futures::{FutureExt, TryFutureExt};
use hashbrown::HashMap;
use tokio::io::AsyncRead;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use crate::call::Request;
use crate::faults::Fate;
use crate::frame::{self, Frame, Kind, Outbox};
use crate::handshake;
use crate::link::{Source, TICK};
use crate::network::Shared;
use crate::stream::Stream;
use crate::tls::Socket;

/// Connections that have not proved the cluster key yet. Further ones wait in the kernel's queue.
const MAX_HANDSHAKES: usize = 512;

/// A dialer that sends nothing for this long has vanished without closing its connection.
const ABANDONED: Duration = Duration::from_secs(30);

/// A refused node keeps dialling, and so does a port scanner.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) type TypedHandler<R> =
    Arc<dyn Fn(NodeId, R) -> BoxFuture<'static, Result<<R as Request>::Reply>> + Send + Sync>;

type EncodedReply = BoxFuture<'static, Result<Vec<u8>>>;
type EncodedHandler = Box<dyn Fn(NodeId, &[u8]) -> EncodedReply + Send + Sync>;

pub(crate) struct Handler {
    pub name: &'static str,
    is_open_to_strangers: bool,
    encoded: EncodedHandler,
    /// A [`TypedHandler`], for this node's calls to itself.
    pub typed: Box<dyn Any + Send + Sync>,
}

impl Handler {
    pub fn new<R: Request, F: Future<Output = Result<R::Reply>> + Send + 'static>(
        handle: impl Fn(NodeId, R) -> F + Send + Sync + 'static,
    ) -> Handler {
        let handle = Arc::new(handle);
        let direct = handle.clone();
        let typed: TypedHandler<R> = Arc::new(move |from, request| direct(from, request).boxed());
        let encoded = move |from, body: &[u8]| match frame::decode(body) {
            Ok(request) => handle(from, request)
                .and_then(|reply| ready(frame::encode(&reply)))
                .boxed(),
            Err(error) => ready(Err(error)).boxed(),
        };
        Handler {
            name: R::NAME,
            is_open_to_strangers: R::OPEN_TO_STRANGERS,
            encoded: Box::new(encoded),
            typed: Box::new(typed),
        }
    }
}

pub(crate) async fn accept(shared: Arc<Shared>, listener: TcpListener) {
    let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    while let Ok(permit) = handshakes.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((socket, _)) => drop(tokio::spawn(welcome(shared.clone(), socket, permit))),
            Err(error) => {
                tracing::warn!("could not accept a peer's connection: {error}");
                sleep(TICK).await;
            }
        }
    }
}

async fn welcome(shared: Arc<Shared>, socket: TcpStream, permit: OwnedSemaphorePermit) {
    let (socket, hello) = match handshake::admit(&shared, socket).await {
        Ok(admitted) => admitted,
        Err(error) => {
            let mut last = shared.last_complaint.lock();
            let is_due = last.is_none_or(|last| last.elapsed() > COMPLAINT_INTERVAL);
            if is_due && error.state != SqlState::CANNOT_CONNECT_NOW {
                tracing::warn!("refused a connection on the peer address: {error}");
                *last = Some(Instant::now());
            }
            return;
        }
    };
    drop(permit);
    let from = hello.from.map(|identity| identity.node);
    let link = from
        .filter(|&from| from != shared.node())
        .map(|from| shared.link(from));
    if let (Some(link), Some(address)) = (&link, &hello.advertised) {
        link.set_address(Source::Peer, address);
    }
    let Some(service) = hello.service else {
        // The dialer reports why a connection ended.
        let _ = serve_calls(&shared, from, socket).await;
        return;
    };
    let queue = shared.services.lock().get(&service[..]).cloned();
    if let (Some(from), Some(queue), Ok(stream)) = (from, queue, Stream::new(&shared, link, socket))
    {
        let _ = queue.send((from, stream)).await;
    }
}

async fn serve_calls(shared: &Arc<Shared>, from: Option<NodeId>, socket: Socket) -> io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(socket);
    let outbox = Arc::<Outbox>::default();
    let mut requests = Requests {
        shared: shared.clone(),
        from,
        outbox: outbox.clone(),
        tasks: JoinSet::new(),
        running: HashMap::new(),
    };
    let may_write = || shared.faults.may_answer(from.unwrap_or_default());
    tokio::select! {
        biased;
        ended = requests.read_from(&mut reader) => ended,
        ended = outbox.drain_into(&mut writer, &shared.traffic, may_write) => ended,
    }
}

/// The requests of one connection. Dropping it drops those that still run.
struct Requests {
    shared: Arc<Shared>,
    from: Option<NodeId>,
    outbox: Arc<Outbox>,
    tasks: JoinSet<u64>,
    running: HashMap<u64, AbortHandle>,
}

impl Requests {
    async fn read_from(&mut self, socket: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        let mut buffer = BytesMut::new();
        let mut last_sign = Instant::now();
        loop {
            timeout(ABANDONED, frame::fill(socket, &mut buffer)).await??;
            // Any bytes are answered, so that a long request does not pass for silence.
            if last_sign.elapsed() > TICK / 2 {
                if self.from.is_some_and(|from| self.shared.is_banned(from)) {
                    return Ok(());
                }
                self.outbox.push(Kind::SignOfLife, 0, 0, &[]);
                last_sign = Instant::now();
            }
            while let Some(frame) = frame::parse(&mut buffer)? {
                self.receive(frame)?;
            }
            self.forget_finished()?;
        }
    }

    fn forget_finished(&mut self) -> io::Result<()> {
        while let Some(finished) = self.tasks.try_join_next() {
            match finished {
                Ok(id) => drop(self.running.remove(&id)),
                // Its caller would otherwise wait for ever.
                Err(error) if error.is_panic() => return Err(error.into()),
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn receive(&mut self, frame: Frame) -> io::Result<()> {
        match frame.kind {
            Kind::Request | Kind::Notice => match self.shared.faults.fate_of_request() {
                Fate::Delivered => self.start(&frame, None),
                Fate::Dropped => return Err(io::ErrorKind::ConnectionReset.into()),
                Fate::Delayed(delay) => self.start(&frame, Some(delay)),
                Fate::Repeated(delay) => {
                    self.start(&frame, None);
                    let copy = Frame {
                        kind: Kind::Notice,
                        ..frame
                    };
                    self.start(&copy, Some(delay));
                }
            },
            Kind::Cancel => self
                .running
                .remove(&frame.id)
                .iter()
                .for_each(AbortHandle::abort),
            _ => {}
        }
        Ok(())
    }

    fn start(&mut self, request: &Frame, delay: Option<Duration>) {
        let &Frame {
            kind,
            id,
            method,
            ref body,
        } = request;
        let handlers = self.shared.handlers.load();
        let handler = handlers.get(&method);
        let Some(handler) =
            handler.filter(|handler| self.from.is_some() || handler.is_open_to_strangers)
        else {
            return self.outbox.push(Kind::NotServed, id, 0, &[]);
        };
        let from = self.from.unwrap_or_default();
        let mut work = match delay {
            None => (handler.encoded)(from, body),
            Some(delay) => {
                let (handler, body) = (handler.clone(), body.clone());
                sleep(delay)
                    .then(move |()| (handler.encoded)(from, &body))
                    .boxed()
            }
        };
        // Most requests need not wait, and so need no task.
        match ((&mut work).now_or_never(), kind) {
            (Some(result), Kind::Request) => answer(&self.outbox, id, result),
            (Some(_), _) => {}
            (None, Kind::Request) => {
                let outbox = self.outbox.clone();
                let task = self.tasks.spawn(async move {
                    answer(&outbox, id, work.await);
                    id
                });
                self.running.insert(id, task);
            }
            (None, _) => drop(tokio::spawn(work)),
        }
    }
}

fn answer(outbox: &Outbox, id: u64, result: Result<Vec<u8>>) {
    match result {
        Ok(reply) => outbox.push(Kind::Reply, id, 0, &reply),
        Err(error) => outbox.push(
            Kind::Failure,
            id,
            0,
            &frame::encode(&error).unwrap_or_default(),
        ),
    }
}
