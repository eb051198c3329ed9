//! What column names mean.
//!
//! Each query has a level that lists its `FROM` items. A subquery in an expression reads nothing from
//! outside but its inputs, so it starts with a boundary level, and a name that is found beyond a boundary
//! becomes an input of each subquery on the way back.

use std::sync::Arc;

use albireo_expr::{AggregateCall, Expr, VarId};
use albireo_schema::Table;
use albireo_types::{Error, Oid, Result, SqlState, Type};
use hashbrown::HashMap;

use super::cte::Cte;
use super::window::{WindowDefinition, WindowGroup};
use super::{Binder, Column};
use crate::parser::syntax::{Locking, QualifiedName};
use crate::plan::{LockTarget, SetCall};
use crate::position::{Locate, Position, bail, error};

/// The part of a statement that is being bound, which decides what may stand in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Clause {
    #[default]
    From,
    FromFunction,
    JoinCondition,
    Where,
    GroupBy,
    Having,
    SelectList,
    OrderBy,
    DistinctOn,
    WindowDefinition,
    FrameOffset,
    Filter,
    Limit,
    Offset,
    Values,
    /// The only row of an `INSERT`, which may call set-returning functions.
    InsertRow,
    Update,
    Returning,
    Check,
    Default,
}

/// A call whose value an operator of the query computes, and whose place a variable has taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Computed {
    Aggregate,
    Window,
    Set,
}

/// Something in `FROM` that has columns.
pub(super) struct Item {
    /// The qualifier of its columns. An alias of a join takes it away from the items in the join.
    pub name: Option<String>,
    /// A relation's schema and own name.
    pub relation: Option<(Oid, String)>,
    pub aliased: bool,
    pub is_join: bool,
    pub table: Option<Arc<Table>>,
    pub columns: Vec<Column>,
    /// False in a join, which offers these columns as its own.
    pub offers_columns: bool,
    /// An outer join may give it a row of nulls.
    pub nullable: bool,
    /// The table that is being changed, which `FROM` cannot read laterally.
    pub is_target: bool,
    pub last_read: usize,
}

pub(super) struct Capture {
    pub outer: VarId,
    pub inner: VarId,
    pub since: usize,
}

#[derive(Default)]
pub(super) struct Level {
    pub items: Vec<Item>,
    /// Earlier items are out of sight: from an `ON`, or all of them from a subquery without `LATERAL`.
    pub first_visible: usize,
    pub clause: Clause,
    /// `Some` on a boundary.
    pub captures: Option<Vec<Capture>>,
    pub ctes: Vec<Cte>,
    /// A reading of `Binder::work`, like the other times here.
    pub last_read: usize,
    /// Where columns were read outside aggregates, to point at one that is not grouped.
    pub reads: Vec<(VarId, Position)>,
    pub computed: HashMap<VarId, (Computed, Position)>,
    /// The set-returning calls whose arguments have an aggregate or a window call.
    pub over_computed: HashMap<VarId, (Computed, Position)>,
    pub aggregates: Vec<(VarId, AggregateCall)>,
    /// The arguments of each `GROUPING()`.
    pub groupings: Vec<(VarId, Vec<Expr>)>,
    pub named_windows: Vec<(String, WindowDefinition)>,
    pub windows: Vec<WindowGroup>,
    pub set_calls: Vec<SetCall>,
    pub locks: Vec<Locking>,
    pub lock_targets: Vec<LockTarget>,
    /// Tables and subqueries in `FROM` that a locking clause covers.
    pub locked_items: usize,
    /// Its `FROM` has the recursive reference of a `WITH RECURSIVE`.
    pub recurses: bool,
}

