//! What all the sessions of a node share.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use albireo_txn::Database;
use albireo_types::{Error, Result, SqlState};
use parking_lot::Mutex;

use crate::analytic::AnalyticEngine;
use crate::catalog::{self, CatalogCache};
use crate::ids::{Counter, IdAllocator};
use crate::sequences::Sequences;
use crate::session::{PlanCache, Session};
use crate::statistics::StatisticsStore;
use crate::store::Access;
use crate::upkeep::Upkeep;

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
    /// Runs on a fiber. On an empty store it creates the catalog, with the superuser's SCRAM verifier
    /// from `founding_verifier`.
    pub fn open(
        database: Database,
        analytics: Arc<dyn AnalyticEngine>,
        founding_verifier: &mut dyn FnMut() -> Result<String>,
    ) -> Result<Self> {
        catalog::found_if_empty(&database, founding_verifier)?;
        let access = Access::internal(&database);
        let view = access.start_statement()?;
        let shared = Arc::new(Shared {
            analytics,
            catalogs: CatalogCache::load(&database, &access, &view)?,
            plans: PlanCache::default(),
            statistics: StatisticsStore::load(&database, &access, &view)?,
            sequences: Sequences::new(&database),
            oids: IdAllocator::new(&database, Counter::Oids),
            storage_ids: IdAllocator::new(&database, Counter::StorageIds),
            row_ids: IdAllocator::new(&database, Counter::RowIds),
            last_process_id: AtomicI32::new(0),
            database,
        });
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
        self.shared.statistics.save()?;
        self.shared.sequences.save_exact_positions()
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
