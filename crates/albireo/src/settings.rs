//! A node's settings. A flag overrides its `ALBIREO_*` variable, which overrides the file.

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, thread};

use albireo_txn::cluster::PlacementSettings;
use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::{ByteSize, GIB, MIB};
use clap::Args;
use jiff::SignedDuration;
use serde::{Deserialize, Deserializer};
use tracing::level_filters::LevelFilter;

const MIN_MEMORY: u64 = 64 * MIB;
const MAX_THREADS: usize = 1024;

/// What was asked for, on the command line or in a file.
#[derive(Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Options {
    /// A data directory; give one for each disk [default: albireo-data]
    #[arg(long, env = "ALBIREO_DATA", value_name = "DIR")]
    #[serde(deserialize_with = "one_or_many")]
    data: Vec<PathBuf>,

    /// Where PostgreSQL clients connect [default: 127.0.0.1:5432]
    #[arg(long, env = "ALBIREO_LISTEN", value_name = "ADDRESS")]
    listen: Option<String>,

    /// This node's address for other nodes [default: 127.0.0.1:7432]
    #[arg(long, env = "ALBIREO_PEER_LISTEN", value_name = "ADDRESS")]
    #[serde(alias = "peer_listen")]
    peer_listen: Option<String>,

    /// Where /health and /metrics are served [default: 127.0.0.1:8432]
    #[arg(long, env = "ALBIREO_HTTP_LISTEN", value_name = "ADDRESS")]
    #[serde(alias = "http_listen")]
    http_listen: Option<String>,

    /// The address by which other nodes reach this one, if it differs from --peer-listen
    #[arg(long, env = "ALBIREO_ADVERTISE", value_name = "ADDRESS")]
    advertise: Option<String>,

    /// The peer address of a node of the cluster to join; may be repeated
    #[arg(
        long,
        env = "ALBIREO_JOIN",
        value_name = "PEER_ADDRESS",
        value_delimiter = ','
    )]
    #[serde(deserialize_with = "one_or_many")]
    join: Vec<String>,

    /// The failure zone that this node is in
    #[arg(long, env = "ALBIREO_ZONE")]
    zone: Option<String>,

    /// Replicas of each shard, 3 or 5; read at founding only [default: 3]
    #[arg(long, env = "ALBIREO_REPLICAS", value_name = "COUNT")]
    replicas: Option<u8>,

    /// How long a node may be silent before its replicas are rebuilt elsewhere [default: 60s]
    #[arg(long, env = "ALBIREO_DEAD_AFTER", value_name = "TIME")]
    #[serde(alias = "dead_after")]
    dead_after: Option<String>,

    /// The size at which a shard always splits [default: 512MiB]
    #[arg(long, env = "ALBIREO_SPLIT_SIZE", value_name = "SIZE")]
    #[serde(alias = "split_size")]
    split_size: Option<String>,

    /// Whether shards split, merge and move by themselves; repair goes on regardless [default: true]
    #[arg(long, env = "ALBIREO_BALANCE", value_name = "BOOL")]
    balance: Option<bool>,

    /// Memory for caches, transactions and queries [default: 8GiB, or 3/4 of the machine's if less]
    #[arg(long, env = "ALBIREO_MEMORY", value_name = "SIZE")]
    memory: Option<String>,

    /// Threads that serve connections, and as many again for reports [default: one per core]
    #[arg(long, env = "ALBIREO_THREADS", value_name = "COUNT")]
    threads: Option<NonZeroUsize>,

    /// The most sessions at a time [default: 5000]
    #[arg(long, env = "ALBIREO_MAX_CONNECTIONS", value_name = "COUNT")]
    #[serde(alias = "max_connections")]
    max_connections: Option<NonZeroUsize>,

    /// The most rows in a segment of the column copy; its other row limits scale with this
    #[arg(long, env = "ALBIREO_SEGMENT_ROWS", value_name = "COUNT")]
    #[serde(alias = "segment_rows")]
    segment_rows: Option<NonZeroUsize>,

    /// How many changed rows of a table are gathered before they are sealed into a segment
    #[arg(long, env = "ALBIREO_SEAL_ROWS", value_name = "COUNT")]
    #[serde(alias = "seal_rows")]
    seal_rows: Option<NonZeroUsize>,

    /// How much is logged between checkpoints, and so replayed after a crash [default: 128MiB]
    #[arg(long, env = "ALBIREO_CHECKPOINT_SIZE", value_name = "SIZE")]
    #[serde(alias = "checkpoint_size")]
    checkpoint_size: Option<String>,

    /// off, error, warn, info, debug or trace [default: info]
    #[arg(long, env = "ALBIREO_LOG_LEVEL", value_name = "LEVEL")]
    #[serde(alias = "log_level")]
    log_level: Option<String>,

    /// For tests only: a kill loses unsynced writes, and anyone who reaches the HTTP address can inject faults
    #[arg(long, env = "ALBIREO_TEST_FAULTS", value_name = "BOOL")]
    #[serde(alias = "test_faults")]
    test_faults: Option<bool>,

    /// A TOML file whose keys are the names of these flags
    #[arg(long, env = "ALBIREO_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,

    // Secrets have no flags, because every user of a machine can read a command line.
    #[arg(skip)]
    password: Option<String>,
    #[arg(skip)]
    #[serde(alias = "cluster_key")]
    cluster_key: Option<String>,
}

