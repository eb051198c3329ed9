//! Serves the requests of transactions on a shard's leader.

use std::borrow::Cow;
use std::ops::ControlFlow;
use std::sync::Arc;

use albireo_columnar::ColumnStore;
use albireo_raft::{Group, GroupId, Proposal, RaftHost};
use albireo_schema::Table;
use albireo_storage::{CommittedChange, Entries, KeyRange, Keyspace, LoadId, Newest, Store};
use albireo_types::{ColumnId, CommitTs, Error, NodeId, Result, ShardId, SqlState};
use bytes::Bytes;
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::command::Command;
use crate::commit::{
    Committer, Concurrency, Submission, Timestamps, propose_discard, shard_stopped,
};
use crate::in_flight::InFlight;
use crate::locks::LockTable;
use crate::machine::{ChangeCounts, Machine, Register};
use crate::request::{
    Claim, Commit, Get, GetMany, Lock, LockMode, LockOwner, Scan, ScanReply, TableLock,
    TransactionId, WaitPolicy,
};
use crate::spans::Spans;
use crate::validation::{Watch, Watches, check_unchanged, is_single_key};

/// A scan's reply ends with the row that takes it past this size.
const SCAN_REPLY_BYTES: usize = 1 << 20;

/// Validation of more keys than this, or of any range, runs on a blocking thread.
const INLINE_VALIDATION_KEYS: usize = 256;

/// What a shard shares with the others on its disk store.
#[derive(Clone)]
pub struct ShardParts {
    pub node: NodeId,
    pub host: RaftHost,
    pub store: Store,
    pub columns: ColumnStore,
    pub timestamps: Arc<dyn Timestamps>,
}

/// This node's replica of a shard. A request that need not wait is ready when it is first polled.
pub struct Shard {
    id: ShardId,
    store: Store,
    columns: ColumnStore,
    group: Group,
    machine: Arc<Machine>,
    concurrency: Arc<Concurrency>,
    submissions: mpsc::UnboundedSender<Submission>,
    /// The next value of each counter that was used since the shard opened.
    counters: Mutex<HashMap<u64, u64>>,
}

impl Shard {
    /// Returns once the log is replayed and the shard can serve.
    pub async fn open(id: ShardId, parts: ShardParts) -> Result<Shard> {
        let ShardParts {
            node,
            host,
            store,
            columns,
            timestamps,
        } = parts;
        let machine = Arc::new(Machine::new(id, store.clone(), columns.clone()));
        let group = host
            .open_group(GroupId(id.0), node, machine.clone())
            .await?;
        // Their transactions lost their locks with the previous leader.
        for load in store.staged_loads(id)? {
            group.propose(Command::DiscardLoad(load).encode()?).await?;
        }

        let concurrency = Arc::new(Concurrency {
            locks: LockTable::default(),
            in_flight: InFlight::new(),
            watches: Watches::default(),
        });
        let (submissions, queue) = mpsc::unbounded_channel();
        let committer = Committer {
            concurrency: concurrency.clone(),
            group: group.clone(),
            timestamps,
        };
        host.runtime().spawn(committer.run(queue));
        Ok(Shard {
            id,
            store,
            columns,
            group,
            machine,
            concurrency,
            submissions,
            counters: Mutex::default(),
        })
    }

    pub fn id(&self) -> ShardId {
        self.id
    }

    pub fn leader(&self) -> Option<NodeId> {
        self.group.leader()
    }

    pub fn replicas(&self) -> Vec<NodeId> {
        self.group.replicas()
    }

    pub fn change_counts(&self, space: Keyspace) -> ChangeCounts {
        self.machine
            .activity(space)
            .map(|activity| activity.counts)
            .unwrap_or_default()
    }

    /// How many transactions wait for a lock.
    pub fn lock_waiters(&self) -> usize {
        self.concurrency.locks.waiters()
    }

    async fn await_key(&self, space: Keyspace, key: &[u8], at: CommitTs) -> Result<()> {
        self.concurrency
            .in_flight
            .wait(at, |commit| commit.may_write_key(space, key))
            .await
    }

    async fn await_range(&self, space: Keyspace, range: &KeyRange, at: CommitTs) -> Result<()> {
        self.concurrency
            .in_flight
            .wait(at, |commit| commit.may_write_range(space, range))
            .await
    }

