//! Aggregates whose state is a count or one value.

use albireo_types::{Kind, Result, Type, Value};

use super::{Accumulator, AggregateKind, unary};
use crate::Environment;
use crate::registry::{Parameter, Registry, Signature};

pub fn register(registry: &mut Registry) {
    let count = Parameter::Exact(Type::INT8);
    registry.aggregate(
        "count",
        AggregateKind::CountStar,
        Signature::new(&[], count),
        Count(0),
    );
    let of_any = Signature::new(&[Parameter::Any], count);
    registry.aggregate("count", AggregateKind::Count, of_any, Count(0));
    let of_pairs = Signature::exact(&[Type::FLOAT8; 2], Type::INT8);
    registry.aggregate("regr_count", AggregateKind::Other, of_pairs, Count(0));

    let ordered = {
        use Kind::*;
        [
            Int2,
            Int4,
            Int8,
            Float4,
            Float8,
            Numeric,
            Text,
            Bpchar,
            Oid,
            Bytea,
            Date,
            Timestamp,
            TimestampTz,
            Interval,
            Record,
        ]
    };
    let ordered = ordered.map(|kind| Parameter::Exact(kind.into()));
    for parameter in ordered.into_iter().chain([Parameter::Array]) {
        let signature = Signature::new(&[parameter], parameter);
        let least = Reduce::new(|kept, next| (next <= kept).then(|| next.clone()));
        let greatest = Reduce::new(|kept, next| (next >= kept).then(|| next.clone()));
        registry.aggregate("min", AggregateKind::Min, signature.clone(), least);
        registry.aggregate("max", AggregateKind::Max, signature, greatest);
    }
    let of_element = Signature::new(&[Parameter::Element], Parameter::Element);
    registry.aggregate(
        "any_value",
        AggregateKind::AnyValue,
        of_element,
        Reduce::new(|_, _| None),
    );

    for (name, kind) in [
        ("bool_and", AggregateKind::BoolAnd),
        ("every", AggregateKind::BoolAnd),
        ("bool_or", AggregateKind::BoolOr),
    ] {
        let empty = Truth {
            all: kind == AggregateKind::BoolAnd,
            count: 0,
            true_count: 0,
        };
        registry.aggregate(name, kind, unary(Type::BOOL, Type::BOOL), empty);
    }

    let bitwise: [(&str, Replace); 3] = [
        ("bit_and", |a, b| {
            Some(Value::Int(a.as_int()? & b.as_int()?))
        }),
        ("bit_or", |a, b| Some(Value::Int(a.as_int()? | b.as_int()?))),
        ("bit_xor", |a, b| {
            Some(Value::Int(a.as_int()? ^ b.as_int()?))
        }),
    ];
    for (name, combine) in bitwise {
        for ty in [Type::INT2, Type::INT4, Type::INT8] {
            registry.aggregate(
                name,
                AggregateKind::Other,
                unary(ty, ty),
                Reduce::new(combine),
            );
        }
    }
}

/// Counts the rows in which no argument is null.
#[derive(Clone)]
struct Count(i64);

impl Accumulator for Count {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        self.0 += i64::from(!values.iter().any(Value::is_null));
        Ok(())
    }

    fn retract(&mut self, values: &[Value]) -> Result<bool> {
        self.0 -= i64::from(!values.iter().any(Value::is_null));
        Ok(true)
    }

    fn finish(&self, _: &dyn Environment) -> Result<Value> {
        Ok(Value::Int(self.0))
    }
}

/// Gives what replaces the kept value, if the next one changes it.
type Replace = fn(&Value, &Value) -> Option<Value>;

#[derive(Clone)]
struct Reduce {
    kept: Value,
    replace: Replace,
}

impl Reduce {
    fn new(replace: Replace) -> Self {
        Self {
            kept: Value::Null,
            replace,
        }
    }
}

impl Accumulator for Reduce {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        let next = &values[0];
        if self.kept.is_null() {
            self.kept = next.clone();
        } else if !next.is_null()
            && let Some(replacement) = (self.replace)(&self.kept, next)
        {
            self.kept = replacement;
        }
        Ok(())
    }

    fn finish(&self, _: &dyn Environment) -> Result<Value> {
        Ok(self.kept.clone())
    }

    fn heap_size(&self) -> usize {
        match &self.kept {
            Value::Array(array) => size_of_val(array.elements.as_slice()),
            other => other.heap_size(),
        }
    }
}

#[derive(Clone)]
struct Truth {
    all: bool,
    count: i64,
    true_count: i64,
}

impl Truth {
    fn add(&mut self, value: &Value, weight: i64) {
        if let Some(value) = value.as_bool() {
            self.count += weight;
            self.true_count += weight * i64::from(value);
        }
    }
}

impl Accumulator for Truth {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        self.add(&values[0], 1);
        Ok(())
    }

    fn retract(&mut self, values: &[Value]) -> Result<bool> {
        self.add(&values[0], -1);
        Ok(true)
    }

    fn finish(&self, _: &dyn Environment) -> Result<Value> {
        let needed = if self.all { self.count } else { 1 };
        Ok((self.count > 0).then_some(self.true_count >= needed).into())
    }
}
