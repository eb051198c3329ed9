//! Small files that hold one value and are replaced whole: `magic[8] version:u32 crc:u32 postcard`.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use albireo_storage::Disk;
use albireo_types::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

const VERSION: u32 = 1;

pub(crate) struct RecordFile {
    pub disk: Arc<dyn Disk>,
    pub path: PathBuf,
    pub magic: &'static [u8; 8],
}

impl RecordFile {
    /// `None` if there is no such file.
    pub fn read<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let bytes = match self.disk.read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result?,
        };
        let path = self.path.display();
        let damaged = || Error::corrupted(format!("file \"{path}\" is damaged"));
        let rest = bytes.strip_prefix(self.magic).ok_or_else(damaged)?;
        let (version, rest) = rest.split_first_chunk().ok_or_else(damaged)?;
        let version = u32::from_le_bytes(*version);
        if version != VERSION {
            return Err(Error::corrupted(format!(
                "file \"{path}\" has format version {version}, but this release reads only version {VERSION}"
            )));
        }
        let (crc, body) = rest.split_first_chunk().ok_or_else(damaged)?;
        if u32::from_le_bytes(*crc) != crc32fast::hash(body) {
            return Err(damaged());
        }
        postcard::from_bytes(body).map(Some).map_err(|_| damaged())
    }

    pub fn write(&self, value: &impl Serialize) -> Result<()> {
        let body = postcard::to_stdvec(value).map_err(Error::internal)?;
        let crc = crc32fast::hash(&body).to_le_bytes();
        let bytes = [&self.magic[..], &VERSION.to_le_bytes(), &crc, &body].concat();
        Ok(self.disk.replace(&self.path, &bytes)?)
    }
}
