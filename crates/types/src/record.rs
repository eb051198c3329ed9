//! Values of `ROW(...)`.

use std::ops::Deref;

use crate::{Type, Value};

/// The type `record` says nothing of the fields, so each value carries their types for its output.
#[derive(Clone, Debug)]
pub struct Record {
    values: Vec<Value>,
    types: Vec<Type>,
}

impl Record {
    pub fn fields(&self) -> impl ExactSizeIterator<Item = (&Value, Type)> {
        self.values.iter().zip(self.types.iter().copied())
    }
}

impl FromIterator<(Value, Type)> for Record {
    fn from_iter<I: IntoIterator<Item = (Value, Type)>>(fields: I) -> Self {
        let (values, types) = fields.into_iter().unzip();
        Self { values, types }
    }
}

impl Deref for Record {
    type Target = [Value];

    fn deref(&self) -> &[Value] {
        &self.values
    }
}
