//! Background work. Every node follows the catalog and shares its counts of changes. The node that leads
//! the master also samples tables, and frees the storage and dataspaces that nothing names any more.
//!
//! Two nodes may both think that they lead, so each step is safe to repeat. On an idle cluster a round
//! costs one timestamp.

use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use albireo_schema::Catalog;
use albireo_txn::{Isolation, Keyspace, LockMode, ReadView, WaitPolicy};
use albireo_types::{CommitTs, DataspaceId, Result, SqlState, StorageId};
use hashbrown::{HashMap, HashSet};

use crate::catalog::{Key, SPACE, decode};
use crate::engine::Shared;
use crate::fiber;
use crate::interrupt::{Interrupt, Watchdog};
use crate::statistics::{self, Observations};
use crate::store::Access;

const PERIOD: Duration = Duration::from_secs(1);
/// Sampling a table that keeps changing takes at most one part in this many of a core.
const REST_FACTOR: u32 = 200;

pub(crate) struct Upkeep {
    interrupt: Arc<Interrupt>,
    thread: JoinHandle<()>,
}

struct Worker {
    engine: Arc<Shared>,
    watchdog: Rc<Watchdog>,
    /// The catalog's stamp when the dropped storage was last listed.
    listed: CommitTs,
    /// What was seen to be unused at a timestamp, and waits for the horizon to pass that.
    dropped: HashMap<Keyspace, CommitTs>,
    unused: HashMap<DataspaceId, CommitTs>,
    resting: HashMap<StorageId, Instant>,
}

impl Upkeep {
    pub fn start(engine: Arc<Shared>) -> Result<Self> {
        let interrupt = Arc::<Interrupt>::default();
        let watched = interrupt.clone();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()?;
        let thread = std::thread::Builder::new()
            .name("upkeep".to_owned())
            .spawn(move || {
                albireo_columnar::lower_thread_priority();
                let worker = Worker {
                    engine,
                    watchdog: Rc::new(Watchdog::new(watched)),
                    listed: CommitTs::MIN,
                    dropped: HashMap::new(),
                    unused: HashMap::new(),
                    resting: HashMap::new(),
                };
                runtime.block_on(fiber::run(|| worker.run()));
            })?;
        Ok(Self { interrupt, thread })
    }

    pub fn stop(self) {
        self.interrupt.terminate();
        if self.thread.join().is_err() {
            tracing::error!("background upkeep had crashed");
        }
    }
}

impl Worker {
    fn run(mut self) {
        while self.watchdog.sleep(PERIOD).is_ok() {
            let result = self.round();
            self.go_on_after(result);
        }
    }

    /// One unavailable shard must not hold up the work on others.
    fn go_on_after(&self, result: Result<()>) {
        if let Err(error) = result
            && self.watchdog.check().is_ok()
        {
            tracing::warn!(%error, "background upkeep failed, and will try again");
        }
    }

    fn begin(&self) -> Access {
        let watchdog = self.watchdog.clone();
        Access::begin(&self.engine.database, Isolation::ReadCommitted, watchdog)
    }

    fn round(&mut self) -> Result<()> {
        let engine = self.engine.clone();
        let access = self.begin();
        let view = access.start_statement()?;
        // This also gives the node's column copies their tables' definitions.
        let catalog = engine.catalog_at(&access, &view)?;
        if engine.database.master().is_leader() {
            self.list_dropped_storage(&access, &view)?;
            self.list_unused_dataspaces(&access, &view, &catalog)?;
            self.free();
            self.sample_tables(&access, &catalog);
        }
        engine.statistics.share(self.begin(), &engine.catalogs)
    }

