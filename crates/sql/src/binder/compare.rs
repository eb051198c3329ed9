//! Operators, and the comparisons that are built from them: of rows, `BETWEEN`, `IN` and `ANY`.

use albireo_expr::{CompareOp, ElementTest, Expr, cast, resolve};
use albireo_types::{Error, Result, Type};

use super::Binder;
use super::catalog::array_type;
use super::coerce::{Operand, is_unknown, types_of};
use super::expr::negate_if;
use crate::parser::syntax::{self, ExprKind, Quantified};
use crate::position::{Locate, Position, bail, error};

/// One side of a comparison. Two rows are compared field by field, each pair by its own types.
enum Side {
    Value(Operand),
    Row(Vec<Operand>),
}

/// The test that an operator makes, and the types that it takes.
pub(super) fn boolean_operator(
    symbol: &str,
    left: Type,
    right: Type,
) -> Result<(ElementTest, Type, Type)> {
    if let Some(op) = CompareOp::from_symbol(symbol) {
        let (left, right) = cast::comparison_types(op, left, right)?;
        return Ok((ElementTest::Compare(op), left, right));
    }
    let resolved = resolve::operator(symbol, &[left, right])?;
    if resolved.result != Type::BOOL {
        bail!(
            WRONG_OBJECT_TYPE,
            "op ANY/ALL requires operator to yield boolean"
        );
    }
    Ok((
        ElementTest::Operator(resolved.function),
        resolved.arguments[0],
        resolved.arguments[1],
    ))
}

