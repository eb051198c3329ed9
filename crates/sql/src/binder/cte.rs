//! `WITH`, recursive or not. The optimizer decides which items to inline.

use albireo_expr::VarId;
use albireo_types::{Error, Result, Type};

use super::catalog::first_repeated;
use super::scope::Level;
use super::{Binder, Rows};
use crate::limits::QUERY_DEPTH;
use crate::parser::syntax::{self, Body, Query, SetOperator, With};
use crate::plan::{CteId, JoinKind, Op, Plan, SetInput, SetKind};
use crate::position::{Locate, Position, bail, error};

pub(super) struct Cte {
    name: String,
    id: CteId,
    state: State,
    columns: Vec<(String, Type, Position)>,
    references: usize,
}

enum State {
    /// A later item of a `WITH RECURSIVE`.
    Ahead,
    /// Being bound, and not where it may refer to itself.
    Open { is_union: bool },
    /// In its own recursive term, where its name means the rows of the round before.
    Recursing,
    /// A change without `RETURNING`.
    Silent,
    Ready {
        /// How deep a plan that takes it in becomes.
        height: usize,
        /// The variables of enclosing queries that it reads.
        outer: Vec<VarId>,
    },
}

impl Binder<'_> {
    pub(super) fn with_ctes(
        &mut self,
        query: &Query,
        body: impl FnOnce(&mut Self) -> Result<Rows>,
    ) -> Result<Rows> {
        let Some(with) = &query.with else {
            return body(self);
        };
        if let Some(item) = first_repeated(&with.items, |item| &item.alias.name.text) {
            let name = &item.alias.name;
            bail!(
                DUPLICATE_ALIAS,
                name.at,
                "WITH query name \"{}\" specified more than once",
                name.text
            );
        }
        if let Some(item) = with.items.iter().find(|item| item.query.modifies()) {
            if self.recorded.is_some() {
                bail!(
                    FEATURE_NOT_SUPPORTED,
                    "views must not contain data-modifying statements in WITH"
                );
            }
            if self.depth > QUERY_DEPTH {
                bail!(
                    FEATURE_NOT_SUPPORTED,
                    item.alias.name.at,
                    "WITH clause containing a data-modifying statement must be at the top level"
                );
            }
        }
        self.scoped(Level::default(), |binder| {
            let definitions = binder.define_ctes(with)?;
            let Rows { mut plan, columns } = binder.nested(with.items.len() * QUERY_DEPTH, body)?;
            let ctes = std::mem::take(&mut binder.level().ctes);
            for ((cte, item), definition) in
                ctes.into_iter().zip(&with.items).zip(definitions).rev()
            {
                let modifies = item.query.modifies();
                if modifies || cte.references > 0 {
                    plan = Plan::new(Op::With {
                        cte: cte.id,
                        name: cte.name,
                        definition: Box::new(definition),
                        modifies,
                        materialized: item.materialized,
                        body: Box::new(plan),
                    });
                }
            }
            Ok(Rows { plan, columns })
        })
    }

    fn new_cte(&mut self, item: &syntax::Cte) -> Cte {
        self.cte_count += 1;
        let name = item.alias.name.text.clone();
        Cte {
            name,
            id: CteId(self.cte_count - 1),
            state: State::Ahead,
            columns: Vec::new(),
            references: 0,
        }
    }

    fn define_ctes(&mut self, with: &With) -> Result<Vec<SetInput>> {
        self.nested(with.items.len() * QUERY_DEPTH, |_| Ok(()))?;
        if with.recursive {
            self.level().ctes = with.items.iter().map(|item| self.new_cte(item)).collect();
        }
        self.each(with.items.iter().enumerate(), |binder, (index, item)| {
            let deepest = std::mem::replace(&mut binder.deepest, binder.depth);
            let rows = if with.recursive {
                binder.maybe_recursive(index, item)?
            } else {
                binder.query(&item.query)?
            };
            let height = binder.deepest - binder.depth;
            binder.deepest = binder.deepest.max(deepest);
            let (plan, columns) = binder.materialize(rows)?;
            let (vars, columns): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
            let state = if item.query.modifies() && columns.is_empty() {
                State::Silent
            } else {
                let nested = binder.levels.len() > 1;
                State::Ready {
                    height,
                    outer: if nested {
                        plan.free_vars().iter().collect()
                    } else {
                        Vec::new()
                    },
                }
            };
            // A recursive item's first id went to the rows of the round before.
            let cte = Cte {
                state,
                columns: headers(item, &columns)?,
                ..binder.new_cte(item)
            };
            match binder.level().ctes.get_mut(index) {
                Some(slot) => *slot = cte,
                None => binder.level().ctes.push(cte),
            }
            Ok(SetInput { plan, vars })
        })
    }

    /// An item of a `WITH RECURSIVE`, which need not refer to itself.
    fn maybe_recursive(&mut self, index: usize, item: &syntax::Cte) -> Result<Rows> {
        let (level, query) = (self.levels.len() - 1, &item.query);
        let Body::Set {
            operator: SetOperator::Union,
            all,
            inputs,
        } = &query.body
        else {
            self.level().ctes[index].state = State::Open { is_union: false };
            return self.query(query);
        };
        self.level().ctes[index].state = State::Open { is_union: true };
        let bind = |binder: &mut Self| {
            let (seeds, step) = inputs.split_at(inputs.len() - 1);
            let mut seeds = binder.each(seeds, Self::set_input)?;
            let seed = if seeds.len() == 1 {
                seeds.remove(0)
            } else {
                binder.combine(SetOperator::Union, *all, seeds)?
            };
            let mut columns = headers(item, &seed.columns)?;
            columns
                .iter_mut()
                .filter(|(_, ty, _)| *ty == Type::UNKNOWN)
                .for_each(|(_, ty, _)| *ty = Type::TEXT);
            let cte = &mut binder.levels[level].ctes[index];
            (cte.state, cte.columns) = (State::Recursing, columns);
            let step = binder.set_input(&step[0])?;
            let cte = &mut binder.levels[level].ctes[index];
            cte.state = State::Open { is_union: true };
            if cte.references == 0 && query.locks.is_empty() {
                let rows = binder.combine(SetOperator::Union, *all, vec![seed, step])?;
                return binder.trailing_clauses(rows, query);
            }
            if query.has_trailing_clauses() {
                bail!(
                    FEATURE_NOT_SUPPORTED,
                    item.alias.name.at,
                    "ORDER BY, LIMIT, OFFSET and FOR UPDATE in a recursive query are not implemented"
                );
            }
            let (id, columns) = (cte.id, cte.columns.clone());
            check_recursion(&step.plan, id, None)
                .map_err(|place| misplaced_recursion(&item.alias.name.text, place))?;
            binder.recursive(id, &item.alias.name.text, columns, [seed, step], !*all)
        };
        self.nested(QUERY_DEPTH, |binder| binder.with_ctes(query, bind))
    }

    fn recursive(
        &mut self,
        cte: CteId,
        name: &str,
        headers: Vec<(String, Type, Position)>,
        [seed, step]: [Rows; 2],
        distinct: bool,
    ) -> Result<Rows> {
        let overall = Self::set_headers("UNION", [&seed, &step].into_iter())?;
        for (number, ((_, ty, at), (_, overall, _))) in (1..).zip(headers.iter().zip(overall)) {
            if *ty != overall {
                return Err(error!(
                    DATATYPE_MISMATCH,
                    "recursive query \"{name}\" column {number} has type {ty} in non-recursive \
                     term but type {overall} overall"
                )
                .with_hint("Cast the output of the non-recursive term to the correct type.")
                .at(*at));
            }
        }
        let inputs = Box::new([
            self.convert_input(seed, &headers, "UNION")?,
            self.convert_input(step, &headers, "UNION")?,
        ]);
        let (vars, columns) = self.fresh_columns(headers);
        Ok(Rows {
            plan: Plan::new(Op::Recursive {
                cte,
                inputs,
                distinct,
                vars,
            }),
            columns,
        })
    }

    /// `None` if no enclosing `WITH` has this name.
    pub(super) fn cte_scan(&mut self, name: &str, at: Position) -> Result<Option<Rows>> {
        let mut levels = self.levels.iter().enumerate().rev();
        let found = levels.find_map(|(depth, level)| {
            Some((depth, level.ctes.iter().position(|cte| cte.name == name)?))
        });
        let Some((depth, index)) = found else {
            return Ok(None);
        };
        let in_subquery = self.levels[depth..]
            .iter()
            .any(|level| level.captures.is_some());
        let cte = &mut self.levels[depth].ctes[index];
        cte.references += 1;
        let (id, headers) = (cte.id, cte.columns.clone());
        match &cte.state {
            State::Ahead => {
                return Err(
                    Error::unsupported("a reference to a later item of WITH RECURSIVE").at(at),
                );
            }
            State::Silent => bail!(
                FEATURE_NOT_SUPPORTED,
                at,
                "WITH query \"{name}\" does not have a RETURNING clause"
            ),
            State::Open { is_union: false } => {
                bail!(
                    INVALID_RECURSION,
                    at,
                    "recursive query \"{name}\" does not have the form non-recursive-term UNION [ALL] recursive-term"
                )
            }
            State::Open { is_union: true } => {
                return Err(misplaced_recursion(name, "within its non-recursive term").at(at));
            }
            State::Recursing if in_subquery => {
                return Err(misplaced_recursion(name, "within a subquery").at(at));
            }
            State::Recursing if cte.references > 1 => {
                return Err(misplaced_recursion(name, "more than once").at(at));
            }
            State::Recursing => self.level().recurses = true,
            State::Ready { height, outer } => {
                // A subquery runs again only when its inputs change, so those of the item become its own.
                let (height, outer) = (*height, outer.clone());
                for var in outer {
                    self.reach(depth, self.read(var));
                }
                self.nested(height, |_| Ok(()))?;
            }
        }
        let (vars, columns) = self.fresh_columns(headers);
        let scan = Op::CteScan {
            cte: id,
            name: name.to_owned(),
            columns: vars.into_iter().enumerate().collect(),
        };
        Ok(Some(Rows {
            plan: Plan::new(scan),
            columns,
        }))
    }
}

