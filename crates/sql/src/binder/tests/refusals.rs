//! Errors, with PostgreSQL's SQLSTATEs and positions.

use super::check_outcomes;

#[test]
fn other_dialects_are_syntax_errors() {
    check_outcomes(
        "42601 SELECT TOP ^1 a FROM t
        42601 SELECT a FROM t QUALIFY ^a = 1
        42601 SELECT a FROM t LIMIT 1, 2
        42601 SELECT try_cast(1 ^AS int)
        42601 SELECT ^[1, 2]
        42601 SELECT a, ^FROM t
        42601 SELECT 1 < 2 ^< 3
        42601 SELECT 'é', ^1a
        42601 SELECT * FROM (SELECT 1 + ^) x
        42601 SELECT * FROM t JOIN u
        42601 SELECT * FROM t GROUP BY ALL
        42601 SELECT * FROM t FETCH FIRST 1
        42601 SELECT * FROM (DELETE FROM u RETURNING 1) x
        42601 INSERT ^t VALUES (1)
        42601 UPDATE t SET a = 1 ^LIMIT 1
        42601 CREATE TABLE x (a int ^AUTO_INCREMENT)
        42601 CREATE TABLE x (^select int)
        ok SELECT 1 qualify, 2 AS from FROM t format, u set, current_date
        ok INSERT INTO u (WITH k AS (SELECT 1) TABLE k) RETURNING id
        ok INSERT INTO u TABLE u
        ok SELECT substring(b SIMILAR 'a' ESCAPE '#') FROM t
        ok SELECT a FROM t OFFSET 1 ROW FETCH NEXT (1 + 1) ROWS ONLY",
    );
}

#[test]
fn what_we_lack_is_unsupported() {
    check_outcomes(
        "0A000 GRANT SELECT ON t TO public
        0A000 CREATE FUNCTION f() RETURNS int AS $$ SELECT 1; $$ LANGUAGE sql
        0A000 MERGE INTO t USING u ON true WHEN MATCHED THEN DO NOTHING
        0A000 SELECT * FROM t TABLESAMPLE system (1)
        0A000 SELECT a INTO x FROM t
        0A000 SELECT '1'::jsonb
        0A000 SELECT b COLLATE \"de_DE\" FROM t
        0A000 SELECT ctid FROM t
        0A000 UPDATE t SET g[1] = 1
        0A000 INSERT INTO u VALUES (1) ON CONFLICT (lower(z)) DO NOTHING
        0A000 CREATE TEMP TABLE x (a int)
        0A000 CREATE TABLE x (a int REFERENCES t)
        0A000 CREATE TABLE x (a int UNIQUE DEFERRABLE)
        0A000 CREATE TABLE x (a int) WITH (ttl = '1 day')
        0A000 CREATE INDEX ON t (a) WHERE a > 0
        0A000 CREATE INDEX ON t USING gin (g)
        0A000 ALTER TABLE t RENAME TO x
        0A000 COPY t TO 'file'
        0A000 COPY t FROM STDIN (FORMAT binary)
        0A000 EXPLAIN (FORMAT json) SELECT 1
        0A000 VACUUM FULL",
    );
}

#[test]
fn names_must_be_in_scope_and_unambiguous() {
    check_outcomes(
        "42703 SELECT 'é', ^nope FROM t
        42702 SELECT ^a FROM t, u
        42P01 SELECT ^t.a FROM t x
        42P01 SELECT 1 FROM t, (SELECT ^t.a) x
        42P01 SELECT 1 FROM t, u JOIN t v ON ^t.id = v.id
        42P01 SELECT ^t.a FROM (t JOIN u USING (id)) j
        42P10 SELECT 1 FROM t RIGHT JOIN LATERAL (SELECT t.a) x ON true
        42712 SELECT 1 FROM t, t
        42702 SELECT a, b AS a FROM t ORDER BY ^a
        42P10 SELECT a FROM t ORDER BY ^2
        42P10 SELECT DISTINCT a FROM t ORDER BY ^id
        42P10 SELECT DISTINCT ON (^a) id FROM t ORDER BY id
        42P10 SELECT a FROM t LIMIT ^a
        42702 INSERT INTO u VALUES (1) ON CONFLICT (id) DO UPDATE SET a = ^a + 1
        42P19 WITH RECURSIVE r (n) AS (SELECT 1 UNION SELECT (SELECT n FROM ^r)) TABLE r
        42P19 WITH RECURSIVE r (n) AS (SELECT 1 UNION SELECT n FROM t LEFT JOIN r ON true) TABLE r
        ok SELECT 1 FROM t, LATERAL (SELECT t.a) x, unnest(g)",
    );
}

#[test]
fn types_must_fit() {
    check_outcomes(
        "42883 SELECT (a) ^+ (b) FROM t
        22P02 SELECT a = ^'x' FROM t
        42804 SELECT 1 FROM t WHERE ^a + 1
        42804 SELECT coalesce(a, 1, ^b) FROM t
        42846 SELECT e^::int FROM t
        42804 SELECT NULL UNION SELECT NULL UNION SELECT ^1
        42804 UPDATE t SET a = ^b
        42P18 SELECT $2::int
        42P18 SELECT $1 IS NULL
        42P08 SELECT $1 IS NULL OR a = $1 FROM t
        42P02 CREATE VIEW v AS SELECT ^$1::int",
    );
}

#[test]
fn grouped_queries_read_only_groups() {
    check_outcomes(
        "42803 SELECT max(a), ^a FROM t
        42803 SELECT ^a FROM t GROUP BY a + 1
        42803 SELECT (SELECT ^t.id) FROM t GROUP BY a
        42803 SELECT sum(^id) OVER () FROM t GROUP BY a
        42803 SELECT ^b FROM t GROUP BY ROLLUP (id)
        42803 SELECT ^z FROM t JOIN u USING (a) GROUP BY t.id
        42803 SELECT sum(^count(*)) FROM t
        42803 SELECT 1 FROM t WHERE EXISTS (SELECT FROM u WHERE u.a = ^sum(t.a))
        42803 SELECT generate_series(1, ^count(*)) FROM t GROUP BY 1
        42P20 SELECT 1 FROM t WHERE ^rank() OVER () = 1
        0A000 SELECT count(*) FROM t FOR UPDATE
        ok SELECT t.* FROM t GROUP BY id, ROLLUP (a)
        ok SELECT a + 1.5, a BETWEEN 1 AND 2 AND true FROM t GROUP BY a::numeric, a BETWEEN 1 AND 2
        ok SELECT z FROM t JOIN u USING (id) GROUP BY ALL id
        ok SELECT (a + 1) * 2, (SELECT max(t.id)) FROM t GROUP BY a + 1",
    );
}
