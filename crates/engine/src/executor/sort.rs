//! Sorting, by keys encoded so that their bytes compare as their values do.

use albireo_expr::{Expr, SortKey, VarId};
use albireo_sql::plan::Plan;
use albireo_types::key::{self, KeyOrder};
use albireo_types::{Result, Value};

use super::buffer::{Meter, RowBuffer};
use super::{Consumer, Executor, Flow};

/// A top-k sort collects at least this many rows between two trims.
const MIN_ROWS_BETWEEN_TRIMS: usize = 1024;

/// Rows with their sort keys. Equal keys stay in the order of arrival.
pub(super) struct Sorter {
    rows: RowBuffer,
    keys: Vec<u8>,
    entries: Vec<SortEntry>,
    meter: Meter,
}

#[derive(Clone, Copy)]
struct SortEntry {
    /// The key's first bytes, which settle most comparisons without a jump to the rest.
    head: u128,
    start: usize,
    end: usize,
    row: usize,
}

impl Sorter {
    pub fn push(&mut self, key: &[u8], row: impl IntoIterator<Item = Value>) -> Result<()> {
        let mut head = [0; size_of::<u128>()];
        let shared = key.len().min(head.len());
        head[..shared].copy_from_slice(&key[..shared]);
        self.entries.push(SortEntry {
            head: u128::from_be_bytes(head),
            start: self.keys.len(),
            end: self.keys.len() + key.len(),
            row: self.rows.len(),
        });
        self.keys.extend_from_slice(key);
        self.meter.add(key.len() + size_of::<SortEntry>())?;
        self.rows.push(row)
    }

    /// Gives each key and row in order.
    pub fn sorted(&mut self) -> impl Iterator<Item = (&[u8], &[Value])> {
        let key = |entry: &SortEntry| &self.keys[entry.start..entry.end];
        self.entries.sort_unstable_by(|a, b| {
            a.head
                .cmp(&b.head)
                .then_with(|| key(a).cmp(key(b)))
                .then(a.row.cmp(&b.row))
        });
        self.entries.iter().map(|entry| {
            let key = &self.keys[entry.start..entry.end];
            (key, self.rows.row(entry.row))
        })
    }
}

impl<'a> Executor<'a> {
    pub(super) fn sort(
        &mut self,
        input: &'a Plan,
        keys: &[SortKey],
        keep: Option<&Expr>,
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let keep = keep.map(|keep| keep.eval(self)).transpose()?;
        let keep = keep.and_then(|keep| usize::try_from(keep.as_int()?).ok());
        let keep = keep.unwrap_or(usize::MAX);
        let trim_at = keep.saturating_add(keep.max(MIN_ROWS_BETWEEN_TRIMS));

        let mut sorter = self.sorter(&input.output);
        // The last key among the best rows so far: one that is not below it cannot make the result.
        let mut threshold: Option<Vec<u8>> = None;
        let mut key = Vec::new();
        self.run(input, &mut |this| {
            key.clear();
            for part in keys {
                this.encode_key(&part.expr, part.order, &mut key)?;
            }
            if threshold
                .as_ref()
                .is_some_and(|threshold| key >= *threshold)
            {
                return Ok(());
            }
            sorter.push(&key, this.copies(&input.output))?;
            if sorter.rows.len() >= trim_at {
                let mut best = this.sorter(&input.output);
                let mut last: &[u8] = &[];
                for (key, row) in sorter.sorted().take(keep) {
                    best.push(key, row.iter().cloned())?;
                    last = key;
                }
                threshold = Some(last.to_vec());
                sorter = best;
            }
            Ok(())
        })?;

        for (_, row) in sorter.sorted().take(keep) {
            self.context.tick()?;
            self.set_all(&input.output, row);
            consumer(self)?;
        }
        Ok(())
    }

    pub(super) fn sorter(&self, vars: &[VarId]) -> Sorter {
        Sorter {
            rows: self.buffer(vars.len()),
            keys: Vec::new(),
            entries: Vec::new(),
            meter: Meter::new(self.context.engine().database.memory()),
        }
    }

    pub(super) fn encode_key(
        &mut self,
        expr: &Expr,
        order: KeyOrder,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        key::encode(&expr.eval(self)?, order, out);
        Ok(())
    }
}
