//! Serves reads.

use std::ops::ControlFlow;

use albireo_storage::{Bounds, CommittedChange, Entries, KeyRange, Keyspace, KeyspaceKind};
use albireo_types::{CommitTs, Result};
use bytes::Bytes;

use super::{Shard, covers, covers_keys, covers_range, run_blocking};
use crate::host::Phase;
use crate::leader::Tenure;
use crate::protocol::{
    Answer, Changes, Get, GetMany, ReadBarrier, Redirect, Replay, Scan, ScanReply,
};

/// A scan's reply ends with the row that takes it past this size.
const SCAN_REPLY_BYTES: usize = 1 << 20;

impl Shard {
    pub(crate) async fn get(&self, request: &Get) -> Answer<Option<Bytes>> {
        let &Get { space, ref key, at } = request;
        let tenure = self.serving(|bounds| bounds.contains(space, key))?;
        self.standing().count_request(space, key);
        tenure.flights.await_key(space, key, at).await?;
        tenure.vouch_for(self.read(&tenure, space, key, at)).await
    }

    /// The caller has waited for the key.
    #[inline]
    pub(super) fn read(
        &self,
        tenure: &Tenure,
        space: Keyspace,
        key: &[u8],
        at: CommitTs,
    ) -> Result<Option<Bytes>> {
        if let Some(decided) = tenure.flights.decided_write(space, key, at) {
            return Ok(decided.value);
        }
        let value = self.store().get(space, key, at)?;
        self.store().check_readable(at)?;
        Ok(value)
    }

    pub(crate) async fn get_many(&self, request: &GetMany) -> Answer<Vec<Option<Bytes>>> {
        let (space, keys, at) = (request.space, &request.keys, request.at);
        let tenure = self.serving(|bounds| keys.keys().all(|key| bounds.contains(space, key)))?;
        if let Some(first) = keys.keys().next() {
            self.standing().count_request(space, first);
        }
        let matters = |changes: &Changes| keys.keys().any(|key| changes.may_write_key(space, key));
        tenure.flights.await_applied(at, matters).await?;
        let values = keys.keys().map(|key| self.store().get(space, key, at));
        let values: Result<_> = values.collect();
        tenure
            .vouch_for(self.store().check_readable(at).and(values))
            .await
    }

    pub(crate) async fn scan(&self, request: &Scan) -> Answer<ScanReply> {
        let (space, range, at) = (request.space, &request.range, request.at);
        let is_local_index = space.kind == KeyspaceKind::LocalIndex;
        let tenure = self.serving(|bounds| {
            covers_keys(bounds, space, range)
                && (!is_local_index || covers_range(&bounds.range, &request.routing))
        })?;
        if !is_local_index {
            self.standing().count_request(space, &range.start);
        }
        let matters = |changes: &Changes| changes.may_write_range(space, range);
        tenure.flights.await_applied(at, matters).await?;

        let (mut entries, mut is_complete) = (Entries::new(), true);
        let scanned = self
            .store()
            .scan(space, range, request.reverse, at, |key, version| {
                if !is_local_index || request.routing.contains(&space.routing_key(key)) {
                    entries.push(key, version.value);
                    is_complete =
                        entries.len() < request.max_rows && entries.bytes() < SCAN_REPLY_BYTES;
                }
                Ok(match is_complete {
                    true => ControlFlow::Continue(()),
                    false => ControlFlow::Break(()),
                })
            });
        tenure
            .vouch_for(self.store().check_readable(at).and(scanned))
            .await?;
        Ok(ScanReply {
            entries,
            is_complete,
        })
    }

    pub(crate) async fn read_barrier(&self, request: &ReadBarrier) -> Answer<u64> {
        let tenure = self.serving(|bounds| covers(bounds, &request.bounds))?;
        let matters = |changes: &Changes| {
            request
                .space
                .is_none_or(|space| changes.may_write_range(space, &KeyRange::ALL))
        };
        tenure.flights.await_applied(request.at, matters).await?;
        tenure.vouch_for(Ok(self.group().applied_index())).await
    }

    /// Waits until this replica, leader or not, can read `bounds` as of a [`ReadBarrier`]. It may wait for as long as
    /// the replica is cut off.
    pub async fn catch_up(&self, index: u64, bounds: &Bounds) -> Answer<()> {
        let applied = self.group().wait_applied(index).await;
        applied.map_err(|_| Redirect::NotLeader(None))?;
        match self.covers(bounds) {
            true => Ok(()),
            false => Err(Redirect::WrongShard(vec![self.descriptor()]).into()),
        }
    }

    /// Whether this replica has the rows of `bounds`. Ask again after reading, and compare [`Shard::generation`].
    pub fn covers(&self, bounds: &Bounds) -> bool {
        let status = self.standing().load();
        matches!(status.phase, Phase::Live | Phase::Frozen)
            && covers(&status.descriptor.bounds, bounds)
    }

    /// Changes when a snapshot replaces the replica's rows, or they are removed.
    pub fn generation(&self) -> u64 {
        self.standing().load().generation
    }

    pub(crate) async fn replay(&self, request: &Replay) -> Answer<Vec<CommittedChange>> {
        let tenure = self.serving(|bounds| covers(bounds, &request.bounds))?;
        tenure
            .flights
            .await_applied(request.until, |_| true)
            .await?;
        let (store, request) = (self.store().clone(), request.clone());
        let changes = run_blocking(move || {
            let mut changes = store.changes(&[request.space], request.after, request.until)?;
            changes.retain(|change| request.bounds.contains(change.space, &change.key));
            Ok(changes)
        });
        tenure.vouch_for(changes.await).await
    }
}
