//! `GROUP BY`, and the rewriting of everything above it to read groups in place of rows.

use albireo_expr::{Expr, VarId};
use albireo_types::{Error, Result, Type, Value};
use hashbrown::{HashMap, HashSet};
use itertools::Itertools;

use super::Binder;
use super::scope::{Clause, Computed, Level};
use super::targets::Targets;
use crate::limits::MAX_GROUPING_SETS;
use crate::parser::syntax::{self, Grouping, Select};
use crate::plan::{Aggregation, GroupingSets, Op, Plan};
use crate::position::{Locate, bail, error};

const MAX_CUBE_ELEMENTS: usize = 12;

/// Sorted positions in `Groups::keys`.
type Set = Vec<usize>;

#[derive(Default)]
pub(super) struct Groups {
    pub keys: Vec<Expr>,
    /// A plain `GROUP BY` has one.
    sets: Vec<Set>,
}

struct Rewriter<'b, 'a> {
    binder: &'b mut Binder<'a>,
    level: &'b Level,
    groups: Vec<(VarId, Expr)>,
    sets: Vec<Set>,
    /// The item and position of each input column.
    inputs: HashMap<VarId, (usize, usize)>,
    /// What stands for each `GROUPING()`.
    groupings: HashMap<VarId, Expr>,
}

impl Binder<'_> {
    pub(super) fn group_by<'s>(
        &mut self,
        select: &'s Select,
        targets: &mut Targets<'s>,
    ) -> Result<Groups> {
        let mut groups = Groups {
            keys: Vec::new(),
            sets: vec![Set::new()],
        };
        for item in &select.group_by {
            let sets = self.grouping_sets(item, targets, &mut groups.keys)?;
            check_set_count(groups.sets.len() * sets.len())?;
            self.spend(groups.sets.len() * sets.len() * groups.keys.len() / 16)?;
            groups.sets = groups
                .sets
                .iter()
                .cartesian_product(&sets)
                .map(|(left, right)| union([left, right]))
                .collect();
        }
        if select.distinct_sets {
            groups.sets = groups.sets.into_iter().unique().collect();
        }
        Ok(groups)
    }

    fn grouping_sets<'s>(
        &mut self,
        item: &'s Grouping,
        targets: &mut Targets<'s>,
        keys: &mut Vec<Expr>,
    ) -> Result<Vec<Set>> {
        let mut units = |binder: &mut Self, units: &'s [Vec<syntax::Expr>]| {
            binder.each(units, |binder, unit| binder.group_keys(unit, targets, keys))
        };
        match item {
            Grouping::Keys(unit) => units(self, std::slice::from_ref(unit)),
            Grouping::Rollup(list) => {
                check_set_count(list.len() + 1)?;
                let units = units(self, list)?;
                Ok((0..=units.len())
                    .rev()
                    .map(|length| union(&units[..length]))
                    .collect())
            }
            Grouping::Cube(list) => {
                if list.len() > MAX_CUBE_ELEMENTS {
                    bail!(
                        TOO_MANY_COLUMNS,
                        "CUBE is limited to {MAX_CUBE_ELEMENTS} elements"
                    );
                }
                let mut sets: Vec<_> = units(self, list)?.iter().powerset().map(union).collect();
                sets.reverse();
                Ok(sets)
            }
            Grouping::Sets(items) => {
                let mut sets = Vec::new();
                for item in items {
                    sets.extend(
                        self.nested(1, |binder| binder.grouping_sets(item, targets, keys))?,
                    );
                    check_set_count(sets.len())?;
                }
                Ok(sets)
            }
        }
    }

    fn group_keys<'s>(
        &mut self,
        unit: &'s [syntax::Expr],
        targets: &mut Targets<'s>,
        keys: &mut Vec<Expr>,
    ) -> Result<Set> {
        self.each(unit, |binder, key| {
            let index = binder.key(targets, key, Clause::GroupBy)?;
            let expr = &targets.columns[index].expr;
            for computed in [Computed::Aggregate, Computed::Window] {
                if let Some(at) = binder.level().find_computed(expr, computed) {
                    return Err(computed.misplaced(Clause::GroupBy).at(at));
                }
            }
            Ok(keys
                .iter()
                .position(|known| known == expr)
                .unwrap_or_else(|| {
                    keys.push(expr.clone());
                    keys.len() - 1
                }))
        })
    }

    /// Adds the aggregation. `above` and the level's windows and set-returning calls then read its output.
    pub(super) fn add_aggregation<'e>(
        &mut self,
        input: Plan,
        groups: Groups,
        above: impl Iterator<Item = &'e mut Expr>,
    ) -> Result<Plan> {
        let mut level = std::mem::take(self.level());
        let (mut windows, mut set_calls) = (
            std::mem::take(&mut level.windows),
            std::mem::take(&mut level.set_calls),
        );
        let aggregates = std::mem::take(&mut level.aggregates);
        let set_number = (groups.sets.len() > 1).then(|| self.new_var("grouping set", Type::INT4));
        let mut rewriter = Rewriter::new(self, &level, groups);
        rewriter.resolve_groupings(set_number)?;
        for expr in above {
            rewriter.rewrite(expr, false)?;
        }
        let arguments = set_calls.iter_mut().flat_map(|call| &mut call.arguments);
        for expr in windows
            .iter_mut()
            .flat_map(|group| group.exprs_mut())
            .chain(arguments)
        {
            rewriter.rewrite(expr, false)?;
        }
        let Rewriter { groups, sets, .. } = rewriter;
        *self.level() = Level {
            windows,
            set_calls,
            ..level
        };
        let grouping_sets = set_number.map(|set_number| GroupingSets { sets, set_number });
        Ok(Plan::new(Op::Aggregate(Box::new(Aggregation {
            input,
            groups,
            aggregates,
            grouping_sets,
        }))))
    }
}

