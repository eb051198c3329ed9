//! Commits and prepares that a leader has admitted and not yet finished.
//!
//! ```text
//! Queued ─► Stamping ─► Logging ─┬──────────────────────────┬─► Ended
//!                                └─► Prepared ─► Resolving ─┘
//! ```
//!
//! A flight is marked before it asks for its timestamp, and unmarked after it is applied. A reader gets its snapshot
//! before it looks here. So a commit at or below that snapshot is either applied, or found marked and waited for.
//! Flights that are still queued will get a higher timestamp, and concern no present reader.
//!
//! A prepared flight that is decided to commit can no longer fail, and its resolution is ahead of all later flights in
//! the log. So it frees its locks at once, and until it is applied its rows are read from here. Its resolution needs
//! no entry of its own: it stays queued until the next commit, a scan of its rows or recovery's patrol comes by.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use albireo_storage::{Keyspace, Newest};
use albireo_types::{CommitTs, Error, SqlState};
use bytes::Bytes;
use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tokio::sync::Notify;

use super::validation::Watch;
use crate::protocol::{Answer, Attempt, Changes, Decision, Redirect, Rejection, TransactionId};
use crate::state::{Ledger, Part};

#[derive(Clone)]
pub(super) enum Stage {
    Queued,
    Stamping,
    Logging,
    Prepared,
    /// Its resolution is queued or logged.
    Resolving(Decision),
    /// `Ok` with the commit timestamp.
    Ended(Answer<CommitTs>),
    /// The tenure ended first.
    Abandoned,
}

#[derive(Clone)]
pub(super) struct Progress {
    pub stage: Stage,
    pub prepared_at: Option<CommitTs>,
    /// An abort that came before the prepare was durable.
    pub early_decision: Option<Decision>,
}

pub(crate) struct Flight {
    pub part: Arc<Part>,
    pub(super) changes_catalog: bool,
    /// Shares its entry with no other.
    pub(super) is_large: bool,
    pub(super) began: Instant,
    /// An older transaction's prepare, or a split, waits for it.
    pub(super) is_contested: AtomicBool,
    /// Snapshots below this cannot see it.
    visible_from: AtomicU64,
    /// Changed only under the mutex of [`Flights`].
    pub(super) progress: Mutex<Progress>,
    moved: Notify,
}

impl Flight {
    pub fn new(part: Part, changes_catalog: bool, is_large: bool) -> Arc<Flight> {
        let changes_catalog = changes_catalog || !part.locks.exclusive.is_empty();
        let is_large = is_large || part.load().is_some();
        Flight::starting(Arc::new(part), changes_catalog, is_large, None)
    }

    fn starting(
        part: Arc<Part>,
        changes_catalog: bool,
        is_large: bool,
        prepared_at: Option<CommitTs>,
    ) -> Arc<Flight> {
        Arc::new(Flight {
            part,
            changes_catalog,
            is_large,
            began: Instant::now(),
            is_contested: AtomicBool::new(false),
            visible_from: AtomicU64::new(prepared_at.unwrap_or(CommitTs::MAX).0),
            progress: Mutex::new(Progress {
                stage: prepared_at.map_or(Stage::Queued, |_| Stage::Prepared),
                prepared_at,
                early_decision: None,
            }),
            moved: Notify::new(),
        })
    }

    pub(super) fn stage(&self) -> Stage {
        self.progress.lock().stage.clone()
    }

    /// Whether it has been prepared, whatever has become of it since.
    pub fn is_prepared(&self) -> bool {
        self.progress.lock().prepared_at.is_some()
    }

    pub(super) fn set_visible_from(&self, at: CommitTs) {
        self.visible_from.store(at.0, Ordering::SeqCst);
    }

    #[inline]
    fn may_be_visible(&self, at: CommitTs) -> bool {
        self.visible_from.load(Ordering::SeqCst) <= at.0
    }

    /// Call it once the mutex of [`Flights`] is free.
    pub(super) fn wake(&self) {
        self.moved.notify_waiters();
    }

    /// Whether it frees its locks when it is decided. A load has no rows here, and a fence must be applied to be seen.
    pub(super) fn releases_early(&self) -> bool {
        self.part.load().is_none() && self.part.locks.exclusive.is_empty()
    }

    /// Its commit timestamp, if it has freed its locks and is not applied.
    pub fn decided_at(&self) -> Option<CommitTs> {
        match self.progress.lock().stage {
            Stage::Resolving(Decision::Commit(at)) if self.releases_early() => Some(at),
            _ => None,
        }
    }

    /// The answer to its own request: the commit or prepare timestamp.
    pub async fn answer(&self) -> Answer<CommitTs> {
        loop {
            let moved = self.moved.notified();
            let Progress {
                stage, prepared_at, ..
            } = self.progress.lock().clone();
            match (stage, prepared_at) {
                (_, Some(at)) => return Ok(at),
                (Stage::Ended(answer), _) => return answer,
                (Stage::Abandoned, _) => {
                    return Err(Rejection::Unanswered(Error::new(
                        SqlState::STATEMENT_COMPLETION_UNKNOWN,
                        "the shard's leader changed during the commit",
                    )));
                }
                _ => moved.await,
            }
        }
    }
}

