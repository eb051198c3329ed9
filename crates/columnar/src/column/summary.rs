//! Bounds and order of an array's values.

use std::sync::Arc;

use albireo_types::column::{Layout, Reader};
use albireo_types::{Result, Type, Value};
use arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray, PrimitiveArray, StringViewArray};
use arrow::compute::{max, max_string_view, min, min_string_view};
use arrow::datatypes::{Decimal64Type, Decimal128Type, Int16Type, Int32Type, Int64Type};
use serde::{Deserialize, Serialize};

/// Bounds are kept in memory for every morsel, so long ones are not worth it.
const MAX_BOUND_BYTES: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ColumnSummary {
    /// The least and the greatest value, if there are any and they are short.
    pub bounds: Option<(Value, Value)>,
    pub has_values: bool,
    pub has_nulls: bool,
    /// No nulls, and never decreasing. Known only for integer and decimal layouts.
    pub ascending: bool,
}

impl ColumnSummary {
    pub fn of(array: &ArrayRef, ty: Type, layout: Layout) -> Result<Self> {
        let has_nulls = array.null_count() > 0;
        let (extremes, sorted) = match layout {
            Layout::Int16 => integer_extremes::<Int16Type>(array),
            Layout::Int32 => integer_extremes::<Int32Type>(array),
            Layout::Int64 => integer_extremes::<Int64Type>(array),
            Layout::Decimal64 { .. } => integer_extremes::<Decimal64Type>(array),
            Layout::Decimal128 { .. } => integer_extremes::<Decimal128Type>(array),
            Layout::Text => (text_extremes(array), false),
            _ => (array.clone(), false),
        };
        let is_short = |value: &Value| value.heap_size() <= MAX_BOUND_BYTES;
        Ok(Self {
            bounds: bounds(&extremes, ty)?.filter(|(low, high)| is_short(low) && is_short(high)),
            has_values: array.null_count() < array.len(),
            has_nulls,
            ascending: sorted && !has_nulls,
        })
    }

    /// Describes the given arrays one after the other.
    pub fn concatenate<'a>(summaries: impl Iterator<Item = &'a Self>) -> Self {
        let mut all = Self {
            ascending: true,
            ..Self::default()
        };
        for next in summaries {
            all.has_nulls |= next.has_nulls;
            all.ascending &= next.ascending;
            if !next.has_values {
                continue;
            }
            match (&mut all.bounds, &next.bounds) {
                _ if !all.has_values => all.bounds.clone_from(&next.bounds),
                (Some((low, high)), Some((next_low, next_high))) => {
                    all.ascending &= *high <= *next_low;
                    if next_low < low {
                        low.clone_from(next_low);
                    }
                    if next_high > high {
                        high.clone_from(next_high);
                    }
                }
                _ => (all.bounds, all.ascending) = (None, false),
            }
            all.has_values = true;
        }
        all
    }
}

/// An array of the least and the greatest value, and whether the values are in order.
fn integer_extremes<T: ArrowPrimitiveType>(array: &ArrayRef) -> (ArrayRef, bool) {
    let array = array.as_primitive::<T>();
    let extremes: PrimitiveArray<T> = [min(array), max(array)].into_iter().collect();
    let extremes = extremes.with_data_type(array.data_type().clone());
    (Arc::new(extremes), array.values().is_sorted())
}

fn text_extremes(array: &ArrayRef) -> ArrayRef {
    let values = array
        .as_any_dictionary_opt()
        .map_or(array, |dictionary| dictionary.values());
    let text = values.as_string_view();
    Arc::new(StringViewArray::from_iter([
        min_string_view(text),
        max_string_view(text),
    ]))
}

fn bounds(array: &ArrayRef, ty: Type) -> Result<Option<(Value, Value)>> {
    let reader = Reader::new(array, ty)?;
    let mut bounds: Option<(Value, Value)> = None;
    for row in 0..array.len() {
        let value = reader.value(row)?;
        match &mut bounds {
            _ if value.is_null() => {}
            Some((low, _)) if value < *low => *low = value,
            Some((_, high)) if value > *high => *high = value,
            Some(_) => {}
            None => bounds = Some((value.clone(), value)),
        }
    }
    Ok(bounds)
}
