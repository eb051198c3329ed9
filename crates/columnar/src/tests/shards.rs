//! Shards that share a copy, lag behind one another, split, leave and arrive, with crashes in between.
//!
//! Each shard has a log, as under Raft, and each store applies it at its own pace. Scans are held against the logs,
//! so this checks the row store too.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use albireo_schema::Table;
use albireo_storage::{Bounds, Entries, KeyRange, LoadId, Metadata};
use albireo_types::{ColumnId, CommitTs, ShardId, Type, Value};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::{Node, Row, SPACE, Writes, assert_scan, entries, manual, puts, table};
use crate::{ColumnSettings, Scan};

const KEYS: u32 = 240;

#[derive(Clone)]
enum Command {
    Commit(u64, Writes),
    Stage(LoadId, Writes),
    CommitLoad(u64, LoadId, Writes),
}

#[derive(Clone)]
struct Shard {
    id: ShardId,
    keys: std::ops::Range<u32>,
    log: Vec<Command>,
}

impl Shard {
    fn new(id: u64, keys: std::ops::Range<u32>) -> Shard {
        Shard {
            id: ShardId(id),
            keys,
            log: Vec::new(),
        }
    }

    fn range(&self) -> KeyRange {
        KeyRange {
            start: self.keys.start.to_be_bytes().to_vec(),
            end: Some(self.keys.end.to_be_bytes().to_vec()),
        }
    }

    fn bounds(&self) -> Bounds {
        Bounds {
            dataspace: SPACE.dataspace,
            range: self.range(),
        }
    }

    fn commits(&self) -> impl Iterator<Item = (usize, u64, &Writes)> {
        self.log
            .iter()
            .enumerate()
            .filter_map(|(index, command)| match command {
                Command::Commit(at, writes) | Command::CommitLoad(at, _, writes) => {
                    Some((index, *at, writes))
                }
                Command::Stage(..) => None,
            })
    }

    fn rows_at(&self, snapshot: u64) -> Writes {
        let seen = self.commits().filter(|(_, at, _)| *at <= snapshot);
        let mut rows = Writes::new();
        seen.for_each(|(.., writes)| rows.extend(writes.clone()));
        rows.retain(|key, _| self.keys.contains(key));
        rows
    }

    fn key(&self) -> [u8; 8] {
        self.id.0.to_be_bytes()
    }
}

impl Node {
    /// How much of the shard's log has been applied, if this node has a replica.
    fn applied(&self, shard: &Shard) -> Option<usize> {
        let stored = self
            .store
            .metadata(Metadata::Shards, &shard.key())
            .unwrap()?;
        Some(usize::from_be_bytes(stored.try_into().unwrap()))
    }

    fn set_applied(&self, shard: &Shard, applied: Option<usize>) {
        let mut batch = self.store.batch();
        match applied {
            Some(applied) => {
                batch.put_metadata(Metadata::Shards, &shard.key(), &applied.to_be_bytes())
            }
            None => batch.delete_metadata(Metadata::Shards, &shard.key()),
        }
        batch.write().unwrap();
        self.store.flush().unwrap();
    }

    fn apply_log(&self, shard: &Shard, until: usize) {
        for index in self.applied(shard).unwrap()..until {
            let mut batch = self.store.batch();
            let mut recorder = self.columns.recorder();
            match &shard.log[index] {
                Command::Commit(at, writes) => {
                    for (key, value) in entries(writes).writes() {
                        let existed = batch.put_version(SPACE, key, value, CommitTs(*at)).unwrap();
                        if existed || value.is_some() {
                            recorder.record(SPACE, key, CommitTs(*at), !existed);
                        }
                    }
                }
                Command::Stage(load, writes) => {
                    let writes: Vec<_> = writes.clone().into_iter().collect();
                    for (chunk, sequence) in writes.chunks(8).zip(0..) {
                        let chunk = entries(&chunk.iter().cloned().collect());
                        let name = (shard.id, *load, sequence);
                        self.store
                            .stage_chunk(&mut batch, name, SPACE, &chunk)
                            .unwrap();
                    }
                }
                Command::CommitLoad(at, load, _) => {
                    for chunk in self
                        .store
                        .commit_load(&mut batch, *load, CommitTs(*at))
                        .unwrap()
                    {
                        recorder.record_chunk(&chunk, CommitTs(*at));
                    }
                }
            }
            batch.put_metadata(Metadata::Shards, &shard.key(), &(index + 1).to_be_bytes());
            recorder.finish(&mut batch).unwrap();
            batch.write().unwrap();
        }
    }

