//! Moves arrays between forms that hold the same values.

use std::sync::Arc;

use albireo_types::column::{Builder, Layout, Reader};
use albireo_types::{Kind, Result, Type};
use arrow::array::{
    Array, ArrayRef, AsArray, Decimal64Array, DictionaryArray, StringViewArray, UInt16Array,
    make_array, new_null_array,
};
use arrow::compute::{cast, take};
use arrow::datatypes::{DECIMAL64_MAX_PRECISION, DataType};
use hashbrown::HashMap;

/// Past this, a dictionary no longer stays in the processor's cache.
const MAX_DICTIONARY_VALUES: usize = 4096;
const MIN_ROWS_FOR_EACH_VALUE: usize = 4;

/// The form that is cheapest to keep and to compute on: no spare capacity, no needless null buffer,
/// and a dictionary for repetitive text.
pub(crate) fn compact(mut array: ArrayRef) -> Result<ArrayRef> {
    if array.nulls().is_some() && array.null_count() == 0 {
        array = make_array(array.to_data().into_builder().nulls(None).build()?);
    }
    if let Some(text) = array.as_string_view_opt()
        && let Some(dictionary) = dictionary(text)?
    {
        return Ok(dictionary);
    }
    array.shrink_to_fit();
    Ok(array)
}

fn dictionary(text: &StringViewArray) -> Result<Option<ArrayRef>> {
    let limit = MAX_DICTIONARY_VALUES.min(text.len() / MIN_ROWS_FOR_EACH_VALUE);
    let mut codes_by_value = HashMap::<&str, u16>::new();
    let mut codes = vec![0; text.len()];
    for (code, value) in codes.iter_mut().zip(text) {
        if let Some(value) = value {
            let fresh = codes_by_value.len() as u16;
            *code = *codes_by_value.entry(value).or_insert(fresh);
            if codes_by_value.len() > limit {
                return Ok(None);
            }
        }
    }
    if codes_by_value.is_empty() {
        return Ok(None);
    }
    let mut values: Vec<_> = codes_by_value.into_iter().collect();
    values.sort_unstable();
    let mut ranks = vec![0; values.len()];
    for (rank, (_, code)) in values.iter().enumerate() {
        ranks[usize::from(*code)] = rank as u16;
    }
    for (row, code) in codes.iter_mut().enumerate() {
        *code = if text.is_null(row) {
            0
        } else {
            ranks[usize::from(*code)]
        };
    }
    let values = StringViewArray::from_iter_values(values.iter().map(|(value, _)| value)).gc();
    let codes = UInt16Array::new(codes.into(), text.nulls().cloned());
    Ok(Some(Arc::new(DictionaryArray::try_new(
        codes,
        Arc::new(values),
    )?)))
}

/// Undoes dictionary coding.
pub(crate) fn plain(array: &ArrayRef) -> Result<ArrayRef> {
    match array.as_any_dictionary_opt() {
        Some(dictionary) => Ok(take(dictionary.values(), dictionary.keys(), None)?),
        None => Ok(array.clone()),
    }
}

/// Gives numerics as `Decimal64` if they are small enough and share one scale.
pub(super) fn narrow(array: ArrayRef, ty: Type) -> Result<ArrayRef> {
    if ty.kind != Kind::Numeric || ty.array || matches!(array.data_type(), DataType::Decimal64(..))
    {
        return Ok(array);
    }
    let limit = 10_u128.pow(DECIMAL64_MAX_PRECISION.into());
    let reader = Reader::new(&array, ty)?;
    let mut shared_scale = None;
    let mut mantissas = vec![0; array.len()];
    for (row, mantissa) in mantissas.iter_mut().enumerate() {
        let value = reader.value(row)?;
        let Some(numeric) = value.as_numeric() else {
            continue;
        };
        let scale = *shared_scale.get_or_insert(numeric.scale());
        match numeric.to_scaled(scale) {
            Some(scaled) if numeric.scale() == scale && scaled.unsigned_abs() < limit => {
                *mantissa = scaled as i64;
            }
            _ => return Ok(array),
        }
    }
    match shared_scale {
        Some(scale) if scale <= DECIMAL64_MAX_PRECISION.into() => {
            let narrow = Decimal64Array::new(mantissas.into(), array.nulls().cloned());
            Ok(Arc::new(narrow.with_precision_and_scale(
                DECIMAL64_MAX_PRECISION,
                scale as i8,
            )?))
        }
        _ => Ok(array),
    }
}

/// The narrowest layout that holds the values of all of `layouts`. Arrays of nulls fit any, so
/// leave theirs out.
pub(crate) fn common_layout(ty: Type, layouts: impl Iterator<Item = Layout>) -> Layout {
    let declared = Layout::of(ty);
    let widen = |left, right| match (left, right) {
        _ if left == right => left,
        (Layout::Encoded, _) | (_, Layout::Encoded) => Layout::Encoded,
        _ => declared,
    };
    layouts.reduce(widen).unwrap_or(declared)
}

/// Moves `array` to a layout that [`common_layout`] chose for it.
pub(crate) fn convert(array: ArrayRef, ty: Type, layout: Layout) -> Result<ArrayRef> {
    match (Layout::from(array.data_type(), ty)?, layout) {
        (from, to) if from == to => Ok(array),
        _ if array.null_count() == array.len() => {
            Ok(new_null_array(&layout.data_type(), array.len()))
        }
        (Layout::Decimal64 { .. }, Layout::Decimal128 { .. }) => {
            Ok(cast(&array, &layout.data_type())?)
        }
        _ => {
            let reader = Reader::new(&array, ty)?;
            let mut builder = Builder::with_capacity(ty, layout, array.len());
            for row in 0..array.len() {
                builder.push(&reader.value(row)?)?;
            }
            Ok(builder.finish())
        }
    }
}
