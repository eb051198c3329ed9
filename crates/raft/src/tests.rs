//! Groups on a real log: restarts, power cuts and purging.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use albireo_storage::{Disk, SystemDisk, VolatileDisk};
use albireo_types::{Error, NodeId, Result, SqlState};
use bytes::Bytes;
use futures::future::join_all;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::{Command, Group, GroupId, LogSettings, RaftHost, StateMachine};

const TINY: LogSettings = LogSettings {
    segment_bytes: 4 << 10,
    checkpoint_bytes: 16 << 10,
};

/// Remembers its commands. Only those in `durable` outlive a restart.
#[derive(Default)]
struct Recorder {
    applied: Mutex<Vec<Command>>,
    durable: Mutex<Vec<Command>>,
    never_flushes: bool,
    broken: AtomicBool,
}

impl Recorder {
    fn restarted(&self) -> Arc<Recorder> {
        let durable = self.durable.lock().clone();
        Arc::new(Recorder {
            applied: Mutex::new(durable.clone()),
            durable: Mutex::new(durable),
            ..Recorder::default()
        })
    }

    fn commands(&self) -> Vec<Bytes> {
        self.applied
            .lock()
            .iter()
            .map(|command| command.bytes.clone())
            .collect()
    }
}

impl StateMachine for Recorder {
    fn durable_index(&self) -> Result<u64> {
        Ok(self
            .durable
            .lock()
            .last()
            .map_or(0, |command| command.index))
    }

    fn apply(&self, commands: &[Command]) -> Result<()> {
        if self.broken.load(Ordering::Relaxed) {
            return Err(Error::internal("the machine is broken"));
        }
        self.applied.lock().extend_from_slice(commands);
        Ok(())
    }

    fn make_durable(&self) -> Result<()> {
        if !self.never_flushes {
            let mut durable = self.durable.lock();
            *durable = self.applied.lock().clone();
        }
        Ok(())
    }
}

fn open_host(disk: impl Disk, directory: &Path) -> RaftHost {
    RaftHost::open(Arc::new(disk), directory, TINY).unwrap()
}

async fn open_group(host: &RaftHost, id: u64, machine: &Arc<Recorder>) -> Result<Group> {
    host.open_group(GroupId(id), NodeId(1), machine.clone())
        .await
}

fn command(number: usize, size: usize) -> Bytes {
    format!("{number:0size$}").into()
}

fn segment_count(directory: &Path) -> usize {
    let paths = SystemDisk.list(directory).unwrap();
    paths
        .iter()
        .filter(|path| path.extension().is_some_and(|end| end == "log"))
        .count()
}

#[tokio::test]
async fn commands_apply_in_the_order_of_the_calls() {
    let directory = tempfile::tempdir().unwrap();
    let host = open_host(SystemDisk, directory.path());
    let machine = Arc::new(Recorder::default());
    let group = open_group(&host, 1, &machine).await.unwrap();
    assert_eq!(group.leader(), Some(NodeId(1)));
    assert_eq!(group.replicas(), [NodeId(1)]);

    // Longer than a leader's lease: an idle sole replica must go on leading.
    tokio::time::sleep(Duration::from_millis(700)).await;
    let mut commands: Vec<_> = (0..500).map(|number| command(number, 20)).collect();
    commands.insert(100, vec![7; 9 << 20].into());
    let indexes = join_all(commands.iter().map(|bytes| group.propose(bytes.clone()))).await;
    let indexes: Vec<u64> = indexes.into_iter().map(Result::unwrap).collect();

    assert!(machine.commands() == commands);
    assert!(
        machine
            .applied
            .lock()
            .iter()
            .map(|command| command.index)
            .eq(indexes)
    );
}

#[tokio::test]
async fn a_clean_restart_replays_nothing_and_starts_a_new_term() {
    let directory = tempfile::tempdir().unwrap();
    let mut machine = Arc::new(Recorder::default());
    let mut term = 0;
    for round in 0..3 {
        let host = open_host(SystemDisk, directory.path());
        machine = machine.restarted();
        assert_eq!(machine.commands().len(), round);
        let group = open_group(&host, 1, &machine).await.unwrap();
        assert_eq!(machine.commands().len(), round);
        assert!(group.term() > term);
        term = group.term();
        group.propose(command(round, 1)).await.unwrap();
        host.shutdown().await.unwrap();

        let late = group.propose(command(0, 1)).await.unwrap_err();
        assert_eq!(late.state, SqlState::STATEMENT_COMPLETION_UNKNOWN);
    }
}