impl Binder<'_> {
    pub(super) fn operator(
        &mut self,
        symbol: &str,
        mut operands: Vec<Operand>,
        at: Position,
    ) -> Result<Expr> {
        if let Some(op) = CompareOp::from_symbol(symbol)
            && operands.len() == 2
            && let (Some(right), Some(left)) = (operands.pop(), operands.pop())
        {
            let (left, right) = self.comparable(op, left, right, at)?;
            return Ok(Expr::compare(op, left, right));
        }
        let resolved = resolve::operator(symbol, &types_of(&operands)).at(at)?;
        let arguments = self.convert_all(operands, &resolved.arguments)?;
        Ok(Expr::Call(resolved.function, arguments, resolved.result))
    }

    fn comparable(
        &mut self,
        op: CompareOp,
        left: Operand,
        right: Operand,
        at: Position,
    ) -> Result<(Expr, Expr)> {
        let types = cast::comparison_types(op, left.0.ty(), right.0.ty()).at(at)?;
        Ok((self.convert(left, types.0)?, self.convert(right, types.1)?))
    }

    fn side(&mut self, expr: &syntax::Expr) -> Result<Side> {
        match &expr.kind {
            ExprKind::Row(fields) => self
                .nested(1, |binder| binder.fields(fields))
                .map(Side::Row),
            _ => self.operand(expr).map(Side::Value),
        }
    }

    fn duplicate_side(&mut self, side: &Side) -> Result<Side> {
        match side {
            Side::Value(value) => self.duplicate(value).map(Side::Value),
            Side::Row(fields) => self.each(fields, Self::duplicate).map(Side::Row),
        }
    }

    fn discard_side(&mut self, side: Side) {
        match side {
            Side::Value(value) => self.discard(value),
            Side::Row(fields) => fields.into_iter().for_each(|field| self.discard(field)),
        }
    }

    fn side_value(&mut self, side: Side, at: Position) -> Result<Operand> {
        match side {
            Side::Value(value) => Ok(value),
            Side::Row(fields) => Ok((Expr::Row(self.each(fields, Self::settle)?), at)),
        }
    }

    pub(super) fn infix(
        &mut self,
        left: &syntax::Expr,
        symbol: &str,
        right: &syntax::Expr,
        at: Position,
    ) -> Result<Expr> {
        let left = self.side(left)?;
        let right = match (&left, &right.kind) {
            (Side::Row(fields), ExprKind::Subquery(query)) => {
                Side::Row(self.row_subquery(query, fields.len(), right.at)?)
            }
            _ => self.side(right)?,
        };
        self.apply(symbol, left, right, at)
    }

    fn apply(&mut self, symbol: &str, left: Side, right: Side, at: Position) -> Result<Expr> {
        match (left, right) {
            (Side::Row(left), Side::Row(right)) => self.compare_rows(symbol, left, right, at),
            (left, right) => {
                let operands = vec![self.side_value(left, at)?, self.side_value(right, at)?];
                self.operator(symbol, operands, at)
            }
        }
    }

    pub(super) fn compare_rows(
        &mut self,
        symbol: &str,
        left: Vec<Operand>,
        right: Vec<Operand>,
        at: Position,
    ) -> Result<Expr> {
        let pairs = pair_fields(left, right, at)?;
        let op = CompareOp::from_symbol(symbol);
        if pairs.is_empty() {
            bail!(
                FEATURE_NOT_SUPPORTED,
                at,
                "cannot compare rows of zero length"
            );
        }
        if pairs.len() == 1 || matches!(op, Some(CompareOp::Eq | CompareOp::NotEq)) {
            let tests = self.each(pairs, |binder, (left, right)| {
                binder.operator(symbol, vec![left, right], at)
            })?;
            return Ok(if op == Some(CompareOp::NotEq) {
                Expr::or(tests)
            } else {
                Expr::and(tests)
            });
        }
        let Some(op) = op else {
            bail!(
                FEATURE_NOT_SUPPORTED,
                at,
                "could not determine interpretation of row comparison operator {symbol}"
            );
        };
        self.nested(2 * pairs.len(), |binder| binder.order_rows(op, pairs, at))
    }

    /// `(a, b) < (x, y)` is `a <= x AND (a < x OR b < y)`, whose first part can bound an index scan.
    /// A null in `a` or `x` must make it null whatever follows, which `a = x AND` sees to.
    fn order_rows(
        &mut self,
        op: CompareOp,
        pairs: Vec<(Operand, Operand)>,
        at: Position,
    ) -> Result<Expr> {
        let (strict, loose) = match op {
            CompareOp::Lt | CompareOp::LtEq => (CompareOp::Lt, CompareOp::LtEq),
            _ => (CompareOp::Gt, CompareOp::GtEq),
        };
        let pairs = self.each(pairs, |binder, (left, right)| {
            binder.comparable(op, left, right, at)
        })?;
        let mut rest = None;
        for (left, right) in pairs.into_iter().rev() {
            let Some(later) = rest else {
                rest = Some(Expr::compare(op, left, right));
                continue;
            };
            let (left, right) = ((left, at), (right, at));
            let mut test = |op| {
                Ok::<_, Error>(Expr::compare(
                    op,
                    self.duplicate(&left)?.0,
                    self.duplicate(&right)?.0,
                ))
            };
            let tied = Expr::and(vec![test(CompareOp::Eq)?, later]);
            rest = Some(Expr::and(vec![
                test(loose)?,
                Expr::or(vec![test(strict)?, tied]),
            ]));
        }
        Ok(rest.unwrap_or(Expr::bool(false)))
    }

    pub(super) fn is_distinct(
        &mut self,
        [left, right]: &[syntax::Expr; 2],
        negated: bool,
        at: Position,
    ) -> Result<Expr> {
        let pairs = match (self.side(left)?, self.side(right)?) {
            (Side::Row(left), Side::Row(right)) => pair_fields(left, right, at)?,
            (left, right) => vec![(self.side_value(left, at)?, self.side_value(right, at)?)],
        };
        let same = self.each(pairs, |binder, (left, right)| {
            let (left, right) = binder.comparable(CompareOp::Eq, left, right, at)?;
            Ok(Expr::Same(Box::new(left), Box::new(right)))
        })?;
        Ok(negate_if(!negated, Expr::and(same)))
    }

    pub(super) fn between(
        &mut self,
        operands: &[syntax::Expr; 3],
        negated: bool,
        symmetric: bool,
        at: Position,
    ) -> Result<Expr> {
        let sides = self.each(operands, Self::side)?;
        let mut test = |symbol, bound: usize| {
            let (input, bound) = (
                self.duplicate_side(&sides[0])?,
                self.duplicate_side(&sides[bound])?,
            );
            self.apply(symbol, input, bound, at)
        };
        let mut within = |low, high| {
            Ok::<_, Error>(if negated {
                Expr::or(vec![test("<", low)?, test(">", high)?])
            } else {
                Expr::and(vec![test(">=", low)?, test("<=", high)?])
            })
        };
        let mut ranges = vec![within(1, 2)?];
        if symmetric {
            ranges.push(within(2, 1)?);
        }
        sides.into_iter().for_each(|side| self.discard_side(side));
        Ok(if negated {
            Expr::and(ranges)
        } else {
            Expr::or(ranges)
        })
    }

    /// The items that read no column take one type and form one list. The others are compared singly.
    pub(super) fn in_list(
        &mut self,
        input: &syntax::Expr,
        items: &[syntax::Expr],
        negated: bool,
        at: Position,
    ) -> Result<Expr> {
        let input = self.side(input)?;
        let (mut constants, mut others) = (Vec::new(), Vec::new());
        for item in items {
            match self.side(item)? {
                Side::Value(value) if !value.0.any(&mut |node| matches!(node, Expr::Var(..))) => {
                    constants.push(value)
                }
                other => others.push(other),
            }
        }
        let mut tests = Vec::new();
        if let Side::Value(value) = &input
            && constants.len() > 1
            && let Some(ty) = list_type(value, &constants)
        {
            let op = if negated {
                CompareOp::NotEq
            } else {
                CompareOp::Eq
            };
            let (left, right) = cast::comparison_types(op, value.0.ty(), ty).at(at)?;
            let value = self
                .duplicate(value)
                .and_then(|value| self.convert(value, left))?;
            let items = self.each(constants.drain(..), |binder, (item, at)| {
                let item = binder.convert((item, at), ty)?;
                binder.convert((item, at), right)
            })?;
            tests.push(negate_if(negated, Expr::InList(Box::new(value), items)));
        }
        for item in constants.into_iter().map(Side::Value).chain(others) {
            let input = self.duplicate_side(&input)?;
            tests.push(self.apply(if negated { "<>" } else { "=" }, input, item, at)?);
        }
        self.discard_side(input);
        if negated {
            return Ok(Expr::and(tests));
        }
        let mut conditions = field_lists(&tests);
        conditions.push(Expr::or(tests));
        Ok(Expr::and(conditions))
    }

    pub(super) fn quantified_array(
        &mut self,
        quantified: &Quantified<syntax::Expr>,
        at: Position,
    ) -> Result<Expr> {
        let Quantified {
            left,
            symbol,
            all,
            right,
        } = quantified;
        let (left, array) = (self.operand(left)?, self.operand(right)?);
        if !array.0.ty().array && !is_unknown(&array.0) {
            return Err(error!(
                WRONG_OBJECT_TYPE,
                "op ANY/ALL (array) requires array on right side"
            )
            .at(at));
        }
        let (test, left_type, element) =
            boolean_operator(symbol, left.0.ty(), array.0.ty().element()).at(at)?;
        if element.array {
            bail!(
                UNDEFINED_OBJECT,
                at,
                "could not find array type for data type {element}"
            );
        }
        Ok(Expr::Quantified {
            test,
            all: *all,
            left: Box::new(self.convert(left, left_type)?),
            array: Box::new(self.convert(array, array_type(element).at(at)?)?),
        })
    }
}

