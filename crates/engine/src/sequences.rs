//! Sequences. They advance outside transactions, in blocks that are durable before they are used.
//!
//! Each node takes its own blocks from the one stored position. A block is a single value unless the last
//! was used up quickly, so a quiet sequence counts in order whichever node asks, and a busy one seldom
//! waits for a commit. `setval` moves the catalog's stamp, at which every node checks its block again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use albireo_schema::Sequence;
use albireo_txn::Database;
use albireo_types::{CommitTs, Error, Oid, Result, SqlState};
use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::catalog::{Key, SPACE, decode, encode};
use crate::session::Context;
use crate::store::{Access, is_transient};

/// A block that lasts less than this is followed by a larger one, and any other by a smaller.
const BRIEF_BLOCK: Duration = Duration::from_millis(100);
const BLOCK_FACTOR: i64 = 4;
const LARGEST_BLOCK: i64 = 16384;
/// A block takes at most one part in this many of the values that are left, so other nodes get theirs.
const BLOCKS_LEFT: i128 = 64;
/// A change that a new leader spoiled is made again, unless it has taken this long already.
const RETRY_LIMIT: Duration = Duration::from_secs(5);

/// A sequence's OID and generation.
type Id = (Oid, u64);

pub(crate) struct Sequences {
    database: Database,
    blocks: Mutex<HashMap<Id, Arc<tokio::sync::Mutex<Option<Block>>>>>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Position {
    value: i64,
    /// Whether `value` was given out, or is the next to be.
    called: bool,
    /// How often `setval` was called.
    resets: u64,
}

struct Block {
    /// The last value that was given out.
    value: i64,
    /// What this node stored: the block's last value.
    end: Position,
    size: i64,
    taken: Instant,
    /// The catalog's stamp when the block was last known to be valid.
    stamp: CommitTs,
}

impl Sequences {
    pub fn new(database: &Database) -> Self {
        Self {
            database: database.clone(),
            blocks: Mutex::default(),
        }
    }

    pub fn next(&self, context: &Context, sequence: &Sequence) -> Result<i64> {
        let (access, id) = (&context.access, (sequence.oid, sequence.generation));
        let stamp = context.view.catalog_stamp();
        let slot = self.blocks.lock().entry(id).or_default().clone();
        let mut slot = access.wait(async { Ok(slot.lock().await) })?;
        if let Some(block) = slot.as_mut().filter(|block| block.value != block.end.value)
            && (block.stamp >= stamp
                || self
                    .stored(access, id)?
                    .is_some_and(|stored| stored.resets == block.end.resets))
        {
            block.stamp = block.stamp.max(stamp);
            block.value += sequence.increment;
            return Ok(block.value);
        }
        let size = match slot.take() {
            Some(last) if last.taken.elapsed() < BRIEF_BLOCK => last.size * BLOCK_FACTOR,
            Some(last) => last.size / BLOCK_FACTOR,
            None => 1,
        };
        let size = size.clamp(1, LARGEST_BLOCK);
        let mut value = 0;
        let end = self.change(access, id, |stored| {
            let stored = stored.unwrap_or(Position {
                value: sequence.start,
                called: false,
                resets: 0,
            });
            value = following(sequence, stored)?;
            Ok(Position {
                value: block_end(sequence, value, size),
                called: true,
                ..stored
            })
        })?;
        *slot = Some(Block {
            value,
            end,
            size,
            taken: Instant::now(),
            stamp,
        });
        Ok(value)
    }

    pub fn set(
        &self,
        access: &Access,
        sequence: &Sequence,
        value: i64,
        called: bool,
    ) -> Result<()> {
        if !(sequence.min..=sequence.max).contains(&value) {
            let message = format!(
                "setval: value {value} is out of bounds for sequence \"{}\" ({}..{})",
                sequence.name, sequence.min, sequence.max
            );
            return Err(Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message));
        }
        let id = (sequence.oid, sequence.generation);
        let slot = self.blocks.lock().entry(id).or_default().clone();
        let mut slot = access.wait(async { Ok(slot.lock().await) })?;
        *slot = None;
        self.change(access, id, |stored| {
            let resets = stored.map_or(0, |stored| stored.resets) + 1;
            Ok(Position {
                value,
                called,
                resets,
            })
        })
        .map(drop)
    }

