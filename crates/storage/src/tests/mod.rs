mod bounds;
mod faults;
mod shards;
mod sizes;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_types::{CommitTs, DataspaceId, ShardId, SqlState, StorageId};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::*;

const ROWS: Keyspace = space(1, KeyspaceKind::Rows);
const SHARD: ShardId = ShardId(1);

const fn space(storage: u64, kind: KeyspaceKind) -> Keyspace {
    Keyspace {
        dataspace: DataspaceId(0),
        storage: StorageId(storage),
        kind,
    }
}

fn try_open(directory: &Path) -> albireo_types::Result<Store> {
    let settings = StoreSettings {
        max_index_families: 2,
        // Imports then come partly as batches and partly as files.
        small_import_bytes: 256,
        ..StoreSettings::for_memory(256 << 20)
    };
    Store::open(directory, &settings, Arc::new(SystemDisk))
}

fn open(directory: &Path) -> Store {
    try_open(directory).unwrap()
}

fn write(store: &Store, space: Keyspace, key: &str, value: Option<&str>, at: u64) {
    let mut batch = store.batch();
    batch
        .put_version(
            space,
            key.as_bytes(),
            value.map(str::as_bytes),
            CommitTs(at),
        )
        .unwrap();
    batch.write().unwrap();
}

fn read(store: &Store, space: Keyspace, key: &str, at: u64) -> Option<String> {
    let value = store.get(space, key.as_bytes(), CommitTs(at)).unwrap();
    value.map(|value| String::from_utf8(value.to_vec()).unwrap())
}

fn scan(store: &Store, reverse: bool, at: u64) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut rows = Vec::new();
    let visit = |key: &[u8], version: Version<'_>| {
        rows.push((key.to_vec(), version.value.to_vec()));
        Ok(ControlFlow::Continue(()))
    };
    store
        .scan(ROWS, &KeyRange::ALL, reverse, CommitTs(at), visit)
        .unwrap();
    rows
}

fn stage(store: &Store, load: u64, writes: &[(&str, Option<&str>)]) {
    let mut entries = Entries::new();
    for (key, value) in writes {
        entries.push_write(key.as_bytes(), value.map(str::as_bytes));
    }
    let mut batch = store.batch();
    store
        .stage_chunk(&mut batch, (SHARD, LoadId(load), 0), ROWS, &entries)
        .unwrap();
    batch.write().unwrap();
}

/// The keys are made of bytes that need escaping, and many are prefixes of others.
#[test]
fn every_snapshot_above_the_horizon_matches_a_model() {
    let directory = tempfile::tempdir().unwrap();
    let store = open(directory.path());
    let mut random = StdRng::seed_from_u64(1);
    let mut states = vec![BTreeMap::<Vec<u8>, Vec<u8>>::new()];
    for at in 1..=300_u64 {
        let mut writes = BTreeMap::new();
        for _ in 0..random.random_range(1..20) {
            let length = random.random_range(0..4);
            let key: Vec<u8> = (0..length)
                .map(|_| [0, 1, 0xff][random.random_range(0..3)])
                .collect();
            writes.insert(
                key,
                random.random_bool(0.7).then(|| at.to_be_bytes().to_vec()),
            );
        }
        let mut entries = Entries::new();
        writes
            .iter()
            .for_each(|(key, value)| entries.push_write(key, value.as_deref()));

        let mut batch = store.batch();
        let kind = random.random_range(0..20);
        if kind < 2 {
            let mut staging = store.batch();
            store
                .stage_chunk(&mut staging, (SHARD, LoadId(at), 0), ROWS, &entries)
                .unwrap();
            staging.write().unwrap();
        }
        match kind {
            0 => drop(
                store
                    .commit_load(&mut batch, LoadId(at), CommitTs(at))
                    .unwrap(),
            ),
            1 => {
                store.discard_load(&mut batch, LoadId(at)).unwrap();
                writes.clear();
            }
            _ => {
                for (key, value) in entries.writes() {
                    batch.put_version(ROWS, key, value, CommitTs(at)).unwrap();
                }
            }
        }
        batch.write().unwrap();

        let mut state = states[states.len() - 1].clone();
        for (key, value) in writes {
            match value {
                Some(value) => state.insert(key, value),
                None => state.remove(&key),
            };
        }
        states.push(state);
        if at % 50 == 0 {
            store.advance_horizon(CommitTs(at - random.random_range(0..20)));
            store.collect_garbage(ROWS).unwrap();
        }

        let snapshot = random.random_range(store.horizon().0..=at);
        let mut expected: Vec<_> = states[snapshot as usize].clone().into_iter().collect();
        assert_eq!(
            scan(&store, false, snapshot),
            expected,
            "at {snapshot} of {at}"
        );
        for key in entries.keys() {
            let found = store.get(ROWS, key, CommitTs(at)).unwrap();
            assert_eq!(
                found.as_deref(),
                states[at as usize].get(key).map(Vec::as_slice)
            );
        }
        expected.reverse();
        assert_eq!(
            scan(&store, true, snapshot),
            expected,
            "at {snapshot} of {at}"
        );

        let mut replayed = states[snapshot as usize].clone();
        for change in store
            .changes(&[ROWS], CommitTs(snapshot), CommitTs(at))
            .unwrap()
        {
            assert_eq!(
                change.value.as_ref(),
                states[change.committed.0 as usize].get(&change.key)
            );
            match change.value {
                Some(value) => replayed.insert(change.key, value),
                None => replayed.remove(&change.key),
            };
        }
        assert_eq!(
            replayed, states[at as usize],
            "replay from {snapshot} to {at}"
        );
    }
}

