//! The library's gRPC, over the cluster's authenticated streams.
//!
//! A node keeps one stream to each peer that it has sent a task to, and HTTP/2 shares it among all queries. A stream
//! fails once its peer has been silent for a second, which fails every exchange on it: we need no timeouts here.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};

use albireo_rpc::{Network, Stream};
use albireo_types::NodeId;
use async_trait::async_trait;
use datafusion::execution::SessionStateBuilder;
use datafusion_common::Result;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{
    ChannelResolver, DistributedExt, RouteTasksEvent, RouteTasksEventResponse, Worker,
    WorkerChannel, WorkerQueryContext,
};
use datafusion_execution::TaskContext;
use datafusion_execution::config::SessionConfig;
use futures::{StreamExt, TryFutureExt, stream};
use hashbrown::HashMap;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;
use tonic::transport::{Channel, Endpoint, Server};
use url::Url;

use super::exec::{FragmentCodec, external, fragment_of};
use super::{Node, lost};
use crate::runtime::Runtime;

const SERVICE: &str = "reports";

/// What may be in flight for one exchange between two tasks, and as much again may wait at its receiver.
const EXCHANGE_WINDOW: u32 = 1 << 20;
/// The most that HTTP/2 allows, so that exchanges whose receivers are busy never hold up the others.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;
const HTTP_FRAME_BYTES: u32 = 1 << 20;

#[derive(Clone)]
pub struct Transport(Arc<Shared>);

struct Shared {
    network: Network,
    /// Weak, since the library's worker, which the node owns, holds this.
    node: OnceLock<Weak<Node>>,
    channels: Mutex<HashMap<NodeId, Channel>>,
}

impl Transport {
    pub fn new(network: &Network) -> Self {
        Self(Arc::new(Shared {
            network: network.clone(),
            node: OnceLock::new(),
            channels: Mutex::default(),
        }))
    }

    /// Serves tasks for as long as the runtime lives, and gives the context in which to coordinate.
    pub fn serve(&self, runtime: &Runtime) -> Result<Arc<TaskContext>> {
        let (transport, environment) = (self.clone(), runtime.context.runtime_env());
        let session = move |mut query: WorkerQueryContext| {
            // Registering DataFusion's functions, as the given builder would, takes longer than a small task.
            let config = transport.configure(query.builder.config().take().unwrap_or_default());
            let builder = SessionStateBuilder::new().with_runtime_env(environment.clone());
            std::future::ready(config.map(|config| builder.with_config(config).build()))
        };
        let worker = Worker::from_session_builder(session);
        let own_worker = worker.to_local_worker_context(url_of(self.0.network.node())?);
        let config = self.configure(SessionConfig::new())?;
        let config = config
            .with_distributed_local_worker_context(own_worker)
            .with_distributed_route_tasks_handler(route);

        let mut streams = self.0.network.accept_streams(SERVICE);
        let incoming = stream::poll_fn(move |context| streams.poll_recv(context))
            .map(|(_, stream)| Ok::<_, Infallible>(Accepted(stream)));
        // Peers are trusted, and each cancelled query resets many streams at once.
        let server = Server::builder()
            .initial_stream_window_size(EXCHANGE_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(HTTP_FRAME_BYTES)
            .http2_max_pending_accept_reset_streams(Some(usize::MAX))
            .http2_max_local_error_reset_streams(Some(usize::MAX))
            .serve_with_incoming(worker.into_worker_server(), incoming);
        let warn = |error| tracing::warn!(%error, "this node no longer runs other nodes' reports");
        runtime.handle.spawn(server.unwrap_or_else(warn));

        let context = TaskContext::default().with_session_config(config);
        Ok(Arc::new(
            context.with_runtime(runtime.context.runtime_env()),
        ))
    }

    pub fn attach(&self, node: &Arc<Node>) {
        self.0.node.get_or_init(|| Arc::downgrade(node));
    }

    pub fn node_in(context: &TaskContext) -> Result<Arc<Node>> {
        let shared = context.session_config().get_extension::<Shared>();
        let node = shared.and_then(|shared| shared.node.get()?.upgrade());
        node.ok_or_else(|| external(lost("a node is starting or stopping")))
    }

    fn configure(&self, config: SessionConfig) -> Result<SessionConfig> {
        config
            .with_extension(self.0.clone())
            // A frame is one row, and must not wait for more.
            .with_batch_size(1)
            .with_distributed_user_codec(FragmentCodec)
            .with_distributed_channel_resolver(self.clone())
            .with_distributed_compression(None)?
            .with_distributed_metrics_collection(false)?
            .with_distributed_worker_connection_buffer_budget_bytes(EXCHANGE_WINDOW as usize)
    }

    /// It connects when it is first used, and again after each failure.
    fn new_channel(&self, node: NodeId) -> Channel {
        let network = self.0.network.clone();
        let connect = tower::service_fn(move |_| {
            let network = network.clone();
            async move { network.open_stream(node, SERVICE).await.map(TokioIo::new) }
        });
        Endpoint::from_static("http://peer")
            .initial_stream_window_size(EXCHANGE_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(HTTP_FRAME_BYTES)
            .http2_max_local_error_reset_streams(None)
            .connect_with_connector_lazy(connect)
    }
}

#[async_trait]
impl ChannelResolver for Transport {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let node = NodeId(url.path().parse().map_err(external)?);
        let mut channels = self.0.channels.lock();
        let channel = channels
            .entry(node)
            .or_insert_with(|| self.new_channel(node));
        Ok(create_worker_client(BoxCloneSyncChannel::new(
            channel.clone(),
        )))
    }
}

/// The library names workers by URL. Ours hold no address, and are never dialled as such.
fn url_of(node: NodeId) -> Result<Url> {
    Url::parse(&format!("node:{}", node.0)).map_err(external)
}

fn route(event: RouteTasksEvent) -> Option<Result<RouteTasksEventResponse>> {
    let nodes = fragment_of(event.plan)?.nodes.iter().copied();
    let urls: Result<_> = nodes.map(url_of).collect();
    Some(urls.map(RouteTasksEventResponse::new))
}

/// A stream that tonic can serve.
struct Accepted(Stream);

impl Connected for Accepted {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
