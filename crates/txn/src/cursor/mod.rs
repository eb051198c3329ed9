//! Range scans: stored rows merged with the transaction's own writes.

mod stored;

use std::cmp::Ordering;

use albireo_shard::ScanReply;
use albireo_storage::{Entries, KeyRange, Keyspace, KeyspaceKind};
use albireo_types::Result;

use crate::transaction::{ReadView, Transaction};
pub(crate) use stored::StoredRows;

/// A batch of own writes ends with the row that takes it past this size.
const BATCH_BYTES: usize = 1 << 20;

/// A scan's place. It holds no lock and no iterator, so it may stay open for as long as its transaction.
pub struct Cursor {
    view: ReadView,
    space: Keyspace,
    reverse: bool,
    /// What has not been returned yet.
    range: KeyRange,
    /// For a local index, the routing keys of the shards to read. They are handed to `source` by the first batch.
    routing: Vec<KeyRange>,
    source: StoredRows,
    /// Stored rows that were fetched, of which the first `consumed` were returned or overwritten.
    stored: ScanReply,
    consumed: usize,
    is_finished: bool,
}

impl Cursor {
    /// Reads a local index only on the shards that overlap these sorted ranges of routing keys. Entries with other
    /// routing keys may still come. For any other keyspace, and after the first batch, it does nothing.
    pub fn within(mut self, routing: &[KeyRange]) -> Cursor {
        if !self.routing.is_empty() {
            self.routing = routing
                .iter()
                .filter(|routing| !routing.is_empty())
                .cloned()
                .collect();
            self.is_finished |= self.routing.is_empty();
        }
        self
    }
}

/// Divides `range` after `key`, in the direction of a scan. Returns the part up to `key`, and leaves the rest.
fn split_off_through(range: &mut KeyRange, key: &[u8], reverse: bool) -> KeyRange {
    if reverse {
        KeyRange {
            start: key.to_vec(),
            end: range.end.replace(key.to_vec()),
        }
    } else {
        let after = KeyRange::key_after(key);
        KeyRange {
            start: std::mem::replace(&mut range.start, after.clone()),
            end: Some(after),
        }
    }
}

impl Transaction {
    pub fn scan(&self, view: &ReadView, space: Keyspace, range: KeyRange, reverse: bool) -> Cursor {
        Cursor {
            view: view.clone(),
            space,
            reverse,
            is_finished: range.is_empty(),
            routing: Vec::from_iter(
                (space.kind == KeyspaceKind::LocalIndex).then_some(KeyRange::ALL),
            ),
            source: StoredRows::new(space, range.clone(), reverse, view.timestamp()),
            range,
            stored: ScanReply {
                entries: Entries::new(),
                is_complete: self.buffer.is_new(space),
            },
            consumed: 0,
        }
    }

    /// Returns up to `max_rows` further rows, and none only at the end.
    pub async fn next_batch(&mut self, cursor: &mut Cursor, max_rows: usize) -> Result<Entries> {
        let (max_rows, is_tracked) = (max_rows.max(1), self.tracks(&cursor.view));
        if !cursor.routing.is_empty() {
            cursor.source.restrict(&self.database, &cursor.routing);
            for routing in cursor.routing.drain(..).filter(|_| is_tracked) {
                self.reads.add_routing(cursor.space, routing);
            }
        }
        while !cursor.is_finished {
            if cursor.consumed == cursor.stored.entries.len() && !cursor.stored.is_complete {
                cursor.stored = cursor.source.next(&self.database, max_rows).await?;
                cursor.consumed = 0;
            }
            let (batch, covered) = self.merge_batch(cursor, max_rows)?;
            if is_tracked {
                self.reads.add_range(cursor.space, covered);
            }
            if !batch.is_empty() {
                return Ok(batch);
            }
        }
        Ok(Entries::new())
    }

    /// Takes rows from the fetched ones and the own writes among them. Also returns the range that this covered.
    fn merge_batch(&mut self, cursor: &mut Cursor, max_rows: usize) -> Result<(Entries, KeyRange)> {
        let Cursor {
            range,
            stored,
            consumed,
            reverse,
            ..
        } = cursor;
        let reverse = *reverse;

        // Stored rows are known only up to the last one that was fetched.
        let (known, rest) = match stored.entries.keys().next_back() {
            Some(last) if !stored.is_complete => {
                let mut rest = range.clone();
                (split_off_through(&mut rest, last, reverse), rest)
            }
            _ => (range.clone(), KeyRange::ALL),
        };
        let log = self.buffer.logs.get_mut(&cursor.space);
        let own = log.map(|log| log.sorted(log.length_before(cursor.view.step), &known, reverse));
        let mut own = own.transpose()?;

        let mut batch = Entries::new();
        let has_own = own.as_ref().is_some_and(|own| own.peek().is_some());
        if !has_own && *consumed == 0 && stored.entries.len() <= max_rows {
            batch = std::mem::take(&mut stored.entries);
        }
        loop {
            let next_own = own.as_ref().and_then(|own| own.peek());
            let next_stored =
                (*consumed < stored.entries.len()).then(|| stored.entries.get(*consumed));
            let order = match (next_own, next_stored) {
                (None, None) => break,
                _ if batch.len() >= max_rows || batch.bytes() >= BATCH_BYTES => {
                    let covered = split_off_through(range, batch.key(batch.len() - 1), reverse);
                    return Ok((batch, covered));
                }
                (Some((own_key, _)), Some((stored_key, _))) if reverse => stored_key.cmp(own_key),
                (Some((own_key, _)), Some((stored_key, _))) => own_key.cmp(stored_key),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
            };
            let row = match order {
                Ordering::Greater => next_stored,
                _ => next_own.and_then(|(key, value)| Some((key, value?))),
            };
            if let Some((key, value)) = row {
                batch.push(key, value);
            }
            *consumed += usize::from(order.is_ge());
            if let Some(own) = own.as_mut().filter(|_| order.is_le()) {
                own.advance()?;
            }
        }
        cursor.is_finished = stored.is_complete;
        *range = rest;
        Ok((batch, known))
    }
}
