//! Streams a snapshot over a connection of its own, one chunk in memory at a time.
//!
//! ```text
//! leader    Offer ─►            Some(chunk) ... None ─►
//! follower          ◄─ Verdict                           ◄─ Verdict, once it is installed
//! ```
//!
//! Each side runs on a thread of its own, so that neither reading the data nor encrypting it holds
//! up a group.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use albireo_rpc::Stream;
use albireo_types::{Error, NodeId, Result, SqlState};
use bytes::Bytes;
use openraft::Snapshot;
use openraft::raft::SnapshotResponse;
use openraft::type_config::alias::SnapshotOf;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::time::sleep;

use super::client::Line;
use super::{Address, RaftTransport, Shared};
use crate::config::{SnapshotMeta, Types, Vote};
use crate::replica::{Replica, SnapshotData};
use crate::{MAX_COMMAND_BYTES, SnapshotSource};

pub(super) const SERVICE: &str = "raft.snapshot";

const MAX_MESSAGE_BYTES: usize = MAX_COMMAND_BYTES + (1 << 20);

/// How often a side that waits looks whether the transfer still makes sense.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The longest wait for one message, which includes the installation of a large snapshot.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
struct Offer {
    address: Address,
    vote: Vote,
    point: SnapshotMeta,
    header: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
enum Verdict {
    Proceed,
    /// The follower has the snapshot's state, or this higher vote.
    Done(Vote),
    Refused(Error),
}

/// Blocking access to a stream.
struct Connection {
    runtime: Runtime,
    stream: Stream,
}

impl Connection {
    fn send(&mut self, message: &impl Serialize, is_wanted: &dyn Fn() -> bool) -> Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(Error::internal)?;
        let length = checked_length(bytes.len())?;
        let sent = async {
            self.stream.write_u32_le(length).await?;
            self.stream.write_all(&bytes).await?;
            Ok(self.stream.flush().await?)
        };
        block_on(&self.runtime, is_wanted, sent)
    }

    fn receive<T: DeserializeOwned>(&mut self, is_wanted: &dyn Fn() -> bool) -> Result<T> {
        let received = async {
            let length = self.stream.read_u32_le().await?;
            let mut bytes = vec![0; checked_length(length as usize)? as usize];
            self.stream.read_exact(&mut bytes).await?;
            postcard::from_bytes(&bytes).map_err(|_| broken("is malformed"))
        };
        block_on(&self.runtime, is_wanted, received)
    }
}

fn checked_length(length: usize) -> Result<u32> {
    if length > MAX_MESSAGE_BYTES {
        return Err(broken("has too large a chunk"));
    }
    Ok(length as u32)
}

fn broken(problem: &str) -> Error {
    Error::new(
        SqlState::CONNECTION_FAILURE,
        format!("the transfer of a snapshot {problem}"),
    )
}

