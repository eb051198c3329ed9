//! What a shard remembers about transactions, beside their rows.
//!
//! Its records lie in the store's metadata under the shard's id and a [`Kind`], and are written in the batch of the log
//! entry that changes them. Outcomes are many and seldom read, so they and the counters are not kept in memory.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use albireo_storage::{Batch, KeyRange, Metadata, Store};
use albireo_types::{CommitTs, DataspaceId, Error, Result, ShardId};
use hashbrown::HashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::command::{Committed, Part};
use crate::locks::Trace;
use crate::protocol::{Anchor, Attempt, Key, Lockable, Partner, TransactionId};

/// A partner's latest floor is rounded up by about a second, so that few commits have to write it.
const PARTNER_ROUNDING: u64 = (1 << 30) - 1;

/// Beyond this many, partners are noted by dataspace. Otherwise a commit on a thousand shards would leave a million.
const MAX_SINGLE_PARTNERS: usize = 64;

/// In an outcome's key, the floor and the transaction come before the anchor.
const OUTCOME_ANCHOR_OFFSET: usize = 24;

#[derive(Clone, Copy)]
#[repr(u8)]
enum Kind {
    Marks = 1,
    Counter = 2,
    Fence = 3,
    Prepared = 4,
    Refusal = 5,
    Partner = 6,
    /// In order of floor, so that one range deletion forgets the old ones.
    Outcome = 7,
    PartnerDataspace = 8,
}

/// Timestamps that only rise.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Marks {
    pub last_commit: CommitTs,
    pub trace: Trace,
    /// Attempts with a floor below this are not admitted.
    pub closed: CommitTs,
    /// Outcomes and refusals with a floor below this are gone. Never above `closed`.
    pub forgotten: CommitTs,
    /// The highest floor of any outcome or refusal.
    pub last_floor: CommitTs,
    /// The same, of the outcomes whose anchor may not be the shard's first key. Only a merge or a stale route makes
    /// one, so a split seldom has any to hand on.
    pub last_inner_floor: CommitTs,
    /// Stands for all the fences that are gone.
    forgotten_fence: CommitTs,
}

/// One shard's records in the store.
#[derive(Clone)]
pub(crate) struct Records {
    store: Store,
    shard: ShardId,
}

fn encode(value: &impl Serialize) -> Result<Key> {
    postcard::to_extend(value, SmallVec::new()).map_err(Error::internal)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes)
        .map_err(|_| Error::corrupted("invalid transaction state in the row store"))
}

fn outcome_key(attempt: Attempt, anchor: &[u8]) -> Key {
    let TransactionId { number, node } = attempt.transaction;
    let mut key = Key::new();
    for part in [attempt.floor.0, number, node.0] {
        key.extend_from_slice(&part.to_be_bytes());
    }
    key.extend_from_slice(anchor);
    key
}

impl Records {
    pub fn new(store: Store, shard: ShardId) -> Records {
        Records { store, shard }
    }

    fn key(&self, kind: Kind, name: &[u8]) -> Key {
        let mut key = Key::from_slice(&self.shard.0.to_be_bytes());
        key.push(kind as u8);
        key.extend_from_slice(name);
        key
    }

    fn get<T: DeserializeOwned>(&self, kind: Kind, name: &[u8]) -> Result<Option<T>> {
        let stored = self
            .store
            .metadata(Metadata::Shards, &self.key(kind, name))?;
        stored.as_deref().map(decode).transpose()
    }

    fn put(
        &self,
        batch: &mut Batch,
        kind: Kind,
        name: &impl Serialize,
        value: &impl Serialize,
    ) -> Result<()> {
        let key = self.key(kind, &encode(name)?);
        batch.put_metadata(Metadata::Shards, &key, &encode(value)?);
        Ok(())
    }

    fn delete(&self, batch: &mut Batch, kind: Kind, name: &impl Serialize) -> Result<()> {
        batch.delete_metadata(Metadata::Shards, &self.key(kind, &encode(name)?));
        Ok(())
    }

    fn scan(&self, kind: Kind, mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        let prefix = self.key(kind, &[]);
        let range = KeyRange::prefix(&prefix);
        self.store
            .scan_metadata(Metadata::Shards, &range, |key, value| {
                visit(&key[prefix.len()..], value).map(ControlFlow::Continue)
            })
    }

    fn all<K: DeserializeOwned, V: DeserializeOwned, Map: Default + Extend<(K, V)>>(
        &self,
        kind: Kind,
    ) -> Result<Map> {
        let mut map = Map::default();
        self.scan(kind, |name, value| {
            map.extend([(decode(name)?, decode(value)?)]);
            Ok(())
        })?;
        Ok(map)
    }

    fn partner_key(&self, partner: &Partner) -> Result<Key> {
        Ok(match partner {
            Partner::Shard(anchor) => self.key(Kind::Partner, &encode(anchor)?),
            Partner::Dataspace(id) => self.key(Kind::PartnerDataspace, &encode(id)?),
        })
    }

