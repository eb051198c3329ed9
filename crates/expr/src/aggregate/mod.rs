//! Aggregate functions, and the accumulators that compute them one row at a time.

mod collecting;
mod exact;
mod float;
mod input;
mod simple;

use std::fmt;

use albireo_types::{Result, Type, Value};

pub use exact::{VARIANCE_FROM_SUMS, average, variance};
pub(crate) use input::compare_keys;

use crate::registry::{Registry, Signature};
use crate::{AggregateCall, Environment, Expr};

pub trait Accumulator: Send {
    /// Takes one row's values. It skips nulls itself, where the function does.
    fn update(&mut self, values: &[Value], environment: &dyn Environment) -> Result<()>;

    /// Takes back the oldest row, for a sliding frame. After `false` the state is of no more use.
    fn retract(&mut self, _values: &[Value]) -> Result<bool> {
        Ok(false)
    }

    /// The result so far. More rows may follow.
    fn finish(&self, environment: &dyn Environment) -> Result<Value>;

    /// Roughly the bytes that it holds besides itself. Takes constant time.
    fn heap_size(&self) -> usize {
        0
    }
}

/// Aggregates that the optimizer or the analytic engine treats specially.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AggregateKind {
    CountStar,
    Count,
    Sum,
    Avg,
    Min,
    Max,
    BoolAnd,
    BoolOr,
    VarSamp,
    VarPop,
    StddevSamp,
    StddevPop,
    AnyValue,
    Other,
}

pub struct Aggregate {
    pub name: &'static str,
    pub kind: AggregateKind,
    /// Whether it is called with `WITHIN GROUP`. Its last argument is then the sorted expression.
    pub ordered_set: bool,
    pub(crate) signature: Signature,
    pub(crate) start: Box<dyn Fn() -> Box<dyn Accumulator> + Send + Sync>,
}

impl PartialEq for Aggregate {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Debug for Aggregate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{:?}", self.name, self.signature.parameters)
    }
}

impl AggregateCall {
    /// What the accumulator takes for each row: the arguments, then the sort keys.
    pub fn inputs(&self) -> impl Iterator<Item = &Expr> {
        self.arguments
            .iter()
            .chain(self.order_by.iter().map(|key| &key.expr))
    }

    /// It applies `DISTINCT` and `ORDER BY`. `FILTER` is left to the caller.
    pub fn accumulator(&self) -> Box<dyn Accumulator> {
        let ignores_order = self.function.kind != AggregateKind::Other && self.arguments.len() == 1;
        match (self.distinct, self.order_by.is_empty()) {
            (false, true) => (self.function.start)(),
            (true, true) if ignores_order => Box::new(input::Distinct::new(self.function)),
            _ => Box::new(input::Sorted::new(self)),
        }
    }
}

impl Registry {
    /// Each group starts from a copy of `empty`.
    fn aggregate(
        &mut self,
        name: &'static str,
        kind: AggregateKind,
        signature: Signature,
        empty: impl Accumulator + Clone + Sync + 'static,
    ) -> &mut Aggregate {
        self.aggregates
            .entry(name)
            .or_default()
            .push_mut(Aggregate {
                name,
                kind,
                ordered_set: false,
                signature,
                start: Box::new(move || Box::new(empty.clone())),
            })
    }
}

fn unary(argument: Type, result: Type) -> Signature {
    Signature::exact(&[argument], result)
}

/// The names of the variance family.
const SPREADS: [(&str, AggregateKind); 6] = [
    ("variance", AggregateKind::VarSamp),
    ("var_samp", AggregateKind::VarSamp),
    ("var_pop", AggregateKind::VarPop),
    ("stddev", AggregateKind::StddevSamp),
    ("stddev_samp", AggregateKind::StddevSamp),
    ("stddev_pop", AggregateKind::StddevPop),
];

impl AggregateKind {
    /// What a sum of squared deviations is divided by.
    fn degrees_of_freedom(self, count: i64) -> i64 {
        count - i64::from(matches!(self, Self::VarSamp | Self::StddevSamp))
    }

    fn is_deviation(self) -> bool {
        matches!(self, Self::StddevSamp | Self::StddevPop)
    }
}

pub(crate) fn register(registry: &mut Registry) {
    collecting::register(registry);
    exact::register(registry);
    float::register(registry);
    simple::register(registry);
}
