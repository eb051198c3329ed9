//! Subscripts, slices, and the array functions and operators.

use std::borrow::Cow;

use albireo_types::{Array, Dimension, Dimensions, Error, Result, SqlState, Type, Value};
use hashbrown::HashSet;
use itertools::Itertools;

use super::text::append;
use crate::function::Call;
use crate::registry::native::{
    AnyArray, AnyCompatible, AnyCompatibleArray, AnyElement, Bool, Int4, Int4Array, Text,
};
use crate::registry::{Parameter, Registry};
use crate::{Builtin, cast};

/// Names that no SQL identifier resolves to.
pub const SUBSCRIPT: &str = "syntax.subscript";
pub const SLICE: &str = "syntax.slice";

/// A value takes 24 bytes here, so this keeps an array's own storage within 1 GB.
const MAX_BUILT_ELEMENTS: usize = (1 << 30) / size_of::<Value>();

/// Up to this many elements, searching beats hashing.
const MAX_SEARCHED_ELEMENTS: usize = 16;

pub fn register(registry: &mut Registry) {
    let subscripts = [Parameter::Array, Parameter::Exact(Type::INT4)];
    let subscript =
        registry.add_untyped(SUBSCRIPT, &subscripts, Parameter::Element, |_, values| {
            Ok(element(values).cloned().unwrap_or_default())
        });
    subscript
        .op(Builtin::Subscript)
        .variadic()
        .infallible()
        .strict = true;
    let slice = registry.add_untyped(SLICE, &subscripts, Parameter::Array, |_, values| {
        Ok(slice(values).into())
    });
    slice.op(Builtin::Slice).variadic().infallible().strict = true;

    shape(registry);
    building(registry);
    searching(registry);

    registry
        .add::<(AnyArray, Text), Result<Text>>("array_to_string", |call, (array, separator)| {
            to_string(call, array, separator, None)
        })
        .stable();
    registry
        .add::<(AnyArray, Text, Option<Text>), Result<Text>>(
            "array_to_string",
            |call, (array, separator, null)| to_string(call, array, separator, null),
        )
        .stable();
}

fn shape(registry: &mut Registry) {
    registry.add::<AnyArray, Int4>("cardinality", |_, array| array.elements.len() as i32);
    registry.add::<AnyArray, Option<Int4>>("array_ndims", |_, array| {
        Some(array.dimensions.len() as i32).filter(|&count| count > 0)
    });
    registry.add::<AnyArray, Option<Text>>("array_dims", |_, array| {
        let bounds = |dimension: &Dimension| format!("[{}:{}]", dimension.lower, dimension.upper());
        (!array.dimensions.is_empty()).then(|| array.dimensions.iter().map(bounds).collect())
    });
    registry.add::<(AnyArray, Int4), Option<Int4>>("array_length", |_, (array, number)| {
        Some(dimension(array, number)?.length)
    });
    registry.add::<(AnyArray, Int4), Option<Int4>>("array_lower", |_, (array, number)| {
        Some(dimension(array, number)?.lower)
    });
    registry.add::<(AnyArray, Int4), Option<Int4>>("array_upper", |_, (array, number)| {
        Some(dimension(array, number)?.upper())
    });
}

type List = AnyCompatibleArray;
type Item = Option<AnyCompatible>;