    fn receive(&self, shard: &Shard, from: &Node) {
        let mut export = from.store.export(shard.id, &shard.bounds()).unwrap();
        let mut import = self.store.import(shard.id, &shard.bounds());
        while let Some(chunk) = export.next_chunk().unwrap() {
            import.add_chunk(&chunk).unwrap();
        }
        self.set_applied(shard, None);
        self.columns.install(import).unwrap();
    }

    fn scan_ranges(&self, table: &Table, ranges: &[KeyRange], at: u64, own: &Writes) -> Scan {
        let scan = self.columns.scan(
            SPACE,
            ranges,
            table,
            &ids(table),
            CommitTs(at),
            &entries(own),
        );
        scan.unwrap()
    }
}

fn ids(table: &Table) -> Vec<ColumnId> {
    table.columns.iter().map(|column| column.id).collect()
}

struct Model {
    random: StdRng,
    settings: ColumnSettings,
    table: Table,
    /// The first has every shard, and sends the snapshots. The second comes and goes.
    nodes: Vec<Node>,
    shards: Vec<Shard>,
    now: u64,
    horizon: u64,
    scans: u64,
    scans_from_rows: u64,
}

impl Model {
    fn new(seed: u64) -> Model {
        let mut random = StdRng::seed_from_u64(seed);
        let mut table = table(&[Type::INT4, Type::TEXT]);
        table.options.order_by = (1..=seed as u16 % 2).map(ColumnId).collect();
        let settings = manual(*[36, 100, 600].choose(&mut random).unwrap());
        let nodes = vec![Node::new(&settings, &table), Node::new(&settings, &table)];
        let shards = vec![Shard::new(1, 0..KEYS / 2), Shard::new(2, KEYS / 2..KEYS)];
        for shard in &shards {
            nodes
                .iter()
                .for_each(|node| node.set_applied(shard, Some(0)));
        }
        Model {
            random,
            settings,
            table,
            nodes,
            shards,
            now: 0,
            horizon: 0,
            scans: 0,
            scans_from_rows: 0,
        }
    }

    fn random_writes(&mut self, keys: std::ops::Range<u32>, count: usize) -> Writes {
        let random = &mut self.random;
        let kept = *[0.0, 0.8, 0.8, 1.0].choose(random).unwrap();
        let mut write = |_| {
            let key = random.random_range(keys.clone());
            let text = Value::text(["a", "b"][key as usize % 2]);
            let row = vec![
                Value::Int(key.into()),
                Value::Int(random.random_range(0..1000)),
                text,
            ];
            (key, random.random_bool(kept).then_some(row))
        };
        (0..count).map(&mut write).collect()
    }

    /// Logs a commit or a load, and at times a later commit to other keys that overtakes it.
    fn write(&mut self, shard: usize, is_load: bool) {
        let keys = self.shards[shard].keys.clone();
        let writes = self.random_writes(keys.clone(), if is_load { 40 } else { 4 });
        let mut overtaking = self.random_writes(keys, 4);
        overtaking.retain(|key, _| !writes.contains_key(key));
        let (at, load) = (self.now + 1, LoadId(self.now + 1));
        self.now += 2;
        let log = &mut self.shards[shard].log;
        log.extend(is_load.then(|| Command::Stage(load, writes.clone())));
        log.extend(
            self.random
                .random::<bool>()
                .then_some(Command::Commit(at + 1, overtaking)),
        );
        log.push(match is_load {
            true => Command::CommitLoad(at, load, writes),
            false => Command::Commit(at, writes),
        });
    }

    fn advance(&mut self, node: usize, shard: usize) {
        let (node, shard) = (&self.nodes[node], &self.shards[shard]);
        if let Some(applied) = node.applied(shard) {
            node.apply_log(shard, self.random.random_range(applied..=shard.log.len()));
        }
    }

    fn split(&mut self, index: usize) {
        let parent = self.shards[index].clone();
        let middle = parent.keys.start.midpoint(parent.keys.end);
        let id = ShardId(self.shards.len() as u64 + 1);
        let child = Shard {
            id,
            keys: middle..parent.keys.end,
            log: parent.log.clone(),
        };
        for node in self
            .nodes
            .iter()
            .filter(|node| node.applied(&parent).is_some())
        {
            node.apply_log(&parent, parent.log.len());
            node.set_applied(&child, Some(parent.log.len()));
        }
        self.shards[index].keys.end = middle;
        self.shards.push(child);
    }

