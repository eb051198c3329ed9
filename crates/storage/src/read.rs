//! Reads at a timestamp.
//!
//! The caller makes sure that every commit up to that timestamp has been written. Later ones may arrive meanwhile.
//! Below the horizon a collected version reads as absent; [`Store::check_readable`] tells whether that can happen.

use std::ops::ControlFlow;

use albireo_types::{CommitTs, Result};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::entries::Entries;
use crate::keyspace::{KeyRange, Keyspace, PREFIX_LENGTH};
use crate::recent::CachedRecord;
use crate::record::{Record, Stamp, history_key, split_history_key};
use crate::store::{RawIterator, Store};

/// A value, and the commit that wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version<'a> {
    pub value: &'a [u8],
    pub committed: CommitTs,
}

/// The last commit that wrote a key. `value` is `None` if it deleted the key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Newest {
    pub value: Option<Bytes>,
    pub committed: CommitTs,
}

/// One key's change in one commit. `value` is `None` for a deletion.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommittedChange {
    pub committed: CommitTs,
    pub space: Keyspace,
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

/// An iterator steps over this many keys for the price of one seek.
const STEPS_BEFORE_SEEK: usize = 8;

/// Finds the version of each newest record that a reader at `at` sees.
struct VersionFinder<'a> {
    store: &'a Store,
    space: Keyspace,
    at: CommitTs,
    /// Opened on first need, so it is at least as recent as the records that it is asked about.
    history: Option<RawIterator<'a>>,
    last_stamp: Option<(Stamp, CommitTs)>,
}

impl<'a> VersionFinder<'a> {
    fn new(store: &'a Store, space: Keyspace, at: CommitTs) -> VersionFinder<'a> {
        VersionFinder {
            store,
            space,
            at,
            history: None,
            last_stamp: None,
        }
    }

    #[inline]
    fn committed_at(&mut self, stamp: Stamp) -> Result<CommitTs> {
        match self.last_stamp {
            Some((last, committed)) if last == stamp => Ok(committed),
            _ => {
                let committed = self.store.inner.collector.committed_at(stamp)?;
                self.last_stamp = Some((stamp, committed));
                Ok(committed)
            }
        }
    }

    #[inline]
    fn visible<'b>(&'b mut self, key: &[u8], newest: &'b [u8]) -> Result<Option<Version<'b>>> {
        let record = Record::decode(newest)?;
        let committed = self.committed_at(record.stamp)?;
        if committed <= self.at {
            return Ok(record.value.map(|value| Version { value, committed }));
        }
        self.superseded(key)
    }

    fn superseded(&mut self, key: &[u8]) -> Result<Option<Version<'_>>> {
        let (store, space) = (self.store, self.space);
        let history = self
            .history
            .get_or_insert_with(|| store.history_iterator(space));
        let target = history_key(space, key, self.at);
        history.seek(&target);
        store.checked(history.status())?;
        let Some((found, record)) = history.item() else {
            return Ok(None);
        };
        let (shared, committed) = split_history_key(found)?;
        if shared != split_history_key(&target)?.0 {
            return Ok(None);
        }
        // Garbage goes in no fixed order, so this version may have outlived the tombstone that ended it.
        let record = Record::decode(record)?;
        let Some(value) = record.value else {
            return Ok(None);
        };
        let is_live = store.inner.collector.committed_at(record.stamp)? > self.at;
        Ok(is_live.then_some(Version { value, committed }))
    }
}

