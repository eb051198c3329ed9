//! The running states of one aggregate, for all groups.

use std::any::Any;
use std::cmp::Ordering;
use std::sync::Arc;

use albireo_expr::{Accumulator, AggregateCall};
use albireo_types::column::{Layout, Reader};
use albireo_types::{Error, Result, SqlState, Type, Value, compare_floats};
use arrow::array::{ArrayRef, AsArray, ByteView, Float64Array, StringViewArray};
use arrow::datatypes::Float64Type;

use super::groups::Groups;
use crate::data::{Chunk, Column, Lane, Range, Shape};
use crate::environment::RunEnvironment;

/// `count` is the number of groups so far.
pub trait States: Any + Send {
    /// `groups` has the group of each row of `arguments`.
    fn update(&mut self, groups: &[u32], count: usize, arguments: &Chunk) -> Result<()>;

    /// `other` is of the same type, and `groups` has the group here of each of its groups.
    fn merge(&mut self, other: &dyn States, groups: &[u32], count: usize) -> Result<()>;

    fn finish(self: Box<Self>, count: usize) -> Result<ArrayRef>;

    fn bytes(&self) -> usize;
}

pub type NewStates = Arc<dyn Fn() -> Box<dyn States> + Send + Sync>;

pub(super) fn same_type<T: States>(other: &dyn States) -> Result<&T> {
    (other as &dyn Any)
        .downcast_ref()
        .ok_or_else(|| Error::internal("merging unlike aggregates"))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fold {
    Count,
    Sum,
    Min,
    Max,
}

/// Folds integers that are not null into a 64- or 128-bit `layout`, which must hold any result.
pub fn integer_states(fold: Fold, layout: Layout) -> NewStates {
    fn new<T: Lane>(fold: Fold, layout: Layout) -> NewStates {
        Arc::new(move || {
            Box::new(Integers::<T> {
                states: Vec::new(),
                fold,
                layout,
            })
        })
    }
    match layout {
        Layout::Decimal128 { .. } => new::<i128>(fold, layout),
        _ => new::<i64>(fold, layout),
    }
}

struct Integers<T> {
    states: Vec<T>,
    fold: Fold,
    layout: Layout,
}

#[inline]
fn fold_into<S: Copy, V: Copy>(
    states: &mut [S],
    groups: &[u32],
    values: &[V],
    step: impl Fn(S, V) -> S,
) {
    if let [only] = states {
        *only = values
            .iter()
            .fold(*only, |state, &value| step(state, value));
        return;
    }
    for (&group, &value) in groups.iter().zip(values) {
        let state = &mut states[group as usize];
        *state = step(*state, value);
    }
}

/// With few groups each addition would wait for the one before, so neighbouring rows get separate sums.
#[inline]
fn add_into<T: Lane, V: Copy>(sums: &mut [T], groups: &[u32], values: &[V], term: impl Fn(V) -> T) {
    const WAYS: usize = 4;
    const FEW: usize = 32;
    let mut done = 0;
    if (2..=FEW).contains(&sums.len()) {
        let mut partial = [[T::ZERO; FEW]; WAYS];
        for (groups, values) in groups
            .as_chunks::<WAYS>()
            .0
            .iter()
            .zip(values.as_chunks::<WAYS>().0)
        {
            for way in 0..WAYS {
                let sum = &mut partial[way][groups[way] as usize % FEW];
                *sum = sum.add_wrapping(term(values[way]));
            }
        }
        for (group, sum) in sums.iter_mut().enumerate() {
            *sum = partial
                .iter()
                .fold(*sum, |sum, way| sum.add_wrapping(way[group]));
        }
        done = values.len() / WAYS * WAYS;
    }
    fold_into(sums, &groups[done..], &values[done..], |sum, value| {
        sum.add_wrapping(term(value))
    });
}

impl<T: Lane> Integers<T> {
    fn grow(&mut self, count: usize) {
        let start = match self.fold {
            Fold::Count | Fold::Sum => T::ZERO,
            Fold::Min => T::MAX_TOTAL_ORDER,
            Fold::Max => T::MIN_TOTAL_ORDER,
        };
        self.states.resize(count, start);
    }

    fn combine<V: Lane>(&mut self, groups: &[u32], values: &[V]) {
        let states = &mut self.states;
        let widen = |value: V| T::wrap(value.wide());
        match self.fold {
            Fold::Count | Fold::Sum => add_into(states, groups, values, widen),
            Fold::Min => fold_into(states, groups, values, |a, b| a.min(widen(b))),
            Fold::Max => fold_into(states, groups, values, |a, b| a.max(widen(b))),
        }
    }
}

impl<T: Lane> States for Integers<T> {
    fn update(&mut self, groups: &[u32], count: usize, arguments: &Chunk) -> Result<()> {
        self.grow(count);
        match arguments.columns.first() {
            Some(column) if self.fold != Fold::Count => match i128::view(&column.entries) {
                Some(_) => self.combine(groups, &column.integers::<i128>()),
                None => self.combine(groups, &column.integers::<i64>()),
            },
            _ => add_into(&mut self.states, groups, groups, |_| T::ONE),
        }
        Ok(())
    }

    fn merge(&mut self, other: &dyn States, groups: &[u32], count: usize) -> Result<()> {
        self.grow(count);
        self.combine(groups, &same_type::<Self>(other)?.states);
        Ok(())
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.grow(count);
        Ok(T::array(self.states, None, self.layout))
    }

    fn bytes(&self) -> usize {
        self.states.capacity() * size_of::<T>()
    }
}

/// The sum, least or greatest of doubles that are not null.
pub fn float_states(fold: Fold) -> NewStates {
    Arc::new(move || {
        Box::new(Floats {
            states: Vec::new(),
            fold,
        })
    })
}

struct Floats {
    states: Vec<f64>,
    fold: Fold,
}

impl Floats {
    fn combine(&mut self, groups: &[u32], count: usize, values: &[f64]) -> Result<()> {
        let start = match self.fold {
            Fold::Count | Fold::Sum => -0.0,
            Fold::Min => f64::NAN,
            Fold::Max => f64::NEG_INFINITY,
        };
        self.states.resize(count, start);
        let states = &mut self.states;
        let overflow = std::cell::Cell::new(false);
        // Of two equal values, PostgreSQL keeps the later.
        match self.fold {
            Fold::Count | Fold::Sum => fold_into(states, groups, values, |a, b| {
                let sum = a + b;
                if sum.is_infinite() && a.is_finite() && b.is_finite() {
                    overflow.set(true);
                }
                sum
            }),
            Fold::Min => fold_into(states, groups, values, |a, b| {
                if compare_floats(a, b).is_lt() { a } else { b }
            }),
            Fold::Max => fold_into(states, groups, values, |a, b| {
                if compare_floats(a, b).is_gt() { a } else { b }
            }),
        }
        if overflow.get() {
            return Err(Error::new(
                SqlState::NUMERIC_VALUE_OUT_OF_RANGE,
                "value out of range: overflow",
            ));
        }
        Ok(())
    }
}

impl States for Floats {
    fn update(&mut self, groups: &[u32], count: usize, arguments: &Chunk) -> Result<()> {
        let values = arguments.columns[0].flat()?;
        self.combine(groups, count, values.as_primitive::<Float64Type>().values())
    }

    fn merge(&mut self, other: &dyn States, groups: &[u32], count: usize) -> Result<()> {
        self.combine(groups, count, &same_type::<Self>(other)?.states)
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.combine(&[], count, &[])?;
        Ok(Arc::new(Float64Array::from(self.states)))
    }

    fn bytes(&self) -> usize {
        self.states.capacity() * size_of::<f64>()
    }
}

/// The least or greatest of strings that are not null.
pub fn text_states(fold: Fold) -> NewStates {
    Arc::new(move || {
        Box::new(Texts {
            states: Vec::new(),
            heap_bytes: 0,
            wanted: if fold == Fold::Min {
                Ordering::Less
            } else {
                Ordering::Greater
            },
        })
    })
}

struct Texts {
    /// Each with its first bytes, which settle most comparisons.
    states: Vec<Option<(u32, String)>>,
    heap_bytes: usize,
    wanted: Ordering,
}

impl Texts {
    #[inline]
    fn offer<'a>(&mut self, group: u32, prefix: u32, text: impl Fn() -> &'a str) {
        let state = &mut self.states[group as usize];
        let order = |(best_prefix, best): &(u32, String)| {
            prefix.cmp(best_prefix).then_with(|| text().cmp(best))
        };
        if state.as_ref().is_none_or(|best| order(best) == self.wanted) {
            self.heap_bytes += text().len();
            self.heap_bytes -= state
                .replace((prefix, text().into()))
                .map_or(0, |(_, old)| old.len());
        }
    }
}

