//! Reads of the row store and of system views.

use albireo_expr::{CompareOp, ElementTest, Expr, VarId};
use albireo_schema::{Index, IndexKey, IndexPlacement, SystemView};
use albireo_sql::plan::{Access, IndexAccess, KeyMatch, Scan};
use albireo_txn::{Cursor, Entries, KeyRange};
use albireo_types::{Error, Result, ShardId, SqlState, Value, row};
use itertools::Itertools;
use smallvec::SmallVec;

use super::ranges::{Probe, Probes};
use super::{Consumer, Executor, Flow, settle};
use crate::session::Context;
use crate::store::{FIRST_BATCH_ROWS, LARGEST_BATCH_ROWS, index_space, row_space};
use crate::system;

/// A scan, and those of its conditions that each row must still be tested for.
struct Reading<'s> {
    scan: &'s Scan,
    filter: SmallVec<[&'s Expr; 4]>,
}

impl<'a> Executor<'a> {
    pub(super) fn scan(&mut self, scan: &'a Scan, consumer: Consumer<'_, 'a>) -> Flow {
        let counts = &self.context.session.scans;
        match &scan.access {
            Access::Rows => {
                counts.rows.update(|count| count + 1);
                self.scan_table(scan, consumer)
            }
            Access::Index(access) => {
                counts.index.update(|count| count + 1);
                match self.probes(scan, access)? {
                    Some(probes) => self.scan_index(scan, access, &probes, consumer),
                    None => self.scan_table(scan, consumer),
                }
            }
            Access::Columns => Err(Error::internal("a column scan is not vectorized").into()),
        }
    }

    /// For EXPLAIN. Those of a global index, and not of the rows that it leads to. Conditions whose
    /// values come only as the query runs count as absent.
    pub(crate) fn shards_read(&mut self, scan: &Scan) -> Result<Vec<ShardId>> {
        let table = &scan.table;
        let (mut space, mut ranges) = (row_space(table), vec![KeyRange::ALL]);
        if scan.routing.are_constant() {
            ranges = self.row_ranges(scan)?;
        }
        if let Access::Index(access) = &scan.access {
            let index = &table.indexes[access.index];
            let placement = table.placement(index);
            if placement == IndexPlacement::Global {
                (space, ranges) = (index_space(table, index), vec![KeyRange::ALL]);
            }
            if placement != IndexPlacement::Local
                && scan.routing.are_constant()
                && access.keys.are_constant()
                && let Some(probes) = self.probes(scan, access)?
            {
                ranges.clear();
                settle(self.for_each_probe(&probes, &mut |_, probe| {
                    ranges.push(match probe {
                        Probe::Key(key) => KeyRange::inclusive(key, key),
                        Probe::Range(range, _) => range,
                    });
                    Ok(())
                }))?;
            }
        }
        let database = &self.context.engine().database;
        let shards = ranges
            .iter()
            .flat_map(|range| database.shards_of(space, range));
        Ok(shards.sorted().dedup().collect())
    }

    fn scan_table(&mut self, scan: &Scan, consumer: Consumer<'_, 'a>) -> Flow {
        let Context { access, view, .. } = self.context;
        let filter = scan.filter.iter().collect();
        let reading = Reading { scan, filter };
        for range in self.row_ranges(scan)? {
            self.context.tick()?;
            let cursor = access.cursor(view, row_space(&scan.table), range, false);
            self.read_rows(&reading, cursor, consumer)?;
        }
        Ok(())
    }

    fn scan_index(
        &mut self,
        scan: &Scan,
        keys: &IndexAccess,
        probes: &Probes,
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let Context { access, view, .. } = self.context;
        let index = &scan.table.indexes[keys.index];
        // Testing each row against the array that found it would take quadratic time.
        let is_enforced = |condition: &Expr| {
            let mut parts = index
                .keys
                .iter()
                .zip(&keys.keys.prefix[..probes.matched_columns()]);
            parts.any(|(part, matched)| is_array_test(condition, scan, *part, matched))
        };
        let filter = scan
            .filter
            .iter()
            .filter(|condition| !is_enforced(condition))
            .collect();
        let reading = &Reading { scan, filter };
        let (space, placement) = (index_space(&scan.table, index), scan.table.placement(index));
        let (mut waiting, mut batch_rows) = (Entries::new(), FIRST_BATCH_ROWS);
        self.for_each_probe(probes, &mut |this, probe| match probe {
            Probe::Key(key) if probes.is_single() => {
                this.read_unique(reading, index, key, consumer)
            }
            Probe::Key(key) => {
                waiting.push(key, &[]);
                if waiting.len() < batch_rows {
                    return Ok(());
                }
                batch_rows = (batch_rows * 2).min(LARGEST_BATCH_ROWS);
                this.read_many(reading, index, &std::mem::take(&mut waiting), consumer)
            }
            Probe::Range(range, routes) => {
                let cursor = access.cursor(view, space, range, keys.reverse);
                let cursor = match placement {
                    IndexPlacement::Rows => return this.read_rows(reading, cursor, consumer),
                    IndexPlacement::Local if routes.is_empty() => return Ok(()),
                    IndexPlacement::Local => cursor.within(routes),
                    IndexPlacement::Global => cursor,
                };
                access.read_batches(cursor, |entries| {
                    let row_keys = entries.iter().map(|(_, row_key)| row_key).collect_vec();
                    this.follow_entries(reading, index, &row_keys, consumer)
                })
            }
        })?;
        if waiting.is_empty() {
            return Ok(());
        }
        self.read_many(reading, index, &waiting, consumer)
    }

