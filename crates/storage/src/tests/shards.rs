//! Shards that share stores, split, move between them and leave, against a model of every version.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use albireo_types::{CommitTs, DataspaceId, ShardId, SqlState, StorageId};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use super::{ROWS, SHARD, open, read, stage, write};
use crate::*;

type Writes = BTreeMap<(Keyspace, Vec<u8>), Option<Vec<u8>>>;
type Versions = BTreeMap<u64, Option<Vec<u8>>>;

struct Shard {
    id: ShardId,
    bounds: Bounds,
    store: usize,
    /// At most one of these will commit, since they may share keys.
    staged: Vec<(LoadId, Writes)>,
}

struct Model {
    random: StdRng,
    spaces: Vec<Keyspace>,
    stores: Vec<Store>,
    directories: [TempDir; 2],
    shards: Vec<Shard>,
    versions: BTreeMap<(Keyspace, Vec<u8>), Versions>,
    now: u64,
}

fn copy(export: &mut Export, import: &mut Import) {
    while let Some(chunk) = export.next_chunk().unwrap() {
        import.add_chunk(&chunk).unwrap();
    }
}

impl Model {
    fn new(seed: u64) -> Model {
        let dataspace = DataspaceId(seed as u32 % 2);
        let index = match dataspace {
            DataspaceId::DEFAULT => KeyspaceKind::Index,
            _ => KeyspaceKind::LocalIndex,
        };
        // One index more than can have a family of its own.
        let kinds = [KeyspaceKind::Rows, index, KeyspaceKind::Rows, index, index];
        let space = |(kind, storage)| Keyspace {
            dataspace,
            storage: StorageId(storage),
            kind,
        };
        let directories = [(); 2].map(|()| TempDir::new().unwrap());
        Model {
            random: StdRng::seed_from_u64(seed),
            spaces: kinds.into_iter().zip(1..).map(space).collect(),
            stores: directories
                .iter()
                .map(|directory| open(directory.path()))
                .collect(),
            directories,
            shards: vec![Shard {
                id: SHARD,
                bounds: Bounds::whole(dataspace),
                store: 0,
                staged: Vec::new(),
            }],
            versions: BTreeMap::new(),
            now: 0,
        }
    }

    fn random_key(&mut self) -> (Keyspace, Vec<u8>) {
        let random = &mut self.random;
        let space = self.spaces[random.random_range(0..self.spaces.len())];
        let length = random.random_range(0..3);
        let row: Vec<u8> = (0..length)
            .map(|_| [0, 1, 0xff][random.random_range(0..3)])
            .collect();
        if space.kind != KeyspaceKind::LocalIndex {
            return (space, row);
        }
        let mut entry = vec![random.random_range(0..2)];
        append_routing(&mut entry, &row);
        (space, entry)
    }

    fn random_writes(&mut self, shard: usize) -> Writes {
        let mut writes = Writes::new();
        for _ in 0..20 {
            let (space, key) = self.random_key();
            if self.shards[shard].bounds.contains(space, &key) {
                let value = self
                    .random
                    .random_bool(0.7)
                    .then(|| self.now.to_be_bytes().to_vec());
                writes.insert((space, key), value);
            }
        }
        writes
    }

    fn note_commit(&mut self, writes: Writes) {
        for (key, value) in writes {
            self.versions
                .entry(key)
                .or_default()
                .insert(self.now, value);
        }
    }

    fn commit(&mut self, shard: usize) {
        let mut writes = self.random_writes(shard);
        let Shard { store, staged, .. } = &self.shards[shard];
        writes.retain(|key, _| staged.iter().all(|(_, load)| !load.contains_key(key)));
        let mut batch = self.stores[*store].batch();
        for ((space, key), value) in &writes {
            batch
                .put_version(*space, key, value.as_deref(), CommitTs(self.now))
                .unwrap();
        }
        batch.write().unwrap();
        self.note_commit(writes);
    }

    fn stage(&mut self, shard: usize) {
        let (load, writes) = (LoadId(self.now), self.random_writes(shard));
        let Shard {
            id, store, staged, ..
        } = &mut self.shards[shard];
        let store = &self.stores[*store];
        let mut batch = store.batch();
        for (&space, sequence) in self.spaces.iter().zip(0..) {
            let mut entries = Entries::new();
            for ((_, key), value) in writes.iter().filter(|((other, _), _)| *other == space) {
                entries.push_write(key, value.as_deref());
            }
            store
                .stage_chunk(&mut batch, (*id, load, sequence), space, &entries)
                .unwrap();
        }
        batch.write().unwrap();
        if !writes.is_empty() {
            staged.push((load, writes));
        }
    }

