//! Integers, dates, timestamps and decimals, which are all plain integers in Arrow.

use std::sync::Arc;

use albireo_types::column::Layout;
use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::{
    ArrowNativeTypeOp, DataType, Decimal64Type, Decimal128Type, Int16Type, Int32Type, Int64Type,
};

use super::Column;

/// Evaluates `$body` with `$values` bound to the array's values, as a slice of their own width.
macro_rules! with_integers {
    ($array:expr, $values:ident => $body:expr) => {{
        use arrow::array::AsArray as _;
        use arrow::datatypes as types;
        let array: &dyn arrow::array::Array = $array.as_ref();
        match array.data_type() {
            types::DataType::Int16 => {
                let $values: &[i16] = array.as_primitive::<types::Int16Type>().values();
                $body
            }
            types::DataType::Int32 => {
                let $values: &[i32] = array.as_primitive::<types::Int32Type>().values();
                $body
            }
            types::DataType::Decimal128(..) => {
                let $values: &[i128] = array.as_primitive::<types::Decimal128Type>().values();
                $body
            }
            _ => {
                let $values: &[i64] = <i64 as $crate::data::Lane>::view(array)
                    .expect("lowering gives integer kernels only integer layouts");
                $body
            }
        }
    }};
}
pub(crate) use with_integers;

/// A width of integer.
pub trait Lane: ArrowNativeTypeOp + Ord {
    /// Keeps the low bits. Wrapping arithmetic on those is exact whenever its result fits.
    fn wrap(value: i128) -> Self;

    fn wide(self) -> i128;

    /// The array's values, if they have this width.
    fn view(array: &dyn Array) -> Option<&ScalarBuffer<Self>>;

    /// `layout` must have this width.
    fn array(values: Vec<Self>, nulls: Option<NullBuffer>, layout: Layout) -> ArrayRef;
}

macro_rules! lane {
    ($native:ty: $($pattern:pat => $arrow:ty),+) => {
        impl Lane for $native {
            #[inline(always)]
            fn wrap(value: i128) -> Self {
                value as Self
            }

            #[inline(always)]
            fn wide(self) -> i128 {
                self.into()
            }

            fn view(array: &dyn Array) -> Option<&ScalarBuffer<Self>> {
                match array.data_type() {
                    $($pattern => Some(array.as_primitive::<$arrow>().values()),)+
                    _ => None,
                }
            }

            fn array(values: Vec<Self>, nulls: Option<NullBuffer>, layout: Layout) -> ArrayRef {
                match layout.data_type() {
                    $(data_type @ $pattern => {
                        let array = PrimitiveArray::<$arrow>::new(values.into(), nulls);
                        Arc::new(array.with_data_type(data_type))
                    })+
                    other => unreachable!("{other} does not hold {}", stringify!($native)),
                }
            }
        }
    };
}

lane!(i16: DataType::Int16 => Int16Type);
lane!(i32: DataType::Int32 => Int32Type);
lane!(i64: DataType::Int64 => Int64Type, DataType::Decimal64(..) => Decimal64Type);
lane!(i128: DataType::Decimal128(..) => Decimal128Type);

impl Column {
    /// Gathers, widens and maps in one pass. `map` also sees whatever lies under the nulls.
    #[inline]
    pub fn map_integers<T: Lane, R>(&self, map: impl Fn(T) -> R) -> Vec<R> {
        with_integers!(self.entries, values => match &self.picks {
            Some(picks) => {
                picks.iter().map(|&pick| map(T::wrap(values[pick as usize].wide()))).collect()
            }
            None => values.iter().map(|value| map(T::wrap(value.wide()))).collect(),
        })
    }

    /// One integer for each row, copied only if need be.
    pub fn integers<T: Lane>(&self) -> ScalarBuffer<T> {
        match (T::view(&self.entries), &self.picks) {
            (Some(values), None) => values.clone(),
            _ => self.map_integers(|value: T| value).into(),
        }
    }
}
