//! Which of the surviving replicas to keep, so that every key is in at most one.

use std::collections::BTreeSet;

use albireo_raft::{LogPosition, Members};
use albireo_shard::host::Descriptor;
use albireo_storage::{Bounds, KeyRange};
use albireo_types::{DataspaceId, ShardId, StoreId};
use hashbrown::HashSet;
use itertools::Itertools;

#[derive(Clone, Debug)]
pub(super) struct Candidate {
    pub store: StoreId,
    pub descriptor: Descriptor,
    pub position: Option<LogPosition>,
    pub members: Members,
}

#[derive(Default)]
pub(super) struct Choice {
    pub kept: Vec<Candidate>,
    pub dropped: Vec<Candidate>,
    /// The keys that no survivor holds.
    pub gaps: Vec<Bounds>,
    /// Kept in place of newer replicas, because they hold keys that no other does.
    outdated: HashSet<ShardId>,
    present: HashSet<(ShardId, StoreId)>,
}

impl Candidate {
    fn range(&self) -> &KeyRange {
        &self.descriptor.bounds.range
    }
}

impl Choice {
    pub fn make(dataspaces: &BTreeSet<DataspaceId>, candidates: Vec<Candidate>) -> Choice {
        let mut choice = Choice {
            present: (candidates.iter().map(|it| (it.descriptor.id, it.store))).collect(),
            ..Choice::default()
        };
        let newest_first = candidates
            .into_iter()
            .sorted_by_key(|it| std::cmp::Reverse((it.descriptor.epoch, it.position)));
        let mut by_dataspace = newest_first.into_group_map_by(|it| it.descriptor.bounds.dataspace);
        for &dataspace in dataspaces {
            let kept = choice.cover(by_dataspace.remove(&dataspace).unwrap_or_default());
            let gaps = gaps(&kept).into_iter();
            choice
                .gaps
                .extend(gaps.map(|range| Bounds { dataspace, range }));
            choice.kept.extend(kept);
        }
        choice.dropped.extend(by_dataspace.into_values().flatten());
        choice
    }

    /// Returns the chosen ones of one dataspace, in key order.
    fn cover(&mut self, newest_first: Vec<Candidate>) -> Vec<Candidate> {
        let mut kept = Vec::<Candidate>::new();
        let mut passed_over = Vec::new();
        for candidate in newest_first {
            match overlapping(&kept, candidate.range()) {
                free if free.is_empty() => kept.insert(free.start, candidate),
                _ => passed_over.push(candidate),
            }
        }
        // A replica cannot be cut. One that missed a split is all that is left of the other half,
        // so it replaces the newer half: stale rows are a smaller loss than none.
        for candidate in passed_over {
            let range = candidate.range();
            let rivals = overlapping(&kept, range);
            let is_inside = |rival: &Candidate| {
                range.intersection(rival.range()).as_ref() == Some(rival.range())
            };
            let fills_gap = gaps(&kept[rivals.clone()])
                .iter()
                .any(|gap| gap.overlaps(range));
            if fills_gap && kept[rivals.clone()].iter().all(is_inside) {
                self.outdated.insert(candidate.descriptor.id);
                self.dropped.extend(kept.splice(rivals, [candidate]));
            } else {
                self.dropped.push(candidate);
            }
        }
        kept
    }

    /// Whether every majority of its voters has a survivor. The best of their logs then has every commit.
    pub fn is_complete(&self, kept: &Candidate) -> bool {
        let shard = kept.descriptor.id;
        let meets_every_majority = |voters: &[StoreId]| {
            let lost = voters
                .iter()
                .filter(|&&store| !self.present.contains(&(shard, store)));
            !voters.is_empty() && 2 * lost.count() <= voters.len()
        };
        let Members {
            voters, outgoing, ..
        } = &kept.members;
        !self.outdated.contains(&shard)
            && meets_every_majority(voters)
            && (outgoing.is_empty() || meets_every_majority(outgoing))
    }
}

/// The positions in `kept`, which is in key order, of those that overlap `range`.
fn overlapping(kept: &[Candidate], range: &KeyRange) -> std::ops::Range<usize> {
    let first = kept.partition_point(|it| !it.range().ends_after(&range.start));
    first..kept.partition_point(|it| range.ends_after(&it.range().start))
}

fn gaps(kept: &[Candidate]) -> Vec<KeyRange> {
    let starts =
        std::iter::once(Some(Vec::new())).chain(kept.iter().map(|it| it.range().end.clone()));
    let ends = kept
        .iter()
        .map(|it| Some(it.range().start.clone()))
        .chain([None]);
    let between = starts
        .zip(ends)
        .filter_map(|(start, end)| Some(KeyRange { start: start?, end }));
    between.filter(|gap| !gap.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A replica on `store` of a shard whose voters are stores 1 to 3.
    fn replica(store: u64, shard: u64, keys: &str, epoch: u64, index: u64) -> Candidate {
        let (start, end) = keys.split_once('-').unwrap();
        let range = KeyRange {
            start: start.into(),
            end: (!end.is_empty()).then(|| end.into()),
        };
        Candidate {
            store: StoreId(store),
            descriptor: Descriptor {
                id: ShardId(shard),
                bounds: Bounds {
                    dataspace: DataspaceId::DEFAULT,
                    range,
                },
                epoch,
                is_exclusive: false,
            },
            position: Some(LogPosition { term: 1, index }),
            members: Members {
                voters: [1, 2, 3].map(StoreId).into(),
                ..Members::default()
            },
        }
    }

    /// A shard, its store, and whether it is complete.
    type Kept = (u64, u64, bool);

    /// Those kept, and the first key of each gap.
    fn choose(candidates: Vec<Candidate>) -> (Vec<Kept>, Vec<Vec<u8>>) {
        let count = candidates.len();
        let choice = Choice::make(&[DataspaceId::DEFAULT].into(), candidates);
        assert_eq!(choice.kept.len() + choice.dropped.len(), count);
        let kept = choice.kept.iter();
        let kept = kept.map(|it| (it.descriptor.id.0, it.store.0, choice.is_complete(it)));
        let gaps = choice.gaps.iter().map(|gap| gap.range.start.clone());
        (kept.collect(), gaps.collect())
    }

    #[test]
    fn the_longest_log_wins_and_keys_without_a_replica_are_gaps() {
        let candidates = vec![
            replica(1, 1, "-g", 3, 50),
            replica(2, 1, "-g", 3, 60),
            replica(1, 3, "m-t", 3, 10),
        ];
        let gaps = vec![b"g".to_vec(), b"t".to_vec()];
        assert_eq!(
            choose(candidates),
            (vec![(1, 2, true), (3, 1, false)], gaps)
        );
    }

    #[test]
    fn a_replica_that_missed_a_split_is_kept_only_if_a_half_is_lost() {
        let (parent, left) = (replica(1, 1, "-", 1, 40), replica(2, 1, "-m", 2, 60));
        let both = vec![parent.clone(), left.clone(), replica(2, 2, "m-", 2, 5)];
        assert_eq!(choose(both), (vec![(1, 2, true), (2, 2, false)], vec![]));
        assert_eq!(choose(vec![parent, left]), (vec![(1, 1, false)], vec![]));
    }

    #[test]
    fn a_shard_that_was_merged_away_is_dropped() {
        let candidates = vec![replica(1, 2, "m-", 2, 900), replica(2, 1, "-", 3, 70)];
        assert_eq!(choose(candidates), (vec![(1, 2, false)], vec![]));
    }
}
