//! Starts the layers from the bottom up, serves, and stops them from the top down.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use albireo_analytics::Analytics;
use albireo_columnar::ColumnSettings;
use albireo_engine::{Engine, fiber};
use albireo_storage::VolatileDisk;
use albireo_txn::{Database, DatabaseSettings};
use albireo_types::MemoryBudget;
use albireo_wire::{Server, ServerSettings, listen, password_verifier};
use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::directory::{CLUSTER_KEY, DataDirectory, PASSWORD};
use crate::http;
use crate::settings::Settings;

pub async fn run(settings: Settings) -> Result<()> {
    raise_open_file_limit();
    // The addresses come first, so that a taken one leaves no directory behind.
    let sql_listener = bind(settings.listen, "listen")?;
    let http_listener = bind(settings.http_listen, "http-listen")?;
    let directory = DataDirectory::open(&settings.data)?;
    directory.secret(CLUSTER_KEY, settings.cluster_key.as_deref())?;

    let memory = MemoryBudget::new(settings.memory_bytes);
    let database = Database::open(database_settings(&settings, &directory, &memory)).await?;
    let master = database.master();
    master
        .register(settings.peer_address.clone(), settings.zone.clone())
        .await?;
    let engine = open_engine(&settings, &directory, &database).await?;
    let server_settings = ServerSettings {
        threads: settings.threads,
        max_connections: settings.max_connections,
        memory,
    };
    let server = Server::start(engine.clone(), server_settings)?;

    // Until here a signal simply ends the process, which recovery allows at any moment.
    let mut signals = StopSignals::new()?;
    announce(
        &directory,
        sql_listener.local_addr()?,
        http_listener.local_addr()?,
    );
    tokio::select! {
        never = server.accept(sql_listener) => match never {},
        result = http::serve(http_listener, database.clone()) => result.context("could not serve HTTP")?,
        failure = database.raft().failure() => return Err(failure.into()),
        () = signals.next() => tracing::info!("shutting down"),
    }

    let shut_down = async {
        server.stop().await;
        let stopped = fiber::run(|| engine.stop()).await;
        stopped.and(database.close().await)
    };
    tokio::select! {
        result = shut_down => Ok(result?),
        () = signals.next() => anyhow::bail!("stopped by a second signal; the next start will replay the log"),
    }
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

fn database_settings(
    settings: &Settings,
    directory: &DataDirectory,
    memory: &MemoryBudget,
) -> DatabaseSettings {
    let mut database = DatabaseSettings::new(directory.path(), memory.clone());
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
    }
    if settings.volatile_disk {
        database.disk = Arc::new(VolatileDisk::default());
    }
    database
}

async fn open_engine(
    settings: &Settings,
    directory: &DataDirectory,
    database: &Database,
) -> Result<Engine> {
    let memory = database.memory().clone();
    let analytics = Arc::new(Analytics::new(
        settings.threads,
        memory,
        &directory.empty_spill_directory()?,
    )?);
    let mut founding_verifier = || {
        if settings.password.is_some() {
            // Left by a founding that was cut short.
            directory.remove(PASSWORD)?;
        }
        password_verifier(&directory.secret(PASSWORD, settings.password.as_deref())?)
    };
    Ok(fiber::run(|| Engine::open(database.clone(), analytics, &mut founding_verifier)).await?)
}

fn announce(directory: &DataDirectory, sql: SocketAddr, http: SocketAddr) {
    let password_file = directory.path().join(PASSWORD);
    let password = if password_file.exists() {
        format!(
            "$(cat '{}')",
            password_file.to_string_lossy().replace('\'', r"'\''")
        )
    } else {
        // If this is unset where the line is pasted, psql asks.
        "$ALBIREO_PASSWORD".to_owned()
    };
    let (sql, http) = (reachable(sql), reachable(http));
    let message = format!(
        "Albireo {version} is ready.\n  Data:    {data}\n  Health:  http://{http}/health\nConnect with:\n  \
         PGPASSWORD=\"{password}\" psql -h {host} -p {port} -U postgres -d postgres\n",
        version = env!("CARGO_PKG_VERSION"),
        data = directory.path().display(),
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
