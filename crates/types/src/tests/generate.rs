//! Seeded random values, weighted towards edges and towards values that are equal but not identical.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::datetime::MICROS_PER_DAY;
use crate::*;

pub struct Generator(pub StdRng);

/// Every type that has values of its own, with some modifiers, and arrays of all these.
pub fn types() -> Vec<Type> {
    let modified = [
        (Type::NUMERIC, &[12, 2][..]),
        (Type::NUMERIC, &[30, 10]),
        (Type::NUMERIC, &[3, -2]),
        (Type::NUMERIC, &[2, 5]),
        (Type::BPCHAR, &[20]),
        (Type::VARCHAR, &[3]),
        (Type::TIMESTAMP, &[2]),
    ];
    let modified = modified.map(|(base, modifiers)| base.with_modifiers(modifiers).unwrap());
    Kind::ALL
        .iter()
        .filter(|kind| !matches!(kind, Kind::Unknown | Kind::Void | Kind::Record))
        .map(|&kind| Type::new(kind))
        .chain(modified)
        .flat_map(|element| [element, element.array_of()])
        .collect()
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.0).unwrap().clone()
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.0.random_ratio(1, count)
    }

    /// Every length of bits is as likely as any other.
    pub fn integer(&mut self) -> i64 {
        self.0.random::<i64>() >> self.0.random_range(0..64)
    }

    pub fn nullable(&mut self, sql_type: Type) -> Value {
        if self.one_in(8) {
            Value::Null
        } else {
            self.value(sql_type)
        }
    }

    pub fn value(&mut self, sql_type: Type) -> Value {
        if sql_type.array {
            return self.array(sql_type.element());
        }
        loop {
            if let Ok(value) = apply_modifier(self.scalar(sql_type.kind), sql_type, true) {
                return value;
            }
        }
    }

    fn array(&mut self, element_type: Type) -> Value {
        let dimensions: Dimensions = (0..self.0.random_range(0..4))
            .map(|_| Dimension {
                lower: self.pick(&[1, 1, 1, 0, -3]),
                length: self.0.random_range(1..3),
            })
            .collect();
        let count = Array::count_elements(&dimensions).unwrap();
        let elements = (0..count).map(|_| self.nullable(element_type)).collect();
        Array::with_dimensions(dimensions, elements).unwrap().into()
    }

    fn scalar(&mut self, kind: Kind) -> Value {
        let integer = self.integer();
        match kind {
            Kind::Bool => (integer < 0).into(),
            Kind::Int2 => (integer as i16).into(),
            Kind::Int4 => (integer as i32).into(),
            Kind::Int8 => self
                .pick(&[integer, integer, integer, i64::MIN, i64::MAX])
                .into(),
            Kind::Char => Value::Int(integer & 0xff),
            _ if kind.is_oid() => (integer as u32).into(),
            Kind::Float4 => (self.float() as f32).into(),
            Kind::Float8 => self.float().into(),
            Kind::Numeric => self.numeric().into(),
            Kind::Bpchar => Value::Bpchar(self.string().into()),
            Kind::Text if self.one_in(10) => self.string().repeat(60).into(),
            Kind::Bytea => {
                let length = self.0.random_range(0..4);
                Value::Bytea(
                    (0..length)
                        .map(|_| self.pick(&[0, 1, b'\\', 0xff]))
                        .collect(),
                )
            }
            Kind::Date => {
                let infinity = self.pick(&[Date::INFINITY, Date::NEG_INFINITY]);
                Date::checked(integer >> 20).unwrap_or(infinity).into()
            }
            Kind::Timestamp | Kind::TimestampTz => {
                let infinity = self.pick(&[Timestamp::INFINITY, Timestamp::NEG_INFINITY]);
                Timestamp::checked(integer).unwrap_or(infinity).into()
            }
            Kind::Interval => self.interval().into(),
            _ => self.string().into(),
        }
    }

    fn float(&mut self) -> f64 {
        match self.0.random_range(0..4) {
            0 => self.pick(&[
                0.0,
                -0.0,
                f64::NAN,
                -f64::NAN,
                f64::INFINITY,
                f64::NEG_INFINITY,
            ]),
            1 => f64::from_bits(self.0.random()),
            _ => self.integer() as f64 / self.pick(&[1.0, 100.0, 1e9]),
        }
    }

    pub fn numeric(&mut self) -> Numeric {
        let scale = self.pick(&[0, 0, 1, 2, 2, 5, 19, 40, 300]);
        let mantissa = i128::from(self.integer());
        match self.0.random_range(0..10) {
            0 => self.pick(&[Numeric::NAN, Numeric::INFINITY, Numeric::NEG_INFINITY]),
            1 | 2 => Numeric::from(mantissa % 3).round(scale as i32).unwrap(),
            3 | 4 => Numeric::from_scaled(mantissa * i128::from(self.integer()), scale),
            5 => {
                let edge = self.pick(&[1, -1]) << self.pick(&[63, 64, 111, 112, 126]);
                Numeric::from_scaled(edge + mantissa % 2, scale)
            }
            _ => Numeric::from_scaled(mantissa, scale),
        }
    }

    fn string(&mut self) -> String {
        let pieces = [
            "a", "b", " ", " ", "\t", "é", "\"", "\\", "{", "}", ",", "null",
        ];
        (0..self.0.random_range(0..5))
            .map(|_| self.pick(&pieces))
            .collect()
    }

    fn interval(&mut self) -> Interval {
        match self.0.random_range(0..8) {
            0 => self.pick(&[Interval::INFINITY, Interval::NEG_INFINITY]),
            1..4 => Interval::new(
                self.pick(&[-1, 0, 1]),
                self.pick(&[-30, 0, 1, 30]),
                self.pick(&[-1, 0, 1]) * MICROS_PER_DAY,
            ),
            _ => Interval::new(self.integer() as i32, self.integer() as i32, self.integer()),
        }
    }
}
