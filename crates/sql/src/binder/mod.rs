//! From syntax to a typed `Statement`, by PostgreSQL's rules for names and types.
//!
//! A quoted string, a `NULL` and an undeclared parameter have the type `unknown` until their context
//! gives them one: see `coerce`. Names are looked up in a stack of levels, one for each enclosing query:
//! see `scope`.

mod call;
mod catalog;
mod coerce;
mod compare;
mod copy;
mod create_table;
mod cte;
mod ddl;
mod expr;
mod from;
mod grouping;
mod insert;
mod modify;
mod options;
mod query;
mod scope;
mod select;
mod sharding;
mod stored;
mod subquery;
mod targets;
#[cfg(test)]
mod tests;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use albireo_expr::{Expr, VarId};
use albireo_schema::{Catalog, NamedRelation, Relation, Table};
use albireo_types::{ColumnId, FormatSettings, Oid, Result, Type};
use hashbrown::HashMap;

use crate::limits::{MAX_DEPTH, too_deep};
use crate::parser::{Parsed, syntax};
use crate::plan::{Command, Op, Plan, Query, ResultColumn, Subquery, Use, VarInfo};
use crate::position::{Position, bail, in_characters};
use crate::statement::{Statement, TableRules};
use coerce::Parameter;
use scope::Level;

/// Views and operators such as `BETWEEN` repeat parts of a statement, and nesting them multiplies the
/// repeats. A statement may grow to this many nodes, and this many more for each byte of its text.
const BASE_FUEL: usize = 2_000_000;
const FUEL_PER_BYTE: usize = 8;

#[derive(Clone, Copy)]
pub struct BindContext<'a> {
    pub catalog: &'a Catalog,
    /// With `$user` already replaced.
    pub search_path: &'a [String],
    pub user: &'a str,
    pub format: &'a FormatSettings,
    /// The types that the client declared. The others are inferred.
    pub parameter_types: &'a [Option<Type>],
}

#[derive(Clone, Debug)]
pub struct Bound {
    pub statement: Statement,
    pub parameters: Vec<Type>,
}

pub fn bind(parsed: &Parsed, context: &BindContext) -> Result<Bound> {
    let mut binder = Binder::new(context, parsed.text().len());
    let bound = binder.statement(&parsed.syntax).and_then(|statement| {
        let parameters = binder.parameter_types()?;
        Ok(Bound {
            statement,
            parameters,
        })
    });
    bound.map_err(|error| in_characters(error, &parsed.source))
}

pub fn table_rules(table: &Table, context: &BindContext) -> Result<TableRules> {
    let mut binder = Binder::new(context, 0);
    let new = binder.new_row(table)?;
    let defaults = table
        .columns
        .iter()
        .map(|column| binder.default_value(column));
    Ok(TableRules {
        defaults: defaults.collect::<Result<_>>()?,
        vars: new.vars,
        checks: new.checks,
    })
}

struct Binder<'a> {
    catalog: &'a Catalog,
    search_path: &'a [String],
    format: FormatSettings,
    /// Inside stored text: what its relation names meant when it was written.
    remembered: Option<Vec<NamedRelation>>,
    /// In text that is about to be stored: the relation names so far.
    recorded: Option<Vec<NamedRelation>>,
    parameters: Vec<Parameter>,
    levels: Vec<Level>,
    vars: Vec<VarInfo>,
    subqueries: Vec<Option<Subquery>>,
    /// The name of each scalar subquery's column, by the subquery's position.
    subquery_names: HashMap<usize, String>,
    uses: BTreeMap<Oid, BTreeSet<ColumnId>>,
    locked_tables: Vec<Arc<Table>>,
    cte_count: usize,
    volatile_calls: usize,
    depth: usize,
    /// The greatest `depth` so far.
    deepest: usize,
    /// Nodes made so far. It also serves as a clock, to tell what happened since an earlier reading.
    work: usize,
    fuel: usize,
}

/// A column of a query or of a `FROM` item.
#[derive(Clone, Debug)]
struct Column {
    name: String,
    /// In `Rows`, a variable, or a literal or parameter whose type the reader of the rows will decide.
    expr: Expr,
    origin: Option<(Oid, ColumnId)>,
    at: Position,
}

struct Rows {
    plan: Plan,
    columns: Vec<Column>,
}

impl Column {
    fn new(name: impl Into<String>, expr: Expr, at: Position) -> Self {
        Self {
            name: name.into(),
            expr,
            origin: None,
            at,
        }
    }
}

impl<'a> Binder<'a> {
    fn new(context: &BindContext<'a>, text_bytes: usize) -> Self {
        Self {
            catalog: context.catalog,
            search_path: context.search_path,
            format: context.format.clone(),
            remembered: None,
            recorded: None,
            parameters: context
                .parameter_types
                .iter()
                .copied()
                .map(Parameter::declared)
                .collect(),
            levels: Vec::new(),
            vars: Vec::new(),
            subqueries: Vec::new(),
            subquery_names: HashMap::new(),
            uses: BTreeMap::new(),
            locked_tables: Vec::new(),
            cte_count: 0,
            volatile_calls: 0,
            depth: 0,
            deepest: 0,
            work: 0,
            fuel: BASE_FUEL + FUEL_PER_BYTE * text_bytes,
        }
    }

