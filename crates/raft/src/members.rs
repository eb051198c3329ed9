//! Who belongs to a group, and which of them make a quorum.

use std::collections::BTreeSet;

use albireo_types::StoreId;
use serde::{Deserialize, Serialize};

use crate::config::{Membership, StoredMembership};

/// Each list is sorted. All are empty for a replica that waits for its first snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    pub voters: Vec<StoreId>,
    /// The former voters during a joint change, when a quorum needs a majority of both sets.
    pub outgoing: Vec<StoreId>,
    pub learners: Vec<StoreId>,
    /// Of the entry that set them.
    pub index: u64,
}

impl Members {
    pub fn is_joint(&self) -> bool {
        !self.outgoing.is_empty()
    }

    pub fn contains(&self, store: StoreId) -> bool {
        self.has_vote(store) || self.learners.contains(&store)
    }

    /// Voters of both sets, and learners, sorted.
    pub fn all(&self) -> Vec<StoreId> {
        let all = self
            .voters
            .iter()
            .chain(&self.outgoing)
            .chain(&self.learners);
        all.copied().collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub(crate) fn has_vote(&self, store: StoreId) -> bool {
        self.voters.contains(&store) || self.outgoing.contains(&store)
    }

    pub(crate) fn is_quorum(&self, includes: impl Fn(StoreId) -> bool) -> bool {
        let is_majority = |set: &[StoreId]| is_majority(set, &includes);
        is_majority(&self.voters) && (!self.is_joint() || is_majority(&self.outgoing))
    }

    /// The greatest value that a whole quorum reaches.
    pub(crate) fn reached_by_quorum(&self, value: impl Fn(StoreId) -> u64) -> u64 {
        let values: Vec<_> = self
            .all()
            .into_iter()
            .map(|store| (store, value(store)))
            .collect();
        let is_reached = |&least: &u64| {
            self.is_quorum(|voter| {
                values
                    .iter()
                    .any(|&(store, value)| store == voter && value >= least)
            })
        };
        values
            .iter()
            .map(|&(_, value)| value)
            .filter(is_reached)
            .max()
            .unwrap_or(0)
    }
}

pub(crate) fn is_majority(set: &[StoreId], includes: impl Fn(StoreId) -> bool) -> bool {
    2 * set.iter().filter(|&&store| includes(store)).count() > set.len()
}

pub(crate) fn ids(stores: &[StoreId]) -> BTreeSet<u64> {
    stores.iter().map(|store| store.0).collect()
}

pub(crate) fn membership(voters: &[StoreId], learners: &[StoreId]) -> Membership {
    Membership::new_with_defaults(vec![ids(voters)], ids(learners))
}

impl From<&StoredMembership> for Members {
    fn from(stored: &StoredMembership) -> Self {
        let membership = stored.membership();
        let mut newest_first = membership.get_joint_config().iter().rev();
        let mut next_set = || {
            newest_first
                .next()
                .into_iter()
                .flatten()
                .copied()
                .map(StoreId)
                .collect()
        };
        Members {
            voters: next_set(),
            outgoing: next_set(),
            learners: membership.non_write_voter_ids().map(StoreId).collect(),
            index: stored.log_id().map_or(0, |id| id.index),
        }
    }
}
