//! The buffer against a plain list of writes, with a share so small that it spills all the time.

use std::collections::BTreeMap;

use albireo_storage::{KeyRange, KeyspaceKind};
use albireo_types::{DataspaceId, StorageId};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::sorted::Sorted;
use super::*;

type Write = (Vec<u8>, Option<Vec<u8>>);

fn space(storage: u64) -> Keyspace {
    Keyspace {
        dataspace: DataspaceId::DEFAULT,
        storage: StorageId(storage),
        kind: KeyspaceKind::Rows,
    }
}

fn random_key(random: &mut StdRng) -> Vec<u8> {
    let length = random.random_range(0..4);
    (0..length).map(|_| random.random_range(0..6)).collect()
}

fn drain(mut sorted: Sorted<'_>) -> Vec<Write> {
    let mut writes = Vec::new();
    while let Some((key, value)) = sorted.peek() {
        writes.push((key.to_vec(), value.map(<[u8]>::to_vec)));
        sorted.advance().unwrap();
    }
    writes
}

fn check_reads(random: &mut StdRng, log: &mut WriteLog, model: &[(u64, Write)], step: u64) {
    let seen = &model[..model.partition_point(|(other, _)| *other < step)];
    let length = log.length_before(step);
    assert_eq!(
        (length as usize, log.len() as usize),
        (seen.len(), model.len())
    );

    let key = random_key(random);
    let position = seen.iter().rposition(|(_, (other, _))| *other == key);
    let found = log.find(&key, length).unwrap();
    assert_eq!(
        found.map(|found| (found.position as usize, found.value)),
        position.map(|position| (position, seen[position].1.1.as_deref()))
    );

    let range = KeyRange {
        start: random_key(random),
        end: random.random::<bool>().then(|| random_key(random)),
    };
    let newest: BTreeMap<_, _> = seen.iter().map(|(_, write)| write.clone()).collect();
    let mut expected: Vec<_> = newest
        .into_iter()
        .filter(|(key, _)| range.contains(key))
        .collect();
    let reverse = random.random();
    if reverse {
        expected.reverse();
    }
    assert_eq!(
        drain(log.sorted(length, &range, reverse).unwrap()),
        expected
    );
}

#[test]
fn every_view_matches_a_list_through_spills_merges_and_rollbacks() {
    let directory = tempfile::tempdir().unwrap();
    for seed in 0..8 {
        println!("seed {seed}");
        let random = &mut StdRng::seed_from_u64(seed);
        let memory = MemoryBudget::new(1 << 24);
        let settings = SpillSettings::new(vec![directory.path().into()], &memory);
        let share = [400, 2000, 20_000, 1 << 22][seed as usize % 4];
        let mut buffer = WriteBuffer::new(&memory, &settings.with_share(share));
        let mut models = [Vec::new(), Vec::new()];
        let mut savepoints = Vec::new();
        for step in 1..500_u64 {
            savepoints.push((step, buffer.write_bytes));
            let table = usize::from(random.random_ratio(1, 4));
            for _ in 0..random.random_range(1..8) {
                let key = random_key(random);
                let value = step.to_be_bytes().repeat(random.random_range(0..4));
                let value = random.random_ratio(4, 5).then_some(value);
                buffer
                    .write(step, space(table as u64), &key, value.as_deref())
                    .unwrap();
                models[table].push((step, (key, value)));
            }
            assert!(buffer.held_bytes() <= share);
            if random.random_ratio(1, 25) {
                let kept = savepoints.len().saturating_sub(random.random_range(1..20));
                let (undone, write_bytes) = savepoints[kept];
                savepoints.truncate(kept);
                buffer.undo_from(undone, write_bytes, 0);
                models
                    .iter_mut()
                    .for_each(|model| model.retain(|(other, _)| *other < undone));
            }
            let log = buffer.logs.get_mut(&space(table as u64)).unwrap();
            let view = (step + 1).min(random.random_range(0..2 * step));
            check_reads(random, log, &models[table], view);
        }
        drop(buffer);
        assert_eq!(memory.used(), 0);
    }
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn writes_many_times_the_budget_come_back_in_order() {
    let directory = tempfile::tempdir().unwrap();
    let memory = MemoryBudget::new(2 << 20);
    let directories = vec![directory.path().join("failed"), directory.path().into()];
    let mut buffer = WriteBuffer::new(&memory, &SpillSettings::new(directories, &memory));
    // Others hold so much that the budget runs out before the share does.
    let mut others = memory.reservation();
    others.grow(1200 << 10).unwrap();
    const ROWS: u32 = 40_000;
    for row in 0..ROWS {
        let key = (row * 7919 % ROWS).to_be_bytes();
        buffer
            .write(1, space(1), &key, Some(&key.repeat(100)))
            .unwrap();
        assert!(memory.used() <= memory.limit());
    }
    let log = buffer.logs.get_mut(&space(1)).unwrap();
    assert!(log.bytes() > 7 * memory.limit());
    let writes = drain(log.sorted(ROWS, &KeyRange::ALL, false).unwrap());
    let expected = (0..ROWS).map(u32::to_be_bytes);
    assert!(
        writes
            .into_iter()
            .eq(expected.map(|key| (key.to_vec(), Some(key.repeat(100)))))
    );
}

#[test]
fn a_failed_spill_refuses_the_write_and_loses_none() {
    let directory = tempfile::tempdir().unwrap();
    let memory = MemoryBudget::new(1 << 20);
    let settings = SpillSettings::new(vec![directory.path().join("missing")], &memory);
    let mut buffer = WriteBuffer::new(&memory, &settings.with_share(1000));
    let mut outcomes = (0..=u8::MAX).map(|key| buffer.write(1, space(1), &[key], None));
    let accepted = outcomes.position(|outcome| outcome.is_err()).unwrap();
    let log = buffer.logs.remove(&space(1)).unwrap();
    assert_eq!(log.into_sorted().unwrap().len(), accepted);
}
