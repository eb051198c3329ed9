//! Distinct-value estimates: HyperLogLog (Flajolet and others, 2007), with linear counting for
//! small sets.

use arrow::array::{ArrayRef, AsArray, downcast_primitive_array};
use arrow::datatypes::{DataType, ToByteSlice};
use serde::{Deserialize, Serialize};

/// 1,024 registers give a standard error of about 3%.
const INDEX_BITS: u32 = 10;
const REGISTERS: usize = 1 << INDEX_BITS;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sketch {
    registers: Vec<u8>,
}

impl Default for Sketch {
    fn default() -> Self {
        Self {
            registers: vec![0; REGISTERS],
        }
    }
}

impl Sketch {
    pub fn add_array(&mut self, array: &ArrayRef) {
        let array = array.as_ref();
        downcast_primitive_array! {
            array => array.iter().flatten().for_each(|value| self.add(value.to_byte_slice())),
            DataType::Boolean => {
                array.as_boolean().iter().flatten().for_each(|value| self.add(&[value.into()]));
            }
            DataType::Utf8View => {
                array.as_string_view().iter().flatten().for_each(|text| self.add(text.as_bytes()));
            }
            DataType::BinaryView => {
                array.as_binary_view().iter().flatten().for_each(|bytes| self.add(bytes));
            }
            _ => self.add_array(array.as_any_dictionary().values()),
        }
    }

    #[inline]
    fn add(&mut self, value: &[u8]) {
        let hash = stable_hash(value);
        let rank = (hash << INDEX_BITS)
            .leading_zeros()
            .min(u64::BITS - INDEX_BITS) as u8
            + 1;
        let register = &mut self.registers[(hash >> (u64::BITS - INDEX_BITS)) as usize];
        *register = rank.max(*register);
    }

    pub fn merge(&mut self, other: &Self) {
        for (register, other) in self.registers.iter_mut().zip(&other.registers) {
            *register = (*register).max(*other);
        }
    }

    pub fn estimate(&self) -> u64 {
        let count = REGISTERS as f64;
        let harmonic: f64 = self
            .registers
            .iter()
            .map(|&rank| (-f64::from(rank)).exp2())
            .sum();
        let raw = 0.7213 / (1.0 + 1.079 / count) * count * count / harmonic;
        let empty = self.registers.iter().filter(|&&rank| rank == 0).count();
        if raw <= 2.5 * count && empty > 0 {
            return (count * (count / empty as f64).ln()).round() as u64;
        }
        raw.round() as u64
    }
}

/// Sketches are stored, so their hash may never change, which rules out the hash tables' own.
#[inline]
fn stable_hash(bytes: &[u8]) -> u64 {
    let fold = |state: u64, word: u64| {
        let product = u128::from(state ^ word) * 0x9e37_79b9_7f4a_7c15;
        (product >> 64) as u64 ^ product as u64
    };
    let (words, rest) = bytes.as_chunks::<8>();
    let start = 0x243f_6a88_85a3_08d3;
    let state = words
        .iter()
        .fold(start, |state, word| fold(state, u64::from_le_bytes(*word)));
    let last = rest
        .iter()
        .fold(0, |word, &byte| word << 8 | u64::from(byte));
    fold(fold(state, last), bytes.len() as u64)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Int32Array, Int64Array, StringViewArray};

    use super::*;

    #[test]
    fn estimates_are_within_a_tenth() {
        for distinct in [1, 25, 1000, 4000, 100_000] {
            let values = (0..2 * distinct).map(|value| value % distinct);
            let names = values.clone().map(|value| format!("Customer#{value:09}"));
            let arrays: [ArrayRef; 3] = [
                Arc::new(Int32Array::from_iter_values(values.clone())),
                Arc::new(Int64Array::from_iter_values(
                    values.map(|value| i64::from(value) * 100),
                )),
                Arc::new(StringViewArray::from_iter_values(names)),
            ];
            for array in arrays {
                let mut sketch = Sketch::default();
                sketch.add_array(&array);
                let ratio = sketch.estimate() as f64 / f64::from(distinct);
                assert!(
                    (0.9..1.1).contains(&ratio),
                    "{distinct} of {}: {ratio}",
                    array.data_type()
                );
            }
        }
    }
}