fn building(registry: &mut Registry) {
    for name in ["||", "array_append"] {
        registry.add::<(Option<List>, Item), Result<List>>(name, |_, (array, item)| {
            insert(array, item, |elements| elements.len())
        });
    }
    for name in ["||", "array_prepend"] {
        registry.add::<(Item, Option<List>), Result<List>>(name, |_, (item, array)| {
            insert(array, item, |_| 0)
        });
    }
    for name in ["||", "array_cat"] {
        registry.add::<(Option<List>, Option<List>), Result<Option<List>>>(name, |_, arrays| {
            match arrays {
                (Some(left), Some(right)) => concatenate(left, right).map(Some),
                (left, right) => Ok(left.or(right).cloned()),
            }
        });
    }
    registry.add::<(List, Item), Result<List>>("array_remove", |_, (array, item)| {
        let lower = lower_bound(array, "removing elements from multidimensional arrays")?;
        let kept = array
            .elements
            .iter()
            .filter(|element| !is_item(element, item));
        list(lower, kept.cloned().collect())
    });
    registry.add::<(List, Item, Item), Result<List>>("array_replace", |_, (array, old, new)| {
        array.try_map(|element| match is_item(element, old) {
            true => Ok(new.cloned().unwrap_or_default()),
            false => Ok(element.clone()),
        })
    });
    registry.add::<(Option<AnyElement>, Option<Int4Array>), Result<AnyArray>>(
        "array_fill",
        |_, (value, lengths)| fill(value, &integers(lengths)?, None),
    );
    registry.add::<(Option<AnyElement>, Option<Int4Array>, Option<Int4Array>), Result<AnyArray>>(
        "array_fill",
        |_, (value, lengths, bounds)| fill(value, &integers(lengths)?, Some(&integers(bounds)?)),
    );
    registry.add::<(AnyArray, Int4), Result<AnyArray>>("trim_array", |_, (array, count)| {
        trim(array, count)
    });
    registry.add::<AnyArray, AnyArray>("array_reverse", |_, array| {
        rearrange(array, |items| items.reverse())
    });
    registry.add::<AnyArray, AnyArray>("array_sort", |_, array| sort(array, false, false));
    registry.add::<(AnyArray, Bool), AnyArray>("array_sort", |_, (array, descending)| {
        sort(array, descending, descending)
    });
    registry.add::<(AnyArray, Bool, Bool), AnyArray>(
        "array_sort",
        |_, (array, descending, nulls_first)| sort(array, descending, nulls_first),
    );
}

fn searching(registry: &mut Registry) {
    registry.add::<(AnyCompatible, List), Result<Int4>>(
        "width_bucket",
        |_, (operand, thresholds)| {
            if thresholds.dimensions.len() > 1 {
                return Err(subscript_error("thresholds must be one-dimensional array"));
            }
            if thresholds.elements.iter().any(Value::is_null) {
                return Err(null_not_allowed("thresholds array must not contain NULLs"));
            }
            Ok(thresholds
                .elements
                .partition_point(|threshold| threshold <= operand) as i32)
        },
    );
    registry.add::<(AnyArray, AnyArray), Bool>("@>", |_, (outer, inner)| {
        inner.elements.iter().all(member_of(outer))
    });
    registry.add::<(AnyArray, AnyArray), Bool>("<@", |_, (inner, outer)| {
        inner.elements.iter().all(member_of(outer))
    });
    registry.add::<(AnyArray, AnyArray), Bool>("&&", |_, (left, right)| {
        left.elements.iter().any(member_of(right))
    });
    registry.add::<(List, Item), Result<Option<Int4>>>("array_position", |_, (array, item)| {
        Ok(positions(array, item)?.next())
    });
    registry.add::<(List, Item, Option<Int4>), Result<Option<Int4>>>(
        "array_position",
        |_, (array, item, start)| {
            let start =
                start.ok_or_else(|| null_not_allowed("initial position must not be null"))?;
            Ok(positions(array, item)?.find(|&position| position >= start))
        },
    );
    registry.add::<(List, Item), Result<Int4Array>>("array_positions", |_, (array, item)| {
        Ok(positions(array, item)?.map(Value::from).collect())
    });
}

pub fn check_length(elements: usize) -> Result<()> {
    if elements > MAX_BUILT_ELEMENTS {
        let message = format!("array size exceeds the maximum allowed ({MAX_BUILT_ELEMENTS})");
        return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
    }
    Ok(())
}

/// Gathers elements up to the limit.
pub fn collect(elements: impl Iterator<Item = Value>) -> Result<Vec<Value>> {
    let elements = elements.take(MAX_BUILT_ELEMENTS + 1).collect_vec();
    check_length(elements.len()).map(|()| elements)
}

fn subscript_error(message: impl Into<String>) -> Error {
    Error::new(SqlState::ARRAY_SUBSCRIPT_ERROR, message)
}

fn null_not_allowed(message: &str) -> Error {
    Error::new(SqlState::NULL_VALUE_NOT_ALLOWED, message)
}

pub fn dimension(array: &Array, number: i32) -> Option<Dimension> {
    let position = usize::try_from(number).ok()?.checked_sub(1)?;
    array.dimensions.get(position).copied()
}

fn element<'a>(arguments: &[&'a Value]) -> Option<&'a Value> {
    let (array, subscripts) = arguments.split_first()?;
    let array = array
        .as_array()
        .filter(|array| array.dimensions.len() == subscripts.len())?;
    let mut offset = 0;
    for (dimension, subscript) in std::iter::zip(&array.dimensions, subscripts) {
        let position = subscript.as_int()? - i64::from(dimension.lower);
        if !(0..dimension.length.into()).contains(&position) {
            return None;
        }
        offset = offset * dimension.length as usize + position as usize;
    }
    array.elements.get(offset)
}

