//! Random changes, snapshots, schema changes, seals, merges and crashes, under tiny limits.

use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use albireo_schema::{Compression, Table};
use albireo_types::{ColumnId, CommitTs, Date, Interval, Kind, Numeric, Result, Type, Value};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::{Node, Row, SPACE, Writes, assert_same_rows, assert_scan, column, manual, table};
use crate::{ColumnSettings, Predicate, Scan, Test};

fn types() -> Vec<Type> {
    let modified = |ty: Type, modifiers: &[i64]| ty.with_modifiers(modifiers).unwrap();
    vec![
        Type::INT4,
        Type::TEXT,
        modified(Type::NUMERIC, &[12, 2]),
        modified(Type::NUMERIC, &[30, 2]),
        Type::NUMERIC,
        modified(Type::BPCHAR, &[4]),
        Type::BOOL,
        Type::INT2,
        Type::FLOAT8,
        Type::DATE,
        Type::BYTEA,
        Type::INTERVAL,
        Type::INT4.array_of(),
    ]
}

fn random_value(random: &mut StdRng, ty: Type) -> Value {
    let small: i32 = random.random_range(-2..3);
    let is_odd = random.random_ratio(1, 60);
    let decimal = |mantissa: i128, scale| Value::Numeric(Numeric::from_scaled(mantissa, scale));
    match ty.kind {
        _ if random.random_ratio(1, 12) => Value::Null,
        _ if ty.array => Value::array(vec![Value::from(small), Value::Null]),
        Kind::Int4 => Value::from(random.random_range(-1000..1000)),
        Kind::Int2 => Value::from(small),
        Kind::Text if is_odd => Value::text("é".repeat(200)),
        Kind::Text => Value::text(["", "more than twelve bytes"][small.rem_euclid(2) as usize]),
        Kind::Numeric if is_odd => match ty.precision_scale() {
            None => decimal(small.into(), 5),
            Some((30, _)) => decimal(10_i128.pow(25), 2),
            Some(_) => Value::Numeric(Numeric::NAN),
        },
        Kind::Numeric => decimal(random.random_range(-500..500), 2),
        Kind::Bpchar => Value::Bpchar(format!("{small:<4}").into()),
        Kind::Bool => Value::Bool(small > 0),
        Kind::Float8 if is_odd => Value::Float(f64::NAN),
        Kind::Float8 => Value::Float(-f64::from(small)),
        Kind::Date if is_odd => Value::Date(Date::INFINITY),
        Kind::Date => Value::Date(Date(small)),
        Kind::Bytea => Value::bytea(&small.to_le_bytes()),
        _ => Value::Interval(Interval::new(0, small, 0)),
    }
}

fn random_writes(random: &mut StdRng, table: &Table, count: usize) -> Writes {
    let mut write = || {
        let key_count = *[4, 40, 200].choose(random).unwrap();
        let key: u32 = random.random_range(0..key_count);
        let mut row = vec![Value::Null; table.width.into()];
        row[0] = Value::Int(key.into());
        for column in &table.columns[1..] {
            row[usize::from(column.id.0)] = random_value(random, column.ty);
        }
        (key, random.random_ratio(4, 5).then_some(row))
    };
    (0..count).map(|_| write()).collect()
}

fn assert_pruning_keeps_matches(random: &mut StdRng, scan: &Scan, expected: &[Row]) {
    let (Some(sample), column) = (
        expected.choose(random),
        random.random_range(0..scan.columns().len()),
    ) else {
        return;
    };
    let value = sample[column].clone();
    let (test, passes): (Test, fn(&Value, &Value) -> bool) = match random.random_range(0..4) {
        _ if value.is_null() => (Test::IsNull, |row, _| row.is_null()),
        0 => (Test::IsNotNull, |row, _| !row.is_null()),
        1 => (
            Test::Range(Bound::Unbounded, Bound::Included(value.clone())),
            |row, value| row <= value,
        ),
        2 => (
            Test::Range(Bound::Excluded(value.clone()), Bound::Unbounded),
            |row, value| row > value && !row.is_null(),
        ),
        _ => (Test::In(vec![value.clone()]), |row, value| row == value),
    };
    let matching = |mut rows: Vec<Row>| {
        rows.retain(|row| passes(&row[column], &value));
        rows.sort_by(|left, right| left[0].cmp(&right[0]));
        rows
    };
    let pruned = scan
        .clone()
        .into_rows(&[Predicate { column, test }])
        .collect::<Result<_>>()
        .unwrap();
    assert_same_rows(&matching(pruned), &matching(expected.to_vec()));
}

