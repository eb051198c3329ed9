//! Making state machines durable, so that the log can be purged.
//!
//! A group purges what its machine has made durable and every member holds. What a member lacks is
//! kept for as long as [`crate::LogSettings::retained_bytes`] allows.

use std::sync::Arc;

use albireo_types::Result;

use crate::StateMachine;
use crate::host::Host;
use crate::log::Retention;
use crate::machine::run_blocking;
use crate::replica::Replica;

pub(crate) struct Plan {
    host: Arc<Host>,
    retention: Retention,
    targets: Vec<Target>,
}

struct Target {
    replica: Arc<Replica>,
    machine: Arc<dyn StateMachine>,
    applied: u64,
    /// Other members need no entry up to this index, or are not waited for.
    spare: u64,
}

impl Target {
    /// Returns the index through which the log can go.
    ///
    /// The machines of a disk mostly share their storage, so the first flush does for the others.
    fn make_durable(&self) -> Result<u64> {
        let last_command = self.replica.log.last_command_through(self.applied);
        let mut durable = self.machine.durable_index()?;
        if durable < last_command {
            self.machine.make_durable()?;
            durable = self.machine.durable_index()?;
        }
        let replayed_from = if durable < last_command {
            durable
        } else {
            self.applied
        };
        Ok(replayed_from.min(self.spare))
    }
}

impl Plan {
    pub fn new(host: &Arc<Host>) -> Plan {
        let retention = host.log.retention();
        let target = |replica: Arc<Replica>| {
            let applied = replica.applied_index();
            let target = Target {
                machine: replica.machine()?,
                spare: replica.spare_through(retention),
                applied,
                replica,
            };
            (applied > target.replica.log.purged_index()).then_some(target)
        };
        Plan {
            targets: host.replicas().into_iter().filter_map(target).collect(),
            host: host.clone(),
            retention,
        }
    }

    async fn make_durable(&mut self) -> Result<Vec<(Arc<Replica>, Result<u64>)>> {
        let targets = std::mem::take(&mut self.targets).into_iter();
        let outcomes = targets.map(|target| (target.replica.clone(), target.make_durable()));
        run_blocking(move || Ok(outcomes.collect())).await
    }

    pub async fn finish(mut self) -> Result<()> {
        for (replica, outcome) in self.make_durable().await? {
            // The machine of a replica that was closed meanwhile may be gone.
            if !replica.is_stopped() {
                replica.purge_through(outcome?).await;
            }
        }
        let Plan {
            host, retention, ..
        } = self;
        run_blocking(move || {
            // A purge ends with the same release.
            let is_purging = |id| {
                host.replica(id)
                    .is_some_and(|replica| replica.is_purge_due())
            };
            let mut logs = host
                .log
                .groups()
                .into_iter()
                .filter(|log| !is_purging(log.group()));
            Ok(logs.try_for_each(|log| log.release_segments(retention))?)
        })
        .await
    }

    /// For replicas that have ended, whose logs openraft no longer knows of.
    pub async fn finish_stopped(mut self) -> Result<()> {
        for target in &mut self.targets {
            target.applied = target.replica.applied_index();
        }
        for (replica, outcome) in self.make_durable().await? {
            if let Some(last) = replica.log.point_at(outcome?).last_log_id {
                replica.log.purge_through(last.into())?;
            }
        }
        Ok(())
    }
}
