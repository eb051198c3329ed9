//! Function calls, windows and sort keys.

use albireo_expr::{FrameExclusion, FrameUnits};
use albireo_types::{Error, Result};
use sqlparser::ast;

use super::Converter;
use crate::parser::dialect::VALUE_FUNCTIONS;
use crate::parser::syntax::{
    Call, Expr, ExprKind, Frame, FrameBound, Over, QualifiedName, SortItem, TypeName, Window,
};
use crate::parser::tokens::position;
use crate::position::{Locate, bail};

impl Converter<'_> {
    pub(super) fn function(&mut self, function: ast::Function) -> Result<Expr> {
        let ast::Function {
            name,
            uses_odbc_syntax: false,
            parameters: ast::FunctionArguments::None,
            args: ast::FunctionArguments::List(list),
            within_group,
            filter,
            null_treatment: None,
            over,
        } = function
        else {
            return Err(self.foreign_syntax());
        };
        let ast::FunctionArgumentList {
            duplicate_treatment,
            args,
            clauses,
        } = list;
        let mut call = self.call(name, args)?;
        let at = call.name.at;
        call.distinct = duplicate_treatment == Some(ast::DuplicateTreatment::Distinct);
        self.refuse_if(call.star && (duplicate_treatment.is_some() || !clauses.is_empty()))?;
        for clause in clauses {
            let ast::FunctionArgumentClause::OrderBy(keys) = clause else {
                return Err(self.foreign_syntax());
            };
            call.order_by = self.each(keys, Self::sort_item)?;
        }
        if !within_group.is_empty() {
            if call.distinct || !call.order_by.is_empty() {
                bail!(
                    SYNTAX_ERROR,
                    at,
                    "cannot use DISTINCT or ORDER BY with WITHIN GROUP"
                );
            }
            call.within_group = true;
            call.order_by = self.each(within_group, Self::sort_item)?;
        }
        call.filter = self.optional(filter.map(|filter| *filter))?;
        call.over = match over {
            None => None,
            Some(ast::WindowType::NamedWindow(name)) => Some(Over::Named(self.name(name)?)),
            Some(ast::WindowType::WindowSpec(window)) => {
                Some(Over::Inline(Box::new(self.window(window)?)))
            }
        };
        Ok(with_precision(&call).unwrap_or(Expr {
            kind: ExprKind::Call(Box::new(call)),
            at,
        }))
    }

    pub(super) fn call(
        &mut self,
        name: ast::ObjectName,
        arguments: Vec<ast::FunctionArg>,
    ) -> Result<Call> {
        let mut call = Call::new(self.qualified_name(name)?, Vec::new());
        let alone = arguments.len() == 1;
        for argument in arguments {
            match argument {
                ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Wildcard) if alone => {
                    call.star = true
                }
                ast::FunctionArg::Unnamed(value) => {
                    let value = self.argument(value)?;
                    if !call.named_arguments.is_empty() {
                        bail!(
                            SYNTAX_ERROR,
                            value.start(),
                            "positional argument cannot follow named argument"
                        );
                    }
                    call.arguments.push(value);
                }
                ast::FunctionArg::Named {
                    name,
                    arg,
                    operator: ast::FunctionArgOperator::RightArrow,
                } => {
                    call.named_arguments
                        .push((self.name(name)?, self.argument(arg)?));
                }
                _ => return Err(self.foreign_syntax()),
            }
        }
        Ok(call)
    }

    fn argument(&mut self, argument: ast::FunctionArgExpr) -> Result<Expr> {
        match argument {
            ast::FunctionArgExpr::Expr(expr) => self.expr(expr),
            ast::FunctionArgExpr::QualifiedWildcard(table) => self.star(table),
            _ => Err(self.foreign_syntax()),
        }
    }

    pub(super) fn window(&mut self, window: ast::WindowSpec) -> Result<Window> {
        let ast::WindowSpec {
            window_name,
            partition_by,
            order_by,
            window_frame,
        } = window;
        let exclusion = window_name
            .as_ref()
            .and_then(|name| self.outline.exclusions.get(&position(name.span).0))
            .map_or(FrameExclusion::NoOthers, |exclusion| *exclusion);
        let base = window_name.filter(|name| !name.value.is_empty());
        Ok(Window {
            base: base.map(|name| self.name(name)).transpose()?,
            partition_by: self.exprs(partition_by)?,
            order_by: self.each(order_by, Self::sort_item)?,
            frame: window_frame
                .map(|frame| self.frame(frame, exclusion))
                .transpose()?,
        })
    }

    fn frame(&mut self, frame: ast::WindowFrame, exclusion: FrameExclusion) -> Result<Frame> {
        use FrameBound::{CurrentRow, Following, Preceding};
        let ast::WindowFrame {
            units,
            start_bound,
            end_bound,
        } = frame;
        let units = match units {
            ast::WindowFrameUnits::Rows => FrameUnits::Rows,
            ast::WindowFrameUnits::Range => FrameUnits::Range,
            ast::WindowFrameUnits::Groups => FrameUnits::Groups,
        };
        let start = self.frame_bound(start_bound)?;
        let end = self.frame_bound(end_bound.unwrap_or(ast::WindowFrameBound::CurrentRow))?;
        let problem = match (&start, &end) {
            (Following(None), _) => "frame start cannot be UNBOUNDED FOLLOWING",
            (_, Preceding(None)) => "frame end cannot be UNBOUNDED PRECEDING",
            (CurrentRow, Preceding(_)) => {
                "frame starting from current row cannot have preceding rows"
            }
            (Following(_), Preceding(_) | CurrentRow) => {
                "frame starting from following row cannot have preceding rows"
            }
            _ => {
                return Ok(Frame {
                    units,
                    start,
                    end,
                    exclusion,
                });
            }
        };
        bail!(WINDOWING_ERROR, self.latest, "{problem}")
    }

    fn frame_bound(&mut self, bound: ast::WindowFrameBound) -> Result<FrameBound> {
        let mut offset =
            |offset: Option<Box<ast::Expr>>| self.optional(offset.map(|offset| *offset));
        match bound {
            ast::WindowFrameBound::CurrentRow => Ok(FrameBound::CurrentRow),
            ast::WindowFrameBound::Preceding(rows) => offset(rows).map(FrameBound::Preceding),
            ast::WindowFrameBound::Following(rows) => offset(rows).map(FrameBound::Following),
        }
    }

    pub fn sort_item(&mut self, item: ast::OrderByExpr) -> Result<SortItem> {
        let ast::OrderByExpr {
            expr,
            options: ast::OrderByOptions { sort, nulls_first },
            with_fill,
        } = item;
        let expr = self.expr(expr)?;
        self.refuse_if(with_fill.is_some())?;
        let descending = match sort {
            None | Some(ast::OrderBySort::Asc) => false,
            Some(ast::OrderBySort::Desc) => true,
            Some(ast::OrderBySort::Using(operator)) => match operator.to_string().as_str() {
                "<" => false,
                ">" => true,
                _ => {
                    return Err(
                        Error::unsupported("ordering by another operator than < or >").at(expr.at),
                    );
                }
            },
        };
        Ok(SortItem {
            expr,
            descending,
            nulls_first: nulls_first.unwrap_or(descending),
        })
    }
}

/// `current_timestamp(3)` is a cast of `current_timestamp`.
fn with_precision(call: &Call) -> Option<Expr> {
    let name = call
        .name
        .unqualified()
        .filter(|name| VALUE_FUNCTIONS.contains(name))?;
    let ty = match name {
        "current_timestamp" => "timestamptz",
        "localtimestamp" => "timestamp",
        _ => return None,
    };
    let [
        Expr {
            kind:
                ExprKind::Number {
                    digits,
                    negative: false,
                },
            ..
        },
    ] = call.arguments.as_slice()
    else {
        return None;
    };
    let at = call.name.at;
    let ty = TypeName {
        name: QualifiedName::bare(ty, at),
        modifiers: vec![digits.parse().ok()?],
        interval_fields: None,
        array: false,
    };
    let kind = ExprKind::Cast(Box::new(Expr::call(name, Vec::new(), at)), Box::new(ty));
    Some(Expr { kind, at })
}
