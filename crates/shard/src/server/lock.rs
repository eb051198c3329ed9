//! Serves requests for locks.

use std::time::Duration;

use albireo_storage::{Entries, KeyRange, Keyspace, Newest};
use albireo_types::{CommitTs, Error, SqlState};
use futures::future::try_join_all;

use super::{Shard, covers, covers_keys, covers_sorted};
use crate::client::Notice;
use crate::leader::{Flight, Tenure, any_changed};
use crate::locks::Holding;
use crate::protocol::{
    Answer, Changes, Claim, Held, Key, Lock, LockMany, LockMode, LockRange, LockReply, LockTable,
    Lockable, LockedRow, Rejection, ReleaseFrom, Relock, Relocked, TableIntent, TableLock,
    WaitPolicy,
};

/// How long NOWAIT and SKIP LOCKED wait for a holder that is prepared. That is one round trip, unless a node is down.
const RESOLUTION_PATIENCE: Duration = Duration::from_millis(250);

/// Lost locks are checked this many at a time, to bound the memory that it takes.
const RELOCKED_KEYS_PER_TURN: usize = 4096;

/// A reply to [`LockMany`] ends with the row that takes it past this size.
const LOCKED_REPLY_BYTES: usize = 1 << 20;

impl Shard {
    pub(crate) async fn lock(&self, request: &Lock) -> Answer<LockReply> {
        let tenure = self.serving(|bounds| bounds.contains(request.space, &request.key))?;
        self.standing().count_request(request.space, &request.key);
        let who = tenure.enter(request.owner)?;
        declare(&tenure, who, request.table).await?;
        let row = match self.lock_row(&tenure, who, request).await {
            // A replica that no longer leads may have lost its rows.
            Err(Rejection::Failed(error)) => tenure.vouch_for(Err(error)).await?,
            row => row?,
        };
        let seen = match &row {
            LockedRow::Locked {
                newest: Some(newest),
                ..
            } => newest.committed.max(request.at),
            _ => request.at,
        };
        let held = tenure.held(who, seen).await?;
        Ok(LockReply { held, row })
    }

    pub(crate) async fn lock_many(
        &self,
        request: &LockMany,
    ) -> Answer<(Held, Vec<Option<Newest>>)> {
        let (space, keys) = (request.space, &request.keys);
        let tenure = self.serving(|bounds| keys.keys().all(|key| bounds.contains(space, key)))?;
        let who = tenure.enter(request.owner)?;
        declare(&tenure, who, request.table).await?;
        let (mut rows, mut bytes, mut seen) = (Vec::new(), 0, request.at);
        for key in keys.keys() {
            let lock = Lock {
                owner: request.owner,
                table: None,
                space,
                key: Key::from_slice(key),
                mode: request.mode,
                wait: WaitPolicy::Block,
                at: request.at,
                if_visible: false,
            };
            let row = match self.lock_row(&tenure, who, &lock).await {
                Err(Rejection::Failed(error)) => tenure.vouch_for(Err(error)).await?,
                row => row?,
            };
            let LockedRow::Locked { newest, .. } = row else {
                return Err(Error::internal("a blocking lock was skipped").into());
            };
            if let Some(Newest { value, committed }) = &newest {
                bytes += value.as_ref().map_or(0, |value| value.len());
                seen = seen.max(*committed);
            }
            rows.push(newest);
            if bytes >= LOCKED_REPLY_BYTES {
                break;
            }
        }
        Ok((tenure.held(who, seen).await?, rows))
    }