fn slice(arguments: &[&Value]) -> Option<Array> {
    let (array, bounds) = arguments.split_first()?;
    let bounds = bounds.iter().map(|bound| Some(bound.as_int()? as i32));
    let bounds: Vec<i32> = bounds.collect::<Option<_>>()?;
    Some(cut(array.as_array()?, &bounds))
}

/// `bounds` holds a lower and an upper bound for each of the leading dimensions.
fn cut(array: &Array, bounds: &[i32]) -> Array {
    if bounds.len() > 2 * array.dimensions.len() {
        return Array::default();
    }
    let mut dimensions = Dimensions::new();
    let mut offsets = vec![0];
    let mut bounds = bounds.iter().copied();
    for dimension in &array.dimensions {
        let first = bounds.next().unwrap_or(i32::MIN).max(dimension.lower);
        let last = bounds.next().unwrap_or(i32::MAX).min(dimension.upper());
        if first > last {
            return Array::default();
        }
        dimensions.push(Dimension {
            lower: 1,
            length: last - first + 1,
        });
        let positions = (first - dimension.lower) as usize..=(last - dimension.lower) as usize;
        offsets = (offsets.into_iter().cartesian_product(positions))
            .map(|(outer, position)| outer * dimension.length as usize + position)
            .collect();
    }
    let elements = offsets
        .into_iter()
        .map(|offset| array.elements[offset].clone());
    Array {
        dimensions,
        elements: elements.collect(),
    }
}

fn trim(array: &Array, count: i32) -> Result<Array> {
    let length = dimension(array, 1).map_or(0, |first| first.length);
    if !(0..=length).contains(&count) {
        let message = format!("number of elements to trim must be between 0 and {length}");
        return Err(subscript_error(message));
    }
    Ok(match dimension(array, 1) {
        Some(first) if count < length => cut(array, &[first.lower, first.upper() - count]),
        _ => Array::default(),
    })
}

/// Makes arrays of one shape the items of an array with one more dimension.
pub fn stack(items: &[Value]) -> Result<Array> {
    fn shape(item: &Value) -> &[Dimension] {
        item.as_array().map_or(&[], |array| &array.dimensions)
    }
    let inner = items.iter().map(shape).all_equal_value().map_err(|_| {
        subscript_error(
            "multidimensional arrays must have array expressions with matching dimensions",
        )
    })?;
    if inner.is_empty() {
        return Ok(Array::default());
    }
    let mut dimensions = Dimensions::from_slice(inner);
    dimensions.insert(
        0,
        Dimension {
            lower: 1,
            length: items.len() as i32,
        },
    );
    check_length(Array::count_elements(&dimensions)?)?;
    let arrays = items.iter().filter_map(Value::as_array);
    let elements = arrays.flat_map(|array| &array.elements).cloned();
    Array::with_dimensions(dimensions, elements.collect())
}

fn list(lower: i32, elements: Vec<Value>) -> Result<Array> {
    check_length(elements.len())?;
    let length = elements.len() as i32;
    Array::with_dimensions([Dimension { lower, length }].into(), elements)
}

/// That of an array with at most one dimension. `operation` is refused for any other.
fn lower_bound(array: &Array, operation: &str) -> Result<i32> {
    match array.dimensions[..] {
        [] => Ok(1),
        [only] => Ok(only.lower),
        _ => Err(Error::unsupported(operation)),
    }
}

fn insert(array: Option<&Array>, item: Option<&Value>, at: fn(&[Value]) -> usize) -> Result<Array> {
    let Array {
        dimensions,
        mut elements,
    } = array.cloned().unwrap_or_default();
    if dimensions.len() > 1 {
        let message = "argument must be empty or one-dimensional array";
        return Err(Error::new(SqlState::DATA_EXCEPTION, message));
    }
    elements.insert(at(&elements), item.cloned().unwrap_or_default());
    list(dimensions.first().map_or(1, |only| only.lower), elements)
}

