//! Estimates of size, the keys that halve a shard, and memory that stores share.

use std::sync::Arc;

use albireo_types::{CommitTs, DataspaceId, StorageId};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{ROWS, open, read, space, write};
use crate::*;

const ROW_BYTES: u64 = 128;

/// Writes rows that do not compress.
fn fill(store: &Store, space: Keyspace, keys: impl Iterator<Item = Vec<u8>>, at: u64) {
    let mut random = StdRng::seed_from_u64(at);
    let mut batch = store.batch();
    for key in keys {
        let value: [u128; 6] = random.random();
        let value = value.map(u128::to_le_bytes);
        batch
            .put_version(space, &key, Some(value.as_flattened()), CommitTs(at))
            .unwrap();
    }
    batch.write().unwrap();
}

fn numbers(count: u64) -> impl Iterator<Item = Vec<u8>> {
    // Crowded at the low end, so that the middle of the range is far from the middle of the rows.
    (0..count).map(|number| number.pow(3).to_be_bytes().to_vec())
}

fn below(dataspace: DataspaceId, end: Vec<u8>) -> Bounds {
    let range = KeyRange {
        start: Vec::new(),
        end: Some(end),
    };
    Bounds { dataspace, range }
}

fn assert_about(bytes: u64, rows: u64) {
    let ratio = bytes as f64 / (rows * ROW_BYTES) as f64;
    assert!(
        (0.75..1.25).contains(&ratio),
        "{bytes} bytes for {rows} rows"
    );
}

#[test]
fn sizes_and_middles_are_about_right_before_and_after_a_flush() {
    let directory = tempfile::tempdir().unwrap();
    let store = open(directory.path());
    let dataspace = DataspaceId(1);
    let rows = Keyspace { dataspace, ..ROWS };
    let index = Keyspace {
        dataspace,
        storage: StorageId(2),
        kind: KeyspaceKind::LocalIndex,
    };
    let whole = Bounds::whole(dataspace);
    assert_eq!(
        (store.bytes_in(&whole), store.middle_key(&whole).unwrap()),
        (0, None)
    );
    fill(&store, rows, numbers(1), 1);
    assert_about(store.bytes_in(&whole), 1);
    assert_eq!(store.middle_key(&whole).unwrap(), None);

    fill(&store, rows, numbers(24_000), 2);
    fill(&store, index, numbers(6000), 2);
    for at in 3..5 {
        fill(&store, rows, numbers(5000), at);
        assert_about(store.bytes_in(&whole), 30_000);
        let half = below(dataspace, store.middle_key(&whole).unwrap().unwrap());
        assert_about(
            store.digest(rows, &half, CommitTs(at)).unwrap().rows * ROW_BYTES,
            12_000,
        );
        assert_about(store.bytes_in(&half), 15_000);
        assert_about(store.slice_bytes(index, &half), 3000);
        store.flush().unwrap();
    }
}

#[test]
fn the_default_dataspace_splits_between_tables_unless_one_is_most_of_it() {
    for rows in [100, 11_000] {
        let directory = tempfile::tempdir().unwrap();
        let store = open(directory.path());
        let whole = Bounds::whole(DataspaceId::DEFAULT);
        let (index, large) = (space(2, KeyspaceKind::Index), space(3, KeyspaceKind::Rows));
        fill(&store, ROWS, numbers(rows), 1);
        fill(&store, index, numbers(rows * 3 / 2), 1);
        assert_eq!(
            store.middle_key(&whole).unwrap().unwrap(),
            2_u64.to_be_bytes()
        );
        fill(&store, large, numbers(rows * 10), 1);
        let middle = store.middle_key(&whole).unwrap().unwrap();
        assert!(middle.len() > 8 && middle.starts_with(&3_u64.to_be_bytes()));
    }
}

#[test]
fn stores_share_memory_but_not_records() {
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let settings = StoreSettings {
        memory: StoreMemory::new(8 << 20, 32 << 20),
        max_index_families: 2,
        small_import_bytes: 0,
    };
    let open = |index: usize| {
        Store::open(directories[index].path(), &settings, Arc::new(SystemDisk)).unwrap()
    };
    let (first, second) = (open(0), open(1));
    write(&first, ROWS, "key", Some("first"), 1);
    assert_eq!(read(&second, ROWS, "key", 1), None);
    assert_eq!(read(&first, ROWS, "key", 1).as_deref(), Some("first"));

    // Each family stays under the size at which it would flush by itself.
    let value = "x".repeat(100_000);
    for space in [
        ROWS,
        space(2, KeyspaceKind::Index),
        space(3, KeyspaceKind::Index),
    ] {
        (0..60).for_each(|key| write(&first, space, &key.to_string(), Some(&value), 2));
    }
    assert!(settings.memory.memtable_usage() > 16 << 20);
    let is_released = |at| {
        first.advance_horizon(CommitTs(at));
        std::thread::sleep(std::time::Duration::from_millis(10));
        settings.memory.memtable_usage() < 8 << 20
    };
    assert!((2..3000).any(is_released));
}