    pub async fn get(&self, Get { space, key, at }: Get<'_>) -> Result<Option<Bytes>> {
        self.await_key(space, key, at).await?;
        let value = self.store.get(space, key, at)?;
        self.store.check_readable(at)?;
        Ok(value)
    }

    pub async fn get_many(&self, request: &GetMany) -> Result<Vec<Option<Bytes>>> {
        let &GetMany {
            space,
            ref keys,
            at,
        } = request;
        let matters = |commit: &Commit| keys.keys().any(|key| commit.may_write_key(space, key));
        self.concurrency.in_flight.wait(at, matters).await?;
        let values = keys
            .keys()
            .map(|key| self.store.get(space, key, at))
            .collect();
        self.store.check_readable(at)?;
        values
    }

    pub async fn scan(&self, request: &Scan) -> Result<ScanReply> {
        let &Scan {
            space,
            ref range,
            reverse,
            at,
            max_rows,
        } = request;
        self.await_range(space, range, at).await?;
        let mut reply = ScanReply {
            entries: Entries::new(),
            is_complete: true,
        };
        self.store.scan(space, range, reverse, at, |key, version| {
            reply.entries.push(key, version.value);
            reply.is_complete =
                reply.entries.len() < max_rows && reply.entries.bytes() < SCAN_REPLY_BYTES;
            Ok(if reply.is_complete {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            })
        })?;
        self.store.check_readable(at)?;
        Ok(reply)
    }

    /// Opens a scan of the column copy at a timestamp, with a transaction's sorted `own_writes` laid over it.
    pub async fn column_scan(
        &self,
        space: Keyspace,
        (table, column_ids): (&Table, &[ColumnId]),
        at: CommitTs,
        own_writes: Entries,
    ) -> Result<albireo_columnar::Scan> {
        self.await_range(space, &KeyRange::ALL, at).await?;
        let (columns, table, column_ids) =
            (self.columns.clone(), table.clone(), column_ids.to_vec());
        let scan =
            run_blocking(move || columns.scan(space, &table, &column_ids, at, &own_writes)).await?;
        self.store.check_readable(at)?;
        Ok(scan)
    }

    /// The changes to `spaces` that committed after `after` and up to `until`, in timestamp order.
    pub async fn replay(
        &self,
        spaces: Vec<Keyspace>,
        after: CommitTs,
        until: CommitTs,
    ) -> Result<Vec<CommittedChange>> {
        self.concurrency.in_flight.wait(until, |_| true).await?;
        let store = self.store.clone();
        run_blocking(move || store.changes(&spaces, after, until)).await
    }

    /// Returns `None` if the row was skipped, and otherwise the last commit that wrote it, if any did.
    pub async fn lock(&self, request: Lock<'_>) -> Result<Option<Option<Newest>>> {
        let Lock {
            owner,
            space,
            key,
            mode,
            wait,
            at,
        } = request;
        let locks = &self.concurrency.locks;
        match wait {
            WaitPolicy::Block => locks.lock_row(owner, space, key, mode).await?,
            _ if locks.try_lock_row(owner, space, key, mode) => {}
            WaitPolicy::Skip => return Ok(None),
            WaitPolicy::Error => {
                return Err(Error::new(
                    SqlState::LOCK_NOT_AVAILABLE,
                    "could not obtain lock on row",
                ));
            }
        }
        // Writers keep their locks until they are applied, so only this mode can be held beside one.
        self.concurrency
            .in_flight
            .wait(at, |commit| {
                mode == LockMode::KeyShare && commit.may_write_key(space, key)
            })
            .await?;
        self.store.newest(space, key).map(Some)
    }

    /// Returns the indexes of the keys that have a value.
    pub async fn claim(&self, request: &Claim) -> Result<Vec<usize>> {
        self.concurrency
            .locks
            .lock_rows(request.owner, request.space, &request.keys)
            .await?;
        self.store.existing(request.space, &request.keys)
    }

    pub async fn lock_table(&self, owner: LockOwner, table: u64, lock: TableLock) -> Result<()> {
        self.concurrency.locks.lock_table(owner, table, lock).await
    }

    /// Frees the locks that were taken at the owner's step or later.
    pub fn release_from(&self, owner: LockOwner) {
        self.concurrency.locks.release_from(owner);
    }

    /// Ends a transaction that sends no commit.
    pub fn release(&self, transaction: TransactionId) {
        self.concurrency.locks.release_all([transaction]);
    }