fn headers(item: &syntax::Cte, columns: &[super::Column]) -> Result<Vec<(String, Type, Position)>> {
    let syntax::Alias {
        name,
        columns: names,
    } = &item.alias;
    if names.len() > columns.len() {
        bail!(
            INVALID_COLUMN_REFERENCE,
            name.at,
            "WITH query \"{}\" has {} columns available but {} columns specified",
            name.text,
            columns.len(),
            names.len()
        );
    }
    let headers = columns.iter().enumerate().map(|(index, column)| {
        let name = names.get(index).map_or(&column.name, |name| &name.text);
        (name.clone(), column.expr.ty(), column.at)
    });
    Ok(headers.collect())
}

fn misplaced_recursion(name: &str, place: &str) -> Error {
    error!(
        INVALID_RECURSION,
        "recursive reference to query \"{name}\" must not appear {place}"
    )
}

/// More rows in one round must never mean fewer in the next.
fn check_recursion(
    plan: &Plan,
    id: CteId,
    place: Option<&'static str>,
) -> Result<(), &'static str> {
    let (barred, within) = match &plan.op {
        Op::CteScan { cte, .. } if *cte == id => return place.map_or(Ok(()), Err),
        Op::Join(join) => {
            let nullable = |side| join.kind == side || join.kind == JoinKind::Full;
            (
                [nullable(JoinKind::Right), nullable(JoinKind::Left)],
                "within an outer join",
            )
        }
        Op::SetOperation {
            kind: SetKind::Except,
            all,
            ..
        } => ([*all, true], "within EXCEPT"),
        Op::SetOperation {
            kind: SetKind::Intersect,
            all,
            ..
        } => ([*all, *all], "within INTERSECT"),
        _ => ([false; 2], ""),
    };
    plan.inputs()
        .into_iter()
        .enumerate()
        .try_for_each(|(side, input)| {
            check_recursion(
                input,
                id,
                place.or((barred.get(side) == Some(&true)).then_some(within)),
            )
        })
}
