//! Decoded catalogs, by version.

use std::collections::BTreeMap;
use std::sync::Arc;

use albireo_schema::Catalog;
use albireo_txn::{Database, ReadView};
use albireo_types::{Error, Result};
use parking_lot::RwLock;

use super::records::{decode_version, encode_version};
use super::{Change, Key, Object, SPACE, decode};
use crate::store::{Access, row_space};
use crate::system;

/// A statement asks for the version at a snapshot that it has just taken, so old ones are seldom wanted.
const KEPT_VERSIONS: usize = 4;

pub(crate) struct CatalogCache {
    database: Database,
    /// Never empty.
    versions: RwLock<BTreeMap<u64, Arc<Catalog>>>,
}

impl CatalogCache {
    pub fn load(database: &Database, access: &Access, view: &ReadView) -> Result<Self> {
        let cache = Self {
            database: database.clone(),
            versions: RwLock::default(),
        };
        cache.at(access, view)?;
        Ok(cache)
    }

    /// The newest that this node has seen.
    pub fn newest(&self) -> Arc<Catalog> {
        let versions = self.versions.read();
        let (_, catalog) = versions
            .last_key_value()
            .expect("one is loaded at the start");
        catalog.clone()
    }

    /// What was committed at the view's snapshot.
    pub fn at(&self, access: &Access, view: &ReadView) -> Result<Arc<Catalog>> {
        let view = view.untracked();
        let version = decode_version(access.get(&view, SPACE, &Key::Version.bytes())?.as_deref())?;
        if let Some(catalog) = self.versions.read().get(&version) {
            return Ok(catalog.clone());
        }
        Ok(self.publish(version, read(access, &view)?))
    }

    /// Commits a transaction together with its changes to the catalog.
    pub fn commit(&self, access: Access, changes: &[Change]) -> Result<()> {
        // The version is locked only here, so that a long transaction holds up no unrelated DDL.
        let locked = access.lock(&access.latest_view()?, SPACE, &Key::Version.bytes())?;
        let version = decode_version(locked.value.as_deref())? + 1;
        let mut catalog = Catalog::clone(&*self.at(&access, &access.latest_view()?)?);
        for change in changes {
            change.apply(&mut catalog);
            change.write(&access)?;
        }
        access.put(SPACE, &Key::Version.bytes(), &encode_version(version))?;
        access.commit()?;
        self.publish(version, catalog);
        Ok(())
    }

    fn publish(&self, version: u64, catalog: Catalog) -> Arc<Catalog> {
        let mut versions = self.versions.write();
        let newest = versions.last_key_value();
        if newest.is_none_or(|(newest, _)| *newest < version) {
            for table in catalog.tables().filter(|table| table.options.column_copy) {
                let known = newest.and_then(|(_, newest)| newest.table(table.oid));
                if known.is_none_or(|known| known.version != table.version) {
                    self.database
                        .columns()
                        .define(row_space(table), table.clone());
                }
            }
        }
        let catalog = versions
            .entry(version)
            .or_insert_with(|| Arc::new(catalog))
            .clone();
        if versions.len() > KEPT_VERSIONS {
            versions.pop_first();
        }
        catalog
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
