//! A replica of a shard, which serves requests while it leads.

mod commit;
mod lock;
mod pause;
mod read;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use albireo_columnar::ColumnStore;
use albireo_raft::{Group, Leadership};
use albireo_storage::{Bounds, KeyRange, Keyspace, KeyspaceKind, Store};
use albireo_types::{Error, Result, ShardId};
use arc_swap::ArcSwapOption;
use tokio::runtime::Handle;
use tokio::sync::watch;

pub use pause::Paused;

use crate::host::{Descriptor, Phase, Standing};
use crate::leader::{Tenure, Timestamps, Watchlist};
use crate::protocol::{Answer, Redirect, Rejection};
use crate::state::{Command, Machine};

/// Dropping it ends its tenure.
pub struct Shard {
    seat: Arc<Seat>,
}

/// What a shard shares with the task that starts and ends its tenures.
struct Seat {
    machine: Arc<Machine>,
    group: Group,
    tenure: ArcSwapOption<Tenure>,
    is_paused: AtomicBool,
    is_closed: AtomicBool,
}

impl Shard {
    pub(crate) fn open(
        standing: Arc<Standing>,
        machine: Arc<Machine>,
        group: Group,
        runtime: &Handle,
        timestamps: Arc<dyn Timestamps>,
        watchlist: &Watchlist,
    ) -> Arc<Shard> {
        debug_assert!(Arc::ptr_eq(&standing, &machine.standing));
        let seat = Arc::new(Seat {
            machine,
            group,
            tenure: ArcSwapOption::empty(),
            is_paused: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        });
        runtime.spawn(seat.clone().run(timestamps, watchlist.clone()));
        Arc::new(Shard { seat })
    }

    /// Redirects its waiters, and all later requests.
    pub(crate) fn close(&self) {
        self.seat.is_closed.store(true, Ordering::SeqCst);
        self.seat.end_tenure();
        self.seat.machine.changed.notify_one();
    }

    pub fn id(&self) -> ShardId {
        self.standing().id()
    }

    /// The disk store that this replica is on.
    pub fn store_id(&self) -> albireo_types::StoreId {
        self.standing().store()
    }

    pub fn descriptor(&self) -> Descriptor {
        self.standing().load().descriptor.clone()
    }

    pub fn group(&self) -> &Group {
        &self.seat.group
    }

    pub fn store(&self) -> &Store {
        &self.seat.machine.store
    }

    pub fn columns(&self) -> &ColumnStore {
        &self.seat.machine.columns
    }

    pub(crate) fn standing(&self) -> &Standing {
        &self.seat.machine.standing
    }

    /// How many transactions wait for a lock.
    pub fn lock_waiters(&self) -> usize {
        self.tenure().map_or(0, |tenure| tenure.locks.waiters())
    }

    /// `None` unless this replica serves the shard.
    #[inline]
    pub fn tenure(&self) -> Option<Arc<Tenure>> {
        self.seat.tenure.load_full()
    }

    /// The tenure, if its bounds are such that they `fit` the request.
    #[inline]
    fn serving(&self, fit: impl FnOnce(&Bounds) -> bool) -> Answer<Arc<Tenure>> {
        match self.tenure() {
            Some(tenure) if fit(&tenure.descriptor.bounds) => Ok(tenure),
            Some(tenure) => Err(Redirect::WrongShard(vec![tenure.descriptor.clone()]).into()),
            None => Err(self.not_serving()),
        }
    }

    #[cold]
    fn not_serving(&self) -> Rejection {
        let leader = self.group().current_leadership().leader;
        match leader == Some(self.standing().store()) {
            true => Redirect::Busy.into(),
            false => Redirect::NotLeader(leader).into(),
        }
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        self.close();
    }
}

impl Seat {
    fn end_tenure(&self) {
        if let Some(tenure) = self.tenure.swap(None) {
            tenure.end();
        }
    }

    fn may_serve(&self, leadership: Leadership) -> bool {
        leadership.is_serving
            && self.machine.standing.load().phase == Phase::Live
            && !self.is_paused.load(Ordering::SeqCst)
            && !self.is_closed.load(Ordering::SeqCst)
    }

