//! `percentile_cont` and `percentile_disc` of numbers, by selection and not by sorting.

use std::sync::Arc;

use albireo_types::column::Layout;
use albireo_types::{Result, canonical_float};
use arrow::array::{ArrayRef, AsArray, Float64Array};
use arrow::datatypes::Float64Type;

use super::states::{NewStates, States, same_type};
use crate::data::{Chunk, Lane};

#[derive(Clone, Copy)]
pub struct Percentile {
    /// From 0 to 1.
    pub fraction: f64,
    /// Only doubles are interpolated.
    pub continuous: bool,
    pub descending: bool,
    /// Of the result: doubles, or integers of 64 bits.
    pub layout: Layout,
}

/// The values must not be null.
pub fn percentile_states(percentile: Percentile) -> NewStates {
    Arc::new(move || {
        Box::new(Collected {
            percentile,
            groups: Vec::new(),
            values: 0,
        })
    })
}

struct Collected {
    percentile: Percentile,
    /// Doubles are held as integers of the same order.
    groups: Vec<Vec<i64>>,
    values: usize,
}

/// Between a double's bits and an integer that sorts like it, in either direction.
fn flip_if_negative(bits: i64) -> i64 {
    if bits < 0 { bits ^ i64::MAX } else { bits }
}

impl Percentile {
    /// The value that has this position in the order.
    fn nth(self, values: &mut [i64], position: usize) -> i64 {
        let position = if self.descending {
            values.len() - 1 - position
        } else {
            position
        };
        *values.select_nth_unstable(position).1
    }

    fn discrete(self, values: &mut [i64]) -> i64 {
        let rank = (self.fraction * values.len() as f64).ceil() as usize;
        self.nth(values, rank.saturating_sub(1))
    }

    fn of_floats(self, values: &mut [i64]) -> f64 {
        let float = |value: i64| f64::from_bits(flip_if_negative(value).cast_unsigned());
        if !self.continuous {
            return float(self.discrete(values));
        }
        let position = self.fraction * (values.len() - 1) as f64;
        let low = float(self.nth(values, position as usize));
        match position.fract() {
            0.0 => low,
            share => low + share * (float(self.nth(values, position as usize + 1)) - low),
        }
    }
}

impl States for Collected {
    fn update(&mut self, groups: &[u32], count: usize, arguments: &Chunk) -> Result<()> {
        let column = &arguments.columns[0];
        let values = match self.percentile.layout {
            Layout::Float64 => {
                let one_nan = |value: f64| {
                    if value.is_nan() {
                        canonical_float(value)
                    } else {
                        value
                    }
                };
                let floats = column.flat()?;
                let floats = floats.as_primitive::<Float64Type>().values().iter();
                floats
                    .map(|&value| flip_if_negative(one_nan(value).to_bits().cast_signed()))
                    .collect()
            }
            _ => column.integers::<i64>(),
        };
        self.groups.resize_with(count, Vec::new);
        for (&group, &value) in groups.iter().zip(values.iter()) {
            self.groups[group as usize].push(value);
        }
        self.values += values.len();
        Ok(())
    }

    fn merge(&mut self, other: &dyn States, groups: &[u32], count: usize) -> Result<()> {
        let other = same_type::<Self>(other)?;
        self.groups.resize_with(count, Vec::new);
        for (values, &group) in other.groups.iter().zip(groups) {
            self.groups[group as usize].extend(values);
        }
        self.values += other.values;
        Ok(())
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        let percentile = self.percentile;
        self.groups.resize_with(count, Vec::new);
        let present = self
            .groups
            .iter()
            .map(|values| !values.is_empty())
            .collect();
        let groups = self
            .groups
            .iter_mut()
            .map(|values| Some(values).filter(|values| !values.is_empty()));
        Ok(match percentile.layout {
            Layout::Float64 => {
                let results =
                    groups.map(|values| values.map_or(0.0, |values| percentile.of_floats(values)));
                Arc::new(Float64Array::new(results.collect(), Some(present)))
            }
            layout => {
                let results =
                    groups.map(|values| values.map_or(0, |values| percentile.discrete(values)));
                i64::array(results.collect(), Some(present), layout)
            }
        })
    }

    /// A vector may be half empty.
    fn bytes(&self) -> usize {
        self.groups.capacity() * size_of::<Vec<i64>>() + 2 * self.values * size_of::<i64>()
    }
}
