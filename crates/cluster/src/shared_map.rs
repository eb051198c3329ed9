//! An ordered map whose clones share their unchanged parts.
//!
//! It is a B-tree of reference-counted nodes. Cloning it takes constant time, and a change copies
//! only the nodes on one path, so readers keep a version without a lock while a writer makes the
//! next. Nodes split when they are full and go when they are empty; they are not merged.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const MAX_NODE_LENGTH: usize = 32;

#[derive(Clone, Debug)]
pub(crate) struct SharedMap<K, V> {
    root: Arc<Node<K, V>>,
    length: usize,
}

#[derive(Clone, Debug)]
enum Node<K, V> {
    Leaf(Vec<(K, V)>),
    /// Each child under its least key.
    Branch(Vec<(K, Arc<Node<K, V>>)>),
}

impl<K, V> Default for SharedMap<K, V> {
    fn default() -> Self {
        SharedMap {
            root: Arc::new(Node::Leaf(Vec::new())),
            length: 0,
        }
    }
}

/// The position of the last entry for which `is_at_or_before` holds, or else 0.
#[inline]
fn floor_position<K, T>(entries: &[(K, T)], is_at_or_before: impl Fn(&K) -> bool) -> usize {
    let after = entries.partition_point(|(key, _)| is_at_or_before(key));
    after.saturating_sub(1)
}

impl<K: Ord + Clone, V: Clone> SharedMap<K, V> {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn get(&self, wanted: &K) -> Option<&V> {
        let (key, value) = self.floor(|key| key <= wanted)?;
        (key == wanted).then_some(value)
    }

    /// The last entry for which `is_at_or_before` holds. It must hold for all before that one too.
    #[inline]
    pub fn floor(&self, is_at_or_before: impl Fn(&K) -> bool) -> Option<&(K, V)> {
        let mut node = &*self.root;
        loop {
            match node {
                Node::Branch(children) => {
                    node = &children[floor_position(children, &is_at_or_before)].1;
                }
                Node::Leaf(entries) => {
                    let after = entries.partition_point(|(key, _)| is_at_or_before(key));
                    return entries[..after].last();
                }
            }
        }
    }

    pub fn iter(&self) -> Iter<'_, K, V> {
        self.iter_from(|_| false)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }

    /// The entries from the [`floor`](Self::floor) on, or all if there is none.
    pub fn iter_from(&self, is_at_or_before: impl Fn(&K) -> bool) -> Iter<'_, K, V> {
        let mut branches = Vec::new();
        let mut node = &*self.root;
        loop {
            match node {
                Node::Branch(children) => {
                    let position = floor_position(children, &is_at_or_before);
                    branches.push(children[position + 1..].iter());
                    node = &children[position].1;
                }
                Node::Leaf(entries) => {
                    let leaf = entries[floor_position(entries, &is_at_or_before)..].iter();
                    return Iter { branches, leaf };
                }
            }
        }
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.length += usize::from(self.get(&key).is_none());
        if let Some(upper) = Arc::make_mut(&mut self.root).insert(key, value) {
            let halves = [self.root.clone(), Arc::new(upper)];
            let children = halves.map(|half| (half.least_key().clone(), half));
            self.root = Arc::new(Node::Branch(children.into()));
        }
    }

    pub fn remove(&mut self, key: &K) {
        if self.get(key).is_none() {
            return;
        }
        self.length -= 1;
        Arc::make_mut(&mut self.root).remove(key);
        while let Node::Branch(children) = &*self.root
            && let [(_, only)] = &children[..]
        {
            self.root = only.clone();
        }
    }
}

impl<K: Ord + Clone, V: Clone> Node<K, V> {
    fn least_key(&self) -> &K {
        match self {
            Node::Leaf(entries) => &entries[0].0,
            Node::Branch(children) => &children[0].0,
        }
    }

