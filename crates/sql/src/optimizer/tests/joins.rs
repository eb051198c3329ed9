use itertools::Itertools;

use super::{EngineChoice, check, optimized};
use crate::plan::Op;

#[test]
fn the_smaller_side_is_hashed_whatever_the_written_order() {
    let tables = ["regions r", "customers c", "orders o", "items i"];
    for from in tables.iter().permutations(tables.len()) {
        let sql = format!(
            "SELECT sum(amount) FROM {}
             WHERE r.id = c.region AND c.id = o.customer AND o.id = i.order_id AND r.name = 'n000003'",
            from.iter().join(", ")
        );
        let order = [
            "Scan on items",
            "Scan on orders",
            "Scan on customers",
            "Scan on regions",
        ];
        check(&sql, &[&order[..], &["!Nested Loop", "!Row Scan"]].concat());
    }
}

#[test]
fn outer_and_semi_joins_turn_round_to_hash_the_smaller_side() {
    check(
        "SELECT sum(total) FROM customers c LEFT JOIN orders o ON o.customer = c.id",
        &["Hash Right Join"],
    );
    check(
        "SELECT name FROM products p WHERE EXISTS (SELECT FROM items WHERE product = p.id)",
        &["Hash Right Semi Join"],
    );
}

#[test]
fn the_large_side_is_aggregated_before_the_join() {
    let from = "FROM customers c LEFT JOIN orders o ON o.customer = c.id";
    check(
        &format!("SELECT c.id, name, count(*), avg(total) {from} GROUP BY c.id, name"),
        &["Join", "Group Key: o.customer", "!Group Key: c."],
    );
    check(
        &format!("SELECT name, sum(total) {from} GROUP BY name"),
        &["Group Key: c.name", "Join", "Group Key: o.customer"],
    );
    check(
        &format!("SELECT c.id, name, sum(9 / total) {from} GROUP BY c.id, name"),
        &["Group Key: c.id\n", "Join", "!Group Key: o."],
    );
}

#[test]
fn few_rows_are_joined_by_lookups() {
    check(
        "SELECT * FROM items i JOIN products p ON p.id = i.product JOIN orders o ON o.id = i.order_id
         WHERE o.customer = $1 AND o.day = $2",
        &["orders_1", "items_0", "products_0", "!Hash"],
    );
    check(
        "SELECT * FROM customers WHERE id IN (SELECT customer FROM orders WHERE id BETWEEN 5 AND 9)",
        &["Nested Loop", "HashAggregate", "orders_0", "customers_0"],
    );
}

#[test]
fn a_limit_drives_the_joins_from_an_ordered_scan() {
    check(
        "SELECT * FROM customers c JOIN orders o ON c.id = o.customer ORDER BY o.id DESC LIMIT 10",
        &[
            "Nested Loop",
            "Backward using orders_0",
            "customers_0",
            "!Sort",
        ],
    );
}

#[test]
fn equal_columns_share_their_restrictions() {
    check(
        "SELECT count(*) FROM orders o JOIN items i ON i.order_id = o.id WHERE o.id < 700000",
        &["(i.order_id < 700000)"],
    );
    check(
        "SELECT * FROM customers c LEFT JOIN (SELECT customer, sum(total) FROM orders GROUP BY 1) s
         ON s.customer = c.id WHERE c.id = 9",
        &["Index Cond: (orders.customer = 9)"],
    );
}

#[test]
fn a_disjunction_gives_a_key_and_a_filter_for_each_table() {
    check(
        "SELECT count(*) FROM items i, products p
         WHERE (p.id = i.product AND p.brand = 1 AND i.amount = 2)
            OR (p.id = i.product AND p.brand = 3 AND i.amount = 4)",
        &["Hash Cond", "(i.amount IN (2, 4))", "(p.brand IN (1, 3))"],
    );
}

#[test]
fn very_many_tables_join_without_cross_products() {
    for count in [12, 64, 150] {
        let from = (0..count).map(|n| format!("customers c{n}")).join(", ");
        let chain = (1..count)
            .map(|n| format!("c{}.referrer = c{n}.id", n - 1))
            .join(" AND ");
        let query = optimized(
            EngineChoice::Row,
            &format!("SELECT c0.name FROM {from} WHERE {chain}"),
        );
        let mut joins = 0;
        query.walk(&mut |plan| {
            joins += usize::from(
                matches!(&plan.op, Op::Join(join) if join.lateral || !join.keys.is_empty()),
            );
        });
        assert_eq!(joins, count - 1);
    }
}

#[test]
fn estimates_follow_keys_and_histograms() {
    for (sql, expected) in [
        (
            "SELECT * FROM orders WHERE day >= 600 AND day < 1200",
            375_000.0,
        ),
        ("SELECT * FROM products WHERE name LIKE '%99'", 200_000.0),
        (
            "SELECT * FROM items i JOIN products p ON p.id = i.product WHERE brand = 7",
            6_000.0,
        ),
        (
            "SELECT * FROM items a JOIN items b USING (order_id, line)",
            6_000_000.0,
        ),
        ("SELECT brand FROM products GROUP BY brand", 1_000.0),
    ] {
        let rows = optimized(EngineChoice::Auto, sql).root.rows;
        assert!((0.9..1.1).contains(&(rows / expected)), "{sql}: {rows}");
    }
}
