//! Which keys belong to a shard.
//!
//! Every key has a *routing key*, and a shard is one range of its dataspace's routing keys:
//!
//! ```text
//! in the default dataspace   storage id, key      so tables and indexes follow one another
//! in any other               the key itself       which starts with the table's routing prefix
//! an entry of a local index  the end of the key   a copy of its row's key, or of that key's routing prefix
//! ```

use albireo_types::DataspaceId;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::keyspace::{KeyRange, Keyspace, KeyspaceKind};

pub type RoutingKey = SmallVec<[u8; 64]>;

/// The keys of one shard.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    pub dataspace: DataspaceId,
    /// Of routing keys.
    pub range: KeyRange,
}

/// Ends the key of a local index's entry with what routes it, and then with the length of that.
pub fn append_routing(key: &mut Vec<u8>, routing: &[u8]) {
    key.extend_from_slice(routing);
    key.extend_from_slice(&(routing.len() as u16).to_be_bytes());
}

fn trailing_routing(key: &[u8]) -> &[u8] {
    key.split_last_chunk().map_or(&[], |(rest, &length)| {
        &rest[rest.len().saturating_sub(u16::from_be_bytes(length).into())..]
    })
}

impl Keyspace {
    #[inline]
    pub fn routing_key(self, key: &[u8]) -> RoutingKey {
        let mut routing = RoutingKey::new();
        if self.kind == KeyspaceKind::LocalIndex {
            routing.extend_from_slice(trailing_routing(key));
            return routing;
        }
        if self.dataspace == DataspaceId::DEFAULT {
            routing.extend_from_slice(&self.storage.0.to_be_bytes());
        }
        routing.extend_from_slice(key);
        routing
    }

    /// The routing keys that keys of `range` can have.
    pub fn routing_range(self, range: &KeyRange) -> KeyRange {
        if self.kind == KeyspaceKind::LocalIndex {
            return KeyRange::ALL;
        }
        let start = self.routing_key(&range.start).into_vec();
        let end = match &range.end {
            Some(end) => Some(self.routing_key(end).into_vec()),
            None => KeyRange::prefix(&self.routing_key(&[])).end,
        };
        KeyRange { start, end }
    }
}

impl Bounds {
    pub fn whole(dataspace: DataspaceId) -> Bounds {
        Bounds {
            dataspace,
            range: KeyRange::ALL,
        }
    }

    #[inline]
    pub fn contains(&self, space: Keyspace, key: &[u8]) -> bool {
        space.dataspace == self.dataspace && self.range.contains(&space.routing_key(key))
    }

    pub fn overlaps(&self, other: &Bounds) -> bool {
        self.dataspace == other.dataspace && self.range.overlaps(&other.range)
    }

    /// The keys of `space` that are inside, if any are. The entries of a local index lie among those of other shards,
    /// so its slice is every key, and each must be checked with [`Bounds::contains`].
    pub fn slice(&self, space: Keyspace) -> Option<KeyRange> {
        if space.dataspace != self.dataspace {
            return None;
        }
        if space.kind == KeyspaceKind::LocalIndex {
            return Some(KeyRange::ALL);
        }
        let prefix = space.routing_key(&[]);
        let inside = self.range.intersection(&KeyRange::prefix(&prefix))?;
        let key_of = |routing: &[u8]| routing.strip_prefix(&prefix[..]).map(<[u8]>::to_vec);
        Some(KeyRange {
            start: key_of(&inside.start).unwrap_or_default(),
            end: inside.end.as_deref().and_then(key_of),
        })
    }
}