fn pair_fields(
    left: Vec<Operand>,
    right: Vec<Operand>,
    at: Position,
) -> Result<Vec<(Operand, Operand)>> {
    if left.len() != right.len() {
        bail!(
            SYNTAX_ERROR,
            at,
            "unequal number of entries in row expressions"
        );
    }
    Ok(left.into_iter().zip(right).collect())
}

/// `(a, b) IN ((1, 2), (3, 4))` implies `a IN (1, 3)` and `b IN (2, 4)`, which an index can answer.
/// Neither is false unless the whole is, nor null if the whole is true.
fn field_lists(tests: &[Expr]) -> Vec<Expr> {
    fn compared(test: &Expr, field: usize) -> Option<(&Expr, &Expr)> {
        let Expr::And(fields) = test else {
            return None;
        };
        let Expr::Compare(CompareOp::Eq, column, value) = fields.get(field)? else {
            return None;
        };
        let varies = value
            .any(&mut |part| !matches!(part, Expr::Const(_) | Expr::Param(..) | Expr::Cast { .. }));
        (column.as_var().is_some() && !varies).then_some((column, value))
    }
    let [first @ Expr::And(fields), _, ..] = tests else {
        return Vec::new();
    };
    let list = |field| {
        let (column, model) = compared(first, field)?;
        let values = tests.iter().map(|test| {
            let (other, value) = compared(test, field)?;
            (other == column && value.ty() == model.ty()).then(|| value.clone())
        });
        Some(Expr::InList(
            Box::new(column.clone()),
            values.collect::<Option<_>>()?,
        ))
    };
    (0..fields.len()).filter_map(list).collect()
}

fn list_type((input, _): &Operand, items: &[Operand]) -> Option<Type> {
    let types: Vec<_> = [input.ty()].into_iter().chain(types_of(items)).collect();
    let common = cast::common_type(&types, "IN").ok()?.unmodified();
    let implicit = |ty: &Type| cast::context(*ty, common) == Some(cast::CastContext::Implicit);
    (common != Type::RECORD && types.iter().all(implicit)).then_some(common)
}