    async fn lock_row(&self, tenure: &Tenure, who: Holding, request: &Lock) -> Answer<LockedRow> {
        let (space, key, at) = (request.space, &request.key[..], request.at);
        let mut visible = None;
        if request.if_visible {
            tenure.flights.await_key(space, key, at).await?;
            visible = self.read(tenure, space, key, at)?;
            if visible.is_none() {
                return Ok(LockedRow::Absent);
            }
        }
        let waits = request.wait == WaitPolicy::Block;
        let lock = || {
            tenure
                .locks
                .lock_row(who, (space, key), request.mode, waits)
        };
        if !lock().await? {
            Box::pin(outwait_prepared(tenure, request)).await?;
            if !lock().await? {
                return unavailable(request.wait).map(|()| LockedRow::Skipped);
            }
        }
        // The lock does not exclude every writer: KEY SHARE lets some through, and who fills a new keyspace takes none.
        if !request.if_visible {
            tenure.flights.await_key(space, key, at).await?;
        }
        let newest = match tenure.flights.decided_write(space, key, CommitTs::MAX) {
            Some(decided) => Some(decided),
            None => self.store().newest(space, key)?,
        };
        let is_superseded = newest.as_ref().is_some_and(|newest| newest.committed > at);
        Ok(LockedRow::Locked {
            newest,
            superseded: visible.filter(|_| is_superseded),
        })
    }

    pub(crate) async fn claim(&self, request: &Claim) -> Answer<(Held, Vec<usize>)> {
        let (space, keys) = (request.space, &request.keys);
        let tenure = self.serving(|bounds| covers_sorted(bounds, space, keys))?;
        let who = tenure.enter(request.owner)?;
        declare(&tenure, who, request.table).await?;
        if let Some((first, last)) = keys.bounds() {
            self.standing().count_request(space, first);
            if request.as_range {
                let range = KeyRange::inclusive(first, last);
                tenure.locks.lock_range(who, space, &range, true).await?;
            } else {
                tenure.locks.claim(who, space, keys).await?;
            }
        }
        // The commit that fills a new keyspace holds no locks in it, and may reach the catalog's shard before this one.
        let matters = |changes: &Changes| keys.keys().any(|key| changes.may_write_key(space, key));
        tenure.flights.await_applied(CommitTs::MAX, matters).await?;
        let existing = tenure.vouch_for(self.store().existing(space, keys)).await?;
        let planned_at = request.table.map(|table| table.planned_at);
        let held = tenure.held(who, planned_at.unwrap_or_default()).await?;
        Ok((held, existing))
    }

    pub(crate) async fn lock_range(&self, request: &LockRange) -> Answer<(Held, bool)> {
        let (space, range) = (request.space, &request.range);
        let tenure = self.serving(|bounds| covers_keys(bounds, space, range))?;
        let who = tenure.enter(request.owner)?;
        let waits = request.wait == WaitPolicy::Block;
        let is_locked = tenure.locks.lock_range(who, space, range, waits).await?;
        if !is_locked {
            unavailable(request.wait)?;
        }
        Ok((tenure.held(who, CommitTs::MIN).await?, is_locked))
    }

    pub(crate) async fn lock_table(&self, request: &LockTable) -> Answer<Held> {
        let tenure = self.serving(|bounds| covers(bounds, &request.bounds))?;
        let who = tenure.enter(request.owner)?;
        tenure
            .locks
            .lock_table(who, request.table, request.lock)
            .await?;
        if let Some(planned_at) = request.planned_at {
            check_fence(&tenure, request.table, planned_at)?;
        }
        tenure
            .held(who, request.planned_at.unwrap_or_default())
            .await
    }

    pub(crate) async fn relock(&self, request: &Relock) -> Answer<Held> {
        let tenure = self.serving(|bounds| covers(bounds, &request.bounds))?;
        let who = tenure.enter(request.owner)?;
        for (relocked, since) in &request.locks {
            take_again(&tenure, who, relocked).await?;
            if tenure.last_commit() > *since && was_passed(&tenure, relocked, *since).await? {
                return Err(Error::new(
                    SqlState::SERIALIZATION_FAILURE,
                    "could not serialize access due to concurrent update",
                )
                .with_detail(
                    "Another transaction used a row or table while this one had no lock on it.",
                )
                .with_hint("The transaction might succeed if retried.")
                .into());
            }
        }
        let seen = request.locks.iter().map(|(_, since)| *since).max();
        tenure.held(who, seen.unwrap_or_default()).await
    }

    pub(crate) async fn release_from(&self, request: &ReleaseFrom) -> Answer<()> {
        request.deliver(self);
        Ok(())
    }
}

