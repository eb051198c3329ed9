use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use albireo_storage::KeyspaceKind;
use albireo_types::{DataspaceId, NodeId, StorageId};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::request::LockMode::{KeyShare, NoKeyUpdate, Share, Update};

const SPACE: Keyspace = Keyspace {
    dataspace: DataspaceId(0),
    storage: StorageId(1),
    kind: KeyspaceKind::Rows,
};
const MODES: [LockMode; 4] = [KeyShare, Share, NoKeyUpdate, Update];

type Request<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

fn owner(number: u64, step: u64) -> LockOwner {
    LockOwner {
        transaction: TransactionId {
            node: NodeId(1),
            number,
        },
        step,
    }
}

fn poll(request: &mut Request<'_>) -> Poll<Result<()>> {
    request
        .as_mut()
        .poll(&mut Context::from_waker(Waker::noop()))
}

fn is_granted(request: &mut Request<'_>) -> bool {
    poll(request).map(Result::unwrap).is_ready()
}

impl LockTable {
    fn request(&self, owner: LockOwner, key: u32, mode: LockMode) -> Request<'_> {
        Box::pin(async move { self.lock_row(owner, SPACE, &key.to_be_bytes(), mode).await })
    }

    fn takes(&self, number: u64, key: u32, mode: LockMode) -> bool {
        self.try_lock_row(owner(number, 0), SPACE, &key.to_be_bytes(), mode)
    }

    fn waits(&self, number: u64, key: u32, mode: LockMode) -> Request<'_> {
        let mut request = self.request(owner(number, 0), key, mode);
        assert!(!is_granted(&mut request));
        request
    }

    fn end(&self, number: u64) {
        self.release_all([owner(number, 0).transaction]);
    }
}

#[test]
fn modes_conflict_as_in_postgresql() {
    let conflicts = MODES.map(|held| {
        MODES.map(|wanted| {
            let table = LockTable::default();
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
    let table = LockTable::default();
    assert!(table.takes(1, 0, Share));
    let writer = table.waits(2, 0, Update);
    let mut reader = table.waits(3, 0, Share);
    let mut last = table.waits(4, 0, Update);
    drop(writer);
    assert!(is_granted(&mut reader));
    table.end(1);
    assert!(!is_granted(&mut last));
    table.end(3);
    assert!(is_granted(&mut last));
}

#[test]
fn a_holder_upgrades_ahead_of_the_queue_but_two_of_them_deadlock() {
    let table = LockTable::default();
    assert!(table.takes(1, 0, Share) && table.takes(2, 0, Share));
    let mut stranger = table.waits(3, 0, Update);
    let mut first = table.waits(1, 0, Update);
    let second = poll(&mut table.request(owner(2, 0), 0, Update));
    assert!(
        matches!(second, Poll::Ready(Err(error)) if error.state == SqlState::DEADLOCK_DETECTED)
    );
    table.end(2);
    assert!(is_granted(&mut first));
    assert!(!is_granted(&mut stranger));
}

#[test]
fn a_cycle_through_queue_order_alone_has_no_victim() {
    let table = LockTable::default();
    assert!(table.takes(1, 0, Share) && table.takes(3, 1, Update));
    let mut writer = table.waits(2, 0, Update);
    let mut behind_writer = table.waits(3, 0, Share);
    let mut closing = table.waits(1, 1, Update);
    assert!(is_granted(&mut behind_writer));
    table.end(3);
    assert!(is_granted(&mut closing));
    table.end(1);
    assert!(is_granted(&mut writer));
}

#[test]
fn a_rollback_returns_to_the_weaker_mode() {
    let table = LockTable::default();
    assert!(table.takes(1, 0, Share));
    assert!(is_granted(&mut table.request(owner(1, 5), 0, Update)));
    let mut reader = table.waits(2, 0, Share);
    table.release_from(owner(1, 5));
    assert!(is_granted(&mut reader));
    table.end(2);
    assert!(!table.takes(3, 0, Update));
}

#[test]
fn a_bulk_insert_locks_exactly_its_keys() {
    let table = LockTable::default();
    let even_keys = |range: std::ops::Range<u32>| {
        let mut keys = Entries::new();
        range
            .step_by(2)
            .for_each(|key| keys.push(&key.to_be_bytes(), &[]));
        keys
    };
    let (early, late) = (even_keys(0..2000), even_keys(2000..4000));
    assert!(table.takes(2, 1500, Share));
    let mut bulk: Request<'_> = Box::pin(table.lock_rows(owner(1, 1), SPACE, &early));
    assert!(!is_granted(&mut bulk));
    table.end(2);
    assert!(is_granted(&mut bulk));
    assert!(is_granted(
        &mut (Box::pin(table.lock_rows(owner(1, 2), SPACE, &late)) as Request<'_>)
    ));

    assert!(table.takes(3, 11, Update));
    let mut wants_early = table.waits(3, 10, KeyShare);
    let mut wants_late = table.waits(4, 3000, KeyShare);
    table.release_from(owner(1, 2));
    assert!(is_granted(&mut wants_late) && table.takes(4, 3002, Update));
    assert!(!is_granted(&mut wants_early) && !table.takes(4, 12, KeyShare));
    table.end(1);
    assert!(is_granted(&mut wants_early) && table.takes(4, 14, Update));
}

#[test]
fn random_requests_never_conflict_and_never_leave_everyone_waiting() {
    const TRANSACTIONS: usize = 6;
    let mut deadlocks = 0;
    for seed in 0..200 {
        let mut random = StdRng::seed_from_u64(seed);
        let table = LockTable::default();
        let mut held: [Vec<(u32, LockMode)>; TRANSACTIONS] = Default::default();
        let mut pending: [Option<(u32, LockMode, Request<'_>)>; TRANSACTIONS] = Default::default();
        for _ in 0..300 {
            let actor = random.random_range(0..TRANSACTIONS);
            if random.random_bool(if pending[actor].is_some() { 0.02 } else { 0.15 }) {
                pending[actor] = None;
                held[actor].clear();
                table.end(actor as u64);
            } else if pending[actor].is_none() {
                let (key, mode) = (random.random_range(0..4), MODES[random.random_range(0..4)]);
                pending[actor] =
                    Some((key, mode, table.request(owner(actor as u64, 0), key, mode)));
            }
            for who in std::iter::once(actor).chain(0..TRANSACTIONS) {
                let Some((key, mode, request)) = &mut pending[who] else {
                    continue;
                };
                match poll(request) {
                    Poll::Pending => continue,
                    Poll::Ready(Err(_)) => deadlocks += 1,
                    Poll::Ready(Ok(())) => {
                        let mut others = (0..TRANSACTIONS)
                            .filter(|&other| other != who)
                            .flat_map(|other| &held[other]);
                        assert!(
                            !others.any(|other| other.0 == *key && other.1.conflicts_with(*mode)),
                            "seed {seed}"
                        );
                        held[who].push((*key, *mode));
                    }
                }
                pending[who] = None;
            }
        }
        // With no cycle left, ending those who do not wait lets everyone through in turn.
        for _ in 0..=TRANSACTIONS {
            for (who, slot) in pending.iter_mut().enumerate() {
                if slot
                    .as_mut()
                    .is_none_or(|(_, _, request)| is_granted(request))
                {
                    *slot = None;
                    table.end(who as u64);
                }
            }
        }
        assert!(pending.iter().all(Option::is_none), "seed {seed}");
        let state = table.state.lock();
        assert!(
            state.locks.is_empty() && state.holdings.is_empty(),
            "seed {seed}"
        );
    }
    assert!(deadlocks > 0);
}
