//! A bloom filter that keeps each key's bits in one word, so that a probe misses the cache at most once.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

/// With five bits set for each, about one probe in a hundred is a false positive.
const KEYS_FOR_EACH_WORD: usize = 5;
const BITS_SET: u32 = 5;

#[derive(Clone, Copy)]
pub(super) struct KeyHash(u64);

impl KeyHash {
    pub fn of(key: &[u8]) -> KeyHash {
        KeyHash(FixedState::default().hash_one(key))
    }

    fn bits(self) -> u64 {
        (0..BITS_SET).fold(0, |bits, index| bits | 1 << (self.0 >> (6 * index) & 63))
    }

    fn word(self, words: usize) -> usize {
        (((self.0 >> 32) * words as u64) >> 32) as usize
    }
}

pub(super) struct Bloom(Vec<u64>);

impl Bloom {
    pub fn bytes_for(keys: usize) -> usize {
        (keys / KEYS_FOR_EACH_WORD + 1) * size_of::<u64>()
    }

    pub fn new(keys: usize) -> Bloom {
        Bloom(vec![0; Bloom::bytes_for(keys) / size_of::<u64>()])
    }

    pub fn insert(&mut self, hash: KeyHash) {
        let word = hash.word(self.0.len());
        self.0[word] |= hash.bits();
    }

    pub fn may_contain(&self, hash: KeyHash) -> bool {
        !self.0[hash.word(self.0.len())] & hash.bits() == 0
    }
}