impl States for Texts {
    fn update(&mut self, groups: &[u32], count: usize, arguments: &Chunk) -> Result<()> {
        self.states.resize(count, None);
        let Column { entries, picks } = &arguments.columns[0];
        let texts = entries.as_string_view();
        for (row, &group) in groups.iter().enumerate() {
            let entry = picks.as_ref().map_or(row, |picks| picks[row] as usize);
            let prefix = ByteView::from(texts.views()[entry]).prefix.swap_bytes();
            self.offer(group, prefix, || texts.value(entry));
        }
        Ok(())
    }

    fn merge(&mut self, other: &dyn States, groups: &[u32], count: usize) -> Result<()> {
        self.states.resize(count, None);
        for (state, &group) in same_type::<Self>(other)?.states.iter().zip(groups) {
            if let Some((prefix, text)) = state {
                self.offer(group, *prefix, || text);
            }
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.states.resize(count, None);
        let texts = self
            .states
            .iter()
            .map(|state| state.as_ref().map_or("", |(_, text)| text));
        Ok(Arc::new(StringViewArray::from_iter_values(texts)))
    }

    fn bytes(&self) -> usize {
        self.states.capacity() * size_of::<Option<(u32, String)>>() + self.heap_bytes
    }
}

/// Any aggregate, by its accumulator in `expr`. Merging feeds one's results to the other, which is right
/// only for the likes of `min` and `sum`.
pub fn general_states(
    call: AggregateCall,
    types: Vec<Type>,
    environment: Arc<RunEnvironment>,
) -> NewStates {
    let call = Arc::new(call);
    Arc::new(move || {
        Box::new(General {
            states: Vec::new(),
            heap_bytes: 0,
            call: call.clone(),
            types: types.clone(),
            environment: environment.clone(),
        })
    })
}

struct General {
    states: Vec<Box<dyn Accumulator>>,
    heap_bytes: usize,
    call: Arc<AggregateCall>,
    types: Vec<Type>,
    environment: Arc<RunEnvironment>,
}

impl General {
    /// A guess at the size of an accumulator itself.
    const STATE_BYTES: usize = 96;

