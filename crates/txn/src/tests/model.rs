//! Random transactions beside a model made of whole copies of the table.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

on_each_shape!(transactions_savepoints_and_old_snapshots_match_a_model,);

type Table = BTreeMap<u32, i64>;

const KEYS: u32 = 60;

/// A cursor, and the rows that it has still to return.
struct OpenScan(Cursor, Vec<(u32, i64)>);

impl OpenScan {
    fn new(
        transaction: &Transaction,
        view: &ReadView,
        table: &Table,
        random: &mut StdRng,
    ) -> OpenScan {
        let start = random.random_range(0..KEYS / 2);
        let range = start..start + random.random_range(0..KEYS);
        let mut rows: Vec<_> = table
            .range(range.clone())
            .map(|(&key, &value)| (key, value))
            .collect();
        let reverse = random.random_bool(0.5);
        if reverse {
            rows.reverse();
        }
        OpenScan(transaction.scan(view, TABLE, keys(range), reverse), rows)
    }

    /// Checks one batch, and returns whether the scan has ended.
    async fn advance(&mut self, transaction: &mut Transaction, random: &mut StdRng) -> bool {
        let max_rows = random.random_range(1..12);
        let batch = transaction.next_batch(&mut self.0, max_rows).await.unwrap();
        assert!(batch.len() <= max_rows.min(self.1.len()) && batch.is_empty() == self.1.is_empty());
        assert_eq!(
            decode(&batch).collect::<Vec<_>>(),
            self.1.drain(..batch.len()).collect::<Vec<_>>()
        );
        batch.is_empty()
    }
}

/// Runs one transaction on `table`, and returns the table that it would commit.
async fn run(
    transaction: &mut Transaction,
    mut table: Table,
    random: &mut StdRng,
    fixture: &Fixture,
) -> Table {
    let mut savepoints = Vec::new();
    let mut views = Vec::new();
    let mut scans: Vec<OpenScan> = Vec::new();
    let is_ascending = random.random_bool(0.3);
    for step in 0..random.random_range(1..150) {
        let key = if is_ascending {
            step / 2
        } else {
            random.random_range(0..KEYS)
        };
        let value = random.random_range(0..1000);
        // The transaction is alone, so whatever happens to its shards it must not fail.
        if fixture.shape == Shape::Spread && random.random_bool(0.02) {
            fixture.disturb(random, 0..KEYS).await;
        }
        match random.random_range(0..20) {
            0..6 => {
                transaction.set(key, Some(value)).await.unwrap();
                table.insert(key, value);
            }
            6..9 => {
                transaction.set(key, None).await.unwrap();
                table.remove(&key);
            }
            9 => {
                let rows: Vec<_> = (0..3)
                    .map(|_| (key + random.random_range(0..5), value))
                    .collect();
                let mut extended = table.clone();
                let duplicate = rows
                    .iter()
                    .position(|&(key, value)| extended.insert(key, value).is_some());
                assert_eq!(transaction.insert(rows).await.unwrap(), duplicate);
                if duplicate.is_none() {
                    table = extended;
                }
            }
            10 => savepoints.push((transaction.savepoint(), table.clone(), views.len())),
            11 if !savepoints.is_empty() && random.random_bool(0.4) => {
                savepoints.truncate(random.random_range(1..=savepoints.len()));
                let (savepoint, earlier, view_count) = savepoints[savepoints.len() - 1].clone();
                transaction.rollback_to(savepoint);
                table = earlier;
                views.truncate(view_count);
                scans.clear();
            }
            12 | 13 => views.push((transaction.start_statement().await.unwrap(), table.clone())),
            14..17 if !views.is_empty() => {
                let (view, seen) = &views[random.random_range(0..views.len())];
                let found = transaction
                    .get(view, TABLE, &key.to_be_bytes())
                    .await
                    .unwrap();
                assert_eq!(found.as_deref().map(number), seen.get(&key).copied());
                let many = [key + 1, key, key / 2];
                let found = transaction
                    .get_many(view, TABLE, &many.map(u32::to_be_bytes))
                    .await
                    .unwrap();
                let found = found.iter().map(|value| value.as_deref().map(number));
                assert!(found.eq(many.map(|key| seen.get(&key).copied())));
                scans.push(OpenScan::new(transaction, view, seen, random));
            }
            _ => {
                for scan in &mut scans {
                    scan.advance(transaction, random).await;
                }
            }
        }
    }
    for scan in &mut scans {
        while !scan.advance(transaction, random).await {}
    }
    table
}

async fn transactions_savepoints_and_old_snapshots_match_a_model(shape: Shape) {
    let mut fixture = Fixture::start(shape).await;
    let mut committed = Table::new();
    for seed in 0..4 {
        println!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        let mut old_readers = Vec::new();
        for _ in 0..shape.rounds(40) {
            let mut transaction =
                fixture.begin([ReadCommitted, Serializable][random.random_range(0..2)]);
            if random.random_bool(0.3) {
                transaction.set_lock_mode(Locking::Optimistic);
            }
            let table = run(&mut transaction, committed.clone(), &mut random, &fixture).await;
            if random.random_bool(0.8) {
                transaction.commit().await.unwrap();
                committed = table;
            }
            old_readers.push((fixture.begin(RepeatableRead), committed.clone()));
            for (reader, table) in &mut old_readers {
                assert_eq!(reader.rows().await, Vec::from_iter(table.clone()));
            }
            old_readers.retain(|_| random.random_bool(0.8));
            if random.random_bool(0.1) {
                fixture.database().collect_garbage(TABLE).await.unwrap();
            }
        }
        drop(old_readers);
        fixture = fixture.crash().await;
        assert_eq!(fixture.rows().await, Vec::from_iter(committed.clone()));
    }
}
