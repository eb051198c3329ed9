//! One `--data` directory.
//!
//! ```text
//! log/                  the Raft log of all its replicas
//! rows/, columns/       the shelf of the shared dataspaces
//! dataspaces/<id>/      rows/ and columns/ of an exclusive one
//! ```

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use albireo_columnar::{ColumnCache, ColumnSettings};
use albireo_raft::{LogSettings, RaftHost, RaftTransport};
use albireo_storage::{Disk, Store, StoreSettings, failpoint};
use albireo_types::{DataspaceId, Error, Result, SqlState, StoreId};
use parking_lot::Mutex;

use super::machine::disk_closed;
use super::shelf::{Arrivals, Shelf};
use super::{DiskHealth, HostSettings};
use crate::run_blocking;

/// A directory is renamed to end in this before it is deleted, so that no half of a store is ever opened.
const DISCARDED: &str = "discarded";

/// A process that was killed a moment ago may still hold the directory's lock.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
const LOCK_POLL: Duration = Duration::from_millis(20);

/// A disk is nearly full when both less than this and less than a twentieth of it are free.
const AMPLE_FREE_BYTES: u64 = 1 << 30;

/// What all the disks of a node are opened with.
pub(super) struct Equipment {
    pub disk: Arc<dyn Disk>,
    pub transport: RaftTransport,
    pub log: LogSettings,
    pub store: StoreSettings,
    pub columns: ColumnSettings,
    pub cache: ColumnCache,
    pub arrivals: Arrivals,
}

impl Equipment {
    pub fn new(settings: &HostSettings, transport: RaftTransport, arrivals: Arrivals) -> Equipment {
        Equipment {
            disk: settings.disk.clone(),
            transport,
            log: settings.log,
            store: settings.store.clone(),
            columns: settings.columns.clone(),
            cache: ColumnCache::new(&settings.columns, settings.memory.clone()),
            arrivals,
        }
    }

    fn open_rows(&self, directory: &Path) -> Result<Store> {
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match Store::open(&directory.join("rows"), &self.store, self.disk.clone()) {
                Err(error)
                    if error.state == SqlState::OBJECT_IN_USE && Instant::now() < deadline =>
                {
                    std::thread::sleep(LOCK_POLL);
                }
                opened => return opened,
            }
        }
    }
}

/// Whether an error means that the disk is at fault, and not the way in which the node was started.
fn is_disk_fault(error: &Error) -> bool {
    let locked = SqlState::OBJECT_IN_USE;
    let unknown_format = SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE;
    error.state != locked && error.state != unknown_format
}

pub(super) struct DiskStore {
    pub id: StoreId,
    pub directory: PathBuf,
    /// The shared shelf comes first. There is none once the disk has failed or closed.
    shelves: Mutex<Vec<Arc<Shelf>>>,
    failure: Mutex<Option<Error>>,
    /// Capacity and free bytes, as last measured.
    space: Mutex<(u64, u64)>,
    /// Held while replicas are created, and while an empty shelf is taken away. It lists those still being deleted.
    pub furnishing: Arc<tokio::sync::Mutex<BTreeSet<DataspaceId>>>,
}

impl DiskStore {
    /// A disk that is at fault comes back as failed. Blocks.
    pub fn open(id: StoreId, directory: PathBuf, equipment: &Equipment) -> Result<DiskStore> {
        let disk = DiskStore {
            id,
            directory,
            shelves: Mutex::default(),
            failure: Mutex::default(),
            space: Mutex::default(),
            furnishing: Arc::default(),
        };
        match disk.open_shelves(equipment) {
            Ok(()) => disk.measure_space(),
            Err(error) if is_disk_fault(&error) => drop(disk.fail(error)),
            Err(error) => return Err(error),
        }
        Ok(disk)
    }

    fn open_shelves(&self, equipment: &Equipment) -> Result<()> {
        // RocksDB locks its directory, so a second process stops here, before it touches the log.
        let rows = equipment.open_rows(&self.directory)?;
        let raft = RaftHost::open(
            self.id,
            &equipment.transport,
            equipment.disk.clone(),
            &self.directory.join("log"),
            equipment.log,
        )?;
        let shared = Shelf::open(&self.directory, None, rows, raft, equipment)?;
        self.shelves.lock().push(shared);

        let dataspaces = self.directory.join("dataspaces");
        equipment.disk.create_directory(&dataspaces)?;
        for path in equipment.disk.list(&dataspaces)? {
            let name = path.file_name().and_then(|name| name.to_str());
            if let Some(Ok(id)) = name.map(str::parse) {
                self.open_exclusive(DataspaceId(id), equipment)?;
            } else if path.extension() == Some(DISCARDED.as_ref()) {
                std::fs::remove_dir_all(path)?;
            }
        }
        Ok(())
    }

