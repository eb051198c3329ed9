//! A throwaway PostgreSQL, reachable only through a socket in its own private directory.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;
use tokio_postgres::{Client, Config};

use crate::support::{PATIENCE, connect};

const DEBIAN_INSTALLATIONS: &str = "/usr/lib/postgresql";

pub struct Postgres {
    process: Child,
    home: TempDir,
}

impl Postgres {
    pub fn start() -> Postgres {
        let home = tempfile::tempdir().unwrap();
        // PostgreSQL refuses to run as root.
        let owner = geteuid()
            .is_root()
            .then(|| (postgres_id("-u"), postgres_id("-g")));
        if let Some((user, group)) = owner {
            std::os::unix::fs::chown(&home, Some(user), Some(group)).unwrap();
        }
        fs::set_permissions(&home, std::os::unix::fs::PermissionsExt::from_mode(0o700)).unwrap();
        let command = |program: &str| {
            let mut command = Command::new(binaries().join(program));
            command.env_clear().current_dir(&home).args(["-D", "data"]);
            if let Some((user, group)) = owner {
                command.uid(user).gid(group);
            }
            command
        };

        let options = "--username=postgres --auth=trust --encoding=UTF8 --locale=C --no-sync";
        let initialized = command("initdb").args(options.split(' ')).output().unwrap();
        let errors = String::from_utf8_lossy(&initialized.stderr);
        assert!(initialized.status.success(), "initdb failed: {errors}");

        let mut server = command("postgres");
        server.arg("-k").arg(home.path());
        server.args(["--listen_addresses=", "--fsync=off", "--jit=off"]);
        server.stderr(File::create(home.path().join("log")).unwrap());
        Postgres {
            process: server.spawn().unwrap(),
            home,
        }
    }

    /// Waits until it has started.
    pub async fn connect(&mut self) -> Client {
        let mut config = Config::new();
        config.host_path(&self.home).user("postgres");
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Ok(client) = connect(&config).await {
                return client;
            }
            let starting = self.process.try_wait().unwrap().is_none() && Instant::now() < deadline;
            let log = fs::read_to_string(self.home.path().join("log")).unwrap();
            assert!(starting, "PostgreSQL did not start: {log}");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if matches!(self.process.try_wait(), Ok(None)) {
            // An immediate shutdown, which also ends its children.
            kill_process(Pid::from_child(&self.process), Signal::QUIT).unwrap();
            self.process.wait().unwrap();
        }
    }
}

fn postgres_id(which: &str) -> u32 {
    let output = Command::new("id")
        .args([which, "postgres"])
        .output()
        .unwrap();
    let id = String::from_utf8_lossy(&output.stdout).trim().parse();
    id.expect("as root, this test needs a user named postgres")
}

fn binaries() -> PathBuf {
    if let Some(directory) = std::env::var_os("PG_BIN") {
        return directory.into();
    }
    let version = |path: &Path| path.file_name()?.to_str()?.parse::<u32>().ok();
    let installations = fs::read_dir(DEBIAN_INSTALLATIONS).into_iter().flatten();
    let newest = installations
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.join("bin/initdb").exists())
        .max_by_key(|path| version(path));
    newest
        .expect("install the postgresql package, or set PG_BIN")
        .join("bin")
}