#[test]
fn reads_are_right_while_later_commits_arrive() {
    let directory = tempfile::tempdir().unwrap();
    let store = open(directory.path());
    let applied = AtomicU64::new(0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for at in 1..=3000_u64 {
                let mut batch = store.batch();
                for key in [b"a", b"b"] {
                    batch
                        .put_version(ROWS, key, Some(at.to_string().as_bytes()), CommitTs(at))
                        .unwrap();
                }
                batch.write().unwrap();
                applied.store(at, Ordering::SeqCst);
            }
        });
        let mut at = 0;
        while at < 3000 {
            at = applied.load(Ordering::SeqCst);
            let expected = (at > 0).then(|| at.to_string());
            assert_eq!(read(&store, ROWS, "a", at), expected);
            let values: Vec<_> = scan(&store, false, at)
                .into_iter()
                .map(|(_, value)| value)
                .collect();
            assert_eq!(
                values,
                expected.map_or(Vec::new(), |value| vec![value.into_bytes(); 2])
            );
        }
    });
}

#[test]
fn garbage_goes_once_the_horizon_and_the_pins_allow() {
    let directory = tempfile::tempdir().unwrap();
    let store = open(directory.path());
    write(&store, ROWS, "kept", Some("old"), 1);
    write(&store, ROWS, "gone", Some("old"), 1);
    store.flush().unwrap();
    write(&store, ROWS, "kept", Some("new"), 2);
    write(&store, ROWS, "gone", None, 2);

    let pin = store.pin(CommitTs(1));
    assert_eq!(store.advance_horizon(CommitTs(5)), CommitTs(1));
    store.collect_garbage(ROWS).unwrap();
    assert_eq!(store.stored_versions(ROWS).unwrap(), 4);
    assert_eq!(read(&store, ROWS, "gone", 1).as_deref(), Some("old"));

    drop(pin);
    store.advance_horizon(CommitTs(5));
    store.collect_garbage(ROWS).unwrap();
    assert_eq!(store.stored_versions(ROWS).unwrap(), 1);
    assert_eq!(read(&store, ROWS, "gone", 5), None);
    assert_eq!(
        store.check_readable(CommitTs(4)).unwrap_err().state,
        SqlState::SNAPSHOT_TOO_OLD
    );
    assert!(store.changes(&[ROWS], CommitTs(4), CommitTs(9)).is_err());
}

#[test]
fn a_crash_returns_every_family_to_the_last_flush() {
    let directory = tempfile::tempdir().unwrap();
    let index = space(2, KeyspaceKind::Index);
    let store = open(directory.path());
    for (at, value) in [(1, "flushed"), (2, "lost")] {
        write(&store, ROWS, "key", Some(value), at);
        write(&store, index, "key", Some(value), at);
        let mut batch = store.batch();
        batch.put_metadata(Metadata::Shards, b"applied", value.as_bytes());
        batch.write().unwrap();
        if at == 1 {
            store.flush().unwrap();
        }
    }
    assert_eq!(
        store
            .flushed_metadata(Metadata::Shards, b"applied")
            .unwrap()
            .unwrap(),
        b"flushed"
    );
    drop(store);

    let store = open(directory.path());
    assert_eq!(
        store
            .metadata(Metadata::Shards, b"applied")
            .unwrap()
            .unwrap(),
        b"flushed"
    );
    assert_eq!(read(&store, ROWS, "key", 9).as_deref(), Some("flushed"));
    assert_eq!(read(&store, index, "key", 9).as_deref(), Some("flushed"));
}

#[test]
fn indexes_beyond_the_cap_share_a_family_and_stay_there() {
    let directory = tempfile::tempdir().unwrap();
    let indexes = [2, 3, 4, 5].map(|storage| space(storage, KeyspaceKind::Index));
    let store = open(directory.path());
    for index in indexes {
        write(&store, index, "key", Some(&index.storage.0.to_string()), 1);
    }
    assert_eq!(store.index_family_count(), 2);
    let mut batch = store.batch();
    batch.drop_keyspace(indexes[0]).unwrap();
    batch.drop_keyspace(indexes[2]).unwrap();
    batch.write().unwrap();
    store.flush().unwrap();
    drop(store);

    let store = open(directory.path());
    write(&store, indexes[3], "other", Some("x"), 2);
    assert_eq!(store.index_family_count(), 1);
    let values = indexes.map(|index| read(&store, index, "key", 2));
    assert_eq!(values, [None, Some("3".into()), None, Some("5".into())]);
}

