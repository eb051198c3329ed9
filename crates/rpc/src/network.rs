//! A node's end of the network, and the thread that runs it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use albireo_types::{NodeId, Result};
use arc_swap::ArcSwap;
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{SetOnce, mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval};

use crate::call::{Call, CallError, Progress, Request, decode_answer, method_of};
use crate::faults::Faults;
use crate::frame::{self, Counters, Traffic};
use crate::handshake::{self, Identity};
use crate::link::{self, Link, Source, TICK};
use crate::serve::{self, Handler, TypedHandler};
use crate::stream::Stream;
use crate::tls::Tls;

/// Streams that their service has not taken yet.
const QUEUED_STREAMS: usize = 64;

/// Clones share it. It stops when the last is dropped, but handlers usually hold one: see [`Network::stop`].
#[derive(Clone)]
pub struct Network(Arc<Owner>);

struct Owner {
    shared: Arc<Shared>,
    /// Dropping the sender ends the thread.
    thread: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

pub(crate) struct Shared {
    pub runtime: Handle,
    pub tls: Tls,
    pub identity: SetOnce<Identity>,
    pub advertised: Mutex<Option<String>>,
    pub handlers: ArcSwap<HashMap<u32, Arc<Handler>>>,
    pub services: Mutex<HashMap<&'static str, mpsc::Sender<(NodeId, Stream)>>>,
    pub faults: Faults,
    pub traffic: Traffic,
    pub last_complaint: Mutex<Option<Instant>>,
    address: SocketAddr,
    links: ArcSwap<HashMap<NodeId, Arc<Link>>>,
    /// Held while `links` or `handlers` is replaced.
    changing: Mutex<()>,
    is_stopped: AtomicBool,
}

impl Shared {
    pub fn node(&self) -> NodeId {
        self.identity
            .get()
            .map(|identity| identity.node)
            .unwrap_or_default()
    }

    /// The link to `peer`, which is kept connected from now on.
    pub fn link(self: &Arc<Self>, peer: NodeId) -> Arc<Link> {
        if let Some(link) = self.links.load().get(&peer) {
            return link.clone();
        }
        let _changing = self.changing.lock();
        let mut links = HashMap::clone(&self.links.load());
        let link = links.entry(peer).or_insert_with(|| {
            let link = Arc::new(Link::new(peer));
            if self.is_stopped.load(Ordering::Relaxed) {
                link.close();
            }
            self.runtime.spawn(link.clone().run(self.clone()));
            link
        });
        let link = link.clone();
        self.links.store(Arc::new(links));
        link
    }

    pub fn is_banned(&self, node: NodeId) -> bool {
        self.links
            .load()
            .get(&node)
            .is_some_and(|link| link.is_closed())
    }

    async fn tick(self: Arc<Self>) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.links.load().values().for_each(|link| link.tick());
        }
    }
}

impl Network {
    /// Serves on `listener`. Only nodes that hold `cluster_key` are let in, and none until [`Network::identify`].
    pub fn start(listener: TcpListener, cluster_key: &str) -> Result<Network> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("network-blocking")
            .build()?;
        let shared = Arc::new(Shared {
            runtime: runtime.handle().clone(),
            tls: Tls::new(cluster_key)?,
            identity: SetOnce::new(),
            advertised: Mutex::default(),
            handlers: ArcSwap::default(),
            services: Mutex::default(),
            faults: Faults::default(),
            traffic: Traffic::default(),
            last_complaint: Mutex::default(),
            address: listener.local_addr()?,
            links: ArcSwap::default(),
            changing: Mutex::new(()),
            is_stopped: AtomicBool::new(false),
        });
        listener.set_nonblocking(true)?;
        let listener = {
            let _inside = runtime.enter();
            tokio::net::TcpListener::from_std(listener)?
        };
        runtime.spawn(serve::accept(shared.clone(), listener));
        runtime.spawn(shared.clone().tick());