    fn send_snapshot(&mut self, index: usize) {
        let (shard, [sender, receiver]) = (&self.shards[index], &self.nodes[..]) else {
            return;
        };
        // A snapshot is never older than a state that the receiver has had, and the sender has recovered.
        let lowest = shard
            .log
            .len()
            .saturating_sub(self.random.random_range(0..2));
        if receiver
            .applied(shard)
            .is_some_and(|applied| applied > lowest)
        {
            return;
        }
        sender.apply_log(shard, lowest);
        receiver.receive(shard, sender);
        if self.random.random_ratio(1, 6) {
            return self.crash(1);
        }
        receiver.set_applied(shard, sender.applied(shard));
    }

    fn remove(&mut self, shard: usize) {
        let (node, shard) = (&self.nodes[1], &self.shards[shard]);
        self.nodes[0].apply_log(shard, shard.log.len());
        self.nodes[0].store.flush().unwrap();
        node.set_applied(shard, None);
        node.columns.remove(shard.id, &shard.bounds()).unwrap();
        let leftovers = node.scan_ranges(&self.table, &[shard.range()], self.now, &Writes::new());
        assert_eq!(leftovers.rows(), 0);
    }

    fn crash(&mut self, index: usize) {
        let node = self.nodes.remove(index);
        self.scans_from_rows += node.columns.scans_from_rows();
        let node = Node::open(node.crash(), &self.settings, &self.table).unwrap();
        for shard in &self.shards {
            if node.applied(shard).is_none() {
                node.columns.remove(shard.id, &shard.bounds()).unwrap();
            } else if index == 0 {
                node.apply_log(shard, shard.log.len());
            }
        }
        self.nodes.insert(index, node);
    }

    /// Reads some shards, each from a node that has it, and applies no more of their logs than the snapshot needs.
    fn scan(&mut self) {
        let at = match self.random.random() {
            true => self.now,
            false => self.random.random_range(self.horizon..=self.now),
        };
        let count = *[0, 0, 8].choose(&mut self.random).unwrap();
        let own = self.random_writes(0..KEYS, count);
        let mut ranges = [Vec::new(), Vec::new()];
        let mut expected = Writes::new();
        for shard in &self.shards {
            if self.random.random_ratio(1, 3) {
                continue;
            }
            let node = usize::from(
                self.nodes[1].applied(shard).is_some() && self.random.random_ratio(3, 4),
            );
            let needed = shard.commits().filter(|(_, other, _)| *other <= at).last();
            self.nodes[node].apply_log(shard, needed.map_or(0, |(index, ..)| index + 1));
            ranges[node].push(shard.range());
            expected.extend(shard.rows_at(at));
            expected.extend(
                own.range(shard.keys.clone())
                    .map(|(key, row)| (*key, row.clone())),
            );
        }
        let on_node = |(node, ranges): (&Node, &Vec<KeyRange>)| {
            node.scan_ranges(&self.table, ranges, at, &own)
        };
        let scan = Scan::chain(self.nodes.iter().zip(&ranges).map(on_node).collect()).unwrap();
        let expected: Vec<Row> = expected.into_values().flatten().collect();
        assert_scan(&scan, &expected);
        self.scans += 2;

        if self.random.random_ratio(1, 8) {
            let digests = self.nodes[1]
                .columns
                .digests(SPACE, &ranges[1], &self.table, CommitTs(at))
                .unwrap();
            assert_eq!(digests.rows, digests.columns);
            assert_scan(&self.sent_over(&scan), &expected);
        }
    }

    fn sent_over(&self, scan: &Scan) -> Scan {
        let (table, memory) = (&self.table, &self.nodes[0].memory);
        let mut received =
            vec![Scan::from_rows(table, &ids(table), &Entries::new(), memory).unwrap()];
        for morsel in scan.morsels(&[]) {
            received.push(
                Scan::from_batch(table, &ids(table), &morsel.to_batch().unwrap(), memory).unwrap(),
            );
        }
        Scan::chain(received).unwrap()
    }

    fn step(&mut self) {
        let shard = self.random.random_range(0..self.shards.len());
        let index = self.random.random_range(0..2);
        let node = &self.nodes[index];
        match self.random.random_range(0..100) {
            0..25 => self.write(shard, false),
            25..30 => self.write(shard, true),
            30..48 => self.advance(index, shard),
            48..70 => self.scan(),
            70..78 => node.columns.copies.get(SPACE).upkeep().unwrap(),
            78..80 => node.columns.flush(SPACE).unwrap(),
            80 => node.columns.compact(SPACE).unwrap(),
            81 => node.columns.rebuild(SPACE).unwrap(),
            82..86 => {
                self.horizon = self.horizon.max(self.now.saturating_sub(12));
                node.store.advance_horizon(CommitTs(self.horizon));
            }
            86 => node.store.collect_garbage(SPACE).unwrap(),
            87..89 if self.shards.len() < 5 => self.split(shard),
            87..94 => self.send_snapshot(shard),
            94..97 => self.remove(shard),
            _ => self.crash(index),
        }
    }
}

