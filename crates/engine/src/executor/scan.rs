//! Reads of the row store and of system views.

use albireo_expr::{CompareOp, ElementTest, Expr, VarId};
use albireo_schema::{Index, IndexKey, SystemView};
use albireo_sql::plan::{Access, IndexAccess, KeyBound, KeyMatch, Scan};
use albireo_txn::KeyRange;
use albireo_types::{Error, Result, SqlState, Value, key, row};
use smallvec::{SmallVec, smallvec};

use super::{Consumer, Executor, Flow};
use crate::session::Context;
use crate::store::{index_space, row_space};
use crate::system;

/// Several IN lists on one index multiply. Past this, only the leading lists narrow the scan.
const MAX_RANGES: usize = 1 << 20;

/// The encoded values of an index's leading columns, in index order.
struct Prefixes {
    keys: SmallVec<[Vec<u8>; 1]>,
    columns: usize,
}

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
                let filter = scan.filter.iter().collect();
                self.scan_rows(&Reading { scan, filter }, KeyRange::ALL, false, consumer)
            }
            Access::Index(access) => {
                counts.index.update(|count| count + 1);
                self.scan_index(scan, access, consumer)
            }
            Access::Columns => Err(Error::internal("a column scan is not vectorized").into()),
        }
    }

    fn scan_index(
        &mut self,
        scan: &Scan,
        access: &IndexAccess,
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let index = &scan.table.indexes[access.index];
        let prefixes = self.prefixes(index, access)?;
        // Testing each row against the array that found it would take quadratic time.
        let is_enforced = |condition: &Expr| {
            let mut parts = index.keys.iter().zip(&access.prefix[..prefixes.columns]);
            parts.any(|(part, matched)| is_array_test(condition, scan, *part, matched))
        };
        let filter = scan
            .filter
            .iter()
            .filter(|condition| !is_enforced(condition))
            .collect();
        let reading = &Reading { scan, filter };
        let single_row = index.is_unique()
            && prefixes.columns == index.keys.len()
            && !access
                .prefix
                .iter()
                .any(|part| matches!(part, KeyMatch::Null));
        for prefix in prefixes.keys {
            if single_row {
                self.read_unique(reading, index, &prefix, consumer)?;
                continue;
            }
            let range = match index.keys.get(prefixes.columns) {
                Some(part) if prefixes.columns == access.prefix.len() => {
                    self.bounded_range(&prefix, *part, access)?
                }
                _ => Some(KeyRange::prefix(&prefix)),
            };
            match range {
                None => {}
                Some(range) if index.is_primary() => {
                    self.scan_rows(reading, range, access.reverse, consumer)?;
                }
                Some(range) => {
                    self.scan_entries(reading, index, range, access.reverse, consumer)?
                }
            }
        }
        Ok(())
    }

    fn prefixes(&mut self, index: &Index, access: &IndexAccess) -> Result<Prefixes> {
        let mut keys: SmallVec<[Vec<u8>; 1]> = smallvec![Vec::with_capacity(32)];
        let mut columns = 0;
        for (part, matched) in index.keys.iter().zip(&access.prefix) {
            let value = match matched {
                KeyMatch::Null => Value::Null,
                KeyMatch::Equal(expr) | KeyMatch::AnyOf(expr) => expr.eval(self)?,
            };
            match (matched, &value) {
                (KeyMatch::Equal(_) | KeyMatch::AnyOf(_), Value::Null) => keys.clear(),
                (KeyMatch::AnyOf(_), Value::Array(array)) => {
                    if keys.len() > 1 && keys.len() * array.elements.len() > MAX_RANGES {
                        break;
                    }
                    keys = extend_by_each(&keys, *part, &array.elements);
                }
                _ => {
                    for key in &mut keys {
                        key::encode(&value, part.order(), key);
                    }
                }
            }
            columns += 1;
        }
        if access.reverse {
            keys.reverse();
        }
        Ok(Prefixes { keys, columns })
    }

    /// `None` if a bound is null, or the bounds leave nothing between them.
    fn bounded_range(
        &mut self,
        prefix: &[u8],
        part: IndexKey,
        access: &IndexAccess,
    ) -> Result<Option<KeyRange>> {
        let mut range = KeyRange::prefix(prefix);
        if access.lower.is_none() && access.upper.is_none() {
            return Ok(Some(range));
        }
        let (first, last) = if part.descending {
            (&access.upper, &access.lower)
        } else {
            (&access.lower, &access.upper)
        };
        for (bound, is_start) in [(first, true), (last, false)] {
            let (value, inclusive) = match bound {
                Some(KeyBound { value, inclusive }) => match value.eval(self)? {
                    Value::Null => return Ok(None),
                    value => (value, *inclusive),
                },
                // The open end stops short of the nulls, if they lie on that side.
                None if is_start == part.nulls_first => (Value::Null, false),
                None => continue,
            };
            let mut key = prefix.to_vec();
            key::encode(&value, part.order(), &mut key);
            let edge = if is_start == inclusive {
                Some(key)
            } else {
                key::prefix_end(&key)
            };
            match (is_start, edge) {
                (true, Some(start)) => range.start = start,
                (true, None) => return Ok(None),
                (false, end) => range.end = end,
            }
        }
        let empty = range.end.as_ref().is_some_and(|end| *end <= range.start);
        Ok((!empty).then_some(range))
    }

    fn read_unique(
        &mut self,
        reading @ Reading { scan, .. }: &Reading,
        index: &Index,
        key: &[u8],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let Context { access, view, .. } = self.context;
        self.context.tick()?;
        let Some(found) = access.get(view, index_space(&scan.table, index), key)? else {
            return Ok(());
        };
        if index.is_primary() {
            return self.offer_row(reading, key, &found, consumer);
        }
        let stored = access.get(view, row_space(&scan.table), &found)?;
        let stored = stored.ok_or_else(|| dangling_entry(index))?;
        self.offer_row(reading, &found, &stored, consumer)
    }

    fn scan_rows(
        &mut self,
        reading @ Reading { scan, .. }: &Reading,
        range: KeyRange,
        reverse: bool,
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let Context { access, view, .. } = self.context;
        access.scan_batches(view, row_space(&scan.table), range, reverse, |batch| {
            batch
                .iter()
                .try_for_each(|(key, stored)| self.offer_row(reading, key, stored, consumer))
        })
    }

    fn scan_entries(
        &mut self,
        reading @ Reading { scan, .. }: &Reading,
        index: &Index,
        range: KeyRange,
        reverse: bool,
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let Context { access, view, .. } = self.context;
        let space = index_space(&scan.table, index);
        access.scan_batches(view, space, range, reverse, |entries| {
            let keys: Vec<&[u8]> = entries.iter().map(|(_, row_key)| row_key).collect();
            let rows = access.get_many(view, row_space(&scan.table), &keys)?;
            keys.iter().zip(rows).try_for_each(|(key, stored)| {
                let stored = stored.ok_or_else(|| dangling_entry(index))?;
                self.offer_row(reading, key, &stored, consumer)
            })
        })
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

/// Every prefix followed by every value, sorted and without repeats.
fn extend_by_each(
    prefixes: &[Vec<u8>],
    part: IndexKey,
    values: &[Value],
) -> SmallVec<[Vec<u8>; 1]> {
    let mut keys = SmallVec::<[Vec<u8>; 1]>::new();
    for prefix in prefixes {
        for value in values.iter().filter(|value| !value.is_null()) {
            let mut key = prefix.clone();
            key::encode(value, part.order(), &mut key);
            keys.push(key);
        }
    }
    keys.sort_unstable();
    keys.dedup();
    keys
}

fn dangling_entry(index: &Index) -> Error {
    let message = format!(
        "index \"{}\" has an entry that points to no row",
        index.name
    );
    Error::new(SqlState::INDEX_CORRUPTED, message)
}
