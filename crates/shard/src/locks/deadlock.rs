//! Deadlocks within one shard, and the waits from which recovery finds those across shards.
//!
//! A cycle of waits can only be closed by a transaction that starts to wait, so each looks for a path back to itself,
//! and is the victim if it finds one. As in PostgreSQL (`src/backend/storage/lmgr/README`), a cycle that exists only
//! because of the order of some queue is no deadlock: a waiter on it whom no holder blocks is served out of turn.

use std::time::Duration;

use albireo_types::{Error, SqlState};
use hashbrown::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::state::{Lock, State};
use crate::protocol::TransactionId;

/// A transaction with more locks than this searches without first asking whether anyone waits for it.
const FEW_LOCKS: usize = 32;

/// A request that waits for a lock.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wait {
    /// Never used twice in a tenure.
    pub id: u64,
    pub transaction: TransactionId,
    /// The holders in its way, or if there are none, the waiters ahead that are.
    pub awaited: Vec<TransactionId>,
    /// How to end a cycle here.
    pub remedy: Remedy,
    pub age: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remedy {
    /// Only the queue's order is in its way.
    ServeOutOfTurn,
    /// Fails the request with 40P01.
    Fail,
}

pub(super) fn apply(state: &mut State, transaction: TransactionId, wait: u64, remedy: Remedy) {
    match (remedy, state.place(transaction, wait)) {
        (_, None) => {}
        (Remedy::ServeOutOfTurn, Some((id, _, position))) => state.promote(id, position),
        (Remedy::Fail, Some(_)) => {
            let error = Error::new(SqlState::DEADLOCK_DETECTED, "deadlock detected").with_detail(
                "This transaction asked for a lock whose holder waits, directly or through others, for one of its own.",
            );
            state.end_wait(transaction, wait, error.into());
        }
    }
}

/// Ends the cycles that pass through a wait that has just begun.
pub(super) fn resolve(state: &mut State, transaction: TransactionId, wait: u64) {
    if !may_be_awaited(state, transaction) {
        return;
    }
    while let Some(cycle) = find_cycle(state, transaction, wait) {
        let is_held_back = |&(member, wait): &(TransactionId, u64)| {
            state
                .place(member, wait)
                .is_some_and(|(_, lock, position)| blockers(lock, position).next().is_none())
        };
        match cycle.into_iter().find(is_held_back) {
            Some((member, wait)) => apply(state, member, wait, Remedy::ServeOutOfTurn),
            None => apply(state, transaction, wait, Remedy::Fail),
        }
    }
}

pub(super) fn waits(state: &State) -> Vec<Wait> {
    let waits = state.holders.values().flat_map(|holder| &holder.waits);
    let contended: HashSet<_> = waits.map(|(_, id)| *id).collect();
    let locks = contended.iter().filter_map(|id| state.locks.get(id));
    let describe = |lock: &Lock, position: usize| {
        let waiter = &lock.queue[position];
        let holders: Vec<_> = blockers(lock, position).collect();
        let (awaited, remedy) = match holders.is_empty() {
            true => (awaited(lock, position), Remedy::ServeOutOfTurn),
            false => (holders, Remedy::Fail),
        };
        Wait {
            id: waiter.id,
            transaction: waiter.transaction,
            awaited,
            remedy,
            age: waiter.began.elapsed(),
        }
    };
    locks
        .flat_map(|lock| (0..lock.queue.len()).map(move |position| describe(lock, position)))
        .collect()
}

/// A newcomer is last in its queue unless it holds that lock, so others can only be waiting for what it holds.
fn may_be_awaited(state: &State, transaction: TransactionId) -> bool {
    state.holders.get(&transaction).is_some_and(|holder| {
        let has_queue = |id| {
            state
                .locks
                .get(id)
                .is_some_and(|lock| !lock.queue.is_empty())
        };
        holder.waits.len() > 1
            || holder.grants.len() + holder.moved.len() > FEW_LOCKS
            || holder
                .grants
                .iter()
                .chain(&holder.moved)
                .any(|grant| has_queue(&grant.id))
    })
}

fn blockers(lock: &Lock, position: usize) -> impl Iterator<Item = TransactionId> {
    let waiter = &lock.queue[position];
    lock.blockers(waiter.transaction, waiter.mode)
}

/// Those whom a waiter waits for. A waiter ahead with at least its mode waits for all the rest in turn.
fn awaited(lock: &Lock, position: usize) -> Vec<TransactionId> {
    let waiter = &lock.queue[position];
    let mut awaited = Vec::new();
    let is_holder = lock
        .holders
        .iter()
        .any(|(holder, _)| *holder == waiter.transaction);
    let passed = if is_holder { 0 } else { position };
    for ahead in lock.rivals(waiter.transaction, waiter.mode, passed) {
        awaited.push(ahead.transaction);
        if ahead.mode >= waiter.mode {
            return awaited;
        }
    }
    awaited.extend(blockers(lock, position));
    awaited
}

/// The waits of a cycle through `first`.
fn find_cycle(
    state: &State,
    start: TransactionId,
    first: u64,
) -> Option<Vec<(TransactionId, u64)>> {
    let mut reached_by = HashMap::new();
    let mut unexplored = vec![(start, first)];
    while let Some((waiter, wait)) = unexplored.pop() {
        let (_, lock, position) = state.place(waiter, wait)?;
        for next in awaited(lock, position) {
            if next == start {
                let earlier = |(member, _): &(TransactionId, u64)| reached_by.get(member).copied();
                return Some(std::iter::successors(Some((waiter, wait)), earlier).collect());
            }
            reached_by.entry(next).or_insert_with(|| {
                let waits = state
                    .holders
                    .get(&next)
                    .into_iter()
                    .flat_map(|holder| &holder.waits);
                unexplored.extend(waits.map(|&(wait, _)| (next, wait)));
                (waiter, wait)
            });
        }
    }
    None
}
