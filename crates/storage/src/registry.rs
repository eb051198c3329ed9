//! Which keyspaces a store has, and the family of each.
//!
//! A keyspace is registered before its first write, so the registry covers whatever survives a crash. That lets a
//! shard's keys be found from its bounds alone, without the catalog.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use albireo_types::{DataspaceId, Result, StorageId};
use parking_lot::{Mutex, MutexGuard, RwLock};

use crate::batch::Batch;
use crate::bounds::Bounds;
use crate::families::Family;
use crate::keyspace::{KeyRange, Keyspace};
use crate::record::{decode, encode};
use crate::store::{Metadata, Store};

#[derive(Default)]
pub(crate) struct Registry {
    homes: RwLock<BTreeMap<(DataspaceId, StorageId), (Keyspace, Family)>>,
    /// Held while a family is created or dropped, and by calls that would fail if theirs were dropped.
    placing: Mutex<()>,
}

/// Proof that no family is created or dropped meanwhile.
pub(crate) type Placing<'a> = MutexGuard<'a, ()>;

fn name_of(space: Keyspace) -> (DataspaceId, StorageId) {
    (space.dataspace, space.storage)
}

impl Store {
    /// Reads the registry, and forgets the keyspaces that left with their shards. That is safe only now, when no
    /// batch is being filled.
    pub(crate) fn recover_registry(&self) -> Result<()> {
        let families = &self.inner.families;
        let mut unclaimed = families.own_families()?;
        let mut batch = self.batch();
        self.scan_metadata(Metadata::Keyspaces, &KeyRange::ALL, |key, value| {
            let space: Keyspace = decode(value, "keyspace")?;
            let family = match unclaimed.get(&name_of(space)) {
                Some(own) => own.clone(),
                None if space.kind.is_index() => families.shared_indexes.clone(),
                None => families.rows.clone(),
            };
            let whole = || space.stored_range(&KeyRange::ALL);
            if self.has_keys(&family, whole())? || self.has_keys(&families.history, whole())? {
                unclaimed.remove(&name_of(space));
                let mut homes = self.inner.registry.homes.write();
                homes.insert(name_of(space), (space, family));
            } else {
                batch.delete_metadata(Metadata::Keyspaces, key);
            }
            Ok(ControlFlow::Continue(()))
        })?;
        batch.write()?;
        unclaimed
            .into_keys()
            .try_for_each(|name| families.drop_own_family(name))
    }

    /// The keyspaces that this store has, and that reach into `bounds`, in stored order.
    pub fn keyspaces(&self, bounds: &Bounds) -> Vec<Keyspace> {
        let dataspace = bounds.dataspace;
        let homes = self.inner.registry.homes.read();
        homes
            .range((dataspace, StorageId::MIN)..=(dataspace, StorageId::MAX))
            .map(|(_, (space, _))| *space)
            .filter(|&space| bounds.slice(space).is_some())
            .collect()
    }

    /// Whether anything of `space` may be stored here.
    pub fn has_keyspace(&self, space: Keyspace) -> bool {
        self.registered_family(space).is_some()
    }

    pub(crate) fn lock_families(&self) -> Placing<'_> {
        self.inner.registry.placing.lock()
    }

    pub(crate) fn try_lock_families(&self) -> Option<Placing<'_>> {
        self.inner.registry.placing.try_lock()
    }

    #[inline]
    pub(crate) fn registered_family(&self, space: Keyspace) -> Option<Family> {
        let homes = self.inner.registry.homes.read();
        homes.get(&name_of(space)).map(|(_, family)| family.clone())
    }

    /// Runs `read` on the family of `space`. An index that was never written has none, and reads as empty.
    #[inline]
    pub(crate) fn with_family<T>(&self, space: Keyspace, read: impl FnOnce(&Family) -> T) -> T {
        let families = &self.inner.families;
        if !space.kind.is_index() {
            return read(&families.rows);
        }
        let family = self.registered_family(space);
        read(family.as_ref().unwrap_or(&families.shared_indexes))
    }

    /// The family of `space`, which is registered when it is first written.
    #[inline]
    pub(crate) fn writable_family(&self, space: Keyspace) -> Result<Family> {
        match self.registered_family(space) {
            Some(family) => Ok(family),
            None if space.kind.is_index() => self.place_index(space, &self.lock_families()),
            None => self.register(space, self.inner.families.rows.clone()),
        }
    }

    fn place_index(&self, space: Keyspace, _: &Placing<'_>) -> Result<Family> {
        if let Some(family) = self.registered_family(space) {
            return Ok(family);
        }
        let families = &self.inner.families;
        let family = if self.index_family_count() < self.inner.max_index_families {
            families.create_own_family(name_of(space))?
        } else {
            families.shared_indexes.clone()
        };
        self.register(space, family)
    }

    fn register(&self, space: Keyspace, family: Family) -> Result<Family> {
        let mut batch = self.batch();
        batch.put_metadata(Metadata::Keyspaces, &space.prefix(), &encode(&space)?);
        batch.write()?;
        let mut homes = self.inner.registry.homes.write();
        homes.insert(name_of(space), (space, family.clone()));
        Ok(family)
    }

    /// Forgets `space`, and drops its family if it has its own. Returns its family if others share that.
    pub(crate) fn unregister(
        &self,
        batch: &mut Batch,
        space: Keyspace,
        _: &Placing<'_>,
    ) -> Result<Option<Family>> {
        batch.delete_metadata(Metadata::Keyspaces, &space.prefix());
        let families = &self.inner.families;
        let home = self.inner.registry.homes.write().remove(&name_of(space));
        match home {
            Some((_, family)) if families.is_shared(&family) => Ok(Some(family)),
            Some(_) => families.drop_own_family(name_of(space)).map(|()| None),
            None => Ok(None),
        }
    }

    /// The families that belong to one index each.
    pub(crate) fn index_families(&self) -> Vec<Family> {
        let homes = self.inner.registry.homes.read();
        homes
            .values()
            .filter(|(_, family)| !self.inner.families.is_shared(family))
            .map(|(_, family)| family.clone())
            .collect()
    }

    /// How many indexes have a family of their own.
    pub fn index_family_count(&self) -> usize {
        self.index_families().len()
    }
}
