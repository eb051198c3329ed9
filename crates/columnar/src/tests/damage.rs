//! Damaged files, lost files, and formats from other releases.

use std::fs;

use albireo_storage::Metadata;
use albireo_types::{Result, SqlState, Type, Value};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{Node, SPACE, Writes, manual, puts, table};
use crate::{ColumnSettings, Predicate, Test};

fn text(key: u32) -> Vec<Value> {
    vec![Value::text(format!("row {key}"))]
}

#[test]
fn damage_at_rest_is_repaired_before_a_scan_sees_it() {
    let (table, settings) = (table(&[Type::TEXT]), manual(64));
    let mut random = StdRng::seed_from_u64(1);
    let mut node = Node::new(&settings, &table);
    node.load(1, &puts(0..100, text));
    for round in 2..40 {
        node.columns.compact(SPACE).unwrap();
        node.store.flush().unwrap();
        let victim = node.files().swap_remove(0);
        let directory = node.crash();
        let mut contents = fs::read(&victim).unwrap();
        let place = random.random_range(0..contents.len());
        match round % 8 {
            0 => fs::remove_file(&victim).unwrap(),
            1 => fs::write(&victim, &contents[..place]).unwrap(),
            _ => {
                contents[place] ^= 1 << random.random_range(0..8);
                fs::write(&victim, contents).unwrap();
            }
        }
        node = Node::open(directory, &settings, &table).unwrap();
        node.commit(
            round,
            &puts((0..100).step_by(7), |key| text(key + round as u32)),
        );
        let scan = node.check(&table, round, &Writes::new());
        let wanted = Predicate {
            column: 1,
            test: Test::In(text(5)),
        };
        assert!(
            scan.into_rows(&[wanted])
                .any(|row| row.unwrap()[1..] == text(5))
        );
        assert_eq!(node.columns.scans_from_rows(), 0);
    }
}

#[test]
fn damage_under_an_open_scan_fails_it_and_spares_the_next() {
    let table = table(&[Type::TEXT]);
    let node = Node::new(
        &ColumnSettings {
            cache_bytes: 0,
            ..manual(64)
        },
        &table,
    );
    node.load(1, &puts(0..50, text));
    let scan = node.scan(&table, 1, &Writes::new());
    let victim = node.files().swap_remove(0);
    fs::write(&victim, vec![0; fs::read(&victim).unwrap().len()]).unwrap();

    let error = scan.into_rows(&[]).collect::<Result<Vec<_>>>().unwrap_err();
    assert_eq!(error.state, SqlState::DATA_CORRUPTED);
    node.check(&table, 1, &Writes::new());
    node.columns.compact(SPACE).unwrap();
    assert_eq!(node.columns.scans_from_rows(), 0);
    assert!(!victim.exists());
}

#[test]
fn scans_go_on_when_no_file_can_be_written() {
    let table = table(&[Type::TEXT]);
    let node = Node::new(&manual(64), &table);
    node.disk.cut_power().unwrap();
    node.commit(1, &puts(0..200, text));
    node.check(&table, 1, &Writes::new());
    assert!(node.columns.flush(SPACE).is_err());
    node.load(2, &puts(100..300, text));
    node.check(&table, 2, &Writes::new());
}

#[test]
fn a_file_whose_manifest_was_lost_in_a_crash_is_removed() {
    let (table, settings) = (table(&[Type::TEXT]), manual(64));
    let node = Node::new(&settings, &table);
    node.commit(1, &puts(0..5, text));
    node.store.flush().unwrap();
    node.columns.flush(SPACE).unwrap();
    assert_eq!(node.files().len(), 1);

    let node = Node::open(node.crash(), &settings, &table).unwrap();
    assert_eq!(node.files().len(), 0);
    assert_eq!(node.check(&table, 1, &Writes::new()).rows(), 5);
}

#[test]
fn an_unknown_format_version_is_refused() {
    let (table, settings) = (table(&[]), manual(64));
    let node = Node::new(&settings, &table);
    let mut batch = node.store.batch();
    batch.put_metadata(
        Metadata::Columns,
        &[&SPACE.prefix()[..], &[0; 9]].concat(),
        &[99, 0, 0],
    );
    batch.write().unwrap();
    node.store.flush().unwrap();
    let error = Node::open(node.crash(), &settings, &table).err().unwrap();
    assert_eq!(
        error.message,
        "the column copy has unknown format version 99"
    );
}
