use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use albireo_storage::KeyspaceKind;
use albireo_types::{DataspaceId, NodeId, SqlState, StorageId};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::protocol::LockMode::{KeyShare, NoKeyUpdate, Share, Update};

const SPACE: Keyspace = Keyspace {
    dataspace: DataspaceId(0),
    storage: StorageId(1),
    kind: KeyspaceKind::Rows,
};
const MODES: [LockMode; 4] = [KeyShare, Share, NoKeyUpdate, Update];

type Request<'a> = Pin<Box<dyn Future<Output = Answer<()>> + 'a>>;

fn owner(number: u64, step: u64) -> LockOwner {
    LockOwner {
        transaction: TransactionId {
            node: NodeId(1),
            number,
        },
        step,
        rollback: Rollback::default(),
    }
}

fn table() -> Locks {
    Locks::new(Trace::default(), Watchlist::default())
}

fn range(first: u32, last: u32) -> KeyRange {
    KeyRange::inclusive(&first.to_be_bytes(), &last.to_be_bytes())
}

fn poll(request: &mut Request<'_>) -> Poll<Answer<()>> {
    request
        .as_mut()
        .poll(&mut Context::from_waker(Waker::noop()))
}

fn is_granted(request: &mut Request<'_>) -> bool {
    poll(request).map(Result::unwrap).is_ready()
}

fn is_deadlock(request: &mut Request<'_>) -> bool {
    matches!(poll(request), Poll::Ready(Err(Rejection::Failed(error))) if error.state == SqlState::DEADLOCK_DETECTED)
}

impl Locks {
    fn request(&self, owner: LockOwner, key: u32, mode: LockMode) -> Request<'_> {
        Box::pin(async move {
            let row = (SPACE, &key.to_be_bytes()[..]);
            self.lock_row(self.enter(owner)?, row, mode, true)
                .await
                .map(drop)
        })
    }

    fn request_range(&self, owner: LockOwner, range: KeyRange) -> Request<'_> {
        Box::pin(async move {
            self.lock_range(self.enter(owner)?, SPACE, &range, true)
                .await
                .map(drop)
        })
    }

    fn request_claim<'a>(&'a self, owner: LockOwner, keys: &'a Entries) -> Request<'a> {
        Box::pin(async move { self.claim(self.enter(owner)?, SPACE, keys).await })
    }

    fn takes(&self, number: u64, key: u32, mode: LockMode) -> bool {
        is_granted(&mut self.request(owner(number, 0), key, mode))
    }

    fn queues(&self, number: u64, key: u32, mode: LockMode) -> Request<'_> {
        let mut request = self.request(owner(number, 0), key, mode);
        assert!(!is_granted(&mut request));
        request
    }

    fn undo(&self, number: u64, from: u64, until: u64) {
        self.roll_back(owner(number, 0).transaction, Rollback { from, until });
    }

    fn end(&self, number: u64) {
        assert!(self.release(owner(number, 0).transaction).is_empty());
    }
}

#[test]
fn modes_conflict_as_in_postgresql() {
    let conflicts = MODES.map(|held| {
        MODES.map(|wanted| {
            let table = table();
            assert!(table.takes(1, 0, held));
            u8::from(!table.takes(2, 0, wanted))
        })
    });
    assert_eq!(
        conflicts,
        [[0, 0, 0, 1], [0, 0, 1, 1], [0, 1, 1, 1], [1, 1, 1, 1]]
    );
}

#[test]
fn waiters_are_served_in_order_and_a_cancelled_one_lets_the_next_in() {
    let table = table();
    assert!(table.takes(1, 0, Share));
    let writer = table.queues(2, 0, Update);
    let mut reader = table.queues(3, 0, Share);
    let mut last = table.queues(4, 0, Update);
    drop(writer);
    assert!(is_granted(&mut reader));
    table.end(1);
    assert!(!is_granted(&mut last));
    table.end(3);
    assert!(is_granted(&mut last));
}