        let (keep_running, stopped) = oneshot::channel();
        let thread = thread::Builder::new()
            .name("network".into())
            .spawn(move || {
                let _ = runtime.block_on(stopped);
                runtime.shutdown_background();
            })?;
        Ok(Network(Arc::new(Owner {
            shared,
            thread: Mutex::new(Some((keep_running, thread))),
        })))
    }

    /// Serves on a free port of this machine.
    pub fn on_loopback(cluster_key: &str) -> Result<Network> {
        Network::start(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, cluster_key)
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    /// Where this node listens.
    pub fn address(&self) -> SocketAddr {
        self.shared().address
    }

    /// Says who this node is. Only the first call counts.
    pub fn identify(&self, identity: Identity) {
        let _ = self.shared().identity.set(identity);
    }

    /// `NodeId(0)` until the node is identified.
    #[inline]
    pub fn node(&self) -> NodeId {
        self.shared().node()
    }

    /// Tells each peer that this node dials where to dial back, so that they find it again at a new address.
    pub fn advertise(&self, address: &str) {
        *self.shared().advertised.lock() = Some(address.to_owned());
    }

    pub fn set_address(&self, node: NodeId, address: &str) {
        if let Some(link) = self.link(node) {
            link.set_address(Source::Cluster, address);
        }
    }

    /// Stops talking to a node that was removed, and refuses it with an error of state 28000.
    pub fn ban(&self, node: NodeId) {
        self.link(node).inspect(|link| link.close());
    }

    /// `None` for this node.
    fn link(&self, node: NodeId) -> Option<Arc<Link>> {
        (node != self.node()).then(|| self.shared().link(node))
    }

    /// Runs `handler` for each `R`, in place of any earlier one. It runs on the network's thread, and must not block.
    pub fn serve<R: Request, F: Future<Output = Result<R::Reply>> + Send + 'static>(
        &self,
        handler: impl Fn(NodeId, R) -> F + Send + Sync + 'static,
    ) {
        let shared = self.shared();
        let _changing = shared.changing.lock();
        let mut handlers = HashMap::clone(&shared.handlers.load());
        if let Some(earlier) = handlers.insert(method_of(R::NAME), Arc::new(Handler::new(handler)))
        {
            assert_eq!(earlier.name, R::NAME, "two requests' names have one hash");
        }
        shared.handlers.store(Arc::new(handlers));
    }

    /// Queues `request` at once, behind those that went to that node before it.
    pub fn call<R: Request>(&self, to: NodeId, request: &R) -> Call<R::Reply> {
        let progress = match self.link(to) {
            None => self.start_locally(request).map(Progress::Local),
            Some(link) => frame::encode(request)
                .map_err(CallError::Failed)
                .and_then(|body| {
                    let (id, answer) = link.call(const { method_of(R::NAME) }, &body)?;
                    Ok(Progress::Remote { link, id, answer })
                }),
        };
        Call(progress.unwrap_or_else(Progress::Failed))
    }

    /// Like [`Network::call`], but nothing tells whether it arrived.
    pub fn send<R: Request>(&self, to: NodeId, request: &R) {
        match self.link(to) {
            None => drop(self.start_locally(request)),
            Some(link) => match frame::encode(request) {
                Ok(body) => link.notify(const { method_of(R::NAME) }, &body),
                Err(error) => tracing::error!("could not send {}: {error}", R::NAME),
            },
        }
    }

    fn start_locally<R: Request>(
        &self,
        request: &R,
    ) -> Result<tokio::task::JoinHandle<Result<R::Reply>>, CallError> {
        let handlers = self.shared().handlers.load();
        let handler = handlers.get(&const { method_of(R::NAME) });
        let handler = handler.and_then(|handler| handler.typed.downcast_ref::<TypedHandler<R>>());
        let handler = handler.ok_or_else(CallError::not_served)?.clone();
        let (node, request) = (self.node(), request.clone());
        Ok(self
            .runtime()
            .spawn(async move { handler(node, request).await }))
    }

    /// Calls whoever is at `address`, over a connection made for this one request. A refusal of this node's key or
    /// identity is [`CallError::Failed`].
    pub async fn call_address<R: Request>(
        &self,
        address: &str,
        request: &R,
    ) -> Result<R::Reply, CallError> {
        let body = frame::encode(request).map_err(CallError::Failed)?;
        let (shared, address) = (self.shared().clone(), address.to_owned());
        let answer = self.on_own_thread(async move {
            let socket = handshake::dial(&shared, &address, None, None).await?;
            link::call_once(&shared, socket, method_of(R::NAME), &body).await
        });
        decode_answer(&answer.await?)
    }

    /// How long ago `node` last answered, in steps of 100 ms. It does not grow while this node is paused.
    pub fn silence(&self, node: NodeId) -> Duration {
        self.link(node)
            .map_or(Duration::ZERO, |link| link.silence())
    }

    /// Why `node` does not let this one in: 28P01 for another key, 55000 for another cluster, 28000 once removed.
    pub fn refusal(&self, node: NodeId) -> Option<albireo_types::Error> {
        self.link(node)?.refusal()
    }

    /// Connects to the [`Network::accept_streams`] of another node, or of this one.
    pub async fn open_stream(&self, to: NodeId, service: &'static str) -> Result<Stream> {
        let (shared, link) = (self.shared().clone(), self.link(to));
        let address = match &link {
            Some(link) if link.is_silent() || shared.faults.blocks(to) => {
                return Err(link.unreachable().into());
            }
            Some(link) => link.address()?,
            None => self.address().to_string(),
        };
        let stream = self.on_own_thread(async move {
            let dial = handshake::dial(&shared, &address, Some(to), Some(service));
            let socket = match &link {
                Some(link) => link.unless_silent(dial).await?,
                None => dial.await?,
            };
            Stream::new(&shared, link, socket).map_err(|error| CallError::NotSent(error.into()))
        });
        Ok(stream.await?)
    }

    pub fn accept_streams(&self, service: &'static str) -> mpsc::Receiver<(NodeId, Stream)> {
        let (sender, receiver) = mpsc::channel(QUEUED_STREAMS);
        self.shared().services.lock().insert(service, sender);
        receiver
    }

    /// Sockets and timers belong to the runtime that makes them, and the caller's may have neither.
    async fn on_own_thread<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, CallError>> + Send + 'static,
    ) -> Result<T, CallError> {
        let joined = self.runtime().spawn(work).await;
        joined.unwrap_or_else(|_| Err(CallError::stopped()))
    }

    /// The single-threaded runtime on which handlers run.
    pub fn runtime(&self) -> &Handle {
        &self.shared().runtime
    }

    pub fn faults(&self) -> &Faults {
        &self.shared().faults
    }

    pub fn counters(&self) -> Counters {
        self.shared().traffic.counters()
    }

    /// Closes every connection and the listener, and drops the handlers and the runtime's tasks.
    pub fn stop(&self) {
        self.0.stop();
    }
}

impl Owner {
    fn stop(&self) {
        let Some((keep_running, thread)) = self.thread.lock().take() else {
            return;
        };
        drop(keep_running);
        if thread.thread().id() != thread::current().id() && thread.join().is_err() {
            tracing::error!("the network's thread had crashed");
        }
        let shared = &self.shared;
        let changing = shared.changing.lock();
        shared.is_stopped.store(true, Ordering::Relaxed);
        drop(changing);
        shared.links.load().values().for_each(|link| link.close());
        shared.handlers.store(Arc::default());
        shared.services.lock().clear();
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.stop();
    }
}
