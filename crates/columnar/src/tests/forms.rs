//! What scans promise to fast operators.

use std::ops::Bound;
use std::sync::Arc;

use albireo_types::column::Layout;
use albireo_types::{ColumnId, Numeric, Type, Value};
use arrow::array::AsArray;

use super::{Node, SPACE, Writes, manual, puts, table};
use crate::{ColumnSettings, Predicate, Scan, Test};

fn kept(scan: &Scan, column: usize, test: Test) -> usize {
    scan.morsels(&[Predicate { column, test }]).len()
}

#[test]
fn arrays_come_in_the_cheapest_form_from_memory_and_from_disk() {
    let table = table(&[
        Type::TEXT,
        Type::NUMERIC,
        Type::NUMERIC.with_modifiers(&[30, 2]).unwrap(),
    ]);
    let settings = manual(400);
    let price = |key: u32| Value::Numeric(Numeric::from_scaled(key.into(), 2));
    let mut node = Node::new(&settings, &table);
    node.load(
        1,
        &puts(0..1000, |key| {
            vec![
                Value::text(["b", "c", "a"][key as usize % 3]),
                price(key),
                price(key),
            ]
        }),
    );
    for _ in 0..2 {
        let scan = node.check(&table, 1, &Writes::new());
        assert!(scan.sorted_by_key() && scan.columns()[0].ascending);
        assert_eq!(scan.columns()[2].layout, Layout::Decimal64 { scale: 2 });
        assert_eq!(scan.columns()[3].layout, Layout::Decimal64 { scale: 2 });
        assert_eq!(scan.distinct_values(1), 3);
        let morsel = scan.morsels(&[]).swap_remove(0);
        let text = morsel.column(1).unwrap();
        let values: Vec<_> = text
            .as_any_dictionary()
            .values()
            .as_string_view()
            .iter()
            .flatten()
            .collect();
        assert_eq!(values, ["a", "b", "c"]);
        assert!(morsel.live().is_none());
        assert!(Arc::ptr_eq(&text, &morsel.column(1).unwrap()));
        node.store.flush().unwrap();
        node = Node::open(node.crash(), &settings, &table).unwrap();
    }

    let nan = || Value::Numeric(Numeric::NAN);
    let scan = node.check(&table, 1, &puts([5], |_| vec![Value::Null, nan(), nan()]));
    assert_eq!(scan.columns()[3].layout, Layout::Encoded);
}

#[test]
fn bounds_and_bloom_filters_prune() {
    let table = table(&[Type::INT4, Type::TEXT]);
    let node = Node::new(&manual(4000), &table);
    let scattered = |key: u32| i64::from(key) * 7919 % 100_003;
    let name = |key: u32| Value::text(scattered(key).to_string());
    node.load(
        1,
        &puts(0..8000, |key| vec![Value::Int(scattered(key)), name(key)]),
    );
    let scan = node.scan(&table, 1, &Writes::new());
    assert_eq!(scan.morsels(&[]).len(), 8);
    assert_eq!(
        kept(
            &scan,
            0,
            Test::Range(
                Bound::Excluded(Value::Int(999)),
                Bound::Excluded(Value::Int(3000))
            )
        ),
        2
    );
    assert_eq!(kept(&scan, 0, Test::IsNull), 0);
    assert_eq!(
        kept(&scan, 1, Test::In(vec![Value::Int(scattered(4321))])),
        1
    );
    assert_eq!(kept(&scan, 2, Test::In(vec![name(4321)])), 1);
    assert_eq!(kept(&scan, 1, Test::In(vec![Value::Float(-1.0)])), 8);
}

#[test]
fn order_by_clusters_a_segment() {
    let mut table = table(&[Type::INT4]);
    table.options.order_by = vec![ColumnId(1)];
    let node = Node::new(&manual(400), &table);
    node.load(1, &puts(0..400, |key| vec![Value::Int((key % 4).into())]));
    let scan = node.check(&table, 1, &Writes::new());
    assert!(scan.columns()[1].ascending && !scan.sorted_by_key());
    assert_eq!(kept(&scan, 1, Test::In(vec![Value::Int(2)])), 1);
}

#[test]
fn a_second_scan_reuses_the_resolved_tail() {
    let table = table(&[]);
    let node = Node::new(&manual(4000), &table);
    let first_array = |at| {
        node.scan(&table, at, &Writes::new()).morsels(&[])[0]
            .column(0)
            .unwrap()
    };
    node.commit(1, &puts(0..100, |_| vec![]));
    let before = first_array(1);
    node.commit(2, &puts([200], |_| vec![]));
    assert!(Arc::ptr_eq(&before, &first_array(2)));
}

#[test]
fn memory_stays_within_the_cache_bound() {
    let table = table(&[Type::TEXT]);
    let node = Node::new(
        &ColumnSettings {
            cache_bytes: 50_000,
            ..manual(400)
        },
        &table,
    );
    node.load(
        1,
        &puts(0..4000, |key| vec![Value::text(format!("{key:040}"))]),
    );
    node.check(&table, 1, &Writes::new());
    assert!(
        (10_000..=50_000).contains(&node.memory.used()),
        "{}",
        node.memory.used()
    );
    node.columns.forget(SPACE).unwrap();
    node.columns.copies.context.remove_retired(true).unwrap();
    assert_eq!((node.memory.used(), node.files().len()), (0, 0));
}
