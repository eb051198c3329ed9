//! Hash, nested-loop and lateral joins. All give rows in the order of their left side.

use albireo_expr::Expr;
use albireo_sql::plan::{Join, JoinKey, JoinKind};
use albireo_types::{Result, Value};

use super::buffer::{KeyTable, RowBuffer};
use super::{Consumer, Executor, Flow};

/// The right side's rows, chained by key. Without keys they form one chain, which is a nested loop.
struct BuildSide {
    rows: RowBuffer,
    keys: KeyTable,
    /// For each key, its first and last row.
    ends: Vec<(usize, usize)>,
    /// For each row, the next with the same key.
    next: Vec<Option<usize>>,
    matched: Vec<bool>,
}

impl<'a> Executor<'a> {
    pub(super) fn join(&mut self, join: &'a Join, consumer: Consumer<'_, 'a>) -> Flow {
        if join.lateral {
            return self.lateral_join(join, consumer);
        }
        let mut built = None;
        let mut key = Vec::new();
        self.run_while(&join.left, &mut |this| {
            // Built on demand, since an empty left side often makes it needless.
            let build = match &mut built {
                Some(build) => build,
                None => built.insert(this.build(join)?),
            };
            if build.rows.is_empty() && !keeps_unmatched_left(join.kind) {
                return Ok(false);
            }
            let joinable = this.join_key(&join.keys, |key| &key.left, &mut key)?;
            let chain = joinable.then(|| build.keys.find(&key)).flatten();
            let first = chain.map(|chain| build.ends[chain].0);
            let found = this.probe(join, build, first, consumer)?;
            this.finish_left_row(join, found, consumer)?;
            Ok(true)
        })?;

        let wanted_match = match join.kind {
            JoinKind::Right | JoinKind::Full | JoinKind::RightAnti => false,
            JoinKind::RightSemi if built.is_some() => true,
            _ => return Ok(()),
        };
        let build = match built {
            Some(build) => build,
            None => self.build(join)?,
        };
        self.set_null(&join.left.output);
        for (row, matched) in build.rows.rows().zip(&build.matched) {
            self.context.tick()?;
            if *matched == wanted_match {
                self.set_all(&join.right.output, row);
                consumer(self)?;
            }
        }
        Ok(())
    }

    fn build(&mut self, join: &'a Join) -> Flow<BuildSide> {
        let mut build = BuildSide {
            rows: self.buffer(join.right.output.len()),
            keys: KeyTable::new(self.buffer(join.keys.len())),
            ends: Vec::new(),
            next: Vec::new(),
            matched: Vec::new(),
        };
        let mut key = Vec::new();
        self.run(&join.right, &mut |this| {
            let row = build.rows.len();
            build.rows.push(this.copies(&join.right.output))?;
            build.next.push(None);
            if this.join_key(&join.keys, |key| &key.right, &mut key)? {
                match build.keys.insert(&key)? {
                    (_, true) => build.ends.push((row, row)),
                    (chain, false) => {
                        let last = std::mem::replace(&mut build.ends[chain].1, row);
                        build.next[last] = Some(row);
                    }
                }
            }
            Ok(())
        })?;
        build.matched = vec![false; build.rows.len()];
        Ok(build)
    }

    /// Evaluates one side of the keys, and tells whether the result can equal anything.
    fn join_key(
        &mut self,
        keys: &[JoinKey],
        side: impl Fn(&JoinKey) -> &Expr,
        out: &mut Vec<Value>,
    ) -> Result<bool> {
        self.eval_into(keys.iter().map(side), out)?;
        let mut parts = keys.iter().zip(out.iter());
        Ok(parts.all(|(key, value)| key.nulls_equal || !value.is_null()))
    }

    /// Tries the current left row against a chain, and tells whether it found a match.
    fn probe(
        &mut self,
        join: &Join,
        build: &mut BuildSide,
        mut candidate: Option<usize>,
        consumer: Consumer<'_, 'a>,
    ) -> Flow<bool> {
        let marks_right = matches!(join.kind, JoinKind::RightSemi | JoinKind::RightAnti);
        let mut found = false;
        while let Some(row) = candidate {
            self.context.tick()?;
            candidate = build.next[row];
            if marks_right && build.matched[row] {
                if join.conditions.is_empty() {
                    // An earlier left row marked this whole chain.
                    break;
                }
                continue;
            }
            self.set_all(&join.right.output, build.rows.row(row));
            if !self.all_true(&join.conditions)? {
                continue;
            }
            found = true;
            build.matched[row] = true;
            if gives_pairs(join.kind) {
                consumer(self)?;
            } else if !marks_right {
                break;
            }
        }
        Ok(found)
    }

    fn lateral_join(&mut self, join: &'a Join, consumer: Consumer<'_, 'a>) -> Flow {
        self.run(&join.left, &mut |this| {
            let mut found = false;
            this.run_while(&join.right, &mut |this| {
                if !this.all_true(&join.conditions)? {
                    return Ok(true);
                }
                found = true;
                if gives_pairs(join.kind) {
                    consumer(this)?;
                }
                Ok(gives_pairs(join.kind))
            })?;
            this.finish_left_row(join, found, consumer)
        })
    }

    fn finish_left_row(&mut self, join: &Join, found: bool, consumer: Consumer<'_, 'a>) -> Flow {
        match join.kind {
            JoinKind::Left | JoinKind::Full if !found => self.set_null(&join.right.output),
            JoinKind::Semi if found => {}
            JoinKind::Anti if !found => {}
            JoinKind::Mark(var) => self.set(var, Value::Bool(found)),
            _ => return Ok(()),
        }
        consumer(self)
    }
}

fn gives_pairs(kind: JoinKind) -> bool {
    matches!(
        kind,
        JoinKind::Inner | JoinKind::Left | JoinKind::Right | JoinKind::Full
    )
}

fn keeps_unmatched_left(kind: JoinKind) -> bool {
    matches!(
        kind,
        JoinKind::Left | JoinKind::Full | JoinKind::Anti | JoinKind::Mark(_)
    )
}
