//! The data directory: its lock, its format version and the secrets generated into it.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// Also the version of the files that hold secrets, which are bare text so that tools can read them.
const FORMAT: &str = "albireo data directory 1\n";

pub const PASSWORD: &str = "password";
pub const CLUSTER_KEY: &str = "cluster-key";

pub struct DataDirectory {
    path: PathBuf,
    /// Holds the lock, which the kernel releases when the process ends.
    handle: File,
}

impl DataDirectory {
    /// Locks the directory, creating it if need be.
    pub fn open(path: &Path) -> Result<DataDirectory> {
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

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The `given` secret, or else the one in the file `name`, which is generated if there is none.
    pub fn secret(&self, name: &str, given: Option<&str>) -> io::Result<String> {
        if let Some(secret) = given {
            return Ok(secret.to_owned());
        }
        match self.read(name)?.as_deref().map(str::trim_end) {
            Some("") | None => {
                let secret = hex::encode(rand::random::<[u8; 24]>());
                self.write(name, &format!("{secret}\n"))?;
                Ok(secret)
            }
            Some(secret) => Ok(secret.to_owned()),
        }
    }

    /// A place for queries' temporary files, without those that an earlier process left.
    pub fn empty_spill_directory(&self) -> io::Result<PathBuf> {
        let path = self.path.join("spill");
        if path.exists() {
            fs::remove_dir_all(&path)?;
        }
        fs::create_dir(&path).map(|()| path)
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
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
