//! `CREATE TABLE`, and the columns and constraints that `ALTER TABLE` shares with it.

use albireo_schema::{Column, ColumnDefault, IndexKey, IndexRole, OutputColumn};
use albireo_types::{ColumnId, Kind, Result, Type, Value};

use super::Binder;
use super::catalog::{first_repeated, repeated_column};
use super::options::index_is_global;
use super::scope::is_system_column;
use crate::limits::{MAX_COLUMNS, MAX_INDEX_KEYS};
use crate::parser::syntax::{
    self, ColumnProperty, Constraint, ConstraintKind, Name, TableContents, TypeName,
};
use crate::plan::Query;
use crate::position::{Locate, bail};
use crate::statement::{ColumnSequence, CreateTable, NewCheck, NewColumn, NewIndex, NewName};

pub(super) enum NewConstraint {
    Index(NewIndex),
    Check(NewCheck),
}

impl Binder<'_> {
    pub(super) fn create_table(
        &mut self,
        name: NewName,
        create: &syntax::CreateTable,
    ) -> Result<CreateTable> {
        let (mut columns, constraints, query) = match &create.contents {
            TableContents::Defined {
                columns,
                constraints,
            } => {
                check_width(columns.len())?;
                let numbered = columns.iter().zip((0..).map(ColumnId));
                (
                    self.each(numbered, |binder, (column, id)| {
                        binder.new_column(column, id, &name.name)
                    })?,
                    constraints.as_slice(),
                    None,
                )
            }
            TableContents::Query {
                names,
                query,
                with_data,
            } => {
                let query = self.top_query(query)?;
                let columns =
                    output_columns(&query, names, "too many column names were specified")?;
                let columns = columns.into_iter().zip((0..).map(ColumnId));
                let columns = columns.map(|(column, id)| plain_column(column.name, column.ty, id));
                (
                    columns.collect::<Result<Vec<_>>>()?,
                    [].as_slice(),
                    with_data.then_some(query),
                )
            }
        };
        let stored: Vec<_> = columns.iter().map(|new| new.column.clone()).collect();
        if let Some(column) = first_repeated(&stored, |column| &column.name) {
            return Err(repeated_column(&column.name));
        }
        let (mut indexes, mut checks): (Vec<NewIndex>, _) = (Vec::new(), Vec::new());
        for constraint in constraints {
            match self.constraint(constraint, &name.name, &stored)? {
                NewConstraint::Check(check) => checks.push(check),
                NewConstraint::Index(index) if index.role != IndexRole::PrimaryKey => {
                    indexes.push(index)
                }
                NewConstraint::Index(index) => {
                    if indexes
                        .first()
                        .is_some_and(|first| first.role == IndexRole::PrimaryKey)
                    {
                        bail!(
                            INVALID_TABLE_DEFINITION,
                            constraint.at,
                            "multiple primary keys for table \"{}\" are not allowed",
                            name.name
                        );
                    }
                    index
                        .keys
                        .iter()
                        .for_each(|key| columns[usize::from(key.column.0)].column.not_null = true);
                    indexes.insert(0, index);
                }
            }
        }
        let options = self.table_options(&create.options, &stored)?;
        let (if_not_exists, indexes) = (create.if_not_exists, merge_repeated(indexes));
        Ok(CreateTable {
            name,
            if_not_exists,
            columns,
            indexes,
            checks,
            options,
            query,
            with_no_data: matches!(
                create.contents,
                TableContents::Query {
                    with_data: false,
                    ..
                }
            ),
        })
    }

    pub(super) fn new_column(
        &mut self,
        syntax: &syntax::Column,
        id: ColumnId,
        table: &str,
    ) -> Result<NewColumn> {
        let serial = serial_type(&syntax.ty)?;
        let ty = serial.map_or_else(|| self.named_type(&syntax.ty), Ok)?;
        let NewColumn {
            mut column,
            mut sequence,
        } = plain_column(syntax.name.text.clone(), ty, id)?;
        let place = format!("for column \"{}\" of table \"{table}\"", column.name);
        let mut not_null = None;
        if serial.is_some() {
            sequence = Some(ColumnSequence {
                identity_always: None,
                options: self.sequence_options(&[], Some(ty))?,
            });
            not_null = Some(true);
        }
        for (property, at) in &syntax.properties {
            let is_identity = sequence
                .as_ref()
                .is_some_and(|sequence| sequence.identity_always.is_some());
            let has_default = column.default.is_some() || serial.is_some();
            let required = match property {
                ColumnProperty::NotNull(required) => Some(*required),
                ColumnProperty::Collate(collation) => {
                    self.check_collation(collation, ty).at(*at).map(|()| None)?
                }
                ColumnProperty::Default(_) if has_default => bail!(
                    SYNTAX_ERROR,
                    *at,
                    "multiple default values specified {place}"
                ),
                ColumnProperty::Identity { .. } if is_identity => bail!(
                    SYNTAX_ERROR,
                    *at,
                    "multiple identity specifications {place}"
                ),
                _ if has_default || is_identity => bail!(
                    SYNTAX_ERROR,
                    *at,
                    "both default and identity specified {place}"
                ),
                ColumnProperty::Default(value) => {
                    column.default = Some(ColumnDefault::Expression(
                        self.define_default(value, &column)?,
                    ));
                    None
                }
                ColumnProperty::Identity { always, options } => {
                    let options = self.sequence_options(options, Some(ty))?;
                    sequence = Some(ColumnSequence {
                        identity_always: Some(*always),
                        options,
                    });
                    Some(true)
                }
            };
            if let Some(required) = required
                && *not_null.get_or_insert(required) != required
            {
                bail!(
                    SYNTAX_ERROR,
                    *at,
                    "conflicting NULL/NOT NULL declarations {place}"
                );
            }
        }
        column.not_null = not_null == Some(true);
        Ok(NewColumn { column, sequence })
    }

    pub(super) fn constraint(
        &mut self,
        constraint: &Constraint,
        table: &str,
        columns: &[Column],
    ) -> Result<NewConstraint> {
        let (name, at) = (constraint.name.clone(), constraint.at);
        let (primary, names, nulls_distinct, options) = match &constraint.kind {
            ConstraintKind::Check(condition) => {
                let condition = self.define_check(condition, table, columns)?;
                return Ok(NewConstraint::Check(NewCheck { name, condition }));
            }
            ConstraintKind::Key {
                primary,
                columns,
                nulls_distinct,
                options,
            } => (*primary, columns, *nulls_distinct, options),
        };
        let (role, noun) = if primary {
            (IndexRole::PrimaryKey, "primary key")
        } else {
            (IndexRole::UniqueConstraint, "unique")
        };
        let keys =
            names.iter().map(
                |name| match columns.iter().find(|column| column.name == name.text) {
                    Some(column) => Ok(IndexKey::ascending(column.id)),
                    None => bail!(
                        UNDEFINED_COLUMN,
                        at,
                        "column \"{}\" named in key does not exist",
                        name.text
                    ),
                },
            );
        let keys = keys.collect::<Result<Vec<_>>>()?;
        if let Some(name) = first_repeated(names, |name| &name.text) {
            bail!(
                DUPLICATE_COLUMN,
                at,
                "column \"{}\" appears twice in {noun} constraint",
                name.text
            );
        }
        check_key_count(keys.len())?;
        Ok(NewConstraint::Index(NewIndex {
            name,
            keys,
            role,
            nulls_distinct,
            global: index_is_global(options)?,
        }))
    }
}