#[test]
fn scans_of_any_shards_equal_their_logs() {
    let seeds = std::env::var("ALBIREO_SEEDS").map_or(8, |seeds| seeds.parse().unwrap());
    let (mut scans, mut scans_from_rows) = (0, 0);
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut model = Model::new(seed);
        (0..300).for_each(|_| model.step());
        (0..2).for_each(|node| model.crash(node));
        scans += model.scans;
        scans_from_rows += model.scans_from_rows;
    }
    assert!(scans_from_rows < scans / 4, "{scans_from_rows} of {scans}");
}

#[test]
fn a_shard_arrives_and_leaves_while_its_neighbour_is_written_and_read() {
    let table = table(&[Type::INT4]);
    let settings = ColumnSettings::with_segment_rows(128);
    let (node, sender) = (Node::new(&settings, &table), Node::new(&settings, &table));
    let (staying, moving) = (Shard::new(1, 0..100), Shard::new(2, 100..200));
    sender.commit(1, &puts(moving.keys.clone(), |_| vec![Value::Int(1)]));
    let (now, done) = (AtomicU64::new(1), AtomicBool::new(false));
    let scan = |shard: &Shard| {
        let at = now.load(Ordering::SeqCst);
        (
            at,
            node.scan_ranges(&table, &[shard.range()], at, &Writes::new()),
        )
    };
    thread::scope(|scope| {
        let mover = scope.spawn(|| {
            for _ in 0..15 {
                node.receive(&moving, &sender);
                assert_eq!(scan(&moving).1.rows(), 100);
                node.columns.remove(moving.id, &moving.bounds()).unwrap();
                assert_eq!(scan(&moving).1.rows(), 0);
            }
        });
        scope.spawn(|| {
            while !done.load(Ordering::SeqCst) {
                let (at, scan) = scan(&staying);
                let mut expected = node.expected(&table, at, &Writes::new());
                expected.retain(|row| row[0] < Value::Int(100));
                assert_scan(&scan, &expected);
            }
        });
        for at in (2_u32..).take_while(|_| !mover.is_finished()) {
            // Under these tiny limits a writer without a pause would outrun sealing.
            thread::sleep(Duration::from_micros(at.into()));
            node.commit(
                at.into(),
                &puts([at % 100], |_| vec![Value::Int(at.into())]),
            );
            now.store(at.into(), Ordering::SeqCst);
        }
        done.store(true, Ordering::SeqCst);
    });
}

#[test]
fn a_scan_of_one_shard_touches_only_its_morsels() {
    let table = table(&[]);
    let node = Node::new(&manual(400), &table);
    node.load(1, &puts(0..1200, |_| vec![]));
    let scan = node.scan_ranges(
        &table,
        &[Shard::new(1, 350..750).range()],
        1,
        &Writes::new(),
    );
    let morsels = scan.morsels(&[]);
    let masked = morsels.iter().filter(|morsel| morsel.live().is_some());
    assert_eq!((scan.rows(), morsels.len(), masked.count()), (400, 5, 2));
}

#[test]
fn the_copy_of_a_table_whose_shards_have_left_is_freed() {
    let (table, settings) = (table(&[]), manual(64));
    let (node, shard) = (Node::new(&settings, &table), Shard::new(1, 0..KEYS));
    node.load(1, &puts(shard.keys.clone(), |_| vec![]));
    node.columns.flush(SPACE).unwrap();
    node.columns.remove(shard.id, &shard.bounds()).unwrap();
    node.store.flush().unwrap();

    let node = Node::open(node.crash(), &settings, &table).unwrap();
    node.columns.copies.context.remove_retired(true).unwrap();
    assert_eq!((node.columns.segments().len(), node.files().len()), (0, 0));
}

#[test]
fn digests_show_a_copy_that_has_missed_a_change() {
    let table = table(&[Type::INT4]);
    let node = Node::new(&manual(64), &table);
    node.load(1, &puts(0..10, |_| vec![Value::Int(1)]));
    node.columns.flush(SPACE).unwrap();
    let mut batch = node.store.batch();
    let unrecorded = entries(&puts([3], |_| vec![Value::Int(2)]));
    batch
        .put_version(SPACE, unrecorded.key(0), unrecorded.value(0), CommitTs(2))
        .unwrap();
    batch.write().unwrap();
    let digests = node
        .columns
        .digests(SPACE, &[KeyRange::ALL], &table, CommitTs(2))
        .unwrap();
    assert_eq!(digests.rows.rows, digests.columns.rows);
    assert_ne!(digests.rows, digests.columns);
}