    fn statement(&mut self, statement: &syntax::Statement) -> Result<Statement> {
        Ok(match statement {
            syntax::Statement::Query(query) => Statement::Query(Box::new(self.top_query(query)?)),
            syntax::Statement::Explain(query, options) => {
                Statement::Explain(Box::new(self.top_query(query)?), *options)
            }
            syntax::Statement::Copy(copy) => Statement::Copy(Box::new(self.copy(copy)?)),
            syntax::Statement::Ddl(ddl) => Statement::Ddl(Box::new(self.ddl(ddl)?)),
            syntax::Statement::Maintain {
                tables,
                vacuum,
                analyze,
            } => Statement::Maintain {
                tables: self.each(tables, |binder, (name, columns)| {
                    binder.maintained_table(name, columns)
                })?,
                vacuum: *vacuum,
                analyze: *analyze,
            },
            syntax::Statement::Control(control) => Statement::Control(control.clone()),
        })
    }

    fn maintained_table(
        &mut self,
        name: &syntax::QualifiedName,
        columns: &[syntax::Name],
    ) -> Result<Arc<Table>> {
        let Relation::Table(table) = self.relation(name)? else {
            bail!(WRONG_OBJECT_TYPE, "\"{}\" is not a table", name.name);
        };
        // Statistics are gathered for every column, which covers those that were named.
        catalog::named_columns(table, columns)?;
        Ok(table.clone())
    }

    fn top_query(&mut self, query: &syntax::Query) -> Result<Query> {
        let rows = self.query(query)?;
        let (plan, columns) = self.materialize(rows)?;
        let command = match query.body {
            syntax::Body::Insert(_) => Command::Insert,
            syntax::Body::Update(_) => Command::Update,
            syntax::Body::Delete(_) => Command::Delete,
            _ => Command::Select,
        };
        let gives_rows = command == Command::Select || !columns.is_empty();
        let columns = columns.into_iter().map(|(var, column)| ResultColumn {
            name: column.name,
            var,
            ty: column.expr.ty(),
            origin: column.origin,
        });
        Ok(self.finish(command, plan, gives_rows.then(|| columns.collect())))
    }

    fn finish(
        &mut self,
        command: Command,
        root: Plan,
        columns: Option<Vec<ResultColumn>>,
    ) -> Query {
        let uses = std::mem::take(&mut self.uses).into_iter();
        Query {
            command,
            root,
            columns,
            vars: std::mem::take(&mut self.vars),
            subqueries: std::mem::take(&mut self.subqueries),
            uses: uses
                .map(|(relation, columns)| Use {
                    relation,
                    columns: Vec::from_iter(columns),
                })
                .collect(),
            locked_tables: std::mem::take(&mut self.locked_tables),
            node_count: 0,
        }
    }

    fn new_var(&mut self, name: impl Into<String>, ty: Type) -> VarId {
        self.work += 1;
        self.vars.push(VarInfo {
            name: name.into(),
            ty,
        });
        VarId(self.vars.len() as u32 - 1)
    }

    fn read(&self, var: VarId) -> Expr {
        Expr::Var(var, self.vars[var.0 as usize].ty)
    }

    fn spend(&mut self, nodes: usize) -> Result<()> {
        self.work += nodes;
        if self.work > self.fuel {
            bail!(
                STATEMENT_TOO_COMPLEX,
                "statement is too complex once its views and operators are expanded"
            );
        }
        Ok(())
    }

    fn nested<T>(&mut self, levels: usize, bind: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth + levels > MAX_DEPTH {
            return Err(too_deep());
        }
        self.spend(1)?;
        self.depth += levels;
        self.deepest = self.deepest.max(self.depth);
        let result = bind(self);
        self.depth -= levels;
        result
    }

    fn each<From, To>(
        &mut self,
        items: impl IntoIterator<Item = From>,
        mut bind: impl FnMut(&mut Self, From) -> Result<To>,
    ) -> Result<Vec<To>> {
        items.into_iter().map(|item| bind(self, item)).collect()
    }
}

fn project(input: Plan, exprs: Vec<(VarId, Expr)>) -> Plan {
    if exprs.is_empty() {
        return input;
    }
    Plan::new(Op::Project {
        input: Box::new(input),
        exprs,
    })
}

fn filter(input: Plan, condition: Option<Expr>) -> Plan {
    match condition {
        Some(condition) => Plan::new(Op::Filter {
            input: Box::new(input),
            conditions: condition.conjuncts(),
        }),
        None => input,
    }
}
