//! Functions that return a set of rows.

use std::fmt;
use std::iter::{empty, successors};
use std::sync::Arc;

use albireo_types::{Array, Interval, Numeric, Result, TimeZone, Timestamp, Type, Value};

use crate::functions::{array, invalid_parameter, regex, text};
use crate::registry::native::mistyped;
use crate::registry::{Parameter, Registry, Signature};
use crate::{Environment, Expr, SessionFunction, Volatility};

/// Computed as they are asked for. A row of several columns is a record.
pub type SetRows = Box<dyn Iterator<Item = Result<Value>> + Send>;

type Start = fn(&[Value], &dyn Environment) -> Result<SetRows>;

pub struct SetFunction {
    pub name: &'static str,
    /// Empty if it returns one column, which is then named after the function.
    pub columns: &'static [(&'static str, Type)],
    pub volatility: Volatility,
    pub needs_session: bool,
    pub(crate) signature: Signature,
    /// How many leading arguments give no rows if they are null.
    strict_arguments: usize,
    start: Start,
}

impl SetFunction {
    pub fn start(&self, arguments: &[Value], environment: &dyn Environment) -> Result<SetRows> {
        if arguments
            .iter()
            .take(self.strict_arguments)
            .any(Value::is_null)
        {
            return Ok(Box::new(empty()));
        }
        (self.start)(arguments, environment)
    }

    /// The number of rows, where constant arguments tell it, and otherwise a guess.
    pub fn estimate_rows(&self, arguments: &[Expr]) -> f64 {
        let magnitude = |argument: &Expr| match argument.as_constant()? {
            Value::Int(number) => Some(*number as f64),
            Value::Numeric(number) => number.to_f64().ok(),
            Value::Timestamp(time) => Some(time.0 as f64),
            Value::Interval(span) => Some(span.span() as f64),
            _ => None,
        };
        let series = |start, stop, step: Option<f64>| {
            let steps = (magnitude(stop)? - magnitude(start)?) / step?;
            steps.is_finite().then(|| (steps.floor() + 1.0).max(0.0))
        };
        match (self.name, arguments) {
            ("generate_series", [start, stop]) => series(start, stop, Some(1.0)).unwrap_or(1000.0),
            ("generate_series", [start, stop, step]) => {
                series(start, stop, magnitude(step)).unwrap_or(1000.0)
            }
            ("unnest", [Expr::Array(items, _)]) => items.len() as f64,
            _ => {
                let constant = arguments.first().and_then(Expr::as_constant);
                constant
                    .and_then(Value::as_array)
                    .map_or(10.0, |array| array.elements.len() as f64)
            }
        }
    }
}

impl PartialEq for SetFunction {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Debug for SetFunction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{:?}", self.name, self.signature.parameters)
    }
}

impl Registry {
    fn set(&mut self, name: &'static str, signature: Signature, start: Start) -> &mut SetFunction {
        self.set_functions
            .entry(name)
            .or_default()
            .push_mut(SetFunction {
                name,
                columns: &[],
                volatility: Volatility::Immutable,
                needs_session: false,
                strict_arguments: signature.parameters.len(),
                signature,
                start,
            })
    }
}

pub(crate) fn register(registry: &mut Registry) {
    const SERIES: &str = "generate_series";
    for count in [2, 3] {
        let of = |ty| Signature::exact(&[ty; 3][..count], ty);
        registry.set(SERIES, of(Type::INT4), |values, _| integer_series(values));
        registry.set(SERIES, of(Type::INT8), |values, _| integer_series(values));
        registry.set(SERIES, of(Type::NUMERIC), |values, _| {
            numeric_series(values)
        });

        let subscripts = [
            Parameter::Array,
            Parameter::Exact(Type::INT4),
            Parameter::Exact(Type::BOOL),
        ];
        let signature = Signature::new(&subscripts[..count], subscripts[1]);
        registry.set("generate_subscripts", signature, |values, _| {
            subscripts_of(values)
        });

        let texts = |result| Signature::exact(&[Type::TEXT; 3][..count], result);
        registry.set(
            "regexp_matches",
            texts(Type::TEXT.array_of()),
            |values, environment| by_regex(values, environment, regex::all_matches),
        );
        registry.set(
            "regexp_split_to_table",
            texts(Type::TEXT),
            |values, environment| by_regex(values, environment, regex::split),
        );
        let split = registry.set("string_to_table", texts(Type::TEXT), |values, _| {
            let text = |position| text_at(values, position);
            text::split(text(0).unwrap_or_default(), text(1), text(2)).map(listed)
        });
        split.strict_arguments = 1;
    }

    let times = |ty| Signature::exact(&[ty, ty, Type::INTERVAL], ty);
    registry.set(SERIES, times(Type::TIMESTAMP), |values, _| {
        time_series(values, TimeZone::UTC)
    });
    let zoned = registry.set(SERIES, times(Type::TIMESTAMPTZ), |values, environment| {
        time_series(values, environment.format().zone.clone())
    });
    zoned.volatility = Volatility::Stable;
    let parameters = [
        Type::TIMESTAMPTZ,
        Type::TIMESTAMPTZ,
        Type::INTERVAL,
        Type::TEXT,
    ];
    registry.set(
        SERIES,
        Signature::exact(&parameters, Type::TIMESTAMPTZ),
        |values, _| {
            let zone = text_at(values, 3).unwrap_or_default();
            time_series(values, TimeZone::parse_with_abbreviations(zone)?)
        },
    );

    let signature = Signature::new(&[Parameter::Array], Parameter::Element);
    registry.set("unnest", signature, |values, _| elements(&values[0]));

    let signature = Signature::exact(&[Type::REGCLASS], Type::RECORD);
    let check = registry.set("albireo.check_table", signature, |values, environment| {
        elements(&environment.call(SessionFunction::CheckTable, values)?)
    });
    check.columns = &[
        ("structure", Type::TEXT),
        ("key", Type::TEXT),
        ("problem", Type::TEXT),
    ];
    check.volatility = Volatility::Volatile;
    check.needs_session = true;
}