    fn partners(&self) -> Result<BTreeMap<Partner, CommitTs>> {
        let shards = self.all::<Anchor, CommitTs, Vec<_>>(Kind::Partner)?;
        let dataspaces = self.all::<DataspaceId, CommitTs, Vec<_>>(Kind::PartnerDataspace)?;
        let shards = (shards.into_iter()).map(|(anchor, floor)| (Partner::Shard(anchor), floor));
        let dataspaces =
            (dataspaces.into_iter()).map(|(id, floor)| (Partner::Dataspace(id), floor));
        Ok(shards.chain(dataspaces).collect())
    }

    pub fn counter(&self, counter: u64) -> Result<u64> {
        Ok(self.get(Kind::Counter, &encode(&counter)?)?.unwrap_or(0))
    }

    pub fn raise_counter(&self, batch: &mut Batch, counter: u64, until: u64) -> Result<()> {
        let until = until.max(self.counter(counter)?);
        self.put(batch, Kind::Counter, &counter, &until)
    }

    /// Which attempt of this one's transaction committed here, and when.
    pub fn outcome(&self, attempt: Attempt, anchor: &[u8]) -> Result<Option<(u32, CommitTs)>> {
        self.get(Kind::Outcome, &outcome_key(attempt, anchor))
    }
}

/// Which of a shard's outcomes another takes over.
pub(super) enum Anchors<'a> {
    All,
    /// Those in a range that does not hold the shard's first key.
    Inner(&'a KeyRange),
}

pub(crate) struct Ledger {
    records: Records,
    pub marks: Marks,
    /// Each with its prepare timestamp.
    pub prepared: HashMap<TransactionId, (Arc<Part>, CommitTs)>,
    pub refusals: HashMap<TransactionId, Attempt>,
    /// The other participants of the outcomes that are kept, each with a floor at or above all those outcomes'.
    pub partners: BTreeMap<Partner, CommitTs>,
    fences: HashMap<Lockable, CommitTs>,
}

impl Ledger {
    pub fn empty(records: Records) -> Ledger {
        Ledger {
            records,
            marks: Marks::default(),
            prepared: HashMap::new(),
            refusals: HashMap::new(),
            partners: BTreeMap::new(),
            fences: HashMap::new(),
        }
    }

    pub fn load(records: Records) -> Result<Ledger> {
        Ok(Ledger {
            marks: records.get(Kind::Marks, &[])?.unwrap_or_default(),
            prepared: records.all::<TransactionId, (Arc<Part>, CommitTs), _>(Kind::Prepared)?,
            refusals: records.all::<TransactionId, Attempt, _>(Kind::Refusal)?,
            partners: records.partners()?,
            fences: records.all::<Lockable, CommitTs, _>(Kind::Fence)?,
            records,
        })
    }

    /// At or above the last commit that held `table` exclusively.
    pub fn fence(&self, table: Lockable) -> CommitTs {
        let fence = self.fences.get(&table).copied();
        fence.unwrap_or(self.marks.forgotten_fence)
    }

    pub fn save_marks(&self, batch: &mut Batch) -> Result<()> {
        self.records.put(batch, Kind::Marks, &(), &self.marks)
    }

    /// The caller saves the marks.
    pub fn commit(&mut self, batch: &mut Batch, commit: &Committed, at: CommitTs) -> Result<()> {
        let name = outcome_key(commit.attempt, &commit.anchor);
        batch.put_metadata(
            Metadata::Shards,
            &self.records.key(Kind::Outcome, &name),
            &encode(&(commit.attempt.number, at))?,
        );
        self.marks.last_commit = self.marks.last_commit.max(at);
        self.marks.last_floor = self.marks.last_floor.max(commit.attempt.floor);
        if let Some(mode) = commit.trace {
            self.marks.trace.leave(mode, at);
        }
        commit
            .fences
            .iter()
            .try_for_each(|&table| self.raise_fence(batch, table, at))
    }

    fn raise_fence(&mut self, batch: &mut Batch, table: Lockable, at: CommitTs) -> Result<()> {
        let fence = self.fence(table).max(at);
        self.fences.insert(table, fence);
        self.records.put(batch, Kind::Fence, &table, &fence)
    }

    pub fn prepare(&mut self, batch: &mut Batch, part: Arc<Part>, at: CommitTs) -> Result<()> {
        let transaction = part.attempt.transaction;
        let prepared = (part, at);
        self.records
            .put(batch, Kind::Prepared, &transaction, &prepared)?;
        self.prepared.insert(transaction, prepared);
        Ok(())
    }

    pub fn unprepare(&mut self, batch: &mut Batch, attempt: Attempt) -> Result<Option<Arc<Part>>> {
        let transaction = attempt.transaction;
        let prepared = self.prepared.get(&transaction);
        if prepared.is_none_or(|(part, _)| part.attempt != attempt) {
            return Ok(None);
        }
        self.records.delete(batch, Kind::Prepared, &transaction)?;
        Ok(self.prepared.remove(&transaction).map(|(part, _)| part))
    }

