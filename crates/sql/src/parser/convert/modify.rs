//! `INSERT`, `UPDATE` and `DELETE`.

use albireo_types::{Error, Result, SqlState};
use sqlparser::ast;

use super::Converter;
use crate::parser::syntax::{
    Alias, Arbiter, Assignment, Body, Delete, FromItem, Insert, Name, OnConflict, Overriding,
    Source, Target, TargetTable, Update,
};
use crate::position::Locate;

impl Converter<'_> {
    pub(super) fn modification(&mut self, statement: ast::Statement) -> Result<Body> {
        match statement {
            ast::Statement::Insert(insert) => self.insert(insert),
            ast::Statement::Update(update) => self.update(update),
            ast::Statement::Delete(delete) => self.delete(delete),
            _ => Err(self.foreign_syntax()),
        }
    }

    fn insert(&mut self, insert: ast::Insert) -> Result<Body> {
        self.mark(insert.insert_token.0.span);
        let ast::Insert {
            insert_token: _,
            optimizer_hints,
            or: None,
            ignore: false,
            into: true,
            table: ast::TableObject::TableName(table),
            table_alias,
            columns,
            by_name: false,
            overwrite: false,
            source,
            assignments,
            partitioned: None,
            after_columns,
            overriding,
            has_table_keyword: false,
            on,
            returning,
            output: None,
            replace_into: false,
            priority: None,
            insert_alias: None,
            settings: None,
            format_clause: None,
            multi_table_insert_type: None,
            multi_table_into_clauses,
            multi_table_when_clauses,
            multi_table_else_clause: None,
        } = insert
        else {
            return Err(self.foreign_syntax());
        };
        let name = self.relation_name(table)?;
        self.refuse_if(
            !(optimizer_hints.is_empty()
                && assignments.is_empty()
                && after_columns.is_empty()
                && multi_table_into_clauses.is_empty()
                && multi_table_when_clauses.is_empty()
                && table_alias.as_ref().is_none_or(|alias| alias.explicit)),
        )?;
        let alias = table_alias
            .map(|alias| self.name(alias.alias))
            .transpose()?;
        Ok(Body::Insert(Box::new(Insert {
            table: TargetTable { name, alias },
            columns: self.each(columns, Self::target_column)?,
            overriding: overriding.map(|overriding| match overriding {
                ast::InsertOverriding::System => Overriding::System,
                ast::InsertOverriding::User => Overriding::User,
            }),
            source: source.map(|source| self.query(*source)).transpose()?,
            on_conflict: on.map(|on| self.on_conflict(on)).transpose()?,
            returning: self.returning(returning)?,
        })))
    }

    fn on_conflict(&mut self, on: ast::OnInsert) -> Result<OnConflict> {
        let ast::OnInsert::OnConflict(ast::OnConflict {
            conflict_target,
            action,
        }) = on
        else {
            return Err(self.foreign_syntax());
        };
        let arbiter = match conflict_target {
            None => None,
            Some(ast::ConflictTarget::OnConstraint(name)) => {
                Some(Arbiter::Constraint(self.simple_name(name)?))
            }
            Some(ast::ConflictTarget::Columns { columns, predicate }) => Some(Arbiter::Columns {
                columns: self.each(columns, Self::name)?,
                predicate: self.optional(predicate)?,
            }),
        };
        let update = match action {
            ast::OnConflictAction::DoNothing => None,
            ast::OnConflictAction::DoUpdate(ast::DoUpdate {
                assignments,
                selection,
            }) => Some((
                self.each(assignments, Self::assignment)?,
                self.optional(selection)?,
            )),
        };
        Ok(OnConflict { arbiter, update })
    }

    fn update(&mut self, update: ast::Update) -> Result<Body> {
        self.mark(update.update_token.0.span);
        let ast::Update {
            update_token: _,
            optimizer_hints,
            table,
            on_cluster: None,
            assignments,
            from,
            selection,
            returning,
            output: None,
            or: None,
            order_by,
            limit,
            settings: None,
        } = update
        else {
            return Err(self.foreign_syntax());
        };
        let update = Update {
            table: self.target_table(table)?,
            assignments: self.each(assignments, Self::assignment)?,
            from: match from {
                None => Vec::new(),
                Some(ast::UpdateTableFromKind::AfterSet(from)) => {
                    self.each(from, Self::joined_tables)?
                }
                Some(ast::UpdateTableFromKind::BeforeSet(_)) => return Err(self.foreign_syntax()),
            },
            filter: self.optional(selection)?,
            returning: self.returning(returning)?,
        };
        self.refuse_if(!optimizer_hints.is_empty() || !order_by.is_empty() || limit.is_some())?;
        Ok(Body::Update(Box::new(update)))
    }

    fn delete(&mut self, delete: ast::Delete) -> Result<Body> {
        self.mark(delete.delete_token.0.span);
        let ast::Delete {
            delete_token: _,
            optimizer_hints,
            tables,
            from: ast::FromTable::WithFromKeyword(from),
            on_cluster: None,
            using,
            selection,
            returning,
            output: None,
            order_by,
            limit,
            settings: None,
        } = delete
        else {
            return Err(self.foreign_syntax());
        };
        self.refuse_if(!tables.is_empty())?;
        let mut from = from.into_iter();
        let table = from.next().ok_or_else(|| self.foreign_syntax())?;
        let table = self.target_table(table)?;
        self.refuse_if(from.next().is_some())?;
        let delete = Delete {
            table,
            using: self.each(using.unwrap_or_default(), Self::joined_tables)?,
            filter: self.optional(selection)?,
            returning: self.returning(returning)?,
        };
        self.refuse_if(!optimizer_hints.is_empty() || !order_by.is_empty() || limit.is_some())?;
        Ok(Body::Delete(Box::new(delete)))
    }

    fn target_table(&mut self, table: ast::TableWithJoins) -> Result<TargetTable> {
        let ast::TableWithJoins { relation, joins } = table;
        let FromItem { source, alias } = self.table_factor(relation)?;
        let renames_columns = alias
            .as_ref()
            .is_some_and(|alias| !alias.columns.is_empty());
        match source {
            Source::Relation(name) if joins.is_empty() && !renames_columns => Ok(TargetTable {
                name,
                alias: alias.map(|Alias { name, .. }| name),
            }),
            _ => Err(self.foreign_syntax()),
        }
    }

    /// With a dot, PostgreSQL reads it as a column and its field. Most often it is a table and its column.
    fn target_column(&mut self, column: ast::ObjectName) -> Result<Name> {
        let column = self.relation_name(column)?;
        if let Some(first) = column.qualifiers.first() {
            let message = format!(
                "column \"{first}\" with a field \"{}\" does not exist",
                column.name
            );
            return Err(Error::new(SqlState::UNDEFINED_COLUMN, message)
                .with_hint("Target columns cannot be qualified with the relation name.")
                .at(column.at));
        }
        Ok(Name {
            text: column.name,
            at: column.at,
        })
    }

    fn assignment(
        &mut self,
        ast::Assignment { target, value }: ast::Assignment,
    ) -> Result<Assignment> {
        Ok(match target {
            ast::AssignmentTarget::ColumnName(column) => {
                Assignment::Column(self.target_column(column)?, self.expr(value)?)
            }
            ast::AssignmentTarget::Tuple(columns) => {
                Assignment::Columns(self.each(columns, Self::target_column)?, self.expr(value)?)
            }
        })
    }

    fn returning(&mut self, items: Option<Vec<ast::SelectItem>>) -> Result<Option<Vec<Target>>> {
        items
            .map(|items| self.each(items, Self::target))
            .transpose()
    }
}
