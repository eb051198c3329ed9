//! Hosts in one process, on disks that can lose power, with the test in the master's place.

pub mod cluster;
mod crashes;
mod disks;
mod orders;
pub mod workload;

use std::time::{Duration, Instant};

use albireo_types::{NodeId, ShardId, StoreId};

pub const FIRST: ShardId = ShardId(1);

/// Only a test that has already failed waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Each node has two disks.
fn store(node: u64, disk: u32) -> StoreId {
    StoreId::new(NodeId(node), disk)
}

pub fn first_disks(nodes: impl IntoIterator<Item = u64>) -> Vec<StoreId> {
    nodes.into_iter().map(|node| store(node, 0)).collect()
}

pub fn key(number: u16) -> Vec<u8> {
    number.to_be_bytes().to_vec()
}

pub async fn eventually<T>(what: &str, mut attempt: impl AsyncFnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Ok(found) => return found,
            Err(reason) => assert!(Instant::now() < deadline, "never {what}: {reason}"),
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
