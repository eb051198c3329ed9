//! Which of a scan's conditions an index can enforce, and which order it gives.

use albireo_expr::{Builtin, CompareOp, ElementTest, Expr, SortKey, VarId, like_prefix};
use albireo_schema::{IndexPlacement, ShardMethod};
use albireo_types::{ColumnId, Kind, Type, Value};
use smallvec::SmallVec;

use crate::optimizer::analysis::conditions::{comparison_of, conjuncts, rejects_nulls};
use crate::optimizer::analysis::properties::column_var;
use crate::plan::{Access, IndexAccess, KeyBound, KeyConditions, KeyMatch, Scan, VarSet};

const UNKNOWN_ARRAY_LENGTH: f64 = 10.0;
/// Hashing scatters a range. Up to this many integers between constant bounds are looked up one by one.
const MAX_LISTED_INTEGERS: i64 = 4096;

/// The conditions of a scan on a list of key columns.
pub struct KeyMatches {
    pub conditions: KeyConditions,
    /// Positions in the scan's filter of the conditions that narrow the ranges.
    pub used: SmallVec<[usize; 4]>,
    pub ranges: f64,
}

pub struct IndexMatch {
    pub index: usize,
    pub keys: KeyMatches,
}

impl KeyMatches {
    /// `own` are the scan's variables.
    pub fn on_shard_key(scan: &Scan, own: &VarSet) -> Self {
        Self::new(scan, own, scan.table.shard_columns().iter().copied(), true)
    }

    fn new(
        scan: &Scan,
        own: &VarSet,
        columns: impl Iterator<Item = ColumnId>,
        routes: bool,
    ) -> Self {
        let mut found = Self {
            conditions: KeyConditions::default(),
            used: SmallVec::new(),
            ranges: 1.0,
        };
        for column in columns {
            let Some(var) = column_var(scan, column) else {
                break;
            };
            let conditions = scan.filter.iter().enumerate();
            let matches = conditions.filter_map(|(position, condition)| {
                Some((position, key_match(condition, var, own)?))
            });
            match matches.min_by(|(_, (_, a)), (_, (_, b))| a.total_cmp(b)) {
                Some((position, (key, values))) => {
                    found.conditions.prefix.push(key);
                    found.used.push(position);
                    found.ranges *= values;
                }
                None => {
                    found.add_bounds(scan, own, var);
                    if !(routes && is_hashed(scan, column) && found.list_bounded_integers()) {
                        break;
                    }
                }
            }
        }
        found
    }

    fn add_bounds(&mut self, scan: &Scan, own: &VarSet, var: VarId) {
        for (position, condition) in scan.filter.iter().enumerate() {
            let (lower, upper) = bounds(condition, var, own);
            if tighten(&mut self.conditions.lower, lower, true)
                | tighten(&mut self.conditions.upper, upper, false)
            {
                self.used.push(position);
            }
        }
    }

    /// Turns the bounds into a list of values, and tells whether that could be done.
    fn list_bounded_integers(&mut self) -> bool {
        let end = |bound: &Option<KeyBound>, step: i64| {
            let bound = bound.as_ref()?;
            let value = bound.value.as_constant()?.as_int()?;
            value.checked_add(if bound.inclusive { 0 } else { step })
        };
        let ends = end(&self.conditions.lower, 1).zip(end(&self.conditions.upper, -1));
        let Some((first, last)) =
            ends.filter(|(first, last)| last.saturating_sub(*first) < MAX_LISTED_INTEGERS)
        else {
            return false;
        };
        let values: Vec<_> = (first..=last).map(Value::Int).collect();
        self.ranges *= values.len() as f64;
        let list = Expr::constant(Value::array(values), Type::INT8.array_of());
        self.conditions.prefix.push(KeyMatch::AnyOf(list));
        (self.conditions.lower, self.conditions.upper) = (None, None);
        true
    }
}

fn is_hashed(scan: &Scan, column: ColumnId) -> bool {
    scan.table.key_prefix().is_some_and(|rule| {
        matches!(rule.method, ShardMethod::Hash { .. }) && rule.columns.contains(&column)
    })
}

