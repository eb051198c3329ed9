use super::{EngineChoice, check, check_on};

#[test]
fn membership_tests_become_joins() {
    for (condition, join) in [
        (
            "EXISTS (SELECT FROM products WHERE id = i.product AND brand < 90)",
            "Hash Semi Join",
        ),
        (
            "NOT EXISTS (SELECT FROM products WHERE id = i.product LIMIT 1)",
            "Hash Anti Join",
        ),
        (
            "product IN (SELECT DISTINCT brand FROM products)",
            "Hash Semi Join",
        ),
        (
            "product NOT IN (SELECT brand FROM products)",
            "Hash Anti Join",
        ),
        (
            "amount = 1 OR product IN (SELECT referrer FROM customers)",
            "Hash Mark Join",
        ),
    ] {
        check(
            &format!("SELECT count(*) FROM items i WHERE {condition}"),
            &[join, "!SubPlan"],
        );
    }
}

#[test]
fn not_in_looks_for_nulls() {
    let sql = "SELECT count(*) FROM orders WHERE customer NOT IN (SELECT referrer FROM customers)";
    check(
        sql,
        &[
            "Vectorized Hash Anti Join",
            "SubPlan",
            "Vectorized Aggregate",
        ],
    );
    check_on(EngineChoice::Row, sql, &["SubPlan", "!Join"]);
    check(
        "SELECT count(*) FROM orders o WHERE day NOT IN (SELECT referrer FROM customers WHERE id = o.customer)",
        &["Anti Join", "Join Filter", "IS NULL"],
    );
}

#[test]
fn scalar_aggregates_are_grouped_and_joined() {
    check(
        "SELECT count(*) FROM items i WHERE amount < (SELECT avg(amount) / 5 FROM items WHERE product = i.product)",
        &[
            "Vectorized Hash Join",
            "Group Key: items.product",
            "!SubPlan",
        ],
    );
    check(
        "SELECT id FROM customers c WHERE (SELECT count(*) FROM orders WHERE customer = c.id) = 0",
        &["COALESCE(count(*), 0)", "Hash Left Join", "!SubPlan"],
    );
    check(
        "SELECT (SELECT sum(total) FROM orders WHERE customer = o.customer AND day < o.day) FROM orders o",
        &["Group Key", "Join Filter", "!SubPlan"],
    );
}

#[test]
fn other_scalar_subqueries_join_at_most_one_row() {
    check(
        "SELECT (SELECT name FROM products WHERE id = i.product) FROM items i",
        &["Hash Left Join", "!SubPlan"],
    );
    check(
        "SELECT (SELECT amount FROM items WHERE product = p.id ORDER BY order_id LIMIT 1) FROM products p",
        &[
            "Unique",
            "Sort Key: items.product, items.order_id",
            "!SubPlan",
        ],
    );
    check(
        "SELECT (SELECT amount FROM items WHERE product = p.id) FROM products p",
        &["Group Key: items.product", "SubPlan"],
    );
}

#[test]
fn an_inequality_needs_only_the_extreme() {
    check(
        "SELECT count(*) FROM orders WHERE day > ALL (SELECT referrer FROM customers)",
        &["max(customers.referrer)", "!SubPlan"],
    );
    check(
        "SELECT count(*) FROM products p WHERE brand < ANY (SELECT amount FROM items WHERE product = p.id)",
        &["Group Key: items.product", "!SubPlan"],
    );
}

#[test]
fn correlation_at_any_depth_is_joined() {
    for condition in [
        "EXISTS (SELECT FROM items WHERE product = p.id UNION ALL SELECT FROM orders WHERE total = p.id)",
        "(SELECT count(*) FROM items WHERE product = p.id HAVING min(amount) > 3) = 9",
        "(SELECT count(*) FROM items WHERE product = p.id AND amount > (SELECT avg(amount) FROM items WHERE product = p.id)) = 9",
        "NOT EXISTS (SELECT FROM items WHERE product = p.id AND NOT EXISTS (SELECT FROM orders WHERE id = order_id AND day = p.brand))",
    ] {
        check(
            &format!("SELECT count(*) FROM products p WHERE {condition}"),
            &["Vectorized Aggregate", "!SubPlan", "!Nested Loop"],
        );
    }
}

#[test]
fn few_outer_rows_keep_the_subplan() {
    let count = "(SELECT count(*) FROM orders WHERE customer = c.id)";
    for rest in ["WHERE id = 4", "ORDER BY id LIMIT 5"] {
        check(
            &format!("SELECT {count} FROM customers c {rest}"),
            &["SubPlan", "orders_1", "!Join"],
        );
    }
}

#[test]
fn a_subquery_that_could_be_noticed_is_kept() {
    for subquery in [
        "(SELECT sum(random()) FROM items WHERE product = p.id)",
        "(SELECT count(*) FROM items WHERE product = p.id AND 9 / amount > 1)",
        "CASE WHEN brand > 9 THEN (SELECT sum(9 / amount) FROM items WHERE product = p.id) END",
    ] {
        check(
            &format!("SELECT {subquery} FROM products p"),
            &["SubPlan", "!Join"],
        );
    }
}

#[test]
fn lateral_joins_are_unnested() {
    for right in [
        "SELECT amount FROM items WHERE product = p.id",
        "SELECT count(*), max(amount) FROM items WHERE product = p.id",
        "SELECT amount FROM items WHERE product = p.id ORDER BY amount LIMIT 3",
    ] {
        check(
            &format!("SELECT * FROM products p LEFT JOIN LATERAL ({right}) s ON true"),
            &["Vectorized Hash", "!Nested Loop"],
        );
    }
}
