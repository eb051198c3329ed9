//! Row locks, and the claims of inserts.

use albireo_shard::{Claim, Key, Lock, LockMode, LockedRow, WaitPolicy};
use albireo_storage::{Entries, KeyRange, Keyspace, Newest};
use albireo_types::{CommitTs, Result};
use bytes::Bytes;

use super::{Basis, Locking, Subject};
use crate::routing::{Search, Setback, gather};
use crate::transaction::{ReadView, Transaction};

/// What the shard and the journal spend on a row lock, and beyond its key on the lock of an inserted row.
pub(super) const ROW_LOCK_BYTES: usize = 256;
const INSERT_LOCK_BYTES: usize = 48;

/// A row that was just locked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Locked {
    /// The newest version, which may be the transaction's own.
    pub value: Option<Bytes>,
    pub change: Change,
}

/// Why a locked row's newest version is not the one that the view sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    None,
    ByOthers,
    ByThisStatement,
}

#[derive(PartialEq, Eq)]
pub(super) struct RowLock {
    space: Keyspace,
    key: Key,
    mode: LockMode,
    at: CommitTs,
}

impl RowLock {
    pub fn new(view: &ReadView, space: Keyspace, key: &[u8], mode: LockMode) -> RowLock {
        RowLock {
            space,
            key: Key::from_slice(key),
            mode,
            at: view.timestamp(),
        }
    }

    pub fn space(&self) -> Keyspace {
        self.space
    }
}

impl Locked {
    /// How a key's newest version looks from the snapshot `at`.
    pub(super) fn stored(newest: Option<Newest>, at: CommitTs) -> Locked {
        let is_seen = newest.as_ref().is_none_or(|newest| newest.committed <= at);
        Locked {
            value: newest.and_then(|newest| newest.value),
            change: if is_seen {
                Change::None
            } else {
                Change::ByOthers
            },
        }
    }
}

/// A locked row as it is stored.
pub(super) struct Granted {
    pub newest: Locked,
    /// If it was asked for, the value that the view sees.
    pub seen: Option<Bytes>,
}

impl Transaction {
    /// Locks a key, whether or not it has a value. Returns `None` if it was skipped.
    pub async fn lock(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        key: &[u8],
        mode: LockMode,
        wait: WaitPolicy,
    ) -> Result<Option<Locked>> {
        let lock = RowLock::new(view, space, key, mode);
        let stored = match self.locks.take_prelocked(&lock) {
            Some(stored) => stored,
            _ if self.buffer.is_new(space) => Locked {
                value: None,
                change: Change::None,
            },
            _ => match self.lock_stored(view, &lock, wait, false).await? {
                Some(granted) => granted.newest,
                None => return Ok(None),
            },
        };
        if let Some(log) = self.buffer.logs.get_mut(&space) {
            let seen = log.length_before(view.step);
            if let Some(written) = log.find(key, log.len())? {
                return Ok(Some(Locked {
                    value: written.value.map(Bytes::copy_from_slice),
                    change: if written.position < seen {
                        Change::None
                    } else {
                        Change::ByThisStatement
                    },
                }));
            }
        }
        // The lock does not make tracking needless: a rollback to a savepoint may free it.
        if self.tracks(view) {
            self.reads.add_key(space, key);
        }
        Ok(Some(stored))
    }

    /// Returns `None` if the row was skipped or, with `if_visible`, if the view sees none.
    pub(super) async fn lock_stored(
        &mut self,
        view: &ReadView,
        lock: &RowLock,
        wait: WaitPolicy,
        if_visible: bool,
    ) -> Result<Option<Granted>> {
        let &RowLock {
            space,
            ref key,
            mode,
            at,
        } = lock;
        self.register_with(view);
        self.count_locks(space, 1);
        let is_large = self.is_large_writer(space);
        if self.locks.locking == Locking::Optimistic && wait == WaitPolicy::Block && !is_large {
            return Box::pin(self.lock_optimistically(lock, if_visible)).await;
        }
        if is_large && wait == WaitPolicy::Block && mode >= LockMode::NoKeyUpdate {
            Box::pin(self.escalate(space, key)).await?;
        }
        let covering = self.locks.escalation.covering(space, key);
        if covering.is_none() {
            self.buffer.charge_locks(ROW_LOCK_BYTES)?;
        }

        let (table, mut search) = (self.locks.tables.declared(space), Search::default());
        let (target, reply, key) = loop {
            let target = self.database.locate_key(space, key).await?;
            let request = Lock {
                owner: self.locks.owner_at(&target, self.step),
                table,
                space,
                key: Key::from_slice(key),
                mode,
                wait,
                at,
                if_visible,
            };
            match self.database.ask(&target, &request).await {
                Ok(reply) => break (target, reply, request.key),
                Err(rejection) => {
                    search
                        .wait(&self.database, target.shard(), rejection)
                        .await?
                }
            }
        };
        let basis = Basis::Held(self.locks.granted(target, reply.held));
        if table.is_some() {
            self.locks.record_declared(self.step, space, &key, basis);
        }
        let LockedRow::Locked { newest, superseded } = reply.row else {
            return Ok(None);
        };
        if covering != Some(basis) {
            self.locks
                .record(self.step, Subject::Row(space, mode, key), basis);
        }
        let newest = Locked::stored(newest, at);
        let seen = match newest.change {
            Change::None if if_visible => newest.value.clone(),
            _ => superseded,
        };
        Ok(Some(Granted { newest, seen }))
    }

