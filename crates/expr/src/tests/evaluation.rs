//! Three-valued logic, laziness and folding.

use albireo_types::{Error, FormatSettings, Result, Type, Value};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::{bind, evaluate, literal, settings};
use crate::{CompareOp, ElementTest, Environment, Expr, Scope, SubqueryId, VarId};

struct Row(Value, FormatSettings);

impl Scope for Row {
    fn var(&self, _: VarId) -> &Value {
        &self.0
    }

    fn parameter(&self, _: usize) -> &Value {
        &self.0
    }

    fn environment(&self) -> &dyn Environment {
        &self.1
    }

    fn subquery(&mut self, _: SubqueryId, _: &[Value]) -> Result<Value> {
        Err(Error::internal("no subqueries"))
    }
}

fn folded(mut expr: Expr) -> String {
    expr.fold(&settings());
    expr.display(&|_| "x".to_owned())
}

fn column(ty: Type) -> Expr {
    Expr::Var(VarId(0), ty)
}

fn case(when: Expr, then: Expr, otherwise: Expr) -> Expr {
    Expr::Case {
        operand: None,
        ty: then.ty(),
        branches: vec![(when, then)],
        otherwise: Box::new(otherwise),
    }
}

#[test]
fn null_is_unknown_in_lists_and_arrays() {
    let within = |items: &[&str]| {
        Expr::InList(
            Box::new(literal("1")),
            items.iter().map(|item| literal(item)).collect(),
        )
    };
    let quantified = |all, array: &str| Expr::Quantified {
        test: ElementTest::Compare(CompareOp::Lt),
        all,
        left: Box::new(literal("1")),
        array: Box::new(literal(&format!("{array}::_int4"))),
    };
    for (expr, expected) in [
        (within(&["2", "NULL::int4"]), "NULL"),
        (within(&["NULL::int4", "1"]), "t"),
        (quantified(false, "{0,NULL}"), "NULL"),
        (quantified(true, "{0,NULL}"), "f"),
        (quantified(true, "{}"), "t"),
        (quantified(false, "NULL"), "NULL"),
    ] {
        assert_eq!(evaluate(Ok(expr.clone())), expected, "{expr:?}");
    }
}

#[test]
fn an_error_is_raised_only_where_a_row_reaches_it() {
    let failing = bind("/", vec![literal("1"), literal("0")]).unwrap();
    let mut expr = case(column(Type::BOOL), failing, literal("7"));
    expr.fold(&settings());
    assert_eq!(
        expr.eval(&mut Row(false.into(), settings())).unwrap(),
        Value::Int(7)
    );
    let error = expr.eval(&mut Row(true.into(), settings())).unwrap_err();
    assert_eq!(error.state.as_str(), "22012");
}

#[test]
fn folding_leaves_what_depends_on_the_session() {
    assert_eq!(folded(bind("now", vec![]).unwrap()), "now()");
    assert_eq!(
        folded(bind("+", vec![literal("1"), literal("2")]).unwrap()),
        "3"
    );
    let zoned = literal("2024-01-01::date").cast(Type::TIMESTAMPTZ, false);
    assert_eq!(
        folded(zoned),
        "('2024-01-01'::date)::timestamp with time zone"
    );
}

#[test]
fn folding_moves_a_cast_off_the_column() {
    let before = |bound| {
        let widened = column(Type::DATE).cast(Type::TIMESTAMP, false);
        folded(Expr::compare(CompareOp::Lt, widened, literal(bound)))
    };
    assert_eq!(before("2024-01-02::timestamp"), "(x < '2024-01-02'::date)");
    assert_eq!(
        before("2024-01-02 03:00::timestamp"),
        "(x <= '2024-01-02'::date)"
    );
}

fn integer(depth: u32, random: &mut StdRng) -> Expr {
    let inner = |random: &mut StdRng| integer(depth.saturating_sub(1), random);
    match random.random_range(0..if depth == 0 { 2 } else { 5 }) {
        0 => column(Type::INT4),
        1 => literal(["-1", "0", "1", "NULL::int4"].choose(random).unwrap()),
        2 => bind("+", vec![inner(random), inner(random)]).unwrap(),
        3 => Expr::Coalesce(vec![inner(random), inner(random)], Type::INT4),
        _ => case(condition(depth - 1, random), inner(random), inner(random)),
    }
}

fn condition(depth: u32, random: &mut StdRng) -> Expr {
    use CompareOp::*;
    let op = *[Eq, NotEq, Lt, LtEq, Gt, GtEq].choose(random).unwrap();
    let number = |random: &mut StdRng| integer(depth.saturating_sub(1), random);
    let inner = |random: &mut StdRng| condition(depth - 1, random);
    match random.random_range(0..if depth == 0 { 5 } else { 8 }) {
        0 => Expr::compare(op, number(random), number(random)),
        1 => {
            let bound = ["-0.5::numeric", "1.0::numeric", "NaN::numeric"]
                .choose(random)
                .unwrap();
            Expr::compare(
                op,
                literal(bound),
                number(random).cast(Type::NUMERIC, false),
            )
        }
        2 => Expr::InList(
            Box::new(number(random)),
            vec![number(random), number(random)],
        ),
        3 => Expr::Same(Box::new(number(random)), Box::new(number(random))),
        4 => Expr::Quantified {
            test: ElementTest::Compare(op),
            all: random.random(),
            left: Box::new(number(random)),
            array: Box::new(literal(
                ["{}::_int4", "{0,1}::_int4", "{1,NULL}::_int4"]
                    .choose(random)
                    .unwrap(),
            )),
        },
        5 => inner(random).negated(),
        6 => Expr::And(vec![inner(random), inner(random)]),
        _ => Expr::Or(vec![inner(random), inner(random)]),
    }
}

#[test]
fn folding_changes_no_result() {
    let mut random = StdRng::seed_from_u64(6);
    let mut row = Row(Value::Null, settings());
    for _ in 0..3000 {
        let original = condition(3, &mut random);
        let mut folded = original.clone();
        folded.fold(&row.1);
        for value in [Value::Null, Value::Int(-1), Value::Int(0), Value::Int(1)] {
            row.0 = value;
            let expected = original.eval(&mut row).unwrap();
            assert_eq!(
                folded.eval(&mut row).unwrap(),
                expected,
                "{original:?} at {:?}",
                row.0
            );
        }
    }
}
