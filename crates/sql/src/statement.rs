//! Bound statements: names resolved, types checked, and nothing of the parser's tree left.

use std::sync::Arc;

use albireo_expr::{Expr, VarId};
use albireo_schema::{
    Column, Definition, IndexKey, IndexRole, OutputColumn, Relation, Table, TableOptions,
};
use albireo_types::{ColumnId, Oid, Type};

use crate::plan::Query;

#[derive(Clone, Debug)]
pub enum Statement {
    Query(Box<Query>),
    Explain(Box<Query>, ExplainOptions),
    Copy(Box<Copy>),
    Ddl(Box<Ddl>),
    /// VACUUM and ANALYZE. No tables means all.
    Maintain {
        tables: Vec<Arc<Table>>,
        vacuum: bool,
        analyze: bool,
    },
    Control(Control),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ExplainOptions {
    pub analyze: bool,
    pub verbose: bool,
    pub costs: bool,
    pub timing: bool,
    pub summary: bool,
}

/// Statements that need no catalog and take no snapshot. `Parsed::control` gives them without binding.
#[derive(Clone, Debug)]
pub enum Control {
    Begin {
        modes: TransactionModes,
        /// Spelled START TRANSACTION, which is also its tag.
        start: bool,
    },
    Commit {
        chain: bool,
    },
    Rollback {
        chain: bool,
    },
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    SetTransaction(TransactionModes),
    SetSessionCharacteristics(TransactionModes),
    /// The name is in lower case. No values means DEFAULT.
    Set {
        name: String,
        values: Vec<String>,
        local: bool,
    },
    /// `None` is ALL, here and below.
    Reset(Option<String>),
    Show(Option<String>),
    Deallocate(Option<String>),
    DiscardAll,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TransactionModes {
    pub isolation: Option<IsolationLevel>,
    pub read_only: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IsolationLevel {
    ReadUncommitted,
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

#[derive(Clone, Debug)]
pub struct Copy {
    pub direction: CopyDirection,
    pub format: CopyFormat,
}

#[derive(Clone, Debug)]
pub enum CopyDirection {
    /// From the client. The query is an `Insert`, not yet optimized, over an empty `Values` whose `vars`
    /// take the fields of each line: one for each of `columns`, with that column's type.
    In {
        query: Query,
        columns: Vec<ColumnId>,
    },
    /// To the client.
    Out { query: Query },
}

/// Validated, and with the format's defaults filled in.
#[derive(Clone, Debug)]
pub struct CopyFormat {
    pub delimiter: u8,
    pub null: String,
    pub header: CopyHeader,
    pub csv: Option<CsvFormat>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyHeader {
    Absent,
    Present,
    Match,
}

/// Each list has one flag for each copied column.
#[derive(Clone, Debug)]
pub struct CsvFormat {
    pub quote: u8,
    pub escape: u8,
    pub force_quote: Vec<bool>,
    pub force_not_null: Vec<bool>,
    pub force_null: Vec<bool>,
}

/// The engine gives out OIDs and default names, and checks that a new name is free.
#[derive(Clone, Debug)]
pub enum Ddl {
    CreateSchema {
        name: String,
        if_not_exists: bool,
    },
    CreateTable(Box<CreateTable>),
    CreateIndex {
        table: Arc<Table>,
        index: NewIndex,
        if_not_exists: bool,
    },
    CreateView {
        name: NewName,
        columns: Vec<OutputColumn>,
        query: Definition,
        or_replace: bool,
    },
    CreateSequence {
        name: NewName,
        options: SequenceOptions,
        if_not_exists: bool,
    },
    AlterTable {
        table: Arc<Table>,
        actions: Vec<AlterAction>,
    },
    /// The relations are of the kind that `tag` names.
    DropRelations {
        tag: &'static str,
        relations: Vec<Relation>,
        cascade: bool,
        /// A notice for each name that IF EXISTS let pass.
        skipped: Vec<String>,
    },
    DropSchemas {
        namespaces: Vec<Oid>,
        cascade: bool,
        skipped: Vec<String>,
    },
    Truncate {
        tables: Vec<Arc<Table>>,
        restart_identity: bool,
    },
    /// What `IF EXISTS` or `IF NOT EXISTS` leaves of a statement about one table.
    Skip {
        tag: &'static str,
        notice: String,
    },
}

#[derive(Clone, Debug)]
pub struct NewName {
    pub namespace: Oid,
    pub name: String,
}

#[derive(Clone, Debug)]
pub struct CreateTable {
    pub name: NewName,
    pub if_not_exists: bool,
    pub columns: Vec<NewColumn>,
    /// The primary key and unique constraints.
    pub indexes: Vec<NewIndex>,
    pub checks: Vec<NewCheck>,
    pub options: TableOptions,
    /// CREATE TABLE AS, unless WITH NO DATA. Its result columns are the table's.
    pub query: Option<Query>,
    /// CREATE TABLE AS ... WITH NO DATA, which has a tag of its own.
    pub with_no_data: bool,
}

#[derive(Clone, Debug)]
pub struct NewColumn {
    /// With its id. `missing` is null, and so is `default` if a sequence is to be made.
    pub column: Column,
    pub sequence: Option<ColumnSequence>,
}

#[derive(Clone, Debug)]
pub struct ColumnSequence {
    /// `None` for a serial column; otherwise whether it is GENERATED ALWAYS.
    pub identity_always: Option<bool>,
    pub options: SequenceOptions,
}

/// Validated, and with defaults filled in.
#[derive(Clone, Copy, Debug)]
pub struct SequenceOptions {
    pub ty: Type,
    pub start: i64,
    pub increment: i64,
    pub min: i64,
    pub max: i64,
    pub cycle: bool,
}

#[derive(Clone, Debug)]
pub struct NewIndex {
    pub name: Option<String>,
    pub keys: Vec<IndexKey>,
    pub role: IndexRole,
    pub nulls_distinct: bool,
    pub global: bool,
}

#[derive(Clone, Debug)]
pub struct NewCheck {
    pub name: Option<String>,
    pub condition: Definition,
}

/// Constraints written on a new column follow it as actions of their own.
#[derive(Clone, Debug)]
pub enum AlterAction {
    AddColumn(NewColumn),
    AddIndex(NewIndex),
    AddCheck(NewCheck),
    DropConstraint {
        name: String,
        if_exists: bool,
    },
    SetNotNull(ColumnId, bool),
    SetDefault(ColumnId, Option<Definition>),
    /// All the options that the table is to have.
    SetOptions(TableOptions),
    /// `ADD COLUMN IF NOT EXISTS` of a column that does, with the notice.
    Skip(String),
}

/// A table's defaults and checks, bound for the engine to fill or validate stored rows. Column number
/// `n` of the table is `VarId(n)`.
#[derive(Clone, Debug)]
pub struct TableRules {
    pub vars: Vec<VarId>,
    /// One for each column, with its type; a null constant where it has no default.
    pub defaults: Vec<Expr>,
    pub checks: Vec<(String, Expr)>,
}
