use super::{EngineChoice, check, check_on};

#[test]
fn a_hashed_key_finds_rows_only_by_its_values() {
    check(
        "SELECT * FROM hashed WHERE order_id = $1 AND line = 2",
        &["Index Scan using hashed_0"],
    );
    check(
        "SELECT * FROM hashed WHERE order_id IN (1, 2)",
        &["Index Scan using hashed_0"],
    );
    check(
        "SELECT * FROM hashed WHERE order_id BETWEEN 10 AND 19",
        &["Index Scan using hashed_0"],
    );
    check("SELECT * FROM hashed WHERE order_id < 10", &["!Index Scan"]);
}

#[test]
fn order_needs_one_routing_prefix_for_each_range() {
    let sorts =
        |sql: &str, wanted: &str| check_on(EngineChoice::Row, &format!("{sql} LIMIT 5"), &[wanted]);
    sorts("SELECT * FROM hashed ORDER BY order_id", "Sort");
    sorts(
        "SELECT * FROM hashed WHERE order_id = 1 ORDER BY line",
        "!Sort",
    );
    sorts(
        "SELECT * FROM hashed WHERE order_id IN (1, 2) ORDER BY order_id, line",
        "!Sort",
    );
    sorts("SELECT * FROM hashed ORDER BY product", "!Sort");
    sorts("SELECT * FROM by_line ORDER BY order_id", "Sort");
    sorts(
        "SELECT * FROM by_line WHERE line = 1 ORDER BY order_id",
        "!Sort",
    );
    sorts(
        "SELECT * FROM by_line WHERE line IN (1, 2) ORDER BY order_id",
        "Sort",
    );
    sorts("SELECT * FROM by_product ORDER BY order_id", "!Sort");
}

#[test]
fn lookups_prune_with_the_outer_row() {
    check(
        "SELECT * FROM orders JOIN hashed ON order_id = id WHERE id = 7 OR id = 9 AND customer = 3",
        &["Index Scan using hashed_0"],
    );
    check(
        "SELECT * FROM products JOIN by_product ON product = id WHERE id = (SELECT 5)",
        &["Row Scan on by_product", "Shard Pruning: at run time"],
    );
    check_on(
        EngineChoice::Row,
        "SELECT * FROM orders JOIN by_line ON order_id = id WHERE customer = 3",
        &["!Index Scan using by_line_0"],
    );
}
