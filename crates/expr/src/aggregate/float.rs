//! Sums and statistics of floats. Deviations are summed by the method of Youngs and Cramer, which
//! does not cancel as a sum of squares would.

use albireo_types::{Result, Type, Value};

use super::{Accumulator, AggregateKind, SPREADS, unary};
use crate::Environment;
use crate::functions::arithmetic::{check_float, float_out_of_range};
use crate::registry::{Registry, Signature};

pub fn register(registry: &mut Registry) {
    for ty in [Type::FLOAT4, Type::FLOAT8] {
        let empty = Sum {
            narrow: ty == Type::FLOAT4,
            sum: None,
        };
        registry.aggregate("sum", AggregateKind::Sum, unary(ty, ty), empty);
        for (name, kind) in SPREADS.into_iter().chain([("avg", AggregateKind::Avg)]) {
            let empty = Spread {
                kind,
                moments: Moments::default(),
            };
            registry.aggregate(name, kind, unary(ty, Type::FLOAT8), empty);
        }
    }

    let statistics: [(&str, Statistic); 11] = [
        ("regr_sxx", |x, _, _| Some(x.squares)),
        ("regr_syy", |_, y, _| Some(y.squares)),
        ("regr_sxy", |_, _, products| Some(products)),
        ("regr_avgx", |x, _, _| Some(x.sum / x.count)),
        ("regr_avgy", |_, y, _| Some(y.sum / y.count)),
        ("covar_pop", |x, _, products| Some(products / x.count)),
        ("covar_samp", |x, _, products| {
            (x.count > 1.0).then(|| products / (x.count - 1.0))
        }),
        ("corr", |x, y, products| {
            (x.varies() && y.varies()).then(|| products / (x.squares * y.squares).sqrt())
        }),
        ("regr_r2", |x, y, products| {
            let explained = products * products / (x.squares * y.squares);
            x.varies()
                .then_some(if y.varies() { explained } else { 1.0 })
        }),
        ("regr_slope", |x, _, products| {
            x.varies().then(|| products / x.squares)
        }),
        ("regr_intercept", |x, y, products| {
            x.varies()
                .then(|| (y.sum - x.sum * products / x.squares) / x.count)
        }),
    ];
    for (name, statistic) in statistics {
        let signature = Signature::exact(&[Type::FLOAT8; 2], Type::FLOAT8);
        let (x, y) = Default::default();
        let empty = Regression {
            statistic,
            x,
            y,
            products: 0.0,
        };
        registry.aggregate(name, AggregateKind::Other, signature, empty);
    }
}

#[derive(Clone)]
struct Sum {
    /// Whether each step is rounded to a `real`.
    narrow: bool,
    sum: Option<f64>,
}

impl Accumulator for Sum {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        self.sum = match (self.sum, values[0].as_float()) {
            (Some(sum), Some(next)) => {
                let total = if self.narrow {
                    f64::from(sum as f32 + next as f32)
                } else {
                    sum + next
                };
                Some(check_float(
                    total,
                    sum.is_infinite() || next.is_infinite(),
                    true,
                )?)
            }
            (sum, next) => sum.or(next),
        };
        Ok(())
    }

    fn finish(&self, _: &dyn Environment) -> Result<Value> {
        Ok(self.sum.into())
    }
}

#[derive(Clone, Copy, Default)]
struct Moments {
    count: f64,
    sum: f64,
    /// Of the deviations from the mean. NaN once an input is not finite.
    squares: f64,
}

impl Moments {
    /// Gives the value's deviation from the new mean, times the count.
    fn add(&mut self, value: f64) -> Result<f64> {
        let was_finite = self.sum.is_finite();
        self.count += 1.0;
        self.sum += value;
        let deviation = value * self.count - self.sum;
        self.squares += deviation * deviation / self.divisor();
        if !was_finite || !value.is_finite() {
            self.squares = f64::NAN;
        } else if self.sum.is_infinite() || self.squares.is_infinite() {
            return Err(float_out_of_range("overflow"));
        }
        Ok(deviation)
    }

    fn divisor(&self) -> f64 {
        (self.count * (self.count - 1.0)).max(1.0)
    }

    fn varies(&self) -> bool {
        self.squares != 0.0
    }
}

#[derive(Clone)]
struct Spread {
    kind: AggregateKind,
    moments: Moments,
}

impl Accumulator for Spread {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        if let Value::Float(value) = values[0] {
            self.moments.add(value)?;
        }
        Ok(())
    }

    fn finish(&self, _: &dyn Environment) -> Result<Value> {
        let Moments {
            count,
            sum,
            squares,
        } = self.moments;
        let freedom = self.kind.degrees_of_freedom(count as i64) as f64;
        Ok(match self.kind {
            _ if freedom <= 0.0 => Value::Null,
            AggregateKind::Avg => Value::Float(sum / count),
            kind if kind.is_deviation() => Value::Float((squares / freedom).sqrt()),
            _ => Value::Float(squares / freedom),
        })
    }
}

/// From the moments of x and of y, and the sum of the products of their deviations.
type Statistic = fn(Moments, Moments, f64) -> Option<f64>;

#[derive(Clone)]
struct Regression {
    statistic: Statistic,
    x: Moments,
    y: Moments,
    products: f64,
}

impl Accumulator for Regression {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        if let [Value::Float(y), Value::Float(x)] = *values {
            self.products += self.x.add(x)? * self.y.add(y)? / self.x.divisor();
        }
        Ok(())
    }

    fn finish(&self, _: &dyn Environment) -> Result<Value> {
        let any = self.x.count > 0.0;
        Ok((self.statistic)(self.x, self.y, self.products)
            .filter(|_| any)
            .into())
    }
}
