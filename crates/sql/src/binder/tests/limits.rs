//! Statements that are very deep or very long.

use itertools::Itertools;

use super::Fixture;
use crate::Statement;

/// The stack that the engine gives a statement.
const STACK_BYTES: usize = 256 << 20;

/// What comes before, what opens a level, the innermost text, and what closes a level.
const NESTINGS: &[(&str, &str, &str, &str)] = &[
    ("SELECT ", "(", "1", ")"),
    ("SELECT ", "(SELECT ", "1", ")"),
    ("SELECT ", "EXISTS (SELECT ", "1", ")"),
    ("SELECT ", "true IN (SELECT ", "true", ")"),
    ("SELECT ", "abs(", "1", ")"),
    ("SELECT ", "CAST(", "1", " AS int)"),
    ("SELECT ", "CASE WHEN true THEN ", "1", " END"),
    ("SELECT ", "NOT ", "true", ""),
    ("SELECT ", "+", "1", ""),
    ("SELECT ", "", "1", " + 1"),
    ("SELECT ", "", "1", "::int"),
    ("SELECT ", "", "1", " IS NULL"),
    ("SELECT ", "(true AND ", "true", ")"),
    ("SELECT ", "(", "true", " BETWEEN false AND true)"),
    ("SELECT ARRAY", "[", "1", "]"),
    ("", "(", "SELECT 1", ")"),
    ("", "SELECT * FROM (", "SELECT 1", ") s"),
    ("", "WITH c AS (", "SELECT 1", ") TABLE c"),
    ("", "", "SELECT 1, 2", " UNION SELECT 1, 2"),
    ("", "", "SELECT 1", " EXCEPT SELECT 1"),
    ("SELECT FROM ", "", "(SELECT)", " CROSS JOIN (SELECT)"),
    ("SELECT FROM ", "", "(SELECT)", ", (SELECT)"),
    ("SELECT FROM ", "(SELECT) JOIN ", "(SELECT)", " ON true"),
    ("SELECT FROM ", "(", "(SELECT)", " JOIN (SELECT) ON true)"),
    ("SELECT GROUP BY ", "GROUPING SETS (", "()", ")"),
];

fn on_statement_stack(test: impl FnOnce(Fixture) + Send + 'static) {
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    thread
        .spawn(|| test(Fixture::new()))
        .unwrap()
        .join()
        .unwrap();
}

fn nest((before, open, innermost, close): &(&str, &str, &str, &str), depth: usize) -> String {
    [
        *before,
        &open.repeat(depth),
        innermost,
        &close.repeat(depth),
    ]
    .concat()
}

#[test]
fn deep_nesting_is_refused() {
    on_statement_stack(|fixture| {
        for nesting in NESTINGS {
            assert_eq!(
                fixture.outcome(&nest(nesting, 100_000)),
                "54001",
                "{nesting:?}"
            );
        }
    });
}

#[test]
fn nesting_near_the_limits_fits_the_stack() {
    on_statement_stack(|fixture| {
        for nesting in NESTINGS {
            assert_eq!(fixture.outcome(&nest(nesting, 10)), "ok", "{nesting:?}");
            for depth in [790, 995, 3990] {
                let outcome = fixture.outcome(&nest(nesting, depth));
                assert!(
                    ["ok", "54001"].contains(&outcome.as_str()),
                    "{nesting:?} {depth}: {outcome}"
                );
            }
        }
    });
}

#[test]
fn views_cannot_multiply_a_statement_without_end() {
    on_statement_stack(|mut fixture| {
        fixture.create(&format!(
            "CREATE VIEW v0 AS SELECT 1 /* {} */ AS n",
            "x".repeat(50_000)
        ));
        let refusal = (1..40).find_map(|level| {
            let below = level - 1;
            match fixture.bind(&format!(
                "CREATE VIEW v{level} AS SELECT a.n FROM v{below} a, v{below} b"
            )) {
                Ok(bound) => {
                    if let Statement::Ddl(ddl) = bound.statement {
                        fixture.apply(*ddl);
                    }
                    None
                }
                Err(error) => Some(error),
            }
        });
        assert_eq!(refusal.unwrap().state.as_str(), "54001");
    });
}

#[test]
fn long_statements_bind() {
    on_statement_stack(|fixture| {
        let statements = [
            format!("SELECT '{}'", "x".repeat(16 << 20)),
            format!("SELECT 1 FROM t WHERE a IN ({})", (0..100_000).join(",")),
            format!("INSERT INTO u (id) VALUES ({})", (0..100_000).join("),(")),
            format!("SELECT 1 FROM t WHERE a = {}", (0..20_000).join(" OR a = ")),
            format!("SELECT {}", (0..5000).join(" UNION ALL SELECT ")),
        ];
        for sql in statements {
            assert_eq!(fixture.outcome(&sql), "ok", "{}", &sql[..40]);
        }
    });
}
