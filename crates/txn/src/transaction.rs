//! Snapshots, point reads, locks, writes and savepoints.

use std::sync::Arc;

use albireo_cluster::Snapshot;
use albireo_schema::Table;
use albireo_shard::{
    Claim, Get, GetMany, Lock, LockMode, LockOwner, Shard, TableLock, TransactionId, WaitPolicy,
};
use albireo_storage::{Entries, KeyRange, Keyspace};
use albireo_types::{ColumnId, CommitTs, Error, Result, ShardId, SqlState};
use bytes::Bytes;
use smallvec::SmallVec;

use crate::buffer::WriteBuffer;
use crate::database::Database;
use crate::reads::ReadSet;

/// What a shard spends on a row lock, and on the lock of an inserted row.
const ROW_LOCK_BYTES: usize = 128;
const INSERT_LOCK_BYTES: usize = 32;

/// The shard knows which table locks a transaction holds. Remembering the latest ones only saves asking it.
const REMEMBERED_TABLE_LOCKS: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Isolation {
    #[default]
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

/// What a read sees: the commits up to a snapshot, and its transaction's writes up to the view's creation.
/// It holds back garbage collection while it lives.
#[derive(Clone)]
pub struct ReadView {
    snapshot: Arc<Snapshot>,
    pub(crate) step: u64,
    is_tracked: bool,
}

impl ReadView {
    #[inline]
    pub fn timestamp(&self) -> CommitTs {
        self.snapshot.timestamp()
    }

    /// The same view, for reads that SERIALIZABLE need not validate.
    pub fn untracked(&self) -> ReadView {
        ReadView {
            is_tracked: false,
            ..self.clone()
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Savepoint {
    step: u64,
    write_bytes: usize,
    lock_bytes: usize,
}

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

/// The shards at which a transaction may hold locks. Dropping this frees them.
pub(crate) struct Participants {
    pub database: Database,
    pub transaction: TransactionId,
    pub shards: SmallVec<[ShardId; 2]>,
}

impl Participants {
    pub fn enlist<'a>(&mut self, shard: &'a Shard) -> &'a Shard {
        if !self.shards.contains(&shard.id()) {
            self.shards.push(shard.id());
        }
        shard
    }

    fn iter(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().filter_map(|&id| self.database.shard(id))
    }
}

impl Drop for Participants {
    fn drop(&mut self) {
        for shard in self.iter() {
            shard.release(self.transaction);
        }
    }
}

/// An open transaction. Dropping it rolls it back. Dropping one of its futures leaves it usable, with at most some
/// of the locks that were asked for.
pub struct Transaction {
    pub(crate) database: Database,
    pub(crate) participants: Participants,
    pub(crate) buffer: WriteBuffer,
    pub(crate) reads: ReadSet,
    pub(crate) isolation: Isolation,
    /// The one snapshot of the levels above READ COMMITTED.
    pub(crate) snapshot: Option<Arc<Snapshot>>,
    has_started: bool,
    step: u64,
    table_locks: SmallVec<[(u64, TableLock, u64); 4]>,
}

impl Transaction {
    pub(crate) fn new(
        database: Database,
        transaction: TransactionId,
        isolation: Isolation,
    ) -> Transaction {
        Transaction {
            participants: Participants {
                database: database.clone(),
                transaction,
                shards: SmallVec::new(),
            },
            buffer: WriteBuffer::new(database.memory()),
            database,
            reads: ReadSet::default(),
            isolation,
            snapshot: None,
            has_started: false,
            step: 0,
            table_locks: SmallVec::new(),
        }
    }

    pub fn isolation(&self) -> Isolation {
        self.isolation
    }

    pub fn set_isolation(&mut self, isolation: Isolation) -> Result<()> {
        if self.has_started && isolation != self.isolation {
            let message = "SET TRANSACTION ISOLATION LEVEL must be called before any query";
            return Err(Error::new(SqlState::ACTIVE_SQL_TRANSACTION, message));
        }
        self.isolation = isolation;
        Ok(())
    }

    pub fn has_writes(&self) -> bool {
        !self.buffer.is_empty()
    }

    /// Whether a SERIALIZABLE transaction has looked at this key, present or not.
    pub fn has_read(&self, space: Keyspace, key: &[u8]) -> bool {
        self.reads.covers(space, key)
    }

    /// Dropping or replacing a keyspace changes none of its keys, so SERIALIZABLE would miss it. This names, for each
    /// keyspace read so far, the key in `catalog` whose change says so, and counts that key as read too.
    pub fn track_drops<K: AsRef<[u8]>>(
        &mut self,
        catalog: Keyspace,
        drop_key: impl Fn(Keyspace) -> K,
    ) {
        for space in self.reads.keyspaces() {
            self.reads.add_key(catalog, drop_key(space).as_ref());
        }
    }

    fn next_step(&mut self) -> u64 {
        self.step += 1;
        self.step
    }

    fn lock_owner(&self) -> LockOwner {
        LockOwner {
            transaction: self.participants.transaction,
            step: self.step,
        }
    }

    pub(crate) fn tracks(&self, view: &ReadView) -> bool {
        view.is_tracked && self.isolation == Isolation::Serializable
    }

    /// A view of the writes so far, at a new snapshot under READ COMMITTED and otherwise at the first one.
    pub async fn start_statement(&mut self) -> Result<ReadView> {
        let snapshot = match &self.snapshot {
            Some(snapshot) => snapshot.clone(),
            None => Arc::new(self.database.master().snapshot().await?),
        };
        if self.isolation != Isolation::ReadCommitted {
            self.snapshot.get_or_insert_with(|| snapshot.clone());
        }
        self.has_started = true;
        Ok(ReadView {
            snapshot,
            step: self.next_step(),
            is_tracked: true,
        })
    }

    /// A view of the writes so far, at the snapshot of `view`.
    pub fn start_step(&mut self, view: &ReadView) -> ReadView {
        ReadView {
            step: self.next_step(),
            ..view.clone()
        }
    }

    /// An untracked view of the writes so far, at a new snapshot whatever the isolation level.
    pub async fn latest_view(&mut self) -> Result<ReadView> {
        let snapshot = Arc::new(self.database.master().snapshot().await?);
        Ok(ReadView {
            snapshot,
            step: self.next_step(),
            is_tracked: false,
        })
    }

    /// Answers a read from the transaction's own writes if it can, and otherwise notes it for validation.
    fn read_own(&mut self, view: &ReadView, space: Keyspace, key: &[u8]) -> Option<Option<Bytes>> {
        if let Some(log) = self.buffer.logs.get_mut(&space) {
            if let Some(position) = log.find(key, log.length_before(view.step)) {
                return Some(log.value(position).map(Bytes::copy_from_slice));
            }
            if log.is_new {
                return Some(None);
            }
        }
        if self.tracks(view) {
            self.reads.add_key(space, key);
        }
        None
    }

    pub async fn get(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        key: &[u8],
    ) -> Result<Option<Bytes>> {
        if let Some(own) = self.read_own(view, space, key) {
            return Ok(own);
        }
        self.database
            .route(space)?
            .get(Get {
                space,
                key,
                at: view.timestamp(),
            })
            .await
    }

    pub async fn get_many(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        keys: &[impl AsRef<[u8]>],
    ) -> Result<Vec<Option<Bytes>>> {
        let mut request = GetMany {
            space,
            keys: Entries::new(),
            at: view.timestamp(),
        };
        let mut own = Vec::with_capacity(keys.len());
        for key in keys.iter().map(AsRef::as_ref) {
            let value = self.read_own(view, space, key);
            if value.is_none() {
                request.keys.push(key, &[]);
            }
            own.push(value);
        }
        let mut stored = self
            .database
            .route(space)?
            .get_many(&request)
            .await?
            .into_iter();
        Ok(own
            .into_iter()
            .map(|own| own.or_else(|| stored.next()).flatten())
            .collect())
    }

    /// Reads the column copy of a table, which holds exactly the rows that a scan of `space` would return.
    pub async fn column_scan(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        table: &Table,
        columns: &[ColumnId],
    ) -> Result<albireo_columnar::Scan> {
        if self.tracks(view) {
            self.reads.add_range(space, KeyRange::ALL);
        }
        let mut copy_memory = self.database.memory().reservation();
        let mut own_writes = Entries::new();
        if let Some(log) = self.buffer.logs.get_mut(&space) {
            copy_memory.grow(log.bytes())?;
            own_writes = log.copy_sorted(log.length_before(view.step));
        }
        self.database
            .route(space)?
            .column_scan(space, (table, columns), view.timestamp(), own_writes)
            .await
    }

    /// Locks a key, whether or not it has a value. Returns `None` if it was skipped.
    pub async fn lock(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        key: &[u8],
        mode: LockMode,
        wait: WaitPolicy,
    ) -> Result<Option<Locked>> {
        let mut newest = None;
        if !self.buffer.is_new(space) {
            self.buffer.charge_locks(ROW_LOCK_BYTES)?;
            let request = Lock {
                owner: self.lock_owner(),
                space,
                key,
                mode,
                wait,
                at: view.timestamp(),
            };
            let shard = self.participants.enlist(self.database.route(space)?);
            let Some(stored) = shard.lock(request).await? else {
                return Ok(None);
            };
            newest = stored;
        }
        if let Some(log) = self.buffer.logs.get_mut(&space)
            && let Some(position) = log.find(key, log.len())
        {
            let is_seen = position < log.length_before(view.step);
            let change = if is_seen {
                Change::None
            } else {
                Change::ByThisStatement
            };
            return Ok(Some(Locked {
                value: log.value(position).map(Bytes::copy_from_slice),
                change,
            }));
        }
        // The lock does not make tracking needless: a rollback to a savepoint may free it.
        if self.tracks(view) {
            self.reads.add_key(space, key);
        }
        let is_seen = newest
            .as_ref()
            .is_none_or(|newest| newest.committed <= view.timestamp());
        let change = if is_seen {
            Change::None
        } else {
            Change::ByOthers
        };
        Ok(Some(Locked {
            value: newest.and_then(|newest| newest.value),
            change,
        }))
    }

    pub async fn lock_table(&mut self, table: u64, lock: TableLock) -> Result<()> {
        if self
            .table_locks
            .iter()
            .any(|&(held, mode, _)| held == table && mode >= lock)
        {
            return Ok(());
        }
        let owner = self.lock_owner();
        self.participants
            .enlist(self.database.first_shard()?)
            .lock_table(owner, table, lock)
            .await?;
        if self.table_locks.len() == REMEMBERED_TABLE_LOCKS {
            self.table_locks.remove(0);
        }
        self.table_locks.push((table, lock, owner.step));
        Ok(())
    }

    /// Buffers a write. The caller holds the key's lock, or knows that no other transaction can write the key.
    pub fn put(&mut self, space: Keyspace, key: &[u8], value: &[u8]) -> Result<()> {
        self.buffer.write(self.step, space, key, Some(value))
    }

    /// Buffers a deletion, on the same terms as [`Transaction::put`].
    pub fn delete(&mut self, space: Keyspace, key: &[u8]) -> Result<()> {
        self.buffer.write(self.step, space, key, None)
    }

    /// Buffers new rows. If `unique`, it first locks their keys, and if one already has a value or comes twice, it
    /// buffers nothing and returns the index of the first such entry. Otherwise the keys must be new and private.
    pub async fn insert_many(
        &mut self,
        space: Keyspace,
        entries: &Entries,
        unique: bool,
    ) -> Result<Option<usize>> {
        entries
            .iter()
            .try_for_each(|(key, value)| Entries::check_size(key, value))?;
        let stored = match unique && !self.buffer.is_new(space) {
            true => self.claim(space, entries).await?,
            false => Vec::new(),
        };
        let charged = self.buffer.write_bytes;
        let log = self
            .buffer
            .make_room(space, entries.len(), entries.bytes())?;
        let length = log.len();
        for (index, (key, value)) in entries.iter().enumerate() {
            let is_duplicate = unique
                && match log.find(key, log.len()) {
                    Some(position) => log.value(position).is_some(),
                    None => stored.binary_search(&index).is_ok(),
                };
            if is_duplicate {
                log.truncate(length);
                self.buffer.write_bytes = charged;
                return Ok(Some(index));
            }
            log.push(self.step, key, Some(value));
        }
        Ok(None)
    }

    /// Locks the keys of `entries`, and returns the sorted indexes of those that have a committed value.
    async fn claim(&mut self, space: Keyspace, entries: &Entries) -> Result<Vec<usize>> {
        self.buffer
            .charge_locks(entries.len() * INSERT_LOCK_BYTES)?;
        let mut order: Vec<usize> = (0..entries.len()).collect();
        order.sort_by_key(|&index| entries.key(index));
        let mut keys = Entries::with_capacity(entries.len(), entries.keys().map(<[u8]>::len).sum());
        for &index in &order {
            keys.push(entries.key(index), &[]);
        }
        let request = Claim {
            owner: self.lock_owner(),
            space,
            keys,
        };
        let mut stored = self
            .participants
            .enlist(self.database.route(space)?)
            .claim(&request)
            .await?;
        for index in &mut stored {
            *index = order[*index];
        }
        stored.sort_unstable();
        Ok(stored)
    }

    /// Declares that this transaction made `space`. Nobody else can see it, so it has no rows and needs no locks.
    pub fn adopt_new_keyspace(&mut self, space: Keyspace) {
        self.buffer.logs.entry(space).or_default().is_new = true;
    }

    /// Costs nothing to take or to keep. It stays valid until a rollback to an earlier one.
    pub fn savepoint(&mut self) -> Savepoint {
        Savepoint {
            step: self.next_step(),
            write_bytes: self.buffer.write_bytes,
            lock_bytes: self.buffer.lock_bytes,
        }
    }

    /// Undoes the writes made since `savepoint`, and frees the locks taken since.
    pub fn rollback_to(&mut self, savepoint: Savepoint) {
        let Savepoint {
            step,
            write_bytes,
            lock_bytes,
        } = savepoint;
        self.buffer.undo_from(step, write_bytes, lock_bytes);
        self.table_locks.retain(|&mut (_, _, taken)| taken < step);
        for shard in self.participants.iter() {
            shard.release_from(LockOwner {
                transaction: self.participants.transaction,
                step,
            });
        }
    }

    /// Undoes the writes made since `savepoint`, but keeps the locks.
    pub fn undo_writes(&mut self, savepoint: Savepoint) {
        self.buffer
            .undo_from(savepoint.step, savepoint.write_bytes, usize::MAX);
    }
}