impl Clause {
    pub fn name(self) -> &'static str {
        match self {
            Self::From => "FROM clause of their own query level",
            Self::FromFunction => "functions in FROM",
            Self::JoinCondition => "JOIN conditions",
            Self::Where => "WHERE",
            Self::GroupBy => "GROUP BY",
            Self::Having => "HAVING",
            Self::SelectList => "SELECT",
            Self::OrderBy => "ORDER BY",
            Self::DistinctOn => "DISTINCT ON",
            Self::WindowDefinition => "window definitions",
            Self::FrameOffset => "window frames",
            Self::Filter => "FILTER",
            Self::Limit => "LIMIT",
            Self::Offset => "OFFSET",
            Self::Values | Self::InsertRow => "VALUES",
            Self::Update => "UPDATE",
            Self::Returning => "RETURNING",
            Self::Check => "check constraints",
            Self::Default => "DEFAULT expressions",
        }
    }

    pub fn allows(self, computed: Computed) -> bool {
        match self {
            Self::SelectList | Self::OrderBy | Self::DistinctOn => true,
            Self::Having | Self::WindowDefinition => computed == Computed::Aggregate,
            Self::GroupBy | Self::InsertRow => computed == Computed::Set,
            _ => false,
        }
    }
}

impl Computed {
    pub fn misplaced(self, clause: Clause) -> Error {
        let clause = clause.name();
        match self {
            Self::Aggregate => error!(
                GROUPING_ERROR,
                "aggregate functions are not allowed in {clause}"
            ),
            Self::Window => error!(
                WINDOWING_ERROR,
                "window functions are not allowed in {clause}"
            ),
            Self::Set => error!(
                FEATURE_NOT_SUPPORTED,
                "set-returning functions are not allowed in {clause}"
            ),
        }
    }
}

impl Item {
    pub fn new(name: Option<String>, columns: Vec<Column>) -> Self {
        Self {
            name,
            relation: None,
            aliased: false,
            is_join: false,
            table: None,
            columns,
            offers_columns: true,
            nullable: false,
            is_target: false,
            last_read: 0,
        }
    }

    /// Gives its columns only to names that it qualifies.
    pub fn qualified_only(name: &str, columns: Vec<Column>) -> Self {
        Self {
            offers_columns: false,
            ..Self::new(Some(name.to_owned()), columns)
        }
    }

    pub fn positions<'a>(&'a self, name: &'a str) -> impl Iterator<Item = usize> + 'a {
        let columns = self.columns.iter().enumerate();
        columns
            .filter(move |(_, column)| column.name == name)
            .map(|(position, _)| position)
    }
}

impl Level {
    pub fn new(items: Vec<Item>, clause: Clause) -> Self {
        Self {
            items,
            clause,
            ..Self::default()
        }
    }

    fn visible(&self) -> impl Iterator<Item = (usize, &Item)> {
        self.items.iter().enumerate().skip(self.first_visible)
    }

    /// The item and position of each column that has this name.
    pub fn columns_named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (usize, usize)> + 'a {
        let items = self.visible().filter(|(_, item)| item.offers_columns);
        items.flat_map(move |(index, item)| {
            item.positions(name).map(move |position| (index, position))
        })
    }

    /// Where the first call of this kind in `expr` was written.
    pub fn find_computed(&self, expr: &Expr, kind: Computed) -> Option<Position> {
        let mut found = None;
        if !self.computed.is_empty() {
            expr.for_each_var(&mut |var| {
                let computed = [&self.computed, &self.over_computed].map(|calls| calls.get(&var));
                let computed = computed
                    .into_iter()
                    .flatten()
                    .find(|(computed, _)| *computed == kind);
                found = found.or(computed.map(|(_, at)| *at));
            });
        }
        found
    }
}

/// An item's level and its place there.
type ItemId = (usize, usize);