    async fn lock_optimistically(
        &mut self,
        lock: &RowLock,
        if_visible: bool,
    ) -> Result<Option<Granted>> {
        let &RowLock {
            space,
            ref key,
            mode,
            at,
        } = lock;
        let value = self.database.get(space, key, at).await?;
        if if_visible && value.is_none() {
            return Ok(None);
        }
        self.buffer.charge_locks(ROW_LOCK_BYTES)?;
        self.locks.defer_declared(self.step, space, key);
        self.locks.record(
            self.step,
            Subject::Row(space, mode, key.clone()),
            Basis::Unheld(at),
        );
        Ok(Some(Granted {
            seen: value.clone(),
            newest: Locked {
                value,
                change: Change::None,
            },
        }))
    }

    /// Locks the keys of `entries`, and returns the sorted indexes of those that have a committed value.
    pub(crate) async fn claim(&mut self, space: Keyspace, entries: &Entries) -> Result<Vec<usize>> {
        self.register().await?;
        self.count_locks(space, entries.len());
        let as_range = self.is_large_writer(space);
        if !as_range {
            let key_bytes: usize = entries.keys().map(<[u8]>::len).sum();
            self.buffer
                .charge_locks(key_bytes + entries.len() * INSERT_LOCK_BYTES)?;
            if self.locks.locking == Locking::Optimistic {
                return Box::pin(self.claim_optimistically(space, entries)).await;
            }
        }

        let Transaction {
            database,
            locks,
            step,
            ..
        } = self;
        let (database, step) = (&*database, *step);
        let (mut pending, mut search) = (Vec::from_iter(0..entries.len()), Search::default());
        let mut stored = Vec::new();
        while !pending.is_empty() {
            pending.sort_by_key(|&index| entries.key(index));
            let shares = database
                .share_out(space, entries, std::mem::take(&mut pending))
                .await?;
            // The table lock rides on one request only, since DDL takes the shards one by one and could cross two.
            let mut table = locks.tables.declared(space);
            let calls = shares.into_iter().map(|share| {
                let request = Claim {
                    owner: locks.owner_at(&share.target, step),
                    table: table.take(),
                    space,
                    keys: share.keys(entries),
                    as_range,
                };
                async move {
                    let answer = database.ask(&share.target, &request).await;
                    ((share, request), answer)
                }
            });
            let mut setback = Setback::default();
            for ((share, Claim { table, keys, .. }), answer) in gather(calls).await {
                let (held, existing) = match answer {
                    Ok(reply) => reply,
                    Err(rejection) => {
                        setback.note(share.target.shard(), rejection);
                        pending.extend(share.indexes);
                        continue;
                    }
                };
                stored.extend(existing.into_iter().map(|index| share.indexes[index]));
                let basis = Basis::Held(locks.granted(share.target.clone(), held));
                if table.is_some() {
                    locks.record_declared(step, space, keys.key(0), basis);
                }
                let subject = match keys.bounds().filter(|_| as_range) {
                    Some((first, last)) => Subject::Range(
                        space,
                        KeyRange::inclusive(first, last),
                        share.target.bounds().clone().into(),
                    ),
                    None => Subject::Rows(space, LockMode::Update, keys),
                };
                locks.record(step, subject, basis);
            }
            setback.wait(database, &mut search).await?;
        }
        stored.sort_unstable();
        Ok(stored)
    }

    async fn claim_optimistically(
        &mut self,
        space: Keyspace,
        entries: &Entries,
    ) -> Result<Vec<usize>> {
        let mut keys = Entries::new();
        entries.keys().for_each(|key| keys.push(key, &[]));
        let at = self.locks.latest_snapshot;
        let values = self.database.get_many(space, &keys, at).await?;
        self.locks.defer_declared(self.step, space, keys.key(0));
        self.locks.record(
            self.step,
            Subject::Rows(space, LockMode::Update, keys),
            Basis::Unheld(at),
        );
        Ok((0..values.len())
            .filter(|&index| values[index].is_some())
            .collect())
    }
}
