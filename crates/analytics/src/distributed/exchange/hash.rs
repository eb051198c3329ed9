//! The hash that a shuffle goes by. Values that are equal in SQL have the same, in any layout and on any node.

use albireo_types::column::{Layout, Reader};
use albireo_types::key::{self, KeyOrder};
use albireo_types::{Kind, Result, Value};
use arrow::array::AsArray;
use twox_hash::XxHash64;

use crate::data::{Chunk, Column, Picks, Shape};

const NULL: u64 = 0;

/// The rows that go to each receiver. `keys` has columns of these shapes.
pub fn partition(keys: &Chunk, shapes: &[Shape], receivers: usize) -> Result<Vec<Picks>> {
    let mut hashes = vec![0u64; keys.rows];
    for (column, shape) in keys.columns.iter().zip(shapes) {
        for (hash, word) in hashes.iter_mut().zip(words(column, *shape)?) {
            *hash = mix(hash.rotate_left(29) ^ word);
        }
    }
    let mut rows = vec![Vec::with_capacity(keys.rows / receivers * 5 / 4); receivers];
    for (row, hash) in hashes.into_iter().enumerate() {
        let receiver = ((hash >> 32) * receivers as u64) >> 32;
        rows[receiver as usize].push(row as u32);
    }
    Ok(rows.into_iter().map(Picks::from).collect())
}

/// One word for each row, as [`word_of`] would give.
fn words(column: &Column, shape: Shape) -> Result<Vec<u64>> {
    match shape.layout {
        Layout::Int16 | Layout::Int32 | Layout::Int64 if !shape.ty.is(Kind::Numeric) => {
            let mut words = column.map_integers(i64::cast_unsigned);
            if let Some(nulls) = column.nulls() {
                (!nulls.inner())
                    .set_indices()
                    .for_each(|row| words[row] = NULL);
            }
            Ok(words)
        }
        Layout::Text => {
            let word = |text: Option<&str>| text.map_or(NULL, |text| of_bytes(text.as_bytes()));
            Ok(column.flat()?.as_string_view().iter().map(word).collect())
        }
        _ => {
            let (reader, mut bytes) = (Reader::new(&column.flat()?, shape.ty)?, Vec::new());
            let word = |row| Ok(word_of(&reader.value(row)?, &mut bytes));
            (0..column.len()).map(word).collect()
        }
    }
}

fn word_of(value: &Value, bytes: &mut Vec<u8>) -> u64 {
    match value {
        Value::Null => NULL,
        Value::Int(number) => number.cast_unsigned(),
        Value::Date(date) => i64::from(date.0).cast_unsigned(),
        Value::Timestamp(timestamp) => timestamp.0.cast_unsigned(),
        Value::Text(text) => of_bytes(text.as_bytes()),
        Value::Bpchar(text) => of_bytes(text.trim_end_matches(' ').as_bytes()),
        _ => {
            bytes.clear();
            key::encode(value, KeyOrder::ASCENDING, bytes);
            of_bytes(bytes)
        }
    }
}

fn of_bytes(bytes: &[u8]) -> u64 {
    XxHash64::oneshot(0, bytes)
}

/// Unlike the multiplication by which a join places its keys, so that a task's keys still fill its table evenly.
fn mix(word: u64) -> u64 {
    let product = u128::from(word) * 0xD6E8_FEB8_6659_FD93;
    ((product >> 64) as u64 ^ product as u64).wrapping_mul(0xA076_1D64_78BD_642F)
}

#[cfg(test)]
mod tests {
    use albireo_types::{FormatSettings, Type, text};

    use super::*;

    fn receivers(ty: Type, layout: Layout, texts: &[&str]) -> Vec<Picks> {
        let parse = |text: &&str| text::parse(text, ty, &FormatSettings::default()).unwrap();
        let values: Vec<Value> = texts.iter().map(parse).chain([Value::Null]).collect();
        let shape = Shape::new(ty, layout);
        let keys = Chunk::new(vec![shape.build(&values).unwrap().into()], values.len());
        partition(&keys, &[shape], 1000).unwrap()
    }

    #[test]
    fn equal_values_meet_whatever_their_layouts() {
        let integers = ["-7", "0", "32767"];
        let narrow = receivers(Type::INT2, Layout::Int16, &integers);
        assert_eq!(narrow, receivers(Type::INT8, Layout::Int64, &integers));
        assert_eq!(
            receivers(
                Type::NUMERIC,
                Layout::Decimal64 { scale: 2 },
                &["1.50", "-3.00", "0.00"]
            ),
            receivers(Type::NUMERIC, Layout::Encoded, &["1.5", "-3", "0.0000"]),
        );
        assert_eq!(
            receivers(Type::FLOAT4, Layout::Float32, &["0", "NaN", "1.5"]),
            receivers(Type::FLOAT8, Layout::Float64, &["-0", "NaN", "1.5"]),
        );
        let sized = Type::BPCHAR.with_modifiers(&[4]).unwrap();
        assert_eq!(
            receivers(sized, Layout::Text, &["a", "", "b c"]),
            receivers(Type::BPCHAR, Layout::Encoded, &["a  ", " ", "b c"]),
        );
    }

    #[test]
    fn regular_keys_are_spread_evenly() {
        let shape = Shape::of_type(Type::INT8);
        for step in [1, 3, 1 << 20, 86_400_000_000] {
            let values: Vec<Value> = (0..6000).map(|key| Value::Int(key * step)).collect();
            let keys = Chunk::new(vec![shape.build(&values).unwrap().into()], values.len());
            for rows in partition(&keys, &[shape], 3).unwrap() {
                assert!((1800..2200).contains(&rows.len()), "{step}: {}", rows.len());
            }
        }
    }
}