pub(super) enum Work {
    Admitted(Arc<Flight>),
    Decided(Arc<Flight>, Decision),
}

#[derive(Default)]
pub(super) struct Board {
    pub flights: Vec<Arc<Flight>>,
    pub queue: VecDeque<Work>,
    /// Somebody waits for the queue. Otherwise it holds only resolutions that can ride with the next commit.
    pub is_urgent: bool,
    pub entries_in_flight: usize,
    /// A watch ends when the last reference to it outside this list is dropped.
    watches: Vec<Weak<Watch>>,
    /// The ledger's, and those that are on their way to it.
    pub refusals: HashMap<TransactionId, Attempt>,
    /// The ledger's mark, or one that is on its way to it.
    pub closed_below: CommitTs,
    pub is_draining: bool,
}

impl Board {
    pub fn find(&self, transaction: TransactionId) -> Option<&Arc<Flight>> {
        self.flights
            .iter()
            .find(|flight| flight.part.attempt.transaction == transaction)
    }
}

pub(crate) struct Flights {
    board: Mutex<Board>,
    /// Lets readers pass without the mutex while there are no flights.
    count: AtomicUsize,
    /// The same, for flights that are resolving.
    pub(super) resolving: AtomicUsize,
    is_closed: AtomicBool,
    /// Wakes the committer.
    pub(super) has_work: Notify,
}

pub(crate) type Selection = SmallVec<[Arc<Flight>; 2]>;

impl Flights {
    pub(super) fn new(ledger: &Ledger) -> Flights {
        let flights: Vec<_> = ledger
            .prepared
            .values()
            .map(|(part, at)| Flight::starting(part.clone(), false, false, Some(*at)))
            .collect();
        Flights {
            count: AtomicUsize::new(flights.len()),
            resolving: AtomicUsize::new(0),
            board: Mutex::new(Board {
                flights,
                refusals: ledger.refusals.clone(),
                closed_below: ledger.marks.closed,
                ..Board::default()
            }),
            is_closed: AtomicBool::new(false),
            has_work: Notify::new(),
        }
    }

    /// The board, unless the tenure has ended.
    pub(super) fn board(&self) -> Answer<MutexGuard<'_, Board>> {
        let board = self.board.lock();
        match self.is_closed() {
            true => Err(Redirect::Busy.into()),
            false => Ok(board),
        }
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    pub(super) fn while_open<T>(&self, run: impl FnOnce() -> T) -> Answer<T> {
        self.board().map(|_board| run())
    }

    pub(super) fn close(&self) {
        let Ok(mut board) = self.board() else {
            return;
        };
        self.is_closed.store(true, Ordering::SeqCst);
        let flights = std::mem::take(&mut *board).flights;
        for flight in &flights {
            let stage = &mut flight.progress.lock().stage;
            *stage = match stage {
                Stage::Queued | Stage::Stamping => Stage::Ended(Err(Redirect::Busy.into())),
                _ => Stage::Abandoned,
            };
        }
        drop(board);
        flights.iter().for_each(|flight| flight.wake());
    }

    /// Takes the flights that have ended off the board.
    pub(super) fn clear_ended(&self, board: &mut Board) {
        board
            .flights
            .retain(|flight| !matches!(flight.progress.lock().stage, Stage::Ended(_)));
        self.count.store(board.flights.len(), Ordering::SeqCst);
    }

    #[inline]
    pub fn select(&self, wanted: impl Fn(&Flight) -> bool) -> Selection {
        if self.is_empty() {
            return Selection::new();
        }
        let board = self.board.lock();
        let selected = board.flights.iter().filter(|flight| wanted(flight));
        selected.cloned().collect()
    }

    /// Waits until a flight has ended, or its stage `suffices`.
    async fn wait(&self, flight: &Flight, suffices: impl Fn(&Stage) -> bool) -> Answer<()> {
        loop {
            let moved = flight.moved.notified();
            match flight.stage() {
                Stage::Abandoned => return Err(Redirect::Busy.into()),
                Stage::Ended(_) => return Ok(()),
                stage if suffices(&stage) => return Ok(()),
                Stage::Resolving(_) => self.hurry(),
                _ => {}
            }
            moved.await;
        }
    }

    pub async fn ended(&self, flight: &Flight) -> Answer<()> {
        self.wait(flight, |_| false).await
    }

    /// Waits until whatever is admitted next follows the flight's resolution in the log.
    pub async fn decided(&self, flight: &Flight) -> Answer<()> {
        self.wait(flight, |stage| matches!(stage, Stage::Resolving(_)))
            .await
    }

    pub fn is_empty(&self) -> bool {
        self.count.load(Ordering::SeqCst) == 0
    }

