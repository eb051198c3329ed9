//! The keys and values under which the engine stores what it knows.

use std::sync::Arc;

use albireo_schema::{Catalog, Database, Namespace, Relation, Role, Sequence, Table, View};
use albireo_txn::{KeyRange, Keyspace, KeyspaceKind};
use albireo_types::{DataspaceId, Error, Oid, Result, StorageId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::store::Access;

pub(crate) const SPACE: Keyspace = Keyspace {
    dataspace: DataspaceId::DEFAULT,
    storage: StorageId(1),
    kind: KeyspaceKind::Rows,
};

#[derive(Clone, Copy)]
pub(crate) enum Key<'a> {
    Format,
    Version,
    Object(Oid),
    /// Never stored, only locked: by whoever wants this name in this schema, or zero for a schema's own.
    Name(Oid, &'a str),
    /// A sequence's position, by OID and generation.
    Sequence(Oid, u64),
    /// A table's sample, and the counts of its changes since.
    Statistics(StorageId),
    Tally(StorageId),
    /// Has no value. Written by the transaction that makes a dataspace, or by upkeep if that one is gone.
    Dataspace(DataspaceId),
    /// Storage to free once no snapshot can see it.
    Dropped(StorageId),
}

impl Key<'_> {
    pub fn bytes(self) -> SmallVec<[u8; 16]> {
        let mut bytes: SmallVec<[u8; 16]> = smallvec![self.tag()];
        match self {
            Self::Format | Self::Version => {}
            Self::Object(oid) => bytes.extend(oid.to_be_bytes()),
            Self::Name(namespace, name) => {
                bytes.extend(namespace.to_be_bytes());
                bytes.extend_from_slice(name.as_bytes());
            }
            Self::Sequence(oid, generation) => {
                bytes.extend(oid.to_be_bytes());
                bytes.extend(generation.to_be_bytes());
            }
            Self::Dataspace(id) => bytes.extend(id.0.to_be_bytes()),
            Self::Statistics(storage) | Self::Tally(storage) | Self::Dropped(storage) => {
                bytes.extend(storage.0.to_be_bytes());
            }
        }
        bytes
    }

    /// All the keys of this one's kind.
    pub fn kind(self) -> KeyRange {
        KeyRange::prefix(&[self.tag()])
    }

    fn tag(self) -> u8 {
        match self {
            Self::Format => b'f',
            Self::Version => b'v',
            Self::Object(_) => b'o',
            Self::Name(..) => b'n',
            Self::Sequence(..) => b'q',
            Self::Statistics(_) => b's',
            Self::Tally(_) => b't',
            Self::Dataspace(_) => b'a',
            Self::Dropped(_) => b'd',
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Object {
    Database(Database),
    Role(Role),
    Namespace(Namespace),
    Table(Arc<Table>),
    View(Arc<View>),
    Sequence(Arc<Sequence>),
}

#[derive(Clone)]
pub(crate) enum Change {
    Put(Object),
    Remove(Oid),
}

impl Object {
    fn oid(&self) -> Oid {
        match self {
            Self::Database(database) => database.oid,
            Self::Role(role) => role.oid,
            Self::Namespace(namespace) => namespace.oid,
            Self::Table(table) => table.oid,
            Self::View(view) => view.oid,
            Self::Sequence(sequence) => sequence.oid,
        }
    }
}

impl Change {
    pub fn apply(&self, catalog: &mut Catalog) {
        match self.clone() {
            Self::Put(Object::Database(database)) => catalog.database = database,
            Self::Put(Object::Role(role)) => catalog.put_role(role),
            Self::Put(Object::Namespace(namespace)) => catalog.put_namespace(namespace),
            Self::Put(Object::Table(table)) => catalog.put_relation(Relation::Table(table)),
            Self::Put(Object::View(view)) => catalog.put_relation(Relation::View(view)),
            Self::Put(Object::Sequence(sequence)) => {
                catalog.put_relation(Relation::Sequence(sequence));
            }
            Self::Remove(oid) => catalog.remove(oid),
        }
    }

    pub fn write(&self, access: &Access) -> Result<()> {
        match self {
            Self::Put(object) => {
                access.put(SPACE, &Key::Object(object.oid()).bytes(), &encode(object)?)
            }
            Self::Remove(oid) => access.delete(SPACE, &Key::Object(*oid).bytes()),
        }
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value)
        .map_err(|error| Error::internal(format!("cannot encode a catalog record: {error}")))
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| Error::corrupted(format!("a catalog record is damaged: {error}")))
}

pub(super) fn encode_version(version: u64) -> [u8; 8] {
    version.to_be_bytes()
}

pub(super) fn decode_version(stored: Option<&[u8]>) -> Result<u64> {
    let bytes = stored.and_then(|bytes| bytes.try_into().ok());
    bytes
        .map(u64::from_be_bytes)
        .ok_or_else(|| Error::corrupted("the catalog's version is damaged"))
}
