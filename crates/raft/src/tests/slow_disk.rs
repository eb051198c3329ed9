//! A disk whose syncs take as long as a test says.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use albireo_storage::{Disk, DiskFile, VolatileDisk};
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct SlowDisk {
    pub volatile: VolatileDisk,
    pub sync_time: Arc<Mutex<Duration>>,
}

struct SlowFile(Arc<dyn DiskFile>, Arc<Mutex<Duration>>);

impl Disk for SlowDisk {
    fn create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        Ok(Arc::new(SlowFile(
            self.volatile.create(path)?,
            self.sync_time.clone(),
        )))
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        Ok(Arc::new(SlowFile(
            self.volatile.open(path)?,
            self.sync_time.clone(),
        )))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.volatile.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.volatile.remove(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        self.volatile.list(directory)
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        self.volatile.create_directory(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        self.volatile.sync_directory(directory)
    }
}

impl DiskFile for SlowFile {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_at(offset, buffer)
    }

    fn write_at(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.0.write_at(offset, data)
    }

    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.0.set_size(size)
    }

    fn sync(&self) -> io::Result<()> {
        let delay = *self.1.lock();
        std::thread::sleep(delay);
        self.0.sync()
    }
}