    /// Returns the upper half, if the node had to split.
    fn insert(&mut self, key: K, value: V) -> Option<Node<K, V>> {
        fn overflow<T>(entries: &mut Vec<T>) -> Option<Vec<T>> {
            (entries.len() > MAX_NODE_LENGTH).then(|| entries.split_off(entries.len() / 2))
        }
        match self {
            Node::Leaf(entries) => {
                match entries.binary_search_by(|(other, _)| other.cmp(&key)) {
                    Ok(position) => entries[position].1 = value,
                    Err(position) => entries.insert(position, (key, value)),
                }
                overflow(entries).map(Node::Leaf)
            }
            Node::Branch(children) => {
                let position = floor_position(children, |other| *other <= key);
                let (least, child) = &mut children[position];
                if key < *least {
                    *least = key.clone();
                }
                let upper = Arc::make_mut(child).insert(key, value)?;
                children.insert(position + 1, (upper.least_key().clone(), Arc::new(upper)));
                overflow(children).map(Node::Branch)
            }
        }
    }

    /// Returns whether the node is left empty.
    fn remove(&mut self, key: &K) -> bool {
        match self {
            Node::Leaf(entries) => {
                entries.retain(|(other, _)| other != key);
                entries.is_empty()
            }
            Node::Branch(children) => {
                let position = floor_position(children, |other| other <= key);
                let (least, child) = &mut children[position];
                if Arc::make_mut(child).remove(key) {
                    children.remove(position);
                } else if least == key {
                    *least = child.least_key().clone();
                }
                children.is_empty()
            }
        }
    }
}

type Children<'map, K, V> = std::slice::Iter<'map, (K, Arc<Node<K, V>>)>;

pub(crate) struct Iter<'map, K, V> {
    branches: Vec<Children<'map, K, V>>,
    leaf: std::slice::Iter<'map, (K, V)>,
}

impl<'map, K, V> Iterator for Iter<'map, K, V> {
    type Item = &'map (K, V);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(entry) = self.leaf.next() {
                return Some(entry);
            }
            match self.branches.last_mut()?.next().map(|(_, child)| &**child) {
                Some(Node::Leaf(entries)) => self.leaf = entries.iter(),
                Some(Node::Branch(children)) => self.branches.push(children.iter()),
                None => drop(self.branches.pop()),
            }
        }
    }
}

impl<K: Ord + Clone, V: Clone> FromIterator<(K, V)> for SharedMap<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut map = SharedMap::default();
        for (key, value) in entries {
            map.insert(key, value);
        }
        map
    }
}

impl<K: Ord + Clone + Serialize, V: Clone + Serialize> Serialize for SharedMap<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.iter().collect::<Vec<_>>().serialize(serializer)
    }
}

impl<'de, K, V> Deserialize<'de> for SharedMap<K, V>
where
    K: Ord + Clone + Deserialize<'de>,
    V: Clone + Deserialize<'de>,
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::<(K, V)>::deserialize(deserializer).map(SharedMap::from_iter)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn it_agrees_with_the_standard_map_and_leaves_its_clones_alone() {
        let mut random = StdRng::seed_from_u64(1);
        let (mut map, mut model) = (SharedMap::default(), BTreeMap::new());
        let mut versions = Vec::new();
        for step in 0..60_000u32 {
            let key: u16 = random.random_range(0..3000);
            // It grows to three levels, is emptied, and grows again.
            if random.random_bool(if step / 20_000 == 1 { 0.0 } else { 0.8 }) {
                map.insert(key, step);
                model.insert(key, step);
            } else {
                map.remove(&key);
                model.remove(&key);
            }
            let probe = random.random_range(0..3000);
            let floor = model.range(..=probe).next_back().map(|(k, v)| (*k, *v));
            assert_eq!(map.floor(|key| *key <= probe).copied(), floor);
            assert_eq!(map.get(&probe), model.get(&probe));
            assert_eq!(map.len(), model.len());
            if step % 1000 == 0 {
                let rest = model.range(floor.map_or(0, |(key, _)| key)..);
                let found = map.iter_from(|key| *key <= probe);
                assert!(found.map(|(key, value)| (key, value)).eq(rest));
                versions.push((map.clone(), model.clone()));
            }
        }
        for (map, model) in versions {
            assert!(map.iter().copied().eq(model));
        }
    }
}
