//! Memory, cancellation and panics.

use albireo_expr::{AggregateCall, Expr, SortKey, resolve};
use albireo_sql::plan::{Aggregation, Join, JoinKind, Op, Plan};
use albireo_types::{KeyOrder, MemoryBudget, SqlState, Type, Value};
use arrow::datatypes::Schema;
use futures::executor::block_on_stream;
use futures::{StreamExt, stream};

use super::host::{Host, vectorized};
use crate::Analytics;

fn engine(bytes: usize) -> (Analytics, Host) {
    let memory = MemoryBudget::new(bytes);
    (
        Analytics::detached(2, memory.clone(), &std::env::temp_dir()).unwrap(),
        Host::new(memory),
    )
}

fn numbers(host: &mut Host, count: i64) -> Plan {
    host.values(vec![(Type::INT8, (0..count).map(Value::Int).collect())])
}

fn product(left: Plan, right: Plan) -> Plan {
    let output = [left.output.as_slice(), &right.output].concat();
    let join = Join {
        kind: JoinKind::Inner,
        left,
        right,
        keys: Vec::new(),
        conditions: Vec::new(),
        lateral: false,
    };
    vectorized(Op::Join(Box::new(join)), output)
}

/// Tasks let go of their memory shortly after they are aborted.
fn wait_until_freed(memory: &MemoryBudget) {
    while memory.used() > 0 {
        std::thread::yield_now();
    }
}

#[test]
fn a_sort_larger_than_memory_spills() {
    let (engine, mut host) = engine(400_000);
    let input = Box::new(product(numbers(&mut host, 200), numbers(&mut host, 200)));
    let output = vec![input.output[1], input.output[0]];
    let keys = output
        .iter()
        .map(|&var| SortKey {
            expr: host.read(var),
            order: KeyOrder::ASCENDING,
        })
        .collect();
    let rows = host
        .run(
            &engine,
            &vectorized(
                Op::Sort {
                    input,
                    keys,
                    keep: None,
                },
                output,
            ),
        )
        .unwrap();
    assert_eq!(rows.len(), 40_000);
    assert!(rows.is_sorted());
}

#[test]
fn an_aggregate_larger_than_memory_sorts_and_spills() {
    let (engine, mut host) = engine(400_000);
    let mut input = [200, 100, 2]
        .map(|count| numbers(&mut host, count))
        .into_iter()
        .reduce(product)
        .unwrap();
    input.rows = 40_000.0;
    let groups: Vec<_> = input.output[..2]
        .iter()
        .map(|&var| (host.define(Type::INT8), host.read(var)))
        .collect();
    let count = AggregateCall {
        function: resolve::aggregate("count", &[]).unwrap().function,
        arguments: Vec::new(),
        distinct: false,
        filter: None,
        order_by: Vec::new(),
        ty: Type::INT8,
    };
    let total = host.define(Type::INT8);
    let aggregation = Aggregation {
        input,
        groups,
        aggregates: vec![(total, count)],
        grouping_sets: None,
    };
    let mut plan = vectorized(Op::Aggregate(Box::new(aggregation)), vec![total]);
    plan.rows = 20_000.0;
    assert_eq!(
        host.run(&engine, &plan).unwrap(),
        vec![vec![Value::Int(2)]; 20_000]
    );
}

#[test]
fn a_join_larger_than_memory_fails_alone() {
    let (engine, mut host) = engine(400_000);
    let stored = product(numbers(&mut host, 300), numbers(&mut host, 300));
    let plan = product(numbers(&mut host, 1), stored);
    assert_eq!(
        host.run(&engine, &plan).unwrap_err().state,
        SqlState::OUT_OF_MEMORY
    );
    wait_until_freed(&host.memory);
    let plan = product(numbers(&mut host, 2), numbers(&mut host, 3));
    assert_eq!(host.run(&engine, &plan).unwrap().len(), 6);
}

#[test]
fn dropping_the_stream_stops_work_that_gives_no_rows() {
    let (engine, mut host) = engine(usize::MAX);
    let endless = (0..6)
        .map(|_| numbers(&mut host, 1000))
        .reduce(product)
        .unwrap();
    let input = Box::new(endless);
    let keys = vec![SortKey {
        expr: host.read(input.output[5]),
        order: KeyOrder::ASCENDING,
    }];
    let keep = Some(Expr::constant(Value::Int(1), Type::INT8));
    let batches = host
        .start(
            &engine,
            &vectorized(Op::Sort { input, keys, keep }, Vec::new()),
        )
        .unwrap();
    assert!(host.memory.used() > 0);
    drop(batches);
    wait_until_freed(&host.memory);
}

#[test]
fn a_panic_costs_one_query() {
    let (engine, mut host) = engine(usize::MAX);
    let broken = stream::poll_fn(|_| panic!("planted")).boxed();
    let mut batches = block_on_stream(engine.runtime.run(Schema::empty().into(), vec![broken]));
    assert_eq!(
        batches.next().unwrap().unwrap_err().state,
        SqlState::INTERNAL_ERROR
    );
    let plan = product(numbers(&mut host, 2), numbers(&mut host, 3));
    assert_eq!(host.run(&engine, &plan).unwrap().len(), 6);
}
