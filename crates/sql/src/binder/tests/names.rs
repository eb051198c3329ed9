//! The names and types of results and parameters.

use albireo_expr::Expr;
use albireo_schema::Relation;
use albireo_types::{ColumnId, FormatSettings, Type, text};
use itertools::Itertools;

use super::{Arc, Fixture};
use crate::plan::Op;

/// The value of a constant expression.
#[track_caller]
fn value(expr: &str) -> String {
    let Op::Project { exprs, .. } = Fixture::new().query(&format!("SELECT {expr}")).root.op else {
        panic!("no select list");
    };
    let (expr, format): (&Expr, _) = (&exprs[0].1, FormatSettings::default());
    match expr.eval_constant(&format, &[]).unwrap() {
        value if value.is_null() => "null".to_owned(),
        value => text::to_string(&value, expr.ty(), &format),
    }
}

#[test]
fn operators_bind_as_in_postgresql() {
    let cases = [
        ("-2 ^ 2", "4"),
        ("2*-3", "-6"),
        ("1<-1", "f"),
        ("1 << 2 + 1", "8"),
        ("'a' || 1 + 2", "a3"),
        ("'ab' ~ 'a' || 'b'", "trueb"),
        ("NOT 1 = 2 IS NULL", "t"),
        ("1 IS DISTINCT FROM 2 AND false", "f"),
        ("2 OPERATOR(pg_catalog.*) 3 + 1", "8"),
        ("2 BETWEEN SYMMETRIC 3 AND 1", "t"),
        ("'a' NOT LIKE ALL (ARRAY['b', 'c'])", "t"),
        ("(1, NULL) < (2, NULL)", "t"),
        ("(NULL, 1) < (1, 2)", "null"),
        ("(1, 2, 3) <= (1, 2, 3)", "t"),
        ("1 NOT IN (2, NULL)", "null"),
    ];
    for (expr, expected) in cases {
        assert_eq!(value(expr), expected, "{expr}");
    }
}

#[test]
fn literals_read_as_in_postgresql() {
    let cases = [
        ("0x1F + 1_000", "1031"),
        ("'it''s' -- more\n 'x'", "it'sx"),
        (r"E'\x41\101\u00e9\'\uD83D\uDE00'", "AAé'😀"),
        (r"U&'\0061\+000062\\'", r"ab\"),
        ("$q$a$$b$q$ /* a /* nested */ comment */", "a$$b"),
        ("'abc'::char", "a"),
        ("char 'abc'", "abc"),
        ("interval '90' minute", "01:30:00"),
        ("substring('hello' FOR 2 FROM 2)", "el"),
        ("trim(LEADING 'x' FROM 'xax')", "ax"),
    ];
    for (expr, expected) in cases {
        assert_eq!(value(expr), expected, "{expr}");
    }
}

#[test]
fn results_have_postgresql_s_names_and_types() {
    let cases = [
        (
            "SELECT -2147483648, 2147483648, 1e2, 'a'",
            "?column? integer, ?column? bigint, ?column? numeric, ?column? text",
        ),
        (
            "SELECT a::text, 1::int8, (SELECT b), 1 top FROM t",
            "a text, int8 bigint, b text, top integer",
        ),
        (
            "SELECT CASE WHEN true THEN 1 ELSE d END, CASE 1 WHEN 1 THEN 1 END FROM t",
            "d numeric, case integer",
        ),
        (
            "SELECT c, coalesce(c, c), g[1] FROM t",
            "c character varying(5), coalesce character varying(5), g integer",
        ),
        (
            "SELECT * FROM u JOIN (SELECT 1 AS a, 2.5 AS id) s USING (id)",
            "id numeric, a integer, z text, a integer",
        ),
        (
            "SELECT * FROM generate_series(1, 2) WITH ORDINALITY n",
            "n integer, ordinality bigint",
        ),
        (
            "SELECT 1 AS n UNION SELECT '2' UNION SELECT 2.5",
            "n numeric",
        ),
        (
            "VALUES (1, NULL), (2::int8, NULL)",
            "column1 bigint, column2 text",
        ),
        ("DELETE FROM u RETURNING old.z, new.a", "z text, a integer"),
    ];
    let fixture = Fixture::new();
    for (sql, expected) in cases {
        assert_eq!(fixture.columns(sql), expected, "{sql}");
    }
}

#[test]
fn parameters_take_their_types_from_their_places() {
    let cases = [
        (
            "SELECT $1, $2 + 1 FROM t WHERE c = $3 LIMIT $4",
            "text, integer, text, bigint",
        ),
        (
            "SELECT 1 FROM t WHERE a = ANY ($1) AND $2 BETWEEN e AND e",
            "integer[], date",
        ),
        (
            "SELECT $1 IN (SELECT id FROM u), a IN ($2, $3) FROM t",
            "bigint, integer, integer",
        ),
        (
            "INSERT INTO t (c, d) SELECT $1, $2",
            "character varying, numeric",
        ),
        ("SELECT $1 BETWEEN 1 AND 2.5", "integer"),
        ("UPDATE u SET a = $2 WHERE id = $1", "bigint, integer"),
    ];
    let fixture = Fixture::new();
    for (sql, expected) in cases {
        assert_eq!(
            fixture.bind(sql).unwrap().parameters.iter().join(", "),
            expected,
            "{sql}"
        );
    }
    let declared = fixture.bind_with("SELECT $1 + $2", &[None, Some(Type::FLOAT8)]);
    assert_eq!(declared.unwrap().parameters, [Type::FLOAT8; 2]);
}

#[test]
fn a_view_keeps_its_meaning_when_its_table_changes() {
    let mut fixture = Fixture::new();
    fixture.create("CREATE VIEW v AS SELECT * FROM u NATURAL JOIN (SELECT 'x' AS added) s");
    let Some(Relation::Table(table)) = fixture.catalog.search(&["public".to_owned()], "u") else {
        panic!("no table");
    };
    let mut table = (**table).clone();
    let mut added = table.columns[1].clone();
    (added.id, added.name) = (ColumnId(3), "added".to_owned());
    table.columns.push(added);
    table.name = "renamed".to_owned();
    let oid = table.oid;
    fixture
        .catalog
        .put_relation(Relation::Table(Arc::new(table)));
    assert_eq!(
        fixture.columns("TABLE v"),
        "id bigint, a integer, z text, added text"
    );
    assert!(
        fixture
            .query("TABLE v")
            .uses
            .iter()
            .any(|used| used.relation == oid)
    );
}

#[test]
fn a_subquery_reads_outer_columns_only_through_its_inputs() {
    let query = Fixture::new()
        .query("SELECT (SELECT (SELECT t.a + max(t.id) + u.a) FROM u) FROM t GROUP BY a");
    for subquery in query.subqueries.iter().flatten() {
        assert_eq!(
            subquery.plan.free_vars().iter().collect_vec(),
            subquery.inputs.iter().copied().sorted().collect_vec()
        );
    }
    assert!(query.root.free_vars().is_empty());
    assert!(
        query
            .root
            .any(&mut |plan| matches!(&plan.op, Op::Aggregate(node) if node.aggregates.len() == 1))
    );
}

#[test]
fn qualified_names_split_like_identifiers() {
    assert_eq!(
        crate::parse_qualified_name(r#"Public."A.b""#).unwrap(),
        ["public", "A.b"]
    );
    assert_eq!(crate::parse_qualified_name("order").unwrap(), ["order"]);
    assert!(crate::parse_qualified_name("a b").is_err());
}
