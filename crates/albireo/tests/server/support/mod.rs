//! Starts nodes on free ports, and talks to them.

mod cluster;
pub mod raw;

use std::fmt::Debug;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::str::FromStr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage};

pub use cluster::Cluster;

pub const PASSWORD: &str = "test password";

/// Longer than anything here should take on a busy machine. It only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// `albireo start`, unaffected by the settings of whoever runs the tests.
pub fn start_command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_albireo"));
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("ALBIREO_") {
            command.env_remove(name);
        }
    }
    // Variables, so that a test's flags override them.
    command.env("ALBIREO_LISTEN", "127.0.0.1:0");
    command.env("ALBIREO_PEER_LISTEN", "127.0.0.1:0");
    command.env("ALBIREO_HTTP_LISTEN", "127.0.0.1:0");
    command.env("ALBIREO_MEMORY", "2GiB");
    command.arg("start");
    command
}

/// A node in a temporary directory. Dropping it kills the process, and shows its log if the test failed.
pub struct Node {
    command: Command,
    process: Option<Child>,
    home: TempDir,
    /// How long the log was before the latest start.
    earlier_log: usize,
    /// What the node printed once it was ready.
    pub banner: String,
}

impl Node {
    pub fn start() -> Node {
        Node::start_with(&[])
    }

    pub fn start_with(flags: &[&str]) -> Node {
        let mut node = Node::prepare();
        node.command().args(flags);
        node.restart();
        node
    }

    /// A node that has not run yet.
    pub fn prepare() -> Node {
        let home = tempfile::tempdir().unwrap();
        let mut command = start_command();
        command.env("ALBIREO_DATA", home.path().join("data"));
        command.env("ALBIREO_PASSWORD", PASSWORD);
        Node {
            command,
            process: None,
            home,
            earlier_log: 0,
            banner: String::new(),
        }
    }

    /// The command of the next start.
    pub fn command(&mut self) -> &mut Command {
        &mut self.command
    }

    /// The value of a variable of that command.
    pub fn setting(&self, variable: &str) -> String {
        let (_, value) = self
            .command
            .get_envs()
            .find(|(name, _)| *name == variable)
            .unwrap();
        value.unwrap().to_str().unwrap().to_owned()
    }

    /// Kills the node if it runs, and starts it on the same directory.
    pub fn restart(&mut self) {
        if let Err(log) = self.try_restart() {
            panic!("the node did not start: {log}");
        }
    }

    /// Fails with what the node said, if it refuses to start.
    pub fn try_restart(&mut self) -> Result<(), String> {
        self.spawn();
        self.wait_until_ready()
    }

    /// Kills the node if it runs, and starts it without waiting.
    pub fn spawn(&mut self) {
        self.kill();
        self.earlier_log = self.log().len();
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.path("log"))
            .unwrap();
        let spawned = self.command.stdout(Stdio::piped()).stderr(log).spawn();
        self.process = Some(spawned.unwrap());
    }

    /// Fails with what the node said, if it ends instead.
    pub fn wait_until_ready(&mut self) -> Result<(), String> {
        let process = self.process.as_mut().expect("the node runs");
        let Some(output) = process.stdout.take() else {
            return Ok(());
        };
        let (sender, lines) = mpsc::channel();
        let mut output = BufReader::new(output).lines().map_while(Result::ok);
        std::thread::spawn(move || output.try_for_each(|line| sender.send(line)));
        self.banner.clear();
        while !self.banner.contains(" psql ") {
            match lines.recv_timeout(PATIENCE) {
                Ok(line) => self.banner += &(line + "\n"),
                Err(RecvTimeoutError::Timeout) => panic!("the node does not get ready"),
                Err(RecvTimeoutError::Disconnected) => {
                    assert!(!process.wait().unwrap().success());
                    return Err(self.latest_log());
                }
            }
        }
        Ok(())
    }

    pub fn is_running(&mut self) -> bool {
        self.process
            .as_mut()
            .is_some_and(|process| process.try_wait().unwrap().is_none())
    }

    pub fn signal(&self, signal: Signal) {
        let process = self.process.as_ref().expect("the node runs");
        kill_process(Pid::from_child(process), signal).unwrap();
    }

    /// Like `kill -9`.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// Signals the node, and waits for it to exit.
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait_for_exit()
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        let process = self.process.as_mut().expect("the node runs");
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(status) = process.try_wait().unwrap() {
                self.process = None;
                return status;
            }
            assert!(Instant::now() < deadline, "the node does not stop");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// A path in the node's temporary directory, whose `data` is the data directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// What the node has logged since it last started.
    pub fn latest_log(&self) -> String {
        self.log().split_off(self.earlier_log)
    }

    pub fn port(&self) -> u16 {
        self.number_after(" -p ")
    }

    pub fn http_port(&self) -> u16 {
        self.number_after("http://127.0.0.1:")
    }

    /// Its id in `albireo.nodes`.
    pub fn id(&self) -> u64 {
        self.number_after("as node ")
    }

    fn number_after<T: FromStr<Err: Debug>>(&self, marker: &str) -> T {
        let (_, rest) = self.banner.rsplit_once(marker).unwrap();
        rest.split([' ', '/', '.']).next().unwrap().parse().unwrap()
    }

    /// Returns the whole response, from its status line on.
    pub fn http(&self, method: &str, path: &str, body: &str) -> io::Result<String> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.http_port()))?;
        let length = body.len();
        write!(
            stream,
            "{method} {path} HTTP/1.0\r\nContent-Length: {length}\r\n\r\n{body}"
        )?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        Ok(response)
    }

    /// How to connect as the superuser.
    pub fn config(&self) -> Config {
        let mut config = Config::new();
        config.host("127.0.0.1").port(self.port());
        config
            .user("postgres")
            .password(PASSWORD)
            .dbname("postgres");
        config
    }

    pub async fn connect(&self) -> Client {
        connect(&self.config()).await.unwrap()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("The node's log:\n{}", self.log());
        }
    }
}

pub async fn connect(config: &Config) -> Result<Client, tokio_postgres::Error> {
    let (client, connection) = config.connect(NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// Runs a simple query, and returns each row with `|` between its values.
pub async fn rows(client: &Client, sql: &str) -> Vec<String> {
    let messages = client.simple_query(sql).await;
    let messages = messages.unwrap_or_else(|error| panic!("{sql:.200}: {error:?}"));
    let line = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => {
            let values = (0..row.len()).map(|column| row.get(column).unwrap_or("NULL"));
            Some(values.collect::<Vec<_>>().join("|"))
        }
        _ => None,
    };
    messages.iter().filter_map(line).collect()
}

/// The SQLSTATE of what must be an error from the server.
#[track_caller]
pub fn state<T>(result: Result<T, tokio_postgres::Error>) -> String {
    let error = result.err().expect("an error");
    let code = error
        .code()
        .unwrap_or_else(|| panic!("no SQLSTATE in {error:?}"));
    code.code().to_owned()
}

/// Repeats a query until it gives one row that says true.
pub async fn until(client: &Client, condition: &str) {
    let deadline = Instant::now() + PATIENCE;
    while rows(client, condition).await != ["t"] {
        assert!(Instant::now() < deadline, "never true: {condition}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// A number by which whoever runs the tests varies them.
pub fn number_setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().unwrap())
}

/// The files with that extension at any depth, sorted.
pub fn files_under(directory: &Path, extension: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(files_under(&path, extension));
        } else if path.extension() == Some(extension.as_ref()) {
            files.push(path);
        }
    }
    files.sort();
    files
}
