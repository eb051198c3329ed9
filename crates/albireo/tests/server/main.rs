//! Tests of a real node, through its sockets. They share one binary, so that it is linked once.

mod bad_input;
mod concurrency;
mod crashes;
mod differential;
mod faults;
mod membership;
mod protocol;
mod recovery;
mod reports;
mod sessions;
mod sharding;
mod sql_files;
mod start_up;
mod support;
