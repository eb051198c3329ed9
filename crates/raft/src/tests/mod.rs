//! Hosts on real logs and real loopback networks, in one process.

mod chaos;
mod cluster;
mod elections;
mod members;
mod recorder;
mod scale;
mod single;
mod slow_disk;
mod snapshots;
