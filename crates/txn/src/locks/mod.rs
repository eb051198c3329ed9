//! The locks of one transaction, as its coordinator remembers them.
//!
//! A shard's leader keeps locks in memory, and loses them when it changes, splits or stops hearing from this node. So
//! the transaction keeps a journal of its own, in which each lock has a *basis*:
//!
//! ```text
//! Held(stake)     granted under that stake's hold, which the commit presents
//! Unheld(since)   never asked for, in optimistic mode
//! ```
//!
//! Before a commit, `relock` takes every lock that is unheld or whose stake is lost. The shard grants it only if nobody
//! whom it would have stopped has committed since, and then it is as good as if it had been held throughout.

mod ahead;
mod escalation;
mod relock;
mod rows;
mod tables;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use albireo_cluster::Snapshot;
use albireo_shard::{
    Held, Hold, Key, LockMode, LockOwner, Lockable, Release, ReleaseFrom, Rollback, TableLock,
    TransactionId,
};
use albireo_storage::{Bounds, Entries, KeyRange, Keyspace};
use albireo_types::{CommitTs, NodeId, Result, ShardId};
use futures::future::join_all;
use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::database::Database;
use crate::recovery::OpenGuard;
use crate::routing::Target;
use crate::transaction::{ReadView, Transaction};
use ahead::Prelocked;
use escalation::Escalation;
pub use rows::{Change, Locked};
use tables::TableLocks;

/// With more shards than this, they are found by a hash table.
const UNHASHED_SHARDS: usize = 8;

const RELEASE_WAIT: Duration = Duration::from_millis(250);

/// When row locks are taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Locking {
    /// At once, waiting for their holders.
    #[default]
    Pessimistic,
    /// At commit, which fails with 40001 if one of the rows has changed. NOWAIT and SKIP LOCKED still lock at once.
    Optimistic,
}

