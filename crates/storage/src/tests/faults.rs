//! Corrupt files, full disks and crashes give errors that name them.

use std::fs;
use std::ops::ControlFlow;
use std::sync::Arc;

use albireo_types::{CommitTs, SqlState};

use super::{ROWS, SHARD, open, read, try_open, write};
use crate::*;

#[test]
fn a_corrupt_table_file_fails_reads_and_the_health_check() {
    let directory = tempfile::tempdir().unwrap();
    let store = open(directory.path());
    for key in 0..5000 {
        write(
            &store,
            ROWS,
            &key.to_string(),
            Some(&format!("value {key}")),
            1,
        );
    }
    store.flush().unwrap();
    drop(store);
    let files = SystemDisk.list(&directory.path().join("rocksdb")).unwrap();
    let tables = files
        .iter()
        .filter(|path| path.extension().is_some_and(|name| name == "sst"));
    let largest = tables
        .max_by_key(|path| path.metadata().unwrap().len())
        .unwrap();
    let mut contents = fs::read(largest).unwrap();
    let middle = contents.len() / 2;
    contents[middle] ^= 1;
    fs::write(largest, &contents).unwrap();

    let store = open(directory.path());
    store.check_health().unwrap();
    let visit = |_: &[u8], _: Version<'_>| Ok(ControlFlow::Continue(()));
    let error = store
        .scan(ROWS, &KeyRange::ALL, false, CommitTs(1), visit)
        .unwrap_err();
    assert_eq!(error.state, SqlState::DATA_CORRUPTED);
    assert_eq!(
        store.check_health().unwrap_err().state,
        SqlState::DATA_CORRUPTED
    );
    let mut export = store.export(SHARD, &Bounds::whole(ROWS.dataspace)).unwrap();
    assert!(std::iter::from_fn(|| export.next_chunk().transpose()).any(|chunk| chunk.is_err()));
    drop((export, store));

    // Nobody reads the damage this time, but a compaction meets it.
    let store = open(directory.path());
    write(&store, ROWS, "0", Some("new"), 2);
    store.flush().unwrap();
    store.db().compact_range(None::<&[u8]>, None::<&[u8]>);
    assert_eq!(
        store.check_health().unwrap_err().state,
        SqlState::DATA_CORRUPTED
    );
    drop(store);

    fs::write(largest, &contents[..middle]).unwrap();
    assert_eq!(
        try_open(directory.path()).err().unwrap().state,
        SqlState::DATA_CORRUPTED
    );
}

#[test]
fn a_faulty_disk_fails_only_its_own_store() {
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (disk, settings) = (VolatileDisk::default(), StoreSettings::for_memory(1 << 28));
    let open = |index: usize| {
        Store::open(directories[index].path(), &settings, Arc::new(disk.clone())).unwrap()
    };
    let (faulty, sound) = (open(0), open(1));
    let mut writes = Entries::new();
    writes.push(b"key", b"value");
    for (fault, state) in [
        (DiskFault::Full, SqlState::DISK_FULL),
        (DiskFault::Broken, SqlState::IO_ERROR),
    ] {
        disk.set_fault(directories[0].path(), Some(fault));
        let staged = faulty.stage_chunk(&mut faulty.batch(), (SHARD, LoadId(1), 0), ROWS, &writes);
        for outcome in [staged, faulty.flush(), faulty.check_health()] {
            assert_eq!(outcome.unwrap_err().state, state);
        }
        assert_eq!(
            disk.list(directories[0].path()).is_ok(),
            fault == DiskFault::Full
        );
        sound.flush().and(sound.check_health()).unwrap();
    }
    disk.set_fault(directories[0].path(), None);
    faulty.flush().unwrap();
}

#[test]
fn a_directory_is_opened_once() {
    let directory = tempfile::tempdir().unwrap();
    let _store = open(directory.path());
    assert_eq!(
        try_open(directory.path()).err().unwrap().state,
        SqlState::OBJECT_IN_USE
    );
}

#[test]
fn the_horizon_that_was_used_outlives_a_crash() {
    let directory = tempfile::tempdir().unwrap();
    let store = open(directory.path());
    write(&store, ROWS, "key", Some("old"), 1);
    write(&store, ROWS, "key", Some("new"), 5);
    store.flush().unwrap();
    store.advance_horizon(CommitTs(5));
    store
        .db()
        .compact_range_cf(&store.inner.families.history, None::<&[u8]>, None::<&[u8]>);
    drop(store);

    // Either the version is still there, or the store knows that it may not be.
    let store = open(directory.path());
    let is_refused = store.check_readable(CommitTs(1)).is_err();
    assert!(is_refused || read(&store, ROWS, "key", 1).as_deref() == Some("old"));
    store.advance_horizon(CommitTs(5));
    store.collect_garbage(ROWS).unwrap();
    drop(store);
    assert_eq!(open(directory.path()).horizon(), CommitTs(5));
}