    /// Commits the oldest staged load, whose keys the later ones may have staged again, and discards those.
    fn end_loads(&mut self, shard: usize) {
        let Shard {
            id, store, staged, ..
        } = &mut self.shards[shard];
        let store = self.stores[*store].clone();
        let ids: Vec<_> = staged.iter().map(|(load, _)| *load).collect();
        assert_eq!(store.staged_loads(*id).unwrap(), ids);
        for (load, writes) in std::mem::take(staged) {
            let mut batch = store.batch();
            if load == ids[0] {
                store
                    .commit_load(&mut batch, load, CommitTs(self.now))
                    .unwrap();
                self.note_commit(writes);
            } else {
                store.discard_load(&mut batch, load).unwrap();
            }
            batch.write().unwrap();
        }
    }

    fn split(&mut self, shard: usize) {
        self.end_loads(shard);
        let parent = &mut self.shards[shard];
        let Some(middle) = self.stores[parent.store]
            .middle_key(&parent.bounds)
            .unwrap()
        else {
            return;
        };
        assert!(parent.bounds.range.start < middle && parent.bounds.range.contains(&middle));
        let mut bounds = parent.bounds.clone();
        bounds.range.start.clone_from(&middle);
        parent.bounds.range.end = Some(middle);
        let (id, store) = (ShardId(self.now + 1), parent.store);
        self.shards.push(Shard {
            id,
            bounds,
            store,
            staged: Vec::new(),
        });
    }

    /// The sender goes on, with writes that the export must not see, and then removes the shard before it is read.
    fn relocate(&mut self, shard: usize) {
        let Shard {
            id,
            bounds,
            store,
            staged,
        } = &mut self.shards[shard];
        let (from, to) = (&self.stores[*store], &self.stores[1 - *store]);
        let mut export = from.export(*id, bounds).unwrap();
        if let Some((load, _)) = staged.first() {
            let mut batch = from.batch();
            from.discard_load(&mut batch, *load).unwrap();
            batch.write().unwrap();
        }
        let mut batch = from.batch();
        for (space, key) in self
            .versions
            .keys()
            .filter(|(space, key)| bounds.contains(*space, key))
        {
            batch
                .put_version(*space, key, Some(b"later"), CommitTs(self.now))
                .unwrap();
        }
        batch.write().unwrap();
        from.flush().unwrap();
        // Otherwise the receiver has a stale replica the next time, which the import must replace.
        let is_removed = self.random.random();
        if is_removed {
            from.remove(*id, bounds).unwrap();
        }
        let mut import = to.import(*id, bounds);
        copy(&mut export, &mut import);
        import.install().unwrap();
        assert!(to.horizon() >= from.horizon());
        if is_removed {
            assert_eq!(from.staged_loads(*id).unwrap(), []);
            for (space, key) in self
                .versions
                .keys()
                .filter(|(space, key)| bounds.contains(*space, key))
            {
                assert_eq!(from.newest(*space, key).unwrap(), None);
            }
        }
        *store = 1 - *store;
    }

    fn restart(&mut self) {
        self.stores.iter().for_each(|store| store.flush().unwrap());
        let horizons: Vec<_> = self.stores.drain(..).map(|store| store.horizon()).collect();
        self.stores.extend(
            self.directories
                .iter()
                .map(|directory| open(directory.path())),
        );
        assert!(self.stores.iter().map(Store::horizon).eq(horizons));
    }

    fn check(&mut self, shard: usize) {
        let Shard { bounds, store, .. } = &self.shards[shard];
        let store = &self.stores[*store];
        let at = self.random.random_range(store.horizon().0..=self.now);
        for &space in &self.spaces {
            let mut expected = Vec::new();
            let mut digest = Digest::default();
            let inside = self
                .versions
                .iter()
                .filter(|((other, key), _)| *other == space && bounds.contains(space, key));
            for ((_, key), versions) in inside {
                let value = versions
                    .range(..=at)
                    .next_back()
                    .and_then(|(_, value)| value.as_deref());
                assert_eq!(
                    store.get(space, key, CommitTs(at)).unwrap().as_deref(),
                    value
                );
                if let Some(value) = value {
                    expected.push(key.clone());
                    digest.add(key, value);
                }
            }
            let mut found = Vec::new();
            let visit = |key: &[u8], _: Version<'_>| {
                found.extend(bounds.contains(space, key).then(|| key.to_vec()));
                Ok(ControlFlow::Continue(()))
            };
            store
                .scan(space, &KeyRange::ALL, false, CommitTs(at), visit)
                .unwrap();
            assert_eq!(found, expected, "{space:?} at {at}");
            assert_eq!(store.digest(space, bounds, CommitTs(at)).unwrap(), digest);
        }
    }

    fn step(&mut self) {
        self.now += 1;
        let shard = self.random.random_range(0..self.shards.len());
        match self.random.random_range(0..40) {
            0..20 => self.commit(shard),
            20..25 => self.stage(shard),
            25..28 => self.end_loads(shard),
            28..30 if self.shards.len() < 5 => self.split(shard),
            28..36 => self.relocate(shard),
            36..39 => {
                let store = &self.stores[self.shards[shard].store];
                store.advance_horizon(CommitTs(self.now.saturating_sub(15)));
                store
                    .collect_garbage(self.spaces[self.now as usize % self.spaces.len()])
                    .unwrap();
            }
            _ => self.restart(),
        }
        let other = self.random.random_range(0..self.shards.len());
        self.check(shard);
        self.check(other);
    }
}