#[test]
fn a_holder_upgrades_ahead_of_the_queue_but_two_of_them_deadlock() {
    let table = table();
    assert!(table.takes(1, 0, Share) && table.takes(2, 0, Share));
    let mut stranger = table.queues(3, 0, Update);
    let mut first = table.queues(1, 0, Update);
    assert!(is_deadlock(&mut table.request(owner(2, 0), 0, Update)));
    table.end(2);
    assert!(is_granted(&mut first));
    assert!(!is_granted(&mut stranger));
}

#[test]
fn a_cycle_through_queue_order_alone_has_no_victim() {
    let table = table();
    assert!(table.takes(1, 0, Share) && table.takes(3, 1, Update));
    let mut writer = table.queues(2, 0, Update);
    let mut behind_writer = table.queues(3, 0, Share);
    let mut closing = table.queues(1, 1, Update);
    assert!(is_granted(&mut behind_writer));
    table.end(3);
    assert!(is_granted(&mut closing));
    table.end(1);
    assert!(is_granted(&mut writer));
}

#[test]
fn a_rollback_returns_to_the_weaker_mode() {
    let table = table();
    assert!(table.takes(1, 0, Share));
    assert!(is_granted(&mut table.request(owner(1, 5), 0, Update)));
    let mut reader = table.queues(2, 0, Share);
    table.undo(1, 5, 6);
    assert!(is_granted(&mut reader));
    table.end(2);
    assert!(!table.takes(3, 0, Update));
}

#[test]
fn a_bulk_insert_locks_exactly_its_keys() {
    let table = table();
    let even_keys = |range: std::ops::Range<u32>| {
        let mut keys = Entries::new();
        range
            .step_by(2)
            .for_each(|key| keys.push(&key.to_be_bytes(), &[]));
        keys
    };
    let (early, late) = (even_keys(0..2000), even_keys(2000..4000));
    assert!(table.takes(2, 1500, Share));
    let mut bulk = table.request_claim(owner(1, 1), &early);
    assert!(!is_granted(&mut bulk));
    table.end(2);
    assert!(is_granted(&mut bulk));
    assert!(is_granted(&mut table.request_claim(owner(1, 2), &late)));

    assert!(table.takes(3, 11, Update));
    let mut wants_early = table.queues(3, 10, KeyShare);
    let mut wants_late = table.queues(4, 3000, KeyShare);
    table.undo(1, 2, 3);
    assert!(is_granted(&mut wants_late) && table.takes(4, 3002, Update));
    assert!(!is_granted(&mut wants_early) && !table.takes(4, 12, KeyShare));
    table.end(1);
    assert!(is_granted(&mut wants_early) && table.takes(4, 14, Update));
}

#[test]
fn a_late_or_repeated_rollback_frees_no_later_lock() {
    let table = table();
    assert!(is_granted(&mut table.request(owner(1, 5), 0, Update)));
    assert!(is_granted(&mut table.request(owner(1, 5), 1, Update)));
    let after_rollback = LockOwner {
        rollback: Rollback { from: 5, until: 6 },
        ..owner(1, 7)
    };
    assert!(is_granted(&mut table.request(after_rollback, 0, Update)));
    table.undo(1, 5, 6);
    assert!(!table.takes(2, 0, Share));

    // A copy of a request from before the rollback takes nothing.
    assert!(matches!(
        poll(&mut table.request(owner(1, 5), 1, Update)),
        Poll::Ready(Err(_))
    ));
    assert!(table.takes(2, 1, Update));
}

#[test]
fn a_repeated_request_waits_beside_its_copy() {
    let table = table();
    assert!(table.takes(1, 0, Update));
    let mut first = table.queues(2, 0, Update);
    let mut stranger = table.queues(3, 0, Update);
    let (mut copy, dropped) = (table.queues(2, 0, Update), table.queues(2, 0, Update));
    drop(dropped);
    table.end(1);
    assert!(is_granted(&mut first) && is_granted(&mut copy) && !is_granted(&mut stranger));
    table.end(2);
    assert!(is_granted(&mut stranger));
}

