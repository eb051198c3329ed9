//! Bit masks, made by loops that the compiler turns into SIMD.

use arrow::buffer::{BooleanBuffer, Buffer};

use super::Picks;

/// One bit for each value.
#[inline]
pub fn test_each<T: Copy>(values: &[T], test: impl Fn(T) -> bool) -> BooleanBuffer {
    let pack = |block: &[T]| {
        let bits = block.iter().enumerate();
        bits.fold(0u64, |word, (bit, &value)| {
            word | u64::from(test(value)) << bit
        })
    };
    let (blocks, rest) = values.as_chunks::<64>();
    let mut words = Vec::with_capacity(blocks.len() + 1);
    words.extend(blocks.iter().map(|block| pack(block)));
    words.push(pack(rest));
    BooleanBuffer::new(Buffer::from_vec(words), 0, values.len())
}

/// One bit for each picked value, or for each value if there are no picks.
#[inline]
pub fn test_picked<T: Copy>(
    values: &[T],
    picks: Option<&Picks>,
    test: impl Fn(T) -> bool,
) -> BooleanBuffer {
    match picks {
        Some(picks) => test_each(picks, |pick| test(values[pick as usize])),
        None => test_each(values, test),
    }
}

/// The bits of `words` that have these numbers.
pub fn look_up(words: &[u64], numbers: &[usize]) -> BooleanBuffer {
    // Only the loads are left to scalar code.
    let pack = |numbers: &[usize; 64]| {
        let words = numbers.map(|number| words[number / 64]);
        (0..64).fold(0u64, |packed, bit| {
            packed | (words[bit] >> (numbers[bit] % 64) & 1) << bit
        })
    };
    let (blocks, rest) = numbers.as_chunks::<64>();
    let mut packed = Vec::with_capacity(blocks.len() + 1);
    packed.extend(blocks.iter().map(pack));
    packed.push(pack(&std::array::from_fn(|bit| {
        rest.get(bit).copied().unwrap_or(0)
    })));
    BooleanBuffer::new(Buffer::from_vec(packed), 0, numbers.len())
}

pub fn gather(mask: &BooleanBuffer, picks: &[u32]) -> BooleanBuffer {
    if mask.len() <= 64 {
        let word = mask.bit_chunks().iter_padded().next().unwrap_or(0);
        return test_each(picks, |pick| word >> (pick % 64) & 1 == 1);
    }
    let (bytes, offset) = (mask.values(), mask.offset());
    test_each(picks, |pick| {
        let bit = offset + pick as usize;
        bytes[bit / 8] >> (bit % 8) & 1 == 1
    })
}

/// For each byte, the positions of its set bits.
static SET_BITS: [[u8; 8]; 256] = {
    let mut table = [[0; 8]; 256];
    let mut byte = 0;
    while byte < 256 {
        let (mut bit, mut found) = (0, 0);
        while bit < 8 {
            if byte >> bit & 1 == 1 {
                table[byte][found] = bit;
                found += 1;
            }
            bit += 1;
        }
        byte += 1;
    }
    table
};

/// The positions of the set bits.
pub fn positions(mask: &BooleanBuffer) -> Picks {
    let count = mask.count_set_bits();
    if count * 32 < mask.len() {
        let mut positions = Vec::with_capacity(count);
        positions.extend(mask.set_indices_u32());
        return positions.into();
    }
    // Eight are written at a time with no branch, and the surplus is overwritten.
    let mut positions = vec![0u32; count + 8];
    let (mut found, mut base) = (0, 0);
    for word in mask.bit_chunks().iter_padded() {
        for byte in word.to_le_bytes() {
            let next = SET_BITS[byte as usize].map(|bit| base + u32::from(bit));
            positions[found..found + 8].copy_from_slice(&next);
            found += byte.count_ones() as usize;
            base += 8;
        }
    }
    positions.truncate(count);
    positions.into()
}

/// A mask of `len` bits in which bit `picks[i]` is bit `i` of `mask`, and the others are clear.
pub fn scatter(mask: &BooleanBuffer, picks: &[u32], len: usize) -> BooleanBuffer {
    let mut words = vec![0u64; len.div_ceil(64)];
    for index in mask.set_indices() {
        let bit = picks[index] as usize;
        words[bit / 64] |= 1 << (bit % 64);
    }
    BooleanBuffer::new(Buffer::from_vec(words), 0, len)
}
