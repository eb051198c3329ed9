//! Seeded mutations of valid statements: nothing panics, and a fingerprint means what its text means.

use albireo_types::{FormatSettings, SqlState, Value, text};
use rand::prelude::*;

use super::Fixture;
use crate::plan::{Plan, Query};
use crate::{Bound, Fingerprint, Literal, Statement};

const ROUNDS: usize = 12_000;

/// Tokens have spaces between them, so that they can be mutated singly.
const QUERIES: &[&str] = &[
    "SELECT a + - 1 , 'x' , - ( 2147483648 ) , - 2147483648 , 1.50 FROM t WHERE id = 7 AND b LIKE 'a%'",
    "SELECT a , 2 FROM t WHERE a IN ( 1 , - 2 , '3' ) ORDER BY 2 , ( 1 ) DESC LIMIT 5 OFFSET 1",
    "SELECT 1 :: numeric ( 4 , 1 ) , CAST ( 'ab' AS varchar ( 1 ) ) , interval '1' day , - 2 ^ 2",
    "SELECT CASE a WHEN 1 THEN 'x' ELSE E'\\n' END , g [ 1 : 2 ] , ARRAY [ 1 , 2 ] FROM t",
    "SELECT ( SELECT a FROM u ORDER BY 1 LIMIT 1 ) , substr ( 'abc' , 2 ) , e + 1 FROM t FOR UPDATE",
    "SELECT a * 2 FROM t WHERE d BETWEEN 1 AND 2.5 OR ( a , b ) > ( 1 , 'x' ) ORDER BY a * 2",
    "SELECT a + 1 , sum ( d ) OVER ( ROWS 1 PRECEDING EXCLUDE TIES ) FROM t GROUP BY ROLLUP ( a + 1 , d )",
    "SELECT 1 FROM t JOIN u ON z = 'x' UNION SELECT '2' FETCH FIRST 3 ROWS ONLY",
    "INSERT INTO t ( id , c , d , e ) VALUES ( 1 , 'abc' , - 1.234 , '2020-01-01' ) RETURNING 1",
    "INSERT INTO u SELECT 1 , '2' ON CONFLICT ( id ) DO UPDATE SET a = 3 WHERE u.a <> 0x10",
    "UPDATE u SET a = a - 5 , z = $$x$$ WHERE id = 9223372036854775807",
    "DELETE FROM t WHERE a = ANY ( '{1,2}' ) AND NOT 'f' ;",
];

const OTHERS: &[&str] = &[
    "CREATE TABLE x ( a int DEFAULT 1 NOT NULL , b serial , CHECK ( a > 0 ) ) WITH ( shard_by = 'hash(a)' )",
    "ALTER TABLE t SET ( shard_by = 'list(a)' , shard_values = '1;2' ) , RESET ( shards , replicas )",
    "ALTER TABLE t ADD n int GENERATED ALWAYS AS IDENTITY ( START 2 ) , ALTER a SET DEFAULT 1",
    "CREATE VIEW v ( n ) AS WITH RECURSIVE r AS ( VALUES ( 1 ) UNION TABLE r ) TABLE r",
    "COPY t ( a ) FROM STDIN ( FORMAT csv , FORCE_NULL * )",
    "EXPLAIN ( ANALYZE , COSTS off ) SELECT DISTINCT ON ( a ) t , unnest ( g ) FROM t",
    "SET TIME ZONE INTERVAL '1:30' HOUR TO MINUTE",
];

const ODD_TOKENS: &[&str] = &[
    "'", "\"", "$", "$1", "/*", "--", "\n", "é", "U&'\\", "E'\\", ".", "1e", "\\", "OPERATOR",
];

fn mutate(rng: &mut StdRng, seeds: &[&'static str], vocabulary: &[&'static str]) -> String {
    let mut tokens: Vec<_> = seeds.choose(rng).unwrap().split(' ').collect();
    for _ in 0..rng.random_range(0..3) {
        let (position, token) = (
            rng.random_range(1..tokens.len()),
            *vocabulary.choose(rng).unwrap(),
        );
        match rng.random_range(0..3) {
            0 => tokens.insert(position, token),
            1 => tokens[position] = token,
            _ => _ = tokens.remove(position),
        }
    }
    let spaced = tokens
        .into_iter()
        .map(|token| [token, if rng.random_ratio(1, 40) { "" } else { " " }]);
    spaced.flatten().collect()
}

