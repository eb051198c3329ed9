//! Sealing and merging keep the copy small, and old snapshots whole.

use std::ops::ControlFlow;
use std::thread;
use std::time::Duration;

use albireo_storage::KeyRange;
use albireo_types::{CommitTs, Type, Value};

use super::{Node, SPACE, Writes, assert_scan, manual, puts, table};
use crate::ColumnSettings;
use crate::manifest::{self, Record};

#[test]
fn endless_updates_leave_few_segments_and_no_log() {
    let table = table(&[Type::INT4]);
    let node = Node::new(&manual(256), &table);
    node.load(1, &puts(0..500, |_| vec![Value::Int(0)]));
    for at in 2..200 {
        let keys = (0..20).map(|index| (at * 31 + index * 97) % 500);
        node.commit(at.into(), &puts(keys, |_| vec![Value::Int(at.into())]));
        node.store.advance_horizon(CommitTs(at.into()));
        node.columns.copies.get(SPACE).upkeep().unwrap();
        let segments = node.columns.segments();
        assert!(segments.len() <= 14, "{segments:?}");
        assert!(segments.iter().map(|segment| segment.rows).sum::<u64>() < 700);
    }
    node.columns.compact(SPACE).unwrap();
    let segments = node.columns.segments();
    assert!(
        segments.len() <= 3 && segments.iter().all(|segment| segment.deleted_rows == 0),
        "{segments:?}"
    );
    assert_eq!(node.files().len(), segments.len());
    let no_log = |key: manifest::Key, _: &[u8]| {
        assert_ne!(key.record, Record::Log);
        Ok(ControlFlow::Continue(()))
    };
    manifest::scan(&node.store, &KeyRange::ALL, no_log).unwrap();
    node.check(&table, 199, &Writes::new());
}

#[test]
fn old_snapshots_outlive_compaction_without_reading_the_whole_row_store() {
    let table = table(&[Type::INT4]);
    let node = Node::new(
        &ColumnSettings {
            cache_bytes: 0,
            ..manual(256)
        },
        &table,
    );
    node.load(1, &puts(0..100, |_| vec![Value::Int(0)]));
    let first = node.scan(&table, 1, &Writes::new());
    for at in 2..6 {
        node.commit(at, &puts(0..10, |_| vec![Value::Int(at as i64)]));
    }
    node.commit(6, &(5..50).map(|key| (key, None)).collect());
    node.columns.compact(SPACE).unwrap();
    assert_eq!(node.columns.segments()[0].rows, 55);
    for at in 0..=6 {
        node.check(&table, at, &Writes::new());
    }
    assert_scan(&first, &node.expected(&table, 1, &Writes::new()));
    assert_eq!(node.columns.scans_from_rows(), 0);
}

#[test]
fn the_background_thread_seals_a_quiet_tail() {
    let table = table(&[]);
    let node = Node::new(
        &ColumnSettings {
            seal_after: Duration::ZERO,
            ..ColumnSettings::default()
        },
        &table,
    );
    node.commit(1, &puts(0..3, |_| vec![]));
    let is_sealed = |_| {
        thread::sleep(Duration::from_millis(10));
        !node.columns.segments().is_empty()
    };
    assert!((0..6000).any(is_sealed));
    assert_eq!(node.columns.segments()[0].rows, 3);
}

#[test]
fn an_insert_that_shares_a_timestamp_with_a_load_around_it_counts_once() {
    let table = table(&[]);
    let node = Node::new(&manual(256), &table);
    node.load(1, &puts([1, 3, 5, 7], |_| vec![]));
    node.commit(1, &puts([2], |_| vec![]));
    assert_eq!(node.check(&table, 1, &Writes::new()).rows(), 5);
}