impl IndexMatch {
    /// `own` are the scan's variables.
    pub fn new(scan: &Scan, own: &VarSet, position: usize) -> Self {
        let index = &scan.table.indexes[position];
        let columns = index.keys.iter().map(|key| key.column);
        let routes = scan.table.placement(index) == IndexPlacement::Rows;
        Self {
            index: position,
            keys: KeyMatches::new(scan, own, columns, routes),
        }
    }

    pub fn access(self, reverse: bool) -> Access {
        Access::Index(IndexAccess {
            index: self.index,
            keys: self.keys.conditions,
            reverse,
        })
    }

    /// Whether each range is one whole key of a unique index.
    pub fn reads_single_rows(&self, scan: &Scan) -> bool {
        let index = &scan.table.indexes[self.index];
        index.is_unique()
            && self.keys.conditions.prefix.len() == index.keys.len()
            && !self
                .keys
                .conditions
                .prefix
                .iter()
                .any(|key| matches!(key, KeyMatch::Null))
    }

    /// Whether the index gives this order, and if so whether it must be read in reverse.
    pub fn direction_for(&self, scan: &Scan, order: &[SortKey]) -> Option<bool> {
        let index = &scan.table.indexes[self.index];
        let is_fixed = |position: usize| {
            matches!(
                self.keys.conditions.prefix.get(position),
                Some(KeyMatch::Equal(_) | KeyMatch::Null)
            )
        };
        let key_vars: SmallVec<[_; 4]> = index
            .keys
            .iter()
            .map(|key| column_var(scan, key.column))
            .collect();
        let has_nulls = |position: usize| {
            let is_key = |var| Some(var) == key_vars[position];
            !scan
                .table
                .column(index.keys[position].column)
                .is_some_and(|column| column.not_null)
                && !scan
                    .filter
                    .iter()
                    .any(|condition| rejects_nulls(condition, &is_key))
        };
        let mut varying = (0..index.keys.len()).filter(|position| !is_fixed(*position));
        let mut reverse = None;
        for wanted in order {
            let var = wanted.expr.as_var();
            if var.is_some()
                && (0..index.keys.len())
                    .any(|position| is_fixed(position) && key_vars[position] == var)
            {
                continue;
            }
            let Some(position) = varying.next() else {
                // Later keys only break ties, and a unique key leaves none.
                let is_total = index.is_unique() && !(0..index.keys.len()).any(has_nulls);
                return is_total.then_some(reverse.unwrap_or(false));
            };
            let key = index.keys[position];
            let flipped = key.descending != wanted.order.descending;
            let nulls_agree = (key.nulls_first != flipped) == wanted.order.nulls_first;
            if var.is_none()
                || key_vars[position] != var
                || *reverse.get_or_insert(flipped) != flipped
                || (!nulls_agree && has_nulls(position))
            {
                return None;
            }
        }
        Some(reverse.unwrap_or(false))
    }
}

/// The positions in a scan's filter of the conditions that narrow what its index reads.
pub fn index_conditions(scan: &Scan) -> SmallVec<[usize; 4]> {
    let Access::Index(access) = &scan.access else {
        return SmallVec::new();
    };
    let own = scan.columns.iter().map(|(_, var)| *var).collect();
    IndexMatch::new(scan, &own, access.index).keys.used
}

/// With the number of values that it allows.
fn key_match(condition: &Expr, var: VarId, own: &VarSet) -> Option<(KeyMatch, f64)> {
    let is_key = |expr: &Expr| expr.as_var() == Some(var);
    let is_listable = |expr: &Expr| is_key(expr) && !expr.ty().array;
    let array_type = |element: &Expr| element.ty().unmodified().array_of();
    Some(match condition {
        Expr::Var(..) if is_key(condition) => (KeyMatch::Equal(Expr::bool(true)), 1.0),
        Expr::Not(input) if is_key(input) => (KeyMatch::Equal(Expr::bool(false)), 1.0),
        Expr::IsNull(input) if is_key(input) => (KeyMatch::Null, 1.0),
        Expr::InSet(input, set) if is_listable(input) => {
            let array = Expr::constant(Value::array(set.values.clone()), array_type(input));
            (KeyMatch::AnyOf(array), set.values.len() as f64)
        }
        Expr::InList(input, items)
            if is_listable(input) && !items.iter().any(|item| own.is_read_by(item)) =>
        {
            (
                KeyMatch::AnyOf(Expr::Array(items.clone(), array_type(input))),
                items.len() as f64,
            )
        }
        Expr::Quantified {
            test: ElementTest::Compare(CompareOp::Eq),
            all: false,
            left,
            array,
        } if is_listable(left) && !own.is_read_by(array) => {
            (KeyMatch::AnyOf((**array).clone()), UNKNOWN_ARRAY_LENGTH)
        }
        _ => match comparison_of(condition, var)? {
            (CompareOp::Eq, value) if !own.is_read_by(value) => {
                (KeyMatch::Equal(value.clone()), 1.0)
            }
            _ => return None,
        },
    })
}

