//! The catalog is rows in the same store as the tables, which is what makes DDL transactional.
//!
//! Every commit that changes it raises one version number, and moves the *stamp* that the master gives out
//! with each snapshot. Equal stamps mean equal catalogs, so a statement finds its catalog in a cache without
//! reading anything, and sees tables exactly as they were when its rows were. Only a new stamp has the node
//! read the version. A transaction's own changes lie on top, and are written when it commits.

mod cache;
mod pending;
mod records;

use albireo_schema::{Namespace, Role};
use albireo_types::{Error, Oid, Result, SqlState};

pub(crate) use self::cache::CatalogCache;
pub(crate) use self::pending::PendingCatalog;
pub(crate) use self::records::{Change, Key, Object, SPACE, decode, encode};
use crate::store::Access;

const FORMAT_VERSION: u32 = 2;
/// The OID that PostgreSQL gives its `postgres` database.
const FIRST_DATABASE: Oid = 5;

/// Tells whether the catalog exists now. Only the node that founds the cluster has a `verifier`.
pub(crate) fn found_if_empty(
    access: Access,
    verifier: Option<&mut (dyn FnMut() -> Result<String> + '_)>,
) -> Result<bool> {
    let (view, key) = (access.start_statement()?, Key::Format.bytes());
    let mut stored = access.get(&view, SPACE, &key)?;
    if stored.is_none() && verifier.is_some() {
        stored = access.lock(&view, SPACE, &key)?.value;
    }
    if let Some(stored) = stored {
        return check_format(decode(&stored)?).map(|()| true);
    }
    let Some(verifier) = verifier else {
        return Ok(false);
    };
    let objects = [
        Object::Database(albireo_schema::Database {
            oid: FIRST_DATABASE,
            name: "postgres".to_owned(),
            owner: Role::SUPERUSER,
            dataspace: SPACE.dataspace,
        }),
        Object::Role(Role {
            oid: Role::SUPERUSER,
            name: "postgres".to_owned(),
            superuser: true,
            verifier: Some(verifier()?),
        }),
        Object::Namespace(Namespace {
            oid: Namespace::PUBLIC,
            name: "public".to_owned(),
            owner: Role::SUPERUSER,
        }),
    ];
    for object in objects {
        Change::Put(object).write(&access)?;
    }
    access.put(SPACE, &Key::Format.bytes(), &encode(&FORMAT_VERSION)?)?;
    access.put(SPACE, &Key::Version.bytes(), &records::encode_version(1))?;
    access.transaction().changes_catalog();
    access.commit().map(|()| true)
}

fn check_format(version: u32) -> Result<()> {
    if version == FORMAT_VERSION {
        return Ok(());
    }
    let message = format!(
        "the catalog has format version {version}, and this release reads only {FORMAT_VERSION}"
    );
    Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message))
}