pub struct Settings {
    pub data: Vec<PathBuf>,
    pub listen: SocketAddr,
    pub http_listen: SocketAddr,
    pub peer_listen: SocketAddr,
    pub advertise: Option<String>,
    pub join: Vec<String>,
    pub replicas: u8,
    pub placement: PlacementSettings,
    pub zone: Option<String>,
    pub memory_bytes: usize,
    pub threads: usize,
    pub max_connections: usize,
    pub segment_rows: Option<usize>,
    pub seal_rows: Option<usize>,
    pub checkpoint_bytes: Option<u64>,
    pub log_level: LevelFilter,
    pub test_faults: bool,
    pub password: Option<String>,
    pub cluster_key: Option<String>,
}

impl Settings {
    pub fn resolve(given: Options) -> Result<Settings> {
        let file = given
            .config
            .as_deref()
            .map(read_file)
            .transpose()?
            .unwrap_or_default();

        let data = first_given([given.data, file.data, vec!["albireo-data".into()]]);
        let join = first_given([given.join, file.join]);
        let advertise = given.advertise.or(file.advertise);
        join.iter()
            .try_for_each(|peer| check_peer_address("join", peer))?;
        advertise
            .iter()
            .try_for_each(|own| check_peer_address("advertise", own))?;
        let replicas = given.replicas.or(file.replicas).unwrap_or(3);
        ensure!(matches!(replicas, 3 | 5), "--replicas must be 3 or 5");

        let mut placement = PlacementSettings::default();
        if let Some(time) = duration("dead-after", given.dead_after.or(file.dead_after))? {
            placement.dead_after = time;
        }
        if let Some(bytes) = size("split-size", given.split_size.or(file.split_size))? {
            placement.split_bytes = bytes;
            placement.min_split_bytes = placement.min_split_bytes.min(bytes);
        }
        placement.balances = given.balance.or(file.balance).unwrap_or(true);

        let peer_listen = address("peer-listen", given.peer_listen.or(file.peer_listen), 7432)?;
        let is_remote = |peer: &String| {
            peer.to_socket_addrs()
                .is_ok_and(|mut found| found.all(|address| !address.ip().is_loopback()))
        };
        ensure!(
            advertise.is_some() || !peer_listen.ip().is_loopback() || !join.iter().any(is_remote),
            "--join names another machine, which cannot dial {peer_listen}; set --peer-listen to an address that it can"
        );
        ensure!(
            advertise.is_some() || !peer_listen.ip().is_unspecified(),
            "--peer-listen {peer_listen} is no address that other nodes can dial, so --advertise must give one"
        );
        let memory = size("memory", given.memory.or(file.memory))?.unwrap_or_else(default_memory);
        ensure!(
            memory >= MIN_MEMORY,
            "--memory must be at least {}",
            ByteSize(MIN_MEMORY)
        );
        let cores = thread::available_parallelism().ok();
        let threads = given
            .threads
            .or(file.threads)
            .or(cores)
            .map_or(1, usize::from);
        ensure!(
            threads <= MAX_THREADS,
            "--threads must be at most {MAX_THREADS}"
        );
        let log_level = given.log_level.or(file.log_level).unwrap_or("info".into());

        Ok(Settings {
            data,
            listen: address("listen", given.listen.or(file.listen), 5432)?,
            http_listen: address("http-listen", given.http_listen.or(file.http_listen), 8432)?,
            peer_listen,
            advertise,
            join,
            replicas,
            placement,
            zone: given.zone.or(file.zone),
            memory_bytes: usize::try_from(memory)?,
            threads,
            max_connections: given
                .max_connections
                .or(file.max_connections)
                .map_or(5000, usize::from),
            segment_rows: given.segment_rows.or(file.segment_rows).map(usize::from),
            seal_rows: given.seal_rows.or(file.seal_rows).map(usize::from),
            checkpoint_bytes: size(
                "checkpoint-size",
                given.checkpoint_size.or(file.checkpoint_size),
            )?,
            log_level: log_level
                .parse()
                .with_context(|| format!("invalid --log-level \"{log_level}\""))?,
            test_faults: given.test_faults.or(file.test_faults).unwrap_or(false),
            password: secret("ALBIREO_PASSWORD", file.password)?,
            cluster_key: secret("ALBIREO_CLUSTER_KEY", file.cluster_key)?,
        })
    }
}

