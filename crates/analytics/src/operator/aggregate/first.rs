//! `any_value`, in any layout: the first value that each group sees.

use std::sync::Arc;

use albireo_types::Result;
use arrow::array::{ArrayRef, new_null_array};

use super::states::{NewStates, States, same_type};
use crate::data::{Chunk, Column, Shape, gather};

/// The values must not be null.
pub fn first_states(shape: Shape) -> NewStates {
    Arc::new(move || {
        let null = new_null_array(&shape.layout.data_type(), 1);
        Box::new(Firsts {
            positions: Vec::new(),
            values: vec![Chunk::new(vec![null.into()], 1)],
            owners: Vec::new(),
            value_bytes: 0,
            shape,
        })
    })
}

struct Firsts {
    /// Where each group's value is among `values`, which start with a null.
    positions: Vec<u32>,
    values: Vec<Chunk>,
    /// The group of each value after the null.
    owners: Vec<u32>,
    value_bytes: usize,
    shape: Shape,
}

impl States for Firsts {
    fn update(&mut self, groups: &[u32], count: usize, arguments: &Chunk) -> Result<()> {
        self.positions.resize(count, 0);
        let mut rows = Vec::new();
        for (row, &group) in groups.iter().enumerate() {
            if self.positions[group as usize] == 0 {
                self.owners.push(group);
                self.positions[group as usize] = self.owners.len() as u32;
                rows.push(row as u32);
            }
        }
        if !rows.is_empty() {
            let values = arguments.select(&rows.into()).compact()?;
            self.value_bytes += values.bytes();
            self.values.push(values);
        }
        Ok(())
    }

    fn merge(&mut self, other: &dyn States, groups: &[u32], count: usize) -> Result<()> {
        let other = same_type::<Self>(other)?;
        let mut start = 0;
        for values in &other.values[1..] {
            self.update(
                &gather(groups, &other.owners[start..start + values.rows]),
                count,
                values,
            )?;
            start += values.rows;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.positions.resize(count, 0);
        let values = Chunk::concatenate(&self.values, &[self.shape])?;
        Column::picked(values.columns[0].flat()?, self.positions.into()).flat()
    }

    fn bytes(&self) -> usize {
        self.value_bytes + size_of::<u32>() * (self.positions.capacity() + self.owners.capacity())
    }
}
