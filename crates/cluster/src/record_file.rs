//! Small files that hold one value and are replaced whole: `magic[8] version:u32 crc:u32 postcard`.

use std::io;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use albireo_storage::Disk;
use albireo_types::{Error, Result, SqlState};
use serde::Serialize;
use serde::de::DeserializeOwned;

const VERSION: u32 = 2;

/// A value that has a file of its own in a data directory.
pub(crate) trait Record: Serialize + DeserializeOwned {
    const FILE_NAME: &'static str;
    const MAGIC: &'static [u8; 8];
}

pub(crate) struct RecordFile<T> {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    record: PhantomData<fn() -> T>,
}

/// Whether a file could not be read because another release wrote it, and not for a fault.
pub(crate) fn is_unknown_format(error: &Error) -> bool {
    error.state == SqlState::FEATURE_NOT_SUPPORTED
}

impl<T: Record> RecordFile<T> {
    pub fn new(disk: &Arc<dyn Disk>, directory: &Path) -> Self {
        RecordFile {
            disk: disk.clone(),
            directory: directory.to_owned(),
            record: PhantomData,
        }
    }

    fn path(&self) -> PathBuf {
        self.directory.join(T::FILE_NAME)
    }

    /// `None` if there is no such file.
    pub fn read(&self) -> Result<Option<T>> {
        let path = self.path();
        let bytes = match self.disk.read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result.map_err(|error| self.failed("read", error))?,
        };
        let path = path.display();
        let damaged = || Error::corrupted(format!("file \"{path}\" is damaged"));
        let rest = bytes.strip_prefix(T::MAGIC).ok_or_else(damaged)?;
        let (version, rest) = rest.split_first_chunk().ok_or_else(damaged)?;
        let version = u32::from_le_bytes(*version);
        if version != VERSION {
            return Err(Error::new(
                SqlState::FEATURE_NOT_SUPPORTED,
                format!(
                    "file \"{path}\" has format version {version}, but this release reads only version {VERSION}"
                ),
            ));
        }
        let (crc, body) = rest.split_first_chunk().ok_or_else(damaged)?;
        if u32::from_le_bytes(*crc) != crc32fast::hash(body) {
            return Err(damaged());
        }
        postcard::from_bytes(body).map(Some).map_err(|_| damaged())
    }

    pub fn write(&self, value: &T) -> Result<()> {
        let body = postcard::to_stdvec(value).map_err(Error::internal)?;
        let crc = crc32fast::hash(&body).to_le_bytes();
        let bytes = [&T::MAGIC[..], &VERSION.to_le_bytes(), &crc, &body].concat();
        let replaced = self.disk.replace(&self.path(), &bytes);
        replaced.map_err(|error| self.failed("write", error))
    }

    pub fn remove(&self) -> Result<()> {
        match self.disk.remove(&self.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed
                .and_then(|()| self.disk.sync_directory(&self.directory))
                .map_err(|error| self.failed("remove", error)),
        }
    }

    fn failed(&self, verb: &str, error: io::Error) -> Error {
        let cause = Error::from(error);
        let (path, reason) = (self.path(), &cause.message);
        let message = format!("could not {verb} file \"{}\": {reason}", path.display());
        Error::new(cause.state, message)
    }
}
