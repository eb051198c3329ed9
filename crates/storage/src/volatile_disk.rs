//! A disk for crash tests, whose write cache is the memory of this process.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::disk::{Disk, DiskFile, SystemDisk, parent_of};

/// Writes reach the real file only when it is synced, so killing the process loses the rest, as a power cut would.
/// [`VolatileDisk::cut_power`] does the same within a process.
#[derive(Clone, Default)]
pub struct VolatileDisk {
    state: Arc<Mutex<State>>,
}

/// What is wrong with a part of a [`VolatileDisk`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskFault {
    /// Nothing more can be written, but files can be read and removed.
    Full,
    /// All I/O fails.
    Broken,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    NeedsSpace,
    Other,
}

#[derive(Default)]
struct State {
    is_off: bool,
    /// By directory.
    faults: HashMap<PathBuf, DiskFault>,
    files: HashMap<PathBuf, Arc<Mutex<CachedFile>>>,
    /// Files created since their directory was last synced.
    unsynced_names: HashSet<PathBuf>,
}

struct CachedFile {
    file: Arc<dyn DiskFile>,
    size: u64,
    unsynced: Vec<Operation>,
}

enum Operation {
    Write { offset: u64, data: Vec<u8> },
    SetSize(u64),
}

struct VolatileFile {
    disk: VolatileDisk,
    path: PathBuf,
    cached: Arc<Mutex<CachedFile>>,
}

impl VolatileDisk {
    /// Forgets unsynced writes and new files whose names were not synced, and fails all later I/O.
    pub fn cut_power(&self) -> io::Result<()> {
        let mut state = self.powered()?;
        state.is_off = true;
        state
            .unsynced_names
            .iter()
            .try_for_each(|path| SystemDisk.remove(path))
    }

    /// Makes I/O under `directory` fail from now on, or with `None` work again.
    pub fn set_fault(&self, directory: &Path, fault: Option<DiskFault>) {
        let faults = &mut self.state.lock().faults;
        match fault {
            Some(fault) => faults.insert(directory.to_owned(), fault),
            None => faults.remove(directory),
        };
    }

    fn working(&self, path: &Path, access: Access) -> io::Result<MutexGuard<'_, State>> {
        let state = self.powered()?;
        for (_, fault) in state
            .faults
            .iter()
            .filter(|(under, _)| path.starts_with(under))
        {
            match fault {
                DiskFault::Broken => return Err(io::Error::other("the disk has failed")),
                DiskFault::Full if access == Access::NeedsSpace => {
                    return Err(io::ErrorKind::StorageFull.into());
                }
                DiskFault::Full => {}
            }
        }
        Ok(state)
    }

    fn powered(&self) -> io::Result<MutexGuard<'_, State>> {
        let state = self.state.lock();
        if state.is_off {
            return Err(io::Error::other("the disk has lost power"));
        }
        Ok(state)
    }

    fn cache(
        &self,
        state: &mut State,
        path: &Path,
        file: Arc<dyn DiskFile>,
    ) -> io::Result<Arc<dyn DiskFile>> {
        let size = file.size()?;
        let cached = state.files.entry(path.to_owned()).or_insert_with(|| {
            let unsynced = Vec::new();
            Arc::new(Mutex::new(CachedFile {
                file,
                size,
                unsynced,
            }))
        });
        Ok(Arc::new(VolatileFile {
            disk: self.clone(),
            path: path.to_owned(),
            cached: cached.clone(),
        }))
    }
}

impl Disk for VolatileDisk {
    fn create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        let mut state = self.working(path, Access::NeedsSpace)?;
        let is_new = !path.exists();
        let file = SystemDisk.create(path)?;
        if is_new {
            state.unsynced_names.insert(path.to_owned());
        }
        state.files.remove(path);
        self.cache(&mut state, path, file)
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        let mut state = self.working(path, Access::Other)?;
        self.cache(&mut state, path, SystemDisk.open(path)?)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.working(from, Access::Other)?;
        let is_new = !to.exists();
        SystemDisk.rename(from, to)?;
        if state.unsynced_names.remove(from) && is_new {
            state.unsynced_names.insert(to.to_owned());
        }
        state.files.remove(to);
        if let Some(cached) = state.files.remove(from) {
            state.files.insert(to.to_owned(), cached);
        }
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.working(path, Access::Other)?;
        state.files.remove(path);
        state.unsynced_names.remove(path);
        SystemDisk.remove(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        let _state = self.working(directory, Access::Other)?;
        SystemDisk.list(directory)
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        let _state = self.working(directory, Access::NeedsSpace)?;
        SystemDisk.create_directory(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        let mut state = self.working(directory, Access::Other)?;
        state
            .unsynced_names
            .retain(|path| parent_of(path) != directory);
        SystemDisk.sync_directory(directory)
    }

    fn check_writable(&self, path: &Path) -> io::Result<()> {
        self.working(path, Access::NeedsSpace).map(drop)
    }
}

impl DiskFile for VolatileFile {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let _state = self.disk.working(&self.path, Access::Other)?;
        let cached = self.cached.lock();
        let end = offset + buffer.len() as u64;
        if end > cached.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let position = |at: u64| (at.clamp(offset, end) - offset) as usize;
        let (synced, beyond) = buffer.split_at_mut(position(cached.file.size()?));
        cached.file.read_at(offset, synced)?;
        beyond.fill(0);
        for operation in &cached.unsynced {
            match operation {
                Operation::SetSize(size) => buffer[position(*size)..].fill(0),
                Operation::Write { offset: at, data } => {
                    let target = &mut buffer[position(*at)..position(at + data.len() as u64)];
                    if !target.is_empty() {
                        let skipped = offset.saturating_sub(*at) as usize;
                        target.copy_from_slice(&data[skipped..skipped + target.len()]);
                    }
                }
            }
        }
        Ok(())
    }

    fn write_at(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        let _state = self.disk.working(&self.path, Access::NeedsSpace)?;
        let mut cached = self.cached.lock();
        cached.size = cached.size.max(offset + data.len() as u64);
        cached.unsynced.push(Operation::Write {
            offset,
            data: data.to_vec(),
        });
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        let _state = self.disk.working(&self.path, Access::Other)?;
        Ok(self.cached.lock().size)
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        let _state = self.disk.working(&self.path, Access::NeedsSpace)?;
        let mut cached = self.cached.lock();
        cached.size = size;
        cached.unsynced.push(Operation::SetSize(size));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let _state = self.disk.working(&self.path, Access::Other)?;
        let mut cached = self.cached.lock();
        for operation in std::mem::take(&mut cached.unsynced) {
            match operation {
                Operation::Write { offset, data } => cached.file.write_at(offset, &data)?,
                Operation::SetSize(size) => cached.file.set_size(size)?,
            }
        }
        cached.file.sync()
    }
}