struct Model {
    random: StdRng,
    settings: ColumnSettings,
    table: Table,
    now: u64,
    /// Open snapshots, each with the descriptor of its time.
    snapshots: Vec<(u64, Table)>,
    /// Scans that were opened a while ago and not read.
    held: Vec<(Scan, Vec<Row>)>,
    scans: u64,
    scans_from_rows: u64,
}

impl Model {
    fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let types: Vec<_> = types().sample(&mut random, 5).copied().collect();
        let mut table = table(&types);
        let compressions = [
            Compression::Zstd,
            Compression::Lz4,
            Compression::Snappy,
            Compression::Gzip,
            Compression::None,
        ];
        table.options.compression = compressions[seed as usize % compressions.len()];
        table.options.order_by = (1..=seed as u16 % 3).map(ColumnId).collect();
        let settings = ColumnSettings {
            segment_bytes: *[1500, 1 << 20].choose(&mut random).unwrap(),
            cache_bytes: *[0, 20_000, 1 << 24].choose(&mut random).unwrap(),
            ..manual(*[36, 64, 400].choose(&mut random).unwrap())
        };
        let (snapshots, held) = Default::default();
        Self {
            random,
            settings,
            table,
            now: 1,
            snapshots,
            held,
            scans: 0,
            scans_from_rows: 0,
        }
    }

    fn step(&mut self, node: Node) -> Node {
        let random = &mut self.random;
        match random.random_range(0..100) {
            0..42 => {
                self.now += 1;
                let count = random.random_range(1..8);
                node.commit(self.now, &random_writes(random, &self.table, count));
            }
            42..45 => {
                self.now += 1;
                node.load(self.now, &random_writes(random, &self.table, 80));
            }
            45..48 => self.commit_out_of_order(&node),
            48..54 => self.snapshots.push((self.now, self.table.clone())),
            54..61 => {
                self.snapshots.retain(|_| random.random_ratio(2, 3));
                let oldest = self.snapshots.first().map_or(self.now, |(at, _)| *at);
                node.store.advance_horizon(CommitTs(oldest));
            }
            61..82 => self.scan(&node),
            82..91 => node.columns.copies.get(SPACE).upkeep().unwrap(),
            91..93 => node.columns.flush(SPACE).unwrap(),
            93 => node.columns.compact(SPACE).unwrap(),
            94 => node.columns.rebuild(SPACE).unwrap(),
            95 => node.store.collect_garbage(SPACE).unwrap(),
            96 => node.store.flush().unwrap(),
            97 => self.alter(&node),
            98 => self.read_held(),
            _ => {
                self.read_held();
                self.snapshots.clear();
                self.scans_from_rows += node.columns.scans_from_rows();
                return Node::open(node.crash(), &self.settings, &self.table).unwrap();
            }
        }
        node
    }

    /// Commits on different keys need not be applied in timestamp order.
    fn commit_out_of_order(&mut self, node: &Node) {
        let mut earlier = random_writes(&mut self.random, &self.table, 8);
        let later = earlier.split_off(&10);
        node.commit(self.now + 2, &later);
        node.check(&self.table, self.now, &Writes::new());
        node.commit(self.now + 1, &earlier);
        self.snapshots.push((self.now + 1, self.table.clone()));
        self.now += 2;
    }

    fn scan(&mut self, node: &Node) {
        let random = &mut self.random;
        let (at, mut table) = match self.snapshots.choose(random) {
            Some(snapshot) if random.random() => snapshot.clone(),
            _ => (self.now, self.table.clone()),
        };
        if at == self.now && table.version == self.table.version && random.random_ratio(1, 8) {
            // An ADD COLUMN that will roll back, after which its id is given out again.
            add_column(random, &mut table);
        }
        let count = *[0, 0, 10].choose(random).unwrap();
        let own = random_writes(random, &table, count);
        let (scan, expected) = (node.scan(&table, at, &own), node.expected(&table, at, &own));
        self.scans += 1;
        if random.random_ratio(1, 5) {
            self.held.push((scan, expected));
        } else {
            assert_scan(&scan, &expected);
            assert_pruning_keeps_matches(random, &scan, &expected);
        }
    }

    fn alter(&mut self, node: &Node) {
        if self.table.columns.len() > 4 && self.random.random_ratio(1, 3) {
            self.table
                .columns
                .remove(self.random.random_range(1..self.table.columns.len()));
        } else {
            add_column(&mut self.random, &mut self.table);
        }
        self.table.version += 1;
        self.now += 1;
        // The descriptor arrives after the commit that first uses it.
        node.commit(self.now, &random_writes(&mut self.random, &self.table, 50));
        node.check(&self.table, self.now, &Writes::new());
        node.columns.define(SPACE, Arc::new(self.table.clone()));
    }

    fn read_held(&mut self) {
        for (scan, expected) in self.held.drain(..) {
            assert_scan(&scan, &expected);
        }
    }
}

