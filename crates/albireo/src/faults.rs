//! The faults that tests inject into a node that was started with `--test-faults`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use albireo_rpc::{FaultPlan, Network};
use albireo_storage::failpoint::{self, Action};
use albireo_storage::{Clock, DiskFault, SystemClock, VolatileDisk};
use albireo_txn::DatabaseSettings;
use serde::Deserialize;

/// The JSON body of `POST /faults`.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Fault {
    Network(FaultPlan),
    ClockOffsetSeconds(i64),
    /// Fills the disk of a data directory.
    FullDisk(PathBuf),
    BrokenDisk(PathBuf),
    CrashAt(String),
    StallAt {
        failpoint: String,
        millis: u64,
    },
    /// Ends the faults of the network and the clock, and disarms the failpoints.
    Heal,
}

#[derive(Clone)]
pub struct InjectedFaults {
    network: Network,
    disk: Arc<VolatileDisk>,
    clock: Arc<OffsetClock>,
}

#[derive(Default)]
struct OffsetClock {
    seconds: AtomicI64,
}

impl Clock for OffsetClock {
    fn now_nanos(&self) -> u64 {
        let offset = self
            .seconds
            .load(Ordering::Relaxed)
            .saturating_mul(1_000_000_000);
        SystemClock.now_nanos().saturating_add_signed(offset)
    }
}

impl InjectedFaults {
    /// Replaces the node's disk and clock with ones that can be broken.
    pub fn install(settings: &mut DatabaseSettings) -> InjectedFaults {
        let faults = InjectedFaults {
            network: settings.network.clone(),
            disk: Arc::default(),
            clock: Arc::default(),
        };
        settings.disk = faults.disk.clone();
        settings.clock = faults.clock.clone();
        faults
    }

    pub fn inject(&self, request: &str) -> serde_json::Result<()> {
        match serde_json::from_str(request)? {
            Fault::Network(plan) => self.network.faults().set(plan),
            Fault::ClockOffsetSeconds(seconds) => {
                self.clock.seconds.store(seconds, Ordering::Relaxed)
            }
            Fault::FullDisk(directory) => self.disk.set_fault(&directory, Some(DiskFault::Full)),
            Fault::BrokenDisk(directory) => {
                self.disk.set_fault(&directory, Some(DiskFault::Broken))
            }
            Fault::CrashAt(name) => failpoint::arm(&name, Action::Crash),
            Fault::StallAt { failpoint, millis } => {
                failpoint::arm(&failpoint, Action::Sleep(Duration::from_millis(millis)))
            }
            Fault::Heal => {
                self.network.faults().heal();
                self.clock.seconds.store(0, Ordering::Relaxed);
                failpoint::disarm_all();
            }
        }
        tracing::warn!("injected a fault: {request}");
        Ok(())
    }
}
