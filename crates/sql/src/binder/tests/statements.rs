//! DDL and utility statements.

use albireo_schema::{Compression, IndexRole, ShardBy, ShardMethod};
use albireo_types::{ColumnId, Type, Value};
use itertools::Itertools;

use super::{Fixture, check_outcomes};
use crate::{Control, CopyHeader, CreateTable, Ddl, IsolationLevel, Statement};

#[track_caller]
fn table(sql: &str) -> CreateTable {
    match Fixture::new().ddl(sql) {
        Ddl::CreateTable(table) => *table,
        other => panic!("not a table: {other:?}"),
    }
}

#[test]
fn a_table_gathers_its_constraints() {
    let table = table(
        "CREATE TABLE x (n bigserial UNIQUE, key int CHECK (key > 0 /* why */), UNIQUE (key), PRIMARY KEY (key))",
    );
    let roles = table.indexes.iter().map(|index| index.role).collect_vec();
    assert_eq!(roles, [IndexRole::PrimaryKey, IndexRole::UniqueConstraint]);
    assert!(table.columns.iter().all(|new| new.column.not_null));
    assert_eq!(
        table.columns[0].sequence.as_ref().unwrap().options.ty,
        Type::INT8
    );
    assert_eq!(table.checks[0].condition.sql, "key > 0");
    assert_eq!(
        table.checks[0].condition.columns,
        [("key".to_owned(), ColumnId(1))]
    );
}

#[test]
fn table_options_are_typed() {
    let options = table(
        "CREATE TABLE x (a text, b int) WITH (fillfactor=100, compression = 'lz4', order_by = 'b, a',
           shard_by = 'list(b)', shard_values = '1, 2; 3')",
    )
    .options;
    assert_eq!(options.compression, Compression::Lz4);
    assert_eq!(options.order_by, [ColumnId(1), ColumnId(0)]);
    let values = vec![(Value::Int(1), 0), (Value::Int(2), 0), (Value::Int(3), 1)];
    assert_eq!(
        options.shard_by,
        Some(ShardBy {
            columns: vec![ColumnId(1)],
            method: ShardMethod::List { values, rest: 2 }
        })
    );
}

#[test]
fn bad_definitions_are_refused() {
    check_outcomes(
        "42701 CREATE TABLE x (a int, a int)
        42P16 CREATE TABLE x (a int PRIMARY KEY, b int ^PRIMARY KEY)
        22P02 CREATE TABLE x (a int DEFAULT ^'x')
        0A000 CREATE TABLE x (a int CHECK (^(SELECT true)))
        22023 CREATE TABLE x (a int) WITH (nope = 1)
        22023 CREATE TABLE x (a int) WITH (shards = 4)
        22023 CREATE TABLE x (a int) WITH (shard_by = 'range(a)', split_at = '2, 1')
        22023 CREATE TABLE x (a int) WITH (shard_by = 'hash(a)', colocate_with = 't')
        42703 CREATE TABLE x (a int) WITH (shard_by = 'hash(b)')
        22023 CREATE SEQUENCE s AS smallint START 40000
        42809 DROP VIEW t
        ok CREATE TABLE IF NOT EXISTS t (a nope)
        42601 COPY t TO STDOUT (FORMAT csv, ^FORMAT csv)
        22023 COPY t TO STDOUT (FORMAT csv, DELIMITER '\"')",
    );
}

#[test]
fn both_spellings_of_copy_options_agree() {
    let format = |options: &str| match Fixture::new()
        .statement(&format!("COPY u (z, a) TO STDOUT {options}"))
    {
        Statement::Copy(copy) => copy.format,
        other => panic!("not COPY: {other:?}"),
    };
    let old = format("WITH DELIMITER AS ';' NULL 'N' CSV HEADER FORCE QUOTE a");
    let new = format("(FORMAT csv, DELIMITER ';', NULL 'N', HEADER on, FORCE_QUOTE (a))");
    assert_eq!(format!("{old:?}"), format!("{new:?}"));
    assert_eq!((new.delimiter, new.header), (b';', CopyHeader::Present));
    assert_eq!(new.csv.unwrap().force_quote, [false, true]);
}

#[test]
fn a_script_is_split_at_semicolons() {
    let script =
        "; BEGIN ISOLATION LEVEL SERIALIZABLE, READ ONLY;; SET LOCAL a.B TO On, -1, 'X;' -- end";
    let [begin, set] = <[_; 2]>::try_from(crate::parse(script).unwrap()).unwrap();
    assert_eq!(set.text(), "SET LOCAL a.B TO On, -1, 'X;'");
    assert!(
        matches!(begin.control(), Some(Control::Begin { modes, start: false })
        if modes.isolation == Some(IsolationLevel::Serializable) && modes.read_only == Some(true))
    );
    assert!(
        matches!(set.control(), Some(Control::Set { name, values, local: true })
        if name == "a.b" && *values == ["on", "-1", "X;"])
    );
}