    pub fn add_partners(&mut self, batch: &mut Batch, part: &Part) -> Result<()> {
        let floor = CommitTs(part.attempt.floor.0 | PARTNER_ROUNDING);
        let are_many = self.partners.len() + part.participants.len() > MAX_SINGLE_PARTNERS;
        for anchor in part.participants.iter() {
            if anchor.is_in(&part.changes.bounds) {
                continue;
            }
            let partner = match are_many {
                true => Partner::Dataspace(anchor.dataspace),
                false => Partner::Shard(anchor.clone()),
            };
            self.raise_partner(batch, partner, floor)?;
        }
        Ok(())
    }

    fn raise_partner(
        &mut self,
        batch: &mut Batch,
        partner: Partner,
        floor: CommitTs,
    ) -> Result<()> {
        if (self.partners.get(&partner)).is_none_or(|known| *known < floor) {
            let key = self.records.partner_key(&partner)?;
            batch.put_metadata(Metadata::Shards, &key, &encode(&floor)?);
            self.partners.insert(partner, floor);
        }
        Ok(())
    }

    pub fn refuse(&mut self, batch: &mut Batch, attempt: Attempt) -> Result<()> {
        let refused = self.refusals.entry(attempt.transaction).or_insert(attempt);
        refused.number = refused.number.max(attempt.number);
        self.records
            .put(batch, Kind::Refusal, &attempt.transaction, refused)?;
        self.marks.last_floor = self.marks.last_floor.max(attempt.floor);
        self.save_marks(batch)
    }

    pub fn forget(
        &mut self,
        batch: &mut Batch,
        closed: CommitTs,
        forgotten: CommitTs,
    ) -> Result<()> {
        let (records, marks) = (&self.records, &mut self.marks);
        marks.closed = marks.closed.max(closed);
        if forgotten > marks.forgotten {
            marks.forgotten = forgotten;
            if marks.last_inner_floor < forgotten {
                marks.last_inner_floor = CommitTs::MIN;
            }
            let end = records.key(Kind::Outcome, &forgotten.0.to_be_bytes());
            let outcomes = KeyRange {
                start: records.key(Kind::Outcome, &[]).into_vec(),
                end: Some(end.into_vec()),
            };
            batch.delete_metadata_range(Metadata::Shards, &outcomes);
        }
        for (name, _) in self
            .refusals
            .extract_if(|_, attempt| attempt.floor < forgotten)
        {
            records.delete(batch, Kind::Refusal, &name)?;
        }
        for (partner, _) in self.partners.extract_if(.., |_, floor| *floor < forgotten) {
            batch.delete_metadata(Metadata::Shards, &records.partner_key(&partner)?);
        }
        for (name, fence) in self.fences.extract_if(|_, fence| *fence < forgotten) {
            marks.forgotten_fence = marks.forgotten_fence.max(fence);
            records.delete(batch, Kind::Fence, &name)?;
        }
        self.save_marks(batch)
    }

    /// Adds the state of a shard that has nothing prepared, with those outcomes whose anchor is among `anchors`.
    /// Counters stay behind, since the first shard keeps its id.
    pub(super) fn inherit(
        &mut self,
        batch: &mut Batch,
        source: Records,
        anchors: Anchors,
    ) -> Result<()> {
        let source = Ledger::load(source)?;
        let (range, last_inner_floor) = match anchors {
            Anchors::All => (&KeyRange::ALL, source.marks.last_floor),
            Anchors::Inner(range) => (range, source.marks.last_inner_floor),
        };
        if last_inner_floor > CommitTs::MIN {
            source.records.scan(Kind::Outcome, |name, value| {
                if name
                    .get(OUTCOME_ANCHOR_OFFSET..)
                    .is_some_and(|anchor| range.contains(anchor))
                {
                    let key = self.records.key(Kind::Outcome, name);
                    batch.put_metadata(Metadata::Shards, &key, value);
                }
                Ok(())
            })?;
        }
        let (own, other) = (self.marks, source.marks);
        self.marks = Marks {
            last_commit: own.last_commit.max(other.last_commit),
            trace: own.trace.joined(other.trace),
            closed: own.closed.max(other.closed),
            forgotten: own.forgotten.max(other.forgotten),
            last_floor: own.last_floor.max(other.last_floor),
            last_inner_floor: own.last_inner_floor.max(last_inner_floor),
            forgotten_fence: own.forgotten_fence.max(other.forgotten_fence),
        };
        let tables = self.fences.keys().chain(source.fences.keys());
        for table in tables.copied().collect::<Vec<_>>() {
            self.raise_fence(batch, table, source.fence(table).max(own.forgotten_fence))?;
        }
        for (partner, &floor) in &source.partners {
            self.raise_partner(batch, partner.clone(), floor)?;
        }
        for &attempt in source.refusals.values() {
            self.refuse(batch, attempt)?;
        }
        self.save_marks(batch)
    }
}
