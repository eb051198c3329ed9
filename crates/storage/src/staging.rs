//! SST files that wait outside RocksDB, and moving them in.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use albireo_types::Result;
use rocksdb::{IngestExternalFileOptions, SstFileWriter};

use crate::disk::Disk;
use crate::families::{Family, rocks_error};
use crate::store::Store;

/// A name in the staging directory. A file that still has it is deleted on drop, or else at the next start.
pub(crate) struct StagingFile {
    disk: Arc<dyn Disk>,
    path: PathBuf,
}

impl StagingFile {
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for StagingFile {
    fn drop(&mut self) {
        self.disk.remove(&self.path).ok();
    }
}

/// Writes one SST file, in key order.
pub(crate) struct TableWriter<'a>(SstFileWriter<'a>);

impl TableWriter<'_> {
    pub fn put(&mut self, key: &[u8], record: &[u8]) -> Result<()> {
        self.0.put(key, record).map_err(rocks_error)
    }

    /// Syncs the file, which must have a record.
    pub fn finish(mut self) -> Result<()> {
        self.0.finish().map_err(rocks_error)
    }
}

impl Store {
    pub(crate) fn staging_file(&self) -> StagingFile {
        let number = self.inner.next_staging_file.fetch_add(1, Ordering::Relaxed);
        StagingFile {
            disk: self.inner.disk.clone(),
            path: self.inner.staging_directory.join(format!("{number}.tmp")),
        }
    }

    pub(crate) fn table_writer(&self, path: &Path) -> Result<TableWriter<'_>> {
        self.inner.disk.check_writable(path)?;
        // An export may hold a link to an older file of this name, which must not be overwritten in place.
        self.remove_if_present(path)?;
        let writer = SstFileWriter::create(&self.inner.families.newest_options);
        writer.open(path).map_err(rocks_error)?;
        Ok(TableWriter(writer))
    }

    pub(crate) fn remove_if_present(&self, path: &Path) -> Result<()> {
        match self.inner.disk.remove(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub(crate) fn sync_staging(&self) -> Result<()> {
        Ok(self
            .inner
            .disk
            .sync_directory(&self.inner.staging_directory)?)
    }

    /// Moves files in. They are durable at once, ahead of the batches still in memory.
    pub(crate) fn ingest(&self, family: &Family, paths: Vec<PathBuf>) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let mut options = IngestExternalFileOptions::default();
        options.set_move_files(true);
        let ingest = || {
            self.db()
                .ingest_external_file_cf_opts(family, &options, paths)
        };
        self.checked(self.inner.memory.recent.write_anywhere(ingest))
    }
}
