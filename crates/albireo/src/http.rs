//! The HTTP address.

use std::fmt::Write;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use albireo_txn::Database;
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::faults::InjectedFaults;

const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether the node has started. HTTP is served before it has.
#[derive(Default)]
pub struct Status(OnceLock<Database>);

type Refusal = (StatusCode, &'static str);

impl Status {
    pub fn set_ready(&self, database: Database) {
        self.0.get_or_init(|| database);
    }

    fn database(&self) -> Result<&Database, Refusal> {
        self.0
            .get()
            .ok_or((StatusCode::SERVICE_UNAVAILABLE, "starting up\n"))
    }
}

pub async fn serve(listener: TcpListener, status: Arc<Status>, faults: Option<InjectedFaults>) {
    let mut routes = Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics));
    if let Some(faults) = faults {
        let inject = async move |body: String| {
            faults
                .inject(&body)
                .map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))
        };
        routes = routes.route("/faults", post(inject));
    }
    if let Err(error) = axum::serve(listener, routes.with_state(status)).await {
        tracing::error!("could not serve HTTP: {error}");
    }
}

/// A timestamp is what every statement starts with, and can be had only from a master with a majority.
async fn health(State(status): State<Arc<Status>>) -> Result<&'static str, Refusal> {
    match timeout(HEALTH_TIMEOUT, status.database()?.master().timestamp()).await {
        Ok(Ok(_)) => Ok("ok\n"),
        _ => Err((StatusCode::SERVICE_UNAVAILABLE, "cannot reach the master\n")),
    }
}

/// Counters since the node started, in Prometheus's text format.
async fn metrics(State(status): State<Arc<Status>>) -> Result<String, Refusal> {
    let database = status.database()?;
    let (network, raft) = (database.network().counters(), database.host().counters());
    let counters = [
        (
            "peer_messages",
            "Messages sent to other nodes.",
            network.messages,
        ),
        (
            "peer_writes",
            "Socket writes that carried those messages.",
            network.writes,
        ),
        ("peer_bytes", "Bytes of those messages.", network.bytes),
        ("log_fsyncs", "Syncs of the Raft logs.", raft.fsyncs),
        (
            "elections",
            "Elections that replicas on this node started.",
            raft.elections,
        ),
        (
            "snapshots_sent",
            "Whole shards sent to other replicas.",
            raft.snapshots_sent,
        ),
    ];
    let mut text = String::new();
    for (name, help, value) in counters {
        let name = format!("albireo_{name}_total");
        let _ = writeln!(
            text,
            "# HELP {name} {help}\n# TYPE {name} counter\n{name} {value}"
        );
    }
    Ok(text)
}