type Bounds = (Option<KeyBound>, Option<KeyBound>);

fn bounds(condition: &Expr, var: VarId, own: &VarSet) -> Bounds {
    match condition {
        Expr::Or(arms) => shared_bounds(arms, var, own),
        Expr::Call(function, arguments, _) => match (function.op, &arguments[..]) {
            (Some(op @ (Builtin::Like | Builtin::StartsWith)), [column, pattern])
                if column.as_var() == Some(var) && !column.ty().is(Kind::Bpchar) =>
            {
                match pattern.as_constant().and_then(Value::as_str) {
                    Some(pattern) if op == Builtin::Like => prefix_bounds(like_prefix(pattern).0),
                    Some(prefix) => prefix_bounds(prefix.to_owned()),
                    None => (None, None),
                }
            }
            _ => (None, None),
        },
        _ => {
            let Some((op, value)) =
                comparison_of(condition, var).filter(|(_, value)| !own.is_read_by(value))
            else {
                return (None, None);
            };
            let bound = |inclusive| {
                Some(KeyBound {
                    value: value.clone(),
                    inclusive,
                })
            };
            match op {
                CompareOp::Eq => (bound(true), bound(true)),
                CompareOp::Gt | CompareOp::GtEq => (bound(op == CompareOp::GtEq), None),
                CompareOp::Lt | CompareOp::LtEq => (None, bound(op == CompareOp::LtEq)),
                CompareOp::NotEq => (None, None),
            }
        }
    }
}

/// A bound that every arm sets at the same value. `(a, b) > (1, 2)` comes as such an `OR`.
fn shared_bounds(arms: &[Expr], var: VarId, own: &VarSet) -> Bounds {
    let mut each = arms.iter().map(|arm| {
        let parts = conjuncts(arm).iter().map(|part| bounds(part, var, own));
        parts.fold((None, None), |all: Bounds, part| {
            (all.0.or(part.0), all.1.or(part.1))
        })
    });
    let shared = |a: Option<KeyBound>, b: Option<KeyBound>| {
        let (a, b) = a
            .zip(b)
            .filter(|(a, b)| a.value == b.value && !a.value.can_fail())?;
        Some(KeyBound {
            value: a.value,
            inclusive: a.inclusive || b.inclusive,
        })
    };
    let first = each.next().unwrap_or((None, None));
    each.fold(first, |all, arm| {
        (shared(all.0, arm.0), shared(all.1, arm.1))
    })
}

fn prefix_bounds(prefix: String) -> Bounds {
    let bound = |text: String, inclusive| KeyBound {
        value: Expr::constant(Value::text(text), Type::TEXT),
        inclusive,
    };
    let mut end = prefix.clone();
    let next = end.pop().and_then(|last| (last..=char::MAX).nth(1));
    end.extend(next);
    (
        (!prefix.is_empty()).then(|| bound(prefix, true)),
        next.map(|_| bound(end, false)),
    )
}

/// Tells whether `new` took the place of `old`.
fn tighten(old: &mut Option<KeyBound>, new: Option<KeyBound>, is_lower: bool) -> bool {
    let Some(new) = new else {
        return false;
    };
    let is_tighter =
        old.as_ref().is_none_or(
            |old| match (old.value.as_constant(), new.value.as_constant()) {
                (Some(old), Some(new)) => {
                    if is_lower {
                        new > old
                    } else {
                        new < old
                    }
                }
                // A bound that changes with an outer row is the one that makes a lookup narrow.
                (old, _) => old.is_some(),
            },
        );
    if is_tighter {
        *old = Some(new);
    }
    is_tighter
}