    /// Returns once every commit at or below `at` that `matters` is applied.
    #[inline]
    pub async fn await_applied(
        &self,
        at: CommitTs,
        matters: impl Fn(&Changes) -> bool,
    ) -> Answer<()> {
        let is_wanted =
            |flight: &Flight| flight.may_be_visible(at) && matters(&flight.part.changes);
        for flight in self.select(is_wanted) {
            self.wait(&flight, |_| !flight.may_be_visible(at)).await?;
        }
        Ok(())
    }

    /// Returns once every commit at or below `at` that writes the key is applied, or is a [`Flights::decided_write`].
    #[inline]
    pub async fn await_key(&self, space: Keyspace, key: &[u8], at: CommitTs) -> Answer<()> {
        let is_wanted = |flight: &Flight| {
            flight.may_be_visible(at) && flight.part.changes.may_write_key(space, key)
        };
        for flight in self.select(is_wanted) {
            let suffices = |stage: &Stage| {
                !flight.may_be_visible(at)
                    || matches!(stage, Stage::Resolving(_)) && flight.releases_early()
            };
            self.wait(&flight, suffices).await?;
        }
        Ok(())
    }

    /// The last write of a key at or below `at` among the commits that have freed their locks and are not applied.
    /// Ask before reading the store.
    #[inline]
    pub fn decided_write(&self, space: Keyspace, key: &[u8], at: CommitTs) -> Option<Newest> {
        if self.resolving.load(Ordering::SeqCst) == 0 {
            return None;
        }
        let board = self.board.lock();
        let writes = board.flights.iter().filter_map(|flight| {
            let value = flight.part.changes.write_of(space, key)?;
            Some((flight.decided_at().filter(|&ts| ts <= at)?, value))
        });
        let (committed, value) = writes.max_by_key(|(committed, _)| *committed)?;
        Some(Newest {
            value: value.map(Bytes::copy_from_slice),
            committed,
        })
    }

    /// Returns once every commit that `matters` and has freed its locks is applied.
    pub async fn await_decided(&self, matters: impl Fn(&Changes) -> bool) -> Answer<()> {
        if self.resolving.load(Ordering::SeqCst) == 0 {
            return Ok(());
        }
        let is_wanted =
            |flight: &Flight| flight.decided_at().is_some() && matters(&flight.part.changes);
        for flight in self.select(is_wanted) {
            self.ended(&flight).await?;
        }
        Ok(())
    }

    /// From now on every admitted flight is compared with `watch`. Returns the earlier ones that write what it covers.
    pub fn watch(&self, watch: &Arc<Watch>) -> Answer<Selection> {
        let mut board = self.board()?;
        if board.watches.len() == board.watches.capacity() {
            board.watches.retain(|watch| watch.strong_count() > 0);
        }
        board.watches.push(Arc::downgrade(watch));
        let flights = board.flights.iter();
        let writers = flights.filter(|flight| watch.is_written_by(&flight.part.changes));
        Ok(writers.cloned().collect())
    }

    /// Queues a flight, unless it would overwrite what an undecided prepare wrote or read. Then it returns that one.
    pub fn admit(
        &self,
        flight: &Arc<Flight>,
        watch: Option<&Watch>,
    ) -> Answer<Option<Arc<Flight>>> {
        let Part {
            attempt, changes, ..
        } = &*flight.part;
        let mut board = self.board()?;
        if board.is_draining {
            return Err(Redirect::Busy.into());
        }
        let refused = board.refusals.get(&attempt.transaction);
        if refused.is_some_and(|refused| refused.number >= attempt.number) {
            return Err(Rejection::Refused);
        }
        if attempt.floor < board.closed_below {
            let message = "could not commit because the transaction's snapshot is too old";
            return Err(Error::new(SqlState::SERIALIZATION_FAILURE, message).into());
        }
        watch.map(Watch::check).transpose()?;
        let rival = board.flights.iter().find(|other| {
            other.part.is_two_phase()
                && changes.may_overwrite(&other.part.changes)
                && !matches!(other.progress.lock().stage, Stage::Resolving(_))
        });
        if let Some(rival) = rival {
            return Ok(Some(rival.clone()));
        }

        board
            .watches
            .retain(|watch| watch.upgrade().is_some_and(|watch| watch.survives(changes)));
        board.flights.push(flight.clone());
        board.queue.push_back(Work::Admitted(flight.clone()));
        board.is_urgent = true;
        self.count.store(board.flights.len(), Ordering::SeqCst);
        self.call_committer(board);
        Ok(None)
    }

    /// Admits nothing more of an attempt, unless it is already admitted. Then it returns its flight.
    pub fn find_or_refuse(&self, attempt: Attempt) -> Answer<Option<Arc<Flight>>> {
        let mut board = self.board()?;
        let flight = board.find(attempt.transaction);
        if let Some(flight) = flight.filter(|flight| flight.part.attempt == attempt) {
            return Ok(Some(flight.clone()));
        }
        let refused = board.refusals.entry(attempt.transaction).or_insert(attempt);
        refused.number = refused.number.max(attempt.number);
        Ok(None)
    }

    pub fn set_draining(&self, is_draining: bool) {
        self.board.lock().is_draining = is_draining;
    }
}
