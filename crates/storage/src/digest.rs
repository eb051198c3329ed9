//! Summaries by which replicas are compared.

use std::hash::Hasher;
use std::ops::{AddAssign, ControlFlow};

use albireo_types::{CommitTs, Result};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use crate::bounds::Bounds;
use crate::keyspace::{Keyspace, KeyspaceKind};
use crate::store::Store;

/// A summary of some rows that does not depend on their order. The digests of disjoint sets add up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    pub rows: u64,
    pub hash: u64,
}

impl Digest {
    pub fn add(&mut self, key: &[u8], value: &[u8]) {
        let mut hasher = XxHash64::with_seed(key.len() as u64);
        hasher.write(key);
        hasher.write(value);
        *self += Digest {
            rows: 1,
            hash: hasher.finish(),
        };
    }
}

impl AddAssign for Digest {
    fn add_assign(&mut self, other: Digest) {
        self.rows += other.rows;
        self.hash = self.hash.wrapping_add(other.hash);
    }
}

impl Store {
    /// The digest of the keys and values of `space` within `bounds` at a timestamp. Reads all of them.
    pub fn digest(&self, space: Keyspace, bounds: &Bounds, at: CommitTs) -> Result<Digest> {
        let mut digest = Digest::default();
        let Some(slice) = bounds.slice(space) else {
            return Ok(digest);
        };
        self.scan(space, &slice, false, at, |key, version| {
            if space.kind != KeyspaceKind::LocalIndex || bounds.contains(space, key) {
                digest.add(key, version.value);
            }
            Ok(ControlFlow::Continue(()))
        })?;
        self.check_readable(at)?;
        Ok(digest)
    }
}