impl<'b, 'a> Rewriter<'b, 'a> {
    fn new(binder: &'b mut Binder<'a>, level: &'b Level, Groups { keys, sets }: Groups) -> Self {
        let mut inputs = HashMap::new();
        // A join comes after the items whose columns it repeats, so each keeps its own table.
        for (index, item) in level.items.iter().enumerate() {
            for (position, column) in item.columns.iter().enumerate() {
                if let Some(var) = column.expr.as_var() {
                    inputs.entry(var).or_insert((index, position));
                }
            }
        }
        let mut rewriter = Self {
            binder,
            level,
            groups: Vec::new(),
            sets,
            inputs,
            groupings: HashMap::new(),
        };
        for key in keys {
            rewriter.add_group(key);
        }
        rewriter
    }

    fn add_group(&mut self, key: Expr) -> VarId {
        let name = key
            .as_var()
            .map_or("group", |var| &self.binder.vars[var.0 as usize].name)
            .to_owned();
        let var = self.binder.new_var(name, key.ty());
        self.groups.push((var, key));
        var
    }

    fn position(&self, expr: &Expr) -> Option<usize> {
        self.groups.iter().position(|(_, key)| key == expr)
    }

    fn resolve_groupings(&mut self, set_number: Option<VarId>) -> Result<()> {
        let integer = |value: usize| Expr::constant(Value::Int(value as i64), Type::INT4);
        for (var, arguments) in &self.level.groupings {
            let positions: Option<Vec<_>> = arguments
                .iter()
                .map(|argument| self.position(argument))
                .collect();
            let Some(positions) = positions else {
                bail!(
                    GROUPING_ERROR,
                    self.level.computed[var].1,
                    "arguments to GROUPING must be grouping expressions of the associated query level"
                );
            };
            let mask = |set: &Set| {
                positions
                    .iter()
                    .fold(0, |mask, key| mask << 1 | usize::from(!set.contains(key)))
            };
            let value = match set_number {
                None => integer(0),
                Some(number) => Expr::Case {
                    operand: Some(Box::new(self.binder.read(number))),
                    branches: self
                        .sets
                        .iter()
                        .enumerate()
                        .map(|(number, set)| (integer(number), integer(mask(set))))
                        .collect(),
                    otherwise: Box::new(Expr::null(Type::INT4)),
                    ty: Type::INT4,
                },
            };
            self.groupings.insert(*var, value);
        }
        Ok(())
    }

    fn rewrite(&mut self, expr: &mut Expr, in_subquery: bool) -> Result<()> {
        if let Some(position) = self.position(expr) {
            *expr = self.binder.read(self.groups[position].0);
        } else if let Some(var) = expr.as_var() {
            if let Some(grouping) = self.groupings.get(&var) {
                self.binder.spend(self.sets.len())?;
                expr.clone_from(grouping);
            } else if let Some(&(item, position)) = self.inputs.get(&var) {
                if !self.determines(item) {
                    return Err(self.ungrouped(var, item, position, in_subquery));
                }
                let added = self.groups.len();
                self.sets.iter_mut().for_each(|set| set.push(added));
                let group = self.add_group(expr.clone());
                *expr = self.binder.read(group);
            }
        } else {
            let inputs = match expr {
                Expr::Subquery { id, .. } => self.binder.subqueries[id.0 as usize]
                    .as_ref()
                    .map_or(0, |sub| sub.inputs.len()),
                _ => 0,
            };
            for (index, child) in expr.children_mut().into_iter().enumerate() {
                self.rewrite(child, index < inputs)?;
            }
        }
        Ok(())
    }

    /// Whether every set holds the item's primary key, which fixes its other columns.
    fn determines(&self, item: usize) -> bool {
        let item = &self.level.items[item];
        let Some((table, key)) = item
            .table
            .as_ref()
            .and_then(|table| Some((table, table.primary_key()?)))
        else {
            return false;
        };
        key.keys.iter().all(|key| {
            let column = item
                .columns
                .iter()
                .find(|column| column.origin == Some((table.oid, key.column)));
            let position = column.and_then(|column| self.position(&column.expr));
            position.is_some_and(|position| self.sets.iter().all(|set| set.contains(&position)))
        })
    }

    fn ungrouped(&self, var: VarId, item: usize, position: usize, in_subquery: bool) -> Error {
        let item = &self.level.items[item];
        let name = format!(
            "{}.{}",
            item.name.as_deref().unwrap_or("unnamed_subquery"),
            item.columns[position].name
        );
        let error = if in_subquery {
            error!(
                GROUPING_ERROR,
                "subquery uses ungrouped column \"{name}\" from outer query"
            )
        } else {
            error!(
                GROUPING_ERROR,
                "column \"{name}\" must appear in the GROUP BY clause or be used in an aggregate function"
            )
        };
        match self.level.reads.iter().find(|(read, _)| *read == var) {
            Some((_, at)) => error.at(*at),
            None => error,
        }
    }
}

fn union<'s>(sets: impl IntoIterator<Item = &'s Set>) -> Set {
    let keys: HashSet<usize> = sets.into_iter().flatten().copied().collect();
    keys.into_iter().sorted().collect()
}

fn check_set_count(count: usize) -> Result<()> {
    if count > MAX_GROUPING_SETS {
        bail!(
            STATEMENT_TOO_COMPLEX,
            "too many grouping sets present (maximum {MAX_GROUPING_SETS})"
        );
    }
    Ok(())
}