    /// Replicates one chunk of a large transaction's sorted writes, which stay invisible until a commit names `load`.
    /// Chunks must be staged in key order.
    pub fn stage_chunk(
        &self,
        load: LoadId,
        sequence: u32,
        space: Keyspace,
        writes: &Entries,
    ) -> Result<Proposal> {
        let command = Command::StageChunk {
            load,
            sequence,
            space,
            writes: Cow::Borrowed(writes),
        };
        Ok(self.group.propose(command.encode()?))
    }

    pub fn discard_load(&self, load: LoadId) {
        propose_discard(&self.group, load);
    }

    /// Returns once the writes are durable and visible. If the future is dropped after its first poll, the
    /// transaction still ends, one way or the other.
    pub async fn commit(&self, mut commit: Commit) -> Result<()> {
        let mut unsent = Unsent {
            shard: self,
            transaction: Some(commit.transaction),
            load: commit.load.as_ref().map(|load| load.id),
        };
        if commit.load.is_some() {
            // Apply has to flush, and holds up the whole shard meanwhile, so leave it little to do.
            let store = self.store.clone();
            run_blocking(move || store.flush()).await?;
        }
        let watch = match commit.reads.take() {
            Some((snapshot, spans)) => Some(self.validate(snapshot, spans).await?),
            None => None,
        };
        let (reply, outcome) = oneshot::channel();
        self.submissions
            .send(Submission {
                commit,
                watch,
                reply,
            })
            .map_err(|_| shard_stopped())?;
        unsent.transaction = None;
        outcome.await.unwrap_or_else(|_| {
            Err(Error::new(
                SqlState::STATEMENT_COMPLETION_UNKNOWN,
                "the outcome of the commit is unknown",
            ))
        })
    }

    async fn validate(&self, snapshot: CommitTs, spans: Spans) -> Result<Arc<Watch>> {
        let watch = self.concurrency.watches.register(spans);
        self.concurrency
            .in_flight
            .wait(CommitTs::MAX, |commit| commit.may_write_spans(&watch.spans))
            .await?;

        let is_written = |space| {
            self.machine
                .activity(space)
                .is_some_and(|activity| activity.last_commit > snapshot)
        };
        let suspects: Vec<_> = watch
            .spans
            .iter()
            .filter(|(space, _)| is_written(*space))
            .cloned()
            .collect();
        let is_quick = suspects.len() <= INLINE_VALIDATION_KEYS
            && suspects.iter().all(|(_, range)| is_single_key(range));
        let store = self.store.clone();
        let check = move || {
            suspects
                .iter()
                .try_for_each(|(space, range)| check_unchanged(&store, *space, range, snapshot))
        };
        if is_quick {
            check()
        } else {
            run_blocking(check).await
        }?;
        Ok(watch)
    }

    /// Durably takes `count` values of a counter that starts at 0, and returns the first.
    pub async fn reserve(&self, counter: u64, count: u64) -> Result<u64> {
        let (first, until) = {
            let mut counters = self.counters.lock();
            let first = match counters.get(&counter) {
                Some(&next) => next,
                None => self.machine.register(Register::Counter(counter))?,
            };
            let exhausted = || {
                Error::new(
                    SqlState::SEQUENCE_GENERATOR_LIMIT_EXCEEDED,
                    "counter has no values left",
                )
            };
            let until = first.checked_add(count).ok_or_else(exhausted)?;
            counters.insert(counter, until);
            (first, until)
        };
        self.group
            .propose(Command::Reserve { counter, until }.encode()?)
            .await?;
        Ok(first)
    }

    /// Frees the rows, family and column copy of a keyspace that nobody can read or write any more.
    pub async fn drop_keyspace(&self, space: Keyspace) -> Result<()> {
        self.group
            .propose(Command::DropKeyspace(space).encode()?)
            .await
            .map(drop)
    }

    pub async fn collect_garbage(&self, space: Keyspace) -> Result<()> {
        let store = self.store.clone();
        run_blocking(move || store.collect_garbage(space)).await
    }
}

/// Rolls back a commit that fails or is dropped before the committer has it.
struct Unsent<'a> {
    shard: &'a Shard,
    transaction: Option<TransactionId>,
    load: Option<LoadId>,
}

impl Drop for Unsent<'_> {
    fn drop(&mut self) {
        if let Some(transaction) = self.transaction {
            if let Some(load) = self.load {
                self.shard.discard_load(load);
            }
            self.shard.release(transaction);
        }
    }
}

/// Runs `work` on a thread where it may block.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::internal(error.to_string()))?
}