    fn read_unique(
        &mut self,
        reading @ Reading { scan, .. }: &Reading,
        index: &Index,
        key: &[u8],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let Context { access, view, .. } = self.context;
        let (space, rows) = (index_space(&scan.table, index), row_space(&scan.table));
        let lock = self.lock_on_read.filter(|(var, _)| Some(*var) == scan.key);
        let read_row = |key: &[u8]| match lock {
            Some((_, mode)) => access.get_to_lock(view, rows, key, mode),
            None => access.get(view, rows, key),
        };
        if space == rows {
            // An old snapshot will do only for a row that is then locked, or that is the transaction's own.
            let stored = match lock {
                None if self.context.has_old_view => {
                    access.transaction().read_own(view, rows, key)?.flatten()
                }
                _ => read_row(key)?,
            };
            self.restart |= self.context.has_old_view && stored.is_none();
            return stored.map_or(Ok(()), |stored| {
                self.offer_row(reading, key, &stored, consumer)
            });
        }
        let Some(row_key) = access.get(view, space, key)? else {
            return Ok(());
        };
        let stored =
            read_row(&row_key)?.ok_or_else(|| self.dangling_entry(scan, index, &row_key))?;
        self.offer_row(reading, &row_key, &stored, consumer)
    }

    fn read_many(
        &mut self,
        reading @ Reading { scan, .. }: &Reading,
        index: &Index,
        keys: &Entries,
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let Context { access, view, .. } = self.context;
        let space = index_space(&scan.table, index);
        let found = access.get_many(view, space, &keys.keys().collect_vec())?;
        if space != row_space(&scan.table) {
            let row_keys = found.iter().filter_map(Option::as_deref).collect_vec();
            return self.follow_entries(reading, index, &row_keys, consumer);
        }
        keys.keys().zip(found).try_for_each(|(key, stored)| {
            stored.map_or(Ok(()), |stored| {
                self.offer_row(reading, key, &stored, consumer)
            })
        })
    }

    fn read_rows(&mut self, reading: &Reading, cursor: Cursor, consumer: Consumer<'_, 'a>) -> Flow {
        self.context.access.read_batches(cursor, |batch| {
            batch
                .iter()
                .try_for_each(|(key, stored)| self.offer_row(reading, key, stored, consumer))
        })
    }

    fn follow_entries(
        &mut self,
        reading @ Reading { scan, .. }: &Reading,
        index: &Index,
        row_keys: &[&[u8]],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let Context { access, view, .. } = self.context;
        let rows = access.get_many(view, row_space(&scan.table), row_keys)?;
        row_keys.iter().zip(rows).try_for_each(|(key, stored)| {
            let stored = stored.ok_or_else(|| self.dangling_entry(scan, index, key))?;
            self.offer_row(reading, key, &stored, consumer)
        })
    }

    fn dangling_entry(&self, scan: &Scan, index: &Index, row_key: &[u8]) -> Error {
        if let Err(error) = self.require_not_own(&scan.table, row_key) {
            return error;
        }
        let message = format!(
            "index \"{}\" has an entry that points to no row",
            index.name
        );
        Error::new(SqlState::INDEX_CORRUPTED, message)
    }

    fn offer_row(
        &mut self,
        Reading { scan, filter }: &Reading,
        key: &[u8],
        stored: &[u8],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        self.context.tick()?;
        let mut reader = row::Reader::new(stored)?;
        let mut position = 0;
        for (column, var) in &scan.columns {
            let wanted = usize::from(column.0);
            let value = if wanted < reader.width() {
                for _ in position..wanted {
                    reader.skip()?;
                }
                position = wanted + 1;
                reader.next()?
            } else {
                let column = scan.table.column(*column);
                column.map_or(Value::Null, |column| column.missing.clone())
            };
            self.set(*var, value);
        }
        if !self.all_true(filter.iter().copied())? {
            return Ok(());
        }
        if let Some(var) = scan.key {
            self.set(var, Value::Bytea(key.into()));
        }
        consumer(self)
    }

    pub(super) fn system_scan(
        &mut self,
        view: &SystemView,
        columns: &[(usize, VarId)],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let rows = system::rows(view, self.context)?;
        self.offer_columns(rows.iter().map(Vec::as_slice), columns, consumer)
    }

    /// Offers rows that are in memory, picking their columns by position.
    pub(super) fn offer_columns<'r>(
        &mut self,
        rows: impl Iterator<Item = &'r [Value]>,
        columns: &[(usize, VarId)],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        for row in rows {
            self.context.tick()?;
            for (position, var) in columns {
                self.set(*var, row[*position].clone());
            }
            consumer(self)?;
        }
        Ok(())
    }
}

/// Whether a condition says no more than that a column of the index is in the array looked up for it.
fn is_array_test(condition: &Expr, scan: &Scan, part: IndexKey, matched: &KeyMatch) -> bool {
    let (
        Expr::Quantified {
            test: ElementTest::Compare(CompareOp::Eq),
            all: false,
            left,
            array,
        },
        KeyMatch::AnyOf(list),
    ) = (condition, matched)
    else {
        return false;
    };
    let is_key = |var| scan.columns.contains(&(part.column, var));
    left.as_var().is_some_and(is_key) && **array == *list
}