/// A client hears that its commit on several shards succeeded before they do, and must not then be told that its locks
/// are held. So even a request that may not wait gives prepared holders a moment.
async fn outwait_prepared(tenure: &Tenure, request: &Lock) -> Answer<()> {
    let row = (request.space, &request.key[..]);
    let holders = tenure
        .locks
        .blockers(request.owner.transaction, row, request.mode);
    let is_holder = |flight: &Flight| holders.contains(&flight.part.attempt.transaction);
    let prepared = tenure
        .flights
        .select(|flight| is_holder(flight) && flight.is_prepared());
    let resolved = try_join_all(prepared.iter().map(|flight| tenure.flights.ended(flight)));
    let resolved = tokio::time::timeout(RESOLUTION_PATIENCE, resolved).await;
    resolved.ok().transpose()?;
    Ok(())
}

fn unavailable(wait: WaitPolicy) -> Answer<()> {
    match wait {
        WaitPolicy::Error => {
            Err(Error::new(SqlState::LOCK_NOT_AVAILABLE, "could not obtain lock on row").into())
        }
        WaitPolicy::Block | WaitPolicy::Skip => Ok(()),
    }
}

async fn declare(tenure: &Tenure, who: Holding, intent: Option<TableIntent>) -> Answer<()> {
    let Some(TableIntent { table, planned_at }) = intent else {
        return Ok(());
    };
    let table = Lockable::Rows(table);
    tenure
        .locks
        .lock_table(who, table, TableLock::Shared)
        .await?;
    check_fence(tenure, table, planned_at)
}

fn check_fence(tenure: &Tenure, table: Lockable, planned_at: CommitTs) -> Answer<()> {
    match tenure.machine.ledger().fence(table) > planned_at {
        true => Err(Rejection::SchemaChanged),
        false => Ok(()),
    }
}

async fn take_again(tenure: &Tenure, who: Holding, relocked: &Relocked) -> Answer<()> {
    let locks = &tenure.locks;
    match relocked {
        Relocked::Table(table, lock) => locks.lock_table(who, *table, *lock).await?,
        Relocked::Range(space, range) => drop(locks.lock_range(who, *space, range, true).await?),
        Relocked::Rows(space, mode, keys) => {
            for key in keys.keys() {
                locks.lock_row(who, (*space, key), *mode, true).await?;
            }
        }
    }
    Ok(())
}

/// Whether a transaction that these locks would have stopped may have committed above `since`.
async fn was_passed(tenure: &Tenure, relocked: &Relocked, since: CommitTs) -> Answer<bool> {
    match relocked {
        // Shared holders leave no sign of their own, but they commit on this shard.
        Relocked::Table(_, TableLock::Exclusive) => Ok(true),
        Relocked::Table(table, TableLock::Shared) => {
            Ok(tenure.machine.ledger().fence(*table) > since)
        }
        Relocked::Range(space, range) => {
            let matters = |changes: &Changes| changes.may_write_range(*space, range);
            tenure.flights.await_decided(matters).await?;
            Ok(tenure.locks.is_traced(None, LockMode::Update, since)
                || any_changed(tenure, [(*space, range)].into_iter(), since).await?)
        }
        Relocked::Rows(space, mode, keys) => {
            let is_traced = |key| tenure.locks.is_traced(Some((*space, key)), *mode, since);
            Ok(keys.keys().any(is_traced) || rows_changed(tenure, *space, keys, since).await?)
        }
    }
}

async fn rows_changed(
    tenure: &Tenure,
    space: Keyspace,
    keys: &Entries,
    since: CommitTs,
) -> Answer<bool> {
    let matters = |changes: &Changes| keys.keys().any(|key| changes.may_write_key(space, key));
    tenure.flights.await_decided(matters).await?;
    for first in (0..keys.len()).step_by(RELOCKED_KEYS_PER_TURN) {
        let ranges: Vec<_> = (first..keys.len().min(first + RELOCKED_KEYS_PER_TURN))
            .map(|index| KeyRange::inclusive(keys.key(index), keys.key(index)))
            .collect();
        let ranges = std::iter::repeat(space).zip(&ranges);
        if any_changed(tenure, ranges, since).await? {
            return Ok(true);
        }
    }
    Ok(false)
}
