//! A part is an immutable set of rows with distinct keys, in memory or in a file, together with its
//! delete marks.

mod key_index;
mod marks;
pub(crate) mod ranges;
mod run;

use std::sync::Arc;

use albireo_types::{CommitTs, Result};

use crate::segment::Segment;
pub(crate) use key_index::{KeyBlock, KeyBlockBuilder, KeySpan};
pub(crate) use marks::{Bitmap, Marks};
pub(crate) use run::{Run, RunBuilder};

#[derive(Clone)]
pub(crate) struct Part {
    pub source: Source,
    pub marks: Marks,
    /// Set while a seal or a merge is replacing this part.
    pub frozen: bool,
}

#[derive(Clone)]
pub(crate) enum Source {
    Run(Arc<Run>),
    Segment(Arc<Segment>),
}

/// A time in which the row store has a version of `key` that the copy lacks.
pub(crate) struct Gap {
    pub key: Box<[u8]>,
    pub from: CommitTs,
    pub until: CommitTs,
}

impl Part {
    pub fn new(source: Source) -> Self {
        Self {
            marks: Marks::new(source.rows()),
            source,
            frozen: false,
        }
    }

    pub fn live_rows(&self) -> usize {
        self.source.rows() - self.marks.count()
    }

    pub fn run(&self) -> Option<&Arc<Run>> {
        match &self.source {
            Source::Run(run) => Some(run),
            Source::Segment(_) => None,
        }
    }

    pub fn segment(&self) -> Option<&Arc<Segment>> {
        match &self.source {
            Source::Run(_) => None,
            Source::Segment(segment) => Some(segment),
        }
    }
}

impl Source {
    pub fn rows(&self) -> usize {
        match self {
            Self::Run(run) => run.len(),
            Self::Segment(segment) => segment.description.rows,
        }
    }

    /// Column ids from this one up were not in use when the rows were written.
    pub fn width(&self) -> usize {
        match self {
            Self::Run(run) => run.width,
            Self::Segment(segment) => segment.description.width,
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Run(left), Self::Run(right)) => Arc::ptr_eq(left, right),
            (Self::Segment(left), Self::Segment(right)) => Arc::ptr_eq(left, right),
            _ => false,
        }
    }

    /// The blocks of the key index, in key order. There is at least one.
    pub fn key_spans(&self) -> &[KeySpan] {
        match self {
            Self::Run(run) => std::slice::from_ref(&run.span),
            Self::Segment(segment) => &segment.description.key_spans,
        }
    }

    pub fn key_bounds(&self) -> (&[u8], &[u8]) {
        let spans = self.key_spans();
        (&spans[0].first, &spans[spans.len() - 1].last)
    }

    pub fn key_block(&self, block: usize) -> Result<KeyBlock> {
        match self {
            Self::Run(run) => Ok(run.index.clone()),
            Self::Segment(segment) => segment.key_block(block),
        }
    }

    /// Calls `found` with the index and the row position of each of the sorted `keys` that is here.
    pub fn find(&self, keys: &[&[u8]], mut found: impl FnMut(usize, usize)) -> Result<()> {
        for (block, span) in self.key_spans().iter().enumerate() {
            let start = keys.partition_point(|key| **key < *span.first);
            let end = keys.partition_point(|key| **key <= *span.last);
            if start < end {
                let block = self.key_block(block)?;
                block.find(&keys[start..end], |index, position| {
                    found(start + index, position)
                });
            }
        }
        Ok(())
    }
}

/// The unmarked rows of some parts, in key order.
pub(crate) struct Survivors {
    pub index: KeyBlockBuilder,
    /// For each row, which part it comes from, and its position there.
    pub origins: Vec<(u32, u32)>,
    /// The marked rows that an open snapshot may still see.
    pub gaps: Vec<Gap>,
}

impl Survivors {
    pub fn of(parts: &[Part]) -> Result<Self> {
        let mut blocks = Vec::new();
        for (part_index, part) in parts.iter().enumerate() {
            if part.live_rows() > 0 || part.marks.has_recent() {
                for block in 0..part.source.key_spans().len() {
                    blocks.push((part_index, part.source.key_block(block)?));
                }
            }
        }
        let recent: Vec<_> = parts
            .iter()
            .map(|part| part.marks.recent_by_position())
            .collect();
        let mut rows = Vec::with_capacity(parts.iter().map(Part::live_rows).sum());
        let mut gaps = Vec::new();
        for (part, block) in &blocks {
            for (key, created, position) in block.iter() {
                if !parts[*part].marks.contains(position) {
                    rows.push((key, created, (*part as u32, position as u32)));
                } else if let Some(&until) = recent[*part].get(&position) {
                    gaps.push(Gap {
                        key: key.into(),
                        from: created,
                        until,
                    });
                }
            }
        }
        // The stable sort merges the parts' sorted runs.
        rows.sort_by_key(|&(key, ..)| key);
        let mut index = KeyBlockBuilder::default();
        for &(key, created, _) in &rows {
            index.push(key, created);
        }
        Ok(Self {
            index,
            origins: rows.iter().map(|&(.., origin)| origin).collect(),
            gaps,
        })
    }
}
