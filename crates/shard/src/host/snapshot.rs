//! Snapshots: a shard's rows, history, indexes, staged loads and transaction state, sent to a replica that cannot
//! catch up from the log.
//!
//! The receiver may have missed splits and merges, so the snapshot's keys may be another local replica's:
//!
//! - If that one's first key is in the snapshot, and it is older, it has been merged away. It is removed.
//! - Otherwise it has yet to apply a split, or to be removed by the master. The snapshot is refused until then.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use albireo_raft::{SnapshotSink, SnapshotSource};
use albireo_storage::{Export, Import, Metadata, failpoint};
use albireo_types::{Error, Result, SqlState};
use bytes::Bytes;

use super::Phase;
use super::machine::ReplicaMachine;
use super::record::{self, Contents, Record, Sweep};
use super::shelf::{Roster, Shelf};

fn not_now(reason: String) -> Error {
    Error::new(SqlState::OBJECT_IN_USE, reason)
}

pub(super) struct Outgoing {
    header: Vec<u8>,
    export: Export,
}

impl Outgoing {
    pub fn open(machine: &ReplicaMachine) -> Result<Outgoing> {
        let id = machine.id();
        let record = machine.record.lock();
        if !record.has_data() {
            return Err(not_now(format!("this replica of shard {id} has no data")));
        }
        let copy = Record {
            contents: Contents::Copied,
            ..record.clone()
        };
        let export = machine.rows.export(id, &record.descriptor.bounds)?;
        Ok(Outgoing {
            header: record::encode(&copy)?,
            export: export.with_metadata(Metadata::Shards, record::transaction_state(id)),
        })
    }
}

impl SnapshotSource for Outgoing {
    fn header(&self) -> Vec<u8> {
        self.header.clone()
    }

    fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        failpoint::pass("snapshot.before_chunk");
        Ok(self.export.next_chunk()?.map(Bytes::from))
    }
}

pub(super) struct Incoming {
    claim: Claim,
    record: Record,
    import: Import,
}

/// Keeps other snapshots and new shards out of the keys of one that is on its way.
struct Claim(Arc<ReplicaMachine>);

impl Drop for Claim {
    fn drop(&mut self) {
        if let Ok(shelf) = self.0.shelf() {
            shelf.roster().claims.remove(&self.0.id());
        }
    }
}

impl Incoming {
    pub fn accept(machine: Arc<ReplicaMachine>, header: &[u8]) -> Result<Incoming> {
        let record: Record = record::decode(header)?;
        let shelf = machine.shelf()?;
        let bounds = &record.descriptor.bounds;
        {
            let _no_creation = shelf.rearrange();
            let mut roster = shelf.roster();
            check_room(&roster, &machine, &record).map_err(not_now)?;
            roster.claims.insert(machine.id(), bounds.clone());
        }
        Ok(Incoming {
            import: shelf.rows.import(machine.id(), bounds),
            claim: Claim(machine),
            record,
        })
    }
}

fn check_room(roster: &Roster, machine: &ReplicaMachine, incoming: &Record) -> Result<(), String> {
    let id = machine.id();
    let descriptor = &incoming.descriptor;
    if descriptor.id != id || machine.standing.load().phase == Phase::Gone {
        return Err(format!("this is no replica of shard {}", descriptor.id));
    }
    if let Some(rival) = (roster.rival_claim(descriptor)).or(roster.claims.get(&id).map(|_| id)) {
        return Err(format!(
            "shard {rival} is receiving a snapshot of these keys"
        ));
    }
    let is_replaced = |other: &ReplicaMachine| {
        let other = other.descriptor();
        other.id == id || descriptor.covers_start_of(&other) && descriptor.epoch > other.epoch
    };
    for other in roster.overlapping(&descriptor.bounds) {
        let is_needed = || {
            roster
                .absorber_of(&other)
                .is_some_and(|left| !is_replaced(&left))
        };
        if other.id() != id && (!is_replaced(&other) || is_needed()) {
            return Err(format!("shard {} still has keys of shard {id}", other.id()));
        }
    }
    Ok(())
}

impl SnapshotSink for Incoming {
    fn write(&mut self, chunk: Bytes) -> Result<()> {
        self.import.add_chunk(&chunk)
    }

    fn install(self: Box<Self>, index: u64) -> Result<()> {
        let Incoming {
            claim: Claim(machine),
            record: incoming,
            ..
        } = &*self;
        let (machine, incoming) = (machine.clone(), incoming.clone());
        let shelf = machine.shelf()?;
        let rearranging = shelf.rearrange();
        let mut record = machine.record.lock();
        failpoint::pass("snapshot.after_receive");

        // A shard that has stayed frozen has not changed, and its neighbour may need its rows at any moment.
        let is_unchanged = record.is_frozen() && record.descriptor == incoming.descriptor;
        let mut batch = shelf.rows.batch();
        if is_unchanged || record.contents == Contents::Gone {
            machine.standing.put_applied(&mut batch, index);
            batch.write()?;
            return shelf.rows.flush();
        }

        machine.snapshot_index.store(index, Ordering::SeqCst);
        let unfinished = Sweep::of(&incoming.descriptor);
        machine.standing.put_applied(&mut batch, 0);
        machine.empty(&mut record, Contents::Blank, batch)?;
        retire_others(&shelf, &incoming)?;
        let has_old_rows = Sweep::all(&shelf.rows)?.contains(&unfinished);
        let mut batch = shelf.rows.batch();
        unfinished.put(&mut batch)?;
        batch.write()?;
        // The import removes old files at once, but flushes by itself before it brings any file in.
        if has_old_rows {
            shelf.rows.flush()?;
        }
        shelf.sweep(&rearranging, Some(&unfinished))?;
        failpoint::pass("snapshot.after_clear");

        shelf.columns.install(self.import)?;
        failpoint::pass("snapshot.after_ingest");

        let mut batch = shelf.rows.batch();
        unfinished.delete(&mut batch)?;
        machine.standing.put_applied(&mut batch, index);
        machine.replace_record(&mut record, incoming, batch)?;
        machine.transactions.reload()?;
        // The claim still guards the keys, and other installations can share the flush.
        drop(rearranging);
        shelf.rows.flush()?;
        failpoint::pass("snapshot.after_install");
        Ok(())
    }
}

/// Looks again after each, because one may split while it is waited for.
fn retire_others(shelf: &Shelf, incoming: &Record) -> Result<()> {
    loop {
        let others = shelf.roster().overlapping(&incoming.descriptor.bounds);
        match others.first() {
            Some(other) => other.retire()?,
            None => return Ok(()),
        }
    }
}