    /// Gives back the rest of each block that no other node has taken one after, so that a clean restart
    /// skips no value.
    pub fn give_back_unused(&self, access: &Access) -> Result<()> {
        let blocks = std::mem::take(&mut *self.blocks.lock());
        for (id, slot) in blocks {
            let block = access.wait(async { Ok(slot.lock().await.take()) })?;
            if let Some(Block { value, end, .. }) =
                block.filter(|block| block.value != block.end.value)
            {
                self.try_change(access, id, &mut |stored| {
                    Ok((stored == Some(end)).then_some(Position { value, ..end }))
                })?;
            }
        }
        Ok(())
    }

    fn stored(&self, access: &Access, (oid, generation): Id) -> Result<Option<Position>> {
        let access = access.aside(&self.database);
        let key = Key::Sequence(oid, generation).bytes();
        let stored = access.get(&access.start_statement()?, SPACE, &key)?;
        stored.map(|stored| decode(&stored)).transpose()
    }

    /// Making a change twice only skips values. The caller's own transaction has no unknown outcome.
    fn change(
        &self,
        access: &Access,
        id: Id,
        mut change: impl FnMut(Option<Position>) -> Result<Position>,
    ) -> Result<Position> {
        let started = Instant::now();
        loop {
            match self.try_change(access, id, &mut |stored| change(stored).map(Some)) {
                Ok(Some(position)) => return Ok(position),
                Err(error) if !is_transient(&error) => return Err(error),
                Err(error) if started.elapsed() > RETRY_LIMIT => {
                    return Err(Error::new(
                        SqlState::SERIALIZATION_FAILURE,
                        error.message.clone(),
                    ));
                }
                _ => {}
            }
        }
    }

    fn try_change(
        &self,
        access: &Access,
        (oid, generation): Id,
        change: &mut dyn FnMut(Option<Position>) -> Result<Option<Position>>,
    ) -> Result<Option<Position>> {
        let access = access.aside(&self.database);
        let key = Key::Sequence(oid, generation).bytes();
        let stored = access.lock(&access.start_statement()?, SPACE, &key)?.value;
        let old: Option<Position> = stored.map(|stored| decode(&stored)).transpose()?;
        let Some(new) = change(old)? else {
            return Ok(None);
        };
        access.put(SPACE, &key, &encode(&new)?)?;
        if new.resets != old.map_or(0, |old| old.resets) {
            access.transaction().changes_catalog();
        }
        access.commit().map(|()| Some(new))
    }
}

/// The last of at most `size` values from `first`. A block never wraps around.
fn block_end(sequence: &Sequence, first: i64, size: i64) -> i64 {
    let limit = if sequence.increment > 0 {
        sequence.max
    } else {
        sequence.min
    };
    let (first, increment) = (i128::from(first), i128::from(sequence.increment));
    let left = (i128::from(limit) - first) / increment;
    (first + increment * (left / BLOCKS_LEFT).min((size - 1).into())) as i64
}

fn following(sequence: &Sequence, position: Position) -> Result<i64> {
    if !position.called {
        return Ok(position.value);
    }
    let next = position.value.checked_add(sequence.increment);
    if let Some(next) = next.filter(|next| (sequence.min..=sequence.max).contains(next)) {
        return Ok(next);
    }
    let (end_name, end, other_end) = if sequence.increment > 0 {
        ("maximum", sequence.max, sequence.min)
    } else {
        ("minimum", sequence.min, sequence.max)
    };
    if sequence.cycle {
        return Ok(other_end);
    }
    let message = format!(
        "nextval: reached {end_name} value of sequence \"{}\" ({end})",
        sequence.name
    );
    Err(Error::new(
        SqlState::SEQUENCE_GENERATOR_LIMIT_EXCEEDED,
        message,
    ))
}
