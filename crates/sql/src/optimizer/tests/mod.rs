//! The shapes of plans for a small shop, as EXPLAIN shows them. Their results are tested in SQL.

mod access;
mod joins;
mod rewrites;
mod sharding;
mod shop;
mod subqueries;

use albireo_types::{FormatSettings, ShardId};

use self::shop::Shop;
use super::{EngineChoice, OptimizeContext, optimize};
use crate::explain::{ExplainContext, explain};
use crate::plan::{Op, Plan, Query};
use crate::{BindContext, ExplainOptions, Statement};

fn optimized(engine: EngineChoice, sql: &str) -> Query {
    let (shop, format) = (Shop::new(), FormatSettings::default());
    let binding = BindContext {
        catalog: &shop.catalog,
        search_path: &["public".to_owned()],
        user: "postgres",
        format: &format,
        parameter_types: &[],
    };
    let bound = crate::bind(&crate::parse(sql).unwrap()[0], &binding).unwrap();
    let Statement::Query(query) = bound.statement else {
        panic!("not a query: {sql}");
    };
    let context = OptimizeContext {
        statistics: &shop,
        engine,
        env: &format,
        parameters: None,
        vectorizable: &is_vectorizable,
    };
    optimize(*query, &context).unwrap()
}

fn is_vectorizable(plan: &Plan, _: &Query) -> bool {
    let mut fits = match &plan.op {
        Op::Join(join) => !join.lateral,
        Op::With { .. } | Op::Lock(_) | Op::Insert(_) | Op::Update(_) | Op::Delete(_) => false,
        _ => true,
    };
    plan.for_each_expr(|expr| {
        fits &= !expr.needs_session() && !super::analysis::conditions::has_row_subquery(expr);
    });
    fits
}

fn explained(engine: EngineChoice, sql: &str) -> String {
    let context = ExplainContext {
        options: ExplainOptions::default(),
        actuals: None,
        shards: &|_| vec![ShardId(1)],
    };
    explain(&optimized(engine, sql), &context).join("\n")
}

/// The plan must hold these texts in this order, except that one after `!` must be nowhere in it.
#[track_caller]
fn check_on(engine: EngineChoice, sql: &str, expected: &[&str]) {
    let plan = explained(engine, sql);
    let mut rest = plan.as_str();
    for text in expected {
        match text.strip_prefix('!') {
            Some(absent) => assert!(!plan.contains(absent), "{sql}\nhas {absent:?}:\n{plan}"),
            None => match rest.split_once(text) {
                Some((_, after)) => rest = after,
                None => panic!("{sql}\nlacks {text:?}:\n{plan}"),
            },
        }
    }
}

#[track_caller]
fn check(sql: &str, expected: &[&str]) {
    check_on(EngineChoice::Auto, sql, expected);
}

#[test]
fn explain_is_laid_out_like_postgresql() {
    let sql = "SELECT c.name FROM orders o JOIN customers c ON c.id = o.customer
               WHERE o.id = 7 AND o.total > (SELECT 5)";
    let expected = "\
Nested Loop
  ->  Index Scan using orders_0 on orders o
        Index Cond: (o.id = 7)
        Filter: (o.total > (SubPlan 1))
        Shards: 1
        SubPlan 1 (runs once)
          ->  Result
  ->  Index Scan using customers_0 on customers c
        Index Cond: (o.customer = c.id)
        Shards: 1";
    assert_eq!(explained(EngineChoice::Auto, sql), expected);
}