    async fn run(self: Arc<Self>, timestamps: Arc<dyn Timestamps>, watchlist: Watchlist) {
        /// The runtime may stop first, and drop the task.
        struct Vacate<'a>(&'a Seat);

        impl Drop for Vacate<'_> {
            fn drop(&mut self) {
                self.0.end_tenure();
            }
        }

        let mut leadership = self.group.leadership();
        let mut last_term = None;
        while !self.is_closed.load(Ordering::SeqCst) {
            let now = *leadership.borrow_and_update();
            if self.may_serve(now) {
                let follows_own = last_term.replace(now.term) == Some(now.term);
                if let Some(tenure) = self.take_office(now.term, follows_own, &watchlist).await {
                    let _vacate = Vacate(&self);
                    let serve = async {
                        tokio::select! {
                            biased;
                            () = tenure.commit_all(&*timestamps) => {}
                            () = self.outlast(&tenure, &mut leadership) => {}
                        }
                    };
                    // Boxed, so that followers need not have room for it.
                    Box::pin(serve).await;
                    continue;
                }
            }
            if !self.changed(&mut leadership).await {
                return;
            }
        }
    }

    /// Returns false if the group is gone.
    async fn changed(&self, leadership: &mut watch::Receiver<Leadership>) -> bool {
        tokio::select! {
            biased;
            () = self.machine.changed.notified() => true,
            changed = leadership.changed() => changed.is_ok(),
        }
    }

    /// Returns once the tenure must end.
    async fn outlast(&self, tenure: &Tenure, leadership: &mut watch::Receiver<Leadership>) {
        loop {
            let now = *leadership.borrow_and_update();
            let goes_on = now.term == tenure.term && self.may_serve(now) && !tenure.is_over();
            if !goes_on || !self.changed(leadership).await {
                return;
            }
        }
    }

    async fn take_office(
        &self,
        term: u64,
        follows_own: bool,
        watchlist: &Watchlist,
    ) -> Option<Arc<Tenure>> {
        // Raft has applied the entries of earlier terms, but a split of this term may still be on its way.
        if follows_own {
            let barrier = Command::Barrier.encode().ok()?;
            self.group.propose(term, barrier).await.ok()?;
        }
        let reloads = self.machine.reloads();
        if !self.may_serve(self.group.current_leadership()) {
            return None;
        }
        let (machine, group) = (self.machine.clone(), self.group.clone());
        let tenure = Tenure::begin(term, reloads, machine, group, watchlist.clone())
            .inspect_err(|error| tracing::error!("could not begin to serve a shard: {error}"))
            .ok()?;
        self.tenure.store(Some(tenure.clone()));
        Some(tenure)
    }
}

fn covers(outer: &Bounds, inner: &Bounds) -> bool {
    outer.dataspace == inner.dataspace && covers_range(&outer.range, &inner.range)
}

fn covers_range(outer: &KeyRange, inner: &KeyRange) -> bool {
    outer.start <= inner.start
        && outer
            .end
            .as_ref()
            .is_none_or(|outer| inner.end.as_ref().is_some_and(|inner| inner <= outer))
}

/// Whether a range of keys lies within `bounds`, as far as keys can tell. A local index's cannot.
fn covers_keys(bounds: &Bounds, space: Keyspace, range: &KeyRange) -> bool {
    space.dataspace == bounds.dataspace
        && (space.kind == KeyspaceKind::LocalIndex
            || bounds.range == KeyRange::ALL
            || range.is_empty()
            || bounds
                .slice(space)
                .is_some_and(|slice| covers_range(&slice, range)))
}

/// Whether every key of a sorted list lies within `bounds`.
fn covers_sorted(bounds: &Bounds, space: Keyspace, keys: &albireo_storage::Entries) -> bool {
    match (space.kind, keys.bounds()) {
        (_, None) => space.dataspace == bounds.dataspace,
        (KeyspaceKind::LocalIndex, _) => keys.keys().all(|key| bounds.contains(space, key)),
        (_, Some((first, last))) => bounds.contains(space, first) && bounds.contains(space, last),
    }
}

/// Runs `work` on a thread where it may block.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::internal(error.to_string()))?
}
