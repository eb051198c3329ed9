//! The `FROM` clause. Each source adds an item to the level, and a join adds one after those of its sides.

use std::ops::Range;
use std::sync::Arc;

use albireo_expr::{Expr, FunctionKind, VarId};
use albireo_schema::{Relation, SystemView, Table};
use albireo_types::{Error, Result, Type, Value};

use super::catalog::first_repeated;
use super::scope::{Clause, Item};
use super::select::lock_name;
use super::{Binder, Column, Rows, project};
use crate::limits::QUERY_DEPTH;
use crate::parser::syntax::{
    self, Alias, Call, ExprKind, FromItem, JoinCondition, Locking, Name, QualifiedName, Source,
};
use crate::plan::{
    Access, Join, JoinKind, KeyConditions, LockTarget, LockWait, Op, Plan, Scan, Target,
};
use crate::position::{Locate, Position, bail, error};

/// A bound source, and the items that it added. The last of them has its columns.
struct Side {
    plan: Plan,
    items: Range<usize>,
    locked: bool,
}

fn join(kind: JoinKind, left: Plan, right: Plan, conditions: Vec<Expr>, lateral: bool) -> Plan {
    Plan::new(Op::Join(Box::new(Join {
        kind,
        left,
        right,
        keys: Vec::new(),
        conditions,
        lateral,
    })))
}

