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

#[derive(Default)]
struct State {
    is_off: bool,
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
            cached: cached.clone(),
        }))
    }
}

impl Disk for VolatileDisk {
    fn create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        let mut state = self.powered()?;
        let is_new = !path.exists();
        let file = SystemDisk.create(path)?;
        if is_new {
            state.unsynced_names.insert(path.to_owned());
        }
        state.files.remove(path);
        self.cache(&mut state, path, file)
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        let mut state = self.powered()?;
        self.cache(&mut state, path, SystemDisk.open(path)?)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.powered()?;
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
        let mut state = self.powered()?;
        state.files.remove(path);
        state.unsynced_names.remove(path);
        SystemDisk.remove(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        let _state = self.powered()?;
        SystemDisk.list(directory)
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        let _state = self.powered()?;
        SystemDisk.create_directory(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        let mut state = self.powered()?;
        state
            .unsynced_names
            .retain(|path| parent_of(path) != directory);
        SystemDisk.sync_directory(directory)
    }
}

impl DiskFile for VolatileFile {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let _state = self.disk.powered()?;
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
        let _state = self.disk.powered()?;
        let mut cached = self.cached.lock();
        cached.size = cached.size.max(offset + data.len() as u64);
        cached.unsynced.push(Operation::Write {
            offset,
            data: data.to_vec(),
        });
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        let _state = self.disk.powered()?;
        Ok(self.cached.lock().size)
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        let _state = self.disk.powered()?;
        let mut cached = self.cached.lock();
        cached.size = size;
        cached.unsynced.push(Operation::SetSize(size));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let _state = self.disk.powered()?;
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