fn concatenate(left: &Array, right: &Array) -> Result<Array> {
    let (first, second) = (&left.dimensions, &right.dimensions);
    let (outer, added) = match (first.split_first(), second.split_first()) {
        (None, _) => return Ok(right.clone()),
        (_, None) => return Ok(left.clone()),
        (Some((_, inner)), Some((outer, other))) if inner == other => (first, outer.length),
        (Some((_, inner)), _) if inner == &second[..] => (first, 1),
        (_, Some((_, inner))) if inner == &first[..] => (second, 1),
        _ => return Err(subscript_error("cannot concatenate incompatible arrays")),
    };
    check_length(left.elements.len() + right.elements.len())?;
    let mut dimensions = outer.clone();
    dimensions[0].length += added;
    Array::with_dimensions(dimensions, [&left.elements[..], &right.elements].concat())
}

/// The lengths or the lower bounds that `array_fill` is given.
fn integers(array: Option<&Array>) -> Result<Vec<i32>> {
    let array = array
        .ok_or_else(|| null_not_allowed("dimension array or low bound array cannot be null"))?;
    if array.dimensions.len() > 1 {
        return Err(subscript_error("wrong number of array subscripts"));
    }
    let integers = array
        .elements
        .iter()
        .map(|element| Some(element.as_int()? as i32));
    let integers: Option<Vec<i32>> = integers.collect();
    integers.ok_or_else(|| null_not_allowed("dimension values cannot be null"))
}

fn fill(value: Option<&Value>, lengths: &[i32], bounds: Option<&[i32]>) -> Result<Array> {
    if bounds.is_some_and(|bounds| bounds.len() != lengths.len()) {
        return Err(subscript_error("wrong number of array subscripts"));
    }
    let dimensions = lengths
        .iter()
        .enumerate()
        .map(|(position, &length)| Dimension {
            lower: bounds.map_or(1, |bounds| bounds[position]),
            length,
        });
    let dimensions: Dimensions = dimensions.collect();
    let count = Array::count_elements(&dimensions)?;
    check_length(count)?;
    // The copies share their storage here, but not once they are stored or sent.
    super::check_size(count * value.map_or(0, Value::heap_size))?;
    Array::with_dimensions(dimensions, vec![value.cloned().unwrap_or_default(); count])
}

/// Reorders along the first dimension.
fn rearrange(array: &Array, reorder: impl FnOnce(&mut [&[Value]])) -> Array {
    let Some(first) = array.dimensions.first() else {
        return Array::default();
    };
    let mut items = array
        .elements
        .chunks(array.elements.len() / first.length as usize)
        .collect_vec();
    reorder(&mut items);
    Array {
        dimensions: array.dimensions.clone(),
        elements: items.concat(),
    }
}

fn sort(array: &Array, descending: bool, nulls_first: bool) -> Array {
    let is_null = |item: &[Value]| array.dimensions.len() == 1 && item[0].is_null();
    rearrange(array, |items| {
        items.sort_by(|a, b| {
            let nulls = (is_null(a) != nulls_first).cmp(&(is_null(b) != nulls_first));
            nulls.then_with(|| if descending { b.cmp(a) } else { a.cmp(b) })
        });
    })
}

/// As `IS NOT DISTINCT FROM`.
fn is_item(element: &Value, item: Option<&Value>) -> bool {
    item.map_or(element.is_null(), |item| item == element)
}

fn positions(array: &Array, item: Option<&Value>) -> Result<impl Iterator<Item = i32>> {
    let lower = lower_bound(array, "searching for elements in multidimensional arrays")?;
    let offsets = array
        .elements
        .iter()
        .positions(move |element| is_item(element, item));
    Ok(offsets.map(move |offset| lower + offset as i32))
}

/// Null is a member of nothing.
fn member_of(array: &Array) -> impl Fn(&Value) -> bool {
    let elements = &array.elements;
    let hashed: Option<HashSet<&Value>> =
        (elements.len() > MAX_SEARCHED_ELEMENTS).then(|| elements.iter().collect());
    move |value| match &hashed {
        _ if value.is_null() => false,
        Some(hashed) => hashed.contains(value),
        None => elements.contains(value),
    }
}

fn to_string(
    call: &Call,
    array: &Array,
    separator: &str,
    null: Option<&str>,
) -> Result<Cow<'static, str>> {
    let ty = call.argument_type(0).element();
    let shown = array
        .elements
        .iter()
        .filter(|element| !element.is_null() || null.is_some());
    let mut joined = String::new();
    for (index, element) in shown.enumerate() {
        if index > 0 {
            append(&mut joined, separator)?;
        }
        match null.filter(|_| element.is_null()) {
            Some(null) => append(&mut joined, null)?,
            None => append(&mut joined, &cast::output(element, ty, call.environment)?)?,
        }
    }
    Ok(joined.into())
}
