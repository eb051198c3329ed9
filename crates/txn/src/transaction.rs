//! Snapshots, point reads, writes and savepoints.

use std::sync::Arc;

use albireo_cluster::Snapshot;
use albireo_shard::{Get, GetMany};
use albireo_storage::{Entries, KeyRange, Keyspace};
use albireo_types::{CommitTs, Error, Result, SqlState};
use bytes::Bytes;

use crate::buffer::WriteBuffer;
use crate::database::Database;
use crate::locks::Locks;
use crate::reads::ReadSet;
use crate::routing::{Search, Setback, gather};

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
    pub(crate) snapshot: Arc<Snapshot>,
    pub(crate) step: u64,
    is_tracked: bool,
}

impl ReadView {
    #[inline]
    pub fn timestamp(&self) -> CommitTs {
        self.snapshot.timestamp()
    }

    /// Two views with the same stamp see the same catalog.
    #[inline]
    pub fn catalog_stamp(&self) -> CommitTs {
        self.snapshot.catalog_stamp()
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

/// An open transaction. Dropping it rolls it back. Dropping one of its futures leaves it usable, with at most some
/// of the locks that were asked for.
pub struct Transaction {
    pub(crate) database: Database,
    pub(crate) locks: Locks,
    pub(crate) buffer: WriteBuffer,
    pub(crate) reads: ReadSet,
    pub(crate) isolation: Isolation,
    /// The one snapshot of the levels above READ COMMITTED.
    pub(crate) snapshot: Option<Arc<Snapshot>>,
    pub(crate) changes_catalog: bool,
    pub(crate) step: u64,
    has_started: bool,
}

impl Transaction {
    pub(crate) fn new(database: Database, isolation: Isolation) -> Transaction {
        Transaction {
            locks: Locks::default(),
            buffer: WriteBuffer::new(database.memory(), database.spill_settings()),
            database,
            reads: ReadSet::default(),
            isolation,
            snapshot: None,
            changes_catalog: false,
            step: 0,
            has_started: false,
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

    /// Makes the commit change the catalog stamp of all later snapshots.
    pub fn changes_catalog(&mut self) {
        self.changes_catalog = true;
    }

    pub fn has_writes(&self) -> bool {
        !self.buffer.is_empty()
    }

    pub fn has_writes_to(&self, space: Keyspace) -> bool {
        self.buffer
            .logs
            .get(&space)
            .is_some_and(|log| log.len() > 0)
    }

    /// Whether a SERIALIZABLE transaction has looked at this key, present or not.
    pub fn has_read(&self, space: Keyspace, key: &[u8]) -> bool {
        self.reads.covers(space, key)
    }

    /// Counts rows that were read without the transaction, at the view's snapshot, as read by it.
    pub fn note_read(&mut self, view: &ReadView, space: Keyspace, ranges: &[KeyRange]) {
        if self.tracks(view) {
            for range in ranges {
                self.reads.add_range(space, range.clone());
            }
        }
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

    pub(crate) fn tracks(&self, view: &ReadView) -> bool {
        view.is_tracked && self.isolation == Isolation::Serializable
    }

    pub(crate) async fn new_snapshot(&mut self) -> Result<Arc<Snapshot>> {
        let snapshot = self.database.master().snapshot().await?;
        self.locks.latest_snapshot = snapshot.timestamp();
        Ok(Arc::new(snapshot))
    }

    /// A view of the writes so far, at a new snapshot under READ COMMITTED and otherwise at the first one.
    pub async fn start_statement(&mut self) -> Result<ReadView> {
        let snapshot = match &self.snapshot {
            Some(snapshot) => snapshot.clone(),
            None => self.new_snapshot().await?,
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
        Ok(ReadView {
            snapshot: self.new_snapshot().await?,
            step: self.next_step(),
            is_tracked: false,
        })
    }

    /// Answers a read from the transaction's own writes if it can, and otherwise notes it for validation.
    pub fn read_own(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        key: &[u8],
    ) -> Result<Option<Option<Bytes>>> {
        if let Some(log) = self.buffer.logs.get_mut(&space) {
            if let Some(written) = log.find(key, log.length_before(view.step))? {
                return Ok(Some(written.value.map(Bytes::copy_from_slice)));
            }
            if log.is_new {
                return Ok(Some(None));
            }
        }
        if self.tracks(view) {
            self.reads.add_key(space, key);
        }
        Ok(None)
    }

    pub async fn get(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        key: &[u8],
    ) -> Result<Option<Bytes>> {
        match self.read_own(view, space, key)? {
            Some(own) => Ok(own),
            None => self.database.get(space, key, view.timestamp()).await,
        }
    }

    pub async fn get_many(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        keys: &[impl AsRef<[u8]>],
    ) -> Result<Vec<Option<Bytes>>> {
        let mut missing = Entries::new();
        let mut own = Vec::with_capacity(keys.len());
        for key in keys.iter().map(AsRef::as_ref) {
            let value = self.read_own(view, space, key)?;
            if value.is_none() {
                missing.push(key, &[]);
            }
            own.push(value);
        }
        let stored = self.database.get_many(space, &missing, view.timestamp());
        let mut stored = stored.await?.into_iter();
        Ok(own
            .into_iter()
            .map(|own| own.or_else(|| stored.next()).flatten())
            .collect())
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
        if entries.is_empty() {
            return Ok(None);
        }
        let mut stored = Vec::new();
        match unique {
            _ if self.buffer.is_new(space) => {}
            true => stored = self.claim(space, entries).await?,
            false => self.take_declared_lock(space, entries.key(0)).await?,
        }
        let charged = self.buffer.write_bytes;
        let log = self
            .buffer
            .make_room(space, entries.len(), entries.bytes())?;
        let length = log.len();
        for (index, (key, value)) in entries.iter().enumerate() {
            let is_duplicate = match unique {
                true => log.find(key, log.len()).map(|written| match written {
                    Some(written) => written.value.is_some(),
                    None => stored.binary_search(&index).is_ok(),
                }),
                false => Ok(false),
            };
            if !matches!(is_duplicate, Ok(false)) {
                log.truncate(length);
                self.buffer.write_bytes = charged;
                return is_duplicate.map(|_| Some(index));
            }
            log.push(self.step, key, Some(value));
        }
        Ok(None)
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
        self.buffer
            .undo_from(savepoint.step, savepoint.write_bytes, savepoint.lock_bytes);
        let until = self.next_step();
        self.locks
            .release_from(&self.database, savepoint.step, until);
    }

    /// Undoes everything, and [waits](Transaction::await_releases) for the locks to be freed, which dropping does not.
    pub async fn roll_back(&mut self) {
        self.rollback_to(Savepoint {
            step: 0,
            write_bytes: 0,
            lock_bytes: 0,
        });
        self.await_releases().await;
    }

    /// Undoes the writes made since `savepoint`, but keeps the locks.
    pub fn undo_writes(&mut self, savepoint: Savepoint) {
        self.buffer
            .undo_from(savepoint.step, savepoint.write_bytes, usize::MAX);
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.locks.release(&self.database);
    }
}

impl Database {
    #[inline]
    pub(crate) async fn get(
        &self,
        space: Keyspace,
        key: &[u8],
        at: CommitTs,
    ) -> Result<Option<Bytes>> {
        let request = Get {
            space,
            key: albireo_shard::Key::from_slice(key),
            at,
        };
        self.call(space.dataspace, &space.routing_key(key), &request)
            .await
    }

    /// The value of each key of `batch`.
    pub(crate) async fn get_many(
        &self,
        space: Keyspace,
        batch: &Entries,
        at: CommitTs,
    ) -> Result<Vec<Option<Bytes>>> {
        let mut values = vec![None; batch.len()];
        let (mut pending, mut search) = (Vec::from_iter(0..batch.len()), Search::default());
        while !pending.is_empty() {
            let shares = self
                .share_out(space, batch, std::mem::take(&mut pending))
                .await?;
            let calls = shares.into_iter().map(|share| async move {
                let keys = share.keys(batch);
                let answer = self.ask(&share.target, &GetMany { space, keys, at }).await;
                (share, answer)
            });
            let mut setback = Setback::default();
            for (share, answer) in gather(calls).await {
                match answer {
                    Ok(found) => share
                        .indexes
                        .into_iter()
                        .zip(found)
                        .for_each(|(index, value)| values[index] = value),
                    Err(rejection) => {
                        setback.note(share.target.shard(), rejection);
                        pending.extend(share.indexes);
                    }
                }
            }
            setback.wait(self, &mut search).await?;
        }
        Ok(values)
    }
}
