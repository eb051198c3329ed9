//! The shard server: state machine, lock table and commit.
