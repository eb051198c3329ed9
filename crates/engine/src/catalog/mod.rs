//! The catalog is rows in the same store as the tables, which is what makes DDL transactional.
//!
//! Every commit that changes it raises one version number. A statement reads that number at its snapshot
//! and takes the decoded catalog of that version from a cache, so it sees tables exactly as they were
//! when its rows were. A transaction's own changes lie on top, and are written when it commits.

mod cache;
mod pending;
mod records;

use albireo_schema::{Namespace, Role};
use albireo_txn::Database;
use albireo_types::{Error, Oid, Result, SqlState};

pub(crate) use self::cache::CatalogCache;
pub(crate) use self::pending::PendingCatalog;
pub(crate) use self::records::{Change, Key, Object, SPACE, decode, encode};
use crate::store::Access;

const FORMAT_VERSION: u32 = 1;
/// The OID that PostgreSQL gives its `postgres` database.
const FIRST_DATABASE: Oid = 5;

pub(crate) fn found_if_empty(
    database: &Database,
    verifier: &mut dyn FnMut() -> Result<String>,
) -> Result<()> {
    let access = Access::internal(database);
    let view = access.start_statement()?;
    if let Some(stored) = access.lock(&view, SPACE, &Key::Format.bytes())?.value {
        return check_format(decode(&stored)?);
    }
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
    access.commit()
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
