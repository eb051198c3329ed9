//! Random tables, and random well-typed expressions over them.

use std::sync::Arc;

use albireo_expr::{CompareOp, Expr, ValueSet, VarId, cast, resolve};
use albireo_types::{FormatSettings, Kind, Type, Value, text};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

pub struct Generator {
    pub random: StdRng,
    /// What expressions may read.
    pub vars: Vec<(VarId, Type)>,
}

pub fn column_types() -> Vec<Type> {
    let sized = |kind, modifiers: &[i64]| Type::new(kind).with_modifiers(modifiers).unwrap();
    vec![
        Type::INT2,
        Type::INT4,
        Type::INT8,
        sized(Kind::Numeric, &[24, 2]),
        sized(Kind::Numeric, &[30, 4]),
        Type::NUMERIC,
        Type::FLOAT4,
        Type::FLOAT8,
        Type::TEXT,
        sized(Kind::Bpchar, &[20]),
        Type::BPCHAR,
        Type::BOOL,
        Type::DATE,
        Type::TIMESTAMP,
        Type::INTERVAL,
    ]
}

/// Everyday values, and then those at the edges.
fn samples(kind: Kind) -> (&'static [&'static str], &'static [&'static str]) {
    match kind {
        Kind::Int2 => (&["0", "1", "2", "-3", "7"], &["32767", "-32768"]),
        Kind::Int4 => (
            &["0", "1", "2", "-3", "7", "12"],
            &["2147483647", "-2147483648", "700000"],
        ),
        Kind::Int8 => (
            &["0", "1", "2", "-3", "7"],
            &["9223372036854775807", "-9223372036854775808"],
        ),
        Kind::Numeric => (
            &["0", "1", "1.0", "2.50", "-0.5", "0.055", "7"],
            &["NaN", "9999999999999999.99", "-99999999999999999999.5"],
        ),
        Kind::Float4 | Kind::Float8 => (
            &["0", "1", "2.5", "-0.5"],
            &["NaN", "-0", "Infinity", "-Infinity"],
        ),
        Kind::Bool => (&["t", "f"], &["t"]),
        Kind::Date => (
            &["1999-12-30", "2000-01-01", "2000-01-03"],
            &["infinity", "5874897-12-31"],
        ),
        Kind::Timestamp => (
            &["2000-01-01", "2000-01-01 12:00", "1999-12-30"],
            &["-infinity"],
        ),
        Kind::Interval => (&["1 day", "24 hours", "1 month"], &["30 days", "-1 second"]),
        _ => (&["a", "ab", "b", "longer than twelve"], &["", "a ", "é"]),
    }
}

pub fn call(symbol: &str, arguments: Vec<Expr>) -> Expr {
    let types: Vec<Type> = arguments.iter().map(Expr::ty).collect();
    let resolved = resolve::operator(symbol, &types)
        .or_else(|_| resolve::function(None, symbol, &types))
        .unwrap();
    let arguments = arguments.into_iter().zip(resolved.arguments);
    Expr::Call(
        resolved.function,
        arguments.map(|(expr, ty)| expr.cast(ty, false)).collect(),
        resolved.result,
    )
}

