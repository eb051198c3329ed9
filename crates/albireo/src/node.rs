//! Starts the layers from the bottom up, serves, and stops them from the top down.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use albireo_analytics::Analytics;
use albireo_columnar::ColumnSettings;
use albireo_engine::{Engine, fiber};
use albireo_rpc::Network;
use albireo_txn::{Database, DatabaseSettings};
use albireo_types::{MemoryBudget, SqlState};
use albireo_wire::{Server, ServerSettings, listen, password_verifier};
use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::directory::{CLUSTER_KEY, DataDirectories, PASSWORD};
use crate::faults::InjectedFaults;
use crate::http::{self, Status};
use crate::settings::Settings;

pub async fn run(settings: Settings) -> Result<()> {
    raise_open_file_limit();
    // The addresses come first, so that a taken one leaves no directory behind.
    let sql_listener = bind(settings.listen, "listen")?;
    let http_listener = bind(settings.http_listen, "http-listen")?;
    let peer_listener = bind(settings.peer_listen, "peer-listen")?;
    let directories = DataDirectories::open(&settings.data)?;
    let network = Network::start(
        peer_listener.into_std()?,
        &cluster_key(&settings, &directories)?,
    )?;

    let memory = MemoryBudget::new(settings.memory_bytes);
    let mut database_settings = database_settings(&settings, &directories, &network, &memory);
    let faults = settings
        .test_faults
        .then(|| InjectedFaults::install(&mut database_settings));
    let addresses = Addresses {
        sql: reachable(sql_listener.local_addr()?),
        http: reachable(http_listener.local_addr()?),
        peer: database_settings.peer_address.clone(),
    };
    let status = Arc::<Status>::default();
    tokio::spawn(http::serve(http_listener, status.clone(), faults));
    let server = Server::start(ServerSettings {
        threads: settings.threads,
        max_connections: settings.max_connections,
        memory,
    })?;

    let open = async {
        let database = Database::open(database_settings).await?;
        let engine = tokio::select! {
            engine = open_engine(&settings, &directories, &database) => engine?,
            failure = database.failure() => return Err(failure.into()),
        };
        anyhow::Ok((database, engine))
    };
    let (database, engine) = tokio::select! {
        never = server.accept(&sql_listener) => match never {},
        opened = open => opened?,
    };
    server.open(engine.clone());
    status.set_ready(database.clone());

    // Until here a signal simply ends the process, which recovery allows at any moment.
    let mut signals = StopSignals::new()?;
    announce(&database, &directories, &addresses);
    let removal = tokio::select! {
        never = server.accept(&sql_listener) => match never {},
        failure = database.failure() => match failure.state {
            SqlState::INVALID_AUTHORIZATION_SPECIFICATION => Some(failure),
            _ => return Err(failure.into()),
        },
        () = signals.next() => None,
    };
    tracing::info!("shutting down");
    drop(sql_listener);

    let shut_down = async {
        server.stop().await;
        let stopped = fiber::run(|| engine.stop()).await;
        stopped.and(database.close().await)
    };
    tokio::select! {
        result = shut_down => result?,
        () = signals.next() => anyhow::bail!("stopped by a second signal; the next start will replay the log"),
    }
    if let Some(removal) = removal {
        // A supervisor would start it again at once, only to have it refused.
        tracing::warn!("{removal}; it serves nothing more, and can be stopped");
        signals.next().await;
    }
    Ok(())
}

/// Each connection and each data file takes a descriptor, and the usual soft limit is 1024.
fn raise_open_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!("could not raise the limit on open files: {error}");
    }
}

fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    listen(address).with_context(|| format!("could not listen on {address} (set by --{flag})"))
}

fn cluster_key(settings: &Settings, directories: &DataDirectories) -> Result<String> {
    let is_known = settings.cluster_key.is_some() || directories.secret_file(CLUSTER_KEY).is_some();
    ensure!(
        is_known || settings.join.is_empty(),
        "--join needs the cluster's key in ALBIREO_CLUSTER_KEY; a generated one is in the file {CLUSTER_KEY} in the \
         first node's data directory"
    );
    Ok(directories.secret(CLUSTER_KEY, settings.cluster_key.as_deref())?)
}

fn database_settings(
    settings: &Settings,
    directories: &DataDirectories,
    network: &Network,
    memory: &MemoryBudget,
) -> DatabaseSettings {
    let mut database = DatabaseSettings::new(directories.paths(), network.clone(), memory.clone());
    database.join = settings.join.clone();
    database.zone = settings.zone.clone();
    database.replicas = settings.replicas;
    database.placement = settings.placement;
    if let Some(address) = &settings.advertise {
        database.peer_address = address.clone();
    }
    if let Some(rows) = settings.segment_rows {
        database.columns = ColumnSettings {
            cache_bytes: database.columns.cache_bytes,
            segment_bytes: database.columns.segment_bytes,
            ..ColumnSettings::with_segment_rows(rows)
        };
    }
    if let Some(rows) = settings.seal_rows {
        database.columns.seal_rows = rows;
    }
    if let Some(bytes) = settings.checkpoint_bytes {
        // The log is freed in whole segments, so these must be smaller than a checkpoint's worth.
        database.log.segment_bytes = database.log.segment_bytes.min((bytes / 4).max(4096));
        database.log.checkpoint_bytes = bytes;
        database.log.retained_bytes = database.log.retained_bytes.min(bytes.saturating_mul(4));
    }
    database
}

/// Waits for as long as the cluster has no majority.
async fn open_engine(
    settings: &Settings,
    directories: &DataDirectories,
    database: &Database,
) -> Result<Engine> {
    let spill_directory = directories.empty_spill_directory()?;
    let analytics = Arc::new(Analytics::new(
        database,
        settings.threads,
        &spill_directory,
    )?);
    database.master().wait_until_available().await;
    let mut founding_verifier = || {
        if settings.password.is_some() {
            // Left by a founding that was cut short.
            directories.remove_secret(PASSWORD)?;
        }
        password_verifier(&directories.secret(PASSWORD, settings.password.as_deref())?)
    };
    let open = || match database.master().is_founder() {
        true => Engine::open(database.clone(), analytics, Some(&mut founding_verifier)),
        false => Engine::open(database.clone(), analytics, None),
    };
    Ok(fiber::run(open).await?)
}

struct Addresses {
    sql: SocketAddr,
    http: SocketAddr,
    peer: String,
}

fn announce(database: &Database, directories: &DataDirectories, addresses: &Addresses) {
    let password = match directories.secret_file(PASSWORD) {
        Some(file) => format!("$(cat '{}')", file.to_string_lossy().replace('\'', r"'\''")),
        // If this is unset where the line is pasted, psql asks.
        None => "$ALBIREO_PASSWORD".to_owned(),
    };
    let Addresses { sql, http, peer } = addresses;
    let data: String = directories
        .paths()
        .iter()
        .map(|path| format!("  Data:    {}\n", path.display()))
        .collect();
    let message = format!(
        "Albireo {version} is ready as node {node}.\n{data}  Peers:   --join {peer}\n  Health:  http://{http}/health\n\
         Connect with:\n  PGPASSWORD=\"{password}\" psql -h {host} -p {port} -U postgres -d postgres\n",
        version = env!("CARGO_PKG_VERSION"),
        node = database.node_id(),
        host = sql.ip(),
        port = sql.port(),
    );
    // A node whose output nobody reads serves all the same.
    let _ = io::stdout().write_all(message.as_bytes());
}

/// An address at which a client on this machine reaches the listener.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    address
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn new() -> io::Result<StopSignals> {
        Ok(StopSignals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
