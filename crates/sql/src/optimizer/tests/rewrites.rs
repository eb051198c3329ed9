use super::{EngineChoice, check, optimized};

#[test]
fn conditions_reach_scans_through_subqueries() {
    for inner in [
        "SELECT id AS k, total + 1 FROM orders",
        "SELECT id AS k, count(*) FROM orders GROUP BY id",
        "SELECT id AS k, rank() OVER (PARTITION BY id ORDER BY day) FROM orders",
        "SELECT id AS k FROM orders UNION SELECT id FROM products",
        "WITH o AS (SELECT * FROM orders) SELECT id AS k FROM o",
    ] {
        check(
            &format!("SELECT * FROM ({inner}) s WHERE k = 5"),
            &["Index Scan", "!Column Scan"],
        );
    }
}

#[test]
fn conditions_stop_where_they_would_change_the_result() {
    for inner in [
        "SELECT id AS k FROM orders LIMIT 9",
        "SELECT id AS k, rank() OVER (ORDER BY day) FROM orders",
        "SELECT id AS k, count(*) FROM orders GROUP BY ROLLUP (id)",
        "SELECT (random() * 9)::int AS k FROM orders",
        "WITH o AS MATERIALIZED (SELECT * FROM orders) SELECT id AS k FROM o",
    ] {
        check(
            &format!("SELECT * FROM ({inner}) s WHERE k = 5"),
            &["Filter: (", "Scan", "!Index Cond"],
        );
    }
}

#[test]
fn a_cte_is_stored_only_if_it_is_read_twice_and_dear() {
    let twice = "SELECT count(*) FROM c WHERE x = (SELECT max(x) FROM c)";
    check(
        &format!("WITH c AS (SELECT total AS x FROM orders) {twice}"),
        &["!CTE"],
    );
    check(
        &format!("WITH c AS (SELECT sum(amount) AS x FROM items GROUP BY line) {twice}"),
        &["CTE Scan", "CTE Scan"],
    );
    check(
        "WITH c AS (SELECT id FROM orders) SELECT EXISTS (SELECT FROM c WHERE id = 1)",
        &["Index Scan", "!CTE"],
    );
}

#[test]
fn a_guard_stays_before_what_it_guards() {
    check(
        "SELECT * FROM (SELECT 9 / total AS x FROM orders WHERE total <> 0) s WHERE x = 3",
        &["Filter: ((total <> 0) AND ((9 / total) = 3))"],
    );
}

#[test]
fn outer_joins_become_what_their_rows_are_used_for() {
    let from = "FROM orders o LEFT JOIN customers c ON c.id = o.customer";
    check(
        &format!("SELECT * {from} WHERE c.region < 9 OR c.referrer = 2"),
        &["Hash Join"],
    );
    check(
        &format!("SELECT * {from} WHERE coalesce(c.region, 0) < 9"),
        &["Hash Left Join"],
    );
    check(
        &format!("SELECT o.id {from} WHERE c.id IS NULL"),
        &["Hash Anti Join"],
    );
    check(
        &format!("SELECT o.id {from} WHERE c.referrer IS NULL"),
        &["Hash Left Join"],
    );
    check(&format!("SELECT o.id {from}"), &["!Join"]);
}

#[test]
fn a_constant_on_the_nullable_side_stays_below_the_join() {
    check(
        "SELECT * FROM orders o LEFT JOIN (SELECT id, 1 AS one FROM customers) c ON c.id = o.customer
         WHERE one IS NULL",
        &["Filter: (1 IS NULL)", "Left Join"],
    );
}

#[test]
fn a_false_condition_reads_nothing() {
    check(
        "SELECT count(*) FROM orders WHERE 1 > 2",
        &["Aggregate", "One-Time Filter: false", "!Scan"],
    );
}

#[test]
fn set_operations_are_joins_unless_they_count() {
    check(
        "SELECT id FROM orders EXCEPT SELECT id FROM products",
        &["Vectorized Hash Anti Join"],
    );
    check(
        "SELECT id FROM orders EXCEPT ALL SELECT id FROM products",
        &["HashSetOp Except All"],
    );
}

#[test]
fn operators_offer_only_what_is_read_above() {
    let query = optimized(
        EngineChoice::Auto,
        "SELECT sum(total) FROM (SELECT * FROM orders WHERE day < 900) o",
    );
    let mut widths = Vec::new();
    query.walk(&mut |plan| widths.push(plan.output.len()));
    assert_eq!(widths, [1, 1]);
}
