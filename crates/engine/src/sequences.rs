//! Sequences. They advance outside transactions, in blocks that are durable before they are used.

use std::sync::Arc;

use albireo_schema::Sequence;
use albireo_txn::Database;
use albireo_types::{Error, Oid, Result, SqlState};
use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::catalog::{Key, SPACE, decode, encode};
use crate::fiber;
use crate::store::Access;

/// A crash skips the rest of a block. Blocks double, so a busy sequence seldom waits for the disk and a
/// quiet one skips little.
const FIRST_BLOCK: i64 = 32;
const LARGEST_BLOCK: i64 = 16384;

type Slot = Arc<tokio::sync::Mutex<Option<Cached>>>;

pub(crate) struct Sequences {
    database: Database,
    /// By OID and generation.
    slots: Mutex<HashMap<(Oid, u64), Slot>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Position {
    value: i64,
    /// Whether `value` was given out, or is the next to be.
    called: bool,
}

struct Cached {
    position: Position,
    /// How many more values the stored position covers.
    reserved: i64,
    block: i64,
}

impl Sequences {
    pub fn new(database: &Database) -> Self {
        Self {
            database: database.clone(),
            slots: Mutex::default(),
        }
    }

    pub fn next(&self, sequence: &Sequence) -> Result<i64> {
        self.with_cached(sequence, |cached| {
            let value = following(sequence, cached.position)?;
            // After wrapping around, the stored position says nothing about the values to come.
            let wrapped = (value < cached.position.value) != (sequence.increment < 0);
            if cached.reserved == 0 || (wrapped && cached.position.called) {
                let span = i128::from(sequence.increment) * i128::from(cached.block - 1);
                let last =
                    (i128::from(value) + span).clamp(sequence.min.into(), sequence.max.into());
                self.store(
                    (sequence.oid, sequence.generation),
                    Position::given(last as i64),
                )?;
                cached.reserved = cached.block;
                cached.block = (cached.block * 2).min(LARGEST_BLOCK);
            }
            cached.reserved -= 1;
            cached.position = Position::given(value);
            Ok(value)
        })
    }

    pub fn set(&self, sequence: &Sequence, value: i64, called: bool) -> Result<()> {
        if !(sequence.min..=sequence.max).contains(&value) {
            let message = format!(
                "setval: value {value} is out of bounds for sequence \"{}\" ({}..{})",
                sequence.name, sequence.min, sequence.max
            );
            return Err(Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message));
        }
        self.with_cached(sequence, |cached| {
            let position = Position { value, called };
            self.store((sequence.oid, sequence.generation), position)?;
            *cached = Cached::at(position);
            Ok(())
        })
    }

    /// Gives back the unused parts of blocks, so that a clean restart skips no value.
    pub fn save_exact_positions(&self) -> Result<()> {
        let slots = self.slots.lock().clone();
        for (id, slot) in slots {
            if let Some(cached) = fiber::wait(slot.lock()).as_mut()
                && cached.reserved > 0
            {
                cached.reserved = 0;
                self.store(id, cached.position)?;
            }
        }
        Ok(())
    }

    fn with_cached<T>(
        &self,
        sequence: &Sequence,
        work: impl FnOnce(&mut Cached) -> Result<T>,
    ) -> Result<T> {
        let id = (sequence.oid, sequence.generation);
        let slot = self.slots.lock().entry(id).or_default().clone();
        let mut slot = fiber::wait(slot.lock());
        match &mut *slot {
            Some(cached) => work(cached),
            None => work(slot.insert(Cached::at(self.stored(sequence)?))),
        }
    }

    fn stored(&self, sequence: &Sequence) -> Result<Position> {
        let access = Access::internal(&self.database);
        let key = Key::Sequence(sequence.oid, sequence.generation).bytes();
        match access.get(&access.start_statement()?, SPACE, &key)? {
            Some(stored) => decode(&stored),
            None => Ok(Position {
                value: sequence.start,
                called: false,
            }),
        }
    }

    fn store(&self, (oid, generation): (Oid, u64), position: Position) -> Result<()> {
        let access = Access::internal(&self.database);
        let key = Key::Sequence(oid, generation).bytes();
        access.lock(&access.start_statement()?, SPACE, &key)?;
        access.put(SPACE, &key, &encode(&position)?)?;
        access.commit()
    }
}

impl Position {
    fn given(value: i64) -> Self {
        Self {
            value,
            called: true,
        }
    }
}

impl Cached {
    fn at(position: Position) -> Self {
        Self {
            position,
            reserved: 0,
            block: FIRST_BLOCK,
        }
    }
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