enum Subject {
    Row(Keyspace, LockMode, Key),
    Rows(Keyspace, LockMode, Entries),
    /// With the routing keys that it is locked for, which matter in a local index.
    Range(Keyspace, KeyRange, Box<Bounds>),
    /// A writer's shared table lock, on whichever shard has this key.
    TableAt(Keyspace, Key),
    /// A table or object lock, on every shard within the bounds.
    Table(Lockable, TableLock, Box<Bounds>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Basis {
    /// An index into the stakes.
    Held(usize),
    Unheld(CommitTs),
}

struct Record {
    step: u64,
    subject: Subject,
    basis: Basis,
}

/// A hold that some leader gave.
pub(crate) struct Stake {
    pub target: Target,
    pub hold: Hold,
    /// Whoever takes one of its locks after it is lost commits above this.
    since: CommitTs,
    is_lost: bool,
    /// How many records rest on it. If none do and it has no relocked ones, the commit does not need it.
    records: usize,
    has_relocked: bool,
}

impl Stake {
    fn is_needed(&self) -> bool {
        !self.is_lost && (self.records > 0 || self.has_relocked)
    }
}

/// A shard that was asked for a lock, and so may have granted it.
struct Contact {
    shard: ShardId,
    /// The last is the one that was asked last.
    nodes: SmallVec<[NodeId; 1]>,
    /// What it may not have heard of yet.
    rollback: Rollback,
    /// Its latest stake.
    stake: Option<usize>,
}

/// What a transaction gets when it first locks or commits.
struct Registration {
    id: TransactionId,
    /// Keeps the horizon below every `since`, and makes shards remember the outcome.
    floor: Arc<Snapshot>,
    _open: OpenGuard,
}

#[derive(Default)]
pub(crate) struct Locks {
    /// The timestamp of the transaction's latest snapshot.
    pub latest_snapshot: CommitTs,
    locking: Locking,
    registration: Option<Registration>,
    /// In the order of their steps.
    journal: Vec<Record>,
    stakes: SmallVec<[Stake; 1]>,
    contacts: SmallVec<[Contact; 1]>,
    contact_indexes: HashMap<ShardId, usize>,
    /// Some record may be unheld, or rest on a lost stake, and has not been relocked since.
    needs_relock: bool,
    tables: TableLocks,
    escalation: Escalation,
    /// In the order in which they will be asked for.
    prelocked: VecDeque<Prelocked>,
}

impl Transaction {
    /// Applies to the row locks that follow. Those of DDL are always taken at once.
    pub fn set_lock_mode(&mut self, locking: Locking) {
        self.locks.locking = locking;
    }

    /// Waits, briefly at most, until other nodes have freed the locks that rollbacks gave up. A client that is then
    /// told of the rollback cannot find them taken.
    pub async fn await_releases(&self) {
        let (database, mut calls) = (&self.database, Vec::new());
        for contact in &self.locks.contacts {
            let Some(&node) = contact
                .nodes
                .last()
                .filter(|&&node| node != database.node_id())
            else {
                continue;
            };
            if contact.rollback != Rollback::default() {
                let request = ReleaseFrom {
                    transaction: self.locks.transaction(),
                    rollback: contact.rollback,
                };
                let client = database.client(node, contact.shard);
                calls.push(async move { client?.call(&request).await.ok() });
            }
        }
        if !calls.is_empty() {
            let _ = tokio::time::timeout(RELEASE_WAIT, join_all(calls)).await;
        }
    }

    /// Names the transaction after one of its snapshots, whose timestamp nobody else ever gets.
    #[inline]
    pub(crate) fn register_with(&mut self, view: &ReadView) {
        if self.locks.registration.is_none() {
            self.locks.register(&self.database, view.snapshot.clone());
        }
    }

    pub(crate) async fn register(&mut self) -> Result<()> {
        if self.locks.registration.is_none() {
            let floor = match &self.snapshot {
                Some(snapshot) => snapshot.clone(),
                None => self.new_snapshot().await?,
            };
            self.locks.register(&self.database, floor);
        }
        Ok(())
    }
}

impl Locks {
    fn register(&mut self, database: &Database, floor: Arc<Snapshot>) {
        assert!(
            self.latest_snapshot > CommitTs::MIN,
            "the view is another transaction's"
        );
        let id = TransactionId {
            number: self.latest_snapshot.0,
            node: database.node_id(),
        };
        self.registration = Some(Registration {
            id,
            floor,
            _open: database.open_transactions().enter(id),
        });
    }

    fn registration(&self) -> &Registration {
        let registration = self.registration.as_ref();
        registration.expect("a transaction registers before it locks or commits")
    }

    pub fn transaction(&self) -> TransactionId {
        self.registration().id
    }

    pub fn floor(&self) -> CommitTs {
        self.registration().floor.timestamp()
    }

    fn find_contact(&self, shard: ShardId) -> Option<usize> {
        match self.contacts.len() <= UNHASHED_SHARDS {
            true => self
                .contacts
                .iter()
                .position(|contact| contact.shard == shard),
            false => self.contact_indexes.get(&shard).copied(),
        }
    }

    fn contact(&mut self, shard: ShardId) -> &mut Contact {
        let index = self.find_contact(shard).unwrap_or_else(|| {
            self.contacts.push(Contact {
                shard,
                nodes: SmallVec::new(),
                rollback: Rollback::default(),
                stake: None,
            });
            if self.contacts.len() > UNHASHED_SHARDS {
                let unhashed = self
                    .contacts
                    .iter()
                    .enumerate()
                    .skip(self.contact_indexes.len());
                self.contact_indexes
                    .extend(unhashed.map(|(index, contact)| (contact.shard, index)));
            }
            self.contacts.len() - 1
        });
        &mut self.contacts[index]
    }

    /// To be called before each request for a lock, so that the lock is freed even if no answer comes.
    fn owner_at(&mut self, target: &Target, step: u64) -> LockOwner {
        let transaction = self.transaction();
        let contact = self.contact(target.shard());
        if contact.nodes.last() != Some(&target.node()) {
            contact.nodes.retain(|node| *node != target.node());
            contact.nodes.push(target.node());
        }
        LockOwner {
            transaction,
            step,
            rollback: contact.rollback,
        }
    }

    /// Notes the hold that came with an answer, and returns its stake.
    fn granted(&mut self, target: Target, Held { hold, since }: Held) -> usize {
        // The hold was alive after that snapshot was taken.
        let since = since.max(self.latest_snapshot);
        let contact = self.contact(target.shard());
        contact.rollback = Rollback::default();
        if let Some(index) = contact.stake {
            let stake = &mut self.stakes[index];
            if stake.hold == hold && !stake.is_lost {
                stake.since = stake.since.max(since);
                stake.target = target;
                return index;
            }
        }
        self.lose(target.shard());
        self.contact(target.shard()).stake = Some(self.stakes.len());
        self.stakes.push(Stake {
            target,
            hold,
            since,
            is_lost: false,
            records: 0,
            has_relocked: false,
        });
        self.stakes.len() - 1
    }

    /// Notes that the shard no longer has the transaction's locks.
    pub fn lose(&mut self, shard: ShardId) {
        if let Some(index) = self.contact(shard).stake.take() {
            self.stakes[index].is_lost = true;
            self.needs_relock = true;
        }
    }

    fn record(&mut self, step: u64, subject: Subject, basis: Basis) {
        match basis {
            Basis::Held(stake) => self.stakes[stake].records += 1,
            Basis::Unheld(_) => self.needs_relock = true,
        }
        self.journal.push(Record {
            step,
            subject,
            basis,
        });
    }

    /// The hold at a shard, unless it is known to be lost.
    pub fn hold_at(&self, shard: ShardId) -> Option<Hold> {
        Some(self.stakes[self.contacts[self.find_contact(shard)?].stake?].hold)
    }

    /// The stakes that the commit must present.
    pub fn needed_stakes(&self) -> impl Iterator<Item = &Stake> {
        self.stakes.iter().filter(|stake| stake.is_needed())
    }

    pub fn needs_relock(&self) -> bool {
        self.needs_relock
    }

    /// Whether it has locked more than the tables that it meant to write.
    pub fn has_any(&self) -> bool {
        self.journal
            .iter()
            .any(|record| !matches!(record.subject, Subject::TableAt(..)))
    }

    /// Frees the locks of step `from` and later. The transaction goes on at step `until`.
    pub fn release_from(&mut self, database: &Database, from: u64, until: u64) {
        let kept = self.journal.partition_point(|record| record.step < from);
        for record in self.journal.drain(kept..) {
            if let Basis::Held(stake) = record.basis {
                self.stakes[stake].records -= 1;
            }
        }
        self.tables.release_from(from);
        self.escalation.release_from(from);
        self.prelocked.clear();
        let Some(Registration { id, .. }) = self.registration else {
            return;
        };
        for contact in &mut self.contacts {
            contact.rollback = contact.rollback.then(Rollback { from, until });
            let request = ReleaseFrom {
                transaction: id,
                rollback: contact.rollback,
            };
            for &node in &contact.nodes {
                database.tell(node, contact.shard, request);
            }
        }
    }

    /// Notes that a leader frees the locks by itself, since it has the commit.
    pub fn hand_over(&mut self, target: &Target) {
        let Some(index) = self.find_contact(target.shard()) else {
            return;
        };
        let contact = &mut self.contacts[index];
        if contact
            .stake
            .is_some_and(|stake| self.stakes[stake].is_needed())
        {
            contact.nodes.retain(|node| *node != target.node());
        }
    }

    /// Frees all locks. Recovery frees those for which the message is lost.
    pub fn release(&mut self, database: &Database) {
        let Some(registration) = self.registration.take() else {
            return;
        };
        let transaction = registration.id;
        for contact in &self.contacts {
            for &node in &contact.nodes {
                database.tell(node, contact.shard, Release { transaction });
            }
        }
    }
}