fn vocabulary(seeds: &[&'static str]) -> Vec<&'static str> {
    seeds
        .iter()
        .flat_map(|seed| seed.split(' '))
        .chain(ODD_TOKENS.iter().copied())
        .collect()
}

/// The plan with the values in place of its parameters, and its constants folded.
fn meaning(bound: Bound, values: &[Value]) -> String {
    let Statement::Query(query) = bound.statement else {
        panic!("only queries have fingerprints");
    };
    let Query {
        root,
        columns,
        subqueries,
        ..
    } = *query;
    let subplans = subqueries
        .into_iter()
        .flatten()
        .map(|subquery| subquery.plan);
    let mut plans: Vec<Plan> = subplans.chain([root]).collect();
    for plan in &mut plans {
        plan.walk_mut(&mut |plan| {
            plan.for_each_expr_mut(|expr| {
                expr.bind_parameters(values);
                expr.fold(&FormatSettings::default());
            });
        });
    }
    format!("{columns:?} {plans:?}")
}

/// `None` where the engine would go back to the text.
fn meaning_of_shape(fixture: &Fixture, fingerprint: &Fingerprint) -> Option<String> {
    let bound = fixture
        .bind_with(fingerprint.shape(), fingerprint.types())
        .ok()?;
    let values = fingerprint
        .literals()
        .iter()
        .zip(&bound.parameters)
        .map(|(literal, ty)| match literal {
            Literal::Value(value) => Some(value.clone()),
            Literal::Text(literal) => text::parse(literal, *ty, &FormatSettings::default()).ok(),
        });
    let values: Vec<_> = values.collect::<Option<_>>()?;
    Some(meaning(bound, &values))
}

#[test]
fn a_shape_means_what_its_text_means() {
    let (fixture, mut rng) = (Fixture::new(), StdRng::seed_from_u64(1));
    let (vocabulary, mut fingerprint) = (vocabulary(QUERIES), Fingerprint::default());
    let mut compared = 0;
    for _ in 0..ROUNDS {
        let sql = mutate(&mut rng, QUERIES, &vocabulary);
        if fingerprint.read(&sql)
            && let Some(shaped) = meaning_of_shape(&fixture, &fingerprint)
        {
            let bound = fixture
                .bind(&sql)
                .unwrap_or_else(|error| panic!("{sql}: {error:?}"));
            assert_eq!(
                shaped,
                meaning(bound, &[]),
                "{sql}\n{}",
                fingerprint.shape()
            );
            compared += 1;
        }
    }
    assert!(
        compared > ROUNDS / 10,
        "only {compared} shapes were compared"
    );
}

#[test]
fn statements_that_differ_in_values_share_a_shape() {
    let shape = |sql: &str| {
        let mut fingerprint = Fingerprint::default();
        fingerprint
            .read(sql)
            .then(|| fingerprint.shape().to_owned())
    };
    let first = shape("UPDATE u SET a = a + -12, z = 'x' WHERE id = 5;");
    assert!(first.is_some());
    assert_eq!(
        first,
        shape("UPDATE u SET a = a + 3, z = 'it''s' WHERE id = 60")
    );
    for sql in [
        "SELECT 1; SELECT 2",
        "SELECT $1",
        "BEGIN",
        "SELECT a + 1 FROM t GROUP BY a + 1",
        "SELECT 'a",
    ] {
        assert_eq!(shape(sql), None, "{sql}");
    }
}

#[test]
fn bad_text_gets_an_error_that_points_into_it() {
    let (fixture, mut rng) = (Fixture::new(), StdRng::seed_from_u64(2));
    let seeds = [QUERIES, OTHERS].concat();
    let vocabulary = vocabulary(&seeds);
    for _ in 0..ROUNDS {
        let sql = mutate(&mut rng, &seeds, &vocabulary);
        if let Err(error) = fixture.bind(&sql) {
            assert_ne!(error.state, SqlState::INTERNAL_ERROR, "{sql}: {error:?}");
            assert!(
                error.position.unwrap_or(0) <= sql.chars().count() + 1,
                "{sql}: {error:?}"
            );
        }
    }
}
