//! Functions and casts over Arrow arrays, for any that needs no session.
//!
//! Arrays may come in any layout of their type, with narrower integers or as dictionaries. A result
//! is in `Layout::of` its type, or in a wider layout if some value does not fit.

pub(crate) mod columns;

use albireo_types::column::Layout;
use albireo_types::{Error, FormatSettings, Kind, Result, Type, Value};
use arrow::array::{ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast_with_options, take};
use arrow::datatypes::DataType;
use itertools::Itertools;

use crate::function::{ArgumentTypes, Call};
use crate::{Environment, Function, Volatility};
use columns::{Input, Writer};

#[derive(Clone, Debug)]
pub enum Datum {
    Array(ArrayRef),
    /// The same value in every row.
    Scalar(Value),
}

pub fn call(
    function: &Function,
    arguments: &[Datum],
    types: &[Type],
    result: Type,
    rows: usize,
    environment: &dyn Environment,
) -> Result<ArrayRef> {
    let call = Call {
        environment,
        types: ArgumentTypes::Listed(types),
        result,
    };
    let run = |arguments: &[Datum], rows| {
        let inputs = std::iter::zip(arguments, types).map(|(datum, &ty)| Input::new(datum, ty));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        function.body.column(&call, &inputs, rows)
    };
    let arrays = arguments.iter().enumerate();
    let arrays = arrays.filter_map(|(position, datum)| match datum {
        Datum::Array(array) => Some((position, array)),
        Datum::Scalar(_) => None,
    });
    if let Ok((position, array)) = arrays.exactly_one()
        && function.volatility != Volatility::Volatile
        && (function.strict || array.null_count() == 0)
        && let Some(result) = per_entry(array, |entries| {
            let mut arguments = arguments.to_vec();
            arguments[position] = Datum::Array(entries.clone());
            run(&arguments, entries.len())
        })
    {
        return Ok(result);
    }
    run(arguments, rows)
}

/// Computes once for each entry of a dictionary, where that saves work. An error gives `None` too,
/// since it may come from an entry that no row uses.
fn per_entry(
    array: &ArrayRef,
    compute: impl FnOnce(&ArrayRef) -> Result<ArrayRef>,
) -> Option<ArrayRef> {
    let dictionary = array.as_any_dictionary_opt()?;
    if dictionary.values().len() > array.len() || dictionary.values().is_empty() {
        return None;
    }
    take(&compute(dictionary.values()).ok()?, dictionary.keys(), None).ok()
}

/// A cast that changes no stored text gives back its input, which may be a dictionary.
pub fn cast(
    array: &ArrayRef,
    from: Type,
    to: Type,
    explicit: bool,
    format: &FormatSettings,
) -> Result<ArrayRef> {
    let layout = Layout::from(array.data_type(), from)?;
    // Columns hold `char(n)` without its padding, which is what the cast removes.
    let plain_text = (to.is(Kind::Text) || to.is(Kind::Varchar)) && to.modifier < 0;
    if layout == Layout::Text && plain_text {
        return Ok(array.clone());
    }
    let target = Layout::of(to).data_type();
    let native = !from.array
        && from.kind.is_integer()
        && array.data_type().is_integer()
        && (to.kind.is_integer() || to.kind.is_float());
    if native || array.data_type() == &DataType::Float32 && to.is(Kind::Float8) {
        let checked = CastOptions {
            safe: false,
            ..CastOptions::default()
        };
        return cast_with_options(array, &target, &checked).map_err(|_| Error::out_of_range(to));
    }
    let convert = |array: &ArrayRef| {
        let reader = albireo_types::column::Reader::new(array, from)?;
        (0..array.len())
            .map(|row| crate::cast::apply(reader.value(row)?, from, to, explicit, format))
            .collect::<Result<Vec<_>>>()?
            .complete(to)
    };
    per_entry(array, convert).map_or_else(|| convert(array), Ok)
}