    fn exclusive_directory(&self, dataspace: DataspaceId) -> PathBuf {
        self.directory.join(format!("dataspaces/{dataspace}"))
    }

    /// Blocks.
    pub fn open_exclusive(&self, id: DataspaceId, equipment: &Equipment) -> Result<Arc<Shelf>> {
        let raft = self.raft().ok_or_else(disk_closed)?;
        let directory = self.exclusive_directory(id);
        let rows = equipment.open_rows(&directory)?;
        let shelf = Shelf::open(&directory, Some(id), rows, raft, equipment)?;
        let mut shelves = self.shelves.lock();
        if shelves.is_empty() {
            return Err(disk_closed());
        }
        shelves.push(shelf.clone());
        Ok(shelf)
    }

    /// Deletes the directory of an exclusive dataspace, if it has no replica left.
    pub async fn discard_if_empty(&self, id: DataspaceId, files: Arc<dyn Disk>) -> Result<()> {
        let shelf = {
            let mut discarding = self.furnishing.lock().await;
            let Some(shelf) = self.shelf(Some(id)).filter(|shelf| shelf.is_empty()) else {
                return Ok(());
            };
            (self.shelves.lock()).retain(|other| !Arc::ptr_eq(other, &shelf));
            discarding.insert(id);
            shelf
        };
        // While anyone has the store open, its threads could write into a successor's directory.
        shelf.close().await?;
        let directory = self.exclusive_directory(id);
        run_blocking(move || {
            let discarded = directory.with_extension(DISCARDED);
            files.rename(&directory, &discarded)?;
            files.sync_directory(&directory.with_file_name(""))?;
            failpoint::pass("remove.after_rename");
            Ok(std::fs::remove_dir_all(discarded)?)
        })
        .await?;
        self.furnishing.lock().await.remove(&id);
        Ok(())
    }

    pub fn shelves(&self) -> Vec<Arc<Shelf>> {
        self.shelves.lock().clone()
    }

    pub fn shelf(&self, exclusive: Option<DataspaceId>) -> Option<Arc<Shelf>> {
        let shelves = self.shelves.lock();
        let found = shelves.iter().find(|shelf| shelf.exclusive == exclusive);
        found.cloned()
    }

    pub fn raft(&self) -> Option<RaftHost> {
        self.shelves.lock().first().map(|shelf| shelf.raft.clone())
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.lock().clone()
    }

    /// Stops all its replicas until the node restarts. Returns the shelves, because closing them may block.
    pub fn fail(&self, error: Error) -> Vec<Arc<Shelf>> {
        self.failure.lock().get_or_insert_with(|| {
            let directory = self.directory.display();
            tracing::error!("taking the disk store \"{directory}\" out of use: {error}");
            error.clone()
        });
        if let Some(raft) = self.raft() {
            raft.fail(error);
        }
        self.abandon()
    }

    pub fn abandon(&self) -> Vec<Arc<Shelf>> {
        let shelves = std::mem::take(&mut *self.shelves.lock());
        shelves.iter().for_each(|shelf| shelf.abandon());
        shelves
    }

    /// Stops the groups and flushes, so that the next start has nothing to replay.
    pub async fn close(&self) -> Result<()> {
        let Some(raft) = self.raft() else {
            return Ok(());
        };
        let shelves = self.shelves();
        run_blocking(move || {
            shelves.iter().for_each(|shelf| shelf.columns.close());
            Ok(())
        })
        .await?;
        let stopped = raft.shutdown().await;
        let shelves = self.abandon();
        let flushed = run_blocking(move || shelves.iter().try_for_each(|shelf| shelf.rows.flush()));
        stopped.and(flushed.await)
    }

    /// Blocks.
    pub fn measure_space(&self) {
        if let Ok(found) = rustix::fs::statvfs(&self.directory) {
            let bytes = |blocks: u64| blocks.saturating_mul(found.f_frsize);
            *self.space.lock() = (bytes(found.f_blocks), bytes(found.f_bavail));
        }
    }

    /// Capacity and free bytes.
    pub fn space(&self) -> (u64, u64) {
        *self.space.lock()
    }

    pub fn health(&self) -> DiskHealth {
        let (capacity, free) = self.space();
        match self.failure() {
            Some(error) => DiskHealth::Failed(error.to_string()),
            None if free < AMPLE_FREE_BYTES.min(capacity / 20) => DiskHealth::NearlyFull,
            None => DiskHealth::Healthy,
        }
    }
}
