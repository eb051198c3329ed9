//! What the clients saw, and the checks on it.
//!
//! Each key holds a list, and a write appends a number that no other write uses. So the final list tells the order of
//! the key's writes, and every read tells exactly which of them it saw. That gives the dependencies between
//! transactions, which must have no cycle (Adya, 1999; Kingsbury and Alvaro, 2020).
//!
//! A transaction is two events here, its snapshot and its commit, so that one graph holds every isolation level.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub type Key = u32;
pub type Element = u64;
pub type Lists = BTreeMap<Key, Vec<Element>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Committed,
    Failed,
    Unknown,
}

#[derive(Clone, Debug)]
pub struct Transaction {
    pub level: Level,
    pub outcome: Outcome,
    pub began: Instant,
    pub ended: Instant,
    pub appends: Vec<(Key, Element)>,
    /// Only of keys that it had not appended to yet.
    pub reads: Vec<(Key, Vec<Element>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Anomaly {
    LostWrite,
    DoubledWrite,
    /// The write of a transaction that was told that nothing had happened, or of none.
    AbortedWrite,
    PartialCommit,
    /// A read that is no prefix of the final list, or ends within one transaction's writes.
    ImpossibleRead,
    Cycle,
}

/// Returns an example of each kind of anomaly.
pub fn check(history: &[Transaction], lists: &Lists) -> BTreeMap<Anomaly, String> {
    let mut found = BTreeMap::new();
    let mut report = |anomaly, example: String| _ = found.entry(anomaly).or_insert(example);
    let mut writers = BTreeMap::new();
    for (index, transaction) in history.iter().enumerate() {
        writers.extend(transaction.appends.iter().map(|&append| (append, index)));
    }

    let mut stored = BTreeSet::new();
    for (&key, list) in lists {
        for &element in list {
            if !stored.insert((key, element)) {
                report(
                    Anomaly::DoubledWrite,
                    format!("{element} in {key}: {list:?}"),
                );
            }
            if writers
                .get(&(key, element))
                .is_none_or(|&index| history[index].outcome == Outcome::Failed)
            {
                report(
                    Anomaly::AbortedWrite,
                    format!("{element} in {key}: {list:?}"),
                );
            }
        }
    }

    for transaction in history {
        let present = transaction
            .appends
            .iter()
            .filter(|append| stored.contains(append))
            .count();
        if present < transaction.appends.len() && transaction.outcome == Outcome::Committed {
            report(Anomaly::LostWrite, format!("{transaction:?}"));
        }
        if present < transaction.appends.len() && present > 0 {
            report(Anomaly::PartialCommit, format!("{transaction:?}"));
        }
        for (key, seen) in &transaction.reads {
            let list = lists.get(key).map_or(&[][..], Vec::as_slice);
            let writer = |element: Option<&Element>| writers.get(&(*key, *element?));
            let last = writer(seen.last());
            if !list.starts_with(seen) || last.is_some() && last == writer(list.get(seen.len())) {
                report(
                    Anomaly::ImpossibleRead,
                    format!("{key} ends as {list:?}: {transaction:?}"),
                );
            }
        }
    }

    if found.is_empty()
        && let Some(cycle) = find_cycle(&dependencies(history, lists, &writers))
    {
        let members: BTreeSet<_> = cycle.iter().map(|event| event / 2).collect();
        let described = members.iter().filter_map(|&index| history.get(index));
        found.insert(
            Anomaly::Cycle,
            described.map(|member| format!("\n{member:?}")).collect(),
        );
    }
    found
}

fn snapshot(transaction: usize) -> usize {
    2 * transaction
}

fn commit(transaction: usize) -> usize {
    2 * transaction + 1
}

/// For each event, those that must come after it.
fn dependencies(
    history: &[Transaction],
    lists: &Lists,
    writers: &BTreeMap<(Key, Element), usize>,
) -> Vec<Vec<usize>> {
    let mut acknowledged: Vec<usize> = (0..history.len()).collect();
    acknowledged.retain(|&index| history[index].outcome == Outcome::Committed);
    acknowledged.sort_by_key(|&index| history[index].ended);
    let mut later = vec![Vec::new(); 2 * history.len() + acknowledged.len()];

    // Real time is a chain of moments, one for each acknowledgement, which spares an edge for every pair.
    let moment = |position: usize| 2 * history.len() + position;
    for (position, &index) in acknowledged.iter().enumerate() {
        later[commit(index)].push(moment(position));
        if position > 0 {
            later[moment(position - 1)].push(moment(position));
        }
    }
    // Under READ COMMITTED any statement may be the first to see a commit.
    let sees_by = |index: usize| match history[index].level {
        Level::ReadCommitted => commit(index),
        _ => snapshot(index),
    };
    let mut has_written = vec![false; history.len()];
    for (&key, list) in lists {
        let order: Vec<usize> = list
            .iter()
            .map(|&element| writers[&(key, element)])
            .collect();
        order.iter().for_each(|&writer| has_written[writer] = true);
        for pair in order.windows(2).filter(|pair| pair[0] != pair[1]) {
            later[commit(pair[0])].push(sees_by(pair[1]));
        }
    }

    for (index, transaction) in history.iter().enumerate() {
        later[snapshot(index)].push(commit(index));
        let earlier =
            acknowledged.partition_point(|&other| history[other].ended < transaction.began);
        if earlier > 0 {
            later[moment(earlier - 1)].push(snapshot(index));
        }
        let reads_hold_until = match transaction.level == Level::Serializable && has_written[index]
        {
            true => commit(index),
            false => snapshot(index),
        };
        for (key, seen) in &transaction.reads {
            if let Some(&last) = seen.last() {
                later[commit(writers[&(*key, last)])].push(sees_by(index));
            }
            let missed = lists.get(key).and_then(|list| list.get(seen.len()));
            let overwriter = missed.map(|&element| writers[&(*key, element)]);
            later[reads_hold_until].extend(overwriter.filter(|&other| other != index).map(commit));
        }
    }
    later
}

fn find_cycle(later: &[Vec<usize>]) -> Option<Vec<usize>> {
    let (mut is_visited, mut is_on_path) = (vec![false; later.len()], vec![false; later.len()]);
    for start in 0..later.len() {
        let mut path = vec![(start, 0)];
        while let Some((event, followed)) = path.pop() {
            if followed == 0 && std::mem::replace(&mut is_visited[event], true) {
                continue;
            }
            let next = later[event].get(followed);
            is_on_path[event] = next.is_some();
            let Some(&next) = next else {
                continue;
            };
            path.push((event, followed + 1));
            if is_on_path[next] {
                let events = path.iter().map(|&(event, _)| event);
                return Some(events.skip_while(|&event| event != next).collect());
            }
            path.push((next, 0));
        }
    }
    None
}

mod tests {
    use std::time::Duration;

    use super::Level::*;
    use super::*;

    /// A transaction that ran from second `began` to second `began + 2`.
    type Story<'a> = (
        Outcome,
        u64,
        &'a [(Key, Element)],
        &'a [(Key, &'a [Element])],
    );

    fn anomalies(level: Level, stories: &[Story<'_>], lists: &[&[Element]]) -> Vec<Anomaly> {
        let origin = Instant::now();
        let tell = |&(outcome, began, appends, reads): &Story<'_>| Transaction {
            level,
            outcome,
            began: origin + Duration::from_secs(began),
            ended: origin + Duration::from_secs(began + 2),
            appends: appends.to_vec(),
            reads: reads
                .iter()
                .map(|&(key, seen)| (key, seen.to_vec()))
                .collect(),
        };
        let history: Vec<_> = stories.iter().map(tell).collect();
        let lists = (0..).zip(lists.iter().map(|list| list.to_vec())).collect();
        check(&history, &lists).into_keys().collect()
    }

    const OK: Outcome = Outcome::Committed;

    #[test]
    fn writes_must_match_what_their_clients_were_told() {
        let both = |outcome, lists| {
            anomalies(Serializable, &[(outcome, 0, &[(0, 1), (1, 2)], &[])], lists)
        };
        assert_eq!(both(OK, &[&[1], &[2]]), []);
        assert_eq!(both(Outcome::Unknown, &[&[1], &[2]]), []);
        assert_eq!(both(Outcome::Unknown, &[]), []);
        assert_eq!(both(OK, &[]), [Anomaly::LostWrite]);
        assert_eq!(both(OK, &[&[1, 1], &[2]]), [Anomaly::DoubledWrite]);
        assert_eq!(
            both(Outcome::Failed, &[&[1], &[2]]),
            [Anomaly::AbortedWrite]
        );
        assert_eq!(both(Outcome::Unknown, &[&[1]]), [Anomaly::PartialCommit]);
    }

    #[test]
    fn uncommitted_states_may_not_be_read() {
        let reader: Story<'_> = (OK, 0, &[], &[(0, &[1])]);
        let aborted = [(Outcome::Failed, 0, &[(0, 1)][..], &[][..]), reader];
        assert_eq!(
            anomalies(ReadCommitted, &aborted, &[]),
            [Anomaly::ImpossibleRead]
        );
        let halfway = [(OK, 0, &[(0, 1), (0, 2)][..], &[][..]), reader];
        assert_eq!(
            anomalies(ReadCommitted, &halfway, &[&[1, 2]]),
            [Anomaly::ImpossibleRead]
        );
    }

    #[test]
    fn each_level_forbids_its_own_cycles() {
        let forbidden_at = |stories: &[Story<'_>], lists| {
            [ReadCommitted, RepeatableRead, Serializable]
                .map(|level| anomalies(level, stories, lists) == [Anomaly::Cycle])
        };
        let write_skew: [Story<'_>; 2] = [
            (OK, 0, &[(0, 1)], &[(1, &[])]),
            (OK, 0, &[(1, 2)], &[(0, &[])]),
        ];
        assert_eq!(
            forbidden_at(&write_skew, &[&[1], &[2]]),
            [false, false, true]
        );
        let read_skew: [Story<'_>; 2] = [
            (OK, 0, &[(0, 1), (1, 2)], &[]),
            (OK, 0, &[], &[(0, &[]), (1, &[2])]),
        ];
        assert_eq!(forbidden_at(&read_skew, &[&[1], &[2]]), [false, true, true]);
        let stale_read: [Story<'_>; 2] = [(OK, 0, &[(0, 1)], &[]), (OK, 3, &[], &[(0, &[])])];
        assert_eq!(forbidden_at(&stale_read, &[&[1]]), [true; 3]);
        let concurrent_read: [Story<'_>; 2] = [(OK, 0, &[(0, 1)], &[]), (OK, 1, &[], &[(0, &[])])];
        assert_eq!(forbidden_at(&concurrent_read, &[&[1]]), [false; 3]);
    }
}
