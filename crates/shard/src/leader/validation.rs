//! SERIALIZABLE: a transaction that writes may commit only if nothing that it read has changed since its snapshot.
//!
//! It then behaves as if it ran entirely at its commit, and one that only reads behaves as if it ran at its snapshot.
//! This is optimistic validation (Kung and Robinson, 1981), not PostgreSQL's serializable snapshot isolation: it
//! refuses some schedules that PostgreSQL allows, and never refuses a reader.
//!
//! Searching a large range must not hold up other commits, so the check has two halves. The transaction registers a
//! *watch*, and from then on every commit that is admitted to the log is compared with it. Then the transaction
//! itself waits for the commits admitted before, and searches the store for versions above its snapshot.
//!
//! A prepare's commit timestamp may come from another shard, later. So its reads stay in force until it is decided,
//! and a commit that would overwrite them waits. Two prepares could wait for each other on different shards, so an
//! older one that waits for a younger *contests* it, and recovery ends the younger one way or the other. This is
//! wound-wait (Rosenkrantz et al., 1978), and the wounded only starts another attempt.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use albireo_storage::{KeyRange, Keyspace, Store};
use albireo_types::{CommitTs, Error, Result, SqlState};

use super::{Flight, Tenure};
use crate::protocol::{Answer, Changes};
use crate::run_blocking;
use crate::state::Part;

/// A search of more keys than this, or of any range, runs on a blocking thread.
const INLINE_KEYS: usize = 256;

fn serialization_failure() -> Error {
    Error::new(
        SqlState::SERIALIZATION_FAILURE,
        "could not serialize access due to read/write dependencies among transactions",
    )
    .with_detail("A concurrent transaction changed rows that this transaction read.")
    .with_hint("The transaction might succeed if retried.")
}

pub(crate) struct Watch {
    reader: Arc<Changes>,
    is_broken: AtomicBool,
}

impl Watch {
    pub(super) fn is_written_by(&self, changes: &Changes) -> bool {
        self.reader
            .reads
            .as_ref()
            .is_some_and(|(_, spans)| changes.may_write_spans(spans))
    }

    /// Tells the watch that `changes` are admitted.
    pub(super) fn survives(&self, changes: &Changes) -> bool {
        let is_written = self.is_written_by(changes);
        self.is_broken.fetch_or(is_written, Ordering::Relaxed);
        !is_written
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.is_broken.load(Ordering::Relaxed) {
            true => Err(serialization_failure()),
            false => Ok(()),
        }
    }
}

impl Tenure {
    /// Checks the part's reads against all that is admitted so far, and returns the watch on the rest.
    pub(crate) async fn validate(&self, part: &Part) -> Answer<Option<Arc<Watch>>> {
        let Some((snapshot, spans)) = &part.changes.reads else {
            return Ok(None);
        };
        let watch = Arc::new(Watch {
            reader: part.changes.clone(),
            is_broken: AtomicBool::new(false),
        });
        let writers = self.flights.watch(&watch)?;
        writers
            .iter()
            .for_each(|writer| self.give_way(part, writer));
        for writer in writers {
            self.flights.ended(&writer).await?;
        }
        let ranges = spans.iter().map(|(space, range)| (*space, range));
        match any_changed(self, ranges, *snapshot).await? {
            true => Err(serialization_failure().into()),
            false => Ok(Some(watch)),
        }
    }

    /// Call it before `waiter` waits for `rival`.
    pub(crate) fn give_way(&self, waiter: &Part, rival: &Flight) {
        let seniority = |part: &Part| (part.attempt.floor, part.attempt.transaction);
        if waiter.is_two_phase() && seniority(waiter) < seniority(&rival.part) {
            self.contest(rival);
        }
    }
}

/// Whether an applied commit above `after` may have written a key of the shard in `ranges`.
pub(crate) async fn any_changed<'a>(
    tenure: &Tenure,
    ranges: impl Iterator<Item = (Keyspace, &'a KeyRange)>,
    after: CommitTs,
) -> Answer<bool> {
    let (machine, bounds) = (&tenure.machine, &tenure.descriptor.bounds);
    let suspects: Vec<_> = ranges
        .filter(|(space, _)| machine.may_have_changed(*space, after))
        .filter_map(|(space, range)| Some((space, bounds.slice(space)?.intersection(range)?)))
        .collect();
    let is_quick =
        suspects.len() <= INLINE_KEYS && suspects.iter().all(|(_, range)| is_single_key(range));
    let store = machine.store.clone();
    let search = move || {
        for (space, range) in &suspects {
            if has_changed(&store, *space, range, after)? {
                return Ok(true);
            }
        }
        Ok(false)
    };
    let found = match is_quick {
        true => search(),
        false => run_blocking(search).await,
    };
    match tenure.is_over() {
        true => Err(crate::Redirect::Busy.into()),
        false => found.map_err(|error| tenure.fault(error)),
    }
}

fn is_single_key(range: &KeyRange) -> bool {
    range
        .end
        .as_ref()
        .and_then(|end| end.strip_prefix(range.start.as_slice()))
        == Some(&[0])
}

/// Once the horizon has passed `after`, a deletion may have left no sign.
fn has_changed(store: &Store, space: Keyspace, range: &KeyRange, after: CommitTs) -> Result<bool> {
    let mut is_changed = false;
    if !is_single_key(range) {
        store.scan_newest(space, range, |_, _, committed| {
            is_changed = committed > after;
            Ok(match is_changed {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            })
        })?;
    } else if let Some(newest) = store.newest(space, &range.start)? {
        return Ok(newest.committed > after);
    }
    Ok(is_changed || store.check_readable(after).is_err())
}
