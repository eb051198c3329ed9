//! Sums and averages of `numeric`s that have no decimal layout.

use std::sync::Arc;

use albireo_expr::aggregate::average;
use albireo_types::column::Reader;
use albireo_types::{Numeric, Result, Type, Value};
use arrow::array::ArrayRef;
use arrow::buffer::NullBuffer;

use super::states::{NewStates, States, same_type};
use crate::data::{Chunk, Shape};

/// What the arguments are.
#[derive(Clone, Copy)]
pub enum Terms {
    Numbers,
    /// Two decimals of these scales, whose quotients are then never stored.
    Quotients(u8, u8),
}

pub fn exact_states(terms: Terms, averages: bool) -> NewStates {
    Arc::new(move || {
        Box::new(Sums {
            states: Vec::new(),
            terms,
            averages,
        })
    })
}

struct Sums {
    /// Each with its count.
    states: Vec<(Numeric, i64)>,
    terms: Terms,
    averages: bool,
}

impl Sums {
    #[inline]
    fn add(&mut self, group: u32, term: &Numeric, count: i64) -> Result<()> {
        let state = &mut self.states[group as usize];
        *state = (state.0.checked_add(term)?, state.1 + count);
        Ok(())
    }
}

impl States for Sums {
    fn update(&mut self, groups: &[u32], count: usize, arguments: &Chunk) -> Result<()> {
        self.states.resize_with(count, Default::default);
        let first = &arguments.columns[0];
        let Terms::Quotients(dividend_scale, divisor_scale) = self.terms else {
            let reader = Reader::new(&first.entries, Type::NUMERIC)?;
            for (row, &group) in groups.iter().enumerate() {
                let entry = first
                    .picks
                    .as_ref()
                    .map_or(row, |picks| picks[row] as usize);
                if let Value::Numeric(term) = reader.value(entry)? {
                    self.add(group, &term, 1)?;
                }
            }
            return Ok(());
        };
        let second = &arguments.columns[1];
        let nulls = NullBuffer::union(first.nulls().as_ref(), second.nulls().as_ref());
        let (dividends, divisors) = (first.integers::<i128>(), second.integers::<i128>());
        for (row, &group) in groups.iter().enumerate() {
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                let dividend = Numeric::from_scaled(dividends[row], dividend_scale.into());
                let divisor = Numeric::from_scaled(divisors[row], divisor_scale.into());
                self.add(group, &dividend.checked_div(&divisor)?, 1)?;
            }
        }
        Ok(())
    }

    fn merge(&mut self, other: &dyn States, groups: &[u32], count: usize) -> Result<()> {
        self.states.resize_with(count, Default::default);
        let mut states = same_type::<Self>(other)?.states.iter().zip(groups);
        states.try_for_each(|((sum, count), &group)| self.add(group, sum, *count))
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.states.resize_with(count, Default::default);
        let results = self.states.into_iter().map(|(sum, count)| match count {
            0 => Ok(Value::Null),
            _ if self.averages => average(&sum, count).map(Value::from),
            _ => Ok(sum.into()),
        });
        Shape::of_type(Type::NUMERIC).build(&results.collect::<Result<Vec<_>>>()?)
    }

    fn bytes(&self) -> usize {
        self.states.capacity() * size_of::<(Numeric, i64)>()
    }
}