fn block_on<T>(
    runtime: &Runtime,
    is_wanted: &dyn Fn() -> bool,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    runtime.block_on(async {
        let unwanted = async {
            while is_wanted() {
                sleep(CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            () = unwanted => Err(broken("was given up")),
            result = work => result,
            () = sleep(MESSAGE_TIMEOUT) => Err(broken("timed out")),
        }
    })
}

fn spawn_thread(work: impl FnOnce(Runtime) + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name("raft-snapshot".into());
    thread.spawn(|| {
        match tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
        {
            Ok(runtime) => work(runtime),
            Err(error) => tracing::warn!("could not start the transfer of a snapshot: {error}"),
        }
    })?;
    Ok(())
}

pub(super) async fn send(
    line: Line,
    vote: Vote,
    snapshot: SnapshotOf<Types, SnapshotData>,
    permit: OwnedSemaphorePermit,
) -> Result<SnapshotResponse<Types>> {
    let SnapshotData::Outgoing(source) = snapshot.snapshot else {
        return Err(Error::internal("a snapshot has no source"));
    };
    let (source, point) = (source?, snapshot.meta);
    let (replica, term, to, last) = (line.replica.clone(), line.term, line.to, point.last_log_id);
    let stream = replica
        .host
        .transport
        .network()
        .open_stream(to.node(), SERVICE)
        .await?;

    let (sender, receiver) = oneshot::channel();
    replica.record_snapshot(term, to, last.map(|id| id.index));
    spawn_thread(move |runtime| {
        let is_wanted = || !sender.is_closed() && line.is_up() && line.is_wanted();
        let connection = Connection { runtime, stream };
        let result = stream_out(&line, connection, vote, point, source, permit, &is_wanted);
        let _ = sender.send(result);
    })?;
    let result = receiver.await.unwrap_or_else(|_| Err(broken("crashed")));
    replica.record_snapshot(term, to, None);
    if result.as_ref().is_ok_and(|answer| *answer == vote) {
        replica.record_append(term, to, Some(&Ok(last)));
        // Entries after the snapshot may have been committed meanwhile, and nothing may follow them.
        replica.record_append(term, to, None);
    }
    result.map(SnapshotResponse::new)
}

fn stream_out(
    line: &Line,
    mut connection: Connection,
    vote: Vote,
    point: SnapshotMeta,
    mut source: Box<dyn SnapshotSource>,
    sending: OwnedSemaphorePermit,
    is_wanted: &dyn Fn() -> bool,
) -> Result<Vote> {
    let offer = Offer {
        address: line.address(),
        vote,
        point,
        header: source.header(),
    };
    connection.send(&offer, is_wanted)?;
    let mut verdict = connection.receive(is_wanted)?;
    if matches!(verdict, Verdict::Proceed) {
        while let Some(chunk) = source.next_chunk()? {
            connection.send(&Some(chunk), is_wanted)?;
        }
        drop(source);
        connection.send(&None::<Bytes>, is_wanted)?;
        let host = &line.replica.host;
        host.snapshots_sent.fetch_add(1, Ordering::Relaxed);
        // The next transfer need not wait for this installation, unless too many are waiting.
        let delivered = host.delivered_snapshots.clone().try_acquire_owned();
        let _permit = delivered.unwrap_or(sending);
        verdict = connection.receive(is_wanted)?;
    }
    match verdict {
        Verdict::Done(vote) => Ok(vote),
        Verdict::Refused(error) => Err(error),
        Verdict::Proceed => Err(broken("is malformed")),
    }
}

pub(super) async fn accept(transport: Weak<Shared>, mut streams: mpsc::Receiver<(NodeId, Stream)>) {
    while let Some((from, stream)) = streams.recv().await {
        let Some(transport) = transport.upgrade().map(RaftTransport) else {
            return;
        };
        let started = spawn_thread(move |runtime| {
            let mut connection = Connection { runtime, stream };
            // The sender's pulses show that it is still there.
            let sender = transport.peer(from);
            let is_heard = || sender.supported_epoch().is_some();
            let verdict = stream_in(&transport, &mut connection, &is_heard);
            let verdict = verdict.map_or_else(Verdict::Refused, Verdict::Done);
            // A sender that does not hear the verdict tries again.
            let _ = connection.send(&verdict, &is_heard);
        });
        if let Err(error) = started {
            tracing::warn!("could not receive a snapshot: {error}");
        }
    }
}

fn stream_in(
    transport: &RaftTransport,
    connection: &mut Connection,
    is_heard: &dyn Fn() -> bool,
) -> Result<Vote> {
    let Offer {
        address,
        vote,
        point,
        header,
    } = connection.receive(is_heard)?;
    let replica: Arc<Replica> = transport.replica(address)?;
    let is_current = || replica.term() <= vote.leader_id.term;
    let is_wanted = || is_heard() && is_current() && !replica.is_stopped();
    let _receiving = replica
        .receiving
        .try_lock()
        .map_err(|_| broken("is already under way"))?;

    // openraft looks at no data if it refuses the vote, or has committed as much as the snapshot holds.
    let is_needed = point
        .last_log_id
        .is_some_and(|id| id.index > replica.applied_index());
    let data = if is_needed && is_current() {
        let machine = replica.machine().ok_or_else(|| replica.stopped_error())?;
        let mut sink = machine.receive_snapshot(&header)?;
        connection.send(&Verdict::Proceed, &is_wanted)?;
        while let Some(chunk) = connection.receive::<Option<Bytes>>(&is_wanted)? {
            sink.write(chunk)?;
        }
        SnapshotData::Incoming(sink)
    } else {
        SnapshotData::None
    };
    let installed = replica.raft().install_full_snapshot(
        vote,
        Snapshot {
            meta: point,
            snapshot: data,
        },
    );
    let response = connection.runtime.block_on(installed);
    Ok(response.map_err(|_| replica.stopped_error())?.vote)
}
