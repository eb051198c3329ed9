//! Comparisons and IN.

use std::sync::Arc;

use albireo_expr::{CompareOp, ValueSet};
use albireo_types::column::{Layout, Reader};
use albireo_types::{Result, Value, trim_padding};
use arrow::array::{Array, AsArray, BooleanArray, Datum, Scalar};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::kernels::cmp;
use arrow::error::ArrowError;
use hashbrown::HashSet;

use super::quotient::Rounding;
use super::{Compiled, Kernel, booleans};
use crate::data::{Chunk, Column, Lane, Range, Shape, bits, power_of_ten, with_integers};
use crate::key_set::KeySet;

type Comparison = fn(&dyn Datum, &dyn Datum) -> Result<BooleanArray, ArrowError>;

pub fn ordered(op: CompareOp, left: &Compiled, right: &Compiled) -> Result<Compiled> {
    let is_constant = |side: &Compiled| matches!(side.kernel, Kernel::Constant(_));
    if is_constant(left) && !is_constant(right) {
        return ordered(op.flipped(), right, left);
    }
    if let Some(compiled) = with_bound(op, left, right) {
        return Ok(compiled);
    }
    let comparison = match op {
        CompareOp::Eq => cmp::eq,
        CompareOp::NotEq => cmp::neq,
        CompareOp::Lt => cmp::lt,
        CompareOp::LtEq => cmp::lt_eq,
        CompareOp::Gt => cmp::gt,
        CompareOp::GtEq => cmp::gt_eq,
    };
    let shape = Shape::boolean(left.shape.nullable || right.shape.nullable);
    let Some((first, mut second)) = Compiled::alike(left, right) else {
        return Ok(Compiled::new(by_value(op, left, right), shape));
    };
    let kernel = if is_constant(right) {
        let one_row = Chunk::new(Vec::new(), 1);
        let constant = Scalar::new(second.kernel.evaluate(&one_row)?.flat()?);
        first
            .kernel
            .per_entry(move |array| Ok(Arc::new(comparison(array, &constant)?)))
    } else {
        pairwise(comparison, first, second)
    };
    Ok(Compiled::new(kernel, shape))
}

pub fn same(left: &Compiled, right: &Compiled) -> Option<Compiled> {
    let (left, right) = Compiled::alike(left, right)?;
    Some(Compiled::new(
        pairwise(cmp::not_distinct, left, right),
        Shape::boolean(false),
    ))
}

/// For the encoded layout. An entry that neighbouring rows share is decoded once.
fn by_value(op: CompareOp, left: &Compiled, right: &Compiled) -> Kernel {
    let types = [left.shape.ty, right.shape.ty];
    Kernel::apply(
        vec![left.kernel.clone(), right.kernel.clone()],
        move |arguments| {
            let columns = &arguments.columns;
            let readers = [
                Reader::new(&columns[0].entries, types[0])?,
                Reader::new(&columns[1].entries, types[1])?,
            ];
            let (mut entries, mut values) = ([usize::MAX; 2], [Value::Null, Value::Null]);
            let mut results = Vec::with_capacity(arguments.rows);
            for row in 0..arguments.rows {
                for (side, column) in columns.iter().enumerate() {
                    let entry = column
                        .picks
                        .as_ref()
                        .map_or(row, |picks| picks[row] as usize);
                    if entry != entries[side] {
                        (entries[side], values[side]) = (entry, readers[side].value(entry)?);
                    }
                }
                results.push(op.holds(values[0].cmp(&values[1])));
            }
            let nulls = NullBuffer::union(columns[0].nulls().as_ref(), columns[1].nulls().as_ref());
            Ok(booleans(bits::test_each(&results, |result| result), nulls))
        },
    )
}

fn pairwise(comparison: Comparison, left: Compiled, right: Compiled) -> Kernel {
    Kernel::apply(vec![left.kernel, right.kernel], move |arguments| {
        let (left, right) = (arguments.columns[0].flat()?, arguments.columns[1].flat()?);
        let (values, nulls) = comparison(&left, &right)?.into_parts();
        Ok(booleans(values, nulls))
    })
}

