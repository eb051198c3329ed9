//! Expressions.

use albireo_types::{EcoString, Error, Result};
use sqlparser::ast::{self, BinaryOperator};

use super::Converter;
use crate::parser::dialect::is_comparison;
use crate::parser::syntax::{Case, Expr, ExprKind, Quantified, Subscript, Test};
use crate::parser::tokens::QUALIFIED_OPERATOR;
use crate::position::{Locate, Position, bail};

/// The operands of `LIKE`, `ILIKE` or `SIMILAR TO`.
struct PatternMatch {
    symbol: &'static str,
    negated: bool,
    input: Box<ast::Expr>,
    pattern: Box<ast::Expr>,
    escape: Option<Box<ast::Expr>>,
}

impl Converter<'_> {
    pub fn expr(&mut self, expr: ast::Expr) -> Result<Expr> {
        self.nested(1, |this| this.any_expr(expr))
    }

    pub(super) fn exprs(&mut self, exprs: Vec<ast::Expr>) -> Result<Vec<Expr>> {
        self.each(exprs, Self::expr)
    }

    pub(super) fn optional(&mut self, expr: Option<ast::Expr>) -> Result<Option<Expr>> {
        expr.map(|expr| self.expr(expr)).transpose()
    }

    fn any_expr(&mut self, expr: ast::Expr) -> Result<Expr> {
        use ast::Expr as From;
        match expr {
            From::Value(value) => self.value(value),
            From::Identifier(keyword) => Ok(self.keyword_operand(keyword)),
            From::CompoundIdentifier(parts) => {
                let name = self.dotted(parts)?;
                Ok(Expr {
                    at: name.at,
                    kind: ExprKind::Column(name),
                })
            }
            From::QualifiedWildcard(table, _) => self.star(table),
            From::CompoundFieldAccess { root, access_chain } => {
                self.subscripts(*root, access_chain)
            }
            From::Prefixed { prefix, value } => self.prefixed(prefix, *value),
            From::Function(function) => self.function(function),
            From::BinaryOp { left, op, right } => self.binary(*left, op, *right),
            From::IsNull(input) => self.test(*input, Test::Null, false),
            From::IsNotNull(input) => self.test(*input, Test::Null, true),
            From::IsTrue(input) => self.test(*input, Test::True, false),
            From::IsNotTrue(input) => self.test(*input, Test::True, true),
            From::IsFalse(input) => self.test(*input, Test::False, false),
            From::IsNotFalse(input) => self.test(*input, Test::False, true),
            From::IsUnknown(input) => self.test(*input, Test::Unknown, false),
            From::IsNotUnknown(input) => self.test(*input, Test::Unknown, true),
            From::IsDistinctFrom(left, right) => self.is_distinct(*left, *right, false),
            From::IsNotDistinctFrom(left, right) => self.is_distinct(*left, *right, true),
            From::In {
                expr,
                target,
                negated,
                global: false,
            } => self.is_in(*expr, target, negated),
            From::Between {
                expr,
                negated,
                low,
                high,
            } => self.between(*expr, *low, *high, negated),
            From::Like {
                negated,
                any: false,
                expr: input,
                pattern,
                escape_char: escape,
            } => self.pattern_match(PatternMatch {
                symbol: "~~",
                negated,
                input,
                pattern,
                escape,
            }),
            From::ILike {
                negated,
                any: false,
                expr: input,
                pattern,
                escape_char: escape,
            } => self.pattern_match(PatternMatch {
                symbol: "~~*",
                negated,
                input,
                pattern,
                escape,
            }),
            From::SimilarTo {
                negated,
                expr: input,
                pattern,
                escape_char: escape,
            } => self.pattern_match(PatternMatch {
                symbol: "~",
                negated,
                input,
                pattern,
                escape,
            }),
            From::Cast {
                kind,
                expr,
                data_type,
                format: None,
            } => {
                let input = Box::new(self.expr(*expr)?);
                let ty = Box::new(self.type_name(data_type)?);
                let steps = if kind == ast::CastKind::DoubleColon {
                    -1
                } else {
                    0
                };
                let at = self.token_near(ty.name.at, steps);
                Ok(Expr {
                    kind: ExprKind::Cast(input, ty),
                    at,
                })
            }
            From::Collate { expr, collation } => {
                let input = Box::new(self.expr(*expr)?);
                let collation = Box::new(self.qualified_name(collation)?);
                let at = self.token_near(collation.at, -1);
                Ok(Expr {
                    kind: ExprKind::Collate(input, collation),
                    at,
                })
            }
            From::AtTimeZone {
                timestamp,
                time_zone,
            } => {
                let (timestamp, zone) = (self.expr(*timestamp)?, self.expr(*time_zone)?);
                let at = self.token_near(zone.start(), -3);
                Ok(Expr::call("timezone", vec![zone, timestamp], at))
            }
            _ => Err(self.foreign_syntax()),
        }
    }

    pub(super) fn star(&mut self, table: ast::ObjectName) -> Result<Expr> {
        let table = self.relation_name(table)?;
        Ok(Expr {
            at: table.at,
            kind: ExprKind::Star(Some(table)),
        })
    }

    fn value(&mut self, value: ast::ValueWithSpan) -> Result<Expr> {
        let at = self.mark(value.span);
        let kind = match value.value {
            ast::Value::Null => ExprKind::Null,
            ast::Value::Boolean(value) => ExprKind::Bool(value),
            ast::Value::Number(digits, _) => ExprKind::Number {
                digits: digits.into(),
                negative: false,
            },
            ast::Value::EscapedStringLiteral(text) => ExprKind::String(text.into()),
            ast::Value::Placeholder(text) => match text.strip_prefix('$').map(str::parse) {
                Some(Ok(number)) => ExprKind::Parameter(number),
                _ => bail!(SYNTAX_ERROR, at, "parameter number too large"),
            },
            _ => return Err(self.syntax_error(at)),
        };
        Ok(Expr { kind, at })
    }

    fn keyword_operand(&mut self, keyword: ast::Ident) -> Expr {
        let at = self.mark(keyword.span);
        match keyword.value.as_str() {
            "default" => Expr {
                kind: ExprKind::Default,
                at,
            },
            function => Expr::call(function, Vec::new(), at),
        }
    }

    /// See the dialect for what each prefix holds.
    fn prefixed(&mut self, prefix: ast::Ident, value: ast::Expr) -> Result<Expr> {
        use ast::Expr as From;
        let at = self.mark(prefix.span);
        let kind = match (prefix.value.as_str(), value) {
            ("(", From::Subquery(query)) => ExprKind::Subquery(Box::new(self.query(*query)?)),
            ("(", From::Tuple(items)) if items.is_empty() => {
                return Err(self.syntax_error(self.token_near(at, 0)));
            }
            ("(", From::Tuple(mut items)) if items.len() == 1 => {
                return self.any_expr(items.remove(0));
            }
            ("(" | "row", From::Tuple(items)) => ExprKind::Row(self.exprs(items)?),
            ("exists", From::Subquery(query)) => ExprKind::Exists(Box::new(self.query(*query)?)),
            ("array", From::Subquery(query)) => ExprKind::ArrayQuery(Box::new(self.query(*query)?)),
            ("array", From::Array(array)) => self.array(array)?,
            ("not", input) => ExprKind::Not(Box::new(self.expr(input)?)),
            ("cast", cast) => self.any_expr(cast)?.kind,
            (
                "case",
                From::Case {
                    case_token: _,
                    end_token: _,
                    operand,
                    conditions,
                    else_result,
                },
            ) => {
                let operand = self.optional(operand.map(|operand| *operand))?;
                let branches =
                    self.each(conditions, |this, ast::CaseWhen { condition, result }| {
                        Ok((this.expr(condition)?, this.expr(result)?))
                    })?;
                let otherwise = self.optional(else_result.map(|result| *result))?;
                ExprKind::Case(Box::new(Case {
                    operand,
                    branches,
                    otherwise,
                }))
            }
            (
                "trim",
                From::Trim {
                    trim_where,
                    trim_what,
                    expr,
                    trim_characters,
                },
            ) => {
                let function = match trim_where {
                    Some(ast::TrimWhereField::Leading) => "ltrim",
                    Some(ast::TrimWhereField::Trailing) => "rtrim",
                    Some(ast::TrimWhereField::Both) | None => "btrim",
                };
                let characters = trim_characters.into_iter().flatten();
                let arguments = [*expr].into_iter().chain(characters);
                let arguments = arguments.chain(trim_what.map(|what| *what));
                return Ok(Expr::call(function, self.each(arguments, Self::expr)?, at));
            }
            (symbol, input) if is_symbol(symbol) => match (symbol, self.expr(input)?) {
                // Folded, so that the most negative integer is an integer.
                (
                    "-",
                    Expr {
                        kind: ExprKind::Number { digits, negative },
                        ..
                    },
                ) => ExprKind::Number {
                    digits,
                    negative: !negative,
                },
                (_, input) => ExprKind::Prefix(bare_symbol(symbol), Box::new(input)),
            },
            _ => return Err(self.syntax_error(at)),
        };
        Ok(Expr { kind, at })
    }

    fn array(&mut self, ast::Array { elem, named: _ }: ast::Array) -> Result<ExprKind> {
        let elements = self.each(elem, |this, element| match element {
            ast::Expr::Prefixed { prefix, value } if prefix.value == "[" => this
                .nested(1, |this| {
                    this.prefixed(ast::Ident::with_span(prefix.span, "array"), *value)
                }),
            element => this.expr(element),
        });
        elements.map(ExprKind::Array)
    }

    fn subscripts(&mut self, root: ast::Expr, chain: Vec<ast::AccessExpr>) -> Result<Expr> {
        let allowed = match &root {
            ast::Expr::CompoundIdentifier(_) => true,
            ast::Expr::Value(value) => matches!(value.value, ast::Value::Placeholder(_)),
            ast::Expr::Prefixed { prefix, .. } => prefix.value == "(",
            _ => false,
        };
        let array = self.expr(root)?;
        if !allowed {
            let rest = self.source[self.latest.0..].find('[').unwrap_or(0);
            return Err(self.syntax_error(Position(self.latest.0 + rest)));
        }
        let at = array.start();
        let subscripts = self.each(chain, |this, access| match access {
            ast::AccessExpr::Subscript(ast::Subscript::Index { index }) => {
                this.expr(index).map(Subscript::Index)
            }
            ast::AccessExpr::Subscript(ast::Subscript::Slice {
                lower_bound,
                upper_bound,
                stride,
            }) => {
                let slice =
                    Subscript::Slice(this.optional(lower_bound)?, this.optional(upper_bound)?);
                this.refuse_if(stride.is_some()).map(|()| slice)
            }
            ast::AccessExpr::Dot(_) => Err(Error::unsupported("selecting a field of a row").at(at)),
        })?;
        Ok(Expr {
            kind: ExprKind::Subscript(Box::new(array), subscripts),
            at,
        })
    }

    fn binary(&mut self, left: ast::Expr, op: BinaryOperator, right: ast::Expr) -> Result<Expr> {
        let symbol = match op {
            BinaryOperator::And | BinaryOperator::Or => return self.logical(left, op, right),
            BinaryOperator::Overlaps => return self.overlaps(left, right),
            _ => written_symbol(&op).ok_or_else(|| self.foreign_syntax())?,
        };
        let chained = is_comparison(symbol) && is_bare_comparison(&left);
        let left = self.expr(left)?;
        let expr = self.infix(left, bare_symbol(symbol), right, -1, |right| right)?;
        if chained {
            return Err(self.syntax_error(expr.at));
        }
        Ok(expr)
    }

    /// The operator starts `steps` tokens from its right side, which may be `ANY (...)` or `ALL (...)`.
    fn infix(
        &mut self,
        left: Expr,
        symbol: EcoString,
        right: ast::Expr,
        steps: isize,
        wrap: impl FnOnce(Expr) -> Expr,
    ) -> Result<Expr> {
        let (quantifier, operand) = match right {
            ast::Expr::Prefixed { prefix, value } if is_quantifier(&prefix) => (prefix, *value),
            right => {
                let right = self.expr(right)?;
                let at = self.token_near(right.start(), steps);
                let kind = ExprKind::Infix(Box::new(left), symbol, Box::new(wrap(right)));
                return Ok(Expr { kind, at });
            }
        };
        let (all, at) = (quantifier.value == "all", self.mark(quantifier.span));
        let kind = match operand {
            ast::Expr::Subquery(query) => {
                let right = self.query(*query)?;
                ExprKind::QuantifiedQuery(Box::new(Quantified {
                    left,
                    symbol,
                    all,
                    right,
                }))
            }
            ast::Expr::Tuple(mut items) if !items.is_empty() => {
                let right = self.expr(items.remove(0))?;
                self.refuse_if(!items.is_empty())?;
                ExprKind::QuantifiedArray(Box::new(Quantified {
                    left,
                    symbol,
                    all,
                    right,
                }))
            }
            _ => return Err(self.foreign_syntax()),
        };
        Ok(Expr {
            kind,
            at: self.token_near(at, steps),
        })
    }

    /// Makes a list of a chain of `AND` or `OR`, without recursion.
    fn logical(
        &mut self,
        mut left: ast::Expr,
        op: BinaryOperator,
        right: ast::Expr,
    ) -> Result<Expr> {
        let mut operands = vec![right];
        loop {
            match left {
                ast::Expr::BinaryOp {
                    left: inner,
                    op: same,
                    right,
                } if same == op => {
                    operands.push(*right);
                    left = *inner;
                }
                first => break operands.push(first),
            }
        }
        let operands = self.each(operands.into_iter().rev(), Self::expr)?;
        let at = self.token_near(operands[1].start(), -1);
        let kind = match op {
            BinaryOperator::And => ExprKind::And(operands),
            _ => ExprKind::Or(operands),
        };
        Ok(Expr { kind, at })
    }

    fn overlaps(&mut self, left: ast::Expr, right: ast::Expr) -> Result<Expr> {
        let (left, right) = (self.expr(left)?, self.expr(right)?);
        let at = self.token_near(right.start(), -1);
        match (left.kind, right.kind) {
            (ExprKind::Row(mut ends), ExprKind::Row(others))
                if ends.len() == 2 && others.len() == 2 =>
            {
                ends.extend(others);
                Ok(Expr::call("overlaps", ends, at))
            }
            _ => Err(self.syntax_error(at)),
        }
    }

    fn test(&mut self, input: ast::Expr, test: Test, negated: bool) -> Result<Expr> {
        let input = Box::new(self.expr(input)?);
        let at = self.token_near(self.latest, 1);
        Ok(Expr {
            kind: ExprKind::Is {
                input,
                test,
                negated,
            },
            at,
        })
    }

    fn is_distinct(&mut self, left: ast::Expr, right: ast::Expr, negated: bool) -> Result<Expr> {
        let operands = Box::new([self.expr(left)?, self.expr(right)?]);
        let at = self.token_near(operands[1].start(), -3 - isize::from(negated));
        Ok(Expr {
            kind: ExprKind::IsDistinct { operands, negated },
            at,
        })
    }

    fn between(
        &mut self,
        input: ast::Expr,
        low: ast::Expr,
        high: ast::Expr,
        negated: bool,
    ) -> Result<Expr> {
        let (low, symmetric) = match low {
            ast::Expr::Prefixed { prefix, value } if prefix.value.ends_with("symmetric") => {
                (*value, Some(prefix.value == "symmetric"))
            }
            low => (low, None),
        };
        let operands = Box::new([self.expr(input)?, self.expr(low)?, self.expr(high)?]);
        let steps = -1 - isize::from(negated) - isize::from(symmetric.is_some());
        let at = self.token_near(operands[1].start(), steps);
        let symmetric = symmetric == Some(true);
        Ok(Expr {
            kind: ExprKind::Between {
                operands,
                negated,
                symmetric,
            },
            at,
        })
    }

    fn is_in(&mut self, input: ast::Expr, target: ast::InTarget, negated: bool) -> Result<Expr> {
        let left = self.expr(input)?;
        match target {
            ast::InTarget::List(items) if !items.is_empty() => {
                let items = self.exprs(items)?;
                let at = self.token_near(items[0].start(), -1 - isize::from(negated));
                Ok(Expr {
                    kind: ExprKind::InList {
                        input: Box::new(left),
                        items,
                        negated,
                    },
                    at,
                })
            }
            ast::InTarget::Subquery(query) => {
                let at = self.token_near(self.latest, 1);
                let right = self.query(*query)?;
                let any = Quantified {
                    left,
                    symbol: "=".into(),
                    all: false,
                    right,
                };
                let any = Expr {
                    kind: ExprKind::QuantifiedQuery(Box::new(any)),
                    at,
                };
                Ok(if negated {
                    Expr {
                        kind: ExprKind::Not(Box::new(any)),
                        at,
                    }
                } else {
                    any
                })
            }
            _ => Err(self.foreign_syntax()),
        }
    }

    fn pattern_match(&mut self, operands: PatternMatch) -> Result<Expr> {
        let PatternMatch {
            symbol,
            negated,
            input,
            pattern,
            escape,
        } = operands;
        let similar = symbol == "~";
        let input = self.expr(*input)?;
        let escape = self.optional(escape.map(|escape| *escape))?;
        let translate = match (similar, &escape) {
            (true, _) => Some("similar_to_escape"),
            (false, Some(_)) => Some("like_escape"),
            (false, None) => None,
        };
        if let ast::Expr::Prefixed { prefix, .. } = &*pattern {
            self.refuse_if(translate.is_some() && is_quantifier(prefix))?;
        }
        let symbol = if negated {
            format!("!{symbol}").into()
        } else {
            symbol.into()
        };
        let steps = -1 - isize::from(negated) - isize::from(similar);
        self.infix(input, symbol, *pattern, steps, |pattern| match translate {
            Some(function) => {
                let at = pattern.start();
                Expr::call(function, [pattern].into_iter().chain(escape).collect(), at)
            }
            None => pattern,
        })
    }
}

fn is_quantifier(prefix: &ast::Ident) -> bool {
    matches!(prefix.value.as_str(), "any" | "some" | "all")
}

fn is_symbol(prefix: &str) -> bool {
    prefix.ends_with(|last: char| !last.is_ascii_alphabetic() && last != '[' && last != '(')
}

fn written_symbol(op: &BinaryOperator) -> Option<&str> {
    match op {
        BinaryOperator::Eq => Some("="),
        BinaryOperator::Multiply => Some("*"),
        BinaryOperator::Custom(symbol) => Some(symbol),
        _ => None,
    }
}

fn bare_symbol(symbol: &str) -> EcoString {
    symbol
        .strip_prefix(QUALIFIED_OPERATOR)
        .unwrap_or(symbol)
        .into()
}

/// Comparisons do not associate: `a < b < c` is a syntax error.
fn is_bare_comparison(expr: &ast::Expr) -> bool {
    let ast::Expr::BinaryOp { op, right, .. } = expr else {
        return false;
    };
    written_symbol(op).is_some_and(is_comparison)
        && !matches!(&**right, ast::Expr::Prefixed { prefix, .. } if is_quantifier(prefix))
}