impl Store {
    fn history_iterator(&self, space: Keyspace) -> RawIterator<'_> {
        self.iterator(
            &self.inner.families.history,
            space.stored_range(&KeyRange::ALL),
        )
    }

    pub(crate) fn newest_iterator(&self, space: Keyspace, range: &KeyRange) -> RawIterator<'_> {
        self.with_family(space, |family| {
            self.iterator(family, space.stored_range(range))
        })
    }

    pub(crate) fn with_newest_record<T>(
        &self,
        space: Keyspace,
        key: &[u8],
        read: impl FnOnce(&[u8]) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let read = |record: &[u8]| {
            if record.is_empty() {
                Ok(None)
            } else {
                read(record)
            }
        };
        let stored_key = space.stored_key(key);
        let mut cached = CachedRecord::new();
        let Err(miss) = self
            .inner
            .memory
            .recent
            .read(self.inner.tenant, &stored_key, &mut cached)
        else {
            return read(&cached);
        };
        self.with_family(space, |family| {
            let found = self
                .db()
                .get_pinned_cf_opt(family, &stored_key, &self.inner.read_options);
            let found = self.checked(found)?;
            let record = found.as_deref().unwrap_or_default();
            miss.fill(&stored_key, record);
            read(record)
        })
    }

    /// The value of `key` at a timestamp.
    pub fn get(&self, space: Keyspace, key: &[u8], at: CommitTs) -> Result<Option<Bytes>> {
        self.read(space, key, at, |version| {
            Bytes::copy_from_slice(version.value)
        })
    }

    /// Lends the version of `key` at a timestamp to `read`, if there is one.
    pub fn read<T>(
        &self,
        space: Keyspace,
        key: &[u8],
        at: CommitTs,
        read: impl FnOnce(Version<'_>) -> T,
    ) -> Result<Option<T>> {
        self.with_newest_record(space, key, |record| {
            Ok(VersionFinder::new(self, space, at)
                .visible(key, record)?
                .map(read))
        })
    }

    /// The last commit that wrote `key`. A deletion below the horizon may have been forgotten.
    pub fn newest(&self, space: Keyspace, key: &[u8]) -> Result<Option<Newest>> {
        self.with_newest_record(space, key, |record| {
            let record = Record::decode(record)?;
            let committed = self.inner.collector.committed_at(record.stamp)?;
            Ok(Some(Newest {
                value: record.value.map(Bytes::copy_from_slice),
                committed,
            }))
        })
    }

    /// Visits the keys of `range` that have a value at a timestamp, in order, until `visit` breaks.
    pub fn scan(
        &self,
        space: Keyspace,
        range: &KeyRange,
        reverse: bool,
        at: CommitTs,
        mut visit: impl FnMut(&[u8], Version<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut finder = VersionFinder::new(self, space, at);
        self.scan_records(space, range, reverse, |key, record| {
            match finder.visible(key, record)? {
                Some(version) => visit(key, version),
                None => Ok(ControlFlow::Continue(())),
            }
        })
    }

    /// Visits the last commit that wrote each key of `range`, with `None` for a deletion, until `visit` breaks.
    pub fn scan_newest(
        &self,
        space: Keyspace,
        range: &KeyRange,
        mut visit: impl FnMut(&[u8], Option<&[u8]>, CommitTs) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut finder = VersionFinder::new(self, space, CommitTs(u64::MAX));
        self.scan_records(space, range, false, |key, record| {
            let record = Record::decode(record)?;
            visit(key, record.value, finder.committed_at(record.stamp)?)
        })
    }

    fn scan_records(
        &self,
        space: Keyspace,
        range: &KeyRange,
        reverse: bool,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let mut iterator = self.newest_iterator(space, range);
        match reverse {
            true => iterator.seek_to_last(),
            false => iterator.seek_to_first(),
        }
        while let Some((key, record)) = iterator.item() {
            if visit(&key[PREFIX_LENGTH..], record)?.is_break() {
                break;
            }
            match reverse {
                true => iterator.prev(),
                false => iterator.next(),
            }
        }
        self.checked(iterator.status())
    }

    /// The indexes of those keys of `sorted` whose newest version is a value.
    pub fn existing(&self, space: Keyspace, sorted: &Entries) -> Result<Vec<usize>> {
        let mut existing = Vec::new();
        self.join_records(space, sorted, |index, record| {
            existing.extend(record.value.map(|_| index));
            Ok(())
        })?;
        Ok(existing)
    }

    /// Visits the newest record of each key of `sorted` that has one. Where the store has no keys between two of the
    /// list, as when a load appends, this costs a comparison for each key.
    pub(crate) fn join_records(
        &self,
        space: Keyspace,
        sorted: &Entries,
        mut visit: impl FnMut(usize, Record<'_>) -> Result<()>,
    ) -> Result<()> {
        let Some((first, last)) = sorted.bounds() else {
            return Ok(());
        };
        let mut index = 0;
        if sorted.len() >= STEPS_BEFORE_SEEK {
            let mut iterator = self.newest_iterator(space, &KeyRange::inclusive(first, last));
            iterator.seek_to_first();
            let mut seeks = 0;
            // Scattered keys are cheaper to look up one by one, with the help of bloom filters.
            while index < sorted.len() && seeks <= STEPS_BEFORE_SEEK + index / 4 {
                let key = sorted.key(index);
                let mut steps = 0;
                while iterator
                    .key()
                    .is_some_and(|stored| &stored[PREFIX_LENGTH..] < key)
                {
                    if steps < STEPS_BEFORE_SEEK {
                        iterator.next();
                        steps += 1;
                    } else {
                        iterator.seek(space.stored_key(key));
                        seeks += 1;
                    }
                }
                let Some((stored, record)) = iterator.item() else {
                    return self.checked(iterator.status());
                };
                if &stored[PREFIX_LENGTH..] == key {
                    visit(index, Record::decode(record)?)?;
                }
                index += 1;
            }
        }
        for (index, key) in sorted.keys().enumerate().skip(index) {
            self.with_newest_record(space, key, |record| {
                visit(index, Record::decode(record)?).map(Some)
            })?;
        }
        Ok(())
    }

    /// The changes to `spaces` that committed after `after` and up to `until`, in timestamp order. This reads the
    /// whole of each keyspace and holds the result in memory, so callers with many changes ask for short spans of time.
    pub fn changes(
        &self,
        spaces: &[Keyspace],
        after: CommitTs,
        until: CommitTs,
    ) -> Result<Vec<CommittedChange>> {
        let mut changes = Vec::new();
        for &space in spaces {
            let mut history = None;
            self.scan_newest(space, &KeyRange::ALL, |key, value, newest| {
                let mut collect = |committed: CommitTs, value: Option<&[u8]>| {
                    let (key, value) = (key.to_vec(), value.map(<[u8]>::to_vec));
                    changes.push(CommittedChange {
                        committed,
                        space,
                        key,
                        value,
                    });
                };
                if newest <= after {
                    return Ok(ControlFlow::Continue(()));
                }
                if newest <= until {
                    collect(newest, value);
                }
                let history = history.get_or_insert_with(|| self.history_iterator(space));
                let target = history_key(space, key, until.min(CommitTs(newest.0 - 1)));
                history.seek(&target);
                while let Some((found, record)) = history.item() {
                    let (shared, committed) = split_history_key(found)?;
                    if shared != split_history_key(&target)?.0 || committed <= after {
                        break;
                    }
                    collect(committed, Record::decode(record)?.value);
                    history.next();
                }
                self.checked(history.status())?;
                Ok(ControlFlow::Continue(()))
            })?;
        }
        self.check_readable(after)?;
        changes.sort_by_key(|change| change.committed);
        Ok(changes)
    }
}
