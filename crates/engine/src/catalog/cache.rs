//! Decoded catalogs, by version and by stamp.

use std::collections::BTreeMap;
use std::sync::Arc;

use albireo_schema::Catalog;
use albireo_txn::{Database, Locking, ReadView};
use albireo_types::{CommitTs, Error, Result};
use parking_lot::RwLock;

use super::records::{decode_version, encode_version};
use super::{Change, Key, Object, SPACE, decode};
use crate::engine::Shared;
use crate::store::{Access, row_space};
use crate::system;

/// A statement asks for the catalog at a snapshot that it has just taken, so old ones are seldom wanted.
const KEPT: usize = 4;

#[derive(Default)]
pub(crate) struct CatalogCache {
    versions: RwLock<BTreeMap<u64, Arc<Catalog>>>,
    stamps: RwLock<BTreeMap<CommitTs, Arc<Catalog>>>,
    /// Held by the one statement that reads what all the others are about to need.
    reading: tokio::sync::Mutex<()>,
}

impl CatalogCache {
    /// The newest that this node has seen.
    pub fn newest(&self) -> Arc<Catalog> {
        let versions = self.versions.read();
        let (_, catalog) = versions
            .last_key_value()
            .expect("one is loaded at the start");
        catalog.clone()
    }

    fn stamped(&self, stamp: CommitTs) -> Option<Arc<Catalog>> {
        self.stamps.read().get(&stamp).cloned()
    }

    fn publish(&self, database: &Database, version: u64, catalog: Catalog) -> Arc<Catalog> {
        let mut versions = self.versions.write();
        let newest = versions.last_key_value();
        if newest.is_none_or(|(newest, _)| *newest < version) {
            for table in catalog.tables().filter(|table| table.options.column_copy) {
                let known = newest.and_then(|(_, newest)| newest.table(table.oid));
                if known.is_none_or(|known| known.version != table.version) {
                    database.define_columns(row_space(table), table.clone());
                }
            }
        }
        keep(&mut versions, version, Arc::new(catalog))
    }
}

/// Gives the catalog that is now known under the key.
fn keep<K: Ord>(
    known: &mut BTreeMap<K, Arc<Catalog>>,
    key: K,
    catalog: Arc<Catalog>,
) -> Arc<Catalog> {
    let catalog = known.entry(key).or_insert(catalog).clone();
    if known.len() > KEPT {
        known.pop_first();
    }
    catalog
}

impl Shared {
    /// What was committed at the view's snapshot. A new stamp brings new statistics too.
    pub fn catalog_at(&self, access: &Access, view: &ReadView) -> Result<Arc<Catalog>> {
        let (cache, stamp) = (&self.catalogs, view.catalog_stamp());
        if let Some(catalog) = cache.stamped(stamp) {
            return Ok(catalog);
        }
        let _reading = access.wait(async { Ok(cache.reading.lock().await) })?;
        if let Some(catalog) = cache.stamped(stamp) {
            return Ok(catalog);
        }
        let view = view.untracked();
        let version = decode_version(access.get(&view, SPACE, &Key::Version.bytes())?.as_deref())?;
        let known = cache.versions.read().get(&version).cloned();
        let catalog = match known {
            Some(catalog) => catalog,
            None => cache.publish(&self.database, version, read(access, &view)?),
        };
        if cache.stamps.read().keys().all(|known| *known < stamp) {
            self.statistics.refresh(access, &view)?;
        }
        Ok(keep(&mut cache.stamps.write(), stamp, catalog))
    }

    pub fn latest_catalog(&self, access: &Access) -> Result<Arc<Catalog>> {
        self.catalog_at(access, &access.latest_view()?)
    }

    /// Commits a transaction together with its changes to the catalog.
    pub fn commit_with_catalog(&self, access: Access, changes: &[Change]) -> Result<()> {
        access.transaction().set_lock_mode(Locking::Pessimistic);
        // The version is locked only here, so that a long transaction holds up no unrelated DDL.
        let locked = access.lock(&access.latest_view()?, SPACE, &Key::Version.bytes())?;
        let version = decode_version(locked.value.as_deref())? + 1;
        let mut catalog = Catalog::clone(&*self.latest_catalog(&access)?);
        for change in changes {
            change.apply(&mut catalog);
            change.write(&access)?;
        }
        access.put(SPACE, &Key::Version.bytes(), &encode_version(version))?;
        access.transaction().changes_catalog();
        access.commit()?;
        self.catalogs.publish(&self.database, version, catalog);
        Ok(())
    }
}

fn read(access: &Access, view: &ReadView) -> Result<Catalog> {
    let mut objects: Vec<Object> = Vec::new();
    access.scan(view, SPACE, Key::Object(0).kind(), |_, stored| {
        objects.push(decode(stored)?);
        Ok(())
    })?;
    let database = objects.iter().find_map(|object| match object {
        Object::Database(database) => Some(database.clone()),
        _ => None,
    });
    let database = database.ok_or_else(|| Error::corrupted("the catalog has no database"))?;
    let mut catalog = Catalog::new(database);
    system::install(&mut catalog);
    for object in objects {
        Change::Put(object).apply(&mut catalog);
    }
    Ok(catalog)
}
