//! Aggregates that keep their whole input: strings, arrays, percentiles and the mode.

use albireo_types::{Error, Result, SqlState, Type, Value};
use itertools::Itertools;

use super::Accumulator;
use super::AggregateKind::Other;
use crate::Environment;
use crate::functions::{array, check_size};
use crate::registry::Parameter::{Array, Element, Exact, NonArray};
use crate::registry::{Registry, Signature};

pub fn register(registry: &mut Registry) {
    for ty in [Type::TEXT, Type::BYTEA] {
        let empty = Joined {
            is_text: ty == Type::TEXT,
            bytes: None,
        };
        registry.aggregate("string_agg", Other, Signature::exact(&[ty, ty], ty), empty);
    }
    for (parameter, stacks) in [(NonArray, false), (Array, true)] {
        let empty = Gathered {
            stacks,
            items: Items::default(),
        };
        registry.aggregate(
            "array_agg",
            Other,
            Signature::new(&[parameter], Array),
            empty,
        );
    }

    let mut ordered_set = |name, signature, pick: Pick| {
        let empty = OrderedSet {
            pick,
            direct: Value::Null,
            items: Items::default(),
        };
        registry
            .aggregate(name, Other, signature, empty)
            .ordered_set = true;
    };
    ordered_set("mode", Signature::new(&[Element], Element), |items, _| {
        Ok(mode(items))
    });
    let (fraction, fractions) = (Type::FLOAT8, Type::FLOAT8.array_of());
    for (direct, result) in [(fraction, Element), (fractions, Array)] {
        let signature = Signature::new(&[Exact(direct), Element], result);
        ordered_set("percentile_disc", signature, |items, at| {
            percentiles(items, at, discrete)
        });
    }
    for ty in [Type::FLOAT8, Type::INTERVAL] {
        for (direct, result) in [(fraction, ty), (fractions, ty.array_of())] {
            let signature = Signature::exact(&[direct, ty], result);
            ordered_set("percentile_cont", signature, |items, at| {
                percentiles(items, at, continuous)
            });
        }
    }
}

#[derive(Clone)]
struct Joined {
    is_text: bool,
    bytes: Option<Vec<u8>>,
}

fn bytes_of(value: &Value) -> Option<&[u8]> {
    value.as_str().map(str::as_bytes).or(value.as_bytes())
}

impl Accumulator for Joined {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        if let Some(next) = bytes_of(&values[0]) {
            let separator = bytes_of(&values[1])
                .filter(|_| self.bytes.is_some())
                .unwrap_or_default();
            let bytes = self.bytes.get_or_insert_default();
            check_size(bytes.len() + separator.len() + next.len())?;
            bytes.extend_from_slice(separator);
            bytes.extend_from_slice(next);
        }
        Ok(())
    }

    fn finish(&self, _: &dyn Environment) -> Result<Value> {
        match &self.bytes {
            None => Ok(Value::Null),
            Some(bytes) if self.is_text => str::from_utf8(bytes)
                .map(Value::text)
                .map_err(Error::internal),
            Some(bytes) => Ok(Value::bytea(bytes)),
        }
    }

    fn heap_size(&self) -> usize {
        self.bytes.as_ref().map_or(0, Vec::capacity)
    }
}

#[derive(Clone, Default)]
struct Items {
    values: Vec<Value>,
    bytes: usize,
}

impl Items {
    fn push(&mut self, value: &Value) {
        self.bytes += value.heap_size();
        self.values.push(value.clone());
    }

    fn heap_size(&self) -> usize {
        self.values.capacity() * size_of::<Value>() + self.bytes
    }
}

#[derive(Clone)]
struct Gathered {
    /// Whether the items are arrays.
    stacks: bool,
    items: Items,
}

impl Gathered {
    fn check_stackable(&self, item: &Value) -> Result<()> {
        let first = self.items.values.first().and_then(Value::as_array);
        let (state, what) = match (item.as_array(), first) {
            (None, _) => (SqlState::NULL_VALUE_NOT_ALLOWED, "null arrays"),
            (Some(next), None) if next.elements.is_empty() => {
                (SqlState::ARRAY_SUBSCRIPT_ERROR, "empty arrays")
            }
            (Some(next), Some(first)) if next.dimensions != first.dimensions => (
                SqlState::ARRAY_SUBSCRIPT_ERROR,
                "arrays of different dimensionality",
            ),
            _ => return Ok(()),
        };
        Err(Error::new(state, format!("cannot accumulate {what}")))
    }
}

impl Accumulator for Gathered {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        if self.stacks {
            self.check_stackable(&values[0])?;
        }
        self.items.push(&values[0]);
        array::check_length(self.items.values.len())
    }

    fn finish(&self, _: &dyn Environment) -> Result<Value> {
        match &self.items.values[..] {
            [] => Ok(Value::Null),
            items if self.stacks => array::stack(items).map(Value::from),
            items => Ok(Value::array(items.to_vec())),
        }
    }

    fn heap_size(&self) -> usize {
        self.items.heap_size()
    }
}

/// From the sorted values, of which there is at least one, and the direct argument.
type Pick = fn(&[Value], &Value) -> Result<Value>;

#[derive(Clone)]
struct OrderedSet {
    pick: Pick,
    direct: Value,
    items: Items,
}

impl Accumulator for OrderedSet {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        if let [direct, _] = values {
            self.direct = direct.clone();
        }
        if let Some(value) = values.last().filter(|value| !value.is_null()) {
            self.items.push(value);
        }
        Ok(())
    }

    fn finish(&self, _: &dyn Environment) -> Result<Value> {
        match &self.items.values[..] {
            [] => Ok(Value::Null),
            items => (self.pick)(items, &self.direct),
        }
    }

    fn heap_size(&self) -> usize {
        self.items.heap_size()
    }
}

/// The first of the most frequent values.
fn mode(items: &[Value]) -> Value {
    let runs = items.iter().dedup_with_count();
    let longest = runs.min_by_key(|&(count, _)| std::cmp::Reverse(count));
    longest.map(|(_, value)| value.clone()).unwrap_or_default()
}

fn percentiles(
    items: &[Value],
    at: &Value,
    pick: fn(&[Value], f64) -> Result<Value>,
) -> Result<Value> {
    match *at {
        Value::Array(ref fractions) => fractions
            .try_map(|at| percentiles(items, at, pick))
            .map(Value::from),
        Value::Float(fraction @ 0.0..=1.0) => pick(items, fraction),
        Value::Float(fraction) => Err(Error::new(
            SqlState::NUMERIC_VALUE_OUT_OF_RANGE,
            format!("percentile value {fraction} is not between 0 and 1"),
        )),
        _ => Ok(Value::Null),
    }
}

fn discrete(items: &[Value], fraction: f64) -> Result<Value> {
    let rank = (fraction * items.len() as f64).ceil() as usize;
    Ok(items[rank.saturating_sub(1)].clone())
}

fn continuous(items: &[Value], fraction: f64) -> Result<Value> {
    let position = fraction * (items.len() - 1) as f64;
    let share = position.fract();
    match (&items[position as usize], &items[position.ceil() as usize]) {
        (&Value::Float(low), &Value::Float(high)) if share > 0.0 => {
            Ok(Value::Float(low + share * (high - low)))
        }
        (&Value::Interval(low), &Value::Interval(high)) if share > 0.0 => Ok(high
            .checked_sub(low)?
            .checked_mul(share)?
            .checked_add(low)?
            .into()),
        (exact, _) => Ok(exact.clone()),
    }
}
