//! The `albireo` command: configuration, and the wiring of a node.

mod directory;
mod faults;
mod http;
mod node;
mod recover;
mod settings;

use std::io::IsTerminal;

use anyhow::{Context, Result};
use clap::Parser;
use tracing_subscriber::EnvFilter;

use crate::settings::{Options, Settings};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A PostgreSQL-compatible hybrid row/column database.
#[derive(Parser)]
#[command(name = "albireo", version)]
enum Command {
    /// Runs a node in the foreground, founding a cluster of one if it has no data and no --join.
    Start(Box<Options>),
    /// Rebuilds the cluster from its surviving nodes, when a majority is lost for good.
    Recover(recover::Options),
}

fn main() {
    let result = match Command::parse() {
        Command::Start(options) => start(*options),
        Command::Recover(options) => recover::run(options),
    };
    let result = result.inspect_err(report);
    // An ordinary exit would run RocksDB's static destructors beside threads that still use it, and
    // abort. Nothing needs them: the log and the flushed state are on disk, and no output is buffered.
    // SAFETY: `_exit` only ends the process.
    unsafe { libc::_exit(result.is_err().into()) }
}

fn report(error: &anyhow::Error) {
    eprintln!("albireo: {error:#}");
    if let Some(error) = error.downcast_ref::<albireo_types::Error>() {
        for sentence in [&error.detail, &error.hint].into_iter().flatten() {
            eprintln!("{sentence}");
        }
    }
}

fn start(options: Options) -> Result<()> {
    let settings = Settings::resolve(options)?;
    // openraft narrates every election and checkpoint at the info level.
    let filter = EnvFilter::try_new(format!("{},openraft=error", settings.log_level))?;
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .init();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("could not start the main runtime")?;
    let result = runtime.block_on(node::run(settings));
    runtime.shutdown_background();
    result
}
