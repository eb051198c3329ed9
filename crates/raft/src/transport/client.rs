//! One replica's line to another, as openraft sees it.

use std::sync::Arc;
use std::time::Duration;

use albireo_types::{Error, StoreId};
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Timeout, Unreachable};
use openraft::network::{RPCOption, RaftNetworkFactory, RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use openraft::{EmptyNode, RPCTypes};
use tokio::sync::OwnedSemaphorePermit;

use super::pipeline::Pipeline;
use super::{Address, Peer, snapshot};
use crate::config::{Types, Vote};
use crate::replica::{Replica, SnapshotData};

/// openraft's core owns it, so it is dropped when that ends.
pub(crate) struct Clients(pub Arc<Replica>);

impl Drop for Clients {
    fn drop(&mut self) {
        self.0.report_end();
    }
}

impl RaftNetworkFactory<Types> for Clients {
    type Network = Client;

    async fn new_client(&mut self, target: u64, _node: &EmptyNode) -> Client {
        let (replica, to) = (self.0.clone(), StoreId(target));
        let line = Line {
            peer: replica.host.transport.peer(to.node()),
            term: replica.term(),
            replica,
            to,
        };
        Client {
            line,
            snapshot_permit: None,
        }
    }
}

pub(crate) struct Client {
    line: Line,
    snapshot_permit: Option<OwnedSemaphorePermit>,
}

#[derive(Clone)]
pub(super) struct Line {
    pub replica: Arc<Replica>,
    pub term: u64,
    pub to: StoreId,
    pub peer: Arc<Peer>,
}

impl Line {
    pub fn address(&self) -> Address {
        Address {
            group: self.replica.id,
            to: self.to,
        }
    }

    pub fn is_up(&self) -> bool {
        self.peer.is_up(self.to)
    }

    pub fn is_wanted(&self) -> bool {
        self.replica.replicates_to(self.term, self.to)
    }

    /// Waits while the other store is down, where openraft would retry for each group for ever.
    async fn wait_until_up(
        &self,
        is_interrupted: impl Fn() -> bool,
    ) -> Result<(), Unreachable<Types>> {
        loop {
            let (peer_changed, changed) = (
                self.peer.changed.notified(),
                self.replica.changed.notified(),
            );
            if self.is_up() {
                return Ok(());
            }
            if !self.is_wanted() || is_interrupted() {
                return Err(Unreachable::from_string(format!(
                    "store {} is down",
                    self.to
                )));
            }
            tokio::select! {
                () = peer_changed => {}
                () = changed => {}
            }
        }
    }
}

pub(super) fn unreachable(error: impl Into<Error>) -> Unreachable<Types> {
    Unreachable::from_string(error.into())
}

type Answers<'s> = BoxStream<'s, Result<AppendResult<Types>, RPCError<Types>>>;

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let mut answers = self.stream_append(stream::iter([request]), option).await?;
        answers
            .next()
            .await
            .unwrap_or_else(|| Err(Unreachable::from_string("no answer").into()))
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _option: RPCOption,
    ) -> BoxFuture<'s, Result<Answers<'s>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let line = &self.line;
        Box::pin(async move {
            // openraft purges nothing that a stream is about to send.
            line.wait_until_up(|| line.replica.is_purge_due()).await?;
            Ok(Pipeline::new(line.clone(), requests).boxed())
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let Line { replica, to, .. } = &self.line;
        let vote = request.vote;
        let response = if self.line.is_up() {
            let call = replica
                .host
                .transport
                .network()
                .call(to.node(), &replica.ballot(*to, request));
            call.await.ok()
        } else {
            None
        };
        let response =
            response.unwrap_or_else(|| VoteResponse::new(Vote::new(0, to.0), None, false));
        if !response.vote_granted {
            replica.record_refusal(vote.leader_id.term, *to);
        }
        Ok(response)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, SnapshotData>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let line = &self.line;
        let permits = line.replica.host.outgoing_snapshots.clone();
        let permit = self
            .snapshot_permit
            .take()
            .or_else(|| permits.clone().try_acquire_owned().ok());
        if let Some(permit) = permit.filter(|_| line.is_up()) {
            let sent = snapshot::send(line.clone(), vote, snapshot, permit);
            return tokio::select! {
                sent = sent => Ok(sent.map_err(unreachable)?),
                closed = cancel => Err(closed.into()),
            };
        }

        // A snapshot that waited would pin old data and be out of date. So wait without it, and
        // then report a timeout, at which openraft comes back at once with a new one.
        drop(snapshot);
        tokio::select! {
            closed = cancel => Err(closed.into()),
            permit = async { line.wait_until_up(|| false).await.map(|()| permits.acquire_owned()) } => {
                self.snapshot_permit = permit?.await.ok();
                Err(StreamingError::Timeout(Timeout {
                    action: RPCTypes::InstallSnapshot,
                    id: line.replica.store.0,
                    target: line.to.0,
                    timeout: Duration::ZERO,
                }))
            }
        }
    }
}
