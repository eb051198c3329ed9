//! Sizes and limits.

use std::time::Duration;

/// Dictionary codes have 16 bits.
const MAX_MORSEL_ROWS: usize = 1 << 16;

/// Sizes and limits of a [`ColumnStore`](crate::ColumnStore).
#[derive(Clone, Debug)]
pub struct ColumnSettings {
    /// The rows in a Parquet row group, which is the unit of pruning, caching and parallel work. At
    /// most 65,536.
    pub morsel_rows: usize,
    pub segment_rows: usize,
    /// The encoded rows that one segment may hold. Writing one takes about three times as much
    /// memory.
    pub segment_bytes: usize,
    /// This many changes to a table seal its tail.
    pub seal_rows: usize,
    /// Fewer changes are sealed after this long, so that quiet tables hold no rows in memory.
    pub seal_after: Duration,
    /// For all stores of a node together.
    pub cache_bytes: usize,
    /// Whether a thread seals and merges. Without it, only scans and explicit calls do.
    pub background: bool,
}

impl Default for ColumnSettings {
    fn default() -> Self {
        Self {
            morsel_rows: MAX_MORSEL_ROWS,
            segment_rows: 1 << 20,
            segment_bytes: 64 << 20,
            seal_rows: 1 << 15,
            seal_after: Duration::from_secs(60),
            cache_bytes: 1 << 30,
            background: true,
        }
    }
}

impl ColumnSettings {
    /// Gives the column copy its share of a node's memory.
    pub fn for_memory(node_bytes: usize) -> Self {
        Self {
            segment_bytes: (node_bytes / 64).clamp(1 << 20, 64 << 20),
            cache_bytes: node_bytes / 3,
            ..Self::default()
        }
    }

    /// Scales all row limits together. Tiny ones make sealing and merging frequent.
    pub fn with_segment_rows(segment_rows: usize) -> Self {
        let default = Self::default();
        Self {
            segment_rows,
            morsel_rows: (segment_rows / 4).min(default.morsel_rows),
            seal_rows: (segment_rows / 8).min(default.seal_rows),
            ..default
        }
    }

    pub(crate) fn clamped(self) -> Self {
        Self {
            morsel_rows: self.morsel_rows.clamp(1, MAX_MORSEL_ROWS),
            segment_rows: self.segment_rows.clamp(1, 1 << 30),
            segment_bytes: self.segment_bytes.max(1),
            seal_rows: self.seal_rows.max(1),
            ..self
        }
    }

    /// Wide rows seal a tail before it has `seal_rows` of them.
    pub(crate) fn seal_bytes(&self) -> usize {
        self.segment_bytes.div_ceil(4)
    }
}