impl Binder<'_> {
    /// Joins the sources to `first`, which is the table that an `UPDATE` or `DELETE` changes.
    pub(super) fn join_list(&mut self, first: Option<Plan>, sources: &[FromItem]) -> Result<Plan> {
        self.nested(sources.len().saturating_sub(1) * QUERY_DEPTH, |binder| {
            let mut plan = first;
            for source in sources {
                let start = binder.work;
                let right = binder.source(source)?;
                let before = 0..right.items.start;
                binder.check_names(before.clone(), right.items)?;
                plan = Some(match plan {
                    Some(left) => {
                        let lateral = binder.read_since(before, start).is_some();
                        join(JoinKind::Inner, left, right.plan, Vec::new(), lateral)
                    }
                    None => right.plan,
                });
            }
            Ok(plan.unwrap_or_default())
        })
    }

    fn read_since(&mut self, items: Range<usize>, start: usize) -> Option<&Item> {
        self.level().items[items]
            .iter()
            .find(|item| item.last_read > start)
    }

    /// Only two tables of different schemas may go by one name.
    fn check_names(&mut self, left: Range<usize>, right: Range<usize>) -> Result<()> {
        let items = &self.level().items;
        for new in &items[right] {
            let clashes = |old: &Item| {
                let tables =
                    [old, new].map(|item| item.relation.as_ref().filter(|_| !item.aliased));
                old.name == new.name && !matches!(tables, [Some(old), Some(new)] if old != new)
            };
            if let Some(name) = &new.name
                && items[left.clone()].iter().any(clashes)
            {
                bail!(
                    DUPLICATE_ALIAS,
                    "table name \"{name}\" specified more than once"
                );
            }
        }
        Ok(())
    }

    fn source(&mut self, from: &FromItem) -> Result<Side> {
        let (first, locked) = (self.level().items.len(), self.level().locked_items);
        let alias = from.alias.as_ref();
        let (plan, mut item) = match &from.source {
            Source::Relation(name) => self.named_source(name, alias)?,
            Source::Subquery { query, lateral } => {
                let lock = self.take_lock(alias.map(|alias| alias.name.text.as_str()));
                let visible = if *lateral {
                    self.level().first_visible
                } else {
                    usize::MAX
                };
                let rows = self.seeing_from(visible, |binder| binder.locked_query(query, lock))?;
                let Rows { plan, columns } = self.settle_rows(rows)?;
                (plan, Item::new(None, columns))
            }
            Source::Function { call, ordinality } => {
                self.function_source(call, *ordinality, alias)?
            }
            Source::Join(join) => self.nested(QUERY_DEPTH, |binder| binder.join(join))?,
        };
        if let Some(alias) = alias {
            rename(&mut item, alias)?;
            self.level().items[first..]
                .iter_mut()
                .for_each(|inner| inner.name = None);
        }
        self.spend(item.columns.len() / 8)?;
        let level = self.level();
        level.items.push(item);
        Ok(Side {
            plan,
            items: first..level.items.len(),
            locked: level.locked_items > locked,
        })
    }

    /// The strongest of the locking clauses that cover an item.
    fn take_lock(&mut self, name: Option<&str>) -> Option<Locking> {
        let level = self.level();
        let covers = |lock: &&Locking| {
            lock.tables.is_empty()
                || lock
                    .tables
                    .iter()
                    .any(|table| Some(table.text.as_str()) == name)
        };
        let strength = level
            .locks
            .iter()
            .filter(covers)
            .map(|lock| lock.strength)
            .max()?;
        let waits = |wait: &LockWait| {
            level
                .locks
                .iter()
                .filter(covers)
                .any(|lock| lock.wait == *wait)
        };
        let wait = [LockWait::NoWait, LockWait::SkipLocked]
            .into_iter()
            .find(waits)
            .unwrap_or(LockWait::Block);
        level.locked_items += 1;
        Some(Locking {
            strength,
            wait,
            tables: Vec::new(),
        })
    }

    /// Rows that are stored nowhere cannot be locked, but only naming them in `OF` is an error.
    fn refuse_lock(&mut self, name: &str, what: &str) -> Result<()> {
        for lock in &self.level().locks {
            if let Some(table) = lock.tables.iter().find(|table| table.text == name) {
                bail!(
                    FEATURE_NOT_SUPPORTED,
                    table.at,
                    "{} cannot be applied to {what}",
                    lock_name(lock)
                );
            }
        }
        Ok(())
    }

    fn named_source(
        &mut self,
        name: &QualifiedName,
        alias: Option<&Alias>,
    ) -> Result<(Plan, Item)> {
        let label = alias.map_or(&name.name, |alias| &alias.name.text);
        if let Some(bare) = name.unqualified()
            && let Some(Rows { plan, columns }) = self.cte_scan(bare, name.at)?
        {
            self.refuse_lock(label, "a WITH query")?;
            return Ok((plan, Item::new(Some(name.name.clone()), columns)));
        }
        let relation = self.relation(name)?;
        let remembered = self
            .remembered_relation(name)
            .map(|named| named.columns.clone());
        let lock = self.take_lock(Some(label));
        let (plan, mut item) = match (relation, lock) {
            (Relation::Table(table), lock) => {
                let (plan, vars, key) = self.scan(table, label, lock.is_some());
                let mut item = self.table_item(table, &name.name, &vars);
                if let Some(names) = remembered {
                    item.columns = self.recalled_columns(table, &vars, &names);
                }
                if let (Some(Locking { strength, wait, .. }), Some(key)) = (lock, key) {
                    self.lock_table(table);
                    let target = Target {
                        table: table.clone(),
                        key,
                        columns: vars,
                    };
                    self.level().lock_targets.push(LockTarget {
                        target,
                        strength,
                        wait,
                    });
                }
                (plan, item)
            }
            (Relation::View(view), lock) => {
                let Rows { plan, mut columns } = self
                    .view(view, lock)
                    .and_then(|rows| self.settle_rows(rows))?;
                columns.truncate(remembered.map_or(usize::MAX, |names| names.len()));
                (plan, Item::new(Some(name.name.clone()), columns))
            }
            (Relation::System(view), None) => self.system_scan(view, label),
            (Relation::System(_), Some(_)) => {
                return Err(Error::unsupported("locking rows of a system catalog").at(name.at));
            }
            (Relation::Sequence(_), _) => {
                return Err(Error::unsupported("reading a sequence as a table").at(name.at));
            }
            (Relation::Index(..), _) => bail!(
                WRONG_OBJECT_TYPE,
                name.at,
                "cannot open relation \"{}\"",
                name.name
            ),
        };
        item.relation = Some((relation.namespace(), name.name.clone()));
        Ok((plan, item))
    }

    /// With a variable for each column, and if `keyed` one for the row's key.
    pub(super) fn scan(
        &mut self,
        table: &Arc<Table>,
        alias: &str,
        keyed: bool,
    ) -> (Plan, Vec<VarId>, Option<VarId>) {
        let vars = self.row_vars(table, alias);
        let key = keyed.then(|| self.new_var(format!("{alias}.key"), Type::BYTEA));
        let scan = Scan {
            table: table.clone(),
            alias: alias.to_owned(),
            columns: table
                .columns
                .iter()
                .map(|column| column.id)
                .zip(vars.iter().copied())
                .collect(),
            key,
            filter: Vec::new(),
            access: Access::Rows,
            routing: KeyConditions::default(),
        };
        (Plan::new(Op::Scan(Box::new(scan))), vars, key)
    }

    pub(super) fn table_item(&self, table: &Arc<Table>, name: &str, vars: &[VarId]) -> Item {
        let columns = table.columns.iter().zip(vars).map(|(column, var)| Column {
            origin: Some((table.oid, column.id)),
            ..Column::new(&column.name, self.read(*var), Position::default())
        });
        Item {
            relation: Some((table.namespace, table.name.clone())),
            aliased: name != table.name,
            table: Some(table.clone()),
            ..Item::new(Some(name.to_owned()), columns.collect())
        }
    }

    fn system_scan(&mut self, view: &Arc<SystemView>, alias: &str) -> (Plan, Item) {
        let headers = view
            .columns
            .iter()
            .map(|column| (column.name.clone(), column.ty, Position::default()));
        let (vars, columns) = self.fresh_columns(headers);
        for var in &vars {
            self.vars[var.0 as usize]
                .name
                .insert_str(0, &format!("{alias}."));
        }
        let scan = Op::SystemScan {
            view: view.clone(),
            columns: vars.into_iter().enumerate().collect(),
        };
        (
            Plan::new(scan),
            Item::new(Some(view.name.to_owned()), columns),
        )
    }

    fn function_source(
        &mut self,
        expr: &syntax::Expr,
        ordinality: bool,
        alias: Option<&Alias>,
    ) -> Result<(Plan, Item)> {
        let ExprKind::Call(call) = &expr.kind else {
            return Err(Error::internal("a function in FROM is not a call"));
        };
        let label = alias.map_or(&call.name.name, |alias| &alias.name.text);
        self.refuse_lock(label, "a function")?;
        let ordinality = ordinality.then(|| self.new_var("ordinality", Type::INT8));
        let (plan, mut columns) = self.in_clause(Clause::FromFunction, |binder| {
            if let (schema, Some(FunctionKind::Set)) = binder.look_up(call)? {
                return binder
                    .set_source(call, schema, ordinality, label)
                    .at(expr.at);
            }
            let mut column = Column::new(label, binder.settled(expr)?, expr.at);
            let mut exprs = vec![binder.define_column(&mut column)];
            exprs.extend(ordinality.map(|var| (var, Expr::constant(Value::Int(1), Type::INT8))));
            Ok((project(Plan::default(), exprs), vec![column]))
        })?;
        columns.extend(ordinality.map(|var| Column::new("ordinality", self.read(var), expr.at)));
        Ok((plan, Item::new(Some(call.name.name.clone()), columns)))
    }

    fn set_source(
        &mut self,
        call: &Call,
        schema: Option<&str>,
        ordinality: Option<VarId>,
        label: &str,
    ) -> Result<(Plan, Vec<Column>)> {
        let name = call.name.name.as_str();
        let arguments = self.arguments(call)?;
        // SQL's unnest takes several arrays side by side.
        let lists = match name {
            "unnest" if arguments.len() > 1 => {
                arguments.into_iter().map(|array| vec![array]).collect()
            }
            _ => vec![arguments],
        };
        let calls = self.each(lists, |binder, arguments| {
            binder.set_call(schema, name, arguments)
        })?;
        let unnamed = if calls.len() == 1 { label } else { name };
        let columns = calls.iter().flat_map(|set| {
            let names = set
                .function
                .columns
                .iter()
                .map(|(name, _)| *name)
                .chain([unnamed]);
            names
                .zip(&set.vars)
                .map(|(name, var)| Column::new(name, self.read(*var), call.name.at))
        });
        let columns = columns.collect();
        Ok((
            Plan::new(Op::Expand {
                input: Box::default(),
                calls,
                ordinality,
            }),
            columns,
        ))
    }

    fn join(&mut self, syntax: &syntax::Join) -> Result<(Plan, Item)> {
        let left = self.source(&syntax.left)?;
        let start = self.work;
        let right = self.source(&syntax.right)?;
        self.check_names(left.items.clone(), right.items.clone())?;
        let kind = syntax.kind;
        let lateral = self
            .read_since(left.items.clone(), start)
            .map(|item| item.name.clone().unwrap_or_default());
        if let (Some(name), JoinKind::Right | JoinKind::Full) = (&lateral, kind) {
            return Err(error!(
                INVALID_COLUMN_REFERENCE,
                "invalid reference to FROM-clause entry for table \"{name}\""
            )
            .with_detail(
                "The combining JOIN type must be INNER or LEFT for a LATERAL reference.",
            ));
        }
        let sides = [left.items.end - 1, right.items.end - 1];
        let (conditions, columns) = match &syntax.condition {
            JoinCondition::Cross => self.merge(kind, sides, &[])?,
            JoinCondition::On(condition) => {
                let condition = self.seeing_from(left.items.start, |binder| {
                    binder.in_clause(Clause::JoinCondition, |binder| {
                        binder.condition(condition, "JOIN/ON")
                    })
                })?;
                (condition.conjuncts(), self.merge(kind, sides, &[])?.1)
            }
            JoinCondition::Using {
                columns: names,
                alias,
            } => {
                let merged = self.merge(kind, sides, names)?;
                if let Some(alias) = alias {
                    let item = Item::qualified_only(&alias.text, merged.1[..names.len()].to_vec());
                    self.level().items.push(item);
                    self.check_names(
                        left.items.start..right.items.end,
                        right.items.end..right.items.end + 1,
                    )?;
                }
                merged
            }
            JoinCondition::Natural => {
                let [left, right] =
                    sides.map(|side| &self.levels[self.levels.len() - 1].items[side].columns);
                let shared = left
                    .iter()
                    .filter(|column| right.iter().any(|other| other.name == column.name));
                let names: Vec<_> = shared
                    .map(|column| Name {
                        text: column.name.clone(),
                        at: column.at,
                    })
                    .collect();
                self.merge(kind, sides, &names)?
            }
        };
        let level = self.level();
        for (side, keeping_other) in [(&left, JoinKind::Right), (&right, JoinKind::Left)] {
            let nullable = kind == keeping_other || kind == JoinKind::Full;
            if let Some(lock) = level.locks.first().filter(|_| nullable && side.locked) {
                bail!(
                    FEATURE_NOT_SUPPORTED,
                    "{} cannot be applied to the nullable side of an outer join",
                    lock_name(lock)
                );
            }
            for item in &mut level.items[side.items.clone()] {
                item.offers_columns = false;
                item.nullable |= nullable;
            }
        }
        // A join without a name can be reached no more, and a long chain would keep each one's columns.
        for side in sides {
            if level.items[side].is_join && level.items[side].name.is_none() {
                level.items[side].columns = Vec::new();
            }
        }
        let item = Item {
            is_join: true,
            ..Item::new(None, columns)
        };
        Ok((
            join(kind, left.plan, right.plan, conditions, lateral.is_some()),
            item,
        ))
    }

    /// The conditions of `USING`, and the join's columns: the shared ones, then the rest of each side.
    fn merge(
        &mut self,
        kind: JoinKind,
        sides: [usize; 2],
        names: &[Name],
    ) -> Result<(Vec<Expr>, Vec<Column>)> {
        let (mut conditions, mut columns) = (Vec::new(), Vec::new());
        let depth = self.levels.len() - 1;
        for name in names {
            let mut find = |side: usize, which| {
                let position = shared_column(&self.levels[depth].items[side], &name.text, which)?;
                self.read_column((depth, side), position, name.at)
                    .map(|column| ((column.expr, name.at), column.origin))
            };
            let ((left, left_origin), (right, right_origin)) =
                (find(sides[0], "left")?, find(sides[1], "right")?);
            let copies = vec![self.duplicate(&left)?, self.duplicate(&right)?];
            conditions.push(self.operator("=", vec![left, right], name.at)?);
            let (mut both, ty) = self.unify(copies, "JOIN/USING")?;
            let (expr, origin) = match kind {
                JoinKind::Full => (Expr::Coalesce(both, ty), None),
                JoinKind::Right => (both.remove(1), right_origin),
                JoinKind::Inner if both[0].as_var().is_none() && both[1].as_var().is_some() => {
                    (both.remove(1), right_origin)
                }
                _ => (both.remove(0), left_origin),
            };
            let origin = origin.filter(|_| expr.as_var().is_some());
            columns.push(Column {
                origin,
                ..Column::new(&name.text, expr, name.at)
            });
        }
        if let Some(name) = first_repeated(names, |name| &name.text) {
            bail!(
                DUPLICATE_COLUMN,
                "column name \"{}\" appears more than once in USING clause",
                name.text
            );
        }
        for side in sides {
            let own = self.level().items[side].columns.iter();
            columns.extend(
                own.filter(|column| names.iter().all(|name| name.text != column.name))
                    .cloned(),
            );
        }
        Ok((conditions, columns))
    }
}

fn shared_column(item: &Item, name: &str, side: &str) -> Result<usize> {
    let mut found = item.positions(name);
    match (found.next(), found.next()) {
        (Some(position), None) => Ok(position),
        (Some(_), Some(_)) => bail!(
            AMBIGUOUS_COLUMN,
            "common column name \"{name}\" appears more than once in {side} table"
        ),
        (None, _) => bail!(
            UNDEFINED_COLUMN,
            "column \"{name}\" specified in USING clause does not exist in {side} table"
        ),
    }
}

fn rename(item: &mut Item, Alias { name, columns }: &Alias) -> Result<()> {
    if columns.len() > item.columns.len() {
        let noun = if item.is_join {
            "join expression"
        } else {
            "table"
        };
        bail!(
            INVALID_COLUMN_REFERENCE,
            "{noun} \"{}\" has {} columns available but {} columns specified",
            name.text,
            item.columns.len(),
            columns.len()
        );
    }
    for (column, name) in item.columns.iter_mut().zip(columns) {
        column.name.clone_from(&name.text);
    }
    item.name = Some(name.text.clone());
    item.aliased = true;
    Ok(())
}
