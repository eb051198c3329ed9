//! Expressions, apart from comparisons, calls and subqueries.

use albireo_expr::{Expr, resolve};
use albireo_types::{Error, Kind, Result, Type, Value};

use super::Binder;
use super::catalog::array_type;
use super::coerce::Operand;
use super::scope::Computed;
use crate::limits::MAX_TARGETS;
use crate::parser::literal;
use crate::parser::syntax::{self, Case, ExprKind, Subscript, Test, TypeName};
use crate::position::{Locate, Position, bail, error};

pub(super) fn negate_if(negated: bool, expr: Expr) -> Expr {
    if negated { expr.negated() } else { expr }
}

impl Binder<'_> {
    pub(super) fn expr(&mut self, expr: &syntax::Expr) -> Result<Expr> {
        self.nested(1, |binder| binder.any_expr(expr))
    }

    pub(super) fn operand(&mut self, expr: &syntax::Expr) -> Result<Operand> {
        Ok((self.expr(expr)?, expr.start()))
    }

    /// An expression whose context asks for no type.
    pub(super) fn settled(&mut self, expr: &syntax::Expr) -> Result<Expr> {
        let operand = self.operand(expr)?;
        self.settle(operand)
    }

    pub(super) fn condition(&mut self, expr: &syntax::Expr, construct: &str) -> Result<Expr> {
        let operand = self.operand(expr)?;
        self.refuse_sets(&operand.0, |at| {
            error!(
                DATATYPE_MISMATCH,
                "argument of {construct} must not return a set"
            )
            .at(at)
        })?;
        self.require(operand, Type::BOOL, construct)
    }

    fn any_expr(&mut self, expr: &syntax::Expr) -> Result<Expr> {
        let at = expr.at;
        match &expr.kind {
            ExprKind::Null => Ok(Expr::null(Type::UNKNOWN)),
            ExprKind::Bool(value) => Ok(Expr::bool(*value)),
            ExprKind::Number { digits, negative } => literal::number(digits, *negative)
                .map(|(value, ty)| Expr::constant(value, ty))
                .at(at),
            ExprKind::String(text) => Ok(Expr::constant(Value::Text(text.clone()), Type::UNKNOWN)),
            ExprKind::Parameter(number) => self.parameter(*number).at(at),
            ExprKind::Default => {
                Err(error!(SYNTAX_ERROR, "DEFAULT is not allowed in this context").at(at))
            }
            ExprKind::Column(name) => self.column(name).map(|column| column.expr),
            ExprKind::Star(Some(table)) => self.row_of(table),
            ExprKind::Star(None) => {
                Err(error!(SYNTAX_ERROR, "syntax error at or near \"*\"").at(at))
            }
            ExprKind::Prefix(symbol, input) => self.prefix(symbol, input, at),
            ExprKind::Infix(left, symbol, right) => self.infix(left, symbol, right, at),
            // Not flattened, so that an operand can still match a key of GROUP BY.
            ExprKind::And(items) => self
                .each(items, |binder, item| binder.condition(item, "AND"))
                .map(Expr::And),
            ExprKind::Or(items) => self
                .each(items, |binder, item| binder.condition(item, "OR"))
                .map(Expr::Or),
            ExprKind::Not(input) => self.condition(input, "NOT").map(Expr::negated),
            ExprKind::Is {
                input,
                test: Test::Null,
                negated,
            } => self.is_null(input, *negated),
            ExprKind::Is {
                input,
                test,
                negated,
            } => self.truth_test(input, *test, *negated),
            ExprKind::IsDistinct { operands, negated } => self.is_distinct(operands, *negated, at),
            ExprKind::Between {
                operands,
                negated,
                symmetric,
            } => self.between(operands, *negated, *symmetric, at),
            ExprKind::InList {
                input,
                items,
                negated,
            } => self.in_list(input, items, *negated, at),
            ExprKind::QuantifiedArray(quantified) => self.quantified_array(quantified, at),
            ExprKind::QuantifiedQuery(quantified) => self.quantified_query(quantified, at),
            ExprKind::Cast(input, ty) => self.cast(input, ty, at),
            ExprKind::Collate(input, collation) => {
                let input = self.expr(input)?;
                self.check_collation(collation, input.ty())
                    .at(at)
                    .map(|()| input)
            }
            ExprKind::Case(case) => self.case(case),
            ExprKind::Call(call) => self.call(call),
            ExprKind::Array(elements) => self.array(elements, None, at),
            ExprKind::Row(fields) => self.row(fields),
            ExprKind::Subscript(array, subscripts) => self.subscript(array, subscripts, at),
            ExprKind::Subquery(query) => self.scalar_subquery(query, at),
            ExprKind::Exists(query) => self.exists(query, at),
            ExprKind::ArrayQuery(query) => self.array_subquery(query, at),
        }
    }

    fn prefix(&mut self, symbol: &str, input: &syntax::Expr, at: Position) -> Result<Expr> {
        let input = self.operand(input)?;
        self.operator(symbol, vec![input], at)
    }

    fn refuse_sets(&mut self, expr: &Expr, refusal: impl FnOnce(Position) -> Error) -> Result<()> {
        self.level()
            .find_computed(expr, Computed::Set)
            .map_or(Ok(()), |at| Err(refusal(at)))
    }

    /// Set-returning functions run before the expression around them, so it could not skip them.
    pub(super) fn refuse_conditional_sets(&mut self, expr: Expr, construct: &str) -> Result<Expr> {
        self.refuse_sets(&expr, |at| {
            error!(
                FEATURE_NOT_SUPPORTED,
                "set-returning functions are not allowed in {construct}"
            )
            .with_hint(
                "You might be able to move the set-returning function into a LATERAL FROM item.",
            )
            .at(at)
        })?;
        Ok(expr)
    }

    /// A list of values, in which `table.*` stands for the table's columns.
    pub(super) fn fields(&mut self, items: &[syntax::Expr]) -> Result<Vec<Operand>> {
        let mut fields = Vec::with_capacity(items.len());
        for item in items {
            if let ExprKind::Star(Some(table)) = &item.kind {
                let columns = self.star(Some(table), item.at)?;
                fields.extend(columns.into_iter().map(|column| (column.expr, item.at)));
            } else {
                fields.push(self.operand(item)?);
            }
            if fields.len() > MAX_TARGETS {
                bail!(
                    TOO_MANY_COLUMNS,
                    item.at,
                    "ROW expressions can have at most {MAX_TARGETS} entries"
                );
            }
        }
        Ok(fields)
    }

    fn row(&mut self, items: &[syntax::Expr]) -> Result<Expr> {
        let fields = self.fields(items)?;
        self.each(fields, Self::settle).map(Expr::Row)
    }

    /// A row is null if all its fields are, and not null if none is.
    fn is_null(&mut self, input: &syntax::Expr, negated: bool) -> Result<Expr> {
        let test = |field| negate_if(negated, Expr::IsNull(Box::new(field)));
        let value = match self.expr(input)? {
            Expr::Case { otherwise, .. }
                if matches!(input.kind, ExprKind::Column(_) | ExprKind::Star(_)) =>
            {
                *otherwise
            }
            constant @ Expr::Const(_) => self.settle((constant, input.at))?,
            value => value,
        };
        match value {
            Expr::Row(fields) => Ok(Expr::and(fields.into_iter().map(test).collect())),
            _ if value.ty() == Type::RECORD => {
                Err(Error::unsupported("IS NULL of a computed row").at(input.start()))
            }
            _ => Ok(test(value)),
        }
    }

    fn truth_test(&mut self, input: &syntax::Expr, test: Test, negated: bool) -> Result<Expr> {
        let not = if negated { "NOT " } else { "" };
        let construct = format!("IS {not}{}", format!("{test:?}").to_uppercase());
        let input = Box::new(self.condition(input, &construct)?);
        let holds = match test {
            Test::Null | Test::Unknown => Expr::IsNull(input),
            Test::True | Test::False => Expr::Same(input, Box::new(Expr::bool(test == Test::True))),
        };
        Ok(negate_if(negated, holds))
    }

    fn cast(&mut self, input: &syntax::Expr, ty: &TypeName, at: Position) -> Result<Expr> {
        let to = self.named_type(ty)?;
        if to == Type::UNKNOWN && !matches!(input.kind, ExprKind::String(_) | ExprKind::Null) {
            return Err(Error::unsupported("a cast to unknown").at(at));
        }
        let value = match &input.kind {
            ExprKind::Array(elements) if to.array => self.array(elements, Some(to), input.at)?,
            _ => self.expr(input)?,
        };
        self.explicit_cast((value, input.start()), to, at)
    }

    /// A cast of the array gives its elements their type, so they need have none in common.
    fn array(
        &mut self,
        elements: &[syntax::Expr],
        cast: Option<Type>,
        at: Position,
    ) -> Result<Expr> {
        let elements = self.each(elements, |binder, element| match &element.kind {
            ExprKind::Array(inner) => Ok((
                binder.nested(1, |binder| binder.array(inner, cast, element.at))?,
                element.at,
            )),
            _ => binder.operand(element),
        })?;
        if let Some(ty) = cast {
            let nested = elements.iter().any(|(element, _)| element.ty().array);
            let to = if nested { ty } else { ty.element() };
            let elements = self.each(elements, |binder, (element, at)| {
                binder.explicit_cast((element, at), to, at)
            })?;
            return Ok(Expr::Array(elements, ty));
        }
        if elements.is_empty() {
            return Err(error!(
                INDETERMINATE_DATATYPE,
                "cannot determine type of empty array"
            )
            .with_hint("Explicitly cast to the desired type, for example ARRAY[]::integer[].")
            .at(at));
        }
        let (elements, ty) = self.unify(elements, "ARRAY")?;
        Ok(Expr::Array(elements, array_type(ty).at(at)?))
    }

    fn subscript(
        &mut self,
        array: &syntax::Expr,
        subscripts: &[Subscript],
        at: Position,
    ) -> Result<Expr> {
        let array = self.expr(array)?;
        let ty = array.ty();
        if ty.is(Kind::Name) {
            return Err(Error::unsupported("subscripting a name").at(at));
        }
        if !ty.array {
            bail!(
                DATATYPE_MISMATCH,
                at,
                "cannot subscript type {} because it does not support subscripting",
                ty.unmodified()
            );
        }
        // One slice makes slices of the others too, each from 1.
        let sliced = subscripts
            .iter()
            .any(|subscript| matches!(subscript, Subscript::Slice(..)));
        let mut arguments = vec![array];
        for subscript in subscripts {
            let bounds = match subscript {
                Subscript::Index(index) if sliced => vec![(None, 1), (Some(index), 0)],
                Subscript::Index(index) => vec![(Some(index), 0)],
                Subscript::Slice(lower, upper) => {
                    vec![(lower.as_ref(), i32::MIN), (upper.as_ref(), i32::MAX)]
                }
            };
            for (bound, omitted) in bounds {
                arguments.push(match bound {
                    Some(bound) => self
                        .operand(bound)
                        .and_then(|bound| self.subscript_value(bound))?,
                    None => Expr::constant(omitted.into(), Type::INT4),
                });
            }
        }
        let resolve = if sliced {
            resolve::slice
        } else {
            resolve::subscript
        };
        let resolved = resolve(ty, subscripts.len()).at(at)?;
        Ok(Expr::Call(resolved.function, arguments, resolved.result))
    }

    fn case(&mut self, case: &Case) -> Result<Expr> {
        let operand = match &case.operand {
            Some(operand) => Some((self.settled(operand)?, operand.start())),
            None => None,
        };
        let (mut conditions, mut results) = (Vec::new(), Vec::new());
        for (when, then) in &case.branches {
            conditions.push(match &operand {
                Some(operand) => {
                    let (left, right) = (self.duplicate(operand)?, self.operand(when)?);
                    self.operator("=", vec![left, right], when.start())?
                }
                None => self.condition(when, "CASE/WHEN")?,
            });
            results.push(self.operand(then)?);
        }
        // The ELSE result has the first say in the type.
        let otherwise = match &case.otherwise {
            Some(otherwise) => self.operand(otherwise)?,
            None => (Expr::null(Type::UNKNOWN), Position::default()),
        };
        results.insert(0, otherwise);
        let (mut results, ty) = self.unify(results, "CASE")?;
        let otherwise = Box::new(results.remove(0));
        let operand = operand.and_then(|_| factor_operand(&mut conditions));
        let branches = conditions.into_iter().zip(results).collect();
        self.refuse_conditional_sets(
            Expr::Case {
                operand,
                branches,
                otherwise,
                ty,
            },
            "CASE",
        )
    }
}

/// If all the comparisons have one left side, takes it out so that it is evaluated once.
fn factor_operand(conditions: &mut [Expr]) -> Option<Box<Expr>> {
    let Some(Expr::Compare(_, first, _)) = conditions.first() else {
        return None;
    };
    let shared = |condition: &Expr| matches!(condition, Expr::Compare(_, left, _) if left == first);
    let operand = conditions.iter().all(shared).then(|| first.clone())?;
    for condition in conditions {
        if let Expr::Compare(_, _, right) = condition {
            *condition = std::mem::replace(right, Expr::bool(false));
        }
    }
    Some(operand)
}