    fn sample_tables(&mut self, access: &Access, catalog: &Catalog) {
        let store = &self.engine.statistics;
        self.resting.retain(|_, until| *until > Instant::now());
        for table in catalog.tables() {
            let known = store.knowledge(table.storage);
            let is_rested = !self.resting.contains_key(&table.storage);
            if !(known.has_doubled() || (is_rested && known.is_stale(table))) {
                continue;
            }
            let started = Instant::now();
            // The round's snapshot may be older than the changes that are counted by now.
            let sampled = access
                .latest_view()
                .and_then(|view| statistics::analyze(access, &view, table));
            self.resting.insert(
                table.storage,
                Instant::now() + started.elapsed() * REST_FACTOR,
            );
            self.go_on_after(sampled.map(|sampled| {
                let mut seen = Observations::default();
                seen.add(table.storage, &sampled);
                store.record(seen);
            }));
        }
    }

    fn list_dropped_storage(&mut self, access: &Access, view: &ReadView) -> Result<()> {
        if self.listed == view.catalog_stamp() {
            return Ok(());
        }
        access.scan(
            view,
            SPACE,
            Key::Dropped(StorageId(0)).kind(),
            |_, stored| {
                self.dropped
                    .entry(decode(stored)?)
                    .or_insert(view.timestamp());
                Ok(())
            },
        )?;
        self.listed = view.catalog_stamp();
        Ok(())
    }

    /// A dataspace is made before the transaction that needs it commits, and that may never happen. So
    /// the maker locks its key in the catalog, and writes it with the table. Once the key exists, a
    /// dataspace that no table names can never be named again.
    fn list_unused_dataspaces(
        &mut self,
        access: &Access,
        view: &ReadView,
        catalog: &Catalog,
    ) -> Result<()> {
        let database = &self.engine.database;
        let named: HashSet<_> = catalog.tables().map(|table| table.dataspace).collect();
        for dataspace in database.master().dataspaces() {
            let id = dataspace.id;
            if id == DataspaceId::DEFAULT || named.contains(&id) || self.unused.contains_key(&id) {
                continue;
            }
            if access
                .get(view, SPACE, &Key::Dataspace(id).bytes())?
                .is_some()
            {
                self.unused.insert(id, view.timestamp());
            } else if dataspace.created < database.horizon() {
                self.close_unless_claimed(id)?;
            }
        }
        Ok(())
    }

    fn close_unless_claimed(&self, id: DataspaceId) -> Result<()> {
        let (access, key) = (self.begin(), Key::Dataspace(id).bytes());
        let view = access.start_statement()?;
        let locked = access.try_lock(&view, SPACE, &key, LockMode::Update, WaitPolicy::Skip)?;
        if locked.is_some_and(|locked| locked.value.is_none()) {
            access.put(SPACE, &key, &[])?;
        }
        access.commit()
    }

    fn free(&mut self) {
        let database = self.engine.database.clone();
        let horizon = database.horizon();
        // What cannot be freed now is listed again.
        let dropped: Vec<_> = self
            .dropped
            .extract_if(|_, seen| *seen <= horizon)
            .collect();
        let mut freed = Vec::new();
        for (space, _) in dropped {
            let result = self.watchdog.wait(database.drop_keyspace(space));
            match result {
                Ok(()) => freed.push(space.storage),
                Err(_) => self.listed = CommitTs::MIN,
            }
            self.go_on_after(result);
        }
        if !freed.is_empty() {
            let result = self
                .forget(freed)
                .inspect_err(|_| self.listed = CommitTs::MIN);
            self.go_on_after(result);
        }
        let unused = self.unused.extract_if(|_, seen| *seen <= horizon);
        let unused: Vec<_> = unused.map(|(id, _)| id).collect();
        match self
            .watchdog
            .wait(database.drop_dataspaces(&unused, horizon))
        {
            Err(error) if error.state == SqlState::OBJECT_IN_USE => {}
            result => self.go_on_after(result),
        }
    }

    fn forget(&self, mut freed: Vec<StorageId>) -> Result<()> {
        let access = self.begin();
        let view = access.start_statement()?;
        freed.sort_unstable();
        for storage in freed {
            statistics::forget(&access, &view, storage)?;
            access.delete(SPACE, &Key::Dropped(storage).bytes())?;
        }
        access.commit()
    }
}
