//! The `FROM` clause.

use albireo_types::{Error, Result};
use sqlparser::ast;

use super::Converter;
use crate::limits::QUERY_DEPTH;
use crate::parser::dialect::VALUE_FUNCTIONS;
use crate::parser::syntax::{Alias, Expr, ExprKind, FromItem, Join, JoinCondition, Source};
use crate::plan::JoinKind;
use crate::position::Locate;

impl Converter<'_> {
    pub(super) fn joined_tables(&mut self, tables: ast::TableWithJoins) -> Result<FromItem> {
        let ast::TableWithJoins { relation, joins } = tables;
        self.nested(joins.len() * QUERY_DEPTH, |this| {
            let first = this.table_factor(relation)?;
            joins
                .into_iter()
                .try_fold(first, |left, join| this.join(left, join))
        })
    }

    fn join(&mut self, left: FromItem, join: ast::Join) -> Result<FromItem> {
        use ast::JoinOperator as Operator;
        let ast::Join {
            relation,
            global,
            join_operator,
        } = join;
        self.refuse_if(global)?;
        let right = self.table_factor(relation)?;
        let (kind, constraint) = match join_operator {
            Operator::CrossJoin(ast::JoinConstraint::None) => (JoinKind::Inner, None),
            Operator::Join(on) | Operator::Inner(on) => (JoinKind::Inner, Some(on)),
            Operator::Left(on) | Operator::LeftOuter(on) => (JoinKind::Left, Some(on)),
            Operator::Right(on) | Operator::RightOuter(on) => (JoinKind::Right, Some(on)),
            Operator::FullOuter(on) => (JoinKind::Full, Some(on)),
            _ => return Err(self.foreign_syntax()),
        };
        let condition = match constraint {
            None => JoinCondition::Cross,
            Some(ast::JoinConstraint::On(condition)) => JoinCondition::On(self.expr(condition)?),
            Some(ast::JoinConstraint::Natural) => JoinCondition::Natural,
            Some(ast::JoinConstraint::Using(columns)) => JoinCondition::Using {
                columns: self.each(columns, Self::simple_name)?,
                alias: None,
            },
            Some(ast::JoinConstraint::UsingAlias(columns, alias)) => JoinCondition::Using {
                columns: self.each(columns, Self::simple_name)?,
                alias: Some(self.name(alias)?),
            },
            Some(ast::JoinConstraint::None) => return Err(self.foreign_syntax()),
        };
        let join = Join {
            kind,
            left,
            right,
            condition,
        };
        Ok(FromItem {
            source: Source::Join(Box::new(join)),
            alias: None,
        })
    }

    pub(super) fn table_factor(&mut self, factor: ast::TableFactor) -> Result<FromItem> {
        let (source, alias) = match factor {
            ast::TableFactor::Table {
                name,
                alias,
                args,
                with_hints,
                version: None,
                with_ordinality,
                partitions,
                json_path: None,
                sample: None,
                index_directives,
                // No table has descendants, so `ONLY` and `*` both mean the table.
                inheritance: _,
            } => {
                let source = match args {
                    None if is_value_function(&name) => {
                        self.table_function(name, Vec::new(), with_ordinality)?
                    }
                    None => Source::Relation(self.relation_name(name)?),
                    Some(ast::TableFunctionArgs {
                        args,
                        settings: None,
                    }) => self.table_function(name, args, with_ordinality)?,
                    Some(_) => return Err(self.foreign_syntax()),
                };
                self.refuse_if(
                    (with_ordinality && matches!(source, Source::Relation(_)))
                        || !(with_hints.is_empty()
                            && partitions.is_empty()
                            && index_directives.is_empty()),
                )?;
                (source, alias)
            }
            // A function is always lateral.
            ast::TableFactor::Function {
                lateral: _,
                name,
                args,
                with_ordinality,
                alias,
            } => (self.table_function(name, args, with_ordinality)?, alias),
            ast::TableFactor::Derived {
                lateral,
                subquery,
                alias,
                sample: None,
            } => {
                let query = Box::new(self.query(*subquery)?);
                (Source::Subquery { query, lateral }, alias)
            }
            ast::TableFactor::NestedJoin {
                table_with_joins,
                alias,
            } => {
                let joined = self.nested(1, |this| this.joined_tables(*table_with_joins))?;
                self.refuse_if(joined.alias.is_some())?;
                (joined.source, alias)
            }
            _ => return Err(self.foreign_syntax()),
        };
        let alias = alias.map(|alias| self.alias(alias)).transpose()?;
        Ok(FromItem { source, alias })
    }

    fn table_function(
        &mut self,
        name: ast::ObjectName,
        arguments: Vec<ast::FunctionArg>,
        ordinality: bool,
    ) -> Result<Source> {
        let call = Box::new(self.call(name, arguments)?);
        let call = Box::new(Expr {
            at: call.name.at,
            kind: ExprKind::Call(call),
        });
        Ok(Source::Function { call, ordinality })
    }

    pub(super) fn alias(&mut self, alias: ast::TableAlias) -> Result<Alias> {
        let ast::TableAlias {
            explicit: _,
            name,
            columns,
            at: None,
        } = alias
        else {
            return Err(self.foreign_syntax());
        };
        let name = self.name(name)?;
        let columns = self.each(
            columns,
            |this, ast::TableAliasColumnDef { name, data_type }| {
                let name = this.name(name)?;
                match data_type {
                    Some(_) => Err(Error::unsupported("a column definition list").at(name.at)),
                    None => Ok(name),
                }
            },
        )?;
        Ok(Alias { name, columns })
    }
}

fn is_value_function(name: &ast::ObjectName) -> bool {
    matches!(name.0.as_slice(), [ast::ObjectNamePart::Identifier(word)]
        if word.quote_style.is_none() && VALUE_FUNCTIONS.contains(&word.value.as_str()))
}