#[test]
fn shards_keep_every_version_through_splits_and_moves() {
    let seeds = std::env::var("ALBIREO_SEEDS").map_or(4, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut model = Model::new(seed);
        (0..150).for_each(|_| model.step());

        // Stores whose shards have all left keep nothing of them.
        for store in &model.stores {
            for Shard { id, bounds, .. } in &model.shards {
                store.remove(*id, bounds).unwrap();
            }
            assert!(
                model
                    .spaces
                    .iter()
                    .all(|&space| store.stored_versions(space).unwrap() == 0)
            );
        }
        model.restart();
        for store in &model.stores {
            assert_eq!(
                store.keyspaces(&Bounds::whole(model.spaces[0].dataspace)),
                []
            );
            assert_eq!(store.index_family_count(), 0);
        }
    }
}

#[test]
fn a_large_export_comes_in_small_chunks_with_its_metadata() {
    let directories = [(); 2].map(|()| TempDir::new().unwrap());
    let [from, to] = [0, 1].map(|index| open(directories[index].path()));
    let bounds = Bounds::whole(DataspaceId::DEFAULT);
    for key in 0..2000 {
        write(&from, ROWS, &key.to_string(), Some(&"x".repeat(10_000)), 1);
    }
    for (store, keys) in [(&from, ["1 new", "2 other"]), (&to, ["1 stale", "3 kept"])] {
        let mut batch = store.batch();
        keys.iter()
            .for_each(|key| batch.put_metadata(Metadata::Shards, key.as_bytes(), b""));
        batch.write().unwrap();
    }
    let export = from.export(SHARD, &bounds).unwrap();
    let mut export = export.with_metadata(Metadata::Shards, KeyRange::prefix(b"1"));
    let mut import = to.import(SHARD, &bounds);
    while let Some(chunk) = export.next_chunk().unwrap() {
        assert!(chunk.len() < 1_100_000);
        import.add_chunk(&chunk).unwrap();
    }
    assert_eq!(read(&to, ROWS, "7", 1), None);
    assert_eq!(import.install().unwrap().latest[&ROWS], CommitTs(1));

    let digest = to.digest(ROWS, &bounds, CommitTs(1)).unwrap();
    assert_eq!(
        (digest.rows, digest),
        (2000, from.digest(ROWS, &bounds, CommitTs(1)).unwrap())
    );
    let has = |key: &str| {
        to.metadata(Metadata::Shards, key.as_bytes())
            .unwrap()
            .is_some()
    };
    assert_eq!(
        ["1 new", "1 stale", "2 other", "3 kept"].map(has),
        [true, false, false, true]
    );
}

#[test]
fn a_damaged_stream_is_refused_and_changes_nothing() {
    let directories = [(); 2].map(|()| TempDir::new().unwrap());
    let [from, to] = [0, 1].map(|index| open(directories[index].path()));
    let bounds = Bounds::whole(DataspaceId::DEFAULT);
    write(&to, ROWS, "a", Some("kept"), 1);
    write(&from, ROWS, "a", Some("old"), 1);
    write(&from, ROWS, "a", Some("new"), 2);
    stage(&from, 7, &[("a", None)]);
    let mut export = from.export(SHARD, &bounds).unwrap();
    let chunks: Vec<_> = std::iter::from_fn(|| export.next_chunk().unwrap()).collect();
    let receive = |chunks: &[Vec<u8>]| {
        let mut import = to.import(SHARD, &bounds);
        chunks
            .iter()
            .try_for_each(|chunk| import.add_chunk(chunk))
            .map(|()| import)
    };

    let mut random = StdRng::seed_from_u64(1);
    for round in 0..200 {
        let mut damaged = chunks.clone();
        let victim = random.random_range(0..chunks.len());
        let place = random.random_range(0..chunks[victim].len());
        match round % 4 {
            0 => drop(damaged.remove(victim)),
            1 => damaged.insert(victim, chunks[victim].clone()),
            2 => damaged[victim].truncate(place),
            _ => damaged[victim][place] ^= 1 << random.random_range(0..8),
        }
        let error = receive(&damaged).and_then(Import::install).err().unwrap();
        assert_eq!(error.state, SqlState::PROTOCOL_VIOLATION, "{error}");
    }
    assert_eq!(read(&to, ROWS, "a", 9).as_deref(), Some("kept"));
    assert_eq!(
        directories[1]
            .path()
            .join("staging")
            .read_dir()
            .unwrap()
            .count(),
        0
    );
}