#[test]
fn a_load_whose_commit_was_cut_short_is_finished_by_repeating_it() {
    let directory = tempfile::tempdir().unwrap();
    let store = open(directory.path());
    write(&store, ROWS, "a", Some("old"), 1);
    write(&store, ROWS, "b", Some("old"), 1);
    stage(
        &store,
        7,
        &[("a", Some("new")), ("b", None), ("c", Some("new"))],
    );
    assert_eq!(read(&store, ROWS, "a", 9).as_deref(), Some("old"));
    assert_eq!(store.staged_loads(SHARD).unwrap(), [LoadId(7)]);
    store
        .commit_load(&mut store.batch(), LoadId(7), CommitTs(5))
        .unwrap();
    drop(store);

    let store = open(directory.path());
    let mut batch = store.batch();
    let chunks = store
        .commit_load(&mut batch, LoadId(7), CommitTs(5))
        .unwrap();
    batch.write().unwrap();
    assert_eq!(
        (chunks[0].inserted, chunks[0].updated, chunks[0].deleted),
        (1, 1, 1)
    );
    let values = |at| ["a", "b", "c"].map(|key| read(&store, ROWS, key, at).unwrap_or_default());
    assert_eq!(values(4), ["old", "old", ""]);
    assert_eq!(values(5), ["new", "", "new"]);
    assert_eq!(store.staged_loads(SHARD).unwrap(), []);
}

#[test]
fn a_load_whose_file_is_missing_does_not_commit() {
    let directory = tempfile::tempdir().unwrap();
    let store = open(directory.path());
    stage(&store, 7, &[("a", Some("new"))]);
    std::fs::remove_file(directory.path().join("staging/7-0.newest")).unwrap();
    let error = store
        .commit_load(&mut store.batch(), LoadId(7), CommitTs(5))
        .unwrap_err();
    assert_eq!(error.state, SqlState::DATA_CORRUPTED);
}

#[test]
fn the_many_files_of_a_large_update_are_compacted_together() {
    let directory = tempfile::tempdir().unwrap();
    let store = open(directory.path());
    // The chunks of the second load end at other keys than those of the first.
    for (load, chunk_keys) in [(1, 50), (2, 47)] {
        let keys: Vec<u32> = (0..3000).collect();
        let mut batch = store.batch();
        for (keys, sequence) in keys.chunks(chunk_keys).zip(0..) {
            let mut writes = Entries::new();
            for key in keys {
                writes.push(&key.to_be_bytes(), &[load as u8]);
            }
            let name = (SHARD, LoadId(load), sequence);
            store.stage_chunk(&mut batch, name, ROWS, &writes).unwrap();
        }
        batch.write().unwrap();
        let mut batch = store.batch();
        store
            .commit_load(&mut batch, LoadId(load), CommitTs(load))
            .unwrap();
        batch.write().unwrap();
    }
    store.db().wait_for_compact(&Default::default()).unwrap();

    // Each file takes a number: 188 were moved in, and compacting them one by one would make some 60 more.
    let files = store.db().live_files().unwrap();
    let number = |name: &str| {
        name.trim_matches(|c: char| !c.is_ascii_digit())
            .parse::<u64>()
    };
    let last = files.iter().map(|file| number(&file.name).unwrap()).max();
    assert!(last < Some(188 + 45), "{last:?}");
    assert!(
        scan(&store, false, 1)
            .iter()
            .all(|(_, value)| *value == [1])
    );
    assert_eq!(scan(&store, false, 2).len(), 3000);
}

#[test]
fn an_unknown_format_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    drop(open(directory.path()));
    std::fs::write(directory.path().join("FORMAT"), "albireo row store 1\n").unwrap();
    let error = try_open(directory.path()).err().unwrap();
    assert!(error.message.contains("unknown format version"), "{error}");
}

#[test]
fn a_power_cut_keeps_only_what_was_synced() {
    let directory = tempfile::tempdir().unwrap();
    let (kept, unnamed) = (
        directory.path().join("kept"),
        directory.path().join("unnamed"),
    );
    let disk = VolatileDisk::default();
    disk.replace(&kept, b"durable").unwrap();
    let file = disk.open(&kept).unwrap();
    file.set_size(4).unwrap();
    file.write_at(5, b"lost").unwrap();
    assert_eq!(disk.read(&kept).unwrap(), b"dura\0lost");
    disk.create(&unnamed).unwrap().sync().unwrap();

    disk.cut_power().unwrap();
    assert!(file.sync().is_err());
    assert_eq!(SystemDisk.read(&kept).unwrap(), b"durable");
    assert!(!unnamed.exists());
}
