//! `albireo recover`: rebuilds a cluster from its survivors, and says what that cost.

use std::io::{self, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use albireo_storage::{Bounds, SystemClock, SystemDisk};
use albireo_txn::cluster::recovery::{Fate, Findings, Recovery};
use anyhow::{Result, bail, ensure};
use clap::Args;

use crate::directory::DataDirectories;

const PROBE_PATIENCE: Duration = Duration::from_secs(1);

/// Stop every survivor, and run this once, on a machine that has the data directories of them all. Copy those first:
/// what recovery discards is gone.
#[derive(Args)]
pub struct Options {
    /// A data directory of a surviving node; give every one of every survivor
    #[arg(long, env = "ALBIREO_DATA", value_name = "DIR", required = true)]
    data: Vec<PathBuf>,

    /// Only say what would be kept and lost
    #[arg(long)]
    dry_run: bool,

    /// Go on although a lost node seems to be running, or a directory seems to be missing
    #[arg(long)]
    force: bool,
}

pub fn run(options: Options) -> Result<()> {
    for path in &options.data {
        let is_data = path.join("FORMAT").exists();
        ensure!(is_data, "\"{}\" is not a data directory", path.display());
    }
    let directories = DataDirectories::open(&options.data)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(recover(&options, &directories.paths()));
    runtime.shutdown_background();
    result
}

async fn recover(options: &Options, directories: &[PathBuf]) -> Result<()> {
    let recovery = Recovery::open(directories, Arc::new(SystemDisk)).await?;
    let survey = match recovery.survey() {
        Ok(survey) => survey,
        Err(error) => {
            recovery.abandon().await?;
            return Err(error.into());
        }
    };
    let mut doubts = survey.doubts.clone();
    for (node, address) in survey
        .shut_out
        .iter()
        .filter(|(_, address)| is_listening(address))
    {
        doubts.push(format!(
            "node {node} may still be running: something listens at {address}"
        ));
    }

    let mut out = io::stdout().lock();
    if options.dry_run {
        recovery.abandon().await?;
        writeln!(out, "Nothing was changed. Recovery would leave this:")?;
        describe(&mut out, &survey)?;
        for doubt in doubts {
            writeln!(out, "Warning: {doubt}.")?;
        }
    } else if !doubts.is_empty() && !options.force {
        recovery.abandon().await?;
        bail!(
            "nothing was changed, because {}; to go on regardless, add --force",
            doubts.join(", and ")
        );
    } else {
        let findings = recovery.rebuild(&SystemClock).await?;
        writeln!(out, "The cluster is recovered.")?;
        describe(&mut out, &findings)?;
        writeln!(
            out,
            "Start the survivors as usual, and add nodes with empty directories."
        )?;
    }
    Ok(out.flush()?)
}

fn is_listening(address: &str) -> bool {
    let mut candidates = address.to_socket_addrs().into_iter().flatten();
    candidates.any(|candidate| TcpStream::connect_timeout(&candidate, PROBE_PATIENCE).is_ok())
}

fn describe(out: &mut impl Write, findings: &Findings) -> io::Result<()> {
    writeln!(out, "Surviving nodes: {}", list(&findings.survivors))?;
    for (node, address) in &findings.shut_out {
        writeln!(out, "Node {node} ({address}) is shut out for good.")?;
    }
    let mut complete = 0;
    for shard in &findings.shards {
        let keys = keys(&shard.bounds);
        match &shard.fate {
            Fate::Complete { .. } => complete += 1,
            Fate::MayLackCommits { shard, node } => writeln!(
                out,
                "Shard {shard} ({keys}) is kept from node {node}, and may have lost its latest commits."
            )?,
            Fate::Lost { shards } if shards.is_empty() => {
                writeln!(out, "No replica survived of {keys}. Those rows are lost.")?;
            }
            Fate::Lost { shards } => writeln!(
                out,
                "No replica survived of shard {} ({keys}). Its rows are lost.",
                list(shards)
            )?,
        }
    }
    let total = findings.shards.len();
    writeln!(
        out,
        "Shards that have every acknowledged commit: {complete} of {total}"
    )?;
    if complete < total {
        writeln!(
            out,
            "A transaction over several shards may be partly lost, and a sequence may repeat values.\n\
             Check each table with albireo.check_table, and compare with your own records."
        )?;
    }
    Ok(())
}

fn list(items: &[impl ToString]) -> String {
    let names: Vec<_> = items.iter().map(ToString::to_string).collect();
    names.join(", ")
}

fn keys(bounds: &Bounds) -> String {
    let start = match &bounds.range.start[..] {
        [] => "the start".to_owned(),
        key => format!("\\x{}", hex::encode(key)),
    };
    let end = match &bounds.range.end {
        None => "the end".to_owned(),
        Some(key) => format!("\\x{}", hex::encode(key)),
    };
    format!("dataspace {} from {start} to {end}", bounds.dataspace)
}
