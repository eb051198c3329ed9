//! The shapes of conditions, and how they treat nulls.

use albireo_expr::{CompareOp, Expr, VarId};

use crate::plan::{JoinKey, VarSet};

/// The two sides of `=`.
pub fn equality(condition: &Expr) -> Option<(&Expr, &Expr)> {
    match condition {
        Expr::Compare(CompareOp::Eq, left, right) => Some((left, right)),
        _ => None,
    }
}

/// The two sides of `=`, in both orders.
pub fn equality_both_ways(condition: &Expr) -> impl Iterator<Item = (&Expr, &Expr)> {
    let sides = equality(condition).into_iter();
    sides.flat_map(|(left, right)| [(left, right), (right, left)])
}

/// The two sides of anything that a hash table can test, and whether nulls match.
pub fn hashable(condition: &Expr) -> Option<(&Expr, &Expr, bool)> {
    match condition {
        Expr::Same(left, right) => Some((left, right, true)),
        _ => equality(condition).map(|(left, right)| (left, right, false)),
    }
}

/// The condition as a key between inputs that offer these variables.
pub fn join_key(condition: &Expr, left: &VarSet, right: &VarSet) -> Option<JoinKey> {
    let (a, b, nulls_equal) = hashable(condition)?;
    let only =
        |expr, side: &VarSet, other: &VarSet| side.is_read_by(expr) && !other.is_read_by(expr);
    [(a, b), (b, a)]
        .into_iter()
        .find(|(a, b)| only(a, left, right) && only(b, right, left))
        .map(|(a, b)| JoinKey {
            left: a.clone(),
            right: b.clone(),
            nulls_equal,
        })
}

/// Reads a comparison as `var op other`.
pub fn comparison_of(condition: &Expr, var: VarId) -> Option<(CompareOp, &Expr)> {
    match condition {
        Expr::Compare(op, left, right) if left.as_var() == Some(var) => Some((*op, right)),
        Expr::Compare(op, left, right) if right.as_var() == Some(var) => Some((op.flipped(), left)),
        _ => None,
    }
}

/// The operands of an `AND`; any other condition itself.
pub fn conjuncts(condition: &Expr) -> &[Expr] {
    match condition {
        Expr::And(items) => items,
        other => std::slice::from_ref(other),
    }
}

pub fn equals(left: Expr, right: Expr) -> Expr {
    Expr::compare(CompareOp::Eq, left, right)
}

/// `IS NOT DISTINCT FROM` as a condition. Unless both sides can be null, `=` is the same.
pub fn not_distinct(left: Expr, right: Expr, has_nulls: bool) -> Expr {
    if has_nulls {
        Expr::Same(Box::new(left), Box::new(right))
    } else {
        equals(left, right)
    }
}

pub fn is_null(expr: Expr) -> Expr {
    Expr::IsNull(Box::new(expr))
}

pub fn is_not_null(expr: Expr) -> Expr {
    is_null(expr).negated()
}

/// Whether the condition cannot hold while all the variables that `is_null` picks are null.
pub fn rejects_nulls(condition: &Expr, is_null: &impl Fn(VarId) -> bool) -> bool {
    match condition {
        Expr::And(items) => items.iter().any(|item| rejects_nulls(item, is_null)),
        Expr::Or(items) => items.iter().all(|item| rejects_nulls(item, is_null)),
        Expr::Not(inner) => match &**inner {
            Expr::IsNull(tested) => becomes_null(tested, is_null),
            other => becomes_null(other, is_null),
        },
        other => becomes_null(other, is_null),
    }
}

/// Whether the expression is null while all the variables that `is_null` picks are.
pub fn becomes_null(expr: &Expr, is_null: &impl Fn(VarId) -> bool) -> bool {
    let null = |expr: &Expr| becomes_null(expr, is_null);
    match expr {
        Expr::Var(var, _) => is_null(*var),
        Expr::Call(function, arguments, _) => function.strict && arguments.iter().any(null),
        Expr::Compare(_, left, right) => null(left) || null(right),
        Expr::Cast { input, .. } | Expr::Not(input) | Expr::InSet(input, _) => null(input),
        Expr::InList(input, items) => !items.is_empty() && null(input),
        Expr::And(items) | Expr::Or(items) | Expr::Coalesce(items, _) => items.iter().all(null),
        _ => false,
    }
}

/// Whether the expression holds a subquery that depends on the row.
pub fn has_row_subquery(expr: &Expr) -> bool {
    expr.any(&mut |expr| matches!(expr, Expr::Subquery { arguments, .. } if !arguments.is_empty()))
}
