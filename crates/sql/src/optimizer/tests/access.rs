use super::{EngineChoice, check, check_on, optimized};

#[test]
fn keyed_and_small_reads_stay_on_rows() {
    check(
        "SELECT * FROM orders WHERE id = $1",
        &["Index Scan using orders_0"],
    );
    check(
        "SELECT * FROM orders WHERE id IN (1, 2, 3)",
        &["Index Scan using orders_0"],
    );
    check(
        "SELECT * FROM orders WHERE id = 1 OR id = 2",
        &["Index Cond: (id IN (1, 2))"],
    );
    check(
        "SELECT * FROM orders WHERE id = ANY ($1)",
        &["Index Scan using orders_0"],
    );
    check(
        "SELECT * FROM orders WHERE id BETWEEN 10 AND 90",
        &["Index Scan using orders_0"],
    );
    check(
        "SELECT * FROM orders WHERE customer = 5 AND day > 9",
        &["Index Cond: ((customer = 5) AND (day > 9))"],
    );
    check(
        "SELECT * FROM customers WHERE name LIKE 'n00123%'",
        &["Index Scan using customers_1"],
    );
    check("SELECT * FROM orders LIMIT 5", &["Row Scan"]);
    check("SELECT count(*) FROM regions", &["Row Scan", "!Vectorized"]);
}

#[test]
fn large_reads_use_columns() {
    check(
        "SELECT sum(total) FROM orders",
        &["Vectorized Aggregate", "Column Scan"],
    );
    check(
        "SELECT sum(total) FROM orders WHERE id < 500000",
        &["Column Scan"],
    );
    check(
        "SELECT * FROM orders ORDER BY total LIMIT 3 OFFSET 2",
        &["Top Rows: 5", "Column Scan"],
    );
}

#[test]
fn the_setting_forces_a_store() {
    check_on(
        EngineChoice::Row,
        "SELECT sum(total) FROM orders",
        &["Row Scan", "!Vectorized"],
    );
    for sql in [
        "SELECT * FROM regions WHERE id = 1",
        "SELECT min(id) FROM orders",
        "SELECT * FROM orders o JOIN customers c ON c.id = o.customer ORDER BY o.id LIMIT 1",
    ] {
        check_on(
            EngineChoice::Column,
            sql,
            &["Column Scan", "!Row Scan", "!Index Scan"],
        );
    }
    check_on(
        EngineChoice::Column,
        "SELECT * FROM orders WHERE id = 1 FOR UPDATE",
        &["LockRows", "Index Scan"],
    );
}

#[test]
fn a_condition_that_cannot_be_vectorized_leaves_the_scan() {
    check(
        "SELECT id FROM products WHERE brand < 9 AND name || current_setting(name) = 'x'",
        &[
            "Filter\n",
            "current_setting",
            "Column Scan",
            "Filter: (brand < 9)",
        ],
    );
}

#[test]
fn an_index_saves_the_sort() {
    check(
        "SELECT * FROM orders ORDER BY id DESC LIMIT 3",
        &["Index Scan Backward", "!Sort"],
    );
    check(
        "SELECT * FROM orders WHERE customer = 4 ORDER BY day",
        &["orders_1", "!Sort"],
    );
    check(
        "SELECT * FROM orders WHERE customer IN (4, 5) ORDER BY day",
        &["Sort", "orders_1"],
    );
    check(
        "SELECT * FROM items ORDER BY order_id, line DESC LIMIT 3",
        &["Sort"],
    );
    check(
        "SELECT * FROM items WHERE (order_id, line) > (900000, 2) ORDER BY order_id, line LIMIT 9",
        &["Index Cond", "!Sort"],
    );
    check(
        "SELECT min(id), max(id) FROM orders",
        &["Index Scan using", "Index Scan Backward using"],
    );
}

#[test]
fn only_whole_unique_keys_make_a_point_plan() {
    let is_point = |sql| optimized(EngineChoice::Auto, sql).is_point_plan();
    assert!(is_point(
        "UPDATE orders SET total = total + $2 WHERE id = $1"
    ));
    assert!(is_point("INSERT INTO regions VALUES ($1, $2)"));
    assert!(!is_point("SELECT * FROM items WHERE order_id = $1"));
}

#[test]
fn changes_to_one_table_keep_a_shape_that_can_be_rechecked() {
    check(
        "UPDATE orders SET total = 0
         WHERE id IN (SELECT id FROM orders WHERE total = 1 LIMIT 1 FOR UPDATE SKIP LOCKED)",
        &[
            "Update on orders\n  ->  Index Scan using orders_0",
            "LockRows",
        ],
    );
    check(
        "DELETE FROM customers c WHERE id = 3 AND NOT EXISTS (SELECT FROM orders WHERE customer = c.id)",
        &["Delete on customers\n  ->  Filter", "!Join"],
    );
}