fn listed(values: Vec<Value>) -> SetRows {
    Box::new(values.into_iter().map(Ok))
}

fn text_at(values: &[Value], position: usize) -> Option<&str> {
    values.get(position)?.as_str()
}

fn by_regex(
    values: &[Value],
    environment: &dyn Environment,
    rows: fn(&dyn Environment, &str, &str, &str) -> Result<Vec<Value>>,
) -> Result<SetRows> {
    let text = |position| text_at(values, position).unwrap_or_default();
    rows(environment, text(0), text(1), text(2)).map(listed)
}

fn elements(value: &Value) -> Result<SetRows> {
    let Value::Array(array) = value else {
        return Err(mistyped(value));
    };
    let array: Arc<Array> = array.clone();
    Ok(Box::new(
        (0..array.elements.len()).map(move |offset| Ok(array.elements[offset].clone())),
    ))
}

fn subscripts_of(values: &[Value]) -> Result<SetRows> {
    let (Value::Array(array), &Value::Int(number)) = (&values[0], &values[1]) else {
        return Err(mistyped(&values[0]));
    };
    let Some(dimension) = array::dimension(array, number as i32) else {
        return Ok(Box::new(empty()));
    };
    let subscripts = (dimension.lower..=dimension.upper()).map(|subscript| Ok(subscript.into()));
    Ok(match values.get(2) {
        Some(Value::Bool(true)) => Box::new(subscripts.rev()),
        _ => Box::new(subscripts),
    })
}

/// From `start` for as long as the values have not passed `stop`. `next` gives `None` past the type's
/// range.
fn series<T: Ord + Into<Value> + Send + 'static>(
    start: T,
    stop: T,
    direction: std::cmp::Ordering,
    next: impl Fn(&T) -> Option<Result<T>> + Send + 'static,
) -> Result<SetRows> {
    if direction.is_eq() {
        return Err(invalid_parameter("step size cannot equal zero"));
    }
    let values = successors(Some(Ok(start)), move |value| next(value.as_ref().ok()?));
    let within =
        move |value: &Result<T>| !matches!(value, Ok(value) if value.cmp(&stop) == direction);
    Ok(Box::new(
        values.take_while(within).map(|value| value.map(T::into)),
    ))
}

fn integer_series(values: &[Value]) -> Result<SetRows> {
    let (Value::Int(start), Value::Int(stop)) = (&values[0], &values[1]) else {
        return Err(mistyped(&values[0]));
    };
    let step = values.get(2).and_then(Value::as_int).unwrap_or(1);
    series(*start, *stop, step.cmp(&0), move |value| {
        value.checked_add(step).map(Ok)
    })
}

fn numeric_series(values: &[Value]) -> Result<SetRows> {
    let finite =
        |position: usize, name: &str| match values.get(position).and_then(Value::as_numeric) {
            None => Ok(Numeric::ONE),
            Some(number) if number.is_finite() => Ok(number.clone()),
            Some(number) => {
                let what = if number.is_nan() { "NaN" } else { "infinity" };
                Err(invalid_parameter(format!("{name} cannot be {what}")))
            }
        };
    let (start, stop) = (finite(0, "start value")?, finite(1, "stop value")?);
    let step = finite(2, "step size")?;
    series(start, stop, step.cmp(&Numeric::ZERO), move |value| {
        Some(value.checked_add(&step))
    })
}

fn time_series(values: &[Value], zone: TimeZone) -> Result<SetRows> {
    let [
        Value::Timestamp(start),
        Value::Timestamp(stop),
        Value::Interval(step),
        ..,
    ] = *values
    else {
        return Err(mistyped(&values[0]));
    };
    if !step.is_finite() {
        return Err(invalid_parameter("step size cannot be infinite"));
    }
    let next = move |time: &Timestamp| Some(time.add_interval_in(step, &zone));
    series(start, stop, step.cmp(&Interval::ZERO), next)
}