fn serial_type(ty: &TypeName) -> Result<Option<Type>> {
    let integer = match ty.name.unqualified() {
        Some("smallserial" | "serial2") => Type::INT2,
        Some("serial" | "serial4") => Type::INT4,
        Some("bigserial" | "serial8") => Type::INT8,
        _ => return Ok(None),
    };
    if ty.array {
        bail!(
            FEATURE_NOT_SUPPORTED,
            ty.name.at,
            "array of serial is not implemented"
        );
    }
    integer
        .with_modifiers(&ty.modifiers)
        .map(Some)
        .at(ty.name.at)
}

fn plain_column(name: String, ty: Type, id: ColumnId) -> Result<NewColumn> {
    if is_system_column(&name) {
        bail!(
            DUPLICATE_COLUMN,
            "column name \"{name}\" conflicts with a system column name"
        );
    }
    check_storable(&name, ty)?;
    let column = Column {
        id,
        name,
        ty,
        not_null: false,
        default: None,
        missing: Value::Null,
    };
    Ok(NewColumn {
        column,
        sequence: None,
    })
}

fn check_storable(name: &str, ty: Type) -> Result<()> {
    if matches!(ty.kind, Kind::Unknown | Kind::Void | Kind::Record) {
        bail!(
            INVALID_TABLE_DEFINITION,
            "column \"{name}\" has pseudo-type {ty}"
        );
    }
    Ok(())
}

pub(super) fn check_width(columns: usize) -> Result<()> {
    if columns > MAX_COLUMNS {
        bail!(
            TOO_MANY_COLUMNS,
            "tables can have at most {MAX_COLUMNS} columns"
        );
    }
    Ok(())
}

pub(super) fn check_key_count(keys: usize) -> Result<()> {
    if keys > MAX_INDEX_KEYS {
        bail!(
            TOO_MANY_COLUMNS,
            "cannot use more than {MAX_INDEX_KEYS} columns in an index"
        );
    }
    Ok(())
}

/// The columns of a table or view that a query defines, the first of them renamed.
pub(super) fn output_columns(
    query: &Query,
    names: &[Name],
    too_many: &str,
) -> Result<Vec<OutputColumn>> {
    let results = query.columns.as_deref().unwrap_or_default();
    if names.len() > results.len() {
        bail!(SYNTAX_ERROR, "{too_many}");
    }
    check_width(results.len())?;
    let columns = results.iter().enumerate().map(|(index, result)| {
        let name = names
            .get(index)
            .map_or(&result.name, |name| &name.text)
            .clone();
        check_storable(&name, result.ty).map(|()| OutputColumn {
            name,
            ty: result.ty,
        })
    });
    let columns = columns.collect::<Result<Vec<_>>>()?;
    match first_repeated(&columns, |column| &column.name) {
        Some(column) => Err(repeated_column(&column.name)),
        None => Ok(columns),
    }
}

/// Constraints on the same keys make one index, under the first name that any of them has.
fn merge_repeated(indexes: Vec<NewIndex>) -> Vec<NewIndex> {
    let mut merged: Vec<NewIndex> = Vec::new();
    for index in indexes {
        let same = |kept: &&mut NewIndex| {
            (&kept.keys, kept.nulls_distinct, kept.global)
                == (&index.keys, index.nulls_distinct, index.global)
        };
        match merged.iter_mut().find(same) {
            Some(kept) => kept.name = kept.name.take().or(index.name),
            None => merged.push(index),
        }
    }
    merged
}
