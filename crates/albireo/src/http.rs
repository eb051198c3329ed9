//! The HTTP address.

use std::io;
use std::time::Duration;

use albireo_txn::Database;
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::time::timeout;

const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn serve(listener: TcpListener, database: Database) -> io::Result<()> {
    let routes = Router::new().route("/health", get(health));
    axum::serve(listener, routes.with_state(database)).await
}

/// A timestamp is what every statement starts with, and can be had only while the log takes writes.
async fn health(State(database): State<Database>) -> (StatusCode, &'static str) {
    match timeout(HEALTH_TIMEOUT, database.master().timestamp()).await {
        Ok(Ok(_)) => (StatusCode::OK, "ok\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "the log takes no writes\n"),
    }
}
