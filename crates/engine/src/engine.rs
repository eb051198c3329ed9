//! What all the sessions of a node share.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use albireo_txn::{Database, Isolation};
use albireo_types::{Error, Result, SqlState};
use parking_lot::Mutex;

use crate::analytic::AnalyticEngine;
use crate::catalog::{self, CatalogCache};
use crate::ids::{Counter, IdAllocator};
use crate::interrupt::Watchdog;
use crate::sequences::Sequences;
use crate::session::{PlanCache, Session};
use crate::statistics::StatisticsStore;
use crate::store::{Access, is_transient};
use crate::upkeep::Upkeep;

const OPENING_PAUSE: Duration = Duration::from_millis(50);
const STOPPING_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Engine {
    shared: Arc<Shared>,
    upkeep: Arc<Mutex<Option<Upkeep>>>,
}

pub(crate) struct Shared {
    pub database: Database,
    pub analytics: Arc<dyn AnalyticEngine>,
    pub catalogs: CatalogCache,
    pub plans: PlanCache,
    pub statistics: StatisticsStore,
    pub sequences: Sequences,
    pub oids: IdAllocator,
    pub storage_ids: IdAllocator,
    pub row_ids: IdAllocator,
    last_process_id: AtomicI32,
}

impl Engine {
    /// Runs on a fiber, and waits for as long as the catalog's shard is unavailable. The node that founds a
    /// cluster creates the catalog, with the superuser's SCRAM verifier from `founding_verifier`. Others
    /// pass `None`, and wait for it to do so.
    pub fn open(
        database: Database,
        analytics: Arc<dyn AnalyticEngine>,
        mut founding_verifier: Option<&mut dyn FnMut() -> Result<String>>,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            analytics,
            catalogs: CatalogCache::default(),
            plans: PlanCache::default(),
            statistics: StatisticsStore::default(),
            sequences: Sequences::new(&database),
            oids: IdAllocator::new(&database, Counter::Oids),
            storage_ids: IdAllocator::new(&database, Counter::StorageIds),
            row_ids: IdAllocator::new(&database, Counter::RowIds),
            last_process_id: AtomicI32::new(0),
            database,
        });
        let watchdog = Rc::<Watchdog>::default();
        let begin = || Access::begin(&shared.database, Isolation::ReadCommitted, watchdog.clone());
        loop {
            let loaded = catalog::found_if_empty(begin(), founding_verifier.as_deref_mut())
                .and_then(|exists| exists.then(|| shared.latest_catalog(&begin())).transpose());
            match loaded {
                Ok(Some(_)) => break,
                Ok(None) => {}
                Err(error) if is_transient(&error) => {
                    tracing::info!(%error, "waiting for the catalog")
                }
                Err(error) => return Err(error),
            }
            watchdog.sleep(OPENING_PAUSE)?;
        }
        let upkeep = Upkeep::start(shared.clone())?;
        Ok(Self {
            shared,
            upkeep: Arc::new(Mutex::new(Some(upkeep))),
        })
    }

    /// Runs on a fiber. Ends background work, and saves what would otherwise be recomputed or skipped.
    pub fn stop(&self) -> Result<()> {
        let upkeep = self.upkeep.lock().take();
        if let Some(upkeep) = upkeep {
            upkeep.stop();
        }
        // Neither is needed, and the other nodes may be stopping too.
        let Shared {
            database,
            catalogs,
            statistics,
            sequences,
            ..
        } = &*self.shared;
        let access = Access::brief(database, STOPPING_LIMIT);
        let saved =
            (sequences.give_back_unused(&access)).and_then(|()| statistics.share(access, catalogs));
        if let Err(error) = saved {
            tracing::info!(%error, "sequences may skip some values after this stop");
        }
        Ok(())
    }

    /// The user's SCRAM verifier, in the form of `pg_authid.rolpassword`.
    pub fn verifier(&self, user: &str) -> Option<String> {
        let catalog = self.shared.catalogs.newest();
        let role = catalog.roles().find(|role| role.name == user)?;
        role.verifier.clone()
    }

    /// Opens a session for a user who has been authenticated.
    pub fn connect(
        &self,
        user: &str,
        database: &str,
        settings: &[(String, String)],
    ) -> Result<Session> {
        let catalog = self.shared.catalogs.newest();
        let role = catalog
            .roles()
            .find(|role| role.name == user)
            .ok_or_else(|| {
                Error::new(
                    SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
                    format!("role \"{user}\" does not exist"),
                )
            })?;
        if catalog.database.name != database {
            return Err(Error::new(
                SqlState::INVALID_CATALOG_NAME,
                format!("database \"{database}\" does not exist"),
            ));
        }
        let process_id = self.shared.last_process_id.fetch_add(1, Ordering::Relaxed);
        let process_id = process_id.rem_euclid(i32::MAX) + 1;
        Session::new(self.shared.clone(), role, process_id, settings)
    }
}