/// Compares an integer or decimal column with a constant of any scale, as a range of stored integers.
fn with_bound(op: CompareOp, input: &Compiled, constant: &Compiled) -> Option<Compiled> {
    if input.shape.range.is_none() {
        // A quotient is on the same side of the constant as it is when rounded the right way.
        let rounding = match op {
            CompareOp::Lt | CompareOp::GtEq => Rounding::Down,
            CompareOp::Gt | CompareOp::LtEq => Rounding::Up,
            CompareOp::Eq | CompareOp::NotEq => return None,
        };
        return with_bound(
            op,
            &input.round(constant.shape.scale()?, rounding)?,
            constant,
        );
    }
    let (domain, stored) = (input.shape.range?, constant.as_stored()?);
    let (scale, own_scale) = (
        input.shape.scale().unwrap_or(0),
        constant.shape.scale().unwrap_or(0),
    );
    let factor = power_of_ten(scale.abs_diff(own_scale))?;
    let (floor, ceiling) = if own_scale <= scale {
        let exact = stored.checked_mul(factor)?;
        (exact, exact)
    } else {
        (stored.div_euclid(factor), divide_up(stored, factor))
    };
    let range = match op {
        CompareOp::Eq | CompareOp::NotEq => Range::new(ceiling, floor),
        CompareOp::Lt => Range::new(domain.low, ceiling.saturating_sub(1)),
        CompareOp::LtEq => Range::new(domain.low, floor),
        CompareOp::Gt => Range::new(floor.saturating_add(1), domain.high),
        CompareOp::GtEq => Range::new(ceiling, domain.high),
    };
    let kernel = between(input.kernel.clone(), domain, range);
    let compiled = Compiled::new(kernel, Shape::boolean(input.shape.nullable));
    Some(if op == CompareOp::NotEq {
        compiled.negated()
    } else {
        compiled
    })
}

fn divide_up(value: i128, divisor: i128) -> i128 {
    value.div_euclid(divisor) + i128::from(value.rem_euclid(divisor) != 0)
}

/// Moves rescaling and the like from the column to the bounds.
fn between(input: Kernel, domain: Range, range: Range) -> Kernel {
    let range = Range::new(range.low.max(domain.low), range.high.min(domain.high));
    match input {
        input if range.low > range.high => Kernel::Between(Box::new(input), Range::new(1, 0)),
        Kernel::Affine(input, affine) if affine.factor > 0 => {
            let low = divide_up(range.low.saturating_sub(affine.offset), affine.factor);
            let high = range
                .high
                .saturating_sub(affine.offset)
                .div_euclid(affine.factor);
            between(*input, affine.domain, Range::new(low, high))
        }
        input => Kernel::Between(Box::new(input), range),
    }
}

pub fn in_set(input: &Compiled, set: &ValueSet) -> Option<Compiled> {
    let shape = input.shape;
    let has_null = set.has_null;
    let answer = move |found: BooleanBuffer, nulls: Option<NullBuffer>| {
        let unknown = has_null.then(|| NullBuffer::new(found.clone()));
        booleans(found, NullBuffer::union(nulls.as_ref(), unknown.as_ref()))
    };
    let kernel = if let Some(domain) = shape.narrow_range() {
        let stored = set.values.iter().filter_map(|value| shape.store(value));
        let possible = stored.filter(|stored| domain.covers(Range::point(*stored)));
        let keys: Vec<i64> = possible.map(|stored| stored as i64).collect();
        let filter = KeySet::new(&keys);
        Kernel::apply(vec![input.kernel.clone()], move |arguments| {
            let input = &arguments.columns[0];
            Ok(answer(find_integers(input, &filter, &keys), input.nulls()))
        })
    } else if shape.layout == Layout::Text {
        let stored = set.values.iter().filter_map(|value| match value {
            Value::Bpchar(text) => Some(trim_padding(text)),
            other => other.as_str(),
        });
        let texts: HashSet<String> = stored.map(String::from).collect();
        input.kernel.clone().per_entry(move |array| {
            let strings = array.as_string_view();
            let found = BooleanBuffer::collect_bool(strings.len(), |row| {
                texts.contains(strings.value(row))
            });
            Ok(answer(found, strings.nulls().cloned()).entries)
        })
    } else {
        return None;
    };
    Some(Compiled::new(
        kernel,
        Shape::boolean(shape.nullable || has_null),
    ))
}

/// `keys` are sorted, and `filter` was made from them.
fn find_integers(input: &Column, filter: &KeySet, keys: &[i64]) -> BooleanBuffer {
    if filter.is_exact() {
        return filter.test(input);
    }
    let contains = |key: i64| filter.may_contain(key) && keys.binary_search(&key).is_ok();
    with_integers!(input.entries, values => {
        bits::test_picked(values, input.picks.as_ref(), |value| contains(value.wide() as i64))
    })
}