fn read_file(path: &Path) -> Result<Options> {
    let context = || format!("could not read the configuration in \"{}\"", path.display());
    let text = fs::read_to_string(path).with_context(context)?;
    // The library's own message quotes the line, which may hold a secret.
    let describe = |error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = text
            .bytes()
            .take(offset)
            .filter(|&byte| byte == b'\n')
            .count()
            + 1;
        anyhow!("line {line}: {}", error.message())
    };
    toml::from_str(&text)
        .map_err(describe)
        .with_context(context)
}

fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or an array of strings")]
    enum OneOrMany<T> {
        One(T),
        Many(Vec<T>),
    }
    Ok(match OneOrMany::deserialize(input)? {
        OneOrMany::One(one) => vec![one],
        OneOrMany::Many(many) => many,
    })
}

fn address(flag: &str, given: Option<String>, default_port: u16) -> Result<SocketAddr> {
    let Some(text) = given else {
        return Ok(([127, 0, 0, 1], default_port).into());
    };
    let context = || format!("invalid --{flag} \"{text}\", expected HOST:PORT");
    text.to_socket_addrs()
        .with_context(context)?
        .next()
        .with_context(context)
}

/// A peer's name need not resolve yet, since nodes start in any order.
fn check_peer_address(flag: &str, text: &str) -> Result<()> {
    let is_valid =
        |(host, port): (&str, &str)| !host.is_empty() && port.parse::<NonZeroU16>().is_ok();
    ensure!(
        text.rsplit_once(':').is_some_and(is_valid),
        "invalid --{flag} \"{text}\", expected HOST:PORT"
    );
    Ok(())
}

fn first_given<T>(lists: impl IntoIterator<Item = Vec<T>>) -> Vec<T> {
    lists
        .into_iter()
        .find(|list| !list.is_empty())
        .unwrap_or_default()
}

fn duration(flag: &str, given: Option<String>) -> Result<Option<Duration>> {
    let Some(text) = given else {
        return Ok(None);
    };
    match text.parse::<SignedDuration>() {
        Ok(time) if time.is_positive() => Ok(Some(time.unsigned_abs())),
        _ => bail!("invalid --{flag} \"{text}\", expected a time such as 90s or 5m"),
    }
}

fn size(flag: &str, given: Option<String>) -> Result<Option<u64>> {
    let Some(text) = given else {
        return Ok(None);
    };
    match text.parse() {
        Ok(ByteSize(bytes)) if bytes > 0 => Ok(Some(bytes)),
        _ => bail!("invalid --{flag} \"{text}\", expected a size such as 512MiB"),
    }
}

fn secret(variable: &str, from_file: Option<String>) -> Result<Option<String>> {
    let secret = match env::var(variable) {
        Ok(value) => Some(value),
        Err(env::VarError::NotPresent) => from_file,
        Err(env::VarError::NotUnicode(_)) => bail!("{variable} is not valid UTF-8"),
    };
    ensure!(
        secret.as_deref() != Some(""),
        "{variable} is empty; leave it unset to have one generated"
    );
    Ok(secret)
}

fn default_memory() -> u64 {
    let system = rustix::system::sysinfo();
    let machine = system.totalram * u64::from(system.mem_unit);
    let container = fs::read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
    let available = container
        .trim()
        .parse()
        .map_or(machine, |limit: u64| limit.min(machine));
    (available / 4 * 3).min(8 * GIB)
}