impl Binder<'_> {
    pub(super) fn level(&mut self) -> &mut Level {
        self.levels
            .last_mut()
            .expect("expressions are bound inside a level")
    }

    pub(super) fn scoped<T>(
        &mut self,
        level: Level,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.levels.push(level);
        let result = bind(self);
        self.levels.pop();
        result
    }

    pub(super) fn in_clause<T>(
        &mut self,
        clause: Clause,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let enclosing = std::mem::replace(&mut self.level().clause, clause);
        let result = bind(self);
        self.level().clause = enclosing;
        result
    }

    pub(super) fn seeing_from<T>(
        &mut self,
        first: usize,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let enclosing = std::mem::replace(&mut self.level().first_visible, first);
        let result = bind(self);
        self.level().first_visible = enclosing;
        result
    }

    /// Brings an expression over the variables of `level` to the innermost level.
    pub(super) fn reach(&mut self, level: usize, mut expr: Expr) -> Expr {
        for inner in level + 1..self.levels.len() {
            let Some(mut captures) = self.levels[inner].captures.take() else {
                continue;
            };
            expr.substitute(&mut |outer| {
                let known = captures.iter().find(|capture| capture.outer == outer);
                let inner = known.map(|capture| capture.inner).unwrap_or_else(|| {
                    let info = self.vars[outer.0 as usize].clone();
                    let inner = self.new_var(info.name, info.ty);
                    captures.push(Capture {
                        outer,
                        inner,
                        since: self.work,
                    });
                    inner
                });
                Some(self.read(inner))
            });
            self.levels[inner].captures = Some(captures);
        }
        expr
    }

    pub(super) fn column(&mut self, name: &QualifiedName) -> Result<Column> {
        let at = name.at;
        if self.level().clause == Clause::Default {
            bail!(
                FEATURE_NOT_SUPPORTED,
                at,
                "cannot use column reference in DEFAULT expression"
            );
        }
        let table = QualifiedName::from_parts(name.qualifiers.clone(), at);
        let found = match &table {
            Some(table) => {
                let (level, index) = self.item(table)?;
                let positions = self.levels[level].items[index].positions(&name.name);
                only(positions, name)?.map(|position| ((level, index), position))
            }
            None => self.unqualified_column(name)?,
        };
        match (found, table) {
            (Some((item, position)), _) => self.read_column(item, position, at),
            (None, None) if self.item(name).is_ok() => self.whole_row(self.item(name)?, name),
            (None, _) if is_system_column(&name.name) => {
                Err(Error::unsupported(format!("the system column \"{}\"", name.name)).at(at))
            }
            (None, Some(table)) => {
                bail!(
                    UNDEFINED_COLUMN,
                    at,
                    "column {}.{} does not exist",
                    table.name,
                    name.name
                )
            }
            (None, None) => bail!(UNDEFINED_COLUMN, at, "column \"{name}\" does not exist"),
        }
    }

    fn unqualified_column(&self, name: &QualifiedName) -> Result<Option<(ItemId, usize)>> {
        for (depth, level) in self.levels.iter().enumerate().rev() {
            if let Some((index, position)) = only(level.columns_named(&name.name), name)? {
                return Ok(Some(((depth, index), position)));
            }
        }
        Ok(None)
    }

    fn item(&self, name: &QualifiedName) -> Result<ItemId> {
        let schema = self.schema_of(name)?;
        let in_schema = |item: &Item| {
            let namespace = item.relation.as_ref().filter(|_| !item.aliased);
            schema.is_none()
                || namespace.map(|(oid, _)| self.catalog.namespace_name(*oid)) == schema
        };
        for (depth, level) in self.levels.iter().enumerate().rev() {
            let mut found = level
                .visible()
                .filter(|(_, item)| item.name.as_ref() == Some(&name.name) && in_schema(item));
            match (found.next(), found.next()) {
                (Some((index, _)), None) => return Ok((depth, index)),
                (Some(_), Some(_)) => bail!(
                    AMBIGUOUS_ALIAS,
                    name.at,
                    "table reference \"{}\" is ambiguous",
                    name.name
                ),
                (None, _) => {}
            }
        }
        Err(self.missing_item(&name.name).at(name.at))
    }

    fn missing_item(&self, name: &str) -> Error {
        for item in self.levels.iter().rev().flat_map(|level| &level.items) {
            let hides_name = item.relation.as_ref().is_some_and(|(_, own)| own == name);
            match &item.name {
                Some(alias) if hides_name && alias != name => {
                    let hint =
                        format!("Perhaps you meant to reference the table alias \"{alias}\".");
                    return out_of_reach(name).with_hint(hint);
                }
                alias if hides_name || alias.as_deref() == Some(name) => return out_of_reach(name),
                _ => {}
            }
        }
        if name == "old"
            && self
                .levels
                .iter()
                .any(|level| level.clause == Clause::Returning)
        {
            return Error::unsupported("RETURNING old with ON CONFLICT DO UPDATE");
        }
        error!(
            UNDEFINED_TABLE,
            "missing FROM-clause entry for table \"{name}\""
        )
    }

    pub(super) fn read_column(
        &mut self,
        (depth, index): ItemId,
        position: usize,
        at: Position,
    ) -> Result<Column> {
        self.spend(1)?;
        let level = &mut self.levels[depth];
        let item = &mut level.items[index];
        if item.is_target
            && matches!(
                level.clause,
                Clause::From | Clause::FromFunction | Clause::JoinCondition
            )
        {
            let mut error = out_of_reach(item.name.as_deref().unwrap_or_default());
            error.state = SqlState::INVALID_COLUMN_REFERENCE;
            return Err(error.at(at));
        }
        (level.last_read, item.last_read) = (self.work, self.work);
        let column = Column {
            at,
            ..item.columns[position].clone()
        };
        column
            .expr
            .for_each_var(&mut |var| level.reads.push((var, at)));
        if let Some((relation, id)) = column.origin {
            self.uses.entry(relation).or_default().insert(id);
        }
        Ok(Column {
            expr: self.reach(depth, column.expr),
            ..column
        })
    }

    fn read_item(&mut self, item: ItemId, at: Position) -> Result<Vec<Column>> {
        let width = self.levels[item.0].items[item.1].columns.len();
        self.each(0..width, |binder, position| {
            binder.read_column(item, position, at)
        })
    }

    /// `*` or `table.*`.
    pub(super) fn star(
        &mut self,
        table: Option<&QualifiedName>,
        at: Position,
    ) -> Result<Vec<Column>> {
        if let Some(table) = table {
            return self.read_item(self.item(table)?, at);
        }
        let depth = self.levels.len() - 1;
        let items = self
            .level()
            .visible()
            .filter(|(_, item)| item.offers_columns);
        let items: Vec<_> = items.map(|(index, _)| (depth, index)).collect();
        if items.is_empty() {
            bail!(
                SYNTAX_ERROR,
                at,
                "SELECT * with no tables specified is not valid"
            );
        }
        Ok(self
            .each(items, |binder, item| binder.read_item(item, at))?
            .concat())
    }

    pub(super) fn row_of(&mut self, table: &QualifiedName) -> Result<Expr> {
        Ok(self.whole_row(self.item(table)?, table)?.expr)
    }

    /// A table's name as a value. Where an outer join found no row it is null, and not a row of nulls.
    fn whole_row(&mut self, id: ItemId, name: &QualifiedName) -> Result<Column> {
        let fields: Vec<_> = self
            .read_item(id, name.at)?
            .into_iter()
            .map(|column| column.expr)
            .collect();
        let item = &self.levels[id.0].items[id.1];
        if !item.nullable {
            return Ok(Column::new(&name.name, Expr::Row(fields), name.at));
        }
        let table = item.table.as_ref();
        let witness = item.columns.iter().position(|column| {
            let stored = column.origin.and_then(|(_, id)| table?.column(id));
            stored.is_some_and(|stored| stored.not_null)
        });
        let Some(witness) = witness else {
            let what = "the whole row of an outer-joined relation without a NOT NULL column";
            return Err(Error::unsupported(what).at(name.at));
        };
        let absent = Expr::IsNull(Box::new(fields[witness].clone()));
        let row = Expr::Case {
            operand: None,
            branches: vec![(absent, Expr::null(Type::RECORD))],
            otherwise: Box::new(Expr::Row(fields)),
            ty: Type::RECORD,
        };
        Ok(Column::new(&name.name, row, name.at))
    }
}

fn only<T>(mut found: impl Iterator<Item = T>, name: &QualifiedName) -> Result<Option<T>> {
    match (found.next(), found.next()) {
        (first, None) => Ok(first),
        _ => bail!(
            AMBIGUOUS_COLUMN,
            name.at,
            "column reference \"{}\" is ambiguous",
            name.name
        ),
    }
}

fn out_of_reach(table: &str) -> Error {
    error!(UNDEFINED_TABLE, "invalid reference to FROM-clause entry for table \"{table}\"").with_detail(format!(
        "There is an entry for table \"{table}\", but it cannot be referenced from this part of the query."
    ))
}

pub(super) fn is_system_column(name: &str) -> bool {
    matches!(
        name,
        "ctid" | "xmin" | "xmax" | "cmin" | "cmax" | "tableoid"
    )
}