/// The two sides of a comparison, as the binder would cast them.
pub fn comparable(left: Expr, right: Expr) -> (Expr, Expr) {
    let (left_type, right_type) =
        cast::comparison_types(CompareOp::Eq, left.ty(), right.ty()).unwrap();
    (left.cast(left_type, false), right.cast(right_type, false))
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self {
            random: StdRng::seed_from_u64(seed),
            vars: Vec::new(),
        }
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.random).unwrap().clone()
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.random.random_bool(probability)
    }

    fn value(&mut self, ty: Type, edges: f64, nulls: f64) -> Value {
        if self.chance(nulls) {
            return Value::Null;
        }
        let (everyday, extreme) = samples(ty.kind);
        let choices = if self.chance(edges) {
            extreme
        } else {
            everyday
        };
        text::parse(self.pick(choices), ty, &FormatSettings::default()).unwrap()
    }

    /// Some columns have no nulls, and most have no extreme values, so that their ranges prove things.
    pub fn column(&mut self, ty: Type, rows: usize) -> Vec<Value> {
        let (edges, nulls) = (
            self.pick(&[0.0, 0.0, 0.1]),
            self.pick(&[0.0, 0.0, 0.2, 0.2, 0.2, 0.9]),
        );
        (0..rows).map(|_| self.value(ty, edges, nulls)).collect()
    }

    pub fn any_type(&mut self) -> Type {
        self.pick(&column_types()).unmodified()
    }

    fn leaf(&mut self, ty: Type) -> Expr {
        let vars: Vec<_> = self
            .vars
            .iter()
            .copied()
            .filter(|(_, var)| var.kind == ty.kind)
            .collect();
        if vars.is_empty() || self.chance(0.3) {
            return Expr::constant(self.value(ty, 0.1, 0.05), ty);
        }
        let (var, own_type) = self.pick(&vars);
        Expr::Var(var, own_type)
    }

    /// Of the kind of `ty`, which has no modifier.
    pub fn expr(&mut self, ty: Type, depth: usize) -> Expr {
        if depth == 0 || self.chance(0.1) {
            return self.leaf(ty);
        }
        let depth = depth - 1;
        let result = |generator: &mut Self| generator.expr(ty, depth).cast(ty, false);
        match self.random.random_range(0..12) {
            0 => Expr::Coalesce(vec![result(self), result(self)], ty),
            1 | 2 => {
                let operand = self
                    .chance(0.3)
                    .then(|| Box::new(self.expr(Type::INT4, depth)));
                let test = if operand.is_some() {
                    Type::INT4
                } else {
                    Type::BOOL
                };
                let count = self.pick(&[1, 2]);
                Expr::Case {
                    operand,
                    branches: (0..count)
                        .map(|_| (self.expr(test, depth), result(self)))
                        .collect(),
                    otherwise: Box::new(result(self)),
                    ty,
                }
            }
            _ => match ty.kind {
                Kind::Bool => self.condition(depth),
                kind if kind.is_number() => self.number(ty, depth),
                Kind::Date => call(
                    self.pick(&["+", "-"]),
                    vec![self.expr(ty, depth), self.expr(Type::INT4, depth)],
                ),
                Kind::Timestamp => self.expr(Type::DATE, depth).cast(ty, true),
                Kind::Text if self.chance(0.5) => {
                    call("||", vec![self.expr(ty, depth), self.expr(ty, depth)])
                }
                Kind::Text => {
                    let from = self.any_type();
                    self.expr(from, depth).cast(ty, true)
                }
                _ => self.leaf(ty),
            },
        }
    }

    fn number(&mut self, ty: Type, depth: usize) -> Expr {
        let is_numeric = ty.is(Kind::Numeric);
        match self.random.random_range(0..10) {
            0 | 1 => {
                let from = self.pick(&[Type::INT2, Type::INT8, Type::NUMERIC]);
                self.expr(from, depth).cast(ty, true)
            }
            2 => call(self.pick(&["-", "abs"]), vec![self.expr(ty, depth)]),
            3 if is_numeric => call(
                "round",
                vec![
                    self.expr(ty, depth),
                    Expr::constant(self.pick(&[-1, 1, 3]).into(), Type::INT4),
                ],
            ),
            5 if is_numeric => {
                let quotient = call("/", vec![self.leaf(ty), self.leaf(ty)]);
                let operand = if self.chance(0.7) {
                    quotient
                } else {
                    self.expr(ty, depth)
                };
                call(
                    self.pick(&["floor", "ceil", "trunc", "round"]),
                    vec![operand],
                )
            }
            4 if is_numeric => self
                .expr(ty, depth)
                .cast(ty.with_modifiers(&[3, 1]).unwrap(), true),
            3 if ty.is(Kind::Int4) => call(
                "-",
                vec![self.expr(Type::DATE, depth), self.expr(Type::DATE, depth)],
            ),
            _ => {
                let symbols = ["+", "-", "*", "+", "*", "/", "%"];
                let symbol = self.pick(&symbols[..if ty.kind.is_float() { 6 } else { 7 }]);
                call(symbol, vec![self.expr(ty, depth), self.expr(ty, depth)])
            }
        }
    }

    fn condition(&mut self, depth: usize) -> Expr {
        use CompareOp::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
        let ty = self.any_type();
        let operands = |generator: &mut Self, ty| {
            (0..3)
                .map(|_| generator.expr(ty, depth).cast(ty, false))
                .collect()
        };
        match self.random.random_range(0..12) {
            0 | 1 => Expr::And(operands(self, Type::BOOL)),
            2 => Expr::Or(operands(self, Type::BOOL)),
            3 => Expr::Not(Box::new(self.expr(Type::BOOL, depth))),
            4 => Expr::IsNull(Box::new(self.expr(ty, depth))),
            5 => Expr::InList(
                Box::new(self.expr(ty, depth)),
                (0..2).map(|_| self.leaf(ty)).collect(),
            ),
            6 => {
                let set = ValueSet::new((0..3).map(|_| self.value(ty, 0.2, 0.1)).collect());
                Expr::InSet(Box::new(self.expr(ty, depth)), Arc::new(set))
            }
            choice => {
                let other = if ty.kind.is_number() {
                    self.pick(&[ty, Type::INT8, Type::NUMERIC])
                } else {
                    ty
                };
                let (left, right) = comparable(self.expr(ty, depth), self.expr(other, depth / 2));
                match choice {
                    7 => Expr::Same(Box::new(left), Box::new(right)),
                    _ => Expr::compare(self.pick(&[Eq, NotEq, Lt, LtEq, Gt, GtEq]), left, right),
                }
            }
        }
    }
}