    fn grow(&mut self, count: usize) {
        self.states.resize_with(count, || self.call.accumulator());
    }

    fn add(&mut self, group: u32, values: &[Value]) -> Result<()> {
        let state = &mut self.states[group as usize];
        let before = state.heap_size();
        state.update(values, &*self.environment)?;
        self.heap_bytes = (self.heap_bytes + state.heap_size()).saturating_sub(before);
        Ok(())
    }
}

impl States for General {
    fn update(&mut self, groups: &[u32], count: usize, arguments: &Chunk) -> Result<()> {
        self.grow(count);
        let columns = arguments.columns.iter().zip(&self.types);
        let readers = columns
            .map(|(column, ty)| Reader::new(&column.flat()?, *ty))
            .collect::<Result<Vec<_>>>()?;
        let mut values = vec![Value::Null; readers.len()];
        for (row, &group) in groups.iter().enumerate() {
            for (value, reader) in values.iter_mut().zip(&readers) {
                *value = reader.value(row)?;
            }
            self.add(group, &values)?;
        }
        Ok(())
    }

    fn merge(&mut self, other: &dyn States, groups: &[u32], count: usize) -> Result<()> {
        self.grow(count);
        for (state, &group) in same_type::<Self>(other)?.states.iter().zip(groups) {
            self.add(group, &[state.finish(&*self.environment)?])?;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.grow(count);
        let results = self
            .states
            .into_iter()
            .map(|state| state.finish(&*self.environment));
        Shape::of_type(self.call.ty).build(&results.collect::<Result<Vec<_>>>()?)
    }

    fn bytes(&self) -> usize {
        self.states.len() * Self::STATE_BYTES + self.heap_bytes
    }
}

/// Collects the distinct pairs of group and value, and runs `inner` over them at the end. `rows` and `groups`
/// are estimates.
pub fn distinct_states(inner: NewStates, value: Shape, rows: f64, groups: f64) -> NewStates {
    let group = Shape::integer(Type::INT8, Range::new(0, u32::MAX.into())).with_nulls(false);
    Arc::new(move || {
        Box::new(Distinct {
            pairs: Groups::using_share(&[group, value], rows, groups / (f64::from(u32::MAX) + 1.0)),
            inner: inner.clone(),
        })
    })
}

struct Distinct {
    pairs: Groups,
    inner: NewStates,
}

impl Distinct {
    fn insert(&mut self, values: Column, groups: Vec<i64>) -> Result<()> {
        let rows = groups.len();
        let groups = i64::array(groups, None, Layout::Int64).into();
        self.pairs.assign(&Chunk::new(vec![groups, values], rows))?;
        Ok(())
    }
}

impl States for Distinct {
    fn update(&mut self, groups: &[u32], _: usize, arguments: &Chunk) -> Result<()> {
        self.insert(
            arguments.columns[0].clone(),
            groups.iter().map(|&group| group.into()).collect(),
        )
    }

    fn merge(&mut self, other: &dyn States, groups: &[u32], _: usize) -> Result<()> {
        for pairs in same_type::<Self>(other)?.pairs.keys() {
            let groups = pairs.columns[0].map_integers(|group: i64| groups[group as usize].into());
            self.insert(pairs.columns[1].clone(), groups)?;
        }
        Ok(())
    }

    fn finish(self: Box<Self>, count: usize) -> Result<ArrayRef> {
        let mut states = (self.inner)();
        for mut pairs in self.pairs.into_keys() {
            let groups = pairs.columns[0].map_integers(|group: i64| group as u32);
            pairs.columns.remove(0);
            states.update(&groups, count, &pairs)?;
        }
        states.finish(count)
    }

    fn bytes(&self) -> usize {
        self.pairs.bytes()
    }
}
