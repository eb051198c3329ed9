//! Background work: refreshing statistics, and freeing the storage of dropped tables and indexes.

use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use albireo_txn::{Isolation, Keyspace};
use albireo_types::{CommitTs, Result, StorageId};

use crate::catalog::{Key, SPACE, decode};
use crate::engine::Shared;
use crate::fiber;
use crate::interrupt::{Interrupt, Watchdog};
use crate::store::Access;

const PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct Upkeep {
    interrupt: Arc<Interrupt>,
    thread: JoinHandle<()>,
}

struct Worker {
    engine: Arc<Shared>,
    watchdog: Rc<Watchdog>,
    /// Storage that was seen to be dropped at a timestamp, and waits for the horizon to pass that.
    dropped: Option<(CommitTs, Vec<Keyspace>)>,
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
                    dropped: None,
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
            for result in [self.free_dropped_storage(), self.refresh_statistics()] {
                if let Err(error) = result
                    && self.watchdog.check().is_ok()
                {
                    tracing::warn!(%error, "background upkeep failed, and will try again");
                }
            }
        }
    }

    fn begin(&self) -> Access {
        let watchdog = self.watchdog.clone();
        Access::begin(&self.engine.database, Isolation::ReadCommitted, watchdog)
    }

    fn refresh_statistics(&self) -> Result<()> {
        let Shared {
            catalogs,
            statistics,
            ..
        } = &*self.engine;
        for due in catalogs
            .newest()
            .tables()
            .filter(|table| statistics.is_due(table))
        {
            let access = self.begin();
            let view = access.start_statement()?;
            if let Some(table) = catalogs.at(&access, &view)?.table(due.oid) {
                statistics.analyze(&access, &view, table)?;
            }
        }
        statistics.save()
    }

    fn free_dropped_storage(&mut self) -> Result<()> {
        let database = &self.engine.database;
        if self
            .dropped
            .as_ref()
            .is_some_and(|(seen, _)| database.horizon() < *seen)
        {
            return Ok(());
        }
        if let Some((_, spaces)) = self.dropped.take() {
            let access = self.begin();
            for space in spaces {
                fiber::wait(database.drop_keyspace(space))?;
                self.engine.statistics.forget(space.storage);
                access.delete(SPACE, &Key::Dropped(space.storage).bytes())?;
            }
            access.commit()?;
        }

        let access = self.begin();
        let view = access.start_statement()?;
        let mut spaces = Vec::new();
        access.scan(
            &view,
            SPACE,
            Key::Dropped(StorageId(0)).kind(),
            |_, stored| {
                spaces.push(decode(stored)?);
                Ok(())
            },
        )?;
        self.dropped = (!spaces.is_empty()).then(|| (view.timestamp(), spaces));
        Ok(())
    }
}
