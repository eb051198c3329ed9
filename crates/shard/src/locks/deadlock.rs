//! Deadlock detection.
//!
//! A cycle of waits can only be closed by a transaction that starts to wait, so each looks for a path back to itself,
//! and is the victim if it finds one. As in PostgreSQL (`src/backend/storage/lmgr/README`), a cycle that exists only
//! because of the order of some queue is no deadlock: a waiter on it whom no holder blocks is served out of turn.

use hashbrown::HashMap;

use super::state::{Lock, LockId, State};
use crate::request::TransactionId;

/// A transaction with more locks than this searches without first asking whether anyone waits for it.
const FEW_LOCKS: usize = 32;

/// Whether `transaction`, which has just joined a queue, must give up.
pub(super) fn is_victim(state: &mut State, transaction: TransactionId) -> bool {
    if !may_be_awaited(state, transaction) {
        return false;
    }
    while let Some(cycle) = find_cycle(state, transaction) {
        let held_back_by_queue = cycle.into_iter().find_map(|member| {
            let (id, lock, position) = place_in_queue(state, member)?;
            lock.blockers(member, lock.queue[position].mode)
                .next()
                .is_none()
                .then_some((id, position))
        });
        match held_back_by_queue {
            Some((id, position)) => state.promote(id, position),
            None => return true,
        }
    }
    false
}

/// A newcomer is last in its queue unless it holds that lock, so others can only be waiting for what it holds.
fn may_be_awaited(state: &State, transaction: TransactionId) -> bool {
    state.holdings.get(&transaction).is_some_and(|holdings| {
        let mut grants = holdings.grants.iter().chain(&holdings.moved);
        holdings.grants.len() + holdings.moved.len() > FEW_LOCKS
            || grants.any(|grant| {
                state
                    .locks
                    .get(&grant.id)
                    .is_some_and(|lock| !lock.queue.is_empty())
            })
    })
}

fn place_in_queue(state: &State, transaction: TransactionId) -> Option<(LockId, &Lock, usize)> {
    let id = state.holdings.get(&transaction)?.waits_for?;
    let lock = state.locks.get(&id)?;
    let position = lock
        .queue
        .iter()
        .position(|waiter| waiter.owner.transaction == transaction)?;
    Some((id, lock, position))
}

/// Those whom `transaction` waits for. A waiter ahead with at least its mode waits for all the rest in turn.
fn awaited_by(state: &State, transaction: TransactionId) -> Vec<TransactionId> {
    let Some((_, lock, position)) = place_in_queue(state, transaction) else {
        return Vec::new();
    };
    let mode = lock.queue[position].mode;
    let mut awaited = Vec::new();
    for ahead in lock.queue[..position]
        .iter()
        .rev()
        .filter(|ahead| ahead.mode.conflicts_with(mode))
    {
        awaited.push(ahead.owner.transaction);
        if ahead.mode >= mode {
            return awaited;
        }
    }
    awaited.extend(lock.blockers(transaction, mode));
    awaited
}

fn find_cycle(state: &State, start: TransactionId) -> Option<Vec<TransactionId>> {
    let mut reached_from = HashMap::new();
    let mut unexplored = vec![start];
    while let Some(waiter) = unexplored.pop() {
        for awaited in awaited_by(state, waiter) {
            if awaited == start {
                return Some(
                    std::iter::successors(Some(waiter), |member| reached_from.get(member).copied())
                        .collect(),
                );
            }
            reached_from.entry(awaited).or_insert_with(|| {
                unexplored.push(awaited);
                waiter
            });
        }
    }
    None
}
