//! Expressions as EXPLAIN shows them.

use albireo_types::{FormatSettings, Kind, Type, Value, text};
use itertools::Itertools;

use crate::{
    AggregateCall, AggregateKind, Builtin, ElementTest, Expr, Function, SortKey, VarId, WindowCall,
    WindowFunction, quote_literal,
};

type Names<'a> = &'a dyn Fn(VarId) -> String;

/// How much of a long `IN` list is shown.
const MAX_LISTED_VALUES: usize = 100;

impl Expr {
    pub fn display(&self, names: Names) -> String {
        let show = |expr: &Expr| expr.display(names);
        match self {
            Self::Const(constant) => literal(&constant.value, constant.ty),
            Self::Var(var, _) => names(*var),
            Self::Param(position, _) => format!("${}", position + 1),
            Self::Call(function, arguments, _) => call(function, arguments, names),
            Self::Cast { input, to, .. } => format!("({})::{to}", show(input)),
            Self::Compare(op, left, right) => {
                format!("({} {} {})", show(left), op.symbol(), show(right))
            }
            Self::Same(left, right) => {
                format!("({} IS NOT DISTINCT FROM {})", show(left), show(right))
            }
            Self::And(items) => format!("({})", list(items, " AND ", names)),
            Self::Or(items) => format!("({})", list(items, " OR ", names)),
            Self::Not(input) => match &**input {
                Self::IsNull(inner) => format!("({} IS NOT NULL)", show(inner)),
                other => format!("(NOT {})", show(other)),
            },
            Self::IsNull(input) => format!("({} IS NULL)", show(input)),
            Self::Case {
                operand,
                branches,
                otherwise,
                ..
            } => {
                let branches = branches
                    .iter()
                    .map(|(when, then)| format!("WHEN {} THEN {}", show(when), show(then)));
                let parts = operand.as_deref().map(show).into_iter();
                let parts = parts.chain(branches).join(" ");
                format!("CASE {parts} ELSE {} END", show(otherwise))
            }
            Self::Coalesce(items, _) => format!("COALESCE({})", list(items, ", ", names)),
            Self::InList(input, items) => {
                format!("({} IN ({}))", show(input), list(items, ", ", names))
            }
            Self::InSet(input, set) => {
                let shown = set.values.iter().take(MAX_LISTED_VALUES);
                let values = shown
                    .map(|value| literal(value, input.ty().unmodified()))
                    .chain((set.values.len() > MAX_LISTED_VALUES).then(|| "...".to_owned()))
                    .chain(set.has_null.then(|| "NULL".to_owned()))
                    .join(", ");
                format!("({} IN ({values}))", show(input))
            }
            Self::Quantified {
                test,
                all,
                left,
                array,
            } => {
                let symbol = match test {
                    ElementTest::Compare(op) => op.symbol(),
                    ElementTest::Operator(function) => function.name,
                };
                let quantifier = if *all { "ALL" } else { "ANY" };
                format!("({} {symbol} {quantifier} ({}))", show(left), show(array))
            }
            Self::Array(items, _) => format!("ARRAY[{}]", list(items, ", ", names)),
            Self::Row(items) => format!("ROW({})", list(items, ", ", names)),
            Self::Subquery { id, .. } => format!("(SubPlan {})", id.0 + 1),
        }
    }
}

impl SortKey {
    pub fn display(&self, names: Names) -> String {
        let suffix = match (self.order.descending, self.order.nulls_first) {
            (false, false) => "",
            (false, true) => " NULLS FIRST",
            (true, true) => " DESC",
            (true, false) => " DESC NULLS LAST",
        };
        format!("{}{suffix}", self.expr.display(names))
    }
}

impl AggregateCall {
    pub fn display(&self, names: Names) -> String {
        let name = self.function.name;
        let mut keys = self.order_by.iter().map(|key| key.display(names));
        let keys = keys.join(", ");
        let distinct = if self.distinct { "DISTINCT " } else { "" };
        let arguments = list(&self.arguments, ", ", names);
        let call = match self.arguments.split_last() {
            None => format!("{name}(*)"),
            Some((_, direct)) if self.function.ordered_set => {
                let direct = list(direct, ", ", names);
                format!("{name}({direct}) WITHIN GROUP (ORDER BY {keys})")
            }
            Some(_) if keys.is_empty() => format!("{name}({distinct}{arguments})"),
            Some(_) => format!("{name}({distinct}{arguments} ORDER BY {keys})"),
        };
        call + &filter(self.filter.as_ref(), names)
    }
}

impl WindowCall {
    /// Without the `OVER` clause.
    pub fn display(&self, names: Names) -> String {
        let arguments = match self.function {
            WindowFunction::Aggregate(function) if function.kind == AggregateKind::CountStar => {
                "*".to_owned()
            }
            _ => list(&self.arguments, ", ", names),
        };
        let filter = filter(self.filter.as_ref(), names);
        format!("{}({arguments}){filter}", self.function.name())
    }
}

fn filter(condition: Option<&Expr>, names: Names) -> String {
    condition.map_or_else(String::new, |condition| {
        format!(" FILTER (WHERE {})", condition.display(names))
    })
}

fn list(items: &[Expr], separator: &str, names: Names) -> String {
    items.iter().map(|item| item.display(names)).join(separator)
}

fn call(function: &Function, arguments: &[Expr], names: Names) -> String {
    let name = function.name;
    let show = |expr: &Expr| expr.display(names);
    match (function.op, arguments) {
        (Some(Builtin::Subscript), [array, subscripts @ ..]) => {
            format!("{}[{}]", show(array), list(subscripts, "][", names))
        }
        (Some(Builtin::Slice), [array, bounds @ ..]) => {
            let mut ranges = bounds.chunks(2).map(|range| list(range, ":", names));
            format!("{}[{}]", show(array), ranges.join("]["))
        }
        (_, [operand]) if function.is_operator() => format!("({name} {})", show(operand)),
        (_, [left, right]) if function.is_operator() => {
            format!("({} {name} {})", show(left), show(right))
        }
        _ => format!("{name}({})", list(arguments, ", ", names)),
    }
}

fn literal(value: &Value, ty: Type) -> String {
    let text = || text::to_string(value, ty, &FormatSettings::default());
    match value {
        Value::Null => "NULL".to_owned(),
        Value::Bool(value) => value.to_string(),
        Value::Int(value) if ty.kind.is_integer() => value.to_string(),
        Value::Numeric(value) if value.is_finite() => value.to_string(),
        _ if ty.is(Kind::Unknown) => quote_literal(&text()),
        _ => format!("{}::{ty}", quote_literal(&text())),
    }
}
