//! Range scans: stored rows merged with the transaction's own writes.

use std::cmp::Ordering;

use albireo_shard::{Scan, ScanReply};
use albireo_storage::{Entries, KeyRange, Keyspace};
use albireo_types::Result;

use crate::transaction::{ReadView, Transaction};

/// A batch of own writes ends with the row that takes it past this size.
const BATCH_BYTES: usize = 1 << 20;

/// A scan's place. It holds no lock and no iterator, so it may stay open for as long as its transaction.
pub struct Cursor {
    view: ReadView,
    /// Its range is what has not been returned yet.
    request: Scan,
    /// Stored rows that were fetched, of which the first `consumed` were returned or overwritten.
    stored: ScanReply,
    consumed: usize,
    is_finished: bool,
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
            is_finished: range.is_empty(),
            request: Scan {
                space,
                range,
                reverse,
                at: view.timestamp(),
                max_rows: 0,
            },
            stored: ScanReply {
                entries: Entries::new(),
                is_complete: self.buffer.is_new(space),
            },
            consumed: 0,
        }
    }

    /// Returns up to `max_rows` further rows, and none only at the end.
    pub async fn next_batch(&mut self, cursor: &mut Cursor, max_rows: usize) -> Result<Entries> {
        let space = cursor.request.space;
        cursor.request.max_rows = max_rows.max(1);
        while !cursor.is_finished {
            if cursor.consumed == cursor.stored.entries.len() && !cursor.stored.is_complete {
                cursor.stored = self.database.route(space)?.scan(&cursor.request).await?;
                cursor.consumed = 0;
            }
            let (batch, covered) = self.merge_batch(cursor);
            if self.tracks(&cursor.view) {
                self.reads.add_range(space, covered);
            }
            if !batch.is_empty() {
                return Ok(batch);
            }
        }
        Ok(Entries::new())
    }

    /// Takes rows from the fetched ones and the own writes among them. Also returns the range that this covered.
    fn merge_batch(&mut self, cursor: &mut Cursor) -> (Entries, KeyRange) {
        let Cursor {
            view,
            request,
            stored,
            consumed,
            is_finished,
        } = cursor;
        let (reverse, max_rows) = (request.reverse, request.max_rows);

        // Stored rows are known only up to the last one that was fetched.
        let mut rest = request.range.clone();
        let known = match stored
            .entries
            .keys()
            .next_back()
            .filter(|_| !stored.is_complete)
        {
            Some(last) => split_off_through(&mut rest, last, reverse),
            None => std::mem::take(&mut rest),
        };
        let log = self.buffer.logs.get_mut(&request.space);
        let own = log.map(|log| log.sorted(log.length_before(view.step), &known, reverse));
        let mut own = own.into_iter().flatten().peekable();

        let mut batch = Entries::new();
        if own.peek().is_none() && *consumed == 0 && stored.entries.len() <= max_rows {
            batch = std::mem::take(&mut stored.entries);
        }
        loop {
            let next_stored =
                (*consumed < stored.entries.len()).then(|| stored.entries.get(*consumed));
            let order = match (own.peek(), next_stored) {
                (None, None) => break,
                _ if batch.len() >= max_rows || batch.bytes() >= BATCH_BYTES => {
                    let covered =
                        split_off_through(&mut request.range, batch.key(batch.len() - 1), reverse);
                    return (batch, covered);
                }
                (Some((own_key, _)), Some((stored_key, _))) if reverse => stored_key.cmp(own_key),
                (Some((own_key, _)), Some((stored_key, _))) => (*own_key).cmp(stored_key),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
            };
            *consumed += usize::from(order.is_ge());
            let row = match order {
                Ordering::Greater => next_stored,
                _ => own.next().and_then(|(key, value)| Some((key, value?))),
            };
            if let Some((key, value)) = row {
                batch.push(key, value);
            }
        }
        *is_finished = stored.is_complete;
        request.range = rest;
        (batch, known)
    }
}
