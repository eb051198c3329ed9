//! What is done to a cluster while its clients work.

use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_postgres::{Client, Error};

use crate::support::{Cluster, Node};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// With `--test-faults` a kill also loses the writes that were not synced.
    Kill,
    KillAll,
    Stop,
    Pause,
    Isolate,
    /// Two nodes lose each other, and both still reach the rest.
    CutOneLink,
    /// One node's requests do not arrive, but those of the others reach it.
    Mute,
    /// One node runs requests, but its replies do not arrive.
    LoseReplies,
    /// Messages are delayed, dropped and repeated.
    Flaky,
    ClockJumps,
}

impl Fault {
    pub const ALL: [Fault; 10] = [
        Fault::Kill,
        Fault::KillAll,
        Fault::Stop,
        Fault::Pause,
        Fault::Isolate,
        Fault::CutOneLink,
        Fault::Mute,
        Fault::LoseReplies,
        Fault::Flaky,
        Fault::ClockJumps,
    ];

    /// Returns once the fault is over.
    pub async fn inflict(self, cluster: &mut Cluster, random: &mut StdRng) {
        let mut nodes: Vec<&mut Node> = cluster.nodes.iter_mut().collect();
        nodes.shuffle(random);
        let (victim, others) = nodes.split_first_mut().unwrap();
        let (victim_id, other_ids) = (
            victim.id(),
            others.iter().map(|node| node.id()).collect::<Vec<_>>(),
        );
        // Some end before anyone gives the victim up, and most after.
        let duration = Duration::from_millis(random.random_range(500..3000));
        eprintln!("{self:?} for {duration:?}, on node {victim_id}");
        match self {
            Fault::Kill => victim.kill(),
            Fault::KillAll => {
                nodes.iter().for_each(|node| node.signal(Signal::STOP));
                nodes.iter_mut().for_each(|node| node.kill());
            }
            Fault::Stop => assert!(victim.stop(Signal::TERM).success()),
            Fault::Pause => victim.signal(Signal::STOP),
            Fault::Isolate | Fault::CutOneLink => {
                let count = if matches!(self, Fault::Isolate) {
                    others.len()
                } else {
                    1
                };
                inject(victim, &json!({"network": {"blocked": other_ids[..count]}}));
                for other in &others[..count] {
                    inject(other, &json!({"network": {"blocked": [victim_id]}}));
                }
            }
            Fault::Mute => inject(victim, &json!({"network": {"blocked": other_ids}})),
            Fault::LoseReplies => inject(victim, &json!({"network": {"unanswered": other_ids}})),
            Fault::Flaky => {
                for node in &nodes {
                    let plan = json!({
                        "drop_rate": 0.002, "repeat_rate": 0.05, "delay_rate": 0.05,
                        "max_delay_millis": random.random_range(1..200), "seed": random.random::<u32>(),
                    });
                    inject(node, &json!({"network": plan}));
                }
            }
            Fault::ClockJumps => {
                for node in &nodes {
                    let seconds = [-86_400, -5, 5, 3600].choose(random).unwrap();
                    inject(node, &json!({"clock_offset_seconds": seconds}));
                }
            }
        }
        if !matches!(self, Fault::KillAll) {
            sleep(duration).await;
        }
        heal(cluster);
    }
}

pub fn inject(node: &Node, fault: &Value) {
    let response = node.http("POST", "/faults", &fault.to_string()).unwrap();
    assert!(response.starts_with("HTTP/1.0 200"), "{fault}: {response}");
}

pub fn heal(cluster: &mut Cluster) {
    for node in &mut cluster.nodes {
        if node.is_running() {
            node.signal(Signal::CONT);
            // One that does not answer is crashing at a failpoint.
            let response = node.http("POST", "/faults", "\"heal\"");
            if !response.is_ok_and(|response| response.starts_with("HTTP/1.0 200")) {
                node.wait_for_exit();
            }
        }
    }
    cluster.start_stopped_nodes();
}

/// Splits, merges or moves a shard.
pub async fn steer(client: &Client, random: &mut StdRng) -> Result<(), Error> {
    let listing =
        "SELECT id, dataspace::bigint, replicas FROM albireo.shards ORDER BY dataspace, start_key";
    let shards = client.query(listing, &[]).await?;
    let nodes = client.query("SELECT id FROM albireo.nodes", &[]).await?;
    let position = random.random_range(0..shards.len());
    let shard: i64 = shards[position].get(0);
    let dataspace = |row: &tokio_postgres::Row| row.get::<_, i64>(1);
    let neighbour = shards
        .get(position + 1)
        .filter(|next| dataspace(next) == dataspace(&shards[position]));
    let call = match (random.random_range(0..3), neighbour) {
        (0, _) if shards.len() < 12 => format!("split_shard({shard})"),
        (0 | 1, Some(neighbour)) => {
            format!("merge_shards({shard}, {})", neighbour.get::<_, i64>(0))
        }
        _ => format!(
            "move_shard({shard}, {})",
            nodes.choose(random).unwrap().get::<_, i64>(0)
        ),
    };
    client
        .batch_execute(&format!("SELECT albireo.{call}"))
        .await
}
