//! The row adapter and the Arrow loop that are derived from a function's one definition.

use albireo_types::{Result, Value};
use arrow::array::ArrayRef;
use arrow::buffer::NullBuffer;

use super::UntypedBody;
use super::native::{Arguments, Returns};
use crate::function::Call;
use crate::vector::columns::{Input, Writer};

pub trait Body: Send + Sync {
    fn row(&self, call: &Call, arguments: &[&Value]) -> Result<Value>;

    fn column(&self, call: &Call, inputs: &[Input], rows: usize) -> Result<ArrayRef> {
        let columns = inputs.iter().map(Input::values);
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let mut arguments = Vec::with_capacity(columns.len());
        let mut results = Vec::with_capacity(rows);
        for row in 0..rows {
            arguments.clear();
            arguments.extend(columns.iter().map(|column| column.at(row)));
            results.push(self.row(call, &arguments)?);
        }
        results.complete(call.result)
    }
}

pub struct Untyped(pub UntypedBody);

impl Body for Untyped {
    fn row(&self, call: &Call, arguments: &[&Value]) -> Result<Value> {
        self.0(call, arguments)
    }
}

pub struct Typed<A: Arguments, R: Returns>(
    pub for<'a> fn(&'a Call<'a>, A::Native<'a>) -> R::Native<'a>,
);

impl<A: Arguments, R: Returns> Body for Typed<A, R> {
    fn row(&self, call: &Call, arguments: &[&Value]) -> Result<Value> {
        match A::from_values(arguments)? {
            Some(arguments) => R::into_value(self.0(call, arguments)),
            None => Ok(Value::Null),
        }
    }

    fn column(&self, call: &Call, inputs: &[Input], rows: usize) -> Result<ArrayRef> {
        let skipped = null_results(inputs, A::NULLABLE, rows);
        let readers = A::readers(inputs)?;
        let mut writer = R::Writer::with_rows(rows);
        for row in 0..rows {
            if skipped.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                writer.push_null();
            } else {
                R::write(self.0(call, A::read(&readers, row)?), &mut writer)?;
            }
        }
        writer.complete(call.result)
    }
}

/// The rows in which some argument is null that the function does not take null for.
fn null_results(inputs: &[Input], nullable: &[bool], rows: usize) -> Option<NullBuffer> {
    std::iter::zip(inputs, nullable)
        .filter(|(_, nullable)| !**nullable)
        .fold(None, |nulls, (input, _)| {
            NullBuffer::union(nulls.as_ref(), input.nulls(rows).as_ref())
        })
}
