//! SST files that wait outside RocksDB, and moving them in.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use albireo_types::Result;
use rocksdb::{IngestExternalFileOptions, SstFileWriter, properties};

use crate::disk::Disk;
use crate::families::{Family, rocks_error};
use crate::keyspace::PREFIX_LENGTH;
use crate::store::Store;

/// More files than this on level 0 are the work of a load, not of flushes.
const CROWDED_LEVEL_ZERO: u64 = 16;

/// Keys that are too short to be stored keys, below and above all of those.
const OUTERMOST_KEYS: [&[u8]; 2] = [&[], &[0xff; PREFIX_LENGTH - 1]];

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

    /// Files that overlap stored keys land on level 0. RocksDB would compact those that do not overlap one another one
    /// at a time, and rewrite its previous output with each. One more file that spans them all makes it take them
    /// together.
    pub(crate) fn gather_level_zero(&self) -> Result<()> {
        let placing = self.lock_families();
        let mut batch = self.batch();
        for family in self.all_families() {
            if self.property(&family, &properties::num_files_at_level(0))? > CROWDED_LEVEL_ZERO {
                for key in OUTERMOST_KEYS {
                    batch.writes.delete_cf(&family, key);
                }
            }
        }
        if batch.is_empty() {
            return Ok(());
        }
        batch.write()?;
        self.flush_families(false, &placing)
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
