//! Queries and their clauses.

use albireo_types::{Error, Result};
use sqlparser::ast;

use super::Converter;
use crate::limits::QUERY_DEPTH;
use crate::parser::syntax::{
    Body, Cte, Expr, ExprKind, Grouping, Query, Select, SetOperator, Target, With,
};
use crate::parser::tokens::position;
use crate::position::{Locate, bail};

impl Converter<'_> {
    /// A query that only reads.
    pub fn query(&mut self, query: ast::Query) -> Result<Query> {
        let before = self.latest;
        let query = self.statement(query)?;
        if query.modifies() {
            return Err(self.syntax_error(self.token_near(before, 1)));
        }
        Ok(query)
    }

    /// A query, or an `INSERT`, `UPDATE` or `DELETE`.
    pub fn statement(&mut self, query: ast::Query) -> Result<Query> {
        self.nested(QUERY_DEPTH, |this| this.clauses(query))
    }

    fn clauses(&mut self, query: ast::Query) -> Result<Query> {
        let ast::Query {
            with,
            body,
            order_by,
            limit_clause,
            fetch,
            locks,
            for_clause: None,
            settings: None,
            format_clause: None,
            pipe_operators,
        } = query
        else {
            return Err(self.foreign_syntax());
        };
        self.refuse_if(!pipe_operators.is_empty())?;
        let with = with.map(|with| self.with(with)).transpose()?;
        // Clauses after a parenthesized query join those inside it.
        let mut query = self.body(*body)?;
        self.set_once(&mut query.with, with, "WITH")?;
        if let Some(order_by) = order_by {
            let ast::OrderBy {
                kind: ast::OrderByKind::Expressions(keys),
                interpolate: None,
            } = order_by
            else {
                return Err(self.foreign_syntax());
            };
            let keys = self.each(keys, Self::sort_item)?;
            if !query.order_by.is_empty() {
                bail!(
                    SYNTAX_ERROR,
                    keys[0].expr.start(),
                    "multiple ORDER BY clauses not allowed"
                );
            }
            query.order_by = keys;
        }
        if let Some(clause) = limit_clause {
            self.limit(clause, &mut query)?;
        }
        if let Some(fetch) = fetch {
            self.fetch(fetch, &mut query)?;
        }
        for ast::LockClause {
            lock_type: _,
            of,
            nonblock,
        } in locks
        {
            let marker = of.and_then(|name| name.0.first()?.as_ident().map(|ident| ident.span));
            let locking = marker.and_then(|span| self.outline.locks.get(&position(span).0));
            let locking = locking.filter(|_| nonblock.is_none());
            query
                .locks
                .push(locking.ok_or_else(|| self.foreign_syntax())?.clone());
        }
        Ok(query)
    }

    fn set_once<T>(&self, slot: &mut Option<T>, value: Option<T>, clause: &str) -> Result<()> {
        if value.is_some() && std::mem::replace(slot, value).is_some() {
            bail!(
                SYNTAX_ERROR,
                self.latest,
                "multiple {clause} clauses not allowed"
            );
        }
        Ok(())
    }

    fn limit(&mut self, clause: ast::LimitClause, query: &mut Query) -> Result<()> {
        let ast::LimitClause::LimitOffset {
            limit,
            offset,
            limit_by,
        } = clause
        else {
            return Err(self.foreign_syntax());
        };
        self.refuse_if(!limit_by.is_empty())?;
        let limit = self.optional(limit)?;
        self.set_once(&mut query.limit, limit, "LIMIT")?;
        let offset = self.optional(offset.map(|ast::Offset { value, rows: _ }| value))?;
        self.set_once(&mut query.offset, offset, "OFFSET")
    }

    fn fetch(&mut self, fetch: ast::Fetch, query: &mut Query) -> Result<()> {
        let ast::Fetch {
            with_ties,
            percent,
            quantity,
        } = fetch;
        let count = self.optional(quantity)?.unwrap_or(Expr {
            kind: ExprKind::Number {
                digits: "1".into(),
                negative: false,
            },
            at: self.latest,
        });
        // `ROWS ONLY` has become a `LIMIT` by now.
        self.refuse_if(percent || !with_ties)?;
        if query.order_by.is_empty() {
            bail!(
                SYNTAX_ERROR,
                "WITH TIES cannot be specified without ORDER BY clause"
            );
        }
        query.with_ties = with_ties;
        self.set_once(&mut query.limit, Some(count), "LIMIT")
    }

    fn with(&mut self, with: ast::With) -> Result<With> {
        let ast::With {
            with_token: _,
            recursive,
            cte_tables,
        } = with;
        let items = self.each(cte_tables, |this, cte| {
            let ast::Cte {
                alias,
                query,
                from: None,
                materialized,
                closing_paren_token: _,
            } = cte
            else {
                return Err(this.foreign_syntax());
            };
            Ok(Cte {
                alias: this.alias(alias)?,
                materialized: materialized == Some(ast::CteAsMaterialized::Materialized),
                query: this.statement(*query)?,
            })
        })?;
        Ok(With { recursive, items })
    }

    fn body(&mut self, body: ast::SetExpr) -> Result<Query> {
        let body = match body {
            ast::SetExpr::Query(query) => return self.query(*query),
            ast::SetExpr::Table(table) => return self.whole_table(*table),
            ast::SetExpr::Select(select) => Body::Select(Box::new(self.select(*select)?)),
            ast::SetExpr::SetOperation {
                left,
                op,
                set_quantifier,
                right,
            } => self.nested(QUERY_DEPTH, |this| {
                this.set_operation(left, op, set_quantifier, right)
            })?,
            ast::SetExpr::Values(ast::Values {
                explicit_row: false,
                value_keyword: false,
                rows,
            }) => Body::Values(self.each(rows, |this, row| this.exprs(row.content))?),
            ast::SetExpr::Insert(statement)
            | ast::SetExpr::Update(statement)
            | ast::SetExpr::Delete(statement) => self.modification(statement)?,
            _ => return Err(self.foreign_syntax()),
        };
        Ok(Query::new(body))
    }

    fn whole_table(
        &mut self,
        ast::Table {
            table_name,
            schema_name,
        }: ast::Table,
    ) -> Result<Query> {
        let parts: Vec<_> = schema_name.into_iter().chain(table_name).collect();
        let table = self.relation_name(ast::ObjectName::from(parts))?;
        let star = Expr {
            kind: ExprKind::Star(None),
            at: table.at,
        };
        Ok(Query::select_from(table, vec![star]))
    }

    fn set_operation(
        &mut self,
        mut left: Box<ast::SetExpr>,
        op: ast::SetOperator,
        quantifier: ast::SetQuantifier,
        right: Box<ast::SetExpr>,
    ) -> Result<Body> {
        let operator = match op {
            ast::SetOperator::Union => SetOperator::Union,
            ast::SetOperator::Intersect => SetOperator::Intersect,
            ast::SetOperator::Except => SetOperator::Except,
            ast::SetOperator::Minus => return Err(self.foreign_syntax()),
        };
        let all = match quantifier {
            ast::SetQuantifier::All => true,
            ast::SetQuantifier::Distinct | ast::SetQuantifier::None => false,
            _ => return Err(self.foreign_syntax()),
        };
        let mut inputs = vec![right];
        while operator == SetOperator::Union
            && matches!(&*left, ast::SetExpr::SetOperation { op: inner, set_quantifier, .. }
                if (*inner, *set_quantifier) == (op, quantifier))
        {
            let ast::SetExpr::SetOperation {
                left: first, right, ..
            } = *left
            else {
                return Err(self.foreign_syntax());
            };
            inputs.push(right);
            left = first;
        }
        inputs.push(left);
        let inputs = self.each(inputs.into_iter().rev(), |this, input| this.body(*input))?;
        Ok(Body::Set {
            operator,
            all,
            inputs,
        })
    }

    fn select(&mut self, select: ast::Select) -> Result<Select> {
        let ast::Select {
            select_token,
            optimizer_hints,
            distinct,
            select_modifiers: None,
            top: None,
            top_before_distinct: false,
            projection,
            exclude: None,
            into,
            from,
            lateral_views,
            prewhere: None,
            selection,
            connect_by,
            group_by: ast::GroupByExpr::Expressions(mut group_by, group_modifiers),
            cluster_by,
            distribute_by,
            sort_by,
            having,
            named_window,
            qualify: None,
            window_before_qualify: _,
            value_table_mode: None,
            flavor: ast::SelectFlavor::Standard,
        } = select
        else {
            return Err(self.foreign_syntax());
        };
        let at = self.mark(select_token.0.span);
        if into.is_some() {
            return Err(Error::unsupported("SELECT INTO")
                .with_hint("Use CREATE TABLE AS.")
                .at(at));
        }
        self.refuse_if(
            !(optimizer_hints.is_empty()
                && lateral_views.is_empty()
                && connect_by.is_empty()
                && group_modifiers.is_empty()
                && cluster_by.is_empty()
                && distribute_by.is_empty()
                && sort_by.is_empty()),
        )?;
        let mut select = Select::default();
        match distinct {
            None | Some(ast::Distinct::All) => {}
            Some(distinct)
                if projection.is_empty() || distinct == ast::Distinct::On(Vec::new()) =>
            {
                return Err(self.syntax_error(self.token_near(at, 2)));
            }
            Some(ast::Distinct::Distinct) => select.distinct = true,
            Some(ast::Distinct::On(keys)) => select.distinct_on = self.exprs(keys)?,
        }
        select.targets = self.each(projection, Self::target)?;
        select.from = self.each(from, Self::joined_tables)?;
        select.filter = self.optional(selection)?;
        if let Some(ast::Expr::Prefixed { prefix, value }) = group_by.first_mut()
            && prefix.value == "distinct"
        {
            select.distinct_sets = true;
            group_by[0] = std::mem::replace(value, ast::Expr::Tuple(Vec::new()));
        }
        select.group_by = self.each(group_by, Self::grouping)?;
        select.having = self.optional(having)?;
        select.windows = self.each(
            named_window,
            |this, ast::NamedWindowDefinition(name, window)| {
                let ast::NamedWindowExpr::WindowSpec(window) = window else {
                    return Err(this.foreign_syntax());
                };
                Ok((this.name(name)?, this.window(window)?))
            },
        )?;
        Ok(select)
    }

    pub(super) fn target(&mut self, item: ast::SelectItem) -> Result<Target> {
        let (expr, label) = match item {
            ast::SelectItem::UnnamedExpr(expr) => (self.expr(expr)?, None),
            ast::SelectItem::ExprWithAlias { expr, alias } => {
                let expr = self.expr(expr)?;
                self.mark(alias.span);
                (expr, Some(alias.value))
            }
            ast::SelectItem::Wildcard(options) => (self.wildcard(options)?, None),
            ast::SelectItem::QualifiedWildcard(
                ast::SelectItemQualifiedWildcardKind::ObjectName(table),
                options,
            ) => {
                self.wildcard(options)?;
                (self.star(table)?, None)
            }
            _ => return Err(self.foreign_syntax()),
        };
        Ok(Target { expr, label })
    }

    fn wildcard(&mut self, options: ast::WildcardAdditionalOptions) -> Result<Expr> {
        let ast::WildcardAdditionalOptions {
            wildcard_token,
            opt_ilike: None,
            opt_exclude: None,
            opt_except: None,
            opt_replace: None,
            opt_rename: None,
            opt_alias: None,
        } = options
        else {
            return Err(self.foreign_syntax());
        };
        Ok(Expr {
            kind: ExprKind::Star(None),
            at: self.mark(wildcard_token.0.span),
        })
    }

    fn grouping(&mut self, item: ast::Expr) -> Result<Grouping> {
        let expr = match item {
            ast::Expr::Prefixed { prefix, value } => match (prefix.value.as_str(), *value) {
                ("(", ast::Expr::Tuple(keys)) if keys.is_empty() => {
                    return Ok(Grouping::Keys(Vec::new()));
                }
                ("grouping", ast::Expr::Tuple(sets)) if !sets.is_empty() => {
                    return self.nested(1, |this| {
                        this.each(sets, Self::grouping).map(Grouping::Sets)
                    });
                }
                (_, value) => ast::Expr::Prefixed {
                    prefix,
                    value: Box::new(value),
                },
            },
            other => other,
        };
        let Expr { kind, at } = self.expr(expr)?;
        let units = |keys: Vec<Expr>| keys.into_iter().map(grouping_keys).collect();
        Ok(match kind {
            ExprKind::Call(call) if call.is_plain("rollup") => {
                Grouping::Rollup(units(call.arguments))
            }
            ExprKind::Call(call) if call.is_plain("cube") => Grouping::Cube(units(call.arguments)),
            kind => Grouping::Keys(grouping_keys(Expr { kind, at })),
        })
    }
}

/// In `GROUP BY`, parentheses make a list and not a row.
fn grouping_keys(expr: Expr) -> Vec<Expr> {
    match expr.kind {
        ExprKind::Row(keys) => keys.into_iter().flat_map(grouping_keys).collect(),
        _ => vec![expr],
    }
}