#[test]
fn a_range_waits_for_earlier_holders_and_keeps_newcomers_out() {
    let table = table();
    assert!(table.takes(1, 15, KeyShare) && table.takes(4, 30, Update));
    let mut large = table.request_range(owner(2, 3), range(10, 20));
    assert!(!is_granted(&mut large));
    let mut newcomer = table.queues(3, 12, KeyShare);
    assert!(table.takes(1, 16, Update) && table.takes(5, 21, Update));
    table.end(1);
    table.end(5);
    assert!(is_granted(&mut large) && !is_granted(&mut newcomer));

    let before = table.state.lock().locks.len();
    assert!(is_granted(&mut table.request(owner(2, 3), 12, Update)));
    assert_eq!(table.state.lock().locks.len(), before);
    table.undo(2, 3, 4);
    assert!(is_granted(&mut newcomer));
}

#[test]
fn a_growing_set_of_ranges_stays_small() {
    let table = table();
    for step in 0..1000 {
        let keys = range(step * 10, step * 10 + 5);
        assert!(is_granted(
            &mut table.request_range(owner(1, step.into()), keys)
        ));
    }
    assert!(table.state.lock().ranges.len() <= 16);
    assert!((0..1000).all(|step| !table.takes(2, step * 10 + 3, KeyShare)));
    assert!(table.takes(2, 10_000, Update));
}

#[test]
fn random_requests_never_conflict_and_never_leave_everyone_waiting() {
    const TRANSACTIONS: usize = 6;
    /// The first key, the last and the mode.
    type Wanted = (u32, u32, LockMode);
    let mut deadlocks = 0;
    for seed in 0..300 {
        let mut random = StdRng::seed_from_u64(seed);
        let table = table();
        let mut held: [Vec<Wanted>; TRANSACTIONS] = Default::default();
        let mut pending: [Option<(Wanted, Request<'_>)>; TRANSACTIONS] = Default::default();
        for _ in 0..300 {
            let actor = random.random_range(0..TRANSACTIONS);
            let (owner, key) = (owner(actor as u64, 0), random.random_range(0..5));
            if random.random_bool(if pending[actor].is_some() { 0.02 } else { 0.15 }) {
                pending[actor] = None;
                held[actor].clear();
                table.end(actor as u64);
            } else if pending[actor].is_none() && seed % 2 == 0 && random.random_bool(0.15) {
                let request = table.request_range(owner, range(key, key + 1));
                pending[actor] = Some(((key, key + 1, Update), request));
            } else if pending[actor].is_none() {
                let mode = MODES[random.random_range(0..4)];
                pending[actor] = Some(((key, key, mode), table.request(owner, key, mode)));
            }
            for who in std::iter::once(actor).chain(0..TRANSACTIONS) {
                let Some((wanted, request)) = &mut pending[who] else {
                    continue;
                };
                match poll(request) {
                    Poll::Pending => continue,
                    Poll::Ready(Err(_)) => deadlocks += 1,
                    Poll::Ready(Ok(())) => {
                        let conflicts = |other: &Wanted| {
                            other.0 <= wanted.1
                                && wanted.0 <= other.1
                                && other.2.conflicts_with(wanted.2)
                        };
                        let mut others = (0..TRANSACTIONS)
                            .filter(|&other| other != who)
                            .flat_map(|other| &held[other]);
                        assert!(!others.any(conflicts), "seed {seed}");
                        held[who].push(*wanted);
                    }
                }
                pending[who] = None;
            }
        }
        // With no cycle left, ending those who do not wait lets everyone through in turn.
        for _ in 0..=2 * TRANSACTIONS {
            for (who, slot) in pending.iter_mut().enumerate() {
                if slot
                    .as_mut()
                    .is_none_or(|(_, request)| poll(request).is_ready())
                {
                    *slot = None;
                    table.end(who as u64);
                }
            }
        }
        assert!(pending.iter().all(Option::is_none), "seed {seed}");
        let state = table.state.lock();
        let is_clean =
            state.locks.is_empty() && state.holders.is_empty() && state.ranges.is_empty();
        assert!(is_clean, "seed {seed}");
    }
    assert!(deadlocks > 0);
}
