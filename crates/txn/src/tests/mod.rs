//! Stories about whole databases, whose rows are numbers under numeric keys. Most are told twice: on one node with
//! one shard, and on three nodes with the table in several.

/// Makes two tests of each story, one for each [`Shape`].
macro_rules! on_each_shape {
    ($($story:ident),* $(,)?) => {
        $(mod $story {
            use crate::tests::Shape;

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn on_one_node() {
                super::$story(Shape::OneShard).await
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn on_three_nodes() {
                super::$story(Shape::Spread).await
            }
        })*
    };
}

mod bulk;
mod columns;
mod durability;
mod faults;
mod fixture;
mod isolation;
mod locking;
mod model;
mod relocking;
mod sharding;
mod unanswered;

use std::time::Duration;

use albireo_types::{Result, SqlState, StorageId};

use crate::Isolation::{ReadCommitted, RepeatableRead, Serializable};
use crate::test_support::eventually;
use crate::*;
use fixture::{Fixture, Shape};

const TABLE: Keyspace = Keyspace {
    dataspace: DEFAULT_DATASPACE,
    storage: StorageId(1),
    kind: KeyspaceKind::Rows,
};
const INDEX: Keyspace = Keyspace {
    dataspace: DEFAULT_DATASPACE,
    storage: StorageId(2),
    kind: KeyspaceKind::Index,
};

const REFUSED: Option<SqlState> = Some(SqlState::SERIALIZATION_FAILURE);

async fn pause() {
    tokio::time::sleep(Duration::from_millis(2)).await;
}

fn number(bytes: &[u8]) -> i64 {
    i64::from_be_bytes(bytes.try_into().unwrap())
}

fn decode(entries: &Entries) -> impl Iterator<Item = (u32, i64)> {
    entries
        .iter()
        .map(|(key, value)| (u32::from_be_bytes(key.try_into().unwrap()), number(value)))
}

fn entries(rows: impl IntoIterator<Item = (u32, i64)>) -> Entries {
    let mut entries = Entries::new();
    for (key, value) in rows {
        entries.push(&key.to_be_bytes(), &value.to_be_bytes());
    }
    entries
}

fn keys(range: std::ops::Range<u32>) -> KeyRange {
    KeyRange {
        start: range.start.to_be_bytes().to_vec(),
        end: Some(range.end.to_be_bytes().to_vec()),
    }
}

fn state<T>(result: Result<T>) -> Option<SqlState> {
    result.err().map(|error| error.state)
}

/// One statement each.
impl Transaction {
    async fn value(&mut self, key: u32) -> Option<i64> {
        let view = self.start_statement().await.unwrap();
        self.get(&view, TABLE, &key.to_be_bytes())
            .await
            .unwrap()
            .map(|value| number(&value))
    }

    async fn rows(&mut self) -> Vec<(u32, i64)> {
        self.rows_in(TABLE, KeyRange::ALL).await
    }

    async fn rows_in(&mut self, space: Keyspace, range: KeyRange) -> Vec<(u32, i64)> {
        self.try_rows_in(space, range).await.unwrap()
    }

    async fn try_rows_in(&mut self, space: Keyspace, range: KeyRange) -> Result<Vec<(u32, i64)>> {
        let view = self.start_statement().await?;
        let mut cursor = self.scan(&view, space, range, false);
        let mut rows = Vec::new();
        loop {
            let batch = self.next_batch(&mut cursor, 100).await?;
            if batch.is_empty() {
                return Ok(rows);
            }
            rows.extend(decode(&batch));
        }
    }

    async fn lock_key(
        &mut self,
        key: u32,
        mode: LockMode,
        wait: WaitPolicy,
    ) -> Result<Option<Locked>> {
        let view = self.start_statement().await?;
        self.lock(&view, TABLE, &key.to_be_bytes(), mode, wait)
            .await
    }

    async fn lock_for_update(&mut self, key: u32) -> Result<Locked> {
        Ok(self
            .lock_key(key, LockMode::Update, WaitPolicy::Block)
            .await?
            .unwrap())
    }

    async fn set(&mut self, key: u32, value: Option<i64>) -> Result<()> {
        self.lock_for_update(key).await?;
        match value {
            Some(value) => self.put(TABLE, &key.to_be_bytes(), &value.to_be_bytes()),
            None => self.delete(TABLE, &key.to_be_bytes()),
        }
    }

    async fn add(&mut self, key: u32, amount: i64) -> Result<()> {
        let value = self
            .lock_for_update(key)
            .await?
            .value
            .map_or(0, |value| number(&value));
        self.put(TABLE, &key.to_be_bytes(), &(value + amount).to_be_bytes())
    }

    async fn insert(
        &mut self,
        rows: impl IntoIterator<Item = (u32, i64)>,
    ) -> Result<Option<usize>> {
        self.start_statement().await?;
        self.insert_many(TABLE, &entries(rows), true).await
    }
}