fn add_column(random: &mut StdRng, table: &mut Table) {
    let mut added = column(table.width, *types().choose(random).unwrap());
    added.missing = random_value(random, added.ty);
    table.columns.push(added);
    table.width += 1;
}

#[test]
fn scans_equal_the_row_store() {
    let seeds = std::env::var("ALBIREO_SEEDS").map_or(15, |seeds| seeds.parse().unwrap());
    let (mut scans, mut scans_from_rows) = (0, 0);
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut model = Model::new(seed);
        let mut node = Node::new(&model.settings, &model.table);
        for _ in 0..400 {
            node = model.step(node);
        }
        model.read_held();
        scans += model.scans;
        scans_from_rows += model.scans_from_rows + node.columns.scans_from_rows();
    }
    assert!(
        scans_from_rows > 0 && scans_from_rows < scans / 4,
        "{scans_from_rows} of {scans}"
    );
}

#[test]
fn scans_equal_the_row_store_while_other_threads_write_seal_merge_and_rebuild() {
    let mut table = table(&[Type::INT4, Type::TEXT]);
    table.options.order_by = vec![ColumnId(1)];
    let node = Node::new(&ColumnSettings::with_segment_rows(256), &table);
    let (now, done) = (AtomicU64::new(0), AtomicBool::new(false));
    let until_done = |work: &dyn Fn(u64)| {
        (0..)
            .take_while(|_| !done.load(Ordering::SeqCst))
            .for_each(work)
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            until_done(&|round| {
                node.columns.flush(SPACE).unwrap();
                node.columns.copies.get(SPACE).upkeep().unwrap();
                if round % 50 == 49 {
                    node.columns.rebuild(SPACE).unwrap();
                }
            });
        });
        for _ in 0..2 {
            scope.spawn(|| {
                until_done(&|_| {
                    let snapshot = node.store.pin(CommitTs(now.load(Ordering::SeqCst)));
                    for _ in 0..3 {
                        node.check(&table, snapshot.timestamp().0, &Writes::new());
                    }
                });
            });
        }
        let mut random = StdRng::seed_from_u64(1);
        for at in 1..4000 {
            node.apply(at, &random_writes(&mut random, &table, 4), at % 100 == 0);
            now.store(at, Ordering::SeqCst);
            node.store.advance_horizon(CommitTs(at));
        }
        done.store(true, Ordering::SeqCst);
    });
}
