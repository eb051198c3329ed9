//! Stories about a whole one-node database, whose rows are numbers under numeric keys.

mod bulk;
mod durability;
mod isolation;
mod locking;
mod model;

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use albireo_storage::VolatileDisk;
use albireo_types::{Result, SqlState, StorageId};
use tempfile::TempDir;

use crate::Isolation::{ReadCommitted, RepeatableRead, Serializable};
use crate::*;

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

/// Commits of more rows than this take the bulk path, in several chunks.
const INLINE_ROWS: usize = 40;

struct Node {
    database: Database,
    disk: VolatileDisk,
    directory: TempDir,
}

impl Node {
    async fn start() -> Node {
        Node::open(tempfile::tempdir().unwrap()).await
    }

    async fn with_rows(rows: &[(u32, i64)]) -> Node {
        let node = Node::start().await;
        node.set_all(rows.iter().copied()).await;
        node
    }

    async fn open(directory: TempDir) -> Node {
        let disk = VolatileDisk::default();
        let mut settings = test_support::settings(directory.path());
        settings.disk = Arc::new(disk.clone());
        settings.bulk = BulkSettings {
            inline_rows: INLINE_ROWS,
            inline_bytes: 1 << 20,
            chunk_bytes: 2 << 10,
        };
        settings.log.segment_bytes = 16 << 10;
        settings.log.checkpoint_bytes = 64 << 10;
        // The previous owner's threads let go of the row store a moment after it is dropped.
        let deadline = Instant::now() + Duration::from_secs(20);
        loop {
            match Database::open(settings.clone()).await {
                Ok(database) => {
                    return Node {
                        database,
                        disk,
                        directory,
                    };
                }
                Err(error) if error.message.contains("LOCK") && Instant::now() < deadline => {
                    pause().await
                }
                Err(error) => panic!("{error}"),
            }
        }
    }

    /// Loses the memtables and every unsynced write, and starts again.
    async fn crash(self) -> Node {
        // The story may have cut it already.
        let _ = self.disk.cut_power();
        drop(self.database);
        Node::open(self.directory).await
    }

    fn begin(&self, isolation: Isolation) -> Transaction {
        self.database.begin(isolation)
    }

    async fn set_all(&self, rows: impl IntoIterator<Item = (u32, i64)>) {
        let mut transaction = self.begin(ReadCommitted);
        for (key, value) in rows {
            transaction.set(key, Some(value)).await.unwrap();
        }
        transaction.commit().await.unwrap();
    }

    async fn rows(&self) -> Vec<(u32, i64)> {
        self.begin(ReadCommitted).rows().await
    }
}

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

/// Starts a request, and checks that it has to wait.
async fn blocked<F: Future>(request: F) -> Pin<Box<F>> {
    let mut request = Box::pin(request);
    assert!(futures::poll!(&mut request).is_pending());
    request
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
        let view = self.start_statement().await.unwrap();
        let mut cursor = self.scan(&view, space, range, false);
        let mut rows = Vec::new();
        loop {
            let batch = self.next_batch(&mut cursor, 100).await.unwrap();
            if batch.is_empty() {
                return rows;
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
