//! Where an operator's rows are.

use albireo_expr::{Expr, VarId};
use albireo_sql::plan::{Join, JoinKey, JoinKind};
use albireo_types::DataspaceId;

use crate::lower::plain_var;

#[derive(Clone, Debug, PartialEq)]
pub enum Site {
    Coordinator,
    /// Each task of the team has all the rows.
    Everywhere,
    /// Each row is in one task of the team.
    Spread(Spread),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Spread {
    /// The fraction of the rows that the busiest task has.
    pub share: f64,
    pub by: Option<Partitioning>,
}

/// Rows that are equal in all the columns are in the same task.
#[derive(Clone, Debug, PartialEq)]
pub struct Partitioning {
    pub rule: Rule,
    /// For each column, the variables that hold its value.
    pub columns: Vec<Vec<VarId>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Shards(DataspaceId),
    Shuffle,
}

impl Site {
    pub fn partitioning(&self) -> Option<&Partitioning> {
        match self {
            Self::Spread(spread) => spread.by.as_ref(),
            _ => None,
        }
    }

    /// Whether rows that are equal in these expressions are known to be in the same task.
    pub fn keeps_together<'e>(&self, exprs: impl Iterator<Item = &'e Expr>) -> bool {
        let vars: Vec<VarId> = exprs.filter_map(plain_var).collect();
        let is_given = |column: &Vec<VarId>| column.iter().any(|var| vars.contains(var));
        self.partitioning()
            .is_some_and(|by| by.columns.iter().all(is_given))
    }

    /// After an operator that defines these variables.
    pub fn with_copies(mut self, definitions: &[(VarId, Expr)]) -> Self {
        if let Self::Spread(Spread { by: Some(by), .. }) = &mut self {
            for (var, expr) in definitions {
                by.equate(plain_var(expr), Some(*var));
            }
        }
        self
    }

    /// After an operator whose rows no longer lie by the values that they show.
    pub fn without_partitioning(mut self) -> Self {
        if let Self::Spread(spread) = &mut self {
            spread.by = None;
        }
        self
    }

    /// Where the result is, if a join of sides at these sites needs no exchange.
    pub fn of_join(join: &Join, left: &Self, right: &Self) -> Option<Self> {
        use JoinKind::{Anti, Inner, Left, Mark, Right, RightAnti, RightSemi, Semi};
        // A task can settle the rows of one side only if it sees all that could match them. Where that is
        // the only side to settle, it is also the side that is never padded with nulls.
        let follows_left = matches!(join.kind, Inner | Left | Semi | Anti | Mark(_));
        let follows_right = matches!(join.kind, Inner | Right | RightSemi | RightAnti);
        let mut spread = match (left, right) {
            (Self::Coordinator, Self::Coordinator) | (Self::Everywhere, Self::Everywhere) => {
                return Some(left.clone());
            }
            (Self::Spread(left), Self::Everywhere) if follows_left => left.clone(),
            (Self::Everywhere, Self::Spread(right)) if follows_right => right.clone(),
            (Self::Spread(left), Self::Spread(right)) => {
                let sides = left.by.as_ref().zip(right.by.as_ref());
                let (left_by, right_by) = sides.filter(|(left, right)| left.meets(right, join))?;
                let columns = left_by.columns.iter().zip(&right_by.columns);
                let columns = columns.map(|(left, right)| match (follows_left, follows_right) {
                    (true, true) => [left.as_slice(), right].concat(),
                    (true, false) => left.clone(),
                    (false, true) => right.clone(),
                    (false, false) => Vec::new(),
                });
                Spread {
                    share: left.share.max(right.share),
                    by: Some(Partitioning {
                        rule: left_by.rule,
                        columns: columns.collect(),
                    }),
                }
            }
            _ => return None,
        };
        if let Some(by) = spread.by.as_mut().filter(|_| join.kind == Inner) {
            for key in &join.keys {
                by.equate(plain_var(&key.left), plain_var(&key.right));
                by.equate(plain_var(&key.right), plain_var(&key.left));
            }
        }
        Some(Self::Spread(spread))
    }
}

impl Partitioning {
    pub fn by_shuffle(keys: &[Expr]) -> Self {
        Self {
            rule: Rule::Shuffle,
            columns: keys
                .iter()
                .map(|key| Vec::from_iter(plain_var(key)))
                .collect(),
        }
    }

    /// What the other side of a join must be shuffled by, to meet rows that were shuffled like this.
    /// `sides` gives a key's expression on this side, and then on the other.
    pub fn counterpart<'j>(
        &self,
        join: &'j Join,
        sides: impl Fn(&'j JoinKey) -> (&'j Expr, &'j Expr),
    ) -> Option<Vec<Expr>> {
        let other = |column: &Vec<VarId>| {
            let mut keys = join.keys.iter().map(&sides);
            let key = keys.find(|(own, _)| holds(column, own));
            key.map(|(_, other)| other.clone())
        };
        let keys: Option<_> = self.columns.iter().map(other).collect();
        keys.filter(|_| self.rule == Rule::Shuffle)
    }

    /// Whether every pair of rows that the join's keys match is in one task.
    fn meets(&self, right: &Self, join: &Join) -> bool {
        let is_joined = |(left, right): (&Vec<VarId>, &Vec<VarId>)| {
            let mut keys = join.keys.iter();
            keys.any(|key| holds(left, &key.left) && holds(right, &key.right))
        };
        self.rule == right.rule
            && self.columns.len() == right.columns.len()
            && self.columns.iter().zip(&right.columns).all(is_joined)
    }

    fn equate(&mut self, known: Option<VarId>, other: Option<VarId>) {
        for column in &mut self.columns {
            if known.is_some_and(|known| column.contains(&known)) {
                column.extend(other.filter(|other| !column.contains(other)));
            }
        }
    }
}

fn holds(column: &[VarId], expr: &Expr) -> bool {
    plain_var(expr).is_some_and(|var| column.contains(&var))
}
