//! The data directories: their locks, their format version and the secrets generated into them.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;

/// Also the version of the files that hold secrets, which are bare text so that tools can read them.
const FORMAT: &str = "albireo data directory 2\n";

pub const PASSWORD: &str = "password";
pub const CLUSTER_KEY: &str = "cluster-key";

/// A node's directories, one for each disk. Never empty.
pub struct DataDirectories(Vec<DataDirectory>);

struct DataDirectory {
    path: PathBuf,
    /// Holds the lock, which the kernel releases when the process ends.
    handle: File,
}

impl DataDirectories {
    /// Locks the directories, creating them if need be. One on a broken disk is left out, unless it is the last.
    pub fn open(paths: &[PathBuf]) -> Result<DataDirectories> {
        let mut directories = Vec::new();
        for (position, path) in paths.iter().enumerate() {
            ensure!(
                !paths[..position].contains(path),
                "--data \"{}\" is given twice",
                path.display()
            );
            let has_others = !directories.is_empty() || position + 1 < paths.len();
            match DataDirectory::open(path) {
                Ok(directory) => directories.push(directory),
                Err(error) if has_others && is_disk_failure(&error) => {
                    tracing::error!("{error:#}; going on without it")
                }
                Err(error) => return Err(error),
            }
        }
        Ok(DataDirectories(directories))
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.0
            .iter()
            .map(|directory| directory.path.clone())
            .collect()
    }

    /// The file that holds a generated secret, if there is one.
    pub fn secret_file(&self, name: &str) -> Option<PathBuf> {
        let mut files = self.0.iter().map(|directory| directory.path.join(name));
        files.find(|file| file.exists())
    }

    /// The `given` secret, or else the one in the file `name`, which is generated if there is none. Every directory
    /// gets a copy, so that it outlives a disk.
    pub fn secret(&self, name: &str, given: Option<&str>) -> io::Result<String> {
        if let Some(secret) = given {
            return Ok(secret.to_owned());
        }
        let (mut secret, mut lacking, mut fault) = (None, Vec::new(), None);
        for directory in &self.0 {
            match directory.read(name).map(Option::unwrap_or_default) {
                Ok(text) if text.trim_end().is_empty() => lacking.push(directory),
                Ok(text) => secret = secret.or(Some(text.trim_end().to_owned())),
                Err(error) => fault = Some(error),
            }
        }
        let mut is_stored = secret.is_some();
        let secret = match (secret, fault.take()) {
            (Some(secret), _) => secret,
            // The file that cannot be read may hold the one in use.
            (None, Some(error)) => return Err(error),
            (None, None) => hex::encode(rand::random::<[u8; 24]>()),
        };
        for directory in lacking {
            match directory.write(name, &format!("{secret}\n")) {
                Ok(()) => is_stored = true,
                Err(error) => fault = Some(error),
            }
        }
        fault.filter(|_| !is_stored).map_or(Ok(secret), Err)
    }

    pub fn remove_secret(&self, name: &str) -> io::Result<()> {
        self.0
            .iter()
            .try_for_each(|directory| directory.remove(name))
    }

    /// A place for queries' temporary files on the first disk that works. Those that an earlier process left go.
    pub fn empty_spill_directory(&self) -> Result<PathBuf> {
        let emptied = self.0.iter().map(DataDirectory::empty_spill_directory);
        emptied
            .reduce(Result::or)
            .context("there is no data directory")?
    }
}

/// As opposed to a mistake in the command, which is better reported at once.
fn is_disk_failure(error: &anyhow::Error) -> bool {
    let errno = error
        .downcast_ref::<io::Error>()
        .and_then(Errno::from_io_error);
    matches!(
        errno,
        Some(Errno::IO | Errno::NOSPC | Errno::ROFS | Errno::NODEV | Errno::NXIO | Errno::UCLEAN)
    )
}

impl DataDirectory {
    fn open(path: &Path) -> Result<DataDirectory> {
        Self::lock(path)
            .and_then(|directory| directory.check_format().map(|()| directory))
            .with_context(|| format!("could not use data directory \"{}\"", path.display()))
    }

    fn lock(path: &Path) -> Result<DataDirectory> {
        let path = std::path::absolute(path)?;
        let created = path
            .ancestors()
            .take_while(|ancestor| !ancestor.exists())
            .count();
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)?;
        for parent in path.ancestors().skip(1).take(created) {
            File::open(parent)?.sync_all()?;
        }
        let handle = File::open(&path)?;
        match handle.try_lock() {
            Ok(()) => Ok(DataDirectory { path, handle }),
            Err(TryLockError::WouldBlock) => bail!("it is in use by another process"),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    fn check_format(&self) -> Result<()> {
        if let Some(found) = self.read("FORMAT")? {
            ensure!(
                found == FORMAT,
                "it has an unknown format version: its FORMAT file says {:?}, and this release reads {:?}",
                found.trim(),
                FORMAT.trim()
            );
            return Ok(());
        }
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name();
            ensure!(
                name == "lost+found" || name == "FORMAT.tmp",
                "it holds {name:?} but no FORMAT file, so it is neither empty nor Albireo's"
            );
        }
        Ok(self.write("FORMAT", FORMAT)?)
    }

    fn empty_spill_directory(&self) -> Result<PathBuf> {
        let path = self.path.join("spill");
        let removed = match path.exists() {
            true => fs::remove_dir_all(&path),
            false => Ok(()),
        };
        removed
            .and_then(|()| fs::create_dir(&path))
            .with_context(|| format!("could not empty \"{}\"", path.display()))?;
        Ok(path)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.path.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    fn read(&self, name: &str) -> io::Result<Option<String>> {
        match fs::read_to_string(self.path.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => result.map(Some),
        }
    }

    /// Writes atomically and durably. Only the owner can read the file, from its first byte on.
    fn write(&self, name: &str, contents: &str) -> io::Result<()> {
        let temporary = format!("{name}.tmp");
        self.remove(&temporary)?;
        let temporary = self.path.join(temporary);
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&temporary)?;
        file.write_all(contents.as_bytes())?;
        file.sync_all()?;
        fs::rename(temporary, self.path.join(name))?;
        self.handle.sync_all()
    }
}