#[tokio::test]
async fn power_cuts_lose_no_acknowledged_command() {
    let directory = tempfile::tempdir().unwrap();
    let mut random = StdRng::seed_from_u64(1);
    let mut machines = [(); 3].map(|()| Arc::new(Recorder::default()));
    let mut acknowledged = [0; 3];
    for round in 0..25 {
        let disk = VolatileDisk::default();
        let host = open_host(disk.clone(), directory.path());
        let mut writers = Vec::new();
        for (id, machine) in machines.iter_mut().enumerate() {
            *machine = machine.restarted();
            let group = open_group(&host, id as u64, machine).await.unwrap();
            let mut count = machine.commands().len();
            assert!(
                count >= acknowledged[id],
                "round {round} lost commands of group {id}"
            );
            let expected = (0..count).map(|number| command(number, 300));
            assert!(machine.commands().into_iter().eq(expected), "round {round}");
            writers.push(tokio::spawn(async move {
                loop {
                    let burst =
                        (count..count + 3).map(|number| group.propose(command(number, 300)));
                    for outcome in join_all(burst).await {
                        match outcome {
                            Ok(_) => count += 1,
                            Err(_) => return count,
                        }
                    }
                }
            }));
        }
        tokio::time::sleep(Duration::from_millis(random.random_range(1..40))).await;
        disk.cut_power().unwrap();
        for (count, writer) in acknowledged.iter_mut().zip(writers) {
            *count = writer.await.unwrap();
        }
        assert!(host.failure().await.message.contains("lost power"));
        assert!(host.shutdown().await.is_err());
    }
    assert!(acknowledged.iter().all(|&count| count > 0));
}

#[tokio::test]
async fn an_idle_group_does_not_keep_old_segments() {
    let directory = tempfile::tempdir().unwrap();
    let host = open_host(SystemDisk, directory.path());
    let machines = [(); 2].map(|()| Arc::new(Recorder::default()));
    let idle = open_group(&host, 1, &machines[0]).await.unwrap();
    let busy = open_group(&host, 2, &machines[1]).await.unwrap();
    idle.propose(command(0, 1)).await.unwrap();

    let mut sent = 0;
    while sent < 400 || segment_count(directory.path()) > 20 {
        assert!(sent < 5000, "the log is never purged");
        busy.propose(command(sent, 1000)).await.unwrap();
        sent += 1;
    }
    host.shutdown().await.unwrap();

    let host = open_host(SystemDisk, directory.path());
    let idle = open_group(&host, 1, &machines[0].restarted())
        .await
        .unwrap();
    idle.propose(command(1, 1)).await.unwrap();
}

#[tokio::test]
async fn nothing_is_purged_that_the_machine_has_not_made_durable() {
    let directory = tempfile::tempdir().unwrap();
    let host = open_host(SystemDisk, directory.path());
    let machine = Arc::new(Recorder {
        never_flushes: true,
        ..Recorder::default()
    });
    let group = open_group(&host, 1, &machine).await.unwrap();
    for number in 0..100 {
        group.propose(command(number, 1000)).await.unwrap();
    }
    host.shutdown().await.unwrap();

    let host = open_host(SystemDisk, directory.path());
    let restarted = machine.restarted();
    assert!(restarted.commands().is_empty());
    open_group(&host, 1, &restarted).await.unwrap();
    assert!(restarted.commands() == machine.commands());
}

#[tokio::test]
async fn a_machine_and_a_log_from_different_times_are_refused() {
    let (directory, empty) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let host = open_host(SystemDisk, directory.path());
    let machine = Arc::new(Recorder::default());
    let group = open_group(&host, 1, &machine).await.unwrap();
    group.propose(command(0, 1)).await.unwrap();
    host.shutdown().await.unwrap();

    for (log, machine) in [(&directory, Arc::default()), (&empty, machine.restarted())] {
        let host = open_host(SystemDisk, log.path());
        let error = open_group(&host, 1, &machine).await.err().unwrap();
        assert_eq!(error.state, SqlState::DATA_CORRUPTED);
    }
}

#[tokio::test]
async fn a_failed_apply_stops_the_group() {
    let directory = tempfile::tempdir().unwrap();
    let host = open_host(SystemDisk, directory.path());
    let machine = Arc::new(Recorder::default());
    let group = open_group(&host, 1, &machine).await.unwrap();
    machine.broken.store(true, Ordering::Relaxed);

    let error = group.propose(command(0, 1)).await.unwrap_err();
    assert_eq!(error.state, SqlState::STATEMENT_COMPLETION_UNKNOWN);
    assert!(
        host.failure()
            .await
            .message
            .contains("the machine is broken")
    );
    machine.broken.store(false, Ordering::Relaxed);
    assert!(group.propose(command(1, 1)).await.is_err());
}
