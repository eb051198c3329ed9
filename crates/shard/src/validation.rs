//! SERIALIZABLE: a transaction that writes may commit only if nothing that it read has changed since its snapshot.
//!
//! It then behaves as if it ran entirely at its commit, and one that only reads behaves as if it ran at its snapshot.
//! This is optimistic validation (Kung and Robinson, 1981), not PostgreSQL's serializable snapshot isolation: it
//! refuses some schedules that PostgreSQL allows, and never refuses a reader.
//!
//! Searching a large range must not hold up other commits, so the check has two halves. The transaction registers a
//! *watch*, and from then on every commit that is admitted to the log is compared with it. Then the transaction
//! itself waits for the commits admitted before, and searches the store for versions above its snapshot.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use albireo_storage::{KeyRange, Keyspace, Store};
use albireo_types::{CommitTs, Error, Result, SqlState};
use parking_lot::{Mutex, MutexGuard};

use crate::request::Commit;
use crate::spans::Spans;

pub(crate) fn serialization_failure() -> Error {
    Error::new(
        SqlState::SERIALIZATION_FAILURE,
        "could not serialize access due to read/write dependencies among transactions",
    )
    .with_detail("A concurrent transaction changed rows that this transaction read.")
    .with_hint("The transaction might succeed if retried.")
}

pub(crate) struct Watch {
    pub spans: Spans,
    is_broken: AtomicBool,
}

/// A watch ends when the last reference to it outside this list is dropped.
#[derive(Default)]
pub(crate) struct Watches(Mutex<Vec<Weak<Watch>>>);

/// Keeps new watches out until the commits that it admits are marked in flight.
pub(crate) struct Admission<'a> {
    watches: Vec<Arc<Watch>>,
    _registry: MutexGuard<'a, Vec<Weak<Watch>>>,
}

impl Watches {
    pub fn register(&self, spans: Spans) -> Arc<Watch> {
        let watch = Arc::new(Watch {
            spans,
            is_broken: AtomicBool::new(false),
        });
        let mut registry = self.0.lock();
        if registry.len() == registry.capacity() {
            registry.retain(|watch| watch.strong_count() > 0);
        }
        registry.push(Arc::downgrade(&watch));
        watch
    }

    pub fn begin_admission(&self) -> Admission<'_> {
        let mut registry = self.0.lock();
        registry.retain(|watch| watch.strong_count() > 0);
        let watches = registry.iter().filter_map(Weak::upgrade).collect();
        Admission {
            watches,
            _registry: registry,
        }
    }
}

impl Admission<'_> {
    /// Whether `commit` may come next in the serial order. If so, it breaks the watches on what it writes.
    pub fn admit(&mut self, commit: &Commit, own_watch: Option<&Watch>) -> bool {
        if own_watch.is_some_and(|watch| watch.is_broken.load(Ordering::Relaxed)) {
            return false;
        }
        self.watches.retain(|watch| {
            let is_broken = commit.may_write_spans(&watch.spans);
            watch.is_broken.fetch_or(is_broken, Ordering::Relaxed);
            !is_broken
        });
        true
    }
}

pub(crate) fn is_single_key(range: &KeyRange) -> bool {
    range
        .end
        .as_ref()
        .and_then(|end| end.strip_prefix(range.start.as_slice()))
        == Some(&[0])
}

/// Fails if a key of `range` was written above `snapshot`. The snapshot holds the horizon, so deletions still show.
pub(crate) fn check_unchanged(
    store: &Store,
    space: Keyspace,
    range: &KeyRange,
    snapshot: CommitTs,
) -> Result<()> {
    let check = |committed| match committed > snapshot {
        true => Err(serialization_failure()),
        false => Ok(()),
    };
    if is_single_key(range) {
        return store
            .newest(space, &range.start)?
            .map_or(Ok(()), |newest| check(newest.committed));
    }
    store.scan_newest(space, range, |_, _, committed| {
        check(committed).map(ControlFlow::Continue)
    })
}
