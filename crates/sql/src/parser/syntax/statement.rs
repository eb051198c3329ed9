//! Statements, with DDL and `COPY`.

use albireo_types::{Result, text};

use super::{Expr, Name, QualifiedName, Query, SortItem, TypeName};
use crate::position::{Position, bail, error};
use crate::statement::{Control, ExplainOptions};

#[derive(Debug)]
pub enum Statement {
    Query(Box<Query>),
    Explain(Box<Query>, ExplainOptions),
    Copy(Box<Copy>),
    Ddl(Box<Ddl>),
    Maintain {
        tables: Vec<(QualifiedName, Vec<Name>)>,
        vacuum: bool,
        analyze: bool,
    },
    Control(Control),
}

#[derive(Debug)]
pub struct Copy {
    pub data: CopyData,
    pub options: Vec<Setting>,
}

#[derive(Debug)]
pub enum CopyData {
    IntoTable(QualifiedName, Vec<Name>),
    OfTable(QualifiedName, Vec<Name>),
    OfQuery(Box<Query>),
}

/// An option of a statement, a table or a sequence.
#[derive(Debug)]
pub struct Setting {
    pub name: Name,
    pub value: SettingValue,
}

#[derive(Debug)]
pub enum SettingValue {
    Absent,
    /// A word, a string or a number.
    Text(String),
    Star,
    Names(Vec<Name>),
    Type(TypeName),
}

/// Syntax whose text goes into the catalog.
#[derive(Debug)]
pub struct Stored<T> {
    pub syntax: T,
    pub text: String,
}

#[derive(Debug)]
pub enum Ddl {
    CreateSchema {
        name: Name,
        if_not_exists: bool,
    },
    CreateTable(CreateTable),
    CreateIndex(CreateIndex),
    CreateView {
        name: QualifiedName,
        columns: Vec<Name>,
        query: Stored<Query>,
        or_replace: bool,
    },
    CreateSequence {
        name: QualifiedName,
        options: Vec<Setting>,
        if_not_exists: bool,
    },
    AlterTable {
        name: QualifiedName,
        if_exists: bool,
        actions: Vec<AlterAction>,
    },
    Drop {
        kind: ObjectKind,
        names: Vec<QualifiedName>,
        if_exists: bool,
        cascade: bool,
    },
    Truncate {
        tables: Vec<QualifiedName>,
        restart_identity: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Schema,
    Table,
    Index,
    View,
    Sequence,
}

#[derive(Debug)]
pub struct CreateTable {
    pub name: QualifiedName,
    pub if_not_exists: bool,
    pub contents: TableContents,
    pub options: Vec<Setting>,
}

#[derive(Debug)]
pub enum TableContents {
    /// A column's checks and keys are among the constraints, in the order in which they were written.
    Defined {
        columns: Vec<Column>,
        constraints: Vec<Constraint>,
    },
    Query {
        names: Vec<Name>,
        query: Box<Query>,
        with_data: bool,
    },
}

#[derive(Debug)]
pub struct Column {
    pub name: Name,
    pub ty: TypeName,
    pub properties: Vec<(ColumnProperty, Position)>,
}

#[derive(Debug)]
pub enum ColumnProperty {
    NotNull(bool),
    Default(Stored<Expr>),
    Identity { always: bool, options: Vec<Setting> },
    Collate(QualifiedName),
}

#[derive(Debug)]
pub struct Constraint {
    pub name: Option<String>,
    pub kind: ConstraintKind,
    pub at: Position,
}

#[derive(Debug)]
pub enum ConstraintKind {
    Check(Stored<Expr>),
    Key {
        primary: bool,
        columns: Vec<Name>,
        nulls_distinct: bool,
        options: Vec<Setting>,
    },
}

#[derive(Debug)]
pub struct CreateIndex {
    pub name: Option<Name>,
    pub if_not_exists: bool,
    pub table: QualifiedName,
    pub method: Option<Name>,
    pub keys: Vec<SortItem>,
    pub unique: bool,
    pub nulls_distinct: bool,
    pub options: Vec<Setting>,
}

#[derive(Debug)]
pub enum AlterAction {
    AddColumn {
        column: Column,
        constraints: Vec<Constraint>,
        if_not_exists: bool,
    },
    AddConstraint(Constraint),
    DropConstraint {
        name: Name,
        if_exists: bool,
    },
    SetNotNull(Name, bool),
    SetDefault(Name, Option<Stored<Expr>>),
    Options {
        set: Vec<Setting>,
        reset: Vec<Name>,
    },
}

impl Setting {
    /// A name alone means true.
    pub fn boolean(&self) -> Result<bool> {
        let value = match &self.value {
            SettingValue::Absent => Some(true),
            SettingValue::Text(text) => text::parse_bool(text),
            _ => None,
        };
        let name = &self.name.text;
        value.ok_or_else(|| error!(SYNTAX_ERROR, "{name} requires a Boolean value"))
    }

    pub fn text(&self) -> Result<&str> {
        match &self.value {
            SettingValue::Text(text) => Ok(text),
            _ => bail!(SYNTAX_ERROR, "{} requires a parameter", self.name.text),
        }
    }
}
